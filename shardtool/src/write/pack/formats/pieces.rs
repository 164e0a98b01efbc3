//! Files of rows or tokens, cut into pieces that can each be read without the others.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::{Result, ensure, error, parallel};
use loader_format::in_place::Source;
use loader_format::{Digester, Dtype};
use loader_store::Location;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::mds::{self, MdsShard};
use super::parquet::{self, ListedClasses};
use super::parquet_pages::Places;
use super::record::Cell;
use super::spool::Spool;
use super::{Format, NamedFile, flat, jsonl, megatron, parquet_cells, reading, stem, tfrecord};
use crate::write::pack::Options;
use crate::write::pack::members::changed_while_packing;

/// A shuffle buffer mixes about this many pieces, where the format lets them be that small.
const PIECES_IN_A_BUFFER: u64 = 256;
/// The assumed ratio of a compressed file's content to its size, until it has been read.
pub(crate) const USUAL_EXPANSION: u64 = 3;

#[derive(Clone, Serialize, Deserialize)]
pub enum FileKind {
    JsonLines { encoding: Option<String> },
    Parquet,
    TfRecord,
    Mds(MdsShard),
    Megatron(megatron::Header),
    Flat(flat::Extent),
}

/// A file of rows or tokens. `L` is `String` when it is sent to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct SourceFile<L = Location> {
    pub location: L,
    /// The start of its rows' keys.
    pub stem: String,
    pub size: u64,
    pub version: Option<i64>,
    pub kind: FileKind,
    /// Its path in the source, if shards refer to its values.
    pub name_in_place: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    pub file: usize,
    /// Bytes of JSON Lines, row groups of Parquet, documents of Megatron or flat tokens. `None` is all of it.
    pub range: Option<Range<u64>>,
    /// The number of its first row, if that is known without reading the file up to it.
    pub first_row: Option<u64>,
    /// About how many bytes it holds once it is decompressed.
    pub size: u64,
}

pub struct Row {
    /// The row's number within its piece, from 0.
    pub number: u64,
    /// Where a line of JSON is, for messages.
    pub line: Option<jsonl::Place>,
    pub content: Content,
}

/// A row in the form in which its file stores it. Other threads parse it.
pub enum Content {
    Line(Vec<u8>),
    /// A row, the schema of its columns, and the places of the values that stay in the file.
    Parquet(::parquet::record::Row, ::parquet::schema::types::TypePtr, Places),
    Example(Vec<u8>),
    Mds(Vec<u8>),
    Tokens(TokenRun),
}

/// A document of a binary file, or a part of a long one.
pub struct TokenRun {
    pub bytes: Vec<u8>,
    /// Where those are in the file.
    pub offset: u64,
    pub dtype: Dtype,
    pub is_first: bool,
    pub is_last: bool,
}

impl TokenRun {
    pub const MAX_TOKENS: u64 = 1 << 16;
}

pub trait RowReader {
    fn next_row(&mut self) -> Result<Option<Row>>;
}

#[derive(Default)]
pub struct Sources {
    pub files: Vec<SourceFile>,
    pub pieces: Vec<Piece>,
    /// For each column whose classes the files list, their names in order.
    pub classes: Option<ListedClasses>,
    pub copied: Copied,
}

/// What a pack in place would have to copy, going by the files' footers.
#[derive(Default)]
pub struct Copied {
    pub bytes: u64,
    /// A codec that keeps large values from staying in place, if there is one.
    pub codec: Option<String>,
}

impl Piece {
    pub fn whole(size: u64) -> Self {
        Self { file: 0, range: None, first_row: Some(0), size }
    }

    /// Cuts `0..count` every `step`, into pieces whose rows cannot be numbered without those before them.
    pub fn every(step: u64, count: u64, bytes_each: u64) -> impl Iterator<Item = Self> {
        (0..count).step_by(step as usize).map(move |start| {
            let end = count.min(start.saturating_add(step));
            let first_row = (start == 0).then_some(0);
            Self { file: 0, range: Some(start..end), first_row, size: (end - start) * bytes_each }
        })
    }

    pub fn key(&self, stem: &str, row: u64) -> String {
        let slash = if stem.is_empty() || stem.ends_with('/') { "" } else { "/" };
        match self.first_row {
            Some(first) => format!("{stem}{slash}{:09}", first + row),
            None => format!("{stem}{slash}{:015}-{row:09}", self.range.as_ref().map_or(0, |it| it.start)),
        }
    }
}

/// Joins pieces that follow each other in a file. Parquet's stay apart, since each is fetched at once.
pub(crate) fn join_adjacent(pieces: &mut Vec<Piece>, files: &[SourceFile]) {
    pieces.dedup_by(|next, piece| match (&mut piece.range, &next.range) {
        (Some(range), Some(more))
            if piece.file == next.file
                && range.end == more.start
                && !matches!(files[piece.file].kind, FileKind::Parquet) =>
        {
            range.end = more.end;
            piece.size += next.size;
            true
        }
        _ => false,
    });
}

impl Row {
    pub fn new(number: u64, content: Content) -> Self {
        Self { number, line: None, content }
    }
}

impl Content {
    /// Returns about how many bytes the row holds.
    pub fn size(&self) -> usize {
        match self {
            Self::Line(bytes) | Self::Example(bytes) | Self::Mds(bytes) => bytes.len(),
            Self::Parquet(row, ..) => parquet_cells::size_of_row(row),
            Self::Tokens(run) => run.bytes.len(),
        }
    }

    /// Parses the row's cells. An error means that this row alone is bad.
    pub(crate) fn cells(self, file: &SourceFile) -> Result<Vec<(String, Cell)>> {
        self.cells_or_paths(file, false)
    }

    /// With `takes_paths`, an image that Parquet holds only by its path becomes that path.
    pub(crate) fn cells_or_paths(self, file: &SourceFile, takes_paths: bool) -> Result<Vec<(String, Cell)>> {
        match (self, &file.kind) {
            (Self::Line(line), _) => jsonl::cells(&line),
            (Self::Parquet(row, schema, places), _) => {
                let mut cells = parquet_cells::cells(&row, &schema, &places, takes_paths)?;
                let lacking: Vec<_> =
                    file.partitions().filter(|(name, _)| cells.iter().all(|it| it.0 != *name)).collect();
                cells.extend(lacking.into_iter().map(|(name, value)| (name, Cell::Value(value))));
                Ok(cells)
            }
            (Self::Example(record), _) => tfrecord::cells(&record),
            (Self::Mds(sample), FileKind::Mds(shard)) => shard.cells(&sample),
            _ => Err(error!(Internal, "this row has no columns")),
        }
    }
}

pub(crate) fn size_of_file(location: &Location) -> Result<u64> {
    location.size()?.ok_or_else(|| error!(NotFound, "there is no file {location}; check the path"))
}

impl<L> SourceFile<L> {
    pub(crate) fn with_location<M>(&self, location: M) -> SourceFile<M> {
        let Self { size, version, .. } = *self;
        let (stem, kind, name_in_place) = (self.stem.clone(), self.kind.clone(), self.name_in_place.clone());
        SourceFile { location, stem, size, version, kind, name_in_place }
    }
}

impl SourceFile {
    /// Notes the file's size and version as they are now.
    pub fn new(location: &Location, stem: &str, kind: FileKind) -> Result<Self> {
        let (size, version) = (size_of_file(location)?, location.version()?);
        Ok(Self { location: location.clone(), stem: stem.into(), size, version, kind, name_in_place: None })
    }

    /// Returns the columns that the file's folders stand for, if they are named `COLUMN=VALUE` as Hive names them.
    pub(crate) fn partitions(&self) -> impl Iterator<Item = (String, Value)> {
        const NULL: &str = "__HIVE_DEFAULT_PARTITION__";
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let folders = self.stem.rsplit('/').skip(1).filter_map(|folder| folder.split_once('='));
        folders.map(move |(name, text)| {
            let number = text.parse::<i64>().ok().filter(|number| number.to_string() == text);
            (
                decoded(name),
                if text == NULL {
                    Value::Null
                } else {
                    number.map_or_else(|| decoded(text).into(), Value::from)
                },
            )
        })
    }

    /// Returns the file as a shard refers to it, if its values stay in place.
    pub(crate) fn as_source(&self) -> Option<Arc<Source>> {
        Some(Arc::new(Source { name: self.name_in_place.clone()?, size: self.size }))
    }

    /// Returns about how many bytes the file holds, given whether it is compressed. Some servers do not tell its size.
    pub(crate) fn estimated_size(&self, is_compressed: bool) -> u64 {
        const UNKNOWN: u64 = 1 << 30;
        let size = if self.size == u64::MAX { UNKNOWN } else { self.size };
        if is_compressed { size.saturating_mul(USUAL_EXPANSION) } else { size }
    }

    /// Opens a piece. A format that can leave columns unread gives only `columns`, if there are any, and must have the
    /// first of them.
    pub fn open(&self, piece: &Piece, columns: &[String], scratch: &Spool) -> Result<PieceReader<'_>> {
        let open = || -> Result<Box<dyn RowReader>> {
            Ok(match &self.kind {
                FileKind::JsonLines { encoding } => {
                    Box::new(jsonl::Lines::open(self, piece, encoding.as_deref())?)
                }
                FileKind::Parquet => Box::new(parquet::Rows::open(self, piece, columns, scratch)?),
                FileKind::TfRecord => Box::new(tfrecord::open(&self.location)?),
                FileKind::Mds(shard) => Box::new(mds::Samples::open(&self.location, shard)?),
                FileKind::Megatron(header) => Box::new(megatron::Documents::open(self, header, piece)?),
                FileKind::Flat(extent) => Box::new(flat::Documents::open(self, extent, piece)?),
            })
        };
        Ok(PieceReader { file: self, rows: reading(&self.location, open)? })
    }

    /// Describes where a row is, for a message. An `exact` line number may need a read of the file up to that line.
    pub fn place(&self, piece: &Piece, number: u64, line: Option<jsonl::Place>, exact: bool) -> String {
        let location = &self.location;
        let in_file = piece.first_row.unwrap_or(0) + number;
        match (&self.kind, line) {
            (_, Some(line @ jsonl::Place::Offset(offset))) if exact => {
                let numbered = jsonl::lines_before(self, offset).map(|it| jsonl::Place::Number(it + 1));
                format!("{location}, {}", numbered.unwrap_or(line))
            }
            (_, Some(line)) => format!("{location}, {line}"),
            (FileKind::Mds(_), _) => format!("{location}, sample {number}"),
            (FileKind::TfRecord, _) => format!("{location}, record {number}"),
            (FileKind::Parquet, _) => format!("{location}, row {in_file}"),
            (_, _) if piece.first_row.is_some() => format!("{location}, document {in_file}"),
            (_, _) => {
                let start = piece.range.as_ref().map_or(0, |range| range.start);
                format!("{location}, document {number} after token {start}")
            }
        }
    }
}

/// Reads the rows of a piece. Its errors name the file and end the pack, since nothing after them can be read.
pub struct PieceReader<'a> {
    file: &'a SourceFile,
    rows: Box<dyn RowReader>,
}

impl<'a> PieceReader<'a> {
    pub fn new(file: &'a SourceFile, rows: impl RowReader + 'static) -> Self {
        Self { file, rows: Box::new(rows) }
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        let row = reading(&self.file.location, || self.rows.next_row());
        if !matches!(row, Ok(Some(_))) && self.file.location.version()? != self.file.version {
            return Err(changed_while_packing(&self.file.location));
        }
        row
    }
}

impl Sources {
    /// Cuts containers into pieces. Each comes with its path in the source. Only headers and footers are read.
    pub fn cut(containers: &[NamedFile], options: &Options, scratch: &Spool) -> Result<Self> {
        let mut stems = HashMap::default();
        for (_, format, name) in containers {
            if let Some(other) = stems.insert(stem(name, *format), name) {
                return Err(error!(
                    Usage,
                    "{other} and {name} would give their rows the same keys, and may be copies; move one, or name the others with a pattern"
                ));
            }
        }
        let piece_size = options.buffer_size().div_ceil(PIECES_IN_A_BUFFER);
        let cut = |(location, format, name): &NamedFile| {
            let stem = stem(name, *format);
            reading(location, || match format {
                Format::JsonLines => jsonl::cut(location, stem, piece_size, options.table.encoding),
                Format::Parquet => parquet::cut(location, stem, piece_size, scratch),
                Format::TfRecord => tfrecord::cut(location, stem),
                Format::Mds => mds::cut(location, stem),
                Format::Megatron => megatron::cut(location, stem, piece_size),
                Format::Tokens => flat::cut(location, stem, piece_size, options.tokens.dtype),
                Format::Files => Err(error!(
                    Usage,
                    "its format is unknown; name a folder or give --format, and save plain text or CSV as JSON Lines"
                )),
                Format::LeRobot => {
                    Err(error!(Usage, "it is part of a LeRobot dataset; name the dataset's folder"))
                }
                Format::Tar | Format::Zip => Err(error!(
                    Usage,
                    "an archive has no rows to take text or tokens from; unpack it, or pack it without the flags for tokens"
                )),
            })
        };
        let each = parallel::map(containers, parallel::io_threads(), cut)?;
        let mut all = Self::default();
        for (more, (location, ..)) in each.into_iter().zip(containers) {
            all.append(more).map_err(|error| error.at(location))?;
        }
        Ok(all)
    }

    pub fn of_file(file: SourceFile, pieces: impl IntoIterator<Item = Piece>) -> Self {
        Self { files: vec![file], pieces: pieces.into_iter().collect(), ..Self::default() }
    }

    pub fn append(&mut self, other: Self) -> Result<()> {
        if let Some(found) = other.classes {
            let is_same = *self.classes.get_or_insert_with(|| found.clone()) == found;
            ensure!(
                is_same,
                Data,
                "it names its classes differently from the files before it; pack them apart"
            );
        }
        self.copied.bytes = self.copied.bytes.saturating_add(other.copied.bytes);
        self.copied.codec = self.copied.codec.take().or(other.copied.codec);
        let before = self.files.len();
        self.pieces
            .extend(other.pieces.into_iter().map(|piece| Piece { file: before + piece.file, ..piece }));
        self.files.extend(other.files);
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.size))
    }

    pub(crate) fn add_to(&self, digester: &mut Digester) {
        for file in &self.files {
            let described = file.with_location(file.location.identity());
            digester.bytes(serde_json::json!(described).to_string());
        }
    }
}
