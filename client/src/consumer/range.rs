//! The range assignor, which every Kafka client has too. No I/O.
//!
//! Invariant: each partition of a subscribed topic goes to exactly one of its subscribers.

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::{
    consumer::{Assignment, decode_subscription, encode_assignment},
    v1::{self, JoinedMember},
};

pub const NAME: &str = "range";

/// The topics that any member subscribes to.
pub fn topics(members: &[JoinedMember]) -> BTreeSet<String> {
    members.iter().filter_map(|member| decode_subscription(&member.metadata)).flatten().collect()
}

/// Cuts each topic into runs of partitions, one for each subscriber. Static members come first,
/// in order of instance id, so that they keep their partitions when their member ids change.
pub fn assign(members: &[JoinedMember], sizes: &BTreeMap<String, u32>) -> Vec<v1::Assignment> {
    let mut members: Vec<_> = members.iter().collect();
    members.sort_by_key(|it| (it.instance_id.is_none(), &it.instance_id, &it.member_id));
    let subscribed = |it: &&JoinedMember| decode_subscription(&it.metadata).unwrap_or_default();
    let mut shares: Vec<_> = members.iter().map(|it| (subscribed(it), Assignment::new())).collect();
    for (topic, &size) in sizes {
        let takers: Vec<_> = shares.iter_mut().filter(|(wants, _)| wants.contains(topic)).collect();
        let mut next = 0;
        for (left, (_, share)) in (1..=takers.len() as u32).rev().zip(takers) {
            let end = next + (size - next).div_ceil(left);
            if end > next {
                share.insert(topic.clone(), (next..end).collect());
            }
            next = end;
        }
    }
    let assignment = |(member, (_, share)): (&JoinedMember, (_, Assignment))| v1::Assignment {
        member_id: member.member_id.clone(),
        assignment: encode_assignment(&share),
    };
    members.into_iter().zip(shares).map(assignment).collect()
}

#[cfg(test)]
mod tests {
    use asof_proto::consumer::{decode_assignment, encode_subscription};

    use super::*;

    #[test]
    fn each_topic_is_cut_into_runs_among_its_own_subscribers() {
        let member = |id: &str, instance: Option<&str>, topics: &[&str]| JoinedMember {
            member_id: id.into(),
            instance_id: instance.map(Into::into),
            metadata: encode_subscription(&topics.iter().map(|&topic| topic.into()).collect()),
        };
        let members = [
            member("b", None, &["t", "u"]),
            member("a", None, &["t", "u"]),
            member("z", Some("static"), &["t", "missing"]),
        ];
        let sizes = [("t".into(), 7), ("u".into(), 1), ("missing".into(), 0)].into();
        let shown = |it: v1::Assignment| {
            format!("{} {:?}", it.member_id, decode_assignment(&it.assignment).unwrap())
        };
        let shares: Vec<_> = assign(&members, &sizes).into_iter().map(shown).collect();
        let expected =
            [r#"z {"t": {0, 1, 2}}"#, r#"a {"t": {3, 4}, "u": {0}}"#, r#"b {"t": {5, 6}}"#];
        assert_eq!(shares, expected);
    }
}
