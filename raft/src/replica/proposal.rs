//! Proposing a command, and learning whether it committed.

use std::sync::Arc;

use asof_log::{LogIndex, Term};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use openraft::{errors::ClientWriteError, impls::ProgressResponder, raft::ClientWriteResult};
use tokio::sync::{
    oneshot::{self, error::TryRecvError},
    watch,
};

use super::{NoQuorum, Replica, engine::Writer};
use crate::{
    Command,
    adapter::machine::Applied,
    types::{Raft, Types},
};

type Outcome = BoxFuture<'static, Option<Applied>>;

/// An entry that is in the leader's log.
pub struct Proposal {
    outcome: Outcome,
    claim: watch::Receiver<Option<Term>>,
    term: Term,
}

impl Proposal {
    /// The entry's index and the machine's answer. `None` as soon as this node can no longer
    /// expect to learn the outcome: the entry may still commit, now or later.
    pub async fn committed(mut self) -> Option<(LogIndex, Bytes)> {
        tokio::select! {
            biased;
            outcome = self.outcome => outcome,
            _ = self.claim.wait_for(|&claim| claim != Some(self.term)) => None,
        }
    }
}

impl Replica {
    /// Appends `command` if this replica still leads in `term`. An error means that it is not
    /// in the log. Because this waits to learn which, commands proposed one after another
    /// never leave a hole between them. Call [`Self::confirm`] first.
    pub async fn propose(&self, term: Term, command: Command) -> Result<Proposal, NoQuorum> {
        if self.0.local.is_yielding.load(std::sync::atomic::Ordering::Relaxed) {
            return Err(NoQuorum::Unconfirmed);
        }
        let outcome = loop {
            if let Some(applied) = self.steadily(|steady| steady.propose(self, term, &command)) {
                break applied.ok_or(NoQuorum::Unconfirmed)?.map(Result::ok).boxed();
            }
            if let Writer::Openraft(raft) = self.writer().await.ok_or(NoQuorum::Unconfirmed)? {
                break Box::pin(write(raft, term, command)).await?;
            }
        };
        Ok(Proposal { outcome, claim: self.0.claim.subscribe(), term })
    }
}

async fn write(raft: Arc<Raft>, term: Term, command: Command) -> Result<Outcome, NoQuorum> {
    let (responder, result) = ProgressResponder::complete_only();
    let write = raft.write(command).responder(responder).with_leader(term.0);
    write.await.map_err(|_| NoQuorum::Unconfirmed)?;
    // openraft takes requests in order, so it has dealt with the write once it runs this.
    drop(raft.with_raft_state(|_| ()).await);
    let outcome = outcome_of(result)?;
    Ok(outcome.inspect(move |_| drop(raft)).boxed())
}

/// For a write that openraft has dealt with. An error means that it was not appended.
fn outcome_of(
    mut result: oneshot::Receiver<ClientWriteResult<Types>>,
) -> Result<impl Future<Output = Option<Applied>>, NoQuorum> {
    let early = match result.try_recv() {
        Ok(Err(ClientWriteError::ForwardToLeader(_))) => return Err(NoQuorum::Unconfirmed),
        early => early,
    };
    Ok(async move {
        let result = match early {
            Ok(result) => result,
            Err(TryRecvError::Closed) => return None,
            Err(TryRecvError::Empty) => result.await.ok()?,
        };
        result.ok().map(|written| (LogIndex(written.log_id.index), written.data))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_write_that_openraft_dropped_as_it_stopped_has_an_unknown_outcome() {
        let (responder, result) = oneshot::channel();
        drop(responder);
        assert_eq!(outcome_of(result).unwrap().await, None);
    }
}
