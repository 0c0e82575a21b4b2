//! Handles what the `produce` example writes, as one of any number of workers. Start several:
//! they share the partitions, and one that is restarted goes on where the group left off.
//!
//! `cargo run -p asof-client --example group`

use asof_client::{Client, Error, Event, Reason};

#[tokio::main]
async fn main() -> Result<(), Error> {
    let servers = std::env::var("ASOF_SERVERS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::new(servers.split(','))?;
    let mut consumer = client.consumer("billing", ["orders"]).open().await?;
    while let Some(event) = consumer.next().await? {
        match event {
            Event::Assigned(partitions) => println!("reading {partitions:?}"),
            Event::Record(record) => {
                let value = record.value.unwrap_or_default();
                println!("{}/{}: {}", record.partition, record.offset, value.escape_ascii());
                if record.offset.plus(1) < record.as_of {
                    // More is waiting, and one commit will cover it all.
                    continue;
                }
            }
            _ => {}
        }
        match consumer.commit().await {
            Err(error) if error.reason() == Some(Reason::Rebalanced) => {
                println!("too late: {error}")
            }
            Err(error @ asof_client::Error::Unknown(_)) => println!("may be read again: {error}"),
            outcome => outcome?,
        }
    }
    consumer.close().await
}
