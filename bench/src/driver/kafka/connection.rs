//! A connection to one broker. Invariant: answers are read in the order of their requests.

use std::io::IoSlice;

use anyhow::{Result, ensure};
use asof_kafka::{Frame, Request, decode_response, encode_request};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

const MAX_RESPONSE_BYTES: usize = 128 << 20;

pub struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
}

pub struct Sender(OwnedWriteHalf);

pub struct Receiver(BufReader<OwnedReadHalf>);

/// The newest that Asof serves with topics' names. Kafka 4 serves it too.
fn version<R: Request>() -> i16 {
    R::KEY.newest_by_name()
}

pub fn frame<R: Request>(request: &R) -> Frame {
    encode_request(request, version::<R>(), 0, "asof-bench")
}

impl Connection {
    pub async fn open(address: &str) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (reader, writer) = socket.into_split();
        Ok(Self { sender: Sender(writer), receiver: Receiver(BufReader::new(reader)) })
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.sender.send(&[frame(request)]).await?;
        self.receiver.receive::<R>().await
    }
}

impl Sender {
    pub async fn send(&mut self, frames: &[Frame]) -> Result<()> {
        let chunks = frames.iter().flat_map(Frame::chunks);
        let mut slices: Vec<_> = chunks.map(|chunk| IoSlice::new(chunk)).collect();
        let mut left = &mut slices[..];
        while !left.is_empty() {
            let sent = self.0.write_vectored(left).await?;
            ensure!(sent > 0, "the connection is closed");
            IoSlice::advance_slices(&mut left, sent);
        }
        Ok(())
    }
}

impl Receiver {
    pub async fn receive<R: Request>(&mut self) -> Result<R::Response> {
        let size = self.0.read_u32().await? as usize;
        ensure!(size <= MAX_RESPONSE_BYTES, "a response of {size} bytes");
        let (mut frame, mut rest) = (Vec::with_capacity(size), (&mut self.0).take(size as u64));
        while frame.len() < size {
            ensure!(rest.read_buf(&mut frame).await? > 0, "the connection is closed");
        }
        Ok(decode_response::<R>(frame.into(), version::<R>())?.1)
    }
}
