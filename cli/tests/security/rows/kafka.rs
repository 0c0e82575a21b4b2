//! Every Kafka request, at its newest version.

use asof_kafka::*;
use asof_proto::batch::{Batch, Compression, Stamp};

use crate::{
    kafka::{batch_of, fetching, metadata_of, new_topic, one, production, record},
    table::{
        Call,
        Guard::{self, Hides, Login, Needs, Open},
        Row,
    },
};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const DESCRIBE_CLUSTER: Guard = Needs(&["describe cluster"]);
const ALTER_CLUSTER: Guard = Needs(&["alter cluster"]);

/// A message with these fields, each converted to its type, and the defaults for the rest.
macro_rules! with {
    ($($type:ident)::+ {$($field:ident: $value:expr),* $(,)?}) => {{
        let mut message = $($type)::+::default();
        $(message.$field = $value.into();)*
        message
    }};
}

fn row<R: Request + Sync + 'static>(guard: Guard, request: R) -> Row {
    let call = move |kafka: &mut crate::kafka::Kafka<_>| {
        kafka.try_call(&request).map(|response| format!("{response:?}"))
    };
    Row(Call::Kafka(R::KEY, Box::new(call)), guard)
}

/// A list of one default.
fn any<T: Default>() -> Vec<T> {
    vec![T::default()]
}

pub fn rows() -> Vec<Row> {
    [cluster(), records(), topics(), groups(), transactions(), operations(), access()]
        .into_iter()
        .flatten()
        .collect()
}

fn cluster() -> Vec<Row> {
    let broker = with!(describe_configs::Resource { resource_type: BROKER, resource_name: "1" });
    vec![
        row(Open, api_versions::Request::default()),
        row(Open, with!(sasl_handshake::Request { mechanism: "PLAIN" })),
        row(Login, sasl_authenticate::Request::default()),
        row(Login, describe_cluster::Request::default()),
        row(Hides(&["describe topic orders"], "orders"), metadata::Request::default()),
        row(Needs(&["describe topic orders"]), metadata_of("orders", false)),
        row(Needs(&["describe topic absent"]), metadata_of("absent", true)),
        row(
            Needs(&["describe_configs cluster"]),
            with!(describe_configs::Request { resources: [broker] }),
        ),
    ]
}

fn records() -> Vec<Row> {
    let offsets = with!(list_offsets::Topic { name: "orders", partitions: any() });
    let epochs = with!(offset_for_leader_epoch::Topic { topic: "orders", partitions: any() });
    let trims = with!(delete_records::Topic { name: "orders", partitions: any() });
    vec![
        row(Needs(&["write topic orders"]), production("orders", 0, one("paid"))),
        row(
            Needs(&["write topic * or idempotent_write cluster"]),
            init_producer_id::Request::default(),
        ),
        row(Needs(&["read topic orders"]), fetching("orders", &[0], 0)),
        row(Needs(&["describe topic orders"]), with!(list_offsets::Request { topics: [offsets] })),
        row(
            Needs(&["describe topic orders"]),
            with!(offset_for_leader_epoch::Request { topics: [epochs] }),
        ),
        row(Needs(&["delete topic orders"]), with!(delete_records::Request { topics: [trims] })),
    ]
}

fn topics() -> Vec<Row> {
    macro_rules! settings {
        ($module:ident $name:literal) => {
            with!($module::Request {
                resources: [with!($module::Resource {
                    resource_type: TOPIC,
                    resource_name: $name
                })]
            })
        };
    }
    let absent = with!(delete_topics::Topic { name: "absent".to_owned() });
    let grown = with!(create_partitions::Topic { name: "orders", count: 2 });
    vec![
        row(
            Needs(&["create topic made or create cluster"]),
            with!(create_topics::Request { topics: [new_topic("made", 1, 1, &[])] }),
        ),
        row(Needs(&["delete topic absent"]), with!(delete_topics::Request { topics: [absent] })),
        row(Needs(&["alter topic orders"]), with!(create_partitions::Request { topics: [grown] })),
        row(Needs(&["describe_configs topic orders"]), settings!(describe_configs "orders")),
        row(Needs(&["alter_configs topic made"]), settings!(alter_configs "made")),
        row(Needs(&["alter_configs topic made"]), settings!(incremental_alter_configs "made")),
    ]
}

fn groups() -> Vec<Row> {
    const MEMBER: Guard = Needs(&["read group billing"]);
    const DESCRIBE: Guard = Needs(&["describe group billing"]);
    let billing = || ["billing".to_owned()];
    let commit = with!(offset_commit::Topic { name: "orders", partitions: any() });
    let asked = with!(offset_fetch::Topic { name: "orders", partition_indexes: [0] });
    let asked = with!(offset_fetch::Group { group_id: "billing", topics: vec![asked] });
    let unset = with!(offset_delete::Topic { name: "absent", partitions: any() });
    vec![
        row(DESCRIBE, with!(find_coordinator::Request { coordinator_keys: billing() })),
        row(MEMBER, with!(join_group::Request { group_id: "billing" })),
        row(MEMBER, with!(sync_group::Request { group_id: "billing" })),
        row(MEMBER, with!(heartbeat::Request { group_id: "billing" })),
        row(MEMBER, with!(leave_group::Request { group_id: "billing" })),
        row(
            Needs(&["read group billing", "describe topic orders"]),
            with!(consumer_group_heartbeat::Request {
                group_id: "billing",
                member_id: "a",
                subscribed_topic_names: vec!["orders".to_owned()],
            }),
        ),
        row(DESCRIBE, with!(consumer_group_describe::Request { group_ids: billing() })),
        row(
            Needs(&["read group billing", "read topic orders"]),
            with!(offset_commit::Request { group_id: "billing", topics: [commit] }),
        ),
        row(
            Needs(&["describe group billing", "describe topic orders"]),
            with!(offset_fetch::Request { groups: [asked] }),
        ),
        row(
            Needs(&["delete group billing", "read topic absent"]),
            with!(offset_delete::Request { group_id: "billing", topics: [unset] }),
        ),
        row(DESCRIBE, with!(describe_groups::Request { groups: billing() })),
        row(
            Hides(&["describe group billing or describe cluster"], "billing"),
            list_groups::Request::default(),
        ),
        row(
            Needs(&["delete group absent"]),
            with!(delete_groups::Request { groups_names: ["absent".to_owned()] }),
        ),
    ]
}

fn transactions() -> Vec<Row> {
    const WRITE: &str = "write transactional_id payroll";
    const DESCRIBE: &str = "describe transactional_id payroll";
    let (id, ids) = (|| Some("payroll".to_owned()), || ["payroll".to_owned()]);
    let stamp = Some(Stamp { id: 1, epoch: 0, sequence: 0 });
    let batch = Batch::parse(batch_of(&[record(1, "paid")], Compression::None, stamp)).unwrap();
    let write = production("orders", 0, batch.in_transaction().into_bytes());
    let added = with!(add_partitions_to_txn::Topic { name: "orders", partitions: [0] });
    let offsets = with!(txn_offset_commit::Topic { name: "orders", partitions: any() });
    let offsets = with!(txn_offset_commit::Request {
        transactional_id: "payroll",
        group_id: "billing",
        topics: [offsets]
    });
    vec![
        row(
            Needs(&[DESCRIBE]),
            with!(find_coordinator::Request { key_type: 1_i8, coordinator_keys: ids() }),
        ),
        row(
            Needs(&[WRITE]),
            with!(init_producer_id::Request { transactional_id: id(), transaction_timeout_ms: 1 }),
        ),
        row(
            Needs(&[WRITE, "write topic orders"]),
            with!(add_partitions_to_txn::Request { transactional_id: "payroll", topics: [added] }),
        ),
        row(
            Needs(&[WRITE, "write topic orders"]),
            produce::Request { transactional_id: id(), ..write },
        ),
        row(
            Needs(&[WRITE, "read group billing"]),
            with!(add_offsets_to_txn::Request { transactional_id: "payroll", group_id: "billing" }),
        ),
        row(Needs(&[WRITE, "read group billing", "read topic orders"]), offsets),
        row(Needs(&[WRITE]), with!(end_txn::Request { transactional_id: "payroll" })),
        row(Needs(&[DESCRIBE]), with!(describe_transactions::Request { transactional_ids: ids() })),
        row(Hides(&[DESCRIBE], "payroll"), list_transactions::Request::default()),
    ]
}

fn operations() -> Vec<Row> {
    let moved = with!(alter_partition_reassignments::Topic { name: "orders", partitions: any() });
    let written = with!(describe_producers::Topic { name: "orders", partition_indexes: [0] });
    vec![
        row(DESCRIBE_CLUSTER, describe_log_dirs::Request::default()),
        row(ALTER_CLUSTER, elect_leaders::Request::default()),
        row(ALTER_CLUSTER, with!(alter_partition_reassignments::Request { topics: [moved] })),
        row(DESCRIBE_CLUSTER, list_partition_reassignments::Request::default()),
        row(
            Needs(&["read topic orders"]),
            with!(describe_producers::Request { topics: [written] }),
        ),
    ]
}

fn access() -> Vec<Row> {
    let user = with!(alter_client_quotas::Entity { entity_type: "user" });
    let quota = with!(alter_client_quotas::Entry { entity: [user] });
    vec![
        row(DESCRIBE_CLUSTER, describe_acls::Request::default()),
        row(ALTER_CLUSTER, with!(create_acls::Request { creations: any() })),
        row(ALTER_CLUSTER, with!(delete_acls::Request { filters: any() })),
        row(DESCRIBE_CLUSTER, describe_user_scram_credentials::Request::default()),
        row(ALTER_CLUSTER, with!(alter_user_scram_credentials::Request { deletions: any() })),
        row(Needs(&["describe_configs cluster"]), describe_client_quotas::Request::default()),
        row(
            Needs(&["alter_configs cluster"]),
            with!(alter_client_quotas::Request { entries: [quota] }),
        ),
    ]
}
