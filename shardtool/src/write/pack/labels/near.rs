//! Finds cells that all but name a file, as `7`, `7.0`, `7.jpeg` and `7.jpg#0` do `0007.jpg`.
//!
//! They are never joined. They show which column was meant, and why it matches nothing.

use foldhash::{HashMap, HashSet};
use loader_base::text;

use super::names::as_path;
use crate::write::pack::input::Input;
use crate::write::pack::table::{Row, Table};

pub struct NearNames<'a> {
    by_stem: HashMap<String, &'a [u8]>,
}

/// A column whose cells all but name files.
pub struct NearMiss {
    pub column: usize,
    /// How many different files they would name.
    pub reach: usize,
    pub has_repeats: bool,
    /// Shows one cell beside its file.
    pub cause: String,
}

/// A name without its folders, its extension, a zero fraction or leading zeros.
pub fn stem(path: &str) -> &str {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_ending = |ending: &str| ending == "0" || ending.starts_with(char::is_alphabetic);
    let stem = name.split_once('.').filter(|(_, ending)| is_ending(ending)).map_or(name, |(stem, _)| stem);
    match stem.trim_start_matches('0') {
        "" => &stem[..stem.len().min(1)],
        digits => digits,
    }
}

impl<'a> NearNames<'a> {
    pub fn new(input: &'a Input) -> Self {
        let names = input.files.iter().map(|file| &file.name[..]);
        Self { by_stem: names.map(|name| (stem(&text::name(name)).to_owned(), name)).collect() }
    }

    pub(crate) fn in_column(&self, table: &Table, rows: &[Row], column: usize) -> Option<NearMiss> {
        let with_file = |row: &Row| {
            let cell = as_path(row.cell(column));
            let file = *self.by_stem.get(stem(&cell))?;
            Some((cell, file))
        };
        let found: Vec<(String, &[u8])> = rows.iter().filter_map(with_file).collect();
        let (cell, file) = found.first()?;
        let reach = found.iter().map(|(_, file)| file).collect::<HashSet<_>>().len();
        let cause = format!(
            "column {} has {} where the file is {}; spell the names as the files do",
            text::excerpt(&table.columns[column]),
            text::excerpt(cell),
            text::name(file)
        );
        Some(NearMiss { column, reach, has_repeats: reach < found.len(), cause })
    }
}
