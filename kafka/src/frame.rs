//! Whole requests and responses: a size, a header and a body.

use bytes::Bytes;

use crate::{
    AnyRequest, ApiKey, DecodeError, Frame, Request,
    wire::{Reader, Wire, Writer},
};

/// The largest request, without its size.
pub const MAX_REQUEST_BYTES: usize = 64 << 20;

/// How many array elements and tagged fields one request may have in all.
pub const MAX_REQUEST_ELEMENTS: usize = 100_000;

/// A key, a version and a correlation id.
const MIN_REQUEST_BYTES: usize = 8;

/// What precedes a request's body.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// Which request it is.
    pub key: ApiKey,
    /// The version of the request, and of its response.
    pub version: i16,
    /// Echoed in the response.
    pub correlation_id: i32,
    /// What the client calls itself.
    pub client_id: Option<String>,
}

/// How many bytes follow a request's first four, if that is within the limits.
pub fn request_bytes(prefix: [u8; 4]) -> Result<usize, DecodeError> {
    let size = i32::from_be_bytes(prefix);
    let is_allowed = |size: &usize| (MIN_REQUEST_BYTES..=MAX_REQUEST_BYTES).contains(size);
    usize::try_from(size).ok().filter(is_allowed).ok_or(DecodeError::FrameSize(size))
}

/// Decodes a request that has lost its size. Its byte strings are slices of `frame`.
///
/// Bytes after the last field are ignored, as Kafka ignores them.
pub fn decode_request(frame: Bytes) -> Result<(Header, AnyRequest), DecodeError> {
    let reader = &mut Reader::new(frame, MAX_REQUEST_ELEMENTS);
    let (code, version) = (i16::decode(reader)?, i16::decode(reader)?);
    let correlation_id = i32::decode(reader)?;
    let key = ApiKey::from_code(code).filter(|key| key.versions().contains(&version));
    let key = key.ok_or(DecodeError::Unsupported { key: code, version, correlation_id })?;
    let client_id = Option::decode(reader)?;
    (reader.version, reader.is_flexible) = (version, key.is_flexible(version));
    reader.end_struct()?;
    Ok((Header { key, version, correlation_id, client_id }, AnyRequest::decode(key, reader)?))
}

/// Encodes a request.
pub fn encode_request<R: Request>(
    request: &R,
    version: i16,
    correlation_id: i32,
    client_id: &str,
) -> Frame {
    let mut writer = Writer::new(version);
    (R::KEY as i16).encode(&mut writer);
    version.encode(&mut writer);
    correlation_id.encode(&mut writer);
    client_id.to_owned().encode(&mut writer);
    writer.is_flexible = R::KEY.is_flexible(version);
    writer.end_struct();
    request.encode(&mut writer);
    writer.finish()
}

/// Encodes the response to an `R`.
pub fn encode_response<R: Request>(
    response: &R::Response,
    version: i16,
    correlation_id: i32,
) -> Frame {
    let mut writer = Writer::new(version);
    writer.is_flexible = R::KEY.is_flexible(version);
    correlation_id.encode(&mut writer);
    // A client reads this one before it knows which versions there are.
    if R::KEY != ApiKey::ApiVersions {
        writer.end_struct();
    }
    response.encode(&mut writer);
    writer.finish()
}

/// Decodes the response to an `R`, which has lost its size, and gives its correlation id.
pub fn decode_response<R: Request>(
    frame: Bytes,
    version: i16,
) -> Result<(i32, R::Response), DecodeError> {
    let reader = &mut Reader::new(frame, usize::MAX);
    (reader.version, reader.is_flexible) = (version, R::KEY.is_flexible(version));
    let correlation_id = i32::decode(reader)?;
    if R::KEY != ApiKey::ApiVersions {
        reader.end_struct()?;
    }
    let response = Wire::decode(reader)?;
    match reader.rest.is_empty() {
        true => Ok((correlation_id, response)),
        false => Err(DecodeError::Malformed("bytes follow the response")),
    }
}
