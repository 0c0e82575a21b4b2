//! The gRPC service for groups. It only translates.

use std::sync::Arc;

use asof_proto::{
    limits,
    v1::{
        self,
        groups_server::{Groups, GroupsServer},
    },
};
use tonic::{Request, Response, Status};

use crate::Node;

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct GroupsDoor(Arc<Node>);

impl GroupsDoor {
    pub(crate) fn serve(node: Arc<Node>) -> GroupsServer<Self> {
        GroupsServer::new(Self(node)).max_decoding_message_size(limits::DEFAULT_BATCH_BYTES)
    }
}

#[tonic::async_trait]
impl Groups for GroupsDoor {
    async fn join(&self, request: Request<v1::JoinRequest>) -> Answer<v1::JoinResponse> {
        let client_host = request.remote_addr().map(|from| format!("/{}", from.ip()));
        let request = v1::JoinRequest {
            client_host: client_host.unwrap_or_default(),
            ..request.into_inner()
        };
        Ok(Response::new(self.0.join_group(request).await?))
    }

    async fn sync(&self, request: Request<v1::SyncRequest>) -> Answer<v1::SyncResponse> {
        Ok(Response::new(self.0.sync_group(request.into_inner()).await?))
    }

    async fn heartbeat(
        &self,
        request: Request<v1::HeartbeatRequest>,
    ) -> Answer<v1::HeartbeatResponse> {
        Ok(Response::new(self.0.group_heartbeat(request.into_inner()).await?))
    }

    async fn leave(&self, request: Request<v1::LeaveRequest>) -> Answer<v1::LeaveResponse> {
        Ok(Response::new(self.0.leave_group(request.into_inner()).await?))
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> Answer<v1::CommitResponse> {
        Ok(Response::new(self.0.commit_pointers(request.into_inner()).await?))
    }

    async fn fetch(
        &self,
        request: Request<v1::FetchPointersRequest>,
    ) -> Answer<v1::FetchPointersResponse> {
        Ok(Response::new(self.0.fetch_pointers(request.into_inner()).await?))
    }

    async fn list(
        &self,
        request: Request<v1::ListGroupsRequest>,
    ) -> Answer<v1::ListGroupsResponse> {
        Ok(Response::new(self.0.list_groups(request.into_inner()).await?))
    }

    async fn describe(
        &self,
        request: Request<v1::DescribeGroupRequest>,
    ) -> Answer<v1::DescribeGroupResponse> {
        Ok(Response::new(self.0.describe_group(request.into_inner()).await?))
    }

    async fn seek(&self, request: Request<v1::SeekRequest>) -> Answer<v1::SeekResponse> {
        Ok(Response::new(self.0.seek_group(request.into_inner()).await?))
    }

    async fn delete(
        &self,
        request: Request<v1::DeleteGroupRequest>,
    ) -> Answer<v1::DeleteGroupResponse> {
        Ok(Response::new(self.0.delete_group(request.into_inner()).await?))
    }

    async fn delete_offsets(
        &self,
        request: Request<v1::DeleteOffsetsRequest>,
    ) -> Answer<v1::DeleteOffsetsResponse> {
        Ok(Response::new(self.0.delete_pointers(request.into_inner()).await?))
    }
}
