//! `asof schema`. Invariant: `check` passes exactly when the schema is compatible or registered
//! already, and changes nothing.

mod file;
mod values;

use asof_client::{Reason, SchemaSettings, SubjectVersion};
use serde_json::json;

use self::file::SchemaFile;
pub use self::values::{Decoding, Encoding, Values};
use super::Connection;
use crate::{
    failure::Failure,
    output::{confirm, print, say},
};

pub const EXAMPLES: &str = "\
Examples:
  asof schema register orders-value order.avsc
  asof schema check orders-value order.avsc
  asof schema register orders-value order.proto --reference money.proto=money:1
  asof schema config orders-value --compatibility FULL_TRANSITIVE
  asof topic alter orders --set schema.validation=payload";

#[derive(clap::Subcommand)]
pub enum Schema {
    /// Add a schema to a subject, unless it breaks the subject's compatibility level
    #[command(after_help = "Examples:\n  asof schema register orders-value order.avsc\n  \
                             asof schema register orders-value order.proto --reference money.proto=money:1")]
    Register(Register),
    /// Say whether a schema is compatible: exit status 0 if so, and 3 with the reasons if not
    #[command(after_help = "Example:\n  asof schema check orders-value order.avsc --must-exist")]
    Check(Check),
    /// Print a schema
    #[command(after_help = "Examples:\n  asof schema get orders-value --version 2\n  \
                             asof schema get --id 17")]
    Get(Get),
    /// List the versions of every subject, or of one
    #[command(after_help = "Example:\n  asof schema list orders-value --deleted")]
    List(List),
    /// Delete a subject or one of its versions
    Delete(Delete),
    /// Show or change the settings of a subject, or of the whole registry
    #[command(
        after_help = "Example:\n  asof schema config orders-value --compatibility FULL_TRANSITIVE"
    )]
    Config(Config),
}

impl Schema {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Register(register) => register.run().await,
            Self::Check(check) => check.run().await,
            Self::Get(get) => get.run().await,
            Self::List(list) => list.run().await,
            Self::Delete(delete) => delete.run().await,
            Self::Config(config) => config.run().await,
        }
    }
}

fn from_one() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}

#[derive(clap::Args)]
pub struct Register {
    #[command(flatten)]
    file: SchemaFile,

    #[command(flatten)]
    connection: Connection,
}

impl Register {
    async fn run(self) -> Result<(), Failure> {
        let schema = self.file.read()?;
        let added = self.connection.client()?.register_schema(&self.file.subject, &schema).await?;
        let SubjectVersion { subject, version, id, .. } = &added;
        print(|output| match self.connection.json {
            true => output.json(&added),
            false => output.line(format_args!("{subject} version {version}, id {id}")),
        })
    }
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    file: SchemaFile,

    /// Fail if the subject has no versions, so that a mistyped name cannot pass
    #[arg(long)]
    must_exist: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Check {
    async fn run(self) -> Result<(), Failure> {
        let (schema, subject) = (self.file.read()?, &self.file.subject);
        let client = self.connection.client()?;
        let latest = match client.schema(subject, None).await {
            Err(error) if error.reason() == Some(Reason::UnknownSchema) && !self.must_exist => None,
            found => Some(found?.0.version),
        };
        let check = client.check_schema(subject, &schema).await?;
        let (level, existing) = (&check.level, check.existing.as_ref().map(|it| it.version));
        let reasons = if check.passes() { &[][..] } else { &check.incompatibilities };
        print(|output| match (existing, latest) {
            _ if self.connection.json => output.json(&json!({
                "subject": subject,
                "compatible": check.passes(),
                "level": level,
                "latest": latest,
                "registered_as": existing,
                "reasons": reasons,
            })),
            _ if !check.passes() => reasons.iter().try_for_each(|reason| output.line(reason)),
            (Some(version), _) => {
                output.line(format_args!("It is version {version} of {subject}."))
            }
            (_, Some(_)) => output.line(format_args!("It is compatible with {subject} ({level}).")),
            (_, None) => {
                output.line(format_args!("It is valid, and {subject} has no versions yet."))
            }
        })?;
        match check.passes() {
            true => Ok(()),
            false => Err(Failure::refused(format!(
                "the schema is incompatible with {subject:?} ({level})"
            ))),
        }
    }
}

#[derive(clap::Args)]
pub struct Get {
    /// The subject
    #[arg(required_unless_present = "id")]
    subject: Option<String>,

    /// This version [default: the latest]
    #[arg(long, value_name = "N", value_parser = from_one())]
    version: Option<u32>,

    /// The schema that has this id, whatever its subject
    #[arg(long, value_name = "N", conflicts_with_all = ["subject", "version"])]
    id: Option<u32>,

    #[command(flatten)]
    connection: Connection,
}

impl Get {
    async fn run(self) -> Result<(), Failure> {
        let client = self.connection.client()?;
        let (version, schema) = match self.id {
            Some(id) => client.schema_by_id(id).await?,
            None => client.schema(&self.subject.unwrap_or_default(), self.version).await?,
        };
        if self.connection.json {
            let mut object = json!(version);
            (object["schema"], object["references"]) =
                (json!(schema.text), json!(schema.references));
            return print(|output| output.json(&object));
        }
        if version.deleted {
            say("This version is soft-deleted.");
        }
        print(|output| schema.text.lines().try_for_each(|line| output.value(line.as_bytes())))
    }
}

#[derive(clap::Args)]
pub struct List {
    /// The subject [default: all]
    subject: Option<String>,

    /// Include soft-deleted versions
    #[arg(long)]
    deleted: bool,

    #[command(flatten)]
    connection: Connection,
}

impl List {
    async fn run(self) -> Result<(), Failure> {
        let mut versions = self.connection.client()?.list_schemas().await?;
        versions.retain(|it| self.deleted || !it.deleted);
        if let Some(subject) = &self.subject {
            versions.retain(|it| it.subject == *subject);
            if versions.is_empty() {
                return Err(Failure::refused(format!("there is no subject {subject:?}")));
            }
        }
        let row = |SubjectVersion { subject, version, id, format, deleted, .. }| {
            let state = if deleted { "deleted" } else { "live" };
            [subject, version.to_string(), id.to_string(), format, state.to_owned()]
        };
        print(|output| match self.connection.json {
            true => versions.iter().try_for_each(|version| output.json(version)),
            false => {
                let heading = ["SUBJECT", "VERSION", "ID", "FORMAT", "STATE"];
                output.table(heading, versions.into_iter().map(row))
            }
        })
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Records that were written with a soft-deleted version can still be decoded, but a topic with \
schema.validation takes no more of them.

Example:
  asof schema delete orders-value --version 1")]
pub struct Delete {
    /// The subject
    subject: String,

    /// Only this version [default: all]
    #[arg(long, value_name = "N", value_parser = from_one())]
    version: Option<u32>,

    /// Remove the schemas for good, so that their records can no longer be decoded
    #[arg(long)]
    permanent: bool,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Delete {
    async fn run(self) -> Result<(), Failure> {
        let Self { subject, version, permanent, yes, connection } = self;
        let client = connection.client()?;
        if permanent && !yes {
            let what = version.map_or("every version".to_owned(), |it| format!("version {it}"));
            let question =
                format!("Records written with {what} of {subject} may become unreadable. Go on?");
            confirm(question, "delete permanently")?;
        }
        let versions = match client.delete_schemas(&subject, version).await {
            Err(error) if !permanent || error.reason() != Some(Reason::UnknownSchema) => {
                return Err(error.into());
            }
            Ok(versions) if !permanent => versions,
            _ => client.purge_schemas(&subject, version).await?,
        };
        if connection.json {
            let deleted =
                json!({ "subject": subject, "versions": versions, "permanent": permanent });
            return print(|output| output.json(&deleted));
        }
        let deed = if permanent { "Permanently deleted" } else { "Soft-deleted" };
        say(format_args!("{deed} versions {versions:?} of {subject}."));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Config {
    /// The subject [default: the whole registry]
    subject: Option<String>,

    /// NONE, or BACKWARD, FORWARD or FULL with or without _TRANSITIVE
    #[arg(long, value_name = "LEVEL")]
    compatibility: Option<String>,

    /// Whether schemas are normalised before they are stored or looked up
    #[arg(long, value_name = "BOOL")]
    normalize: Option<bool>,

    /// READWRITE, READONLY or IMPORT
    #[arg(long)]
    mode: Option<String>,

    /// Allow IMPORT although there are versions
    #[arg(long, requires = "mode")]
    force: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Config {
    async fn run(self) -> Result<(), Failure> {
        let (client, subject) = (self.connection.client()?, self.subject.as_deref());
        let mut change = SchemaSettings::default();
        (change.level, change.normalize, change.mode) =
            (self.compatibility, self.normalize, self.mode);
        if change != SchemaSettings::default() {
            client.configure_schemas(subject, &change, self.force).await?;
        }
        let own = client.schema_settings(subject).await?;
        let unset = if subject.is_some() {
            ["as the registry"; 3]
        } else {
            ["BACKWARD", "false", "READWRITE"]
        };
        let values = [own.level.clone(), own.normalize.map(|it| it.to_string()), own.mode.clone()];
        let rows = ["compatibility", "normalize", "mode"].into_iter().zip(values).zip(unset);
        let rows =
            rows.map(|((name, value), unset)| [name.to_owned(), value.unwrap_or(unset.to_owned())]);
        print(|output| match self.connection.json {
            true => output.json(&own),
            false => output.table(["SETTING", "VALUE"], rows),
        })
    }
}
