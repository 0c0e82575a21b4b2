//! A client that archives a partition, and trims what it has archived.
//!
//! Invariant: no record is trimmed before it has been read. So a replica's final read can be
//! put after the archive, and the checkers judge a whole log. What they cannot judge is judged
//! here: a start never passes what was asked for, and an exact one never moves back.

use std::sync::Arc;

use asof_node::{Caller, Node};
use asof_proto::v1;
use rand::RngExt;

use super::{TOPIC, net::CLIENTS, recorder::Recorder, workload::Habits};
use crate::{
    check::Anomaly,
    history::{Note, Reply, Seen, Step},
};

const WAIT_MS: u32 = 600;

/// What is known of a partition's start.
#[derive(Default)]
pub struct Trims {
    /// The log from offset 0 on, as it was read.
    pub archive: Vec<Seen>,
    /// The highest start that has been asked for.
    asked: u64,
    /// The highest start that a node has reported.
    pub reported: u64,
}

impl Recorder {
    /// Judges a start that a node reported. If it is exact, `floor` is the highest that had
    /// been reported when the question was asked.
    pub fn judge_start(&self, partition: u32, start: u64, floor: u64) {
        let asked = self.trims(partition, |trims| {
            trims.reported = trims.reported.max(start);
            trims.asked
        });
        let (anomaly, why) = if start > asked {
            (Anomaly::LostWrite, format!("though nothing from {asked} on was trimmed"))
        } else if start < floor {
            (Anomaly::StaleEnd, format!("after it was known to start at {floor}"))
        } else {
            return;
        };
        let message = format!("partition {partition} was said to start at {start}, {why}");
        self.note(Note::Violation { anomaly, message });
    }
}

pub async fn trim_for_ever(mut habits: Habits, partition: u32) {
    loop {
        habits.net.sleep(CLIENTS, habits.dice.random_range(50..900)).await;
        let keep = if habits.dice.random_bool(0.3) { 0 } else { habits.dice.random_range(0..60) };
        habits.any_node().trim(partition, keep).await;
    }
}

impl super::client::Client {
    /// Archives the partition, and trims all but its last `keep` records. Says whether it did.
    pub async fn trim(&self, partition: u32, keep: u64) -> bool {
        let recorder = &self.recorder;
        let from = recorder.trims(partition, |trims| trims.archive.len());
        let read = self.read(partition, from as u64, None, WAIT_MS).await;
        let Step::Ok(Reply::Records { records, .. }) = read else { return false };
        let (before, floor) = recorder.trims(partition, |trims| {
            trims.archive.extend(records.into_iter().skip(trims.archive.len() - from));
            let before = (trims.archive.len() as u64).saturating_sub(keep);
            trims.asked = trims.asked.max(before);
            (before, trims.reported)
        });
        let request = v1::TrimRequest {
            topic: TOPIC.into(),
            partition,
            before: Some(before),
            timeout_ms: WAIT_MS,
            ..Default::default()
        };
        let trim = |node: Arc<Node>| async move { node.trim(&Caller::ANONYMOUS, request).await };
        let Ok(Ok(trimmed)) = self.call(WAIT_MS, trim).await else { return false };
        recorder.judge_start(partition, trimmed.start, floor.max(before));
        recorder.trace.count("trims: acknowledged", 1);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::{super::trace::Trace, *};

    #[test]
    fn a_start_may_neither_pass_what_was_asked_nor_move_back() {
        let judged = |start, floor| {
            let recorder = Recorder::new(Trace::default());
            recorder.trims(0, |trims| trims.asked = 10);
            recorder.judge_start(0, start, floor);
            recorder.history().notes().find_map(|(_, note)| match note {
                Note::Violation { anomaly, .. } => Some(*anomaly),
                _ => None,
            })
        };
        assert_eq!((judged(5, 5), judged(10, 5)), (None, None));
        assert_eq!(judged(11, 5), Some(Anomaly::LostWrite));
        assert_eq!(judged(4, 5), Some(Anomaly::StaleEnd));
    }
}
