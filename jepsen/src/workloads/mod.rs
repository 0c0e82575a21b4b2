//! Workloads that have topics, operations and a checker of their own.
//!
//! Invariant: each is written once, against a [`Site`], and runs unchanged on real processes
//! and in the simulator. So it reads no clock, and takes every random choice from its site.
//!
//! A workload is a module with four items, and one line in `workloads!` below:
//!
//! | Item | What it is |
//! |---|---|
//! | `enum Call`, `enum Reply` | Its part of the history. They hold no maps |
//! | `struct Clients` | A [`Script`], made once a run by `Default` |
//! | `fn check(&mut Judge)` | Its checker |

pub mod compaction;
pub mod conditions;
mod judge;
pub mod pipeline;
mod rpc;
mod site;
pub mod transactions;

use std::{fmt, str::FromStr, sync::Arc};

use asof_proto::v1::CreateTopicRequest;
use futures_util::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use rand::SeedableRng;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    judge::Judge,
    rpc::{Answer, Errand, Miss},
    site::{Pending, Site, Venue},
};
use crate::history::{self, Note, Step};

/// What a workload's clients do. It outlives them, so it holds whatever must survive their kill.
pub(crate) trait Script: Send + Sync {
    /// The topics to make first. Each gets three replicas.
    fn topics(&self) -> Vec<CreateTopicRequest>;

    /// What the clients must [`Site::achieve`], both before the first fault and after the last.
    fn feats(&self) -> &'static [&'static str];

    /// Starts the clients, with [`Site::spawn`]. Called again whenever all have been killed.
    fn start(self: Arc<Self>, site: Site);

    /// Makes the final reads, once the clients are gone and the cluster is healed. After an
    /// error it is called again, for as long as the run's patience lasts.
    fn finish(self: Arc<Self>, site: Site) -> BoxFuture<'static, Result<(), String>>;
}

macro_rules! workloads {
    ($($(#[$doc:meta])* $name:ident => $module:ident,)*) => {
        /// One of the workloads.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        #[non_exhaustive]
        pub enum Workload { $($(#[$doc])* $name,)* }

        /// What one of a workload's operations asks for.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(tag = "workload", content = "call", rename_all = "kebab-case")]
        #[non_exhaustive]
        pub enum Call { $($(#[$doc])* $name($module::Call),)* }

        /// The answer to it.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(tag = "workload", content = "answer", rename_all = "kebab-case")]
        #[non_exhaustive]
        pub enum Reply { $($(#[$doc])* $name($module::Reply),)* }

        impl Workload {
            /// Every workload.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// As `--workloads` takes it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($module),)* }
            }

            fn script(self) -> Arc<dyn Script> {
                match self { $(Self::$name => Arc::new($module::Clients::default()),)* }
            }

            pub(crate) fn check(self, judge: &mut Judge<'_>) {
                match self { $(Self::$name => $module::check(judge),)* }
            }
        }

        impl Call {
            /// Whose it is.
            pub fn workload(&self) -> Workload {
                match *self { $(Self::$name(_) => Workload::$name,)* }
            }
        }

        $(
            impl From<$module::Call> for history::Call {
                fn from(call: $module::Call) -> Self {
                    Self::Workload(Call::$name(call))
                }
            }

            impl From<$module::Reply> for Step {
                fn from(reply: $module::Reply) -> Self {
                    Self::Ok(history::Reply::Workload(Reply::$name(reply)))
                }
            }

            impl judge::Own for $module::Call {
                type Reply = $module::Reply;

                fn of<'a>(
                    op: &history::Operation<'a>,
                ) -> Option<(&'a Self, Option<&'a Self::Reply>)> {
                    let history::Call::Workload(Call::$name(call)) = op.call else { return None };
                    match op.reply() {
                        Some(history::Reply::Workload(Reply::$name(it))) => Some((call, Some(it))),
                        _ => Some((call, None)),
                    }
                }
            }
        )*
    };
}

workloads! {
    /// Keys that are written and deleted in a compacted topic.
    Compaction => compaction,
    /// Conditional append, and claims.
    Conditions => conditions,
    /// Three stages of workers, with their lineage and cuts.
    Pipeline => pipeline,
    /// Kafka transactions that consume and produce.
    Transactions => transactions,
}

/// Some of the workloads. As text, their names with commas between, or `none`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workloads(pub Vec<Workload>);

impl Workloads {
    /// Every workload.
    pub fn all() -> Self {
        Self(Workload::ALL.into())
    }

    /// The `nth` of `shares` hands, when they are dealt out in turn.
    pub fn share(&self, nth: u64, shares: u64) -> Self {
        let dealt = (0..).zip(&self.0).filter(|(at, _)| at % shares == nth % shares);
        Self(dealt.map(|(_, &workload)| workload).collect())
    }
}

impl fmt::Display for Workloads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.iter().map(|workload| workload.name()).collect();
        f.write_str(&if names.is_empty() { "none".into() } else { names.join(",") })
    }
}

impl FromStr for Workloads {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = |name| Workload::ALL.iter().any(|it| it.name() == name);
        if text != "none" && !text.split(',').all(named) {
            return Err(format!("it must be none, or some of {}", Self::all()));
        }
        let wanted = |it: &Workload| text.split(',').any(|name| name == it.name());
        Ok(Self(Workload::ALL.iter().copied().filter(wanted).collect()))
    }
}

/// The workloads of one run, and where they act.
#[derive(Clone)]
pub(crate) struct Company {
    workloads: Workloads,
    scripts: Vec<Arc<dyn Script>>,
    nodes: u32,
    pace_ms: u64,
    awaited: Arc<Mutex<Vec<&'static str>>>,
}

impl Company {
    pub fn new(workloads: &Workloads, nodes: u32, pace_ms: u64) -> Self {
        let scripts = workloads.0.iter().map(|workload| workload.script()).collect();
        Self { workloads: workloads.clone(), scripts, nodes, pace_ms, awaited: Arc::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.scripts.is_empty()
    }

    /// What tells the checkers which workloads ran.
    pub fn notes(&self) -> impl Iterator<Item = Note> {
        self.workloads.0.iter().map(|&workload| Note::Workload { workload })
    }

    /// Requests that are safe to repeat.
    pub fn topics(&self, timeout_ms: u32) -> Vec<CreateTopicRequest> {
        let topics = (100..).zip(self.scripts.iter().flat_map(|script| script.topics()));
        // With five, no node of five could be drained.
        let replicas = Some(3);
        topics
            .map(|(request_id, it)| CreateTopicRequest { request_id, replicas, timeout_ms, ..it })
            .collect()
    }

    /// Starts every client on the current runtime. They end with it, or when `killed`.
    pub fn start(&self, venue: Arc<dyn Venue>, seed: u64, killed: CancellationToken) {
        let mut site = self.site(venue, seed, killed);
        self.scripts.iter().for_each(|script| script.clone().start(site.another()));
    }

    /// Forgets what the clients have managed so far.
    pub fn await_feats(&self) {
        *self.awaited.lock() = self.scripts.iter().flat_map(|it| it.feats()).copied().collect();
    }

    pub fn awaited_feats(&self) -> Vec<&'static str> {
        self.awaited.lock().clone()
    }

    /// One attempt at every workload's final reads.
    pub async fn finish(self, venue: Arc<dyn Venue>, seed: u64) -> Result<(), String> {
        let mut site = self.site(venue, seed, CancellationToken::new());
        let reads = self.scripts.into_iter().map(|script| script.finish(site.another()));
        try_join_all(reads.collect::<Vec<_>>()).await.map(drop)
    }

    fn site(&self, venue: Arc<dyn Venue>, seed: u64, killed: CancellationToken) -> Site {
        Site {
            dice: SeedableRng::seed_from_u64(seed),
            nodes: self.nodes,
            pace_ms: self.pace_ms,
            process: 0,
            venue,
            awaited: self.awaited.clone(),
            killed,
        }
    }
}

/// A history that a test writes by hand, for one workload's checker.
#[cfg(test)]
#[derive(Default)]
pub(crate) struct Tale(pub history::History);

#[cfg(test)]
impl Tale {
    /// An operation that nothing overlaps.
    pub fn call(&mut self, process: u32, call: impl Into<history::Call>, end: impl Into<Step>) {
        let op = self.0.invoke(0, history::Actor { process, ..<_>::default() }, call.into());
        self.0.complete(0, op, end.into());
    }

    /// The kinds of anomaly that the checker finds, after a trip through JSON.
    pub fn anomalies(&self, workload: Workload) -> Vec<crate::check::Anomaly> {
        let history = &history::History::from_json_lines(&self.0.to_json_lines()).unwrap();
        assert_eq!(history, &self.0);
        let (operations, mut verdict) = (&history.operations(), <_>::default());
        workload.check(&mut Judge { workload, history, operations, verdict: &mut verdict });
        verdict.counts.into_keys().collect()
    }
}

/// A topic with nothing but a name and a number of partitions.
pub(crate) fn topic(name: &str, partitions: u32) -> CreateTopicRequest {
    CreateTopicRequest { name: name.into(), partitions: Some(partitions), ..Default::default() }
}
