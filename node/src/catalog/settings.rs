//! A topic's settings: one table of names, defaults and rules. No I/O.
//!
//! Invariant: a setting that is accepted is honoured. Those that Asof has no choice in take
//! only the values that describe what it does.

use std::{collections::BTreeMap, ops::RangeInclusive, str::FromStr};

use asof_proto::{
    limits::MAX_BATCH_BYTES,
    v1::{Reason, Refusal},
};

use super::topic::check_name;
use crate::{
    call::{invalid, quoted},
    schemas::VALIDATION,
    wire::TopicRecord,
};

enum Rule {
    OneOf(&'static [&'static str]),
    Number(RangeInclusive<i64>),
    TopicName,
    /// A number from 0 to 1.
    Fraction,
    /// One or both of `compact` and `delete`, with a comma between.
    Policies,
}

struct Setting {
    name: &'static str,
    default: &'static str,
    rule: Rule,
}

const fn one_of(name: &'static str, values: &'static [&'static str]) -> Setting {
    Setting { name, default: values[0], rule: Rule::OneOf(values) }
}

const fn number(name: &'static str, default: &'static str, range: RangeInclusive<i64>) -> Setting {
    Setting { name, default, rule: Rule::Number(range) }
}

/// A number can have any count of leading zeros, and the metadata keeps it as it was written.
const MAX_VALUE_BYTES: usize = 256;
const BOOLEAN: &[&str] = &["false", "true"];
pub(crate) const DEFAULT_TRAIL: &str = "asof.audit";
const AUDIT_REQUIRED: Setting = one_of("audit.required", BOOLEAN);
const AUDIT_TOPIC: Setting =
    Setting { name: "audit.topic", default: DEFAULT_TRAIL, rule: Rule::TopicName };
pub(crate) const CLEANUP_POLICY: &str = "cleanup.policy";
const POLICY: Setting = Setting { name: CLEANUP_POLICY, default: "delete", rule: Rule::Policies };
const TOMBSTONE_MS: Setting = number("delete.retention.ms", "86400000", 0..=i64::MAX);
const MIN_LAG_MS: Setting = number("min.compaction.lag.ms", "0", 0..=i64::MAX);
const MAX_LAG_MS: Setting = number("max.compaction.lag.ms", "9223372036854775807", 1..=i64::MAX);
const DIRTY_RATIO: Setting =
    Setting { name: "min.cleanable.dirty.ratio", default: "0.5", rule: Rule::Fraction };
const CONDITION_HEADERS: Setting = one_of("condition.headers", BOOLEAN);
const IMMUTABLE: Setting = one_of("immutable", BOOLEAN);
const BATCH_BYTES: Setting = number("max.message.bytes", "8388608", 128..=MAX_BATCH_BYTES as i64);
const RETENTION_MS: Setting = number("retention.ms", "-1", -1..=i64::MAX);
const RETENTION_BYTES: Setting = number("retention.bytes", "-1", -1..=i64::MAX);
const WAIT_FOR_GROUPS: Setting = one_of("retention.wait.for.groups", BOOLEAN);
const SCHEMA_VALIDATION: Setting = one_of(VALIDATION.0, VALIDATION.1);
const SEGMENT_MS: Setting = number("segment.ms", "86400000", 1..=i64::MAX);
const SEGMENT_BYTES: Setting = number("segment.bytes", "134217728", 1..=i64::MAX);
const TIMESTAMP_TYPE: Setting = one_of("message.timestamp.type", &["CreateTime", "LogAppendTime"]);
const TIMESTAMP_AHEAD_MS: Setting =
    number("message.timestamp.after.max.ms", "3600000", 0..=i64::MAX);
/// Every commit is on a majority, so any number up to that holds.
const MIN_INSYNC: Setting = number("min.insync.replicas", "", 1..=3);

const ALL: [Setting; 21] = [
    AUDIT_REQUIRED,
    AUDIT_TOPIC,
    POLICY,
    one_of("compression.type", &["producer"]),
    CONDITION_HEADERS,
    TOMBSTONE_MS,
    IMMUTABLE,
    MAX_LAG_MS,
    BATCH_BYTES,
    TIMESTAMP_AHEAD_MS,
    TIMESTAMP_TYPE,
    DIRTY_RATIO,
    MIN_LAG_MS,
    MIN_INSYNC,
    RETENTION_BYTES,
    RETENTION_MS,
    WAIT_FOR_GROUPS,
    SCHEMA_VALIDATION,
    SEGMENT_BYTES,
    SEGMENT_MS,
    one_of("unclean.leader.election.enable", &["false"]),
];

/// A change to one of these binds every write and trim that starts after it has returned, even
/// on a node that has not heard of it.
const FENCED: &[Setting] =
    &[AUDIT_REQUIRED, AUDIT_TOPIC, POLICY, CONDITION_HEADERS, IMMUTABLE, SCHEMA_VALIDATION];

pub(crate) fn is_fenced(name: &str) -> bool {
    FENCED.iter().any(|setting| setting.name == name)
}

/// Whoever may describe a topic sees these, since clients act on them.
pub(crate) fn is_public(name: &str) -> bool {
    [BATCH_BYTES.name, IMMUTABLE.name, SCHEMA_VALIDATION.name].contains(&name)
}

/// When records go, and when their space is given back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retention {
    pub max_age_ms: Option<u64>,
    pub max_bytes: Option<u64>,
    pub waits_for_groups: bool,
    pub reclaim_after_ms: u64,
    pub reclaim_after_bytes: u64,
}

impl Retention {
    pub(crate) fn is_on(self) -> bool {
        self.max_age_ms.is_some() || self.max_bytes.is_some()
    }
}

/// When a record goes in favour of a later one with its key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Compaction {
    /// How long a tombstone stays once no replica has an earlier record of its key.
    pub tombstone_ms: u64,
    pub min_lag_ms: u64,
    pub max_lag_ms: u64,
    pub dirty_ratio: f64,
    /// A partition is left alone until it has this much that is new, or has had any this long.
    pub after_bytes: u64,
    pub after_ms: u64,
}

/// The words of a `cleanup.policy`.
pub(crate) fn policies(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim)
}

/// Whether these settings turn compaction on.
pub(crate) fn compacts(settings: &BTreeMap<String, String>) -> bool {
    settings.get(POLICY.name).is_some_and(|value| policies(value).any(|word| word == "compact"))
}

fn find(name: &str) -> Result<&'static Setting, Refusal> {
    ALL.iter().find(|setting| setting.name == name).ok_or_else(|| {
        let known = ALL.map(|setting| setting.name).join(", ");
        invalid(format!("the setting {} is not supported; these are: {known}", quoted(name)))
    })
}

pub(crate) fn check_setting_name(name: &str) -> Result<(), Refusal> {
    find(name).map(drop)
}

/// Checks each setting by itself.
pub(crate) fn check_settings(settings: &BTreeMap<String, String>) -> Result<(), Refusal> {
    for (name, value) in settings {
        let expected = match &find(name)?.rule {
            _ if value.len() > MAX_VALUE_BYTES => format!("at most {MAX_VALUE_BYTES} bytes"),
            Rule::OneOf(values) if !values.contains(&value.as_str()) => values.join(" or "),
            Rule::Number(range) if !value.parse().is_ok_and(|n| range.contains(&n)) => {
                match *range.end() {
                    i64::MAX => format!("a whole number, {} or more", range.start()),
                    end => format!("a whole number from {} to {end}", range.start()),
                }
            }
            Rule::TopicName if check_name(value).is_err() => "a topic's name".to_owned(),
            Rule::Fraction if !value.parse().is_ok_and(|n: f64| (0.0..=1.0).contains(&n)) => {
                "a number from 0 to 1".to_owned()
            }
            Rule::Policies if !policies(value).all(|word| matches!(word, "compact" | "delete")) => {
                "delete, compact or compact,delete".to_owned()
            }
            _ => continue,
        };
        return Err(invalid(format!("{name} must be {expected}, not {}", quoted(value))));
    }
    Ok(())
}

impl TopicRecord {
    fn text(&self, setting: &Setting) -> &str {
        self.settings.get(setting.name).map_or(setting.default, String::as_str)
    }

    fn value<T: FromStr>(&self, setting: &Setting) -> Option<T> {
        self.text(setting).parse().ok()
    }

    fn majority(&self) -> u32 {
        self.replicas / 2 + 1
    }

    /// Checks the settings against each other and the topic.
    pub(crate) fn check_combination(&self) -> Result<(), Refusal> {
        if self.is_immutable() && self.retention().is_on() {
            let message = "an immutable topic cannot have retention.ms or retention.bytes";
            return Err(Refusal::new(Reason::Immutable, message));
        }
        if self.is_compacted() && self.is_immutable() {
            let message = "an immutable topic cannot have compact in its cleanup.policy";
            return Err(Refusal::new(Reason::Immutable, message));
        }
        if self.is_compacted() && self.is_trail {
            return Err(invalid("an audit trail cannot have compact in its cleanup.policy"));
        }
        if self.value::<u64>(&MIN_LAG_MS) > self.value(&MAX_LAG_MS) {
            return Err(invalid("min.compaction.lag.ms must be at most max.compaction.lag.ms"));
        }
        if self.value(&MIN_INSYNC) > Some(self.majority()) {
            return Err(invalid(format!(
                "min.insync.replicas must be at most {}: a commit takes a majority of the {} replicas",
                self.majority(),
                self.replicas
            )));
        }
        Ok(())
    }

    /// Every setting, defaults included.
    pub(crate) fn all_settings(&self) -> BTreeMap<String, String> {
        let defaults =
            ALL.iter().map(|setting| (setting.name.to_owned(), setting.default.to_owned()));
        let majority = (MIN_INSYNC.name.to_owned(), self.majority().to_string());
        defaults.chain([majority]).chain(self.settings.clone()).collect()
    }

    pub(crate) fn is_immutable(&self) -> bool {
        self.value(&IMMUTABLE) == Some(true)
    }

    pub(crate) fn default_to_immutable(&mut self) {
        self.settings.entry(IMMUTABLE.name.to_owned()).or_insert_with(|| true.to_string());
    }

    pub(crate) fn requires_audit(&self) -> bool {
        self.value(&AUDIT_REQUIRED) == Some(true)
    }

    pub(crate) fn reads_conditions(&self) -> bool {
        self.value(&CONDITION_HEADERS) == Some(true)
    }

    pub(super) fn validates_schemas(&self) -> bool {
        self.text(&SCHEMA_VALIDATION) != SCHEMA_VALIDATION.default
    }

    pub(crate) fn trail_name(&self) -> &str {
        self.text(&AUDIT_TOPIC)
    }

    pub(super) fn fenced_settings(&self) -> Vec<&str> {
        FENCED.iter().map(|setting| self.text(setting)).collect()
    }

    pub(crate) fn max_batch_bytes(&self) -> usize {
        self.value(&BATCH_BYTES).unwrap_or(MAX_BATCH_BYTES)
    }

    pub(crate) fn uses_append_time(&self) -> bool {
        self.settings.get(TIMESTAMP_TYPE.name).is_some_and(|kind| kind != TIMESTAMP_TYPE.default)
    }

    /// How far ahead a timestamp may be. By default this binds only where such a record would
    /// hold retention or compaction back.
    pub(crate) fn max_timestamp_ahead_ms(&self) -> Option<i64> {
        let binds = self.settings.contains_key(TIMESTAMP_AHEAD_MS.name)
            || self.retention().max_age_ms.is_some()
            || self.compaction().is_some_and(|compaction| compaction.min_lag_ms > 0);
        binds.then(|| self.value(&TIMESTAMP_AHEAD_MS)).flatten()
    }

    pub(crate) fn is_compacted(&self) -> bool {
        compacts(&self.settings)
    }

    /// Whether retention and trims apply.
    pub(crate) fn deletes(&self) -> bool {
        policies(self.text(&POLICY)).any(|word| word == "delete")
    }

    pub(crate) fn compaction(&self) -> Option<Compaction> {
        self.is_compacted().then_some(())?;
        Some(Compaction {
            tombstone_ms: self.value(&TOMBSTONE_MS)?,
            min_lag_ms: self.value(&MIN_LAG_MS)?,
            max_lag_ms: self.value(&MAX_LAG_MS)?,
            dirty_ratio: self.value(&DIRTY_RATIO)?,
            after_bytes: self.value(&SEGMENT_BYTES)?,
            after_ms: self.value(&SEGMENT_MS)?,
        })
    }

    pub(crate) fn retention(&self) -> Retention {
        // -1, which means no limit, is no unsigned number.
        Retention {
            max_age_ms: self.value(&RETENTION_MS).filter(|_| self.deletes()),
            max_bytes: self.value(&RETENTION_BYTES).filter(|_| self.deletes()),
            waits_for_groups: self.value(&WAIT_FOR_GROUPS) == Some(true),
            reclaim_after_ms: self.value(&SEGMENT_MS).unwrap_or(u64::MAX),
            reclaim_after_bytes: self.value(&SEGMENT_BYTES).unwrap_or(u64::MAX),
        }
    }
}

#[cfg(test)]
mod tests {
    use asof_proto::limits::DEFAULT_BATCH_BYTES;

    use super::*;

    fn check(settings: &[(&str, &str)]) -> Result<TopicRecord, String> {
        let settings = settings.iter().map(|&(k, v)| (k.to_owned(), v.to_owned())).collect();
        let topic = TopicRecord { replicas: 3, settings, ..TopicRecord::default() };
        let checked = check_settings(&topic.settings).and_then(|()| topic.check_combination());
        checked.map(|()| topic).map_err(|refusal| refusal.message)
    }

    #[test]
    fn the_defaults_keep_everything_and_are_valid() {
        let topic = check(&[]).unwrap();
        assert!(!topic.retention().is_on());
        assert_eq!(topic.max_batch_bytes(), DEFAULT_BATCH_BYTES);
        assert_eq!(topic.max_timestamp_ahead_ms(), None);
        assert_eq!(topic.all_settings()["min.insync.replicas"], "2");
        assert_eq!(check_settings(&topic.all_settings()), Ok(()));
    }

    #[test]
    fn a_setting_is_honoured_or_refused_by_name() {
        let topic = check(&[("retention.ms", "0"), ("retention.bytes", "-1")]).unwrap();
        assert_eq!((topic.retention().max_age_ms, topic.retention().max_bytes), (Some(0), None));
        assert_eq!(topic.max_timestamp_ahead_ms(), Some(3_600_000));
        for refused in [
            ("flush.ms", "1"),
            ("max.message.bytes", "1e9"),
            ("retention.ms", "-2"),
            ("immutable", "yes"),
            ("audit.topic", "a b"),
            ("cleanup.policy", "compact,"),
            ("cleanup.policy", "shred"),
            ("min.cleanable.dirty.ratio", "NaN"),
            ("max.compaction.lag.ms", "0"),
            ("unclean.leader.election.enable", "true"),
            ("min.insync.replicas", "3"),
        ] {
            assert!(check(&[refused]).unwrap_err().contains(refused.0), "{refused:?}");
        }
        assert!(check(&[("immutable", "true"), ("retention.ms", "5")]).is_err());
    }

    #[test]
    fn the_policy_says_whether_retention_and_compaction_apply() {
        for (policy, compacts, deletes) in
            [("delete", false, true), ("compact", true, false), ("delete, compact", true, true)]
        {
            let topic = check(&[("cleanup.policy", policy), ("retention.ms", "5")]).unwrap();
            assert_eq!(
                (topic.compaction().is_some(), topic.retention().is_on()),
                (compacts, deletes)
            );
            let immutable = check(&[("cleanup.policy", policy), ("immutable", "true")]);
            assert_eq!(immutable.is_err(), compacts);
        }
        assert!(check(&[("min.compaction.lag.ms", "2"), ("max.compaction.lag.ms", "1")]).is_err());
    }
}
