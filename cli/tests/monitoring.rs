//! The HTTP listener, probes, metrics and logs of real nodes, and the files that name them.

mod support;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
};

use asof_proto::v1::ReplicaState;
use serde_json::Value;
use support::{PATIENCE, TestCluster, asof, eventually, http_get, scratch_dir};

fn project_file(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

#[track_caller]
fn get(cluster: &TestCluster, id: u32, path: &str) -> (u16, String) {
    eventually("the node listens", || http_get(&cluster.node(id).spec.http_listen, path))
}

#[track_caller]
fn wait_for_readiness(cluster: &TestCluster, id: u32, status: u16) -> String {
    eventually(&format!("node {id}'s /readyz says {status}"), || {
        match get(cluster, id, "/readyz") {
            (found, body) if found == status => Ok(body),
            other => Err(other),
        }
    })
}

/// Each series with its labels, as written, and its value.
fn scrape(cluster: &TestCluster, id: u32) -> BTreeMap<String, f64> {
    let (status, page) = get(cluster, id, "/metrics");
    assert!(status == 200 && page.ends_with("# EOF\n"), "{status}: {page}");
    let sample = |line: &str| {
        let (series, value) = line.rsplit_once(' ').unwrap();
        (series.to_owned(), value.parse().unwrap())
    };
    page.lines().filter(|line| !line.starts_with('#')).map(sample).collect()
}

/// Waits until the series, summed over the nodes, has the value.
#[track_caller]
fn wait_for_sum(cluster: &TestCluster, ids: &[u32], series: &str, value: f64) {
    eventually(&format!("{series} is {value}"), || {
        let found: Vec<_> =
            ids.iter().filter_map(|&id| scrape(cluster, id).remove(series)).collect();
        if !found.is_empty() && found.iter().sum::<f64>() == value { Ok(()) } else { Err(found) }
    });
}

fn metric_names(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("asof_")).map(str::to_owned).collect()
}

#[test]
fn a_node_is_ready_only_with_a_quorum_and_once_it_has_caught_up() {
    let mut cluster = TestCluster::planned(3);
    cluster.launch(&[1]);
    assert_eq!(get(&cluster, 1, "/healthz").0, 200);
    assert!(wait_for_readiness(&cluster, 1, 503).contains("not formed"));
    assert_eq!(scrape(&cluster, 1)["asof_metadata_frozen"], 1.0);
    cluster.launch(&[2, 3]);
    cluster.ids().iter().for_each(|&id| drop(wait_for_readiness(&cluster, id, 200)));

    cluster.asof("topic create t --partitions 4 --timeout 30s").ok();
    let lines = format!("{}\n", "x".repeat(10_000)).repeat(1_000);
    for loses_its_disk in [false, true] {
        cluster.kill(&[3]);
        cluster.asof("produce t --timeout 60s").input(&*lines).ok();
        if loses_its_disk {
            cluster.node_mut(3).wipe().unwrap();
        }
        cluster.node_mut(3).start().unwrap();
        wait_for_readiness(&cluster, 3, 200);
        // What a rolling restart does next. Node 3 must now have every record, and a vote.
        let status = cluster.grpc(3).status().unwrap();
        for replicas in status.partitions.iter().map(|it| &it.replicas) {
            let own = replicas.iter().find(|it| it.node == 3).unwrap();
            // It may trail by the entry that drops its old incarnation, which holds no record.
            let trails = loses_its_disk && own.state() == ReplicaState::Behind;
            assert!(own.state() == ReplicaState::Current || trails, "{status:?}");
            assert!(replicas.iter().all(|other| other.end <= own.end), "{status:?}");
        }
        cluster.kill(&[1]);
        cluster.asof("produce t --timeout 60s").input("more\n").ok();
        cluster.heal();
    }

    cluster.kill(&[2, 3]);
    assert!(wait_for_readiness(&cluster, 1, 503).contains("no quorum"));
    assert_eq!(get(&cluster, 1, "/healthz").0, 200);
    cluster.launch(&[2]);
    wait_for_readiness(&cluster, 1, 200);
}

#[test]
fn metrics_follow_the_cluster_and_are_those_that_its_files_name() {
    let mut cluster = TestCluster::start(3);
    let all = cluster.ids();
    cluster.asof("topic create t --partitions 2 --set audit.topic=trail --timeout 30s").ok();
    cluster.asof("produce t --partition 0 --timeout 30s").input("a\nb\nc\n").ok();
    let group = "a \"group\"\\\n} 1\nasof_forged{a=\"";
    cluster.asof("group seek --timeout 30s").arg(group).arg("t").arg("--to=earliest").ok();
    cluster.grpc(1).append(support::append_request("missing", 0, &["x"]));

    let lag = r#"asof_group_lag_records{group="a \"group\"\\\n} 1\nasof_forged{a=\"",topic="t"}"#;
    for (series, value) in [
        (lag, 3.0),
        (r#"asof_relay_lag_records{topic="t"}"#, 0.0),
        (r#"asof_refusals_total{reason="UNKNOWN_TOPIC"}"#, 1.0),
        ("asof_committed_records_total", 3.0),
        ("asof_frozen_partitions", 0.0),
        ("asof_under_replicated_partitions", 0.0),
    ] {
        wait_for_sum(&cluster, &all, series, value);
    }
    let series: BTreeMap<_, _> = all.iter().flat_map(|&id| scrape(&cluster, id)).collect();
    assert!(series["asof_sync_duration_seconds_count"] > 0.0);
    assert!(series["asof_disk_free_bytes"] <= series["asof_disk_size_bytes"]);

    let mut served: BTreeSet<_> = series.keys().map(|it| it.split('{').next().unwrap()).collect();
    // It has series only with TLS, where the tests of security read it.
    served.insert("asof_certificate_expiry_time_seconds");
    for file in ["deploy/monitoring/alerts.yaml", "deploy/monitoring/dashboard.json"] {
        let named = metric_names(&project_file(file));
        assert!(named.len() > 10, "{named:?}");
        named.iter().for_each(|name| assert!(served.contains(&**name), "{file} names {name}"));
    }
    let documented = metric_names(&project_file("docs/operations.md"));
    for name in served {
        let family = ["_bucket", "_count", "_sum"].iter().find_map(|end| name.strip_suffix(end));
        assert!(documented.contains(family.unwrap_or(name)), "{name} is not documented");
    }

    cluster.kill(&[3]);
    wait_for_sum(&cluster, &[1], r#"asof_peer_down{peer="3"}"#, 1.0);
    assert!(scrape(&cluster, 1)["asof_under_replicated_partitions"] >= 2.0);
    wait_for_sum(&cluster, &[1], "asof_frozen_partitions", 0.0);
    cluster.kill(&[2]);
    wait_for_sum(&cluster, &[1], "asof_metadata_frozen", 1.0);
    eventually("partitions freeze", || {
        let frozen = scrape(&cluster, 1)["asof_frozen_partitions"];
        if frozen >= 2.0 { Ok(()) } else { Err(frozen) }
    });
}

#[test]
fn bad_requests_get_errors_and_logs_can_be_json() {
    let mut cluster = TestCluster::planned(1);
    cluster.node_mut(1).spec.flags.push("--log-format=json".into());
    cluster.heal();
    let (status, body) = get(&cluster, 1, "/nothing/%3Cscript%3E");
    assert_eq!(status, 404);
    assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["error_code"], 404);

    let long_header = format!("GET /healthz HTTP/1.1\r\nx: {}", "x".repeat(40_000));
    for (request, status) in [
        ("DELETE /healthz HTTP/1.1\r\n\r\n", "405"),
        ("GET /healthz HTTP/1.1\r\ncontent-length: 999\r\n\r\n", "200"),
        ("GET /subjects HTTP/1.1\r\ncontent-length: 999999999\r\n\r\n", "413"),
        ("GET /subjects HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", "400"),
        ("\u{1}\u{2}\r\n\r\n", "400"),
        (&long_header[..32 << 10], "431"),
    ] {
        let mut socket = TcpStream::connect(&cluster.node(1).spec.http_listen).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(request.as_bytes()).unwrap();
        let mut line = [0; 12];
        socket.read_exact(&mut line).unwrap();
        assert_eq!(String::from_utf8_lossy(&line), format!("HTTP/1.1 {status}"), "{request:.60}");
    }
    assert_eq!(get(&cluster, 1, "/healthz").0, 200);

    cluster.stop(&[1]);
    let not_a_directory = tempfile::NamedTempFile::new_in(cluster.dir()).unwrap();
    let failed = asof("serve --log-format json --data").arg(not_a_directory.path()).run().exits(1);
    let log = cluster.node(1).log_tail(usize::MAX) + "\n" + &failed.stderr;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line["timestamp"].is_string() && line["message"].is_string()));
    assert!(lines.iter().any(|line| line["message"] == "node 1 stopped cleanly"), "{log}");
    assert_eq!(lines.last().unwrap()["level"], "ERROR");
}

#[test]
fn every_flag_of_serve_is_documented() {
    let page = project_file("docs/configuration.md");
    let help = asof("serve --help").ok();
    let starts = help.text().lines().filter_map(|line| line.trim_start().strip_prefix("--"));
    let flags: Vec<_> = starts.filter_map(|line| line.split([' ', '[']).next()).collect();
    assert!(flags.len() >= 15, "{flags:?}");
    for flag in &flags {
        assert!(page.contains(&format!("| `--{flag}`")), "--{flag} is not documented");
    }
    for row in page.lines().filter_map(|line| line.strip_prefix("| `--")) {
        assert!(flags.contains(&row.split('`').next().unwrap()), "no such flag: {row}");
    }
}

#[test]
fn the_settings_for_systemd_are_all_known() {
    let dir = scratch_dir();
    let config = dir.path().join("asof.toml");
    fs::write(&config, project_file("deploy/systemd/asof.toml")).unwrap();
    // The file is read whole before the id is looked for in it.
    asof("serve --id 9 --config").arg(config).run().exits(2).says("--id 9");
}
