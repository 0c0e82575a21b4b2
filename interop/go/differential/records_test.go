package differential

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const forever = "retention.ms=-1"

type codec struct {
	name     string
	bits     int16
	compress func([]byte) []byte
}

func (c codec) pack(b *kmsg.RecordBatch) *kmsg.RecordBatch {
	b.Attributes, b.Records = c.bits, c.compress(b.Records)
	return b
}

func streamed(open func(io.Writer) io.WriteCloser) func([]byte) []byte {
	return func(plain []byte) []byte {
		var packed bytes.Buffer
		writer := open(&packed)
		must(writer.Write(plain))
		must(0, writer.Close())
		return packed.Bytes()
	}
}

func lz4With(options ...lz4.Option) func([]byte) []byte {
	return func(plain []byte) []byte {
		return streamed(func(w io.Writer) io.WriteCloser {
			writer := lz4.NewWriter(w)
			must(0, writer.Apply(append(options, lz4.BlockSizeOption(lz4.Block64Kb))...))
			return writer
		})(plain)
	}
}

func xerial(plain []byte) []byte {
	packed := []byte("\x82SNAPPY\x00\x00\x00\x00\x01\x00\x00\x00\x01")
	for chunk := range slices.Chunk(plain, 32<<10) {
		block := snappy.Encode(nil, chunk)
		packed = append(binary.BigEndian.AppendUint32(packed, uint32(len(block))), block...)
	}
	return packed
}

var (
	gzipCodec = codec{"gzip", 1, streamed(func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) })}
	zstdCodec = codec{"zstd", 4, streamed(func(w io.Writer) io.WriteCloser { return must(zstd.NewWriter(w)) })}
	codecs    = []codec{
		{"plain", 0, slices.Clone[[]byte]},
		gzipCodec,
		{"raw snappy", 2, func(plain []byte) []byte { return snappy.Encode(nil, plain) }},
		{"xerial snappy", 2, xerial},
		{"lz4", 3, lz4With(lz4.ChecksumOption(false))},
		{"lz4 with checksums", 3, lz4With(lz4.ChecksumOption(true), lz4.BlockChecksumOption(true))},
		{"lz4 with a size", 3, func(plain []byte) []byte { return lz4With(lz4.SizeOption(uint64(len(plain))))(plain) }},
		zstdCodec,
	}
)

func produceRecords(s *session) {
	s.topic(s.name, 1, forever, "max.message.bytes=10000")
	two := func() *kmsg.RecordBatch { return batch(entries(1, 2)) }
	acks := func(acks int16) *kmsg.ProduceRequest {
		return with(produce(s.name, two()), func(r *kmsg.ProduceRequest) { r.Acks = acks })
	}
	s.step("produce", acks(-1))
	s.step("produce with acks=1", acks(1))
	s.step("produce with acks=2", acks(2))
	unanswered := acks(0)
	unanswered.Version = s.version(kmsg.Produce)
	write(s.conns[0], unanswered)
	until("the unanswered write lands", func() bool { return s.listed(s.name, 0, latest).Offset == 6 })

	s.step("produce to a missing topic", produce(s.name+"-missing", two()))
	s.step("produce to a missing partition", produceBytes(s.name, 1, encode(two())))
	s.step("produce to a negative partition", produceBytes(s.name, -1, encode(two())))
	s.step("produce to a partition and a missing one", with(acks(-1), func(r *kmsg.ProduceRequest) {
		r.Topics[0].Partitions = append(r.Topics[0].Partitions, produceBytes(s.name, 7, encode(two())).Topics[0].Partitions...)
	}))

	damaged := encode(two())
	damaged[len(damaged)-2] ^= 1
	s.step("produce a bad checksum", produceBytes(s.name, 0, damaged))
	s.step("produce a cut batch", produceBytes(s.name, 0, encode(two())[:70]))
	s.step("produce no batch", produceBytes(s.name, 0))
	s.step("produce two batches", produceBytes(s.name, 0, encode(two()), encode(two())))
	for name, spoil := range map[string]func(*kmsg.RecordBatch){
		"a count too high":   func(b *kmsg.RecordBatch) { b.NumRecords, b.LastOffsetDelta = 3, 2 },
		"a count too low":    func(b *kmsg.RecordBatch) { b.NumRecords, b.LastOffsetDelta = 1, 0 },
		"a wrong last":       func(b *kmsg.RecordBatch) { b.LastOffsetDelta = 5 },
		"no records":         func(b *kmsg.RecordBatch) { b.NumRecords, b.LastOffsetDelta, b.Records = 0, -1, nil },
		"a control batch":    func(b *kmsg.RecordBatch) { b.Attributes = 0x20 },
		"an unknown codec":   func(b *kmsg.RecordBatch) { b.Attributes = 7 },
		"gzip that is not":   func(b *kmsg.RecordBatch) { b.Attributes = 1 },
		"a missing sequence": func(b *kmsg.RecordBatch) { b.ProducerID, b.ProducerEpoch = 5, 0 },
	} {
		s.step("produce "+name, produce(s.name, with(two(), spoil)))
	}
	s.step("produce linked lz4 blocks", produce(s.name, with(two(), func(b *kmsg.RecordBatch) {
		b.Attributes, b.Records = 3, lz4With(lz4.ChecksumOption(false))(b.Records)
		// The frame's flags without "independent blocks", its block size, and their checksum.
		copy(b.Records[4:], "\x40\x40\xc0")
	})))
	s.step("produce too much", produce(s.name, batch([]kmsg.Record{{Value: make([]byte, 10000)}})))
	s.step("produce as KafkaJS does", produce(s.name, with(two(), func(b *kmsg.RecordBatch) {
		b.ProducerEpoch, b.FirstSequence = 0, 0
	})))
	s.step("produce zstd", produce(s.name, zstdCodec.pack(two())))
	s.step("the end after producing", listOffsets(s.name, 0, latest))
}

func produceOnce(s *session) {
	s.topic(s.name, 1, forever)
	initialize := func() *kmsg.InitProducerIDRequest {
		return with(kmsg.NewPtrInitProducerIDRequest(), func(r *kmsg.InitProducerIDRequest) {
			r.TransactionTimeoutMillis = timeoutMs
		})
	}
	newID := func() (id int64) {
		until("ids are given out", func() bool {
			id = s.ask(initialize()).(*kmsg.InitProducerIDResponse).ProducerID
			return id >= 0
		})
		return id
	}
	id := newID()
	s.step("get a producer id", initialize())
	s.step("get a producer id for an empty transaction", with(initialize(), func(r *kmsg.InitProducerIDRequest) {
		r.TransactionalID = new(string)
	}))
	renewed := s.step("renew a producer id", with(initialize(), func(r *kmsg.InitProducerIDRequest) {
		r.ProducerID, r.ProducerEpoch = id, 0
	}))
	s.answers.note("renewing gives another id", renewed.(*kmsg.InitProducerIDResponse).ProducerID != id)

	var clock int64
	send := func(step string, id int64, epoch int16, sequence int32) {
		clock++
		b := batch(entries(clock, clock))
		b.ProducerID, b.ProducerEpoch, b.FirstSequence = id, epoch, sequence
		request := produce(s.name, b)
		request.Version = s.versions[request.Key()].max
		s.keep("sequence "+step, exchange(s.conns[0], request))
	}
	for i := range int32(7) {
		send(fmt.Sprint(2*i), id, 0, 2*i)
	}
	send("repeated", id, 0, 12)
	send("repeated from five batches back", id, 0, 4)
	send("repeated from six batches back", id, 0, 2)
	send("overlapping", id, 0, 13)
	send("with a gap", id, 0, 16)
	send("carried into a new epoch", id, 1, 14)
	send("restarted in a new epoch", id, 1, 0)
	send("of the old epoch", id, 0, 14)
	s.ask(deleteRecords(s.name, 0, latest))
	send("repeated after its records are gone", id, 1, 0)
	send("continued after its records are gone", id, 1, 2)
	send("7 from a producer not seen before", newID(), 0, 7)
}

func fetchRecords(s *session) {
	s.topic(s.name, 2, forever)
	s.step("fetch an empty partition", fetch(s.name, 0, 0))
	ten := entries(1, 2, 3, 4, 5, 6, 7, 8, 9, 10)
	s.ask(produce(s.name, batch(ten)))
	s.ask(produce(s.name, gzipCodec.pack(batch(ten))))
	s.ask(produceBytes(s.name, 1, encode(batch(ten))))
	for _, offset := range []int64{-1, 0, 5, 15, 20, 21} {
		s.step(fmt.Sprint("fetch from ", offset), fetch(s.name, 0, offset))
	}
	s.step("fetch a missing topic", fetch(s.name+"-missing", 0, 0))
	s.step("fetch a missing partition", fetch(s.name, 2, 0))

	epoch := s.described(s.name).Partitions[0].LeaderEpoch
	for name, change := range map[string]func(*kmsg.FetchRequest){
		"committed records":     func(r *kmsg.FetchRequest) { r.IsolationLevel = 1 },
		"a byte of a partition": func(r *kmsg.FetchRequest) { r.Topics[0].Partitions[0].PartitionMaxBytes = 1 },
		"in this epoch":         func(r *kmsg.FetchRequest) { r.Topics[0].Partitions[0].CurrentLeaderEpoch = epoch },
		"in a later epoch":      func(r *kmsg.FetchRequest) { r.Topics[0].Partitions[0].CurrentLeaderEpoch = epoch + 1 },
		"in an unknown session": func(r *kmsg.FetchRequest) { r.SessionID, r.SessionEpoch = 77, 1 },
		"more than there is":    func(r *kmsg.FetchRequest) { r.MinBytes, r.MaxWaitMillis = 1<<20, 50 },
		"nothing":               func(r *kmsg.FetchRequest) { r.Topics = nil },
		"a byte of two partitions": func(r *kmsg.FetchRequest) {
			r.MaxBytes = 1
			r.Topics[0].Partitions = append(r.Topics[0].Partitions, fetch(s.name, 1, 0).Topics[0].Partitions...)
		},
	} {
		s.step("fetch "+name, with(fetch(s.name, 0, 0), change))
	}
	opened := s.ask(with(fetch(s.name, 0, 0), func(r *kmsg.FetchRequest) { r.SessionEpoch = 0 }))
	s.answers.note("a fetch session is granted", opened.(*kmsg.FetchResponse).SessionID != 0)

	woken := s.begin("fetch and wait", with(fetch(s.name, 0, 20), func(r *kmsg.FetchRequest) {
		r.MinBytes, r.MaxWaitMillis = 1, 2*int32(patience.Milliseconds())
	}))
	s.ask(produce(s.name, batch(ten)))
	woken()

	s.ask(deleteRecords(s.name, 0, 15))
	s.step("fetch below the start", fetch(s.name, 0, 14))
	s.step("fetch from a start inside a batch", fetch(s.name, 0, 15))
}

func lookUpOffsets(s *session) {
	s.topic(s.name, 1, forever)
	lookUp := func(when string) {
		times := []int64{earliest, latest, 0, 3, 4, 5, 7, 9}
		if s.version(kmsg.ListOffsets) >= 7 {
			times = append(times, maxTimestamp)
		}
		for _, time := range times {
			s.step(fmt.Sprintf("look up %d %s", time, when), listOffsets(s.name, 0, time))
		}
	}
	lookUp("when empty")
	s.ask(produce(s.name, batch(entries(2, 4))))
	s.ask(produce(s.name, gzipCodec.pack(batch(entries(6, 8, 1)))))
	lookUp("when written")
	s.step("look up in a missing topic", listOffsets(s.name+"-missing", 0, latest))
	s.step("look up in a missing partition", listOffsets(s.name, 1, latest))
	epoch := s.described(s.name).Partitions[0].LeaderEpoch
	s.step("look up in a later epoch", with(listOffsets(s.name, 0, latest), func(r *kmsg.ListOffsetsRequest) {
		r.Topics[0].Partitions[0].CurrentLeaderEpoch = epoch + 1
	}))

	epochEnd := func(partition, current, asked int32) kmsg.Request {
		at := kmsg.OffsetForLeaderEpochRequestTopicPartition{Partition: partition, CurrentLeaderEpoch: current, LeaderEpoch: asked}
		topic := kmsg.OffsetForLeaderEpochRequestTopic{Topic: s.name, Partitions: []kmsg.OffsetForLeaderEpochRequestTopicPartition{at}}
		return &kmsg.OffsetForLeaderEpochRequest{ReplicaID: -1, Topics: []kmsg.OffsetForLeaderEpochRequestTopic{topic}}
	}
	s.step("the end of this epoch", epochEnd(0, epoch, epoch))
	s.step("the end of a later epoch", epochEnd(0, epoch, epoch+1))
	s.step("the end of no epoch", epochEnd(0, epoch, -1))
	s.step("the end of this epoch, from a later one", epochEnd(0, epoch+1, epoch))
	s.step("the end of an epoch in a missing partition", epochEnd(1, epoch, epoch))

	s.step("trim a missing topic", deleteRecords(s.name+"-missing", 0, 1))
	s.step("trim a missing partition", deleteRecords(s.name, 1, 1))
	s.step("trim past the end", deleteRecords(s.name, 0, 6))
	s.step("trim to a negative offset", deleteRecords(s.name, 0, -2))
	s.step("trim inside a batch", deleteRecords(s.name, 0, 1))
	s.step("trim below the start", deleteRecords(s.name, 0, 0))
	lookUp("when trimmed")
	s.step("trim everything", deleteRecords(s.name, 0, latest))
	lookUp("when all is gone")
}

// keepContents compares digests of whole batches, so null, empty and repeated parts count.
func keepContents(s *session) {
	s.round = newest
	s.topic(s.name, int32(len(codecs)), forever)
	var records []kmsg.Record
	parts := [][]byte{nil, {}, []byte("x")}
	for i := range 50 {
		records = append(records, kmsg.Record{
			TimestampDelta64: int64(i + 1),
			Key:              parts[i%3],
			Value:            parts[i/3%3],
			Headers: []kmsg.Header{
				{Key: "a"},
				{Key: "b", Value: []byte{}},
				{Key: "a", Value: bytes.Repeat([]byte{byte(i)}, 4<<10)},
			},
		})
	}
	for i, codec := range codecs {
		s.step("write "+codec.name, produceBytes(s.name, int32(i), encode(codec.pack(batch(records)))))
		s.step("read "+codec.name, fetch(s.name, int32(i), 5))
		for time := range int64(52) {
			s.step(fmt.Sprintf("look up %d in %s", time, codec.name), listOffsets(s.name, int32(i), time))
		}
	}
}

func stampRecords(s *session) {
	s.round = newest
	now := time.Now()
	farAhead := batch(entries(now.AddDate(10, 0, 0).UnixMilli()))
	stored := func(topic string) (b kmsg.RecordBatch) {
		must(0, b.ReadFrom(s.ask(fetch(topic, 0, 0)).(*kmsg.FetchResponse).Topics[0].Partitions[0].RecordBatches))
		return b
	}

	s.topic(s.name, 1, forever, "message.timestamp.after.max.ms=3600000")
	s.step("write ten years ahead", produce(s.name, farAhead))
	s.step("write a wrong maximum time", produce(s.name, with(batch(entries(5, 30, 9)), func(b *kmsg.RecordBatch) {
		b.MaxTimestamp = 9
	})))
	s.step("look up past a wrong maximum time", listOffsets(s.name, 0, 10))
	s.answers.note("the stored maximum time", stored(s.name).MaxTimestamp)

	stamped := s.name + "-stamped"
	s.topic(stamped, 1, forever, "message.timestamp.type=LogAppendTime")
	answer := s.step("write ten years ahead to be stamped", produce(stamped, farAhead))
	stamp := answer.(*kmsg.ProduceResponse).Topics[0].Partitions[0].LogAppendTime
	s.answers.note("the stamp is the present", stamp >= now.UnixMilli() && stamp <= time.Now().UnixMilli())
	s.answers.note("the stamp is stored", stored(stamped).MaxTimestamp == stamp)
	s.answers.note("a stamped batch's attributes", stored(stamped).Attributes)
	s.answers.note("the stamp is looked up", s.listed(stamped, 0, 0).Timestamp == stamp)
}
