//! What clients asked and were told, and what was done to the cluster meanwhile.
//!
//! Invariant: the order of events is their order in time. An invocation is
//! recorded before its request leaves and a completion after its answer
//! arrives, so if one operation's completion precedes another's invocation
//! here, it did in fact. Checkers rely on that order, not on clock readings.

use serde::{Deserialize, Serialize};

use crate::{check::Anomaly, workloads};

/// Names an operation: the position of its invocation in the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OpId(pub usize);

/// Names a record. No two appends of a run share a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Value(pub u64);

/// Who acts, and where.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    /// One producer or one consumer, whose order is promised. A client that
    /// starts afresh takes a new number. The harness itself is 0.
    pub process: u32,
    /// The only node this client talks to. Absent: it follows leaders.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<u32>,
    /// The partition concerned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<u32>,
}

impl Actor {
    /// The harness, acting on the whole cluster.
    pub const HARNESS: Self = Self { process: 0, node: None, partition: None };
}

/// What an operation asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "f", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Call {
    /// Appends one batch. A process may invoke the next before this completes.
    Append {
        /// The batch's records, in order.
        values: Vec<Value>,
    },
    /// Settles appends whose outcome is unknown.
    Settle {
        /// The appends.
        appends: Vec<OpId>,
    },
    /// Reads a range whole.
    Read {
        /// The first offset.
        from: u64,
        /// Exclusive. Absent: the current end.
        until: Option<u64>,
    },
    /// Takes what a tailing consumer has next.
    Poll {
        /// Where the consumer was put. Absent: it goes on from its last poll.
        seek: Option<u64>,
    },
    /// Asks for the exact end offset.
    End,
    /// Reads one replica from the start to the end, after the last write.
    FinalRead,
    /// Fetches once, by Kafka's protocol.
    Fetch {
        /// The first offset.
        from: u64,
    },
    /// Asks for the exact start offset.
    Start,
    /// Removes records. All of them have been read before, so the history knows the whole log.
    Trim {
        /// The new start.
        before: u64,
    },
    /// Hands over what a group's member has received. Each assignment is a new process.
    Consume,
    /// Moves the group's pointer forward.
    Commit {
        /// The next record to read.
        offset: u64,
    },
    /// Asks where the group's pointer is.
    Pointer,
    /// A fault, from before it is injected until the cluster has recovered.
    Fault {
        /// The name of its shape.
        shape: String,
    },
    /// The partition surely has no quorum: invoked after a fault has taken
    /// full effect, and completed before healing begins.
    Outage {
        /// The nodes that run, and that clients can reach, all the while.
        reachable: Vec<u32>,
    },
    /// An operation of a workload that has its own checker.
    Workload(workloads::Call),
}

/// One record, as a reader saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    /// Where it was.
    pub offset: u64,
    /// Which record it claims to be.
    pub value: Value,
    /// Its key, value or headers are not the bytes that were sent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub altered: bool,
}

/// One entry of an audit trail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirrored {
    /// The partition that it names.
    pub partition: u32,
    /// The record that it holds, at the offset that it names.
    #[serde(flatten)]
    pub seen: Seen,
}

/// What settling found out about one append.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fate {
    /// The append.
    pub append: OpId,
    /// The offset of its first record. Absent: sealed, never to commit.
    pub offset: Option<u64>,
}

/// The answer to a call that succeeded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reply {
    /// The batch is committed.
    Appended {
        /// The offset of its first record.
        offset: u64,
        /// How many offsets it took.
        count: u64,
    },
    /// The appends are settled.
    Settled {
        /// One for each append whose fate could be told.
        fates: Vec<Fate>,
    },
    /// The answer to a read or a poll.
    Records {
        /// In the order received.
        records: Vec<Seen>,
        /// The log was said to be committed at least this far.
        as_of: u64,
        /// For a read to the end: the exact end.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        end: Option<u64>,
    },
    /// The exact end offset.
    End {
        /// The offset that the next record takes.
        end: u64,
    },
    /// The answer to a final read of a log that has been trimmed.
    Retained {
        /// Where the read began.
        start: u64,
        /// In the order received.
        records: Vec<Seen>,
        /// The exact end.
        end: u64,
    },
    /// The exact start offset.
    Start {
        /// The offset of the first record that is kept.
        start: u64,
    },
    /// A read was refused because its records have been trimmed.
    Gone {
        /// The start, as far as that replica knows.
        start: u64,
    },
    /// Where the group's pointer is.
    Pointer {
        /// The next record to read. 0 if there is no pointer.
        offset: u64,
    },
    /// A commit is done, or a fault or an outage is over.
    Over,
    /// The answer to a workload's own operation.
    Workload(workloads::Reply),
}

/// A fact about the run that is not an operation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "note", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Note {
    /// Opens every history.
    Setup {
        /// For each partition, the nodes that hold a replica.
        replicas: Vec<Vec<u32>>,
    },
    /// This workload runs too, and its checker must judge it.
    Workload {
        /// Which one.
        workload: workloads::Workload,
    },
    /// One step of a fault.
    Action {
        /// What was done, for people.
        what: String,
    },
    /// Every write that begins from now on must be mirrored.
    AuditRequired {
        /// Where it is sent.
        #[serde(rename = "of")]
        partition: u32,
    },
    /// One partition of an audit trail, read whole after the final reads and with nothing owed.
    Trail {
        /// The trail.
        name: String,
        /// Its partition.
        lane: u32,
        /// In order.
        entries: Vec<Mirrored>,
    },
    /// The last fault is over. Every partition must take writes again.
    Healed,
    /// Something wrong that clients cannot see, such as a node's crash.
    Violation {
        /// Its kind.
        anomaly: Anomaly,
        /// What was observed.
        message: String,
    },
}

/// What one line of the history says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Step {
    /// An operation begins.
    Invoke(Call),
    /// It took effect.
    Ok(Reply),
    /// It had no effect and never will.
    Fail {
        /// Why.
        error: String,
        /// From a frozen partition: the last end known to be committed.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        known_end: Option<u64>,
    },
    /// The client gave up. It may take effect, now or later.
    Info {
        /// Why.
        error: String,
    },
    /// Not an operation.
    Note(Note),
}

impl Step {
    /// A failure that tells nothing of the end.
    pub fn fail(error: impl ToString) -> Self {
        Self::Fail { error: error.to_string(), known_end: None }
    }

    /// An unknown outcome.
    pub fn info(error: impl ToString) -> Self {
        Self::Info { error: error.to_string() }
    }
}

/// One line of the history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Since the run began.
    pub time_ns: u64,
    /// The operation that this begins or completes.
    pub op: OpId,
    /// Who acted.
    #[serde(flatten)]
    pub actor: Actor,
    /// What happened.
    #[serde(flatten)]
    pub step: Step,
}

/// An invocation with its completion.
#[derive(Clone, Copy, Debug)]
pub struct Operation<'a> {
    /// Its name, and the position of its invocation.
    pub id: OpId,
    /// Who invoked it.
    pub actor: Actor,
    /// What it asked.
    pub call: &'a Call,
    /// When it was invoked.
    pub invoked_ns: u64,
    /// Absent: it never completed, which counts as an unknown outcome.
    pub completion: Option<&'a Event>,
    /// The position of its completion, or the history's length.
    pub completed_at: usize,
}

impl<'a> Operation<'a> {
    /// The answer, if it succeeded.
    pub fn reply(&self) -> Option<&'a Reply> {
        match &self.completion?.step {
            Step::Ok(reply) => Some(reply),
            _ => None,
        }
    }

    /// Whether it is known to have had no effect.
    pub fn failed(&self) -> bool {
        matches!(self.completion, Some(Event { step: Step::Fail { .. }, .. }))
    }
}

/// The events of one run, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    events: Vec<Event>,
}

impl History {
    /// Records that an operation begins. Call it before the request leaves.
    pub fn invoke(&mut self, time_ns: u64, actor: Actor, call: Call) -> OpId {
        let op = OpId(self.events.len());
        self.events.push(Event { time_ns, op, actor, step: Step::Invoke(call) });
        op
    }

    /// Records the outcome of an operation that [`Self::invoke`] returned.
    pub fn complete(&mut self, time_ns: u64, op: OpId, step: Step) {
        let actor = self.events[op.0].actor;
        self.events.push(Event { time_ns, op, actor, step });
    }

    /// Records a fact.
    pub fn note(&mut self, time_ns: u64, note: Note) {
        let op = OpId(self.events.len());
        self.events.push(Event { time_ns, op, actor: Actor::HARNESS, step: Step::Note(note) });
    }

    /// Every event, oldest first.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// Every note with its position, oldest first.
    pub fn notes(&self) -> impl Iterator<Item = (usize, &Note)> {
        self.events.iter().enumerate().filter_map(|(at, event)| match &event.step {
            Step::Note(note) => Some((at, note)),
            _ => None,
        })
    }

    /// Every operation, in the order invoked.
    pub fn operations(&self) -> Vec<Operation<'_>> {
        let mut operations: Vec<Operation<'_>> = Vec::new();
        for (at, event) in self.events.iter().enumerate() {
            match &event.step {
                Step::Invoke(call) => operations.push(Operation {
                    id: OpId(at),
                    actor: event.actor,
                    call,
                    invoked_ns: event.time_ns,
                    completion: None,
                    completed_at: self.events.len(),
                }),
                Step::Note(_) => {}
                _ => {
                    if let Ok(found) = operations.binary_search_by_key(&event.op, |op| op.id) {
                        operations[found].completion = Some(event);
                        operations[found].completed_at = at;
                    }
                }
            }
        }
        operations
    }

    /// One JSON object a line.
    pub fn to_json_lines(&self) -> String {
        self.events.iter().map(|event| event.to_json() + "\n").collect()
    }

    /// Reads what [`Self::to_json_lines`] wrote.
    pub fn from_json_lines(text: &str) -> Result<Self, serde_json::Error> {
        let events = serde_json::Deserializer::from_str(text).into_iter();
        Ok(Self { events: events.collect::<Result<_, _>>()? })
    }
}

impl Event {
    /// The event's line, without its newline.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("events have no maps, so they always encode")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_survives_json_lines() {
        let mut history = History::default();
        history.note(0, Note::Setup { replicas: vec![vec![1, 2, 3]] });
        let actor = Actor { process: 1, node: Some(2), partition: Some(0) };
        let append = history.invoke(5, actor, Call::Append { values: vec![Value(7)] });
        let end = history.invoke(6, actor, Call::End);
        history.complete(8, end, Step::Fail { error: "frozen\n".into(), known_end: Some(3) });
        history.complete(9, append, Step::Ok(Reply::Appended { offset: 3, count: 1 }));

        let text = history.to_json_lines();
        assert_eq!(
            text.lines().nth(1).unwrap(),
            r#"{"time_ns":5,"op":1,"process":1,"node":2,"partition":0,"type":"invoke","f":"append","values":[7]}"#
        );
        assert_eq!(History::from_json_lines(&text).unwrap(), history);
        let spans: Vec<_> = history.operations().iter().map(|o| (o.id.0, o.completed_at)).collect();
        assert_eq!(spans, [(1, 4), (2, 3)]);
    }
}
