//! The relay's way from a source's leader to a target's gate. No front door leads here.

use std::{ops::Range, sync::Arc};

use asof_proto::{
    GroupId,
    v1::{Reason, Refusal},
};

use crate::{
    Node,
    call::{CallError, Deadline, busy, misunderstood, view_failed},
    partition::{Partition, Write, intact},
    relay::{Piece, Progress},
    service::{memory::overloaded, route::Target},
    wire::{Delivery, Intent, Receipt, note, reply, request},
};

impl Node {
    /// Offers a piece to its target, and returns the last that the target has committed of the
    /// source's. It is safe to repeat, however late it arrives.
    pub(super) async fn deliver(
        &self,
        source: GroupId,
        piece: Piece,
        onward: Option<Intent>,
    ) -> Result<Receipt, Refusal> {
        let Piece { target, positions: Range { start: first, end }, batch } = piece;
        let (topic, partition) = (source.topic.0, source.partition);
        let receipt = Receipt { topic, partition, first, end, onward: None, offset: 0 };
        let delivery =
            Delivery { receipt: Some(Receipt { onward, ..receipt }), batch: batch.into_bytes() };
        let leader = self.host.leader(target);
        let leader = leader.ok_or_else(|| Refusal::new(Reason::Frozen, "it has no leader"))?;
        let delivery = request::Kind::Deliver(delivery);
        match self.ask(leader, target, delivery, Deadline::after_ms(0)).await? {
            reply::Kind::Committed(at) => Ok(Receipt { offset: at.offset, ..receipt }),
            reply::Kind::Reached(last) => Ok(last),
            _ => Err(misunderstood()),
        }
    }

    /// Resolves once `group` has a leader.
    pub(super) async fn wait_for_target(&self, group: GroupId) {
        let mut routes = self.host.watch_routes();
        while self.host.leader(group).is_none() {
            if let Ok(Some(target)) = self.target_of(group)
                && self.find_leader(&target, Deadline::after_ms(0)).await.is_ok()
            {
                return;
            }
            drop(routes.changed().await);
        }
    }

    fn target_of(&self, group: GroupId) -> Result<Option<Target>, Refusal> {
        let topics = self.catalog.topics().map_err(view_failed)?;
        let topic = topics.iter().find(|topic| topic.id == group.topic.0);
        topic.map(|topic| Target::new(topic, group.partition)).transpose()
    }

    /// On the target's leader. Outputs were admitted with their intent, so no setting applies.
    pub(in crate::service) async fn receive(
        &self,
        partition: Arc<Partition>,
        Delivery { receipt, batch }: Delivery,
        deadline: Deadline,
    ) -> Result<reply::Kind, CallError> {
        // It waits its turn, or a node that clients keep full would never take a delivery.
        let memory = deadline.within(self.memory.reserve(batch.len())).await;
        let memory = memory.unwrap_or_else(|| Err(overloaded()))?;
        let batch = intact(batch).ok();
        let (batch, receipt) =
            batch.zip(receipt).ok_or_else(|| busy("the delivery was damaged between nodes"))?;
        let (max_timestamp, note) = (batch.max_timestamp(), note::Kind::Receipt(receipt));
        let (revision, note) = (u64::MAX, Some(Box::new(note)));
        let write = Write::Batch {
            batch,
            max_timestamp,
            mark: 0,
            revision,
            enlistment: None,
            note,
            condition: None,
        };
        partition.write(write, deadline, memory).await
    }

    /// On a partition's leader: commits how far its outputs have been delivered.
    pub(super) async fn settle_debt(
        &self,
        partition: &Arc<Partition>,
        to: Progress,
    ) -> Result<(), CallError> {
        self.order(partition, Write::Delivered(to), Deadline::after_ms(0)).await.map(drop)
    }
}
