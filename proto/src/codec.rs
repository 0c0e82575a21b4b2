//! The gRPC codec: prost's, with a bound on what a request may unfold into.
//!
//! Invariant: a request's list elements are counted before any is made. Two bytes on the wire
//! can stand for an element of over a hundred, so a limit on the size alone bounds little.

use std::marker::PhantomData;

use bytes::Buf;
use prost::{
    Message,
    encoding::{WireType, decode_key, decode_varint},
};
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use crate::{
    limits::MAX_REQUEST_ELEMENTS,
    v1::{self, Reason, Refusal},
};

/// Where a message has lists. The build script derives it from the `.proto` files.
pub(crate) trait Shape {
    const IS_REQUEST: bool;
    /// Its lists and nested messages, by field number.
    const FIELDS: &'static [(u32, Field)];
}

pub(crate) enum Field {
    Message(&'static [(u32, Field)]),
    /// Of messages with these fields. Strings and the entries of a map have none.
    List(&'static [(u32, Field)]),
    /// A list of numbers, which may be packed.
    Numbers,
}

include!(concat!(env!("OUT_DIR"), "/shapes.rs"));

pub(crate) struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T, U> tonic::codec::Codec for Codec<T, U>
where
    T: Message + Send + 'static,
    U: Message + Shape + Default + Send + 'static,
{
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Counting<U>;

    fn encoder(&mut self) -> ProstEncoder<T> {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Counting<U> {
        Counting(PhantomData)
    }
}

pub(crate) struct Counting<U>(PhantomData<U>);

impl<U: Message + Shape + Default> Decoder for Counting<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        // An element takes at least a byte.
        if U::IS_REQUEST && buffer.remaining() > MAX_REQUEST_ELEMENTS {
            let bytes = buffer.copy_to_bytes(buffer.remaining());
            check::<U>(&bytes)?;
            return U::decode(bytes).map(Some).map_err(undecodable);
        }
        U::decode(buffer).map(Some).map_err(undecodable)
    }
}

fn undecodable(cause: impl ToString) -> Status {
    Status::internal(cause.to_string())
}

fn check<U: Shape>(bytes: &[u8]) -> Result<(), Status> {
    let mut elements = 0;
    let is_whole = count(bytes, U::FIELDS, &mut elements).is_some();
    if elements > MAX_REQUEST_ELEMENTS {
        let message = format!(
            "a request has at most {MAX_REQUEST_ELEMENTS} list elements, such as records and \
             headers; send fewer at a time"
        );
        return Err(Refusal::new(Reason::TooLarge, message).into());
    }
    if is_whole { Ok(()) } else { Err(undecodable("the request is not valid Protobuf")) }
}

/// Adds a message's list elements to `elements`. Stops at a flaw, or once they are too many.
fn count(mut bytes: &[u8], fields: &[(u32, Field)], elements: &mut usize) -> Option<()> {
    while !bytes.is_empty() && *elements <= MAX_REQUEST_ELEMENTS {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        let length = match wire_type {
            WireType::Varint => decode_varint(&mut bytes).map(|_| 0).ok()?,
            WireType::StartGroup | WireType::EndGroup => 0,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => usize::try_from(decode_varint(&mut bytes).ok()?).ok()?,
        };
        let body = bytes.split_off(..length)?;
        match fields.iter().find(|field| field.0 == number).map(|field| &field.1) {
            Some(Field::Message(inner)) => count(body, inner, elements)?,
            Some(Field::List(inner)) => {
                *elements += 1;
                if !inner.is_empty() {
                    count(body, inner, elements)?;
                }
            }
            // Each varint has one byte without the high bit.
            Some(Field::Numbers) => {
                *elements += body.iter().filter(|byte| byte.is_ascii()).count().max(1);
            }
            None => {}
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elements<U: Message + Shape>(request: &U) -> usize {
        let mut elements = 0;
        count(&request.encode_to_vec(), U::FIELDS, &mut elements).unwrap();
        elements
    }

    #[test]
    fn every_kind_of_list_counts_and_a_value_that_looks_like_one_does_not() {
        let inner = v1::Records { records: vec![v1::Record::default(); 9], producer: None };
        let record = v1::Record {
            value: Some(inner.encode_to_vec().into()),
            headers: vec![v1::Header::default(); 2],
            ..Default::default()
        };
        let output = v1::Output { record: Some(record), ..Default::default() };
        let outputs = vec![output; 2];
        assert_eq!(elements(&v1::DecideRequest { outputs, ..Default::default() }), 6);
        let partitions = vec![0, 128, u32::MAX];
        assert_eq!(elements(&v1::OffsetsRequest { partitions, ..Default::default() }), 3);
        let settings = [("a".into(), "b".into())].into();
        let reset = vec!["\u{ff}".into(); 2];
        assert_eq!(elements(&v1::AlterTopicRequest { settings, reset, ..Default::default() }), 3);
    }

    #[test]
    fn a_flaw_does_not_hide_what_follows_it() {
        let unknown_group = [0x7b, 0x7c];
        let flood = [&unknown_group[..], &[0x10, 0].repeat(MAX_REQUEST_ELEMENTS + 1)].concat();
        assert!(Refusal::from_status(&check::<v1::OffsetsRequest>(&flood).unwrap_err()).is_some());
        assert!(check::<v1::OffsetsRequest>(&[0x12, 9, 0]).is_err());
    }
}
