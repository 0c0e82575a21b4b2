package differential

import (
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// A member builds the requests of one consumer. Its group and topic have the session's name.
type member struct {
	s          *session
	alias, id  string
	instance   *string
	generation int32
}

func (m member) join() *kmsg.JoinGroupRequest {
	subscription := kmsg.ConsumerMemberMetadata{Topics: []string{m.s.name}}
	return &kmsg.JoinGroupRequest{
		Group:                  m.s.name,
		SessionTimeoutMillis:   45_000,
		RebalanceTimeoutMillis: 45_000,
		MemberID:               m.id,
		InstanceID:             m.instance,
		ProtocolType:           "consumer",
		Protocols:              []kmsg.JoinGroupRequestProtocol{{Name: "range", Metadata: subscription.AppendTo(nil)}},
	}
}

// introduce gets a member id, at the versions where that is a step of its own.
func (m *member) introduce() {
	if m.s.version(kmsg.JoinGroup) >= 4 {
		m.joined("join "+m.alias+" without an id", m.s.ask(m.join()))
	}
}

// joined adopts the id and generation of an answer, and keeps the answer.
func (m *member) joined(step string, response kmsg.Response) {
	answer := response.(*kmsg.JoinGroupResponse)
	m.id, m.generation = answer.MemberID, answer.Generation
	m.s.answers.alias(m.id, m.alias)
	m.s.keep(step, response)
}

// sync hands each of the given members its own alias as its assignment.
func (m member) sync(members ...member) *kmsg.SyncGroupRequest {
	request := &kmsg.SyncGroupRequest{
		Group:        m.s.name,
		Generation:   m.generation,
		MemberID:     m.id,
		InstanceID:   m.instance,
		ProtocolType: new("consumer"),
		Protocol:     new("range"),
	}
	for _, to := range members {
		share := kmsg.SyncGroupRequestGroupAssignment{MemberID: to.id, MemberAssignment: []byte(to.alias)}
		request.GroupAssignment = append(request.GroupAssignment, share)
	}
	return request
}

func (m member) heartbeat() kmsg.Request {
	return &kmsg.HeartbeatRequest{Group: m.s.name, Generation: m.generation, MemberID: m.id, InstanceID: m.instance}
}

func (m member) leave() kmsg.Request {
	members := []kmsg.LeaveGroupRequestMember{{MemberID: m.id, InstanceID: m.instance}}
	return &kmsg.LeaveGroupRequest{Group: m.s.name, MemberID: m.id, Members: members}
}

func (m member) commit(partition int32, offset int64) *kmsg.OffsetCommitRequest {
	at := kmsg.OffsetCommitRequestTopicPartition{Partition: partition, Offset: offset, LeaderEpoch: -1, Metadata: new("note")}
	return &kmsg.OffsetCommitRequest{
		Group:               m.s.name,
		Generation:          m.generation,
		MemberID:            m.id,
		InstanceID:          m.instance,
		RetentionTimeMillis: -1,
		Topics:              []kmsg.OffsetCommitRequestTopic{{Topic: m.s.name, Partitions: []kmsg.OffsetCommitRequestTopicPartition{at}}},
	}
}

// try keeps the answers to a heartbeat and a commit.
func (m member) try(when string) {
	m.s.step("heartbeat "+when, m.heartbeat())
	m.s.step("commit "+when, m.commit(0, 1))
}

// fetchOffsets with no partitions asks for all that the group has committed.
func fetchOffsets(group, topic string, partitions ...int32) kmsg.Request {
	batched := kmsg.OffsetFetchRequestGroup{Group: group, MemberEpoch: -1}
	request := &kmsg.OffsetFetchRequest{Group: group, RequireStable: true}
	if partitions != nil {
		request.Topics = []kmsg.OffsetFetchRequestTopic{{Topic: topic, Partitions: partitions}}
		batched.Topics = []kmsg.OffsetFetchRequestGroupTopic{{Topic: topic, Partitions: partitions}}
	}
	request.Groups = append(request.Groups, batched)
	return request
}

func deleteOffset(group, topic string, partition int32) kmsg.Request {
	partitions := []kmsg.OffsetDeleteRequestTopicPartition{{Partition: partition}}
	return &kmsg.OffsetDeleteRequest{Group: group, Topics: []kmsg.OffsetDeleteRequestTopic{{Topic: topic, Partitions: partitions}}}
}

func deleteGroup(group string) kmsg.Request {
	return &kmsg.DeleteGroupsRequest{Groups: []string{group}}
}

// listGroups leaves out the groups of other scenarios.
func (s *session) listGroups(step string, states ...string) {
	listed := s.ask(&kmsg.ListGroupsRequest{StatesFilter: states}).(*kmsg.ListGroupsResponse)
	listed.Groups = slices.DeleteFunc(listed.Groups, func(g kmsg.ListGroupsResponseGroup) bool { return g.Group != s.name })
	s.keep(step, listed)
}

func (s *session) prepareGroup() {
	// Kafka ends a fetch with its segment, and a marker is decades later than these records.
	s.topic(s.name, 2, forever, "segment.ms=9000000000000")
	s.ask(produce(s.name, batch(entries(1, 2, 3, 4, 5))))
	s.awaitCoordinator()
}

func commitOffsets(s *session) {
	s.prepareGroup()
	missing := s.name + "-missing"
	s.step("find the coordinator", findCoordinator(s.name))
	s.step("offsets of a missing group", fetchOffsets(s.name, s.name, 0))
	s.step("describe a missing group", describeGroup(s.name))
	s.step("delete a missing group", deleteGroup(s.name))
	s.step("delete an offset of a missing group", deleteOffset(s.name, s.name, 0))
	member{s: s, id: "nobody", generation: 1}.try("in a missing group")

	alone := member{s: s, generation: -1}
	s.step("commit", alone.commit(0, 4))
	s.step("offsets", fetchOffsets(s.name, s.name, 0, 1, 2))
	s.step("offsets in a missing topic", fetchOffsets(s.name, missing, 0))
	s.step("commit to a missing partition", alone.commit(2, 0))
	s.step("commit to a missing topic", with(alone.commit(0, 0), func(r *kmsg.OffsetCommitRequest) {
		r.Topics[0].Topic = missing
	}))
	s.step("commit a long note", with(alone.commit(0, 5), func(r *kmsg.OffsetCommitRequest) {
		r.Topics[0].Partitions[0].Metadata = new(strings.Repeat("n", 4097))
	}))
	s.step("commit backwards, with an epoch and no note", with(alone.commit(0, 2), func(r *kmsg.OffsetCommitRequest) {
		r.Topics[0].Partitions[0].Metadata, r.Topics[0].Partitions[0].LeaderEpoch = nil, 0
	}))
	if s.version(kmsg.OffsetFetch) >= 2 {
		s.step("all offsets", fetchOffsets(s.name, ""))
	}
	s.step("describe a group without members", describeGroup(s.name))
	s.listGroups("list a group without members")

	s.step("delete an offset in a missing topic", deleteOffset(s.name, missing, 0))
	s.step("delete an offset never committed", deleteOffset(s.name, s.name, 1))
	s.step("commit to an empty partition", alone.commit(1, 0))
	s.step("delete an offset", deleteOffset(s.name, s.name, 0))
	s.step("offsets once one is deleted", fetchOffsets(s.name, s.name, 0, 1))
	s.step("commit past the end", alone.commit(0, 6))
	s.step("offsets after a commit past the end", fetchOffsets(s.name, s.name, 0))
	s.step("commit a negative offset", alone.commit(1, -5))
	s.step("commit to no group", with(alone.commit(0, 1), func(r *kmsg.OffsetCommitRequest) { r.Group = "" }))
	s.step("delete a group", deleteGroup(s.name))
	s.step("offsets of a deleted group", fetchOffsets(s.name, s.name, 0, 1))
	s.listGroups("list a deleted group")
}

func rebalance(s *session) {
	s.prepareGroup()
	a, b := member{s: s, alias: "A"}, member{s: s, alias: "B"}
	refused := func(step string, change func(*kmsg.JoinGroupRequest)) {
		s.step("join "+step, with(member{s: s}.join(), change))
	}
	refused("no group", func(r *kmsg.JoinGroupRequest) { r.Group = "" })
	refused("with too short a session", func(r *kmsg.JoinGroupRequest) { r.SessionTimeoutMillis = 1 })
	refused("with too long a session", func(r *kmsg.JoinGroupRequest) { r.SessionTimeoutMillis = 1 << 30 })
	brief := s.ask(with(a.join(), func(r *kmsg.JoinGroupRequest) {
		r.Group, r.SessionTimeoutMillis = s.name+"-brief", 1000
	}))
	s.answers.note("a session of 1 s is accepted", brief.(*kmsg.JoinGroupResponse).ErrorCode != kerr.InvalidSessionTimeout.Code)
	refused("a missing group with an id", func(r *kmsg.JoinGroupRequest) { r.MemberID = "nobody" })

	a.introduce()
	a.joined("join A", s.ask(a.join()))
	a.try("before the assignment")
	s.step("sync A", a.sync(a))
	a.try("when stable")
	s.step("sync A again", a.sync())
	s.step("describe a stable group", describeGroup(s.name))
	s.listGroups("list stable groups", "Stable")
	s.listGroups("list empty groups", "Empty")
	s.step("delete a group in use", deleteGroup(s.name))
	s.step("delete an offset in use", deleteOffset(s.name, s.name, 0))

	refused("with an unknown id", func(r *kmsg.JoinGroupRequest) { r.MemberID = "nobody" })
	refused("with another assignor", func(r *kmsg.JoinGroupRequest) { r.Protocols[0].Name = "sticky" })
	refused("with no assignor", func(r *kmsg.JoinGroupRequest) { r.Protocols = nil })
	refused("as another kind", func(r *kmsg.JoinGroupRequest) { r.ProtocolType = "connect" })
	stranger := member{s: s, id: "nobody", generation: a.generation}
	stranger.try("as a stranger")
	s.step("sync as a stranger", stranger.sync())
	s.step("leave as a stranger", stranger.leave())
	s.step("commit from outside", member{s: s, generation: -1}.commit(0, 1))
	s.step("sync with another assignor", with(a.sync(), func(r *kmsg.SyncGroupRequest) { r.Protocol = new("sticky") }))

	b.introduce()
	joining := s.dial()
	request := b.join()
	request.Version = s.version(kmsg.JoinGroup)
	write(joining, request)
	until("the group rebalances", func() bool {
		return s.ask(a.heartbeat()).(*kmsg.HeartbeatResponse).ErrorCode == kerr.RebalanceInProgress.Code
	})
	a.try("during a rebalance")
	s.step("sync during a rebalance", a.sync())
	s.listGroups("list a rebalancing group")
	stale := a
	leaders, followers := s.ask(a.join()), request.ResponseKind()
	must(0, read(joining, followers))
	b.joined("join B", followers)
	a.joined("join A again", leaders)
	s.step("describe a group before the assignment", describeGroup(s.name))
	assigned := s.begin("sync B", b.sync())
	s.step("sync A with B", a.sync(a, b))
	assigned()
	stale.try("in an old generation")
	s.step("sync in an old generation", stale.sync())
	b.joined("join B unchanged", s.ask(b.join()))
	a.try("after B joins unchanged")

	s.step("leave B", b.leave())
	b.try("after leaving")
	a.try("after B has left")
	s.step("leave A", a.leave())
	s.step("describe an emptied group", describeGroup(s.name))
	s.step("offsets of an emptied group", fetchOffsets(s.name, s.name, 0))
	s.step("delete an emptied group", deleteGroup(s.name))
}

func replaceStaticMember(s *session) {
	if s.version(kmsg.JoinGroup) < 5 {
		return
	}
	s.prepareGroup()
	old := member{s: s, alias: "OLD", instance: new("host-1")}
	old.joined("join statically", s.ask(old.join()))
	s.step("sync statically", old.sync(old))
	s.step("describe a static member", describeGroup(s.name))

	successor := member{s: s, alias: "NEW", instance: old.instance}
	successor.joined("join as a successor", s.ask(successor.join()))
	s.step("sync as a successor", successor.sync())
	successor.try("as a successor")
	old.try("when replaced")
	s.step("join when replaced", old.join())
	s.step("sync when replaced", old.sync())
	s.step("leave when replaced", old.leave())
	s.step("leave by an unknown instance", member{s: s, instance: new("host-2")}.leave())
	s.step("leave by instance alone", member{s: s, instance: old.instance}.leave())
	s.step("describe after the instance has left", describeGroup(s.name))
}
