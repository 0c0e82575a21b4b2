//! Who is calling, and what they may do.
//!
//! Invariant: a node that requires credentials does nothing for a caller unless that is the
//! administrator, or a user whose credential and right are in this node's copy of the metadata
//! at that moment. No decision needs a quorum. What one node forwards, the next does not judge
//! again: nodes know each other by mutual TLS.
//!
//! A door takes its connections from a [`Listener`], turns credentials into a [`Caller`], and
//! passes that to the service layer, which asks [`Node::authorize`].

pub(crate) mod acl;
mod basic;
mod caller;
mod config;
mod expiry;
mod listener;
mod login;
mod quota;
pub(crate) mod rules;
pub(crate) mod scram;
mod seats;
mod socket;
mod tls;

pub use asof_proto::v1::Operation;
use asof_proto::v1::{Reason, Refusal};

pub(crate) use self::{
    basic::Identify,
    listener::Listener,
    login::Guard,
    seats::Seat,
    socket::{Reader, Socket, Writer},
    tls::{Certificates, Port},
};
use self::{basic::unauthenticated, caller::Who, rules::Rules};
pub use self::{
    caller::{Caller, Resource},
    config::{Admin, Identity, PeerTls, Security},
};
use crate::{Node, call::quoted};

enum Verdict {
    Allowed,
    Denied,
    Anonymous,
    Revoked,
}

impl Node {
    /// Refuses unless `caller` may do `operation` to `resource`.
    pub fn authorize(
        &self,
        caller: &Caller,
        operation: Operation,
        resource: Resource<'_>,
    ) -> Result<(), Refusal> {
        match self.judge(caller, |rules, login| rules.allows(login, operation, resource)) {
            Verdict::Allowed => Ok(()),
            Verdict::Anonymous => Err(unauthenticated()),
            Verdict::Revoked => Err(revoked(caller)),
            Verdict::Denied => {
                let message = format!(
                    "the user {} lacks the right {} on {resource}; `asof acl allow` grants it",
                    quoted(caller.principal()),
                    operation.name(),
                );
                let denied = resource.kind().into();
                Err(Refusal { denied, ..Refusal::new(Reason::Denied, message) })
            }
        }
    }

    /// Whether `caller` may do `operation` to `resource`.
    pub fn allows(&self, caller: &Caller, operation: Operation, resource: Resource<'_>) -> bool {
        let verdict = self.judge(caller, |rules, login| rules.allows(login, operation, resource));
        matches!(verdict, Verdict::Allowed)
    }

    /// Refuses unless `caller` has logged in, with a credential that still holds.
    pub(crate) fn check_login(&self, caller: &Caller) -> Result<(), Refusal> {
        match self.judge(caller, |_, _| true) {
            Verdict::Allowed => Ok(()),
            Verdict::Anonymous => Err(unauthenticated()),
            Verdict::Denied | Verdict::Revoked => Err(revoked(caller)),
        }
    }

    /// As in Kafka, the right to create on the cluster covers every topic.
    pub(crate) fn authorize_creation(&self, caller: &Caller, topic: &str) -> Result<(), Refusal> {
        (self.authorize(caller, Operation::Create, Resource::Cluster))
            .or_else(|_| self.authorize(caller, Operation::Create, Resource::Topic(topic)))
    }

    /// As in Kafka, whoever may write to some topic may have a producer id.
    pub(crate) fn authorize_producer(&self, caller: &Caller) -> Result<(), Refusal> {
        match self.judge(caller, Rules::may_write_somewhere) {
            Verdict::Allowed => Ok(()),
            _ => self.authorize(caller, Operation::IdempotentWrite, Resource::Cluster),
        }
    }

    pub(crate) fn requires_credentials(&self) -> bool {
        self.guard.get().is_some()
    }

    fn judge(&self, caller: &Caller, allows: impl Fn(&Rules, &caller::Login) -> bool) -> Verdict {
        if !self.requires_credentials() {
            return Verdict::Allowed;
        }
        match &caller.0 {
            Who::Anonymous => Verdict::Anonymous,
            Who::Node | Who::Admin(_) => Verdict::Allowed,
            Who::User(login) => match &*self.catalog.rules.read() {
                rules if !rules.is_current(login) => Verdict::Revoked,
                rules if allows(rules, login) => Verdict::Allowed,
                _ => Verdict::Denied,
            },
        }
    }
}

fn revoked(caller: &Caller) -> Refusal {
    let user = quoted(caller.principal());
    let message = format!("the user {user} was deleted, or its password was changed");
    Refusal::new(Reason::Unauthenticated, message)
}
