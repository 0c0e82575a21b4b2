//! One member of a group, and the choice of a protocol that all of them speak.

use std::{collections::BTreeSet, time::Duration};

use asof_proto::{
    consumer,
    v1::{Ground, JoinRequest, Objection, Protocol},
};
use bytes::Bytes;
use prost::Message;
use tokio::time::Instant;

use crate::{
    groups::{
        Caller,
        limits::{ITEM_BYTES, MAX_NAME_BYTES, MAX_PROTOCOLS, SESSION_TIMEOUT_MS},
    },
    wire::MemberRecord,
};

pub(super) struct Member {
    pub record: MemberRecord,
    heard_at: Instant,
    /// Its Join, while that waits for the other members.
    pub joining: Option<Caller>,
    /// Its Sync, while that waits for the leader's.
    pub syncing: Option<Caller>,
    /// It has sent Sync in this generation.
    pub has_synced: bool,
}

impl Member {
    pub(super) fn new(now: Instant, record: MemberRecord) -> Self {
        Self { record, heard_at: now, joining: None, syncing: None, has_synced: false }
    }

    pub(super) fn touch(&mut self, now: Instant) {
        self.heard_at = now;
    }

    /// A member that waits for an answer cannot send heartbeats, and is not expected to.
    pub(super) fn expires_at(&self) -> Option<Instant> {
        let session = Duration::from_millis(self.record.session_timeout_ms.into());
        (self.joining.is_none() && self.syncing.is_none()).then(|| self.heard_at + session)
    }
}

impl MemberRecord {
    /// The member that `request` describes, under the given id.
    pub(in crate::groups) fn requested(id: String, request: &JoinRequest) -> Self {
        // Copied, so that a member does not pin the buffer that its request arrived in.
        let copy = |protocol: &Protocol| Protocol {
            name: protocol.name.clone(),
            metadata: Bytes::copy_from_slice(&protocol.metadata),
        };
        Self {
            id,
            instance_id: request.instance_id.clone(),
            client_id: request.client_id.clone(),
            client_host: request.client_host.clone(),
            session_timeout_ms: request.session_timeout_ms,
            rebalance_timeout_ms: match request.rebalance_timeout_ms {
                0 => request.session_timeout_ms,
                ms => ms,
            },
            protocols: request.protocols.iter().map(copy).collect(),
            assignment: Bytes::new(),
        }
    }

    pub(in crate::groups) fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|known| known.name == protocol).map(|known| &known.metadata)
    }

    /// The topics that a consumer subscribes to, if they can be told.
    pub(super) fn topics(&self) -> Option<BTreeSet<String>> {
        consumer::decode_subscription(&self.protocols.first()?.metadata)
    }

    /// With room for the roster to name it as leader, and any of its protocols as the chosen one.
    pub(super) fn weight(&self) -> usize {
        let longest_name = self.protocols.iter().map(|protocol| protocol.name.len()).max();
        ITEM_BYTES + self.encoded_len() + self.id.len() + longest_name.unwrap_or(0)
    }
}

/// What can be said against a Join without looking at its group.
pub(in crate::groups) fn check(request: &JoinRequest) -> Result<(), Objection> {
    if !SESSION_TIMEOUT_MS.contains(&request.session_timeout_ms) {
        let (least, most) = SESSION_TIMEOUT_MS.into_inner();
        let message = format!("the session timeout must be from {least} to {most} ms");
        return Err(Objection::new(Ground::InvalidSessionTimeout, message));
    }
    if request.protocol_type.is_empty() || request.protocols.is_empty() {
        let message = "a member needs a protocol type and at least one protocol";
        return Err(Objection::new(Ground::InconsistentProtocol, message));
    }
    let mut names = [&request.protocol_type, &request.client_id, &request.client_host]
        .into_iter()
        .chain(&request.instance_id)
        .chain(request.protocols.iter().map(|protocol| &protocol.name));
    if request.protocols.len() > MAX_PROTOCOLS || names.any(|name| name.len() > MAX_NAME_BYTES) {
        let message = format!(
            "a member has at most {MAX_PROTOCOLS} protocols, and ids and names of at most \
             {MAX_NAME_BYTES} bytes"
        );
        return Err(Objection::new(Ground::InvalidRequest, message));
    }
    Ok(())
}

/// Of the protocols that all members speak, the one that most of them like best. A tie goes
/// to the first member's preference.
pub(super) fn select_protocol<'a>(members: &[&'a MemberRecord]) -> Option<&'a str> {
    let names = |member: &'a MemberRecord| member.protocols.iter().map(|p| p.name.as_str());
    let common: Vec<&str> = names(members.first()?)
        .filter(|name| members.iter().all(|member| member.metadata(name).is_some()))
        .collect();
    let votes: Vec<&str> = (members.iter())
        .filter_map(|member| names(member).find(|name| common.contains(name)))
        .collect();
    common.into_iter().rev().max_by_key(|name| votes.iter().filter(|&vote| vote == name).count())
}
