//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.
//!
//! Invariant: a setting is changed or refused by name. A broker's settings are its flags,
//! which can be read here and never changed.

use std::collections::BTreeMap;

use asof_kafka::{ErrorCode, alter_configs, describe_configs, incremental_alter_configs};
use asof_proto::{
    limits::DEFAULT_BATCH_BYTES,
    v1::{self, AlterTopicRequest},
};

use super::{DEFAULT_TIMEOUT_MS, Door, each, errors::Failure, repeated};
use crate::{
    access::{Operation, Resource},
    call::{Deadline, quoted},
    catalog::settings::{CLEANUP_POLICY, policies},
    service::Topics,
};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

const SET_ON_TOPIC: i8 = 1;
const SET_AT_START: i8 = 4;
const LEFT_AT_DEFAULT: i8 = 5;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// Where a topic's setting comes from.
pub(super) fn source(topic: &v1::Topic, name: &str) -> i8 {
    if topic.overridden.iter().any(|set| set == name) { SET_ON_TOPIC } else { LEFT_AT_DEFAULT }
}

/// Kafka's number for a setting's type.
fn type_of(name: &str, value: &str) -> i8 {
    let [boolean, string, int, long, double, list] = [1, 2, 3, 5, 6, 7];
    match (name, value) {
        (CLEANUP_POLICY, _) => list,
        ("min.cleanable.dirty.ratio", _) => double,
        ("max.message.bytes" | "min.insync.replicas", _) => int,
        ("message.max.bytes" | "num.partitions", _) => int,
        (_, "true" | "false") => boolean,
        _ if value.parse::<i64>().is_ok() => long,
        _ => string,
    }
}

/// Settings that all have values.
pub(super) fn settings(
    configs: impl Iterator<Item = (String, Option<String>)>,
) -> Result<BTreeMap<String, String>, Failure> {
    let valued = |(name, value): (String, Option<String>)| match value {
        Some(value) => Ok((name, value)),
        None => Err(Failure::new(ErrorCode::INVALID_CONFIG, format!("{} is null", quoted(&name)))),
    };
    configs.map(valued).collect()
}

/// The one setting that is a list, with the words of `value` added or taken out.
fn change_policy(current: &str, operation: i8, value: &str) -> String {
    let mut words: Vec<_> = policies(current).collect();
    for word in policies(value) {
        if operation == SUBTRACT {
            words.retain(|&other| other != word);
        } else if !words.contains(&word) {
            words.push(word);
        }
    }
    words.join(",")
}

/// One resource's changes: each a name, an operation and a value.
struct Alteration {
    resource: (i8, String),
    changes: Vec<(String, i8, Option<String>)>,
}

impl Door {
    pub(super) async fn describe_configs(
        &self,
        mut request: describe_configs::Request,
    ) -> describe_configs::Response {
        use describe_configs::{Config, Resource, ResourceResponse, Response, Synonym};
        let mut seen = std::collections::BTreeSet::new();
        request.resources.retain(|r| seen.insert((r.resource_type, r.resource_name.clone())));
        let refreshed = self.node.refresh_metadata(Deadline::after_ms(0)).await;
        let topics = request.resources.iter().filter(|resource| resource.resource_type == TOPIC);
        let wanted = topics.map(|topic| (topic.resource_name.as_str(), 0)).collect();
        let known = self
            .node
            .look_up(&self.caller, Operation::DescribeConfigs, wanted, Deadline::after_ms(0))
            .await;

        let describe = |Resource { resource_type, resource_name, configuration_keys: keys }| {
            let all = (refreshed.clone())
                .map_err(|refusal| Failure::new(ErrorCode::REQUEST_TIMED_OUT, refusal))
                .and_then(|()| self.configs(&known, resource_type, &resource_name));
            let Failure { code, message } = all.as_ref().err().cloned().unwrap_or_default();
            let keys = keys.filter(|keys| !keys.is_empty());
            let all = all.into_iter().flatten();
            let wanted = all.filter(|(name, ..)| keys.as_ref().is_none_or(|k| k.contains(name)));
            let configs = wanted.map(|(name, value, source)| {
                let itself = Synonym { name: name.clone(), value: Some(value.clone()), source };
                Config {
                    config_type: type_of(&name, &value),
                    name,
                    value: Some(value),
                    read_only: resource_type != TOPIC,
                    config_source: source,
                    synonyms: request.include_synonyms.then_some(itself).into_iter().collect(),
                    ..Config::default()
                }
            });
            ResourceResponse {
                error_code: code,
                error_message: message,
                resource_type,
                resource_name,
                configs: configs.collect(),
            }
        };
        let results = request.resources.into_iter().map(describe).collect();
        Response { throttle_time_ms: 0, results }
    }

    /// Each of a resource's settings, with its value and source.
    fn configs(
        &self,
        known: &Topics,
        resource_type: i8,
        name: &str,
    ) -> Result<Vec<(String, String, i8)>, Failure> {
        if resource_type == BROKER {
            (self.node.authorize(&self.caller, Operation::DescribeConfigs, Resource::Cluster))
                .map_err(|refusal| Failure::of_topic(refusal, ErrorCode::INVALID_REQUEST))?;
        }
        match resource_type {
            TOPIC => {
                let blame =
                    |refusal| Failure::of_topic(refusal, ErrorCode::INVALID_TOPIC_EXCEPTION);
                let topic = known.get(name).map_err(blame)?.describe();
                let settings = topic.settings.iter();
                Ok(settings.map(|(k, v)| (k.clone(), v.clone(), source(&topic, k))).collect())
            }
            // What has been set for all brokers while they ran, which is nothing.
            BROKER if name.is_empty() => Ok(Vec::new()),
            BROKER if name == self.broker_id(self.node.id()).to_string() => {
                let flags = [
                    ("auto.create.topics.enable", self.options.auto_create_topics.to_string()),
                    ("message.max.bytes", DEFAULT_BATCH_BYTES.to_string()),
                    ("num.partitions", self.options.default_partitions.to_string()),
                ];
                Ok(flags.map(|(name, value)| (name.to_owned(), value, SET_AT_START)).into())
            }
            _ => {
                let message = "only topics and the broker that is asked have settings";
                Err(Failure::new(ErrorCode::INVALID_REQUEST, message))
            }
        }
    }

    pub(super) async fn alter_configs(
        &self,
        request: alter_configs::Request,
    ) -> alter_configs::Response {
        let alterations = request.resources.into_iter().map(|resource| Alteration {
            resource: (resource.resource_type, resource.resource_name),
            changes: resource.configs.into_iter().map(|c| (c.name, SET, c.value)).collect(),
        });
        let outcomes = self.alter_all(alterations.collect(), true, request.validate_only).await;
        let responses = outcomes.into_iter().map(|((resource_type, resource_name), failure)| {
            let Failure { code: error_code, message: error_message } = failure;
            alter_configs::ResourceResponse {
                error_code,
                error_message,
                resource_type,
                resource_name,
            }
        });
        alter_configs::Response { throttle_time_ms: 0, responses: responses.collect() }
    }

    pub(super) async fn incremental_alter_configs(
        &self,
        request: incremental_alter_configs::Request,
    ) -> incremental_alter_configs::Response {
        use incremental_alter_configs::{Config, ResourceResponse, Response};
        let change = |Config { name, config_operation, value }| (name, config_operation, value);
        let alterations = request.resources.into_iter().map(|resource| Alteration {
            resource: (resource.resource_type, resource.resource_name),
            changes: resource.configs.into_iter().map(change).collect(),
        });
        let outcomes = self.alter_all(alterations.collect(), false, request.validate_only).await;
        let responses = outcomes.into_iter().map(|((resource_type, resource_name), failure)| {
            let Failure { code: error_code, message: error_message } = failure;
            ResourceResponse { error_code, error_message, resource_type, resource_name }
        });
        Response { throttle_time_ms: 0, responses: responses.collect() }
    }

    async fn alter_all(
        &self,
        alterations: Vec<Alteration>,
        resets_the_rest: bool,
        validate_only: bool,
    ) -> Vec<((i8, String), Failure)> {
        let twice = &repeated(alterations.iter().map(|alteration| alteration.resource.clone()));
        let outcomes = alterations.into_iter().map(|alteration| async move {
            let resource = alteration.resource.clone();
            let outcome = match twice.contains(&resource) {
                true => Err(Failure::named_twice()),
                false => Box::pin(self.alter(alteration, resets_the_rest, validate_only)).await,
            };
            (resource, outcome.err().unwrap_or_default())
        });
        each(outcomes.collect()).await
    }

    async fn alter(
        &self,
        Alteration { resource: (resource_type, name), changes }: Alteration,
        resets_the_rest: bool,
        validate_only: bool,
    ) -> Result<(), Failure> {
        if resource_type != TOPIC {
            let message = "only a topic's settings can be changed; a node's are its flags";
            return Err(Failure::new(ErrorCode::INVALID_REQUEST, message));
        }
        if !repeated(changes.iter().map(|(name, ..)| name)).is_empty() {
            return Err(Failure::new(ErrorCode::INVALID_REQUEST, "a setting is named twice"));
        }
        let topic = self.existing(&name, Operation::AlterConfigs).await?;
        let (mut set, mut reset) = (Vec::new(), Vec::new());
        for (name, operation, value) in changes {
            match (operation, name.as_str()) {
                (SET, _) => set.push((name, value)),
                (APPEND | SUBTRACT, CLEANUP_POLICY) => {
                    let current = topic.all_settings().remove(&name).unwrap_or_default();
                    set.push((name, value.map(|it| change_policy(&current, operation, &it))));
                }
                (DELETE, _) => reset.push(name),
                _ => {
                    let message = format!("{} can only be set or deleted", quoted(&name));
                    return Err(Failure::new(ErrorCode::INVALID_CONFIG, message));
                }
            }
        }
        let settings = settings(set.into_iter())?;
        if resets_the_rest {
            reset.extend(topic.all_settings().into_keys().filter(|k| !settings.contains_key(k)));
        }
        let altered = self.node.alter_topic(
            &self.caller,
            AlterTopicRequest {
                name,
                settings,
                reset,
                timeout_ms: DEFAULT_TIMEOUT_MS,
                validate_only,
                partitions: None,
            },
        );
        altered.await.map(drop).map_err(|error| Failure::of_topic(error, ErrorCode::INVALID_CONFIG))
    }
}
