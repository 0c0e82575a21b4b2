//! The gRPC service for users, ACLs and quotas. It only translates.

use std::sync::Arc;

use asof_proto::v1::{self, access_server::Access};
use tonic::{Request, Response, Status};

use super::Caller;
use crate::Node;

pub(crate) struct AccessDoor(pub Arc<Node>);

/// Declares each call, which the service layer has a method of the same name for.
macro_rules! calls {
    ($($name:ident($request:ident) -> $response:ident;)*) => {
        #[tonic::async_trait]
        impl Access for AccessDoor {$(
            async fn $name(
                &self,
                request: Request<v1::$request>,
            ) -> Result<Response<v1::$response>, Status> {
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
