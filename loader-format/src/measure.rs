//! What a member's headers say: the size of an image or a video, a duration, an array's length, a label.
//!
//! Sizes are those of the upright picture, and durations are what plays. Videos, and the sounds that are left to
//! FFmpeg, are measured by FFmpeg. A member whose headers cannot be read has no measures, and is no error here: the
//! field that decodes it will name it.

use std::borrow::Cow;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::Once;

use loader_base::error::foreign;

use super::orientation::Orientation;
use super::recording::{self, Opened, Recording};
use super::{ffmpeg, npy};

/// If a member is more than twice this size, only this many bytes at each end are examined.
pub(crate) const END_BYTES: usize = 8 << 20;

pub const IMAGES: [&str; 16] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic", "jxl", "ppm",
    "pgm", "pbm",
];
pub const SOUNDS: [&str; 10] = ["wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff"];
pub const VIDEOS: [&str; 8] = ["mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "ts"];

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

    /// Does what [`of`](Self::of) does, and also tells TypeScript from an MPEG transport stream by the member's first
    /// bytes.
    pub fn of_member(extension: &str, head: &[u8]) -> Option<Self> {
        const PACKET: usize = 188;
        let has_sync_bytes = || head.iter().step_by(PACKET).take(3).eq(&[b'G'; 3]);
        Self::of(extension).filter(|_| extension.rsplit('.').next() != Some("ts") || has_sync_bytes())
    }

    pub fn measure(self, ends: Ends<'_>) -> Measures {
        let measures = foreign(|| match self {
            Self::Image => measure_image(ends),
            Self::Audio => Some(Measures { seconds: measure_sound(ends), ..Measures::default() }),
            Self::Video => measure_video(ends),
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
            let mut reader = BufReader::new(EndsReader::new(ends));
            imagesize::reader_type(&mut reader).and_then(|format| format.reader_size(&mut reader))
        }
    };
    let size = size.ok()?;
    let [width, height] = Orientation::of_file(ends.head).upright([size.width, size.height]);
    Some(Measures { width: width.try_into().ok(), height: height.try_into().ok(), ..Measures::default() })
}

/// Returns FFmpeg, and warns once if it is not installed.
fn ffmpeg_or_warn() -> Option<&'static dyn ffmpeg::Ffmpeg> {
    static WARNING: Once = Once::new();
    let found = ffmpeg::get();
    if found.is_none() {
        WARNING.call_once(|| {
            log::warn!(
                "some videos or sounds can only be measured by FFmpeg, so they get no seconds, width or height; {}, \
                 and run `shardtool index --overwrite`",
                ffmpeg::ADVICE
            );
        });
    }
    found
}

fn measure_sound(ends: Ends<'_>) -> Option<f64> {
    match Recording::open(EndsReader::new(ends), ends.size).ok()? {
        Opened::Native(recording) => recording.stated_seconds().or_else(|| match ends.is_whole() {
            true => recording.count_seconds().ok(),
            false => recording.seconds_at_constant_bit_rate(),
        }),
        Opened::ForFfmpeg(_) => {
            let mut sound = ffmpeg_or_warn()?.open_sound(EndsReader::owned(ends)).ok()??;
            Some(sound.frames().ok()? as f64 / f64::from(sound.rate()))
        }
    }
}

fn measure_video(ends: Ends<'_>) -> Option<Measures> {
    let video = ffmpeg_or_warn()?.measure_video(EndsReader::owned(ends)).ok()?;
    video.or_else(|| Some(Measures { seconds: measure_sound(ends), ..Measures::default() }))
}

/// Reads the ends as a file. What lies between them is an error.
struct EndsReader<'a> {
    head: Cow<'a, [u8]>,
    tail: Cow<'a, [u8]>,
    size: u64,
    position: u64,
}

impl<'a> EndsReader<'a> {
    fn new(Ends { head, tail, size }: Ends<'a>) -> Self {
        Self { head: head.into(), tail: tail.into(), size, position: 0 }
    }

    fn owned(Ends { head, tail, size }: Ends<'_>) -> Box<dyn recording::Input> {
        Box::new(EndsReader { head: head.to_vec().into(), tail: tail.to_vec().into(), size, position: 0 })
    }
}

impl Read for EndsReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (head, tail, size) = (&*self.head, &*self.tail, self.size);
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
        self.position = recording::sought(to, self.position, self.size)?;
        Ok(self.position)
    }
}
