//! The dialling side: keeps a session with one peer for as long as it is one, and
//! tells it over the control link what this node claims.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use asof_log::Term;
use asof_proto::{GroupId, NodeId};
use futures_util::{FutureExt, StreamExt};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{Lane, LinkDown, PING_INTERVAL, SILENCE, Session, link::Link, patience};
use crate::{
    Frame, Host, PeerAddress, Pipe,
    host::Dismissal,
    identity::Identity,
    wire::{self, Body},
};

const WINDOW_BYTES: u32 = 64 << 20;
/// What a request, and each entry in it, takes of the window besides its body.
const OVERHEAD_BYTES: usize = 128;
const REDIAL_MIN: Duration = Duration::from_millis(20);
const REDIAL_MAX: Duration = Duration::from_millis(250);
/// Lets a burst of claims share a ping.
const PING_SPACING: Duration = Duration::from_millis(2);
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// Failures in a row after which a node that is not on the roster is forgotten.
const GUEST_DIALS: u32 = 20;

impl Session {
    /// Sends entries once the peer has room for them, and returns its reply to come.
    pub(crate) async fn send_append(
        &self,
        group: GroupId,
        append: wire::Append,
    ) -> Result<impl Future<Output = Result<Body, LinkDown>> + use<>, LinkDown> {
        let cost = |entry: &wire::Entry| entry.body.len() + OVERHEAD_BYTES;
        let bytes = append.entries.iter().map(cost).sum::<usize>() + OVERHEAD_BYTES;
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).min(WINDOW_BYTES);
        let room = self.window.clone().acquire_many_owned(bytes).await.map_err(|_| LinkDown)?;
        let reply = self.bulk.send(Some(group), Body::Append(append)).await?;
        Ok(reply.inspect(move |_| drop(room)))
    }
}

pub(crate) async fn keep(host: Host, node: NodeId) {
    let mut stalled = host.shared.stalled.subscribe();
    let mut delay = REDIAL_MIN;
    let (mut last_problem, mut failures) = (None, 0_u32);
    let mut dismissal = Dismissal::AtStart;
    loop {
        // A node whose disk hangs goes silent, so that its groups move on without it.
        drop(stalled.wait_for(|&stalled| !stalled).await);
        match connect(&host, node, dismissal).await {
            Ok((Identity { replica, level, .. }, control, bulk)) => {
                (delay, last_problem, failures) = (REDIAL_MIN, None, 0);
                dismissal = Dismissal::WhileRunning;
                let (control, mut control_replies) = Link::new(control);
                let (bulk, mut bulk_replies) = Link::new(bulk);
                let window = Arc::new(Semaphore::new(WINDOW_BYTES as usize));
                let session = Arc::new(Session { replica, level, control, bulk, window });
                host.shared.peers.set_session(node, Some(session.clone()));
                tokio::select! {
                    biased;
                    () = control_replies.deliver() => {}
                    () = bulk_replies.deliver() => {}
                    () = ping(&host, &session) => {}
                    _ = stalled.wait_for(|&stalled| stalled) => {}
                    () = host.fenced(replica) => {}
                }
                host.shared.peers.set_session(node, None);
                session.window.close();
            }
            Err(problem) => {
                if last_problem.as_ref() != Some(&problem) {
                    tracing::info!(%node, "cannot reach peer, and will keep trying: {problem}");
                }
                (last_problem, failures) = (Some(problem), failures.saturating_add(1));
                if failures >= GUEST_DIALS && host.forget_guest(node) {
                    return;
                }
            }
        }
        sleep(delay).await;
        delay = (delay * 2).min(REDIAL_MAX);
    }
}

async fn connect(
    host: &Host,
    node: NodeId,
    dismissal: Dismissal,
) -> Result<(Identity, Pipe, Pipe), String> {
    let address = host.address_of(node);
    let open = |lane| greet(host, Some(node), &address, host.hello(lane), dismissal);
    let (peer, control) = open(Lane::Control).await?;
    let (again, bulk) = open(Lane::Bulk).await?;
    if again.replica != peer.replica {
        return Err("it was replaced while connecting".to_owned());
    }
    Ok((peer, control, bulk))
}

/// Makes a peer of whichever node is at `address`.
pub(crate) async fn introduce(host: &Host, address: &str) -> Result<(), String> {
    let probe = wire::Hello { probe: true, ..host.hello(Lane::Control) };
    let dismissal = if host.is_removed() { Dismissal::WhileRunning } else { Dismissal::AtStart };
    greet(host, None, address, probe, dismissal).await.map(drop)
}

async fn greet(
    host: &Host,
    node: Option<NodeId>,
    address: &str,
    sent: wire::Hello,
    dismissal: Dismissal,
) -> Result<(Identity, Pipe), String> {
    let exchange = async {
        let mut pipe = host.env().dial(node, address).await.map_err(|error| error.to_string())?;
        drop(pipe.tx.send(Frame { body: Some(Body::Hello(sent)), ..Frame::default() }).await);
        match pipe.rx.next().await.and_then(|frame| frame.body) {
            Some(Body::Hello(hello)) => Ok((hello, pipe)),
            _ => Err("it closed the connection".to_owned()),
        }
    };
    let (hello, pipe) =
        timeout(DIAL_TIMEOUT, exchange).await.map_err(|_| "it does not answer".to_owned())??;
    let peer = host.check_hello(&hello)?;
    let found = peer.replica.node;
    if node.is_some_and(|node| node != found) {
        return Err(format!("its address in --peers is that of node {found}"));
    }
    if hello.dismissal {
        host.dismiss(dismissal);
    }
    let admitted = host.admit(&peer);
    host.meet(peer.clone());
    admitted?;
    if !hello.refusal.is_empty() {
        return Err(format!("it answers: {}", hello.refusal.escape_debug()));
    }
    host.welcome(found, PeerAddress { text: hello.peer_address, overrides: hello.overrides });
    host.shared.peers.set_addresses(found, hello.client_address, hello.kafka_address);
    Ok((peer, pipe))
}

/// Returns when a ping goes unanswered.
async fn ping(host: &Host, session: &Session) {
    let mut claims = host.shared.peers.own_claims.subscribe();
    let mut told = BTreeMap::new();
    let mut changed = true;
    loop {
        let ping =
            if changed { catch_up(&mut told, &claims.borrow_and_update()) } else { <_>::default() };
        tokio::select! {
            biased;
            Ok(_) = session.control.call(None, Body::Ping(ping)) => {}
            () = patience(SILENCE) => return,
        }
        sleep(PING_SPACING).await;
        changed = timeout(PING_INTERVAL, claims.changed()).await.is_ok();
    }
}

/// The ping that brings a peer from what it was `told` to `claims`.
fn catch_up(told: &mut BTreeMap<GroupId, Term>, claims: &BTreeMap<GroupId, Term>) -> wire::Ping {
    let ping = wire::Ping {
        claimed: (claims.iter().filter(|(group, term)| told.get(group) != Some(term)))
            .map(|(&group, term)| wire::Claim { group: Some(group.into()), term: term.0 })
            .collect(),
        dropped: told.keys().filter(|g| !claims.contains_key(g)).map(|&g| g.into()).collect(),
    };
    told.clone_from(claims);
    ping
}
