//! The kinds of sound that our own decoders give exactly as FFmpeg does. Every other kind is left to FFmpeg.
//!
//! `tests/fields/test_against_ffmpeg.py` compares the two. Add a kind here only together with its cases there.

use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_AAC, CODEC_ID_ALAC, CODEC_ID_FLAC, CODEC_ID_MP3, CODEC_ID_OPUS, CODEC_ID_VORBIS,
};
use symphonia::core::formats::well_known::{
    FORMAT_ID_ADTS, FORMAT_ID_AIFF, FORMAT_ID_FLAC, FORMAT_ID_ISOMP4, FORMAT_ID_MP3, FORMAT_ID_OGG,
    FORMAT_ID_WAVE,
};

use super::{EDITED_MP4, OpusHead, Recording};
use crate::array;

/// HE-AAC stores at most this rate, and doubles it with data that its header need not mention.
const HIGHEST_CORE_RATE: u32 = 24_000;
/// No encoder of AAC puts more frames than this before the sound.
const LONGEST_AAC_DELAY: u64 = 4096;
/// An edit's length is rounded to the ticks of the movie, which are usually milliseconds.
const EDIT_ROUNDING_SECONDS: f64 = 0.0011;

/// What the first frame of an MP3 says about the whole file.
pub struct XingHeader {
    /// It is called `Info` in place of `Xing` if the bit rate is constant.
    pub has_constant_bit_rate: bool,
    pub bytes: u64,
}

impl XingHeader {
    pub fn in_frame(frame: &[u8]) -> Option<Self> {
        const HAS_FRAMES_AND_BYTES: u8 = 3;
        let header = frame.windows(16).find(|it| it.starts_with(b"Xing") || it.starts_with(b"Info"))?;
        (frame[0] == 0xff && header[7] & HAS_FRAMES_AND_BYTES == HAS_FRAMES_AND_BYTES).then(|| Self {
            has_constant_bit_rate: header.starts_with(b"Info"),
            bytes: u32::from_be_bytes(array(header, 12)).into(),
        })
    }
}

/// Returns whether an AAC stream is of the plain kind, AAC-LC, with frames of 1,024 samples.
fn is_plain_aac(configuration: Option<&[u8]>, rate: u32) -> bool {
    const LOW_COMPLEXITY: u8 = 2;
    /// The extension by which a configuration says that there is no spectral band replication.
    const NO_REPLICATION: [u8; 3] = [0x56, 0xe5, 0x00];
    match configuration {
        Some([first, second, rest @ ..]) if first >> 3 == LOW_COMPLEXITY && second & 7 == 0 => {
            rest == NO_REPLICATION || (rest.is_empty() && rate > HIGHEST_CORE_RATE)
        }
        Some(_) => false,
        None => rate > HIGHEST_CORE_RATE,
    }
}

impl Recording<'_> {
    /// Returns whether its first sample has the time 0. Vorbis puts a packet before that, which only primes the decoder.
    fn begins_at_zero(&mut self) -> bool {
        let has_primer = self.sound().codec == CODEC_ID_VORBIS;
        self.peeked = self.next_packet().ok().flatten();
        self.peeked.as_ref().is_some_and(|first| {
            first.pts.get() == 0 || (has_primer && first.pts.saturating_add(first.block_dur()).get() == 0)
        })
    }

    /// Returns whether its edit list does more than skip the encoder's delay.
    fn is_trimmed(&self) -> bool {
        let longest_delay = if self.sound().codec == CODEC_ID_AAC { LONGEST_AAC_DELAY } else { 0 };
        self.edit.is_some_and(|edit| {
            edit.start > longest_delay
                || self.stated_seconds().is_none_or(|stored| stored > edit.seconds + EDIT_ROUNDING_SECONDS)
        })
    }

    /// Says what kind of sound it is, if it is one to be left to FFmpeg.
    pub(super) fn unusual_kind(&mut self) -> Option<&'static str> {
        let (format, sound) = (self.format(), self.sound().clone());
        let has_length = self.stated_seconds().is_some();
        Some(match (format, sound.codec) {
            (FORMAT_ID_WAVE | FORMAT_ID_AIFF, _) => return None,
            (FORMAT_ID_FLAC, CODEC_ID_FLAC) if sound.bits_per_sample > Some(24) => "FLAC of 32 bits",
            (FORMAT_ID_FLAC, CODEC_ID_FLAC) if !has_length => "FLAC of unknown length",
            (FORMAT_ID_FLAC, CODEC_ID_FLAC) if !self.begins_at_zero() => "a piece of a longer FLAC stream",
            (FORMAT_ID_FLAC, CODEC_ID_FLAC) => return None,
            _ if self.channels() > 2 => "compressed sound with over two channels",
            (FORMAT_ID_MP3, CODEC_ID_MP3) => return None,
            (FORMAT_ID_OGG, _) if !self.begins_at_zero() => "a piece of a longer Ogg stream",
            (FORMAT_ID_OGG, CODEC_ID_VORBIS) => return None,
            (FORMAT_ID_OGG, CODEC_ID_OPUS)
                if OpusHead::of(&sound).is_some_and(|it| it.mapping_family == 0) =>
            {
                return None;
            }
            (FORMAT_ID_ISOMP4, _) if self.is_trimmed() || !has_length => EDITED_MP4,
            (FORMAT_ID_ISOMP4, CODEC_ID_ALAC) => return None,
            (FORMAT_ID_ISOMP4 | FORMAT_ID_ADTS, CODEC_ID_AAC) => {
                let is_plain = is_plain_aac(sound.extra_data.as_deref(), sound.sample_rate.unwrap_or(0));
                return (!is_plain).then_some("AAC that may be HE-AAC");
            }
            _ => "in an unusual codec",
        })
    }
}
