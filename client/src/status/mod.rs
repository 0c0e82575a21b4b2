//! Asking how a cluster is doing. Invariant: every request here is safe to send twice.

mod types;

use asof_proto::v1;

pub use self::types::{
    AuditLag, ClusterStatus, NodeStatus, NodeVerification, PartitionStatus, ReplicaState,
    ReplicaStatus,
};
use crate::{
    Client, Error,
    call::{SILENCE, refusal_in},
    error::root_cause,
};

impl Client {
    /// The nodes, and the partitions that need attention. Works without a quorum.
    pub async fn status(&self) -> Result<ClusterStatus, Error> {
        let asked = self.ask(self.plan(), |connection, _| async move {
            connection.admin().status(v1::StatusRequest { all: false }).await
        });
        let status = asked.await?.0.into_inner();
        self.learn(status.nodes.iter().filter_map(|status| status.node.as_ref()));
        Ok(ClusterStatus::from_wire(status))
    }

    /// Has every reachable node check all its files and repair what it can.
    /// Calls `on_progress` at least once a second, and returns the last reports.
    pub async fn verify(
        &self,
        mut on_progress: impl FnMut(&[NodeVerification]),
    ) -> Result<Vec<NodeVerification>, Error> {
        let started = self.ask(self.plan(), |connection, _| async move {
            connection.admin().verify(v1::VerifyRequest {}).await
        });
        let (response, server) = started.await?;
        let mut stream = response.into_inner();
        let mut reports = Vec::new();
        let cut_off = |why: &str| Error::Unreachable(format!("{server} stopped reporting: {why}"));
        loop {
            let message = tokio::time::timeout(self.timeout().max(SILENCE), stream.message()).await;
            match message.map_err(|_| cut_off("it fell silent"))? {
                Ok(Some(progress)) => {
                    reports = progress.nodes.into_iter().map(NodeVerification::from_wire).collect();
                    on_progress(&reports);
                }
                Ok(None) if !reports.is_empty() && reports.iter().all(|it| it.done) => {
                    return Ok(reports);
                }
                Ok(None) => return Err(cut_off("the check is unfinished")),
                Err(status) => {
                    let refusal = refusal_in(&status);
                    return Err(refusal.map_or_else(|| cut_off(&root_cause(&status)), Error::from));
                }
            }
        }
    }
}
