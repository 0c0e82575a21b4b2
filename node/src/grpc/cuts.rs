//! The service for cuts.

use asof_proto::v1::{self, cuts_server::Cuts};
use tonic::{Request, Response};

use super::{Answer, Door};
use crate::access::Caller;

#[tonic::async_trait]
impl Cuts for Door {
    async fn create_cut(&self, request: Request<v1::CreateCutRequest>) -> Answer<v1::Cut> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.create_cut(&caller, request).await?))
    }

    async fn list_cuts(
        &self,
        request: Request<v1::ListCutsRequest>,
    ) -> Answer<v1::ListCutsResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.list_cuts(&caller, request).await?))
    }

    async fn describe_cut(&self, request: Request<v1::DescribeCutRequest>) -> Answer<v1::Cut> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.describe_cut(&caller, request).await?))
    }

    async fn delete_cut(
        &self,
        request: Request<v1::DeleteCutRequest>,
    ) -> Answer<v1::DeleteCutResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.delete_cut(&caller, request).await?))
    }
}
