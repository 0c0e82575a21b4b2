//! Writing and reading records.

messages! {
    /// Appends one batch to each of some partitions.
    mod produce {
        Request {
            transactional_id: Option<String>,
            acks: i16,
            timeout_ms: i32,
            topic_data: Vec<Topic>,
        }
        Topic { name: String, partition_data: Vec<Partition> }
        Partition { index: i32, records: Option<Bytes> }
        Response { responses: Vec<TopicResponse>, throttle_time_ms: i32 }
        + { 0 => node_endpoints: Vec<super::fetch::Endpoint> [10..] }
        TopicResponse { name: String, partition_responses: Vec<PartitionResponse> }
        PartitionResponse {
            index: i32,
            error_code: ErrorCode,
            base_offset: i64,
            log_append_time_ms: i64 = -1,
            log_start_offset: i64 [5..] = -1,
            record_errors: Vec<RecordError> [8..],
            error_message: Option<String> [8..],
        }
        + { 0 => current_leader: super::fetch::Leader [10..] }
        RecordError { batch_index: i32, batch_index_error_message: Option<String> }
    }

    /// Gives an idempotent producer its id.
    mod init_producer_id {
        Request {
            transactional_id: Option<String>,
            transaction_timeout_ms: i32,
            producer_id: i64 [3..] = -1,
            producer_epoch: i16 [3..] = -1,
        }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            producer_id: i64 = -1,
            producer_epoch: i16,
        }
    }

    /// Reads batches, waiting for some if need be.
    mod fetch {
        Request {
            replica_id: i32 [..15] = -1,
            max_wait_ms: i32,
            min_bytes: i32,
            max_bytes: i32 = i32::MAX,
            isolation_level: i8,
            session_id: i32 [7..],
            session_epoch: i32 [7..] = -1,
            topics: Vec<Topic>,
            forgotten_topics_data: Vec<ForgottenTopic> [7..],
            rack_id: String [11..],
        }
        Topic { topic: String [..13], topic_id: Uuid [13..], partitions: Vec<Partition> }
        Partition {
            partition: i32,
            current_leader_epoch: i32 [9..] = -1,
            fetch_offset: i64,
            last_fetched_epoch: i32 [12..] = -1,
            log_start_offset: i64 [5..] = -1,
            partition_max_bytes: i32,
        }
        ForgottenTopic { topic: String [..13], topic_id: Uuid [13..], partitions: Vec<i32> }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode [7..],
            session_id: i32 [7..],
            responses: Vec<TopicResponse>,
        }
        + { 0 => node_endpoints: Vec<Endpoint> [16..] }
        TopicResponse {
            topic: String [..13],
            topic_id: Uuid [13..],
            partitions: Vec<PartitionResponse>,
        }
        PartitionResponse {
            partition_index: i32,
            error_code: ErrorCode,
            high_watermark: i64,
            last_stable_offset: i64 = -1,
            log_start_offset: i64 [5..] = -1,
            aborted_transactions: Option<Vec<AbortedTransaction>>,
            preferred_read_replica: i32 [11..] = -1,
            records: Option<Bytes>,
        }
        + { 1 => current_leader: Leader [12..] }
        AbortedTransaction { producer_id: i64, first_offset: i64 }
        Leader { leader_id: i32 = -1, leader_epoch: i32 = -1 }
        Endpoint { node_id: i32, host: String, port: i32, rack: Option<String> }
    }

    /// Finds a partition's start, its end, or the offset of a time.
    mod list_offsets {
        Request { replica_id: i32 = -1, isolation_level: i8 [2..], topics: Vec<Topic> }
        Topic { name: String, partitions: Vec<Partition> }
        Partition { partition_index: i32, current_leader_epoch: i32 [4..] = -1, timestamp: i64 }
        Response { throttle_time_ms: i32 [2..], topics: Vec<TopicResponse> }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse {
            partition_index: i32,
            error_code: ErrorCode,
            timestamp: i64 = -1,
            offset: i64 = -1,
            leader_epoch: i32 [4..] = -1,
        }
    }

    /// Asks whether what a consumer has read was truncated.
    mod offset_for_leader_epoch {
        Request { replica_id: i32 [3..] = -2, topics: Vec<Topic> }
        Topic { topic: String, partitions: Vec<Partition> }
        Partition { partition: i32, current_leader_epoch: i32 = -1, leader_epoch: i32 }
        Response { throttle_time_ms: i32, topics: Vec<TopicResponse> }
        TopicResponse { topic: String, partitions: Vec<PartitionResponse> }
        PartitionResponse {
            error_code: ErrorCode,
            partition: i32,
            leader_epoch: i32 = -1,
            end_offset: i64 = -1,
        }
    }

    /// Moves partitions' starts forward.
    mod delete_records {
        Request { topics: Vec<Topic>, timeout_ms: i32 }
        Topic { name: String, partitions: Vec<Partition> }
        Partition { partition_index: i32, offset: i64 }
        Response { throttle_time_ms: i32, topics: Vec<TopicResponse> }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse { partition_index: i32, low_watermark: i64, error_code: ErrorCode }
    }
}
