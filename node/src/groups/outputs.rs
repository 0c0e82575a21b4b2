//! A shard as a source of the relay: one for each partition that it owes something, so that a
//! frozen partition holds up only what is meant for it.

use std::{collections::BTreeMap, io, time::Duration};

use asof_proto::{
    DECISION_HEADER, DecisionId, GroupId,
    batch::{Batch, Header, Record},
    v1::Decision,
};
use asof_raft::Replica;
use bytes::Bytes;
use prost::Message;
use tokio::sync::watch;

use super::Shard;
use crate::{
    call::{CallError, Deadline},
    relay::{Debt, Output, Outputs, Progress, Source, Stretch},
    wire::{
        DecisionCall, Landing, Parcel, Receipt, decision_call::Kind as Asked,
        group_call::Kind as Call,
    },
};

/// The next stage waits for outputs, while a decision can be looked up before it is archived.
const OUTPUT_LINGER: Duration = Duration::from_millis(2);
const ARCHIVE_LINGER: Duration = Duration::from_millis(200);

/// What a shard owes to each partition.
pub(super) type Debts = BTreeMap<GroupId, Debt>;

/// What one shard owes to one partition.
pub(crate) struct Lane<'a> {
    shard: &'a Shard,
    target: GroupId,
    is_archive: bool,
}

impl Shard {
    pub(crate) fn debts(&self) -> watch::Receiver<Debts> {
        self.machine.1.subscribe()
    }

    /// The source of what it owes to `target`.
    pub(crate) fn lane(&self, target: GroupId) -> Lane<'_> {
        let is_archive = target.topic.0 == self.machine.0.lock().ledger.docket.archive();
        Lane { shard: self, target, is_archive }
    }

    /// How many decisions it has committed, and the size of those that it still holds.
    pub(crate) fn decision_load(&self) -> (u64, usize) {
        let docket = &self.machine.0.lock().ledger.docket;
        (docket.count(), docket.bytes())
    }
}

impl Source for Lane<'_> {
    type Books = Debts;

    fn replica(&self) -> &Replica {
        &self.shard.replica
    }

    fn books(&self) -> watch::Receiver<Debts> {
        self.shard.debts()
    }

    fn debt(&self, books: &Debts) -> Debt {
        books.get(&self.target).copied().unwrap_or_default()
    }

    fn linger(&self) -> Duration {
        if self.is_archive { ARCHIVE_LINGER } else { OUTPUT_LINGER }
    }

    /// Whatever has landed has been dropped, so this is always the front of what is owed.
    async fn read(&self, from: u64) -> io::Result<Stretch> {
        let (target, shard) = (self.target, self.replica().group().partition);
        let state = self.shard.machine.0.lock();
        if self.is_archive {
            let decisions = state.ledger.docket.next_complete();
            let end = decisions.last().map_or(from, |last| last.id.unwrap_or_default().number + 1);
            let outputs = decisions.into_iter().map(move |it| Ok(archived(target, it)));
            return Ok(Stretch::new(Box::new(outputs), end));
        }
        let parcels = state.ledger.docket.next_parcels(target);
        let end = parcels.last().map_or(from, Parcel::end_position);
        let onward = parcels.first().and_then(|first| first.mirror.clone());
        let append_time = append_time(&parcels);
        let outputs = parcels.into_iter().flat_map(move |parcel| unpack(shard, target, parcel));
        Ok(Stretch {
            onward,
            append_time,
            is_indivisible: true,
            ..Stretch::new(Box::new(outputs), end)
        })
    }

    async fn landed(&self, target: GroupId, receipt: Receipt) -> Result<(), CallError> {
        let (topic, partition) = (target.topic.0, target.partition);
        let landing = Asked::Land(Landing { topic, partition, receipt: Some(receipt) });
        let call = Call::Decision(DecisionCall { kind: Some(landing) });
        self.shard.call(call, Deadline::after_ms(0)).await.map(drop)
    }

    /// Each piece is settled as it lands.
    async fn settle(&self, _: Progress) -> Result<(), CallError> {
        Ok(())
    }
}

fn archived(target: GroupId, decision: Decision) -> Output {
    let record = Record {
        timestamp: decision.timestamp,
        value: Some(decision.encode_to_vec().into()),
        key: Some(decision.group.into()),
        headers: Vec::new(),
    };
    Output { position: decision.id.unwrap_or_default().number, target, record }
}

/// The one time for a batch of these parcels, if the log gave each of them its own.
fn append_time(parcels: &[Parcel]) -> Option<i64> {
    let of = |parcel: &Parcel| Batch::parse(parcel.batch.clone()).ok()?.append_time();
    parcels.iter().map(of).collect::<Option<Vec<_>>>()?.into_iter().max()
}

/// A parcel's records, each with the header that names its decision.
fn unpack(shard: u32, target: GroupId, parcel: Parcel) -> Outputs {
    let id = DecisionId { shard, number: parcel.number }.to_string();
    let header =
        Header { key: Bytes::from_static(DECISION_HEADER.as_bytes()), value: Some(id.into()) };
    match Batch::parse(parcel.batch).and_then(|batch| batch.records()) {
        Ok(records) => Box::new(records.zip(parcel.position..).map(move |(record, position)| {
            let (_, mut record) = record.map_err(io::Error::other)?;
            record.headers.push(header.clone());
            Ok(Output { position, target, record })
        })),
        Err(error) => Box::new(std::iter::once(Err(io::Error::other(error)))),
    }
}
