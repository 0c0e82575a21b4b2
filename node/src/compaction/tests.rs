use std::collections::BTreeMap;

use asof_log::LogIndex;
use asof_proto::batch::{BatchBuilder, Compression, GapKind, Item, Record};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{state::*, *};
use crate::{catalog::settings::Compaction, wire::Compacted};

const CODECS: [Compression; 3] = [Compression::None, Compression::Lz4, Compression::Snappy];

type Records = BTreeMap<Offset, Record>;

/// A partition in memory: its original batches, and the entries that rounds have added.
#[derive(Default)]
struct Model {
    original: Vec<Batch>,
    written: Records,
    entries: Vec<Kept>,
    state: Compacted,
}

impl Model {
    fn end(&self) -> Offset {
        self.original.last().map_or(Offset(0), Batch::end_offset)
    }

    fn write(&mut self, records: &[Record], codec: Compression) {
        let (mut builder, mut bytes, first) = (BatchBuilder::new(), Vec::new(), self.end());
        for (record, offset) in records.iter().zip(first.0..) {
            builder.push(record);
            self.written.insert(Offset(offset), record.clone());
        }
        builder.finish(codec, None).unwrap().write_stamped(&mut bytes, first, 0);
        self.original.push(Batch::parse(bytes.into()).unwrap());
    }

    fn batch_at(&self, offset: Offset) -> Batch {
        let holds = |batch: &&Batch| (batch.base_offset()..batch.end_offset()).contains(&offset);
        let found = match offset.0 < self.state.point {
            true => {
                let entries = &self.entries[self.state.locate(offset).unwrap().0 as usize..];
                entries.iter().flat_map(|kept| &kept.batches).find(holds)
            }
            false => self.original.iter().find(holds),
        };
        found.unwrap().clone()
    }

    fn read(&self) -> Records {
        let (mut records, mut next) = (Records::new(), Offset(0));
        while next < self.end() {
            let batch = self.batch_at(next);
            batch.validate_sparse().unwrap();
            for item in batch.items(next..self.end()).unwrap() {
                if let Item::Record(offset, record) = item.unwrap() {
                    records.insert(offset, record);
                }
            }
            next = batch.end_offset();
        }
        records
    }

    /// A round that is cut short after so many entries.
    fn round(&mut self, max_keys: usize, max_entries: usize, now_ms: i64) {
        let mut latest = Latest::with_room(Offset(self.state.point), max_keys);
        while latest.reach < self.end() {
            if !latest.add(&self.batch_at(latest.reach), self.end()).unwrap() {
                break;
            }
        }
        let expired = self.state.expired_before(now_ms, 2).unwrap_or_default();
        let (mut sieve, mut left) = (Sieve::new(latest, Offset(0), expired), max_entries);
        while sieve.next < sieve.reach() && left > 0 {
            sieve.add(&self.batch_at(sieve.next)).unwrap();
            for kept in sieve.take().unwrap().into_iter().take(left) {
                self.state.keep(&kept, LogIndex(self.entries.len() as u64));
                self.entries.push(kept);
                left -= 1;
            }
        }
        if self.state.needs_horizon() {
            self.state.raise_horizon(Offset(self.state.point), now_ms);
        }
    }
}

fn table(records: &Records) -> BTreeMap<&[u8], &[u8]> {
    let latest: BTreeMap<_, _> =
        records.values().filter_map(|it| Some((it.key.as_deref()?, it.value.as_deref()))).collect();
    latest.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

fn keyed(key: u8, value: Option<Vec<u8>>) -> Record {
    Record { key: Some(vec![key].into()), value: value.map(Into::into), ..Record::default() }
}

#[test]
fn rounds_that_stop_anywhere_keep_the_table_and_at_last_nothing_else() {
    for seed in 0..6 {
        let (mut dice, mut model) = (StdRng::seed_from_u64(seed), Model::default());
        for now_ms in 0..8 {
            for _ in 0..8 {
                let (count, codec) = (dice.random_range(1..6), CODECS[dice.random_range(0..9) / 4]);
                let mut record = |_| {
                    let value =
                        vec![now_ms as u8; [0, 9, 100_000, 400_000][dice.random_range(0..4)]];
                    let record =
                        keyed(dice.random_range(0..40), dice.random_bool(0.8).then_some(value));
                    Record { timestamp: dice.random_range(0..1000), ..record }
                };
                model.write(&(0..count).map(&mut record).collect::<Vec<_>>(), codec);
                if dice.random_bool(0.2) {
                    model.original.push(Batch::gap(model.end(), 3, GapKind::Aborted));
                }
            }
            model.round(dice.random_range(5..50), dice.random_range(1..5), now_ms);
            let read = model.read();
            assert!(read.iter().all(|(offset, record)| model.written[offset] == *record));
            assert!(table(&read) == table(&model.written), "seed {seed} at {now_ms}");
            let mut clean: Vec<_> = read.range(..Offset(model.state.point)).collect();
            clean.sort_by_key(|(_, record)| &record.key);
            assert!(clean.windows(2).all(|pair| pair[0].1.key != pair[1].1.key), "seed {seed}");
        }
        for now_ms in [10, 20] {
            model.round(100, usize::MAX, now_ms);
        }
        assert_eq!(model.read().len(), table(&model.written).len(), "seed {seed}");
        assert_eq!(model.state.expired_before(i64::MAX, 0), None);
    }
}

#[test]
fn a_tombstone_stays_until_its_time_has_run_from_the_horizon() {
    let mut model = Model::default();
    model.write(&[keyed(1, Some(vec![1])), keyed(1, None), Record::default()], Compression::None);
    for (now_ms, expected) in [(100, vec![1, 2]), (101, vec![1, 2]), (102, vec![2])] {
        model.round(10, usize::MAX, now_ms);
        assert_eq!(model.read().keys().map(|it| it.0).collect::<Vec<_>>(), expected, "{now_ms}");
    }
}

#[test]
fn a_gap_too_long_for_one_batch_takes_several() {
    let mut model = Model::default();
    for key in 0..2 {
        for _ in 0..2 {
            model.original.push(Batch::gap(model.end(), Batch::MAX_OFFSETS, GapKind::Absent));
        }
        model.write(&[keyed(key, Some(vec![]))], Compression::None);
    }
    model.round(10, usize::MAX, 0);
    assert_eq!((model.read(), model.state.point), (model.written.clone(), model.end().0));
}

#[test]
fn stretches_and_horizons_stay_bounded() {
    let mut state = Compacted::default();
    let count = MAX_STRETCHES as u64 + 10;
    for first in (0..count).map(Offset) {
        let (batches, tombstones) =
            (vec![Batch::gap(first, 1, <_>::default())], first..first.plus(1));
        let kept = Kept { batches, reach: Offset(count), max_timestamp: 0, tombstones };
        state.keep(&kept, LogIndex(first.0));
        state.raise_horizon(first.plus(1), first.0.cast_signed());
    }
    assert!(state.stretches.len() <= MAX_STRETCHES && state.horizons.len() <= MAX_HORIZONS);
    assert!(
        (0..count)
            .all(|at| (at.saturating_sub(4)..=at).contains(&state.locate(Offset(at)).unwrap().0))
    );
    let expired = state.expired_before(10_000, 0).unwrap().0;
    assert!((9_000..=10_001).contains(&expired), "never early, and not much later: {expired}");
}

#[test]
fn a_round_waits_for_size_or_age_and_for_its_ratio_unless_it_is_overdue() {
    let rules = Compaction {
        tombstone_ms: 0,
        min_lag_ms: 0,
        max_lag_ms: 1000,
        dirty_ratio: 0.5,
        after_bytes: 100,
        after_ms: 10,
    };
    for (clean_bytes, dirty_bytes, age_ms, is_due) in [
        (0, 99, 9, false),
        (0, 99, 10, true),
        (100, 100, 0, true),
        (101, 100, 999, false),
        (101, 1, 1000, true),
        (101, 0, 1000, false),
    ] {
        let backlog = Backlog { clean_bytes, dirty_bytes, age_ms };
        assert_eq!(backlog.is_due(&rules), is_due, "{backlog:?}");
    }
}
