//! One connection to one broker, with one request on it at a time.

use std::{io, ops::RangeInclusive, time::Duration};

use asof_kafka::{
    ApiKey, ErrorCode, Request, Secret, api_versions, decode_response, encode_request,
    sasl_authenticate, sasl_handshake,
};
use bytes::Bytes;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use super::sasl::{Credentials, Mechanism};

const MAX_RESPONSE_BYTES: u32 = 256 << 20;
const CLIENT_ID: &str = "asof-import";
/// REPLICA_NOT_AVAILABLE, FENCED_LEADER_EPOCH, UNKNOWN_LEADER_EPOCH and OFFSET_NOT_AVAILABLE,
/// which Asof itself never sends.
const OTHER_PASSING_CODES: [i16; 4] = [9, 74, 75, 78];

/// Why a request has no answer.
#[derive(Debug)]
pub enum Fault {
    /// Worth trying again, after asking where the leaders are.
    Passing(String),
    Final(String),
}

impl Fault {
    pub fn check(code: ErrorCode) -> Result<(), Self> {
        match code {
            ErrorCode::NONE => Ok(()),
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            | ErrorCode::LEADER_NOT_AVAILABLE
            | ErrorCode::NOT_LEADER_OR_FOLLOWER
            | ErrorCode::REQUEST_TIMED_OUT
            | ErrorCode::KAFKA_STORAGE_ERROR
            | ErrorCode::COORDINATOR_LOAD_IN_PROGRESS
            | ErrorCode::COORDINATOR_NOT_AVAILABLE
            | ErrorCode::NOT_COORDINATOR
            | ErrorCode::UNSTABLE_OFFSET_COMMIT => Err(Self::Passing(code.to_string())),
            _ if OTHER_PASSING_CODES.contains(&code.0) => Err(Self::Passing(code.to_string())),
            _ => Err(Self::Final(code.to_string())),
        }
    }

    pub fn at(self, place: &str) -> Self {
        match self {
            Self::Passing(why) => Self::Passing(format!("{place}: {why}")),
            Self::Final(why) => Self::Final(format!("{place}: {why}")),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // What rustls makes of a bad certificate, or a port without TLS.
            io::ErrorKind::InvalidData => Self::Final(format!("TLS failed: {error}")),
            io::ErrorKind::UnexpectedEof => Self::Passing("it closed the connection".into()),
            _ => Self::Passing(error.to_string()),
        }
    }
}

/// The versions whose fields the import fills in and reads.
fn usable(key: ApiKey) -> RangeInclusive<i16> {
    match key {
        ApiKey::Fetch => 4..=12,
        ApiKey::ListOffsets => 2..=7,
        ApiKey::Metadata => 4..=12,
        ApiKey::OffsetFetch => 2..=7,
        ApiKey::SaslHandshake => 1..=1,
        key => key.versions(),
    }
}

trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Socket for S {}

pub struct Dialer {
    pub tls: Option<TlsConnector>,
    pub credentials: Option<Credentials>,
    pub timeout: Duration,
}

pub struct Connection {
    socket: Box<dyn Socket>,
    served: Vec<api_versions::Api>,
    sent: i32,
}

impl Dialer {
    pub async fn dial(&self, address: &str) -> Result<Connection, Fault> {
        let plain = TcpStream::connect(address).await?;
        plain.set_nodelay(true)?;
        let socket: Box<dyn Socket> = match &self.tls {
            None => Box::new(plain),
            Some(tls) => {
                let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
                let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
                let name =
                    name.map_err(|_| Fault::Final("no certificate can have its name".into()))?;
                Box::new(tls.connect(name, plain).await?)
            }
        };
        let mut connection = Connection { socket, served: Vec::new(), sent: 0 };
        let versions = connection.call_at(0, &api_versions::Request::default()).await?;
        Fault::check(versions.error_code)?;
        connection.served = versions.api_keys;
        if let Some(credentials) = &self.credentials {
            connection.log_in(credentials).await?;
        }
        Ok(connection)
    }
}

impl Connection {
    /// After an error, the connection is of no further use.
    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, Fault> {
        let (key, usable) = (R::KEY, usable(R::KEY));
        let served = self.served.iter().find(|api| api.api_key == key as i16);
        let shared = served.and_then(|api| {
            let newest = api.max_version.min(*usable.end());
            (newest >= api.min_version.max(*usable.start())).then_some(newest)
        });
        let lacking = || Fault::Final(format!("it serves no version of {key:?} in {usable:?}"));
        self.call_at(shared.ok_or_else(lacking)?, request).await
    }

    async fn call_at<R: Request>(
        &mut self,
        version: i16,
        request: &R,
    ) -> Result<R::Response, Fault> {
        self.sent = self.sent.wrapping_add(1);
        let frame = encode_request(request, version, self.sent, CLIENT_ID).into_bytes();
        self.socket.write_all(&frame).await?;
        self.socket.flush().await?;
        let size = self.socket.read_u32().await?;
        if size > MAX_RESPONSE_BYTES {
            return Err(Fault::Final("its answer is not Kafka's; it may expect TLS".into()));
        }
        let mut frame = Vec::new();
        if (&mut self.socket).take(size.into()).read_to_end(&mut frame).await? < size as usize {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        match decode_response::<R>(frame.into(), version) {
            Ok((id, response)) if id == self.sent => Ok(response),
            Ok(_) => Err(Fault::Final("it answered another request".into())),
            Err(error) => {
                Err(Fault::Final(format!("its answer to {:?} is wrong: {error}", R::KEY)))
            }
        }
    }

    async fn log_in(&mut self, credentials: &Credentials) -> Result<(), Fault> {
        let mechanism = credentials.mechanism.name();
        let offer = self.call(&sasl_handshake::Request { mechanism: mechanism.into() }).await?;
        if offer.error_code != ErrorCode::NONE {
            let (code, offered) = (offer.error_code, offer.mechanisms);
            return Err(Fault::Final(format!(
                "{code}: it offers {offered:?}, and not {mechanism}"
            )));
        }
        let nonce = format!("{:032x}", rand::random::<u128>());
        let challenge = self.exchange(credentials.first_message(&nonce)).await?;
        if credentials.mechanism == Mechanism::Plain {
            return Ok(());
        }
        let failed = |why: &str| Fault::Final(why.into());
        let (answer, proof) = credentials.answer(&nonce, &challenge).map_err(failed)?;
        proof.check(&self.exchange(answer).await?).map_err(failed)
    }

    async fn exchange(&mut self, message: String) -> Result<Bytes, Fault> {
        let request = sasl_authenticate::Request { auth_bytes: Secret(message.into()) };
        let response = self.call(&request).await?;
        match response.error_code {
            ErrorCode::NONE => Ok(response.auth_bytes.0),
            code => {
                Err(Fault::Final(format!("{code}: {}", response.error_message.unwrap_or_default())))
            }
        }
    }
}
