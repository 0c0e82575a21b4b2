//! Consumer groups and their members.

messages! {
    /// Joins a group's next generation.
    mod join_group {
        Request {
            group_id: String,
            session_timeout_ms: i32,
            rebalance_timeout_ms: i32 [1..] = -1,
            member_id: String,
            group_instance_id: Option<String> [5..],
            protocol_type: String,
            protocols: Vec<Protocol>,
            reason: Option<String> [8..],
        }
        Protocol { name: String, metadata: Bytes }
        Response {
            throttle_time_ms: i32 [2..],
            error_code: ErrorCode,
            generation_id: i32 = -1,
            protocol_type: Option<String> [7..],
            protocol_name: Option<String>,
            leader: String,
            skip_assignment: bool [9..],
            member_id: String,
            members: Vec<Member>,
        }
        Member { member_id: String, group_instance_id: Option<String> [5..], metadata: Bytes }
    }

    /// Hands out, or waits for, a generation's assignments.
    mod sync_group {
        Request {
            group_id: String,
            generation_id: i32,
            member_id: String,
            group_instance_id: Option<String> [3..],
            protocol_type: Option<String> [5..],
            protocol_name: Option<String> [5..],
            assignments: Vec<Assignment>,
        }
        Assignment { member_id: String, assignment: Bytes }
        Response {
            throttle_time_ms: i32 [1..],
            error_code: ErrorCode,
            protocol_type: Option<String> [5..],
            protocol_name: Option<String> [5..],
            assignment: Bytes,
        }
    }

    /// Keeps a member in its group.
    mod heartbeat {
        Request {
            group_id: String,
            generation_id: i32,
            member_id: String,
            group_instance_id: Option<String> [3..],
        }
        Response { throttle_time_ms: i32 [1..], error_code: ErrorCode }
    }

    /// Removes members from a group.
    mod leave_group {
        Request { group_id: String, member_id: String [..3], members: Vec<Member> [3..] }
        Member {
            member_id: String,
            group_instance_id: Option<String>,
            reason: Option<String> [5..],
        }
        Response {
            throttle_time_ms: i32 [1..],
            error_code: ErrorCode,
            members: Vec<MemberResponse> [3..],
        }
        MemberResponse {
            member_id: String,
            group_instance_id: Option<String>,
            error_code: ErrorCode,
        }
    }

    /// Describes groups and their members.
    mod describe_groups {
        Request { groups: Vec<String>, include_authorized_operations: bool [3..] }
        Response { throttle_time_ms: i32 [1..], groups: Vec<Group> }
        Group {
            error_code: ErrorCode,
            group_id: String,
            group_state: String,
            protocol_type: String,
            protocol_data: String,
            members: Vec<Member>,
            authorized_operations: i32 [3..] = UNREPORTED,
        }
        Member {
            member_id: String,
            group_instance_id: Option<String> [4..],
            client_id: String,
            client_host: String,
            member_metadata: Bytes,
            member_assignment: Bytes,
        }
    }

    /// Lists the groups that a broker coordinates.
    mod list_groups {
        Request { states_filter: Vec<String> [4..], types_filter: Vec<String> [5..] }
        Response { throttle_time_ms: i32 [1..], error_code: ErrorCode, groups: Vec<Group> }
        Group {
            group_id: String,
            protocol_type: String,
            group_state: String [4..],
            group_type: String [5..],
        }
    }

    /// Deletes groups that have no members.
    mod delete_groups {
        Request { groups_names: Vec<String> }
        Response { throttle_time_ms: i32, results: Vec<GroupResponse> }
        GroupResponse { group_id: String, error_code: ErrorCode }
    }
}
