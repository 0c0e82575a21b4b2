//! The service for lineage.

use asof_proto::v1::{self, lineage_server::Lineage};
use tonic::{Request, Response};

use super::{Answer, Door};
use crate::access::Caller;

#[tonic::async_trait]
impl Lineage for Door {
    async fn why(&self, request: Request<v1::WhyRequest>) -> Answer<v1::WhyResponse> {
        let (caller, request) = Caller::and(request);
        Ok(Response::new(self.0.why(&caller, request).await?))
    }
}
