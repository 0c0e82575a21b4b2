//! `asof acl`. Invariant: `remove` takes the words that `allow` or `deny` took, and removes
//! those ACLs and no others.

use std::{io, net::IpAddr};

use asof_client::{Operation, ResourceType};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use crate::{
    commands::Connection,
    failure::Failure,
    output::{Output, count, print, say},
};

pub const EXAMPLES: &str = "\
A denial wins, and what nothing allows is denied.

Examples:
  asof acl allow shop --operation write --topic orders
  asof acl allow billing --operation read --topic orders --group billing
  asof acl allow team-a --operation all --topic a. --group a. --prefix
  asof acl deny '*' --operation delete --topic '*'
  asof acl list";

#[derive(clap::Subcommand)]
pub enum Acl {
    /// Give a user rights
    #[command(after_help = "Example:\n  asof acl allow shop --operation write --topic orders")]
    Allow(Rights),
    /// Forbid a user something, whatever else allows it
    #[command(after_help = "Example:\n  asof acl deny '*' --operation delete --topic '*'")]
    Deny(Rights),
    /// Take back what `allow` or `deny` said
    #[command(after_help = "Example:\n  asof acl remove shop --operation write --topic orders")]
    Remove {
        /// Remove a denial, not a right
        #[arg(long)]
        deny: bool,
        #[command(flatten)]
        rights: Rights,
    },
    /// List the ACLs
    #[command(after_help = "Example:\n  asof acl list billing")]
    List {
        /// Only those that apply to this user
        name: Option<String>,
        #[command(flatten)]
        connection: Connection,
    },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("resource").required(true).multiple(true))]
pub struct Rights {
    /// The user, or '*' for every user
    name: String,
    /// What may be done. Read, write, delete and alter include describe
    #[arg(long, required = true, value_delimiter = ',', value_parser = operation_parser())]
    operation: Vec<Operation>,
    /// A topic, or '*' for all
    #[arg(long, value_name = "NAME", group = "resource")]
    topic: Vec<String>,
    /// A consumer group, or '*' for all
    #[arg(long, value_name = "NAME", group = "resource")]
    group: Vec<String>,
    /// A subject of the schema registry, or '*' for all
    #[arg(long, value_name = "NAME", group = "resource")]
    subject: Vec<String>,
    /// A Kafka producer's transactional id, or '*' for all
    #[arg(long, value_name = "NAME", group = "resource")]
    transactional_id: Vec<String>,
    /// The cluster itself. Whoever may alter it can give anyone any right
    #[arg(long, group = "resource")]
    cluster: bool,
    /// Take the names as prefixes
    #[arg(long)]
    prefix: bool,
    /// Only for clients at this address
    #[arg(long, value_name = "IP")]
    host: Option<IpAddr>,
    #[command(flatten)]
    connection: Connection,
}

fn operation_parser() -> impl TypedValueParser<Value = Operation> {
    const NAMES: [&str; 11] = [
        "read",
        "write",
        "create",
        "delete",
        "alter",
        "describe",
        "describe-configs",
        "alter-configs",
        "idempotent-write",
        "cluster-action",
        "all",
    ];
    PossibleValuesParser::new(NAMES).try_map(|name| name.parse::<Operation>())
}

impl Rights {
    /// One for each operation on each resource.
    fn acls(&self, deny: bool) -> Result<Vec<asof_client::Acl>, Failure> {
        let cluster = Vec::from_iter(self.cluster.then(String::new));
        let mut acls = Vec::new();
        for (kind, names) in [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::Subject, &self.subject),
            (ResourceType::TransactionalId, &self.transactional_id),
            (ResourceType::Cluster, &cluster),
        ] {
            for name in names {
                // A denial that matched nothing would be found out too late.
                let is_lone_star = name == "*" && !self.prefix;
                if kind == ResourceType::Topic && name.contains('*') && !is_lone_star {
                    let advice = "'*' works only alone; for the start of a name, use --prefix";
                    return Err(Failure::usage(format!("no topic is called {name:?}: {advice}")));
                }
                acls.extend(self.operation.iter().map(|&operation| {
                    let mut acl = asof_client::Acl::allow(&self.name, operation, kind, name);
                    (acl.deny, acl.host) = (deny, self.host.map(|host| host.to_string()));
                    acl.prefix(self.prefix && kind != ResourceType::Cluster)
                }));
            }
        }
        Ok(acls)
    }

    async fn add(self, deny: bool) -> Result<(), Failure> {
        let (client, acls, name) = (self.connection.client()?, self.acls(deny)?, &self.name);
        client.create_acls(&acls).await?;
        let users = client.list_users().await;
        if name != "*" && users.is_ok_and(|users| users.iter().all(|user| user.name != *name)) {
            say(format_args!("There is no user {name} yet. `asof user create` makes one."));
        }
        self.report("Added", &acls)
    }

    fn report(&self, deed: &str, acls: &[asof_client::Acl]) -> Result<(), Failure> {
        if self.connection.json {
            return print(|output| list(output, acls, true));
        }
        say(format_args!("{deed} {}.", count(acls.len() as u64, "ACL")));
        Ok(())
    }
}

impl Acl {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Allow(rights) => rights.add(false).await,
            Self::Deny(rights) => rights.add(true).await,
            Self::Remove { deny, rights } => {
                let deleted = rights.connection.client()?.delete_acls(&rights.acls(deny)?).await?;
                if deleted.is_empty() {
                    let message = "there is no such ACL; `asof acl list` shows those there are";
                    return Err(Failure::other(message));
                }
                rights.report("Removed", &deleted)
            }
            Self::List { name, connection } => {
                let mut acls = connection.client()?.list_acls().await?;
                acls.retain(|acl| acl.user == "*" || name.as_ref().is_none_or(|n| *n == acl.user));
                print(|output| list(output, &acls, connection.json))
            }
        }
    }
}

fn list(output: &mut Output, acls: &[asof_client::Acl], json: bool) -> io::Result<()> {
    let effect = |acl: &asof_client::Acl| if acl.deny { "deny" } else { "allow" };
    if json {
        return acls.iter().try_for_each(|acl| {
            output.json(&json!({
                "user": acl.user,
                "effect": effect(acl),
                "operation": acl.operation.to_string(),
                "resource": acl.resource_type.to_string(),
                "name": Some(&acl.name).filter(|name| !name.is_empty()),
                "prefix": acl.prefix,
                "host": acl.host,
            }))
        });
    }
    if acls.is_empty() {
        say("There are no ACLs. `asof acl allow` adds one.");
        return Ok(());
    }
    let rows = acls.iter().map(|acl| {
        let name = if acl.prefix { format!("{} (prefix)", acl.name) } else { acl.name.clone() };
        let host = acl.host.as_deref().unwrap_or("*").to_owned();
        let (operation, resource) = (acl.operation.to_string(), acl.resource_type.to_string());
        [acl.user.clone(), effect(acl).into(), operation, resource, name, host]
    });
    output.table(["USER", "EFFECT", "OPERATION", "RESOURCE", "NAME", "HOST"], rows)
}
