//! The names of a dataset's classes, and whether its sources agree on them.

use loader_base::text;

#[derive(Clone)]
pub enum Classes {
    Unnamed,
    /// The name of each label, in the order of their numbers.
    Named(Vec<String>),
    /// The sources number their classes differently. The text gives an example.
    Conflicting(String),
}

impl From<Option<Vec<String>>> for Classes {
    fn from(names: Option<Vec<String>>) -> Self {
        names.map_or(Self::Unnamed, Self::Named)
    }
}

impl Classes {
    /// Returns the classes of several sources that are read together. They have names only if every source names them.
    ///
    /// Sources agree if each number has one name, so a source may have further classes at the end of its list.
    pub(crate) fn of_all(sources: impl Iterator<Item = Self>) -> Self {
        let (mut longest, mut are_all_named) = (Vec::new(), true);
        for source in sources {
            let names = match source {
                Self::Named(names) => names,
                Self::Conflicting(_) => return source,
                Self::Unnamed => {
                    are_all_named = false;
                    continue;
                }
            };
            if let Some(label) = names.iter().zip(&longest).position(|(name, other)| name != other) {
                let [one, other] = [&longest[label], &names[label]].map(|name| text::excerpt(name));
                return Self::Conflicting(format!(
                    "label {label} is {one} in one source and {other} in another"
                ));
            }
            if names.len() > longest.len() {
                longest = names;
            }
        }
        Some(longest).filter(|names| are_all_named && !names.is_empty()).into()
    }

    pub fn names(&self) -> Option<&[String]> {
        let Self::Named(names) = self else { return None };
        Some(names)
    }

    pub(crate) fn conflict(&self) -> Option<&str> {
        let Self::Conflicting(example) = self else { return None };
        Some(example)
    }
}
