//! Reading a partition as it is stored, without decompressing it, for `asof backup`. It is not
//! part of the public API.

use asof_proto::{Offset, batch::Batch};

use super::{Reader, Stop};
use crate::{Client, Error, Topic};

/// A partition's batches, with their checksums verified. It fails over as a [`Reader`] does.
#[derive(Debug)]
pub struct Batches(Reader);

impl Client {
    /// Reads from the start of a partition's log until the offset `end`, or further if
    /// compaction meanwhile removes a record in favour of a later one.
    #[doc(hidden)]
    pub async fn read_batches(
        &self,
        topic: &Topic,
        partition: u32,
        end: Offset,
    ) -> Result<Batches, Error> {
        let reader = self.reader(&topic.name, partition).topic_id(topic.id.0);
        reader.until(Stop::Offset(end)).open_with(true).await.map(Batches)
    }
}

impl Batches {
    /// Where the log starts. The first batch may begin before that.
    pub fn start(&self) -> Offset {
        self.0.start
    }

    /// Where the read ends, as far as is known yet. The last batch may end after that.
    pub fn end(&self) -> Offset {
        self.0.stop.unwrap_or_default()
    }

    /// The next few batches, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<Batch>>, Error> {
        let Some(chunk) = self.0.chunks.recv().await.transpose()? else { return Ok(None) };
        self.0.stop = chunk.until;
        Ok(Some(chunk.batches.collect()))
    }
}
