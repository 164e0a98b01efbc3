//! Finds the sample that a table's cell names.
//!
//! A cell may be a file's path, the end of that path, or either without the extension. It may also be a
//! longer path that ends in the file's whole path, as one from another machine does. An exact spelling
//! is tried before one in another letter case or Unicode form.

use foldhash::HashMap;
use loader_base::{Result, error, text};
use loader_core::dataset::splits;
use loader_format::json;
use serde_json::Value;

use super::classes::composed;
use crate::write::pack::input::{File, Input};
use crate::write::pack::listing::name_under;
use crate::write::pack::plan::PlannedSample;
use crate::write::pack::table::{Table, TableRow};

#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub enum Match {
    #[default]
    None,
    One(u32),
    Several,
}

impl Match {
    /// Combines two matches of one name. Different samples make the name ambiguous.
    fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, it) | (it, Self::None) => it,
            (one, another) if one == another => one,
            _ => Self::Several,
        }
    }

    fn or_else(self, next: impl FnOnce() -> Self) -> Self {
        if self == Self::None { next() } else { self }
    }
}

#[derive(Default)]
struct Spellings<'a> {
    exact: HashMap<&'a [u8], Match>,
    /// Holds only the names that [`fold`] changes.
    folded: HashMap<String, Match>,
}

fn fold(name: &str) -> String {
    composed(name).to_lowercase()
}

impl<'a> Spellings<'a> {
    fn insert(&mut self, name: &'a [u8], sample: u32) {
        let add = |entry: &mut Match| *entry = entry.merge(Match::One(sample));
        add(self.exact.entry(name).or_default());
        let folded = fold(&text::name(name));
        if folded.as_bytes() != name {
            add(self.folded.entry(folded).or_default());
        }
    }

    fn find(&self, name: &str) -> Match {
        let exact = |name: &str| self.exact.get(name.as_bytes()).copied().unwrap_or_default();
        exact(name).or_else(|| {
            let folded = fold(name);
            exact(&folded).merge(self.folded.get(&folded).copied().unwrap_or_default())
        })
    }
}

pub struct Names<'a> {
    pub input: &'a Input,
    samples: &'a [PlannedSample],
    paths: Spellings<'a>,
    /// Paths without their first folders.
    tails: Spellings<'a>,
}

/// Converts a cell to a relative path with forward slashes.
pub(crate) fn as_path(cell: &Value) -> String {
    // pandas makes floats of a column of whole numbers that has a gap.
    let whole = cell.as_f64().filter(|real| cell.is_f64() && real.fract() == 0.0);
    let text = whole.map_or_else(|| json::as_text(cell), |real| format!("{real:.0}").into());
    text.trim().replace('\\', "/").trim_start_matches("./").to_owned()
}

impl<'a> Names<'a> {
    pub fn new(input: &'a Input, samples: &'a [PlannedSample]) -> Self {
        let mut names = Self { input, samples, paths: Spellings::default(), tails: Spellings::default() };
        for (number, sample) in (0..).zip(samples) {
            let files = input.files_of(sample);
            for name in files.iter().map(|file| &file.name[..]).chain([files[0].key()]) {
                names.paths.insert(name, number);
                for slash in memchr::memchr_iter(b'/', name) {
                    names.tails.insert(&name[slash + 1..], number);
                }
            }
        }
        names
    }

    pub fn files_of(&self, sample: u32) -> &'a [File] {
        self.input.files_of(&self.samples[sample as usize])
    }

    /// Returns the name of one file, for messages.
    pub fn example(&self) -> std::borrow::Cow<'a, str> {
        text::name(&self.input.files[0].name)
    }

    pub fn is_file(&self, cell: &str) -> bool {
        self.find(&as_path(&cell.into())).0 != Match::None
    }

    /// Returns the match, and the folders at the start of `path` that had to be dropped to find it.
    fn find<'p>(&self, path: &'p str) -> (Match, &'p str) {
        let found = self.paths.find(path).or_else(|| self.tails.find(path));
        if found != Match::None {
            return (found, "");
        }
        let shortened = |(slash, _)| (self.paths.find(&path[slash + 1..]), &path[..slash]);
        path.match_indices('/').map(shortened).find(|(found, _)| *found != Match::None).unwrap_or_default()
    }

    /// Refuses the table of another split. `train/1.jpg` would match in the folder `val` too, if both number their
    /// files.
    pub(crate) fn refuse_other_split(&self, table: &Table, column: usize, matches: &[Match]) -> Result<()> {
        let Some((row, _)) = table.rows.iter().zip(matches).find(|(_, found)| **found != Match::None) else {
            return Ok(());
        };
        let (root, path) = (&self.input.root, as_path(row.cell(column)));
        let named = self.find(&path).1.rsplit('/').next().and_then(splits::of_folder);
        match named.zip(splits::of_folder(&root.split().1)).filter(|(named, own)| named != own) {
            None => Ok(()),
            Some((named, _)) => Err(error!(
                Usage,
                "{table}: {} names {path}, but {root} is not the split {named}; give --labels the table of these \
                 files, or choose the column of their names with --file-column",
                table.place(row)
            )),
        }
    }

    /// Returns the sample that each of these rows names in this column.
    pub(crate) fn match_rows(&self, table: &Table, rows: &[TableRow], column: usize) -> Vec<Match> {
        let mut matches = Vec::with_capacity(rows.len());
        for rows in rows.chunk_by(|one, next| one.file == next.file) {
            let name_of = |row: &TableRow| {
                let cell = row.cell(column);
                if cell.is_string() || cell.is_number() { as_path(cell) } else { String::new() }
            };
            let paths: Vec<String> = rows.iter().map(name_of).collect();
            let folder = name_under(&self.input.root, &table.files[rows[0].file].split().0);
            let beside = folder.and_then(|folder| self.match_beside(&text::name(&folder), &paths));
            matches.extend(beside.unwrap_or_else(|| self.match_anywhere(&paths)));
        }
        matches
    }

    /// Matches the rows of a table inside the source with the files of its own folder, unless a row gives a whole path.
    /// Otherwise a row whose file is missing would label a namesake in another folder.
    fn match_beside(&self, folder: &str, paths: &[String]) -> Option<Vec<Match>> {
        let prefix = format!("{folder}/");
        let is_inside =
            |sample| self.files_of(sample).iter().any(|it| it.name.starts_with(prefix.as_bytes()));
        let inside = |path: &String| {
            self.paths.find(&format!("{prefix}{path}")).or_else(|| match self.find(path).0 {
                Match::One(sample) if !is_inside(sample) => Match::None,
                other => other,
            })
        };
        let matches: Vec<Match> = paths.iter().map(inside).collect();
        if folder.is_empty() || !matches.iter().any(|found| matches!(found, Match::One(_))) {
            return None;
        }
        let whole = |path: &String| if path.contains('/') { self.paths.find(path) } else { Match::None };
        Some(matches.into_iter().zip(paths).map(|(found, path)| found.or_else(|| whole(path))).collect())
    }

    /// Matches paths with files in any folder. When the folder `train` is packed with a table of both `train/1.jpg` and
    /// `val/1.jpg`, only the first is meant.
    fn match_anywhere(&self, paths: &[String]) -> Vec<Match> {
        let root = self.input.root.split().1;
        let is_root = |dropped: &str| dropped.rsplit('/').next() == Some(root.as_str());
        let found: Vec<(Match, &str)> = paths.iter().map(|path| self.find(path)).collect();
        let names_root = found.iter().any(|(_, dropped)| !dropped.is_empty() && is_root(dropped));
        let is_meant = |dropped: &str| !names_root || dropped.is_empty() || is_root(dropped);
        found.iter().map(|&(found, dropped)| if is_meant(dropped) { found } else { Match::None }).collect()
    }
}
