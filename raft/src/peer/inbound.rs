//! The answering side of a link.
//!
//! Invariant: requests are begun in the order they arrived. They finish in any order.

use std::{pin::pin, sync::Arc};

use asof_proto::{GroupId, NodeId};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, poll_immediate},
    stream::FuturesUnordered,
};
use tokio::{task::unconstrained, time::timeout};

use super::{Lane, PING_INTERVAL, SILENCE, patience};
use crate::{
    Application, Frame, Host, PeerAddress, Pipe,
    replica::copies,
    wire::{self, Body},
};

/// Past this many unanswered requests, the link is not read.
const MAX_UNANSWERED: usize = 1 << 16;

pub(crate) async fn serve(host: Host, mut pipe: Pipe, application: Arc<dyn Application>) {
    let Ok(Some(Frame { body: Some(Body::Hello(hello)), .. })) =
        timeout(SILENCE * 2, pipe.rx.next()).await
    else {
        return;
    };
    let lane = if hello.bulk { Lane::Bulk } else { Lane::Control };
    let peer = host.check_hello(&hello);
    peer.iter().for_each(|peer| host.called_by(peer));
    let dismissal = peer.as_ref().is_ok_and(|peer| host.has_removed(peer));
    let peer = peer.and_then(|peer| host.admit(&peer).map(|()| peer.replica));
    // Answered whoever asks: the dialling side reports a mismatch, and forms the cluster.
    let refusal = peer.clone().err().unwrap_or_default();
    let answer = wire::Hello { refusal, dismissal, ..host.hello(lane) };
    let answer = Frame { body: Some(Body::Hello(answer)), ..Frame::default() };
    let (Ok(()), Ok(peer), false) = (pipe.tx.send(answer).await, peer, hello.probe) else { return };

    let from = peer.node;
    host.welcome(from, PeerAddress { text: hello.peer_address, overrides: hello.overrides });
    let (link, replaced) = host.register_inbound(from, lane);
    let inbound = Inbound { host, application, from, link };
    tokio::select! {
        biased;
        () = replaced.cancelled() => {}
        () = inbound.answer_all(pipe, lane) => {}
        () = inbound.host.fenced(peer) => {}
    }
    inbound.host.shared.peers.handle_pings_ended(from, link);
}

struct Inbound {
    host: Host,
    application: Arc<dyn Application>,
    from: NodeId,
    link: u64,
}

impl Inbound {
    async fn answer_all(&self, mut pipe: Pipe, lane: Lane) {
        let mut unanswered = FuturesUnordered::new();
        let mut silence = pin!(patience(SILENCE + PING_INTERVAL));
        loop {
            let reply = tokio::select! {
                biased;
                Some(reply) = unanswered.next() => reply,
                frame = pipe.rx.next(), if unanswered.len() < MAX_UNANSWERED => {
                    let Some(Frame { id, group, body: Some(body) }) = frame else { return };
                    silence.set(patience(SILENCE + PING_INTERVAL));
                    let mut reply = self.answer(group.map(Into::into), body).map(move |body| {
                        Frame { id, group: None, body: Some(body) }
                    });
                    // The first poll puts the request in its queue, and must not yield.
                    let Some(reply) = unconstrained(poll_immediate(&mut reply)).await else {
                        unanswered.push(reply);
                        continue;
                    };
                    reply
                }
                () = &mut silence, if lane == Lane::Control => return,
            };
            // A request without an id wants no reply.
            if reply.id != 0 && pipe.tx.send(reply).await.is_err() {
                return;
            }
        }
    }

    fn answer(&self, group: Option<GroupId>, request: Body) -> BoxFuture<'_, Body> {
        let now = |body| std::future::ready(body).boxed();
        let replica = group.and_then(|group| self.host.replica(group));
        match (request, group, replica) {
            (Body::Ping(ping), ..) => {
                self.host.shared.peers.handle_ping(self.from, self.link, &ping);
                let changed = ping.claimed.iter().filter_map(|claim| claim.group);
                for group in changed.chain(ping.dropped) {
                    self.host.replica(group.into()).inspect(|replica| replica.wake());
                }
                now(wire::YES)
            }
            // Nothing could be sent to it yet, so it must ask again.
            (Body::Present(_), ..) if !self.host.is_up(self.from) => now(wire::NO),
            (Body::Application(request), ..) => {
                self.application.clone().answer(request).map(Body::Application).boxed()
            }
            // Served from the store, so that replicas can mend each other before they start.
            (Body::Fetch(id), Some(group), replica) => async move {
                let answer = copies(&self.host.shared, group, id.into()).await;
                // The read may have found damage here too.
                replica.inspect(|replica| replica.wake());
                answer
            }
            .boxed(),
            (request, _, Some(replica)) => {
                async move { replica.answer(request).await.unwrap_or(wire::NO) }.boxed()
            }
            _ => now(wire::NO),
        }
    }
}
