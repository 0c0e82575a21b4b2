//! The console's files, which are part of the binary.

use axum::{
    extract::Path,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};

use crate::http::error;

/// Trusted Types with no policy make the browser throw wherever a string would become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../console/", $name)))),*] };
}

#[rustfmt::skip]
const FILES: &[(&str, &str)] = embed![
    "api.js", "app.js", "chart.js", "cluster.js", "diff.js", "dom.js", "format.js", "groups.js",
    "icon.svg", "json.js", "lineage.js", "map.js", "records.js", "schemas.js", "style.css",
    "topics.js"
];

fn respond(media_type: &'static str, text: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::REFERRER_POLICY, "no-referrer"),
        // So that an upgraded node never meets the pages of its last release.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}

pub(super) async fn page() -> Response {
    respond("text/html; charset=utf-8", include_str!("../../../console/index.html"))
}

pub(super) async fn file(Path(name): Path<String>) -> Response {
    let Some((_, text)) = FILES.iter().find(|(known, _)| *known == name) else {
        return error(StatusCode::NOT_FOUND, "the console has no such file");
    };
    match name.rsplit('.').next() {
        Some("css") => respond("text/css; charset=utf-8", text),
        Some("svg") => respond("image/svg+xml", text),
        _ => respond("text/javascript; charset=utf-8", text),
    }
}
