//! What an operator may ask about the nodes, and of them.
//!
//! The rules that depend on the record alone are the catalog's. Those that depend on which nodes
//! are up are here, and only spare the operator a wait: no leader takes a step that costs a quorum.

use std::collections::BTreeMap;

use asof_proto::{
    GroupId, NodeId, TopicId,
    v1::{self, NodeState, Reason, Refusal},
};
use asof_raft::{LEVEL, Replica};

use super::roster::DEFAULT_MOVE_RATE;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, invalid, view_failed},
    catalog::topic::check_name,
    service::Target,
    wire::{self, NodeRecord, Placement, TopicRecord, membership_command::Kind, request},
};

/// Below this, one request of entries would take more than half a minute.
const MIN_MOVE_RATE: u64 = 64 << 10;

fn some_nodes(nodes: &[u32]) -> Result<(), Refusal> {
    if nodes.is_empty() { Err(invalid("name at least one node")) } else { Ok(()) }
}

impl Node {
    /// The nodes, and the moves under way. Needs no quorum.
    pub async fn list_nodes(&self, caller: &Caller) -> Result<v1::ListNodesResponse, Refusal> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        self.refresh_metadata(Deadline::after_ms(0)).await?;
        let is_member = |it: &Replica| it.members().all().contains(&self.host.me());
        if self.host.is_removed() || !self.metadata.get().is_some_and(is_member) {
            return Err(Refusal::new(Reason::Busy, "this node is not a member of the cluster"));
        }
        let cluster = self.catalog.cluster().map_err(view_failed)?;
        let is_recorded = cluster.is_some();
        let cluster = cluster.unwrap_or_default();
        let topics = self.catalog.everything_placed().map_err(view_failed)?;
        let (partitions, loads) = self.loads(&cluster, &topics);

        let (peers, founding) = (self.host.peers(), self.host.founding());
        let voters = founding.map(|it| self.metadata_holders(&it)).unwrap_or_default();
        let describe = |node: v1::Node| {
            let NodeRecord { address, rack, draining, .. } =
                cluster.node(node.id).cloned().unwrap_or_default();
            let peer = peers.iter().find(|peer| peer.node.0 == node.id);
            let info = v1::NodeInfo {
                id: node.id,
                state: if draining { NodeState::Drained } else { NodeState::Active }.into(),
                up: node.up,
                address: node.address,
                peer_address: address,
                rack,
                level: peer.map_or(Some(LEVEL), |peer| peer.level),
                votes: voters.contains(&NodeId(node.id)),
                ..v1::NodeInfo::default()
            };
            (node.id, info)
        };
        let mut nodes: BTreeMap<_, _> = self.nodes().into_iter().map(describe).collect();
        nodes.retain(|&id, _| !is_recorded || cluster.node(id).is_some());
        let mut moving = Vec::new();
        for (&(topic, partition), load) in partitions.iter().zip(&loads) {
            let (group, placement) = (topic.group(partition), &load.placement);
            for id in placement.holders() {
                let Some(node) = nodes.get_mut(&id) else { continue };
                if node.state() == NodeState::Drained {
                    node.set_state(NodeState::Draining);
                }
                if group != GroupId::METADATA {
                    node.replicas += 1;
                    node.leads += u32::from(self.host.leader(group) == Some(NodeId(id)));
                    node.moving += u32::from(
                        placement.arriving().chain(placement.leaving()).any(|it| it == id),
                    );
                }
            }
            // No move begins without a leader, so one that waits for that is named too.
            let is_stuck =
                is_recorded && !load.is_led && load.must_move(|id| cluster.is_active(id));
            let is_listed = placement.is_moving() || is_stuck;
            moving.extend(is_listed.then_some((topic, partition, placement)));
        }
        let queued =
            loads.iter().filter(|it| is_recorded && it.must_move(|id| cluster.is_active(id)));
        Ok(v1::ListNodesResponse {
            nodes: nodes.into_values().collect(),
            queued: queued.count() as u32,
            moves: self.describe_moves(moving).await,
            level: self.host.level(),
            balancing: !cluster.manual,
            move_bytes_per_second: cluster.move_rate.unwrap_or(DEFAULT_MOVE_RATE),
        })
    }

    async fn describe_moves(&self, moving: Vec<(&TopicRecord, u32, &Placement)>) -> Vec<v1::Move> {
        if moving.is_empty() {
            return Vec::new();
        }
        let mut ends = BTreeMap::new();
        for (node, report) in self.gather_reports().await {
            let end = |it: &wire::ReplicaReport| ((it.topic, it.partition, node.0), it.end);
            ends.extend(report.replicas.iter().map(end));
        }
        let describe = |(topic, partition, placement): (&TopicRecord, u32, &Placement)| {
            let end_on = |node: u32| ends.get(&(topic.id, partition, node)).copied().unwrap_or(0);
            let end = placement.holders().into_iter().map(end_on).max().unwrap_or(0);
            let obstacle = match placement.goal.iter().find(|&&it| !self.host.is_up(NodeId(it))) {
                _ if self.host.leader(topic.group(partition)).is_none() => {
                    "it has no leader".into()
                }
                Some(node) => format!("node {node} is down"),
                None => String::new(),
            };
            v1::Move {
                topic: topic.name.clone(),
                partition,
                from: if placement.is_moving() {
                    placement.from.clone()
                } else {
                    placement.goal.clone()
                },
                to: placement.goal.clone(),
                end,
                copied: placement.arriving().map(end_on).min().unwrap_or(end),
                obstacle,
            }
        };
        moving.into_iter().map(describe).collect()
    }

    /// Starts moving every replica off some nodes, or stops doing so.
    pub async fn drain_nodes(
        &self,
        caller: &Caller,
        request: v1::DrainNodesRequest,
    ) -> Result<(), CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let v1::DrainNodesRequest { nodes, undo, timeout_ms } = request;
        some_nodes(&nodes)?;
        let deadline = Deadline::after_ms(timeout_ms);
        self.sync_metadata(deadline).await?;
        let cluster = self.catalog.cluster().map_err(view_failed)?.unwrap_or_default();
        let staying: Vec<u32> =
            cluster.active().map(|it| it.id).filter(|id| !nodes.contains(id)).collect();
        if !undo && staying.len() >= 3 {
            self.check_majority_up(&staying)?;
        }
        self.change_membership(Kind::Drain(wire::Drain { nodes, undo }), deadline).await
    }

    fn check_majority_up(&self, nodes: &[u32]) -> Result<(), Refusal> {
        let up = nodes.iter().filter(|&&node| self.host.is_up(NodeId(node))).count();
        match up * 2 > nodes.len() {
            true => Ok(()),
            false => Err(invalid(format!(
                "that would leave only nodes {nodes:?}, of which {up} are up, and cost a quorum; \
                 start the others first"
            ))),
        }
    }

    /// Takes drained nodes out of the cluster.
    pub async fn remove_nodes(
        &self,
        caller: &Caller,
        request: v1::RemoveNodesRequest,
    ) -> Result<(), CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        some_nodes(&request.nodes)?;
        let remove = Kind::Remove(wire::Remove { nodes: request.nodes });
        self.change_membership(remove, Deadline::after_ms(request.timeout_ms)).await
    }

    /// Starts moving a partition, or calls its move off.
    pub async fn move_partition(
        &self,
        caller: &Caller,
        request: v1::MovePartitionRequest,
    ) -> Result<(), CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let v1::MovePartitionRequest { topic, partition, nodes, timeout_ms } = request;
        let deadline = Deadline::after_ms(timeout_ms);
        self.sync_metadata(deadline).await?;
        let topic = self.find_topic(&topic, 0, deadline).await?;
        Target::new(&topic, partition)?;
        let (now, pinned) = (topic.placement(partition), !nodes.is_empty());
        let goal = match pinned {
            true => nodes,
            false if now.is_moving() => now.from,
            false => now.goal,
        };
        if pinned && goal.iter().all(|&id| self.node_ids().contains(&NodeId(id))) {
            self.check_majority_up(&goal)?;
        }
        let partition = Some(topic.name_of(partition));
        let places = vec![wire::Place { partition, goal, pinned, after_epoch: None }];
        self.change_membership(Kind::Place(wire::Places { places }), deadline).await
    }

    /// Starts giving every partition of a topic another number of replicas.
    pub async fn set_replicas(
        &self,
        caller: &Caller,
        request: v1::SetReplicasRequest,
    ) -> Result<(), CallError> {
        let v1::SetReplicasRequest { topic, replicas, timeout_ms } = request;
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        check_name(&topic)?;
        let resize = Kind::Resize(wire::Resize { topic, replicas });
        self.change_membership(resize, Deadline::after_ms(timeout_ms)).await
    }

    /// Turns balancing on or off, or limits the rate of moves.
    pub async fn set_balancing(
        &self,
        caller: &Caller,
        request: v1::SetBalancingRequest,
    ) -> Result<(), CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let move_rate = request.move_bytes_per_second;
        if move_rate.is_some_and(|rate| (1..MIN_MOVE_RATE).contains(&rate)) {
            let message =
                format!("the rate is at least {MIN_MOVE_RATE} bytes a second, or 0 for no limit");
            return Err(invalid(message).into());
        }
        let tune = wire::Tune { move_rate, manual: request.automatic.map(|automatic| !automatic) };
        self.change_membership(Kind::Tune(tune), Deadline::after_ms(request.timeout_ms)).await
    }

    /// Has a partition's preferred node lead it. False if it already did.
    pub(crate) async fn elect_preferred(
        &self,
        caller: &Caller,
        target: &Target,
        deadline: Deadline,
    ) -> Result<bool, Refusal> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let leader = self.find_leader(target, deadline).await?;
        let preferred = target.holders.first().filter(|_| target.group.topic >= TopicId::FIRST);
        let Some(&preferred) = preferred.filter(|&&node| node != leader) else { return Ok(false) };
        self.require_level(1, "moving a lead", deadline).await?;
        self.ask(leader, target.group, request::Kind::HandLead(preferred.0), deadline).await?;
        match self.checked_position(target, deadline).await? {
            (leader, _) if leader == preferred => Ok(true),
            _ => Err(Refusal::new(Reason::Busy, format!("node {preferred} is down or behind"))),
        }
    }
}
