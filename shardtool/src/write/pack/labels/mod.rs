//! Adds labels to samples, as members that do not come from files.
//!
//! A table is joined in four steps: [`names`] finds the sample that a cell names, [`roles`] says which
//! column is which, [`classes`] numbers the labels, and [`join`] makes each sample's members. A
//! [`LabelReport`] then tells the user what was understood.

pub(crate) mod classes;
mod folder;
mod join;
mod names;
mod near;
pub(crate) mod report;
pub(crate) mod roles;
mod segments;
pub(super) mod training;

use std::borrow::Cow;

use loader_base::{Kind, Result, error};
use loader_core::dataset::source::{self, Item};
use loader_store::{Location, Locator};

pub(crate) use self::folder::by_folder;
pub(crate) use self::join::by_table;
pub(crate) use self::report::LabelReport;
pub(crate) use self::segments::{SegmentReport, by_segments};

#[derive(Clone)]
pub enum Labels {
    None,
    /// The top folders are classes.
    Folder,
    /// One or more files, whose rows are joined to the samples by name.
    Tables(Vec<Location>),
    /// One or more manifests that list the segments of recordings, or a data folder of Kaldi.
    Segments(Vec<Location>),
}

/// The extensions and bytes that a label adds to a sample.
pub type Added = Vec<(Cow<'static, str>, Vec<u8>)>;

#[derive(Default)]
pub struct Labelling {
    pub classes: Option<Vec<String>>,
    pub labels: Vec<Added>,
}

impl Labels {
    /// Returns the files or the folder that the labels are read from.
    pub(crate) fn files(&self) -> &[Location] {
        match self {
            Self::None | Self::Folder => &[],
            Self::Tables(files) | Self::Segments(files) => files,
        }
    }

    /// Parses the value of `--segments`, which is a folder, or a table as for [`named`](Self::named).
    pub fn segments(name: &str, source: &str, locator: &mut Locator) -> Result<Self> {
        let named = locator.parse(name)?;
        if named.path().is_some_and(|path| path.is_dir()) {
            return Ok(Self::Segments(vec![named]));
        }
        let found = tables(name, source, locator)?;
        found
            .map(Self::Segments)
            .ok_or_else(|| error!(NotFound, "there is no manifest {named}; check the path"))
    }

    /// Parses the value of `--labels`, which is the word `folder`, the path of a table, or a pattern of tables.
    ///
    /// A name or pattern with no folder that matches nothing is also looked for at any depth of `source`.
    pub fn named(name: Option<&str>, source: &str, locator: &mut Locator) -> Result<Self> {
        let Some(pattern) = name else { return Ok(Self::None) };
        if pattern == "folder" {
            return Ok(Self::Folder);
        }
        let named = locator.parse(pattern)?;
        tables(pattern, source, locator)?.map(Self::Tables).ok_or_else(|| {
            error!(
                NotFound,
                "there is no table {named}; give --labels a table, a pattern, or the word folder"
            )
        })
    }
}

fn tables(pattern: &str, source: &str, locator: &mut Locator) -> Result<Option<Vec<Location>>> {
    let named = locator.parse(pattern)?;
    if named.size().is_ok_and(|size| size.is_some()) {
        return Ok(Some(vec![named]));
    }
    let mut patterns = vec![pattern.to_owned()];
    if !pattern.contains('/') {
        patterns.push(format!("{}/**/{pattern}", source.trim_end_matches('/')));
    }
    for (attempt, pattern) in patterns.into_iter().enumerate() {
        match source::expand(&[pattern], locator) {
            Ok(items) => return items.into_iter().map(table_file).collect::<Result<_>>().map(Some),
            Err(error) if error.kind() == Kind::NotFound || attempt > 0 => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

fn table_file(item: Item) -> Result<Location> {
    match item {
        Item::Folder(folder) if folder.path().is_some() => Err(error!(
            Usage,
            "{folder} is a folder; give --labels a table, a pattern such as '{folder}/*.csv', or the word folder"
        )),
        Item::Folder(file) | Item::Listing(file) | Item::Tar(file) => Ok(file),
        Item::Command(_) => {
            Err(error!(Usage, "the output of a command cannot be a table; save it as a file first"))
        }
    }
}
