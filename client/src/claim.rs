//! Claims: making one writer the only one that a partition takes records from.

use asof_proto::{Offset, v1};

use crate::{Client, Error};

/// The right to write to one partition, until it is released or a later claim replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The partition.
    pub partition: u32,
    /// Above the number of every earlier claim on the partition.
    pub number: u64,
    /// Whatever earlier writers wrote lies before this offset.
    pub end: Offset,
}

impl Client {
    /// Claims a partition. From then on it takes records only from producers that are given
    /// [this claim](crate::ProducerBuilder::claim), and refuses others as
    /// [`WriterFenced`](crate::Reason::WriterFenced). A claim does not expire.
    ///
    /// After [`Error::Unknown`] the partition may be claimed, under a number that nobody holds.
    /// Claim it again, which replaces that one.
    ///
    /// ```no_run
    /// # async fn example(client: asof_client::Client) -> Result<(), asof_client::Error> {
    /// let claim = client.claim("ledger", 0).await?;
    /// // Read up to `claim.end`: nothing of an earlier writer can follow it.
    /// let producer = client.producer("ledger").claim(0, claim.number).open().await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn claim(&self, topic: &str, partition: u32) -> Result<Claim, Error> {
        let request_id = rand::random_range(1..=u64::MAX);
        let claimed = self.change(|connection, timeout_ms| {
            let topic = topic.to_owned();
            let request =
                v1::ClaimRequest { topic, partition, request_id, timeout_ms, ..<_>::default() };
            async move { connection.log().claim(request).await }
        });
        let v1::ClaimResponse { claim: number, end, .. } = claimed.await?.into_inner();
        Ok(Claim { partition, number, end: Offset(end) })
    }

    /// Gives up the current claim, so that the partition takes records from writers that have
    /// none. It is refused if a later claim has been made.
    pub async fn release(&self, topic: &str, partition: u32, claim: u64) -> Result<(), Error> {
        let released = self.change(|connection, timeout_ms| {
            let topic = topic.to_owned();
            let request = v1::ReleaseRequest { topic, partition, topic_id: 0, claim, timeout_ms };
            async move { connection.log().release(request).await }
        });
        released.await.map(drop)
    }
}
