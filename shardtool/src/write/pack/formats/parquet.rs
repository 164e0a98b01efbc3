//! Reads the rows of Parquet, and the class names that Hugging Face's `datasets` stores with them.

use std::ops::Range;
use std::sync::Arc;

use loader_base::{Error, Result, ensure, error, text};
use loader_format::in_place::Source;
use loader_store::Location;
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader,
    ParquetStatisticsPolicy, RowGroupMetaData,
};
use parquet::file::reader::ChunkReader;
use parquet::record::reader::{ReaderIter, TreeBuilder};
use parquet::record::{Field, Row};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type};
use serde_json::{Map, Value};

use super::parquet_cells::{bytes_and_path, cells, holds_bytes};
use super::parquet_file::ParquetFile;
use super::parquet_pages::{MIN_IN_PLACE, NotedPages, Places, RowGroup, can_be_read_in_parts, is_binary};
use super::parquet_values::{self, Typed, columns};
use super::pieces::{self, Content, Copied, FileKind, Piece, RowReader, SourceFile, Sources};
use super::record::Cell;
use super::spool::Spool;

/// Rows may be whole images, so few are held at once.
const BATCH_ROWS: usize = 64;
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

/// Returns the names that `datasets` wrote for each `ClassLabel`, alone or in a list.
fn listed_classes(metadata: &ParquetMetaData) -> ListedClasses {
    let pairs = metadata.file_metadata().key_value_metadata().into_iter().flatten();
    let text = pairs.filter(|pair| pair.key == "huggingface").find_map(|pair| pair.value.as_deref());
    let described: Value = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let names = |feature: &Value| {
        let mut places = [feature, &feature["feature"], &feature[0]].into_iter();
        places.find_map(|it| serde_json::from_value(it["names"].clone()).ok())
    };
    let features = described["info"]["features"].as_object().into_iter().flatten();
    features.filter_map(|(column, feature)| Some((column.clone(), names(feature)?))).collect()
}

/// Reads a file's footer.
fn read_metadata(input: &impl ChunkReader) -> Result<ParquetMetaData> {
    let read = |options: ParquetMetaDataOptions| {
        let options = options.with_column_stats_policy(ParquetStatisticsPolicy::SkipAll);
        ParquetMetaDataReader::new()
            .with_metadata_options(Some(options))
            .parse_and_finish(input)
            .map_err(damaged)
    };
    let metadata = read(ParquetMetaDataOptions::new())?;
    let schema = metadata.file_metadata().schema_descr().root_schema_ptr();
    match parquet_values::with_int96_as_bytes(&schema).map_err(damaged)? {
        Some(schema) => read(ParquetMetaDataOptions::new().with_schema(SchemaDescriptor::new(schema).into())),
        None => Ok(metadata),
    }
}

/// Calls `take` with each row of a whole file, numbered from 1. Returns the classes that the file lists.
fn for_each_row(
    file: ParquetFile,
    take: &mut dyn FnMut(u64, Row, &Type) -> Result<()>,
) -> Result<ListedClasses> {
    loader_base::error::foreign_reader(|| {
        let mut rows = Rows::of_file(file, 0..u64::MAX, &[])?;
        while let Some(row) = rows.next()? {
            take(rows.count, row, rows.schema.root_schema())?;
        }
        Ok(rows.classes())
    })
}

/// Cuts a file into pieces. A piece is one row group, or several small ones.
pub fn cut(location: &Location, stem: &str, piece_size: u64, scratch: &Spool) -> Result<Sources> {
    let file = SourceFile::new(location, stem, FileKind::Parquet)?;
    let metadata = read_metadata(&ParquetFile::open(&file, scratch)?)?;
    // From a server without ranges, each piece would take a copy of the whole file.
    let piece_size = if location.has_ranges()? { piece_size } else { u64::MAX };
    let mut pieces: Vec<Piece> = Vec::new();
    let mut first_row = 0u64;
    for (number, group) in (0..).zip(metadata.row_groups()) {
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
    let classes = Some(listed_classes(&metadata)).filter(|found| !found.is_empty());
    Ok(Sources { classes, copied: copied_in_place(&metadata), ..Sources::of_file(file, pieces) })
}

/// Returns the schema with only these columns, or `None` for all. The file must have the first of them.
fn projection(schema: &Type, columns: &[String]) -> Result<Option<Type>> {
    let Some(column) = columns.first() else { return Ok(None) };
    let names = || schema.get_fields().iter().map(|field| field.name());
    ensure!(
        names().any(|name| name == column),
        Data,
        "it has no column {column:?}, only {}; choose one with --text-column, --chat-column or --tokens-column",
        text::first_so_many(names().map(text::excerpt), 20)
    );
    let wanted = schema.get_fields().iter().filter(|field| columns.iter().any(|it| it == field.name()));
    Type::group_type_builder(schema.name())
        .with_fields(wanted.cloned().collect())
        .build()
        .map(Some)
        .map_err(damaged)
}

/// Estimates what a pack in place must copy of a file.
fn copied_in_place(metadata: &ParquetMetaData) -> Copied {
    let mut copied = Copied::default();
    for chunk in metadata.row_groups().iter().flat_map(RowGroupMetaData::columns) {
        let (size, values) = (chunk.uncompressed_size().max(0) as u64, chunk.num_values().max(1) as u64);
        let is_large = is_binary(chunk) && size / values >= MIN_IN_PLACE as u64;
        if is_large && can_be_read_in_parts(chunk) {
            continue;
        }
        copied.bytes = copied.bytes.saturating_add(size);
        if is_large {
            let codec = chunk.compression().to_string();
            copied.codec = codec.split('(').next().map(String::from);
        }
    }
    copied
}

/// The rows of consecutive row groups.
pub struct Rows {
    file: Arc<ParquetFile>,
    metadata: ParquetMetaData,
    /// The columns that are read.
    schema: SchemaDescPtr,
    /// The row groups that have not been begun, and the first one that has not been fetched.
    groups: Range<usize>,
    unfetched: usize,
    rows: Option<ReaderIter>,
    /// The file's name and the present group's pages, if values are left in place.
    in_place: Option<(Arc<Source>, NotedPages)>,
    /// The number of the first row in the file, and of the rows that have been read.
    first_row: u64,
    count: u64,
}

impl Rows {
    pub fn open(file: &SourceFile, piece: &Piece, columns: &[String], scratch: &Spool) -> Result<Self> {
        let groups = piece.range.clone().unwrap_or(0..u64::MAX);
        let in_place = file.as_source().map(|source| (source, NotedPages::default()));
        let rows = Self::of_file(ParquetFile::open(file, scratch)?, groups, columns)?;
        Ok(Self { in_place, first_row: piece.first_row.unwrap_or(0), ..rows })
    }

    pub fn of_file(file: ParquetFile, groups: Range<u64>, columns: &[String]) -> Result<Self> {
        let metadata = read_metadata(&file)?;
        let whole = metadata.file_metadata().schema_descr_ptr();
        let projected = projection(whole.root_schema(), columns)?;
        let schema = projected.map_or(whole, |it| SchemaDescriptor::new(it.into()).into());
        let groups = groups.start as usize..metadata.num_row_groups().min(groups.end as usize);
        let file = Arc::new(file);
        Ok(Self {
            file,
            metadata,
            schema,
            groups,
            unfetched: 0,
            rows: None,
            in_place: None,
            first_row: 0,
            count: 0,
        })
    }

    pub fn classes(&self) -> ListedClasses {
        listed_classes(&self.metadata)
    }

    /// Returns the name that the first cell of each binary column has, such as `image` or `pages_0`.
    pub fn binary_columns(&self) -> Vec<String> {
        let name = |chunk: &ColumnChunkMetaData| {
            let path = chunk.column_path().parts().join(".");
            let path = path.strip_suffix(".bytes").unwrap_or(&path);
            path.replace(".list.element", "_0").replace(".list.item", "_0").replace('.', "_")
        };
        let chunks = self.metadata.row_groups().iter().take(1).flat_map(RowGroupMetaData::columns);
        let is_bytes =
            |it: &&ColumnChunkMetaData| is_binary(it) && it.column_type() == parquet::basic::Type::BYTE_ARRAY;
        chunks.filter(is_bytes).map(name).collect()
    }

    /// Fetches the wanted columns of a row group, and of as many after it as may be held.
    fn fetch(&mut self, first: usize) -> Result<()> {
        let wanted = |chunk: &&ColumnChunkMetaData| {
            let mut names = self.schema.root_schema().get_fields().iter().map(|field| field.name());
            chunk.column_path().parts().first().is_some_and(|column| names.any(|name| name == column))
        };
        let (mut ranges, mut bytes) = (Vec::new(), 0u64);
        for number in first..self.groups.end {
            let chunks = self.metadata.row_group(number).columns().iter().filter(wanted);
            let more: Vec<_> =
                chunks.map(|it| it.byte_range()).map(|(start, length)| start..start + length).collect();
            bytes += more.iter().map(|range| range.end - range.start).sum::<u64>();
            if number > first && bytes > self.file.most_held() {
                break;
            }
            ranges.extend(more);
            self.unfetched = number + 1;
        }
        self.file.hold(ranges)
    }

    fn begin_group(&mut self, number: usize) -> Result<ReaderIter> {
        if number >= self.unfetched {
            self.fetch(number)?;
        }
        let pages = self.in_place.as_mut().map(|(_, pages)| {
            *pages = NotedPages::default();
            &*pages
        });
        let group = RowGroup { file: &self.file, metadata: self.metadata.row_group(number), pages };
        TreeBuilder::new().with_batch_size(BATCH_ROWS).as_iter(self.schema.clone(), &group).map_err(damaged)
    }

    fn next(&mut self) -> Result<Option<Row>> {
        let number = self.first_row + self.count;
        let located = |error: Error| error.at(format_args!("row {number}"));
        loop {
            if let Some(row) = self.rows.as_mut().and_then(Iterator::next) {
                self.count += 1;
                return row.map(Some).map_err(damaged).map_err(located);
            }
            self.rows = None;
            let Some(group) = self.groups.next() else { return Ok(None) };
            self.rows = Some(self.begin_group(group).map_err(located)?);
        }
    }
}

impl RowReader for Rows {
    fn next_row(&mut self) -> Result<Option<pieces::Row>> {
        let Some(row) = self.next()? else { return Ok(None) };
        let places = self.in_place.as_ref().map(|(source, pages)| pages.places(&row, source));
        let content = Content::Parquet(row, self.schema.root_schema_ptr(), places.unwrap_or_default());
        Ok(Some(pieces::Row::new(self.count - 1, content)))
    }
}

/// Hands `take` the cells of each row, numbered from 1, and holds only a few rows at a time.
pub(crate) fn read_cells(
    file: std::fs::File,
    mut take: impl FnMut(u64, Vec<(String, Cell)>) -> Result<()>,
) -> Result<()> {
    for_each_row(ParquetFile::Local(file), &mut |number, row, schema| {
        take(
            number,
            cells(&row, schema, &Places::new(), false)
                .map_err(|error| error.at(format_args!("row {number}")))?,
        )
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
    for_each_row(ParquetFile::InMemory(bytes), &mut |number, row, schema| {
        take(number, columns(&row, schema).map(|(name, it)| (name.clone(), to_json(it))).collect());
        loader_base::interrupt::check()
    })
}
