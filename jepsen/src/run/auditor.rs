//! A client that has topics mirrored, and keeps changing their trails.
//!
//! Invariant: a partition is noted as required to be mirrored only after the alter has returned.

use std::time::Duration;

use rand::seq::IndexedRandom;

use super::{
    TOPIC, TRIMMED_TOPIC,
    pinned::Pinned,
    recorder::Feat,
    workload::{Habits, Load},
};
use crate::{history::Note, trail::Change};

const PACES_A_CHANGE: usize = 8;
const WAIT: Duration = Duration::from_secs(2);

pub async fn change_trails(nodes: Vec<Pinned>, load: Load, mut habits: Habits) {
    let mut topics = vec![(TRIMMED_TOPIC, load.trimmed()..load.trimmed() + 1)];
    topics.extend(load.mirrors_all.then_some((TOPIC, 0..load.partitions)));
    while let Some((topic, partitions)) = topics.choose(&mut habits.dice).cloned() {
        for _ in 0..PACES_A_CHANGE {
            habits.rest().await;
        }
        let client = &nodes[habits.node(&load) as usize - 1];
        match Change::random(&mut habits.dice, topic, WAIT.as_millis() as u32) {
            Change::Create(request) => drop(client.create_topic(request).await),
            Change::Grow(request) => drop(client.alter_topic(request).await),
            Change::Require(request) => {
                if client.alter_topic(request).await.is_ok() {
                    partitions.for_each(|partition| {
                        load.recorder.note(Note::AuditRequired { partition })
                    });
                    if topics.last().is_some_and(|(last, _)| *last == topic) {
                        load.recorder.achieve(Feat::AuditChange);
                    }
                }
            }
        }
    }
}
