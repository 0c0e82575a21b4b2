//! The tables of `docs/limits.md`.

const PAGE: &str = include_str!("../../../docs/limits.md");

pub struct Row {
    pub limit: &'static str,
    pub is_left_to_unit: bool,
    value: &'static str,
    refusal: &'static str,
}

pub fn rows() -> impl Iterator<Item = Row> {
    let lines = PAGE.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| Limit "));
    lines.map(|line| {
        let cells: Vec<_> = line.trim_matches('|').split('|').map(str::trim).collect();
        let [name, value, refusal] = cells[..] else { panic!("{line}") };
        let limit = name.trim_end_matches(" †");
        Row { limit, is_left_to_unit: limit != name, value, refusal }
    })
}

impl Row {
    /// The least value, if it states one, and the greatest. Nothing if it names a setting.
    pub fn bounds(&self) -> Option<(Option<usize>, usize)> {
        (!self.value.starts_with('`')).then(|| match self.value.split_once(" to ") {
            Some((least, most)) => (Some(number(least)), number(most)),
            None => (None, number(self.value)),
        })
    }

    /// What the refusal has in backquotes: its code, and then any words of its message.
    pub fn quoted(&self) -> impl Iterator<Item = &'static str> {
        self.refusal.split('`').skip(1).step_by(2)
    }
}

/// A count, a size in bytes, or a time in milliseconds.
fn number(text: &str) -> usize {
    let (digits, unit) = text.split_once(' ').unwrap_or((text, ""));
    let count: usize = match digits.strip_prefix("2^") {
        Some(power) => 1 << power.parse::<u32>().unwrap(),
        None => digits.replace(',', "").parse().unwrap(),
    };
    let scale = match unit {
        "" | "bytes" | "levels" | "ms" => 1,
        "KiB" => 1 << 10,
        "MiB" => 1 << 20,
        "second" => 1_000,
        "minutes" => 60_000,
        "hour" => 3_600_000,
        "years" => 31_557_600_000,
        _ => panic!("{text} has an unknown unit"),
    };
    count * scale
}
