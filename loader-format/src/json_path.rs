//! Checks JSON as Python writes it, and finds a value inside it without building the rest.

use std::borrow::Cow;

use foldhash::HashMap;
use loader_base::{Result, error};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::json::{mark_non_finite, unmark_non_finite};

/// What a key gives when it meets a list in which no item has it.
#[derive(Clone, Copy)]
pub enum Unmatched {
    /// There is no value. This suits readers of single values.
    Missing,
    /// An empty list gives an empty list, and any other list gives no value.
    MissingUnlessEmpty,
    /// It gives a null for each item, so that the reader can refuse the list instead of using a default.
    Nulls,
}

/// Returns the JSON text of the value at `path`, if there is one.
///
/// A path is keys and list positions joined by dots. A key may have dots of its own. A path also enters a string that
/// holds JSON, which is how tables often store it. A key that meets a list gives a list, with that value of each item.
pub fn select<'a>(text: &'a str, path: Option<&str>, unmatched: Unmatched) -> Result<Option<Cow<'a, str>>> {
    Ok(match mark_non_finite(text)? {
        Cow::Borrowed(standard) => Node::parse(standard)?.at(path, unmatched),
        Cow::Owned(marked) => {
            Node::parse(&marked)?.at(path, unmatched).map(|value| unmark_non_finite(&value).into())
        }
    })
}

/// Does what [`select`] does for each of several paths. Every list and object on their way is parsed once.
pub fn select_each<'a>(
    text: &str,
    paths: impl IntoIterator<Item = Option<&'a str>>,
    unmatched: Unmatched,
) -> Result<Vec<Option<String>>> {
    let marked = mark_non_finite(text)?;
    let mut root = Node::parse(&marked)?;
    let is_marked = matches!(marked, Cow::Owned(_));
    let unmarked = |value: Cow<'_, str>| if is_marked { unmark_non_finite(&value) } else { value.into() };
    Ok(paths.into_iter().map(|path| root.at(path, unmatched).map(unmarked)).collect())
}

/// A value, and its children once a path has led into it.
struct Node<'a> {
    value: &'a RawValue,
    children: Option<Children<'a>>,
}

enum Children<'a> {
    List(Vec<Node<'a>>),
    Object(HashMap<String, Node<'a>>),
}

impl<'de: 'a, 'a> Deserialize<'de> for Node<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(|value| Self { value, children: None })
    }
}

impl<'a> Node<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        serde_json::from_str(text).map_err(|cause| error!(Sample, "it is not valid JSON ({cause})"))
    }

    fn child(&mut self, key: &str) -> Option<&mut Self> {
        let text = self.value.get();
        let parse = || match text.starts_with('[') {
            true => Children::List(serde_json::from_str(text).unwrap_or_default()),
            false => Children::Object(serde_json::from_str(text).unwrap_or_default()),
        };
        match self.children.get_or_insert_with(parse) {
            Children::List(items) => items.get_mut(key.parse::<usize>().ok()?),
            Children::Object(entries) => entries.get_mut(key),
        }
    }

    /// Returns the value at a path, or without a path this value itself.
    fn at(&mut self, path: Option<&str>, unmatched: Unmatched) -> Option<Cow<'a, str>> {
        path.map_or(Some(self.value.get().into()), |path| self.find(path, unmatched))
    }

    fn find(&mut self, path: &str, unmatched: Unmatched) -> Option<Cow<'a, str>> {
        if self.value.get().starts_with('"') {
            let inner: String = serde_json::from_str(self.value.get()).ok()?;
            return Some(select(&inner, Some(path), unmatched).ok()??.into_owned().into());
        }
        let whole = self.child(path).map(|child| child.value.get().into());
        let mut dots = path.match_indices('.');
        whole
            .or_else(|| dots.find_map(|(dot, _)| self.child(&path[..dot])?.find(&path[dot + 1..], unmatched)))
            .or_else(|| self.find_in_items(path, unmatched))
    }

    /// Returns a list with the value of each item, and null for items that lack it.
    fn find_in_items(&mut self, path: &str, unmatched: Unmatched) -> Option<Cow<'a, str>> {
        let is_position = path.split('.').next()?.parse::<usize>().is_ok();
        let Some(Children::List(items)) = self.children.as_mut().filter(|_| !is_position) else {
            return None;
        };
        let found: Vec<_> = items.iter_mut().map(|item| item.find(path, unmatched)).collect();
        let values: Vec<&str> = found.iter().map(|value| value.as_deref().unwrap_or("null")).collect();
        let has_value = match unmatched {
            Unmatched::MissingUnlessEmpty if found.is_empty() => true,
            Unmatched::Missing | Unmatched::MissingUnlessEmpty => found.iter().any(Option::is_some),
            Unmatched::Nulls => true,
        };
        has_value.then(|| format!("[{}]", values.join(",")).into())
    }
}
