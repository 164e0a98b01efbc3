//! Opens the container of a sound by its content, and tells how long the sound really is.

mod kinds;
mod mp4;
pub(crate) mod ogg;
mod source;

use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loader_base::{Result, ensure, error};
use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::errors::Error as SymphoniaError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{FORMAT_ID_ADTS, FORMAT_ID_MP3, FORMAT_ID_OGG};
use symphonia::core::formats::{FormatId, FormatReader, SeekMode, SeekTo, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::core::units::Timestamp;

use self::kinds::XingHeader;
use self::source::{Source, SourceState};

const DAMAGED_START: &str = "damaged near its start";
const CUT_SHORT: &str = "cut short";
const EDITED_MP4: &str = "an MP4 with an edit list";
const UNKNOWN_KIND: &str = "damaged, or not plain WAV, AIFF, FLAC, MP3, AAC, Ogg or MP4";
/// A decoder of lossy sound needs this much before a stretch to settle. Opus takes the longest.
pub const LEAD_IN_SECONDS: f64 = 0.5;

/// MP3 has no index, so a seek reads all that comes before. Past this many packets, a constant bit rate allows a jump.
const PACKETS_WORTH_A_JUMP: f64 = 1000.0;

pub trait Input: Read + Seek + Send + Sync {}

impl<T: Read + Seek + Send + Sync> Input for T {}

pub enum Opened<'a> {
    Native(Box<Recording<'a>>),
    /// Our own decoders might get it wrong. The text says what it is, as in "it is a fragmented MP4".
    ForFfmpeg(&'static str),
}

/// The first track of sound in a file.
pub struct Recording<'a> {
    reader: Box<dyn FormatReader + 'a>,
    pub track: Track,
    /// Where the packets of a WAV or FLAC file begin, and otherwise where the tags at its start end.
    pub(crate) data_start: u64,
    /// Its bytes, without tags.
    size: u64,
    /// Whether it is an MP3 whose header says that all its packets have one size, and states their bytes rightly.
    has_constant_bit_rate: bool,
    edit: Option<mp4::Edit>,
    /// A packet that has been looked at, and not yet handed out.
    peeked: Option<Packet>,
    /// The size of all frames of a FLAC file.
    pub flac_frame_bytes: Option<u64>,
    shared: Arc<SourceState>,
}

impl<'a> Recording<'a> {
    pub fn open(input: impl Input + 'a, size: u64) -> Result<Opened<'a>> {
        ensure!(size > 0, Sample, "it is empty");
        let shared = Arc::<SourceState>::default();
        let opened = Self::of_source(Source::new(Box::new(input), size, shared.clone()), shared.clone());
        shared.failure.get().cloned().map_or(Ok(()), Err)?;
        // FFmpeg would give the start of such a file, and no error.
        if let Err(fault @ (CUT_SHORT | DAMAGED_START)) = opened {
            return Err(error!(Sample, "it is {fault}"));
        }
        Ok(opened.map_or_else(Opened::ForFfmpeg, Opened::Native))
    }

    fn of_source(mut source: Source<'a>, shared: Arc<SourceState>) -> Result<Box<Self>, &'static str> {
        let start = source.start_after_tags();
        let mut edits = Vec::new();
        // The library would search any other file for something that looks like a frame of MP3.
        match &source.bytes_in(start..start + 8)[..] {
            [_, _, _, _, b'f', b't', b'y', b'p'] => edits = mp4::edits(&mut source)?,
            [b'O', b'g', b'g', b'S', ..] => match ogg::unusual(&mut source) {
                Some(CUT_SHORT) => return Err(CUT_SHORT),
                _ if !ogg::begins_intact(&mut source, start) => return Err(DAMAGED_START),
                unusual => unusual.map_or(Ok(()), Err)?,
            },
            [b'R', b'I', b'F', b'F', ..] if source.word_at(start + 8) == Some(*b"WAVE") => {}
            [b'F', b'O', b'R', b'M', ..] | [b'f', b'L', b'a', b'C', ..] | [0xff, 0xe0..=0xff, ..] => {}
            [0x1a, 0x45, 0xdf, 0xa3, ..] => return Err("Matroska or WebM"),
            _ => return Err(UNKNOWN_KIND),
        }
        let xing = XingHeader::in_frame(&source.bytes_in(start..start + 64));
        source.patch_headers();
        let flac_frame_bytes = source.flac_frame_bytes(start);
        let data_start = flac_frame_bytes.map(|frames| source.size - frames).or(source.wave_data_start());
        let size = source.size.saturating_sub(start);
        if xing.as_ref().is_some_and(|xing| size > xing.bytes + xing.bytes / 16) {
            return Err("several MP3 files joined");
        }
        let mut recording = Self::probe(source, shared)?;
        recording.has_constant_bit_rate =
            xing.is_some_and(|xing| xing.has_constant_bit_rate && xing.bytes == size);
        recording.edit = edits.into_iter().find(|edit| edit.track == recording.track.id);
        (recording.data_start, recording.size) = (data_start.unwrap_or(start), size);
        recording.flac_frame_bytes = flac_frame_bytes;
        recording.unusual_kind().map_or(Ok(recording), Err)
    }

    /// Opens the setup of a [seek table](crate::seek), followed by the bytes of some of its points.
    pub fn open_part(bytes: &'a [u8]) -> Result<Box<Self>> {
        let shared = Arc::<SourceState>::default();
        let mut source = Source::new(Box::new(io::Cursor::new(bytes)), bytes.len() as u64, shared.clone());
        source.patch_wave_lengths();
        Self::probe(source, shared).map_err(|_| error!(Sample, "it is damaged"))
    }

    /// Hands a source to the library.
    fn probe(mut source: Source<'a>, shared: Arc<SourceState>) -> Result<Box<Self>, &'static str> {
        source.rewind().map_err(|_| UNKNOWN_KIND)?;
        let size = source.size;
        let stream = MediaSourceStream::new(Box::new(source), Default::default());
        let probe = symphonia::default::get_probe();
        let reader = probe.probe(&Hint::new(), stream, Default::default(), Default::default());
        let reader = reader.map_err(|_| UNKNOWN_KIND)?;
        let mut sounds = reader.tracks().iter().filter(|track| track.track_type() == Some(TrackType::Audio));
        let track = sounds.next().ok_or("a file with no sound in a usual codec")?.clone();
        Ok(Box::new(Self {
            reader,
            track,
            data_start: 0,
            size,
            has_constant_bit_rate: false,
            edit: None,
            peeked: None,
            flac_frame_bytes: None,
            shared,
        }))
    }

    pub fn format(&self) -> FormatId {
        self.reader.format_info().format
    }

    pub fn sound(&self) -> &AudioCodecParameters {
        self.track.codec_params.as_ref().and_then(|it| it.audio()).expect("it is a track of sound")
    }

    /// Returns the size of the largest frame, if this is a FLAC file whose header states that.
    pub fn largest_flac_frame(&self) -> Option<u64> {
        let header = self.sound().extra_data.as_ref().filter(|_| self.flac_frame_bytes.is_some())?;
        let &[high, middle, low] = header.get(7..10)? else { return None };
        Some(u32::from_be_bytes([0, high, middle, low]).into()).filter(|&size| size > 0)
    }

    pub fn channels(&self) -> usize {
        self.sound().channels.as_ref().map_or(0, |channels| channels.count())
    }

    /// Converts a result of Symphonia. A storage error takes priority, since Symphonia reports it as damage.
    pub fn checked<T>(&self, outcome: Result<T, SymphoniaError>) -> Result<T> {
        self.shared.failure.get().cloned().map_or(Ok(()), Err)?;
        outcome.map_err(|fault| match fault {
            SymphoniaError::Unsupported(what) => {
                error!(Sample, "it cannot be decoded ({what}); convert it to FLAC")
            }
            SymphoniaError::ResetRequired => {
                error!(Sample, "it is several recordings joined; encode it again as one")
            }
            SymphoniaError::IoError(_) => error!(Sample, "it is cut short"),
            fault => error!(Sample, "it is damaged ({fault})"),
        })
    }

    /// Returns the track's next packet.
    pub fn next_packet(&mut self) -> Result<Option<Packet>> {
        loop {
            let packet = self.peeked.take().map_or_else(|| self.reader.next_packet(), |it| Ok(Some(it)));
            match self.checked(packet)? {
                Some(other) if other.track_id != self.track.id => {}
                packet => return Ok(packet),
            }
        }
    }

    /// Moves to a packet that begins at this time of the track's clock, or a little earlier.
    pub fn seek(&mut self, ticks: i64) -> Result<()> {
        let packet_frames = if self.sound().sample_rate >= Some(32_000) { 1152.0 } else { 576.0 };
        let packets = ticks as f64 / packet_frames;
        let mut mode = SeekMode::Accurate;
        if self.has_constant_bit_rate && packets > PACKETS_WORTH_A_JUMP {
            // The library numbers the packet where a jump lands by its share of the bytes, rounded down, which one
            // byte of padding can make a packet too low. A slightly smaller size moves that share half a packet on.
            self.shared.understated_bytes.store((self.size as f64 / (2.0 * packets)) as u64, Relaxed);
            mode = SeekMode::Coarse;
        }
        self.peeked = None;
        let to = SeekTo::Timestamp { ts: Timestamp::new(ticks), track_id: self.track.id };
        let sought = self.reader.seek(mode, to);
        self.checked(sought).map(drop)
    }

    /// Converts ticks of the track's clock to seconds.
    pub fn seconds(&self, ticks: u64) -> f64 {
        let tick = |base: symphonia::core::units::TimeBase| (base.numer.get(), base.denom.get());
        let (numerator, denominator) =
            self.track.time_base.map_or((1, self.sound().sample_rate.unwrap_or(1)), tick);
        ticks as f64 * f64::from(numerator) / f64::from(denominator)
    }

    /// Returns the time of the first sound. The clocks of Ogg and MP4 count what an encoder puts before that.
    pub fn start(&self) -> u64 {
        match self.format() {
            FORMAT_ID_OGG => OpusHead::of(self.sound()).map_or(0, |head| head.delay.into()),
            _ => self.edit.map_or(0, |edit| edit.start),
        }
    }

    /// Returns the length that its header states. For a bare MPEG stream the library only guesses one.
    pub fn stated_seconds(&self) -> Option<f64> {
        let format = self.format();
        let is_guessed = format == FORMAT_ID_ADTS || (format == FORMAT_ID_MP3 && self.track.delay.is_none());
        let ticks = self.track.duration.filter(|_| !is_guessed)?.get().saturating_sub(self.start());
        (ticks > 0).then(|| self.seconds(ticks))
    }

    /// Returns its length by reading all the rest.
    pub fn count_seconds(mut self) -> Result<f64> {
        let mut end = 0;
        while let Some(packet) = self.next_packet()? {
            end = end.max(packet.pts.saturating_add(packet.dur).get().max(0) as u64);
        }
        Ok(self.seconds(end.saturating_sub(self.start())))
    }
}

/// What the header of an Opus stream in Ogg says.
#[derive(Clone, Copy)]
pub struct OpusHead {
    pub channels: u8,
    /// The number of frames to skip before the first sound.
    pub delay: u16,
    /// The output gain, in 256ths of a decibel.
    pub gain: i16,
    pub mapping_family: u8,
}

impl OpusHead {
    pub fn of(sound: &AudioCodecParameters) -> Option<Self> {
        let bytes = sound.extra_data.as_ref().filter(|_| sound.codec == CODEC_ID_OPUS)?;
        let &[_, channels, d0, d1, _, _, _, _, g0, g1, mapping_family] =
            bytes.strip_prefix(b"OpusHead")?.first_chunk()?;
        Some(Self {
            channels,
            delay: u16::from_le_bytes([d0, d1]),
            gain: i16::from_le_bytes([g0, g1]),
            mapping_family,
        })
    }
}

/// Returns where a seek leads, in a file of `size` bytes.
pub fn sought(to: SeekFrom, position: u64, size: u64) -> io::Result<u64> {
    let reached = match to {
        SeekFrom::Start(offset) => Some(offset),
        SeekFrom::End(offset) => size.checked_add_signed(offset),
        SeekFrom::Current(offset) => position.checked_add_signed(offset),
    };
    reached.ok_or_else(|| io::ErrorKind::InvalidInput.into())
}
