package differential

import (
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	transactionalBit = 0x10
	controlBit       = 0x20
	transactionKey   = 1
	readCommitted    = 1
)

// A producer builds the requests of one transactional id, which is the session's name.
type producer struct {
	s     *session
	id    int64
	epoch int16
	// sequence is the next one for partition 0, in this epoch.
	sequence int32
}

func (s *session) initialize(id int64, epoch int16, timeoutMs int32) kmsg.Request {
	return &kmsg.InitProducerIDRequest{TransactionalID: &s.name, TransactionTimeoutMillis: timeoutMs, ProducerID: id, ProducerEpoch: epoch}
}

// settled is step for a request that is told to wait while an earlier transaction is ending.
func (s *session) settled(step string, request kmsg.Request) (response kmsg.Response) {
	s.current = step
	until(step+" need not wait", func() bool {
		response = s.ask(request)
		fields := transcript{fields: map[string]string{}}
		fields.add("", response)
		return !strings.Contains(fmt.Sprint(fields.fields), kerr.ConcurrentTransactions.Message)
	})
	return s.keep(step, response)
}

func (s *session) producer(step string) *producer {
	answer := s.settled(step, s.initialize(-1, -1, 60_000)).(*kmsg.InitProducerIDResponse)
	must(0, kerr.ErrorForCode(answer.ErrorCode))
	return &producer{s: s, id: answer.ProducerID, epoch: answer.ProducerEpoch}
}

func (p *producer) addPartitions(partitions ...int32) kmsg.Request {
	topics := []kmsg.AddPartitionsToTxnRequestTopic{{Topic: p.s.name, Partitions: partitions}}
	return &kmsg.AddPartitionsToTxnRequest{TransactionalID: p.s.name, ProducerID: p.id, ProducerEpoch: p.epoch, Topics: topics}
}

func (p *producer) addOffsets() kmsg.Request {
	return &kmsg.AddOffsetsToTxnRequest{TransactionalID: p.s.name, ProducerID: p.id, ProducerEpoch: p.epoch, Group: p.s.name}
}

// write sends two records to partition 0.
func (p *producer) write(step string) {
	b := batch(entries(1, 2))
	b.Attributes, b.ProducerID, b.ProducerEpoch, b.FirstSequence = transactionalBit, p.id, p.epoch, p.sequence
	request := with(produce(p.s.name, b), func(r *kmsg.ProduceRequest) { r.TransactionID = &p.s.name })
	if p.s.settled(step, request).(*kmsg.ProduceResponse).Topics[0].Partitions[0].ErrorCode == 0 {
		p.sequence += 2
	}
}

func (p *producer) commit(as member, partition int32, offset int64) kmsg.Request {
	at := kmsg.TxnOffsetCommitRequestTopicPartition{Partition: partition, Offset: offset, LeaderEpoch: -1, Metadata: new("note")}
	return &kmsg.TxnOffsetCommitRequest{
		TransactionalID: p.s.name,
		Group:           p.s.name,
		ProducerID:      p.id,
		ProducerEpoch:   p.epoch,
		Generation:      as.generation,
		MemberID:        as.id,
		Topics:          []kmsg.TxnOffsetCommitRequestTopic{{Topic: p.s.name, Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{at}}},
	}
}

func (p *producer) end(commit bool) kmsg.Request {
	return &kmsg.EndTxnRequest{TransactionalID: p.s.name, ProducerID: p.id, ProducerEpoch: p.epoch, Commit: commit}
}

// finish ends the transaction, takes the new epoch if there is one, and waits for the markers.
func (p *producer) finish(step string, commit bool) {
	answer := p.s.settled(step, p.end(commit)).(*kmsg.EndTxnResponse)
	if answer.Version >= 5 && answer.ErrorCode == 0 {
		p.id, p.epoch, p.sequence = answer.ProducerID, answer.ProducerEpoch, 0
	}
	until("the transaction is complete", func() bool { return !strings.HasPrefix(p.s.transaction().State, "Prepare") })
}

func (s *session) describeTransaction() kmsg.Request {
	return &kmsg.DescribeTransactionsRequest{TransactionalIDs: []string{s.name}}
}

func (s *session) transaction() kmsg.DescribeTransactionsResponseTransactionState {
	return s.ask(s.describeTransaction()).(*kmsg.DescribeTransactionsResponse).TransactionStates[0]
}

// listTransactions leaves out those of other scenarios.
func (s *session) listTransactions(step string, states ...string) {
	request := &kmsg.ListTransactionsRequest{StateFilters: states, DurationFilterMillis: -1}
	listed := s.ask(request).(*kmsg.ListTransactionsResponse)
	listed.TransactionStates = slices.DeleteFunc(listed.TransactionStates, func(t kmsg.ListTransactionsResponseTransactionState) bool {
		return t.TransactionalID != s.name
	})
	s.keep(step, listed)
}

// look keeps all that readers and operators can see of the transactions.
func (s *session) look(when string) {
	s.step("fetch all "+when, fetch(s.name, 0, 0))
	s.step("fetch the stable "+when, with(fetch(s.name, 0, 0), func(r *kmsg.FetchRequest) { r.IsolationLevel = readCommitted }))
	s.step("the end "+when, listOffsets(s.name, 0, latest))
	s.step("the stable end "+when, with(listOffsets(s.name, 0, latest), func(r *kmsg.ListOffsetsRequest) {
		r.IsolationLevel = readCommitted
	}))
	s.step("stable offsets "+when, fetchOffsets(s.name, s.name, 0))
	s.step("any offsets "+when, with(fetchOffsets(s.name, s.name, 0).(*kmsg.OffsetFetchRequest), func(r *kmsg.OffsetFetchRequest) {
		r.RequireStable = false
	}))
	s.step("describe the transaction "+when, s.describeTransaction())
	s.listTransactions("list the transaction " + when)
	s.step("describe the producers "+when, &kmsg.DescribeProducersRequest{
		Topics: []kmsg.DescribeProducersRequestTopic{{Topic: s.name, Partitions: []int32{0}}},
	})
}

func (s *session) findTransactionCoordinator() kmsg.Request {
	return with(findCoordinator(s.name), func(r *kmsg.FindCoordinatorRequest) { r.CoordinatorType = transactionKey })
}

func (s *session) awaitTransactionCoordinator() {
	until("the transactional id has a coordinator", func() bool {
		request := s.findTransactionCoordinator()
		request.SetVersion(s.versions[request.Key()].max)
		exchange(s.conns[0], request)
		return s.transaction().ErrorCode == kerr.TransactionalIDNotFound.Code
	})
}

func (s *session) prepareTransactions() {
	s.pin(newest, kmsg.ListOffsets, kmsg.OffsetFetch, kmsg.Fetch)
	s.prepareGroup()
	s.awaitTransactionCoordinator()
}

// transact is the protocol of older clients, which declare each partition before they write to it.
func transact(s *session) {
	s.pin(min(7+s.round, 11), kmsg.Produce)
	s.pin(min(1+s.round, 4), kmsg.FindCoordinator)
	s.prepareTransactions()
	outsider := member{generation: -1}
	s.step("find the transaction coordinator", s.findTransactionCoordinator())
	s.step("end an unknown transaction", (&producer{s: s, id: 7}).end(true))
	s.step("initialize with no timeout", s.initialize(-1, -1, 0))
	s.step("initialize with too long a timeout", s.initialize(-1, -1, 1<<30))
	p := s.producer("initialize")
	s.step("end before beginning", p.end(true))
	p.write("write to an undeclared partition")
	s.step("declare a missing partition", p.addPartitions(0, 7))
	s.step("declare under another id", (&producer{s: s, id: p.id + 1}).addPartitions(0))
	s.step("declare in a later epoch", (&producer{s: s, id: p.id, epoch: p.epoch + 1}).addPartitions(0))

	s.step("declare", p.addPartitions(0))
	p.write("write")
	s.step("commit to an undeclared group", p.commit(outsider, 0, 1))
	s.step("declare the group", p.addOffsets())
	s.step("commit in a transaction", p.commit(outsider, 0, 2))
	s.step("commit a missing partition in a transaction", p.commit(outsider, 7, 0))
	s.look("while open")
	s.listTransactions("list by state", "Ongoing", "Nonsense")
	p.finish("end by committing", true)
	s.step("end by committing again", p.end(true))
	s.step("end by aborting what is committed", p.end(false))
	p.write("write after the end")
	s.look("once committed")

	s.step("declare again", p.addPartitions(0))
	p.write("write what is aborted")
	s.step("declare the group again", p.addOffsets())
	s.step("commit what is aborted", p.commit(outsider, 0, 4))
	p.finish("end by aborting", false)
	s.look("once aborted")

	s.step("declare a third time", p.addPartitions(0))
	p.write("write what is left open")
	successor := s.producer("initialize a successor")
	p.write("write when fenced")
	s.step("declare when fenced", p.addPartitions(0))
	s.step("declare the group when fenced", p.addOffsets())
	s.step("commit when fenced", p.commit(outsider, 0, 5))
	s.step("end when fenced", p.end(true))
	s.look("once fenced")
	if s.version(kmsg.InitProducerID) >= 3 {
		s.step("renew when fenced", s.initialize(p.id, p.epoch, 60_000))
		s.step("renew", s.initialize(successor.id, successor.epoch, 60_000))
		s.step("renew after a lost answer", s.initialize(successor.id, successor.epoch, 60_000))
	}
}

// transactImplicitly is KIP-890's protocol: nothing is declared, and each end raises the epoch.
func transactImplicitly(s *session) {
	s.round = newest
	s.prepareTransactions()
	c := s.consumer("a")
	c.hear(s.ask(c.full()))
	p := s.producer("v2: initialize")
	s.step("v2: commit nothing", p.end(true))
	p.finish("v2: abort nothing", false)

	p.write("v2: write")
	s.step("v2: commit as a member", p.commit(c.member, 0, 2))
	s.step("v2: commit in a later member epoch", p.commit(c.at(c.generation+1).member, 0, 3))
	s.step("v2: commit as a stranger", p.commit(member{id: "nobody", generation: c.generation}, 0, 3))
	s.look("while open in v2")
	late := *p
	p.finish("v2: end by committing", true)
	s.step("v2: end by committing again", late.end(true))
	s.step("v2: end by aborting what is committed", late.end(false))
	late.write("v2: write after the end")
	s.look("once committed in v2")

	p.write("v2: write what is aborted")
	s.step("v2: commit from outside", p.commit(member{generation: -1}, 0, 4))
	s.step("v2: a late end", late.end(true))
	s.step("v2: describe after a late end", s.describeTransaction())
	p.finish("v2: end by aborting", false)
	s.look("once aborted in v2")

	p.write("v2: write what is left open")
	s.producer("v2: initialize a successor")
	p.write("v2: write when fenced")
	s.step("v2: end when fenced", p.end(true))
	s.look("once fenced in v2")
}
