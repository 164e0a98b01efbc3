//! Checks JSON as Python writes it, and finds a value inside it without building the rest.

use std::borrow::Cow;

use foldhash::HashMap;
use serde_json::value::RawValue;

use crate::format::json::{mark_non_finite, unmark_non_finite};
use crate::{Result, error};

/// The JSON text of the value at `path`, if there is one.
///
/// A path is keys and list positions joined by dots. A key may have dots of its own.
pub fn select<'a>(text: &'a str, path: Option<&str>) -> Result<Option<Cow<'a, str>>> {
    Ok(match mark_non_finite(text)? {
        Cow::Borrowed(standard) => select_in_standard(standard, path)?.map(Cow::from),
        Cow::Owned(marked) => select_in_standard(&marked, path)?.map(|value| unmark_non_finite(value).into()),
    })
}

fn select_in_standard<'a>(text: &'a str, path: Option<&str>) -> Result<Option<&'a str>> {
    let root: &RawValue =
        serde_json::from_str(text).map_err(|cause| error!(Sample, "it is not valid JSON ({cause})"))?;
    Ok(path.map_or(Some(root), |path| descend(root, path)).map(RawValue::get))
}

fn descend<'a>(value: &'a RawValue, path: &str) -> Option<&'a RawValue> {
    let dots = path.match_indices('.').map(|(dot, _)| dot);
    let mut cuts = [path.len()].into_iter().chain(dots);
    let follow = |child: &'a RawValue, cut: usize| match cut == path.len() {
        true => Some(child),
        false => descend(child, &path[cut + 1..]),
    };
    if let Ok(list) = serde_json::from_str::<Vec<&RawValue>>(value.get()) {
        return cuts.find_map(|cut| follow(list.get(path[..cut].parse::<usize>().ok()?)?, cut));
    }
    let object: HashMap<String, &RawValue> = serde_json::from_str(value.get()).ok()?;
    cuts.find_map(|cut| follow(object.get(&path[..cut])?, cut))
}
