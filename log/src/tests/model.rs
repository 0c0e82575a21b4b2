//! A store as plain values, and random changes applied to both.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::*;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Log {
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    pub entries: Vec<Entry>,
}

impl Log {
    pub fn last_id(&self) -> Option<LogId> {
        self.entries.last().map(|entry| entry.id).or(self.purged)
    }

    /// Checks every way of asking `log` about its entries.
    pub fn check_queries(&self, log: &GroupLog, random: &mut Xoshiro256PlusPlus) {
        assert_eq!(log.last_id(), self.last_id());
        assert_eq!(log.first_index(), self.entries.first().map(|entry| entry.id.index));
        let terms = self.entries.chunk_by(|a, b| a.id.term == b.id.term);
        assert_eq!(log.term_ends(), terms.map(|run| run[run.len() - 1].id).collect::<Vec<_>>());

        let start = self.purged.map_or(0, |id| id.index.0.saturating_sub(1));
        let end = self.last_id().map_or(0, |id| id.index.0) + 2;
        let first = |test: &dyn Fn(RecordSpan) -> bool| {
            self.entries.iter().find(|e| e.records.is_some_and(test)).map(|e| e.id.index)
        };
        let point = random.random_range(10 * start..10 * end);
        let by_offset = first(&|span| span.end.0 > point);
        assert_eq!(log.find_offset(Offset(point)).unwrap(), by_offset);
        assert!(log.cached_offset(Offset(point)).is_none_or(|found| Some(found) == by_offset));
        let time = point as i64;
        assert_eq!(log.find_time(time).unwrap(), first(&|span| span.max_timestamp >= time));

        let range = LogIndex(point / 10)..LogIndex(random.random_range(start..end));
        let (max_bytes, mut bytes) = (random.random_range(0..20_000), 0);
        let in_range = self.entries.iter().filter(|entry| range.contains(&entry.id.index));
        let fitting = in_range.enumerate().take_while(|(at, entry)| {
            bytes += entry.body.bytes().len();
            *at == 0 || bytes <= max_bytes
        });
        let expected: Vec<_> = fitting.map(|(_, entry)| entry.clone()).collect();
        assert_eq!(log.read(range.clone(), max_bytes).unwrap(), expected);
        assert!(log.cached(range, max_bytes).is_none_or(|cached| cached == expected));
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub node_state: Bytes,
    pub logs: BTreeMap<GroupId, Log>,
}

impl Model {
    pub fn of(store: &Store) -> Self {
        let read = |id| {
            let log = store.group(id).unwrap();
            (id, Log { vote: log.vote(), purged: log.purged(), entries: read_all(&log) })
        };
        Self {
            node_state: store.node_state(),
            logs: store.groups().into_iter().map(read).collect(),
        }
    }
}

pub struct Workload {
    pub random: Xoshiro256PlusPlus,
    /// The state after each change since the store was opened.
    pub history: Vec<Model>,
    /// The latest of those that has been reported durable.
    acknowledged: Arc<AtomicUsize>,
    /// Every id that was ever declared committed.
    pub committed: Vec<(GroupId, LogId)>,
    term: u64,
}

impl Workload {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            history: vec![Model::default()],
            acknowledged: Arc::default(),
            committed: Vec::new(),
            term: 1,
        }
    }

    pub fn restart(&mut self, found: Model) {
        (self.history, self.acknowledged) = (vec![found], Arc::default());
        self.term += 1;
    }

    pub fn acknowledged(&self) -> usize {
        self.acknowledged.load(SeqCst)
    }

    pub fn now(&self) -> &Model {
        self.history.last().unwrap()
    }

    fn change(&mut self, change: impl FnOnce(&mut Model)) -> Done {
        let mut next = self.now().clone();
        change(&mut next);
        self.history.push(next);
        let (acknowledged, number) = (self.acknowledged.clone(), self.history.len() - 1);
        Box::new(move |result| {
            if result.is_ok() {
                assert!(acknowledged.swap(number, SeqCst) < number, "reported out of order");
            }
        })
    }

    fn change_log(&mut self, id: GroupId, change: impl FnOnce(&mut Log)) -> Done {
        self.change(|model| change(model.logs.get_mut(&id).unwrap()))
    }

    fn entry(&mut self, index: u64) -> Entry {
        let bytes = match self.random.random_range(0..12) {
            0 => self.random.random_range(4096..14_000),
            1 | 2 => self.random.random_range(1000..4096),
            3 => 0,
            _ => self.random.random_range(0..400),
        };
        entry(self.term, index, bytes)
    }

    /// Submits one random change.
    pub fn submit(&mut self, store: &Store) {
        let id = group(self.random.random_range(0..3));
        let Some(log) = store.group(id) else {
            self.term += 1;
            let first = self.random.random_bool(0.7).then(|| self.entry(0));
            let first = first.filter(|entry| entry.body.bytes().len() < 8000);
            let created = Log { entries: first.iter().cloned().collect(), ..Log::default() };
            store.create(id, first, self.change(|model| drop(model.logs.insert(id, created))));
            return;
        };
        let model = self.now().logs[&id].clone();
        let floor = model.purged.map_or(0, |id| id.index.0 + 1);
        let next = model.last_id().map_or(3, |id| id.index.0 + 1);
        let index = LogIndex(self.random.random_range(floor..=next));
        match self.random.random_range(0..40) {
            0 => store.remove(id, self.change(|model| drop(model.logs.remove(&id)))),
            1 => {
                let state = Bytes::from(vec![next as u8; self.random.random_range(1..6000)]);
                store.set_node_state(state.clone(), self.change(|model| model.node_state = state));
            }
            2..=4 if log.committed().is_none_or(|committed| committed.index < index) => {
                self.term += 1;
                let done = self.change_log(id, |log| log.entries.retain(|e| e.id.index < index));
                log.truncate_from(index, done);
            }
            5 | 6 => {
                let through = log.id_at(index).unwrap_or(super::id(self.term, next + 2));
                let done = self.change_log(id, |log| {
                    log.entries.retain(|entry| entry.id.index > through.index);
                    log.purged = Some(through);
                });
                log.purge_through(through, done);
            }
            7..=10 => {
                self.term += 1;
                let vote = vote(self.term);
                log.save_vote(vote, self.change_log(id, |log| log.vote = Some(vote)));
            }
            11..=13 => {
                log.set_committed(index);
                self.committed.extend(log.committed().map(|committed| (id, committed)));
            }
            _ => {
                let count = self.random.random_range(1..5);
                let entries: Vec<_> = (next..next + count).map(|index| self.entry(index)).collect();
                let each =
                    |entry: &Entry| self.change_log(id, |log| log.entries.push(entry.clone()));
                let done = entries.iter().map(each).collect::<Vec<_>>().pop().unwrap();
                log.append(entries, done);
            }
        }
    }

    /// Checks that a recovered store holds the history up to some point from `acknowledged` on,
    /// less only unacknowledged entries that it has a doubt about.
    pub fn check_recovered(&self, store: &Store, acknowledged: usize) -> Model {
        let found = Model::of(store);
        assert_eq!(store.generation(), 0);
        let promised = &self.history[acknowledged];
        let explains = |state: &Model| {
            let same = |(id, log): (&GroupId, &Log)| {
                let kept = &found.logs[id];
                let Some(cut) = log.entries.strip_prefix(&kept.entries[..]) else { return false };
                let was_promised =
                    |e| promised.logs.get(id).is_some_and(|log| log.entries.contains(e));
                (kept.vote, kept.purged) == (log.vote, log.purged)
                    && (cut.is_empty() || store.group(*id).unwrap().doubt() >= log.last_id())
                    && !cut.iter().any(was_promised)
            };
            state.node_state == found.node_state
                && state.logs.keys().eq(found.logs.keys())
                && state.logs.iter().all(same)
        };
        assert!(
            self.history[acknowledged..].iter().any(explains),
            "found {found:?}\npromised {promised:?}"
        );
        for id in store.groups() {
            let log = store.group(id).unwrap();
            assert_eq!(log.damaged(), None);
            assert_eq!(log.durable(), log.last_id().map(|id| id.index));
            assert!(log.doubt().is_none_or(|doubt| Some(doubt) > log.last_id()));
            if let Some(hint) = log.committed() {
                let held = log.id_at(hint.index) == Some(hint);
                assert!(held || log.purged().is_some_and(|purged| purged.index >= hint.index));
                assert!(self.committed.iter().any(|(group, at)| *group == id && *at >= hint));
            }
        }
        found
    }
}
