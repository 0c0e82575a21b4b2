//! Showing a record's key or value as its schema reads it.
//!
//! An id's schema never changes, so this node's own copy will do, and no quorum is needed.

use asof_proto::v1::{Reason, Refusal};
use asof_registry::{store::Version, unframe};
use bytes::Bytes;

use crate::{
    Node,
    access::{Caller, Operation},
    call::{Deadline, effectless},
};

/// A payload that names a schema.
pub(crate) struct Decoded {
    /// A version with that schema, which the caller may read.
    pub version: Version,
    /// One line of JSON, or what is wrong with the payload.
    pub json: Result<String, String>,
}

impl Node {
    /// `None` if `payload` names no schema that this node knows.
    pub(crate) async fn decode(
        &self,
        caller: &Caller,
        payload: &Bytes,
        deadline: Deadline,
    ) -> Result<Option<Decoded>, Refusal> {
        let Ok((id, body)) = unframe(payload) else { return Ok(None) };
        let mut uses: Vec<Version> = self.catalog.schemas.read(|store| store.uses(id).collect());
        if uses.is_empty() {
            return Ok(None);
        }
        self.permitted(caller, Operation::Read, &mut uses);
        let version = uses.into_iter().min_by_key(|it| it.is_deleted).ok_or_else(|| {
            let message = format!("{:?} may read no subject of schema {id}", caller.principal());
            Refusal::new(Reason::Denied, message)
        })?;
        let (registry, body) = (self.catalog.schemas.clone(), payload.slice_ref(body));
        let decode = move || Ok(registry.schema(id)?.decode(&body).map_err(|it| it.to_string()));
        let json = self.with_parser(deadline, decode).await.map_err(effectless)?;
        Ok(Some(Decoded { version, json }))
    }
}
