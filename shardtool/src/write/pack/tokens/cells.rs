//! Reads the columns of a row that a document is made from.

use loader_base::{Error, Result, ensure, error, text};
use loader_format::json;
use serde_json::Value;

use crate::write::pack::formats::pieces::{SourceFile, Sources};
use crate::write::pack::formats::record::Cell;
use crate::write::pack::formats::spool::Spool;

/// [`first_rows`] looks at this many pieces of a source, and at this many rows of each.
const PREVIEW_PIECES: usize = 4;
const PREVIEW_ROWS: usize = 50;
const USUAL_CHATS: [&str; 2] = ["messages", "conversations"];

pub type Cells = Vec<(String, Cell)>;

/// Reads the first rows of a few pieces from all over the source. Bad rows are left for the pack itself to report.
pub fn first_rows(sources: &Sources, columns: &[String], scratch: &Spool) -> Result<Vec<Cells>> {
    Ok(first_rows_with_files(sources, columns, scratch)?.into_iter().map(|(_, cells)| cells).collect())
}

pub fn first_rows_with_files<'a>(
    sources: &'a Sources,
    columns: &[String],
    scratch: &Spool,
) -> Result<Vec<(&'a SourceFile, Cells)>> {
    let mut rows = Vec::new();
    for piece in sources.pieces.iter().step_by(sources.pieces.len().div_ceil(PREVIEW_PIECES).max(1)) {
        let file = &sources.files[piece.file];
        let mut reader = file.open(piece, columns, scratch)?;
        let first = std::iter::from_fn(|| reader.next_row().ok().flatten()).take(PREVIEW_ROWS);
        rows.extend(first.filter_map(|row| Some((file, row.content.cells_or_paths(file, true).ok()?))));
    }
    Ok(rows)
}

/// Takes a column out of the row.
pub fn take(cells: &mut Cells, column: &str, flag: &str) -> Result<Cell> {
    let Some(position) = cells.iter().position(|(name, _)| name == column) else {
        if let Some((chats, _)) = cells.iter().find(|(name, _)| USUAL_CHATS.contains(&name.as_str())) {
            return Err(error!(
                Data,
                "it has no column {column:?}; for its chats, give --chat-column {chats}"
            ));
        }
        let names = text::first_so_many(cells.iter().map(|(name, _)| text::excerpt(name)), 20);
        let others = if cells.is_empty() { "nor any other".into() } else { format!("only {names}") };
        return Err(error!(
            Data,
            "it has no column {column:?}, {others}; add it, or choose another with {flag}"
        ));
    };
    Ok(cells.remove(position).1)
}

fn wrong_value(column: &str, value: &Value, wanted: &str) -> Error {
    let shown = if value.is_null() { "null".into() } else { text::excerpt(&json::to_string(value)) };
    error!(Data, "its column {column:?} holds {shown}, and not {wanted}; fix it")
}

pub(crate) fn text_of(column: &str, cell: Cell) -> Result<String> {
    match cell {
        Cell::Value(Value::String(text)) | Cell::MaybeText(text) => Ok(text),
        Cell::Feature(mut items) if items.len() == 1 => text_of(column, items.remove(0)),
        // Some writers do not mark their strings as text.
        Cell::Blob(bytes, ..) => String::from_utf8(bytes)
            .map_err(|_| error!(Data, "its column {column:?} is not valid UTF-8; save its text as UTF-8")),
        other => Err(match other.into_value() {
            // Every row will have the same fault, so it is a usage error and not a bad record.
            Value::Array(turns)
                if turns.iter().any(|turn| turn.get("role").or(turn.get("from")).is_some()) =>
            {
                error!(
                    Usage,
                    "the column {column:?} holds chats; name it with --chat-column, which applies the model's chat template"
                )
            }
            value => wrong_value(column, &value, "text"),
        }),
    }
}

/// Returns the items of a list, each converted.
pub(crate) fn list_of<T>(
    column: &str,
    cell: Cell,
    wanted: &str,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<Vec<T>> {
    ensure!(!cell.holds_bytes(), Data, "its column {column:?} holds bytes, and not a list; choose another");
    let value = cell.into_value();
    let items = value.as_array().ok_or_else(|| wrong_value(column, &value, "a list"))?;
    items.iter().map(|item| convert(item).ok_or_else(|| wrong_value(column, item, wanted))).collect()
}
