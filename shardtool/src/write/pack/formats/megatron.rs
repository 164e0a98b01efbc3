//! Megatron's indexed dataset: bare tokens in `NAME.bin`, and where its documents are in `NAME.idx`.
//!
//! After its header the index has each sequence's length, each sequence's offset, and the sequence with which each
//! document begins. A document is one sequence, unless it was split into sentences.

use loader_base::{Error, Result, ensure, error};
use loader_format::{Dtype, array};
use loader_store::Location;
use serde::{Deserialize, Serialize};

use super::first_bytes;
use super::pieces::{Content, FileKind, Piece, Row, RowReader, SourceFile, Sources, TokenRun};
use super::ranged::{RangeReader, RangedFile};

pub(crate) const TOKENS: &str = ".bin";
pub(crate) const INDEX: &str = ".idx";
const MAGIC: &[u8] = b"MMIDIDX\0\0";
const VERSION: u64 = 1;
/// Where the fields of the header begin.
const VERSION_AT: usize = 9;
const DTYPE_AT: usize = 17;
const SEQUENCES_AT: usize = 18;
const BOUNDARIES_AT: usize = 26;
const HEADER: u64 = 34;
const LENGTH_SIZE: u64 = 4;
const NUMBER_SIZE: u64 = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub dtype: Dtype,
    sequences: u64,
    documents: u64,
    index_size: u64,
    index_version: Option<i64>,
}

/// Returns the name of one file of a pair, given the other's.
pub(crate) fn with_suffix(name: &str, suffix: &str) -> String {
    let prefix = name.strip_suffix(TOKENS).or_else(|| name.strip_suffix(INDEX));
    format!("{}{suffix}", prefix.unwrap_or(name))
}

pub(crate) fn file_of(location: &Location, suffix: &str) -> Location {
    let (folder, name) = location.split();
    folder.join(with_suffix(&name, suffix))
}

pub(crate) fn is_index(location: &Location) -> bool {
    first_bytes(location).is_ok_and(|start| start.starts_with(MAGIC))
}

fn damaged() -> Error {
    error!(Data, "its {INDEX} is damaged; copy the pair again, or make it again")
}

fn next_number(input: &mut RangeReader) -> Result<u64> {
    Ok(u64::from_le_bytes(array(&input.bytes(NUMBER_SIZE as usize)?, 0)))
}

fn next_length(input: &mut RangeReader) -> Result<u64> {
    let length = i32::from_le_bytes(array(&input.bytes(LENGTH_SIZE as usize)?, 0));
    length.try_into().map_err(|_| damaged())
}

impl Header {
    fn read(index: &Location) -> Result<Self> {
        let index_size = index.size()?.ok_or_else(|| {
            error!(NotFound, "there is no {index}; for bare tokens, give --format tokens and --dtype")
        })?;
        let cut_short = || error!(Data, "{index} was cut short; copy or download it again");
        let bytes = RangedFile::checked(index, index_size)?.read(0..HEADER)?;
        ensure!(
            MAGIC.starts_with(&bytes) || bytes.starts_with(MAGIC),
            Data,
            "{index} is not an index of Megatron's; for bare tokens, give --format tokens and --dtype"
        );
        if bytes.len() as u64 != HEADER {
            return Err(cut_short());
        }
        let number = |at| u64::from_le_bytes(array(&bytes, at));
        ensure!(
            number(VERSION_AT) == VERSION,
            Data,
            "{index} has version {}, and only {VERSION} can be read",
            number(VERSION_AT)
        );
        let dtype = match bytes[DTYPE_AT] {
            1 => Dtype::Uint8,
            2 => Dtype::Int8,
            3 => Dtype::Int16,
            4 => Dtype::Int32,
            5 => Dtype::Int64,
            8 => Dtype::Uint16,
            code => {
                return Err(error!(
                    Data,
                    "{index} has the type code {code}, which is no integer, so it holds no tokens"
                ));
            }
        };
        let (sequences, boundaries) = (number(SEQUENCES_AT), number(BOUNDARIES_AT));
        let needed = u128::from(HEADER)
            + u128::from(sequences) * u128::from(LENGTH_SIZE + NUMBER_SIZE)
            + u128::from(boundaries) * u128::from(NUMBER_SIZE);
        if needed > index_size.into() {
            return Err(cut_short());
        }
        let documents = boundaries.checked_sub(1).ok_or_else(damaged)?;
        Ok(Self { dtype, sequences, documents, index_size, index_version: index.version()? })
    }

    fn length_at(&self, sequence: u64) -> u64 {
        HEADER + sequence * LENGTH_SIZE
    }

    fn offset_at(&self, sequence: u64) -> u64 {
        self.length_at(self.sequences) + sequence * NUMBER_SIZE
    }

    fn boundary_at(&self, document: u64) -> u64 {
        self.offset_at(self.sequences) + document * NUMBER_SIZE
    }

    /// Returns the first sequence of a document. After the last document, it returns the number of sequences.
    fn boundary(&self, index: &RangedFile, document: u64) -> Result<u64> {
        let at = self.boundary_at(document);
        let sequence = next_number(&mut index.reader(at..at))?;
        (sequence <= self.sequences).then_some(sequence).ok_or_else(damaged)
    }

    /// Returns where the tokens of the sequences before this one end.
    fn end_before(&self, index: &RangedFile, sequence: u64) -> Result<u64> {
        let Some(last) = sequence.checked_sub(1) else { return Ok(0) };
        let length = next_length(&mut index.reader(self.length_at(last)..0))?;
        let offset = next_number(&mut index.reader(self.offset_at(last)..0))?;
        Ok(offset.saturating_add(length * self.dtype.size() as u64))
    }
}

pub fn cut(tokens: &Location, stem: &str, piece_size: u64) -> Result<Sources> {
    let location = file_of(tokens, INDEX);
    let header = Header::read(&location)?;
    let index = RangedFile::new(&location, header.index_size);
    if header.boundary(&index, 0)? != 0 || header.boundary(&index, header.documents)? != header.sequences {
        return Err(damaged());
    }
    let (listed, documents) = (header.end_before(&index, header.sequences)?, header.documents);
    let file = SourceFile::new(tokens, stem, FileKind::Megatron(header))?;
    ensure!(
        file.size == listed,
        Data,
        "it has {} bytes, and its {INDEX} lists {listed}, so it was cut short or is of another pair; copy both again",
        file.size
    );
    let mean = file.size.div_ceil(documents.max(1)).max(1);
    let pieces = Piece::every(piece_size.div_ceil(mean), documents, mean);
    let numbered = pieces.map(|piece| Piece { first_row: piece.range.as_ref().map(|it| it.start), ..piece });
    Ok(Sources::of_file(file, numbered))
}

/// The documents of a piece. Megatron writes sequences one after another, and any other layout is taken as damage.
pub struct Documents {
    dtype: Dtype,
    boundaries: RangeReader,
    lengths: RangeReader,
    offsets: RangeReader,
    tokens: RangeReader,
    /// The next sequence, and the one after the piece's last.
    sequences: std::ops::Range<u64>,
    /// Where the piece's tokens end.
    end: u64,
    documents: u64,
    begun: u64,
    /// The bytes of the latest document that are still to be read.
    left: u64,
}

impl Documents {
    pub fn open(file: &SourceFile, header: &Header, piece: &Piece) -> Result<Self> {
        let documents = piece.range.clone().unwrap_or(0..header.documents);
        let index = RangedFile::new(&file_of(&file.location, INDEX), header.index_size);
        let sequences = header.boundary(&index, documents.start)?..header.boundary(&index, documents.end)?;
        let bytes = header.end_before(&index, sequences.start)?..header.end_before(&index, sequences.end)?;
        Ok(Self {
            dtype: header.dtype,
            boundaries: index
                .reader(header.boundary_at(documents.start + 1)..header.boundary_at(documents.end + 1)),
            lengths: index.reader(header.length_at(sequences.start)..header.length_at(sequences.end)),
            offsets: index.reader(header.offset_at(sequences.start)..header.offset_at(sequences.end)),
            end: bytes.end.min(file.size),
            tokens: RangedFile::new(&file.location, file.size).reader(bytes),
            sequences,
            documents: documents.end - documents.start,
            begun: 0,
            left: 0,
        })
    }

    /// Returns the bytes of the next document.
    fn begin_document(&mut self) -> Result<u64> {
        let boundary = next_number(&mut self.boundaries)?;
        if !(self.sequences.start..=self.sequences.end).contains(&boundary) {
            return Err(damaged());
        }
        let start = self.tokens.position();
        let mut end = start;
        for _ in self.sequences.start..boundary {
            let offset = next_number(&mut self.offsets)?;
            let size = next_length(&mut self.lengths)? * self.dtype.size() as u64;
            if offset != end || offset.saturating_add(size) > self.end {
                return Err(damaged());
            }
            end += size;
        }
        self.sequences.start = boundary;
        self.begun += 1;
        Ok(end - start)
    }
}

impl RowReader for Documents {
    fn next_row(&mut self) -> Result<Option<Row>> {
        let is_first = self.left == 0;
        if is_first && self.begun == self.documents {
            return Ok(None);
        }
        if is_first {
            self.left = self.begin_document()?;
        }
        let size = self.left.min(TokenRun::MAX_TOKENS * self.dtype.size() as u64);
        let (offset, bytes) = (self.tokens.position(), self.tokens.bytes(size as usize)?);
        self.left -= size;
        let run = TokenRun { bytes, offset, dtype: self.dtype, is_first, is_last: self.left == 0 };
        Ok(Some(Row::new(self.begun - 1, Content::Tokens(run))))
    }
}
