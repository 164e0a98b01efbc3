//! What a member's headers say: the size of an image or a video, a duration, an array's length, a label.
//!
//! Nothing is decoded. A member whose headers cannot be read has no measures, and is no error here: the
//! field that decodes it will name it.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use symphonia::core::codecs::CodecParameters;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{FORMAT_ID_ADTS, FORMAT_ID_MP3, FORMAT_ID_WAVE};
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::units::Duration;

use super::npy;
use crate::error::foreign;

/// Of a larger member than twice this, only so much of each end is looked at.
pub const END_BYTES: usize = 8 << 20;

const IMAGES: [&str; 16] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic", "jxl", "ppm",
    "pgm", "pbm",
];
const SOUNDS: [&str; 10] = ["wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff"];
const VIDEOS: [&str; 5] = ["mp4", "m4v", "mov", "mkv", "webm"];

/// What a member is, going by its extension.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Image,
    Audio,
    Video,
    Array,
    Label,
}

#[derive(Clone, Copy, Default)]
pub struct Measures {
    pub width: Option<i64>,
    pub height: Option<i64>,
    pub seconds: Option<f64>,
    pub length: Option<i64>,
    pub label: Option<i64>,
}

/// A member's two ends, which are all of it unless it is large.
#[derive(Clone, Copy)]
pub struct Ends<'a> {
    pub head: &'a [u8],
    pub tail: &'a [u8],
    pub size: u64,
}

impl Medium {
    pub fn of(extension: &str) -> Option<Self> {
        match extension.rsplit('.').next().unwrap_or(extension) {
            "cls" if extension == "cls" => Some(Self::Label),
            "npy" => Some(Self::Array),
            last if IMAGES.contains(&last) => Some(Self::Image),
            last if SOUNDS.contains(&last) => Some(Self::Audio),
            last if VIDEOS.contains(&last) => Some(Self::Video),
            _ => None,
        }
    }

    pub fn measure(self, ends: Ends<'_>) -> Measures {
        let measures = foreign(|| match self {
            Self::Image => measure_image(ends),
            Self::Audio | Self::Video => measure_recording(ends, self),
            Self::Array => Some(Measures { length: npy::first_axis(ends.head), ..Measures::default() }),
            Self::Label => {
                let text = str::from_utf8(ends.head).ok()?.trim_start_matches('\u{feff}');
                Some(Measures { label: text.trim().parse().ok(), ..Measures::default() })
            }
        });
        measures.ok().flatten().unwrap_or_default()
    }
}

impl<'a> Ends<'a> {
    pub fn of(member: &'a [u8]) -> Self {
        let size = member.len() as u64;
        match member.len() > 2 * END_BYTES {
            true => Self { head: &member[..END_BYTES], tail: &member[member.len() - END_BYTES..], size },
            false => Self { head: member, tail: &[], size },
        }
    }

    fn is_whole(&self) -> bool {
        self.head.len() as u64 == self.size
    }
}

fn measure_image(ends: Ends<'_>) -> Option<Measures> {
    let size = match ends.is_whole() {
        true => imagesize::blob_size(ends.head),
        false => {
            let mut reader = BufReader::new(EndsReader { ends, position: 0 });
            imagesize::reader_type(&mut reader).and_then(|format| format.reader_size(&mut reader))
        }
    };
    let size = size.ok()?;
    Some(Measures {
        width: size.width.try_into().ok(),
        height: size.height.try_into().ok(),
        ..Measures::default()
    })
}

fn measure_recording(ends: Ends<'_>, medium: Medium) -> Option<Measures> {
    let stream = MediaSourceStream::new(Box::new(EndsReader { ends, position: 0 }), Default::default());
    let probe = symphonia::default::get_probe();
    let mut reader = probe.probe(&Hint::new(), stream, Default::default(), Default::default()).ok()?;
    let video = reader.first_track(TrackType::Video).filter(|_| medium == Medium::Video);
    let track = video.or(reader.first_track(TrackType::Audio))?.clone();

    let mut measures = Measures { seconds: seconds(&mut *reader, &track, ends), ..Measures::default() };
    if let Some(CodecParameters::Video(video)) = &track.codec_params {
        measures.width = video.width.map(i64::from);
        measures.height = video.height.map(i64::from);
    }
    Some(measures)
}

fn seconds(reader: &mut dyn FormatReader, track: &Track, ends: Ends<'_>) -> Option<f64> {
    let of_track = |duration: Duration| track.time_base?.calc_duration(duration);
    let time = if ends.is_whole() && is_duration_doubtful(reader, track, ends.size) {
        let packets = std::iter::from_fn(|| reader.next_packet().ok().flatten());
        of_track(Duration::new(packets.map(|packet| packet.dur.get()).sum()))
    } else {
        let whole = reader.media_info();
        let of_whole = || whole.time_base?.calc_duration(whole.duration?);
        track.duration.filter(|duration| duration.get() > 0).and_then(of_track).or_else(of_whole)
    };
    time.map(|time| time.as_secs_f64())
}

/// Bare MPEG streams state no length, and a WAV that was written to a pipe states a wrong one.
fn is_duration_doubtful(reader: &dyn FormatReader, track: &Track, size: u64) -> bool {
    match reader.format_info().format {
        FORMAT_ID_ADTS => true,
        FORMAT_ID_MP3 => track.delay.is_none(),
        FORMAT_ID_WAVE => {
            let Some(CodecParameters::Audio(audio)) = &track.codec_params else { return false };
            let channels = audio.channels.as_ref().map_or(1, |channels| channels.count() as u64);
            let frame_bytes = channels * u64::from(audio.bits_per_coded_sample.unwrap_or(0)) / 8;
            track.num_frames.is_none_or(|frames| frames.saturating_mul(frame_bytes) > size)
        }
        _ => false,
    }
}

/// Reads the ends as a file. What lies between them is an error.
struct EndsReader<'a> {
    ends: Ends<'a>,
    position: u64,
}

impl Read for EndsReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Ends { head, tail, size } = self.ends;
        let mut rest = match self.position.checked_sub(size - tail.len() as u64) {
            Some(in_tail) => tail.get(in_tail as usize..).unwrap_or_default(),
            None if self.position < head.len() as u64 => &head[self.position as usize..],
            None => return Err(io::Error::other("the middle of the member is not at hand")),
        };
        let count = rest.read(out)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for EndsReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.ends.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

impl MediaSource for EndsReader<'_> {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.ends.size)
    }
}
