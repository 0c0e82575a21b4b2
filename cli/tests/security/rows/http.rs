//! Every HTTP route.

use crate::table::{
    Call,
    Guard::{self, Open},
    Row,
};

#[rustfmt::skip]
const ROUTES: &[(&str, &str, Guard)] = &[
    ("GET /healthz", "", Open),
    ("GET /readyz", "", Open),
];

/// `route` with a value for each of its parts.
pub fn fill(route: &str) -> String {
    let parts = route.split('/').map(|part| match part {
        "{subject}" => "orders-value",
        _ if part.starts_with('{') => "1",
        _ => part,
    });
    parts.collect::<Vec<_>>().join("/")
}

pub fn rows() -> Vec<Row> {
    ROUTES.iter().map(|&(route, body, guard)| Row(Call::Http(route, body), guard)).collect()
}
