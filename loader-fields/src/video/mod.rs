//! Clips of video, which FFmpeg decodes. Their frames are cropped, scaled and augmented as images are.
//!
//! A video with a seek table comes as planned runs of packets (`planned`). Any other is opened as a container. A row is
//! `[T, C, H, W]`, with an axis for views in front if there are several, and no `T` if it is one step of an episode.

mod planned;

use std::io::Cursor;

use loader_base::type_map::TypeMap;
use loader_base::{Kind, Result, ensure, error};
use loader_core::codec::parts::{Clip, FrameChoice, PartChoice, WantedFrames, check_frame_count};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output, Takes};
use loader_core::rows::Extent;
use loader_format::ffmpeg::{self, FfmpegVideo, PictureOptions};
use loader_format::{Dtype, Scalar};
use serde::Deserialize;

use self::planned::SharedRuns;
use crate::image::Image;
use crate::image::frames::Canvas;

const NS_PER_FRAME: f64 = 1e6;
const DECODE_NS_PER_BYTE: f64 = 100.0;
/// The frames that a clip is taken to have if that varies.
const USUAL_FRAMES: usize = 16;
/// Frames are asked for by a time that is this far past their own, which allows for rounding.
const PAST_ITS_TIME_SECONDS: f64 = 1e-4;

#[derive(Deserialize)]
pub struct Video {
    name: String,
    choice: FrameChoice,
    image: Image,
    /// Whether a row has an axis for its frames.
    has_time_axis: bool,
    allows_hdr: bool,
    #[serde(skip)]
    shared: SharedRuns,
}

/// Opens the container of a video before any field of its group is decoded, since their clips depend on its length.
#[derive(Deserialize)]
pub struct VideoOpener {
    video: String,
}

/// Gives the time at which each frame of a [`Video`] field appeared.
#[derive(Deserialize)]
pub struct FrameTimes {
    video: String,
    /// The shape of a row, unless that varies.
    shape: Option<Vec<usize>>,
}

/// What the fields of a row know of one of its videos.
#[derive(Default)]
struct RowVideo {
    container: Option<Box<dyn FfmpegVideo>>,
    clip: Option<Clip>,
    times: Vec<f64>,
}

#[derive(Default)]
struct RowVideos(Vec<(String, RowVideo)>);

impl RowVideos {
    fn of<'a>(per_sample: &'a mut TypeMap, field: &str) -> &'a mut RowVideo {
        let Self(videos) = per_sample.get();
        let position = videos.iter().position(|(name, _)| name == field).unwrap_or_else(|| {
            videos.push((field.into(), RowVideo::default()));
            videos.len() - 1
        });
        &mut videos[position].1
    }
}

/// Returns the clip that a video field has taken of the present row, unless the sample lacks that video.
pub fn clip_of(per_sample: &mut TypeMap, field: &str) -> Option<Clip> {
    RowVideos::of(per_sample, field).clip
}

fn open_container(input: &Input<'_>) -> Result<Box<dyn FfmpegVideo>> {
    ffmpeg::for_video()?.open_video(match input.open_member {
        Some(open) => Box::new(open()?),
        None => Box::new(Cursor::new(input.data.to_vec())),
    })
}

fn reads_in_parts() -> Needs {
    Needs { takes_stored_bytes: true, defers_from: Some(0.0), ..Needs::default() }
}

impl Video {
    fn picture_options(&self) -> PictureOptions {
        PictureOptions { allows_hdr: self.allows_hdr, planes_from: self.image.planes_from() }
    }

    /// Returns the number of frames in a row, unless that varies.
    fn frames(&self) -> Option<usize> {
        self.choice.frames.or(Some(self.choice.offsets.len()).filter(|&count| count > 0))
    }

    /// Chooses a row's clip from the lengths of the containers of its group, and gives the times of its frames.
    fn choose_in_container(
        &self,
        input: &mut Input<'_>,
        own: &mut dyn FfmpegVideo,
    ) -> Result<(Clip, Vec<f64>)> {
        let length_of =
            |field: &String| Some(RowVideos::of(input.per_sample, field).container.as_ref()?.seconds());
        let shortest = self.choice.group.iter().filter_map(length_of).fold(own.seconds(), f64::min);
        let extent = input.segment.map_or(&Extent::Whole, |segment| &segment.extent);
        let (clip, wanted) = self.choice.choose(extent, [own.seconds(), shortest], input.row_key)?;
        let times = match wanted {
            WantedFrames::At(times) => times,
            WantedFrames::Numbered { numbers, of } => {
                let all = own.frame_times()?;
                check_frame_count(all.len() as u64, of)?;
                numbers.iter().map(|&number| all[number as usize] + PAST_ITS_TIME_SECONDS).collect()
            }
        };
        Ok((Clip { origin: own.origin(), ..clip }, times))
    }

    /// Draws the frames that are on screen at these times, and returns when each appeared.
    fn read_container(
        &self,
        video: &mut dyn FfmpegVideo,
        times: &[f64],
        canvas: &mut Canvas<'_, '_>,
        per_thread: &mut TypeMap,
    ) -> Result<Vec<f64>> {
        let mut order: Vec<usize> = (0..times.len()).collect();
        order.sort_by(|&one, &other| times[one].total_cmp(&times[other]));
        let in_order: Vec<f64> = order.iter().map(|&frame| times[frame]).collect();
        let (mut appeared, mut frames) = (vec![0.0; times.len()], order.into_iter());
        video.read(&in_order, self.picture_options(), &mut |time, picture| {
            let frame = frames.next().ok_or_else(|| error!(Internal, "a clip has too many frames"))?;
            appeared[frame] = time;
            canvas.draw(&picture, &[frame], times.len(), per_thread.get())
        })?;
        Ok(appeared)
    }
}

impl Codec for Video {
    fn output(&self) -> Output {
        let fixed =
            self.frames().and_then(|frames| self.image.clip_type(self.has_time_axis.then_some(frames)));
        fixed.map_or(Output::Values, Output::Fixed)
    }

    fn cost(&self) -> Cost {
        let fixed_ns = self.frames().unwrap_or(USUAL_FRAMES) as f64 * NS_PER_FRAME;
        Cost { fixed_ns, ns_per_stored_byte: DECODE_NS_PER_BYTE, expands: true }
    }

    fn decode(&self, mut input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let mut canvas = Canvas::new(&self.image, cell, input.key, self.has_time_axis, input.most_bytes);
        let mut chosen = None;
        if let Some((frames, runs)) = input.planned()? {
            let drawn = self.read_planned(&frames, runs, &mut canvas, input.per_thread);
            let times: Vec<f64> =
                frames.times.iter().map(|&ticks| ticks as f64 / frames.ticks_per_second).collect();
            match drawn {
                // The container tells whether the fault is in this row's own frames, and what it is.
                Err(fault) if fault.kind() == Kind::Sample => {
                    chosen =
                        Some((frames.clip, times.iter().map(|time| time + PAST_ITS_TIME_SECONDS).collect()));
                }
                drawn => {
                    *RowVideos::of(input.per_sample, &self.name) =
                        RowVideo { container: None, clip: Some(frames.clip), times };
                    return drawn.map(|()| Outcome::Written);
                }
            }
        }
        let opened = RowVideos::of(input.per_sample, &self.name).container.take();
        let mut container = opened.map_or_else(|| open_container(&input), Ok)?;
        let (clip, times) =
            chosen.map_or_else(|| self.choose_in_container(&mut input, &mut *container), Ok)?;
        let times = self.read_container(&mut *container, &times, &mut canvas, input.per_thread)?;
        *RowVideos::of(input.per_sample, &self.name) =
            RowVideo { container: Some(container), clip: Some(clip), times };
        Ok(Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        ensure!(self.choice.group.contains(&self.name), Internal, "a video is not in its own group");
        self.image.check()
    }

    fn needs(&self) -> Needs {
        Needs {
            parts: Some(PartChoice::Frames(self.choice.clone())),
            fill_dtype: Some(Dtype::Uint8),
            ..reads_in_parts()
        }
    }

    fn fill(&self, value: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        self.image.fill_clip(value, self.has_time_axis.then_some(self.frames().unwrap_or(1)), cell)
    }
}

impl Codec for VideoOpener {
    fn output(&self) -> Output {
        Output::Nothing
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        if input.view.parts(&self.video).next().is_none() {
            RowVideos::of(input.per_sample, &self.video).container = Some(open_container(&input)?);
        }
        cell.write(&[]).map(|()| Outcome::Written)
    }

    fn needs(&self) -> Needs {
        reads_in_parts()
    }
}

impl Codec for FrameTimes {
    fn output(&self) -> Output {
        self.shape
            .clone()
            .map_or(Output::Values, |shape| Output::Fixed(ArrayType { dtype: Dtype::Float64, shape }))
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let times = &RowVideos::of(input.per_sample, &self.video).times;
        let shape = self.shape.clone().unwrap_or(vec![times.len().max(1)]);
        let out = cell.reserve_array(ArrayType { dtype: Dtype::Float64, shape })?;
        // A video that the sample lacks has no times.
        let all = times.iter().copied().chain(std::iter::repeat(f64::NAN));
        out.as_chunks_mut().0.iter_mut().zip(all).for_each(|(out, time)| *out = time.to_le_bytes());
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        Needs { takes: Takes::Nothing, ..Needs::default() }
    }
}
