//! The commands that are clients of a running cluster.
//!
//! Invariant: data goes to standard output, messages go to standard error, and
//! the exit status says what happened to the data.

mod access;
mod audit;
mod backup;
mod claim;
mod connection;
mod consume;
mod cut;
mod group;
mod import;
mod node;
mod offsets;
mod pipe;
mod produce;
mod record_json;
mod schema;
mod settle;
mod status;
mod topic;
mod why;

pub use connection::{Connection, Login};
pub use why::tree as lineage_tree;

use crate::failure::Failure;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the nodes, and the partitions that are frozen or need repair
    Status(status::Status),
    /// Create, list, describe, alter, trim and delete topics
    #[command(subcommand, after_help = topic::EXAMPLES)]
    Topic(topic::Topic),
    /// Write each line of a file or of standard input as a record
    Produce(produce::Produce),
    /// Print a topic's records
    Consume(consume::Consume),
    /// Run a program as a worker from one topic to another, exactly once
    Pipe(pipe::Pipe),
    /// List, describe, seek and delete consumer groups
    #[command(subcommand, after_help = group::EXAMPLES)]
    Group(group::Group),
    /// Show the decisions and inputs behind a record
    Why(why::Why),
    /// Create, list, describe and delete named positions across topics
    #[command(subcommand, after_help = cut::EXAMPLES)]
    Cut(cut::Cut),
    /// Register, check, get, list and delete schemas
    #[command(subcommand, after_help = schema::EXAMPLES)]
    Schema(schema::Schema),
    /// List, drain and remove nodes, and move replicas between them
    #[command(subcommand, after_help = node::EXAMPLES)]
    Node(node::Node),
    /// Show where each partition starts and ends
    Offsets(offsets::Offsets),
    /// Create and delete users, and set their passwords and quotas
    #[command(subcommand, after_help = access::user::EXAMPLES)]
    User(access::user::User),
    /// Say what each user may do
    #[command(subcommand, after_help = access::acl::EXAMPLES)]
    Acl(access::acl::Acl),
    /// Make one writer the only one that a partition takes records from
    #[command(subcommand, after_help = claim::EXAMPLES)]
    Claim(claim::Claim),
    /// Learn what became of writes whose outcome was unknown
    Settle(settle::Settle),
    /// Copy topics, groups and schemas to a directory
    Backup(backup::Backup),
    /// Put a backup into a cluster, at the same offsets
    Restore(backup::Restore),
    /// Move in from another system, at the same offsets
    #[command(subcommand, after_help = import::EXAMPLES)]
    Import(import::Import),
    /// Checkpoint an audit trail or another immutable topic, and verify it later
    #[command(subcommand, after_help = audit::EXAMPLES)]
    Audit(audit::Audit),
}

impl Command {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Status(status) => status.run().await,
            Self::Topic(topic) => topic.run().await,
            Self::Produce(produce) => produce.run().await,
            Self::Consume(consume) => consume.run().await,
            Self::Pipe(pipe) => pipe.run().await,
            Self::Group(group) => group.run().await,
            Self::Why(why) => why.run().await,
            Self::Cut(cut) => cut.run().await,
            Self::Schema(schema) => schema.run().await,
            Self::Node(node) => node.run().await,
            Self::Offsets(offsets) => offsets.run().await,
            Self::User(user) => user.run().await,
            Self::Acl(acl) => acl.run().await,
            Self::Claim(claim) => claim.run().await,
            Self::Settle(settle) => settle.run().await,
            Self::Backup(backup) => backup.run().await,
            Self::Restore(restore) => restore.run().await,
            Self::Import(import) => import.run().await,
            Self::Audit(audit) => audit.run().await,
        }
    }
}
