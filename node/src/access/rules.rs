//! Users, ACLs and quotas: the metadata group's rows, indexed to answer each request. No I/O.
//!
//! Invariant: this holds exactly what the rows under `access/` say. A denial wins, and what
//! nothing allows is denied.

use std::{collections::BTreeMap, io};

use asof_proto::v1::{Acl, Operation, Quota, Refusal, ResourceType};
use bytes::Bytes;
use prost::Message;

use super::{
    Resource,
    acl::{EVERY, applies},
    caller::{ANONYMOUS, Login, NODE},
};
use crate::{
    call::{invalid, quoted},
    wire::{AccessChange, Credential, UserChange, UserRecord, access_change::Kind},
};

const USERS: &[u8] = b"access/user/";
/// The rest of the key is the ACL, and the value is empty.
const ACLS: &[u8] = b"access/acl/";
const QUOTAS: &[u8] = b"access/quota/";

pub(super) const MAX_USERS: usize = 10_000;
const MAX_ACLS: usize = 100_000;
const MAX_USER_BYTES: usize = 128;

/// A row to write, or with no value, to remove.
type Change = (Bytes, Option<Bytes>);

#[derive(Default)]
pub(crate) struct Rules {
    pub users: BTreeMap<String, UserRecord>,
    pub quotas: BTreeMap<String, Quota>,
    /// By user, then by resource's name. Prefixes are filed under [`EVERY`].
    acls: BTreeMap<String, BTreeMap<String, Vec<Acl>>>,
    acl_count: usize,
}

/// A colon would end the name in HTTP's Basic scheme.
pub(crate) fn check_user_name(name: &str) -> Result<(), Refusal> {
    if [EVERY, ANONYMOUS, NODE].contains(&name) {
        return Err(invalid(format!("the name {name:?} is reserved")));
    }
    if (1..=MAX_USER_BYTES).contains(&name.len())
        && !name.contains(|c: char| c == ':' || c.is_control())
    {
        return Ok(());
    }
    Err(invalid(format!(
        "{} is not a valid user name: use 1 to {MAX_USER_BYTES} bytes, without ':' or control \
         characters",
        quoted(name)
    )))
}

fn key(table: &[u8], rest: impl AsRef<[u8]>) -> Bytes {
    [table, rest.as_ref()].concat().into()
}

fn shelf(acl: &Acl) -> &str {
    if acl.prefix { EVERY } else { &acl.name }
}

fn set<T: Message + Default>(
    table: &mut BTreeMap<String, T>,
    name: &[u8],
    row: Option<&Bytes>,
) -> io::Result<()> {
    let name = str::from_utf8(name).map_err(io::Error::other)?;
    match row {
        Some(row) => table.insert(name.to_owned(), T::decode(row.clone())?),
        None => table.remove(name),
    };
    Ok(())
}

impl Rules {
    /// Whether the credential that `login` was made with is still the user's.
    pub(super) fn is_current(&self, login: &Login) -> bool {
        self.credentials(&login.user).iter().any(|held| held.stored_key == login.stored_key)
    }

    pub(crate) fn credentials(&self, user: &str) -> &[Credential] {
        self.users.get(user).map_or(&[], |user| &user.credentials)
    }

    pub(super) fn allows(&self, login: &Login, wanted: Operation, resource: Resource<'_>) -> bool {
        let shelves = [&login.user, EVERY].into_iter().filter_map(|user| self.acls.get(user));
        let acls = shelves.flat_map(|by_name| [by_name.get(resource.name()), by_name.get(EVERY)]);
        let mut is_allowed = false;
        for acl in acls.flatten().flatten().filter(|a| applies(a, &login.host, wanted, resource)) {
            if acl.deny {
                return false;
            }
            is_allowed = true;
        }
        is_allowed
    }

    pub(super) fn may_write_somewhere(&self, login: &Login) -> bool {
        (self.acls_of(&login.user).chain(self.acls_of(EVERY)))
            .filter(|acl| !acl.deny && acl.resource_type() == ResourceType::Topic)
            .any(|acl| self.allows(login, Operation::Write, Resource::Topic(&acl.name)))
    }

    fn acls_of(&self, user: &str) -> impl Iterator<Item = &Acl> + use<'_> {
        self.acls.get(user).into_iter().flat_map(BTreeMap::values).flatten()
    }

    /// In order of user.
    pub(crate) fn acls(&self) -> impl Iterator<Item = &Acl> {
        self.acls.values().flat_map(BTreeMap::values).flatten()
    }

    pub(crate) fn has(&self, acl: &Acl) -> bool {
        let shelf = self.acls.get(&acl.user).and_then(|by_name| by_name.get(shelf(acl)));
        shelf.is_some_and(|shelf| shelf.contains(acl))
    }

    /// The rows that `change` would change, or why it is refused.
    pub(crate) fn decide(&self, change: AccessChange) -> io::Result<Result<Vec<Change>, Refusal>> {
        let acl_row = |acl: &Acl, row| (key(ACLS, acl.encode_to_vec()), row);
        Ok(match change.kind.ok_or_else(|| io::Error::other("a command of a newer release"))? {
            Kind::User(change) => self.change_user(change),
            Kind::DeleteUser(name) => {
                let own = [(key(USERS, &name), None), (key(QUOTAS, &name), None)];
                Ok(self.acls_of(&name).map(|acl| acl_row(acl, None)).chain(own).collect())
            }
            Kind::AddAcls(added) => {
                let new = added.acls.iter().filter(|acl| !self.has(acl));
                let rows: Vec<_> = new.map(|acl| acl_row(acl, Some(Bytes::new()))).collect();
                match self.acl_count + rows.len() <= MAX_ACLS {
                    true => Ok(rows),
                    false => Err(invalid(format!("a cluster has at most {MAX_ACLS} ACLs"))),
                }
            }
            Kind::RemoveAcls(gone) => Ok(gone.acls.iter().map(|acl| acl_row(acl, None)).collect()),
            Kind::Quota(quota) => self.change_quota(quota),
        })
    }

    fn change_user(&self, change: UserChange) -> Result<Vec<Change>, Refusal> {
        let UserChange { name, put, remove, is_new, request_id } = change;
        let mut user = match (self.users.get(&name), is_new) {
            (Some(user), _) if request_id != 0 && user.request_id == request_id => {
                return Ok(Vec::new());
            }
            (Some(_), Some(true)) => {
                return Err(invalid(format!(
                    "the user {name:?} already exists; `asof user password` changes its password"
                )));
            }
            (None, Some(false)) => {
                let message = format!("there is no user {name:?}; `asof user create` makes one");
                return Err(invalid(message));
            }
            (None, _) if self.users.len() >= MAX_USERS => {
                return Err(invalid(format!("a cluster has at most {MAX_USERS} users")));
            }
            (user, _) => UserRecord { request_id, ..user.cloned().unwrap_or_default() },
        };
        user.credentials.retain(|old| {
            !remove.contains(&old.mechanism) && put.iter().all(|new| new.mechanism != old.mechanism)
        });
        user.credentials.extend(put);
        user.credentials.sort_by_key(|credential| credential.mechanism);
        let row = (!user.credentials.is_empty()).then(|| user.encode_to_vec().into());
        Ok(vec![(key(USERS, name), row)])
    }

    fn change_quota(&self, new: Quota) -> Result<Vec<Change>, Refusal> {
        let old = self.quotas.get(&new.user);
        let rate = |of: fn(&Quota) -> Option<u64>| {
            of(&new).or_else(|| old.and_then(of)).filter(|&rate| rate > 0)
        };
        let (write, read) = (rate(|q| q.write_bytes_per_second), rate(|q| q.read_bytes_per_second));
        let quota = Quota { write_bytes_per_second: write, read_bytes_per_second: read, ..new };
        let row = write.or(read).map(|_| quota.encode_to_vec().into());
        if row.is_some() && old.is_none() && self.quotas.len() > MAX_USERS {
            return Err(invalid(format!("at most {MAX_USERS} users can have quotas")));
        }
        Ok(vec![(key(QUOTAS, quota.user), row)])
    }

    /// Follows changes to the metadata's rows, whatever they are about.
    pub(crate) fn follow(&mut self, changes: &[Change]) -> io::Result<()> {
        for (key, row) in changes {
            if let Some(name) = key.strip_prefix(USERS) {
                set(&mut self.users, name, row.as_ref())?;
            } else if let Some(name) = key.strip_prefix(QUOTAS) {
                set(&mut self.quotas, name, row.as_ref())?;
            } else if let Some(acl) = key.strip_prefix(ACLS) {
                self.file(Acl::decode(acl)?, row.is_some());
            }
        }
        Ok(())
    }

    fn file(&mut self, acl: Acl, is_present: bool) {
        let (user, name) = (acl.user.clone(), shelf(&acl).to_owned());
        let by_name = self.acls.entry(user.clone()).or_default();
        let shelf = by_name.entry(name.clone()).or_default();
        self.acl_count -= shelf.len();
        shelf.retain(|other| *other != acl);
        shelf.extend(is_present.then_some(acl));
        self.acl_count += shelf.len();
        if shelf.is_empty() {
            by_name.remove(&name);
        }
        if by_name.is_empty() {
            self.acls.remove(&user);
        }
    }
}

#[cfg(test)]
mod tests {
    use Operation::{All, AlterConfigs, Describe, DescribeConfigs, Read, Write};

    use super::*;
    use crate::wire::Acls;

    fn run(rules: &mut Rules, kind: Kind) -> Result<(), Refusal> {
        let changes = rules.decide(AccessChange { kind: Some(kind) }).unwrap()?;
        rules.follow(&changes).unwrap();
        Ok(())
    }

    fn topic(user: &str, operation: Operation, name: &str) -> Acl {
        let (user, name, resource_type) = (user.into(), name.into(), ResourceType::Topic.into());
        Acl { user, name, resource_type, operation: operation.into(), ..Acl::default() }
    }

    fn with(acls: Vec<Acl>) -> Rules {
        let mut rules = Rules::default();
        run(&mut rules, Kind::AddAcls(Acls { acls })).unwrap();
        rules
    }

    fn ann() -> Login {
        Login { user: "ann".into(), host: "10.0.0.1".into(), stored_key: "one".into() }
    }

    fn password(key: &'static str, is_new: bool, request_id: u64) -> Kind {
        let put = vec![Credential { stored_key: key.into(), ..Credential::default() }];
        let (name, is_new) = ("ann".into(), Some(is_new));
        Kind::User(UserChange { name, put, remove: Vec::new(), is_new, request_id })
    }

    #[test]
    fn a_denial_wins_and_silence_denies() {
        let rules = with(vec![
            Acl { prefix: true, ..topic("ann", Read, "orders") },
            Acl { deny: true, ..topic("*", Read, "orders-secret") },
            Acl { host: "10.0.0.2".into(), ..topic("ann", All, "*") },
            Acl { host: "10.0.0.1".into(), ..topic("ann", AlterConfigs, "tuned") },
            Acl { prefix: true, ..topic("ann", Write, "*") },
            topic("bob", All, "*"),
            topic("*", All, "open"),
        ]);
        for (operation, name, expected) in [
            (Read, "orders-eu", true),
            (Describe, "orders", true),
            (Write, "orders", false),
            (Read, "order", false),
            (Read, "orders-secret", false),
            (Describe, "orders-secret", true),
            (DescribeConfigs, "tuned", true),
            (Describe, "tuned", false),
            (Write, "open", true),
        ] {
            let allowed = rules.allows(&ann(), operation, Resource::Topic(name));
            assert_eq!(allowed, expected, "{operation:?} on {name}");
        }
        assert!(!rules.allows(&ann(), Read, Resource::Group("orders")));
        assert!(!rules.allows(&ann(), Describe, Resource::Cluster));
    }

    #[test]
    fn a_right_to_write_that_is_denied_earns_no_producer_id() {
        let allowed = topic("ann", Write, "orders");
        assert!(with(vec![allowed.clone()]).may_write_somewhere(&ann()));
        let denied = Acl { deny: true, ..topic("*", All, "*") };
        assert!(!with(vec![allowed, denied]).may_write_somewhere(&ann()));
    }

    #[test]
    fn a_new_password_ends_old_logins_and_a_repeat_changes_nothing() {
        let mut rules = Rules::default();
        assert!(run(&mut rules, password("one", false, 1)).is_err());
        run(&mut rules, password("one", true, 2)).unwrap();
        run(&mut rules, password("salted anew", true, 2)).unwrap();
        assert!(rules.is_current(&ann()));
        assert!(run(&mut rules, password("two", true, 3)).is_err());
        run(&mut rules, password("two", false, 4)).unwrap();
        assert!(!rules.is_current(&ann()));
    }

    #[test]
    fn a_deleted_user_leaves_nothing_for_a_namesake() {
        let mut rules = with(vec![topic("ann", All, "*"), topic("bob", Read, "t")]);
        run(&mut rules, password("one", true, 1)).unwrap();
        let quota = Quota { user: "ann".into(), read_bytes_per_second: Some(9), ..<_>::default() };
        run(&mut rules, Kind::Quota(quota)).unwrap();
        run(&mut rules, Kind::DeleteUser("ann".into())).unwrap();
        assert!(rules.users.is_empty() && rules.quotas.is_empty());
        assert_eq!(rules.acls().collect::<Vec<_>>(), [&topic("bob", Read, "t")]);
        assert_eq!(rules.acl_count, 1);
    }

    #[test]
    fn users_quotas_and_acls_stop_at_the_documented_limits() {
        let mut rules = Rules::default();
        let mut taken = |change: &dyn Fn(String) -> Kind| {
            (0..200_000).take_while(|n| run(&mut rules, change(format!("u{n}"))).is_ok()).count()
        };
        let user = |name| {
            Kind::User(UserChange { name, put: vec![Credential::default()], ..<_>::default() })
        };
        let quota =
            |user| Kind::Quota(Quota { user, write_bytes_per_second: Some(1), ..<_>::default() });
        let acl = |name: String| Kind::AddAcls(Acls { acls: vec![topic("ann", Read, &name)] });
        assert_eq!(taken(&user), crate::documented("Users"));
        assert_eq!(taken(&quota), crate::documented("Quotas, that of `'*'` included"));
        assert_eq!(taken(&acl), crate::documented("ACLs"));
    }
}
