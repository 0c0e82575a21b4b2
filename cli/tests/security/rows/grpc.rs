//! Every RPC.

use crate::table::{
    Call,
    Guard::{self, Hides, Login, Needs, Open},
    Row,
};

const TOPIC: &str = r#"{"topic": "orders"}"#;
const NAME: &str = r#"{"name": "orders"}"#;
const GROUP: &str = r#"{"group": "billing"}"#;
const PARTITIONS: &str = r#"{"group": "billing", "partitions": [{"topic": "absent"}]}"#;
const POINTER: &str = r#"{"group": "billing", "pointers": [{"topic": "orders", "offset": 1}]}"#;
const ALL_POINTERS: &str = r#"{"group": "billing", "all": true}"#;
const SEEK: &str = r#"{"group": "billing", "topic": "orders", "latest": true}"#;
const TAKE: &str = r#"{"group": "billing", "topics": ["orders"], "waitMs": 1}"#;
const WINDOW: &str = r#"{"window": {"group": "billing"}}"#;
const DECISION: &str = r#"{"window": {"group": "billing", "span": {"topic": "orders", "end": 1}},
    "reads": [{"topic": "rates"}], "outputs": [{"topic": "invoices", "record": {}}],
    "giveUp": {"reason": "no", "deadLetterTopic": "rejects"}}"#;
/// The first of the group `copying`.
const DECISION_ID: &str = r#"{"id": {"shard": 5}}"#;
const SUBJECT: &str = r#"{"subject": "orders-value"}"#;
const SCHEMA: &str = r#"{"subject": "orders-value", "schema": {"text": "\"long\""}}"#;
const REFERRER: &str = r#"{"subject": "absent",
    "schema": {"text": "Common", "references": [{"name": "Common", "subject": "common", "version": 1}]}}"#;
const READ_SUBJECT: Guard = Needs(&["read subject orders-value"]);
const DESCRIBE_CLUSTER: Guard = Needs(&["describe cluster"]);
const ALTER_CLUSTER: Guard = Needs(&["alter cluster"]);

#[rustfmt::skip]
const OWN: &[(&str, &str, Guard)] = &[
    ("Log/Append", TOPIC, Needs(&["write topic orders"])),
    ("Log/AppendStream", TOPIC, Needs(&["write topic orders"])),
    ("Log/Settle", TOPIC, Needs(&["write topic orders"])),
    ("Log/Claim", r#"{"topic": "absent"}"#, Needs(&["write topic absent"])),
    ("Log/Release", TOPIC, Needs(&["write topic orders"])),
    ("Log/Read", TOPIC, Needs(&["read topic orders"])),
    ("Log/Offsets", TOPIC, Needs(&["describe topic orders"])),

    ("Admin/CreateTopic", r#"{"name": "new"}"#, Needs(&["create topic new or create cluster"])),
    ("Admin/CreateTopic", r#"{"name": "new2", "settings": {"audit.topic": "trail"}}"#,
        Needs(&["create topic new2 or create cluster", "write topic trail",
            "create topic trail or create cluster"])),
    ("Admin/AlterTopic", NAME, Needs(&["alter_configs topic orders"])),
    ("Admin/AlterTopic", r#"{"name": "orders", "partitions": 1}"#, Needs(&["alter topic orders"])),
    ("Admin/AlterTopic", r#"{"name": "orders", "partitions": 1, "reset": ["retention.ms"]}"#,
        Needs(&["alter topic orders", "alter_configs topic orders"])),
    ("Admin/DeleteTopic", r#"{"name": "absent"}"#, Needs(&["delete topic absent"])),
    ("Admin/Trim", r#"{"topic": "orders", "before": 0}"#, Needs(&["delete topic orders"])),
    ("Admin/ListTopics", "{}", Hides(&["describe topic orders"], "orders")),
    ("Admin/ListTopics", "{}",
        Hides(&["describe topic orders", "describe_configs topic orders"], "123456789")),
    ("Admin/DescribeTopic", NAME, Needs(&["describe topic orders"])),
    ("Admin/Status", "{}", DESCRIBE_CLUSTER),
    ("Admin/Verify", "{}", ALTER_CLUSTER),

    ("Groups/Join", GROUP, Needs(&["read group billing"])),
    ("Groups/Sync", GROUP, Needs(&["read group billing"])),
    ("Groups/Heartbeat", GROUP, Needs(&["read group billing"])),
    ("Groups/Leave", GROUP, Needs(&["read group billing"])),
    ("Groups/Commit", POINTER, Needs(&["read group billing", "read topic orders"])),
    ("Groups/FetchPointers", PARTITIONS, Needs(&["describe group billing", "describe topic absent"])),
    ("Groups/FetchPointers", ALL_POINTERS, Needs(&["describe group billing"])),
    ("Groups/ListGroups", "{}", Hides(&["describe group billing or describe cluster"], "billing")),
    ("Groups/DescribeGroup", GROUP, Needs(&["describe group billing"])),
    ("Groups/Seek", SEEK, Needs(&["read group billing", "read topic orders"])),
    ("Groups/DeleteGroup", r#"{"group": "absent"}"#, Needs(&["delete group absent"])),
    ("Groups/DeletePointers", PARTITIONS, Needs(&["delete group billing", "read topic absent"])),

    ("Decisions/Take", TAKE, Needs(&["read group billing", "read topic orders"])),
    ("Decisions/Decide", DECISION, Needs(&["read group billing", "read topic orders",
        "read topic rates", "write topic invoices", "write topic rejects"])),
    ("Decisions/Renew", WINDOW, Needs(&["read group billing"])),
    ("Decisions/GetDecision", DECISION_ID, Needs(&["read group copying"])),
    ("Decisions/ListDecisions", GROUP, Needs(&["read group billing"])),
    ("Decisions/Origins", r#"{"span": {"topic": "orders"}}"#, Needs(&["read topic orders"])),
    ("Decisions/AwaitDelivery", "{}", Login),
    ("Decisions/AwaitDelivery", r#"{"topics": ["orders"]}"#, Needs(&["describe topic orders"])),

    ("Lineage/Why", TOPIC, Needs(&["read topic orders"])),
    ("Cuts/CreateCut", r#"{"name": "new", "topics": ["absent"]}"#,
        Needs(&["alter_configs topic absent", "describe topic absent"])),
    ("Cuts/ListCuts", "{}", Hides(&["describe topic archive"], "archive")),
    ("Cuts/DescribeCut", r#"{"name": "close"}"#, Hides(&["describe topic archive"], "archive")),
    ("Cuts/DeleteCut", r#"{"name": "absent"}"#, Login),

    ("Schemas/RegisterSchema", SCHEMA, Needs(&["write subject orders-value"])),
    ("Schemas/RegisterSchema", REFERRER, Needs(&["write subject absent", "read subject common"])),
    ("Schemas/CheckSchema", SCHEMA, READ_SUBJECT),
    ("Schemas/GetSchema", SUBJECT, READ_SUBJECT),
    ("Schemas/GetSchema", r#"{"id": 1}"#, READ_SUBJECT),
    ("Schemas/ListSchemas", "{}", Hides(&["describe subject orders-value"], "orders-value")),
    ("Schemas/DeleteSchemas", r#"{"subject": "absent"}"#, Needs(&["delete subject absent"])),
    ("Schemas/GetSchemaSettings", SUBJECT, Needs(&["describe_configs subject orders-value"])),
    ("Schemas/GetSchemaSettings", "{}", Needs(&["describe_configs cluster"])),
    ("Schemas/ConfigureSchemas", r#"{"subject": "absent", "resetMode": true}"#,
        Needs(&["alter_configs subject absent"])),
    ("Schemas/ConfigureSchemas", r#"{"reserveIds": 1}"#, Needs(&["alter_configs cluster"])),
    ("Schemas/ExportSchemas", "{}",
        Needs(&["describe_configs cluster", "read subject orders-value"])),

    ("Restore/BeginRestore", r#"{"topic": {"name": "old"}, "backup": "b"}"#,
        Needs(&["create topic old or create cluster", "write topic old", "alter topic old"])),
    ("Restore/BeginRestore", r#"{"topic": {"name": "log"}, "backup": "b", "trail": true}"#,
        Needs(&["all topic log", "alter cluster"])),
    ("Restore/Fill", r#"{"topic": "old"}"#, Needs(&["write topic old", "alter topic old"])),
    ("Restore/FinishRestore", r#"{"topic": "old"}"#, Needs(&["write topic old", "alter topic old"])),

    ("Nodes/ListNodes", "{}", DESCRIBE_CLUSTER),
    ("Nodes/DrainNodes", "{}", ALTER_CLUSTER),
    ("Nodes/RemoveNodes", "{}", ALTER_CLUSTER),
    ("Nodes/MovePartition", TOPIC, ALTER_CLUSTER),
    ("Nodes/SetReplicas", TOPIC, ALTER_CLUSTER),
    ("Nodes/Refound", TOPIC, ALTER_CLUSTER),
    ("Nodes/SetBalancing", "{}", ALTER_CLUSTER),

    ("Access/SetPassword", r#"{"user": "bob", "password": "x"}"#, ALTER_CLUSTER),
    ("Access/DeleteUser", r#"{"user": "bob"}"#, ALTER_CLUSTER),
    ("Access/ListUsers", "{}", DESCRIBE_CLUSTER),
    ("Access/CreateAcls", "{}", ALTER_CLUSTER),
    ("Access/DeleteAcls", "{}", ALTER_CLUSTER),
    ("Access/ListAcls", "{}", DESCRIBE_CLUSTER),
    ("Access/SetQuota", r#"{"quota": {"user": "bob"}}"#, Needs(&["alter_configs cluster"])),
    ("Access/ListQuotas", "{}", Needs(&["describe_configs cluster"])),
];

#[rustfmt::skip]
const STANDARD: &[(&str, &str, Guard)] = &[
    ("health.v1.Health/Check", "{}", Open),
    ("health.v1.Health/Watch", "{}", Open),
    ("reflection.v1.ServerReflection/ServerReflectionInfo", r#"{"listServices": ""}"#, Login),
    ("reflection.v1alpha.ServerReflection/ServerReflectionInfo", r#"{"listServices": ""}"#, Login),
];

pub fn rows() -> Vec<Row> {
    let within = |package| {
        move |&(name, json, guard): &_| Row(Call::Grpc(format!("{package}.{name}"), json), guard)
    };
    OWN.iter().map(within("asof.v1")).chain(STANDARD.iter().map(within("grpc"))).collect()
}
