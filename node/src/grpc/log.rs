//! The service for records.

use std::time::Duration;

use asof_proto::v1::{self, log_server::Log};
use futures_util::{StreamExt, TryStreamExt, future::ready, stream};
use tokio::sync::oneshot;
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use super::{Answer, Door};
use crate::access::Caller;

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
        let (sender, failure) = oneshot::channel();
        let mut sender = Some(sender);
        // Without its refusal, which would not hold for the appends that are still unanswered.
        let requests = request.inspect_err(move |status: &Status| {
            if let Some(sender) = sender.take() {
                drop(sender.send(Status::new(status.code(), status.message())));
            }
        });
        let failure = stream::once(failure).filter_map(|sent| ready(sent.ok().map(Err)));
        Ok(Response::new(self.0.append_stream(&caller, requests).map(Ok).chain(failure).boxed()))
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
