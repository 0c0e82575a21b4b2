//! W3C trace context, carried in the headers `traceparent` and `tracestate`.
//!
//! Invariant: a record gains headers only inside a span that OpenTelemetry knows, and a
//! `traceparent` that its sender gave it is never replaced.

use asof_proto::batch::Header;
use opentelemetry::{
    Context,
    propagation::{Extractor, Injector, TextMapPropagator},
    trace::TraceContextExt,
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::StoredRecord;

const TRACE_PARENT: &str = "traceparent";

/// Adds the current span's context.
pub(crate) fn with_context(mut headers: Vec<Header>) -> Vec<Header> {
    let span = Span::current();
    if !span.is_none() && !headers.iter().any(|header| header.key == TRACE_PARENT) {
        TraceContextPropagator::new().inject_context(&span.context(), &mut Outgoing(&mut headers));
    }
    headers
}

struct Outgoing<'a>(&'a mut Vec<Header>);

impl Injector for Outgoing<'_> {
    fn set(&mut self, key: &str, value: String) {
        if !value.is_empty() {
            self.0.push(Header { key: key.to_owned().into(), value: Some(value.into()) });
        }
    }
}

struct Incoming<'a>(&'a [Header]);

impl Extractor for Incoming<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        let header = self.0.iter().rfind(|header| header.key == key)?;
        str::from_utf8(header.value.as_ref()?).ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.iter().filter_map(|header| str::from_utf8(&header.key).ok()).collect()
    }
}

impl StoredRecord {
    /// The trace context that the record was sent in, if it has a valid one.
    fn trace_context(&self) -> Option<Context> {
        let headers = Incoming(&self.headers);
        let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        context.span().span_context().is_valid().then_some(context)
    }

    /// A span to handle the record in. With a `tracing-opentelemetry` layer, it is a child of
    /// the span that sent the record.
    pub fn span(&self) -> Span {
        let span = tracing::info_span!(
            "process",
            otel.kind = "consumer",
            topic = &*self.topic,
            partition = self.partition,
            offset = self.offset.0,
        );
        if let Some(context) = self.trace_context() {
            // Without that layer there is no trace to continue.
            drop(span.set_parent(context));
        }
        span
    }
}

#[cfg(test)]
mod tests {
    use asof_proto::Offset;
    use opentelemetry::trace::{TraceId, TracerProvider};
    use opentelemetry_sdk::trace::SdkTracerProvider;
    use tracing_subscriber::layer::SubscriberExt;

    use super::*;
    use crate::Record;

    fn traced(test: impl FnOnce()) {
        let tracer = SdkTracerProvider::builder().build().tracer("test");
        let layer = tracing_opentelemetry::layer().with_tracer(tracer);
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), test);
    }

    fn stored(headers: Vec<Header>) -> StoredRecord {
        let (topic, offset, as_of) = ("t".into(), Offset(0), Offset(1));
        let (key, value) = (None, None);
        StoredRecord { topic, partition: 0, offset, timestamp: 0, key, value, headers, as_of }
    }

    fn trace_of(span: &Span) -> TraceId {
        span.context().span().span_context().trace_id()
    }

    #[test]
    fn a_consumers_span_continues_the_producers_trace() {
        traced(|| {
            let sending = tracing::info_span!("send");
            assert_eq!(with_context(Vec::new()), [], "outside any span");
            let headers = sending.in_scope(|| with_context(Vec::new()));
            let sender = sending.context().span().span_context().clone();
            let expected = format!("00-{}-{}-01", sender.trace_id(), sender.span_id());
            assert_eq!(headers, Record::default().header(TRACE_PARENT, expected).headers);
            assert_eq!(trace_of(&stored(headers).span()), sender.trace_id());
            assert_ne!(trace_of(&stored(Vec::new()).span()), sender.trace_id());
        });
    }

    #[test]
    fn a_senders_own_header_is_kept_and_a_bad_one_starts_no_trace() {
        traced(|| {
            let zeros = format!("00-{:032}-{:016}-01", 0, 0);
            for bad in [&b"rubbish"[..], b"\xff", b"", zeros.as_bytes()] {
                let given = Record::default().header(TRACE_PARENT, bad.to_vec()).headers;
                let headers = tracing::info_span!("send").in_scope(|| with_context(given.clone()));
                assert_eq!(headers, given);
                assert!(stored(headers).trace_context().is_none());
            }
        });
    }
}
