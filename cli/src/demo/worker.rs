//! The demo's last story: a worker dies with a window in its hands.
//!
//! Invariant: a worker is a real `asof pipe`, and ends with the story or with its nodes.

use std::{env, process::Stdio};

use anyhow::{Context, Result, ensure};
use asof_client::{Cause, Client, NewTopic, Offset, Outcome, Record, Stop, WhyLimits};
use futures_util::TryStreamExt;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

use super::stage::{NODES, Stage, act, check};
use crate::{commands::lineage_tree, output::plain, sandbox::PATIENCE};

const ORDERS: [&str; 6] = ["tea", "jam", "figs", "rye", "oats", "salt"];
/// The work of the first stage.
const SHOUT: &str = "tr a-z A-Z";
/// After the work on any window but the first, says so, and lingers for as long as its pipe lives.
const LINGER: &str =
    r#"[ "$ASOF_PIPE_OFFSET" = 0 ] || while echo unpublished >&2; do sleep 1; done"#;

pub async fn killed_and_explained(stage: &Stage) -> Result<()> {
    let client = stage.client(&NODES)?;
    for topic in ["orders", "labels", "parcels"] {
        client.create_topic(NewTopic::new(topic)).await?;
    }
    let producer = client.producer("orders").open().await?;
    for order in ORDERS {
        let outcome = producer.send(Record::new(order)).await.await;
        ensure!(matches!(outcome, Outcome::Committed { .. }), "an order ended as {outcome:?}");
    }

    act("commit 6 orders, and pipe them to labels, 2 at a time, and those to parcels");
    let mut doomed = pipe(stage, ["orders", "labels"], "ann", &format!("{SHOUT}; {LINGER}"))?;
    let mut said = BufReader::new(doomed.stderr.take().context("no pipe")?).lines();
    let lingers = async {
        while said.next_line().await?.context("the worker ended early")? != "unpublished" {}
        anyhow::Ok(())
    };
    timeout(PATIENCE, lingers).await.context("the worker did not reach its second window")??;
    act(format!(
        "kill -9 worker ann (pid {}) when it has made labels 2 and 3 but not decided; start bob",
        doomed.id().unwrap_or_default()
    ));
    doomed.kill().await?;
    finish(pipe(stage, ["orders", "labels"], "bob", SHOUT)?).await?;
    finish(pipe(stage, ["labels", "parcels"], "cyd", "sed 's/^/box of /'")?).await?;
    let expected = ORDERS.map(|order| format!("box of {}", order.to_uppercase()));
    check(values(&client, "parcels").await? == expected, "each order has one parcel, in order")?;

    act("asof why parcels/0@2");
    let steps = client.why("parcels", 0, Offset(2), WhyLimits::default()).await?;
    lineage_tree(&steps).iter().for_each(|line| act(format!("  {}", plain(line))));
    let told = steps.iter().map(|step| match &step.cause {
        Cause::Decided(_, by) => by.worker.clone(),
        Cause::Produced => step.span.as_ref().map(ToString::to_string).unwrap_or_default(),
        other => format!("{other:?}"),
    });
    check(
        told.eq(["cyd", "bob", "orders/0@2..4"]),
        "the parcel goes back to its order through bob's decision, and nothing of ann's attempt",
    )
}

/// Starts a worker in the group that is named after its output.
fn pipe(stage: &Stage, [input, output]: [&str; 2], name: &str, script: &str) -> Result<Child> {
    let mut command = Command::new(env::current_exe().context("cannot find this program")?);
    // What is meant for the user's own cluster, such as a login, does not fit this one.
    for (variable, _) in
        env::vars_os().filter(|(it, _)| it.as_encoded_bytes().starts_with(b"ASOF_"))
    {
        command.env_remove(variable);
    }
    command.args(["pipe", input, output, "--group", output, "--name", name, "--to-end"]);
    command.args(["--window", "2", "--lease", "1s", "--timeout", "30s"]);
    command.args(["--servers", &stage.sandbox.cluster.addresses().join(",")]);
    command.args(["--", "sh", "-c", script]).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    command.spawn().context("cannot start a worker")
}

async fn finish(worker: Child) -> Result<()> {
    let ended = timeout(PATIENCE, worker.wait_with_output()).await.context("a worker hangs")??;
    ensure!(ended.status.success(), "a worker failed: {}", String::from_utf8_lossy(&ended.stderr));
    Ok(())
}

async fn values(client: &Client, topic: &str) -> Result<Vec<String>> {
    let reader = client.reader(topic, 0).until(Stop::End).open().await?;
    let text =
        |value: Option<&[u8]>| String::from_utf8_lossy(value.unwrap_or_default()).into_owned();
    let records: Vec<_> = reader.try_collect().await?;
    Ok(records.iter().map(|record| text(record.value.as_deref())).collect())
}
