use super::*;
use crate::{Format, Level};

/// A store whose changes and outcomes all pass through their encodings.
#[derive(Default)]
struct Fixture {
    store: Store,
    limits: Limits,
}

fn schema(text: &str) -> Arc<Definition> {
    Definition::new(Format::Avro, text.to_owned(), Vec::new())
}

impl Fixture {
    fn run(&mut self, change: Change) -> Result<Outcome, Code> {
        assert_eq!(Change::decode(&change.encode(self.limits)), Ok((change.clone(), self.limits)));
        let before = self.store.save();
        let result = self.store.apply(&change, self.limits);
        assert_eq!(Outcome::decode(&Outcome::encode(result.clone())), Ok(result.clone()));
        let after = self.store.save();
        assert!(result.is_ok() || after == before, "{change:?} was refused, and changed something");
        assert_eq!(Store::load(&after).as_ref(), Ok(&self.store));
        result.map_err(|error| error.code)
    }

    fn registration(&self, subject: &str, definition: Arc<Definition>) -> Change {
        Change::Register { subject: subject.into(), definition, basis: self.store.basis(subject) }
    }

    /// The id and the version.
    fn register(&mut self, subject: &str, definition: Arc<Definition>) -> Result<(u32, u32), Code> {
        self.run(self.registration(subject, definition)).map(|it| (it.id, it.numbers[0]))
    }

    fn import(
        &mut self,
        subject: &str,
        text: &str,
        id: u32,
        number: Option<u32>,
    ) -> Result<u32, Code> {
        let (subject, definition) = (subject.into(), schema(text));
        let import = Change::Import { subject, definition, id, number, is_deleted: false };
        self.run(import).map(|outcome| outcome.numbers[0])
    }

    fn delete(
        &mut self,
        subject: &str,
        number: Option<u32>,
        is_permanent: bool,
    ) -> Result<Vec<u32>, Code> {
        let (subject, which) = (subject.into(), number.map(Which::Number));
        self.run(Change::Delete { subject, which, is_permanent }).map(|outcome| outcome.numbers)
    }

    fn purge(&mut self, subject: &str) {
        self.delete(subject, None, false).unwrap();
        self.delete(subject, None, true).unwrap();
    }

    fn set(
        &mut self,
        subject: Option<&str>,
        settings: Settings,
        is_forced: bool,
    ) -> Result<(), Code> {
        self.run(Change::Set { subject: subject.map(Into::into), settings, is_forced }).map(drop)
    }

    fn referring(&self, text: &str, subject: &str) -> Option<Arc<Definition>> {
        let link = self.store.resolve("r", subject, Which::Latest, false).ok()?;
        Some(Definition::new(Format::Avro, text.to_owned(), vec![link]))
    }
}

fn mode(mode: Mode) -> Settings {
    Settings { mode: Some(mode), ..Settings::default() }
}

fn level(level: Level) -> Settings {
    Settings { level: Some(level), ..Settings::default() }
}

#[test]
fn subjects_share_ids_and_number_their_own_versions() {
    let mut it = Fixture::default();
    assert_eq!(it.register("a", schema("x")), Ok((1, 1)));
    assert_eq!(it.register("a", schema("y")), Ok((2, 2)));
    assert_eq!(it.register("a", schema("x")), Ok((1, 1)));
    assert_eq!(it.register("b", schema("y")), Ok((2, 1)));
    assert!(it.store.is_live("b", 2) && !it.store.is_live("b", 1));
}

#[test]
fn deleting_takes_two_steps_and_never_frees_an_id() {
    let mut it = Fixture::default();
    it.register("a", schema("x")).unwrap();
    it.register("a", schema("y")).unwrap();
    assert_eq!(it.delete("a", Some(2), true), Err(Code::VersionNotDeleted));
    assert_eq!(it.delete("a", Some(2), false), Ok(vec![2]));
    assert_eq!(it.delete("a", Some(2), false), Err(Code::VersionDeleted));
    assert_eq!(it.delete("a", Some(3), false), Err(Code::NoVersion));
    assert!(it.store.definition(2).is_ok() && !it.store.is_live("a", 2));
    assert_eq!(it.register("a", schema("y")), Ok((2, 3)));
    assert_eq!(it.delete("a", None, true), Err(Code::SubjectNotDeleted));
    assert_eq!(it.delete("a", None, false), Ok(vec![1, 3]));
    assert_eq!(it.delete("a", None, false), Err(Code::SubjectDeleted));
    assert_eq!(it.delete("a", None, true), Ok(vec![1, 2, 3]));
    assert_eq!(it.delete("a", None, true), Err(Code::NoSubject));
    assert_eq!(it.store.bytes, 0);
    assert_eq!(it.register("a", schema("z")), Ok((3, 1)));
}

#[test]
fn a_registration_holds_only_if_what_it_was_checked_against_does() {
    let mut it = Fixture::default();
    it.register("a", schema("x")).unwrap();
    let late = it.registration("a", schema("late"));
    it.register("other", schema("y")).unwrap();
    it.register("a", schema("y")).unwrap();
    assert_eq!(it.run(late), Err(Code::Stale));

    let late = it.registration("a", schema("late"));
    it.set(None, level(Level::FullTransitive), false).unwrap();
    assert_eq!(it.run(late), Err(Code::Stale));
    assert_eq!(it.store.basis("a").earlier, [(2, 2), (1, 1)]);

    let late = it.registration("a", it.referring("late", "other").unwrap());
    it.purge("other");
    it.register("other", schema("z")).unwrap();
    assert_eq!(it.run(late), Err(Code::Stale));
}

#[test]
fn what_is_referred_to_outlives_its_referrers() {
    let mut it = Fixture::default();
    it.register("base", schema("x")).unwrap();
    it.register("base", it.referring("x2", "base").unwrap()).unwrap();
    it.register("a", it.referring("y", "base").unwrap()).unwrap();
    assert_eq!(it.delete("base", Some(1), false), Err(Code::Referenced));
    assert_eq!(it.delete("base", None, false), Err(Code::Referenced));
    it.delete("a", None, false).unwrap();
    it.delete("base", None, false).unwrap();
    assert_eq!(it.delete("base", None, true), Err(Code::Referenced));
    it.delete("a", None, true).unwrap();
    assert_eq!(it.delete("base", None, true), Ok(vec![1, 2]));
}

#[test]
fn an_import_keeps_its_numbers_and_cannot_change_what_an_id_means() {
    let mut it = Fixture::default();
    it.limits.retired_ids = 1;
    assert_eq!(it.import("a", "x", 7, None), Err(Code::NotPermitted));
    it.register("old", schema("old")).unwrap();
    assert_eq!(it.set(None, mode(Mode::Import), false), Err(Code::NotPermitted));
    it.set(None, mode(Mode::Import), true).unwrap();
    assert_eq!(it.register("a", schema("x")), Err(Code::NotPermitted));
    assert_eq!(it.import("a", "x", 7, Some(4)), Ok(4));
    assert_eq!(it.import("a", "x", 7, Some(4)), Ok(4));
    assert_eq!(it.import("a", "x", 7, None), Ok(4));
    assert_eq!(it.import("a", "y", 8, Some(4)), Err(Code::NotPermitted));
    assert_eq!(it.import("b", "y", 7, None), Err(Code::NotPermitted));
    it.purge("a");
    assert_eq!(it.import("b", "y", 7, None), Err(Code::NotPermitted));
    assert_eq!(it.import("b", "x", 7, None), Ok(1));
    it.purge("b");
    it.purge("old");
    assert_eq!(it.import("b", "y", 1, None), Err(Code::NotPermitted), "forgotten, not free");
    it.run(Change::ReserveIds(20)).unwrap();
    it.run(Change::ResetMode { subject: None }).unwrap();
    assert_eq!(it.register("c", schema("z")), Ok((21, 1)));
}

#[test]
fn a_read_only_subject_answers_repeats_and_takes_nothing_else() {
    let mut it = Fixture::default();
    it.register("a", schema("x")).unwrap();
    it.set(None, mode(Mode::ReadOnly), false).unwrap();
    assert_eq!(it.register("a", schema("x")), Ok((1, 1)));
    assert_eq!(it.register("a", schema("y")), Err(Code::NotPermitted));
    assert_eq!(it.delete("a", None, false), Err(Code::NotPermitted));
    assert_eq!(it.set(Some("a"), level(Level::None), false), Err(Code::NotPermitted));
    it.set(Some("a"), mode(Mode::ReadWrite), false).unwrap();
    assert_eq!(it.register("a", schema("y")), Ok((2, 2)));
}

#[test]
fn limits_refuse_growth_until_something_is_removed() {
    let mut it = Fixture::default();
    (it.limits.bytes, it.limits.versions) = (400, 2);
    it.register("a", schema("x")).unwrap();
    it.register("a", schema("y")).unwrap();
    assert_eq!(it.register("a", schema("z")), Err(Code::TooLarge));
    it.register("b", schema("z")).unwrap();
    assert_eq!(it.register("c", schema("w")), Err(Code::TooLarge));
    assert_eq!(it.set(Some("c"), level(Level::Full), false), Err(Code::TooLarge));
    it.purge("a");
    it.register("c", schema("w")).unwrap();

    it.set(Some("c"), mode(Mode::Import), true).unwrap();
    it.limits = Limits::default();
    it.import("c", "last", 8, Some(MAX_NUMBER)).unwrap();
    assert_eq!(it.import("c", "w2", 9, None), Err(Code::NotPermitted));
    it.store.last_id = MAX_NUMBER;
    assert_eq!(it.register("d", schema("new")), Err(Code::TooLarge));
}

#[test]
fn no_import_uses_up_the_ids() {
    let mut it = Fixture::default();
    it.set(None, mode(Mode::Import), false).unwrap();
    for id in [MAX_NUMBER, MAX_IMPORTED_ID + 1] {
        assert_eq!(it.import("a", "x", id, None), Err(Code::NotPermitted));
    }
    assert_eq!(it.run(Change::ReserveIds(MAX_RESERVED_ID + 1)), Err(Code::NotPermitted));
    it.import("a", "x", MAX_IMPORTED_ID, None).unwrap();
    // As a restore does.
    it.run(Change::ReserveIds(MAX_RESERVED_ID)).unwrap();
    it.import("a", "y", MAX_IMPORTED_ID + 1, None).unwrap();
    it.run(Change::ResetMode { subject: None }).unwrap();
    assert_eq!(it.register("b", schema("z")), Ok((MAX_RESERVED_ID + 1, 1)));
}

#[test]
fn through_any_changes_ids_keep_their_meaning_and_references_resolve() {
    for seed in 1..=20_u64 {
        let mut state = seed;
        let mut pick = move |count: u32| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as u32 % count
        };
        let (mut it, mut meanings) = (Fixture::default(), BTreeMap::new());
        it.limits.retired_ids = 3;
        for _ in 0..200 {
            let [subject, other] = [(); 2].map(|()| ["a", "b", "c"][pick(3) as usize]);
            let (text, number) = (pick(6).to_string(), (pick(2) == 0).then(|| 1 + pick(4)));
            let definition = it.referring(&text, other).filter(|_| pick(3) == 0);
            let modes = [Mode::ReadWrite, Mode::Import];
            _ = match pick(8) {
                0..3 => it.register(subject, definition.unwrap_or(schema(&text))).is_ok(),
                3 => it.import(subject, &text, 1 + pick(30), number).is_ok(),
                4 => it.set(Some(subject), mode(modes[pick(2) as usize]), true).is_ok(),
                _ => it.delete(subject, number, pick(2) == 0).is_ok(),
            };
            for Version { id, definition, .. } in it.store.all() {
                assert_eq!(*meanings.entry(id).or_insert(definition.clone()), definition, "{seed}");
                for link in &definition.links {
                    let found = it.store.at(&link.subject, link.version).map(|it| it.id);
                    assert_eq!(found, Some(link.id), "{seed}");
                }
            }
        }
    }
}

#[test]
fn a_newer_format_is_refused() {
    let mut saved = Store::default().save();
    saved[0] += 1;
    assert_eq!(Store::load(&saved), Err(Unreadable));
}
