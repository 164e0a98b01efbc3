//! What a member's headers say: the size of an image or a video, a duration, an array's length, a label.
//!
//! Sizes are those of the upright picture, and durations are what plays. Videos, and the sounds that are left to
//! FFmpeg, are measured by FFmpeg. A member whose headers cannot be read has no measures, and is no error here: the
//! field that decodes it will name it.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Once};

use loader_base::error::foreign;

use super::orientation::Orientation;
use super::recording::{self, Opened, Recording};
use super::seek::{self, Table, segments};
use super::{ffmpeg, npy};

/// If a member is more than twice this size, only this many bytes at each end are held in memory.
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
    /// The list of the segments of a sample's recordings.
    Segments,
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
    /// A file that has all of a large member.
    pub copy: Option<&'a Arc<File>>,
}

impl Medium {
    pub fn of(extension: &str) -> Option<Self> {
        match extension.rsplit('.').next().unwrap_or(extension) {
            "cls" if extension == "cls" => Some(Self::Label),
            "jsonl" if extension == segments::EXTENSION => Some(Self::Segments),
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

    /// Returns whether such a member gets a seek table, which its two ends are not enough for.
    pub(crate) fn needs_all_bytes(self) -> bool {
        matches!(self, Self::Audio | Self::Video | Self::Segments)
    }

    /// Returns what is looked at of a member that is in memory.
    pub fn ends_of(self, member: &[u8]) -> Ends<'_> {
        if self.needs_all_bytes() { Ends::whole(member) } else { Ends::of(member) }
    }

    /// Returns a member's measures, and its seek table if it gets one.
    pub fn describe(self, ends: Ends<'_>) -> (Measures, Option<Table>) {
        let with_length = |length| Measures { length, ..Measures::default() };
        let described = foreign(|| match self {
            Self::Image => Some((measure_image(ends)?, None)),
            Self::Audio => describe_sound(ends),
            Self::Video => describe_video(ends),
            Self::Array => Some((with_length(npy::first_axis(ends.head)), None)),
            Self::Label => {
                let text = str::from_utf8(ends.head).ok()?.trim_start_matches('\u{feff}');
                Some((Measures { label: text.trim().parse().ok(), ..Measures::default() }, None))
            }
            Self::Segments => {
                let mut member = Vec::new();
                let table = EndsReader::new(ends)
                    .read_to_end(&mut member)
                    .ok()
                    .and_then(|_| segments::encode(&member))?;
                Some((with_length(Some(segments::count(&table) as i64)), Some(vec![table])))
            }
        });
        described.ok().flatten().unwrap_or_default()
    }
}

impl<'a> Ends<'a> {
    pub fn of(member: &'a [u8]) -> Self {
        let whole = Self::whole(member);
        match member.len() > 2 * END_BYTES {
            true => Self { head: &member[..END_BYTES], tail: &member[member.len() - END_BYTES..], ..whole },
            false => whole,
        }
    }

    fn whole(member: &'a [u8]) -> Self {
        Self { head: member, tail: &[], size: member.len() as u64, copy: None }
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

fn describe_sound(ends: Ends<'_>) -> Option<(Measures, Option<Table>)> {
    let open = || Recording::open(EndsReader::new(ends), ends.size).ok();
    let seconds = match open()? {
        Opened::Native(recording) => recording.stated_seconds().or_else(|| recording.count_seconds().ok())?,
        Opened::ForFfmpeg(_) => {
            let mut sound = ffmpeg_or_warn()?.open_sound(EndsReader::owned(ends)).ok()??;
            sound.frames().ok()? as f64 / f64::from(sound.rate())
        }
    };
    let table = match (seconds > seek::sound::MIN_SECONDS).then(open).flatten() {
        Some(Opened::Native(recording)) => {
            seek::sound::table(*recording, seconds, &|| Box::new(EndsReader::new(ends)))
        }
        _ => None,
    };
    Some((Measures { seconds: Some(seconds), ..Measures::default() }, table))
}

fn describe_video(ends: Ends<'_>) -> Option<(Measures, Option<Table>)> {
    let Some(video) = ffmpeg_or_warn()?.describe_video(EndsReader::owned(ends)).ok()? else {
        return Some((describe_sound(ends)?.0, None));
    };
    let table =
        video.packets.and_then(|(stream, points)| seek::encode(&stream, &points, EndsReader::new(ends)));
    Some((video.measures, table))
}

/// Reads a member as a file. Without a copy of it, what lies between its ends is an error.
struct EndsReader<'a> {
    head: Cow<'a, [u8]>,
    tail: Cow<'a, [u8]>,
    copy: Option<Arc<File>>,
    size: u64,
    position: u64,
}

impl<'a> EndsReader<'a> {
    fn new(Ends { head, tail, size, copy }: Ends<'a>) -> Self {
        Self { head: head.into(), tail: tail.into(), copy: copy.cloned(), size, position: 0 }
    }

    fn owned(Ends { head, tail, size, copy }: Ends<'_>) -> Box<dyn recording::Input> {
        let [head, tail] =
            [head, tail].map(|end| if copy.is_some() { Vec::new() } else { end.to_vec() }.into());
        Box::new(EndsReader { head, tail, copy: copy.cloned(), size, position: 0 })
    }
}

impl Read for EndsReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if let Some(copy) = &self.copy {
            return copy.read_at(out, self.position).inspect(|&count| self.position += count as u64);
        }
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
