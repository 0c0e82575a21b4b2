//! The registry, its changes and their outcomes as bytes: a version byte, then Protobuf.
//!
//! Invariant: what a newer release wrote is refused, never half understood.

use std::{collections::BTreeMap, str::FromStr, sync::Arc};

use prost::Message;

use self::rows::{
    ChangeRow, Kind, LinkRow, OutcomeRow, SchemaRow, SettingsRow, StoreRow, VersionRow,
};
use super::{
    Basis, Change, Code, Definition, Error, Limits, Link, Outcome, Settings, Store, Version, Which,
};

mod rows {
    include!(concat!(env!("OUT_DIR"), "/asof.registry.rs"));
}

const FORMAT: u8 = 1;

/// Bytes that this release did not write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("schema registry data that is damaged or comes from a newer release")]
pub struct Unreadable;

fn seal(row: &impl Message) -> Vec<u8> {
    [vec![FORMAT], row.encode_to_vec()].concat()
}

fn open<T: Message + Default>(bytes: &[u8]) -> Result<T, Unreadable> {
    T::decode(bytes.strip_prefix(&[FORMAT]).ok_or(Unreadable)?).map_err(|_| Unreadable)
}

fn named<T: FromStr>(name: Option<&str>) -> Result<Option<T>, Unreadable> {
    name.map(|name| name.parse().map_err(|_| Unreadable)).transpose()
}

impl SchemaRow {
    fn new(id: u32, definition: &Definition) -> Self {
        let link = |Link { name, subject, version, id }| LinkRow { name, subject, version, id };
        let links = definition.links.iter().cloned().map(link).collect();
        Self { id, format: definition.format.to_string(), text: definition.text.clone(), links }
    }

    fn read(self) -> Result<(u32, Arc<Definition>), Unreadable> {
        let link = |LinkRow { name, subject, version, id }| Link { name, subject, version, id };
        let format = self.format.parse().map_err(|_| Unreadable)?;
        let links = self.links.into_iter().map(link).collect();
        Ok((self.id, Definition::new(format, self.text, links)))
    }
}

impl SettingsRow {
    fn new(subject: Option<&str>, settings: Settings) -> Self {
        Self {
            subject: subject.map(str::to_owned),
            level: settings.level.map(|level| level.to_string()),
            normalize: settings.normalize,
            mode: settings.mode.map(|mode| mode.as_str().to_owned()),
        }
    }

    fn read(&self) -> Result<Settings, Unreadable> {
        let (level, mode) = (named(self.level.as_deref())?, named(self.mode.as_deref())?);
        Ok(Settings { level, normalize: self.normalize, mode })
    }
}

impl Store {
    /// The whole registry: at most [`Limits::bytes`], and 42 bytes for each retired id.
    pub fn save(&self) -> Vec<u8> {
        let version = |it: Version| VersionRow {
            subject: it.subject.to_string(),
            number: it.number,
            id: it.id,
            is_deleted: it.is_deleted,
        };
        let settings = self.configured().map(|(subject, it)| SettingsRow::new(Some(subject), it));
        seal(&StoreRow {
            schemas: self
                .schemas
                .iter()
                .map(|(&id, it)| SchemaRow::new(id, &it.definition))
                .collect(),
            versions: self.all().map(version).collect(),
            settings: settings.chain([SettingsRow::new(None, self.global)]).collect(),
            last_id: self.last_id,
            retired: self.retired.iter().map(|(&id, digest)| (id, digest.to_vec())).collect(),
            forgotten_through: self.forgotten_through,
        })
    }

    /// What [`save`](Self::save) wrote. No bytes at all are an empty registry.
    pub fn load(bytes: &[u8]) -> Result<Self, Unreadable> {
        let row = if bytes.is_empty() { StoreRow::default() } else { open(bytes)? };
        let (last_id, forgotten_through) = (row.last_id, row.forgotten_through);
        let mut store = Self { last_id, forgotten_through, ..Self::default() };
        let schemas = row.schemas.into_iter().map(SchemaRow::read);
        let schemas: BTreeMap<_, _> = schemas.collect::<Result<_, _>>()?;
        for VersionRow { subject, number, id, is_deleted } in row.versions {
            let definition = schemas.get(&id).ok_or(Unreadable)?.clone();
            store.insert(Version { subject: subject.into(), number, id, is_deleted, definition });
        }
        // A schema may have come before the versions that it refers to.
        schemas.iter().for_each(|(&id, definition)| store.link(id, definition));
        for settings in row.settings {
            store.set(settings.subject.as_deref(), settings.read()?);
        }
        for (id, digest) in row.retired {
            store.retired.insert(id, digest.try_into().map_err(|_| Unreadable)?);
        }
        Ok(store)
    }
}

impl Change {
    /// The change, with the limits that it is to be judged by.
    pub fn encode(&self, limits: Limits) -> Vec<u8> {
        let (mut row, mut scope) = (ChangeRow::default(), Settings::default());
        let (kind, number, flag) = match *self {
            Self::Register { ref definition, ref basis, .. } => {
                row.schema = Some(SchemaRow::new(0, definition));
                row.earlier = basis.earlier.iter().copied().collect();
                scope.level = Some(basis.level);
                (Kind::Register, None, false)
            }
            Self::Import { ref definition, id, number, is_deleted, .. } => {
                row.schema = Some(SchemaRow::new(id, definition));
                (Kind::Import, number, is_deleted)
            }
            Self::Delete { which, is_permanent, .. } => match which {
                None => (Kind::DeleteSubject, None, is_permanent),
                Some(Which::Latest) => (Kind::DeleteLatest, None, is_permanent),
                Some(Which::Number(number)) => (Kind::DeleteVersion, Some(number), is_permanent),
            },
            Self::Set { settings, is_forced, .. } => {
                scope = settings;
                (Kind::Set, None, is_forced)
            }
            Self::ResetConfig { .. } => (Kind::ResetConfig, None, false),
            Self::ResetMode { .. } => (Kind::ResetMode, None, false),
            Self::ReserveIds(last_id) => (Kind::ReserveIds, Some(last_id), false),
        };
        seal(&ChangeRow {
            kind: kind.into(),
            number,
            flag,
            scope: Some(SettingsRow::new(self.subject(), scope)),
            max_bytes: limits.bytes,
            max_versions: limits.versions,
            max_retired_ids: limits.retired_ids,
            ..row
        })
    }

    /// What [`encode`](Self::encode) wrote.
    pub fn decode(bytes: &[u8]) -> Result<(Self, Limits), Unreadable> {
        let row: ChangeRow = open(bytes)?;
        let (kind, scope) = (row.kind(), row.scope.unwrap_or_default());
        let (settings, number, flag) = (scope.read()?, row.number, row.flag);
        let schema = row.schema.map(SchemaRow::read).transpose()?;
        let delete = |subject, which| Self::Delete { subject, which, is_permanent: flag };
        let change = match (kind, scope.subject, schema, number) {
            (Kind::Register, Some(subject), Some((_, definition)), _) => {
                let earlier = row.earlier.into_iter().rev().collect();
                let basis = Basis { level: settings.level.ok_or(Unreadable)?, earlier };
                Self::Register { subject, definition, basis }
            }
            (Kind::Import, Some(subject), Some((id, definition)), _) => {
                Self::Import { subject, definition, id, number, is_deleted: flag }
            }
            (Kind::DeleteSubject, Some(subject), ..) => delete(subject, None),
            (Kind::DeleteLatest, Some(subject), ..) => delete(subject, Some(Which::Latest)),
            (Kind::DeleteVersion, Some(subject), _, Some(n)) => {
                delete(subject, Some(Which::Number(n)))
            }
            (Kind::Set, subject, ..) => Self::Set { subject, settings, is_forced: flag },
            (Kind::ResetConfig, subject, ..) => Self::ResetConfig { subject },
            (Kind::ResetMode, subject, ..) => Self::ResetMode { subject },
            (Kind::ReserveIds, .., Some(last_id)) => Self::ReserveIds(last_id),
            _ => return Err(Unreadable),
        };
        let (versions, retired_ids) = (row.max_versions, row.max_retired_ids);
        Ok((change, Limits { bytes: row.max_bytes, versions, retired_ids }))
    }
}

impl Outcome {
    /// The result of [`Store::apply`], for the node that asked.
    pub fn encode(result: Result<Self, Error>) -> Vec<u8> {
        seal(&match result {
            Ok(Self { id, numbers, before }) => OutcomeRow {
                id,
                numbers,
                before: Some(SettingsRow::new(None, before)),
                ..<_>::default()
            },
            Err(Error { code, message }) => {
                OutcomeRow { code: code as u32, message, ..<_>::default() }
            }
        })
    }

    /// What [`encode`](Self::encode) wrote.
    pub fn decode(bytes: &[u8]) -> Result<Result<Self, Error>, Unreadable> {
        let OutcomeRow { code, message, id, numbers, before } = open(bytes)?;
        if code == 0 {
            return Ok(Ok(Self { id, numbers, before: before.unwrap_or_default().read()? }));
        }
        let code = Code::ALL.iter().find(|&&known| known as u32 == code).ok_or(Unreadable)?;
        Ok(Err(code.because(message)))
    }
}
