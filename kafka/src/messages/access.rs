//! Logging in, users, ACLs and quotas.

messages! {
    /// Chooses a SASL mechanism. After version 0, the tokens follow as bare frames.
    mod sasl_handshake {
        Request { mechanism: String }
        Response { error_code: ErrorCode, mechanisms: Vec<String> }
    }

    /// Carries one SASL token each way.
    mod sasl_authenticate {
        Request { auth_bytes: Secret }
        Response {
            error_code: ErrorCode,
            error_message: Option<String>,
            auth_bytes: Secret,
            session_lifetime_ms: i64 [1..],
        }
    }

    /// Lists the ACLs that match a filter.
    mod describe_acls {
        Request {
            resource_type_filter: i8,
            resource_name_filter: Option<String>,
            pattern_type_filter: i8,
            principal_filter: Option<String>,
            host_filter: Option<String>,
            operation: i8,
            permission_type: i8,
        }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
            resources: Vec<Resource>,
        }
        Resource { resource_type: i8, resource_name: String, pattern_type: i8, acls: Vec<Entry> }
        Entry { principal: String, host: String, operation: i8, permission_type: i8 }
    }

    /// Adds ACLs.
    mod create_acls {
        Request { creations: Vec<Creation> }
        Creation {
            resource_type: i8,
            resource_name: String,
            resource_pattern_type: i8,
            principal: String,
            host: String,
            operation: i8,
            permission_type: i8,
        }
        Response { throttle_time_ms: i32, results: Vec<CreationResponse> }
        CreationResponse { error_code: ErrorCode, error_message: Option<String> }
    }

    /// Removes the ACLs that match filters, each of which is laid out as DescribeAcls is.
    mod delete_acls {
        Request { filters: Vec<crate::describe_acls::Request> }
        Response { throttle_time_ms: i32, filter_results: Vec<FilterResponse> }
        FilterResponse {
            error_code: ErrorCode,
            error_message: Option<String>,
            matching_acls: Vec<Deleted>,
        }
        Deleted {
            error_code: ErrorCode,
            error_message: Option<String>,
            resource_type: i8,
            resource_name: String,
            pattern_type: i8,
            principal: String,
            host: String,
            operation: i8,
            permission_type: i8,
        }
    }

    /// Lists quotas.
    mod describe_client_quotas {
        Request { components: Vec<Component>, strict: bool }
        Component { entity_type: String, match_type: i8, _match: Option<String> }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
            entries: Option<Vec<Entry>>,
        }
        Entry { entity: Vec<crate::alter_client_quotas::Entity>, values: Vec<Value> }
        Value { key: String, value: Float }
    }

    /// Sets or removes quotas.
    mod alter_client_quotas {
        Request { entries: Vec<Entry>, validate_only: bool }
        Entry { entity: Vec<Entity>, ops: Vec<Op> }
        Entity { entity_type: String, entity_name: Option<String> }
        Op { key: String, value: Float, remove: bool }
        Response { throttle_time_ms: i32, entries: Vec<EntryResponse> }
        EntryResponse { error_code: ErrorCode, error_message: Option<String>, entity: Vec<Entity> }
    }

    /// Lists users and their mechanisms.
    mod describe_user_scram_credentials {
        Request { users: Option<Vec<User>> }
        User { name: String }
        Response {
            throttle_time_ms: i32,
            error_code: ErrorCode,
            error_message: Option<String>,
            results: Vec<UserResponse>,
        }
        UserResponse {
            user: String,
            error_code: ErrorCode,
            error_message: Option<String>,
            credential_infos: Vec<Credential>,
        }
        Credential { mechanism: i8, iterations: i32 }
    }

    /// Adds, replaces and removes users' credentials.
    mod alter_user_scram_credentials {
        Request { deletions: Vec<Deletion>, upsertions: Vec<Upsertion> }
        Deletion { name: String, mechanism: i8 }
        Upsertion {
            name: String,
            mechanism: i8,
            iterations: i32,
            salt: Bytes,
            salted_password: Secret,
        }
        Response { throttle_time_ms: i32, results: Vec<UserResponse> }
        UserResponse { user: String, error_code: ErrorCode, error_message: Option<String> }
    }
}
