//! An acknowledged record survives as long as one intact copy does.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use asof_proto::v1::{Reason, Refusal, read_request::Until};

use crate::{
    assert_everywhere, numbered,
    serve::refused,
    support::{Asof, TestCluster, asof, paths_under, scratch_dir, wait_until},
};

/// Where the first topic's first partition lives.
const PARTITION_DIR: &str = "groups/16-0";

/// Thirty batches of one record each: enough bytes for a segment to have an index.
fn history() -> Vec<String> {
    numbered(0..30).into_iter().map(|name| name + &".".repeat(10_000)).collect()
}

/// A cleanly stopped cluster. Its topic `t` holds [`history`] in partition 0, and nothing in 1.
fn stopped_cluster() -> TestCluster {
    let mut cluster = TestCluster::start(3);
    cluster.asof("topic create t --partitions 2 --timeout 30s").ok();
    let node = cluster.grpc(1);
    for value in history() {
        node.commit("t", 0, &[value]);
    }
    cluster.heal();
    cluster.stop(&[1, 2, 3]);
    cluster
}

/// The one file of a node, outside the other groups, whose name ends in `suffix`.
#[track_caller]
fn file_of(cluster: &TestCluster, id: u32, suffix: &str) -> PathBuf {
    let data = &cluster.node(id).spec.data;
    let places = [data.clone(), data.join(PARTITION_DIR)];
    let mut paths = paths_under(data);
    paths.retain(|path| places.iter().any(|place| path.parent() == Some(place)));
    let found = paths.iter().find(|path| path.to_str().unwrap().ends_with(suffix));
    found.unwrap_or_else(|| panic!("no {suffix} among {paths:?}")).clone()
}

fn flip_bit(path: &Path, position: usize) {
    let byte = fs::read(path).unwrap()[position] ^ 1;
    File::options().write(true).open(path).unwrap().write_all_at(&[byte], position as u64).unwrap();
}

/// Flips a bit of a record's value. Doing it again undoes it.
fn damage_record(cluster: &TestCluster, id: u32, offset: u64) {
    let (segment, name) = (file_of(cluster, id, ".seg"), numbered(offset..offset + 1).remove(0));
    let bytes = fs::read(&segment).unwrap();
    let start = bytes.windows(name.len()).position(|at| at == name.as_bytes()).unwrap();
    flip_bit(&segment, start + name.len());
}

fn inspect(cluster: &TestCluster, id: u32) -> Asof {
    asof("inspect --json").arg(&cluster.node(id).spec.data)
}

#[test]
fn different_blocks_damaged_on_all_three_replicas_lose_nothing() {
    let mut cluster = stopped_cluster();
    for (id, offset) in [(1, 3), (1, 29), (2, 0), (2, 15), (3, 15), (3, 28)] {
        damage_record(&cluster, id, offset);
    }
    cluster.heal();
    assert_everywhere(&cluster, &history());
    assert_eq!(cluster.grpc(1).commit("t", 0, &["after"]), 30);

    cluster.asof("status --verify --timeout 30s").ok();
    cluster.stop(&[1, 2, 3]);
    cluster.ids().into_iter().for_each(|id| drop(inspect(&cluster, id).ok()));
}

#[test]
fn the_same_record_damaged_on_all_three_is_an_error_and_never_skipped() {
    let mut cluster = stopped_cluster();
    cluster.ids().into_iter().for_each(|id| damage_record(&cluster, id, 15));
    cluster.launch(&[1, 2, 3]);

    for id in cluster.ids() {
        let (values, outcome) = cluster.grpc(id).values("t", 0, Until::UntilOffset(30));
        let refusal = Refusal::from_status(&outcome.unwrap_err()).unwrap();
        assert_eq!(refusal.reason(), Reason::Damaged, "{refusal}");
        assert!(values == history()[..15], "node {id} served {} records", values.len());
    }
    let consumed = cluster.asof("consume t --partition 0 --until 30 --timeout 30s").run();
    assert!(matches!(consumed.code, Some(1 | 3)), "{consumed:?}");
    assert!(consumed.says("damaged").lines() == history()[..15]);
    let verified = cluster.asof("status --verify --timeout 5s").run();
    assert!(matches!(verified.code, Some(1 | 3)), "{verified:?}");
    wait_until("status to show a repair that cannot end", || {
        let status = cluster.asof("status").run();
        status.text().lines().take(1).any(|it| it.contains("damaged") || it.contains("repairing"))
    });

    cluster.asof("produce t --partition 1 --timeout 30s").input("unaffected\n").ok();
    assert_eq!(cluster.grpc(2).history("t", 1), ["unaffected"]);

    // One intact copy is enough: flipping the bit back stands for a restore from a backup.
    cluster.stop(&[3]);
    damage_record(&cluster, 3, 15);
    cluster.heal();
    assert_everywhere(&cluster, &history());
}

#[test]
fn damage_on_all_three_that_stops_the_replay_is_an_error_too() {
    let mut cluster = stopped_cluster();
    for id in cluster.ids() {
        damage_record(&cluster, id, 15);
        let files = paths_under(&cluster.node(id).spec.data.join(PARTITION_DIR));
        let is_log =
            |path: &PathBuf| path.extension().is_some_and(|kind| kind == "seg" || kind == "idx");
        files
            .iter()
            .filter(|path| path.is_file() && !is_log(path))
            .for_each(|path| fs::remove_file(path).unwrap());
    }
    cluster.launch(&[1, 2, 3]);
    let consumed = cluster.asof("consume t --partition 0 --timeout 30s").run();
    assert!(consumed.says("damaged").lines() == history()[..15]);
}

/// Harms one of a node's files in each way in turn, and has `status --verify` mend it.
fn verify_mends(suffix: &str, missing_is_damage: bool) {
    let size = |path: &Path| fs::metadata(path).unwrap().len();
    let flip = |path: &Path| flip_bit(path, size(path) as usize / 2);
    let truncate = |path: &Path| {
        File::options().write(true).open(path).unwrap().set_len(size(path) / 2).unwrap()
    };
    let delete = |path: &Path| fs::remove_file(path).unwrap();
    let harms = [("flip", &flip as &dyn Fn(&Path)), ("truncate", &truncate), ("delete", &delete)];

    let mut cluster = stopped_cluster();
    for ((name, harm), id) in harms.into_iter().zip(1..) {
        let path = file_of(&cluster, id, suffix);
        harm(&path);
        if name != "delete" || missing_is_damage {
            let report = inspect(&cluster, id).run().exits(1).says("damaged").json().remove(0);
            let file = report["problems"][0]["file"].as_str().unwrap();
            assert!(path.ends_with(file), "{name}: {report}");
        }

        cluster.launch(&[1, 2, 3]);
        cluster.asof("status --verify --wait --timeout 30s").ok();
        cluster.stop(&[1, 2, 3]);
        let report = inspect(&cluster, id).ok().json().remove(0);
        assert_eq!(report["groups"][1]["records"], 30, "{name}: {report}");
    }
    cluster.heal();
    assert_everywhere(&cluster, &history());
}

#[test]
fn verify_mends_a_segment() {
    verify_mends(".seg", true);
}

#[test]
fn verify_mends_an_index() {
    verify_mends(".idx", true);
}

#[test]
fn verify_mends_a_checkpoint() {
    // A log that has no checkpoint is simply applied from its start.
    verify_mends("state-a", false);
}

#[test]
fn verify_mends_a_copy_of_the_manifest() {
    verify_mends("manifest-a", true);
}

#[test]
fn verify_mends_damage_under_a_running_node() {
    let mut cluster = stopped_cluster();
    cluster.heal();
    damage_record(&cluster, 2, 7);
    inspect(&cluster, 2).run().exits(1).says("asof status --verify");
    cluster.asof("status --verify --timeout 30s").ok();
    assert_eq!(cluster.grpc(1).status().unwrap().nodes[1].repaired, 1);

    // No clean stop gets the chance to tidy up.
    cluster.kill(&[2]);
    inspect(&cluster, 2).ok();
}

#[test]
fn a_directory_of_a_newer_format_is_refused_and_left_as_it_is() {
    let cluster = stopped_cluster();
    // In every format a manifest opens with a magic, a checksum of the rest, and the format.
    for copy in ["manifest-a", "manifest-b"].map(|name| file_of(&cluster, 1, name)) {
        let mut bytes = fs::read(&copy).unwrap();
        bytes[8..12].copy_from_slice(&99u32.to_le_bytes());
        let checksum = crc32c::crc32c(&bytes[8..]);
        bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
        fs::write(copy, bytes).unwrap();
    }
    let spec = &cluster.node(1).spec;
    let contents = || -> Vec<_> {
        paths_under(&spec.data).into_iter().map(|path| (fs::read(&path).ok(), path)).collect()
    };
    let before = contents();
    refused(spec).says("format 99");
    inspect(&cluster, 1).run().exits(1).says("format 99");
    assert!(contents() == before);
}

#[test]
fn inspect_creates_nothing_where_there_is_no_node() {
    let dir = scratch_dir();
    asof("inspect").arg(dir.path()).run().exits(1).says("not an Asof data directory");
    asof("inspect").arg(dir.path().join("missing")).run().exits(1).says("does not exist");
    assert_eq!(paths_under(dir.path()), [] as [&Path; 0]);
}
