//! `serve`'s configuration file.
//!
//! Invariant: every key is used or is an error, so that a typo cannot pass for a
//! default. A key is its flag's name, with `-` or `_`. A relative path starts
//! at the file's directory, so that the working directory cannot move the data.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::settings::Settings;
use crate::{
    small_file,
    values::{
        parse_count, parse_duration, parse_file_bytes, parse_host, parse_id, parse_partitions,
        parse_rack, parse_reachable, parse_session_ms,
    },
};

const MAX_FILE_BYTES: usize = 1 << 20;

type Setter = fn(&mut Settings, &Value) -> Result<(), String>;

const KEYS: [(&str, Setter); 33] = [
    ("id", |to, value| set(&mut to.id, parse_id(&number(value)?))),
    ("data", |to, value| set(&mut to.data, text(value).map(PathBuf::from))),
    ("peers", |to, value| set(&mut to.peers, peers(value)?.parse())),
    ("join", |to, value| set(&mut to.join, text(value)?.parse())),
    ("peer-advertise", |to, value| set(&mut to.peer_advertise, parse_reachable(text(value)?))),
    ("rejoin", |to, value| set(&mut to.rejoin, switch(value))),
    ("rack", |to, value| set(&mut to.rack, parse_rack(text(value)?))),
    ("listen", |to, value| set(&mut to.listen, text(value)?.parse())),
    ("peer-listen", |to, value| set(&mut to.peer_listen, text(value)?.parse())),
    ("advertise-host", |to, value| set(&mut to.advertise_host, parse_host(text(value)?))),
    ("kafka-listen", |to, value| set(&mut to.kafka_listen, text(value)?.parse())),
    ("kafka-advertise", |to, value| set(&mut to.kafka_advertise, parse_reachable(text(value)?))),
    ("kafka-single-address", |to, value| set(&mut to.kafka_single_address, switch(value))),
    ("kafka-session-timeout", |to, value| {
        set(&mut to.kafka_session_timeout, parse_session_ms(text(value)?))
    }),
    ("auto-create-topics", |to, value| set(&mut to.auto_create_topics, switch(value))),
    ("default-partitions", |to, value| {
        set(&mut to.default_partitions, parse_partitions(&number(value)?))
    }),
    ("http-listen", |to, value| set(&mut to.http_listen, text(value)?.parse())),
    ("segment-bytes", |to, value| set(&mut to.segment_bytes, parse_file_bytes(&number(value)?))),
    ("journal-bytes", |to, value| set(&mut to.journal_bytes, parse_file_bytes(&number(value)?))),
    ("log-format", |to, value| {
        let format = clap::ValueEnum::from_str(text(value)?, false);
        set(&mut to.log_format, format.map_err(|_| "expected \"text\" or \"json\"".into()))
    }),
    ("tls-cert", |to, value| set(&mut to.security.tls_cert, text(value).map(PathBuf::from))),
    ("tls-key", |to, value| set(&mut to.security.tls_key, text(value).map(PathBuf::from))),
    ("peer-tls-ca", |to, value| set(&mut to.security.peer_tls_ca, text(value).map(PathBuf::from))),
    ("peer-tls-cert", |to, value| {
        set(&mut to.security.peer_tls_cert, text(value).map(PathBuf::from))
    }),
    ("peer-tls-key", |to, value| {
        set(&mut to.security.peer_tls_key, text(value).map(PathBuf::from))
    }),
    ("peer-tls-name", |to, value| {
        set(&mut to.security.peer_tls_name, text(value).map(str::to_owned))
    }),
    ("auth", |to, value| set(&mut to.security.auth, switch(value))),
    ("admin-user", |to, value| set(&mut to.security.admin_user, text(value).map(str::to_owned))),
    ("admin-password-file", |to, value| {
        set(&mut to.security.admin_password_file, text(value).map(PathBuf::from))
    }),
    ("allow-unauthenticated", |to, value| {
        set(&mut to.security.allow_unauthenticated, switch(value))
    }),
    ("max-connections", |to, value| {
        set(&mut to.security.max_connections, parse_count(&number(value)?))
    }),
    ("max-connections-per-user", |to, value| {
        set(&mut to.security.max_connections_per_user, parse_count(&number(value)?))
    }),
    ("idle-timeout", |to, value| set(&mut to.security.idle_timeout, parse_duration(text(value)?))),
];

/// The settings in the file at `path`, or what is wrong with it.
pub fn read(path: &Path) -> Result<Settings, String> {
    let bytes = small_file::read(path, MAX_FILE_BYTES)?
        .ok_or_else(|| format!("{path:?} is too large for a configuration file"))?;
    let text =
        str::from_utf8(&bytes).map_err(|_| format!("{path:?} is not UTF-8; save it as UTF-8"))?;
    let mut settings = parse(text).map_err(|error| format!("{path:?}: {error}"))?;
    if let Some(directory) = path.parent() {
        settings.data = settings.data.map(|data| directory.join(data));
        settings.security.anchor(directory);
    }
    Ok(settings)
}

fn parse(text: &str) -> Result<Settings, String> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let table = text.parse::<Table>().map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        format!("line {}: {}", before.filter(|&byte| byte == b'\n').count() + 1, error.message())
    })?;
    let mut settings = Settings::default();
    for (key, value) in &table {
        let name = key.replace('_', "-");
        let (_, setter) =
            KEYS.iter().find(|(known, _)| *known == name).ok_or_else(|| unknown(key))?;
        setter(&mut settings, value).map_err(|error| format!("{key}: {error}"))?;
    }
    Ok(settings)
}

fn unknown(key: &str) -> String {
    let likeness = |known: &str| strsim::jaro(&key.to_lowercase(), known);
    let known = KEYS.map(|(known, _)| known);
    let nearest = known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    format!(
        "unknown key {key:?}; did you mean {:?}? The keys are {}",
        nearest.unwrap_or_default(),
        known.join(", ")
    )
}

fn set<T>(slot: &mut Option<T>, value: Result<T, String>) -> Result<(), String> {
    slot.replace(value?).map_or(Ok(()), |_| Err("set twice".into()))
}

fn text(value: &Value) -> Result<&str, String> {
    match value.as_str() {
        Some("") => Err("is empty".into()),
        Some(text) => Ok(text),
        None => Err(format!("expected a string, found {}", value.type_str())),
    }
}

fn switch(value: &Value) -> Result<bool, String> {
    value.as_bool().ok_or_else(|| format!("expected true or false, found {}", value.type_str()))
}

fn number(value: &Value) -> Result<String, String> {
    match value {
        Value::Integer(number) => Ok(number.to_string()),
        Value::String(digits) => Ok(digits.clone()),
        _ => Err(format!("expected a number, found {}", value.type_str())),
    }
}

/// The flag's own syntax, from that, a list of `ID=HOST:PORT`, or a table by id.
fn peers(value: &Value) -> Result<String, String> {
    let entries: Result<Vec<_>, String> = match value {
        Value::Array(list) => list.iter().map(|entry| text(entry).map(str::to_owned)).collect(),
        Value::Table(by_id) => {
            by_id.iter().map(|(id, at)| Ok(format!("{id}={}", text(at)?))).collect()
        }
        _ => return text(value).map(str::to_owned),
    };
    Ok(entries?.join(","))
}

#[cfg(test)]
mod tests {
    use asof_proto::NodeId;
    use clap::Args;

    use super::*;

    #[test]
    fn every_flag_is_a_key_and_a_variable() {
        let command = Settings::augment_args(clap::Command::new("serve"));
        let flags: Vec<_> = command.get_arguments().filter_map(|flag| flag.get_long()).collect();
        assert_eq!(flags, KEYS.map(|(key, _)| key));
        for (flag, name) in command.get_arguments().zip(flags) {
            let variable = format!("ASOF_{}", name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env().unwrap(), variable.as_str());
        }
    }

    #[test]
    fn a_file_from_windows_is_read() {
        let settings = parse("\u{feff}id = 2\r\npeer_listen = 'a:1'\r\n").unwrap();
        assert_eq!(settings.id, Some(NodeId(2)));
        assert_eq!(settings.peer_listen, Some("a:1".parse().unwrap()));
    }

    #[test]
    fn peers_are_a_string_a_list_or_a_table() {
        let expected = Some("1=a:1,2=b:1".parse().unwrap());
        for text in [
            "peers = '1=a:1, 2=b:1'",
            "peers = ['1=a:1', '2=b:1']",
            "[peers]\n1 = 'a:1'\n2 = 'b:1'",
        ] {
            assert_eq!(parse(text).unwrap().peers, expected, "{text}");
        }
    }

    #[test]
    fn a_bad_file_says_what_is_wrong() {
        for (text, complaint) in [
            ("lisen = 'a:1'", "unknown key \"lisen\"; did you mean \"listen\"?"),
            ("data_dir = 'd'", "did you mean \"data\"?"),
            ("id = 0", "id: \"0\" is not a node id"),
            ("listen = 7400", "listen: expected a string, found integer"),
            ("auto-create-topics = 'yes'", "expected true or false, found string"),
            ("default-partitions = 0", "is not a number of partitions"),
            ("kafka-advertise = '0.0.0.0:9092'", "clients cannot connect"),
            ("data = ''", "data: is empty"),
            ("journal_bytes = 48", "journal_bytes: \"48\" is not a number of bytes"),
            ("peers = []", "is not ID=HOST:PORT"),
            ("peer-listen = 'a:1'\npeer_listen = 'a:2'", "set twice"),
            ("id = 1\ndata = /srv", "line 2: "),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(complaint), "{text}: {error}");
        }
    }
}
