package differential

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	latest       = -1
	earliest     = -2
	maxTimestamp = -3
	timeoutMs    = 30_000
)

// with applies a change to a request on its way to being sent.
func with[T any](request T, change func(T)) T {
	change(request)
	return request
}

func metadata(topics ...string) *kmsg.MetadataRequest {
	request := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{}}
	for _, topic := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &topic})
	}
	return request
}

// createTopic takes its configs as NAME=VALUE.
func createTopic(name string, partitions int32, replicas int16, configs ...string) *kmsg.CreateTopicsRequest {
	topic := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: partitions, ReplicationFactor: replicas}
	for _, config := range configs {
		key, value, _ := strings.Cut(config, "=")
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: key, Value: &value})
	}
	return &kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{topic}, TimeoutMillis: timeoutMs}
}

// entries makes one record for each timestamp.
func entries(timestamps ...int64) []kmsg.Record {
	var records []kmsg.Record
	for _, timestamp := range timestamps {
		records = append(records, kmsg.Record{TimestampDelta64: timestamp, Value: []byte("value")})
	}
	return records
}

// batch takes each record's TimestampDelta64 as its whole timestamp.
func batch(records []kmsg.Record) *kmsg.RecordBatch {
	b := &kmsg.RecordBatch{
		PartitionLeaderEpoch: -1,
		Magic:                2,
		LastOffsetDelta:      int32(len(records) - 1),
		FirstTimestamp:       records[0].TimestampDelta64,
		ProducerID:           -1,
		ProducerEpoch:        -1,
		FirstSequence:        -1,
		NumRecords:           int32(len(records)),
	}
	for i, record := range records {
		b.MaxTimestamp = max(b.MaxTimestamp, record.TimestampDelta64)
		record.TimestampDelta64 -= b.FirstTimestamp
		record.OffsetDelta = int32(i)
		record.Length = int32(len(record.AppendTo(nil)) - 1)
		b.Records = record.AppendTo(b.Records)
	}
	return b
}

// encode fills in the batch's length and checksum.
func encode(b *kmsg.RecordBatch) []byte {
	raw := b.AppendTo(nil)
	binary.BigEndian.PutUint32(raw[8:], uint32(len(raw)-12))
	binary.BigEndian.PutUint32(raw[17:], crc32.Checksum(raw[21:], crc32.MakeTable(crc32.Castagnoli)))
	return raw
}

func produceBytes(topic string, partition int32, raw ...[]byte) *kmsg.ProduceRequest {
	partitions := []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: bytes.Join(raw, nil)}}
	return &kmsg.ProduceRequest{
		Acks:          -1,
		TimeoutMillis: timeoutMs,
		Topics:        []kmsg.ProduceRequestTopic{{Topic: topic, Partitions: partitions}},
	}
}

func produce(topic string, b *kmsg.RecordBatch) *kmsg.ProduceRequest {
	return produceBytes(topic, 0, encode(b))
}

func fetch(topic string, partition int32, offset int64) *kmsg.FetchRequest {
	at := kmsg.NewFetchRequestTopicPartition()
	at.Partition, at.FetchOffset, at.PartitionMaxBytes = partition, offset, 1<<20
	request := kmsg.NewPtrFetchRequest()
	request.ReplicaID = -1
	request.Topics = []kmsg.FetchRequestTopic{{Topic: topic, Partitions: []kmsg.FetchRequestTopicPartition{at}}}
	return request
}

func listOffsets(topic string, partition int32, time int64) *kmsg.ListOffsetsRequest {
	partitions := []kmsg.ListOffsetsRequestTopicPartition{{Partition: partition, CurrentLeaderEpoch: -1, Timestamp: time}}
	return &kmsg.ListOffsetsRequest{
		ReplicaID: -1,
		Topics:    []kmsg.ListOffsetsRequestTopic{{Topic: topic, Partitions: partitions}},
	}
}

func deleteRecords(topic string, partition int32, offset int64) *kmsg.DeleteRecordsRequest {
	partitions := []kmsg.DeleteRecordsRequestTopicPartition{{Partition: partition, Offset: offset}}
	return &kmsg.DeleteRecordsRequest{
		Topics:        []kmsg.DeleteRecordsRequestTopic{{Topic: topic, Partitions: partitions}},
		TimeoutMillis: timeoutMs,
	}
}

func findCoordinator(key string) *kmsg.FindCoordinatorRequest {
	return &kmsg.FindCoordinatorRequest{CoordinatorKey: key, CoordinatorKeys: []string{key}}
}

func describeGroup(group string) *kmsg.DescribeGroupsRequest {
	return &kmsg.DescribeGroupsRequest{Groups: []string{group}}
}
