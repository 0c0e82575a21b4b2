//! The steps that faults are made of. Nodes are numbered from 1.

use super::Order;

/// From one node to another.
pub type Link = (u32, u32);

/// How a link is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Bytes going that way wait, on every connection, and arrive late after healing.
    Stall,
    /// Connections that the first node opens to the second are closed at once.
    Refuse,
    /// Packets going that way are dropped.
    Packets,
}

/// What happens to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// One bit changes.
    FlipBit,
    /// It loses its tail.
    Truncate,
    /// It goes.
    Remove,
    /// A block returns to what it held at [`Action::RememberFiles`].
    OldBlock,
    /// A block is overwritten by another.
    MisplacedBlock,
}

/// The kinds of file in a data directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// A partition's entries.
    Segment,
    /// A segment's index.
    Index,
    /// A group's saved state.
    Checkpoint,
    /// The node's journal.
    Journal,
    /// A copy of the node's manifest.
    Manifest,
}

impl FileKind {
    /// Every kind.
    pub const ALL: [Self; 5] =
        [Self::Segment, Self::Index, Self::Checkpoint, Self::Journal, Self::Manifest];
}

/// One step of a fault. It has taken full effect when the next begins.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Ends these nodes without warning. What they wrote stays.
    Kill(Vec<u32>),
    /// Has this node shut down cleanly.
    Stop(u32),
    /// Ends these nodes, and loses what they had not synced.
    CutPower(Vec<u32>),
    /// Starts these nodes again.
    Start(Vec<u32>),
    /// Suspends these nodes.
    Pause(Vec<u32>),
    /// Lets them go on.
    Resume(Vec<u32>),
    /// Drops every client, and starts new ones.
    KillClients,
    /// Cuts these links.
    Cut(Cut, Vec<Link>),
    /// Delays every link by this many milliseconds.
    Delay(u64),
    /// Makes every link stall and reset at random, from this seed.
    Disrupt(u64),
    /// Drops this percentage of the packets between nodes.
    DropPackets(u32),
    /// Undoes everything done to links.
    HealNetwork,
    /// Notes what this node's files hold now.
    RememberFiles(u32),
    /// Damages one file of a node that is not running.
    Damage {
        /// Whose.
        node: u32,
        /// How.
        damage: Damage,
        /// The kind of file to prefer.
        kind: FileKind,
        /// Decides which file, and where in it.
        seed: u64,
    },
    /// Empties the data directory of a node that is not running.
    Wipe(u32),
    /// Leaves these nodes too little free space to take writes.
    FillDisks(Vec<u32>),
    /// Gives the space back.
    FreeDisks(Vec<u32>),
    /// Makes this node's writes and syncs wait.
    HangDisk(u32),
    /// Lets them finish.
    ThawDisk(u32),
    /// Sets a node's wall clock this many seconds from the true time.
    SetClock(u32, i64),
    /// Gives this node an operator's order.
    Order(u32, Order),
    /// Demands that, as this node sees it, every move ends.
    ExpectSettled(u32),
    /// Lets this many milliseconds pass.
    Hold(u64),
    /// Demands a new commit in every partition that surely has a quorum.
    ExpectCommits,
    /// Lets this many milliseconds pass, and demands that leaders hardly change in them.
    ExpectCalm(u64),
    /// Demands that the other nodes see a new leader wherever this node led.
    ExpectReplaced(u32),
    /// Demands that every replica becomes current.
    ExpectHealth,
    /// Has every node check its files, and demands that all damage is repaired.
    ExpectRepair,
}
