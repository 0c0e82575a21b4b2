//! Importing from a source that needs TLS and SASL.

use crate::{
    secured::{SECRET, Secured, password},
    support::TestCluster,
};

#[test]
fn an_import_logs_in_by_each_mechanism_and_says_why_it_cannot() {
    let (source, target) = (Secured::start(1, &[]), TestCluster::start(1));
    let mechanisms = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
    for topic in mechanisms {
        source.admin(&format!("topic create {topic}")).ok();
        source.admin(&format!("produce {topic}")).input("moved\n").ok();
    }
    source.add_user("mover", &["read,describe-configs --topic *"]);
    let (broker, ca) = (&source.node(1).spec.kafka_listen, source.tls("ca.crt"));
    let import =
        |flags: &str| target.asof(&format!("import kafka --source {broker} --timeout 60s {flags}"));
    let login = |flags: &str, password: &str| {
        let import = import(&format!("--source-user mover {flags} --source-tls-ca")).arg(&ca);
        import.env("ASOF_SOURCE_PASSWORD", password).run()
    };

    import("").run().exits(1).says("--source-tls");
    import("--source-tls-ca").arg(&ca).run().exits(1).says("--source-user");
    let other = source.dir().join("other");
    crate::support::asof("certs").arg(&other).ok();
    import("--source-tls-ca").arg(other.join("ca.crt")).run().exits(1).says("TLS failed");
    for name in mechanisms {
        let flags = format!("--topic {name} --source-mechanism {name}");
        login(&flags, "wrong").exits(1).says("SASL_AUTHENTICATION_FAILED");
        assert!(!login(&flags, &password("mover")).exits(0).stderr.contains(SECRET));
        assert_eq!(target.grpc(1).history(name, 0), ["moved"]);
    }
}
