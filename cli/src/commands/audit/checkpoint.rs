//! A checkpoint as one word of text. No I/O.
//!
//! Invariant: the word ends in a check of itself, so that one which was copied badly is never
//! taken for evidence against a topic.

use std::{fmt, str::FromStr};

use asof_client::{Offset, TopicId};
use sha2::{Digest, Sha256};

pub const PREFIX: &str = "asof-checkpoint-";
const VERSION: &str = "1";
const CHECK_DIGITS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub topic: String,
    /// Names the topic's directories. No digest covers it, so a restored copy still verifies.
    pub topic_id: TopicId,
    /// One for each partition, in order.
    pub spans: Vec<Span>,
}

/// The records of one partition that a checkpoint covers.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub start: Offset,
    pub end: Offset,
    pub sha256: String,
}

impl Span {
    pub fn records(&self) -> u64 {
        self.end.0.saturating_sub(self.start.0)
    }
}

fn check_of(body: &str) -> String {
    format!("{:.CHECK_DIGITS$x}", Sha256::digest(body))
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |Span { start, end, sha256 }: &Span| format!("{start}-{end}-{sha256}");
        let spans = Vec::from_iter(self.spans.iter().map(span)).join(",");
        let body = format!("{PREFIX}{VERSION}:{}:{}:{spans}", self.topic, self.topic_id);
        write!(f, "{body}:{}", check_of(&body))
    }
}

/// Finds the one checkpoint in some text, which may be JSON, or have notes around it.
impl FromStr for Checkpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_part = |c: char| c.is_ascii_alphanumeric() || "._-:,".contains(c);
        let mut words = text.split(|c| !is_part(c)).filter(|word| word.starts_with(PREFIX));
        let word =
            words.next().ok_or("it holds no checkpoint; `asof audit checkpoint` prints one")?;
        if words.next().is_some() {
            return Err("it holds several checkpoints; give one at a time");
        }
        let altered = "the checkpoint is cut short, or was changed in copying";
        let (body, check) = word.rsplit_once(':').ok_or(altered)?;
        if check != check_of(body) {
            return Err(altered);
        }
        let fields = Vec::from_iter(body.trim_start_matches(PREFIX).split(':'));
        let [VERSION, topic, id, spans] = fields[..] else {
            return Err("the checkpoint is of a newer release");
        };
        let span = |text: &str| {
            let (start, rest) = text.split_once('-')?;
            let (end, sha256) = rest.split_once('-')?;
            let (start, end) = (Offset(start.parse().ok()?), Offset(end.parse().ok()?));
            (start <= end).then(|| Span { start, end, sha256: sha256.to_owned() })
        };
        Ok(Self {
            topic: topic.to_owned(),
            topic_id: TopicId(id.parse().map_err(|_| altered)?),
            spans: spans.split(',').map(span).collect::<Option<_>>().ok_or(altered)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Checkpoint {
        let span =
            |start, end| Span { start: Offset(start), end: Offset(end), sha256: "ab".into() };
        Checkpoint {
            topic: "a-b.c".into(),
            topic_id: TopicId(17),
            spans: vec![span(3, 9), span(0, 0)],
        }
    }

    #[test]
    fn it_is_found_as_editors_and_scripts_save_it() {
        let word = sample().to_string();
        let json = format!(r#"{{"checkpoint":"{word}"}}"#);
        for text in [format!("\u{feff}{word}\r\n"), format!("Friday\n {word} \n"), json] {
            assert_eq!(text.parse(), Ok(sample()));
        }
        assert!(format!("{word}\n{word}").parse::<Checkpoint>().is_err());
    }

    #[test]
    fn any_slip_in_copying_is_noticed() {
        let word = sample().to_string();
        for at in 0..word.len() {
            let (before, after) = (&word[..at], &word[at + 1..]);
            for bad in [before.to_owned(), format!("{before}{after}"), format!("{before}Z{after}")]
            {
                assert!(bad.parse::<Checkpoint>().is_err(), "{bad}");
            }
        }
    }
}
