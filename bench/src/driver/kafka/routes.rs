//! Which node leads each of a topic's partitions.
//!
//! Invariant: one node is asked, until it fails or falls silent. Nodes are brokers 1 to 3.

use std::{sync::Arc, time::Instant};

use anyhow::{Context, Result};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{Connection, Kafka, check, metadata_of};
use crate::{
    driver::{BACKOFF, SILENCE},
    load::PATIENCE,
};

/// By partition.
pub type Leaders = Vec<Option<usize>>;

pub struct Router {
    pub leaders: watch::Receiver<Leaders>,
    doubt: Arc<Notify>,
    _task: JoinSet<()>,
}

impl Router {
    /// A vigilant router asks all the time, and any other only when it is told to.
    pub fn new(kafka: &Kafka, topic: &str, is_vigilant: bool) -> Self {
        let (news, leaders) = watch::channel(Leaders::new());
        let (doubt, mut task) = (Arc::new(Notify::new()), JoinSet::new());
        let (kafka, topic, doubted) = (kafka.clone(), topic.to_owned(), doubt.clone());
        let patience = if is_vigilant { SILENCE } else { PATIENCE };
        task.spawn(async move {
            loop {
                let start = Instant::now();
                let Ok(Ok(found)) = timeout(patience, ask(&kafka, &topic)).await else {
                    kafka.move_on();
                    sleep(BACKOFF).await;
                    continue;
                };
                news.send_if_modified(|known| {
                    *known != found && {
                        *known = found;
                        true
                    }
                });
                // With thousands of partitions, asking must not become the load.
                sleep(start.elapsed().max(BACKOFF)).await;
                if !is_vigilant {
                    doubted.notified().await;
                }
            }
        });
        Self { leaders, doubt, _task: task }
    }

    pub fn refresh(&self) {
        self.doubt.notify_one();
    }
}

async fn ask(kafka: &Kafka, topic: &str) -> Result<Leaders> {
    let mut response = Connection::open(kafka.contact()).await?.call(&metadata_of(topic)).await?;
    let topic = response.topics.pop().context("an empty response")?;
    check(topic.error_code)?;
    let mut leaders = vec![None; topic.partitions.len()];
    for partition in topic.partitions {
        let node = usize::try_from(partition.leader_id - 1).ok();
        let leader = leaders.get_mut(partition.partition_index as usize);
        *leader.context("a partition is out of range")? =
            node.filter(|&it| it < kafka.addresses.len());
    }
    Ok(leaders)
}
