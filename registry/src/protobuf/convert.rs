//! Converts records to and from Protobuf's JSON mapping.
//!
//! Output has the fields' declared names and plain 64-bit numbers. Input may use either spelling.

use std::io;

use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::ser::Formatter;

use super::{Protobuf, join};
use crate::limits::{MAX_CONVERTED_BYTES, MAX_DEPTH};
use crate::wire::put_zigzag;
use crate::{PayloadError, json_text};

impl Protobuf {
    pub fn decode(&self, body: &[u8]) -> Result<String, PayloadError> {
        // KafkaJS's serializer writes the first message with no index before it.
        let indexed;
        let (of, bytes) = match self.open(body) {
            Ok(opened) => opened,
            Err(error) => {
                indexed = [&[0], body].concat();
                self.open(&indexed).map_err(|_| error)?
            }
        };
        let message = DynamicMessage::decode(of.clone(), bytes).map_err(PayloadError::new)?;
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .stringify_64_bit_integers(false)
            .skip_default_fields(false);
        let mut json = serde_json::Serializer::with_formatter(Capped::default(), Shallow(0));
        message.serialize_with_options(&mut json, &options).map_err(PayloadError::new)?;
        String::from_utf8(json.into_inner().0).map_err(PayloadError::new)
    }

    pub fn encode(&self, name: Option<&str>, json: &[u8]) -> Result<Vec<u8>, PayloadError> {
        let of = self.message(name)?;
        json_text::check_depth(json, MAX_DEPTH).map_err(PayloadError::new)?;
        let mut body = Vec::new();
        // A descriptor's path alternates between a kind of part and a position.
        let indexes: Vec<_> = of.path().iter().skip(1).step_by(2).copied().collect();
        if indexes == [0] {
            body.push(0);
        } else {
            put_zigzag(indexes.len() as i64, &mut body);
            indexes.into_iter().for_each(|index| put_zigzag(index.into(), &mut body));
        }
        let mut json = serde_json::Deserializer::from_slice(json);
        let message = DynamicMessage::deserialize(of, &mut json).map_err(PayloadError::new)?;
        json.end().map_err(PayloadError::new)?;
        body.extend(message.encode_to_vec());
        Ok(body)
    }

    fn message(&self, name: Option<&str>) -> Result<MessageDescriptor, PayloadError> {
        let Some(name) = name else {
            let first = self.file.messages().next();
            return first.ok_or_else(|| PayloadError::new("the schema has no message"));
        };
        [join(self.file.package_name(), name), name.to_owned()]
            .iter()
            .filter_map(|full| self.file.parent_pool().get_message_by_name(full))
            .find(|message| message.parent_file() == self.file && !message.is_map_entry())
            .ok_or_else(|| PayloadError::new(format_args!("the schema has no message {name}")))
    }
}

/// Output that stops at [`MAX_CONVERTED_BYTES`].
#[derive(Default)]
struct Capped(Vec<u8>);

impl io::Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_CONVERTED_BYTES {
            return Err(io::Error::other(PayloadError::too_large()));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Counts open objects. An `Any` is unpacked only as it is written, and may hold another.
struct Shallow(usize);

impl Formatter for Shallow {
    fn begin_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        if self.0 == MAX_DEPTH {
            return Err(io::Error::other(PayloadError::too_deep()));
        }
        self.0 += 1;
        out.write_all(b"{")
    }

    fn end_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.0 -= 1;
        out.write_all(b"}")
    }
}
