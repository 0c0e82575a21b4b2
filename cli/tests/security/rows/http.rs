//! Every HTTP route.

use crate::table::{
    Call,
    Guard::{self, Hides, Login, Needs, Open},
    Row,
};

pub const SCHEMA: &str = r#"{"schema": "\"long\""}"#;
const LEVEL: &str = r#"{"compatibility": "BACKWARD"}"#;
const MODE: &str = r#"{"mode": "READWRITE"}"#;
const READ: Guard = Needs(&["read subject orders-value"]);
const DELETE: Guard = Needs(&["delete subject orders-value"]);
const LIST: Guard = Hides(&["describe subject orders-value"], "orders-value");
const SEE_OWN: Guard = Needs(&["describe_configs subject orders-value"]);
const SET_OWN: Guard = Needs(&["alter_configs subject orders-value"]);
const SEE_GLOBAL: Guard = Needs(&["describe_configs cluster"]);
const SET_GLOBAL: Guard = Needs(&["alter_configs cluster"]);

#[rustfmt::skip]
const ROUTES: &[(&str, &str, Guard)] = &[
    ("GET /healthz", "", Open),
    ("GET /readyz", "", Open),
    ("GET /metrics", "", Needs(&["describe cluster"])),

    ("GET /console", "", Login),
    ("GET /console/", "", Login),
    ("GET /console/{file}", "", Login),
    ("GET /console/api/session", "", Login),
    ("GET /console/api/cluster", "", Needs(&["describe cluster"])),
    ("GET /console/api/topics", "", Hides(&["describe topic orders"], "orders")),
    ("GET /console/api/topic", "", Needs(&["describe topic orders"])),
    ("GET /console/api/records", "", Needs(&["read topic orders"])),
    ("GET /console/api/lineage", "", Needs(&["read topic orders"])),
    ("GET /console/api/groups", "", Hides(&["describe group billing or describe cluster"], "billing")),
    ("GET /console/api/group", "", Needs(&["describe group billing"])),

    ("GET /", "", Login),
    ("GET /contexts", "", Login),
    ("GET /schemas/types", "", Login),
    ("GET /schemas", "", Hides(&["read subject orders-value"], "orders-value")),
    ("GET /schemas/ids/{id}", "", READ),
    ("GET /schemas/ids/{id}/schema", "", READ),
    ("GET /schemas/ids/{id}/subjects", "", READ),
    ("GET /schemas/ids/{id}/versions", "", READ),
    ("GET /subjects", "", LIST),
    ("GET /subjects/", "", LIST),
    ("POST /subjects/{subject}", SCHEMA, READ),
    ("GET /subjects/{subject}/versions", "", Needs(&["describe subject orders-value"])),
    ("POST /subjects/{subject}/versions", SCHEMA, Needs(&["write subject orders-value"])),
    ("GET /subjects/{subject}/versions/{version}", "", READ),
    ("GET /subjects/{subject}/versions/{version}/schema", "", READ),
    ("GET /subjects/{subject}/versions/{version}/referencedby", "", READ),
    ("POST /compatibility/subjects/{subject}/versions", SCHEMA, READ),
    ("POST /compatibility/subjects/{subject}/versions/{version}", SCHEMA, READ),

    ("GET /config", "", SEE_GLOBAL),
    ("PUT /config", LEVEL, SET_GLOBAL),
    ("DELETE /config", "", SET_GLOBAL),
    ("GET /config/", "", SEE_GLOBAL),
    ("PUT /config/", LEVEL, SET_GLOBAL),
    ("DELETE /config/", "", SET_GLOBAL),
    ("GET /config/{subject}", "", SEE_OWN),
    ("PUT /config/{subject}", LEVEL, SET_OWN),
    ("DELETE /config/{subject}", "", SET_OWN),
    ("GET /mode", "", SEE_GLOBAL),
    ("PUT /mode", MODE, SET_GLOBAL),
    ("DELETE /mode", "", SET_GLOBAL),
    ("GET /mode/", "", SEE_GLOBAL),
    ("PUT /mode/", MODE, SET_GLOBAL),
    ("DELETE /mode/", "", SET_GLOBAL),
    ("GET /mode/{subject}", "", SEE_OWN),
    ("PUT /mode/{subject}", MODE, SET_OWN),
    ("DELETE /mode/{subject}", "", SET_OWN),

    // Last, since they destroy the subject.
    ("DELETE /subjects/{subject}/versions/{version}", "", DELETE),
    ("DELETE /subjects/{subject}", "", DELETE),
];

/// `route` with a value for each of its parts.
pub fn fill(route: &str) -> String {
    let parts = route.split('/').map(|part| match part {
        "{subject}" => "orders-value",
        _ if part.starts_with('{') => "1",
        _ => part,
    });
    let query =
        if route.contains("/console/api/") { "?topic=orders&group=billing&offset=0" } else { "" };
    parts.collect::<Vec<_>>().join("/") + query
}

pub fn rows() -> Vec<Row> {
    ROUTES.iter().map(|&(route, body, guard)| Row(Call::Http(route, body), guard)).collect()
}
