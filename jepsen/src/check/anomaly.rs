//! The names of what can go wrong, and of the promises that each breaks.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Evidence;

/// A kind of finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Anomaly {
    /// A node exited or panicked, and no fault explains it.
    Crash,
    /// One offset was seen with two values.
    InconsistentOffsets,
    /// One value was seen at two offsets.
    Duplicate,
    /// An acknowledged value was never read, though the log was read that far.
    LostWrite,
    /// A replica's final read stops short of a record that was acknowledged or read.
    Unseen,
    /// A value was read whose write was refused or sealed.
    AbortedRead,
    /// A write sent and given up while its partition had no quorum is in the log.
    Ghost,
    /// A partition without a quorum reported an exact end, or one with full disks took writes.
    NotFrozen,
    /// A record was read that nobody sent to that partition in those bytes.
    AlteredRecord,
    /// A reader passed over a record.
    PollSkip,
    /// A reader went back, or repeated a record.
    BackwardPoll,
    /// A producer's later write landed before its earlier one.
    BackwardSend,
    /// An end offset is below one that was known before the question began.
    StaleEnd,
    /// The end moved by other than whole batches of committed records.
    Miscount,
    /// A log's start is below one that was known before the question began.
    StartWentBack,
    /// A log's start is beyond every trim.
    OverTrimmed,
    /// A reader of a compacted topic was left with a value that had been deleted.
    Resurrected,
    /// A tombstone went before its time.
    EarlyExpiry,
    /// After healing, replicas differ on where the log starts.
    UnevenStart,
    /// A group's pointer is below an acknowledged commit, or below where it was seen.
    PointerWentBack,
    /// A group's pointer is beyond every commit, or past the end.
    PointerAhead,
    /// A committed record that had to be mirrored is in no audit trail.
    Unaudited,
    /// A record has two entries in audit trails.
    AuditedTwice,
    /// A trail does not keep one partition's entries together and in order.
    AuditOutOfOrder,
    /// An audit entry stands for a record that was not committed there in those bytes.
    FalseAuditEntry,
    /// An input has two decisions, or two committed transactions consumed it.
    DecidedTwice,
    /// A pointer has passed an input that has no decision.
    Undecided,
    /// A worker or a producer committed after it had been fenced.
    Zombie,
    /// A decision relies on offsets that hold nothing.
    UncommittedInput,
    /// An output of a committed decision is not in its topic.
    LostOutput,
    /// An output is in its topic twice.
    DuplicateOutput,
    /// The lineage of a record, or a group's list of decisions, is not what happened.
    FalseLineage,
    /// A cut lacks something that was committed before it was asked for.
    StaleCut,
    /// A cut holds an output without its inputs.
    TornCut,
    /// A cut was not the same each time that it was read.
    UnstableCut,
    /// A transaction's record was read before its commit was asked for.
    PrecommittedRead,
    /// Committed transactions read from one another in a circle.
    Cycle,
    /// Only some of a transaction's records and offsets took effect.
    TornTransaction,
    /// A group's offset is one that no transaction had committed.
    StrayOffset,
    /// A transaction is still open, long after healing and its timeout.
    HungTransaction,
    /// No order of the operations agrees with both their answers and real time.
    NotLinearizable,
    /// The linearizability search ran out of steps.
    Inconclusive,
    /// A partition with a quorum took no write, or the cluster did not recover.
    NoProgress,
    /// Leaders kept changing under a fault that needs one change at most.
    ElectionStorm,
    /// A replica is still damaged although its peers hold an intact copy.
    Unrepaired,
    /// The run committed too little to mean anything.
    TooLittle,
}

impl fmt::Display for Anomaly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Crash => "crash",
            Self::InconsistentOffsets => "inconsistent offsets",
            Self::Duplicate => "duplicate",
            Self::LostWrite => "lost write",
            Self::Unseen => "unseen",
            Self::AbortedRead => "aborted read",
            Self::Ghost => "ghost",
            Self::NotFrozen => "not frozen",
            Self::AlteredRecord => "altered record",
            Self::PollSkip => "poll skip",
            Self::BackwardPoll => "backward poll",
            Self::BackwardSend => "backward send",
            Self::StaleEnd => "stale end",
            Self::Miscount => "miscount",
            Self::StartWentBack => "start went back",
            Self::OverTrimmed => "over-trimmed",
            Self::Resurrected => "resurrected",
            Self::EarlyExpiry => "early expiry",
            Self::UnevenStart => "uneven start",
            Self::PointerWentBack => "pointer went back",
            Self::PointerAhead => "pointer ahead",
            Self::Unaudited => "unaudited",
            Self::AuditedTwice => "audited twice",
            Self::AuditOutOfOrder => "audit out of order",
            Self::FalseAuditEntry => "false audit entry",
            Self::DecidedTwice => "decided twice",
            Self::Undecided => "undecided",
            Self::Zombie => "zombie",
            Self::UncommittedInput => "uncommitted input",
            Self::LostOutput => "lost output",
            Self::DuplicateOutput => "duplicate output",
            Self::FalseLineage => "false lineage",
            Self::StaleCut => "stale cut",
            Self::TornCut => "torn cut",
            Self::UnstableCut => "unstable cut",
            Self::PrecommittedRead => "precommitted read",
            Self::Cycle => "cycle",
            Self::TornTransaction => "torn transaction",
            Self::StrayOffset => "stray offset",
            Self::HungTransaction => "hung transaction",
            Self::NotLinearizable => "not linearizable",
            Self::Inconclusive => "inconclusive",
            Self::NoProgress => "no progress",
            Self::ElectionStorm => "election storm",
            Self::Unrepaired => "unrepaired",
            Self::TooLittle => "too little",
        })
    }
}

/// One of Asof's seven invariants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// An acknowledged record is on a majority's disks; a refused one never appears.
    TruthAdvancesOnlyOnSuccess,
    /// After any outage the log resumes as it was.
    FailurePausesTime,
    /// An offset never holds a different record.
    PublishedRecordsAreImmutable,
    /// A consumer gets every record, in order.
    CorrectnessBeatsFreshness,
    /// The end offset is exact and linearizable.
    KnowledgeIsHistorical,
    /// Keys, values and headers are opaque.
    TheLogInformsAndNeverActs,
    /// The end moves by the number of records, and never back.
    TruthIsMonotonic,
}

impl Invariant {
    /// In their usual order.
    pub const ALL: [Self; 7] = [
        Self::TruthAdvancesOnlyOnSuccess,
        Self::FailurePausesTime,
        Self::PublishedRecordsAreImmutable,
        Self::CorrectnessBeatsFreshness,
        Self::KnowledgeIsHistorical,
        Self::TheLogInformsAndNeverActs,
        Self::TruthIsMonotonic,
    ];

    /// Its name in the documentation.
    pub fn name(self) -> &'static str {
        match self {
            Self::TruthAdvancesOnlyOnSuccess => "Truth advances only on success",
            Self::FailurePausesTime => "Failure pauses time",
            Self::PublishedRecordsAreImmutable => "Published records are immutable",
            Self::CorrectnessBeatsFreshness => "Correctness beats freshness",
            Self::KnowledgeIsHistorical => "Knowledge is historical",
            Self::TheLogInformsAndNeverActs => "The log informs and never acts",
            Self::TruthIsMonotonic => "Truth is monotonic",
        }
    }

    /// The anomalies that break it.
    pub fn broken_by(self) -> &'static [Anomaly] {
        use Anomaly::*;
        match self {
            Self::TruthAdvancesOnlyOnSuccess => {
                &[Ghost, AbortedRead, LostWrite, PrecommittedRead, Cycle, TornTransaction]
            }
            Self::FailurePausesTime => &[LostWrite, Unseen, NoProgress, HungTransaction],
            Self::PublishedRecordsAreImmutable => &[InconsistentOffsets, OverTrimmed, EarlyExpiry],
            Self::CorrectnessBeatsFreshness => {
                &[PollSkip, BackwardPoll, BackwardSend, PointerAhead, Unrepaired, Resurrected]
            }
            Self::KnowledgeIsHistorical => &[StaleEnd, NotFrozen, NotLinearizable, Inconclusive],
            Self::TheLogInformsAndNeverActs => &[AlteredRecord],
            Self::TruthIsMonotonic => {
                &[Miscount, Duplicate, StaleEnd, StartWentBack, UnevenStart, PointerWentBack]
            }
        }
    }

    /// What in a run could have shown it to be broken.
    pub fn evidence(self, e: &Evidence) -> String {
        match self {
            Self::TruthAdvancesOnlyOnSuccess => format!(
                "{} batches acknowledged, {} refused, {} unknown ({} settled), {} given up without a quorum",
                e.acknowledged, e.refused, e.unknown, e.settled, e.given_up_in_outage
            ),
            Self::FailurePausesTime => {
                format!("{} records read from the replicas after healing", e.records_final)
            }
            Self::PublishedRecordsAreImmutable => {
                format!("{} readings of an offset compared", e.records_read)
            }
            Self::CorrectnessBeatsFreshness => {
                format!(
                    "{} records received by tailing consumers, {} by a group, {} by Kafka's fetch",
                    e.records_polled, e.records_consumed, e.records_fetched
                )
            }
            Self::KnowledgeIsHistorical => {
                format!("{} operations linearized, {} of them exact ends", e.linearized, e.ends)
            }
            Self::TheLogInformsAndNeverActs => {
                format!("{} records compared byte for byte", e.records_read)
            }
            Self::TruthIsMonotonic => {
                format!(
                    "{} ends counted against {} batches, {} trims, {} commits of a pointer",
                    e.ends, e.acknowledged, e.trims, e.commits
                )
            }
        }
    }
}
