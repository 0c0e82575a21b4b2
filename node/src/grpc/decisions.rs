//! The service for workers.

use asof_proto::v1::{self, decisions_server::Decisions};
use tonic::{Request, Response};

use super::{Answer, Door};
use crate::access::Caller;

#[tonic::async_trait]
impl Decisions for Door {
    async fn take(&self, request: Request<v1::TakeRequest>) -> Answer<v1::TakeResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.take(&caller, request).await?))
    }

    async fn decide(&self, request: Request<v1::DecideRequest>) -> Answer<v1::DecideResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.decide(&caller, request).await?))
    }

    async fn renew(&self, request: Request<v1::RenewRequest>) -> Answer<v1::RenewResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.renew(&caller, request).await?))
    }

    async fn get_decision(&self, request: Request<v1::GetDecisionRequest>) -> Answer<v1::Decision> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.get_decision(&caller, request).await?))
    }

    async fn list_decisions(
        &self,
        request: Request<v1::ListDecisionsRequest>,
    ) -> Answer<v1::ListDecisionsResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.list_decisions(&caller, request).await?))
    }

    async fn origins(&self, request: Request<v1::OriginsRequest>) -> Answer<v1::OriginsResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.origins(&caller, request).await?))
    }

    async fn await_delivery(
        &self,
        request: Request<v1::AwaitDeliveryRequest>,
    ) -> Answer<v1::AwaitDeliveryResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.await_delivery(&caller, request).await?))
    }
}
