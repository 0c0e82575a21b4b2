//! The manual's Rust, compiled and run.
//!
//! Invariant: each block of Rust in the manual stands in this file, but for spaces and the address.

use std::{error::Error, sync::OnceLock};

use asof_client::{Client, Record, Stop};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use tracing::Instrument;

use crate::support::{TestCluster, block_on};

type Done<T = ()> = Result<T, Box<dyn Error>>;

static ADDRESS: OnceLock<String> = OnceLock::new();

pub fn check(block: &str) -> Result<(), String> {
    let squeezed = |code: &str| code.split_whitespace().collect::<String>();
    let block = squeezed(block).replace("\"127.0.0.1:7400\"", "super::address()");
    let is_here = squeezed(include_str!("rust.rs")).contains(&block);
    if is_here { Ok(()) } else { Err("this code is not in cli/tests/docs/rust.rs".into()) }
}

fn address() -> &'static str {
    ADDRESS.get().unwrap()
}

#[rustfmt::skip]
mod readme {
    use asof_client::{Client, Error, Outcome, Record};

    #[tokio::main]
    async fn main() -> Result<(), Error> {
        let client = Client::new([super::address()])?;
        let producer = client.producer("events").open().await?;
        let receipt = producer.send(Record::new("paid").key("order-17")).await;
        match receipt.await {
            Outcome::Committed { offset, .. } => println!("at offset {offset}"),
            Outcome::Refused(refusal) => println!("not written: {refusal}"),
            Outcome::Unknown(token) => println!("settled as {:?}", client.settle(&token).await?),
        }
        Ok(())
    }

    pub fn run() {
        main().unwrap();
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    customer: String,
}

async fn publish(client: &Client, order: Order) -> Done {
    let bus = client.publisher();
    bus.publish("orders", &order).await?;
    bus.publish_with_key("orders", &order.customer, &order).await?;
    Ok(())
}

async fn trace(client: &Client) -> Done<usize> {
    let mut reader = client.reader("orders", 0).until(Stop::End).open().await?;
    let mut handled = 0;
    let mut handle = async |_: &asof_client::StoredRecord| handled += 1;
    while let Some(record) = reader.try_next().await? {
        handle(&record).instrument(record.span()).await; // a child of the span that sent it
    }
    Ok(handled)
}

async fn work(client: &Client) -> Done {
    let mut worker = client.worker("shouting", ["words"]).open().await?;
    while let Some(mut window) = worker.next().await? {
        for record in window.records().iter() {
            let word = record.value.as_deref().unwrap_or_default();
            window.emit("shouts", Record::new(word.to_ascii_uppercase()));
        }
        window.decide().await?;
    }
    Ok(())
}

async fn encode(client: &Client, order: Order) -> Done<Order> {
    let producer = client.producer("encoded").open().await?;

    let encoder = client.encoder("orders-value", None).await?;
    producer.send(Record::new(encoder.encode(&order)?)).await;

    let value = first_value(client, "encoded").await?;

    let mut decoder = client.decoder();
    let order: Order = decoder.decode(&value).await?;
    Ok(order)
}

async fn first_value(client: &Client, topic: &str) -> Done<Vec<u8>> {
    let record = client.reader(topic, 0).open().await?.try_next().await?;
    Ok(record.and_then(|record| record.value).ok_or("no value")?.to_vec())
}

#[test]
fn the_code_does_what_its_page_says() {
    let cluster = TestCluster::start(1);
    ADDRESS.set(cluster.addresses().remove(0)).unwrap();
    for topic in ["events", "orders", "words", "shouts", "encoded"] {
        cluster.asof(&format!("topic create {topic}")).ok();
    }
    cluster.asof("produce words").input("hello\n").ok();
    let avro = r#"{"type":"record","name":"Order","fields":[{"name":"customer","type":"string"}]}"#;
    cluster.asof("schema register orders-value -").input(avro).ok();

    readme::run();
    assert_eq!(cluster.asof("consume events --to-end").ok().text(), "paid\n");

    let order = || Order { customer: "ada".into() };
    block_on(async {
        let client = Client::new([address()]).unwrap();
        publish(&client, order()).await.unwrap();
        assert_eq!(trace(&client).await.unwrap(), 2);
        assert_eq!(encode(&client, order()).await.unwrap(), order());
        tokio::select! {
            ended = work(&client) => panic!("the worker ended: {ended:?}"),
            shout = first_value(&client, "shouts") => assert_eq!(shout.unwrap(), b"HELLO"),
        }
    });
    let entries = cluster.asof("consume asof.audit --count 2").ok().json();
    assert_eq!(entries[1]["payload"]["customer"], "ada");
}
