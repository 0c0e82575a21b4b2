//! Compiles a schema and its imports into a pool, from memory alone.
//!
//! Invariant: a user's descriptor never joins a pool as it came. It is printed, and the text takes
//! the same checks as any other.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use prost::Message;
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{DescriptorPool, FileDescriptor};
use protox::file::{File, FileResolver, GoogleFileResolver};

use super::print::{self, Style};
use super::{builtin, guard};
use crate::graph::dependency_order;
use crate::limits::Parts;
use crate::schema::check_size;
use crate::{Reference, SchemaError};

/// What Confluent calls the schema's own file.
const MAIN: &str = "default";
/// Finding an error's line takes time in proportion to the file, and there may be thousands.
const MAX_LOCATED_BYTES: usize = 16 << 10;
/// The files that one passes on by `import public`, counted once for each route to them.
const MAX_PUBLIC_IMPORTS: usize = 100;

/// Every pool starts with `descriptor.proto`, so that no schema can redefine what options are.
static BASE: LazyLock<Result<DescriptorPool, SchemaError>> = LazyLock::new(|| {
    let file = GoogleFileResolver::new().open_file("google/protobuf/descriptor.proto");
    let mut pool = DescriptorPool::new();
    pool.add_file_descriptor_proto(file.map_err(SchemaError::new)?.into())
        .map_err(SchemaError::new)?;
    Ok(pool)
});

pub(super) fn compile(
    source: &str,
    references: &[Reference<'_>],
) -> Result<FileDescriptor, SchemaError> {
    let blame = |name: &str, error: SchemaError| match name {
        MAIN => error,
        _ => error.in_reference(name),
    };
    let mut parts = Parts::default();
    let mut units = vec![Unit::read(MAIN, source, &mut parts)?];
    let mut positions = BTreeMap::new();
    let mut edges: Vec<Vec<usize>> = Vec::new();
    while let Some(unit) = units.get(edges.len()) {
        let (name, imports) = (unit.file.name().to_owned(), unit.file.dependency.clone());
        let mut needs = Vec::new();
        for path in imports {
            if !positions.contains_key(&path) {
                let import = Unit::import(&path, references, &mut parts)?;
                units.push(import.ok_or_else(|| blame(&name, unknown_import(&path)))?);
                positions.insert(path.clone(), units.len() - 1);
            }
            if needs.contains(&positions[&path]) {
                return Err(blame(&name, SchemaError::new(format!("{path} is imported twice"))));
            }
            needs.push(positions[&path]);
        }
        edges.push(needs);
    }
    let order = dependency_order(&edges).map_err(|index| {
        SchemaError::new(format_args!("the import of {} is circular", units[index].file.name()))
    })?;

    let mut pool = BASE.clone()?;
    let mut routes = vec![0; units.len()];
    for index in order {
        let unit = &units[index];
        let public = unit.file.public_dependency.iter();
        let public = public.filter_map(|&at| edges[index].get(usize::try_from(at).ok()?));
        routes[index] = public.map(|&import| 1 + routes[import]).sum();
        if routes[index] > MAX_PUBLIC_IMPORTS {
            return Err(SchemaError::new(format_args!(
                "public imports fan out beyond the limit of {MAX_PUBLIC_IMPORTS} files"
            )));
        }
        unit.add_to(&mut pool).map_err(|error| blame(unit.file.name(), error))?;
    }
    pool.get_file_by_name(MAIN).ok_or_else(|| SchemaError::new("the schema did not compile"))
}

fn unknown_import(path: &str) -> SchemaError {
    SchemaError::new(format_args!("unknown import \"{path}\"; add a reference with that name"))
}

/// One parsed file.
struct Unit {
    file: FileDescriptorProto,
    /// The descriptor it came as. Its custom options cannot be read until their types are known.
    encoded: Option<Vec<u8>>,
}

impl Unit {
    fn import(
        path: &str,
        references: &[Reference<'_>],
        parts: &mut Parts,
    ) -> Result<Option<Self>, SchemaError> {
        if let Ok(file) = GoogleFileResolver::new().open_file(path) {
            return Ok(Some(Self { file: file.into(), encoded: None }));
        }
        let given = references.iter().find(|one| one.name == path && path != MAIN);
        let source = given.map(|one| one.text.to_owned()).or_else(|| builtin::source(path));
        let unit = source.map(|source| Self::read(path, &source, parts));
        unit.transpose().map_err(|error| error.in_reference(path))
    }

    fn read(name: &str, source: &str, parts: &mut Parts) -> Result<Self, SchemaError> {
        // Every statement of a .proto file has a character that base64 lacks.
        let packed = source.trim().replace(['\r', '\n'], "");
        let Ok(encoded) = STANDARD.decode(&packed).or_else(|_| STANDARD_NO_PAD.decode(&packed))
        else {
            return Ok(Self { file: parse(name, source, parts)?, encoded: None });
        };
        let file = FileDescriptorProto::decode(&encoded[..]).map_err(|_| {
            SchemaError::new("neither .proto text nor a valid FileDescriptorProto in base64")
        })?;
        guard::check_file(&file, &mut Parts::default())?;
        let text = print::descriptor(&BASE.clone()?, &encoded, Style::Qualified)?;
        Ok(Self { file: parse(name, &text, parts)?, encoded: Some(encoded) })
    }

    fn add_to(&self, pool: &mut DescriptorPool) -> Result<(), SchemaError> {
        let Some(encoded) = &self.encoded else { return add(&self.file, pool) };
        let mut trial = pool.clone();
        add(&self.file, &mut trial)?;
        let text = print::descriptor(&trial, encoded, Style::Qualified)?;
        add(&parse(self.file.name(), &text, &mut Parts::default())?, pool)
    }
}

fn parse(name: &str, source: &str, parts: &mut Parts) -> Result<FileDescriptorProto, SchemaError> {
    check_size("the schema as text", source)?;
    let text = guard::check_text(source)?;
    if text.trim_start().starts_with("edition") {
        return Err(SchemaError::new("editions are not supported; use proto2 or proto3"));
    }
    let mut file: FileDescriptorProto =
        File::from_source(name, &text).map_err(|error| unparsed(name, &text, &error))?.into();
    guard::check_file(&file, parts)?;
    if source.len() > MAX_LOCATED_BYTES {
        file.source_code_info = None;
    }
    Ok(file)
}

fn add(file: &FileDescriptorProto, pool: &mut DescriptorPool) -> Result<(), SchemaError> {
    let bare = FileDescriptorProto { source_code_info: None, ..file.clone() };
    pool.add_file_descriptor_proto(bare).map_err(|error| {
        let error = pool.add_file_descriptor_proto(file.clone()).err().unwrap_or(error);
        located(file.name(), &error)
    })
}

/// The parser words a bad path in an import as it does a bad name of a group. Only the first
/// points at a string.
fn unparsed(name: &str, text: &str, error: &protox::Error) -> SchemaError {
    let error = located(name, error);
    let message = error.to_string();
    let at_import = || {
        let place = message.strip_suffix(": invalid group name")?;
        let (line, column) = place.strip_prefix("line ")?.split_once(", column ")?;
        let index = |number: &str| number.parse::<usize>().ok()?.checked_sub(1);
        let line = text.split('\n').nth(index(line)?)?;
        matches!(line.as_bytes().get(index(column)?), Some(b'"' | b'\'')).then_some(place)
    };
    at_import().map_or(error, |place| {
        SchemaError::new(format_args!(
            "{place}: an import must be a relative path, without backslashes or empty, \".\" or \
             \"..\" parts; it names a reference, and no file is read"
        ))
    })
}

/// Both libraries give an error's position only in its `Debug` form: `file:line:column: cause`.
fn located(name: &str, error: &impl std::fmt::Debug) -> SchemaError {
    let text = format!("{error:?}");
    match text.strip_prefix(name).and_then(|rest| rest.strip_prefix(':')) {
        Some(rest) if rest.starts_with(' ') => SchemaError::new(rest.trim_start()),
        Some(rest) => SchemaError::new(format_args!("line {}", rest.replacen(':', ", column ", 1))),
        None => SchemaError::new(text),
    }
}
