//! Random messages and random damage, for fuzzing a decoder or a server.

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{ErrorCode, Uuid};

/// A seeded source of messages that are well formed, whatever they mean.
pub struct Sampler {
    rng: StdRng,
    words: Vec<String>,
    pub(crate) version: i16,
    pub(crate) has_nulls: bool,
}

impl Sampler {
    /// Strings are drawn from `words`, so that messages can name things that exist.
    pub fn new(seed: u64, words: &[&str]) -> Self {
        let words = words.iter().map(|&word| word.to_owned()).collect();
        Self { rng: StdRng::seed_from_u64(seed), words, version: 0, has_nulls: true }
    }

    /// Never leaves a field null. Some fields may be null only in some versions.
    #[must_use]
    pub fn without_nulls(self) -> Self {
        Self { has_nulls: false, ..self }
    }

    /// A message that sets only the fields of `version`.
    pub fn message<T: Sample>(&mut self, version: i16) -> T {
        self.version = version;
        T::sample(self)
    }

    /// `bytes` with a few of them changed, removed or repeated.
    pub fn mutate(&mut self, bytes: &[u8]) -> Vec<u8> {
        const EXTREMES: [&[u8]; 4] =
            [b"\x7f\xff\xff\xff", b"\xff\xff\xff\xff\x0f", b"\x80\0\0\0", b"\0\0\0\0"];
        let mut bytes = bytes.to_vec();
        for _ in 0..self.rng.random_range(1..=3) {
            let at = self.rng.random_range(0..=bytes.len());
            let until = |length: usize| bytes.len().min(at + length);
            let (range, with) = match self.rng.random_range(0..8) {
                0 => (at..bytes.len(), Vec::new()),
                1 => (at..until(2), Vec::new()),
                2 => (at..at, bytes[at..until(8)].to_vec()),
                3 | 4 => (at..until(4), EXTREMES[self.rng.random_range(0..4)].to_vec()),
                _ => (at..until(1), vec![self.rng.random()]),
            };
            bytes.splice(range, with);
        }
        bytes
    }
}

/// A value that a [`Sampler`] can make.
pub trait Sample {
    /// Makes one.
    fn sample(sampler: &mut Sampler) -> Self;
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl Sample for $int {
            fn sample(Sampler { rng, .. }: &mut Sampler) -> Self {
                match rng.random_range(0..8) {
                    0 => [Self::MIN, Self::MAX][rng.random_range(0..2)],
                    1 | 2 => rng.random(),
                    _ => rng.random_range(-2..=2),
                }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64);

impl Sample for bool {
    fn sample(sampler: &mut Sampler) -> Self {
        sampler.rng.random()
    }
}

impl Sample for Uuid {
    fn sample(sampler: &mut Sampler) -> Self {
        Self(if sampler.rng.random() { 0 } else { sampler.rng.random() })
    }
}

impl Sample for ErrorCode {
    fn sample(sampler: &mut Sampler) -> Self {
        Self(i16::sample(sampler))
    }
}

impl Sample for String {
    fn sample(Sampler { rng, words, .. }: &mut Sampler) -> Self {
        words.get(rng.random_range(0..=words.len())).cloned().unwrap_or_default()
    }
}

impl Sample for Bytes {
    fn sample(Sampler { rng, .. }: &mut Sampler) -> Self {
        (0..rng.random_range(0..200)).map(|_| rng.random::<u8>()).collect()
    }
}

impl<T: Sample> Sample for Option<T> {
    fn sample(sampler: &mut Sampler) -> Self {
        let is_null = sampler.has_nulls && sampler.rng.random_ratio(1, 3);
        (!is_null).then(|| T::sample(sampler))
    }
}

impl<T: Sample> Sample for Vec<T> {
    fn sample(sampler: &mut Sampler) -> Self {
        (0..sampler.rng.random_range(0..=3)).map(|_| T::sample(sampler)).collect()
    }
}
