//! One story for each invariant.
//!
//! Invariant: a step finds the cluster healthy, and leaves it so.

use std::time::Duration;

use anyhow::{Result, bail};
use asof_client::{Bytes, Error, Offset, Outcome, Reason, Record, Start, Stop};
use futures_util::{StreamExt, TryStreamExt};

use super::stage::{NODES, Stage, TOPIC, act, check, others};

/// How long the write without a quorum keeps trying.
const DOOMED_TIMEOUT: Duration = Duration::from_secs(2);
/// Ample for a question to reach a paused node's socket.
const DELIVERY: Duration = Duration::from_millis(100);

pub async fn only_on_success(stage: &mut Stage) -> Result<()> {
    stage.pay(&NODES, 3).await?;
    let leader = stage.leader().await?;
    let [a, b] = others(leader);
    let impatient = stage.sandbox.client_of(&[leader], DOOMED_TIMEOUT)?;
    let producer = impatient.producer(TOPIC).open().await?;

    act(format!(
        "commit 3 records, kill -9 followers {a} and {b}, write to leader {leader} at once"
    ));
    stage.kill(&[a, b])?;
    let outcome = producer.send(Record::new("no quorum saw this")).await.await;
    let Outcome::Refused(refusal) = outcome else { bail!("the write ended as {outcome:?}") };
    check(refusal.reason == Reason::Frozen, "the write is refused: the partition is frozen")?;

    act("restart the followers, commit 1 more");
    stage.heal().await?;
    stage.pay(&NODES, 1).await?;
    check(
        stage.all_hold(&[]).await?,
        "every node has the 4 committed records, and none the refused one",
    )
}

pub async fn failure_pauses_time(stage: &mut Stage) -> Result<()> {
    let before = stage.read(1).await?;
    act("kill -9 all three nodes, restart them");
    stage.kill(&NODES)?;
    stage.heal().await?;
    check(stage.all_hold(&before).await?, "every node has the same offsets, order and bytes")?;
    let next = stage.pay(&NODES, 1).await?.start;
    check(
        next == before.len() as u64,
        format!("the next record gets offset {next}: nothing filled the gap"),
    )
}

pub async fn immutable(stage: &mut Stage) -> Result<()> {
    let (before, old) = (stage.read(1).await?, stage.leader().await?);
    stage.kill(&[old])?;
    let (_, new) = stage.end(&others(old)).await?;
    act(format!("kill -9 leader {old}, commit 3 records under leader {new}, restart node {old}"));
    stage.pay(&others(old), 3).await?;
    stage.heal().await?;
    let last = before.len() - 1;
    check(
        stage.all_hold(&before).await?,
        format!("offsets 0 to {last} are unchanged on every node"),
    )?;
    let deleted = stage.client(&NODES)?.delete_topic(TOPIC).await;
    let refused = deleted.is_err_and(|error| error.reason() == Some(Reason::Immutable));
    check(refused, "deleting the topic is refused, as it was created immutable")
}

pub async fn correctness_beats_freshness(stage: &mut Stage) -> Result<()> {
    const MORE: usize = 1_000;
    let source = stage.leader().await?;
    let [a, b] = others(source);
    let (client, have) = (stage.client(&[source, a, b])?, stage.ledger.len());
    let end = (have + MORE) as u64;
    let mut reader = client.reader(TOPIC, 0).until(Stop::Offset(Offset(end))).open().await?;
    let mut records: Vec<_> = reader.by_ref().take(have).try_collect().await?;

    act(format!("kill -9 node {source} under a consumer, commit {MORE} more records"));
    stage.kill(&[source])?;
    stage.pay(&[a, b], MORE).await?;
    records.extend(reader.try_collect::<Vec<_>>().await?);
    check(
        stage.is_ledger(&records),
        format!("the consumer gets all {} records, once and in order", records.len()),
    )?;
    stage.heal().await?;

    let outside = Offset(end + 100);
    let opened = client.reader(TOPIC, 0).from(Start::Offset(outside)).open().await;
    let told = matches!(opened, Err(Error::Refused(why)) if why.reason == Reason::OutOfRange);
    check(told, format!("a read from offset {outside} is an error, not a jump to the end"))
}

pub async fn historical(stage: &mut Stage) -> Result<()> {
    let old = stage.leader().await?;
    let asker = stage.client(&[old])?;
    let stale = asker.partition_offsets(TOPIC, 0).await?.end;
    stage.sandbox.cluster.node(old).pause()?;
    let (_, new) = stage.end(&others(old)).await?;
    act(format!("pause leader {old} at end {stale}, commit 2 records under leader {new}"));
    let end = stage.pay(&others(old), 2).await?.end;

    act(format!("ask node {old} for the end, then wake it, still thinking that it leads"));
    let wake = async {
        tokio::time::sleep(DELIVERY).await;
        stage.sandbox.cluster.node(old).resume()
    };
    let (answer, woken) = tokio::join!(asker.partition_offsets(TOPIC, 0), wake);
    let (answer, ()) = (answer?, woken?);
    let said = if answer.is_frozen() { "\"frozen\"".into() } else { answer.end.to_string() };
    check(
        answer.is_frozen() || answer.end.0 == end,
        format!("it answers {said}, not its stale {stale}"),
    )?;
    stage.heal().await
}

pub async fn never_acts(stage: &mut Stage) -> Result<()> {
    let every_byte = Bytes::from_iter(0..=u8::MAX);
    let sent = [
        Record::new(r#"{"command":"delete topic ledger"}"#).key("k"),
        Record::default().key("k"),
        Record::new(""),
        Record::new(every_byte.clone()).header("h", every_byte).header("h", "again"),
    ];
    act("commit a \"delete topic\" command, a null, an empty value and all 256 bytes");
    let first = stage.commit(&NODES, sent.clone()).await?.start as usize;
    let mut intact = true;
    for id in NODES {
        let records = stage.read(id).await?;
        let stored = records.iter().skip(first).map(|it| (&it.key, &it.value, &it.headers));
        intact &= stored.eq(sent.iter().map(|it| (&it.key, &it.value, &it.headers)));
    }
    check(intact, "every node returns their keys, values and headers byte for byte")
}

pub async fn monotonic(stage: &mut Stage) -> Result<()> {
    let (before, leader) = stage.end(&NODES).await?;
    act(format!("commit 2 records, kill -9 leader {leader}, commit 3, restart node {leader}"));
    stage.pay(&NODES, 2).await?;
    stage.kill(&[leader])?;
    stage.end(&others(leader)).await?;
    stage.pay(&others(leader), 3).await?;
    stage.heal().await?;
    let (after, _) = stage.end(&[leader]).await?;
    check(after == before + 5, format!("5 records moved the end from {before} to {after}"))?;
    check(
        stage.ends_seen.is_sorted() && stage.all_hold(&[]).await?,
        format!(
            "through {} kills and a pause, the end never went back and no offset was lost",
            stage.kills
        ),
    )
}
