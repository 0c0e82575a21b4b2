//! Events as JSON, to any topic, mirrored to its audit trail.
//!
//! Invariant: `publish` returns `Ok` only for an event that is committed.

use std::{collections::HashMap, sync::Arc};

use asof_proto::Offset;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::OnceCell;

use crate::{Client, Error, Outcome, Producer, Reason, Record, Token};

/// Publishes typed events. Clones share their connections and batches.
///
/// ```no_run
/// # async fn example(client: asof_client::Client) -> Result<(), asof_client::PublishError> {
/// #[derive(serde::Serialize)]
/// struct OrderPlaced {
///     order: u64,
/// }
///
/// let bus = client.publisher();
/// bus.publish("orders", &OrderPlaced { order: 17 }).await?;
/// bus.publish_with_key("orders", "customer-4", &OrderPlaced { order: 18 }).await?;
/// # Ok(())
/// # }
/// ```
///
/// Each call waits for its commit, and calls that overlap share batches. For headers,
/// compression or the highest throughput, use a [`Producer`].
#[derive(Clone, Debug)]
pub struct Publisher {
    client: Client,
    audit: bool,
    producers: Arc<Mutex<HashMap<String, Arc<OnceCell<Producer>>>>>,
}

/// Where an event was committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Published {
    /// Its partition.
    pub partition: u32,
    /// Its permanent offset.
    pub offset: Offset,
}

/// Why an event is not known to be committed. Like [`Outcome`], it will not grow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PublishError {
    /// It is not in the log, and never will be. Nor is it in the audit trail.
    #[error(transparent)]
    NotWritten(#[from] Error),
    /// It may be committed, now or later. [`Client::settle`] finds out.
    #[error("the outcome is unknown; settle it with the token {0}")]
    Unknown(Token),
}

impl Client {
    /// A publisher whose events are mirrored to their topics' audit trails.
    pub fn publisher(&self) -> Publisher {
        Publisher { client: self.clone(), audit: true, producers: Arc::default() }
    }
}

impl Publisher {
    /// Whether to ask for events to be mirrored, as it does by default. A topic with
    /// `audit.required=true` is mirrored either way. Earlier clones are not affected.
    #[must_use]
    pub fn audit(self, audit: bool) -> Self {
        Self { audit, producers: Arc::default(), ..self }
    }

    /// Writes `payload` as JSON, with no key, and waits for it to commit.
    pub async fn publish(
        &self,
        topic: &str,
        payload: &(impl Serialize + ?Sized),
    ) -> Result<Published, PublishError> {
        self.send(topic, as_json(payload)?).await
    }

    /// The same with a key. Events with one key go to one partition, and so keep their order.
    pub async fn publish_with_key(
        &self,
        topic: &str,
        key: impl AsRef<[u8]>,
        payload: &(impl Serialize + ?Sized),
    ) -> Result<Published, PublishError> {
        self.send(topic, as_json(payload)?.key(Bytes::copy_from_slice(key.as_ref()))).await
    }

    async fn send(&self, topic: &str, record: Record) -> Result<Published, PublishError> {
        let slot = self.producers.lock().entry(topic.to_owned()).or_default().clone();
        let open = || self.client.producer(topic).audit(self.audit).open();
        let error = match slot.get_or_try_init(open).await {
            Ok(producer) => match producer.send(record).await.await {
                Outcome::Committed { partition, offset } => {
                    return Ok(Published { partition, offset });
                }
                Outcome::Unknown(token) => return Err(PublishError::Unknown(token)),
                Outcome::Refused(refusal) => Error::Refused(refusal),
            },
            Err(error) => error,
        };
        // The next event looks again, and finds a topic that has been made, made anew or altered.
        let is_outdated = matches!(error.reason(), Some(Reason::UnknownTopic | Reason::TooLarge));
        if is_outdated || !slot.initialized() {
            self.producers.lock().retain(|_, other| !Arc::ptr_eq(other, &slot));
        }
        Err(error.into())
    }
}

fn as_json(payload: &(impl Serialize + ?Sized)) -> Result<Record, Error> {
    let unfit = |error| Error::InvalidInput(format!("the payload cannot be JSON: {error}"));
    serde_json::to_vec(payload).map(Record::new).map_err(unfit)
}
