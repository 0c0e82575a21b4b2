//! Conditional append. Invariant: the records of one call are a batch of their own, so they
//! commit together or not at all.

use asof_proto::{Offset, batch::BatchBuilder, v1};

use super::{Producer, Receipt, stored_form};
use crate::{Reason, Record, Refusal};

impl Producer {
    /// Queues records that commit together, and only if `partition` ends at `expected`. The
    /// receipt is the first record's. A record's own `partition` is ignored.
    ///
    /// If the partition ends elsewhere, they are refused as [`Reason::UnexpectedOffset`], with
    /// the real end. What waits behind them in this producer is refused as [`Reason::Stopped`].
    ///
    /// ```no_run
    /// # use asof_client::{Offset, Outcome, Producer, Reason, Record};
    /// # async fn example(producer: Producer, read_to: Offset) {
    /// match producer.append_at(0, read_to, [Record::new("withdrew 30")]).await.await {
    ///     Outcome::Committed { .. } => println!("nothing came between the read and the write"),
    ///     Outcome::Refused(refusal) if refusal.reason == Reason::UnexpectedOffset => {
    ///         println!("read on to {:?}, and decide again", refusal.end);
    ///     }
    ///     other => println!("{other:?}"),
    /// }
    /// # }
    /// ```
    pub async fn append_at(
        &self,
        partition: u32,
        expected: Offset,
        records: impl IntoIterator<Item = Record>,
    ) -> Receipt {
        let mut batch = BatchBuilder::new();
        records.into_iter().for_each(|record| batch.push(&stored_form(record)));
        if batch.count() == 0 {
            return Receipt::refused(Refusal::new(Reason::Invalid, "there are no records"));
        }
        let size_bytes = batch.len_bytes();
        let queued = self.0.0.queue(Some(partition), size_bytes, |buffer, charge_bytes| {
            buffer.push_whole(partition, expected, batch, charge_bytes)
        });
        queued.await
    }
}

/// Whether a refusal shows that no attempt at its batch has committed or ever can. The partition
/// looks for an earlier attempt first, and neither its end nor its claims go back.
pub(super) fn is_for_good(
    refusal: &v1::Refusal,
    expected: Option<Offset>,
    claim: Option<u64>,
) -> bool {
    let (own, now) = match refusal.reason() {
        v1::Reason::UnexpectedOffset => (expected.map(|offset| offset.0), refusal.end),
        v1::Reason::WriterFenced => (claim, Some(refusal.claim)),
        _ => return false,
    };
    own.zip(now).is_some_and(|(own, now)| own < now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_condition_that_has_been_passed_by_settles_a_doubt() {
        let refusal =
            |reason| v1::Refusal { end: Some(5), claim: 5, ..v1::Refusal::new(reason, "") };
        for (own, expected) in [(Some(4), true), (Some(6), false), (None, false)] {
            let offset = own.map(Offset);
            assert_eq!(
                is_for_good(&refusal(v1::Reason::UnexpectedOffset), offset, Some(1)),
                expected
            );
            assert_eq!(
                is_for_good(&refusal(v1::Reason::WriterFenced), Some(Offset(1)), own),
                expected
            );
            assert!(!is_for_good(&refusal(v1::Reason::DiskFull), offset, own));
        }
    }
}
