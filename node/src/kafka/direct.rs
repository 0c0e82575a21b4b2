//! The door without a socket, which is how the simulator reaches it.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use asof_kafka::{AnyRequest, decode_request, produce};
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{Door, Options, connection::frame};
use crate::{Node, access::Caller, service::Lanes};

impl Node {
    /// Answers one Kafka request as an anonymous client's first on its connection. The request
    /// has lost its size, and the response has its own. An error is the reason why the
    /// connection would be closed. Dropping the future is the client leaving.
    pub async fn answer_kafka(self: Arc<Self>, request: Bytes) -> Result<Bytes, String> {
        let options = Options {
            auto_create_topics: false,
            default_partitions: 1,
            is_single_address: false,
            idle_timeout: Duration::MAX,
            session_timeout_ms: super::DEFAULT_SESSION_TIMEOUT_MS,
            log_dir: String::new(),
        };
        let large_frames = Arc::new(Semaphore::new(0));
        let door = Door { node: self, caller: Caller::ANONYMOUS, options, large_frames };
        let left = CancellationToken::new();
        let _withdraw = left.clone().drop_guard();
        let response = match decode_request(request).map_err(|error| error.to_string())? {
            (header, AnyRequest::Produce(request)) => {
                let mut lanes = Lanes::default();
                let production = door.produce(request, header.version, &mut lanes, &left).await;
                let response = production.finish().await?.ok_or("no response is due")?;
                frame::<produce::Request>(&header, &door.direct_writer(response))
            }
            (header, request) => {
                let (peer, mut reader) = ((Ipv4Addr::LOCALHOST, 0).into(), Default::default());
                Box::pin(door.answer(peer, &header, request, &mut reader)).await?
            }
        };
        Ok(response.into_bytes())
    }
}
