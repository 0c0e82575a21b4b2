//! Copying one partition, and comparing the copy with its source.
//!
//! Invariant: the copy's own end is the only record of progress, and a fill adds to nothing else.
//! So an import can be killed at any moment, or even run twice at once.

use std::{fmt, rc::Rc};

use asof_client::{Client, Offset, Start, Stop, StoredRecord, Topic};
use asof_proto::batch::{Batch, BatchError, Record};
use futures_util::TryStreamExt;
use indicatif::ProgressBar;

use super::{
    convert::{absent, convert},
    source::{Edge, Place, Source},
};
use crate::{failure::Failure, output::say};

pub struct Partition {
    pub topic: Rc<Topic>,
    pub number: u32,
    /// Whether the source may drop records from the middle of its log.
    pub is_compacted: bool,
    pub end: Offset,
    /// The copy has been compared with the source as far as this.
    pub verified: Offset,
    /// How many records this run has copied.
    pub copied: u64,
}

/// Consecutive batches.
struct Page {
    batches: Vec<Batch>,
    end: Offset,
    /// The source's log now starts at `end`, and the page is one gap.
    has_expired: bool,
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.topic.name, self.number)
    }
}

impl Partition {
    pub fn place(&self) -> Place<'_> {
        (&self.topic.name, self.number)
    }

    /// Copies at least as far as `until`.
    pub async fn copy(
        &mut self,
        source: &Source,
        client: &Client,
        until: Offset,
        bar: &ProgressBar,
    ) -> Result<(), Failure> {
        while self.end < until {
            let (from, page) = (self.end, self.page(source, self.end).await?);
            if page.has_expired {
                let to = page.end;
                say(format_args!(
                    "warning: Kafka removed offsets {from} to {} of {self} before they were copied; they become a gap",
                    to.0 - 1
                ));
            }
            let parts: Vec<&[u8]> = page.batches.iter().map(|batch| &batch.bytes()[..]).collect();
            let filled = client.fill(&self.topic, self.number, from, parts.concat().into()).await;
            self.end = filled.map_err(|error| {
                Failure::from(error).note(format!("That was {self}, from offset {from}."))
            })?;
            if self.end <= from {
                return Err(self.diverged(format!("the copy has gone back to offset {}", self.end)));
            }
            self.copied += page.batches.iter().map(|batch| u64::from(batch.count())).sum::<u64>();
            bar.inc(self.end.min(until).0 - from.0);
        }
        Ok(())
    }

    /// Reads both sides again. The copy must have every record of the source, and no other except
    /// what the source may have removed since.
    pub async fn verify(
        &mut self,
        source: &Source,
        client: &Client,
        bar: &ProgressBar,
    ) -> Result<(), Failure> {
        if self.verified >= self.end {
            return Ok(());
        }
        let reader =
            client.reader(&self.topic.name, self.number).from(Start::Offset(self.verified));
        let mut copy = reader.until(Stop::Offset(self.end)).open().await?;
        let mut held = copy.try_next().await?;
        while self.verified < self.end {
            let page = self.page(source, self.verified).await?;
            let (end, may_have_more) =
                (page.end.min(self.end), self.is_compacted || page.has_expired);
            // Passes over the copy's records before an offset, and gives the one at it.
            let mut advance = async |to: Offset| -> Result<Option<StoredRecord>, Failure> {
                while let Some(extra) = held.as_ref().filter(|record| record.offset < to) {
                    if !may_have_more {
                        return Err(
                            self.diverged(format!("only the copy has offset {}", extra.offset))
                        );
                    }
                    held = copy.try_next().await?;
                }
                if to == end || held.as_ref().is_none_or(|record| record.offset > to) {
                    return Ok(None);
                }
                Ok(std::mem::replace(&mut held, copy.try_next().await?))
            };
            for batch in &page.batches {
                let unreadable = |error| self.unreadable(batch.base_offset(), &error);
                for record in batch.records().map_err(unreadable)? {
                    let (offset, record) = record.map_err(unreadable)?;
                    if offset < end && advance(offset).await?.map(content) != Some(record) {
                        return Err(self.diverged(format!("the copy differs at offset {offset}")));
                    }
                }
            }
            advance(end).await?;
            bar.inc(end.0 - self.verified.0);
            self.verified = end;
        }
        Ok(())
    }

    /// At least one batch.
    async fn page(&self, source: &Source, from: Offset) -> Result<Page, Failure> {
        let (batches, has_expired) = match source.page(self.place(), from).await? {
            Some(page) => (convert(from, page), false),
            None => {
                let start = source.edges(&[self.place()], Edge::Start).await?.pop().unwrap_or(from);
                (absent(from..start).map(Iterator::collect), true)
            }
        };
        let batches = batches.map_err(|error| self.unreadable(from, &error))?;
        let end = batches.last().map(Batch::end_offset);
        let end =
            end.ok_or_else(|| self.diverged(format!("Kafka's log ends before offset {from}")))?;
        Ok(Page { batches, end, has_expired })
    }

    pub fn diverged(&self, how: String) -> Failure {
        Failure::other(format!("{self} does not match its source: {how}")).note(
            "Kafka's log may have been cut back or made anew. Delete the copy with `asof topic \
             delete`, and import it again.",
        )
    }

    fn unreadable(&self, offset: Offset, error: &BatchError) -> Failure {
        Failure::other(format!("cannot import {self} from offset {offset}: {error}"))
    }
}

fn content(StoredRecord { timestamp, key, value, headers, .. }: StoredRecord) -> Record {
    Record { timestamp, key, value, headers }
}
