//! Delivering one source's outputs, for as long as this node leads it.
//!
//! Invariant: `done` passes an output only once its target has said, from committed state, that
//! it has it. Whatever fails is read from the source again, so a courier that waits holds nothing.

use std::{ops::Range, sync::Arc, time::Duration};

use asof_proto::GroupId;
use asof_raft::{Bug, blocking};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    Node,
    relay::{Packer, Progress, Reached, Source},
    wire::Receipt,
};

/// Progress is committed at the source no more often than this.
const SETTLE_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_DELAY_MIN: Duration = Duration::from_millis(20);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(1);

/// Pays a source's debts whenever this node leads it, until its replica stops.
pub(super) async fn attend(node: Arc<Node>, source: impl Source) {
    let (replica, mut books) = (source.replica(), source.books());
    let work = async {
        while books.wait_for(|books| source.debt(books).outputs() > 0).await.is_ok() {
            let mut routes = node.host.watch_routes();
            if replica.leading().is_none() {
                drop(routes.changed().await);
                continue;
            }
            Box::pin(pay(&node, &source)).await;
        }
    };
    tokio::select! {
        biased;
        () = replica.stopped() => {}
        () = work => {}
    }
}

/// Delivers until nothing is owed, or this node no longer leads.
pub(super) async fn pay(node: &Node, source: &impl Source) {
    Courier { node, source, reached: Reached::new() }.run().await;
}

/// Why a stretch was not delivered whole.
enum Setback {
    Unreadable(std::io::Error),
    /// This target did not take its piece.
    Target(GroupId, String),
}

struct Courier<'a, S> {
    node: &'a Node,
    source: &'a S,
    reached: Reached,
}

impl<S: Source> Courier<'_, S> {
    async fn run(mut self) {
        let (replica, mut debts) = (self.source.replica(), self.source.books());
        let (mut done, mut delay) = (Progress::default(), RETRY_DELAY_MIN);
        let mut settle_at = Instant::now() + SETTLE_INTERVAL;
        loop {
            let debt = self.source.debt(&debts.borrow_and_update());
            if debt.outputs() == 0 || replica.leading().is_none() {
                return;
            }
            done = done.max(debt.from);
            if done > debt.from && Instant::now() >= settle_at {
                // If this fails, it is tried again, here or by the next leader.
                drop(self.source.settle(done).await);
                settle_at = Instant::now() + SETTLE_INTERVAL;
                continue;
            }
            if done.position >= debt.to.position {
                drop(timeout_at(settle_at, debts.changed()).await);
                continue;
            }
            match self.deliver_stretch(done).await {
                Ok(further) => {
                    (done, delay) = (further, RETRY_DELAY_MIN);
                    if done.position >= debt.to.position {
                        sleep(self.source.linger()).await;
                    }
                }
                Err(setback) => {
                    sleep(delay).await;
                    delay = (delay * 2).min(RETRY_DELAY_MAX);
                    self.wait_out(setback).await;
                }
            }
        }
    }

    async fn deliver_stretch(&mut self, from: Progress) -> Result<Progress, Setback> {
        let (node, source) = (self.node, self.source.replica().group());
        if Bug::CutBeforeDelivery.is_planted(node.host.env()) {
            // A delivery is otherwise over before a cut has read the ends.
            sleep(RETRY_DELAY_MAX / 2).await;
        }
        let _slot = node.relay.any.acquire().await;
        let stretch = self.source.read(from.position).await.map_err(Setback::Unreadable)?;
        let _heavy_slot = match stretch.is_heavy {
            true => node.relay.heavy.acquire().await.ok(),
            false => None,
        };
        let (onward, append_time) = (&stretch.onward, stretch.append_time);
        let mut packer = match stretch.is_indivisible {
            true => Packer::all_at_once(stretch.outputs),
            false => Packer::new(stretch.outputs),
        };
        while !packer.is_done {
            let reached = self.reached.clone();
            let pack = move || packer.next_round(&reached).map(|pieces| (packer, pieces));
            let pieces;
            (packer, pieces) =
                blocking(node.host.env(), pack).await.map_err(Setback::Unreadable)?;
            let deliveries = pieces.into_iter().map(|mut piece| async move {
                if let Some(time_ms) = append_time {
                    piece.batch = piece.batch.with_append_time(time_ms);
                }
                let (target, Range { start: first, end }) = (piece.target, piece.positions.clone());
                let answer = match node.deliver(source, piece, onward.clone()).await {
                    Err(_) if Bug::DeliverOnce.is_planted(node.host.env()) => {
                        Ok(Receipt { first, end, ..Receipt::default() })
                    }
                    answer => answer,
                };
                (target, end, answer)
            });
            for (target, end, answer) in join_all(deliveries).await {
                let last = answer.map_err(|why| Setback::Target(target, why.message))?;
                let reached = last.end;
                let noted = self.source.landed(target, last).await;
                noted.map_err(|why| Setback::Target(target, why.to_string()))?;
                let known = self.reached.entry(target).or_default();
                *known = reached.max(*known);
                if reached < end {
                    return Err(Setback::Target(target, format!("it goes on from {reached}")));
                }
            }
        }
        Ok(Progress { position: stretch.end, count: from.count + packer.count + stretch.withdrawn })
    }

    /// Waits, without a slot, for another attempt to have a chance.
    async fn wait_out(&self, setback: Setback) {
        let replica = self.source.replica();
        let source = replica.group();
        match setback {
            Setback::Unreadable(error) => tracing::warn!(%source, "cannot relay: {error}"),
            Setback::Target(target, why) => {
                tracing::debug!(%source, %target, "a delivery must wait: {why}");
                let mut books = self.source.books();
                let is_paid = |books: &S::Books| self.source.debt(books).outputs() == 0;
                tokio::select! {
                    biased;
                    () = replica.not_leading() => {}
                    () = async { drop(books.wait_for(is_paid).await) } => {}
                    () = self.node.wait_for_target(target) => {}
                }
            }
        }
    }
}
