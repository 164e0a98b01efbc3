//! Tokens one after another, bare or as a 1-D `.npy`.

use loader_base::{Error, Kind, Result, ensure, error};
use loader_format::compression::Compression;
use loader_format::{Dtype, Scalar, array, npy};
use loader_store::Location;
use serde::{Deserialize, Serialize};

use super::pieces::{Content, FileKind, Piece, Row, RowReader, SourceFile, Sources, TokenRun, size_of_file};
use super::ranged::{RangeReader, RangedFile};

/// Without an end token, a file is cut into documents of this many tokens.
const DOCUMENT_TOKENS: u64 = 1 << 19;
/// A longer document is more likely a wrong end token, and might not fit the temporary disk.
const MAX_DOCUMENT: u64 = 1 << 28;
const MAX_HEADER: u64 = 64 << 10;
/// llm.c begins its files with 256 numbers: one of these, a version, and the count of tokens.
const LLM_C_MAGICS: [(u32, Dtype); 2] = [(20_240_520, Dtype::Uint16), (20_240_801, Dtype::Uint32)];
const LLM_C_COUNT_AT: usize = 8;
const LLM_C_HEADER: u64 = 1024;

/// Where a file's tokens are.
#[derive(Clone, Serialize, Deserialize)]
pub struct Extent {
    pub dtype: Dtype,
    start: u64,
    tokens: u64,
    /// The token that ends each document.
    pub end_token: Option<u32>,
}

pub(crate) fn is_integer(dtype: Dtype) -> bool {
    dtype.code().starts_with(['u', 'i'])
}

/// Returns whether the ids at the start of a file look like the low and high halves of wider ids.
fn are_halves(head: &[u8], dtype: Dtype) -> bool {
    const TELLING_LENGTH: usize = 64;
    const LARGEST_HIGH_HALF: u8 = 3;
    let ids = head.chunks_exact(dtype.size());
    let is_small = |id: &[u8]| id[0] <= LARGEST_HIGH_HALF && id[1..].iter().all(|&byte| byte == 0);
    let are_small = |first: usize| ids.clone().skip(first).step_by(2).all(is_small);
    ids.len() >= TELLING_LENGTH && are_small(1) && !are_small(0)
}

impl Extent {
    fn new(dtype: Dtype, start: u64, tokens: u64) -> Self {
        Self { dtype, start, tokens, end_token: None }
    }

    fn of_array(head: &[u8]) -> Result<Self> {
        let (header, rest) = npy::Header::split(head)?;
        let (descr, shape) = (header.descr()?, header.shape()?);
        let dtype = descr.strip_prefix(['<', '|']).and_then(Dtype::from_code).filter(|&it| is_integer(it));
        match (dtype, &shape[..]) {
            (Some(dtype), &[tokens]) => Ok(Self::new(dtype, (head.len() - rest.len()) as u64, tokens as u64)),
            _ => Err(error!(
                Data,
                "it holds {descr} of shape {shape:?}; save tokens as one axis of little-endian integers"
            )),
        }
    }

    fn of_llm_c(head: &[u8]) -> Option<Self> {
        let header = head.get(..LLM_C_HEADER as usize)?;
        let number = |at| u32::from_le_bytes(array(header, at));
        let (_, dtype) = LLM_C_MAGICS.into_iter().find(|(magic, _)| *magic == number(0))?;
        Some(Self::new(dtype, LLM_C_HEADER, number(LLM_C_COUNT_AT).into()))
    }

    fn find(head: &[u8], size: u64, given: Option<Dtype>) -> Result<Self> {
        if head.starts_with(npy::MAGIC) {
            return Self::of_array(head).map_err(|error| Error::new(Kind::Data, error.to_string()));
        }
        if let Some(extent) = Self::of_llm_c(head) {
            return Ok(extent);
        }
        let dtype = given.ok_or_else(|| {
            error!(
                Usage,
                "bare tokens do not tell their type; give --dtype, such as uint16, or another --format"
            )
        })?;
        ensure!(
            !are_halves(head, dtype),
            Usage,
            "every second id is about 0, so its tokens are wider than {dtype}; give --dtype a wider type, or if the \
             ids really are so, save them with numpy.save"
        );
        Ok(Self::new(dtype, 0, size.div_ceil(dtype.size() as u64)))
    }

    fn offset_of(&self, token: u64) -> u64 {
        self.start.saturating_add(token.saturating_mul(self.dtype.size() as u64))
    }
}

pub fn cut(location: &Location, stem: &str, piece_size: u64, dtype: Option<Dtype>) -> Result<Sources> {
    let size = size_of_file(location)?;
    let head = RangedFile::checked(location, size)?.read(0..MAX_HEADER)?;
    // Tokens may begin like a compressed file, so the name must agree.
    ensure!(
        Compression::of(&head).is_none()
            || super::without_compression(&location.split().1) == location.split().1,
        Data,
        "it is compressed; decompress it first"
    );
    let extent = Extent::find(&head, size, dtype)?;
    let Extent { dtype, tokens, .. } = extent;
    ensure!(
        extent.offset_of(tokens) == size,
        Data,
        "it has {} bytes, where {tokens} tokens of {dtype} need {}; check their type, or copy it again",
        size,
        extent.offset_of(tokens)
    );
    let file = SourceFile::new(location, stem, FileKind::Flat(extent))?;
    let width = dtype.size() as u64;
    Ok(Sources::of_file(file, Piece::every(piece_size.div_ceil(width), tokens, width)))
}

/// The documents that begin in a piece.
pub struct Documents {
    input: RangeReader,
    extent: Extent,
    /// The bytes of the end token.
    separator: Option<Vec<u8>>,
    /// Tokens that have been read, and from `taken` on not yet handed out.
    held: Vec<u8>,
    taken: usize,
    /// `position` and `end` count tokens from the start of the file.
    position: u64,
    end: u64,
    /// Where the latest document began, if it has not ended.
    open: Option<u64>,
    begun: u64,
}

/// Returns where the first whole element that equals `wanted` ends.
fn end_of_first(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    let mut from = 0;
    loop {
        let found = from + memchr::memmem::find(&bytes[from..], wanted)?;
        if found.is_multiple_of(wanted.len()) {
            return Some(found + wanted.len());
        }
        from = found.next_multiple_of(wanted.len());
    }
}

impl Documents {
    pub fn open(file: &SourceFile, extent: &Extent, piece: &Piece) -> Result<Self> {
        let range = piece.range.clone().unwrap_or(0..extent.tokens);
        let as_bytes = |token: u32| {
            let mut bytes = vec![0; extent.dtype.size()];
            let written = extent.dtype.write(Scalar::Int(token.into()), &mut bytes);
            written
                .map(|()| bytes)
                .map_err(|error| error!(Usage, "--end-token {error}, which is the file's type"))
        };
        let separator = extent.end_token.map(as_bytes).transpose()?;
        let position = match separator {
            // The token before the piece tells whether a document begins with it.
            Some(_) => range.start.saturating_sub(1),
            None => range.start.next_multiple_of(DOCUMENT_TOKENS),
        };
        let expected = extent.offset_of(position)..extent.offset_of(range.end);
        let mut this = Self {
            input: RangedFile::new(&file.location, file.size).reader(expected),
            extent: extent.clone(),
            separator,
            held: Vec::new(),
            taken: 0,
            position,
            end: range.end,
            open: None,
            begun: 0,
        };
        let mut is_inside_document = this.separator.is_some() && range.start > 0;
        while is_inside_document && this.position < this.end {
            is_inside_document = !this.next_run()?.is_last;
        }
        Ok(this)
    }

    /// Returns the tokens up to the end of the document, or of those that were read together.
    fn next_run(&mut self) -> Result<TokenRun> {
        let (dtype, offset) = (self.extent.dtype, self.extent.offset_of(self.position));
        if self.taken == self.held.len() {
            let end = (self.position + 1).next_multiple_of(TokenRun::MAX_TOKENS).min(self.extent.tokens);
            self.held = self.input.bytes((end - self.position) as usize * dtype.size())?;
            self.taken = 0;
        }
        let rest = &self.held[self.taken..];
        let found = self.separator.as_ref().and_then(|separator| end_of_first(rest, separator));
        let bytes = rest[..found.unwrap_or(rest.len())].to_vec();
        self.taken += bytes.len();
        self.position += (bytes.len() / dtype.size()) as u64;
        let ends_document = self.separator.is_none() && self.position.is_multiple_of(DOCUMENT_TOKENS);
        let is_last = found.is_some() || ends_document || self.position == self.extent.tokens;
        Ok(TokenRun { bytes, offset, dtype, is_first: self.open.is_none(), is_last })
    }
}

impl RowReader for Documents {
    fn next_row(&mut self) -> Result<Option<Row>> {
        if self.open.is_none() && self.position >= self.end {
            return Ok(None);
        }
        let start = self.open.unwrap_or(self.position);
        ensure!(
            self.position - start < MAX_DOCUMENT,
            Data,
            "no end token comes in the {MAX_DOCUMENT} tokens from token {start}; check --end-token and --dtype"
        );
        let run = self.next_run()?;
        self.begun += u64::from(run.is_first);
        self.open = (!run.is_last).then_some(start);
        Ok(Some(Row::new(self.begun - 1, Content::Tokens(run))))
    }
}
