//! What a codec asks of a recording, and what the plan gives it.
//!
//! A codec that reads only parts of its member says which in a [`PartChoice`]. If the member has a seek table, the codec
//! then gets a description and the bytes of those parts. Otherwise it gets none, and opens the member itself.

use loader_base::random::Key;
use loader_base::{Result, ensure, error};
use loader_format::ffmpeg::Packet;
use loader_format::seek::segments::Span;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::rows::{Extent, clamped_steps};

/// Some containers keep times to a millisecond, so a frame counts as on screen this long before its time.
const ROUNDING_SECONDS: f64 = 1e-3;
/// Manifests round their times, so a segment may end this long after its recording does.
const MAX_OVERSHOOT_SECONDS: f64 = 0.5;
/// A grid is laid over the shortest recording of a sample, whose own sound may still be this much shorter.
const MAX_GRID_OVERSHOOT_SECONDS: f64 = 1.0;
/// The value that extends a field's random key to draw the place of its clip.
const CLIP_TIME_DRAWS: u64 = 0;
const MAX_FRAMES: f64 = 65_536.0;

#[derive(Clone)]
pub enum PartChoice {
    Frames(FrameChoice),
    /// The sound of the row's span.
    Sound,
}

/// Says which frames of a video a field takes.
#[derive(Clone, Deserialize)]
pub struct FrameChoice {
    /// With `None`, the frames come at `fps` for as long as the clip lasts.
    pub frames: Option<usize>,
    pub fps: Option<f64>,
    /// With `None`, the clip is the whole video, or the row's whole span.
    pub seconds: Option<f64>,
    pub crop_time: CropTime,
    /// In a row of an episode, the steps that it takes, counted from the row's own.
    pub offsets: Vec<i64>,
    /// The fields whose clips coincide with its own. It is one of them.
    pub group: Vec<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CropTime {
    Start,
    Center,
    Random,
}

/// The stretch of a video that a field takes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Clip {
    pub start: f64,
    pub seconds: f64,
    /// The time of the video's first frame on the clock of its container.
    pub origin: f64,
}

/// The frames of a clip.
pub enum WantedFrames {
    /// Those that are on screen at these times, which are in order.
    At(Vec<f64>),
    /// Those with these numbers. The video must have `of` frames.
    Numbered { numbers: Vec<u64>, of: u64 },
}

/// Describes the frames of a row. The bytes of each run come with it.
#[derive(Serialize, Deserialize)]
pub struct PlannedFrames {
    pub clip: Clip,
    pub setup: String,
    pub ticks_per_second: f64,
    /// The time of each frame of the clip, in ticks.
    pub times: Vec<i64>,
    pub runs: Vec<PacketRun>,
}

/// Consecutive packets from a key frame on.
#[derive(Clone, Serialize, Deserialize)]
pub struct PacketRun {
    /// It has none, and no bytes, if the row before has just decoded it.
    pub packets: Vec<Packet>,
    /// If several rows of the batch need the run, this has a number that stands for it, and the count of those rows. The
    /// frames that any of them wants are then marked as wanted.
    pub shared: Option<(u64, u32)>,
}

/// Describes a stretch of a sound. Its bytes come with it, and are a file once they are joined.
#[derive(Serialize, Deserialize)]
pub enum PlannedSound {
    Whole,
    /// The stretch begins at `first_time`, in a sound that lasts `seconds`.
    Part {
        first_time: i64,
        seconds: f64,
    },
}

/// Returns the value that keeps a field's random draws apart from those of other fields.
pub(super) fn salt_of(field: &str) -> u64 {
    xxh3_64(field.as_bytes())
}

/// Returns the start and the seconds of a span in a recording that lasts so long. It refuses a span that is not there.
///
/// A cell of a grid may lie just past the end, and then has no length.
pub fn span_within(span: Span, is_listed: bool, duration: f64) -> Result<(f64, f64)> {
    let end = span.seconds.map_or(duration, |seconds| span.start + seconds);
    if !is_listed && span.start >= duration && end <= duration + MAX_GRID_OVERSHOOT_SECONDS {
        return Ok((duration, 0.0));
    }
    let most = if is_listed { MAX_OVERSHOOT_SECONDS } else { MAX_GRID_OVERSHOOT_SECONDS };
    ensure!(
        span.start < duration && end <= duration + most,
        Sample,
        "it lasts {duration:.2} s, and the row is its part from {:.2} s to {end:.2} s; correct the times, which must be \
         in seconds, or check that the recording is whole",
        span.start
    );
    Ok((span.start, span.seconds.unwrap_or(f64::INFINITY).min(duration - span.start)))
}

/// Refuses a video that does not have a frame for each step of its episode.
pub fn check_frame_count(frames: u64, steps: u64) -> Result<()> {
    ensure!(
        frames == steps,
        Sample,
        "it has {frames} frames, and its episode has {steps} steps; it needs one for each"
    );
    Ok(())
}

impl FrameChoice {
    /// Chooses a row's clip of a video that lasts `duration`. The shortest video of its group lasts `shortest`.
    pub fn choose(
        &self,
        extent: &Extent,
        [duration, shortest]: [f64; 2],
        row_key: Key,
    ) -> Result<(Clip, WantedFrames)> {
        let (first, room, shared_room) = match *extent {
            Extent::Step { step, of } => {
                let numbers = clamped_steps(step, of, &self.offsets).map(|(number, _)| number).collect();
                return Ok((Clip::default(), WantedFrames::Numbered { numbers, of }));
            }
            Extent::Span { span, line } => {
                let (start, seconds) = span_within(span, line.is_some(), duration)?;
                (start, seconds, seconds.min(shortest - start))
            }
            Extent::Whole | Extent::Elements { .. } => (0.0, duration, shortest),
        };
        let place = match self.crop_time {
            CropTime::Start => 0.0,
            CropTime::Center => 0.5,
            CropTime::Random => {
                row_key.with(salt_of(&self.group[0])).with(CLIP_TIME_DRAWS).generator().uniform(0.0, 1.0)
            }
        };
        let start = first + self.seconds.map_or(0.0, |seconds| place * (shared_room - seconds).max(0.0));
        let mut seconds = self.seconds.unwrap_or(room);
        let (count, spacing) = match (self.frames, self.fps) {
            (Some(frames), _) => (frames as f64, seconds / frames as f64),
            (None, Some(fps)) => (((seconds - ROUNDING_SECONDS) * fps).ceil().max(1.0), 1.0 / fps),
            (None, None) => return Err(error!(Usage, "a Video needs frames= or fps=")),
        };
        ensure!(
            count <= MAX_FRAMES,
            Sample,
            "at that rate it has {count} frames, which is over the limit of {MAX_FRAMES}"
        );

        // A span that is too short repeats its last frame, as a video does.
        let mut last = f64::INFINITY;
        if let Extent::Span { .. } = extent {
            (last, seconds) = ((first + room - 2.0 * ROUNDING_SECONDS).max(first), seconds.min(room));
        }
        let time = |number| (start + f64::from(number) * spacing).min(last) + ROUNDING_SECONDS;
        Ok((Clip { start, seconds, origin: 0.0 }, WantedFrames::At((0..count as u32).map(time).collect())))
    }
}
