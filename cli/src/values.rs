//! The values that flags take: ids, counts, durations, positions, hosts and addresses.
//!
//! Invariant: a value that parses is well formed, whether it came from a flag,
//! a variable or the file. Nothing here resolves a name.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, Ipv6Addr},
    num::NonZeroUsize,
    str::FromStr,
    time::Duration,
};

use asof_client::{NodeId, Offset, Start};

/// Where a node takes clients unless told otherwise.
pub const DEFAULT_LISTEN: &str = "127.0.0.1:7400";

/// Where a node takes Kafka's clients unless told otherwise.
pub const DEFAULT_KAFKA_LISTEN: &str = "127.0.0.1:9092";

/// Where a node serves HTTP unless told otherwise.
pub const DEFAULT_HTTP_LISTEN: &str = "127.0.0.1:8081";

/// Kafka's protocol carries node ids as signed 32-bit numbers.
const MAX_ID: u32 = i32::MAX as u32;
const MAX_PARTITIONS: u32 = 10_000;

/// Parses a node id.
pub fn parse_id(text: &str) -> Result<NodeId, String> {
    match text.parse() {
        Ok(id @ 1..=MAX_ID) => Ok(NodeId(id)),
        _ => Err(format!("{text:?} is not a node id, which is a number from 1 to {MAX_ID}")),
    }
}

/// Longer ones could overflow the clock that they are added to.
const MAX_DURATION: Duration = Duration::from_secs(36_525 * 24 * 60 * 60);

/// A duration with its unit, more than zero.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration.is_zero() => Err("it must be more than zero".into()),
        Ok(duration) if duration > MAX_DURATION => Err("it must be at most 100 years".into()),
        Ok(duration) => Ok(duration),
        Err(error) => Err(error.to_string()),
    }
}

/// Parses a number above zero.
pub fn parse_count(text: &str) -> Result<usize, String> {
    text.parse().map(NonZeroUsize::get).map_err(|_| format!("{text:?} is not a number above 0"))
}

/// Parses a place in a partition.
pub fn parse_start(text: &str) -> Result<Start, &'static str> {
    match (text, text.parse(), text.parse::<jiff::Timestamp>()) {
        ("earliest", ..) => Ok(Start::Earliest),
        ("latest", ..) => Ok(Start::Latest),
        (_, Ok(offset), _) => Ok(Start::Offset(Offset(offset))),
        (_, _, Ok(time)) => {
            // Rounds up, so that no record from before the time is printed.
            Ok(Start::Time(
                time.as_millisecond() + i64::from(time.subsec_nanosecond() % 1_000_000 > 0),
            ))
        }
        _ => Err("give earliest, latest, an offset, or a time with its zone: 2026-01-31T09:00:00Z"),
    }
}

/// Parses a claim's number.
pub fn parse_claim(text: &str) -> Result<u64, &'static str> {
    let number = text.parse().ok().filter(|&number| number > 0);
    number.ok_or("give the number that `asof claim take` printed, which is at least 1")
}

/// Parses a topic's setting.
pub fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("a setting is KEY=VALUE")?;
    Ok((key.trim().into(), value.trim().into()))
}

/// Parses a session timeout into milliseconds.
pub fn parse_session_ms(text: &str) -> Result<u32, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let ms = u32::try_from(duration.as_millis()).ok();
    ms.filter(|ms| asof_node::SESSION_TIMEOUT_MS.contains(ms))
        .ok_or_else(|| "it must be from 1s to 30m".into())
}

/// Parses a topic's number of partitions.
pub fn parse_partitions(text: &str) -> Result<u32, String> {
    match text.parse() {
        Ok(count @ 1..=MAX_PARTITIONS) => Ok(count),
        _ => Err(format!("{text:?} is not a number of partitions from 1 to {MAX_PARTITIONS}")),
    }
}

/// Parses an address that others are told to connect to.
pub fn parse_reachable(text: &str) -> Result<Address, String> {
    let address: Address = text.parse()?;
    match address.has_any_port() || address.has_any_host() {
        true => Err(format!("clients cannot connect to {address}; name a real host and port")),
        false => Ok(address),
    }
}

/// Parses the name of a rack or zone.
pub fn parse_rack(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_' | '/');
    match (1..=128).contains(&text.len()) && text.chars().all(is_allowed) {
        true => Ok(text.to_owned()),
        false => Err(format!(
            "{text:?} is not a rack: use up to 128 letters, digits, '.', '-', '_' and '/'"
        )),
    }
}

/// The addresses of some nodes' peer listeners. Never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seeds(pub Vec<Address>);

impl FromStr for Seeds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(',').map(|seed| parse_reachable(seed.trim())).collect::<Result<_, _>>().map(Self)
    }
}

/// Parses the size of a journal or segment.
pub fn parse_file_bytes(text: &str) -> Result<u64, String> {
    const LEAST: u64 = 64 << 10;
    const MOST: u64 = 1 << 30;
    match text.parse() {
        Ok(bytes @ LEAST..=MOST) => Ok(bytes),
        _ => Err(format!("{text:?} is not a number of bytes from {LEAST} to {MOST}")),
    }
}

/// Parses a host name or IP address. An IPv6 address comes back in brackets, ready for a port.
pub fn parse_host(text: &str) -> Result<String, String> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
    if bare.parse::<Ipv6Addr>().is_ok() {
        Ok(format!("[{bare}]"))
    } else if (1..=253).contains(&text.len()) && text.chars().all(in_name) {
        Ok(text.to_owned())
    } else {
        Err(format!("{text:?} is not a host name or IP address"))
    }
}

/// `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Whether the system is to choose the port.
    pub fn has_any_port(&self) -> bool {
        self.port == 0
    }

    fn has_any_host(&self) -> bool {
        self.host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            // Without brackets, an IPv6 address's last group would pass for a port.
            let host = parse_host(host).ok().filter(|parsed| parsed == host)?;
            Some(Self { host: host.to_ascii_lowercase(), port: port.parse().ok()? })
        };
        parse()
            .ok_or_else(|| format!("{text:?} is not HOST:PORT, as in 10.0.0.1:7400 or [::1]:7400"))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Every node's address for Raft traffic. Never empty; no id or address appears twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peers(pub BTreeMap<NodeId, Address>);

impl FromStr for Peers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut peers = BTreeMap::new();
        for entry in text.split(',').map(str::trim) {
            let (id, address) = entry
                .split_once('=')
                .ok_or_else(|| format!("{entry:?} is not ID=HOST:PORT, as in 1=10.0.0.1:7500"))?;
            let (id, address) = (parse_id(id.trim())?, address.trim().parse::<Address>()?);
            if address.has_any_port() || address.has_any_host() {
                return Err(format!(
                    "other nodes cannot reach node {id} at {address}; name a real host and port \
                     here, and use --peer-listen to listen on all interfaces"
                ));
            }
            if peers.contains_key(&id) {
                return Err(format!("node {id} is listed twice"));
            }
            if let Some((other, _)) = peers.iter().find(|(_, known)| **known == address) {
                return Err(format!("nodes {other} and {id} have the same address, {address}"));
            }
            peers.insert(id, address);
        }
        Ok(Self(peers))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_fits_the_clock() {
        assert_eq!(parse_duration("100years"), Ok(MAX_DURATION));
        assert!(parse_duration("18446744073709551615s").is_err());
    }

    #[test]
    fn a_time_needs_its_zone_and_rounds_up() {
        assert_eq!(parse_start("12"), Ok(Start::Offset(Offset(12))));
        assert_eq!(parse_start("1970-01-01T01:00:02+01:00"), Ok(Start::Time(2000)));
        assert_eq!(parse_start("1970-01-01 00:00:02.0001Z"), Ok(Start::Time(2001)));
        for bad in ["2026-01-31T09:00:00", "2026-01-31", "-1", "newest", ""] {
            assert!(parse_start(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn ids_run_from_one_to_the_largest_that_kafka_can_carry() {
        assert_eq!(parse_id("1"), Ok(NodeId(1)));
        assert_eq!(parse_id("2147483647"), Ok(NodeId(MAX_ID)));
        for bad in ["0", "-1", "2147483648", "99999999999", "one", ""] {
            assert!(parse_id(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_address_has_a_host_and_a_port() {
        for good in ["127.0.0.1:7400", "[::1]:1", "asof-0.asof.svc:65535", "0.0.0.0:0"] {
            assert_eq!(good.parse::<Address>().unwrap().to_string(), good);
        }
        for bad in
            ["7400", ":7400", "a", "a:", "a:65536", "::1:7400", "http://a:1", "a b:1", "[a]:1"]
        {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_bad_list_of_peers_says_what_is_wrong() {
        for (peers, complaint) in [
            ("", "is not ID=HOST:PORT"),
            ("a:1,b:1", "is not ID=HOST:PORT"),
            ("1=a:1,", "is not ID=HOST:PORT"),
            ("0=a:1", "is not a node id"),
            ("1=a", "is not HOST:PORT"),
            ("1=a:1,1=b:1", "node 1 is listed twice"),
            ("1=a:1,2=A:1", "nodes 1 and 2 have the same address"),
            ("1=a:0", "cannot reach node 1"),
            ("1=0.0.0.0:1", "cannot reach node 1"),
        ] {
            let error = peers.parse::<Peers>().unwrap_err();
            assert!(error.contains(complaint), "{peers}: {error}");
        }
    }
}
