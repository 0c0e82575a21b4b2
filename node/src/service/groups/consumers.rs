//! Members of Kafka's consumer protocol (KIP-848).
//!
//! Invariant: a member is never given a topic that it may not describe. Named topics are judged
//! as they are named, and a pattern is matched here, against what its member may see.

use asof_proto::v1::{Ground, Membership, Objection};
use regex::bytes::{Regex, RegexBuilder};

use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, busy, quoted, unexpected},
    service::lookup::FRESHNESS_TIMEOUT_MS,
    wire::{
        Beat, BeatAnswer, EpochCheck, PatternMatches, group_answer::Kind as Answer,
        group_call::Kind as Call,
    },
};

const LEVEL: u32 = 2;
const MAX_COMPILED_BYTES: usize = 1 << 20;

/// A pattern matches a whole name.
fn compile(pattern: &str) -> Result<Regex, Objection> {
    let build = |pattern: &str| {
        // Names are ASCII, and classes of Unicode's are large.
        let with = |unicode| {
            RegexBuilder::new(pattern).unicode(unicode).size_limit(MAX_COMPILED_BYTES).build()
        };
        with(false).or_else(|_| with(true))
    };
    // Alone first, as "a)(b" would pass in brackets.
    build(pattern).and_then(|_| build(&format!("^(?:{pattern})$"))).map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        Objection::new(
            Ground::InvalidPattern,
            format!("{} is no pattern: {cause}", quoted(pattern)),
        )
    })
}

impl Node {
    /// A member's heartbeat, by which it also joins, hands partitions over and leaves.
    pub(crate) async fn consumer_heartbeat(
        &self,
        caller: &Caller,
        mut beat: Beat,
    ) -> Result<BeatAnswer, CallError> {
        self.authorize(caller, Operation::Read, Resource::Group(&beat.group))?;
        for topic in beat.topics.iter().flat_map(|topics| &topics.names) {
            self.authorize(caller, Operation::Describe, Resource::Topic(topic))?;
        }
        let deadline = Deadline::after_ms(0);
        let level = self.require_level(LEVEL, "the consumer protocol", deadline).await;
        // Nodes may simply not have met yet, and a client gives up on any other refusal.
        level.map_err(|refusal| busy(refusal.message))?;
        let mut answer = self.send_beat(beat.clone(), deadline).await?;
        if let Some(unmatched) = answer.unmatched.take() {
            match Box::pin(self.match_pattern(caller, unmatched)).await? {
                Ok(matches) => beat.matches = Some(matches),
                Err(why) => return Ok(BeatAnswer { objection: Some(why), ..answer }),
            }
            answer = self.send_beat(beat, deadline).await?;
        }
        match answer.unmatched {
            Some(_) => Err(busy("the member's pattern changed while it was matched").into()),
            None => Ok(answer),
        }
    }

    async fn send_beat(&self, beat: Beat, deadline: Deadline) -> Result<BeatAnswer, CallError> {
        let group = beat.group.clone();
        match Box::pin(self.coordinate(&group, Call::Beat(Box::new(beat)), deadline)).await? {
            Answer::Beat(answer) => Ok(answer),
            _ => Err(unexpected()),
        }
    }

    async fn match_pattern(
        &self,
        caller: &Caller,
        mut matches: PatternMatches,
    ) -> Result<Result<PatternMatches, Objection>, CallError> {
        let pattern = match compile(&matches.pattern) {
            Ok(pattern) => pattern,
            Err(objection) => return Ok(Err(objection)),
        };
        if self.sync_metadata(Deadline::after_ms(FRESHNESS_TIMEOUT_MS)).await.is_err() {
            matches.version = None;
        }
        let names = self.known_topics(caller)?.into_iter().map(|topic| topic.name);
        matches.topics = names.filter(|name| pattern.is_match(name.as_bytes())).collect();
        Ok(Ok(matches))
    }

    /// Why `member` is not one of the group's at the epoch that it states, if it is not.
    pub(crate) async fn check_member_epoch(
        &self,
        caller: &Caller,
        group: &str,
        member: Membership,
    ) -> Result<Option<Objection>, CallError> {
        self.authorize(caller, Operation::Describe, Resource::Group(group))?;
        if self.host.level() < LEVEL {
            return Ok(None);
        }
        let check = Call::CheckEpoch(EpochCheck { group: group.to_owned(), member: Some(member) });
        Ok(self.ruling(group, check, Deadline::after_ms(0)).await?.objection)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        let matched = |pattern| {
            let pattern = compile(pattern).map_err(|objection| objection.ground())?;
            Ok(["a", "ab", "b", "a.1"].map(|name| pattern.is_match(name.as_bytes())))
        };
        assert_eq!(matched("a|b"), Ok([true, false, true, false]));
        assert_eq!(matched(r"^a\w{1,200}$"), Ok([false, true, false, false]));
        assert_eq!(matched(r"\pL\.\d"), Ok([false, false, false, true]));
        for wrong in ["a)(b", "[", "(?=a)", "(a{1000}){1000}"] {
            assert_eq!(matched(wrong), Err(Ground::InvalidPattern), "{wrong}");
        }
    }
}
