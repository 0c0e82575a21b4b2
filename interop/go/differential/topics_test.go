package differential

import (
	"io"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func handshake(s *session) {
	hello := func() *kmsg.ApiVersionsRequest {
		return &kmsg.ApiVersionsRequest{ClientSoftwareName: "differential", ClientSoftwareVersion: "1"}
	}
	future := hello()
	future.Version = 99
	write(s.conns[0], future)
	inOldestLayout := kmsg.NewPtrApiVersionsResponse()
	must(0, read(s.conns[0], inOldestLayout))
	s.keep("versions from the future", inOldestLayout)
	s.step("versions", hello())

	s.step("cluster", &kmsg.DescribeClusterRequest{EndpointType: 1})
	s.step("cluster's controllers", &kmsg.DescribeClusterRequest{EndpointType: 2})
	s.step("cluster's operations", &kmsg.DescribeClusterRequest{EndpointType: 1, IncludeClusterAuthorizedOperations: true})

	closes := func(request kmsg.Request, version int16) bool {
		conn := s.dial()
		request.SetVersion(version)
		write(conn, request)
		return read(conn, request.ResponseKind()) == io.EOF
	}
	s.answers.note("Produce v2 closes the connection", closes(produce(s.name, batch(entries(1))), 2))
	s.answers.note("Fetch v3 closes the connection", closes(fetch(s.name, 0, 0), 3))
}

func describeTopics(s *session) {
	s.topic(s.name, 2)
	s.step("describe a topic", metadata(s.name))
	s.step("describe a bad name", metadata("no/such"))
	version := s.version(kmsg.Metadata)

	all := s.ask(&kmsg.MetadataRequest{}).(*kmsg.MetadataResponse).Topics
	s.answers.note("all topics include it", slices.ContainsFunc(all, func(t kmsg.MetadataResponseTopic) bool {
		return *t.Topic == s.name
	}))
	if version >= 1 {
		s.step("describe no topics", metadata())
	}
	if version >= 4 {
		s.step("describe a missing topic", metadata(s.name+"-missing"))
	}
	if version >= 12 {
		byID := func(id [16]byte) kmsg.Request {
			return &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{TopicID: id}}}
		}
		s.step("describe by id", byID(s.described(s.name).TopicID))
		s.step("describe a missing id", byID([16]byte{9, 9}))
	}

	s.step("describe and create", with(metadata(s.name+"-new"), func(r *kmsg.MetadataRequest) {
		r.AllowAutoTopicCreation = true
	}))
	s.awaitPartitions(s.name+"-new", 1)
	s.step("describe what was created", metadata(s.name+"-new"))
}

func manageTopics(s *session) {
	s.step("create", createTopic(s.name, 2, 1, "retention.ms=86400000"))
	s.awaitPartitions(s.name, 2)
	other := s.name + "-other"
	s.step("create again", createTopic(s.name, 2, 1))
	s.step("create with a bad name", createTopic("no/such", 1, 1))
	s.step("create with a dot for a name", createTopic(".", 1, 1))
	s.step("create with a long name", createTopic(strings.Repeat("n", 250), 1, 1))
	s.step("create with no partitions", createTopic(other, 0, 1))
	s.step("create with no replicas", createTopic(other, 1, 0))
	s.step("create with too many replicas", createTopic(other, 1, 2))
	s.step("create with an unknown setting", createTopic(other, 1, 1, "no.such.setting=1"))
	s.step("create with a bad value", createTopic(other, 1, 1, "retention.ms=soon"))
	s.step("create twice at once", with(createTopic(other, 1, 1), func(r *kmsg.CreateTopicsRequest) {
		r.Topics = append(r.Topics, r.Topics[0])
	}))
	dryRun := func(r *kmsg.CreateTopicsRequest) { r.ValidateOnly = true }
	s.step("create as a dry run", with(createTopic(other, -1, -1), dryRun))
	s.step("create again as a dry run", with(createTopic(s.name, 1, 1), dryRun))
	verdict := func(step string, request kmsg.Request) {
		code := s.ask(request).(*kmsg.CreateTopicsResponse).Topics[0].ErrorCode
		s.answers.note(step+" is accepted", code == 0)
	}
	verdict("compaction", with(createTopic(other, 1, 1, "cleanup.policy=compact"), dryRun))
	verdict("recompression", with(createTopic(other, 1, 1, "compression.type=gzip"), dryRun))
	verdict("unclean election", with(createTopic(other, 1, 1, "unclean.leader.election.enable=true"), dryRun))
	verdict("placement", with(createTopic(other, -1, -1), func(r *kmsg.CreateTopicsRequest) {
		dryRun(r)
		r.Topics[0].ReplicaAssignment = []kmsg.CreateTopicsRequestTopicReplicaAssignment{{Replicas: []int32{1}}}
	}))

	grow := func(topic string, count int32, dryRun bool) kmsg.Request {
		topics := []kmsg.CreatePartitionsRequestTopic{{Topic: topic, Count: count}}
		return &kmsg.CreatePartitionsRequest{Topics: topics, TimeoutMillis: timeoutMs, ValidateOnly: dryRun}
	}
	s.step("grow as a dry run", grow(s.name, 5, true))
	s.step("grow", grow(s.name, 3, false))
	s.awaitPartitions(s.name, 3)
	s.step("grow to the same size", grow(s.name, 3, false))
	s.step("grow smaller", grow(s.name, 1, false))
	s.step("grow a missing topic", grow(other, 3, false))

	remove := func(topic *string, id [16]byte) kmsg.Request {
		request := &kmsg.DeleteTopicsRequest{TimeoutMillis: timeoutMs}
		request.Topics = []kmsg.DeleteTopicsRequestTopic{{Topic: topic, TopicID: id}}
		if topic != nil {
			request.TopicNames = []string{*topic}
		}
		return request
	}
	s.step("delete a missing topic", remove(&other, [16]byte{}))
	s.ask(produce(s.name, batch(entries(1))))
	s.step("delete", remove(&s.name, [16]byte{}))
	until("it is gone", func() bool { return s.described(s.name).ErrorCode == kerr.UnknownTopicOrPartition.Code })
	s.topic(s.name, 1)
	s.step("the end of a new topic of that name", listOffsets(s.name, 0, latest))
	if s.version(kmsg.DeleteTopics) >= 6 {
		s.step("delete a missing id", remove(nil, [16]byte{9, 9}))
		s.step("delete by id", remove(nil, s.described(s.name).TopicID))
	}
}

func manageConfigs(s *session) {
	const topic = kmsg.ConfigResourceTypeTopic
	describe := func(kind kmsg.ConfigResourceType, name string, keys ...string) kmsg.Request {
		resource := kmsg.DescribeConfigsRequestResource{ResourceType: kind, ResourceName: name, ConfigNames: keys}
		return &kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{resource}}
	}
	replace := func(name, key, value string) *kmsg.AlterConfigsRequest {
		configs := []kmsg.AlterConfigsRequestResourceConfig{{Name: key, Value: &value}}
		resource := kmsg.AlterConfigsRequestResource{ResourceType: topic, ResourceName: name, Configs: configs}
		return &kmsg.AlterConfigsRequest{Resources: []kmsg.AlterConfigsRequestResource{resource}}
	}
	change := func(name string, op kmsg.IncrementalAlterConfigOp, key, value string) *kmsg.IncrementalAlterConfigsRequest {
		configs := []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: key, Op: op, Value: &value}}
		resource := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: topic, ResourceName: name, Configs: configs}
		return &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{resource}}
	}
	const size, ahead, set = "retention.bytes", "message.timestamp.after.max.ms", kmsg.IncrementalAlterConfigOpSet
	settle := func(step, key, value string) {
		until(step, func() bool {
			configs := s.ask(describe(topic, s.name, key)).(*kmsg.DescribeConfigsResponse).Resources[0].Configs
			return len(configs) == 1 && *configs[0].Value == value
		})
		s.step(step, describe(topic, s.name, size, "message.timestamp.type"))
	}
	missing := s.name + "-missing"

	s.topic(s.name, 1, size+"=1000000")
	s.step("settings", describe(topic, s.name))
	s.step("settings of a missing topic", describe(topic, missing))
	s.step("settings by an unknown name", describe(topic, s.name, "no.such.setting"))
	s.step("settings of the broker", describe(kmsg.ConfigResourceTypeBroker, "1", "auto.create.topics.enable"))

	s.step("replace in a missing topic", replace(missing, size, "1"))
	s.step("replace an unknown setting", replace(s.name, "no.such.setting", "1"))
	s.step("replace with a bad value", replace(s.name, size, "plenty"))
	s.step("replace", replace(s.name, "message.timestamp.type", "LogAppendTime"))
	settle("settings once replaced", "message.timestamp.type", "LogAppendTime")

	s.step("change in a missing topic", change(missing, set, size, "1"))
	s.step("change an unknown setting", change(s.name, set, "no.such.setting", "1"))
	s.step("change to a bad value", change(s.name, set, size, "plenty"))
	s.step("change by appending to a number", change(s.name, kmsg.IncrementalAlterConfigOpAppend, size, "1"))
	s.step("change", change(s.name, set, size, "2000000"))
	settle("settings once changed", size, "2000000")
	s.step("change back", change(s.name, kmsg.IncrementalAlterConfigOpDelete, size, ""))
	settle("settings once changed back", size, "-1")

	s.step("replace as a dry run", with(replace(s.name, size, "3"), func(r *kmsg.AlterConfigsRequest) {
		r.ValidateOnly = true
	}))
	s.step("change as a dry run", with(change(s.name, set, size, "3"), func(r *kmsg.IncrementalAlterConfigsRequest) {
		r.ValidateOnly = true
	}))
	s.ask(change(s.name, set, ahead, "5000"))
	settle("settings after dry runs", ahead, "5000")
}
