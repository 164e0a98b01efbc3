//! Opens the container of a sound or a video by its content, and tells how long it really is.

mod source;

use std::io::{self, Read, Seek, SeekFrom};
use std::sync::{Arc, OnceLock};

use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::errors::Error as Fault;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{
    FORMAT_ID_ADTS, FORMAT_ID_ISOMP4, FORMAT_ID_MKV, FORMAT_ID_MP3, FORMAT_ID_OGG,
};
use symphonia::core::formats::{FormatId, FormatReader, Track};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;

use self::source::Source;
use crate::{Error, Result, error};

pub trait Input: Read + Seek + Send + Sync {}

impl<T: Read + Seek + Send + Sync> Input for T {}

pub struct Recording<'a> {
    pub reader: Box<dyn FormatReader + 'a>,
    pub size: u64,
    /// For each track of an MP4 that says so, its id and the time at which playing begins.
    edits: Vec<(u32, u64)>,
    /// Why the input could not be read. The library would take that for damage, or for the end.
    failure: Arc<OnceLock<Error>>,
}

impl<'a> Recording<'a> {
    pub fn open(input: impl Input + 'a, size: u64) -> Result<Self> {
        let failure = Arc::<OnceLock<Error>>::default();
        let mut source = Source::new(input, size, failure.clone());
        if let Some(fault) = source.known_fault() {
            return Err(error!(Sample, "{fault}"));
        }
        source.patch_headers();
        let edits = source.edits();
        source.rewind().map_err(|cause| Error::io("read", "it", cause))?;

        let stream = MediaSourceStream::new(Box::new(source), Default::default());
        let probed = symphonia::default::get_probe().probe(
            &Hint::new(),
            stream,
            Default::default(),
            Default::default(),
        );
        failure.get().cloned().map_or(Ok(()), Err)?;
        let reader = probed.map_err(|fault| {
            error!(Sample, "it is damaged, or not WAV, AIFF, FLAC, MP3, AAC, Ogg, MP4 or Matroska ({fault})")
        })?;
        Ok(Self { reader, size, edits, failure })
    }

    pub fn format(&self) -> FormatId {
        self.reader.format_info().format
    }

    /// The outcome of a call to the library, as ours.
    pub fn checked<T>(&self, outcome: Result<T, Fault>) -> Result<T> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        outcome.map_err(|fault| match fault {
            Fault::Unsupported(what) => error!(Sample, "it cannot be decoded ({what}); convert it to FLAC"),
            Fault::ResetRequired => error!(Sample, "it is several recordings joined; encode it again as one"),
            Fault::IoError(_) => error!(Sample, "it is cut short"),
            fault => error!(Sample, "it is damaged ({fault})"),
        })
    }

    /// The next one of any track.
    pub fn next_packet(&mut self) -> Result<Option<Packet>> {
        // A Matroska file that was recorded live states neither its size nor its duration, and simply ends.
        let is_live = self.format() == FORMAT_ID_MKV && self.whole_duration().is_none();
        match self.reader.next_packet() {
            Err(Fault::IoError(_)) if is_live => self.checked(Ok(None)),
            packet => self.checked(packet),
        }
    }

    /// In seconds, by reading all the rest.
    pub fn count_duration(mut self, track: &Track) -> Result<f64> {
        let mut end = 0;
        while let Some(packet) = self.next_packet()? {
            if packet.track_id == track.id {
                end = end.max(packet.pts.saturating_add(packet.dur).get().max(0) as u64);
            }
        }
        seconds(track, end.saturating_sub(self.start(track))).ok_or_else(|| error!(Sample, "it has no clock"))
    }

    /// Bare MPEG streams state no length, and the library guesses one from their first frames.
    pub fn is_duration_guessed(&self, track: &Track) -> bool {
        self.format() == FORMAT_ID_ADTS || (self.format() == FORMAT_ID_MP3 && track.delay.is_none())
    }

    /// The time of a track's first sound. The clocks of Ogg and MP4 count what an encoder puts before that.
    pub fn start(&self, track: &Track) -> u64 {
        let Some(sound) = sound_of(track) else { return 0 };
        let edit = self.edits.iter().find(|&&(id, _)| id == track.id);
        match self.format() {
            FORMAT_ID_OGG => track.start_ts.get().max(0) as u64 + opus_delay(sound),
            FORMAT_ID_ISOMP4 => edit.map_or(opus_delay(sound), |&(_, start)| start),
            _ => 0,
        }
    }

    fn whole_duration(&self) -> Option<f64> {
        let whole = self.reader.media_info();
        Some(whole.time_base?.calc_duration(whole.duration?)?.as_secs_f64()).filter(|&seconds| seconds > 0.0)
    }

    /// In seconds, by its header. One that was written to a pipe often has none.
    pub fn stated_duration(&self, track: &Track) -> Option<f64> {
        let ticks = track.duration.map(|it| it.get().saturating_sub(self.start(track)));
        ticks
            .filter(|&ticks| ticks > 0)
            .and_then(|ticks| seconds(track, ticks))
            .or_else(|| self.whole_duration())
    }
}

pub fn seconds(track: &Track, ticks: u64) -> Option<f64> {
    let base = track.time_base?;
    Some(ticks as f64 * f64::from(base.numer.get()) / f64::from(base.denom.get()))
}

pub fn sound_of(track: &Track) -> Option<&AudioCodecParameters> {
    track.codec_params.as_ref()?.audio()
}

/// What the header of an Opus stream says.
#[derive(Clone, Copy)]
pub struct OpusHead {
    pub channels: u8,
    /// The frames before the first sound.
    pub delay: u16,
    /// In 256ths of a decibel.
    pub gain: i16,
    pub mapping_family: u8,
}

impl OpusHead {
    pub fn of(sound: &AudioCodecParameters) -> Option<Self> {
        let bytes = sound.extra_data.as_ref().filter(|_| sound.codec == CODEC_ID_OPUS)?;
        let &[version, channels, d0, d1, _, _, _, _, g0, g1, mapping_family] =
            bytes.strip_prefix(b"OpusHead")?.first_chunk()?;
        // MP4 has its own version of it, which is big-endian.
        let word = if version == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        Some(Self { channels, delay: word([d0, d1]), gain: word([g0, g1]).cast_signed(), mapping_family })
    }
}

pub fn opus_delay(sound: &AudioCodecParameters) -> u64 {
    OpusHead::of(sound).map_or(0, |head| head.delay.into())
}

/// Where a seek leads, in a file of `size` bytes.
pub fn sought(to: SeekFrom, position: u64, size: u64) -> io::Result<u64> {
    let reached = match to {
        SeekFrom::Start(offset) => Some(offset),
        SeekFrom::End(offset) => size.checked_add_signed(offset),
        SeekFrom::Current(offset) => position.checked_add_signed(offset),
    };
    reached.ok_or_else(|| io::ErrorKind::InvalidInput.into())
}
