package differential

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	patience = 60 * time.Second
	// newest is a round or a version that is beyond all.
	newest = 99
)

// A session plays one scenario to one broker and keeps the normalised answers.
// It panics when the scenario cannot go on; play turns that into a failure.
type session struct {
	address string
	// name is unique to the scenario and round. Topics and groups are named after it.
	name string
	// round n sends each request at its lowest common version plus n, or at its highest.
	round    int16
	versions map[int16]span
	// pinned has the versions that do not follow the round.
	pinned  map[kmsg.Key]int16
	conns   []net.Conn
	answers transcript
	// current is the latest step, for the report of a scenario that cannot go on.
	current string
	sent    map[apiVersion]bool
}

type span struct{ min, max int16 }

type apiVersion struct{ key, version int16 }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (s *session) version(key kmsg.Key) int16 {
	common := s.versions[key.Int16()]
	if version, pinned := s.pinned[key]; pinned {
		return min(version, common.max)
	}
	return min(common.min+s.round, common.max)
}

func (s *session) pin(version int16, keys ...kmsg.Key) {
	for _, key := range keys {
		s.pinned[key] = version
	}
}

// prepare gives a request this round's version, and the topic ids that the version needs.
func (s *session) prepare(request kmsg.Request) kmsg.Request {
	request.SetVersion(s.version(kmsg.Key(request.Key())))
	if fetch, isFetch := request.(*kmsg.FetchRequest); isFetch && fetch.Version >= 13 {
		for i, topic := range fetch.Topics {
			fetch.Topics[i].TopicID = cmp.Or(s.described(topic.Topic).TopicID, [16]byte{7})
		}
	}
	return request
}

func (s *session) dial() net.Conn {
	conn := must(net.DialTimeout("tcp", s.address, patience))
	s.conns = append(s.conns, conn)
	return conn
}

func write(conn net.Conn, request kmsg.Request) {
	must(0, conn.SetDeadline(time.Now().Add(patience)))
	formatter := kmsg.NewRequestFormatter(kmsg.FormatterClientID("differential"))
	must(conn.Write(formatter.AppendRequest(nil, request, int32(request.Key()))))
}

// read decodes the next frame into response, which must account for every byte of it.
func read(conn net.Conn, response kmsg.Response) error {
	var size [4]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return err
	}
	frame := make([]byte, binary.BigEndian.Uint32(size[:]))
	must(io.ReadFull(conn, frame))
	if id := binary.BigEndian.Uint32(frame); id != uint32(response.Key()) {
		panic(fmt.Sprintf("%T has correlation id %d", response, id))
	}
	body := frame[4:]
	if response.IsFlexible() && response.Key() != kmsg.ApiVersions.Int16() {
		body = body[1:]
	}
	must(0, response.ReadFrom(body))
	if size := len(response.AppendTo(nil)); size != len(body) {
		panic(fmt.Sprintf("%T takes %d bytes, but %d were sent", response, size, len(body)))
	}
	return nil
}

// verifying is held by a write in a transaction. Kafka checks concurrent ones with the coordinator
// in one batch, and picks the error codes of all of them by the version of the first.
var verifying sync.Mutex

func isVerified(request kmsg.Request) bool {
	produce, isProduce := request.(*kmsg.ProduceRequest)
	return isProduce && produce.TransactionID != nil || request.Key() == kmsg.TxnOffsetCommit.Int16()
}

// exchange sends a request at the version it already has.
func exchange(conn net.Conn, request kmsg.Request) kmsg.Response {
	if isVerified(request) {
		verifying.Lock()
		defer verifying.Unlock()
	}
	write(conn, request)
	response := request.ResponseKind()
	if err := read(conn, response); err != nil {
		panic(fmt.Sprintf("%T v%d: %v", request, request.GetVersion(), err))
	}
	return response
}

// ask sends a request at this round's version, without comparing the answer.
func (s *session) ask(request kmsg.Request) kmsg.Response {
	return exchange(s.conns[0], s.prepare(request))
}

// step sends a request and keeps the answer for comparison.
func (s *session) step(name string, request kmsg.Request) kmsg.Response {
	s.current = name
	return s.keep(name, s.ask(request))
}

func (s *session) keep(name string, response kmsg.Response) kmsg.Response {
	s.sent[apiVersion{response.Key(), response.GetVersion()}] = true
	s.answers.add(name, response)
	return response
}

// begin sends a request whose answer has to wait, and returns the call that collects it.
func (s *session) begin(name string, request kmsg.Request) func() kmsg.Response {
	conn := s.dial()
	write(conn, s.prepare(request))
	return func() kmsg.Response {
		response := request.ResponseKind()
		must(0, read(conn, response))
		return s.keep(name, response)
	}
}

func until(what string, condition func() bool) {
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			panic("gave up waiting until " + what)
		}
	}
}

// topic creates a topic and waits until it is served.
func (s *session) topic(name string, partitions int32, configs ...string) {
	created := s.ask(createTopic(name, partitions, 1, configs...)).(*kmsg.CreateTopicsResponse)
	must(0, kerr.ErrorForCode(created.Topics[0].ErrorCode))
	s.awaitPartitions(name, partitions)
}

// awaitPartitions bridges the moment in which Kafka's broker lags behind its controller.
func (s *session) awaitPartitions(topic string, count int32) {
	for partition := range count {
		until(topic+" is served", func() bool { return s.listed(topic, partition, latest).ErrorCode == 0 })
	}
	until(topic+" is listed", func() bool { return len(s.described(topic).Partitions) == int(count) })
}

func (s *session) listed(topic string, partition int32, time int64) kmsg.ListOffsetsResponseTopicPartition {
	return s.ask(listOffsets(topic, partition, time)).(*kmsg.ListOffsetsResponse).Topics[0].Partitions[0]
}

// described asks at the highest version, which reports ids and epochs and creates nothing.
func (s *session) described(topic string) kmsg.MetadataResponseTopic {
	request := metadata(topic)
	request.Version = s.versions[request.Key()].max
	return exchange(s.conns[0], request).(*kmsg.MetadataResponse).Topics[0]
}

// awaitCoordinator waits until the session's group has a coordinator that has loaded it.
func (s *session) awaitCoordinator() {
	until("the group has a coordinator", func() bool {
		s.ask(findCoordinator(s.name))
		return s.group().ErrorCode == 0
	})
}

func (s *session) group() kmsg.DescribeGroupsResponseGroup {
	return s.ask(describeGroup(s.name)).(*kmsg.DescribeGroupsResponse).Groups[0]
}
