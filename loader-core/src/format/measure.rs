//! What a member's headers say: the size of an image or a video, a duration, an array's length, a label.
//!
//! Nothing is decoded. A member whose headers cannot be read has no measures, and is no error here: the
//! field that decodes it will name it.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use symphonia::core::codecs::CodecParameters;
use symphonia::core::formats::TrackType;

use super::npy;
use super::recording::{self, Recording};
use crate::error::foreign;

/// Of a larger member than twice this, only so much of each end is looked at.
pub const END_BYTES: usize = 8 << 20;

const IMAGES: [&str; 16] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic", "jxl", "ppm",
    "pgm", "pbm",
];
pub const SOUNDS: [&str; 10] = ["wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff"];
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
    let recording = Recording::open(EndsReader { ends, position: 0 }, ends.size).ok()?;
    let video = recording.reader.first_track(TrackType::Video).filter(|_| medium == Medium::Video);
    let track = video.or(recording.reader.first_track(TrackType::Audio))?.clone();

    let stated = recording.stated_duration(&track);
    let is_doubtful = stated.is_none() || recording.is_duration_guessed(&track);
    let seconds = if is_doubtful && ends.is_whole() { recording.count_duration(&track).ok() } else { stated };
    let mut measures = Measures { seconds, ..Measures::default() };
    if let Some(CodecParameters::Video(video)) = &track.codec_params {
        measures.width = video.width.map(i64::from);
        measures.height = video.height.map(i64::from);
    }
    Some(measures)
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
        self.position = recording::sought(to, self.position, self.ends.size)?;
        Ok(self.position)
    }
}
