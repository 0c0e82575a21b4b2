//! Writes a thousand records and accounts for every one.
//!
//! Start `asof dev`, then `cargo run -p asof-client --example produce`.

use asof_client::{Client, Compression, Error, NewTopic, Outcome, Reason, Record, Settlement};

#[tokio::main]
async fn main() -> Result<(), Error> {
    let servers = std::env::var("ASOF_SERVERS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::new(servers.split(','))?;
    match client.create_topic(NewTopic::new("orders").partitions(3)).await {
        Err(error) if error.reason() != Some(Reason::TopicExists) => return Err(error),
        _ => {}
    }

    let producer = client.producer("orders").compression(Compression::Lz4).open().await?;
    let mut receipts = Vec::new();
    for order in 0..1000 {
        let record = Record::new(format!("order {order}")).key(format!("customer-{}", order % 10));
        receipts.push(producer.send(record).await);
    }

    let mut committed = 0;
    for (order, receipt) in receipts.into_iter().enumerate() {
        match receipt.await {
            Outcome::Committed { .. } => committed += 1,
            Outcome::Refused(refusal) => println!("order {order} is not written: {refusal}"),
            Outcome::Unknown(token) => match client.settle(&token).await {
                Ok(Settlement::Committed(_)) => committed += 1,
                Ok(Settlement::Sealed) => println!("order {order} is not written"),
                Ok(Settlement::TooLate) => println!("order {order}: only the log can tell"),
                Err(error) => println!("order {order}: settle {token} later ({error})"),
            },
        }
    }
    println!("{committed} orders are committed");
    Ok(())
}
