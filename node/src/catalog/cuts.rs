//! Cuts, and their hold on topics. No I/O but the view's.
//!
//! Invariant: a topic counts the cuts and *drafts* that name it, and while it has any, nothing
//! that removes records is decided. A cut begins as a draft, whose hold raises the topic's revision.
//! Its maker then fences the partitions, which ends the trims that were decided before, and only
//! then reads the positions. They become a cut only if that very draft still stands, so the hold
//! has been unbroken since before they were read.

use std::io;

use asof_proto::v1::{self, Reason, Refusal};
use bytes::Bytes;
use prost::Message;

use super::{
    Catalog, Decision, put,
    topic::{check_name, unknown_topic},
    topic_key,
    view::Change,
};
use crate::{
    call::{invalid, quoted},
    wire::{CutChange, CutRecord, CutTopicRecord, TopicRecord, cut_change::Kind},
};

const CUTS: &[u8] = b"cut/";
const DRAFTS: &[u8] = b"draft/";
const MAX_CUTS: usize = 1000;
/// Of all cuts together, as stored. A partition takes about 16 bytes in each cut.
const MAX_CUT_BYTES: usize = 16 << 20;
const MAX_DRAFTS: usize = 64;

fn cut_key(name: &str) -> Bytes {
    [CUTS, name.as_bytes()].concat().into()
}

fn draft_key(id: u64) -> Bytes {
    [DRAFTS, &id.to_be_bytes()].concat().into()
}

pub(crate) fn check_cut_name(name: &str) -> Result<(), Refusal> {
    check_name(name).map_err(|refusal| invalid(refusal.message.replace("topic name", "cut name")))
}

pub(crate) fn unknown_cut(name: &str) -> Refusal {
    let message = format!("there is no cut {}; `asof cut list` shows them", quoted(name));
    Refusal::new(Reason::UnknownCut, message)
}

impl TopicRecord {
    /// Whether a cut holds it, so that none of its records may be removed.
    pub(crate) fn is_cut(&self) -> bool {
        self.cuts > 0
    }

    /// Refuses whatever would remove records while a cut holds them. The cut is not named, since
    /// the caller may have no right to know of it.
    pub(crate) fn check_not_cut(&self) -> Result<(), Refusal> {
        if !self.is_cut() {
            return Ok(());
        }
        let message = format!(
            "a cut holds the records of {:?}; `asof cut list` shows the cuts, and \
             `asof cut delete` ends one",
            self.name
        );
        Err(Refusal::new(Reason::HeldByCut, message))
    }
}

impl CutRecord {
    pub(crate) fn describe(&self) -> v1::Cut {
        let topic = |topic: &CutTopicRecord| v1::CutTopic {
            name: topic.name.clone(),
            id: topic.id,
            partitions: (topic.partitions.iter())
                .map(|held| v1::CutRange { start: held.start, end: held.end })
                .collect(),
        };
        let topics = self.topics.iter().map(topic).collect();
        v1::Cut { name: self.name.clone(), id: self.id, timestamp: self.time_ms, topics }
    }

    /// Accepts it as the answer to a request for a cut of its name, if that request made it.
    pub(crate) fn check_made_by(&self, request_id: u64) -> Result<(), Refusal> {
        if request_id != 0 && request_id == self.request_id {
            return Ok(());
        }
        Err(Refusal::new(Reason::CutExists, format!("the cut {:?} already exists", self.name)))
    }
}

impl Catalog {
    pub(crate) fn cut(&self, name: &str) -> io::Result<Option<CutRecord>> {
        Ok(self.view.get(&cut_key(name))?.map(CutRecord::decode).transpose()?)
    }

    /// In order of name.
    pub(crate) fn cuts(&self) -> io::Result<Vec<CutRecord>> {
        self.cut_rows(CUTS)
    }

    pub(crate) fn drafts(&self) -> io::Result<Vec<CutRecord>> {
        self.cut_rows(DRAFTS)
    }

    fn cut_rows(&self, prefix: &[u8]) -> io::Result<Vec<CutRecord>> {
        self.view.scan(prefix)?.into_iter().map(|(_, row)| Ok(CutRecord::decode(row)?)).collect()
    }

    fn draft(&self, id: u64) -> io::Result<Option<CutRecord>> {
        Ok(self.view.get(&draft_key(id))?.map(CutRecord::decode).transpose()?)
    }

    pub(super) fn decide_cut(&self, change: CutChange) -> io::Result<Decision> {
        let kind = change.kind.ok_or_else(|| io::Error::other("a command of a newer release"))?;
        let changes = match kind {
            Kind::Begin(draft) => self.begin_cut(&draft)?,
            Kind::Finish(cut) => self.finish_cut(&cut)?,
            Kind::Abandon(id) => Ok(self.release(self.draft(id)?, draft_key(id))?),
            Kind::Delete(target) => {
                let cut = self.cut(&target.name)?.filter(|cut| cut.id == target.id);
                Ok(self.release(cut, cut_key(&target.name))?)
            }
        };
        Ok(changes.map(|changes| (None, changes)))
    }

    fn begin_cut(&self, draft: &CutRecord) -> io::Result<Result<Vec<Change>, Refusal>> {
        if self.draft(draft.id)?.is_some() {
            return Ok(Ok(Vec::new()));
        } else if self.view.scan(DRAFTS)?.len() >= MAX_DRAFTS {
            let message = format!("{MAX_DRAFTS} cuts are being made already; try again");
            return Ok(Err(Refusal::new(Reason::Busy, message)));
        }
        let mut changes = vec![put(draft_key(draft.id), draft)];
        for named in &draft.topics {
            let Some(mut topic) = self.topic(&named.name)?.filter(|it| it.id == named.id) else {
                return Ok(Err(unknown_topic(&named.name)));
            };
            if let Err(refusal) = topic.check_not_restoring() {
                return Ok(Err(refusal));
            }
            // While it is held already, nothing has been decided under its present revision.
            if !topic.is_cut() {
                topic.revise();
            }
            topic.cuts += 1;
            changes.push(put(topic_key(&topic.name), &topic));
        }
        Ok(Ok(changes))
    }

    fn finish_cut(&self, cut: &CutRecord) -> io::Result<Result<Vec<Change>, Refusal>> {
        let again = |why: &str| Ok(Err(Refusal::new(Reason::Busy, format!("{why}; try again"))));
        let draft = self.draft(cut.id)?;
        if let Some(existing) = self.cut(&cut.name)? {
            let released = self.release(draft, draft_key(cut.id))?;
            return Ok(existing.check_made_by(cut.request_id).map(|()| released));
        } else if draft.is_none() {
            return again("the cut took too long to make");
        }
        for held in &cut.topics {
            // An output in the cut could have its input in a partition that is not.
            let partitions = self.topic(&held.name)?.map(|topic| topic.partitions as usize);
            if partitions != Some(held.partitions.len()) {
                return again("a topic gained partitions while the cut was made");
            }
        }
        let rows = self.view.scan(CUTS)?;
        let bytes = cut.encoded_len() + rows.iter().map(|(_, row)| row.len()).sum::<usize>();
        if rows.len() >= MAX_CUTS || bytes > MAX_CUT_BYTES {
            return Ok(Err(invalid(format!(
                "a cluster keeps at most {MAX_CUTS} cuts, in {} MiB; delete some first",
                MAX_CUT_BYTES >> 20
            ))));
        }
        Ok(Ok(vec![(draft_key(cut.id), None), put(cut_key(&cut.name), cut)]))
    }

    /// Removes a cut or a draft from the row `key`, and its hold.
    fn release(&self, cut: Option<CutRecord>, key: Bytes) -> io::Result<Vec<Change>> {
        let Some(cut) = cut else { return Ok(Vec::new()) };
        let mut changes = vec![(key, None)];
        for held in &cut.topics {
            if let Some(mut topic) = self.topic(&held.name)?.filter(|it| it.id == held.id) {
                topic.cuts = topic.cuts.saturating_sub(1);
                changes.push(put(topic_key(&topic.name), &topic));
            }
        }
        Ok(changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        catalog::{View, tests::run},
        wire::{AlterTopic, DeleteTopic, Member, metadata_command::Kind as Command},
    };

    fn catalog() -> Catalog {
        let (catalog, nodes) = (Catalog::new(View::in_memory()), vec![Member::default()]);
        let topic =
            TopicRecord { name: "t".into(), partitions: 1, replicas: 1, nodes, ..<_>::default() };
        run(&catalog, Command::Create(topic)).unwrap();
        catalog
    }

    fn topic(catalog: &Catalog) -> TopicRecord {
        catalog.topic("t").unwrap().unwrap()
    }

    fn attempt(catalog: &Catalog, id: u64, request_id: u64) -> CutRecord {
        let (name, partitions) = ("t".into(), vec![<_>::default()]);
        let topics = vec![CutTopicRecord { name, id: topic(catalog).id, partitions }];
        CutRecord { id, name: "c".into(), request_id, topics, ..<_>::default() }
    }

    fn change(catalog: &Catalog, kind: Kind) -> Result<(), Reason> {
        run(catalog, Command::Cut(CutChange { kind: Some(kind) })).map(drop)
    }

    fn delete_topic(catalog: &Catalog) -> Result<(), Reason> {
        let delete = DeleteTopic { name: "t".into(), ..<_>::default() };
        run(catalog, Command::Delete(delete)).map(drop)
    }

    #[test]
    fn a_topic_is_held_from_the_draft_until_the_cut_is_deleted() {
        let catalog = catalog();
        let (cut, before) = (attempt(&catalog, 1, 0), topic(&catalog).revision);
        change(&catalog, Kind::Begin(cut.clone())).unwrap();
        assert!(topic(&catalog).revision > before, "or a trim under way would not be fenced");
        assert_eq!(delete_topic(&catalog), Err(Reason::HeldByCut));
        change(&catalog, Kind::Finish(cut.clone())).unwrap();
        change(&catalog, Kind::Abandon(cut.id)).unwrap();
        change(&catalog, Kind::Delete(CutRecord { id: 2, ..cut.clone() })).unwrap();
        assert_eq!(delete_topic(&catalog), Err(Reason::HeldByCut));
        change(&catalog, Kind::Delete(cut)).unwrap();
        assert_eq!(delete_topic(&catalog), Ok(()));
    }

    #[test]
    fn positions_read_under_a_hold_that_has_lapsed_never_become_a_cut() {
        let catalog = catalog();
        let (slow, retry) = (attempt(&catalog, 1, 7), attempt(&catalog, 2, 7));
        change(&catalog, Kind::Begin(slow.clone())).unwrap();
        change(&catalog, Kind::Abandon(slow.id)).unwrap();
        assert!(!topic(&catalog).is_cut());
        change(&catalog, Kind::Begin(retry)).unwrap();
        assert_eq!(change(&catalog, Kind::Finish(slow)), Err(Reason::Busy));
    }

    #[test]
    fn two_attempts_of_one_request_leave_one_cut_and_one_hold() {
        let catalog = catalog();
        let attempts = [(1, 7), (2, 7), (3, 8)].map(|(id, request)| attempt(&catalog, id, request));
        for draft in &attempts {
            change(&catalog, Kind::Begin(draft.clone())).unwrap();
        }
        let outcomes = attempts.map(|cut| change(&catalog, Kind::Finish(cut)));
        assert_eq!(outcomes, [Ok(()), Ok(()), Err(Reason::CutExists)]);
        change(&catalog, Kind::Abandon(3)).unwrap();
        assert_eq!((catalog.cut("c").unwrap().unwrap().id, topic(&catalog).cuts), (1, 1));
    }

    #[test]
    fn a_cut_that_misses_a_new_partition_is_made_again() {
        let catalog = catalog();
        let cut = attempt(&catalog, 1, 0);
        change(&catalog, Kind::Begin(cut.clone())).unwrap();
        let nodes = vec![Member::default()];
        let grow = AlterTopic { name: "t".into(), partitions: Some(2), nodes, ..<_>::default() };
        run(&catalog, Command::Alter(grow)).unwrap();
        assert_eq!(change(&catalog, Kind::Finish(cut)), Err(Reason::Busy));
    }

    /// How many cuts of about `bytes` each can be made.
    fn cuts_that_fit(bytes: usize) -> usize {
        let catalog = catalog();
        let refused = (1..10_000).find_map(|id| {
            let mut cut = CutRecord { name: format!("c{id}"), ..attempt(&catalog, id, id) };
            change(&catalog, Kind::Begin(cut.clone())).unwrap();
            // Of a size that only many topics would have.
            cut.name += &"x".repeat(bytes);
            change(&catalog, Kind::Finish(cut)).err().map(|reason| (id, reason))
        });
        let Some((id, Reason::Invalid)) = refused else { panic!("{refused:?}") };
        id as usize - 1
    }

    #[test]
    fn cuts_stop_at_the_documented_limits() {
        assert_eq!(cuts_that_fit(0), crate::documented("Cuts"));
        assert_eq!(cuts_that_fit((1 << 20) - 1024), crate::documented("All cuts together") >> 20);

        let (catalog, most) = (catalog(), crate::documented("Cuts being made at once") as u64);
        let begin = |id| change(&catalog, Kind::Begin(attempt(&catalog, id, id)));
        assert_eq!((1..=most).try_for_each(begin), Ok(()));
        assert_eq!(begin(most + 1), Err(Reason::Busy));
    }
}
