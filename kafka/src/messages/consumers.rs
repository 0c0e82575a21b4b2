//! The consumer protocol (KIP-848), in which a group's coordinator assigns the partitions.

use crate::{
    DecodeError,
    wire::{Reader, Wire, Writer},
};

messages! {
    /// Joins, stays in or leaves a group, and says which partitions the member owns.
    mod consumer_group_heartbeat {
        Request {
            group_id: String,
            member_id: String,
            member_epoch: i32,
            instance_id: Option<String>,
            rack_id: Option<String>,
            rebalance_timeout_ms: i32 = -1,
            subscribed_topic_names: Option<Vec<String>>,
            subscribed_topic_regex: Option<String> [1..],
            server_assignor: Option<String>,
            topic_partitions: Option<Vec<TopicPartitions>>,
        }
        TopicPartitions { topic_id: Uuid, partitions: Vec<i32> }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
            member_id: Option<String>,
            member_epoch: i32,
            heartbeat_interval_ms: i32,
            assignment: Option<Assignment>,
        }
        Assignment { topic_partitions: Vec<TopicPartitions> }
    }

    /// Describes groups of this protocol, and their members.
    mod consumer_group_describe {
        Request { group_ids: Vec<String>, include_authorized_operations: bool }
        Response { throttle_time_ms: i32, groups: Vec<Group> }
        Group {
            error_code: ErrorCode,
            error_message: Option<String>,
            group_id: String,
            group_state: String,
            group_epoch: i32,
            assignment_epoch: i32,
            assignor_name: String,
            members: Vec<Member>,
            authorized_operations: i32 = UNREPORTED,
        }
        Member {
            member_id: String,
            instance_id: Option<String>,
            rack_id: Option<String>,
            member_epoch: i32,
            client_id: String,
            client_host: String,
            subscribed_topic_names: Vec<String>,
            subscribed_topic_regex: Option<String>,
            assignment: Assignment,
            target_assignment: Assignment,
            member_type: i8 [1..] = -1,
        }
        Assignment { topic_partitions: Vec<TopicPartitions> }
        TopicPartitions { topic_id: Uuid, topic_name: String, partitions: Vec<i32> }
    }
}

/// A structure that may be null has a byte before it, which is negative if it is.
impl Wire for Option<consumer_group_heartbeat::Assignment> {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        (i8::decode(reader)? >= 0).then(|| Wire::decode(reader)).transpose()
    }

    fn encode(&self, writer: &mut Writer) {
        self.as_ref().map_or(-1_i8, |_| 1).encode(writer);
        self.iter().for_each(|assignment| assignment.encode(writer));
    }
}
