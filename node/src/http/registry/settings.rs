//! The paths under `/config` and `/mode`, for one subject or for the whole registry.

use std::collections::BTreeMap;

use asof_registry::store::{Change, Code, Mode, Settings};
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::call::{Answer, Call, Failure, is_blank};
use crate::call::quoted;

/// What applies, unless the subject lacks `what` of its own and no default was asked for.
async fn read(
    call: &Call,
    is_set: fn(Settings) -> bool,
    (code, what): (Code, &str),
) -> Result<Settings, Failure> {
    let (own, applying) =
        call.node.schema_settings(&call.caller, call.scope(), call.deadline).await?;
    match call.scope() {
        Some(subject) if !is_set(own) && !call.flag("defaultToGlobal") => {
            Err(code.because(format!("the subject {subject:?} has no {what} of its own")).into())
        }
        _ => Ok(applying),
    }
}

async fn change(
    call: &Call,
    make: impl FnOnce(Option<String>) -> Change,
) -> Result<Settings, Failure> {
    let change = make(call.scope().map(str::to_owned));
    Ok(call.node.configure_schemas(&call.caller, change, call.deadline).await?)
}

fn config_json(settings: Settings) -> String {
    let mut object = json!({ "compatibilityLevel": settings.level.unwrap_or_default() });
    if let Some(normalize) = settings.normalize {
        object["normalize"] = json!(normalize);
    }
    object.to_string()
}

fn mode_json(mode: Option<Mode>) -> String {
    json!({ "mode": mode.unwrap_or_default().as_str() }).to_string()
}

pub(super) async fn config(call: Call) -> Answer {
    read(&call, Settings::has_config, (Code::NoConfig, "configuration")).await.map(config_json)
}

/// A field that would not be honoured is refused.
fn given_config(call: &Call) -> Result<Settings, Failure> {
    #[derive(Deserialize)]
    struct Body {
        #[serde(alias = "compatibilityLevel")]
        compatibility: Option<String>,
        normalize: Option<bool>,
    }
    let is_known =
        |name: &str| ["compatibility", "compatibilityLevel", "normalize"].contains(&name);
    let fields: BTreeMap<String, &RawValue> = call.json()?;
    if let Some((name, _)) = fields.iter().find(|(name, value)| !is_known(name) && !is_blank(value))
    {
        let message =
            format!("{} is not supported: only compatibility and normalize are", quoted(name));
        return Err(Code::NotPermitted.because(message).into());
    }
    let Body { compatibility, normalize } = call.json()?;
    let level = compatibility.map(|name| name.parse()).transpose();
    let level = level.map_err(|error| Code::InvalidLevel.because(error))?;
    let settings = Settings { level, normalize, mode: None };
    let empty = || Code::InvalidLevel.because("the request has no \"compatibility\"").into();
    settings.has_config().then_some(settings).ok_or_else(empty)
}

pub(super) async fn set_config(call: Call) -> Answer {
    let settings = given_config(&call)?;
    change(&call, |subject| Change::Set { subject, settings, is_forced: false }).await?;
    let level = settings.level.map(|level| ("compatibility", json!(level)));
    let normalize = settings.normalize.map(|normalize| ("normalize", json!(normalize)));
    Ok(json!(level.into_iter().chain(normalize).collect::<BTreeMap<_, _>>()).to_string())
}

pub(super) async fn reset_config(call: Call) -> Answer {
    change(&call, |subject| Change::ResetConfig { subject }).await.map(config_json)
}

pub(super) async fn mode(call: Call) -> Answer {
    Ok(mode_json(read(&call, |own| own.mode.is_some(), (Code::NoMode, "mode")).await?.mode))
}

pub(super) async fn set_mode(call: Call) -> Answer {
    #[derive(Deserialize)]
    struct Body {
        mode: Option<String>,
    }
    let mode = Some(call.json::<Body>()?.mode.unwrap_or_default().parse()?);
    let (settings, is_forced) = (Settings { mode, ..Settings::default() }, call.flag("force"));
    change(&call, |subject| Change::Set { subject, settings, is_forced }).await?;
    Ok(mode_json(mode))
}

pub(super) async fn reset_mode(call: Call) -> Answer {
    Ok(mode_json(change(&call, |subject| Change::ResetMode { subject }).await?.mode))
}
