//! Requests and replies over one connection.
//!
//! Invariant: requests are sent in the order in which `send` returned, and every one is
//! either answered or failed when the link closes.

use std::{collections::BTreeMap, sync::Arc};

use asof_proto::GroupId;
use futures_util::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::{Frame, Pipe, wire::Body};

/// There is no connection to the node, or it closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the connection to the node is down")]
pub struct LinkDown;

#[derive(Default)]
struct Waiting {
    last_id: u64,
    replies: BTreeMap<u64, oneshot::Sender<Body>>,
    closed: bool,
}

pub(crate) struct Link {
    tx: mpsc::Sender<Frame>,
    waiting: Arc<Mutex<Waiting>>,
}

/// Delivers a link's replies. Dropping it closes the link.
pub(crate) struct Replies {
    rx: BoxStream<'static, Frame>,
    waiting: Arc<Mutex<Waiting>>,
}

impl Link {
    pub(crate) fn new(pipe: Pipe) -> (Self, Replies) {
        let waiting = Arc::<Mutex<Waiting>>::default();
        (Self { tx: pipe.tx, waiting: waiting.clone() }, Replies { rx: pipe.rx, waiting })
    }

    /// Queues a request. If this fails, the request was not sent; if the reply fails, it may
    /// have been.
    pub(crate) async fn send(
        &self,
        group: Option<GroupId>,
        body: Body,
    ) -> Result<impl Future<Output = Result<Body, LinkDown>> + use<>, LinkDown> {
        let (reply_tx, mut reply) = oneshot::channel();
        let id = {
            let mut waiting = self.waiting.lock();
            if waiting.closed {
                return Err(LinkDown);
            }
            waiting.last_id += 1;
            let id = waiting.last_id;
            waiting.replies.insert(id, reply_tx);
            id
        };
        let forget = Forget { id, waiting: self.waiting.clone() };
        let frame = Frame { id, group: group.map(Into::into), body: Some(body) };
        tokio::select! {
            biased;
            sent = self.tx.send(frame) => sent.map_err(|_| LinkDown)?,
            // The link closed while its queue was full.
            _ = &mut reply => return Err(LinkDown),
        }
        Ok(async move {
            let _forget = forget;
            reply.await.map_err(|_| LinkDown)
        })
    }

    /// Queues a request whose reply is not wanted.
    pub(crate) async fn tell(&self, group: GroupId, body: Body) {
        drop(self.tx.send(Frame { id: 0, group: Some(group.into()), body: Some(body) }).await);
    }

    pub(crate) async fn call(&self, group: Option<GroupId>, body: Body) -> Result<Body, LinkDown> {
        self.send(group, body).await?.await
    }
}

/// Frees a request's slot when its sender stops waiting.
struct Forget {
    id: u64,
    waiting: Arc<Mutex<Waiting>>,
}

impl Drop for Forget {
    fn drop(&mut self) {
        self.waiting.lock().replies.remove(&self.id);
    }
}

impl Replies {
    /// Returns when the connection closes.
    pub(crate) async fn deliver(&mut self) {
        while let Some(frame) = self.rx.next().await {
            let waiter = self.waiting.lock().replies.remove(&frame.id);
            if let (Some(waiter), Some(body)) = (waiter, frame.body) {
                drop(waiter.send(body));
            }
        }
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        let mut waiting = self.waiting.lock();
        waiting.closed = true;
        waiting.replies.clear();
    }
}
