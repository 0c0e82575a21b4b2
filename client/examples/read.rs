//! Prints what the `produce` example wrote, up to each partition's current end.
//!
//! `cargo run -p asof-client --example read`

use asof_client::{Client, Error, Stop};
use futures_util::TryStreamExt;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let servers = std::env::var("ASOF_SERVERS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::new(servers.split(','))?;
    for partition in 0..client.describe_topic("orders").await?.topic.partitions {
        let mut reader = client.reader("orders", partition).until(Stop::End).open().await?;
        while let Some(record) = reader.try_next().await? {
            let value = record.value.unwrap_or_default();
            println!("{partition}/{}: {}", record.offset, value.escape_ascii());
        }
        println!("partition {partition} is complete as of offset {}", reader.position());
    }
    Ok(())
}
