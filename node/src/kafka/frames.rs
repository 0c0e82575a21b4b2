//! Requests' frames, off a socket.
//!
//! Invariant: a frame's size is checked before it is read, and its buffer is never much more
//! than twice what has arrived. Large frames share one budget for the whole node.

use std::{io, sync::Arc, time::Duration};

use asof_kafka::{MAX_REQUEST_BYTES, request_bytes};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::{
    net::tcp::ReadHalf,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

/// The node's budget for frames above [`SMALL_FRAME_BYTES`].
pub(super) const LARGE_FRAMES_BYTES: usize = 4 * MAX_REQUEST_BYTES;
const SMALL_FRAME_BYTES: usize = 2 << 20;
const READ_AHEAD_BYTES: usize = 16 << 10;
/// How long a frame that has begun may take to arrive.
const FRAME_TIMEOUT: Duration = Duration::from_secs(120);

/// A large frame's part of the budget.
pub(super) type Share = Option<OwnedSemaphorePermit>;

pub(super) struct Frames<'a> {
    socket: &'a ReadHalf<'a>,
    budget: &'a Arc<Semaphore>,
    ahead: BytesMut,
}

impl<'a> Frames<'a> {
    pub(super) fn new(socket: &'a ReadHalf<'a>, budget: &'a Arc<Semaphore>) -> Self {
        Self { socket, budget, ahead: BytesMut::new() }
    }

    /// The next frame's size. Nothing is lost if this is cancelled.
    pub(super) async fn size(&mut self) -> io::Result<usize> {
        while self.ahead.len() < 4 {
            self.ahead.reserve(READ_AHEAD_BYTES);
            read(self.socket, &mut self.ahead).await?;
        }
        request_bytes(self.ahead.get_i32().to_be_bytes())
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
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

    async fn fill(&self, frame: &mut Vec<u8>, size: usize) -> io::Result<()> {
        let filled = async {
            while frame.len() < size {
                let missing = size - frame.len();
                if frame.len() == frame.capacity() {
                    frame.reserve_exact(missing.min(frame.len() + READ_AHEAD_BYTES));
                }
                read(self.socket, &mut (&mut *frame).limit(missing)).await?;
            }
            Ok(())
        };
        timeout(FRAME_TIMEOUT, filled).await?
    }
}

/// Reads at least one byte.
async fn read(socket: &ReadHalf<'_>, buffer: &mut impl BufMut) -> io::Result<()> {
    loop {
        socket.readable().await?;
        match socket.try_read_buf(buffer) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome.map(drop),
        }
    }
}
