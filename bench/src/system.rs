//! The systems and the workloads, and which meet which.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A server, its settings and a client. In the order of the first repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum System {
    AsofKafka,
    AsofKafkaSet,
    Kafka,
    AsofGrpc,
    AsofGrpcSet,
    NatsSync,
    KafkaSync,
    Nats,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Asof,
    Kafka,
    Nats,
}

/// The systems whose latencies are compared, each pair at a rate of its own.
pub const PAIRS: [(System, System); 6] = [
    (System::AsofKafka, System::Kafka),
    (System::AsofKafka, System::KafkaSync),
    (System::AsofGrpc, System::NatsSync),
    (System::AsofGrpc, System::Nats),
    (System::AsofKafkaSet, System::AsofKafka),
    (System::AsofGrpcSet, System::AsofGrpc),
];

impl System {
    pub fn server(self) -> Server {
        match self {
            Self::Kafka | Self::KafkaSync => Server::Kafka,
            Self::Nats | Self::NatsSync => Server::Nats,
            _ => Server::Asof,
        }
    }

    /// Whether its topics have the settings of `--set`.
    pub fn is_set(self) -> bool {
        matches!(self, Self::AsofKafkaSet | Self::AsofGrpcSet)
    }

    /// Syncing and topic settings change neither reads nor elections.
    pub fn runs(self, workload: Workload) -> bool {
        match workload {
            Workload::Partitions | Workload::Growth => self == Self::AsofKafka,
            Workload::Replay | Workload::Cut | Workload::Kill => {
                matches!(self, Self::AsofKafka | Self::AsofGrpc | Self::Kafka | Self::Nats)
            }
            Workload::Pipeline => matches!(self, Self::AsofKafka | Self::AsofGrpc | Self::Kafka),
            Workload::BusKept => matches!(self, Self::AsofKafka | Self::Kafka),
            Workload::Start => self != Self::KafkaSync && !self.is_set(),
            _ => true,
        }
    }

    /// Those of `among` that its latency is compared with, or else itself.
    pub fn rivals(self, among: &[Self]) -> Vec<Self> {
        let both_ways = PAIRS.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
        let met = both_ways.filter(|(this, other)| *this == self && among.contains(other));
        let rivals: Vec<_> = met.map(|(_, other)| other).collect();
        if rivals.is_empty() { vec![self] } else { rivals }
    }
}

/// In the order in which a cluster runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    Start,
    Bus,
    BusLatency,
    BusKept,
    Bulk,
    BulkLatency,
    Replay,
    Pipeline,
    Cut,
    Kill,
    Partitions,
    Growth,
}

impl Workload {
    /// For a latency workload, the one whose peak sets its rate.
    pub fn peak(self) -> Option<Self> {
        match self {
            Self::BusLatency => Some(Self::Bus),
            Self::BulkLatency => Some(Self::Bulk),
            _ => None,
        }
    }

    /// Whether it measures the server's code, and not its start or its timeouts.
    pub fn needs_warmth(self) -> bool {
        (Self::Bus..=Self::Pipeline).contains(&self)
    }

    /// Whether it runs once, on a cluster of its own.
    pub fn stands_alone(self) -> bool {
        matches!(self, Self::Partitions | Self::Growth)
    }
}

fn name(value: &impl ValueEnum, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.write_str(value.to_possible_value().ok_or(fmt::Error)?.get_name())
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        name(self, f)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        name(self, f)
    }
}
