//! The gRPC service for workers. It only translates.

use std::sync::Arc;

use asof_proto::v1::{
    self,
    decisions_server::{Decisions, DecisionsServer},
};
use tonic::{Request, Response, Status};

use crate::{Node, access::Caller};

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct DecisionsDoor(Arc<Node>);

impl DecisionsDoor {
    /// It takes more than a decision may have, so that one that is too large is told why.
    pub(crate) fn serve(node: Arc<Node>) -> DecisionsServer<Self> {
        let limit = asof_proto::limits::MAX_MESSAGE_BYTES;
        DecisionsServer::new(Self(node)).max_decoding_message_size(limit)
    }
}

#[tonic::async_trait]
impl Decisions for DecisionsDoor {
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

    async fn get(&self, request: Request<v1::GetDecisionRequest>) -> Answer<v1::Decision> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.get_decision(&caller, request).await?))
    }

    async fn list(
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
