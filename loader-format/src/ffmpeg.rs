//! What the core asks of FFmpeg, which decodes all video and the kinds of sound that our own decoders do not.
//!
//! The core does not link FFmpeg. A front end that can reach it calls [`provide`] once.

use std::ops::Range;
use std::sync::OnceLock;

use loader_base::Result;

use super::measure::Measures;
use super::recording::Input;

/// What a user must do to get FFmpeg.
pub const ADVICE: &str = "install shardline[video]";

/// An error of kind `Sample` means that the member is bad. A failure of the input is passed on as it is.
pub trait Ffmpeg: Send + Sync {
    /// Returns whether FFmpeg is installed. The other methods are only called if it is.
    fn is_available(&self) -> bool;

    /// Opens the first stream of sound, if there is one.
    fn open_sound(&self, input: Box<dyn Input>) -> Result<Option<Box<dyn FfmpegSound>>>;

    /// Measures the first stream of video as it is shown, if there is one.
    fn measure_video(&self, input: Box<dyn Input>) -> Result<Option<Measures>>;

    /// Decodes every frame of the first stream of video, and says whether there is one.
    fn check_video(&self, input: Box<dyn Input>) -> Result<bool>;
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

static PROVIDED: OnceLock<&'static dyn Ffmpeg> = OnceLock::new();

pub fn provide(ffmpeg: &'static dyn Ffmpeg) {
    PROVIDED.get_or_init(|| ffmpeg);
}

pub fn get() -> Option<&'static dyn Ffmpeg> {
    PROVIDED.get().copied().filter(|ffmpeg| ffmpeg.is_available())
}
