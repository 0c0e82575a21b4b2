//! The names that people know rights by.

use std::fmt;

use crate::v1::{Operation, ResourceType, SetPasswordRequest};

fn lower(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_ascii_lowercase().replace('_', "-")
}

impl Operation {
    /// As `asof acl` writes it, such as `describe-configs`.
    pub fn name(self) -> String {
        lower(self.as_str_name(), "OPERATION_")
    }
}

impl ResourceType {
    /// As `asof acl` writes it, such as `transactional-id`.
    pub fn name(self) -> String {
        lower(self.as_str_name(), "RESOURCE_TYPE_")
    }
}

impl fmt::Debug for SetPasswordRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SetPasswordRequest").field("user", &self.user).finish_non_exhaustive()
    }
}
