package differential

import "github.com/twmb/franz-go/pkg/kmsg"

// operate asks what an operator's tools ask, of a topic's one partition and of one that it lacks.
func operate(s *session) {
	s.topic(s.name, 1)
	both := []int32{0, 7}
	s.step("elect the preferred leaders", &kmsg.ElectLeadersRequest{
		TimeoutMillis: 30_000,
		Topics:        []kmsg.ElectLeadersRequestTopic{{Topic: s.name, Partitions: both}},
	})
	s.step("cancel no move", &kmsg.AlterPartitionAssignmentsRequest{
		TimeoutMillis: 30_000,
		Topics: []kmsg.AlterPartitionAssignmentsRequestTopic{{
			Topic:      s.name,
			Partitions: []kmsg.AlterPartitionAssignmentsRequestTopicPartition{{Partition: 0}, {Partition: 7}},
		}},
	})
	s.step("list the moves", &kmsg.ListPartitionReassignmentsRequest{
		TimeoutMillis: 30_000,
		Topics:        []kmsg.ListPartitionReassignmentsRequestTopic{{Topic: s.name, Partitions: []int32{0}}},
	})
	s.step("describe the producers", &kmsg.DescribeProducersRequest{
		Topics: []kmsg.DescribeProducersRequestTopic{{Topic: s.name, Partitions: both}},
	})
	s.awaitTransactionCoordinator()
	s.step("describe no transaction", s.describeTransaction())
	s.listTransactions("list no transaction")

	// A directory's path and free space are each broker's own.
	dirs := s.ask(&kmsg.DescribeLogDirsRequest{
		Topics: []kmsg.DescribeLogDirsRequestTopic{{Topic: s.name, Partitions: both}},
	}).(*kmsg.DescribeLogDirsResponse)
	for i := range dirs.Dirs {
		dir := &dirs.Dirs[i]
		dir.Dir, dir.TotalBytes, dir.UsableBytes = "", 0, 0
	}
	s.keep("describe the directories", dirs)
}
