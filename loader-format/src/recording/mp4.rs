//! Reads the boxes of an MP4 that change what plays, and that the library ignores.

use std::ops::Range;

use super::source::{CHUNK_HEADER, MAX_CHUNKS, Source};

/// Tags are searched only up to this size. They are larger only if they hold a large picture.
const MAX_TAG_BYTES: u64 = 4 << 20;

/// The one stretch of a track that plays.
#[derive(Clone, Copy)]
pub struct Edit {
    pub track: u32,
    /// Where it begins, in the ticks of the track.
    pub start: u64,
    pub seconds: f64,
}

fn number_at(source: &mut Source<'_>, offset: u64) -> Option<u64> {
    source.word_at(offset).map(|word| u32::from_be_bytes(word).into())
}

/// Returns where the contents are of the boxes with this name in a part of the file.
fn boxes(source: &mut Source<'_>, mut part: Range<u64>, name: &[u8; 4]) -> Vec<Range<u64>> {
    let mut next = || {
        (part.start + CHUNK_HEADER <= part.end).then_some(())?;
        let (start, own_name) = (part.start, source.word_at(part.start + 4)?);
        let (header, length) = match number_at(source, start)? {
            1 => (2 * CHUNK_HEADER, number_at(source, start + 8)? << 32 | number_at(source, start + 12)?),
            length => (CHUNK_HEADER, length),
        };
        part.start = start.checked_add(length).filter(|&end| length >= header && end <= part.end)?;
        Some((own_name, start + header..part.start))
    };
    let all = std::iter::from_fn(&mut next).take(MAX_CHUNKS);
    let named = all.filter(|(own_name, _)| own_name == name).map(|(_, contents)| contents);
    // Only tracks come more than once, and a fragmented file has a long way to its end.
    named.take(if name == b"trak" { MAX_CHUNKS } else { 1 }).collect()
}

/// Returns the number that follows the two times in the header of the movie, or of a track.
fn number_in_header(source: &mut Source<'_>, parent: Range<u64>, name: &[u8; 4]) -> Option<u64> {
    let header = boxes(source, parent, name).pop()?.start;
    let time_bytes = if source.word_at(header)?[0] == 0 { 4 } else { 8 };
    number_at(source, header + 4 + 2 * time_bytes)
}

/// Returns the edit of a list that has version 0 and one entry, which plays at normal speed and is no pause.
fn single_edit(source: &mut Source<'_>, list: u64, track: u32, movie_ticks: u64) -> Option<Edit> {
    const NORMAL_SPEED: u64 = 1 << 16;
    let [version, count, ticks, start, speed] =
        [0, 4, 8, 12, 16].map(|offset| number_at(source, list + offset));
    (version? >> 24 == 0 && count? == 1 && speed? == NORMAL_SPEED && start? != u64::from(u32::MAX))
        .then_some(())?;
    Some(Edit { track, start: start?, seconds: ticks? as f64 / movie_ticks as f64 })
}

/// Returns the edits of all tracks that have one, or else says what kind of MP4 it is that must be left to FFmpeg.
pub fn edits(source: &mut Source<'_>) -> Result<Vec<Edit>, &'static str> {
    let movie = boxes(source, 0..source.size, b"moov").pop().ok_or("an MP4 that lacks its index")?;
    if !boxes(source, movie.clone(), b"mvex").is_empty() {
        return Err("a fragmented MP4");
    }
    if let Some(tags) = boxes(source, movie.clone(), b"udta").pop() {
        let is_too_long = tags.end - tags.start > MAX_TAG_BYTES;
        if is_too_long || memchr::memmem::find(&source.bytes_in(tags), b"iTunSMPB").is_some() {
            return Err("an MP4 with iTunes' tags");
        }
    }
    let mut edits = Vec::new();
    for track in boxes(source, movie.clone(), b"trak") {
        let container = boxes(source, track.clone(), b"edts").pop();
        let Some(list) = container.and_then(|it| boxes(source, it, b"elst").pop()) else { continue };
        let id =
            number_in_header(source, track, b"tkhd").zip(number_in_header(source, movie.clone(), b"mvhd"));
        let edit = id.and_then(|(id, movie_ticks)| single_edit(source, list.start, id as u32, movie_ticks));
        edits.push(edit.ok_or(super::EDITED_MP4)?);
    }
    Ok(edits)
}
