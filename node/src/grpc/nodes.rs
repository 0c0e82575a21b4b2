//! The service for nodes.

use asof_proto::v1::{self, nodes_server::Nodes};
use tonic::{Request, Response};

use super::{Answer, Door};
use crate::{access::Caller, call::CallError};

type Changed = Answer<v1::NodesChanged>;

fn changed(outcome: Result<(), CallError>) -> Changed {
    Ok(Response::new(outcome.map(|()| v1::NodesChanged {})?))
}

#[tonic::async_trait]
impl Nodes for Door {
    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Answer<v1::ListNodesResponse> {
        Ok(Response::new(self.0.list_nodes(&Caller::of(request.extensions())).await?))
    }

    async fn drain_nodes(&self, request: Request<v1::DrainNodesRequest>) -> Changed {
        changed(self.0.drain_nodes(&Caller::of(request.extensions()), request.into_inner()).await)
    }

    async fn remove_nodes(&self, request: Request<v1::RemoveNodesRequest>) -> Changed {
        changed(self.0.remove_nodes(&Caller::of(request.extensions()), request.into_inner()).await)
    }

    async fn move_partition(&self, request: Request<v1::MovePartitionRequest>) -> Changed {
        changed(
            self.0.move_partition(&Caller::of(request.extensions()), request.into_inner()).await,
        )
    }

    async fn set_replicas(&self, request: Request<v1::SetReplicasRequest>) -> Changed {
        changed(self.0.set_replicas(&Caller::of(request.extensions()), request.into_inner()).await)
    }

    async fn refound(&self, request: Request<v1::RefoundRequest>) -> Answer<v1::RefoundResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.refound(&caller, request).await?))
    }

    async fn set_balancing(&self, request: Request<v1::SetBalancingRequest>) -> Changed {
        changed(self.0.set_balancing(&Caller::of(request.extensions()), request.into_inner()).await)
    }
}
