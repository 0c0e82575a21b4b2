//! A full scrub of every node, on request.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use asof_proto::{
    GroupId, NodeId,
    v1::{NodeVerification, Refusal, VerifyResponse},
};
use asof_raft::ScrubProgress;
use futures_util::{
    StreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::Deadline,
    wire::{reply, request},
};

/// Scrubs that one node runs at once. A further one ends the oldest, which starts again if it
/// is still wanted.
const MAX_SCRUBS: usize = 8;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

const CONNECT_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct Scrub {
    id: u64,
    progress: watch::Receiver<ScrubProgress>,
    repaired_before: u64,
}

/// The scrubs that were asked of this node.
#[derive(Default)]
pub(crate) struct Scrubs(Mutex<VecDeque<Scrub>>);

impl Node {
    /// Has every node check and mend its files. The last response has them all done.
    pub fn verify(
        self: &Arc<Self>,
        caller: &Caller,
    ) -> Result<BoxStream<'static, VerifyResponse>, Refusal> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let id = self.host.env().random();
        let begun = |node: NodeId| NodeVerification { node: node.0, ..NodeVerification::default() };
        let nodes: Vec<_> = self.node_ids().into_iter().map(begun).collect();
        let step = move |(node, nodes): (Arc<Self>, Vec<NodeVerification>)| async move {
            if nodes.iter().all(|state| state.done) {
                return None;
            }
            let nodes = join_all(nodes.into_iter().map(|state| node.advance(id, state))).await;
            Some((VerifyResponse { nodes: nodes.clone() }, (node, nodes)))
        };
        Ok(stream::unfold((self.clone(), nodes), step).boxed())
    }

    async fn advance(&self, id: u64, state: NodeVerification) -> NodeVerification {
        if state.done {
            return state;
        }
        let (node, question) = (NodeId(state.node), request::Kind::Verify(id));
        // Just after a start, a node that is running may not be connected yet.
        let mut routes = self.host.watch_routes();
        let connected = async { while !self.host.is_up(node) && routes.changed().await.is_ok() {} };
        drop(timeout(CONNECT_PATIENCE, connected).await);
        match self.ask(node, GroupId::METADATA, question, Deadline::after_ms(0)).await {
            Ok(reply::Kind::Verification(state)) => state,
            _ => {
                let problems = vec![format!("node {node} is down, and was not checked")];
                NodeVerification { problems, done: true, ..state }
            }
        }
    }

    /// Starts the scrub `id` unless it is running, and reports on it after a moment.
    pub(super) async fn verification(&self, id: u64) -> NodeVerification {
        let mut scrub = self.find_or_start_scrub(id);
        let ended = async { while scrub.progress.changed().await.is_ok() {} };
        let done = timeout(PROGRESS_INTERVAL, ended).await.is_ok();
        if done {
            self.scrubs.0.lock().retain(|scrub| scrub.id != id);
        }
        let progress = scrub.progress.borrow().clone();
        let describe = |(group, problem): &(Option<GroupId>, String)| {
            format!("{}: {problem}", self.name_of(*group))
        };
        NodeVerification {
            node: self.id().0,
            checked_bytes: progress.checked_bytes,
            repaired: self.host.repaired() - scrub.repaired_before,
            problems: progress.problems.iter().map(describe).collect(),
            done,
        }
    }

    fn find_or_start_scrub(&self, id: u64) -> Scrub {
        let mut scrubs = self.scrubs.0.lock();
        if let Some(scrub) = scrubs.iter().find(|scrub| scrub.id == id) {
            return scrub.clone();
        }
        let (sender, progress) = watch::channel(ScrubProgress::default());
        let scrub = Scrub { id, progress, repaired_before: self.host.repaired() };
        if scrubs.len() == MAX_SCRUBS {
            scrubs.pop_front();
        }
        scrubs.push_back(scrub.clone());
        let host = self.host.clone();
        self.host.spawn(async move {
            tokio::select! {
                biased;
                () = host.scrub(&sender) => {}
                () = sender.closed() => {}
            }
        });
        scrub
    }

    fn name_of(&self, group: Option<GroupId>) -> String {
        let Some(group) = group else { return "the journal or manifest".to_owned() };
        let topics = self.catalog.topics().unwrap_or_default();
        match topics.iter().find(|topic| topic.id == group.topic.0) {
            Some(topic) => format!("{}/{}", topic.name, group.partition),
            None if group == GroupId::METADATA => "the metadata group".to_owned(),
            None => format!("group {group}"),
        }
    }
}
