//! The gRPC front door. It only translates: every rule is in the service layer.

use std::{error::Error, sync::Arc, time::Duration};

use asof_proto::{
    limits,
    v1::{
        self,
        admin_server::{Admin, AdminServer},
        log_server::{Log, LogServer},
    },
};
use futures_util::{StreamExt, TryStreamExt};
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status, Streaming,
    codegen::BoxStream,
    transport::{Server, server::TcpIncoming},
};

use crate::{CallError, Node, service::GroupsDoor};

/// A consumer has one stream for each partition.
const STREAMS_PER_CONNECTION: u32 = 32_768;
/// Notices a client that vanished without closing its connection.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);

type Answer<T> = Result<Response<T>, Status>;

pub(crate) async fn serve(
    node: Arc<Node>,
    listener: TcpListener,
    closing: impl Future<Output = ()>,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<LogServer<Door>>().await;
    health.set_serving::<AdminServer<Door>>().await;
    health.set_serving::<v1::groups_server::GroupsServer<GroupsDoor>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let log =
        LogServer::new(Door(node.clone())).max_decoding_message_size(limits::MAX_MESSAGE_BYTES);
    let incoming =
        TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(TCP_KEEPALIVE));
    Server::builder()
        .max_frame_size(limits::HTTP2_FRAME_BYTES)
        .initial_stream_window_size(limits::HTTP2_STREAM_WINDOW_BYTES)
        .initial_connection_window_size(limits::HTTP2_CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .add_service(log)
        .add_service(GroupsDoor::serve(node.clone()))
        .add_service(AdminServer::new(Door(node)))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(incoming, closing)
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
        let mut request = request.into_inner();
        let stated_ms = Some(request.timeout_ms).filter(|&ms| ms > 0);
        request.timeout_ms = stated_ms.into_iter().chain(deadline_ms).min().unwrap_or(0);
        Ok(Response::new(self.0.append(request).await))
    }

    async fn append_stream(
        &self,
        request: Request<Streaming<v1::AppendRequest>>,
    ) -> Answer<Self::AppendStreamStream> {
        Ok(Response::new(self.0.append_stream(request.into_inner()).map(Ok).boxed()))
    }

    async fn settle(&self, request: Request<v1::SettleRequest>) -> Answer<v1::SettleResponse> {
        Ok(Response::new(self.0.settle(request.into_inner()).await?))
    }

    async fn read(&self, request: Request<v1::ReadRequest>) -> Answer<Self::ReadStream> {
        Ok(Response::new(self.0.read(request.into_inner()).await?.map_err(Status::from).boxed()))
    }

    async fn offsets(&self, request: Request<v1::OffsetsRequest>) -> Answer<v1::OffsetsResponse> {
        Ok(Response::new(self.0.offsets(request.into_inner()).await?))
    }
}

#[tonic::async_trait]
impl Admin for Door {
    type VerifyStream = BoxStream<v1::VerifyResponse>;

    async fn create_topic(&self, request: Request<v1::CreateTopicRequest>) -> Answer<v1::Topic> {
        Ok(Response::new(self.0.create_topic(request.into_inner()).await?))
    }

    async fn alter_topic(&self, request: Request<v1::AlterTopicRequest>) -> Answer<v1::Topic> {
        Ok(Response::new(self.0.alter_topic(request.into_inner()).await?))
    }

    async fn delete_topic(
        &self,
        request: Request<v1::DeleteTopicRequest>,
    ) -> Answer<v1::DeleteTopicResponse> {
        self.0.delete_topic(request.into_inner()).await?;
        Ok(Response::new(v1::DeleteTopicResponse {}))
    }

    async fn trim(&self, request: Request<v1::TrimRequest>) -> Answer<v1::TrimResponse> {
        Ok(Response::new(self.0.trim(request.into_inner()).await?))
    }

    async fn list_topics(
        &self,
        request: Request<v1::ListTopicsRequest>,
    ) -> Answer<v1::ListTopicsResponse> {
        Ok(Response::new(self.0.list_topics(request.into_inner()).await?))
    }

    async fn describe_topic(
        &self,
        request: Request<v1::DescribeTopicRequest>,
    ) -> Answer<v1::DescribeTopicResponse> {
        Ok(Response::new(self.0.describe_topic(request.into_inner()).await?))
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Answer<v1::StatusResponse> {
        Ok(Response::new(self.0.status(request.into_inner()).await?))
    }

    async fn verify(&self, _: Request<v1::VerifyRequest>) -> Answer<Self::VerifyStream> {
        Ok(Response::new(self.0.verify().map(Ok).boxed()))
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
