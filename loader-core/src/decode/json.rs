//! Checks JSON as Python writes it, and finds a value inside it without building the rest.

use foldhash::HashMap;
use serde_json::value::RawValue;

use crate::format::json::quote_non_finite;
use crate::{Result, error};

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
    let text = quote_non_finite(text)?;
    let root: &RawValue =
        serde_json::from_str(&text).map_err(|cause| error!(Sample, "it is not valid JSON ({cause})"))?;
    path.map_or(Some(root), |path| descend(root, path)).map(|value| take(value.get())).transpose()
}
