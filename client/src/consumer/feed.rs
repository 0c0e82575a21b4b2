//! The records of one generation's partitions, as one stream.
//!
//! Invariant: a partition's position is just past the last record or gap handed out. Memory does not
//! grow with the backlog, since only a few partitions catch up at once.

use std::sync::Arc;

use asof_proto::{Offset, v1};
use futures_util::{
    StreamExt,
    future::BoxFuture,
    stream::{BoxStream, FuturesUnordered, SelectAll},
};

use super::ConsumerBuilder;
use crate::{Error, Item, Reader, Reason, Refusal, Start, Stop};

/// How many partitions may be opening or working off a backlog.
const CATCHING_UP: usize = 8;
/// How much the nodes may send ahead, over all partitions.
const READ_AHEAD_BYTES: usize = 32 << 20;

struct Lane {
    /// As last committed.
    pointer: v1::Pointer,
    /// The next record to hand out. `None` until the reader is open.
    position: Option<Offset>,
    /// Where the log ended when the reader was opened.
    backlog_end: Offset,
}

pub struct Feed {
    options: Arc<ConsumerBuilder>,
    lanes: Vec<Lane>,
    opened: usize,
    catching_up: usize,
    opening: FuturesUnordered<BoxFuture<'static, (usize, Result<Reader, Error>)>>,
    readers: SelectAll<BoxStream<'static, (usize, Result<Item, Error>)>>,
}

impl Feed {
    pub fn new(options: Arc<ConsumerBuilder>, pointers: Vec<v1::Pointer>) -> Self {
        let lane = |pointer| Lane { pointer, position: None, backlog_end: Offset(0) };
        Self {
            options,
            lanes: pointers.into_iter().map(lane).collect(),
            opened: 0,
            catching_up: 0,
            opening: FuturesUnordered::new(),
            readers: SelectAll::new(),
        }
    }

    /// The next record or gap, or `None` once every partition has reached its stop. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Item>, Error> {
        loop {
            while self.catching_up < CATCHING_UP && self.opened < self.lanes.len() {
                self.open_next();
            }
            tokio::select! {
                biased;
                Some((index, reader)) = self.opening.next() => {
                    self.start(index, reader.map_err(|error| self.explain(index, error))?);
                }
                Some((index, item)) = self.readers.next() => {
                    let item = item.map_err(|error| self.explain(index, error))?;
                    let (lane, passed) = (&mut self.lanes[index], item.offsets());
                    lane.position = Some(passed.end);
                    let ends_backlog =
                        passed.start < lane.backlog_end && lane.backlog_end <= passed.end;
                    self.catching_up -= usize::from(ends_backlog);
                    return Ok(Some(item));
                }
                else => return Ok(None),
            }
        }
    }

    fn open_next(&mut self) {
        let (index, options) = (self.opened, &self.options);
        let pointer = &self.lanes[index].pointer;
        let existed =
            options.partitions_at_open.get(&pointer.topic) > Some(&(pointer.partition as usize));
        let default = if existed { options.start } else { Start::Earliest };
        let start = pointer.offset.map_or(default, |offset| Start::Offset(Offset(offset)));
        let reader = (options.client.reader(&pointer.topic, pointer.partition))
            .topic_id(pointer.topic_id)
            .from(start)
            .until(options.stop)
            .read_ahead_bytes(READ_AHEAD_BYTES / self.lanes.len());
        let waits = options.stop == Stop::Never;
        self.opening.push(Box::pin(async move {
            loop {
                match reader.clone().open().await {
                    Err(error) if waits && error.is_outage() => {}
                    opened => return (index, opened),
                }
            }
        }));
        (self.opened, self.catching_up) = (index + 1, self.catching_up + 1);
    }

    fn start(&mut self, index: usize, reader: Reader) {
        let lane = &mut self.lanes[index];
        lane.position = Some(reader.start());
        lane.backlog_end = reader.stop().map_or(reader.as_of(), |stop| stop.min(reader.as_of()));
        self.catching_up -= usize::from(lane.backlog_end <= reader.start());
        self.readers.push(reader.with_gaps().map(move |item| (index, item)).boxed());
    }

    /// Says which records the group has missed, if that is what went wrong.
    fn explain(&self, index: usize, error: Error) -> Error {
        let Lane { pointer, position, .. } = &self.lanes[index];
        let Error::Refused(refusal) = &error else { return error };
        match (position.or(pointer.offset.map(Offset)), refusal.start) {
            (Some(next), Some(start)) if refusal.reason == Reason::OutOfRange && next < start => {
                let message = format!(
                    "offsets {next} to {} of {}/{} were removed before the group {:?} read them; \
                     seek the group to go on without them",
                    start.0 - 1,
                    pointer.topic,
                    pointer.partition,
                    self.options.group
                );
                Refusal { message, ..refusal.clone() }.into()
            }
            _ => error,
        }
    }

    /// The pointers that have not caught up with their positions, moved there.
    pub fn uncommitted(&self) -> Vec<v1::Pointer> {
        let moved = |Lane { pointer, position, .. }: &Lane| {
            let offset = Some(position.as_ref()?.0).filter(|&it| Some(it) != pointer.offset)?;
            Some(v1::Pointer {
                topic: pointer.topic.clone(),
                topic_id: pointer.topic_id,
                partition: pointer.partition,
                offset: Some(offset),
                ..v1::Pointer::default()
            })
        };
        self.lanes.iter().filter_map(moved).collect()
    }

    /// Notes that all of [`Self::uncommitted`] has been committed.
    pub fn committed(&mut self) {
        for Lane { pointer, position, .. } in &mut self.lanes {
            pointer.offset = position.map(|position| position.0).or(pointer.offset);
        }
    }
}
