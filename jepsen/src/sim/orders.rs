//! An operator's orders to a simulated cluster.

use asof_node::Caller;

use super::{Simulation, TOPIC, Violation};
use crate::{
    check::Anomaly,
    schedule::{Order, Request, check_settled},
};

impl Simulation {
    /// An order that is not due is given once, whatever comes of it.
    pub(super) fn order(&mut self, via: u32, order: Order) -> Result<(), Violation> {
        let partitions = (0..).zip(&self.replicas).map(|(p, nodes)| (TOPIC, p, nodes.as_slice()));
        let is_due = order.is_due(&self.world);
        for request in order.requests(self.cluster.setup.nodes, partitions) {
            self.until(Anomaly::NoProgress, &format!("{request:?} was not taken"), |sim| {
                let request = request.clone();
                let answer = sim.ask(via, |node| async move {
                    let caller = &Caller::ANONYMOUS;
                    let outcome = match request {
                        Request::Move(it) => node.move_partition(caller, it).await,
                        Request::Drain(it) => node.drain_nodes(caller, it).await,
                        Request::Remove(it) => node.remove_nodes(caller, it).await,
                    };
                    outcome.map_err(|error| error.to_string())
                })?;
                Ok(if is_due { answer } else { Ok(()) })
            })?;
        }
        Ok(())
    }

    pub(super) fn expect_settled(&mut self, via: u32) -> Result<(), Violation> {
        self.until(Anomaly::NoProgress, "the moves did not end", |sim| {
            sim.ask(via, |node| async move {
                // Without a quorum check, the node might not know of the latest moves.
                let fresh = node.list_topics(&Caller::ANONYMOUS, <_>::default()).await;
                let listed = fresh.and(node.list_nodes(&Caller::ANONYMOUS).await);
                check_settled(&listed.map_err(|error| error.to_string())?)
            })
        })
    }
}
