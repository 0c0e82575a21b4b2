//! Logging in, on a node that requires credentials. Such a node has TLS, so PLAIN is safe.
//!
//! Invariant: until a client has logged in, its frames are small, and it is served ApiVersions
//! and SASL and nothing else. It gets one attempt on each connection.

use std::io;

use asof_kafka::{
    AnyRequest, ErrorCode, Header, Secret, api_versions, decode_request, sasl_authenticate,
    sasl_handshake,
};
use asof_proto::v1::{Reason, Refusal};
use bytes::Bytes;
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{
    brokers::versions,
    connection::{frame, send, step_down},
    frames::Frames,
};
use crate::{
    Node,
    access::{
        Caller, Seat, Writer,
        scram::{Hello, MECHANISMS},
    },
};

const MAX_FRAME_BYTES: usize = 8 << 10;
const PLAIN: &str = "PLAIN";

/// The answer to a handshake after logging in, or on a node that does not require it.
pub(super) fn handshake_out_of_turn() -> sasl_handshake::Response {
    sasl_handshake::Response { error_code: ErrorCode::ILLEGAL_SASL_STATE, mechanisms: Vec::new() }
}

pub(super) fn token_out_of_turn() -> sasl_authenticate::Response {
    sasl_authenticate::Response {
        error_code: ErrorCode::ILLEGAL_SASL_STATE,
        error_message: Some("this connection needs no credentials, or has shown them".to_owned()),
        ..sasl_authenticate::Response::default()
    }
}

fn malformed() -> Refusal {
    Refusal::new(Reason::Unauthenticated, "the SASL message is malformed, or names two users")
}

fn improper(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

/// The user and the password in a PLAIN message (RFC 4616).
fn plain(token: &[u8]) -> Option<(&str, &str)> {
    let (acts_as, rest) = str::from_utf8(token).ok()?.split_once('\0')?;
    rest.split_once('\0').filter(|(user, _)| acts_as.is_empty() || acts_as == *user)
}

pub(super) struct Greeter<'a> {
    pub node: &'a Node,
    pub seat: &'a Seat,
    pub frames: &'a mut Frames,
    pub writer: &'a mut BufWriter<Writer>,
}

impl Greeter<'_> {
    /// The client's identity. Without one, the connection is to be closed.
    pub(super) async fn log_in(mut self) -> Option<Caller> {
        let outcome = self.converse().await;
        if let Some(why) = outcome.as_ref().err().filter(|e| e.kind() == io::ErrorKind::InvalidData)
        {
            self.seat.complain(&why.to_string());
        }
        outcome.ok()
    }

    async fn converse(&mut self) -> io::Result<Caller> {
        let (name, is_framed) = self.handshake().await?;
        let (header, token) = self.token(is_framed).await?;
        let Some(mechanism) = MECHANISMS.into_iter().find(|known| known.name() == name) else {
            let caller = match plain(&token) {
                Some((user, password)) => self.node.log_in(self.seat, user, password).await,
                None => Err(malformed()),
            };
            return self.reply(header, caller.map(|caller| (caller, String::new()))).await;
        };
        let challenge = match Hello::parse(&token) {
            Some(hello) => self.node.challenge(mechanism, hello).await,
            None => Err(malformed()),
        };
        let with_message = challenge.map(|challenge| {
            let message = challenge.message.clone();
            (challenge, message)
        });
        let challenge = self.reply(header, with_message).await?;
        let (header, answer) = self.token(is_framed).await?;
        let outcome = self.node.log_in_by_proof(self.seat, challenge, &answer).await;
        self.reply(header, outcome).await
    }

    /// The mechanism, and whether its tokens come inside requests.
    async fn handshake(&mut self) -> io::Result<(String, bool)> {
        let names = MECHANISMS.iter().map(|mechanism| mechanism.name()).chain([PLAIN]);
        let mechanisms: Vec<_> = names.map(str::to_owned).collect();
        loop {
            let reply = match decode_request(self.frames.small(MAX_FRAME_BYTES).await?) {
                Ok((header, AnyRequest::ApiVersions(_))) => {
                    frame::<api_versions::Request>(&header, &versions(ErrorCode::NONE))
                }
                Ok((header, AnyRequest::SaslHandshake(request))) => {
                    let is_known = mechanisms.contains(&request.mechanism);
                    let error_code = match is_known {
                        true => ErrorCode::NONE,
                        false => ErrorCode::UNSUPPORTED_SASL_MECHANISM,
                    };
                    let response = sasl_handshake::Response { error_code, mechanisms };
                    send(self.writer, frame::<sasl_handshake::Request>(&header, &response)).await?;
                    let chosen = is_known.then_some((request.mechanism, header.version > 0));
                    return chosen.ok_or_else(|| improper("it chose an unknown SASL mechanism"));
                }
                Ok((header, _)) => {
                    let key = header.key;
                    return Err(improper(format!("it sent {key:?} without logging in (SASL_SSL)")));
                }
                Err(error) => step_down(&error).ok_or_else(|| improper(error))?,
            };
            send(self.writer, reply).await?;
        }
    }

    async fn token(&mut self, is_framed: bool) -> io::Result<(Option<Header>, Bytes)> {
        let bytes = self.frames.small(MAX_FRAME_BYTES).await?;
        if !is_framed {
            return Ok((None, bytes));
        }
        match decode_request(bytes) {
            Ok((header, AnyRequest::SaslAuthenticate(it))) => Ok((Some(header), it.auth_bytes.0)),
            _ => Err(improper("it did not finish logging in")),
        }
    }

    /// Sends the step's token, or says that it failed. A node that is only busy says nothing,
    /// since clients try again after a close, but not after a failure.
    async fn reply<T>(
        &mut self,
        header: Option<Header>,
        step: Result<(T, String), Refusal>,
    ) -> io::Result<T> {
        let mut response = sasl_authenticate::Response::default();
        let outcome = match step {
            Ok((outcome, token)) => {
                response.auth_bytes = Secret(token.into());
                Ok(outcome)
            }
            Err(refusal) if header.is_some() && refusal.reason() == Reason::Unauthenticated => {
                response.error_code = ErrorCode::SASL_AUTHENTICATION_FAILED;
                response.error_message = Some(refusal.message);
                Err(io::ErrorKind::PermissionDenied.into())
            }
            Err(_) => return Err(io::ErrorKind::PermissionDenied.into()),
        };
        if let Some(header) = header {
            send(self.writer, frame::<sasl_authenticate::Request>(&header, &response)).await?;
        } else {
            self.writer.write_u32(response.auth_bytes.0.len() as u32).await?;
            self.writer.write_all(&response.auth_bytes.0).await?;
            self.writer.flush().await?;
        }
        outcome
    }
}
