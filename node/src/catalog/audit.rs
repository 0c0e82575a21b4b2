//! Which topics are audit trails, and which may owe entries to them. No I/O but the view's.
//!
//! Invariants: a trail was empty when it became one, stays one, and is never mirrored, so no
//! cycle can form. A topic is tied to a trail before any batch is admitted for it, and neither is
//! deleted without proof that nothing is owed.
//!
//! Proof comes from the partitions. A topic's *revision* rises when the rules for its writes
//! change, and a partition that has been *fenced* at a revision refuses whatever was decided
//! under an earlier one. While a topic is *held*, no node decides on a write at all. So what the
//! fenced partitions of a held topic report stays true for as long as its revision stands.

use std::io;

use asof_proto::v1::{Reason, Refusal};

use super::{Catalog, Decision, put, settings::DEFAULT_TRAIL, topic::unknown_topic, topic_key};
use crate::{
    call::invalid,
    wire::{AuditChange, DeleteTopic, Revision, TopicRecord, audit_change::Kind},
};

impl TopicRecord {
    /// Whether its trail must exist now, rather than at its first mirrored write.
    pub(crate) fn needs_trail(&self) -> bool {
        self.requires_audit() || self.trail_name() != DEFAULT_TRAIL
    }

    pub(crate) fn is_held(&self) -> bool {
        self.held_until_ms.is_some()
    }

    pub(crate) fn at_revision(&self) -> Revision {
        Revision { topic: self.id, revision: self.revision }
    }

    /// Whether it may become a trail, provided that it is empty.
    pub(crate) fn check_adoptable(&self) -> Result<(), Refusal> {
        super::archive::check_not_archive(&self.name)?;
        self.check_not_restoring()?;
        if self.needs_trail() || !self.creditors.is_empty() {
            return Err(invalid(format!(
                "{:?} cannot be an audit trail, because it is mirrored itself (to {:?})",
                self.name,
                self.trail_name()
            )));
        }
        self.check_unvalidated()
    }

    /// The cluster writes a trail's entries, and no schema could refuse one.
    fn check_unvalidated(&self) -> Result<(), Refusal> {
        if self.validates_schemas() {
            let name = &self.name;
            return Err(invalid(format!(
                "{name:?} cannot both be an audit trail and have schema.validation"
            )));
        }
        Ok(())
    }

    fn check_audit_settings(&self) -> Result<(), Refusal> {
        let name = &self.name;
        if self.is_trail {
            self.check_unvalidated()?;
        }
        if self.is_trail && self.needs_trail() {
            Err(invalid(format!(
                "{name:?} is an audit trail, and a trail is never mirrored: it takes neither \
                 audit.topic nor audit.required"
            )))
        } else if !self.is_trail && self.trail_name() == name {
            Err(invalid(format!("{name:?} cannot be its own audit trail")))
        } else if name == DEFAULT_TRAIL && !self.is_immutable() {
            Err(Refusal::new(Reason::Immutable, format!("{name:?} is always immutable")))
        } else {
            self.check_combination()
        }
    }

    fn tie_to(&mut self, trail: &TopicRecord) {
        self.trail = trail.id;
        if !self.creditors.contains(&trail.id) {
            self.creditors.push(trail.id);
        }
    }

    pub(super) fn revise(&mut self) {
        self.revision += 1;
        self.held_until_ms = None;
    }
}

impl Catalog {
    /// The trail that a topic's settings name, if there is one yet.
    pub(crate) fn trail_of(&self, topic: &TopicRecord) -> io::Result<Option<TopicRecord>> {
        Ok(self.topic(topic.trail_name())?.filter(|trail| trail.is_trail))
    }

    /// Completes the decision to create or alter a topic.
    pub(super) fn with_audit(&self, decision: Decision) -> io::Result<Decision> {
        let (mut topic, mut changes) = match decision {
            Ok((Some(topic), changes)) if !changes.is_empty() && !topic.is_restoring() => {
                (topic, changes)
            }
            other => return Ok(other),
        };
        match self.topic(&topic.name)? {
            None if topic.name == DEFAULT_TRAIL => {
                topic.is_trail = true;
                topic.default_to_immutable();
            }
            Some(old) if old.is_held() || old.fenced_settings() != topic.fenced_settings() => {
                topic.revise();
                if old.trail_name() != topic.trail_name() {
                    topic.trail = 0;
                }
            }
            _ => {}
        }
        if let Err(refusal) = topic.check_audit_settings() {
            return Ok(Err(refusal));
        }
        if let Some(trail) = self.trail_of(&topic)?.filter(|_| topic.needs_trail()) {
            topic.tie_to(&trail);
        }
        changes.push(put(topic_key(&topic.name), &topic));
        Ok(Ok((Some(topic), changes)))
    }

    /// Completes the decision to delete a topic.
    pub(super) fn unless_owed(
        &self,
        target: &DeleteTopic,
        decision: Decision,
    ) -> io::Result<Decision> {
        let (Ok((_, mut changes)), Some(topic)) = (decision.clone(), self.topic(&target.name)?)
        else {
            return Ok(decision);
        };
        let is_clear = |topic: &TopicRecord| target.cleared.contains(&topic.at_revision());
        let may_owe = |debtor: &TopicRecord| {
            let message = format!("{:?} may still owe entries to its audit trail", debtor.name);
            Ok(Err(Refusal::new(Reason::Undelivered, message)))
        };
        let is_drained = topic.is_held() && is_clear(&topic);
        if !(topic.creditors.is_empty() || is_drained) {
            return may_owe(&topic);
        } else if topic.takes_decisions && !is_drained {
            let message = format!("decisions may still owe outputs to {:?}", topic.name);
            return Ok(Err(Refusal::new(Reason::Undelivered, message)));
        }
        for mut debtor in self.debtors_of(&topic)? {
            if debtor.trail == topic.id {
                return Ok(Err(invalid(format!(
                    "{:?} is the audit trail of {:?}; change that topic's audit.topic first",
                    topic.name, debtor.name
                ))));
            } else if !is_clear(&debtor) {
                return may_owe(&debtor);
            }
            debtor.creditors.retain(|&trail| trail != topic.id);
            changes.push(put(topic_key(&debtor.name), &debtor));
        }
        Ok(Ok((None, changes)))
    }

    /// The topics that are, or have been, tied to `trail`. Those that still are come first.
    pub(crate) fn debtors_of(&self, trail: &TopicRecord) -> io::Result<Vec<TopicRecord>> {
        let mut topics = if trail.is_trail { self.topics()? } else { Vec::new() };
        topics.retain(|topic| topic.creditors.contains(&trail.id));
        topics.sort_by_key(|topic| topic.trail != trail.id);
        Ok(topics)
    }

    pub(super) fn decide_audit(&self, change: AuditChange) -> io::Result<Decision> {
        let Some(mut topic) = self.topic(&change.name)?.filter(|topic| topic.id == change.id)
        else {
            return Ok(Err(unknown_topic(&change.name)));
        };
        let is_held_at = |revision| topic.is_held() && topic.revision == revision;
        let changed = || {
            let message = format!("{:?} changed meanwhile; try again", change.name);
            Ok(Err(Refusal::new(Reason::Busy, message)))
        };
        match change.kind {
            Some(Kind::Bind(_)) => match self.trail_of(&topic)? {
                Some(trail) if !topic.is_trail => topic.tie_to(&trail),
                _ => return changed(),
            },
            Some(Kind::Enlist(_)) if topic.is_held() || topic.is_trail => return changed(),
            Some(Kind::Enlist(_)) => topic.takes_decisions = true,
            Some(Kind::AllowClaims(_)) if topic.takes_claims => {}
            Some(Kind::AllowClaims(_)) if topic.is_held() => return changed(),
            Some(Kind::AllowClaims(_)) => {
                topic.revise();
                topic.takes_claims = true;
            }
            Some(Kind::HoldUntilMs(until_ms)) => {
                topic.revise();
                topic.held_until_ms = Some(until_ms);
            }
            Some(Kind::Release(revision)) if is_held_at(revision) => topic.revise(),
            Some(Kind::Release(_)) => {}
            Some(Kind::Adopt(revision)) if is_held_at(revision) => {
                if let Err(refusal) = topic.check_adoptable() {
                    return Ok(Err(refusal));
                }
                topic.revise();
                topic.is_trail = true;
            }
            Some(Kind::Adopt(_)) => return changed(),
            None => return Err(io::Error::other("a metadata command of a newer release")),
        }
        let changes = vec![put(topic_key(&topic.name), &topic)];
        Ok(Ok((Some(topic), changes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        catalog::{View, tests::run},
        wire::{AlterTopic, Member, metadata_command::Kind as Command},
    };

    type Outcome = Result<TopicRecord, Reason>;

    fn create(catalog: &Catalog, name: &str, is_trail: bool) -> TopicRecord {
        let (name, nodes) = (name.to_owned(), vec![Member::default()]);
        let topic =
            TopicRecord { name, partitions: 1, replicas: 1, nodes, is_trail, ..<_>::default() };
        run(catalog, Command::Create(topic)).unwrap().unwrap()
    }

    fn set(catalog: &Catalog, name: &str, setting: &str, value: &str) -> Outcome {
        let settings = [(setting.into(), value.into())].into();
        let change = AlterTopic { name: name.into(), settings, ..<_>::default() };
        run(catalog, Command::Alter(change)).map(Option::unwrap)
    }

    fn change(catalog: &Catalog, topic: &TopicRecord, kind: Kind) -> Outcome {
        let change = AuditChange { name: topic.name.clone(), id: topic.id, kind: Some(kind) };
        run(catalog, Command::Audit(change)).map(Option::unwrap)
    }

    fn delete(catalog: &Catalog, name: &str, cleared: &[&TopicRecord]) -> Result<(), Reason> {
        let cleared = cleared.iter().map(|topic| topic.at_revision()).collect();
        run(catalog, Command::Delete(DeleteTopic { name: name.into(), id: 0, cleared })).map(drop)
    }

    #[test]
    fn the_default_trail_is_an_immutable_trail_whoever_makes_it() {
        let trail = create(&Catalog::new(View::in_memory()), DEFAULT_TRAIL, false);
        assert!(trail.is_trail && trail.is_immutable());
    }

    #[test]
    fn no_cycle_can_form() {
        let catalog = Catalog::new(View::in_memory());
        let (a, _) = (create(&catalog, "a", false), create(&catalog, "b", true));
        assert_eq!(set(&catalog, "a", "audit.topic", "a"), Err(Reason::Invalid));
        set(&catalog, "a", "audit.topic", "b").unwrap();
        assert_eq!(set(&catalog, "b", "audit.topic", "a"), Err(Reason::Invalid));
        assert_eq!(set(&catalog, "b", "audit.required", "true"), Err(Reason::Invalid));
        let held = change(&catalog, &a, Kind::HoldUntilMs(0)).unwrap();
        assert_eq!(change(&catalog, &a, Kind::Adopt(held.revision)), Err(Reason::Invalid));
    }

    #[test]
    fn a_trail_has_no_schema_validation_whichever_comes_first() {
        let catalog = Catalog::new(View::in_memory());
        let (a, _) = (create(&catalog, "a", false), create(&catalog, "b", true));
        assert_eq!(set(&catalog, "b", "schema.validation", "id"), Err(Reason::Invalid));
        set(&catalog, "b", "schema.validation", "none").unwrap();
        set(&catalog, "a", "schema.validation", "payload").unwrap();
        let held = change(&catalog, &a, Kind::HoldUntilMs(0)).unwrap();
        assert_eq!(change(&catalog, &a, Kind::Adopt(held.revision)), Err(Reason::Invalid));
    }

    #[test]
    fn a_proof_lapses_when_writes_may_have_resumed() {
        let catalog = Catalog::new(View::in_memory());
        let (a, _) = (create(&catalog, "a", false), create(&catalog, DEFAULT_TRAIL, true));
        let held = change(&catalog, &a, Kind::HoldUntilMs(0)).unwrap();
        change(&catalog, &a, Kind::Release(held.revision)).unwrap();
        assert_eq!(change(&catalog, &a, Kind::Adopt(held.revision)), Err(Reason::Busy));

        let tied = change(&catalog, &a, Kind::Bind(true)).unwrap();
        assert_eq!(delete(&catalog, "a", &[&held, &tied]), Err(Reason::Undelivered));
        let held = change(&catalog, &a, Kind::HoldUntilMs(0)).unwrap();
        assert_eq!(delete(&catalog, "a", &[]), Err(Reason::Undelivered));
        assert_eq!(delete(&catalog, "a", &[&held]), Ok(()));
    }

    #[test]
    fn a_trail_stays_until_those_that_used_it_are_shown_to_owe_nothing() {
        let catalog = Catalog::new(View::in_memory());
        create(&catalog, "a", false);
        create(&catalog, "old", true);
        let tied = set(&catalog, "a", "audit.topic", "old").unwrap();
        assert_eq!(delete(&catalog, "old", &[&tied]), Err(Reason::Invalid));
        let moved = set(&catalog, "a", "audit.topic", "new").unwrap();
        assert_eq!(delete(&catalog, "old", &[&tied]), Err(Reason::Undelivered));
        assert_eq!(delete(&catalog, "old", &[&moved]), Ok(()));
        assert!(catalog.topic("a").unwrap().unwrap().creditors.is_empty());
    }
}
