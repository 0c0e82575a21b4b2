//! Transactions.

messages! {
    /// Names partitions that a transaction is about to write to.
    mod add_partitions_to_txn {
        Request {
            transactional_id: String,
            producer_id: i64,
            producer_epoch: i16,
            topics: Vec<Topic>,
        }
        Topic { name: String, partitions: Vec<i32> }
        Response { throttle_time_ms: i32, results: Vec<TopicResponse> }
        TopicResponse { name: String, results: Vec<PartitionResponse> }
        PartitionResponse { partition_index: i32, partition_error_code: ErrorCode }
    }

    /// Names a group whose offsets a transaction is about to commit.
    mod add_offsets_to_txn {
        Request { transactional_id: String, producer_id: i64, producer_epoch: i16, group_id: String }
        Response { throttle_time_ms: i32, error_code: ErrorCode }
    }

    /// Commits or aborts a transaction.
    mod end_txn {
        Request { transactional_id: String, producer_id: i64, producer_epoch: i16, committed: bool }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            producer_id: i64 [5..] = -1,
            producer_epoch: i16 [5..] = -1,
        }
    }

    /// Commits offsets, if their transaction commits.
    mod txn_offset_commit {
        Request {
            transactional_id: String,
            group_id: String,
            producer_id: i64,
            producer_epoch: i16,
            generation_id: i32 [3..] = -1,
            member_id: String [3..],
            group_instance_id: Option<String> [3..],
            topics: Vec<Topic>,
        }
        Topic { name: String, partitions: Vec<Partition> }
        Partition {
            partition_index: i32,
            committed_offset: i64,
            committed_leader_epoch: i32 [2..] = -1,
            committed_metadata: Option<String>,
        }
        Response { throttle_time_ms: i32, topics: Vec<TopicResponse> }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse { partition_index: i32, error_code: ErrorCode }
    }
}
