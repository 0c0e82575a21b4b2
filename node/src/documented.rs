//! For tests: the values that `docs/limits.md` states, so that the page cannot drift from the code.

/// The count or size in the row called `limit`, which the page marks as left to a unit test.
pub(crate) fn documented(limit: &str) -> usize {
    let start = format!("| {limit} † | ");
    let row = include_str!("../../docs/limits.md").lines().find_map(|it| it.strip_prefix(&start));
    let (value, _) = row.and_then(|row| row.split_once(" |")).expect("no such row");
    let (digits, shift) = value.strip_suffix(" MiB").map_or((value, 0), |digits| (digits, 20));
    digits.replace(',', "").parse::<usize>().unwrap() << shift
}
