//! A schema from a user's file. Invariant: its format is guessed only from a sign that no
//! other format has.

use std::path::PathBuf;

use asof_client::Schema;
use asof_registry::limits::MAX_SCHEMA_BYTES;
use serde_json::Value;

use crate::{failure::Failure, small_file};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Avro,
    Protobuf,
    /// JSON Schema
    Json,
}

#[derive(clap::Args)]
pub struct SchemaFile {
    /// The subject; a topic's values belong to TOPIC-value
    pub subject: String,

    /// The schema, or - for standard input
    file: PathBuf,

    /// The schema's language [default: from the file's name or contents]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,

    /// A registered schema that this one uses, by its Avro name, import path or $ref
    #[arg(long, value_name = "NAME=SUBJECT[:VERSION]", value_parser = parse_reference)]
    reference: Vec<(String, String, Option<u32>)>,
}

fn parse_reference(text: &str) -> Result<(String, String, Option<u32>), &'static str> {
    let (name, place) = text.split_once('=').ok_or("give NAME=SUBJECT or NAME=SUBJECT:VERSION")?;
    match place.rsplit_once(':').map(|(subject, version)| (subject, version.parse())) {
        Some((_, Ok(0))) => Err("versions count from 1"),
        Some((subject, Ok(version))) => Ok((name.into(), subject.into(), Some(version))),
        _ => Ok((name.into(), place.into(), None)),
    }
}

impl SchemaFile {
    pub fn read(&self) -> Result<Schema, Failure> {
        let name = self.file.display();
        let bytes = small_file::read(&self.file, MAX_SCHEMA_BYTES).map_err(Failure::other)?;
        let Some(bytes) = bytes else {
            let message =
                format!("{name} is larger than a schema may be, {MAX_SCHEMA_BYTES} bytes");
            return Err(Failure::refused(message));
        };
        let text = text_of(&bytes).map_err(|why| Failure::other(format!("{name} {why}")))?;
        let extension = self.file.extension().map(|it| it.to_string_lossy().to_lowercase());
        let format = self.format.map_or_else(|| guess(extension.as_deref(), text), Ok);
        let schema = match format.map_err(|why| Failure::usage(format!("{name} {why}")))? {
            Format::Avro => Schema::avro(text),
            Format::Protobuf => Schema::protobuf(text),
            Format::Json => Schema::json(text),
        };
        let references = self.reference.iter();
        Ok(references.fold(schema, |it, (name, subject, at)| it.reference(name, subject, *at)))
    }
}

fn text_of(bytes: &[u8]) -> Result<&str, String> {
    if matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]) {
        return Err("is not UTF-8; if it is UTF-16, convert it: iconv -f UTF-16 -t UTF-8".into());
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = 1 + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count();
        format!("is not UTF-8, at line {line}; save it as UTF-8")
    })?;
    let text = text.trim_start_matches('\u{feff}');
    // A `//` comment would swallow the rest of the file, and leave a valid but empty schema.
    if text.contains("//") && text.trim_end().contains('\r') && !text.trim_end().contains('\n') {
        return Err(r"has lines that end in CR, not LF or CRLF; convert it: tr '\r' '\n'".into());
    }
    if text.trim().is_empty() { Err("is empty".into()) } else { Ok(text) }
}

fn guess(extension: Option<&str>, text: &str) -> Result<Format, String> {
    const HINT: &str = "pass --format avro, protobuf or json";
    let json: Value = match extension {
        Some("avsc") => return Ok(Format::Avro),
        Some("proto") => return Ok(Format::Protobuf),
        _ if extension == Some("json") || text.trim_start().starts_with(['{', '[', '"']) => {
            serde_json::from_str(text).map_err(|error| format!("is not valid JSON: {error}"))?
        }
        _ if text.split_whitespace().any(|word| word == "message") => return Ok(Format::Protobuf),
        _ => return Err(format!("is in no format that can be recognised; {HINT}")),
    };
    match json["type"].as_str() {
        Some("record" | "enum" | "fixed" | "map") => Ok(Format::Avro),
        None if json.is_array() || json.is_string() => Ok(Format::Avro),
        Some("object") => Ok(Format::Json),
        _ if json.get("$schema").or(json.get("properties")).is_some() => Ok(Format::Json),
        _ => Err(format!("could be Avro or JSON Schema; {HINT}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_is_guessed_only_when_it_is_certain() {
        for (extension, text, format) in [
            (Some("avsc"), "{", Some(Format::Avro)),
            (Some("json"), r#"{"type":"record"}"#, Some(Format::Avro)),
            (None, r#"["null","int"]"#, Some(Format::Avro)),
            (None, "// x\nmessage A {}", Some(Format::Protobuf)),
            (Some("json"), r#"{"type":"object"}"#, Some(Format::Json)),
            (None, r#"{"$schema":"x","type":"string"}"#, Some(Format::Json)),
            (Some("json"), r#"{"type":"string"}"#, None),
            (Some("txt"), "hello", None),
        ] {
            assert_eq!(guess(extension, text).ok(), format, "{text}");
        }
    }

    #[test]
    fn other_encodings_are_named() {
        assert_eq!(text_of(b"\xef\xbb\xbf{}\r\n"), Ok("{}\r\n"));
        assert!(text_of(b"\xff\xfe{\0}\0").unwrap_err().contains("UTF-16"));
        assert!(text_of(b"{\n\"caf\xe9\"}").unwrap_err().contains("line 2"));
        assert!(text_of(b"// a\rmessage A {}\r").unwrap_err().contains("CR"));
        assert!(text_of(b"\xef\xbb\xbf\r\n").unwrap_err().contains("empty"));
    }
}
