//! Topics and their settings.

messages! {
    /// Creates topics.
    mod create_topics {
        Request { topics: Vec<Topic>, timeout_ms: i32 = 60_000, validate_only: bool }
        Topic {
            name: String,
            num_partitions: i32,
            replication_factor: i16,
            assignments: Vec<Assignment>,
            configs: Vec<Config>,
        }
        Assignment { partition_index: i32, broker_ids: Vec<i32> }
        Config { name: String, value: Option<String> }
        Response { throttle_time_ms: i32, topics: Vec<TopicResponse> }
        TopicResponse {
            name: String,
            topic_id: Uuid [7..],
            error_code: ErrorCode,
            error_message: Option<String>,
            num_partitions: i32 [5..] = -1,
            replication_factor: i16 [5..] = -1,
            configs: Option<Vec<ConfigResponse>> [5..],
        }
        ConfigResponse {
            name: String,
            value: Option<String>,
            read_only: bool,
            config_source: i8 = -1,
            is_sensitive: bool,
        }
    }

    /// Deletes topics.
    mod delete_topics {
        Request { topics: Vec<Topic> [6..], topic_names: Vec<String> [..6], timeout_ms: i32 }
        Topic { name: Option<String>, topic_id: Uuid }
        Response { throttle_time_ms: i32, responses: Vec<TopicResponse> }
        TopicResponse {
            name: Option<String>,
            topic_id: Uuid [6..],
            error_code: ErrorCode,
            error_message: Option<String> [5..],
        }
    }

    /// Adds partitions to topics.
    mod create_partitions {
        Request { topics: Vec<Topic>, timeout_ms: i32, validate_only: bool }
        Topic { name: String, count: i32, assignments: Option<Vec<Assignment>> }
        Assignment { broker_ids: Vec<i32> }
        Response { throttle_time_ms: i32, results: Vec<TopicResponse> }
        TopicResponse { name: String, error_code: ErrorCode, error_message: Option<String> }
    }

    /// Reads settings.
    mod describe_configs {
        Request {
            resources: Vec<Resource>,
            include_synonyms: bool,
            include_documentation: bool [3..],
        }
        Resource {
            resource_type: i8,
            resource_name: String,
            configuration_keys: Option<Vec<String>>,
        }
        Response { throttle_time_ms: i32, results: Vec<ResourceResponse> }
        ResourceResponse {
            error_code: ErrorCode,
            error_message: Option<String>,
            resource_type: i8,
            resource_name: String,
            configs: Vec<Config>,
        }
        Config {
            name: String,
            value: Option<String>,
            read_only: bool,
            config_source: i8 = -1,
            is_sensitive: bool,
            synonyms: Vec<Synonym>,
            config_type: i8 [3..],
            documentation: Option<String> [3..],
        }
        Synonym { name: String, value: Option<String>, source: i8 }
    }

    /// Replaces all of a resource's settings.
    mod alter_configs {
        Request { resources: Vec<Resource>, validate_only: bool }
        Resource { resource_type: i8, resource_name: String, configs: Vec<Config> }
        Config { name: String, value: Option<String> }
        Response { throttle_time_ms: i32, responses: Vec<ResourceResponse> }
        ResourceResponse {
            error_code: ErrorCode,
            error_message: Option<String>,
            resource_type: i8,
            resource_name: String,
        }
    }

    /// Changes some of a resource's settings.
    mod incremental_alter_configs {
        Request { resources: Vec<Resource>, validate_only: bool }
        Resource { resource_type: i8, resource_name: String, configs: Vec<Config> }
        Config { name: String, config_operation: i8, value: Option<String> }
        Response { throttle_time_ms: i32, responses: Vec<ResourceResponse> }
        ResourceResponse {
            error_code: ErrorCode,
            error_message: Option<String>,
            resource_type: i8,
            resource_name: String,
        }
    }
}
