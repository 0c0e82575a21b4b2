//! Managing users, ACLs and quotas. A change has reached every node that is up when it returns.
//!
//! They can be managed on a cluster that does not require credentials yet, to prepare for it.

use asof_proto::v1::{self, Acl, Refusal};

use crate::{
    Node,
    access::{
        Caller, Operation, Resource,
        acl::{EVERY, normalize},
        rules::{Rules, check_user_name},
        scram::check_password,
    },
    call::{CallError, Deadline, invalid},
    wire::{
        AccessChange, Acls, Credential, UserChange, UserRecord, access_change::Kind,
        metadata_command,
    },
};

pub(crate) const MAX_ACLS_PER_REQUEST: usize = 1000;

fn normalize_all(acls: Vec<Acl>) -> Result<Vec<Acl>, Refusal> {
    if acls.len() > MAX_ACLS_PER_REQUEST {
        return Err(invalid(format!("a request has at most {MAX_ACLS_PER_REQUEST} ACLs")));
    }
    acls.into_iter().map(normalize).collect()
}

impl Node {
    /// Creates a user, or replaces its password.
    pub async fn set_password(
        &self,
        caller: &Caller,
        request: v1::SetPasswordRequest,
    ) -> Result<v1::SetPasswordResponse, CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let v1::SetPasswordRequest { user: name, password, create, request_id, timeout_ms } =
            request;
        let deadline = Deadline::after_ms(timeout_ms);
        check_password(&password)?;
        let put = self.hash(move || Credential::all_for(&password)).await;
        let change = UserChange { name, put, remove: Vec::new(), is_new: Some(create), request_id };
        self.change_user(caller, change, deadline).await?;
        Ok(v1::SetPasswordResponse {})
    }

    /// Adds, replaces or removes some of a user's credentials.
    pub(crate) async fn change_user(
        &self,
        caller: &Caller,
        change: UserChange,
        deadline: Deadline,
    ) -> Result<(), CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        self.check_stored_user(&change.name)?;
        self.change_access(Kind::User(change), deadline).await
    }

    /// Removes a user, with the ACLs and the quota that name it.
    pub async fn delete_user(
        &self,
        caller: &Caller,
        request: v1::DeleteUserRequest,
    ) -> Result<v1::DeleteUserResponse, CallError> {
        let (user, deadline) = (request.user, Deadline::after_ms(request.timeout_ms));
        let exists = |rules: &Rules| rules.users.contains_key(&user);
        let existed = self.consult(caller, Operation::Alter, deadline, exists).await?;
        self.check_stored_user(&user)?;
        self.change_access(Kind::DeleteUser(user), deadline).await?;
        Ok(v1::DeleteUserResponse { existed })
    }

    /// Every user but the administrator, in order of name.
    pub async fn list_users(
        &self,
        caller: &Caller,
        request: v1::ListUsersRequest,
    ) -> Result<v1::ListUsersResponse, Refusal> {
        let describe = |(name, user): (&String, &UserRecord)| v1::User {
            name: name.clone(),
            mechanisms: user.credentials.iter().map(|it| it.mechanism().name().into()).collect(),
        };
        let all = |rules: &Rules| rules.users.iter().map(describe).collect();
        let deadline = Deadline::after_ms(request.timeout_ms);
        let users = self.consult(caller, Operation::Describe, deadline, all).await?;
        Ok(v1::ListUsersResponse { users })
    }

    /// Adds ACLs, all or none.
    pub async fn create_acls(
        &self,
        caller: &Caller,
        request: v1::CreateAclsRequest,
    ) -> Result<v1::CreateAclsResponse, CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let acls = normalize_all(request.acls)?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        self.change_access(Kind::AddAcls(Acls { acls }), deadline).await?;
        Ok(v1::CreateAclsResponse {})
    }

    /// Removes exactly the ACLs given.
    pub async fn delete_acls(
        &self,
        caller: &Caller,
        request: v1::DeleteAclsRequest,
    ) -> Result<v1::DeleteAclsResponse, CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let (acls, deadline) =
            (normalize_all(request.acls)?, Deadline::after_ms(request.timeout_ms));
        let held = |rules: &Rules| acls.iter().filter(|acl| rules.has(acl)).cloned().collect();
        let deleted = self.consult(caller, Operation::Alter, deadline, held).await?;
        self.change_access(Kind::RemoveAcls(Acls { acls }), deadline).await?;
        Ok(v1::DeleteAclsResponse { deleted })
    }

    /// Every ACL, in order of user.
    pub async fn list_acls(
        &self,
        caller: &Caller,
        request: v1::ListAclsRequest,
    ) -> Result<v1::ListAclsResponse, Refusal> {
        let all = |rules: &Rules| rules.acls().cloned().collect();
        let deadline = Deadline::after_ms(request.timeout_ms);
        let acls = self.consult(caller, Operation::Describe, deadline, all).await?;
        Ok(v1::ListAclsResponse { acls })
    }

    /// Sets or removes a user's rates.
    pub async fn set_quota(
        &self,
        caller: &Caller,
        request: v1::SetQuotaRequest,
    ) -> Result<v1::SetQuotaResponse, CallError> {
        let quota = request.quota.unwrap_or_default();
        self.check_quota(caller, &quota)?;
        self.change_access(Kind::Quota(quota), Deadline::after_ms(request.timeout_ms)).await?;
        Ok(v1::SetQuotaResponse {})
    }

    /// Whether `caller` could set this quota.
    pub(crate) fn check_quota(&self, caller: &Caller, quota: &v1::Quota) -> Result<(), Refusal> {
        self.authorize(caller, Operation::AlterConfigs, Resource::Cluster)?;
        if quota.user == EVERY { Ok(()) } else { self.check_stored_user(&quota.user) }
    }

    /// Every quota, in order of user.
    pub async fn list_quotas(
        &self,
        caller: &Caller,
        request: v1::ListQuotasRequest,
    ) -> Result<v1::ListQuotasResponse, Refusal> {
        let all = |rules: &Rules| rules.quotas.values().cloned().collect();
        let deadline = Deadline::after_ms(request.timeout_ms);
        let quotas = self.consult(caller, Operation::DescribeConfigs, deadline, all).await?;
        Ok(v1::ListQuotasResponse { quotas })
    }

    /// Reads the rules as of a quorum check, for a caller with `right` on the cluster.
    pub(crate) async fn consult<T>(
        &self,
        caller: &Caller,
        right: Operation,
        deadline: Deadline,
        read: impl FnOnce(&Rules) -> T,
    ) -> Result<T, Refusal> {
        self.authorize(caller, right, Resource::Cluster)?;
        self.sync_metadata(deadline).await?;
        Ok(read(&self.catalog.rules.read()))
    }

    fn check_stored_user(&self, user: &str) -> Result<(), Refusal> {
        check_user_name(user)?;
        if self.is_admin(user) {
            let message = format!("{user:?} is the administrator, which the nodes' flags define");
            return Err(invalid(message));
        }
        Ok(())
    }

    async fn change_access(&self, kind: Kind, deadline: Deadline) -> Result<(), CallError> {
        let change = metadata_command::Kind::Access(AccessChange { kind: Some(kind) });
        Box::pin(self.change_metadata(change, deadline)).await.map(drop)
    }
}
