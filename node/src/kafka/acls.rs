//! DescribeAcls, CreateAcls and DeleteAcls. Kafka has no subjects, so their ACLs are neither
//! shown nor touched here.

use std::collections::BTreeMap;

use asof_kafka::{
    ErrorCode,
    create_acls::{self, Creation},
    delete_acls,
    describe_acls::{self, Request as Filter},
};
use asof_proto::v1::{self, Acl, ResourceType};

use super::{DEFAULT_TIMEOUT_MS, Door, errors::Failure};
use crate::{
    access::{
        Operation, Resource,
        acl::{EVERY, covers, normalize},
        rules::Rules,
    },
    call::{CallError, Deadline},
    service::MAX_ACLS_PER_REQUEST,
};

/// In a filter, for any of a kind's values.
const ANY: i8 = 1;
/// In a filter: the ACLs that apply to a name, whatever their pattern.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
const DENY: i8 = 2;
const ALLOW: i8 = 3;
const CLUSTER: &str = "kafka-cluster";
const UNREPORTED: i32 = i32::MIN;
const USER: &str = "User:";
/// Each is tried on every ACL.
const MAX_FILTERS: usize = 100;

pub(super) fn invalid(message: impl ToString) -> Failure {
    Failure::new(ErrorCode::INVALID_REQUEST, message)
}

/// Of a request about users, ACLs or quotas.
pub(super) fn failed(error: impl Into<CallError>) -> Failure {
    Failure::of_topic(error, ErrorCode::INVALID_REQUEST)
}

fn shown(acl: &Acl) -> Creation {
    let is_cluster = acl.resource_type() == ResourceType::Cluster;
    Creation {
        resource_type: acl.resource_type as i8,
        resource_name: if is_cluster { CLUSTER } else { &acl.name }.to_owned(),
        resource_pattern_type: if acl.prefix { PREFIXED } else { LITERAL },
        principal: format!("{USER}{}", acl.user),
        host: if acl.host.is_empty() { EVERY } else { &acl.host }.to_owned(),
        operation: acl.operation as i8,
        permission_type: if acl.deny { DENY } else { ALLOW },
    }
}

fn parse(creation: Creation) -> Result<Acl, Failure> {
    let Creation { resource_name, resource_pattern_type: pattern, permission_type, .. } = creation;
    let resource_type = i32::from(creation.resource_type);
    if ![LITERAL, PREFIXED].contains(&pattern) || ![DENY, ALLOW].contains(&permission_type) {
        return Err(invalid("an ACL is literal or prefixed, and allows or denies"));
    }
    let name = match ResourceType::try_from(resource_type) {
        Ok(ResourceType::Cluster) if resource_name == CLUSTER => String::new(),
        Ok(ResourceType::Cluster) => return Err(invalid("the cluster's name is kafka-cluster")),
        Ok(ResourceType::Subject) => return Err(invalid("an ACL needs a known type of resource")),
        _ => resource_name,
    };
    let user = creation.principal.strip_prefix(USER);
    let acl = Acl {
        user: user.ok_or_else(|| invalid("a principal is User:NAME"))?.to_owned(),
        resource_type,
        name,
        prefix: pattern == PREFIXED,
        operation: creation.operation.into(),
        deny: permission_type == DENY,
        host: Some(creation.host).filter(|host| host != EVERY).unwrap_or_default(),
    };
    normalize(acl).map_err(failed)
}

fn matches(filter: &Filter, acl: &Acl, shown: &Creation) -> bool {
    let is = |wanted: i8, actual: i8| wanted == ANY || wanted == actual;
    let equals = |wanted: &Option<String>, actual| wanted.as_ref().is_none_or(|it| it == actual);
    let is_named = equals(&filter.resource_name_filter, &shown.resource_name);
    let has_pattern = match filter.pattern_type_filter {
        MATCH => is_named || filter.resource_name_filter.as_ref().is_some_and(|n| covers(acl, n)),
        pattern => is_named && is(pattern, shown.resource_pattern_type),
    };
    has_pattern
        && is(filter.resource_type_filter, shown.resource_type)
        && is(filter.operation, shown.operation)
        && is(filter.permission_type, shown.permission_type)
        && equals(&filter.principal_filter, &shown.principal)
        && equals(&filter.host_filter, &shown.host)
}

impl Door {
    /// The operations that the caller may do to `resource`, each as the bit of its number.
    pub(super) fn authorized_operations(&self, resource: Resource<'_>) -> i32 {
        use Operation::*;
        let possible: &[_] = match resource {
            Resource::Topic(_) => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            Resource::Cluster => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            _ => &[Read, Delete, Describe],
        };
        let allowed = possible.iter().filter(|&&it| self.node.allows(&self.caller, it, resource));
        allowed.map(|&operation| 1 << operation as i32).sum()
    }

    pub(super) fn cluster_operations(&self, is_asked: bool) -> i32 {
        if is_asked { self.authorized_operations(Resource::Cluster) } else { UNREPORTED }
    }

    async fn acls(&self, right: Operation) -> Result<Vec<(Acl, Creation)>, Failure> {
        let all = |rules: &Rules| {
            let known = rules.acls().filter(|acl| acl.resource_type() != ResourceType::Subject);
            known.map(|acl| (acl.clone(), shown(acl))).collect()
        };
        self.node.consult(&self.caller, right, Deadline::after_ms(0), all).await.map_err(failed)
    }

    pub(super) async fn describe_acls(&self, filter: Filter) -> describe_acls::Response {
        use describe_acls::{Entry, Resource, Response};
        let acls = match self.acls(Operation::Describe).await {
            Ok(acls) => acls,
            Err(Failure { code: error_code, message: error_message }) => {
                return Response { error_code, error_message, ..Response::default() };
            }
        };
        let mut resources = BTreeMap::<_, Vec<_>>::new();
        for (_, it) in acls.into_iter().filter(|(acl, shown)| matches(&filter, acl, shown)) {
            let Creation { principal, host, operation, permission_type, .. } = it;
            let resource = (it.resource_type, it.resource_name, it.resource_pattern_type);
            let entry = Entry { principal, host, operation, permission_type };
            resources.entry(resource).or_default().push(entry);
        }
        let resource = |((resource_type, resource_name, pattern_type), acls)| Resource {
            resource_type,
            resource_name,
            pattern_type,
            acls,
        };
        Response { resources: resources.into_iter().map(resource).collect(), ..Response::default() }
    }

    pub(super) async fn create_acls(&self, request: create_acls::Request) -> create_acls::Response {
        let parsed: Vec<_> = request.creations.into_iter().map(parse).collect();
        let acls = parsed.iter().flatten().cloned().collect();
        let request = v1::CreateAclsRequest { acls, timeout_ms: DEFAULT_TIMEOUT_MS };
        let created = self.node.create_acls(&self.caller, request).await.map_err(failed);
        let results = parsed.into_iter().map(|acl| {
            let Failure { code, message } = created.clone().and(acl).err().unwrap_or_default();
            create_acls::CreationResponse { error_code: code, error_message: message }
        });
        create_acls::Response { throttle_time_ms: 0, results: results.collect() }
    }

    pub(super) async fn delete_acls(&self, request: delete_acls::Request) -> delete_acls::Response {
        let mut acls = match request.filters.len() <= MAX_FILTERS {
            true => self.acls(Operation::Alter).await,
            false => Err(invalid(format!("a request has at most {MAX_FILTERS} filters"))),
        };
        let mut filter_results = Vec::new();
        for filter in request.filters {
            let mut result = delete_acls::FilterResponse::default();
            match &mut acls {
                Ok(acls) => {
                    let found = acls.extract_if(.., |(acl, shown)| matches(&filter, acl, shown));
                    for chunk in found.collect::<Vec<_>>().chunks(MAX_ACLS_PER_REQUEST) {
                        result.matching_acls.extend(self.remove_acls(chunk).await);
                    }
                }
                Err(why) => {
                    (result.error_code, result.error_message) = (why.code, why.message.clone())
                }
            }
            filter_results.push(result);
        }
        delete_acls::Response { throttle_time_ms: 0, filter_results }
    }

    async fn remove_acls(&self, found: &[(Acl, Creation)]) -> Vec<delete_acls::Deleted> {
        let acls = found.iter().map(|(acl, _)| acl.clone()).collect();
        let request = v1::DeleteAclsRequest { acls, timeout_ms: DEFAULT_TIMEOUT_MS };
        let error = self.node.delete_acls(&self.caller, request).await.err();
        let failure = error.map(failed).unwrap_or_default();
        let deleted = found.iter().map(|(_, it)| delete_acls::Deleted {
            error_code: failure.code,
            error_message: failure.message.clone(),
            resource_type: it.resource_type,
            resource_name: it.resource_name.clone(),
            pattern_type: it.resource_pattern_type,
            principal: it.principal.clone(),
            host: it.host.clone(),
            operation: it.operation,
            permission_type: it.permission_type,
        });
        deleted.collect()
    }
}
