//! Parsed schemas by id, within a bound. An id never changes its meaning, so none goes stale.

use std::collections::BTreeMap;

use asof_registry::Schema;

/// In bytes of text. The parsed form is some tens of times larger.
const CAPACITY_BYTES: usize = 8 << 20;
/// What the smallest schema counts for.
const MIN_BYTES: usize = 2 << 10;

struct Entry {
    schema: Schema,
    bytes: usize,
    used_at: u64,
}

#[derive(Default)]
pub(super) struct Parsed {
    entries: BTreeMap<u32, Entry>,
    bytes: usize,
    clock: u64,
}

impl Parsed {
    pub(super) fn get(&mut self, id: u32) -> Option<Schema> {
        let entry = self.entries.get_mut(&id)?;
        self.clock += 1;
        entry.used_at = self.clock;
        Some(entry.schema.clone())
    }

    /// Makes room by dropping those that were used longest ago.
    pub(super) fn put(&mut self, id: u32, schema: Schema, text_bytes: usize) {
        let bytes = text_bytes.max(MIN_BYTES);
        self.remove(id);
        while self.bytes + bytes > CAPACITY_BYTES
            && let Some((&oldest, _)) = self.entries.iter().min_by_key(|(_, it)| it.used_at)
        {
            self.remove(oldest);
        }
        self.clock += 1;
        self.bytes += bytes;
        self.entries.insert(id, Entry { schema, bytes, used_at: self.clock });
    }

    fn remove(&mut self, id: u32) {
        self.bytes -= self.entries.remove(&id).map_or(0, |entry| entry.bytes);
    }
}

#[cfg(test)]
mod tests {
    use asof_registry::Format;

    use super::*;

    #[test]
    fn the_one_used_longest_ago_makes_room() {
        let schema = Schema::parse(Format::Avro, r#""int""#, &[]).unwrap();
        let mut parsed = Parsed::default();
        for id in [1, 2, 2] {
            parsed.put(id, schema.clone(), CAPACITY_BYTES / 2);
        }
        assert!(parsed.get(1).is_some());
        parsed.put(3, schema, 1);
        assert_eq!([1, 2, 3].map(|id| parsed.get(id).is_some()), [true, false, true]);
    }
}
