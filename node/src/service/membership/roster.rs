//! This node's record in the metadata, and the level that the whole cluster understands.
//!
//! Invariant: a command of some level is proposed only once every node has been seen to
//! understand that level. The level is then recorded, and older releases are refused.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use asof_proto::{GroupId, NodeId, v1::Refusal};
use asof_raft::{Founding, LEVEL, PeerAddress, ReplicaId, Roster};
use tokio::time::sleep;

use crate::{
    Node,
    call::{CallError, Deadline, invalid},
    catalog::settings::is_fenced,
    wire::{
        self, ClusterRecord, Incarnation, MembershipCommand, NodeRecord, membership_command::Kind,
        metadata_command, request,
    },
};

pub(super) const DEFAULT_MOVE_RATE: u64 = 64 << 20;
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// At first the metadata group votes on up to five nodes. The rest only learn.
pub(super) fn metadata_voters(founding: &Founding) -> Vec<NodeId> {
    let count = if founding.founders.len() == 4 { 3 } else { 5 };
    founding.founders.iter().take(count).map(|founder| founder.node).collect()
}

pub(super) fn incarnation(replica: &ReplicaId) -> Incarnation {
    Incarnation { node: replica.node.0, incarnation: replica.incarnation }
}

/// What every node must understand before `command` may be proposed.
fn level_of(command: &metadata_command::Kind) -> u32 {
    use metadata_command::Kind::{Alter, Create, CreateShards, Delete, Membership};
    // Immutability was there before, but a change to it was not fenced.
    let is_new = |name: &String| is_fenced(name) && name != "immutable";
    let is_newer = |name: &String| name == "condition.headers";
    match command {
        Create(topic) if topic.is_compacted() => 2,
        Alter(change) if crate::catalog::settings::compacts(&change.settings) => 2,
        Create(topic) if topic.settings.keys().any(is_newer) => 2,
        Alter(change) if change.settings.keys().chain(&change.reset).any(is_newer) => 2,
        Create(topic) if topic.is_trail || topic.settings.keys().any(is_new) => 1,
        Alter(change) if change.settings.keys().chain(&change.reset).any(|it| is_fenced(it)) => 1,
        Create(_) | Alter(_) | Delete(_) | CreateShards(_) => 0,
        metadata_command::Kind::Cut(_) => 2,
        // Its proposer has asked every node.
        Membership(MembershipCommand { kind: Some(Kind::Raise(_)) }) => 0,
        _ => 1,
    }
}

impl Node {
    /// Refuses `what` unless every node understands `level`. See [`LEVEL`].
    pub(crate) async fn require_level(
        &self,
        level: u32,
        what: &str,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        if self.host.level() < level {
            Box::pin(self.sync_metadata(deadline)).await?;
        }
        match self.host.level() >= level {
            true => Ok(()),
            false => Err(invalid(format!(
                "{what} has to wait until every node is up and runs this release; \
                 `asof node list` shows their levels"
            ))),
        }
    }

    pub(crate) async fn require_level_of(
        &self,
        command: &wire::MetadataCommand,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        self.require_level(command.kind.as_ref().map_or(0, level_of), "this change", deadline).await
    }

    /// This node, and the nodes of the roster that are up.
    pub(super) fn live_nodes(&self) -> BTreeSet<ReplicaId> {
        self.host.peers().into_iter().filter_map(|peer| peer.live).chain([self.host.me()]).collect()
    }

    /// The metadata group's voters, as far as this node knows.
    pub(crate) fn metadata_holders(&self, founding: &Founding) -> Vec<NodeId> {
        let voters = self.catalog.voters().ok().flatten();
        voters.map_or_else(|| metadata_voters(founding), |voters| voters.holders(0))
    }

    /// How many nodes may be given replicas.
    pub(crate) fn active_count(&self) -> usize {
        let cluster = self.catalog.cluster().ok().flatten();
        cluster.map_or_else(|| self.host.peers().len() + 1, |cluster| cluster.active().count())
    }

    /// The incarnations to deal new partitions to: those that are up, if they are enough. Nodes
    /// that are next to each other are in different racks, as far as that can be.
    pub(crate) fn nodes_for(&self, replicas: u32) -> Vec<wire::Member> {
        let cluster = self.catalog.cluster().ok().flatten();
        let is_fit = |it: &ReplicaId| {
            cluster.as_ref().is_none_or(|cluster| {
                cluster.is_active(it.node.0) && !cluster.is_fenced(it.node.0, it.incarnation)
            })
        };
        let mut nodes: Vec<_> = self.live_nodes().into_iter().filter(is_fit).collect();
        if nodes.len() < replicas as usize {
            let members = self.metadata.get().map(|metadata| metadata.members().all());
            nodes.extend(members.into_iter().flatten().filter(is_fit));
        }
        // Stable, so a live incarnation is kept rather than a recorded one.
        nodes.sort_by_key(|replica| replica.node);
        nodes.dedup_by_key(|replica| replica.node);
        let rack = |it: &ReplicaId| Some(cluster.as_ref()?.node(it.node.0)?.rack.as_str());
        let turn = |it: &ReplicaId| {
            nodes.iter().filter(|other| *other < it && rack(other) == rack(it)).count()
        };
        let mut dealt = nodes.clone();
        dealt.sort_by_key(|it| (turn(it), rack(it)));
        dealt
            .iter()
            .map(|it| wire::Member { node: it.node.0, incarnation: it.incarnation })
            .collect()
    }

    /// The roster, until the metadata has one.
    pub(super) fn list_founders(&self, founding: &Founding) {
        let nodes = founding.founders.iter().map(|founder| (founder.node, PeerAddress::default()));
        self.host.set_roster(Roster { nodes: nodes.collect(), ..Roster::default() });
    }

    pub(super) fn adopt_roster(&self, cluster: &ClusterRecord) {
        let address = |node: &NodeRecord| {
            (NodeId(node.id), PeerAddress { text: node.address.clone(), overrides: node.overrides })
        };
        let replica =
            |it: &Incarnation| ReplicaId { node: NodeId(it.node), incarnation: it.incarnation };
        self.host.set_roster(Roster {
            nodes: cluster.nodes.iter().map(address).collect(),
            fenced: cluster.fenced.iter().map(replica).collect(),
            level: cluster.level,
        });
        self.host.set_move_rate(cluster.move_rate.unwrap_or(DEFAULT_MOVE_RATE));
    }

    pub(super) async fn keep_enlisted(self: Arc<Self>) {
        let founding = self.host.formed().await;
        let (mut routes, mut layout) =
            (self.host.watch_routes(), self.membership.layout.subscribe());
        let (mut last_problem, mut turn) = (None, 0);
        drop(layout.wait_for(|&is_replayed| is_replayed).await);
        while !self.host.is_removed() {
            let cluster = self.catalog.cluster().ok().flatten();
            let Some(command) = self.owed(&founding, cluster.as_ref()) else {
                let is_level = cluster.is_some_and(|cluster| cluster.level >= LEVEL);
                tokio::select! {
                    biased;
                    _ = layout.changed() => {}
                    _ = routes.changed(), if !is_level => {}
                }
                continue;
            };
            turn += 1;
            let problem = self.submit(command, turn).await.err().map(|error| error.to_string());
            if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem && turn > 20)
            {
                tracing::info!("not yet in the cluster's record, and will keep trying: {problem}");
            }
            if turn > 20 {
                last_problem = problem.clone();
            }
            if problem.is_some() || self.catalog.cluster().ok().flatten() == cluster {
                sleep(RETRY_DELAY).await;
            }
        }
    }

    /// Records another node, on its behalf. Boxed, since forwarding may lead back here.
    pub(crate) fn enlist(
        &self,
        record: NodeRecord,
        deadline: Deadline,
    ) -> futures_util::future::BoxFuture<'_, Result<(), CallError>> {
        Box::pin(self.change_membership(Kind::Enlist(record), deadline))
    }

    /// What this node has to tell the metadata group.
    fn owed(&self, founding: &Founding, cluster: Option<&ClusterRecord>) -> Option<Kind> {
        let (me, contact) = (self.host.me(), self.host.contact());
        let is_founder = founding.founders.iter().any(|founder| founder.node == me.node);
        if cluster.map_or(0, |cluster| cluster.level) < LEVEL
            && self.metadata.get()?.leading().is_some()
            && (founding.level >= LEVEL
                || self.host.peers().iter().all(|it| it.level >= Some(LEVEL)))
        {
            let founders = founding.founders.iter().map(incarnation).collect();
            let voters = metadata_voters(founding).iter().map(|node| node.0).collect();
            return Some(Kind::Raise(wire::Raise { level: LEVEL, founders, voters }));
        }
        let mut lost: Vec<_> = self.host.given_up().iter().map(incarnation).collect();
        lost.retain(|lost| cluster.is_some_and(|cluster| !cluster.fenced.contains(lost)));
        if !lost.is_empty() {
            return Some(Kind::GiveUp(wire::GiveUp { lost }));
        }
        let known = cluster.and_then(|cluster| cluster.node(me.node.0));
        let record = NodeRecord {
            id: me.node.0,
            incarnation: me.incarnation,
            address: contact.own.text.clone(),
            overrides: contact.own.overrides,
            rack: contact.rack.clone(),
            ..known.cloned().unwrap_or_default()
        };
        // A founder that is still a member is sent the log, and waits for the record to begin.
        let is_early = cluster.is_none() && is_founder && founding.founders.contains(&me);
        (known != Some(&record) && !is_early).then_some(Kind::Enlist(record))
    }

    /// A node that is joining does not know the metadata's leader, and asks its peers in turn.
    async fn submit(&self, command: Kind, turn: usize) -> Result<(), CallError> {
        let deadline = Deadline::after_ms(0);
        let mut peers = self.host.peers_and_guests();
        peers.retain(|peer| peer.level >= Some(1));
        match (command, peers.get(turn % peers.len().max(1))) {
            (Kind::Enlist(record), Some(peer)) if self.host.leader(GroupId::METADATA).is_none() => {
                let request = request::Kind::Enlist(record);
                Ok(self.ask(peer.node, GroupId::METADATA, request, deadline).await.map(drop)?)
            }
            (command, _) => self.change_membership(command, deadline).await,
        }
    }
}
