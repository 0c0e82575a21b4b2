//! A request's wait for admission, at a partition's gate or at a shard.
//!
//! Invariant: the leader admits a request or its sender withdraws it, and never both. So a sender
//! that stops waiting knows whether the request was refused, or may yet take effect.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use asof_raft::NoQuorum;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{CallError, Deadline, no_quorum};

/// The first to take it wins.
#[derive(Clone, Default)]
struct Race(Arc<AtomicBool>);

impl Race {
    fn take(&self) -> bool {
        !self.0.swap(true, Ordering::AcqRel)
    }
}

/// The leader's half, which is queued with the request.
pub(crate) struct Ticket<A> {
    race: Race,
    admit_by: Instant,
    reply: oneshot::Sender<A>,
}

/// The sender's half. Dropping it withdraws a request that is not admitted yet.
pub(crate) struct Stub<A> {
    race: Race,
    deadline: Deadline,
    answer: oneshot::Receiver<A>,
}

/// How long a sender waits once its request has been admitted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Patience {
    UntilDeadline,
    UntilAnswered,
}

pub(crate) fn issue<A>(deadline: Deadline) -> (Ticket<A>, Stub<A>) {
    let (race, (reply, answer)) = (Race::default(), oneshot::channel());
    let ticket = Ticket { race: race.clone(), admit_by: deadline.refuse_at, reply };
    (ticket, Stub { race, deadline, answer })
}

impl<A> Ticket<A> {
    /// Whether the request may go ahead, because its sender still waits. Ask only once.
    pub(crate) fn admit(&self) -> bool {
        !self.reply.is_closed() && Instant::now() < self.admit_by && self.race.take()
    }

    pub(crate) fn answer(self, answer: A) {
        drop(self.reply.send(answer));
    }
}

impl<A> Stub<A> {
    /// The leader's answer. `None` if it admitted the request and then dropped the ticket.
    pub(crate) async fn wait(self, patience: Patience) -> Result<Option<A>, CallError> {
        let Self { race, deadline, mut answer } = self;
        match timeout_at(deadline.refuse_at, &mut answer).await {
            Ok(Ok(answer)) => Ok(Some(answer)),
            _ if race.take() => Err(no_quorum(NoQuorum::Unconfirmed).into()),
            Ok(Err(_)) => Ok(None),
            Err(_) if patience == Patience::UntilAnswered => Ok(answer.await.ok()),
            Err(_) => Ok(deadline.or_unknown(answer).await?.ok()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn soon() -> (Ticket<u8>, Stub<u8>) {
        issue(Deadline::after_ms(1_000))
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_is_refused_is_never_admitted() {
        let (ticket, stub) = soon();
        assert!(matches!(stub.wait(Patience::UntilAnswered).await, Err(CallError::Refused(_))));
        assert!(!ticket.admit());

        let (ticket, stub) = soon();
        drop(stub);
        assert!(!ticket.admit());

        let (ticket, stub) = soon();
        drop(ticket);
        assert!(matches!(stub.wait(Patience::UntilDeadline).await, Err(CallError::Refused(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_is_admitted_is_never_refused() {
        let (ticket, stub) = soon();
        assert!(ticket.admit());
        assert!(matches!(stub.wait(Patience::UntilDeadline).await, Err(CallError::Unknown(_))));

        let (ticket, stub) = soon();
        assert!(ticket.admit());
        drop(ticket);
        assert!(matches!(stub.wait(Patience::UntilDeadline).await, Ok(None)));

        let (ticket, stub) = soon();
        assert!(ticket.admit());
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(60)).await;
            ticket.answer(7);
        });
        assert!(matches!(stub.wait(Patience::UntilAnswered).await, Ok(Some(7))));
    }
}
