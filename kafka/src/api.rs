//! The table of requests and versions.

use std::{fmt::Debug, ops::RangeInclusive};

use crate::{
    DecodeError,
    sample::Sample,
    wire::{Reader, Wire},
};

/// A request's body.
pub trait Request: Wire + Sample + Clone + Debug + Default + PartialEq + Into<AnyRequest> {
    /// Which request it is.
    const KEY: ApiKey;
    /// What answers it.
    type Response: Wire + Sample + Clone + Debug + Default + PartialEq;
}

/// Something to be done for each type of request. See [`ApiKey::visit`].
pub trait Visitor {
    /// Does it for `R`.
    fn visit<R: Request>(&mut self);
}

macro_rules! apis {
    ($($name:ident = $key:literal, $module:ident, $versions:expr, flexible $flexible:expr;)*) => {
        /// A kind of request, with its number on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(missing_docs)]
        #[non_exhaustive]
        #[repr(i16)]
        pub enum ApiKey {
            $($name = $key,)*
        }

        impl ApiKey {
            /// Every request, in order of number.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// The versions that are served.
            pub fn versions(self) -> RangeInclusive<i16> {
                match self {
                    $(Self::$name => $versions,)*
                }
            }

            /// Whether `version` has compact lengths and tagged fields.
            pub(crate) fn is_flexible(self, version: i16) -> bool {
                match self {
                    $(Self::$name => ($flexible..).contains(&version),)*
                }
            }

            /// Calls `visitor` with this request's type.
            pub fn visit(self, visitor: &mut impl Visitor) {
                match self {
                    $(Self::$name => visitor.visit::<crate::$module::Request>(),)*
                }
            }

            pub(crate) fn from_code(code: i16) -> Option<Self> {
                match code {
                    $($key => Some(Self::$name),)*
                    _ => None,
                }
            }
        }

        /// The body of any request. A server that matches on it answers all that is advertised.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs)]
        pub enum AnyRequest {
            $($name(crate::$module::Request),)*
        }

        impl AnyRequest {
            pub(crate) fn decode(key: ApiKey, reader: &mut Reader) -> Result<Self, DecodeError> {
                match key {
                    $(ApiKey::$name => Wire::decode(reader).map(Self::$name),)*
                }
            }
        }

        $(
            impl Request for crate::$module::Request {
                const KEY: ApiKey = ApiKey::$name;
                type Response = crate::$module::Response;
            }

            impl From<crate::$module::Request> for AnyRequest {
                fn from(request: crate::$module::Request) -> Self {
                    Self::$name(request)
                }
            }
        )*
    };
}

const NEVER: i16 = i16::MAX;

apis! {
    Produce = 0, produce, 3..=12, flexible 9;
    Fetch = 1, fetch, 4..=18, flexible 12;
    ListOffsets = 2, list_offsets, 1..=7, flexible 6;
    Metadata = 3, metadata, 0..=12, flexible 9;
    OffsetCommit = 8, offset_commit, 2..=9, flexible 8;
    OffsetFetch = 9, offset_fetch, 1..=9, flexible 6;
    FindCoordinator = 10, find_coordinator, 0..=4, flexible 3;
    JoinGroup = 11, join_group, 0..=9, flexible 6;
    Heartbeat = 12, heartbeat, 0..=4, flexible 4;
    LeaveGroup = 13, leave_group, 0..=5, flexible 4;
    SyncGroup = 14, sync_group, 0..=5, flexible 4;
    DescribeGroups = 15, describe_groups, 0..=5, flexible 5;
    ListGroups = 16, list_groups, 0..=5, flexible 3;
    SaslHandshake = 17, sasl_handshake, 0..=1, flexible NEVER;
    ApiVersions = 18, api_versions, 0..=4, flexible 3;
    CreateTopics = 19, create_topics, 2..=7, flexible 5;
    DeleteTopics = 20, delete_topics, 1..=6, flexible 4;
    DeleteRecords = 21, delete_records, 0..=2, flexible 2;
    InitProducerId = 22, init_producer_id, 0..=5, flexible 2;
    OffsetForLeaderEpoch = 23, offset_for_leader_epoch, 2..=4, flexible 4;
    AddPartitionsToTxn = 24, add_partitions_to_txn, 0..=3, flexible 3;
    AddOffsetsToTxn = 25, add_offsets_to_txn, 0..=4, flexible 3;
    EndTxn = 26, end_txn, 0..=5, flexible 3;
    TxnOffsetCommit = 28, txn_offset_commit, 0..=5, flexible 3;
    DescribeAcls = 29, describe_acls, 1..=3, flexible 2;
    CreateAcls = 30, create_acls, 1..=3, flexible 2;
    DeleteAcls = 31, delete_acls, 1..=3, flexible 2;
    DescribeConfigs = 32, describe_configs, 1..=4, flexible 4;
    AlterConfigs = 33, alter_configs, 0..=2, flexible 2;
    DescribeLogDirs = 35, describe_log_dirs, 1..=4, flexible 2;
    SaslAuthenticate = 36, sasl_authenticate, 0..=2, flexible 2;
    CreatePartitions = 37, create_partitions, 0..=3, flexible 2;
    DeleteGroups = 42, delete_groups, 0..=2, flexible 2;
    ElectLeaders = 43, elect_leaders, 0..=2, flexible 2;
    IncrementalAlterConfigs = 44, incremental_alter_configs, 0..=1, flexible 1;
    AlterPartitionReassignments = 45, alter_partition_reassignments, 0..=0, flexible 0;
    ListPartitionReassignments = 46, list_partition_reassignments, 0..=0, flexible 0;
    OffsetDelete = 47, offset_delete, 0..=0, flexible NEVER;
    DescribeClientQuotas = 48, describe_client_quotas, 0..=1, flexible 1;
    AlterClientQuotas = 49, alter_client_quotas, 0..=1, flexible 1;
    DescribeUserScramCredentials = 50, describe_user_scram_credentials, 0..=0, flexible 0;
    AlterUserScramCredentials = 51, alter_user_scram_credentials, 0..=0, flexible 0;
    DescribeCluster = 60, describe_cluster, 0..=1, flexible 0;
    DescribeProducers = 61, describe_producers, 0..=0, flexible 0;
    DescribeTransactions = 65, describe_transactions, 0..=0, flexible 0;
    ListTransactions = 66, list_transactions, 0..=1, flexible 0;
    ConsumerGroupHeartbeat = 68, consumer_group_heartbeat, 0..=1, flexible 0;
    ConsumerGroupDescribe = 69, consumer_group_describe, 0..=1, flexible 0;
}

impl ApiKey {
    /// The versions that ApiVersions lists. As in Kafka 4, Produce is listed from 0, since
    /// older releases of librdkafka do not compress otherwise.
    pub fn advertised(self) -> RangeInclusive<i16> {
        match self {
            Self::Produce => 0..=*self.versions().end(),
            _ => self.versions(),
        }
    }

    /// The newest version in which a request can name its topics, and needs no ids for them.
    pub fn newest_by_name(self) -> i16 {
        match self {
            Self::Fetch => 12,
            _ => *self.versions().end(),
        }
    }
}
