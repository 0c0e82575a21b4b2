//! What members of a `"consumer"` group tell each other, in the format that Kafka's clients use.
//!
//! Every version of the format only appends fields, so reading the leading ones and writing
//! version 0 works with all of them. Nothing is allocated on the word of a count.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, Bytes};

/// The protocol type of groups that read topics.
pub const PROTOCOL_TYPE: &str = "consumer";

/// The partitions given to one member, by topic.
pub type Assignment = BTreeMap<String, BTreeSet<u32>>;

const NO_USER_DATA: i32 = -1;

/// A subscription to `topics`, whose names must be valid.
pub fn encode_subscription(topics: &BTreeSet<String>) -> Bytes {
    let mut out = begin(topics.len());
    topics.iter().for_each(|topic| put_name(&mut out, topic));
    out.put_i32(NO_USER_DATA);
    out.into()
}

/// The topics of a subscription, or `None` if it is malformed.
pub fn decode_subscription(mut bytes: &[u8]) -> Option<BTreeSet<String>> {
    bytes.try_get_i16().ok()?;
    (0..take_number(&mut bytes)?).map(|_| take_name(&mut bytes)).collect()
}

/// One member's assignment, whose topic names must be valid.
pub fn encode_assignment(assignment: &Assignment) -> Bytes {
    let mut out = begin(assignment.len());
    for (topic, partitions) in assignment {
        put_name(&mut out, topic);
        out.put_u32(partitions.len() as u32);
        partitions.iter().for_each(|&partition| out.put_u32(partition));
    }
    out.put_i32(NO_USER_DATA);
    out.into()
}

/// An assignment, or `None` if it is malformed. No bytes at all assign nothing.
pub fn decode_assignment(mut bytes: &[u8]) -> Option<Assignment> {
    take_assignment(&mut bytes)
}

/// As [`decode_assignment`], but also `None` if the assignor has added data of its own.
pub fn decode_plain_assignment(mut bytes: &[u8]) -> Option<Assignment> {
    let assignment = take_assignment(&mut bytes)?;
    (bytes.try_get_i32().unwrap_or(NO_USER_DATA) <= 0).then_some(assignment)
}

/// The partitions that a subscription says its member still owns, or `None` if it is malformed.
pub fn decode_owned(mut bytes: &[u8]) -> Option<Assignment> {
    if bytes.try_get_i16().ok()? == 0 {
        return Some(Assignment::new());
    }
    (0..take_number(&mut bytes)?).try_for_each(|_| take_name(&mut bytes).map(drop))?;
    let user_data_bytes = usize::try_from(bytes.try_get_i32().ok()?).unwrap_or(0);
    take_partitions(&mut bytes.get(user_data_bytes..)?)
}

fn take_assignment(bytes: &mut &[u8]) -> Option<Assignment> {
    if bytes.is_empty() {
        return Some(Assignment::new());
    }
    bytes.try_get_i16().ok()?;
    take_partitions(bytes)
}

fn take_partitions(bytes: &mut &[u8]) -> Option<Assignment> {
    let mut assignment = Assignment::new();
    for _ in 0..take_number(bytes)? {
        let partitions = assignment.entry(take_name(bytes)?).or_default();
        for _ in 0..take_number(bytes)? {
            partitions.insert(take_number(bytes)?);
        }
    }
    Some(assignment)
}

fn begin(count: usize) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_i16(0);
    out.put_u32(count as u32);
    out
}

fn put_name(out: &mut Vec<u8>, name: &str) {
    out.put_u16(name.len() as u16);
    out.put_slice(name.as_bytes());
}

fn take_number(bytes: &mut &[u8]) -> Option<u32> {
    bytes.try_get_i32().ok()?.try_into().ok()
}

fn take_name(bytes: &mut &[u8]) -> Option<String> {
    let length = bytes.try_get_i16().ok()?.try_into().ok()?;
    let (name, rest) = bytes.split_at_checked(length)?;
    *bytes = rest;
    String::from_utf8(name.to_vec()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_those_of_version_0() {
        let subscription = encode_subscription(&["ab".to_owned()].into());
        assert_eq!(&subscription[..], b"\0\0\0\0\0\x01\0\x02ab\xff\xff\xff\xff");
        let assignment = Assignment::from([("t".to_owned(), [7].into())]);
        let bytes = encode_assignment(&assignment);
        assert_eq!(&bytes[..], b"\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x07\xff\xff\xff\xff");
        assert_eq!(decode_assignment(&bytes), Some(assignment));
    }

    #[test]
    fn fields_of_later_versions_are_passed_over() {
        let version_3 = b"\0\x03\0\0\0\x01\0\x01t\xff\xff\xff\xff\0\0\0\0\0\0\0\x05\xff\xff";
        assert_eq!(decode_subscription(version_3), Some(["t".to_owned()].into()));
    }

    #[test]
    fn owned_partitions_follow_the_user_data() {
        let version_1 = b"\0\x01\0\0\0\0\0\0\0\x02ab\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x07";
        assert_eq!(decode_owned(version_1), Some([("t".to_owned(), [7].into())].into()));
        assert_eq!(decode_owned(&version_1[..11]), None);
        assert_eq!(decode_plain_assignment(&version_1[..12]), None);
        assert_eq!(decode_plain_assignment(b"\0\x01\0\0\0\0\0\0\0\0"), Some(Assignment::new()));
    }

    #[test]
    fn a_count_beyond_the_bytes_is_malformed() {
        for bytes in
            [&b"\0\0\x7f\xff\xff\xff"[..], b"\0\0\xff\xff\xff\xff", b"\0\0\0\0\0\x01\0\x09t"]
        {
            assert_eq!(decode_subscription(bytes), None);
            assert_eq!(decode_assignment(bytes), None);
        }
    }
}
