//! The messages, declared field by field in the order they are sent.

/// Declares a request's module. A field is `name: Type [versions] = default`, where the
/// versions are all, and the default the type's own, unless stated. Tagged fields follow their
/// structure, as `+ { tag => field }` in order of tag, and are sent unless they hold the default.
macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        mod $module:ident {$(
            $name:ident {$($field:ident: $type:ty $([$versions:expr])? $(= $default:expr)?),* $(,)?}
            $(+ {$(
                $tag:literal => $extra:ident: $kind:ty $([$since:expr])? $(= $absent:expr)?
            ),* $(,)?})?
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
                    $($(pub $extra: $kind,)*)?
                }

                impl Default for $name {
                    fn default() -> Self {
                        Self {
                            $($field: first!($($default,)? Default::default()),)*
                            $($($extra: first!($($absent,)? Default::default()),)*)?
                        }
                    }
                }

                impl Wire for $name {
                    #[allow(unused_mut, unused_variables)]
                    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
                        let mut decoded = Self {$(
                            $field: match has(first!($($versions,)? ..), reader.version) {
                                true => Wire::decode(reader)?,
                                false => first!($($default,)? Default::default()),
                            },
                        )* $($($extra: first!($($absent,)? Default::default()),)*)?};
                        reader.end_struct_with(|tag, reader| {
                            $($(if tag == $tag && has(first!($($since,)? ..), reader.version) {
                                decoded.$extra = Wire::decode(reader)?;
                            })*)?
                            Ok(())
                        })?;
                        Ok(decoded)
                    }

                    #[allow(unused_mut)]
                    fn encode(&self, writer: &mut Writer) {
                        $(if has(first!($($versions,)? ..), writer.version) {
                            self.$field.encode(writer);
                        })*
                        let mut tagged = Vec::new();
                        $($(
                            let absent: $kind = first!($($absent,)? Default::default());
                            if has(first!($($since,)? ..), writer.version) && self.$extra != absent {
                                tagged.push(($tag, writer.apart(&self.$extra)));
                            }
                        )*)?
                        writer.end_struct_with(tagged);
                    }
                }

                impl Sample for $name {
                    fn sample(sampler: &mut Sampler) -> Self {
                        Self {$(
                            $field: match has(first!($($versions,)? ..), sampler.version) {
                                true => Sample::sample(sampler),
                                false => first!($($default,)? Default::default()),
                            },
                        )* $($(
                            $extra: match has(first!($($since,)? ..), sampler.version) {
                                true => Sample::sample(sampler),
                                false => first!($($absent,)? Default::default()),
                            },
                        )*)?}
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
pub(crate) mod consumers;
pub(crate) mod groups;
pub(crate) mod offsets;
pub(crate) mod operations;
pub(crate) mod records;
pub(crate) mod transactions;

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
