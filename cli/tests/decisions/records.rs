//! What is kept of a decision, and how it is found again.

use asof_client::{DecisionId, DecisionKind, Error, Offset, Reason, Record, Span, Verdict};
use asof_proto::v1::{self, DecideRequest, GiveUp};
use prost::Message;
use serde_json::json;

use crate::{
    client, decision, delivered, history, output, patiently, run, stage,
    support::{TestCluster, block_on, eventually},
    taking, wait_for_archive,
};

/// Each run of a first partition's offsets: its start, its decision, and whether that is hearsay.
fn origins(cluster: &TestCluster, topic: &str, end: u64) -> Vec<(u64, Option<DecisionId>, bool)> {
    let span = Span::new(topic, 0, Offset(0)..Offset(end));
    let origins = block_on(client(cluster).origins(&span)).unwrap();
    origins.iter().map(|origin| (origin.start.0, origin.decision, origin.unverified)).collect()
}

pub fn a_decision_says_what_it_read_and_where_its_outputs_went(cluster: &TestCluster) {
    stage(cluster, "told", &["a", "b"]);
    run(cluster, "topic create wide --partitions 4");
    cluster.grpc(1).commit("told-out", 0, &["earlier"]);
    let client = client(cluster);
    let verdict = block_on(async {
        let mut worker = client.worker("told", ["told"]).name("ann").open().await?;
        let mut window = worker.next().await?.unwrap();
        window.relied_on("told-out", 0, Offset(0)..Offset(1));
        window.emit("told-out", Record::new("A").header("asof.decision", "0.0").header("h", "1"));
        window.emit("wide", Record::new("by key").key("k"));
        window.emit("told-out", Record::new("B"));
        window.decide().await
    });
    let Ok(Verdict::Decided(id)) = verdict else { panic!("{verdict:?}") };
    block_on(client.await_delivery()).unwrap();
    let told = block_on(client.decision(id)).unwrap();
    assert_eq!((told.id, told.kind), (id, DecisionKind::Processed));
    assert_eq!([&told.group, &told.worker, &told.principal], ["told", "ann", "anonymous"]);
    assert_eq!(
        [&told.window, &told.reads[0]].map(Span::to_string),
        ["told/0@0..2", "told-out/0@0"]
    );
    let placed = told.outputs.iter().map(|it| (&*it.topic, it.partition, it.count, it.offset));
    let by_key = asof_client::partition_for_key(b"k", 4);
    assert_eq!(
        placed.collect::<Vec<_>>(),
        [("told-out", 0, 2, Some(Offset(1))), ("wide", by_key, 1, Some(Offset(0)))]
    );
    assert_eq!(
        run(cluster, "consume told-out --to-end --json").json()[1]["headers"],
        json!([{"key": "h", "value": "1"}, {"key": "asof.decision", "value": id.to_string()}])
    );

    wait_for_archive(cluster, "told");
    let (topic, until) = ("asof.decisions".into(), v1::read_request::Until::UntilEnd(true));
    let read = v1::ReadRequest { topic, partition: id.shard, until: Some(until), ..<_>::default() };
    let archived = cluster.grpc(1).read(read).0.remove(id.number as usize);
    assert_eq!(v1::Decision::decode(archived.value.unwrap()).unwrap().id, Some(id.into()));
    assert_eq!(history(cluster, "told"), [told]);
    for unmade in [DecisionId { number: u64::MAX, ..id }, DecisionId { shard: u32::MAX, ..id }] {
        let refused = block_on(client.decision(unmade)).unwrap_err();
        assert_eq!(refused.to_string(), format!("there is no decision {unmade}"));
    }
}

pub fn giving_up_copies_the_window_to_the_dead_letter_topic(cluster: &TestCluster) {
    stage(cluster, "dead", &["poison", "venom"]);
    let grpc = cluster.grpc(1);
    let give_up = GiveUp { reason: "toxic".into(), dead_letter_topic: "dead-out".into() };
    let request = decision(&grpc.take(&taking("dead", "w")), Vec::new());
    let id = grpc.decide(&DecideRequest { give_up: Some(give_up), ..request }).unwrap();
    assert_eq!(delivered(cluster, "dead-out"), ["poison", "venom"]);
    let [told] = &history(cluster, "dead")[..] else { panic!("not one decision") };
    assert_eq!((told.kind, &*told.reason), (DecisionKind::GaveUp, "toxic"));
    assert!(told.outputs[0].dead_letter);
    assert_eq!(origins(cluster, "dead-out", 2), [(0, Some(id.into()), false)]);
}

pub fn outputs_are_mirrored_where_that_is_required(cluster: &TestCluster) {
    stage(cluster, "seen", &["1"]);
    let pipe = "pipe seen seen-out --group seen --to-end -- cat";
    run(cluster, pipe);
    run(cluster, "topic alter seen-out --set audit.required=true --set audit.topic=trail");
    cluster.grpc(1).commit("seen", 0, &["2", "3"]);
    run(cluster, pipe);
    let entries = run(cluster, "consume trail --count 2").json();
    let mirrored = entries.iter().map(|entry| json!([entry["offset"], entry["payload"]]));
    assert_eq!(mirrored.collect::<Vec<_>>(), [json!([1, 2]), json!([2, 3])]);
}

pub fn a_producer_cannot_forge_an_origin(cluster: &TestCluster) {
    stage(cluster, "forged", &["a"]);
    let grpc = cluster.grpc(1);
    let request = decision(&grpc.take(&taking("forged", "w")), vec![output("forged-out", "A")]);
    let id = DecisionId::from(grpc.decide(&request).unwrap());
    delivered(cluster, "forged-out");
    let claims = [id.to_string(), "0.999999".into(), "77.0".into(), "rubbish".into()];
    let forgeries = claims.map(|claim| {
        json!({"value": "A", "headers": [{"key": "asof.decision", "value": claim}]}).to_string()
    });
    patiently(cluster, "produce forged-out --format records").input(forgeries.join("\n")).ok();
    assert_eq!(origins(cluster, "forged-out", 5), [(0, Some(id), false), (1, None, false)]);
}

pub fn only_the_cluster_writes_the_archive_and_its_owner_may_trim_it(cluster: &TestCluster) {
    stage(cluster, "kept", &["a", "b"]);
    run(cluster, "pipe kept kept-out --group kept --to-end --window 1 -- cat");
    for command in [
        "produce asof.decisions",
        "topic delete asof.decisions --yes",
        "topic alter asof.decisions --partitions 7",
        "topic alter asof.decisions --set cleanup.policy=compact",
        "topic alter kept --set audit.topic=asof.decisions",
    ] {
        patiently(cluster, command).input("x\n").run().exits(3).says("asof.decisions");
    }
    run(cluster, "topic alter asof.decisions --set retention.ms=86400000");

    let ids: Vec<_> = history(cluster, "kept").iter().map(|decision| decision.id).collect();
    wait_for_archive(cluster, "kept");
    let DecisionId { shard, number } = ids[1];
    run(cluster, &format!("topic trim asof.decisions --partition {shard} --before {number} --yes"));
    let client = client(cluster);
    let gone =
        eventually("the shard lets go", || block_on(client.decision(ids[0])).err().ok_or(()));
    let Error::Refused(gone) = gone else { panic!("{gone}") };
    assert_eq!((gone.reason, gone.start), (Reason::OutOfRange, Some(Offset(number))));
    assert_eq!(block_on(client.decisions("kept", 0)).unwrap().removed_before, Some(number));
    assert_eq!(
        origins(cluster, "kept-out", 2),
        [(0, Some(ids[0]), true), (1, Some(ids[1]), false)]
    );
}

pub fn a_restored_group_goes_on_where_it_was(cluster: &TestCluster) {
    stage(cluster, "saved", &["a"]);
    let pipe = "pipe saved saved-out --group saved --to-end -- cat";
    run(cluster, pipe);
    let (dir, other) = (cluster.dir().join("backup"), TestCluster::start(1));
    patiently(cluster, "backup").arg(&dir).ok();
    patiently(&other, "restore").arg(&dir).ok();
    patiently(&other, "topic create asof.decisions").run().exits(3).says("only the cluster");
    other.grpc(1).commit("saved", 0, &["b"]);
    run(&other, pipe);
    assert_eq!(delivered(&other, "saved-out"), ["a", "b"]);
    let second = history(&other, "saved")[0].id;
    assert_eq!(origins(&other, "saved-out", 2), [(0, None, false), (1, Some(second), false)]);
}

pub fn outputs_have_the_kind_of_time_that_their_topic_gives(cluster: &TestCluster) {
    stage(cluster, "timed", &["a"]);
    run(cluster, "topic create timed-log --set message.timestamp.type=LogAppendTime");
    let grpc = cluster.grpc(1);
    let window = grpc.take(&taking("timed", "ann"));
    let outputs = vec![output("timed-out", "A"), output("timed-log", "A")];
    grpc.decide(&decision(&window, outputs)).unwrap();
    for (topic, has_append_time) in [("timed-out", false), ("timed-log", true)] {
        assert_eq!(delivered(cluster, topic), ["A"]);
        let until = Some(v1::read_request::Until::UntilEnd(true));
        let read = v1::ReadRequest { topic: topic.into(), until, raw: true, ..<_>::default() };
        let batches = block_on(async {
            let (mut stream, mut all) = (grpc.log().read(read).await?.into_inner(), Vec::new());
            while let Some(response) = stream.message().await? {
                all.extend(response.batches);
            }
            Ok::<_, tonic::Status>(all)
        });
        let batch = asof_proto::batch::Batch::parse(batches.unwrap().remove(0)).unwrap();
        assert_eq!(batch.append_time().is_some(), has_append_time, "{topic}");
    }
}
