//! Native requests, each with its two ways to a node: gRPC, and the service method itself.

use std::{any::Any, fmt, sync::Arc};

use asof_node::{CallError, Caller, Node};
use asof_proto::{
    limits::MAX_MESSAGE_BYTES,
    v1::{
        self, Refusal, cuts_client::CutsClient, decisions_client::DecisionsClient,
        groups_client::GroupsClient, log_client::LogClient,
    },
};
use futures_util::{FutureExt, TryFutureExt, TryStreamExt, future::BoxFuture};
use tonic::{Status, transport::Channel};

use crate::history::Step;

/// Why a call has no response.
#[derive(Clone, Debug)]
pub enum Miss {
    /// It had no effect, and never will.
    Refused(Box<Refusal>),
    /// Nor has this: the connection was refused.
    NeverSent,
    /// It may have taken effect, or may yet.
    Unknown(String),
}

impl From<CallError> for Miss {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(refusal) => Self::Refused(refusal.into()),
            CallError::Unknown(message) => Self::Unknown(message),
        }
    }
}

impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(refusal) => write!(f, "{:?}: {refusal}", refusal.reason()),
            Self::NeverSent => f.write_str("connection refused"),
            Self::Unknown(message) => f.write_str(message),
        }
    }
}

impl From<Miss> for Step {
    fn from(miss: Miss) -> Self {
        if let Miss::Unknown(_) = miss { Self::info(miss) } else { Self::fail(miss) }
    }
}

impl From<Miss> for String {
    fn from(miss: Miss) -> Self {
        miss.to_string()
    }
}

/// A native request.
pub trait Rpc: Clone + Send + 'static {
    type Response: Send + 'static;

    fn over_grpc(self, channel: Channel) -> BoxFuture<'static, Result<Self::Response, Status>>;

    fn in_node(self, node: Arc<Node>) -> BoxFuture<'static, Result<Self::Response, CallError>>;
}

/// Some request's response.
pub type Answer = Box<dyn Any + Send>;

type Way<Via, Error> = Box<dyn FnOnce(Via) -> BoxFuture<'static, Result<Answer, Error>> + Send>;

/// Some request. A venue takes one of its ways.
pub struct Errand {
    pub over_grpc: Way<Channel, Status>,
    pub in_node: Way<Arc<Node>, CallError>,
}

impl Errand {
    pub(super) fn new<R: Rpc>(request: R) -> Self {
        let (copy, erase) = (request.clone(), |it: R::Response| Box::new(it) as Answer);
        Self {
            over_grpc: Box::new(move |channel| copy.over_grpc(channel).map_ok(erase).boxed()),
            in_node: Box::new(move |node| request.in_node(node).map_ok(erase).boxed()),
        }
    }
}

/// Each line gives a unary call's messages, its gRPC client and method, and its service method.
macro_rules! unary {
    ($($request:ident => $response:ty: $client:ident.$rpc:ident, $method:ident;)*) => {$(
        impl Rpc for v1::$request {
            type Response = $response;

            fn over_grpc(self, channel: Channel) -> BoxFuture<'static, Result<$response, Status>> {
                async move { Ok($client::new(channel).$rpc(self).await?.into_inner()) }.boxed()
            }

            #[allow(clippy::needless_question_mark, reason = "some fail with a refusal")]
            fn in_node(self, node: Arc<Node>) -> BoxFuture<'static, Result<$response, CallError>> {
                async move { Ok(node.$method(&Caller::ANONYMOUS, self).await?) }.boxed()
            }
        }
    )*};
}

unary! {
    TakeRequest => v1::TakeResponse: DecisionsClient.take, take;
    DecideRequest => v1::DecideResponse: DecisionsClient.decide, decide;
    GetDecisionRequest => v1::Decision: DecisionsClient.get_decision, get_decision;
    ListDecisionsRequest => v1::ListDecisionsResponse: DecisionsClient.list_decisions, list_decisions;
    OriginsRequest => v1::OriginsResponse: DecisionsClient.origins, origins;
    AwaitDeliveryRequest => v1::AwaitDeliveryResponse: DecisionsClient.await_delivery, await_delivery;
    CreateCutRequest => v1::Cut: CutsClient.create_cut, create_cut;
    DescribeCutRequest => v1::Cut: CutsClient.describe_cut, describe_cut;
    DeleteCutRequest => v1::DeleteCutResponse: CutsClient.delete_cut, delete_cut;
    ClaimRequest => v1::ClaimResponse: LogClient.claim, claim;
    ReleaseRequest => v1::ClaimResponse: LogClient.release, release_claim;
    OffsetsRequest => v1::OffsetsResponse: LogClient.offsets, offsets;
    FetchPointersRequest => v1::FetchPointersResponse: GroupsClient.fetch_pointers, fetch_pointers;
}

/// Its outcome is turned into a response or a miss, like any other call's.
impl Rpc for v1::AppendRequest {
    type Response = v1::Committed;

    fn over_grpc(self, channel: Channel) -> BoxFuture<'static, Result<v1::Committed, Status>> {
        async move { Ok(committed(LogClient::new(channel).append(self).await?.into_inner())?) }
            .boxed()
    }

    fn in_node(self, node: Arc<Node>) -> BoxFuture<'static, Result<v1::Committed, CallError>> {
        async move { committed(node.append(&Caller::ANONYMOUS, self).await) }.boxed()
    }
}

fn committed(response: v1::AppendResponse) -> Result<v1::Committed, CallError> {
    use v1::append_response::Outcome;
    match response.outcome {
        Some(Outcome::Committed(at)) => Ok(at),
        Some(Outcome::Refused(refusal)) => Err(refusal.into()),
        Some(Outcome::Unknown(unknown)) => Err(CallError::Unknown(unknown.message)),
        None => Err(CallError::Unknown("an answer without an outcome".into())),
    }
}

/// A read that ends. It is answered whole or not at all.
impl Rpc for v1::ReadRequest {
    type Response = Vec<v1::ReadResponse>;

    fn over_grpc(self, channel: Channel) -> BoxFuture<'static, Result<Self::Response, Status>> {
        let mut client = LogClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        async move { client.read(self).await?.into_inner().try_collect().await }.boxed()
    }

    fn in_node(self, node: Arc<Node>) -> BoxFuture<'static, Result<Self::Response, CallError>> {
        async move { Ok(node.read(&Caller::ANONYMOUS, self).await?.try_collect().await?) }.boxed()
    }
}
