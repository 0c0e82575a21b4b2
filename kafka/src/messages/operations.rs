//! What an operator's tools ask: where replicas are, what they hold, and to move them.

messages! {
    /// Lists a broker's replicas and their sizes.
    mod describe_log_dirs {
        Request { topics: Option<Vec<Topic>> }
        Topic { topic: String, partitions: Vec<i32> }
        Response { throttle_time_ms: i32, error_code: ErrorCode [3..], results: Vec<Directory> }
        Directory {
            error_code: ErrorCode,
            log_dir: String,
            topics: Vec<TopicResponse>,
            total_bytes: i64 [4..] = -1,
            usable_bytes: i64 [4..] = -1,
        }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse {
            partition_index: i32,
            partition_size: i64,
            offset_lag: i64,
            is_future_key: bool,
        }
    }

    /// Gives partitions their preferred leaders.
    mod elect_leaders {
        Request {
            election_type: i8 [1..],
            topic_partitions: Option<Vec<Topic>>,
            timeout_ms: i32 = 60_000,
        }
        Topic { topic: String, partitions: Vec<i32> }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode [1..],
            replica_election_results: Vec<TopicResponse>,
        }
        TopicResponse { topic: String, partition_result: Vec<PartitionResponse> }
        PartitionResponse { partition_id: i32, error_code: ErrorCode, error_message: Option<String> }
    }

    /// Moves partitions, or calls their moves off.
    mod alter_partition_reassignments {
        Request { timeout_ms: i32 = 60_000, topics: Vec<Topic> }
        Topic { name: String, partitions: Vec<Partition> }
        Partition { partition_index: i32, replicas: Option<Vec<i32>> }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
            responses: Vec<TopicResponse>,
        }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse {
            partition_index: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
        }
    }

    /// Lists the moves under way.
    mod list_partition_reassignments {
        Request { timeout_ms: i32 = 60_000, topics: Option<Vec<Topic>> }
        Topic { name: String, partition_indexes: Vec<i32> }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
            topics: Vec<TopicResponse>,
        }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse {
            partition_index: i32,
            replicas: Vec<i32>,
            adding_replicas: Vec<i32>,
            removing_replicas: Vec<i32>,
        }
    }

    /// Lists the producers that partitions remember.
    mod describe_producers {
        Request { topics: Vec<Topic> }
        Topic { name: String, partition_indexes: Vec<i32> }
        Response { throttle_time_ms: i32, topics: Vec<TopicResponse> }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse {
            partition_index: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
            active_producers: Vec<Producer>,
        }
        Producer {
            producer_id: i64,
            producer_epoch: i32,
            last_sequence: i32 = -1,
            last_timestamp: i64 = -1,
            coordinator_epoch: i32,
            current_txn_start_offset: i64 = -1,
        }
    }

    /// Describes transactions.
    mod describe_transactions {
        Request { transactional_ids: Vec<String> }
        Response { throttle_time_ms: i32, transaction_states: Vec<Transaction> }
        Transaction {
            error_code: ErrorCode,
            transactional_id: String,
            transaction_state: String,
            transaction_timeout_ms: i32,
            transaction_start_time_ms: i64,
            producer_id: i64,
            producer_epoch: i16,
            topics: Vec<Topic>,
        }
        Topic { topic: String, partitions: Vec<i32> }
    }

    /// Lists transactions.
    mod list_transactions {
        Request {
            state_filters: Vec<String>,
            producer_id_filters: Vec<i64>,
            duration_filter: i64 [1..] = -1,
        }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            unknown_state_filters: Vec<String>,
            transaction_states: Vec<Transaction>,
        }
        Transaction { transactional_id: String, producer_id: i64, transaction_state: String }
    }
}
