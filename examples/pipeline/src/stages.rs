//! The three stages. None of them does anything about crashes, retries or other workers.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use asof_client::{Client, Record, Stop, StoredRecord, Worker};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub id: u64,
    pub item: String,
    pub quantity: u64,
}

/// An invoice, a payment or a shipment.
#[derive(Serialize, Deserialize)]
pub struct Sum {
    pub order: u64,
    pub cents: u64,
}

pub fn parse<T: DeserializeOwned>(record: &StoredRecord) -> Result<T> {
    Ok(serde_json::from_slice(record.value.as_deref().unwrap_or_default())?)
}

pub fn keyed(key: u64, value: &impl Serialize) -> Result<Record> {
    Ok(Record::new(serde_json::to_vec(value)?).key(key.to_string()))
}

async fn open(client: &Client, group: &str, topic: &str) -> Result<Worker> {
    let worker = client.worker(group, [topic]).max_records(20);
    Ok(worker.lease(Duration::from_secs(1)).open().await?)
}

/// Prices orders. It says which prices it knew, and gives up on an order that it cannot price.
pub async fn bill(client: &Client) -> Result<()> {
    let mut reader = client.reader("shop.prices", 0).until(Stop::End).open().await?;
    let mut prices = BTreeMap::<String, u64>::new();
    while let Some(record) = reader.try_next().await? {
        prices.extend([parse(&record)?]);
    }
    let invoice = |record: &StoredRecord| {
        let Order { id, item, quantity } = parse(record)?;
        let price = prices.get(&item).with_context(|| format!("{item} has no price"))?;
        keyed(id, &Sum { order: id, cents: price.saturating_mul(quantity) })
    };

    let mut worker = open(client, "billing", "shop.orders").await?;
    while let Some(mut window) = worker.next().await? {
        let invoices: Vec<_> = window.records().iter().map(invoice).collect();
        // As far as the first bad order, or that one alone. The rest is offered again.
        let good = invoices.iter().take_while(|invoice| invoice.is_ok()).count();
        let mut first = window.split_first(good.max(1));
        let window = first.as_mut().unwrap_or(&mut window);
        window.relied_on("shop.prices", 0, reader.start()..reader.position());
        if let Some(Err(why)) = invoices.first() {
            window.give_up(why.to_string(), Some("shop.rejected")).await?;
        } else {
            invoices
                .into_iter()
                .take(good)
                .flatten()
                .for_each(|it| window.emit("shop.invoices", it));
            window.decide().await?;
        }
    }
    Ok(())
}

/// Adds the postage.
pub async fn charge(client: &Client) -> Result<()> {
    let mut worker = open(client, "charging", "shop.invoices").await?;
    while let Some(mut window) = worker.next().await? {
        for record in window.records().iter() {
            let Sum { order, cents } = parse(record)?;
            window.emit("shop.payments", keyed(order, &Sum { order, cents: cents + POSTAGE })?);
        }
        window.decide().await?;
    }
    Ok(())
}

pub const POSTAGE: u64 = 490;

/// Ships whatever has been paid.
pub async fn ship(client: &Client) -> Result<()> {
    let mut worker = open(client, "shipping", "shop.payments").await?;
    while let Some(mut window) = worker.next().await? {
        for record in window.records().iter() {
            let paid: Sum = parse(record)?;
            window.emit("shop.shipments", keyed(paid.order, &paid)?);
        }
        window.decide().await?;
    }
    Ok(())
}
