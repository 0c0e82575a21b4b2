//! `asof user`. Invariant: a password comes from a file, standard input or a variable.

use std::{collections::BTreeMap, io, path::PathBuf};

use asof_client::Quota;
use serde_json::json;

use crate::{
    commands::Connection,
    failure::Failure,
    output::{Output, confirm, or_dash, print, say},
    secret,
};

pub const EXAMPLES: &str = "\
Examples:
  asof user create billing --new-password-file billing.txt
  asof acl allow billing --operation read --topic orders --group billing
  asof user quota billing --read 10MiB";

#[derive(clap::Subcommand)]
pub enum User {
    /// Create a user, which can do nothing until an ACL allows it
    #[command(after_help = "Example:\n  asof user create billing --new-password-file billing.txt")]
    Create(Password),
    /// Replace a user's password, which ends the connections that used the old one
    #[command(
        after_help = "Example:\n  asof user password billing --new-password-file - < new.txt"
    )]
    Password(Password),
    /// Delete a user, with the ACLs and the quota that name it
    #[command(after_help = "Example:\n  asof user delete billing --yes")]
    Delete {
        /// The user
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// List the users and their quotas
    #[command(after_help = "Example:\n  asof user list --json")]
    List {
        #[command(flatten)]
        connection: Connection,
    },
    /// Limit the bytes of records that a user moves each second, on each node
    #[command(after_help = "Example:\n  asof user quota '*' --write 5MiB --read none")]
    #[command(group = clap::ArgGroup::new("rate").required(true).multiple(true))]
    Quota {
        /// The user, or '*' for each user that has no limit of its own
        name: String,
        /// Bytes written a second, such as 500KiB or 10MB, or none
        #[arg(long, value_name = "RATE", value_parser = parse_rate, group = "rate")]
        write: Option<u64>,
        /// Bytes read a second, or none
        #[arg(long, value_name = "RATE", value_parser = parse_rate, group = "rate")]
        read: Option<u64>,
        #[command(flatten)]
        connection: Connection,
    },
}

#[derive(clap::Args)]
pub struct Password {
    /// The user
    name: String,
    /// A file that holds the password, or - for standard input [default: the variable ASOF_NEW_PASSWORD]
    #[arg(long, value_name = "FILE")]
    new_password_file: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

impl Password {
    fn read(&self) -> Result<String, Failure> {
        let file = self.new_password_file.as_deref();
        secret::password(file, "--new-password-file", "ASOF_NEW_PASSWORD").map_err(Failure::usage)
    }
}

/// Bytes a second, in which 0 is no limit.
fn parse_rate(text: &str) -> Result<u64, String> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: u64 = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "none" if digits.is_empty() => return Ok(0),
        "" | "b" => 1,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "kib" => 1 << 10,
        "mib" => 1 << 20,
        "gib" => 1 << 30,
        _ => 0,
    };
    let rate = digits.trim_end().parse().ok().and_then(|count| unit.checked_mul(count));
    rate.filter(|&rate| rate > 0).ok_or_else(|| {
        "give a whole number above 0 of B, KiB, MiB, GiB, KB, MB or GB, or none".into()
    })
}

fn done(connection: &Connection, name: &str, deed: &str) -> Result<(), Failure> {
    if connection.json {
        return print(|output| output.json(&json!({"name": name})));
    }
    say(format_args!("{deed} user {name}."));
    Ok(())
}

impl User {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Create(it) => {
                it.connection.client()?.create_user(&it.name, &it.read()?).await?;
                done(&it.connection, &it.name, "Created")
            }
            Self::Password(it) => {
                it.connection.client()?.change_password(&it.name, &it.read()?).await?;
                done(&it.connection, &it.name, "Changed the password of")
            }
            Self::Delete { name, yes, connection } => {
                let client = connection.client()?;
                if !client.list_users().await?.iter().any(|user| user.name == name) {
                    return Err(Failure::refused(format!("there is no user {name:?}")));
                }
                if !yes {
                    confirm(format_args!("Delete user {name} and its ACLs?"), "delete the user")?;
                }
                client.delete_user(&name).await?;
                done(&connection, &name, "Deleted")
            }
            Self::List { connection } => {
                let client = connection.client()?;
                let mut rows = BTreeMap::<String, (Vec<String>, Quota)>::new();
                for user in client.list_users().await? {
                    rows.entry(user.name).or_default().0 = user.mechanisms;
                }
                match client.list_quotas().await {
                    Ok(quotas) => quotas.into_iter().for_each(|quota| {
                        let row = rows.entry(quota.user.clone()).or_default();
                        row.1 = quota;
                    }),
                    Err(error) => say(format_args!("Quotas are not shown: {error}")),
                }
                print(|output| list(output, &rows, connection.json))
            }
            Self::Quota { name, write, read, connection } => {
                let mut quota = Quota::new(&name);
                (quota.write_bytes_per_second, quota.read_bytes_per_second) = (write, read);
                connection.client()?.set_quota(&quota).await?;
                done(&connection, &name, "Set the quota of")
            }
        }
    }
}

fn list(
    output: &mut Output,
    users: &BTreeMap<String, (Vec<String>, Quota)>,
    json: bool,
) -> io::Result<()> {
    if json {
        return users.iter().try_for_each(|(name, (mechanisms, quota))| {
            output.json(&json!({
                "name": name,
                "mechanisms": mechanisms,
                "write_bytes_per_second": quota.write_bytes_per_second,
                "read_bytes_per_second": quota.read_bytes_per_second,
            }))
        });
    }
    if users.is_empty() {
        say("There are no users. `asof user create NAME` makes one.");
        return Ok(());
    }
    let rows = users.iter().map(|(name, (mechanisms, quota))| {
        let mechanisms = if mechanisms.is_empty() { "-".into() } else { mechanisms.join(",") };
        let (write, read) = (quota.write_bytes_per_second, quota.read_bytes_per_second);
        [name.clone(), mechanisms, or_dash(write), or_dash(read)]
    });
    output.table(["USER", "MECHANISMS", "WRITE B/S", "READ B/S"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_has_a_unit_or_is_none() {
        let good = [("7", 7), ("2KiB", 2048), ("3 mb", 3_000_000), ("none", 0)];
        good.iter().for_each(|&(text, rate)| assert_eq!(parse_rate(text), Ok(rate)));
        for bad in ["", "0", "-1", "1.5MB", "MiB", "5Mbit", "9none", "99999999999GiB"] {
            assert!(parse_rate(bad).is_err(), "{bad}");
        }
    }
}
