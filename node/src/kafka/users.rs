//! Users' SCRAM credentials and their quotas. Quotas belong to users, never to client ids.

use std::collections::BTreeMap;

use asof_kafka::{
    ErrorCode, alter_client_quotas, alter_user_scram_credentials, describe_client_quotas,
    describe_user_scram_credentials,
};
use asof_proto::v1::{self, Quota};

use super::{
    DEFAULT_TIMEOUT_MS, Door,
    acls::{failed, invalid},
    distinct, each,
    errors::Failure,
};
use crate::{
    access::{
        Operation,
        acl::EVERY,
        rules::Rules,
        scram::{ITERATIONS_ALLOWED, MECHANISMS},
    },
    call::Deadline,
    wire::{Credential, Mechanism, UserChange},
};

const MAX_SALT_BYTES: usize = 256;
const USER: &str = "user";
const WRITE_RATE: &str = "producer_byte_rate";
const READ_RATE: &str = "consumer_byte_rate";
const MATCH_NAME: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

fn mechanism(number: i8) -> Result<Mechanism, Failure> {
    let known = MECHANISMS.into_iter().find(|&known| known as i32 == i32::from(number));
    known.ok_or_else(|| Failure::new(ErrorCode::UNSUPPORTED_SASL_MECHANISM, "no such mechanism"))
}

fn credential(given: alter_user_scram_credentials::Upsertion) -> Result<Credential, Failure> {
    let (mechanism, iterations) = (mechanism(given.mechanism)?, given.iterations.cast_unsigned());
    if !ITERATIONS_ALLOWED.contains(&iterations)
        || !(1..=MAX_SALT_BYTES).contains(&given.salt.len())
        || given.salted_password.0.len() != mechanism.key_bytes()
    {
        let message = format!(
            "a credential has {ITERATIONS_ALLOWED:?} iterations, a salt of 1 to {MAX_SALT_BYTES} \
             bytes, and a salted password as long as its mechanism's hash"
        );
        return Err(Failure::new(ErrorCode::UNACCEPTABLE_CREDENTIAL, message));
    }
    Ok(Credential::from_salted(mechanism, given.salt, iterations, &given.salted_password.0))
}

fn not_found() -> Failure {
    Failure::new(ErrorCode::RESOURCE_NOT_FOUND, "the user has no such credential")
}

/// The change that an entry asks for, in which 0 removes a rate.
fn quota(entry: &alter_client_quotas::Entry) -> Result<Quota, Failure> {
    let user = match &entry.entity[..] {
        [only] if only.entity_type == USER && only.entity_name.as_deref() != Some(EVERY) => {
            only.entity_name.as_deref().unwrap_or(EVERY)
        }
        _ => return Err(invalid("a quota is for one user, or for the default user")),
    };
    let mut quota = Quota { user: user.to_owned(), ..Quota::default() };
    for op in &entry.ops {
        let rate = match op.key.as_str() {
            WRITE_RATE => &mut quota.write_bytes_per_second,
            READ_RATE => &mut quota.read_bytes_per_second,
            _ => return Err(invalid(format!("the quotas are {WRITE_RATE} and {READ_RATE}"))),
        };
        *rate = match f64::from(op.value) {
            _ if op.remove => Some(0),
            value if value >= 1.0 => Some(value as u64),
            _ => return Err(invalid("a rate is at least 1 byte a second")),
        };
    }
    Ok(quota)
}

impl Door {
    pub(super) async fn describe_credentials(
        &self,
        request: describe_user_scram_credentials::Request,
    ) -> describe_user_scram_credentials::Response {
        use describe_user_scram_credentials::{Credential as Info, Response, UserResponse};
        let asked = distinct(request.users.into_iter().flatten().map(|user| user.name).collect());
        let describe = |rules: &Rules| {
            let users =
                if asked.is_empty() { rules.users.keys().cloned().collect() } else { asked };
            let results = users.into_iter().map(|user| {
                let held = rules.credentials(&user);
                let Failure { code, message } = held.is_empty().then(not_found).unwrap_or_default();
                let infos = held.iter().map(|credential| Info {
                    mechanism: credential.mechanism as i8,
                    iterations: credential.iterations.cast_signed(),
                });
                let credential_infos = infos.collect();
                UserResponse { user, error_code: code, error_message: message, credential_infos }
            });
            results.collect()
        };
        let deadline = Deadline::after_ms(0);
        let found = self.node.consult(&self.caller, Operation::Describe, deadline, describe).await;
        match found.map_err(failed) {
            Ok(results) => Response { results, ..Response::default() },
            Err(Failure { code: error_code, message: error_message }) => {
                Response { error_code, error_message, ..Response::default() }
            }
        }
    }

    /// Each user's changes are made together or not at all.
    pub(super) async fn alter_credentials(
        &self,
        request: alter_user_scram_credentials::Request,
    ) -> alter_user_scram_credentials::Response {
        use alter_user_scram_credentials::{Response, UserResponse};
        let mut users = BTreeMap::<String, (Vec<_>, Vec<_>)>::new();
        for deletion in request.deletions {
            users.entry(deletion.name).or_default().0.push(mechanism(deletion.mechanism));
        }
        for upsertion in request.upsertions {
            users.entry(upsertion.name.clone()).or_default().1.push(credential(upsertion));
        }
        let answers = users.into_iter().map(|(user, (remove, put))| async move {
            let outcome = Box::pin(self.alter_user(&user, remove, put)).await;
            let Failure { code, message } = outcome.err().unwrap_or_default();
            UserResponse { user, error_code: code, error_message: message }
        });
        Response { throttle_time_ms: 0, results: each(answers.collect()).await }
    }

    async fn alter_user(
        &self,
        user: &str,
        remove: Vec<Result<Mechanism, Failure>>,
        put: Vec<Result<Credential, Failure>>,
    ) -> Result<(), Failure> {
        let deadline = Deadline::after_ms(DEFAULT_TIMEOUT_MS);
        let held = |rules: &Rules| rules.credentials(user).iter().map(|c| c.mechanism).collect();
        let held = self.node.consult(&self.caller, Operation::Alter, deadline, held).await;
        let held: Vec<i32> = held.map_err(failed)?;
        let remove =
            remove.into_iter().map(|it| it.map(i32::from)).collect::<Result<Vec<_>, _>>()?;
        let put = put.into_iter().collect::<Result<Vec<_>, _>>()?;
        let named: Vec<_> = put.iter().map(|it| it.mechanism).chain(remove.clone()).collect();
        if distinct(named.clone()) != named {
            return Err(Failure::new(ErrorCode::DUPLICATE_RESOURCE, "a mechanism is named twice"));
        }
        if !remove.iter().all(|mechanism| held.contains(mechanism)) {
            return Err(not_found());
        }
        let change = UserChange { name: user.to_owned(), put, remove, is_new: None, request_id: 0 };
        let changed = self.node.change_user(&self.caller, change, deadline).await;
        changed.map_err(|error| Failure::of_topic(error, ErrorCode::UNACCEPTABLE_CREDENTIAL))
    }

    pub(super) async fn describe_quotas(
        &self,
        request: describe_client_quotas::Request,
    ) -> describe_client_quotas::Response {
        use describe_client_quotas::{Component, Entry, Response, Value};
        let listed = self.node.list_quotas(&self.caller, <_>::default()).await.map_err(failed);
        let quotas = listed.and_then(|listed| match &request.components[..] {
            [] if !request.strict => Ok(listed.quotas),
            [Component { entity_type, match_type, _match: name }] if entity_type == USER => {
                let wanted = match (*match_type, name.as_deref()) {
                    (MATCH_NAME, Some(name)) => Some(name),
                    (MATCH_DEFAULT, _) => Some(EVERY),
                    (MATCH_ANY, _) => None,
                    _ => return Err(invalid("the filter is malformed")),
                };
                let is_wanted = |quota: &Quota| wanted.is_none_or(|user| user == quota.user);
                Ok(listed.quotas.into_iter().filter(is_wanted).collect())
            }
            _ => Ok(Vec::new()),
        });
        let entry = |quota: Quota| {
            let rates = [
                (WRITE_RATE, quota.write_bytes_per_second),
                (READ_RATE, quota.read_bytes_per_second),
            ];
            let values = rates.into_iter().filter_map(|(key, rate)| {
                Some(Value { key: key.to_owned(), value: (rate? as f64).into() })
            });
            let entity_name = Some(quota.user).filter(|user| user != EVERY);
            let entity = alter_client_quotas::Entity { entity_type: USER.to_owned(), entity_name };
            Entry { entity: vec![entity], values: values.collect() }
        };
        let Failure { code, message } = quotas.as_ref().err().cloned().unwrap_or_default();
        let entries = quotas.ok().map(|quotas| quotas.into_iter().map(entry).collect());
        Response { throttle_time_ms: 0, error_code: code, error_message: message, entries }
    }

    pub(super) async fn alter_quotas(
        &self,
        request: alter_client_quotas::Request,
    ) -> alter_client_quotas::Response {
        use alter_client_quotas::{EntryResponse, Response};
        let answers = request.entries.into_iter().map(|entry| async move {
            let set = async {
                let quota = quota(&entry)?;
                if request.validate_only {
                    return self.node.check_quota(&self.caller, &quota).map_err(failed);
                }
                let set =
                    v1::SetQuotaRequest { quota: Some(quota), timeout_ms: DEFAULT_TIMEOUT_MS };
                self.node.set_quota(&self.caller, set).await.map(drop).map_err(failed)
            };
            let Failure { code, message } = set.await.err().unwrap_or_default();
            EntryResponse { error_code: code, error_message: message, entity: entry.entity }
        });
        Response { throttle_time_ms: 0, entries: each(answers.collect()).await }
    }
}
