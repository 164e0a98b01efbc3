//! JSON as Python reads and writes it, where `NaN` and `Infinity` stand bare.
//!
//! serde_json's values cannot hold those, nor a decimal of many digits. Such a value is carried as an
//! object with one reserved key, and [`to_string`] writes its text out as it is.

use std::borrow::Cow;

use loader_base::{Result, ensure};
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 128;
/// The length of an escape such as `\ud83d`.
const ESCAPE: usize = 6;
pub const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
const VERBATIM_KEY: &str = "$shardline::verbatim";

/// Undoes [`mark_non_finite`], for any value of the text that it gave.
pub fn unmark_non_finite(text: &str) -> String {
    let unmark =
        |text: String, word: &&str| text.replace(&format!("{{\"{VERBATIM_KEY}\":\"{word}\"}}"), word);
    NON_FINITE.iter().fold(text.into(), unmark)
}

/// Returns the code unit of the `\uXXXX` escape that these bytes begin with.
fn escaped_unit(bytes: &[u8]) -> Option<u16> {
    u16::from_str_radix(str::from_utf8(bytes.strip_prefix(b"\\u")?.get(..4)?).ok()?, 16).ok()
}

/// Returns standard JSON in which `NaN` and `Infinity` parse to [`verbatim`] values.
///
/// Python also writes half of a surrogate pair if a text was cut inside an emoji. Such a half becomes U+FFFD.
pub fn mark_non_finite(text: &str) -> Result<Cow<'_, str>> {
    let bytes = text.as_bytes();
    let mut wrapped = String::new();
    let mut copied = 0;
    let mut depth = 0usize;
    let mut in_string = false;
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        match (byte, in_string) {
            (b'\\', true) => match escaped_unit(&bytes[at..]) {
                Some(0xd800..0xdc00)
                    if matches!(escaped_unit(&bytes[at + ESCAPE..]), Some(0xdc00..0xe000)) =>
                {
                    at += 2 * ESCAPE - 1;
                }
                Some(0xd800..0xe000) => {
                    wrapped.extend([&text[copied..at], "\\ufffd"]);
                    copied = at + ESCAPE;
                    at = copied - 1;
                }
                _ => at += 1,
            },
            (b'"', _) => in_string = !in_string,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            (b'N' | b'I' | b'-', false) => {
                if let Some(word) = NON_FINITE.iter().find(|word| bytes[at..].starts_with(word.as_bytes())) {
                    wrapped.extend([&text[copied..at], "{\"", VERBATIM_KEY, "\":\"", word, "\"}"]);
                    copied = at + word.len();
                    at = copied - 1;
                }
            }
            _ => {}
        }
        ensure!(depth <= MAX_DEPTH, Sample, "the JSON is nested deeper than the limit of {MAX_DEPTH} levels");
        at += 1;
    }
    Ok(if copied == 0 { text.into() } else { (wrapped + &text[copied..]).into() })
}

pub fn parse(text: &str) -> Option<Value> {
    serde_json::from_str(&mark_non_finite(text).ok()?).ok()
}

/// Returns a value that is written as this JSON text.
pub fn verbatim(text: impl Into<String>) -> Value {
    Value::Object(Map::from_iter([(VERBATIM_KEY.into(), Value::String(text.into()))]))
}

pub fn as_verbatim(value: &Value) -> Option<&str> {
    value.get(VERBATIM_KEY)?.as_str()
}

pub fn real(value: f64) -> Value {
    match serde_json::Number::from_f64(value) {
        Some(number) => number.into(),
        None if value.is_nan() => verbatim("NaN"),
        None if value > 0.0 => verbatim("Infinity"),
        None => verbatim("-Infinity"),
    }
}

/// Returns whether it is null, or the NaN that pandas writes for an empty cell.
pub fn is_missing(value: &Value) -> bool {
    value.is_null() || as_verbatim(value) == Some("NaN")
}

pub fn to_string(value: &Value) -> String {
    let mut text = String::new();
    write(value, &mut text);
    text
}

/// Returns a string without its quotes, and any other value as JSON.
pub fn as_text(value: &Value) -> Cow<'_, str> {
    value.as_str().map_or_else(|| to_string(value).into(), Cow::from)
}

fn write(value: &Value, out: &mut String) {
    if let Some(text) = as_verbatim(value) {
        return out.push_str(text);
    }
    let separator = |position: usize| if position == 0 { "" } else { "," };
    match value {
        Value::Array(items) => {
            out.push('[');
            for (position, item) in items.iter().enumerate() {
                out.push_str(separator(position));
                write(item, out);
            }
            out.push(']');
        }
        Value::Object(entries) => {
            out.push('{');
            for (position, (key, item)) in entries.iter().enumerate() {
                out.extend([separator(position), &Value::from(key.as_str()).to_string(), ":"]);
                write(item, out);
            }
            out.push('}');
        }
        plain => out.push_str(&plain.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_python_writes_comes_back_unchanged() {
        let text = r#"{"a":[NaN,-Infinity,-1.5,"NaN"],"b \"Infinity":{"c":Infinity,"d":null}}"#;
        assert_eq!(to_string(&parse(text).unwrap()), text);
    }
}
