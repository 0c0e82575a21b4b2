//! The service for topics and the cluster's health.

use asof_proto::v1::{self, admin_server::Admin};
use futures_util::StreamExt;
use tonic::{Request, Response, codegen::BoxStream};

use super::{Answer, Door};
use crate::access::Caller;

#[tonic::async_trait]
impl Admin for Door {
    type VerifyStream = BoxStream<v1::VerifyResponse>;

    async fn create_topic(&self, request: Request<v1::CreateTopicRequest>) -> Answer<v1::Topic> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.create_topic(&caller, request).await?))
    }

    async fn alter_topic(&self, request: Request<v1::AlterTopicRequest>) -> Answer<v1::Topic> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.alter_topic(&caller, request).await?))
    }

    async fn delete_topic(
        &self,
        request: Request<v1::DeleteTopicRequest>,
    ) -> Answer<v1::DeleteTopicResponse> {
        let (caller, request) = Caller::and(request);
        self.0.delete_topic(&caller, request).await?;
        Ok(Response::new(v1::DeleteTopicResponse {}))
    }

    async fn trim(&self, request: Request<v1::TrimRequest>) -> Answer<v1::TrimResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.trim(&caller, request).await?))
    }

    async fn list_topics(
        &self,
        request: Request<v1::ListTopicsRequest>,
    ) -> Answer<v1::ListTopicsResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.list_topics(&caller, request).await?))
    }

    async fn describe_topic(
        &self,
        request: Request<v1::DescribeTopicRequest>,
    ) -> Answer<v1::DescribeTopicResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.describe_topic(&caller, request).await?))
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Answer<v1::StatusResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.status(&caller, request).await?))
    }

    async fn verify(&self, request: Request<v1::VerifyRequest>) -> Answer<Self::VerifyStream> {
        Ok(Response::new(self.0.verify(&Caller::of(request.extensions()))?.map(Ok).boxed()))
    }
}
