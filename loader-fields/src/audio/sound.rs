//! Opens a member's sound with our own decoders where those are known to equal FFmpeg, and otherwise with FFmpeg.

use std::io::Cursor;
use std::ops::Range;

use loader_base::{Result, ensure, error, text};
use loader_core::fetch::MemberFile;
use loader_format::ffmpeg::{self, FfmpegSound};
use loader_format::recording::{Input, Opened, Recording};

use super::native::NativeSound;
use super::packets::Planes;

pub(crate) const MAX_RATE: u32 = 768_000;
/// The most samples of one member, in all channels that are kept. They take 1 GiB as float32.
pub const MAX_SAMPLES: u64 = 1 << 28;

/// Where a member's bytes come from. It can be opened any number of times.
#[derive(Clone, Copy)]
pub enum SoundSource<'a> {
    InMemory(&'a [u8]),
    /// Only the parts that are needed are read.
    Deferred(&'a dyn Fn() -> Result<MemberFile>),
    /// A file that has only a planned part of the member, which begins at `first_time` of so many `seconds`.
    Part {
        file: &'a [u8],
        first_time: i64,
        seconds: f64,
    },
}

pub enum Sound<'a> {
    Native(NativeSound<'a>, SoundSource<'a>),
    Ffmpeg(Box<dyn FfmpegSound>),
}

impl<'a> SoundSource<'a> {
    fn open(self) -> Result<Opened<'a>> {
        match self {
            Self::InMemory(data) | Self::Part { file: data, .. } => {
                Recording::open(Cursor::new(data), data.len() as u64)
            }
            Self::Deferred(open) => {
                let file = open()?;
                let size = file.size();
                Recording::open(file, size)
            }
        }
    }

    pub(crate) fn to_owned_input(self) -> Result<Box<dyn Input>> {
        Ok(match self {
            Self::InMemory(data) | Self::Part { file: data, .. } => Box::new(Cursor::new(data.to_vec())),
            Self::Deferred(open) => Box::new(open()?),
        })
    }
}

impl<'a> Sound<'a> {
    /// Returns `None` for a video with no sound.
    pub fn open(member: SoundSource<'a>) -> Result<Option<Self>> {
        if let SoundSource::Part { file, first_time, seconds } = member {
            return Self::Native(NativeSound::of_part(file, first_time, seconds)?, member)
                .checked()
                .map(Some);
        }
        let kind = match member.open()? {
            Opened::Native(recording) => match NativeSound::new(recording) {
                Ok(sound) => return Self::Native(sound, member).checked().map(Some),
                Err(_) => "in an unusual codec",
            },
            Opened::ForFfmpeg(kind) => kind,
        };
        let ffmpeg = ffmpeg::get().ok_or_else(|| {
            error!(Sample, "it is {kind}, which is left to FFmpeg; {}, or convert it to FLAC", ffmpeg::ADVICE)
        })?;
        ffmpeg.open_sound(member.to_owned_input()?)?.map(|sound| Self::Ffmpeg(sound).checked()).transpose()
    }

    fn checked(self) -> Result<Self> {
        let rate = self.rate();
        ensure!((1..=MAX_RATE).contains(&rate), Sample, "its rate of {rate} Hz is not from 1 to {MAX_RATE}");
        Ok(self)
    }

    pub fn rate(&self) -> u32 {
        match self {
            Self::Native(sound, _) => sound.rate,
            Self::Ffmpeg(sound) => sound.rate(),
        }
    }

    /// Returns its length if its header states that.
    pub(crate) fn stated_frames(&self) -> Option<u64> {
        match self {
            Self::Native(sound, _) => sound.stated_frames(),
            Self::Ffmpeg(_) => None,
        }
    }

    /// Returns its length, which may take reading it all.
    pub fn frames(&mut self) -> Result<u64> {
        if let Some(frames) = self.stated_frames() {
            return Ok(frames);
        }
        match self {
            Self::Native(_, member) => match member.open()? {
                Opened::Native(recording) => NativeSound::new(recording)?.count_frames(),
                Opened::ForFfmpeg(_) => Err(error!(Internal, "a member has changed its kind")),
            },
            Self::Ffmpeg(sound) => sound.frames(),
        }
    }

    /// Describes its codec, rate and channels for people.
    pub fn describe(&self) -> String {
        let ((codec, channels), decoder) = match self {
            Self::Native(sound, _) => (sound.describe(), ""),
            Self::Ffmpeg(sound) => (sound.describe(), ", through FFmpeg"),
        };
        format!("{codec}, {} Hz, {}{decoder}", self.rate(), text::count(channels as u64, "channel"))
    }

    /// Decodes these frames into `out`, or those of them that it has. `packet` is a buffer.
    pub fn read(
        self,
        wanted: Range<u64>,
        mixes_down: bool,
        packet: &mut Planes,
        out: &mut Planes,
    ) -> Result<()> {
        match self {
            Self::Native(sound, _) => sound.read(wanted, mixes_down, packet, out)?,
            Self::Ffmpeg(mut sound) => *out = sound.read(wanted, mixes_down)?,
        }
        ensure!(out.first().is_some_and(|it| !it.is_empty()), Sample, "it holds no sound");
        let is_finite = out.iter().all(|plane| plane.iter().fold(true, |all, it| all & it.is_finite()));
        ensure!(is_finite, Sample, "it holds samples that are infinite or not numbers");
        Ok(())
    }
}
