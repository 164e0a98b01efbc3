//! Parquet, with the image, audio and class columns of Hugging Face's `datasets`.

use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::{Map, Value};

use super::parquet_file::ParquetFile;
use super::pieces::{self, Content, FileKind, Piece, RowReader, SourceFile, Sources};
use super::record::{self, Cell};
use super::spool::Spool;
use crate::codec::Dtype;
use crate::format::json;
use crate::store::Location;
use crate::{Error, Kind, Result, ensure, error, text};

/// Rows may be whole images, so few are held at once.
const BATCH_ROWS: usize = 64;
const MAX_EXTENSION: usize = 7;
/// A row is taken to need at least this many bytes, however well a dictionary has shrunk it.
const SMALLEST_ROW: u64 = 64;

/// For each column whose classes are listed, their names in order.
pub type ListedClasses = Vec<(String, Vec<String>)>;

/// A store's own failure stays what it is.
fn damaged(cause: ParquetError) -> Error {
    let mut inner: Option<&(dyn std::error::Error + 'static)> = std::error::Error::source(&cause);
    if let Some(failed) = inner.and_then(|it| it.downcast_ref::<std::io::Error>()) {
        inner = failed.get_ref().map(|it| it as _);
    }
    let ours = inner.and_then(|it| it.downcast_ref::<Error>()).cloned();
    ours.unwrap_or_else(|| error!(Data, "it is not a whole Parquet file ({cause})"))
}

fn size_of_field(field: &Field) -> usize {
    match field {
        Field::Str(text) => text.len(),
        Field::Bytes(bytes) => bytes.len(),
        Field::Group(group) => size_of_row(group),
        Field::ListInternal(list) => list.elements().iter().map(size_of_field).sum(),
        _ => size_of::<u32>(),
    }
}

pub fn size_of_row(row: &Row) -> usize {
    row.get_column_iter().map(|(_, field)| size_of_field(field)).sum()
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

pub fn cells(row: &Row) -> Result<Vec<(String, Cell)>> {
    let mut cells = Vec::new();
    row.get_column_iter().try_for_each(|(column, field)| flatten(column.clone(), field, &mut cells))?;
    Ok(cells)
}

/// A piece is one row group, or several small ones.
pub fn cut(location: &Location, stem: &str, piece_size: u64, scratch: &Spool) -> Result<Sources> {
    let file = SourceFile::new(location, stem, FileKind::Parquet)?;
    let reader = SerializedFileReader::new(ParquetFile::open(&file, scratch)?).map_err(damaged)?;
    // From a server without ranges, each piece would take a copy of the whole file.
    let piece_size = if location.has_ranges()? { piece_size } else { u64::MAX };
    let mut pieces: Vec<Piece> = Vec::new();
    let mut first_row = 0u64;
    for (number, group) in (0..).zip(reader.metadata().row_groups()) {
        let rows = group.num_rows().max(0) as u64;
        let size = (group.total_byte_size().max(0) as u64).max(rows.saturating_mul(SMALLEST_ROW));
        match pieces.last_mut().filter(|piece| piece.size < piece_size) {
            Some(piece) => {
                piece.range = piece.range.take().map(|range| range.start..number + 1);
                piece.size = piece.size.saturating_add(size);
            }
            None => pieces.push(Piece {
                file: 0,
                range: Some(number..number + 1),
                first_row: Some(first_row),
                size,
            }),
        }
        first_row = first_row.saturating_add(rows);
    }
    let classes = Some(listed_classes(&reader)).filter(|found| !found.is_empty());
    Ok(Sources { classes, ..Sources::of_file(file, pieces) })
}

/// The schema with only these columns, or `None` for all.
fn projection(schema: &Type, columns: &[String]) -> Result<Option<Type>> {
    if columns.is_empty() {
        return Ok(None);
    }
    let names = || schema.get_fields().iter().map(|field| field.name());
    for column in columns {
        ensure!(
            names().any(|name| name == column),
            Data,
            "it has no column {column:?}, only {}; choose one with --text-column or --tokens-column",
            text::first_so_many(names().map(text::excerpt), 20)
        );
    }
    let wanted = schema.get_fields().iter().filter(|field| columns.iter().any(|it| it == field.name()));
    Type::group_type_builder(schema.name())
        .with_fields(wanted.cloned().collect())
        .build()
        .map(Some)
        .map_err(damaged)
}

/// The rows of a piece.
pub struct Rows {
    rows: RowIter<'static>,
    first_row: u64,
    count: u64,
}

impl Rows {
    pub fn open(file: &SourceFile, piece: &Piece, columns: &[String], scratch: &Spool) -> Result<Self> {
        let open = |input: ParquetFile| {
            let groups = piece.range.clone().unwrap_or(0..u64::MAX);
            let is_ours = Box::new(move |_: &_, group: usize| groups.contains(&(group as u64)));
            let options = ReadOptionsBuilder::new().with_predicate(is_ours).build();
            SerializedFileReader::new_with_options(input, options).map_err(damaged)
        };
        let input = ParquetFile::open(file, scratch)?;
        let reader = open(input.holding(Vec::new())?)?;
        let projection = projection(reader.metadata().file_metadata().schema(), columns)?;
        let is_wanted = |chunk: &&ColumnChunkMetaData| {
            columns.is_empty() || chunk.column_path().parts().first().is_some_and(|it| columns.contains(it))
        };
        let chunks =
            reader.metadata().row_groups().iter().flat_map(|group| group.columns()).filter(is_wanted);
        let ranges = chunks.map(ColumnChunkMetaData::byte_range).map(|(start, length)| start..start + length);
        let reader = match input {
            ParquetFile::Local(_) => reader,
            ParquetFile::Remote { .. } => open(input.holding(ranges.collect())?)?,
        };
        let rows = RowIter::from_file_into(Box::new(reader)).project(projection).map_err(damaged)?;
        Ok(Self { rows: rows.with_batch_size(BATCH_ROWS), first_row: piece.first_row.unwrap_or(0), count: 0 })
    }
}

impl RowReader for Rows {
    fn next_row(&mut self) -> Result<Option<pieces::Row>> {
        let number = self.count;
        self.count += 1;
        let located = |cause| damaged(cause).at(format_args!("row {}", self.first_row + number));
        let row = self.rows.next().transpose().map_err(located)?;
        Ok(row.map(|row| pieces::Row::new(number, Content::Parquet(row))))
    }
}

/// Hands `take` the cells of each row, numbered from 1, and holds only a few rows at a time.
pub fn read_cells(
    file: std::fs::File,
    mut take: impl FnMut(u64, Vec<(String, Cell)>) -> Result<()>,
) -> Result<()> {
    guarded(|| {
        for_each_row(&SerializedFileReader::new(file).map_err(damaged)?, |number, row| {
            take(number + 1, cells(&row).map_err(|error| error.at(format_args!("row {}", number + 1)))?)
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
