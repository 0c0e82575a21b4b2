//! One task for each replica: starts it, then keeps its claim, its elections, its membership
//! and its log in order. It sleeps, with no timer, while nothing needs doing.

use std::{
    convert::Infallible,
    io,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use asof_log::Term;
use futures_util::future::join_all;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{Replica, Role, election::Canvass, local::RETRY_DELAY};
use crate::{
    Bug, Fault, ReplicaId,
    env::durably,
    peer::{Claim, SILENCE, Session},
    wire::{self, Body},
};

const CANVASS_DELAY_MIN: Duration = Duration::from_millis(10);
const CANVASS_DELAY_MAX: Duration = Duration::from_secs(1);
/// A claim ends the wait for another's election, so asking again is rarely needed. Each time takes
/// a turn of this length, or thousands of waiting groups would hold up the elections.
const INQUIRY_TIME: Duration = Duration::from_millis(100);
/// Canvasses in which a better candidate is left to stand.
const DEFERRING_ROUNDS: u32 = 4;
/// The time an election gets. It doubles with each that fails, so slow disks can finish one.
const ELECTION_TIME_MIN: Duration = Duration::from_millis(250);
const ELECTION_TIME_MAX: Duration = Duration::from_secs(4);

/// Everything that can change what a replica should be doing.
pub(super) struct Changes {
    woken: watch::Receiver<()>,
    liveness: watch::Receiver<()>,
}

impl Changes {
    pub(super) async fn next(&mut self) {
        tokio::select! {
            biased;
            Ok(()) = self.liveness.changed() => {}
            _ = self.woken.changed() => {}
        }
    }
}

/// How the search for a leader has gone since the last one was known.
#[derive(Default)]
struct Search {
    canvasses: u32,
    elections: u32,
    /// The last canvass found another replica leading, or about to.
    is_left_to_another: bool,
}

impl Replica {
    pub(super) async fn supervise(self) {
        let local = &self.0.local;
        let ended = local.stopped.run_until_cancelled(self.run()).await;
        self.set_claim(None);
        self.halt().await;
        if let (Some(Err(error)), false) = (ended, local.stopped.is_cancelled()) {
            local.shared.fail(Fault::Replica { group: self.group(), cause: error.to_string() });
        }
    }

    async fn run(&self) -> io::Result<Infallible> {
        self.begin(Box::pin(self.recover()).await?);
        tokio::select! {
            biased;
            failed = self.keep_engine() => failed,
            never = self.keep_claim() => match never {},
            never = self.keep_led() => match never {},
            never = self.keep_members() => match never {},
            never = self.keep_log() => match never {},
            never = self.keep_purged() => match never {},
        }
    }

    pub(super) fn changes(&self) -> Changes {
        Changes {
            woken: self.0.local.woken.subscribe(),
            liveness: self.0.local.shared.peers.liveness.subscribe(),
        }
    }

    async fn keep_claim(&self) -> Infallible {
        let mut changes = self.changes();
        loop {
            let term = self.0.local.applied.borrow().map_or(Term(0), |applied| applied.term);
            let leads = self.role() == Role::Leader(term)
                && (self.may_lead() || self.ignores_quorum_loss());
            self.set_claim(leads.then_some(term));
            self.steadily(|steady| steady.handle_liveness(self));
            changes.next().await;
        }
    }

    /// A claim that lapses with its quorum would hide these bugs.
    fn ignores_quorum_loss(&self) -> bool {
        let bugs = [Bug::NoAdmissionCheck, Bug::StaleEnd];
        bugs.iter().any(|bug| bug.is_planted(&*self.0.local.shared.env))
    }

    fn set_claim(&self, claim: Option<Term>) {
        if self.leading() == claim {
            return;
        }
        let group = self.group();
        match claim {
            Some(term) => tracing::info!(%group, %term, "leading"),
            None => tracing::info!(%group, "no longer in the lead"),
        }
        self.0.claim.send_replace(claim);
        self.0.local.shared.peers.set_own_claim(group, claim);
        self.wake();
    }

    /// Follows the leader, or looks for one.
    async fn keep_led(&self) -> Infallible {
        let mut changes = self.changes();
        let mut search = Search::default();
        let mut presented = None;
        loop {
            let mut again_at = None;
            if let Some(claim) = self.followed() {
                search = Search::default();
                *self.0.election_until.lock() = None;
                if !Box::pin(self.present(claim, &mut presented)).await {
                    again_at = Some(Instant::now() + RETRY_DELAY);
                }
            } else if matches!(self.role(), Role::Leader(_)) {
                search = Search::default();
            } else if let Some(until) = self.election_under_way() {
                again_at = Some(until);
            } else if self.may_lead() || self.0.local.log.doubt().is_some() {
                again_at = Some(Box::pin(self.canvass(&mut search)).await);
            } else {
                search = Search::default();
            }
            let pause = async {
                sleep_until(again_at.unwrap_or_else(Instant::now)).await;
                if search.is_left_to_another {
                    let _turn = self.0.local.shared.inquiries.acquire().await;
                    sleep(INQUIRY_TIME).await;
                }
            };
            tokio::select! {
                biased;
                () = changes.next() => {}
                () = pause, if again_at.is_some() => {}
            }
        }
    }

    /// Tells the leader that this replica is listening, once for each connection either way.
    /// With no heartbeats, it would otherwise stay behind until the next write.
    async fn present(&self, leader: Claim, presented: &mut Option<(Claim, Weak<Session>)>) -> bool {
        let Some(session) = self.0.local.shared.peers.live(leader.node) else { return false };
        let over = Arc::downgrade(&session);
        if presented.as_ref().is_some_and(|(to, by)| *to == leader && by.ptr_eq(&over)) {
            return true;
        }
        let answer = session.control.call(Some(self.group()), Body::Present(wire::Empty {}));
        let is_heard = matches!(timeout(SILENCE, answer).await, Ok(Ok(Body::Yes(_))));
        *presented = is_heard.then_some((leader, over));
        is_heard
    }

    /// Asks the other voters where they stand, acts on that, and says when to ask again.
    async fn canvass(&self, search: &mut Search) -> Instant {
        let (local, shared) = (&self.0.local, &self.0.local.shared);
        let members = self.membership();
        let ask = |voter: ReplicaId| async move {
            let session = shared.peers.member(voter)?;
            let answer = session.control.call(Some(self.group()), Body::Canvass(wire::Empty {}));
            match timeout(SILENCE, answer).await {
                Ok(Ok(Body::Standing(standing))) => Some((voter, standing.into())),
                _ => None,
            }
        };
        let answers = join_all(members.voters().into_iter().map(ask)).await;
        let canvass = Canvass {
            me: shared.me,
            members: &members,
            preference: &self.0.preference,
            answers: answers.into_iter().flatten().chain([(shared.me, self.standing())]).collect(),
        };
        search.is_left_to_another = canvass.answers.values().any(|answer| answer.leading);
        if let Some(held) = canvass.most_held().filter(|&held| held < local.log.doubt()) {
            // A failure here stops the node by way of the store.
            drop(durably(|done| local.log.lower_doubt(held, done)).await);
        }
        let jitter = |delay: Duration| delay + delay * (shared.env.random() % 256) as u32 / 512;
        let doubled = |min: Duration, times: u32| min * (1 << times.min(10));
        if self.election_under_way().is_none()
            && canvass.should_stand(search.canvasses < DEFERRING_ROUNDS)
        {
            let time = doubled(ELECTION_TIME_MIN, search.elections).min(ELECTION_TIME_MAX);
            *search = Search { elections: search.elections + 1, ..Search::default() };
            self.0.is_standing.store(true, Ordering::Relaxed);
            self.stand(jitter(time)).await;
            self.0.is_standing.store(false, Ordering::Relaxed);
            return Instant::now();
        }
        search.canvasses = search.canvasses.saturating_add(1);
        let delay = doubled(CANVASS_DELAY_MIN, search.canvasses - 1).min(CANVASS_DELAY_MAX);
        Instant::now() + jitter(delay)
    }

    /// Calls an election when its turn comes, and waits until it is decided or out of `time`.
    async fn stand(&self, time: Duration) {
        let _turn = self.0.local.shared.elections.acquire().await;
        let is_needless = || self.followed().is_some() || !self.may_lead();
        if is_needless() || self.election_under_way().is_some() {
            return;
        }
        let Some(raft) = self.awake().await else { return };
        // That may have taken as long as the disk hung.
        if is_needless() {
            return;
        }
        let until = Instant::now() + time;
        *self.0.election_until.lock() = Some(until);
        let mut changes = self.changes();
        drop(raft.trigger().elect(false).await);
        while Instant::now() < until && self.leading().is_none() && !is_needless() {
            drop(timeout_at(until, changes.next()).await);
        }
        if matches!(self.role(), Role::Leader(_)) {
            *self.0.election_until.lock() = None;
        }
    }

    /// Drops what has been folded away.
    async fn keep_purged(&self) -> Infallible {
        let mut woken = self.0.local.woken.subscribe();
        loop {
            if let Some(through) = self.0.applier.purge_due() {
                Box::pin(self.purge(through)).await;
            }
            drop(woken.changed().await);
        }
    }

    /// Mends damage that anything has found, and saves checkpoints.
    async fn keep_log(&self) -> Infallible {
        let (local, applier) = (&self.0.local, &self.0.applier);
        let mut changes = self.changes();
        loop {
            if applier.is_checkpoint_due() {
                Box::pin(applier.save_checkpoint()).await;
            }
            if Box::pin(local.mend()).await.is_ok() {
                changes.next().await;
            } else {
                sleep(RETRY_DELAY).await;
            }
        }
    }
}
