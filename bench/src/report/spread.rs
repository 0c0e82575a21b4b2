//! The median and the range of repeated measurements, and how numbers are shown.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub count: usize,
}

impl Spread {
    pub fn of(mut samples: Vec<f64>) -> Option<Self> {
        samples.sort_by(f64::total_cmp);
        let (min, max, count) = (*samples.first()?, *samples.last()?, samples.len());
        Some(Self {
            median: samples[(count - 1) / 2].midpoint(samples[count / 2]),
            min,
            max,
            count,
        })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, min, max] = [self.median, self.min, self.max].map(number);
        if min == max { f.write_str(&median) } else { write!(f, "{median} ({min} to {max})") }
    }
}

/// With three significant digits, or as a whole number if it has more.
pub fn number(value: f64) -> String {
    let decimals = match value.abs() {
        _ if value.fract() == 0.0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_or_between_the_two_there() {
        let shown = |samples: &[f64]| Spread::of(samples.to_vec()).map(|it| it.to_string());
        assert_eq!(shown(&[]), None);
        assert_eq!(shown(&[0.01234]).unwrap(), "0.012");
        assert_eq!(shown(&[1234.6, 1.234, 12.34]).unwrap(), "12.3 (1.23 to 1235)");
        assert_eq!(shown(&[9.0, 1.0, 2.0, 3.0]).unwrap(), "2.50 (1 to 9)");
    }
}
