//! Users, ACLs and quotas. Invariant: every request here is safe to send twice.

mod types;

use asof_proto::v1;

pub use self::types::{Acl, Operation, Quota, ResourceType, User};
use crate::{Client, Error};

impl Client {
    /// Creates a user, which can do nothing until an ACL allows it.
    pub async fn create_user(&self, user: &str, password: &str) -> Result<(), Error> {
        self.set_password(user, password, true).await
    }

    /// Replaces a user's password. Connections that used the old one lose their rights.
    pub async fn change_password(&self, user: &str, password: &str) -> Result<(), Error> {
        self.set_password(user, password, false).await
    }

    async fn set_password(&self, user: &str, password: &str, create: bool) -> Result<(), Error> {
        let request_id = rand::random_range(1..=u64::MAX);
        let set = self.change(|connection, timeout_ms| {
            let (user, password) = (user.to_owned(), password.to_owned());
            let request = v1::SetPasswordRequest { user, password, create, request_id, timeout_ms };
            async move { connection.access().set_password(request).await }
        });
        set.await.map(drop)
    }

    /// Removes a user, with the ACLs and the quota that name it. Says whether the user existed
    /// when the last attempt was made.
    pub async fn delete_user(&self, user: &str) -> Result<bool, Error> {
        let deleted = self.change(|connection, timeout_ms| {
            let request = v1::DeleteUserRequest { user: user.to_owned(), timeout_ms };
            async move { connection.access().delete_user(request).await }
        });
        Ok(deleted.await?.into_inner().existed)
    }

    /// Every user but the administrator, in order of name.
    pub async fn list_users(&self) -> Result<Vec<User>, Error> {
        let listed = self.ask(self.plan().prompt(), |connection, timeout_ms| async move {
            connection.access().list_users(v1::ListUsersRequest { timeout_ms }).await
        });
        Ok(listed.await?.0.into_inner().users.into_iter().map(User::from_wire).collect())
    }

    /// Adds ACLs, all or none. One that exists already is no error.
    pub async fn create_acls(&self, acls: &[Acl]) -> Result<(), Error> {
        let created = self.change(|connection, timeout_ms| {
            let acls = acls.iter().map(Acl::to_wire).collect();
            let request = v1::CreateAclsRequest { acls, timeout_ms };
            async move { connection.access().create_acls(request).await }
        });
        created.await.map(drop)
    }

    /// Removes exactly these ACLs, and returns those that existed when the last attempt was made.
    pub async fn delete_acls(&self, acls: &[Acl]) -> Result<Vec<Acl>, Error> {
        let deleted = self.change(|connection, timeout_ms| {
            let acls = acls.iter().map(Acl::to_wire).collect();
            let request = v1::DeleteAclsRequest { acls, timeout_ms };
            async move { connection.access().delete_acls(request).await }
        });
        Ok(deleted.await?.into_inner().deleted.into_iter().map(Acl::from_wire).collect())
    }

    /// Every ACL, in order of user.
    pub async fn list_acls(&self) -> Result<Vec<Acl>, Error> {
        let listed = self.ask(self.plan().prompt(), |connection, timeout_ms| async move {
            connection.access().list_acls(v1::ListAclsRequest { timeout_ms }).await
        });
        Ok(listed.await?.0.into_inner().acls.into_iter().map(Acl::from_wire).collect())
    }

    /// Sets a user's rates. One that is absent stays as it is, and 0 removes it.
    pub async fn set_quota(&self, quota: &Quota) -> Result<(), Error> {
        let set = self.change(|connection, timeout_ms| {
            let request = v1::SetQuotaRequest { quota: Some(quota.to_wire()), timeout_ms };
            async move { connection.access().set_quota(request).await }
        });
        set.await.map(drop)
    }

    /// Every quota, in order of user.
    pub async fn list_quotas(&self) -> Result<Vec<Quota>, Error> {
        let listed = self.ask(self.plan().prompt(), |connection, timeout_ms| async move {
            connection.access().list_quotas(v1::ListQuotasRequest { timeout_ms }).await
        });
        Ok(listed.await?.0.into_inner().quotas.into_iter().map(Quota::from_wire).collect())
    }
}
