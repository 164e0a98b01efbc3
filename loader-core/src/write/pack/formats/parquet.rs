//! Parquet, with the image, audio and class columns of Hugging Face's `datasets`.

use parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::{Map, Value};

use super::Gatherer;
use super::record::{self, Cell};
use crate::codec::Dtype;
use crate::format::json;
use crate::store::Location;
use crate::{Error, Kind, Result, ensure, error};

/// Rows may be whole images, so few are held at once.
const BATCH_ROWS: usize = 64;
const MAX_EXTENSION: usize = 7;

/// For each column whose classes are listed, their names in order.
type ListedClasses = Vec<(String, Vec<String>)>;

fn damaged(cause: parquet::errors::ParquetError) -> Error {
    error!(Data, "it is not a whole Parquet file ({cause})")
}

fn holds_bytes(field: &Field) -> bool {
    match field {
        Field::Bytes(_) => true,
        Field::Group(group) => group.get_column_iter().any(|(_, field)| holds_bytes(field)),
        Field::ListInternal(list) => list.elements().iter().any(holds_bytes),
        _ => false,
    }
}

/// The library's own conversion turns NaN into null, and writes the decimal 12 as `"12."`.
fn to_json(field: &Field) -> Value {
    match field {
        Field::Float16(value) => json::real((*value).into()),
        Field::Float(value) => json::real((*value).into()),
        Field::Double(value) => json::real(*value),
        Field::Decimal(_) => json::verbatim(field.to_string().trim_end_matches('.')),
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        Field::Group(group) => Value::Object(
            group.get_column_iter().map(|(name, field)| (name.clone(), to_json(field))).collect(),
        ),
        Field::MapInternal(map) => {
            let entry =
                |(key, value): &(Field, Field)| (json::as_text(&to_json(key)).into_owned(), to_json(value));
            Value::Object(map.entries().iter().map(entry).collect())
        }
        _ => field.to_json_value(),
    }
}

/// The type of a number, or of the numbers in a list.
fn dtype(field: &Field) -> Option<Dtype> {
    Some(match field {
        Field::Bool(_) => Dtype::Bool,
        Field::Byte(_) => Dtype::Int8,
        Field::Short(_) => Dtype::Int16,
        Field::Int(_) => Dtype::Int32,
        Field::Long(_) => Dtype::Int64,
        Field::UByte(_) => Dtype::Uint8,
        Field::UShort(_) => Dtype::Uint16,
        Field::UInt(_) => Dtype::Uint32,
        Field::ULong(_) => Dtype::Uint64,
        Field::Float16(_) => Dtype::Float16,
        Field::Float(_) => Dtype::Float32,
        Field::Double(_) | Field::Decimal(_) => Dtype::Float64,
        Field::ListInternal(list) => return list.elements().iter().find_map(dtype),
        _ => return None,
    })
}

/// The two parts of an image or a sound, as `datasets` stores one.
fn bytes_and_path(field: &Field) -> Option<(&Field, &Field)> {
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
fn flatten(column: String, field: &Field, cells: &mut Vec<(String, Cell)>) -> Result<()> {
    match (field, bytes_and_path(field)) {
        (_, Some((Field::Bytes(bytes), path))) => {
            let path = if let Field::Str(path) = path { Some(path.as_str()) } else { None };
            let extension = record::sniff(bytes.data()).map(Into::into).or_else(|| extension_of(path?));
            cells.extend(path.map(|path| (format!("{column}_path"), Cell::Value(path.into()))));
            cells.push((column, Cell::Blob(bytes.data().into(), extension)));
        }
        (_, Some((Field::Null, Field::Str(path)))) => {
            return Err(error!(
                Data,
                "column {column} holds only the path {path}; write the table with its files embedded, or pack their folder"
            ));
        }
        (_, Some((Field::Null, Field::Null))) => cells.push((column, Cell::Value(Value::Null))),
        (Field::Bytes(bytes), _) => cells.push((column, Cell::Blob(bytes.data().into(), None))),
        (Field::Group(group), _) if holds_bytes(field) => {
            for (name, field) in group.get_column_iter() {
                flatten(format!("{column}_{name}"), field, cells)?;
            }
        }
        (Field::ListInternal(list), _) if holds_bytes(field) => {
            for (position, field) in list.elements().iter().enumerate() {
                flatten(format!("{column}_{position}"), field, cells)?;
            }
        }
        _ => cells.push(match dtype(field) {
            Some(dtype) => (column, Cell::Numbers(to_json(field), dtype)),
            None => (column, Cell::Value(to_json(field))),
        }),
    }
    Ok(())
}

/// The names that `datasets` wrote for each `ClassLabel`, alone or in a list.
fn listed_classes(reader: &impl FileReader) -> ListedClasses {
    let pairs = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let text = pairs.filter(|pair| pair.key == "huggingface").find_map(|pair| pair.value.as_deref());
    let described: Value = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let names = |feature: &Value| {
        let mut places = [feature, &feature["feature"], &feature[0]].into_iter();
        places.find_map(|it| serde_json::from_value(it["names"].clone()).ok())
    };
    let features = described["info"]["features"].as_object().into_iter().flatten();
    features.filter_map(|(column, feature)| Some((column.clone(), names(feature)?))).collect()
}

fn for_each_row(
    reader: &SerializedFileReader<impl ChunkReader + 'static>,
    mut take: impl FnMut(u64, Row) -> Result<()>,
) -> Result<()> {
    let rows = reader.get_row_iter(None).map_err(damaged)?.with_batch_size(BATCH_ROWS);
    (0..).zip(rows).try_for_each(|(number, row)| take(number, row.map_err(damaged)?))
}

/// Stages each row as a sample.
pub fn read(location: &Location, stem: &str, gatherer: &mut Gatherer<'_>) -> Result<()> {
    let reader = SerializedFileReader::new(gatherer.spool.seekable(location)?).map_err(damaged)?;
    let found = listed_classes(&reader);
    if !found.is_empty() {
        let is_same = *gatherer.records()?.classes.get_or_insert_with(|| found.clone()) == found;
        ensure!(is_same, Data, "it names its classes differently from the files before it; pack them apart");
    }
    for_each_row(&reader, |number, row| {
        let mut cells = Vec::new();
        match row.get_column_iter().try_for_each(|(column, field)| flatten(column.clone(), field, &mut cells))
        {
            Ok(()) => gatherer.add_record(stem, number, cells)?,
            Err(fault) => gatherer.faults.push(fault.at(format_args!("{location}, row {number}"))),
        }
        Ok(())
    })
}

/// Hands `take` the cells of each row, numbered from 1, and holds only a few rows at a time.
pub fn read_cells(
    file: std::fs::File,
    mut take: impl FnMut(u64, Vec<(String, Cell)>) -> Result<()>,
) -> Result<()> {
    guarded(|| {
        for_each_row(&SerializedFileReader::new(file).map_err(damaged)?, |number, row| {
            let mut cells = Vec::new();
            let flattened =
                row.get_column_iter().try_for_each(|(name, field)| flatten(name.clone(), field, &mut cells));
            flattened.map_err(|error| error.at(format_args!("row {}", number + 1)))?;
            take(number + 1, cells)
        })
    })
}

/// Hands `take` each row of a table of labels, numbered from 1. An embedded file stands for its path.
pub fn read_values(
    bytes: bytes::Bytes,
    mut take: impl FnMut(u64, Map<String, Value>),
) -> Result<ListedClasses> {
    let value = |field: &Field| match (field, bytes_and_path(field)) {
        (_, Some((_, path))) => to_json(path),
        // Some writers do not mark their strings as text.
        (Field::Bytes(bytes), _) => bytes.as_utf8().map_or(Value::Null, Value::from),
        _ => to_json(field),
    };
    let read = || {
        let reader = SerializedFileReader::new(bytes).map_err(damaged)?;
        for_each_row(&reader, |number, row| {
            take(
                number + 1,
                row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect(),
            );
            crate::interrupt::check()
        })?;
        Ok(listed_classes(&reader))
    };
    guarded(read)
}

/// The library may panic on a damaged file.
fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    crate::error::guarded(read).map_err(|error| match error.kind() {
        Kind::Internal => error!(Data, "it is damaged, and its reader gave up"),
        _ => error,
    })
}
