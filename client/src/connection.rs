//! One node's address, and a connection to it.
//!
//! Invariant: only streams, not connections, limit how much a node may send, so a stream that is
//! not being read holds up no other.

use std::{fmt, time::Duration};

use asof_proto::{
    limits::{HTTP2_FRAME_BYTES, MAX_MESSAGE_BYTES},
    v1::{
        access_client::AccessClient, admin_client::AdminClient, cuts_client::CutsClient,
        decisions_client::DecisionsClient, groups_client::GroupsClient,
        lineage_client::LineageClient, log_client::LogClient, nodes_client::NodesClient,
        restore_client::RestoreClient, schemas_client::SchemasClient,
    },
};
use tonic::{
    service::interceptor::InterceptedService,
    transport::{Endpoint, Uri},
};

use crate::{Error, login::Authorization};

type Channel = InterceptedService<tonic::transport::Channel, Authorization>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Finds connections that died without a word. Failover does not wait for it.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// The most that HTTP/2 allows.
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;

/// A valid `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Server(Uri);

impl Server {
    pub fn uri(&self) -> &Uri {
        &self.0
    }

    pub fn parse(address: &str) -> Result<Self, Error> {
        let uri = format!("http://{address}").parse::<Uri>().ok();
        uri.filter(|uri| {
            uri.authority().is_some_and(|authority| {
                authority == address && authority.port().is_some() && !authority.host().is_empty()
            }) && !address.contains('@')
        })
        .map(Self)
        .ok_or_else(|| Error::InvalidInput(format!("the server {address:?} is not HOST:PORT")))
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.authority().map_or("", |authority| authority.as_str()))
    }
}

/// A connection to one node.
#[derive(Clone, Debug)]
pub(crate) struct Connection(Channel);

impl Connection {
    /// Connects on first use.
    pub fn new(endpoint: Endpoint, stream_window_bytes: u32, authorization: Authorization) -> Self {
        let endpoint = endpoint
            .tcp_nodelay(true)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE)
            .max_frame_size(HTTP2_FRAME_BYTES)
            .initial_stream_window_size(stream_window_bytes)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        Self(Channel::new(endpoint.connect_lazy(), authorization))
    }

    pub fn log(self) -> LogClient<Channel> {
        LogClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn admin(self) -> AdminClient<Channel> {
        AdminClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn access(self) -> AccessClient<Channel> {
        AccessClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn nodes(self) -> NodesClient<Channel> {
        NodesClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn groups(self) -> GroupsClient<Channel> {
        GroupsClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn decisions(self) -> DecisionsClient<Channel> {
        DecisionsClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn schemas(self) -> SchemasClient<Channel> {
        SchemasClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn cuts(self) -> CutsClient<Channel> {
        CutsClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn lineage(self) -> LineageClient<Channel> {
        LineageClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn restore(self) -> RestoreClient<Channel> {
        RestoreClient::new(self.0)
    }

    /// Proves that the node is running, with an append stream that carries nothing.
    pub async fn ping(self) -> Result<(), tonic::Status> {
        self.log().append_stream(tokio_stream::empty()).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_a_host_and_a_port() {
        for good in ["localhost:7400", "10.0.0.1:1", "[::1]:7400"] {
            assert_eq!(Server::parse(good).unwrap().to_string(), good);
        }
        for bad in ["", "host", ":7400", "host:x", "host:70000", "http://a:1", "a:1/b", "u@a:1"] {
            assert!(matches!(Server::parse(bad), Err(Error::InvalidInput(_))), "{bad}");
        }
    }
}
