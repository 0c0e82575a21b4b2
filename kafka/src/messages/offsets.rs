//! A group's committed offsets.

messages! {
    /// Commits offsets.
    mod offset_commit {
        Request {
            group_id: String,
            generation_id_or_member_epoch: i32 = -1,
            member_id: String,
            group_instance_id: Option<String> [7..],
            retention_time_ms: i64 [..5] = -1,
            topics: Vec<Topic>,
        }
        Topic { name: String, partitions: Vec<Partition> }
        Partition {
            partition_index: i32,
            committed_offset: i64,
            committed_leader_epoch: i32 [6..] = -1,
            committed_metadata: Option<String>,
        }
        Response { throttle_time_ms: i32 [3..], topics: Vec<TopicResponse> }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse { partition_index: i32, error_code: ErrorCode }
    }

    /// Reads committed offsets.
    mod offset_fetch {
        Request {
            group_id: String [..8],
            topics: Option<Vec<Topic>> [..8],
            groups: Vec<Group> [8..],
            require_stable: bool [7..],
        }
        Group {
            group_id: String,
            member_id: Option<String> [9..],
            member_epoch: i32 [9..] = -1,
            topics: Option<Vec<Topic>>,
        }
        Topic { name: String, partition_indexes: Vec<i32> }
        Response {
            throttle_time_ms: i32 [3..],
            topics: Vec<TopicResponse> [..8],
            error_code: ErrorCode [2..8],
            groups: Vec<GroupResponse> [8..],
        }
        GroupResponse { group_id: String, topics: Vec<TopicResponse>, error_code: ErrorCode }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse {
            partition_index: i32,
            committed_offset: i64,
            committed_leader_epoch: i32 [5..] = -1,
            metadata: Option<String>,
            error_code: ErrorCode,
        }
    }

    /// Forgets committed offsets.
    mod offset_delete {
        Request { group_id: String, topics: Vec<Topic> }
        Topic { name: String, partitions: Vec<Partition> }
        Partition { partition_index: i32 }
        Response { error_code: ErrorCode, throttle_time_ms: i32, topics: Vec<TopicResponse> }
        TopicResponse { name: String, partitions: Vec<PartitionResponse> }
        PartitionResponse { partition_index: i32, error_code: ErrorCode }
    }
}
