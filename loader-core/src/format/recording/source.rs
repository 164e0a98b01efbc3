//! A recording's bytes as the library reads them, without the things in real files that it would get wrong.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use symphonia::core::io::MediaSource;

use super::Input;
use crate::Error;

/// A chunk of a WAV file, or a box of an MP4, begins with its name and its length, of four bytes each.
const CHUNK_HEADER: u64 = 8;
const FIRST_CHUNK: u64 = 12;
/// No more than this many are looked at in a row.
const MOST_CHUNKS: usize = 64;
const ID3V1_BYTES: u64 = 128;
const APE_FOOTER_BYTES: u64 = 32;
/// The fields of a video's description, before the boxes in it.
const VISUAL_ENTRY_BYTES: u64 = 78;

pub struct Source<'a> {
    input: Box<dyn Input + 'a>,
    size: u64,
    position: u64,
    /// Words that are read in place of those at these offsets.
    patches: Vec<(u64, [u8; 4])>,
    /// Is told why the input could not be read.
    failure: Arc<OnceLock<Error>>,
}

impl<'a> Source<'a> {
    pub fn new(input: impl Input + 'a, size: u64, failure: Arc<OnceLock<Error>>) -> Self {
        Self { input: Box::new(input), size, position: 0, patches: Vec::new(), failure }
    }

    fn word_at(&mut self, offset: u64) -> Option<[u8; 4]> {
        let mut word = [0; 4];
        self.seek(SeekFrom::Start(offset)).and_then(|_| self.read_exact(&mut word)).ok()?;
        Some(word)
    }

    pub fn patch_headers(&mut self) {
        self.patches = self.wave_lengths().unwrap_or_default();
        for configuration in self.hevc_configurations() {
            self.patches.push((configuration.start - 4, *b"free"));
        }
        if self.word_at(0).is_some_and(|magic| magic == *b"fLaC" || magic.starts_with(b"ID3")) {
            self.drop_trailing_tags();
        }
    }

    /// Why it could not be opened, if its first bytes tell.
    pub fn known_fault(&mut self) -> Option<&'static str> {
        match self.word_at(0) {
            _ if self.size == 0 => Some("it is empty"),
            Some([b'N', b'I', b'S', b'T']) => Some("it is NIST SPHERE, and not WAV; convert it to FLAC"),
            Some([b'R', b'F', b'6', b'4']) => Some("it is RF64; convert it to FLAC"),
            _ => None,
        }
    }

    /// The last frame of a FLAC file would seem to be damaged by an ID3v1 or APE tag after it.
    fn drop_trailing_tags(&mut self) -> Option<()> {
        if self.word_at(self.size.checked_sub(ID3V1_BYTES)?)?.starts_with(b"TAG") {
            self.size -= ID3V1_BYTES;
        }
        let footer = self.size.checked_sub(APE_FOOTER_BYTES)?;
        ([self.word_at(footer)?, self.word_at(footer + 4)?] == [*b"APET", *b"AGEX"]).then_some(())?;
        // The tag's length leaves out its header, which the highest flag tells of.
        let length = u32::from_le_bytes(self.word_at(footer + 12)?);
        let header = APE_FOOTER_BYTES * u64::from(self.word_at(footer + 20)?[3] >> 7);
        self.size = self.size.checked_sub(u64::from(length) + header)?;
        Some(())
    }

    /// A WAV file that was written to a pipe states lengths of 0, or far too much.
    fn wave_lengths(&mut self) -> Option<Vec<(u64, [u8; 4])>> {
        (self.word_at(0)? == *b"RIFF" && self.word_at(CHUNK_HEADER)? == *b"WAVE").then_some(())?;
        let whole = u32::try_from(self.size - CHUNK_HEADER).ok()?;
        let mut chunk = FIRST_CHUNK;
        for _ in 0..MOST_CHUNKS {
            let (name, stated) = (self.word_at(chunk)?, u32::from_le_bytes(self.word_at(chunk + 4)?));
            if name == *b"data" {
                let left = whole - chunk as u32;
                let is_empty =
                    stated == 0 && self.word_at(chunk + CHUNK_HEADER).is_some_and(|it| it == *b"LIST");
                let length = if stated == 0 && !is_empty { left } else { stated.min(left) };
                return Some(vec![(4, whole.to_le_bytes()), (chunk + 4, length.to_le_bytes())]);
            }
            chunk += CHUNK_HEADER + u64::from(stated).next_multiple_of(2);
        }
        None
    }

    fn number_at(&mut self, offset: u64) -> Option<u64> {
        self.word_at(offset).map(|word| u32::from_be_bytes(word).into())
    }

    /// Where the contents are of those boxes in a part of an MP4 that have this name.
    fn boxes(&mut self, mut part: Range<u64>, name: &[u8; 4]) -> Vec<Range<u64>> {
        let mut next = || {
            (part.start + CHUNK_HEADER <= part.end).then_some(())?;
            let (start, own_name) = (part.start, self.word_at(part.start + 4)?);
            let (header, length) = match self.number_at(start)? {
                1 => (2 * CHUNK_HEADER, self.number_at(start + 8)? << 32 | self.number_at(start + 12)?),
                length => (CHUNK_HEADER, length),
            };
            part.start = start.checked_add(length).filter(|&end| length >= header && end <= part.end)?;
            Some((own_name, start + header..part.start))
        };
        let all = std::iter::from_fn(&mut next).take(MOST_CHUNKS);
        let named = all.filter(|(own_name, _)| own_name == name).map(|(_, contents)| contents);
        // Only tracks come more than once, and a fragmented file has a long way to its end.
        named.take(if name == b"trak" { MOST_CHUNKS } else { 1 }).collect()
    }

    fn tracks(&mut self) -> Vec<Range<u64>> {
        let is_mp4 = self.word_at(4) == Some(*b"ftyp");
        let movie = is_mp4.then(|| self.boxes(0..self.size, b"moov").pop()).flatten();
        movie.map_or_else(Vec::new, |movie| self.boxes(movie, b"trak"))
    }

    /// The library refuses a file where one is over 1 KB, as x265 makes it. Only a video's decoder needs them.
    fn hevc_configurations(&mut self) -> Vec<Range<u64>> {
        let tracks = self.tracks();
        let of_track = |track| {
            let path = [b"mdia", b"minf", b"stbl", b"stsd"];
            let list = path.into_iter().try_fold(track, |part, name| self.boxes(part, name).pop())?;
            let entries = list.start + CHUNK_HEADER..list.end;
            let entry =
                [b"hvc1", b"hev1"].into_iter().find_map(|name| self.boxes(entries.clone(), name).pop())?;
            self.boxes(entry.start + VISUAL_ENTRY_BYTES..entry.end, b"hvcC").pop()
        };
        tracks.into_iter().filter_map(of_track).collect()
    }

    /// For each track of an MP4 that has an edit list, its id and the time at which playing begins.
    pub fn edits(&mut self) -> Vec<(u32, u64)> {
        self.tracks().into_iter().filter_map(|track| self.edit_of(track)).collect()
    }

    fn edit_of(&mut self, track: Range<u64>) -> Option<(u32, u64)> {
        let header = self.boxes(track.clone(), b"tkhd").pop()?.start;
        let edits = self.boxes(track, b"edts").pop()?;
        let list = self.boxes(edits, b"elst").pop()?.start;
        // After four bytes with the version, which makes times 4 or 8 bytes wide, the header has two times and the id.
        // The list has a count, and then each edit's duration and start.
        let [header_width, width] = [header, list].map(|at| self.word_at(at).map(|word| 4 << word[0].min(1)));
        let id = self.number_at(header + 4 + 2 * header_width?)?;
        let start = self.number_at(list + 4 + 2 * width?)?;
        // -1 stands for a pause before the track.
        (start != u64::from(u32::MAX)).then_some((id as u32, start))
    }
}

impl Read for Source<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.saturating_sub(self.position).min(out.len() as u64) as usize;
        let count = self.input.read(&mut out[..wanted]).inspect_err(|cause| {
            if let Some(ours) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
                self.failure.get_or_init(|| ours.clone());
            }
        })?;
        for (offset, byte) in self.patches.iter().flat_map(|&(offset, word)| (offset..).zip(word)) {
            if let Some(out) =
                offset.checked_sub(self.position).and_then(|at| out[..count].get_mut(at as usize))
            {
                *out = byte;
            }
        }
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Source<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = self.input.seek(SeekFrom::Start(super::sought(to, self.position, self.size)?))?;
        Ok(self.position)
    }
}

impl MediaSource for Source<'_> {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.size)
    }
}
