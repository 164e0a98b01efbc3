//! Chosen columns: values from each sample's JSON, in a Parquet file for each shard.
//!
//! Any Parquet reader can use the files. Ours also checks a note in the footer, which ties the file to its
//! shard and holds a checksum of each column's values.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use loader_base::error::foreign;
use loader_base::{Error, Result, ensure, error, text};
use parquet::basic::{Compression, LogicalType, Repetition, Type as PhysicalType};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{ChunkReader, Length, SerializedPageReader};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;
use serde::{Deserialize, Serialize};

use super::index::Summary;
use super::json_path::{self, Unmatched};
use super::values::{Value, ValueType, Values};
use super::{Digest, array, compression, json};

/// Hugging Face's `datasets` passes over folders that are named like this.
pub const FOLDER: &str = "__columns__";
pub const SUFFIX: &str = ".parquet";
pub const KEY: &str = "__key__";
pub const MAX_SIZE: u64 = 16 << 30;
const MAX_COLUMNS: usize = 1024;
const MAX_GUNZIPPED: u64 = 128 << 20;
const NOTE_KEY: &str = "shardline";
/// The size of a Parquet file's trailer, which is the footer's length and `PAR1`.
const TRAILER: usize = 8;

#[derive(Serialize, Deserialize)]
struct Note {
    digest: Digest,
    columns: BTreeMap<String, NotedColumn>,
}

#[derive(Serialize, Deserialize)]
struct NotedColumn {
    /// The column's type, or `None` if the shard has no value for it.
    #[serde(rename = "type")]
    value_type: Option<ValueType>,
    checksum: u32,
}

/// Returns the paths as they are stored: in order, and each once.
pub fn checked_names(names: impl IntoIterator<Item = String>) -> Result<Vec<String>> {
    let mut names: Vec<String> = names.into_iter().collect();
    names.sort_unstable();
    names.dedup();
    ensure!(names.len() <= MAX_COLUMNS, Usage, "there may be at most {MAX_COLUMNS} columns");
    match names.iter().find(|name| name.is_empty() || [KEY, "__index__"].contains(&name.as_str())) {
        Some(name) => Err(error!(
            Usage,
            "{name:?} cannot be a column; give a path into the JSON, such as quality.score"
        )),
        None => Ok(names),
    }
}

/// Returns the value at each path of a JSON member, or `None` if that cannot be read.
pub fn values_in(member: &[u8], is_gzipped: bool, paths: &[String]) -> Result<Option<Vec<Value<'static>>>> {
    let mut plain = Vec::new();
    if is_gzipped && compression::gunzip(member, MAX_GUNZIPPED, &mut plain).is_err() {
        return Ok(None);
    }
    let Ok(document) = str::from_utf8(if is_gzipped { &plain } else { member }) else { return Ok(None) };
    let wanted = paths.iter().map(|path| Some(path.as_str()));
    let Ok(found) =
        json_path::select_each(document.trim_start_matches('\u{feff}'), wanted, Unmatched::Missing)
    else {
        return Ok(None);
    };
    let value = |(path, found): (&String, Option<String>)| {
        let value = found.map_or(Ok(Value::Missing), |found| parse_value(&found));
        value.map_err(|error| error.at(format_args!("column {path:?}")))
    };
    paths.iter().zip(found).map(value).collect::<Result<_>>().map(Some)
}

/// Parses a single value of JSON, which must not be empty.
pub fn parse_value(literal: &str) -> Result<Value<'static>> {
    let unfit = |why: &str| error!(Data, "{} {why}", text::excerpt(literal));
    match literal.as_bytes()[0] {
        b'n' => Ok(Value::Missing),
        b't' | b'f' => Ok(Value::Bool(literal == "true")),
        b'[' | b'{' => {
            Err(unfit("is not a single value; name one inside it, as in scores.0 or quality.score"))
        }
        b'"' => match serde_json::from_str::<String>(literal) {
            Ok(string) => Ok(Value::Text(string.into_bytes().into())),
            Err(_) => Err(unfit("is not valid Unicode; correct it")),
        },
        _ if literal.contains(['.', 'e', 'E']) || json::NON_FINITE.contains(&literal) => {
            literal.parse().map(Value::Float).map_err(|_| unfit("is not a number"))
        }
        _ => literal.parse().map(Value::Int).map_err(|_| unfit("does not fit int64; store it as text")),
    }
}

/// Encodes a shard's file of columns. `columns` are in the order of their names.
pub fn encode(digest: Digest, keys: &Values, columns: &[(String, Values)]) -> Result<Vec<u8>> {
    write_file(digest, keys, columns).map_err(|cause| error!(Internal, "cannot write columns ({cause})"))
}

fn write_file(digest: Digest, keys: &Values, columns: &[(String, Values)]) -> Result<Vec<u8>, ParquetError> {
    let lossy: Vec<_> = (0..keys.len()).map(|row| text::name(keys.text_at(row))).collect();
    let mut keys: Values = lossy.iter().map(|key| key.as_bytes()).collect();
    keys.widen(Some(ValueType::Text)).expect("keys are text");
    let named = columns.iter().map(|(name, values)| (name.as_str(), values));
    let all: Vec<(&str, &Values)> = [(KEY, &keys)].into_iter().chain(named).collect();

    let noted = |&(name, values): &(&str, &Values)| {
        (name.to_owned(), NotedColumn { value_type: values.value_type(), checksum: values.checksum() })
    };
    let note = serde_json::json!(Note { digest, columns: all.iter().map(noted).collect() }).to_string();
    let properties = WriterProperties::builder()
        .set_created_by(NOTE_KEY.into())
        .set_compression(Compression::ZSTD(Default::default()))
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_key_value_metadata(Some(vec![KeyValue::new(NOTE_KEY.into(), note)]));
    let fields =
        all.iter().map(|(name, values)| field(name, values.value_type())).collect::<Result<_, _>>()?;
    let schema = Type::group_type_builder("schema").with_fields(fields).build()?;

    let mut file = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties.build()))?;
    let mut group = file.next_row_group()?;
    for (_, values) in all {
        write_column(group.next_column()?.expect("the schema has every column"), values)?;
    }
    group.close()?;
    file.into_inner()
}

fn field(name: &str, value_type: Option<ValueType>) -> Result<Arc<Type>, ParquetError> {
    let (physical, logical) = match value_type {
        Some(ValueType::Bool) => (PhysicalType::BOOLEAN, None),
        Some(ValueType::Int64) => (PhysicalType::INT64, None),
        Some(ValueType::Float64) | None => (PhysicalType::DOUBLE, None),
        Some(ValueType::Text) => (PhysicalType::BYTE_ARRAY, Some(LogicalType::String)),
    };
    let field = Type::primitive_type_builder(name, physical).with_repetition(Repetition::OPTIONAL);
    field.with_logical_type(logical).build().map(Arc::new)
}

fn write_column(mut column: SerializedColumnWriter<'_>, values: &Values) -> Result<(), ParquetError> {
    fn write<T: DataType>(
        column: &mut SerializedColumnWriter<'_>,
        values: &Values,
        element: impl Fn(usize) -> T::T,
    ) -> Result<usize, ParquetError> {
        let levels: Vec<i16> = values.present().iter().map(|&is_present| is_present.into()).collect();
        let elements: Vec<_> = (0..values.len()).filter(|&row| values.present()[row]).map(element).collect();
        column.typed::<T>().write_batch(&elements, Some(&levels), None)
    }
    let words = values.words();
    match values.value_type() {
        Some(ValueType::Bool) => write::<BoolType>(&mut column, values, |row| words[row] != 0),
        Some(ValueType::Int64) => write::<Int64Type>(&mut column, values, |row| words[row] as i64),
        Some(ValueType::Float64) | None => {
            write::<DoubleType>(&mut column, values, |row| f64::from_bits(words[row]))
        }
        Some(ValueType::Text) => {
            write::<ByteArrayType>(&mut column, values, |row| ByteArray::from(values.text_at(row).to_vec()))
        }
    }?;
    column.close()
}

fn damaged() -> Error {
    error!(
        Data,
        "it is damaged, or belongs to other data; run `shardtool index --overwrite` on shards that you trust"
    )
}

/// The metadata of a Parquet file of chosen columns.
pub struct Footer {
    metadata: ParquetMetaData,
    note: Note,
    rows: usize,
}

impl Footer {
    /// Returns the length of a file's footer, given the last bytes of the file.
    pub fn length(tail: &[u8]) -> Result<u64> {
        let trailer = tail.last_chunk::<TRAILER>().ok_or_else(damaged)?;
        Ok(u64::from(u32::from_le_bytes(array(trailer, 0))) + TRAILER as u64)
    }

    pub fn decode(tail: &[u8], shard: &Summary) -> Result<Self> {
        let start = tail.len().checked_sub(Self::length(tail)? as usize).ok_or_else(damaged)?;
        let decoded = foreign(|| ParquetMetaDataReader::decode_metadata(&tail[start..tail.len() - TRAILER]));
        let metadata = decoded.ok().and_then(Result::ok).ok_or_else(damaged)?;
        let mut pairs = metadata.file_metadata().key_value_metadata().into_iter().flatten();
        let note = pairs.find(|pair| pair.key == NOTE_KEY).and_then(|pair| pair.value.as_deref());
        let note: Note = note.and_then(|note| serde_json::from_str(note).ok()).ok_or_else(damaged)?;
        if note.digest != shard.digest || metadata.num_row_groups() != 1 {
            return Err(damaged());
        }
        Ok(Self { metadata, note, rows: shard.samples as usize })
    }

    /// Checks every column of a whole file.
    pub fn check(file: Bytes, shard: &Summary) -> Result<Self> {
        let footer = Self::decode(&file, shard)?;
        footer.note.columns.keys().try_for_each(|name| footer.column_of_file(name, &file).map(drop))?;
        Ok(footer)
    }

    /// Returns the chosen columns, and their types.
    pub fn types(&self) -> BTreeMap<String, Option<ValueType>> {
        let chosen = self.note.columns.iter().filter(|(name, _)| *name != KEY);
        chosen.map(|(name, column)| (name.clone(), column.value_type)).collect()
    }

    fn chunk(&self, name: &str) -> Result<&ColumnChunkMetaData> {
        let mut chunks = self.metadata.row_group(0).columns().iter();
        chunks.find(|chunk| chunk.column_descr().name() == name).ok_or_else(damaged)
    }

    /// Returns where a column is in a file of `size` bytes.
    pub fn range(&self, name: &str, size: u64) -> Result<Range<u64>> {
        let chunk = self.chunk(name)?;
        let (start, length) = foreign(|| chunk.byte_range()).map_err(|_| damaged())?;
        (length > 0 && start + length <= size).then_some(start..start + length).ok_or_else(damaged)
    }

    /// Reads a column from the bytes at its [`range`](Self::range), which begins at `start`.
    pub fn column(&self, name: &str, start: u64, bytes: Bytes) -> Result<Values> {
        let chunk = self.chunk(name)?;
        let noted = self.note.columns.get(name).ok_or_else(damaged)?;
        let read = foreign(|| read_column(chunk, Chunk { start, bytes }, self.rows)).ok().flatten();
        let is_right = |values: &Values| values.len() == self.rows && values.checksum() == noted.checksum;
        let mut values = read.filter(is_right).ok_or_else(damaged)?;
        values.widen(noted.value_type).map_err(|_| damaged())?;
        Ok(values)
    }

    /// Reads a column from the whole file.
    pub fn column_of_file(&self, name: &str, file: &Bytes) -> Result<Values> {
        let range = self.range(name, file.len() as u64)?;
        self.column(name, range.start, file.slice(range.start as usize..range.end as usize))
    }
}

fn read_column(metadata: &ColumnChunkMetaData, chunk: Chunk, rows: usize) -> Option<Values> {
    fn read<T: DataType>(
        mut reader: ColumnReaderImpl<T>,
        rows: usize,
        value: impl Fn(&T::T) -> Value<'_>,
    ) -> Option<Values> {
        let (mut levels, mut elements) = (Vec::new(), Vec::new());
        reader.read_records(rows, Some(&mut levels), None, &mut elements).ok()?;
        let mut elements = elements.iter();
        let mut values = Values::default();
        for level in levels {
            values.push(&if level == 0 { Value::Missing } else { value(elements.next()?) }).ok()?;
        }
        Some(values)
    }
    let pages = SerializedPageReader::new(Arc::new(chunk), metadata, rows, None).ok()?;
    match get_column_reader(metadata.column_descr_ptr(), Box::new(pages)) {
        ColumnReader::BoolColumnReader(reader) => read(reader, rows, |&truth| Value::Bool(truth)),
        ColumnReader::Int64ColumnReader(reader) => read(reader, rows, |&whole| Value::Int(whole)),
        ColumnReader::DoubleColumnReader(reader) => read(reader, rows, |&real| Value::Float(real)),
        ColumnReader::ByteArrayColumnReader(reader) => {
            read(reader, rows, |text| Value::Text(text.data().into()))
        }
        _ => None,
    }
}

/// One column's bytes, at their place in the file.
struct Chunk {
    start: u64,
    bytes: Bytes,
}

impl Length for Chunk {
    fn len(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl ChunkReader for Chunk {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(self.get_bytes(start, self.len().saturating_sub(start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.bytes.get_bytes(start.wrapping_sub(self.start), length)
    }
}
