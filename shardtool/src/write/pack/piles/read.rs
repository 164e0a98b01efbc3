//! Reads a pile: one thread cuts its rows into chunks, many convert them, and the first takes them back in order.

use loader_base::{Error, Kind, Result, error, interrupt, parallel};

use super::task::Worker;
use crate::write::pack::formats::jsonl::Place;
use crate::write::pack::formats::pieces::{Content, Piece, PieceReader, Row, SourceFile};
use crate::write::pack::formats::spool::Spool;

/// Tokenising this many bytes takes some tens of milliseconds, which keeps the threads evenly busy.
const CHUNK_BYTES: usize = 128 << 10;
const CHUNK_ROWS: usize = 4096;

pub struct Pile<'a> {
    pub number: usize,
    pub files: &'a [SourceFile],
    pub pieces: &'a [Piece],
}

/// Converts one row. An error that [`bad_record`] has marked is about that row alone.
pub type Convert<'a, T> = &'a (dyn Fn(Content, &SourceFile) -> Result<T> + Sync);

/// Marks an error as one row's own, which `--skip-bad` may pass over.
pub(crate) fn bad_record(error: Error) -> Error {
    if error.kind() == Kind::Data { Error::new(Kind::Sample, error.to_string()) } else { error }
}

/// Where a row came from.
#[derive(Clone, Copy)]
pub struct RowOrigin<'a> {
    file: &'a SourceFile,
    piece: &'a Piece,
    number: u64,
    line: Option<Place>,
}

impl RowOrigin<'_> {
    pub fn key(&self) -> String {
        self.piece.key(&self.file.stem, self.number)
    }

    /// Returns the error to report if the row may be skipped. Otherwise fails with the error that ends the pack.
    pub fn skip_or_fail(&self, error: Error, skip_bad: bool) -> Result<Error> {
        let place = |exact| self.file.place(self.piece, self.number, self.line, exact);
        match error.kind() {
            Kind::Sample if skip_bad => Ok(error.at(place(false))),
            Kind::Sample => {
                Err(error!(Data, "{}: {error}; or leave such records out with --skip-bad", place(true)))
            }
            Kind::Data => Err(error.at(place(true))),
            _ => Err(error),
        }
    }
}

/// Rows of one piece. Where a chunk ends depends only on the files, so a receipt can count them.
struct Chunk<'a> {
    piece: &'a Piece,
    rows: Vec<Row>,
    bytes: usize,
    /// What stopped the reading after these rows.
    failure: Option<Error>,
}

struct Chunks<'a> {
    files: &'a [SourceFile],
    pieces: std::slice::Iter<'a, Piece>,
    columns: &'a [String],
    scratch: &'a Spool,
    open: Option<(&'a Piece, PieceReader<'a>)>,
}

impl<'a> Chunks<'a> {
    fn fill(&mut self, chunk: &mut Chunk<'a>) -> Result<()> {
        interrupt::check()?;
        let mut reader = match self.open.take() {
            Some((_, reader)) => reader,
            None => self.files[chunk.piece.file].open(chunk.piece, self.columns, self.scratch)?,
        };
        while chunk.bytes < CHUNK_BYTES && chunk.rows.len() < CHUNK_ROWS {
            let Some(row) = reader.next_row()? else { return Ok(()) };
            chunk.bytes += row.content.size();
            chunk.rows.push(row);
        }
        self.open = Some((chunk.piece, reader));
        Ok(())
    }
}

impl<'a> Iterator for Chunks<'a> {
    type Item = Chunk<'a>;

    fn next(&mut self) -> Option<Chunk<'a>> {
        let piece = self.open.as_ref().map(|(piece, _)| *piece).or_else(|| self.pieces.next())?;
        let mut chunk = Chunk { piece, rows: Vec::new(), bytes: 0, failure: None };
        chunk.failure = self.fill(&mut chunk).err();
        if chunk.failure.is_some() {
            self.pieces = Default::default();
        }
        Some(chunk)
    }
}

impl Worker<'_> {
    /// Hands `take` the converted rows of each chunk, after the first `skipped` chunks. Only `columns` need be read, if
    /// there are any.
    pub(super) fn read<T: Send>(
        &self,
        pile: &Pile<'_>,
        columns: &[String],
        skipped: u64,
        convert: Convert<'_, T>,
        mut take: impl FnMut(Vec<(RowOrigin<'_>, Result<T>)>) -> Result<()>,
    ) -> Result<()> {
        let mut chunks = Chunks {
            files: pile.files,
            pieces: pile.pieces.iter(),
            columns,
            scratch: &self.scratch,
            open: None,
        };
        for chunk in chunks.by_ref().take(skipped as usize) {
            self.progress.advance(chunk.bytes as u64);
            chunk.failure.map_or(Ok(()), Err)?;
        }
        let convert_chunk = |Chunk { piece, rows, bytes, failure }| {
            let file = &pile.files[piece.file];
            let convert_row = |Row { number, line, content }| {
                (RowOrigin { file, piece, number, line }, convert(content, file))
            };
            Ok((rows.into_iter().map(convert_row).collect::<Vec<_>>(), bytes, failure))
        };
        parallel::ordered(chunks, self.threads, convert_chunk, |(rows, bytes, failure)| {
            // A receipt must never count a chunk that was cut short.
            failure.map_or(Ok(()), Err)?;
            self.progress.advance(bytes as u64);
            take(rows)
        })
    }
}
