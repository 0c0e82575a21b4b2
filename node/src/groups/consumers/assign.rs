//! The assignors. Each gives every partition to exactly one member that subscribes to its topic.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use asof_proto::TopicId;

use crate::groups::ledger::Key;

/// How many partitions and members are tried in the search for balance. Only a large group
/// whose members subscribe to different topics can need more, and is left less even.
const BALANCING_STEPS: usize = 4_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Assignor {
    /// Evens out the members' numbers of partitions, and moves as few as that takes.
    #[default]
    Uniform,
    /// Cuts each topic into runs, so that topics of one size are shared out alike.
    Range,
}

/// A member, as an assignor sees it.
pub(super) struct Seat<'a> {
    /// Orders the members. A static member's outlasts its restarts.
    pub name: &'a str,
    /// Its topics, and how many partitions each has.
    pub topics: BTreeMap<TopicId, u32>,
    pub previous: &'a BTreeSet<Key>,
}

/// Each topic's size, and its subscribers in the order of their names.
type Readers = BTreeMap<(TopicId, u32), Vec<usize>>;

impl Assignor {
    /// The default first.
    pub(super) const ALL: [Self; 2] = [Self::Uniform, Self::Range];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|assignor| assignor.name() == name)
    }

    /// The one that most members ask for. A tie goes to the default.
    pub(super) fn elect<'a>(votes: impl Iterator<Item = &'a str>) -> Self {
        let votes: Vec<_> = votes.filter_map(Self::named).collect();
        let count = |assignor: &Self| votes.iter().filter(|&vote| vote == assignor).count();
        Self::ALL.into_iter().rev().max_by_key(count).unwrap_or_default()
    }

    /// Each seat's target, in order.
    pub(super) fn assign(self, seats: &[Seat<'_>]) -> Vec<BTreeSet<Key>> {
        let mut order: Vec<usize> = (0..seats.len()).collect();
        order.sort_by_key(|&seat| seats[seat].name);
        let mut readers = Readers::new();
        for seat in order {
            for (&topic, &size) in &seats[seat].topics {
                readers.entry((topic, size)).or_default().push(seat);
            }
        }
        match self {
            Self::Uniform => uniform(seats, readers),
            Self::Range => range(seats.len(), readers),
        }
    }
}

fn range(seats: usize, readers: Readers) -> Vec<BTreeSet<Key>> {
    let mut targets = vec![BTreeSet::new(); seats];
    for ((topic, size), readers) in readers {
        let (each, extra) = (size / readers.len() as u32, size % readers.len() as u32);
        let start = |rank: u32| rank * each + rank.min(extra);
        for (rank, seat) in (0..).zip(readers) {
            targets[seat].extend((start(rank)..start(rank + 1)).map(|it| (topic, it)));
        }
    }
    targets
}

/// A member's partitions by number first, so that those it parts with are of all its topics.
type Hand = BTreeSet<(u32, TopicId)>;

fn uniform(seats: &[Seat<'_>], readers: Readers) -> Vec<BTreeSet<Key>> {
    let mut dealt = BTreeSet::new();
    let mut hands = vec![Hand::new(); seats.len()];
    for (seat, hand) in seats.iter().zip(&mut hands) {
        for &(topic, partition) in seat.previous {
            let exists = seat.topics.get(&topic).is_some_and(|&size| partition < size);
            if exists && dealt.insert((topic, partition)) {
                hand.insert((partition, topic));
            }
        }
    }
    // Topics with few readers first, while those readers still have room.
    let mut readers: Vec<_> = readers.into_iter().collect();
    readers.sort_by_key(|(_, readers)| readers.len());
    for ((topic, size), readers) in readers {
        let mut lightest: BinaryHeap<_> =
            readers.into_iter().map(|seat| Reverse((hands[seat].len(), seat))).collect();
        for partition in (0..size).filter(|&partition| !dealt.contains(&(topic, partition))) {
            let Some(Reverse((load, seat))) = lightest.pop() else { break };
            hands[seat].insert((partition, topic));
            lightest.push(Reverse((load + 1, seat)));
        }
    }
    let mut steps = BALANCING_STEPS;
    while even_out(seats, &mut hands, &mut steps) {}
    let keys = |hand: Hand| hand.into_iter().map(|(partition, topic)| (topic, partition)).collect();
    hands.into_iter().map(keys).collect()
}

/// Has the fullest hands give to the emptiest that can take from them. Returns whether any did.
/// Each move lowers the sum of the squares of the loads, so the moves come to an end.
fn even_out(seats: &[Seat<'_>], hands: &mut [Hand], steps: &mut usize) -> bool {
    let mut takers: BTreeSet<(usize, usize)> = hands.iter().map(Hand::len).zip(0..).collect();
    let mut givers = takers.clone();
    let mut has_moved = false;
    while let Some((load, giver)) = givers.pop_last() {
        let lighter = takers.iter().take_while(|(other, _)| other + 1 < load);
        let offers =
            lighter.flat_map(|&taker| hands[giver].iter().rev().map(move |&it| (taker, it)));
        let mut offers = offers.take(*steps).inspect(|_| *steps -= 1);
        let Some(((other, taker), card)) =
            offers.find(|((_, taker), (_, topic))| seats[*taker].topics.contains_key(topic))
        else {
            continue;
        };
        hands[giver].remove(&card);
        hands[taker].insert(card);
        for by_load in [&mut takers, &mut givers] {
            by_load.remove(&(load, giver));
            by_load.remove(&(other, taker));
            by_load.extend([(load - 1, giver), (other + 1, taker)]);
        }
        has_moved = true;
    }
    has_moved
}
