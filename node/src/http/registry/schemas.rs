//! The paths under `/subjects`, `/schemas` and `/compatibility`.

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::v1::SchemaPlace;
use asof_registry::{
    Format,
    store::{Code, Version, Which},
};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::call::{Answer, Call, Failure, is_blank};
use crate::{
    call::CallError,
    service::{Draft, Verdict},
};

/// Subjects can share a schema, so a listing can be far larger than the registry.
const MAX_LISTED_BYTES: usize = 32 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body<'a> {
    schema: Option<String>,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
    id: Option<i32>,
    version: Option<i32>,
    #[serde(borrow)]
    metadata: Option<&'a RawValue>,
    #[serde(borrow)]
    rule_set: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i32,
}

/// The schema in the request's body, and the place that it asks for.
fn draft(call: &Call) -> Result<(Draft, Option<SchemaPlace>), Failure> {
    let body: Body = call.json()?;
    let invalid = |why: &dyn ToString| Code::InvalidSchema.because(why.to_string());
    if !body.metadata.into_iter().chain(body.rule_set).all(is_blank) {
        return Err(invalid(&"metadata and ruleSet are not supported").into());
    }
    let format = body.schema_type.filter(|name| !name.is_empty()).map(|name| name.parse());
    let reference = |Reference { name, subject, version }| {
        version.to_string().parse().map(|which| (name, subject, which))
    };
    let draft = Draft {
        subject: call.subject().to_owned(),
        format: format.transpose().map_err(|error| invalid(&error))?.unwrap_or_default(),
        text: body.schema.ok_or_else(|| invalid(&"the request has no \"schema\""))?.into(),
        references: body
            .references
            .into_iter()
            .flatten()
            .map(reference)
            .collect::<Result<_, _>>()?,
        normalize: call.flag("normalize").then_some(true),
    };
    // Clients send -1 or 0 for "not given".
    let given = |number: Option<i32>| number.filter(|&it| it > 0).map(i32::unsigned_abs);
    let place = |id| SchemaPlace { id, version: given(body.version), deleted: false };
    Ok((draft, given(body.id).map(place)))
}

/// A schema's text, in the form that `?format` asks for.
async fn text_of(call: &Call, version: &Version) -> Answer {
    let serialized = match call.parameter("format") {
        Some("serialized") => call.node.serialized_schema(version, call.deadline).await?,
        _ => None,
    };
    Ok(serialized.unwrap_or_else(|| version.definition.text.clone()))
}

/// As Confluent does, leaves out the type if it is Avro, and references if there are none.
fn schema_json(version: &Version, text: &str) -> Value {
    let (mut object, definition) = (json!({ "schema": text }), &version.definition);
    if definition.format != Format::Avro {
        object["schemaType"] = json!(definition.format);
    }
    if !definition.links.is_empty() {
        let links = definition.links.iter();
        object["references"] = links
            .map(|it| json!({ "name": it.name, "subject": it.subject, "version": it.version }))
            .collect();
    }
    object
}

fn version_json(version: &Version, text: &str) -> String {
    let mut object = schema_json(version, text);
    object["subject"] = json!(*version.subject);
    object["version"] = json!(version.number);
    object["id"] = json!(version.id);
    object.to_string()
}

/// Whether `?deleted` and `?deletedOnly` let something into a list.
fn is_shown(call: &Call, is_deleted: bool) -> bool {
    if call.flag("deletedOnly") { is_deleted } else { !is_deleted || call.flag("deleted") }
}

fn has_prefix(call: &Call, subject: &str) -> bool {
    // ":*:" means every context.
    let prefix = call.parameter("subjectPrefix").unwrap_or_default();
    subject.starts_with(prefix.strip_prefix(":*:").unwrap_or(prefix))
}

pub(super) async fn all(call: Call) -> Answer {
    let mut all = call.node.list_schemas(&call.caller, call.deadline).await?;
    all.retain(|it| is_shown(&call, it.is_deleted) && has_prefix(&call, &it.subject));
    if call.flag("latestOnly") {
        let by_subject = all.chunk_by(|a, b| a.subject == b.subject);
        all = by_subject.filter_map(|versions| versions.last().cloned()).collect();
    }
    let mut list = String::new();
    for version in call.page(all)? {
        list += if list.is_empty() { "" } else { "," };
        list += &version_json(&version, &version.definition.text);
        if list.len() > MAX_LISTED_BYTES {
            let message = format!("the list passes {MAX_LISTED_BYTES} bytes; use offset and limit");
            return Err(Code::TooLarge.because(message).into());
        }
    }
    Ok(format!("[{list}]"))
}

pub(super) async fn by_id(call: Call) -> Answer {
    let (version, _) = call.node.schema_by_id(&call.caller, call.id()?, call.deadline).await?;
    Ok(schema_json(&version, &text_of(&call, &version).await?).to_string())
}

pub(super) async fn text_by_id(call: Call) -> Answer {
    let (version, _) = call.node.schema_by_id(&call.caller, call.id()?, call.deadline).await?;
    text_of(&call, &version).await
}

async fn uses_of_id(call: &Call) -> Result<Vec<Version>, Failure> {
    let (_, mut uses) = call.node.schema_by_id(&call.caller, call.id()?, call.deadline).await?;
    uses.retain(|version| is_shown(call, version.is_deleted));
    Ok(uses)
}

pub(super) async fn subjects_of_id(call: Call) -> Answer {
    let uses = uses_of_id(&call).await?;
    let subjects: BTreeSet<&str> = uses.iter().map(|version| &*version.subject).collect();
    Ok(json!(call.page(subjects)?).to_string())
}

pub(super) async fn versions_of_id(call: Call) -> Answer {
    let uses = call.page(uses_of_id(&call).await?)?;
    let pairs = uses.iter().map(|it| json!({ "subject": *it.subject, "version": it.number }));
    Ok(pairs.collect::<Value>().to_string())
}

pub(super) async fn subjects(call: Call) -> Answer {
    let mut is_deleted = BTreeMap::new();
    for version in call.node.list_subjects(&call.caller, call.deadline).await? {
        *is_deleted.entry(version.subject).or_insert(true) &= version.deleted;
    }
    is_deleted.retain(|name, is_deleted| is_shown(&call, *is_deleted) && has_prefix(&call, name));
    Ok(json!(call.page(is_deleted.into_keys())?).to_string())
}

pub(super) async fn versions(call: Call) -> Answer {
    let with_deleted = is_shown(&call, true);
    let all = call.node.subject_versions(&call.caller, call.subject(), with_deleted, call.deadline);
    let shown = all.await?.into_iter().filter(|version| is_shown(&call, version.deleted));
    Ok(json!(call.page(shown.map(|version| version.version))?).to_string())
}

async fn named_version(call: &Call) -> Result<Version, Failure> {
    let (which, deleted) = (call.version()?.unwrap_or(Which::Latest), call.flag("deleted"));
    Ok(call
        .node
        .schema_version(&call.caller, call.subject(), which, deleted, call.deadline)
        .await?)
}

pub(super) async fn version(call: Call) -> Answer {
    let version = named_version(&call).await?;
    Ok(version_json(&version, &text_of(&call, &version).await?))
}

pub(super) async fn text(call: Call) -> Answer {
    text_of(&call, &named_version(&call).await?).await
}

pub(super) async fn referrers(call: Call) -> Answer {
    let which = call.version()?.unwrap_or(Which::Latest);
    let ids =
        call.node.schema_referrers(&call.caller, call.subject(), which, call.deadline).await?;
    Ok(json!(call.page(ids)?).to_string())
}

pub(super) async fn register(call: Call) -> Answer {
    let (draft, place) = draft(&call)?;
    let version = call.node.register_schema(&call.caller, draft, place, call.deadline).await?;
    Ok(json!({ "id": version.id }).to_string())
}

pub(super) async fn look_up(call: Call) -> Answer {
    let ((draft, _), deleted) = (draft(&call)?, call.flag("deleted"));
    let version = call.node.look_up_schema(&call.caller, draft, deleted, call.deadline).await?;
    Ok(version_json(&version, &text_of(&call, &version).await?))
}

pub(super) async fn check(call: Call) -> Answer {
    let ((draft, _), against, is_verbose) = (draft(&call)?, call.version()?, call.flag("verbose"));
    let messages = match call.node.check_schema(&call.caller, draft, against, call.deadline).await {
        Ok(Verdict { incompatibilities, .. }) => incompatibilities,
        Err(CallError::Refused(it))
            if is_verbose && it.registry_code == Code::InvalidSchema as u32 =>
        {
            vec![it.message]
        }
        Err(error) => return Err(error.into()),
    };
    let mut answer = json!({ "is_compatible": messages.is_empty() });
    if is_verbose {
        answer["messages"] = json!(messages);
    }
    Ok(answer.to_string())
}

pub(super) async fn delete(call: Call) -> Answer {
    let (subject, which) = (call.subject().to_owned(), call.version()?);
    let deleted = call.node.delete_schemas(
        &call.caller,
        subject,
        which,
        call.flag("permanent"),
        call.deadline,
    );
    let numbers = deleted.await?;
    Ok(if which.is_some() { json!(numbers.first()) } else { json!(numbers) }.to_string())
}
