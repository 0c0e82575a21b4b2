//! What a backup holds. No I/O.
//!
//! Invariant: no file's name comes from a manifest, so none can lead out of its directory.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub const FILE: &str = "manifest.json";
pub const FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// When it began, and a random number.
    pub id: String,
    /// The id of the cluster that it was taken from.
    pub cluster: String,
    pub topics: Vec<SavedTopic>,
    pub groups: Vec<SavedGroup>,
    /// How many the file of schemas holds.
    pub schemas: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedTopic {
    pub name: String,
    /// Names its files.
    pub id: u64,
    pub replicas: u32,
    pub is_trail: bool,
    /// Only those that were set.
    pub settings: BTreeMap<String, String>,
    pub partitions: Vec<Span>,
}

/// The offsets that a partition's file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedGroup {
    pub name: String,
    pub pointers: Vec<SavedPointer>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedPointer {
    pub topic: String,
    pub partition: u32,
    pub offset: u64,
    pub metadata: String,
}

pub fn records_file(topic_id: u64, partition: u32) -> String {
    format!("{topic_id}-{partition}.batches")
}

impl Span {
    pub fn records(self) -> u64 {
        self.end - self.start
    }
}

impl SavedTopic {
    pub fn spans(&self) -> impl Iterator<Item = (u32, Span)> + '_ {
        (0..).zip(self.partitions.iter().copied())
    }
}

/// The trail that a topic with these settings cannot be without.
pub fn needed_trail(settings: &BTreeMap<String, String>) -> Option<&str> {
    let is_required = settings.get("audit.required").is_some_and(|value| value == "true");
    let named = settings.get("audit.topic").map(String::as_str);
    named.filter(|&name| name != "asof.audit").or(is_required.then_some("asof.audit"))
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Versioned { format } = serde_json::from_slice(bytes)?;
        if format != FORMAT {
            bail!("it has format {format}, and this release reads {FORMAT}; use a newer asof");
        }
        let manifest: Self = serde_json::from_slice(bytes)?;
        manifest.check()?;
        Ok(manifest)
    }

    fn check(&self) -> Result<()> {
        let mut topics = BTreeMap::new();
        for topic in &self.topics {
            let name = &topic.name;
            ensure!(topics.insert(name, topic).is_none(), "it lists {name:?} twice");
            let is_sound = topic.partitions.iter().all(|span| span.start <= span.end);
            ensure!(is_sound, "a partition of {name:?} ends before it starts");
        }
        for SavedGroup { name, pointers } in &self.groups {
            for pointer in pointers {
                let topic = topics.get(&pointer.topic);
                let span = topic.and_then(|topic| topic.partitions.get(pointer.partition as usize));
                span.filter(|span| pointer.offset <= span.end).with_context(|| {
                    format!("the group {name:?} points beyond what it holds of {:?}", pointer.topic)
                })?;
            }
        }
        Ok(())
    }

    pub fn records(&self) -> u64 {
        let spans = self.topics.iter().flat_map(|topic| &topic.partitions);
        spans.fold(0, |sum, span| sum.saturating_add(span.records()))
    }

    /// Leaves only these topics, and the pointers into them.
    pub fn keep(&mut self, names: &BTreeSet<String>) {
        self.topics.retain(|topic| names.contains(&topic.name));
        for group in &mut self.groups {
            group.pointers.retain(|pointer| names.contains(&pointer.topic));
        }
        self.groups.retain(|group| !group.pointers.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_that_is_newer_or_contradicts_itself_is_refused() {
        let good = r#"{"format":1,"id":"a","cluster":"b","schemas":0,
            "topics":[{"name":"t","id":2,"replicas":1,"is_trail":false,"settings":{},
                       "partitions":[{"start":3,"end":9}]}],
            "groups":[{"name":"g","pointers":[{"topic":"t","partition":0,"offset":7,"metadata":""}]}]}"#;
        assert_eq!(Manifest::parse(good.as_bytes()).unwrap().records(), 6);
        for (from, to, complaint) in [
            (r#""format":1,"id":"a""#, r#""format":2"#, "format 2"),
            (r#""start":3"#, r#""start":10"#, "ends before it starts"),
            (r#""offset":7"#, r#""offset":10"#, "points beyond"),
            (r#""partition":0"#, r#""partition":1"#, "points beyond"),
        ] {
            let error = Manifest::parse(good.replace(from, to).as_bytes()).unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }
}
