//! What is tried for one row, and how the answers are judged.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use crate::{
    node::Node,
    page::{self, Row},
};

/// Of the node's processor time, for one refusal and all that leads up to it.
const BUDGET: Duration = Duration::from_secs(10);

/// A refusal is written `CODE: message`.
pub type Answer = Result<(), String>;

/// Sends something of the given size, depth or count.
type Attempt = fn(&Node, usize) -> Answer;

/// How a case shows that the limit is no lower than the page says.
#[derive(Clone, Copy, PartialEq)]
enum Within {
    Accepted,
    /// It gets past this limit, though something else may refuse it.
    Passed,
    /// It is too dear to try, but the refusal states the value.
    Stated,
    /// The attempt that is refused has asserted it on the way.
    Climbed,
}

pub struct Case {
    pub limit: &'static str,
    /// Part of the refusal's message, with `{}` for the value.
    says: &'static str,
    attempt: Attempt,
    within: Within,
    slack: usize,
    far: Option<usize>,
    setting: Option<usize>,
}

pub fn case(limit: &'static str, says: &'static str, attempt: Attempt) -> Case {
    Case { limit, says, attempt, within: Within::Accepted, slack: 0, far: None, setting: None }
}

/// Takes the steps from 1 to `count`. Only the last may be refused.
pub fn climb(count: usize, mut step: impl FnMut(usize) -> Answer) -> Answer {
    (1..count).try_for_each(&mut step).expect("refused too soon");
    step(count)
}

impl Case {
    pub fn passed(self) -> Self {
        Self { within: Within::Passed, ..self }
    }

    pub fn stated(self) -> Self {
        assert!(self.says.contains("{}"), "{}", self.limit);
        Self { within: Within::Stated, ..self }
    }

    pub fn climbed(self) -> Self {
        Self { within: Within::Climbed, ..self }
    }

    /// For a limit that also counts some framing, which the attempt does not.
    pub fn give_or_take(self, slack: usize) -> Self {
        Self { slack, ..self }
    }

    /// Also tries a value that would end the node, or take very long, if it were obeyed.
    pub fn and(self, far: usize) -> Self {
        Self { far: Some(far), ..self }
    }

    /// For a row that names a setting: what it is set to here.
    pub fn set_to(self, value: usize) -> Self {
        Self { setting: Some(value), ..self }
    }

    fn check(&self, node: &Node, row: &Row) {
        let (least, most) = row.bounds().unwrap_or_else(|| (None, self.setting.unwrap()));
        let says = self.says.replace("{}", &most.to_string());
        let is_the_refusal = |answer: &Answer| {
            answer.as_ref().is_err_and(|refusal| {
                row.quoted().next().is_none_or(|code| refusal.starts_with(&format!("{code}: ")))
                    && row.quoted().all(|word| refusal.contains(word))
                    && refusal.contains(&says)
            })
        };
        for value in least.into_iter().chain([most - self.slack]) {
            if matches!(self.within, Within::Accepted | Within::Passed) {
                let answer = (self.attempt)(node, value);
                let is_passed = self.within == Within::Passed && !is_the_refusal(&answer);
                assert!(answer.is_ok() || is_passed, "{value} got {:.500}", format!("{answer:?}"));
            }
        }
        let outside = [least.map(|least| least - 1), Some(most + self.slack + 1), self.far];
        for value in outside.into_iter().flatten() {
            let before = node.processor_time();
            let answer = (self.attempt)(node, value);
            assert!(is_the_refusal(&answer), "{value} got {:.500}", format!("{answer:?}"));
            let spent = node.processor_time() - before;
            assert!(spent < BUDGET, "refusing {value} took {spent:?}");
            node.assert_it_serves();
        }
    }
}

/// Checks each case in turn, and fails at the end with the names of those that failed.
pub fn check_all(node: &Node, cases: &[Case]) {
    let fails = |case: &&Case| {
        let row = page::rows().find(|row| row.limit == case.limit).expect(case.limit);
        let before = node.processor_time();
        let outcome = catch_unwind(AssertUnwindSafe(|| case.check(node, &row)));
        let (spent, data_mib) = (node.processor_time() - before, node.data_bytes() >> 20);
        println!("{}: {spent:?}, and then {data_mib} MiB", case.limit);
        outcome.is_err()
    };
    let failed: Vec<_> = cases.iter().filter(fails).map(|case| case.limit).collect();
    assert!(failed.is_empty(), "failed: {failed:#?}");
}
