//! Turning an unknown outcome into a known one.
//!
//! Invariant: a token's record lies within the last `PRODUCER_WINDOW` batches
//! that its producer id ever sent, all of which a partition remembers. So once
//! the id is sealed, a record that the partition does not list was never committed.

use std::{fmt, str::FromStr, sync::Arc};

use asof_proto::{Offset, TopicId, batch::next_sequence, v1};

use crate::{Client, Error, call::Plan};

/// Names a record whose outcome is unknown, for [`Client::settle`].
///
/// It converts to and from one word of text, so it can be saved and settled by another process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Token {
    pub(crate) topic: Arc<str>,
    pub(crate) topic_id: TopicId,
    pub(crate) partition: u32,
    pub(crate) producer_id: i64,
    pub(crate) mark: u64,
    pub(crate) sequence: i32,
}

impl Token {
    /// The topic that the record was sent to.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The partition that the record was sent to.
    pub fn partition(&self) -> u32 {
        self.partition
    }

    /// The token of the record sent `count` places later.
    pub(crate) fn plus(&self, count: u32) -> Self {
        Self { sequence: next_sequence(self.sequence, count), ..self.clone() }
    }
}

/// The tokens of records that were sent to one partition one after another.
///
/// Its text is as short as one token's, and one token's text is a run of one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TokenRun {
    first: Token,
    count: u32,
}

impl TokenRun {
    /// The first record's token.
    pub fn first(&self) -> &Token {
        &self.first
    }

    /// How many records the run covers. At least 1.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Adds `token` if its record is the next one, and says whether it was.
    pub fn extend(&mut self, token: &Token) -> bool {
        let is_next = *token == self.first.plus(self.count);
        self.count += u32::from(is_next);
        is_next
    }
}

impl From<Token> for TokenRun {
    fn from(first: Token) -> Self {
        Self { first, count: 1 }
    }
}

/// What became of a record whose outcome was unknown. There will never be another answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// It is in the log, at this offset.
    Committed(Offset),
    /// It is not in the log, and never will be.
    Sealed,
    /// The partition has forgotten the producer. The record can no longer
    /// commit, but only reading the log can tell whether it did.
    TooLate,
}

impl Settlement {
    pub(crate) fn of(sequence: i32, response: &v1::SettleResponse) -> Self {
        let committed = response.committed.iter().find_map(|batch| {
            let place = (sequence.wrapping_sub(batch.sequence) & i32::MAX).unsigned_abs();
            (place < batch.count).then(|| Self::Committed(Offset(batch.offset).plus(place)))
        });
        committed.unwrap_or(if response.too_late { Self::TooLate } else { Self::Sealed })
    }
}

impl Client {
    /// Learns whether a record committed, and makes sure that it never will if
    /// it has not. Needs a quorum. Safe to repeat, with the same answer, for as
    /// long as the partition remembers the producer.
    ///
    /// After an error the record's outcome is still unknown.
    pub async fn settle(&self, token: &Token) -> Result<Settlement, Error> {
        Ok(Settlement::of(token.sequence, &self.seal(token, self.plan()).await?))
    }

    /// Like [`Self::settle`], for each record of a run in turn, with one request.
    pub async fn settle_run(
        &self,
        run: &TokenRun,
    ) -> Result<impl Iterator<Item = Settlement> + use<>, Error> {
        let response = self.seal(&run.first, self.plan()).await?;
        let first = run.first.sequence;
        Ok((0..run.count).map(move |place| Settlement::of(next_sequence(first, place), &response)))
    }

    pub(crate) async fn seal(
        &self,
        token: &Token,
        plan: Plan,
    ) -> Result<v1::SettleResponse, Error> {
        let sealed = self.ask(plan, |connection, timeout_ms| {
            let request = v1::SettleRequest {
                topic: token.topic.to_string(),
                partition: token.partition,
                topic_id: token.topic_id.0,
                producer_id: token.producer_id,
                producer_epoch: 0,
                mark: token.mark,
                timeout_ms,
            };
            async move { connection.log().settle(request).await }
        });
        Ok(sealed.await?.0.into_inner())
    }
}

const VERSION: &str = "v1";

/// Ends in a checksum: a mistyped token would otherwise settle as "never written".
impl fmt::Display for TokenRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Token { topic, topic_id, partition, producer_id, mark, sequence } = &self.first;
        let count = self.count;
        let text = format!(
            "{VERSION}:{topic}:{topic_id}:{partition}:{producer_id}:{mark}:{sequence}:{count}"
        );
        write!(f, "{text}:{:08x}", crc32c::crc32c(text.as_bytes()))
    }
}

impl FromStr for TokenRun {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let fields: Vec<_> = text.split(':').collect();
            let [VERSION, topic, topic_id, partition, producer_id, mark, sequence, count, _] =
                fields[..]
            else {
                return None;
            };
            let first = Token {
                topic: topic.into(),
                topic_id: TopicId(topic_id.parse().ok()?),
                partition: partition.parse().ok()?,
                producer_id: producer_id.parse().ok()?,
                mark: mark.parse().ok()?,
                sequence: sequence.parse().ok()?,
            };
            Some(Self { first, count: count.parse().ok()? })
        };
        parse().filter(|run| run.count > 0 && run.to_string() == text).ok_or_else(|| {
            Error::InvalidInput(format!("{text:?} is not a token, or was not copied exactly"))
        })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        TokenRun::from(self.clone()).fmt(f)
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.parse()? {
            TokenRun { first, count: 1 } => Ok(first),
            run => Err(Error::InvalidInput(format!("the token is a run of {} records", run.count))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(sequence: i32) -> Token {
        let (topic, topic_id) = ("a.b-c".into(), TopicId(16));
        Token { topic, topic_id, partition: 2, producer_id: 1 << 62, mark: 9, sequence }
    }

    #[test]
    fn a_run_takes_only_the_next_record_and_survives_as_text() {
        let mut run = TokenRun::from(token(i32::MAX));
        assert!(run.extend(&token(0)));
        assert!(!run.extend(&token(2)));
        assert!(!run.extend(&Token { partition: 3, ..token(1) }));
        assert_eq!((run.count(), run.to_string().parse()), (2, Ok(run.clone())));
        assert!(run.to_string().parse::<Token>().is_err());
        assert_eq!(token(5).to_string().parse(), Ok(token(5)));
    }

    #[test]
    fn a_mistyped_token_is_rejected() {
        let text = token(5).to_string();
        for at in 0..text.len() {
            assert!(text[..at].parse::<Token>().is_err());
            let mut typo = text.clone();
            typo.replace_range(at..=at, if &text[at..=at] == "1" { "2" } else { "1" });
            assert!(typo.parse::<Token>().is_err(), "{typo}");
        }
    }

    #[test]
    fn a_record_is_found_in_a_batch_whose_sequences_wrap() {
        let batch = v1::SettledBatch { sequence: i32::MAX, count: 3, offset: 70 };
        let response = v1::SettleResponse { committed: vec![batch], too_late: false, mark: 0 };
        assert_eq!(Settlement::of(1, &response), Settlement::Committed(Offset(72)));
        assert_eq!(Settlement::of(2, &response), Settlement::Sealed);
        let forgotten = v1::SettleResponse { too_late: true, ..Default::default() };
        assert_eq!(Settlement::of(1, &forgotten), Settlement::TooLate);
    }
}
