//! One ACL: whether it is well formed, and what it applies to. No I/O.

use std::net::IpAddr;

use asof_proto::v1::{Acl, Operation, Refusal, ResourceType};

use super::{Resource, rules::check_user_name};
use crate::call::{invalid, quoted};

/// In place of a name: every user, or every resource of a type.
pub(crate) const EVERY: &str = "*";
const MAX_NAME_BYTES: usize = 1024;

/// `acl` in the one form in which it is stored, or what is wrong with it.
pub(crate) fn normalize(mut acl: Acl) -> Result<Acl, Refusal> {
    if acl.user != EVERY {
        check_user_name(&acl.user)?;
    }
    if acl.operation() == Operation::Unspecified {
        return Err(invalid("an ACL needs a known operation"));
    }
    match acl.resource_type() {
        ResourceType::Unspecified => return Err(invalid("an ACL needs a known type of resource")),
        ResourceType::Cluster if acl.prefix || !acl.name.is_empty() => {
            return Err(invalid("the cluster has no name to match"));
        }
        ResourceType::Cluster => {}
        _ if (1..=MAX_NAME_BYTES).contains(&acl.name.len()) => {}
        _ => return Err(invalid(format!("an ACL's resource has 1 to {MAX_NAME_BYTES} bytes"))),
    }
    if !acl.host.is_empty() {
        let not_an_address = |_| invalid(format!("{} is not an IP address", quoted(&acl.host)));
        let host: IpAddr = acl.host.parse().map_err(not_an_address)?;
        acl.host = host.to_canonical().to_string();
    }
    Ok(acl)
}

/// Whether `acl`'s name or prefix takes in `name`.
pub(crate) fn covers(acl: &Acl, name: &str) -> bool {
    match acl.prefix {
        true => name.starts_with(&acl.name),
        false => acl.name == name || acl.name == EVERY,
    }
}

/// Whether `acl` has a say in this request. A right implies lesser ones; a denial does not.
pub(super) fn applies(acl: &Acl, host: &str, wanted: Operation, resource: Resource<'_>) -> bool {
    use Operation::{All, Alter, AlterConfigs, Delete, Describe, DescribeConfigs, Read, Write};
    let is_about = match (acl.operation(), wanted) {
        (All, _) => true,
        (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs) => !acl.deny,
        (named, _) => named == wanted,
    };
    is_about
        && acl.resource_type() == resource.kind()
        && covers(acl, resource.name())
        && (acl.host.is_empty() || acl.host == host)
}
