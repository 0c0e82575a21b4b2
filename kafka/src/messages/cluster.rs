//! Finding out what a cluster serves, and where.

messages! {
    /// Lists the requests and versions that are served.
    mod api_versions {
        Request { client_software_name: String [3..], client_software_version: String [3..] }
        Response { error_code: ErrorCode, api_keys: Vec<Api>, throttle_time_ms: i32 [1..] }
        + {
            0 => supported_features: Vec<SupportedFeature> [3..],
            1 => finalized_features_epoch: i64 [3..] = -1,
            2 => finalized_features: Vec<FinalizedFeature> [3..],
        }
        Api { api_key: i16, min_version: i16, max_version: i16 }
        SupportedFeature { name: String, min_version: i16, max_version: i16 }
        FinalizedFeature { name: String, max_version_level: i16, min_version_level: i16 }
    }

    /// Lists brokers, topics and leaders.
    mod metadata {
        Request {
            topics: Option<Vec<Topic>>,
            allow_auto_topic_creation: bool [4..] = true,
            include_cluster_authorized_operations: bool [8..11],
            include_topic_authorized_operations: bool [8..],
        }
        Topic { topic_id: Uuid [10..], name: Option<String> }
        Response {
            throttle_time_ms: i32 [3..],
            brokers: Vec<Broker>,
            cluster_id: Option<String> [2..],
            controller_id: i32 [1..] = -1,
            topics: Vec<TopicResponse>,
            cluster_authorized_operations: i32 [8..11] = UNREPORTED,
        }
        Broker { node_id: i32, host: String, port: i32, rack: Option<String> [1..] }
        TopicResponse {
            error_code: ErrorCode,
            name: Option<String>,
            topic_id: Uuid [10..],
            is_internal: bool [1..],
            partitions: Vec<PartitionResponse>,
            topic_authorized_operations: i32 [8..] = UNREPORTED,
        }
        PartitionResponse {
            error_code: ErrorCode,
            partition_index: i32,
            leader_id: i32,
            leader_epoch: i32 [7..] = -1,
            replica_nodes: Vec<i32>,
            isr_nodes: Vec<i32>,
            offline_replicas: Vec<i32> [5..],
        }
    }

    /// Lists the brokers.
    mod describe_cluster {
        Request { include_cluster_authorized_operations: bool, endpoint_type: i8 [1..] = 1 }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
            endpoint_type: i8 [1..] = 1,
            cluster_id: String,
            controller_id: i32 = -1,
            brokers: Vec<Broker>,
            cluster_authorized_operations: i32 = UNREPORTED,
        }
        Broker { broker_id: i32, host: String, port: i32, rack: Option<String> }
    }

    /// Finds the broker for a group's requests.
    mod find_coordinator {
        Request { key: String [..4], key_type: i8 [1..], coordinator_keys: Vec<String> [4..] }
        Response {
            throttle_time_ms: i32 [1..],
            error_code: ErrorCode [..4],
            error_message: Option<String> [1..4],
            node_id: i32 [..4],
            host: String [..4],
            port: i32 [..4],
            coordinators: Vec<Coordinator> [4..],
        }
        Coordinator {
            key: String,
            node_id: i32,
            host: String,
            port: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
        }
    }
}
