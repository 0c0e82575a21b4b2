//! JSON as text: parsing within a depth, and dropping white space without reordering anything.

use serde_json::Value;

/// Parses `text` unless it nests deeper than `depth`. The error is the cause.
pub(crate) fn parse(text: &[u8], depth: usize) -> Result<Value, String> {
    check_depth(text, depth)?;
    serde_json::from_slice(text).map_err(|error| format!("not valid JSON: {error}"))
}

pub(crate) fn check_depth(text: &[u8], depth: usize) -> Result<(), String> {
    // Counting is far quicker than scanning, and settles most records.
    if text.iter().filter(|&&byte| byte == b'[' || byte == b'{').count() <= depth {
        return Ok(());
    }
    let mut level = 0usize;
    for (byte, _) in scan(text).filter(|(_, quoted)| !quoted) {
        match byte {
            b'[' | b'{' => level += 1,
            b']' | b'}' => level = level.saturating_sub(1),
            _ => {}
        }
        if level > depth {
            return Err(format!("the JSON nests deeper than the limit of {depth} levels"));
        }
    }
    Ok(())
}

/// Valid JSON on one line, with its members in their order and its numbers as written.
pub(crate) fn compact(text: &[u8]) -> String {
    let kept = scan(text).filter(|(byte, quoted)| *quoted || !byte.is_ascii_whitespace());
    String::from_utf8_lossy(&kept.map(|(byte, _)| byte).collect::<Vec<_>>()).into_owned()
}

/// Each byte, and whether it lies inside a string.
fn scan(text: &[u8]) -> impl Iterator<Item = (u8, bool)> {
    let (mut quoted, mut escaped) = (false, false);
    text.iter().map(move |&byte| {
        quoted ^= byte == b'"' && !escaped;
        escaped = quoted && byte == b'\\' && !escaped;
        (byte, quoted)
    })
}

/// What kind of value this is, for a message.
pub(crate) fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "an array",
        Value::Object(_) => "an object",
    }
}
