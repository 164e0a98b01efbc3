//! Parquet, with the image, audio and class columns of Hugging Face's `datasets`.

use std::ops::Range;
use std::sync::Arc;

use loader_base::{Error, Result, ensure, error, text};
use loader_format::Dtype;
use loader_store::Location;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetStatisticsPolicy};
use parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use serde_json::{Map, Value};

use super::parquet_file::ParquetFile;
use super::parquet_values::{self, Typed, columns};
use super::pieces::{self, Content, FileKind, Piece, RowReader, SourceFile, Sources};
use super::record::{self, Cell};
use super::spool::Spool;

/// Rows may be whole images, so few are held at once.
const BATCH_ROWS: usize = 64;
const MAX_EXTENSION: usize = 7;
/// A row is taken to need at least this many bytes, however well a dictionary has shrunk it.
const SMALLEST_ROW: u64 = 64;

/// For each column whose classes are listed, their names in order.
pub type ListedClasses = Vec<(String, Vec<String>)>;

/// Reports a Parquet error as damage, unless it wraps an error of the store.
fn damaged(cause: ParquetError) -> Error {
    let mut inner: Option<&(dyn std::error::Error + 'static)> = std::error::Error::source(&cause);
    if let Some(failed) = inner.and_then(|it| it.downcast_ref::<std::io::Error>()) {
        inner = failed.get_ref().map(|it| it as _);
    }
    let ours = inner.and_then(|it| it.downcast_ref::<Error>()).cloned();
    ours.unwrap_or_else(|| {
        error!(Data, "it is damaged, or not a whole Parquet file ({cause}); copy it again")
    })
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

pub(crate) fn size_of_row(row: &Row) -> usize {
    row.get_column_iter().map(|(_, field)| size_of_field(field)).sum()
}

fn holds_bytes(value: Typed<'_>) -> bool {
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
fn flatten(column: String, value: Typed<'_>, cells: &mut Vec<(String, Cell)>) -> Result<()> {
    match (value.field, bytes_and_path(value.field)) {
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
        _ if !holds_bytes(value) => cells.push(match dtype(value) {
            Some(dtype) => (column, Cell::Numbers(value.to_json(), dtype)),
            None => (column, Cell::Value(value.to_json())),
        }),
        (Field::Bytes(bytes), _) => cells.push((column, Cell::Blob(bytes.data().into(), None))),
        (Field::Group(group), _) => {
            for (name, member) in columns(group, value.declared) {
                flatten(format!("{column}_{name}"), member, cells)?;
            }
        }
        _ => {
            for (position, element) in value.elements().enumerate() {
                flatten(format!("{column}_{position}"), element, cells)?;
            }
        }
    }
    Ok(())
}

/// Returns the names that `datasets` wrote for each `ClassLabel`, alone or in a list.
fn listed_classes(reader: &dyn FileReader) -> ListedClasses {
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

fn schema_of(reader: &dyn FileReader) -> TypePtr {
    reader.metadata().file_metadata().schema_descr().root_schema_ptr()
}

/// Opens these row groups of a file. `input` may be called twice.
fn open_groups<R: ChunkReader + 'static>(
    input: impl Fn() -> Result<R>,
    groups: Range<u64>,
) -> Result<SerializedFileReader<R>> {
    let open = |options: ReadOptionsBuilder| {
        let groups = groups.clone();
        let is_ours = Box::new(move |_: &_, group: usize| groups.contains(&(group as u64)));
        let options =
            options.with_predicate(is_ours).with_column_stats_policy(ParquetStatisticsPolicy::SkipAll);
        SerializedFileReader::new_with_options(input()?, options.build()).map_err(damaged)
    };
    let reader = open(ReadOptionsBuilder::new())?;
    match parquet_values::with_int96_as_bytes(&schema_of(&reader)).map_err(damaged)? {
        Some(schema) => {
            open(ReadOptionsBuilder::new().with_parquet_schema(SchemaDescriptor::new(schema).into()))
        }
        None => Ok(reader),
    }
}

/// Calls `take` with each row of a whole file, numbered from 1. Returns the classes that the file lists.
fn for_each_row<R: ChunkReader + 'static>(
    input: impl Fn() -> Result<R>,
    take: &mut dyn FnMut(u64, Row, &Type) -> Result<()>,
) -> Result<ListedClasses> {
    loader_base::error::foreign_reader(|| {
        let reader = open_groups(input, 0..u64::MAX)?;
        let (rows, schema) = (reader.get_row_iter(None).map_err(damaged)?, schema_of(&reader));
        for (number, row) in (1..).zip(rows.with_batch_size(BATCH_ROWS)) {
            take(number, row.map_err(damaged)?, &schema)?;
        }
        Ok(listed_classes(&reader))
    })
}

pub(crate) fn cells(row: &Row, schema: &Type) -> Result<Vec<(String, Cell)>> {
    let mut cells = Vec::new();
    columns(row, schema).try_for_each(|(column, value)| flatten(column.clone(), value, &mut cells))?;
    Ok(cells)
}

/// Cuts a file into pieces. A piece is one row group, or several small ones.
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

/// Returns the schema with only these columns, or `None` for all. The file must have the first of them.
fn projection(schema: &Type, columns: &[String]) -> Result<Option<Type>> {
    let Some(column) = columns.first() else { return Ok(None) };
    let names = || schema.get_fields().iter().map(|field| field.name());
    ensure!(
        names().any(|name| name == column),
        Data,
        "it has no column {column:?}, only {}; choose one with --text-column or --tokens-column",
        text::first_so_many(names().map(text::excerpt), 20)
    );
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
    schema: TypePtr,
    first_row: u64,
    count: u64,
}

impl Rows {
    pub fn open(file: &SourceFile, piece: &Piece, columns: &[String], scratch: &Spool) -> Result<Self> {
        let input = ParquetFile::open(file, scratch)?;
        let open = |held: Vec<Range<u64>>| {
            open_groups(|| input.holding(held.clone()), piece.range.clone().unwrap_or(0..u64::MAX))
        };
        let reader = open(Vec::new())?;
        let projection = projection(&schema_of(&reader), columns)?;
        let schema = projection.clone().map_or_else(|| schema_of(&reader), Arc::new);
        let is_wanted = |chunk: &&ColumnChunkMetaData| {
            columns.is_empty() || chunk.column_path().parts().first().is_some_and(|it| columns.contains(it))
        };
        let chunks =
            reader.metadata().row_groups().iter().flat_map(|group| group.columns()).filter(is_wanted);
        let ranges = chunks.map(ColumnChunkMetaData::byte_range).map(|(start, length)| start..start + length);
        let reader = match input {
            ParquetFile::Local(_) => reader,
            ParquetFile::Remote { .. } => open(ranges.collect())?,
        };
        let rows = RowIter::from_file_into(Box::new(reader)).project(projection).map_err(damaged)?;
        let first_row = piece.first_row.unwrap_or(0);
        Ok(Self { rows: rows.with_batch_size(BATCH_ROWS), schema, first_row, count: 0 })
    }
}

impl RowReader for Rows {
    fn next_row(&mut self) -> Result<Option<pieces::Row>> {
        let number = self.count;
        self.count += 1;
        let located = |cause| damaged(cause).at(format_args!("row {}", self.first_row + number));
        let row = self.rows.next().transpose().map_err(located)?;
        Ok(row.map(|row| pieces::Row::new(number, Content::Parquet(row, self.schema.clone()))))
    }
}

/// Hands `take` the cells of each row, numbered from 1, and holds only a few rows at a time.
pub(crate) fn read_cells(
    file: std::fs::File,
    mut take: impl FnMut(u64, Vec<(String, Cell)>) -> Result<()>,
) -> Result<()> {
    let input = || file.try_clone().map_err(|cause| Error::io("open", "it", cause));
    for_each_row(input, &mut |number, row, schema| {
        take(number, cells(&row, schema).map_err(|error| error.at(format_args!("row {number}")))?)
    })?;
    Ok(())
}

/// Hands `take` each row of a table of labels, numbered from 1. An embedded file stands for its path.
pub(crate) fn read_values(
    bytes: bytes::Bytes,
    take: &mut dyn FnMut(u64, Map<String, Value>),
) -> Result<ListedClasses> {
    let to_json = |value: Typed<'_>| match (value.field, bytes_and_path(value.field)) {
        (_, Some((_, path))) => path.to_json_value(),
        // Some writers do not mark their strings as text.
        (Field::Bytes(bytes), _) if holds_bytes(value) => bytes.as_utf8().map_or(Value::Null, Value::from),
        _ => value.to_json(),
    };
    for_each_row(|| Ok(bytes.clone()), &mut |number, row, schema| {
        take(number, columns(&row, schema).map(|(name, it)| (name.clone(), to_json(it))).collect());
        loader_base::interrupt::check()
    })
}
