//! Conditions in reserved headers, for clients whose protocol has no other place for them. No I/O.
//!
//! Invariant: a header that looks like a condition is honoured or refused, never passed over.

use asof_proto::{batch::Part, v1::Refusal};
use sha2::{Digest, Sha256};

use super::check_claim;
use crate::{call::invalid, wire::Condition};

/// The offset that the header's own record must get.
const EXPECT_OFFSET: &str = "asof.expect.offset";
const CLAIM: &str = "asof.claim";
const TAKE_CLAIM: &str = "asof.claim.take";
const RESERVED: [&[u8]; 2] = [b"asof.expect", b"asof.claim"];

/// Gathers a batch's condition during the walk over its records.
#[derive(Default)]
pub(in crate::service) struct Headers {
    condition: Condition,
    fault: Option<String>,
    /// Timestamps are left out, since KafkaJS gives a retry new ones.
    content: Sha256,
}

impl Headers {
    /// Takes a part of the record at `index`.
    pub(in crate::service) fn take(&mut self, index: u32, part: Part<'_>) {
        match part {
            Part::Body(key, value) => self.digest(b'b', key, value),
            Part::Header(key, value) => {
                self.digest(b'h', Some(key), value);
                if self.fault.is_none() && RESERVED.iter().any(|prefix| key.starts_with(prefix)) {
                    let fault = self.read(index, key, value).err();
                    self.fault = fault.map(|why| format!("record {index}: {why}"));
                }
            }
        }
    }

    pub(in crate::service) fn finish(self) -> Result<Option<Condition>, Refusal> {
        if let Some(fault) = self.fault {
            return Err(invalid(fault));
        }
        let fingerprint = self.content.finalize().first_chunk().copied().map(u64::from_be_bytes);
        let is_stated = self.condition != Condition::default();
        Ok(is_stated.then_some(Condition { fingerprint, ..self.condition }))
    }

    fn digest(&mut self, tag: u8, key: Option<&[u8]>, value: Option<&[u8]>) {
        self.content.update([tag]);
        for field in [key, value] {
            self.content.update(field.map_or(u64::MAX, |bytes| bytes.len() as u64).to_be_bytes());
            self.content.update(field.unwrap_or_default());
        }
    }

    fn read(&mut self, index: u32, key: &[u8], value: Option<&[u8]>) -> Result<(), String> {
        let known = [EXPECT_OFFSET, CLAIM, TAKE_CLAIM];
        let name = known.into_iter().find(|name| name.as_bytes() == key).ok_or_else(|| {
            format!("a header has a reserved name, but is none of {}", known.join(", "))
        })?;
        let number = value.and_then(decimal);
        let number = number.ok_or_else(|| format!("{name} must be a whole number, in decimal"))?;
        let (slot, number) = if name == EXPECT_OFFSET {
            let first = number.checked_sub(index.into());
            let first =
                first.ok_or_else(|| format!("{name} is less than its place in the batch"))?;
            (&mut self.condition.offset, first)
        } else {
            check_claim(number).map_err(|refusal| refusal.message)?;
            self.condition.takes |= name == TAKE_CLAIM;
            (&mut self.condition.claim, number)
        };
        match *slot.get_or_insert(number) == number {
            true => Ok(()),
            false => Err(format!("{name} contradicts an earlier header of the same batch")),
        }
    }
}

fn decimal(text: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(text).ok().filter(|_| text.iter().all(u8::is_ascii_digit))?;
    digits.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(records: &[&[(&str, &str)]]) -> Result<Option<Condition>, String> {
        let mut headers = Headers::default();
        for (index, record) in (0..).zip(records) {
            for (key, value) in *record {
                headers.take(index, Part::Header(key.as_bytes(), Some(value.as_bytes())));
            }
            headers.take(index, Part::Body(None, Some(b"value")));
        }
        headers.finish().map_err(|refusal| refusal.message)
    }

    #[test]
    fn each_header_speaks_of_its_own_record() {
        assert_eq!(read(&[&[("trace", "7"), ("asof.other", "")]]), Ok(None));
        let found = read(&[&[], &[(EXPECT_OFFSET, "8")], &[(EXPECT_OFFSET, "9"), (CLAIM, "3")]]);
        let Condition { offset, claim, takes, .. } = found.unwrap().unwrap();
        assert_eq!((offset, claim, takes), (Some(7), Some(3), false));
        assert!(read(&[&[(TAKE_CLAIM, "3")], &[(CLAIM, "3")]]).unwrap().unwrap().takes);
    }

    #[test]
    fn a_condition_that_cannot_be_read_is_refused() {
        for bad in ["", "+1", "-1", " 1", "1.0", "18446744073709551616"] {
            assert!(
                read(&[&[(EXPECT_OFFSET, bad)]]).unwrap_err().contains("whole number"),
                "{bad}"
            );
        }
        for (records, cause) in [
            (&[&[("asof.expected.offset", "1")][..]][..], "reserved name"),
            (&[&[(EXPECT_OFFSET, "4")], &[(EXPECT_OFFSET, "4")]], "record 1: asof.expect.offset"),
            (&[&[], &[(EXPECT_OFFSET, "0")]], "its place"),
            (&[&[(CLAIM, "4"), (TAKE_CLAIM, "5")]], "contradicts"),
            (&[&[(CLAIM, "0")]], "from 1"),
        ] {
            assert!(read(records).unwrap_err().contains(cause), "{cause}");
        }
    }

    #[test]
    fn the_fingerprint_follows_the_content() {
        let of = |event| read(&[&[(CLAIM, "1"), ("event", event)]]).unwrap().unwrap().fingerprint;
        assert_eq!(of("paid"), of("paid"));
        assert_ne!(of("paid"), of("void"));
    }
}
