//! Values that need more than Rust's own types give.

use std::fmt;

use bytes::Bytes;

use crate::{
    DecodeError,
    sample::{Sample, Sampler},
    wire::{Reader, Wire, Writer},
};

/// Bytes that `Debug` does not show.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret(pub Bytes);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

impl Wire for Secret {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        Bytes::decode(reader).map(Self)
    }

    fn encode(&self, writer: &mut Writer) {
        self.0.encode(writer);
    }
}

impl Sample for Secret {
    fn sample(sampler: &mut Sampler) -> Self {
        Self(Bytes::sample(sampler))
    }
}

/// An `f64` that is compared by its bits.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Float(u64);

impl From<f64> for Float {
    fn from(value: f64) -> Self {
        Self(value.to_bits())
    }
}

impl From<Float> for f64 {
    fn from(value: Float) -> Self {
        Self::from_bits(value.0)
    }
}

impl fmt::Debug for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&f64::from(*self), f)
    }
}

impl Wire for Float {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        i64::decode(reader).map(|bits| Self(bits.cast_unsigned()))
    }

    fn encode(&self, writer: &mut Writer) {
        self.0.cast_signed().encode(writer);
    }
}

impl Sample for Float {
    fn sample(sampler: &mut Sampler) -> Self {
        (i64::sample(sampler) as f64).into()
    }
}
