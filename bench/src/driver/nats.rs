//! NATS JetStream, through its own client. A partition is a stream, a record is a message,
//! and an offset is one less than a sequence.

use std::{
    future::ready,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use async_nats::{
    Subject,
    jetstream::{
        Context, ContextBuilder, ErrorCode,
        consumer::{DeliverPolicy, pull::OrderedConfig},
        context::{DeleteStreamErrorKind, PublishAckFuture, PublishErrorKind},
        message::PublishMessage,
        stream::{Config, Info, StorageType},
    },
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{BACKOFF, SILENCE, Spec, persist, pump, tally, together};
use crate::load::{Burst, PATIENCE, Shape, Shared, Source};

/// Unacknowledged messages, from all producers together: the client's own default.
const MAX_PENDING: u32 = 5_000;
/// A cluster without a leader does not answer requests, so they are soon made again.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(2);
const SLOW_ADMIN_TIMEOUT: Duration = Duration::from_secs(10);
const ADMIN_CONCURRENCY: usize = 16;

#[derive(Clone)]
pub struct Nats(Arc<[String]>);

fn stream_name(topic: &str, partition: u32) -> String {
    format!("{topic}-{partition}")
}

fn is_before(offset: &Result<u64>, sequence: u64) -> bool {
    offset.as_ref().is_ok_and(|offset| offset + 1 < sequence)
}

/// Where a message was stored. One that found nobody listening was not, and is sent again: a stream
/// has no listener during an election, nor until word of its leader has reached the other servers.
async fn sequence(
    context: &Context,
    subject: &Subject,
    value: Bytes,
    first: PublishAckFuture,
) -> Result<u64> {
    let (mut answer, mut refused) = (first.await, None::<Instant>);
    while answer.as_ref().is_err_and(|error| error.kind() == PublishErrorKind::StreamNotFound) {
        match refused {
            None => refused = Some(Instant::now()),
            Some(since) if since.elapsed() < PATIENCE => sleep(BACKOFF).await,
            Some(_) => break,
        }
        answer = context.publish(subject.clone(), value.clone()).await?.await;
    }
    Ok(answer?.sequence)
}

impl Nats {
    pub fn new(addresses: &[String]) -> Self {
        Self(addresses.into())
    }

    /// To the node `first`, or else the next that is up.
    async fn connect(&self, first: usize, patience: Duration) -> Result<Context> {
        let servers: Vec<_> = self.0.iter().cycle().skip(first).take(self.0.len()).collect();
        let options = || async_nats::ConnectOptions::new().retain_servers_order();
        let client = persist(|| async { Ok(options().connect(&servers).await?) }).await?;
        Ok(ContextBuilder::new().timeout(patience).build(client))
    }

    pub async fn create(&self, spec: &Spec<'_>) -> Result<()> {
        let eager = &self.connect(0, SILENCE).await?;
        persist(|| async { Ok(eager.query_account().await?) }).await?;
        let context = &self.connect(0, ADMIN_TIMEOUT).await?;
        let create = |partition| async move {
            let config = Config {
                name: stream_name(spec.name, partition),
                storage: StorageType::File,
                num_replicas: 3,
                max_age: spec.retention.unwrap_or_default(),
                ..Config::default()
            };
            persist(|| async { Ok(context.create_stream(config.clone()).await?) }).await.map(drop)
        };
        let all = stream::iter(0..spec.partitions).map(Ok);
        all.try_for_each_concurrent(ADMIN_CONCURRENCY, create).await
    }

    pub async fn delete(&self, topic: &str, partitions: u32) -> Result<()> {
        let context = &self.connect(0, SLOW_ADMIN_TIMEOUT).await?;
        let delete = |partition| {
            persist(move || async move {
                let Err(error) = context.delete_stream(stream_name(topic, partition)).await else {
                    return Ok(());
                };
                match error.kind() {
                    // An earlier attempt may have done it.
                    DeleteStreamErrorKind::JetStream(it)
                        if it.error_code() == ErrorCode::STREAM_NOT_FOUND =>
                    {
                        Ok(())
                    }
                    _ => Err(anyhow::Error::from(error)),
                }
            })
        };
        stream::iter(0..partitions).map(Ok).try_for_each_concurrent(ADMIN_CONCURRENCY, delete).await
    }

    async fn info(&self, topic: &str) -> Result<Info> {
        let context = self.connect(0, ADMIN_TIMEOUT).await?;
        Ok(context.get_stream(stream_name(topic, 0)).await?.cached_info().clone())
    }

    pub async fn settled_leader(&self, topic: &str) -> Result<usize> {
        let cluster = self.info(topic).await?.cluster.context("the stream is not replicated")?;
        let current = cluster.replicas.iter().filter(|it| it.current && !it.offline).count();
        ensure!(current == 2, "{current} followers are current");
        let leader = cluster.leader.context("the stream has no leader")?;
        Ok(leader.trim_end_matches("-node").parse::<usize>()? - 1)
    }

    pub async fn first_offset(&self, topic: &str) -> Result<u64> {
        Ok(self.info(topic).await?.state.first_sequence.saturating_sub(1))
    }

    pub async fn produce(&self, topic: &str, number: usize, mut source: Source) -> Result<()> {
        let Shape { payload, partitions, producers, window, is_vigilant, .. } =
            &source.shape.clone();
        if *is_vigilant {
            return self.produce_through_faults(topic, source).await;
        }
        source.shape.window = (MAX_PENDING / producers / payload.batch_records).clamp(1, *window);
        let context = &self.connect(number, PATIENCE).await?;
        let subjects = (0..*partitions).map(|partition| stream_name(topic, partition).into());
        let subjects: &Vec<Subject> = &subjects.collect();
        let send = |burst: Burst| async move {
            let mut answers = Vec::with_capacity(payload.batch_records as usize);
            let subject = &subjects[burst.partition as usize];
            for record in &burst.content(payload).records {
                let value = record.value.clone().unwrap_or_default();
                answers.push((context.publish(subject.clone(), value.clone()).await?, value));
            }
            Ok(async move {
                let mut end = 0;
                for (answer, value) in answers {
                    end = sequence(context, subject, value, answer).await?.max(end);
                }
                Ok(end)
            })
        };
        pump(source, send).await
    }

    /// Sends one message at a time, with an id, and to the next node whenever one fails to answer.
    async fn produce_through_faults(&self, topic: &str, source: Source) -> Result<()> {
        let payload = &source.shape.payload.clone();
        let mut contexts = Vec::new();
        for node in 0..self.0.len() {
            contexts.push(self.connect(node, PATIENCE).await?);
        }
        let contexts = &parking_lot::Mutex::new(contexts);
        let send = |burst: Burst| async move {
            let mut end = 0;
            for record in &burst.content(payload).records {
                let message = PublishMessage::build()
                    .payload(record.value.clone().unwrap_or_default())
                    .message_id(rand::random::<u128>().to_string());
                end = loop {
                    let context = contexts.lock()[0].clone();
                    let subject = stream_name(topic, burst.partition);
                    let publish =
                        async { context.send_publish(subject, message.clone()).await?.await };
                    match timeout(SILENCE, publish).await {
                        Ok(Ok(answer)) => break answer.sequence,
                        Ok(Err(_)) => sleep(BACKOFF).await,
                        Err(_) => {}
                    }
                    contexts.lock().rotate_left(1);
                };
            }
            Ok(async move { Ok(end) })
        };
        pump(source, send).await
    }

    /// With ordered consumers, the lightest kind: unreplicated, in memory, and unacknowledged.
    pub async fn consume(&self, topic: &str, partitions: Range<u32>, to: &Shared) -> Result<()> {
        let number = partitions.start as usize / partitions.len().max(1);
        let context = &self.connect(number, SLOW_ADMIN_TIMEOUT).await?;
        let read = |partition: u32| async move {
            let start_sequence = to.ledger.lock().position(partition) + 1;
            let deliver_policy = DeliverPolicy::ByStartSequence { start_sequence };
            let open = || async move {
                let config = OrderedConfig { deliver_policy, ..OrderedConfig::default() };
                let name = stream_name(topic, partition);
                Ok(context.create_consumer_on_stream(config, name).await?.messages().await?)
            };
            let offsets = persist(open).await?.map(|message| {
                Ok(message?.info().map_err(|error| anyhow!(error))?.stream_sequence - 1)
            });
            // If its first pull finds nobody listening, the client makes the consumer again, from the
            // stream's start. A server whose replica lags also begins before what was asked for.
            let offsets =
                offsets.skip_while(move |offset| ready(is_before(offset, start_sequence)));
            tally(offsets, partition, to).await
        };
        together(partitions.map(read)).await
    }
}
