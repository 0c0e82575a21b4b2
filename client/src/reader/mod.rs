//! Reading one partition. Invariant: a reader yields every offset from its
//! start once and in order, or ends with an error.

mod batches;
mod cursor;
mod fetcher;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use asof_proto::{Offset, limits::HTTP2_STREAM_WINDOW_BYTES, v1};
use futures_util::Stream;
use tokio::{sync::mpsc, task::AbortHandle};
use v1::read_request::{From, Until};

use crate::{Client, Error, StoredRecord};
pub use batches::Batches;
use cursor::Chunk;
use fetcher::Fetcher;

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
    /// At the current end. Needs a quorum.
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

    /// How far a node may send ahead of the two responses that a reader holds:
    /// from 64 KiB to the default of 4 MiB. Lower it when many readers are open at once.
    pub fn read_ahead_bytes(self, bytes: usize) -> Self {
        let bytes = bytes.clamp(64 << 10, HTTP2_STREAM_WINDOW_BYTES as usize);
        Self { window_bytes: bytes.next_power_of_two() as u32, ..self }
    }

    /// Finds a node, preferring the listed servers in their order, and resolves start and stop.
    pub async fn open(self) -> Result<Reader, Error> {
        let Self { client, topic, topic_id, partition, start, stop, window_bytes } = self;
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
            raw: true,
            ..Default::default()
        };
        let fetcher = Fetcher::open(client, request, window_bytes).await?;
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

    /// The offset of the next record.
    pub fn position(&self) -> Offset {
        self.position
    }

    /// The partition is committed at least this far.
    pub fn as_of(&self) -> Offset {
        self.as_of
    }
}

impl Stream for Reader {
    type Item = Result<StoredRecord, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            match self.chunk.as_mut().and_then(Iterator::next) {
                Some(Ok((offset, record))) => {
                    self.position = offset.plus(1);
                    return Poll::Ready(Some(Ok(StoredRecord {
                        topic: self.topic.clone(),
                        partition: self.partition,
                        offset,
                        timestamp: record.timestamp,
                        key: record.key,
                        value: record.value,
                        headers: record.headers,
                        as_of: self.as_of,
                    })));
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
            self.as_of = chunk.as_of;
            self.chunk = Some(chunk);
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.fetcher.abort();
    }
}
