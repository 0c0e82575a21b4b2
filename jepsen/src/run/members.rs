//! Members of one consumer group, which come and go.
//!
//! Invariant: each assignment of a partition is a process of its own, and its
//! first record is recorded as an answer to "where is the pointer?", asked
//! before the member began to join. So a rebalance excuses a repeat only back
//! to the last commit, and excuses no skip.

use std::{collections::BTreeMap, mem, time::Duration};

use asof_client::{Consumer, Error, Event, Reason};
use rand::RngExt;
use tokio::time::{Instant, timeout_at};

use super::{
    GROUP, TOPIC,
    following::{connect, incoming},
    recorder::{Feat, Pending},
    workload::{Habits, Load},
};
use crate::{
    check::Anomaly,
    history::{Actor, Call, Note, Reply, Seen, Step},
};

/// Short, so that the group soon goes on without a member that vanished.
const SESSION: Duration = Duration::from_secs(2);
const COMMITS_A_LIFE: std::ops::Range<u32> = 5..30;
const PACES_A_COMMIT: u32 = 4;

/// One partition in one assignment.
struct Lane {
    actor: Actor,
    /// Open until the first record arrives.
    question: Option<Pending>,
    /// Received since the last commit.
    records: Vec<Seen>,
    /// Past the last record, until a commit of that is acknowledged.
    uncommitted: Option<u64>,
}

pub async fn come_and_go(load: Load, mut habits: Habits) -> Result<(), Error> {
    loop {
        habits.rest().await;
        let lanes = lanes(&load);
        let joining = connect(&load, &mut habits)?.consumer(GROUP, [TOPIC]);
        let opening = joining.session_timeout(SESSION).rebalance_timeout(SESSION).open();
        let Ok(mut consumer) = opening.await else { continue };
        if let Err(error) = live(&load, &mut consumer, lanes, &mut habits).await {
            let message = format!("a member of the group did not carry on: {error}");
            load.recorder.note(Note::Violation { anomaly: Anomaly::NoProgress, message });
        }
        // The others vanish without a word, as does one that cannot reach its coordinator.
        if habits.dice.random_ratio(3, 4) {
            drop(consumer.close().await);
        }
    }
}

async fn live(
    load: &Load,
    consumer: &mut Consumer,
    mut held: BTreeMap<u32, Lane>,
    habits: &mut Habits,
) -> Result<(), Error> {
    // Time spent waiting for an assignment does not count, or a slow group would never form.
    let (mut commits_left, mut is_assigned) = (habits.dice.random_range(COMMITS_A_LIFE), false);
    while commits_left > 0 {
        let due = Instant::now() + load.pace * PACES_A_COMMIT;
        while let Ok(event) = timeout_at(due, consumer.next()).await {
            match event? {
                Some(Event::Assigned(_)) => is_assigned = true,
                Some(Event::Record(record)) => {
                    let Some(lane) = held.get_mut(&record.partition) else { continue };
                    let seen = incoming(record);
                    if let Some(question) = lane.question.take() {
                        question.complete(Step::Ok(Reply::Pointer { offset: seen.offset }));
                    }
                    lane.uncommitted = Some(seen.offset.saturating_add(1));
                    lane.records.push(seen);
                }
                Some(Event::Revoking) => {
                    commit(load, consumer, &mut held).await;
                    (held, is_assigned) = (lanes(load), false);
                }
                _ => return Err(Error::InvalidInput("its stream ended".into())),
            }
        }
        commit(load, consumer, &mut held).await;
        commits_left -= u32::from(is_assigned);
    }
    Ok(())
}

/// Every partition, as it is not yet known which the member will get.
fn lanes(load: &Load) -> BTreeMap<u32, Lane> {
    let lane = |partition| {
        let actor = load.recorder.actor(None, partition);
        let question = Some(load.recorder.invoke(actor, Call::Pointer));
        (partition, Lane { actor, question, records: Vec::new(), uncommitted: None })
    };
    (0..load.partitions).map(lane).collect()
}

async fn commit(load: &Load, consumer: &mut Consumer, held: &mut BTreeMap<u32, Lane>) {
    let mut commits = Vec::new();
    for lane in held.values_mut() {
        if !lane.records.is_empty() {
            let reply =
                Reply::Records { records: mem::take(&mut lane.records), as_of: 0, end: None };
            load.recorder.invoke(lane.actor, Call::Consume).complete(Step::Ok(reply));
        }
        if let Some(offset) = lane.uncommitted {
            commits.push(load.recorder.invoke(lane.actor, Call::Commit { offset }));
        }
    }
    if commits.is_empty() {
        return;
    }
    let outcome = match consumer.commit().await {
        Ok(()) => {
            held.values_mut().for_each(|lane| lane.uncommitted = None);
            load.recorder.achieve(Feat::GroupCommit);
            Step::Ok(Reply::Over)
        }
        Err(error) if error.reason() == Some(Reason::Rebalanced) => Step::fail(error),
        Err(error) => Step::info(error),
    };
    commits.into_iter().for_each(|pending| _ = pending.complete(outcome.clone()));
}
