//! The service for nodes.

use asof_proto::v1::{self, nodes_server::Nodes};
use tonic::{Request, Response};

use super::{Answer, Door};
use crate::access::Caller;

#[tonic::async_trait]
impl Nodes for Door {
    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Answer<v1::ListNodesResponse> {
        Ok(Response::new(self.0.list_nodes(&Caller::of(request.extensions())).await?))
    }

    async fn drain_nodes(
        &self,
        request: Request<v1::DrainNodesRequest>,
    ) -> Answer<v1::DrainNodesResponse> {
        let (caller, request) = Caller::and(request);
        self.0.drain_nodes(&caller, request).await?;
        Ok(Response::new(v1::DrainNodesResponse {}))
    }

    async fn remove_nodes(
        &self,
        request: Request<v1::RemoveNodesRequest>,
    ) -> Answer<v1::RemoveNodesResponse> {
        let (caller, request) = Caller::and(request);
        self.0.remove_nodes(&caller, request).await?;
        Ok(Response::new(v1::RemoveNodesResponse {}))
    }

    async fn move_partition(
        &self,
        request: Request<v1::MovePartitionRequest>,
    ) -> Answer<v1::MovePartitionResponse> {
        let (caller, request) = Caller::and(request);
        self.0.move_partition(&caller, request).await?;
        Ok(Response::new(v1::MovePartitionResponse {}))
    }

    async fn set_replicas(
        &self,
        request: Request<v1::SetReplicasRequest>,
    ) -> Answer<v1::SetReplicasResponse> {
        let (caller, request) = Caller::and(request);
        self.0.set_replicas(&caller, request).await?;
        Ok(Response::new(v1::SetReplicasResponse {}))
    }

    async fn refound(&self, request: Request<v1::RefoundRequest>) -> Answer<v1::RefoundResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.refound(&caller, request).await?))
    }

    async fn set_balancing(
        &self,
        request: Request<v1::SetBalancingRequest>,
    ) -> Answer<v1::SetBalancingResponse> {
        let (caller, request) = Caller::and(request);
        self.0.set_balancing(&caller, request).await?;
        Ok(Response::new(v1::SetBalancingResponse {}))
    }
}
