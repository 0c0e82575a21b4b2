//! Which of a Kafka topic's settings its copy gets. No I/O.

use std::collections::BTreeMap;

use asof_kafka::describe_configs::Config;
use asof_proto::limits::MAX_BATCH_BYTES;

const SET_ON_THE_TOPIC: i8 = 1;
const KAFKAS_DEFAULT: i8 = 5;
const POLICY: &str = "cleanup.policy";
const BATCH_BYTES: &str = "max.message.bytes";
const CARRIED: [&str; 9] = [
    POLICY,
    "delete.retention.ms",
    "max.compaction.lag.ms",
    BATCH_BYTES,
    "message.timestamp.type",
    "min.cleanable.dirty.ratio",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub carried: BTreeMap<String, String>,
    /// Those that the topic's owner set, and that are not carried.
    pub left: Vec<String>,
    pub is_compacted: bool,
}

impl Settings {
    /// Kafka's own defaults are not carried, so records go only where somebody has said so.
    pub fn of(configs: Vec<Config>) -> Self {
        let mut settings = Self::default();
        for Config { name, value, config_source, .. } in configs {
            let Some(mut value) = value.filter(|_| config_source != KAFKAS_DEFAULT) else {
                continue;
            };
            if name == BATCH_BYTES
                && value.parse().is_ok_and(|bytes: usize| bytes > MAX_BATCH_BYTES)
            {
                value = MAX_BATCH_BYTES.to_string();
            }
            settings.is_compacted |= name == POLICY && value.contains("compact");
            if CARRIED.contains(&name.as_str()) {
                settings.carried.insert(name, value);
            } else if config_source == SET_ON_THE_TOPIC {
                settings.left.push(name);
            }
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_somebody_chose_is_carried_or_named() {
        let configs = [
            ("retention.ms", "604800000", KAFKAS_DEFAULT),
            ("cleanup.policy", "compact", 4),
            (BATCH_BYTES, "2147483647", SET_ON_THE_TOPIC),
            ("flush.ms", "1", SET_ON_THE_TOPIC),
            ("segment.bytes", "1000", 4),
        ];
        let config = |(name, value, config_source): (&str, &str, _)| Config {
            name: name.into(),
            value: Some(value.into()),
            config_source,
            ..Config::default()
        };
        let settings = Settings::of(configs.map(config).into());
        assert!(settings.is_compacted);
        assert_eq!(Vec::from_iter(settings.carried.values()), ["compact", "33554432"]);
        assert_eq!(settings.left, ["flush.ms"]);
    }
}
