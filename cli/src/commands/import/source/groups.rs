//! The source's consumer groups.

use std::collections::BTreeMap;

use asof_kafka::{describe_groups, list_groups, offset_fetch};
use asof_proto::Offset;

use super::{Fault, Source};
use crate::failure::Failure;

/// Those whose groups commit offsets. A group that has never had a member has none.
const PROTOCOLS: [&str; 3] = ["", "consumer", "streams"];

pub struct SourceGroup {
    pub name: String,
    pub has_members: bool,
    pub positions: Vec<Position>,
}

pub struct Position {
    pub topic: String,
    pub partition: u32,
    pub offset: Offset,
    pub metadata: String,
}

impl Source {
    /// These groups, or all, in order of name.
    pub async fn groups(&self, names: &[String]) -> Result<Vec<SourceGroup>, Failure> {
        let attempt = async || {
            let mut groups = BTreeMap::new();
            // Each broker lists the groups that it coordinates.
            for broker in self.brokers() {
                let listed = self.call(&broker, &list_groups::Request::default()).await?;
                Fault::check(listed.error_code)?;
                for group in listed.groups {
                    let name = group.group_id.clone();
                    if PROTOCOLS.contains(&group.protocol_type.as_str())
                        && (names.is_empty() || names.contains(&name))
                    {
                        let found = self.group(&broker, group).await;
                        groups.insert(name.clone(), found.map_err(|fault| fault.at(&name))?);
                    }
                }
            }
            match names.iter().find(|name| !groups.contains_key(*name)) {
                Some(name) => Err(Fault::Final(format!("there is no group {name:?}"))),
                None => Ok(groups.into_values().collect()),
            }
        };
        self.persist("read the groups", attempt).await
    }

    /// Members are looked for first: without any, the positions read next are the last.
    async fn group(
        &self,
        coordinator: &str,
        listed: list_groups::Group,
    ) -> Result<SourceGroup, Fault> {
        let list_groups::Group { group_id: name, group_state: mut state, .. } = listed;
        // Before Kafka 2.6 the list does not tell.
        if state.is_empty() {
            let request = describe_groups::Request { groups: vec![name.clone()], ..<_>::default() };
            for described in self.call(coordinator, &request).await?.groups {
                Fault::check(described.error_code)?;
                state = described.group_state;
            }
        }
        let request = offset_fetch::Request {
            group_id: name.clone(),
            topics: None,
            require_stable: true,
            ..<_>::default()
        };
        let fetched = self.call(coordinator, &request).await?;
        Fault::check(fetched.error_code)?;
        let mut positions = Vec::new();
        let is_imported = |topic: &offset_fetch::TopicResponse| {
            self.routes.borrow().leaders.contains_key(&topic.name)
        };
        for topic in fetched.topics.into_iter().filter(is_imported) {
            for committed in topic.partitions {
                Fault::check(committed.error_code)?;
                positions.extend(u64::try_from(committed.committed_offset).map(|offset| {
                    Position {
                        topic: topic.name.clone(),
                        partition: committed.partition_index.cast_unsigned(),
                        offset: Offset(offset),
                        metadata: committed.metadata.unwrap_or_default(),
                    }
                }));
            }
        }
        Ok(SourceGroup {
            name,
            has_members: !matches!(state.as_str(), "Empty" | "Dead"),
            positions,
        })
    }
}
