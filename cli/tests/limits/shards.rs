//! What one of the coordinator's shards has room for. Each attempt has a shard to itself.

use asof_kafka::{add_offsets_to_txn, txn_offset_commit};

use crate::{
    case::{Answer, Case, case, climb},
    groups::{client, commit, init, join, joining, pointer},
    node::{Node, coded, text},
};

/// What each pointer here counts for.
const POINTER_BYTES: usize = 4096;

/// Names of groups in one shard. Stored state depends on this hash, so it never changes.
fn names_in(shard: usize) -> impl Iterator<Item = String> {
    (0_u32..).map(|n| format!("g{n}")).filter(move |name| {
        let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
        let hash = name.bytes().fold(0xcbf2_9ce4_8422_2325, step);
        (hash ^ (hash >> 32)) % 6 == shard as u64
    })
}

/// Sizes of pointers that add up to `bytes`.
fn shares(bytes: usize) -> Vec<usize> {
    let mut shares = vec![POINTER_BYTES; bytes / POINTER_BYTES];
    *shares.last_mut().unwrap() += bytes % POINTER_BYTES;
    shares
}

fn members(node: &Node, bytes: usize) -> Answer {
    let mut names = names_in(bytes % 2);
    climb(2, |step| {
        let mut request = joining(names.next().unwrap());
        request.protocols[0].metadata = vec![0; bytes / 2].into();
        request.require_member_id = step == 2;
        join(&mut client(node), request)
    })
}

fn pointers(node: &Node, bytes: usize) -> Answer {
    let (topic, shares) = (node.topic("--partitions 16"), shares(bytes));
    let groups: Vec<_> = names_in(2).zip(shares.chunks(16)).collect();
    let send = |(group, shares): &(String, &[usize]), less: usize| {
        let last = shares.len() - 1;
        let share = |at: usize| shares[at] - 64 - if at == last { less } else { 0 };
        commit(node, group.clone(), (0..=last).map(|at| pointer(&topic, at, share(at))).collect())
    };
    // The last commit fits if it is one byte smaller.
    let (last, others) = groups.split_last().unwrap();
    others.iter().try_for_each(|group| send(group, 0)).unwrap();
    send(last, 1).unwrap();
    send(last, 0)
}

fn pending(node: &Node, bytes: usize) -> Answer {
    let (id, group_id) = (node.fresh(), names_in(4 + bytes % 2).next().unwrap());
    let producer = init(node, id.clone(), 600_000);
    coded(producer.error_code, None).unwrap();
    let (producer_id, producer_epoch) = (producer.producer_id, producer.producer_epoch);
    let added = node.kafka().call(&add_offsets_to_txn::Request {
        transactional_id: id.clone(),
        producer_id,
        producer_epoch,
        group_id: group_id.clone(),
    });
    coded(added.error_code, None).unwrap();
    let partition = |share: usize| txn_offset_commit::Partition {
        committed_metadata: Some(text(share - 128 - group_id.len())),
        ..Default::default()
    };
    let partitions = shares(bytes).into_iter().map(partition).collect();
    let request = txn_offset_commit::Request {
        transactional_id: id,
        group_id,
        producer_id,
        producer_epoch,
        topics: vec![txn_offset_commit::Topic { name: "t".into(), partitions }],
        ..Default::default()
    };
    coded(node.kafka().call_at(3, &request).topics[0].partitions[0].error_code, None)
}

pub fn cases() -> Vec<Case> {
    vec![
        case("A shard's groups and their members", "more members", members).give_or_take(1024),
        case("A shard's pointers", "more pointers", pointers).climbed(),
        case("Pointers in a shard's open transactions", "", pending),
    ]
}
