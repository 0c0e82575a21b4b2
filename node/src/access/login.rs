//! From credentials to a caller.
//!
//! Invariant: no user logs in before this node has replayed its metadata and tried to bring it
//! up to date. A failure looks the same whether or not the user exists. Passwords are hashed a
//! few at a time, away from the request threads, and a right one only once.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use asof_proto::v1::{Reason, Refusal};
use asof_raft::blocking;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    Admin, Caller, Seat,
    caller::{Login, Who},
    quota::Meters,
    rules::MAX_USERS,
    scram::{Challenge, Hello, ITERATIONS, MECHANISMS, SALT_BYTES},
    seats::Census,
};
use crate::{
    Node,
    call::{Deadline, quoted},
    wire::{Credential, Mechanism},
};

const CONCURRENT_HASHES: usize = 2;
/// How long a node that has started looks for a quorum, before it goes by its own copy.
const CONFIRM_PATIENCE: Duration = Duration::from_secs(3);
const CONFIRM_RETRY_DELAY: Duration = Duration::from_millis(100);
const LOAD_TIMEOUT: Duration = Duration::from_secs(4);
/// Limits how fast one connection can guess.
const FAILURE_DELAY: Duration = Duration::from_millis(100);

/// How far this node's copy of the users can be trusted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trust {
    Loading,
    /// It is what the node knew before it started, which may be nothing.
    Replayed,
    Confirmed,
}

/// What a node that requires credentials keeps.
pub(crate) struct Guard {
    admin: String,
    admin_credentials: Vec<Credential>,
    trust: watch::Sender<Trust>,
    hashing: Arc<Semaphore>,
    /// For each user, a keyed hash of the password that was right, and the credential's key.
    verified: Mutex<BTreeMap<String, (Bytes, Bytes)>>,
    secret: [u8; 32],
    census: Census,
    pub(super) meters: Meters,
}

/// A password that was wrong. It also ends the logins that were waiting behind it.
pub(super) struct FailedLogin {
    at: Instant,
    user: String,
    /// A keyed hash of the password.
    tag: Bytes,
    refusal: Refusal,
}

impl FailedLogin {
    /// The answer to a login that has waited since `queued`, unless that is to be tried.
    fn answer(&self, queued: Instant, user: &str, tag: &[u8]) -> Option<Refusal> {
        if self.at <= queued {
            None
        } else if self.user == user && self.tag[..] == *tag {
            Some(self.refusal.clone())
        } else {
            // Behind a proxy, this may be another user with the right password.
            Some(Refusal::new(Reason::Busy, "another login on this connection failed; try again"))
        }
    }
}

fn starting() -> Refusal {
    Refusal::new(Reason::Busy, "this node cannot check passwords yet: it is loading its users")
}

impl Node {
    /// Makes the node require credentials. Call it before any door opens.
    pub(crate) fn require_credentials(self: &Arc<Self>, admin: &Admin, per_user: Option<usize>) {
        self.guard.get_or_init(|| Guard {
            admin: admin.user.clone(),
            admin_credentials: Credential::all_for(&admin.password),
            trust: watch::Sender::new(Trust::Loading),
            hashing: Arc::new(Semaphore::new(CONCURRENT_HASHES)),
            verified: Mutex::default(),
            secret: rand::random(),
            census: Census::new(per_user),
            meters: Meters::default(),
        });
        self.host.spawn(self.clone().load_users());
    }

    async fn load_users(self: Arc<Self>) {
        let Some(guard) = self.guard.get() else { return };
        let began = Instant::now();
        while self.sync_metadata(Deadline::after_ms(1_000)).await.is_err() {
            let is_replayed = self.metadata.get().is_some_and(|metadata| metadata.is_running());
            if is_replayed && began.elapsed() >= CONFIRM_PATIENCE {
                guard.trust.send_replace(Trust::Replayed);
            }
            sleep(CONFIRM_RETRY_DELAY).await;
        }
        guard.trust.send_replace(Trust::Confirmed);
    }

    pub(crate) fn is_admin(&self, user: &str) -> bool {
        self.guard.get().is_some_and(|guard| guard.admin == user)
    }

    /// Runs work that hashes passwords.
    pub(crate) async fn hash<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let turn = match self.guard.get() {
            Some(guard) => guard.hashing.clone().acquire_owned().await.ok(),
            None => None,
        };
        let work = move || {
            let _turn = turn;
            work()
        };
        blocking(self.host.env(), work).await
    }

    /// The user's credentials, with a decoy that nothing matches for each that it lacks.
    async fn credentials(&self, user: &str) -> Result<(&Guard, Vec<Credential>), Refusal> {
        let guard = self.guard.get().ok_or_else(starting)?;
        if user == guard.admin {
            return Ok((guard, guard.admin_credentials.clone()));
        }
        if *guard.trust.borrow() == Trust::Loading {
            let mut trust = guard.trust.subscribe();
            let loaded = async { drop(trust.wait_for(|&trust| trust > Trust::Loading).await) };
            timeout(LOAD_TIMEOUT, loaded).await.map_err(|_| starting())?;
        }
        let rules = self.catalog.rules.read();
        let pick = |mechanism: Mechanism| {
            let held = rules.credentials(user).iter().find(|held| held.mechanism() == mechanism);
            held.cloned().unwrap_or_else(|| self.decoy(user, mechanism))
        };
        Ok((guard, MECHANISMS.map(pick).into()))
    }

    /// Its salt is the same each time and on every node, as a real one's would be.
    fn decoy(&self, user: &str, mechanism: Mechanism) -> Credential {
        let cluster = self.host.founding().map_or(0, |founding| founding.cluster);
        let salt = mechanism.sign(&cluster.to_be_bytes(), user.as_bytes()).slice(..SALT_BYTES);
        let mechanism = mechanism.into();
        Credential { mechanism, salt, iterations: ITERATIONS, ..Credential::default() }
    }

    /// Logs in with a password, as HTTP's Basic and SASL's PLAIN do.
    pub(crate) async fn log_in(
        &self,
        seat: &Seat,
        user: &str,
        password: &str,
    ) -> Result<Caller, Refusal> {
        let (guard, credentials) = self.credentials(user).await?;
        let tag = Mechanism::Sha256.sign(&guard.secret, password.as_bytes());
        let remembered = || {
            let (known, key) = guard.verified.lock().get(user).cloned()?;
            let is_held = credentials.iter().any(|held| held.stored_key == key);
            (is_held && known.ct_eq(&tag).into()).then_some(key)
        };
        if let Some(key) = remembered() {
            return admit(guard, seat, user, key);
        }
        // A connection's calls take turns, so that it cannot fill the queue for hashing.
        let queued = Instant::now();
        let mut turn = seat.logging_in.lock().await;
        if let Some(key) = remembered() {
            return admit(guard, seat, user, key);
        }
        if let Some(refusal) = turn.as_ref().and_then(|failed| failed.answer(queued, user, &tag)) {
            return Err(refusal);
        }
        let password = password.to_owned();
        let search = move || credentials.into_iter().find(|held| held.is_of(&password));
        let Some(Credential { stored_key: key, .. }) = self.hash(search).await else {
            let refusal = fail(guard, seat, user).await;
            let (at, user) = (Instant::now(), user.to_owned());
            *turn = Some(FailedLogin { at, user, tag, refusal: refusal.clone() });
            return Err(refusal);
        };
        let mut verified = guard.verified.lock();
        if verified.len() > MAX_USERS {
            verified.clear();
        }
        verified.insert(user.to_owned(), (tag, key.clone()));
        admit(guard, seat, user, key)
    }

    /// Answers the first message of SCRAM.
    pub(crate) async fn challenge(
        &self,
        mechanism: Mechanism,
        hello: Hello,
    ) -> Result<Challenge, Refusal> {
        let (_, credentials) = self.credentials(&hello.user).await?;
        let credential = credentials.into_iter().find(|held| held.mechanism() == mechanism);
        let nonce = BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 24]>());
        Ok(hello.challenge(credential.unwrap_or_default(), &nonce))
    }

    /// Answers the last message of SCRAM.
    pub(crate) async fn log_in_by_proof(
        &self,
        seat: &Seat,
        challenge: Challenge,
        answer: &[u8],
    ) -> Result<(Caller, String), Refusal> {
        let (guard, user) = (self.guard.get().ok_or_else(starting)?, &challenge.hello.user);
        match challenge.judge(answer) {
            Some(last) => Ok((admit(guard, seat, user, challenge.credential.stored_key)?, last)),
            None => Err(fail(guard, seat, user).await),
        }
    }
}

fn admit(guard: &Guard, seat: &Seat, user: &str, stored_key: Bytes) -> Result<Caller, Refusal> {
    let host = seat.peer.ip().to_canonical().to_string();
    let login = Arc::new(Login { user: user.to_owned(), host, stored_key });
    if user == guard.admin {
        seat.welcome();
        return Ok(Caller(Who::Admin(login)));
    }
    guard.census.count(seat, user)?;
    Ok(Caller(Who::User(login)))
}

async fn fail(guard: &Guard, seat: &Seat, user: &str) -> Refusal {
    sleep(FAILURE_DELAY).await;
    // Clients give up on a wrong password, and this copy may only be out of date.
    if user != guard.admin && *guard.trust.borrow() < Trust::Confirmed {
        return starting();
    }
    // The name is left out, since people type passwords in its place.
    seat.complain("a wrong user or password");
    let message = format!("the password is wrong, or there is no user {}", quoted(user));
    Refusal::new(Reason::Unauthenticated, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_ends_only_the_logins_that_waited_behind_it() {
        let before = Instant::now();
        let at = before + FAILURE_DELAY;
        let refusal = Refusal::new(Reason::Unauthenticated, "wrong");
        let failed = FailedLogin { at, user: "ann".into(), tag: Bytes::from_static(b"a"), refusal };
        for (queued, user, tag, expected) in [
            (before, "ann", b"a", Some(Reason::Unauthenticated)),
            (before, "ann", b"b", Some(Reason::Busy)),
            (before, "bob", b"a", Some(Reason::Busy)),
            (at, "ann", b"a", None),
        ] {
            assert_eq!(failed.answer(queued, user, tag).map(|it| it.reason()), expected);
        }
    }
}
