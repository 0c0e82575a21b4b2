//! The gRPC service for lineage. It only translates.

use std::sync::Arc;

use asof_proto::v1::{
    self,
    lineage_server::{Lineage, LineageServer},
};
use tonic::{Request, Response, Status};

use crate::{Node, access::Caller};

pub(crate) struct LineageDoor(Arc<Node>);

impl LineageDoor {
    pub(crate) fn serve(node: Arc<Node>) -> LineageServer<Self> {
        LineageServer::new(Self(node))
    }
}

#[tonic::async_trait]
impl Lineage for LineageDoor {
    async fn why(
        &self,
        request: Request<v1::WhyRequest>,
    ) -> Result<Response<v1::WhyResponse>, Status> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.why(&caller, request).await?))
    }
}
