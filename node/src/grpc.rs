//! The gRPC front door. It only translates: every rule is in the service layer.

use std::{error::Error, sync::Arc, time::Duration};

use asof_proto::{
    limits,
    v1::{
        self,
        access_server::AccessServer,
        admin_server::{Admin, AdminServer},
        log_server::{Log, LogServer},
    },
};
use futures_util::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream, transport::Server};

use crate::{
    Node,
    access::{AccessDoor, Caller, Identify, Listener},
    call::CallError,
    service::{DecisionsDoor, GroupsDoor, SchemasDoor},
};

/// A consumer has one stream for each partition.
const STREAMS_PER_CONNECTION: u32 = 32_768;
/// The calls that need no credentials.
const OPEN: &[&str] = &["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"];
const MAX_HEALTH_REQUEST_BYTES: usize = 1 << 10;

type Answer<T> = Result<Response<T>, Status>;

pub(crate) async fn serve(
    node: Arc<Node>,
    listener: Listener,
    closing: impl Future<Output = ()>,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<LogServer<Door>>().await;
    health.set_serving::<AdminServer<Door>>().await;
    health.set_serving::<v1::groups_server::GroupsServer<GroupsDoor>>().await;
    health.set_serving::<v1::decisions_server::DecisionsServer<DecisionsDoor>>().await;
    health.set_serving::<AccessServer<AccessDoor>>().await;
    health.set_serving::<v1::schemas_server::SchemasServer<SchemasDoor>>().await;
    health.set_serving::<v1::restore_server::RestoreServer<crate::service::RestoreDoor>>().await;
    health.set_serving::<v1::cuts_server::CutsServer<crate::service::CutsDoor>>().await;
    health.set_serving::<v1::lineage_server::LineageServer<crate::service::LineageDoor>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let log =
        LogServer::new(Door(node.clone())).max_decoding_message_size(limits::MAX_MESSAGE_BYTES);
    let refuse = |refusal| Status::from(refusal).into_http::<tonic::body::Body>();
    Server::builder()
        .max_frame_size(limits::HTTP2_FRAME_BYTES)
        .initial_stream_window_size(limits::HTTP2_STREAM_WINDOW_BYTES)
        .initial_connection_window_size(limits::HTTP2_CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .layer(Identify { node: node.clone(), open: OPEN, refuse })
        .add_service(log)
        .add_service(AccessServer::new(AccessDoor(node.clone())))
        .add_service(crate::membership::NodesDoor::serve(node.clone()))
        .add_service(crate::service::RestoreDoor::serve(node.clone()))
        .add_service(DecisionsDoor::serve(node.clone()))
        .add_service(GroupsDoor::serve(node.clone()))
        .add_service(crate::service::CutsDoor::serve(node.clone()))
        .add_service(crate::service::LineageDoor::serve(node.clone()))
        .add_service(SchemasDoor::serve(node.clone()))
        .add_service(AdminServer::new(Door(node)))
        .add_service(health_service.max_decoding_message_size(MAX_HEALTH_REQUEST_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(listener.into_stream(), closing)
        .await?;
    Ok(())
}

impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(refusal) => refusal.into(),
            CallError::Unknown(message) => Self::unknown(message),
        }
    }
}

/// The call's gRPC deadline, as a timeout.
fn grpc_timeout_ms<T>(request: &Request<T>) -> Option<u32> {
    let header = request.metadata().get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(60 * 60),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let timeout = unit.checked_mul(count.parse().ok()?)?;
    Some(u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX).max(1))
}

struct Door(Arc<Node>);

#[tonic::async_trait]
impl Log for Door {
    type AppendStreamStream = BoxStream<v1::AppendResponse>;
    type ReadStream = BoxStream<v1::ReadResponse>;

    async fn append(&self, request: Request<v1::AppendRequest>) -> Answer<v1::AppendResponse> {
        let deadline_ms = grpc_timeout_ms(&request);
        let (caller, mut request) = Caller::and(request);
        let stated_ms = Some(request.timeout_ms).filter(|&ms| ms > 0);
        request.timeout_ms = stated_ms.into_iter().chain(deadline_ms).min().unwrap_or(0);
        Ok(Response::new(self.0.append(&caller, request).await))
    }

    async fn append_stream(
        &self,
        request: Request<Streaming<v1::AppendRequest>>,
    ) -> Answer<Self::AppendStreamStream> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.append_stream(&caller, request).map(Ok).boxed()))
    }

    async fn settle(&self, request: Request<v1::SettleRequest>) -> Answer<v1::SettleResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.settle(&caller, request).await?))
    }

    async fn claim(&self, request: Request<v1::ClaimRequest>) -> Answer<v1::ClaimResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.claim(&caller, request).await?))
    }

    async fn release(&self, request: Request<v1::ReleaseRequest>) -> Answer<v1::ClaimResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.release_claim(&caller, request).await?))
    }

    async fn read(&self, request: Request<v1::ReadRequest>) -> Answer<Self::ReadStream> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.read(&caller, request).await?.map_err(Status::from).boxed()))
    }

    async fn offsets(&self, request: Request<v1::OffsetsRequest>) -> Answer<v1::OffsetsResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.offsets(&caller, request).await?))
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grpc_deadline_is_read_in_any_unit() {
        let cases = [("2S", Some(2000)), ("1500000u", Some(1500)), ("5n", Some(1)), ("", None)];
        for (header, expected) in
            cases.into_iter().chain([("99999999H", Some(u32::MAX)), ("3x", None)])
        {
            let mut request = Request::new(());
            request.metadata_mut().insert("grpc-timeout", header.parse().unwrap());
            assert_eq!(grpc_timeout_ms(&request), expected, "{header}");
        }
    }
}
