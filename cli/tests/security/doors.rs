//! One request through each door of one node, with no client library to retry or explain.

use std::{
    fs,
    io::{self, Read, Write},
    net::TcpStream,
    path::Path,
    sync::{Arc, LazyLock},
};

use asof_kafka::{ErrorCode, Secret, sasl_authenticate, sasl_handshake};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, BufMut, Bytes};
use futures_util::stream;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::{Certificate, ClientTlsConfig, Endpoint},
};

use crate::{
    kafka::Kafka,
    secured::{Login, Secured, password},
    support::{PATIENCE, block_on},
};

pub type Tls = StreamOwned<ClientConnection, TcpStream>;

/// Connects, trusting `ca`, and showing the tls.crt in the directory `identity`.
pub fn handshake(address: &str, ca: &Path, identity: Option<&Path>) -> io::Result<Tls> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca).unwrap()).unwrap();
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider);
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = match identity {
        Some(dir) => {
            let chain = vec![CertificateDer::from_pem_file(dir.join("tls.crt")).unwrap()];
            let key = PrivateKeyDer::from_pem_file(dir.join("tls.key")).unwrap();
            config.with_client_auth_cert(chain, key).unwrap()
        }
        None => config.with_no_client_auth(),
    };
    let connection = ClientConnection::new(config.into(), "localhost".try_into().unwrap());
    let mut tls = StreamOwned::new(connection.unwrap(), TcpStream::connect(address)?);
    tls.sock.set_nodelay(true)?;
    tls.sock.set_read_timeout(Some(PATIENCE))?;
    tls.conn.complete_io(&mut tls.sock)?;
    Ok(tls)
}

/// Reads until the node closes the connection, and gives what it had sent.
#[track_caller]
pub fn drain(mut socket: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let end = socket.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(!matches!(end, Err(io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut)), "left open");
    bytes
}

fn basic((user, password): Login) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// Every RPC that a node serves, by its path.
pub static RPCS: LazyLock<Vec<(String, MethodDescriptor)>> = LazyLock::new(|| {
    let mut pool = DescriptorPool::new();
    for files in [
        asof_proto::v1::DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ] {
        pool.decode_file_descriptor_set(files).unwrap();
    }
    let methods = pool.services().flat_map(|service| service.methods().collect::<Vec<_>>());
    methods.map(|it| (format!("{}/{}", it.parent_service().full_name(), it.name()), it)).collect()
});

struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, to: &mut EncodeBuf<'_>) -> Result<(), Status> {
        to.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}

impl Secured {
    /// The first response to one message. Both are in Protobuf's JSON.
    pub fn rpc(
        &self,
        id: u32,
        login: Option<Login>,
        path: &str,
        json: &str,
    ) -> Result<String, Status> {
        let (_, method) = RPCS.iter().find(|(known, _)| known == path).expect(path);
        let mut json = serde_json::Deserializer::from_str(json);
        let message = DynamicMessage::deserialize(method.input(), &mut json).expect(path);
        let mut request = tonic::Request::new(stream::iter([message.encode_to_vec()]));
        if let Some(login) = login {
            request.metadata_mut().insert("authorization", basic(login).parse().unwrap());
        }
        let ca = Certificate::from_pem(fs::read(self.tls("ca.crt")).unwrap());
        let endpoint = Endpoint::from_shared(format!("https://{}", self.node(id).spec.listen));
        let endpoint = endpoint.unwrap().tls_config(ClientTlsConfig::new().ca_certificate(ca));
        let first = block_on(async {
            let mut grpc = tonic::client::Grpc::new(endpoint.unwrap().connect_lazy());
            grpc.ready().await.unwrap();
            let responses = grpc.streaming(request, format!("/{path}").parse().unwrap(), Raw);
            responses.await?.into_inner().message().await
        });
        let first = DynamicMessage::decode(method.output(), first?.unwrap_or_default());
        Ok(serde_json::to_string(&first.unwrap()).unwrap())
    }

    /// The status of `line`, such as "GET /healthz", and the whole response.
    pub fn http(&self, id: u32, login: Option<Login>, line: &str, body: &str) -> (u16, String) {
        let address = &self.node(id).spec.http_listen;
        let mut tls = handshake(address, &self.tls("ca.crt"), None).unwrap();
        let login = login.map_or(String::new(), |it| format!("Authorization: {}\r\n", basic(it)));
        let request = format!(
            "{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{login}\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        tls.write_all(request.as_bytes()).unwrap();
        let response = String::from_utf8_lossy(&drain(tls)).into_owned();
        (response.split(' ').nth(1).expect(line).parse().unwrap(), response)
    }

    /// A Kafka connection on which nobody has logged in.
    pub fn kafka_stranger(&self, id: u32) -> Kafka<Tls> {
        Kafka::over(handshake(&self.node(id).spec.kafka_listen, &self.tls("ca.crt"), None).unwrap())
    }

    #[track_caller]
    pub fn kafka(&self, id: u32, user: &str) -> Kafka<Tls> {
        let mut kafka = self.kafka_stranger(id);
        assert_eq!(kafka.plain((user, &password(user))), Some(ErrorCode::NONE));
        kafka
    }
}

impl Kafka<Tls> {
    /// Logs in with PLAIN. Gives nothing if the node closes the connection instead.
    pub fn plain(&mut self, (user, password): Login) -> Option<ErrorCode> {
        self.call(&sasl_handshake::Request { mechanism: "PLAIN".into() });
        let auth_bytes = Secret(format!("\0{user}\0{password}").into());
        Some(self.try_call(&sasl_authenticate::Request { auth_bytes })?.error_code)
    }
}
