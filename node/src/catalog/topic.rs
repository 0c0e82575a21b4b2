//! The rules for a topic's name and size, and where its replicas go. No I/O.

use asof_proto::{
    GroupId, NodeId, TopicId,
    v1::{self, Reason, Refusal},
};
use asof_raft::ReplicaId;

use crate::{
    call::{invalid, quoted},
    wire::TopicRecord,
};

const MAX_NAME_BYTES: usize = 249;
/// Each running replica takes memory, so a mistyped count must not be obeyed.
pub(super) const MAX_REPLICAS_PER_NODE: u64 = 20_000;

pub(crate) fn unknown_topic(name: &str) -> Refusal {
    let message = format!("there is no topic {}; `asof topic create` makes one", quoted(name));
    Refusal::new(Reason::UnknownTopic, message)
}

/// Kafka's rule, so that a name that works here works for its clients.
pub(crate) fn check_name(name: &str) -> Result<(), Refusal> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(is_allowed)
        && !matches!(name, "." | "..")
    {
        return Ok(());
    }
    Err(invalid(format!(
        "{} is not a valid topic name: use 1 to {MAX_NAME_BYTES} ASCII letters, digits, '.', '_' \
         and '-', other than \".\" and \"..\"",
        quoted(name)
    )))
}

pub(crate) fn check_size(partitions: u32, replicas: u32, nodes: usize) -> Result<(), Refusal> {
    if partitions == 0 {
        Err(invalid("a topic needs at least one partition"))
    } else if replicas as usize > nodes {
        let nodes = if nodes == 1 { "1 node".to_owned() } else { format!("{nodes} nodes") };
        Err(invalid(format!("{replicas} replicas need as many nodes, and the cluster has {nodes}")))
    } else if ![1, 3, 5].contains(&replicas) {
        Err(invalid(format!("a topic has 1, 3 or 5 replicas, not {replicas}")))
    } else {
        Ok(())
    }
}

impl TopicRecord {
    pub(crate) fn group(&self, partition: u32) -> GroupId {
        GroupId { topic: TopicId(self.id), partition }
    }

    /// A partition's first members, the preferred leader first.
    pub(crate) fn founders(&self, partition: u32) -> Vec<ReplicaId> {
        let turn = (self.first + u64::from(partition)) as usize;
        let growth = self.growths.iter().rfind(|growth| growth.from_partition <= partition);
        let nodes = growth.map_or(&self.nodes, |growth| &growth.nodes);
        let count = nodes.len().max(1);
        let stated = [growth.map_or(0, |growth| growth.replicas), self.dealt_replicas];
        let replicas = stated.into_iter().find(|&replicas| replicas > 0).unwrap_or(self.replicas);
        let dealt = nodes.iter().cycle().skip(turn % count).take(replicas as usize);
        let mut founders: Vec<ReplicaId> = dealt
            .map(|member| ReplicaId { node: NodeId(member.node), incarnation: member.incarnation })
            .collect();
        // Varies the second choice, so that a dead node's leads are shared out.
        if let [_, others @ ..] = founders.as_mut_slice() {
            others.rotate_left((turn / count).checked_rem(others.len()).unwrap_or(0));
        }
        founders
    }

    pub(crate) fn describe(&self) -> v1::Topic {
        v1::Topic {
            name: self.name.clone(),
            id: self.id,
            partitions: self.partitions,
            replicas: self.replicas,
            settings: self.all_settings(),
            overridden: self.settings.keys().cloned().collect(),
            trail: self.is_trail,
            restored_from: Some(self.restored_from.clone()).filter(|id| !id.is_empty()),
            restoring: self.is_restoring(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Member;

    #[test]
    fn names_follow_kafkas_rule() {
        for good in ["a", "orders.v2_eu-1", "...", &"x".repeat(249)] {
            assert_eq!(check_name(good), Ok(()));
        }
        for bad in ["", ".", "..", "../x", "a/b", "a b", "é", "a\0", &"x".repeat(250)] {
            assert_eq!(check_name(bad).unwrap_err().reason(), Reason::Invalid, "{bad:?}");
        }
    }

    #[test]
    fn a_message_never_repeats_control_characters() {
        let message = check_name("\u{1b}[2J\n").unwrap_err().message;
        assert!(!message.chars().any(char::is_control), "{message:?}");
    }

    #[test]
    fn replicas_leaders_and_successors_are_spread_evenly() {
        let nodes = (1..=5).map(|node| Member { node, incarnation: 0 }).collect();
        let topic = TopicRecord { replicas: 3, nodes, first: 7, ..TopicRecord::default() };
        let placed: Vec<Vec<NodeId>> = (0..100).map(|partition| topic.holders(partition)).collect();
        for node in (1..=5).map(NodeId) {
            assert_eq!(placed.iter().filter(|holders| holders.contains(&node)).count(), 60);
            let led: Vec<_> = placed.iter().filter(|holders| holders[0] == node).collect();
            assert_eq!(led.len(), 20);
            assert_eq!(led.iter().filter(|holders| holders[1] == led[0][1]).count(), 10);
        }
    }

    #[test]
    fn replicas_stop_at_the_documented_limit() {
        let most = crate::documented("Replicas of a partition") as u32;
        assert_eq!((1..100).rfind(|&replicas| check_size(1, replicas, 100).is_ok()), Some(most));
    }
}
