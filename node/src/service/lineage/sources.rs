//! Where records came from, one step back.
//!
//! Invariant: no producer can choose the answer. Only the cluster writes an audit trail's entries,
//! and a record is a decision's only if that decision lists it or is no longer there to ask.

use std::{ops::Range, sync::Arc};

use asof_proto::{
    DecisionId, Offset,
    v1::{self, Reason, Refusal},
};

use crate::{
    Node, audit,
    call::{Deadline, busy},
    service::route::Target,
    wire::TopicRecord,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Producer,
    Decision(DecisionId),
    /// They are the audit entries of consecutive records, of which this is the first.
    Mirror {
        topic: String,
        partition: u32,
        offset: u64,
    },
}

/// Consecutive records with one source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub offsets: Range<u64>,
    pub source: Source,
}

impl Run {
    /// Takes in the record at `at`, if it carries on where this ends.
    fn extend(&mut self, at: u64, source: &Source) -> bool {
        let expected = match self.source.clone() {
            Source::Mirror { topic, partition, offset } => {
                let offset = offset.saturating_add(at - self.offsets.start);
                Source::Mirror { topic, partition, offset }
            }
            other => other,
        };
        let continues = at == self.offsets.end && *source == expected;
        self.offsets.end += u64::from(continues);
        continues
    }
}

impl Node {
    /// The sources of a page of the committed records in `range`, and the offset after that page.
    pub(in crate::service) async fn sources_of(
        self: &Arc<Self>,
        topic: &TopicRecord,
        partition: u32,
        range: Range<u64>,
        deadline: Deadline,
    ) -> Result<(Vec<Run>, u64), Refusal> {
        let target = Target::new(topic, partition)?;
        if topic.is_trail {
            return self.mirrored(&target, range, deadline).await;
        }
        let page = self.origins_of(&target, range, deadline).await?;
        let run = |origin: v1::Origin| Run {
            offsets: origin.start..origin.end,
            source: origin.decision.map_or(Source::Producer, |id| Source::Decision(id.into())),
        };
        Ok((page.origins.into_iter().map(run).collect(), page.next))
    }

    async fn mirrored(
        &self,
        target: &Target,
        range: Range<u64>,
        deadline: Deadline,
    ) -> Result<(Vec<Run>, u64), Refusal> {
        let damaged = |error| Refusal::new(Reason::Damaged, format!("{target}: {error}"));
        let batches = self.page_from_any(target, Offset(range.start), deadline).await?;
        let last = batches.last().ok_or_else(|| busy(format!("{target} is catching up")))?;
        let mut runs = Vec::<Run>::new();
        for batch in batches.iter().take_while(|batch| batch.base_offset().0 < range.end) {
            for record in batch.records().map_err(damaged)? {
                let (Offset(at), record) = record.map_err(damaged)?;
                if !range.contains(&at) {
                    continue;
                }
                let place = record.value.as_deref().and_then(audit::Place::of_entry);
                let source = place.map_or(Source::Producer, |it| Source::Mirror {
                    topic: it.original_topic,
                    partition: it.partition,
                    offset: it.offset,
                });
                if !runs.last_mut().is_some_and(|run| run.extend(at, &source)) {
                    runs.push(Run { offsets: at..at + 1, source });
                }
            }
        }
        Ok((runs, range.end.min(last.end_offset().0)))
    }
}
