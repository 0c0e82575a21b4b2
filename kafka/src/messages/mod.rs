//! The messages, declared field by field in the order they are sent.

/// Declares a request's module. A field is `name: Type [versions] = default`, where the
/// versions are all, and the default the type's own, unless stated.
macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        mod $module:ident {$(
            $name:ident {$($field:ident: $type:ty $([$versions:expr])? $(= $default:expr)?),* $(,)?}
        )*}
    )*) => {$(
        $(#[$doc])*
        #[allow(missing_docs)]
        pub mod $module {
            use $crate::messages::prelude::*;
            $(
                #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
                pub struct $name {
                    $(pub $field: $type,)*
                }

                impl Default for $name {
                    fn default() -> Self {
                        Self { $($field: first!($($default,)? Default::default()),)* }
                    }
                }

                impl Wire for $name {
                    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
                        let decoded = Self {$(
                            $field: match has(first!($($versions,)? ..), reader.version) {
                                true => Wire::decode(reader)?,
                                false => first!($($default,)? Default::default()),
                            },
                        )*};
                        reader.end_struct()?;
                        Ok(decoded)
                    }

                    fn encode(&self, writer: &mut Writer) {
                        $(if has(first!($($versions,)? ..), writer.version) {
                            self.$field.encode(writer);
                        })*
                        writer.end_struct();
                    }
                }

                impl Sample for $name {
                    fn sample(sampler: &mut Sampler) -> Self {
                        Self {$(
                            $field: match has(first!($($versions,)? ..), sampler.version) {
                                true => Sample::sample(sampler),
                                false => first!($($default,)? Default::default()),
                            },
                        )*}
                    }
                }
            )*
        }
    )*};
}

macro_rules! first {
    ($first:expr $(, $rest:expr)*) => {
        $first
    };
}

pub(crate) mod access;
pub(crate) mod admin;
pub(crate) mod cluster;
pub(crate) mod groups;
pub(crate) mod offsets;
pub(crate) mod operations;
pub(crate) mod records;

mod prelude {
    use std::ops::RangeBounds;

    pub(super) use bytes::Bytes;

    pub(super) use crate::{
        DecodeError, ErrorCode, Float, Secret, Uuid,
        sample::{Sample, Sampler},
        wire::{Reader, Wire, Writer},
    };

    /// What a field of authorized operations holds when they are not reported.
    pub(super) const UNREPORTED: i32 = i32::MIN;

    pub(super) fn has(versions: impl RangeBounds<i16>, version: i16) -> bool {
        versions.contains(&version)
    }
}
