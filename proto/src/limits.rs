//! Limits that nodes and clients must agree on.

/// The default for a topic's `max.message.bytes`: the largest batch, as stored.
pub const DEFAULT_BATCH_BYTES: usize = 8 << 20;

/// The highest `max.message.bytes` a topic may set.
pub const MAX_BATCH_BYTES: usize = 32 << 20;

/// The most that a batch's records may take once decompressed.
pub const MAX_INFLATED_BYTES: usize = 64 << 20;

/// The largest record, uncompressed and with its key and headers, that can be mirrored to an
/// audit trail. In base64 it still fits the largest batch.
pub const MAX_MIRRORED_RECORD_BYTES: usize = 23 << 20;

/// The largest gRPC message: the largest batch, and room for what surrounds it.
pub const MAX_MESSAGE_BYTES: usize = MAX_BATCH_BYTES + (8 << 20);

/// How many elements the lists of one gRPC request may have in all, at any depth.
pub(crate) const MAX_REQUEST_ELEMENTS: usize = 250_000;

/// How many headers a record may have, besides the one that names its decision. Once read, even
/// an empty one takes 32 times its size.
pub(crate) const MAX_HEADERS: usize = 10_000;

/// How many of a producer's batches a partition remembers, and so how many
/// may be unanswered at once.
pub const PRODUCER_WINDOW: usize = 8;

/// HTTP/2 frame size. With the default of 16 KiB, bulk data moves half as fast.
pub const HTTP2_FRAME_BYTES: u32 = 1 << 20;

/// HTTP/2 flow-control window of one stream.
pub const HTTP2_STREAM_WINDOW_BYTES: u32 = 4 << 20;

/// HTTP/2 flow-control window of one connection.
pub const HTTP2_CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
