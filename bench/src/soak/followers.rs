//! The readers of a soak that are not plain consumers. Each runs for ever, and enters what it
//! reads in the ledger of the load that wrote it.

use std::{
    future::pending,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use asof_client::{Client, Event};
use futures_util::{TryStreamExt, future::try_join_all};
use tokio::time::{interval, sleep};

use crate::{
    driver::{Driver, Pipeline},
    load::Shared,
};

/// How long the group's second member stays, and then stays away.
const STAY: Duration = Duration::from_secs(6);
const COMMIT_INTERVAL: Duration = Duration::from_millis(200);

/// Compaction may remove a record before it is read.
pub async fn compacted(client: &Client, topic: &str, partitions: u32, to: &Shared) -> Result<()> {
    let read = |partition| async move {
        let mut reader = client.reader(topic, partition).open().await?;
        while let Some(record) = reader.try_next().await? {
            let mut ledger = to.ledger.lock();
            let from = ledger.position(partition);
            ledger.arrive(partition, from, record.offset.0 + 1, Instant::now())?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..partitions).map(read)).await.map(drop)
}

/// Runs the job's workers. A record counts as read when its one copy is, in its order.
pub async fn copies(
    client: &Client,
    driver: &Driver,
    job: &Pipeline,
    partitions: u32,
    to: &Shared,
) -> Result<()> {
    let read = |partition| async move {
        let mut reader = client.reader(&job.target, partition).open().await?;
        while let Some(copy) = reader.try_next().await? {
            let key = copy.key.as_deref().context("a copy has no key")?;
            let original = u64::from_be_bytes(key.try_into()?);
            to.ledger.lock().arrive(partition, original, original + 1, Instant::now())?;
        }
        anyhow::Ok(())
    };
    let workers = try_join_all((0..partitions).map(|number| driver.work(job, number)));
    tokio::try_join!(workers, try_join_all((0..partitions).map(read))).map(drop)
}

/// A group with one member that stays, and a succession of others that come and go.
pub async fn group(client: &Client, topic: &str, to: &Shared) -> Result<()> {
    tokio::try_join!(member(client, topic, pending(), to), guests(client, topic, to)).map(drop)
}

async fn guests(client: &Client, topic: &str, to: &Shared) -> Result<()> {
    loop {
        sleep(STAY).await;
        member(client, topic, sleep(STAY), to).await?;
    }
}

/// It commits before it lets go of a partition, so the group reads each record once.
async fn member(
    client: &Client,
    topic: &str,
    leave: impl Future<Output = ()>,
    to: &Shared,
) -> Result<()> {
    let mut consumer = client.consumer(topic, [topic]).open().await?;
    let (mut leave, mut commits) = (pin!(leave), interval(COMMIT_INTERVAL));
    loop {
        tokio::select! {
            () = &mut leave => break,
            _ = commits.tick() => consumer.commit().await?,
            event = consumer.next() => match event? {
                Some(Event::Record(record)) => {
                    let (partition, offset) = (record.partition, record.offset.0);
                    to.ledger.lock().arrive(partition, offset, offset + 1, Instant::now())?;
                }
                Some(Event::Revoking) => consumer.commit().await?,
                Some(_) => {}
                None => bail!("a member's partitions ended"),
            },
        }
    }
    consumer.commit().await?;
    Ok(consumer.close().await?)
}
