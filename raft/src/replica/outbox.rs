//! The I/O of steady leaders: one task for each peer, and one for this node's syncs.
//!
//! A queue holds groups, not requests, and each at most once. A request is made only when it
//! can be sent, so the busier a link is, the more each one carries.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, Weak},
};

use asof_log::{Entry, LogId};
use asof_proto::NodeId;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Replica;
use crate::{
    ReplicaId,
    adapter::storage::append,
    host::Shared,
    peer::Session,
    wire::{self, Body},
};

/// A node's outboxes.
#[derive(Default)]
pub(crate) struct Outboxes {
    peers: Mutex<BTreeMap<NodeId, Arc<Outbox>>>,
    /// Entries that are synced here. As many as there are proposals, at most.
    synced: OnceLock<UnboundedSender<(Replica, LogId)>>,
}

/// The groups that have something to send over one session.
pub(super) struct Outbox {
    /// Weak, as a connection stays open for as long as its session is held.
    session: Weak<Session>,
    due: UnboundedSender<(Replica, Arc<Outbox>)>,
}

impl Outbox {
    /// The outbox of exactly this incarnation, if it is up.
    pub(super) fn to(shared: &Shared, member: ReplicaId) -> Option<Arc<Self>> {
        let session = shared.peers.member(member)?;
        let mut outboxes = shared.outboxes.peers.lock();
        let is_current = |outbox: &&Arc<Self>| outbox.session.as_ptr() == Arc::as_ptr(&session);
        if let Some(outbox) = outboxes.get(&member.node).filter(is_current) {
            return Some(outbox.clone());
        }
        let (due, queue) = mpsc::unbounded_channel();
        // The session's window bounds the replies that are awaited.
        let sent = UnboundedReceiverStream::new(queue).then(Self::send);
        shared.spawn(sent.buffer_unordered(usize::MAX).collect());
        let outbox = Arc::new(Self { session: Arc::downgrade(&session), due });
        outboxes.insert(member.node, outbox.clone());
        Some(outbox)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.session.upgrade().is_none_or(|session| session.window.is_closed())
    }

    pub(super) fn queue(self: &Arc<Self>, replica: Replica) {
        drop(self.due.send((replica, self.clone())));
    }

    /// Sends what is due, and returns the wait for its reply.
    async fn send((replica, this): (Replica, Arc<Self>)) -> impl Future<Output = ()> {
        let sent = async {
            let session = this.session.upgrade()?;
            let request = replica.steadily(|steady| steady.poll_request(&replica, &this));
            let (request, needs_reply) = request??;
            if !needs_reply {
                session.bulk.tell(replica.group(), Body::Append(request)).await;
                return None;
            }
            Some((session.replica, session.send_append(replica.group(), request).await.ok()?))
        };
        let sent = sent.await;
        async move {
            // What a closed session lost is sent again over the next.
            let Some((follower, reply)) = sent else { return };
            let Ok(reply) = reply.await else { return };
            replica.steadily(|steady| match reply {
                Body::Appended(wire::Appended { matching: Some(id), .. }) => {
                    steady.handle_synced(&replica, follower, id.into())
                }
                _ => None,
            });
        }
    }

    /// Appends a leader's own entries, and tells it when its log is synced through `id`.
    pub(super) fn append(replica: &Replica, id: LogId, entries: Vec<Entry>) {
        let local = replica.local();
        let synced = local.shared.outboxes.synced.get_or_init(|| {
            let (synced, queue) = mpsc::unbounded_channel::<(Replica, LogId)>();
            let me = local.shared.me;
            let handle = move |(replica, id): (Replica, LogId)| {
                replica.steadily(|steady| steady.handle_synced(&replica, me, id));
                std::future::ready(())
            };
            local.shared.spawn(UnboundedReceiverStream::new(queue).for_each(handle));
            synced
        });
        let (synced, replica) = (synced.clone(), replica.clone());
        // A failure stops the node by way of the store.
        let done = move |result: std::io::Result<()>| {
            if result.is_ok() {
                drop(synced.send((replica, id)));
            }
        };
        append(local, entries, Box::new(done));
    }
}
