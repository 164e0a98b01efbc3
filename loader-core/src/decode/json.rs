//! Checks JSON as Python writes it, and finds a value inside it without building the rest.

use std::borrow::Cow;

use foldhash::HashMap;
use serde_json::value::RawValue;

use crate::{Result, ensure, error};

const MAX_DEPTH: usize = 128;

/// The text with `NaN` and `Infinity` in quotes: Python writes them bare, which is not JSON.
fn standard(text: &str) -> Result<Cow<'_, str>> {
    let (bytes, mut quoted) = (text.as_bytes(), String::new());
    let (mut at, mut copied, mut depth, mut in_string) = (0, 0, 0usize, false);
    while let Some(&byte) = bytes.get(at) {
        match (byte, in_string) {
            (b'\\', true) => at += 1,
            (b'"', _) => in_string = !in_string,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            (b'N' | b'I' | b'-', false) => {
                if let Some(word) = ["NaN", "Infinity", "-Infinity"]
                    .iter()
                    .find(|word| bytes[at..].starts_with(word.as_bytes()))
                {
                    quoted.extend([&text[copied..at], "\"", word, "\""]);
                    (copied, at) = (at + word.len(), at + word.len() - 1);
                }
            }
            _ => {}
        }
        ensure!(depth <= MAX_DEPTH, Sample, "the JSON is nested deeper than the limit of {MAX_DEPTH} levels");
        at += 1;
    }
    Ok(if copied == 0 { text.into() } else { (quoted + &text[copied..]).into() })
}

/// A path is keys and list positions joined by dots. A key may have dots of its own.
fn descend<'a>(value: &'a RawValue, path: &str) -> Option<&'a RawValue> {
    let cuts = [path.len()].into_iter().chain(path.match_indices('.').map(|(dot, _)| dot));
    let follow = |child: Option<&&'a RawValue>, cut: usize| {
        if cut == path.len() { child.copied() } else { descend(child?, &path[cut + 1..]) }
    };
    if let Ok(list) = serde_json::from_str::<Vec<&RawValue>>(value.get()) {
        return cuts.into_iter().find_map(|cut| follow(list.get(path[..cut].parse::<usize>().ok()?), cut));
    }
    let object: HashMap<String, &RawValue> = serde_json::from_str(value.get()).ok()?;
    cuts.into_iter().find_map(|cut| follow(object.get(&path[..cut]), cut))
}

/// Hands `take` the JSON text of the value at `path`, if there is one.
pub fn select<T>(text: &str, path: Option<&str>, take: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let text = standard(text)?;
    let root: &RawValue =
        serde_json::from_str(&text).map_err(|cause| error!(Sample, "it is not valid JSON ({cause})"))?;
    path.map_or(Some(root), |path| descend(root, path)).map(|value| take(value.get())).transpose()
}
