//! What a participant remembers of the transactions that have ended in it. No I/O.
//!
//! A write opens a transaction in a participant only on the coordinator's word that it is open.
//! The marker may overtake that write, which would then open a transaction that nothing ends.
//! So the word names the transaction by its serial, and a participant remembers each producer's
//! latest serial that has ended.
//!
//! The table is bounded. Endings are counted, and the word also carries a count that its bearer
//! saw before asking: if nothing after that has been forgotten, the table would know.

use std::collections::BTreeMap;

use asof_proto::v1::{Reason, Refusal};

use crate::wire::{Enlistment, TransactionEnding, TransactionEndings};

const MAX_ENDINGS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Endings {
    count: u64,
    forgotten_through: u64,
    latest: BTreeMap<i64, TransactionEnding>,
    /// Each producer, by its latest ending's number.
    by_age: BTreeMap<u64, i64>,
}

pub(crate) fn not_open() -> Refusal {
    Refusal::new(Reason::TransactionState, "the write belongs to no open transaction")
}

impl Endings {
    pub(crate) fn count(&self) -> u64 {
        self.count
    }

    /// The serial of the producer's transaction, if its marker is still to come.
    pub(crate) fn judge(&self, producer: i64, word: Option<Enlistment>) -> Result<u64, Refusal> {
        match word {
            Some(word) if self.has_ended(producer, word.serial) => Err(not_open()),
            Some(word) if word.mark >= self.forgotten_through => Ok(word.serial),
            _ => {
                let message = "the transaction's coordinator must be asked again";
                let refusal = Refusal::new(Reason::TransactionUnchecked, message);
                Err(Refusal { mark: Some(self.count), ..refusal })
            }
        }
    }

    fn has_ended(&self, producer: i64, serial: u64) -> bool {
        self.latest.get(&producer).is_some_and(|latest| latest.serial >= serial)
    }

    pub(crate) fn add(&mut self, producer: i64, serial: u64) {
        if self.has_ended(producer, serial) {
            return;
        }
        self.count += 1;
        let ending = TransactionEnding { producer, serial, number: self.count };
        if let Some(earlier) = self.latest.insert(producer, ending) {
            self.by_age.remove(&earlier.number);
        }
        self.by_age.insert(self.count, producer);
        if self.latest.len() > MAX_ENDINGS
            && let Some((number, oldest)) = self.by_age.pop_first()
        {
            self.latest.remove(&oldest);
            self.forgotten_through = number;
        }
    }

    pub(crate) fn save(&self) -> TransactionEndings {
        let latest = self.latest.values().copied().collect();
        TransactionEndings { latest, count: self.count, forgotten_through: self.forgotten_through }
    }

    pub(crate) fn restore(saved: TransactionEndings) -> Self {
        Self {
            count: saved.count,
            forgotten_through: saved.forgotten_through,
            by_age: saved.latest.iter().map(|it| (it.number, it.producer)).collect(),
            latest: saved.latest.into_iter().map(|it| (it.producer, it)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_its_marker_overtook_is_refused_even_once_that_is_forgotten() {
        let mut endings = Endings::default();
        let judge = |endings: &Endings, serial, mark| {
            endings.judge(7, Some(Enlistment { serial, mark })).map_err(|why| why.reason())
        };
        assert_eq!(judge(&endings, 5, 0), Ok(5));
        endings.add(7, 5);
        assert_eq!(judge(&endings, 5, 0), Err(Reason::TransactionState));
        assert_eq!(judge(&endings, 6, 0), Ok(6));

        (100..).take(MAX_ENDINGS).for_each(|producer| endings.add(producer, 1));
        assert_eq!(endings.latest.len(), MAX_ENDINGS);
        assert_eq!(judge(&endings, 5, 0), Err(Reason::TransactionUnchecked));
        endings.add(7, 2);
        assert_eq!(judge(&endings, 5, 0), Err(Reason::TransactionUnchecked), "after a late marker");
        assert_eq!(judge(&endings, 6, endings.count()), Ok(6));
        assert_eq!(Endings::restore(endings.save()), endings);
    }
}
