//! What the core asks of FFmpeg, which decodes all video and the kinds of sound that our own decoders do not.
//!
//! The core does not link FFmpeg. A front end that can reach it calls [`provide`] once.

use std::ops::Range;
use std::sync::OnceLock;

use loader_base::{Result, error};
use serde::Deserialize;

use super::measure::Measures;
use super::recording::Input;
use super::seek::{Point, Stream};

/// What a user must do to get FFmpeg.
pub const ADVICE: &str = "install shardline[video]";

/// An error of kind `Sample` means that the member is bad. A failure of the input is passed on as it is.
pub trait Ffmpeg: Send + Sync {
    /// Returns whether FFmpeg is installed. The other methods are only called if it is.
    fn is_available(&self) -> bool;

    /// Opens the first stream of sound, if there is one.
    fn open_sound(&self, input: Box<dyn Input>) -> Result<Option<Box<dyn FfmpegSound>>>;

    /// Describes the first stream of video as it is shown, if there is one.
    fn describe_video(&self, input: Box<dyn Input>) -> Result<Option<DescribedVideo>>;

    /// Decodes every frame of the first stream of video, and says whether there is one.
    fn check_video(&self, input: Box<dyn Input>) -> Result<bool>;

    /// Opens the container of a video, for a video that has no seek table.
    fn open_video(&self, input: Box<dyn Input>) -> Result<Box<dyn FfmpegVideo>>;

    /// Returns decoders that stay open between calls. Only the calling thread may use them.
    fn packet_decoders(&self) -> Result<Box<dyn PacketDecoders>>;

    /// Copies stretches of a video into MP4 files of their own, without decoding them. Each stretch is its start in
    /// seconds and its number of frames, which must come at `fps`.
    fn cut_video(
        &self,
        input: Box<dyn Input>,
        stretches: &[(f64, u64)],
        fps: f64,
        take: &mut dyn FnMut(Cut) -> Result<()>,
    ) -> Result<()>;

    /// Returns an MP4 whose frames are these PNG or JPEG files, byte for byte.
    fn join_images(&self, images: &[Vec<u8>], fps: f64) -> Result<Vec<u8>>;
}

pub struct DescribedVideo {
    pub measures: Measures,
    /// Its packets in the order of decoding, if they can be decoded without the container.
    pub packets: Option<(Stream, Vec<Point>)>,
}

/// An MP4 that was cut from another file.
pub struct Cut {
    pub bytes: Vec<u8>,
    /// The ranges of `bytes` that the other file has too, in order, each with its offset in that file.
    pub shared: Vec<(Range<u64>, u64)>,
}

pub trait FfmpegSound {
    fn rate(&self) -> u32;

    /// Returns the name of its codec, and the number of its channels.
    fn describe(&self) -> (String, usize);

    /// Returns its length, which may take decoding it all.
    fn frames(&mut self) -> Result<u64>;

    /// Decodes these frames, or those of them that it has, into one list for each channel or for their mean.
    fn read(&mut self, wanted: Range<u64>, mixes_down: bool) -> Result<Vec<Vec<f32>>>;
}

/// The form in which the caller wants frames.
#[derive(Clone, Copy)]
pub struct PictureOptions {
    pub allows_hdr: bool,
    /// A frame of at least this many pixels may come as the planes that were decoded.
    pub planes_from: u64,
}

/// A frame as a player shows it.
pub struct Picture {
    pub width: u32,
    pub height: u32,
    /// Either one plane of interleaved RGB, or the 8-bit planes Y, U and V.
    pub planes: Vec<Plane>,
    /// It is `None` for RGB.
    pub colour: Option<Colour>,
}

pub struct Plane {
    pub bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    /// The bytes from one row to the next.
    pub stride: usize,
}

/// How planes of Y, U and V become RGB.
#[derive(Clone, Copy, Deserialize)]
pub struct Colour {
    /// The weights of red and of blue in Y.
    pub weights: [f32; 2],
    pub is_full_range: bool,
    /// The size of U and V relative to Y, across and down.
    pub chroma_zoom: [f64; 2],
}

/// Takes a frame after its time. The time is in ticks for packets, and in seconds for a container.
pub type TakePicture<'a, T> = &'a mut dyn FnMut(T, Picture) -> Result<()>;

/// A video in its container. All times count from its first frame.
pub trait FfmpegVideo: Send {
    fn seconds(&self) -> f64;

    /// Returns the time of its first frame on the clock of the container.
    fn origin(&self) -> f64;

    /// Returns the times of all its frames, which takes reading all of it.
    fn frame_times(&mut self) -> Result<Vec<f64>>;

    /// Hands `take` the frame that is on screen at each of these times, which must be in order.
    fn read(&mut self, times: &[f64], options: PictureOptions, take: TakePicture<'_, f64>) -> Result<()>;
}

/// A packet's offset and size among the bytes that it comes with, its time in ticks, and whether its frame is wanted.
pub type Packet = (u64, u64, i64, bool);

pub trait PacketDecoders: Send {
    /// Decodes packets from a key frame on, and hands `take` the wanted frames. `setup` is that of the video's table.
    fn decode(
        &mut self,
        setup: &str,
        bytes: &[u8],
        packets: &[Packet],
        options: PictureOptions,
        take: TakePicture<'_, i64>,
    ) -> Result<()>;
}

static PROVIDED: OnceLock<&'static dyn Ffmpeg> = OnceLock::new();

pub fn provide(ffmpeg: &'static dyn Ffmpeg) {
    PROVIDED.get_or_init(|| ffmpeg);
}

pub fn get() -> Option<&'static dyn Ffmpeg> {
    PROVIDED.get().copied().filter(|ffmpeg| ffmpeg.is_available())
}

/// Returns FFmpeg for work on a video, which nothing else can do.
pub fn for_video() -> Result<&'static dyn Ffmpeg> {
    get().ok_or_else(|| error!(Sample, "video needs PyAV 18 or later; {ADVICE}"))
}
