//! Requests' frames, off a socket.
//!
//! Invariant: a frame's size is checked before it is read, and its buffer is never much more
//! than twice what has arrived. Large frames share one budget for the whole node.

use std::{io, sync::Arc, time::Duration};

use asof_kafka::{MAX_REQUEST_BYTES, request_bytes};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::{
    io::AsyncReadExt,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::access::Reader;

/// The node's budget for frames above [`SMALL_FRAME_BYTES`].
pub(super) const LARGE_FRAMES_BYTES: usize = 4 * MAX_REQUEST_BYTES;
const SMALL_FRAME_BYTES: usize = 2 << 20;
const READ_AHEAD_BYTES: usize = 16 << 10;
/// How long a frame that has begun may take to arrive.
const FRAME_TIMEOUT: Duration = Duration::from_secs(120);

/// A large frame's part of the budget.
pub(super) type Share = Option<OwnedSemaphorePermit>;

pub(super) struct Frames {
    socket: Reader,
    budget: Arc<Semaphore>,
    ahead: BytesMut,
}

impl Frames {
    pub(super) fn new(socket: Reader, budget: Arc<Semaphore>) -> Self {
        Self { socket, budget, ahead: BytesMut::new() }
    }

    /// The next frame's size. Nothing is lost if this is cancelled.
    pub(super) async fn size(&mut self) -> io::Result<usize> {
        request_bytes(self.prefix().await?.to_be_bytes())
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }

    async fn prefix(&mut self) -> io::Result<u32> {
        while self.ahead.len() < 4 {
            self.ahead.reserve(READ_AHEAD_BYTES);
            read(&mut self.socket, &mut self.ahead).await?;
        }
        Ok(self.ahead.get_u32())
    }

    /// The next frame of a client that has not logged in.
    pub(super) async fn small(&mut self, max_bytes: usize) -> io::Result<Bytes> {
        let size = self.prefix().await? as usize;
        if size > max_bytes {
            let message = format!("it began a frame of {size} bytes without logging in");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(self.body(size).await?.0)
    }

    /// The frame whose size was just read.
    pub(super) async fn body(&mut self, size: usize) -> io::Result<(Bytes, Share)> {
        let mut frame = self.ahead[..size.min(self.ahead.len())].to_vec();
        self.ahead.advance(frame.len());
        self.fill(&mut frame, size.min(SMALL_FRAME_BYTES)).await?;
        let mut share = None;
        if frame.len() < size {
            share = self.budget.clone().acquire_many_owned(size as u32).await.ok();
            self.fill(&mut frame, size).await?;
        }
        Ok((frame.into(), share))
    }

    async fn fill(&mut self, frame: &mut Vec<u8>, size: usize) -> io::Result<()> {
        let filled = async {
            while frame.len() < size {
                let missing = size - frame.len();
                if frame.len() == frame.capacity() {
                    frame.reserve_exact(missing.min(frame.len() + READ_AHEAD_BYTES));
                }
                read(&mut self.socket, &mut (&mut *frame).limit(missing)).await?;
            }
            Ok(())
        };
        timeout(FRAME_TIMEOUT, filled).await?
    }
}

/// Reads at least one byte.
async fn read(socket: &mut Reader, buffer: &mut impl BufMut) -> io::Result<()> {
    match socket.read_buf(buffer).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}
