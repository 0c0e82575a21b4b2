//! The schema registry, with Confluent's REST API. It only translates.

mod call;
mod schemas;
mod settings;

use asof_registry::Format;
use serde_json::json;

use self::call::{Answer, Call, serve};
use super::Route;

pub(super) fn routes() -> Vec<Route> {
    const VERSIONS: &str = "/subjects/{subject}/versions";
    const VERSION: &str = "/subjects/{subject}/versions/{version}";
    let mut routes = vec![
        Route::get("/", serve(root)),
        Route::get("/contexts", serve(contexts)),
        Route::get("/schemas", serve(schemas::all)),
        Route::get("/schemas/types", serve(formats)),
        Route::get("/schemas/ids/{id}", serve(schemas::by_id)),
        Route::get("/schemas/ids/{id}/schema", serve(schemas::text_by_id)),
        Route::get("/schemas/ids/{id}/subjects", serve(schemas::subjects_of_id)),
        Route::get("/schemas/ids/{id}/versions", serve(schemas::versions_of_id)),
        Route::get("/subjects", serve(schemas::subjects)),
        Route::get("/subjects/", serve(schemas::subjects)),
        Route::post("/subjects/{subject}", serve(schemas::look_up)),
        Route::delete("/subjects/{subject}", serve(schemas::delete)),
        Route::get(VERSIONS, serve(schemas::versions)),
        Route::post(VERSIONS, serve(schemas::register)),
        Route::get(VERSION, serve(schemas::version)),
        Route::delete(VERSION, serve(schemas::delete)),
        Route::get("/subjects/{subject}/versions/{version}/schema", serve(schemas::text)),
        Route::get(
            "/subjects/{subject}/versions/{version}/referencedby",
            serve(schemas::referrers),
        ),
        Route::post("/compatibility/subjects/{subject}/versions", serve(schemas::check)),
        Route::post("/compatibility/subjects/{subject}/versions/{version}", serve(schemas::check)),
    ];
    for path in ["/config", "/config/", "/config/{subject}"] {
        routes.push(Route::get(path, serve(settings::config)));
        routes.push(Route::put(path, serve(settings::set_config)));
        routes.push(Route::delete(path, serve(settings::reset_config)));
    }
    for path in ["/mode", "/mode/", "/mode/{subject}"] {
        routes.push(Route::get(path, serve(settings::mode)));
        routes.push(Route::put(path, serve(settings::set_mode)));
        routes.push(Route::delete(path, serve(settings::reset_mode)));
    }
    routes
}

/// Clients ask for this to learn that a registry is there.
async fn root(_: Call) -> Answer {
    Ok(json!({}).to_string())
}

/// There is only the default context.
async fn contexts(_: Call) -> Answer {
    Ok(json!(["."]).to_string())
}

async fn formats(_: Call) -> Answer {
    Ok(json!([Format::Json, Format::Protobuf, Format::Avro]).to_string())
}
