//! The shapes of fault, their names, and what each needs of the machine.

use std::{fmt, str::FromStr};

/// What a shape needs beyond an ordinary user's rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Need {
    /// A packet filter between the nodes.
    Packets,
    /// A file system of its own under each node.
    Disks,
    /// A wall clock of its own for each node.
    Clocks,
}

macro_rules! shapes {
    ($($(#[$doc:meta])* $shape:ident $name:literal $need:expr;)*) => {
        /// A kind of fault.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Shape {
            $($(#[$doc])* $shape,)*
        }

        impl Shape {
            /// Every shape.
            pub const ALL: &[Self] = &[$(Self::$shape),*];

            /// Its name on the command line and in histories.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$shape => $name,)*
                }
            }

            /// What it needs of the machine.
            pub fn need(self) -> Option<Need> {
                match self {
                    $(Self::$shape => $need,)*
                }
            }
        }
    };
}

shapes! {
    /// Kills one node.
    KillOne "kill-one" None;
    /// Kills the leaders of one or two partitions.
    KillLeaders "kill-leaders" None;
    /// Kills the largest minority.
    KillMinority "kill-minority" None;
    /// Kills the smallest majority, sparing a leader.
    KillMajority "kill-majority" None;
    /// Kills every node.
    KillAll "kill-all" None;
    /// Pauses one node.
    PauseOne "pause-one" None;
    /// Pauses the leaders of one or two partitions.
    PauseLeaders "pause-leaders" None;
    /// Pauses the largest minority.
    PauseMinority "pause-minority" None;
    /// Pauses the smallest majority, sparing a leader.
    PauseMajority "pause-majority" None;
    /// Pauses every node.
    PauseAll "pause-all" None;
    /// Drops every client with its requests in flight.
    KillClient "kill-client" None;
    /// Stops each node cleanly and starts it again, in turn.
    RollingRestart "rolling-restart" None;
    /// Cuts one node off from its peers.
    IsolateNode "isolate-node" None;
    /// Cuts off the leaders of one or two partitions.
    IsolateLeaders "isolate-leaders" None;
    /// Cuts every link.
    IsolateAll "isolate-all" None;
    /// Splits a minority from the majority.
    Split "split" None;
    /// Leaves each node its two neighbours: five majorities, no two alike.
    Ring "ring" None;
    /// Cuts one link.
    OneLink "one-link" None;
    /// Cuts all links to one node, or all from it.
    OneWay "one-way" None;
    /// Delays every link.
    Delay "delay" None;
    /// Stalls and resets connections at random.
    Loss "loss" None;
    /// Cuts one of a leader's links for long, and counts elections.
    CalmOneLink "calm-one-link" None;
    /// Cuts one of a leader's links one way for long, and counts elections.
    CalmOneWay "calm-one-way" None;
    /// Flips one bit of one file.
    FlipBit "flip-bit" None;
    /// Cuts one file short.
    TruncateFile "truncate-file" None;
    /// Removes one file.
    RemoveFile "remove-file" None;
    /// Puts back what a block of one file held earlier.
    OldBlock "old-block" None;
    /// Copies a block over another.
    MisplacedBlock "misplaced-block" None;
    /// Empties one node's data directory.
    Wipe "wipe" None;
    /// Commits on A and B, wipes B, and leaves B and C, which must stay frozen.
    WipedMajority "wiped-majority" None;
    /// Moves every partition, and changes its number of replicas, again and again under faults.
    MoveReplicas "move-replicas" None;
    /// Drains a node under a fault, and takes it back.
    DrainNode "drain-node" None;
    /// Drains and removes a node, and adds an empty one under its id, each under a fault.
    ReplaceNode "replace-node" None;
    /// Drops the packets between a minority and the majority.
    PacketSplit "packet-split" Some(Need::Packets);
    /// Drops the packets to one node, or those from it.
    PacketOneWay "packet-one-way" Some(Need::Packets);
    /// Drops a share of all packets between nodes.
    PacketLoss "packet-loss" Some(Need::Packets);
    /// Cuts one node's power, losing what it had not synced.
    PowerOne "power-one" Some(Need::Disks);
    /// Cuts every node's power at once.
    PowerAll "power-all" Some(Need::Disks);
    /// Commits on A and B, cuts B's power, and leaves B and C, which must have the records.
    UnsyncedMajority "unsynced-majority" Some(Need::Disks);
    /// Fills the disk of one leader, or of every node.
    FullDisk "full-disk" Some(Need::Disks);
    /// Hangs a leader's disk until another node has replaced it.
    HungDisk "hung-disk" Some(Need::Disks);
    /// Moves wall clocks forward and back, by up to a day.
    ClockJump "clock-jump" Some(Need::Clocks);
}

impl Shape {
    /// Whether a cluster of this many nodes can have it.
    pub fn fits(self, nodes: u32) -> bool {
        !matches!(self, Self::Ring | Self::DrainNode | Self::ReplaceNode) || nodes >= 5
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.iter().copied().find(|shape| shape.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|shape| shape.name()).collect();
            format!("the shapes are {}", names.join(", "))
        })
    }
}
