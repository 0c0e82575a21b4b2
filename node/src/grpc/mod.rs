//! The gRPC front door. It only translates: every rule is in the service layer.

mod access;
mod admin;
mod cuts;
mod decisions;
mod groups;
mod lineage;
mod log;
mod nodes;
mod restore;
mod schemas;

use std::{error::Error, sync::Arc};

use asof_proto::{
    limits,
    v1::{
        self, access_server::AccessServer, admin_server::AdminServer, cuts_server::CutsServer,
        decisions_server::DecisionsServer, groups_server::GroupsServer,
        lineage_server::LineageServer, log_server::LogServer, nodes_server::NodesServer,
        restore_server::RestoreServer, schemas_server::SchemasServer,
    },
};
use tonic::{Response, Status, transport::Server};

use crate::{
    Node,
    access::{Identify, Listener},
    call::CallError,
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
    health.set_serving::<GroupsServer<Door>>().await;
    health.set_serving::<DecisionsServer<Door>>().await;
    health.set_serving::<AccessServer<Door>>().await;
    health.set_serving::<SchemasServer<Door>>().await;
    health.set_serving::<RestoreServer<Door>>().await;
    health.set_serving::<CutsServer<Door>>().await;
    health.set_serving::<LineageServer<Door>>().await;
    health.set_serving::<NodesServer<Door>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let door = || Door(node.clone());
    // These take more than a batch or a decision may have, so that one that is too large is told why.
    let large = limits::MAX_MESSAGE_BYTES;
    let refuse = |refusal| Status::from(refusal).into_http::<tonic::body::Body>();
    Server::builder()
        .max_frame_size(limits::HTTP2_FRAME_BYTES)
        .initial_stream_window_size(limits::HTTP2_STREAM_WINDOW_BYTES)
        .initial_connection_window_size(limits::HTTP2_CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .layer(Identify { node: node.clone(), open: OPEN, refuse })
        .add_service(LogServer::new(door()).max_decoding_message_size(large))
        .add_service(RestoreServer::new(door()).max_decoding_message_size(large))
        .add_service(DecisionsServer::new(door()).max_decoding_message_size(large))
        .add_service(
            GroupsServer::new(door()).max_decoding_message_size(limits::DEFAULT_BATCH_BYTES),
        )
        .add_service(AccessServer::new(door()))
        .add_service(AdminServer::new(door()))
        .add_service(CutsServer::new(door()))
        .add_service(LineageServer::new(door()))
        .add_service(NodesServer::new(door()))
        .add_service(SchemasServer::new(door()))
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

/// Every service is served by one of these.
struct Door(Arc<Node>);
