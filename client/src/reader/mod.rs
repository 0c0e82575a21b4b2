//! Reading one partition. Invariant: a reader accounts for every offset from its
//! start once and in order, as a record or a declared gap, or ends with an error.

mod batches;
mod cursor;
mod fetcher;
mod gap;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use asof_proto::{Offset, batch, limits::HTTP2_STREAM_WINDOW_BYTES, v1};
use futures_util::{Stream, stream};
use tokio::{sync::mpsc, task::AbortHandle};
use v1::read_request::{From, Until};

use crate::{Client, Error, StoredRecord};
pub use batches::Batches;
use cursor::Chunk;
use fetcher::Fetcher;
pub use gap::{Gap, Item};

/// Where a read begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the log's first record.
    #[default]
    Earliest,
    /// At the current end. Needs a quorum.
    Latest,
    /// At this offset. One outside the log is an error.
    Offset(Offset),
    /// At the first record whose timestamp is at least this many milliseconds
    /// since the Unix epoch, or at the end if there is none.
    Time(i64),
}

/// Where a read ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// Nowhere: the reader follows the log, and waits through any outage.
    #[default]
    Never,
    /// At the current end. Needs a quorum. If compaction meanwhile removes a record in favour of
    /// one beyond that, the read goes on far enough to miss no key.
    End,
    /// Just before this offset, waiting for records that are not written yet.
    Offset(Offset),
}

/// Options for a [`Reader`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ReaderBuilder {
    client: Client,
    topic: String,
    topic_id: u64,
    partition: u32,
    start: Start,
    stop: Stop,
    cut: String,
    window_bytes: u32,
}

impl Client {
    /// Prepares to read a partition: by default from its first record, for ever.
    pub fn reader(&self, topic: impl Into<String>, partition: u32) -> ReaderBuilder {
        ReaderBuilder {
            client: self.clone(),
            topic: topic.into(),
            topic_id: 0,
            partition,
            start: Start::default(),
            stop: Stop::default(),
            cut: String::new(),
            window_bytes: HTTP2_STREAM_WINDOW_BYTES,
        }
    }
}

impl ReaderBuilder {
    /// Reads only the topic with this id, unless it is 0.
    pub(crate) fn topic_id(self, topic_id: u64) -> Self {
        Self { topic_id, ..self }
    }

    /// Sets where the read begins.
    pub fn from(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Sets where the read ends.
    pub fn until(self, stop: Stop) -> Self {
        Self { stop, ..self }
    }

    /// Reads as if the partition began and ended where the [cut](Client::create_cut) of this name
    /// says, which gives the same records every time.
    pub fn as_of(self, cut: impl Into<String>) -> Self {
        Self { cut: cut.into(), ..self }
    }

    /// How far a node may send ahead of the two responses that a reader holds:
    /// from 64 KiB to the default of 4 MiB. Lower it when many readers are open at once.
    pub fn read_ahead_bytes(self, bytes: usize) -> Self {
        let bytes = bytes.clamp(64 << 10, HTTP2_STREAM_WINDOW_BYTES as usize);
        Self { window_bytes: bytes.next_power_of_two() as u32, ..self }
    }

    /// Finds a node, preferring the listed servers in their order, and resolves start and stop.
    pub async fn open(self) -> Result<Reader, Error> {
        let misses_no_key = self.stop == Stop::End;
        self.open_with(misses_no_key).await
    }

    async fn open_with(self, misses_no_key: bool) -> Result<Reader, Error> {
        let Self { client, topic, topic_id, partition, start, stop, cut, window_bytes } = self;
        if client.has_nodes_to_learn() {
            client.describe(&topic, client.plan()).await?;
        }
        let from = match start {
            Start::Earliest => None,
            Start::Latest => Some(From::FromLatest(true)),
            Start::Offset(offset) => Some(From::FromOffset(offset.0)),
            Start::Time(timestamp_ms) => Some(From::FromTimestamp(timestamp_ms)),
        };
        let until = match stop {
            Stop::Never => None,
            Stop::End => Some(Until::UntilEnd(true)),
            Stop::Offset(offset) => Some(Until::UntilOffset(offset.0)),
        };
        let name = topic.as_str().into();
        let request = v1::ReadRequest {
            topic,
            topic_id,
            partition,
            from,
            until,
            cut,
            raw: true,
            ..Default::default()
        };
        let fetcher = Fetcher::open(client, request, window_bytes, misses_no_key).await?;
        let cursor = fetcher.cursor();
        let (sender, chunks) = mpsc::channel(1);
        Ok(Reader {
            topic: name,
            partition,
            start: cursor.next,
            stop: cursor.until,
            position: cursor.next,
            as_of: cursor.as_of,
            chunk: None,
            chunks,
            fetcher: tokio::spawn(fetcher.run(sender)).abort_handle(),
        })
    }
}

/// A [`Stream`] of one partition's committed records, with their checksums verified.
///
/// When its node fails, falls silent or is frozen, it carries on from another
/// without skipping or repeating. A reader with a [`Stop`] gives up after the
/// client's timeout without a node that can serve it; one without waits for
/// ever. The stream ends after its first error.
///
/// Offsets are consecutive unless the topic is compacted, was imported or is written by Kafka
/// transactions. [`Self::with_gaps`] says what each missing offset was.
#[derive(Debug)]
pub struct Reader {
    topic: Arc<str>,
    partition: u32,
    start: Offset,
    stop: Option<Offset>,
    position: Offset,
    as_of: Offset,
    chunk: Option<Chunk>,
    chunks: mpsc::Receiver<Result<Chunk, Error>>,
    fetcher: AbortHandle,
}

impl Reader {
    /// The offset that the read began at.
    pub fn start(&self) -> Offset {
        self.start
    }

    /// The offset that the read ends before, if it ends.
    pub fn stop(&self) -> Option<Offset> {
        self.stop
    }

    /// The offset after the last record or gap that has been passed.
    pub fn position(&self) -> Offset {
        self.position
    }

    /// The partition is committed at least this far.
    pub fn as_of(&self) -> Offset {
        self.as_of
    }

    /// The same read with its gaps, so that every offset is accounted for.
    pub fn with_gaps(mut self) -> impl Stream<Item = Result<Item, Error>> + Send + Unpin + 'static {
        stream::poll_fn(move |cx| self.poll_item(cx))
    }

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Item, Error>>> {
        loop {
            match self.chunk.as_mut().and_then(Iterator::next) {
                Some(Ok(item)) => {
                    self.position = item.end();
                    return Poll::Ready(Some(Ok(self.name(item))));
                }
                Some(Err(refusal)) => {
                    self.chunk = None;
                    self.fetcher.abort();
                    self.chunks = mpsc::channel(1).1;
                    return Poll::Ready(Some(Err(refusal.into())));
                }
                None => self.chunk = None,
            }
            let Some(chunk) = ready!(self.chunks.poll_recv(cx)?) else { return Poll::Ready(None) };
            (self.as_of, self.stop) = (chunk.as_of, chunk.until);
            self.chunk = Some(chunk);
        }
    }

    fn name(&self, item: batch::Item) -> Item {
        let (topic, partition, as_of) = (self.topic.clone(), self.partition, self.as_of);
        match item {
            batch::Item::Gap(offsets, kind) => Item::Gap(Gap { topic, partition, offsets, kind }),
            batch::Item::Record(offset, batch::Record { timestamp, key, value, headers }) => {
                let record = StoredRecord {
                    topic,
                    partition,
                    offset,
                    timestamp,
                    key,
                    value,
                    headers,
                    as_of,
                };
                Item::Record(record)
            }
        }
    }
}

impl Stream for Reader {
    type Item = Result<StoredRecord, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            match ready!(self.poll_item(cx)?) {
                Some(Item::Record(record)) => return Poll::Ready(Some(Ok(record))),
                Some(Item::Gap(_)) => {}
                None => return Poll::Ready(None),
            }
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.fetcher.abort();
    }
}
