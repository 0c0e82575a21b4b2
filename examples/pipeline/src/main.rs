//! A shop's orders pass through three stages, each with two workers, which are killed as they go.
//! `stages` has the workers. This starts and kills them, and checks what came out.

mod stages;

use std::{
    collections::BTreeMap,
    env,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use asof_client::{Client, Cut, NewTopic, Outcome, Producer, Record, StoredRecord};
use futures_util::{TryStreamExt, future::join_all};
use tokio::{
    process::{Child, Command},
    time::sleep,
};

use crate::stages::{Order, POSTAGE, Sum, keyed, parse};

const STAGES: [&str; 3] = ["bill", "charge", "ship"];
const TOPICS: [&str; 5] =
    ["shop.orders", "shop.invoices", "shop.payments", "shop.shipments", "shop.rejected"];
const PRICES: [(&str, u64); 3] = [("tea", 350), ("jam", 420), ("figs", 610)];
const ROUNDS: u64 = 12;
const ORDERS_PER_ROUND: u64 = 100;
const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<()> {
    let servers = env::var("ASOF_SERVERS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::builder(servers.split(',')).timeout(PATIENCE).build()?;
    match env::args().nth(1).as_deref() {
        None => run(&client).await,
        Some("bill") => stages::bill(&client).await,
        Some("charge") => stages::charge(&client).await,
        Some("ship") => stages::ship(&client).await,
        Some(_) => bail!("usage: asof-pipeline [{}]", STAGES.join("|")),
    }
}

async fn run(client: &Client) -> Result<()> {
    for topic in TOPICS {
        client.create_topic(NewTopic::new(topic).partitions(3)).await?;
    }
    client.create_topic(NewTopic::new("shop.prices")).await?;
    let prices = PRICES.map(|price| Ok(Record::new(serde_json::to_vec(&price)?)));
    send(&client.producer("shop.prices").open().await?, prices).await?;

    let mut workers = Vec::new();
    for stage in STAGES.into_iter().chain(STAGES) {
        workers.push((stage, start(stage)?));
    }
    let shop = client.producer("shop.orders").open().await?;
    for (round, victim) in (0..ROUNDS).zip((0..workers.len()).cycle()) {
        let shipped = count(client, "shop.shipments").await?;
        let ids = round * ORDERS_PER_ROUND..(round + 1) * ORDERS_PER_ROUND;
        send(&shop, ids.map(|id| keyed(id, &order(id)))).await?;
        until(async || Ok(count(client, "shop.shipments").await? > shipped)).await?;
        let (stage, worker) = &mut workers[victim];
        ensure!(worker.try_wait()?.is_none(), "a worker of the stage {stage} has failed");
        println!("kill -9 a worker of the stage {stage}, and start another");
        worker.kill().await?;
        *worker = start(stage)?;
        if round == ROUNDS / 2 {
            let (orders, done) =
                check(client, &client.create_cut("shop.busy", TOPICS).await?).await?;
            println!("a cut has {orders} orders and {done} outcomes, each with all that led to it");
            client.delete_cut("shop.busy").await?;
        }
    }

    let all = ROUNDS * ORDERS_PER_ROUND;
    let outcomes = async || {
        anyhow::Ok(count(client, "shop.shipments").await? + count(client, "shop.rejected").await?)
    };
    until(async || Ok(outcomes().await? >= all)).await?;
    let counts = check(client, &client.create_cut("shop.closed", TOPICS).await?).await?;
    client.delete_cut("shop.closed").await?;
    ensure!(counts == (all, all), "of {all} orders, the topics have {counts:?}");
    println!("Each of the {all} orders was shipped or rejected exactly once.");
    println!("Try: asof why shop.shipments/0@0");
    Ok(())
}

/// Now and then, something that the shop does not sell.
fn order(id: u64) -> Order {
    let item = if id % 97 == 96 { "caviar" } else { PRICES[id as usize % PRICES.len()].0 };
    Order { id, item: item.into(), quantity: 1 + id % 5 }
}

fn start(stage: &str) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    Ok(command.arg(stage).stdout(Stdio::null()).kill_on_drop(true).spawn()?)
}

async fn send(to: &Producer, records: impl IntoIterator<Item = Result<Record>>) -> Result<()> {
    let mut receipts = Vec::new();
    for record in records {
        receipts.push(to.send(record?).await);
    }
    for outcome in join_all(receipts).await {
        ensure!(matches!(outcome, Outcome::Committed { .. }), "a write ended as {outcome:?}");
    }
    Ok(())
}

async fn count(client: &Client, topic: &str) -> Result<u64> {
    Ok(client.offsets(topic).await?.iter().map(|partition| partition.end.0).sum())
}

async fn until(holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds().await? {
        ensure!(began.elapsed() < PATIENCE, "the pipeline has stalled");
        sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// A topic's records in a cut, by the order that they are about. None may be there twice.
async fn by_order(client: &Client, cut: &Cut, topic: &str) -> Result<BTreeMap<u64, StoredRecord>> {
    let mut records = BTreeMap::new();
    for partition in 0..cut.topics[topic].len() as u32 {
        let mut reader = client.reader(topic, partition).as_of(&cut.name).open().await?;
        while let Some(record) = reader.try_next().await? {
            let id = str::from_utf8(record.key.as_deref().unwrap_or_default())?.parse()?;
            ensure!(records.insert(id, record).is_none(), "{topic} has order {id} twice");
        }
    }
    Ok(records)
}

/// Checks that each record in a cut is right and has its input there. Counts orders and outcomes.
async fn check(client: &Client, cut: &Cut) -> Result<(u64, u64)> {
    let mut topics = BTreeMap::new();
    for topic in TOPICS {
        topics.insert(topic, by_order(client, cut, topic).await?);
    }
    let flows = TOPICS[..4].windows(2).map(|pair| (pair[0], pair[1]));
    for (input, output) in flows.chain([("shop.orders", "shop.rejected")]) {
        for id in topics[output].keys() {
            ensure!(topics[input].contains_key(id), "order {id} is in {output}, not in {input}");
        }
    }
    let due = |id| {
        let Order { item, quantity, .. } = order(id);
        PRICES.iter().find(|(name, _)| *name == item).map(|(_, cents)| cents * quantity + POSTAGE)
    };
    let (shipped, rejected) = (&topics["shop.shipments"], &topics["shop.rejected"]);
    for (&id, shipment) in shipped {
        ensure!(Some(parse::<Sum>(shipment)?.cents) == due(id), "order {id} has the wrong sum");
    }
    ensure!(rejected.keys().all(|&id| due(id).is_none()), "a good order was rejected");
    Ok((topics["shop.orders"].len() as u64, (shipped.len() + rejected.len()) as u64))
}
