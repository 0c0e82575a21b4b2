//! The service for users, ACLs and quotas.

use asof_proto::v1::{self, access_server::Access};
use tonic::{Request, Response};

use super::{Answer, Door};
use crate::access::Caller;

/// Declares each call, which the service layer has a method of the same name for.
macro_rules! calls {
    ($($name:ident($request:ident) -> $response:ident;)*) => {
        #[tonic::async_trait]
        impl Access for Door {$(
            async fn $name(
                &self,
                request: Request<v1::$request>,
            ) -> Answer<v1::$response> {
                let (caller, request) = Caller::and(request);
                Ok(Response::new(self.0.$name(&caller, request).await?))
            }
        )*}
    };
}

calls! {
    set_password(SetPasswordRequest) -> SetPasswordResponse;
    delete_user(DeleteUserRequest) -> DeleteUserResponse;
    list_users(ListUsersRequest) -> ListUsersResponse;
    create_acls(CreateAclsRequest) -> CreateAclsResponse;
    delete_acls(DeleteAclsRequest) -> DeleteAclsResponse;
    list_acls(ListAclsRequest) -> ListAclsResponse;
    set_quota(SetQuotaRequest) -> SetQuotaResponse;
    list_quotas(ListQuotasRequest) -> ListQuotasResponse;
}
