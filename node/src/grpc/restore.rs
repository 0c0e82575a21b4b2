//! The service for restoring topics from backups.

use asof_proto::v1::{self, restore_server::Restore};
use tonic::{Request, Response};

use super::{Answer, Door};
use crate::access::Caller;

#[tonic::async_trait]
impl Restore for Door {
    async fn begin_restore(&self, request: Request<v1::BeginRestoreRequest>) -> Answer<v1::Topic> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.begin_restore(&caller, request).await?))
    }

    async fn fill(&self, request: Request<v1::FillRequest>) -> Answer<v1::FillResponse> {
        let (caller, request) = Caller::and(request);
        let end = self.0.fill(&caller, request).await?;
        Ok(Response::new(v1::FillResponse { end }))
    }

    async fn finish_restore(
        &self,
        request: Request<v1::FinishRestoreRequest>,
    ) -> Answer<v1::Topic> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.finish_restore(&caller, request).await?))
    }
}
