package differential

import (
	"github.com/twmb/franz-go/pkg/kmsg"
)

// A consumer is a member under the consumer protocol (KIP-848).
type consumer struct {
	member
	owned []kmsg.ConsumerGroupHeartbeatRequestTopic
}

func (s *session) consumer(id string) *consumer {
	return &consumer{member{s: s, id: id}, []kmsg.ConsumerGroupHeartbeatRequestTopic{}}
}

// brief says only that nothing has changed.
func (c *consumer) brief() *kmsg.ConsumerGroupHeartbeatRequest {
	return &kmsg.ConsumerGroupHeartbeatRequest{
		Group:                  c.s.name,
		MemberID:               c.id,
		MemberEpoch:            c.generation,
		InstanceID:             c.instance,
		RebalanceTimeoutMillis: -1,
	}
}

// full asks for the range assignor, whose outcome does not depend on who implements it.
func (c *consumer) full() *kmsg.ConsumerGroupHeartbeatRequest {
	return with(c.brief(), func(r *kmsg.ConsumerGroupHeartbeatRequest) {
		r.RebalanceTimeoutMillis, r.RackID, r.ServerAssignor = 45_000, new("rack"), new("range")
		r.SubscribedTopicNames, r.Topics = []string{c.s.name}, c.owned
	})
}

func (c *consumer) at(epoch int32) *consumer {
	other := *c
	other.generation = epoch
	return &other
}

// hear adopts the epoch and the assignment of an answer.
func (c *consumer) hear(response kmsg.Response) {
	answer := response.(*kmsg.ConsumerGroupHeartbeatResponse)
	c.generation = answer.MemberEpoch
	if answer.Assignment != nil {
		c.owned = []kmsg.ConsumerGroupHeartbeatRequestTopic{}
		for _, topic := range answer.Assignment.Topics {
			c.owned = append(c.owned, kmsg.ConsumerGroupHeartbeatRequestTopic{TopicID: topic.TopicID, Partitions: topic.Partitions})
		}
	}
}

func (c *consumer) beat(step string) { c.hear(c.s.step(step, c.full())) }

func (c *consumer) fetchOffsets() kmsg.Request {
	return with(fetchOffsets(c.s.name, c.s.name, 0).(*kmsg.OffsetFetchRequest), func(r *kmsg.OffsetFetchRequest) {
		r.Groups[0].MemberID, r.Groups[0].MemberEpoch = &c.id, c.generation
	})
}

func describeConsumers(group string) kmsg.Request {
	return &kmsg.ConsumerGroupDescribeRequest{Groups: []string{group}}
}

// prepareConsumers leaves only the protocol's own requests at the round's versions.
func (s *session) prepareConsumers() {
	s.pin(newest, kmsg.OffsetCommit, kmsg.OffsetFetch, kmsg.ListGroups, kmsg.LeaveGroup, kmsg.JoinGroup, kmsg.SyncGroup)
	s.prepareGroup()
}

func handOver(s *session) {
	s.prepareConsumers()
	a, b := s.consumer("a"), s.consumer("b")
	s.step("describe a missing consumer group", describeConsumers(s.name))
	s.step("beat in a missing group", a.at(1).brief())
	for name, spoil := range map[string]func(*kmsg.ConsumerGroupHeartbeatRequest){
		"no group":             func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.Group = "" },
		"an empty instance":    func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.InstanceID = new("") },
		"an empty rack":        func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.RackID = new("") },
		"no rebalance timeout": func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.RebalanceTimeoutMillis = -1 },
		"no subscription":      func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.SubscribedTopicNames = nil },
		"no partitions":        func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.Topics = nil },
		"an unknown assignor":  func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.ServerAssignor = new("best") },
		"an epoch of -3":       func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.MemberEpoch = -3 },
		"a dynamic pause":      func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.MemberEpoch = -2 },
	} {
		s.step("beat with "+name, with(a.full(), spoil))
	}
	unnamed := s.ask(with(s.consumer("").full(), func(r *kmsg.ConsumerGroupHeartbeatRequest) { r.Group += "-unnamed" }))
	given := unnamed.(*kmsg.ConsumerGroupHeartbeatResponse).MemberID
	s.answers.note("a member without an id is given one", given != nil && *given != "")

	a.beat("beat to join")
	s.step("beat briefly", a.brief())
	s.step("beat as a stranger", s.consumer("nobody").at(a.generation).brief())
	s.step("beat in a later epoch", a.at(a.generation+1).brief())
	s.step("describe a stable consumer group", describeConsumers(s.name))
	s.step("describe it as a classic group", describeGroup(s.name))
	s.listGroups("list a stable consumer group")
	s.step("delete a consumer group in use", deleteGroup(s.name))
	s.step("delete an offset that a consumer uses", deleteOffset(s.name, s.name, 0))
	s.step("commit from outside a consumer group", member{s: s, generation: -1}.commit(0, 1))

	b.beat("beat to join second")
	greedy := *a
	a.beat("beat and be told to give up")
	s.step("beat without giving up", greedy.full())
	b.beat("beat while waiting")
	s.step("describe a handover", describeConsumers(s.name))
	s.listGroups("list reconciling groups", "reconciling")
	s.step("commit what is being given up", a.commit(1, 0))
	old := *a
	a.beat("beat having given up")
	s.step("beat after a lost answer", old.full())
	s.step("beat in an old epoch with too much", greedy.full())
	b.beat("beat and take over")

	s.step("commit in the member's epoch", a.commit(0, 2))
	s.step("commit what was kept in an old epoch", old.commit(0, 3))
	s.step("commit what was given up in an old epoch", old.commit(1, 0))
	s.step("commit in a later epoch", a.at(a.generation+1).commit(0, 1))
	s.step("commit as a strange consumer", s.consumer("nobody").at(a.generation).commit(0, 1))
	s.step("offsets in the member's epoch", a.fetchOffsets())
	s.step("offsets in an old epoch", old.fetchOffsets())
	s.step("offsets as a strange consumer", s.consumer("nobody").at(a.generation).fetchOffsets())

	s.step("beat to leave", b.at(-1).brief())
	s.step("beat after leaving", b.brief())
	a.beat("beat and take back")
	s.step("beat to leave last", a.at(-1).brief())
	s.listGroups("list an emptied consumer group")
	s.step("delete an emptied consumer group", deleteGroup(s.name))
}

func pauseStaticConsumer(s *session) {
	s.prepareConsumers()
	old, successor := s.consumer("old"), s.consumer("new")
	old.instance, successor.instance = new("host-1"), new("host-1")
	old.beat("beat to join statically")
	s.step("beat to take an instance in use", successor.full())
	s.step("beat to pause", old.at(-2).brief())
	s.step("describe a paused consumer", describeConsumers(s.name))
	successor.beat("beat as a successor")
	s.step("beat when replaced", old.brief())
	s.step("remove an unknown instance", member{s: s, instance: new("host-2")}.leave())
	s.step("remove a consumer by instance", member{s: s, instance: old.instance}.leave())
	s.step("beat when removed", successor.brief())
}

func subscribeByPattern(s *session) {
	s.round = newest
	s.prepareConsumers()
	s.topic(s.name+"-longer", 1)
	c := s.consumer("a")
	pattern := func(pattern string) kmsg.Request {
		return with(c.full(), func(r *kmsg.ConsumerGroupHeartbeatRequest) {
			r.SubscribedTopicNames, r.SubscribedTopicRegex = nil, &pattern
		})
	}
	s.step("beat with a broken pattern", pattern("["))
	// Kafka matches in the background, which takes it an epoch more.
	until("the pattern is matched", func() bool {
		c.hear(s.ask(pattern(s.name[:len(s.name)-1] + `\d`)))
		return len(c.owned) > 0
	})
	s.answers.note("the topics of a pattern", len(c.owned))
	s.answers.note("the partitions of a pattern", c.owned[0].Partitions)
}

// changeProtocol has a consumer join a classic member, which goes on in its own protocol.
func changeProtocol(s *session) {
	s.round = newest
	s.prepareConsumers()
	// Its id starts with its client's name, and so comes before the consumer's.
	classic, c := member{s: s, alias: "A"}, s.consumer("z")
	classic.introduce()
	classic.joined("join before the change", s.ask(classic.join()))
	both := kmsg.ConsumerMemberAssignment{Topics: []kmsg.ConsumerMemberAssignmentTopic{{Topic: s.name, Partitions: []int32{0, 1}}}}
	s.ask(with(classic.sync(classic), func(r *kmsg.SyncGroupRequest) {
		r.GroupAssignment[0].MemberAssignment = both.AppendTo(nil)
	}))
	s.step("describe a classic group as a consumer group", describeConsumers(s.name))

	c.beat("beat to join a classic group")
	classic.try("once the protocol has changed")
	classic.joined("join after the change", s.ask(classic.join()))
	s.step("sync after the change", classic.sync())
	c.beat("beat and take over from a classic member")
	classic.try("beside a consumer")
	s.step("describe a mixed group", describeConsumers(s.name))
	s.step("join a consumer group as another kind", with(member{s: s}.join(), func(r *kmsg.JoinGroupRequest) {
		r.ProtocolType = "connect"
	}))
	s.step("leave a mixed group", classic.leave())
	c.beat("beat once the change is complete")
}
