//! Finds cells that almost name a file, such as `7`, `7.0`, `7.jpeg` or `7.jpg#0` for `0007.jpg`.
//!
//! Such cells are never joined. They show which column was meant, and why it matches nothing.

use foldhash::{HashMap, HashSet};
use loader_base::text;

use super::names::as_path;
use super::roles::trial_rows;
use crate::write::pack::input::Input;
use crate::write::pack::table::{Table, columns};

/// A column whose cells almost name files.
pub struct NearMiss {
    pub column: usize,
    /// The number of different files that the cells would name.
    pub distinct: usize,
    pub has_repeats: bool,
    /// A message that shows one cell beside its file.
    pub cause: String,
}

/// Returns a name without its folders, its extension, a zero fraction or leading zeros.
pub fn stem(path: &str) -> &str {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_ending = |ending: &str| ending == "0" || ending.starts_with(char::is_alphabetic);
    let stem = name.split_once('.').filter(|(_, ending)| is_ending(ending)).map_or(name, |(stem, _)| stem);
    match stem.trim_start_matches('0') {
        "" => &stem[..stem.len().min(1)],
        digits => digits,
    }
}

/// Returns the columns that almost name files, except those whose headings mean labels or text.
pub fn near_misses(table: &Table, input: &Input) -> Vec<NearMiss> {
    let by_stem: HashMap<String, &[u8]> =
        input.files.iter().map(|file| (stem(&text::name(&file.name)).to_owned(), &*file.name)).collect();
    let in_column = |(column, name): (usize, &String)| {
        let cells = trial_rows(table).iter().map(|row| as_path(row.cell(column)));
        let found: Vec<_> = cells.filter_map(|cell| Some((*by_stem.get(stem(&cell))?, cell))).collect();
        let (file, cell) = found.first()?;
        let distinct = found.iter().map(|(file, _)| file).collect::<HashSet<_>>().len();
        let cause = format!(
            "column {} has {} where the file is {}; spell the names as the files do",
            text::excerpt(name),
            text::excerpt(cell),
            text::name(file)
        );
        Some(NearMiss { column, distinct, has_repeats: distinct < found.len(), cause })
    };
    table
        .columns
        .iter()
        .enumerate()
        .filter(|(_, name)| !columns::is_for_values(name))
        .filter_map(in_column)
        .collect()
}
