//! A recording's bytes as the library reads them, without the things in real files that it would get wrong.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use loader_base::Error;
use symphonia::core::io::MediaSource;

use super::Input;

/// A chunk of a WAV file, or a box of an MP4, begins with its name and its length, of four bytes each.
pub(super) const CHUNK_HEADER: u64 = 8;
const FIRST_CHUNK: u64 = 12;
/// The maximum number of consecutive chunks that are examined.
pub(super) const MAX_CHUNKS: usize = 64;
const ID3V1_BYTES: u64 = 128;
const APE_FOOTER_BYTES: u64 = 32;
/// The state of a [`Source`] that is still needed once the library owns it.
#[derive(Default)]
pub struct SourceState {
    /// Why the input could not be read. The library would take that for damage, or for the end.
    pub failure: OnceLock<Error>,
    /// The library is told that the input is this much shorter than it is.
    pub understated_bytes: AtomicU64,
}

pub struct Source<'a> {
    input: Box<dyn Input + 'a>,
    pub size: u64,
    position: u64,
    /// Words that are read in place of those at these offsets.
    patches: Vec<(u64, [u8; 4])>,
    shared: Arc<SourceState>,
}

impl<'a> Source<'a> {
    pub fn new(input: Box<dyn Input + 'a>, size: u64, shared: Arc<SourceState>) -> Self {
        Self { input, size, position: 0, patches: Vec::new(), shared }
    }

    /// Returns the bytes of a range, or those of them that the input has.
    pub fn bytes_in(&mut self, range: Range<u64>) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(range.end.min(self.size).saturating_sub(range.start) as usize);
        // A failure of the storage is noted by `read`, and reported from there.
        let _ = self
            .seek(SeekFrom::Start(range.start))
            .and_then(|_| self.take(range.end - range.start).read_to_end(&mut bytes));
        bytes
    }

    pub fn word_at(&mut self, offset: u64) -> Option<[u8; 4]> {
        let mut word = [0; 4];
        self.seek(SeekFrom::Start(offset)).and_then(|_| self.read_exact(&mut word)).ok()?;
        Some(word)
    }

    /// Returns the offset of what follows an ID3v2 tag at the start of the file, or 0 if there is no such tag.
    pub fn start_after_tags(&mut self) -> u64 {
        const ID3V2_HEADER: u64 = 10;
        match self.bytes_in(0..ID3V2_HEADER)[..] {
            // The length has seven bits in each byte.
            [b'I', b'D', b'3', _, _, _, ref length @ ..] => (ID3V2_HEADER
                + length.iter().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)))
            .min(self.size),
            _ => 0,
        }
    }

    /// Returns the bytes that follow the blocks of metadata, if a FLAC file begins at `start`.
    pub fn flac_frame_bytes(&mut self, start: u64) -> Option<u64> {
        const IS_LAST: u8 = 0x80;
        (self.word_at(start)? == *b"fLaC").then_some(())?;
        let mut block = start + 4;
        for _ in 0..MAX_CHUNKS {
            let [flags, high, middle, low] = self.word_at(block)?;
            block += 4 + u64::from(u32::from_be_bytes([0, high, middle, low]));
            if flags & IS_LAST != 0 {
                return self.size.checked_sub(block);
            }
        }
        None
    }

    pub fn patch_wave_lengths(&mut self) {
        self.patches = self.wave_lengths().unwrap_or_default();
    }

    /// Returns where the samples of a WAV file begin, once its lengths have been patched.
    pub fn wave_data_start(&self) -> Option<u64> {
        self.patches.last().map(|&(offset, length)| offset + length.len() as u64)
    }

    pub fn patch_headers(&mut self) {
        self.patch_wave_lengths();
        let has_tags = |magic: [u8; 4]| magic == *b"fLaC" || magic.starts_with(b"ID3") || magic[0] == 0xff;
        if self.word_at(0).is_some_and(has_tags) {
            self.drop_trailing_tags();
        }
    }

    /// Hides an ID3v1 or APE tag at the end of the file. It would make the last frame of a FLAC file seem damaged, and
    /// misplace a jump in an MP3.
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

    /// Returns corrections to the lengths in a WAV header. A file that was written to a pipe states lengths of 0, or far
    /// too much.
    fn wave_lengths(&mut self) -> Option<Vec<(u64, [u8; 4])>> {
        (self.word_at(0)? == *b"RIFF" && self.word_at(CHUNK_HEADER)? == *b"WAVE").then_some(())?;
        let whole = u32::try_from(self.size - CHUNK_HEADER).ok()?;
        let mut chunk = FIRST_CHUNK;
        for _ in 0..MAX_CHUNKS {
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
}

impl Read for Source<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.saturating_sub(self.position).min(out.len() as u64) as usize;
        let count = self.input.read(&mut out[..wanted]).inspect_err(|cause| {
            if let Some(ours) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
                self.shared.failure.get_or_init(|| ours.clone());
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
        Some(self.size - self.shared.understated_bytes.load(Relaxed))
    }
}
