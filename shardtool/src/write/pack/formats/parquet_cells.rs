//! Makes cells of a row of Parquet, with the image and audio columns of Hugging Face's `datasets`.

use loader_base::{Result, error};
use loader_format::Dtype;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::parquet_pages::Places;
use super::parquet_values::{Typed, columns};
use super::record::{self, Cell};

const MAX_EXTENSION: usize = 7;

fn size_of_field(field: &Field) -> usize {
    match field {
        Field::Str(text) => text.len(),
        Field::Bytes(bytes) => bytes.len(),
        Field::Group(group) => size_of_row(group),
        Field::ListInternal(list) => list.elements().iter().map(size_of_field).sum(),
        _ => size_of::<u32>(),
    }
}

pub(crate) fn size_of_row(row: &Row) -> usize {
    row.get_column_iter().map(|(_, field)| size_of_field(field)).sum()
}

pub(super) fn holds_bytes(value: Typed<'_>) -> bool {
    match value.field {
        Field::Bytes(_) => value.as_text().is_none(),
        Field::Group(group) => columns(group, value.declared).any(|(_, member)| holds_bytes(member)),
        _ => value.elements().any(holds_bytes),
    }
}

/// Returns the type of a number, or of the numbers in a list.
fn dtype(value: Typed<'_>) -> Option<Dtype> {
    Some(match value.field {
        Field::Bool(_) => Dtype::Bool,
        Field::Byte(_) => Dtype::Int8,
        Field::Short(_) => Dtype::Int16,
        Field::Int(_) => Dtype::Int32,
        Field::Long(_) if value.as_text().is_none() => Dtype::Int64,
        Field::UByte(_) => Dtype::Uint8,
        Field::UShort(_) => Dtype::Uint16,
        Field::UInt(_) => Dtype::Uint32,
        Field::ULong(_) => Dtype::Uint64,
        Field::Float16(_) => Dtype::Float16,
        Field::Float(_) => Dtype::Float32,
        Field::Double(_) | Field::Decimal(_) => Dtype::Float64,
        _ => return value.elements().find_map(dtype),
    })
}

/// Returns the two parts of an image or a sound, as `datasets` stores one.
pub(super) fn bytes_and_path(field: &Field) -> Option<(&Field, &Field)> {
    let Field::Group(group) = field else { return None };
    let part = |wanted: &str| group.get_column_iter().find(|(name, _)| *name == wanted).map(|(_, part)| part);
    part("bytes").zip(part("path")).filter(|_| group.len() == 2)
}

fn extension_of(path: &str) -> Option<String> {
    let (_, extension) = path.rsplit_once('.')?;
    let is_plain = extension.bytes().all(|byte| byte.is_ascii_alphanumeric());
    (is_plain && (1..=MAX_EXTENSION).contains(&extension.len())).then(|| extension.to_ascii_lowercase())
}

/// Gives the bytes inside lists and groups columns of their own.
fn flatten(
    column: String,
    value: Typed<'_>,
    places: &Places,
    takes_paths: bool,
    cells: &mut Vec<(String, Cell)>,
) -> Result<()> {
    let blob = |bytes: &[u8], extension| {
        let found = places.iter().find(|(address, _)| *address == bytes.as_ptr().addr() && !bytes.is_empty());
        Cell::Blob(
            bytes.into(),
            extension,
            found.map(|(_, placements)| placements.clone()).unwrap_or_default(),
        )
    };
    match (value.field, bytes_and_path(value.field)) {
        (_, Some((Field::Bytes(bytes), path))) => {
            let path = if let Field::Str(path) = path { Some(path.as_str()) } else { None };
            let extension = record::sniff(bytes.data()).map(Into::into).or_else(|| extension_of(path?));
            cells.extend(path.map(|path| (format!("{column}_path"), Cell::Value(path.into()))));
            cells.push((column, blob(bytes.data(), extension)));
        }
        (_, Some((Field::Null, Field::Str(path)))) if takes_paths => {
            cells.push((column, Cell::Value(path.as_str().into())))
        }
        (_, Some((Field::Null, Field::Str(path)))) => {
            return Err(error!(
                Data,
                "column {column} holds only the path {path}; write the table with its files embedded, or pack their folder"
            ));
        }
        (_, Some((Field::Null, Field::Null))) => cells.push((column, Cell::Value(Value::Null))),
        _ if !holds_bytes(value) => cells.push(match dtype(value) {
            Some(dtype) => (column, Cell::Numbers(value.to_json(), dtype)),
            None => (column, Cell::Value(value.to_json())),
        }),
        (Field::Bytes(bytes), _) => cells.push((column, blob(bytes.data(), None))),
        (Field::Group(group), _) => {
            for (name, member) in columns(group, value.declared) {
                flatten(format!("{column}_{name}"), member, places, takes_paths, cells)?;
            }
        }
        _ => {
            for (position, element) in value.elements().enumerate() {
                flatten(format!("{column}_{position}"), element, places, takes_paths, cells)?;
            }
        }
    }
    Ok(())
}

/// Returns the cells of a row. `places` says where its large values are, if they stay in their file.
///
/// An image that has a path and no bytes is refused, unless the caller `takes_paths` and reads those itself.
pub(crate) fn cells(
    row: &Row,
    schema: &Type,
    places: &Places,
    takes_paths: bool,
) -> Result<Vec<(String, Cell)>> {
    let mut cells = Vec::new();
    columns(row, schema)
        .try_for_each(|(column, value)| flatten(column.clone(), value, places, takes_paths, &mut cells))?;
    Ok(cells)
}
