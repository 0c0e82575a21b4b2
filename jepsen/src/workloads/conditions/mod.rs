//! Conditional append and claims: writers that race for one partition's end and its claim, and
//! go on using both after they are stale.

mod checker;
mod writer;

use std::sync::Arc;

use asof_proto::v1::CreateTopicRequest;
use futures_util::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize};

pub(super) use self::checker::check;
use self::writer::Writer;
use super::{Script, Site, topic};
use crate::history::Value;

const TOPIC: &str = "conditions";
const WRITERS: usize = 3;
const WAIT_MS: u32 = 1_500;
const COMMITTED: &str = "a conditional append";

/// What an append asks of the partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The offset that it must get.
    pub expected: Option<u64>,
    /// The claim that it is written under.
    pub claim: Option<u64>,
    /// It makes that claim.
    pub takes: bool,
}

/// An operation. No two attempts at a claim share a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Call {
    /// Appends one record, with as many attempts as it takes.
    Append(Value, Terms),
    /// Makes the claim with this number.
    Claim(u64),
    /// Releases it.
    Release(u64),
    /// Asks for the end and the current claim.
    Look,
    /// Reads the whole log, once the writers are gone.
    Read,
}

/// An answer. A condition's refusal is one too, since it says something of the partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// It took effect where the partition ended at this offset.
    Done(u64),
    /// The partition ends elsewhere: here, if the protocol tells.
    WrongEnd(Option<u64>),
    /// The claim was wrong. With the end, and the latest claim.
    Fenced(u64, u64),
    /// The end, and the current claim.
    Seen(u64, Option<u64>),
    /// Each offset's record.
    Log(Vec<Value>),
}

#[derive(Default)]
pub(super) struct Clients;

impl Script for Clients {
    fn topics(&self) -> Vec<CreateTopicRequest> {
        let settings = [("condition.headers".to_owned(), "true".to_owned())].into();
        vec![CreateTopicRequest { settings, ..topic(TOPIC, 1) }]
    }

    fn feats(&self) -> &'static [&'static str] {
        &[COMMITTED]
    }

    fn start(self: Arc<Self>, mut site: Site) {
        for _ in 0..WRITERS {
            site.spawn(|site| Writer::new(site).run());
        }
    }

    fn finish(self: Arc<Self>, mut site: Site) -> BoxFuture<'static, Result<(), String>> {
        async move {
            let (node, read) = (site.any_node(), site.invoke(Call::Read));
            let pages = site.read(node, WAIT_MS, (TOPIC, 0), 0, None).await?;
            let values = pages.iter().flat_map(|page| &page.records).map(writer::value_of);
            read.complete(Reply::Log(values.collect()));
            Ok(())
        }
        .boxed()
    }
}
