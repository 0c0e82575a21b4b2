//! Who is calling, and what they may do.

mod caller;

pub use asof_proto::v1::Operation;
use asof_proto::v1::{Reason, Refusal};

use self::caller::Who;
pub use self::caller::{Caller, Resource};
use crate::Node;

impl Node {
    /// Refuses unless `caller` may do `operation` to `resource`.
    pub fn authorize(
        &self,
        caller: &Caller,
        operation: Operation,
        resource: Resource<'_>,
    ) -> Result<(), Refusal> {
        if self.allows(caller, operation, resource) {
            return Ok(());
        }
        let message = format!("{:?} lacks {operation:?} on {resource}", caller.principal());
        Err(Refusal { denied: resource.kind().into(), ..Refusal::new(Reason::Denied, message) })
    }

    /// Whether `caller` may do `operation` to `resource`.
    pub fn allows(&self, caller: &Caller, _: Operation, _: Resource<'_>) -> bool {
        matches!(caller.0, Who::Anonymous | Who::Node)
    }
}
