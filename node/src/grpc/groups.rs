//! The service for groups.

use std::sync::Arc;

use asof_proto::v1::{self, groups_server::Groups};
use tonic::{Request, Response};

use super::{Answer, Door};
use crate::access::{Caller, Seat};

#[tonic::async_trait]
impl Groups for Door {
    async fn join(&self, request: Request<v1::JoinRequest>) -> Answer<v1::JoinResponse> {
        let client_host =
            request.extensions().get::<Arc<Seat>>().map(|seat| format!("/{}", seat.peer.ip()));
        let (caller, request) = Caller::and(request);
        let request = v1::JoinRequest { client_host: client_host.unwrap_or_default(), ..request };
        Ok(Response::new(self.0.join_group(&caller, request).await?))
    }

    async fn sync(&self, request: Request<v1::SyncRequest>) -> Answer<v1::SyncResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.sync_group(&caller, request).await?))
    }

    async fn heartbeat(
        &self,
        request: Request<v1::HeartbeatRequest>,
    ) -> Answer<v1::HeartbeatResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.group_heartbeat(&caller, request).await?))
    }

    async fn leave(&self, request: Request<v1::LeaveRequest>) -> Answer<v1::LeaveResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.leave_group(&caller, request).await?))
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> Answer<v1::CommitResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.commit_pointers(&caller, request).await?))
    }

    async fn fetch_pointers(
        &self,
        request: Request<v1::FetchPointersRequest>,
    ) -> Answer<v1::FetchPointersResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.fetch_pointers(&caller, request).await?))
    }

    async fn list_groups(
        &self,
        request: Request<v1::ListGroupsRequest>,
    ) -> Answer<v1::ListGroupsResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.list_groups(&caller, request).await?))
    }

    async fn describe_group(
        &self,
        request: Request<v1::DescribeGroupRequest>,
    ) -> Answer<v1::DescribeGroupResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.describe_group(&caller, request).await?))
    }

    async fn seek(&self, request: Request<v1::SeekRequest>) -> Answer<v1::SeekResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.seek_group(&caller, request).await?))
    }

    async fn delete_group(
        &self,
        request: Request<v1::DeleteGroupRequest>,
    ) -> Answer<v1::DeleteGroupResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.delete_group(&caller, request).await?))
    }

    async fn delete_pointers(
        &self,
        request: Request<v1::DeletePointersRequest>,
    ) -> Answer<v1::DeletePointersResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.delete_pointers(&caller, request).await?))
    }
}
