//! Sound in any usual format, cropped, mixed down and resampled.
//!
//! A row is `[T]`, or `[T, C]` with the channels interleaved, since rows are padded along their first axis. Features are
//! `[T, M]` for the same reason, except Whisper's, which always have one length.

mod log_mel;
mod native;
mod packets;
mod resample;
mod sound;

use std::ops::Range;
use std::sync::OnceLock;

use loader_base::error::foreign;
use loader_base::random::Key;
use loader_base::{Result, ensure, text};
use loader_core::codec::parts::{PartChoice, PlannedSound, span_within};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output, Takes, UsualMembers};
use loader_core::rows::Extent;
use loader_format::measure::SOUNDS;
use loader_format::seek::segments::Span;
use loader_format::{Dtype, Scalar, ffmpeg};
use serde::Deserialize;

use self::log_mel::{LogMel, MelBuffers, Scale};
use self::packets::{INT16_SCALE, Planes};
use self::resample::{Resampler, resampled_length};
use self::sound::{MAX_RATE, MAX_SAMPLES, Sound, SoundSource};

const MAX_UPSAMPLING: u32 = 100;
const SETUP_NS: f64 = 20_000.0;
const DECODE_NS_PER_BYTE: f64 = 15.0;
/// Reading a part takes several requests, one after another. That pays for members that are on average larger than
/// both this size and the following size for each second that is wanted.
const MIN_DEFERRED_BYTES: f64 = 1e6;
const MIN_DEFERRED_BYTES_PER_SECOND: f64 = 2e5;
/// A thread keeps the filters for this many pairs of rates.
const KEPT_RESAMPLERS: usize = 16;
/// The value that extends a row's random key to draw its speed, which all its sounds share.
const SPEED_DRAWS: u64 = 0;

#[derive(Deserialize)]
pub struct Audio {
    /// The output's sample rate. With `None`, each member keeps its own.
    rate: Option<u32>,
    channels: Option<usize>,
    seconds: Option<f64>,
    crop: Crop,
    dtype: Dtype,
    /// Whether a video may have no sound.
    has_default: bool,
    /// The speeds of which each row draws one. With none, it plays as it was recorded.
    #[serde(default)]
    speeds: Vec<f64>,
    features: Option<LogMel>,
    /// Whether the rows are clips, so that only a span of each member is needed.
    #[serde(default)]
    in_clips: bool,
    #[serde(skip)]
    first_rate: OnceLock<u32>,
}

/// Gives the number of Whisper's frames that are not padding, for the [`Audio`] field that comes just before it.
#[derive(Deserialize)]
pub struct SoundFrames;

#[derive(Default)]
struct LatestFrames(usize);

/// What is taken of a member for one row.
#[derive(Clone, Copy)]
struct Request {
    span: Option<Span>,
    /// Whether a manifest has listed the span.
    is_listed: bool,
    speed: f64,
    key: Key,
    most_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Crop {
    Start,
    Center,
    Random,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    packet: Planes,
    decoded: Planes,
    resampled: Planes,
    interleaved: Vec<f32>,
    resamplers: Vec<Resampler>,
    mel: MelBuffers,
}

fn resampler_for(rates: [u32; 2], kept: &mut Vec<Resampler>) -> &mut Resampler {
    let position = kept.iter().position(|it| it.rates == rates).unwrap_or_else(|| {
        kept.truncate(KEPT_RESAMPLERS - 1);
        kept.push(Resampler::new(rates));
        kept.len() - 1
    });
    &mut kept[position]
}

/// Returns the frames of a sound that a span takes. Without a span, those are all, however many it may have.
fn frames_of_span(sound: &mut Sound<'_>, span: Option<Span>, is_listed: bool) -> Result<Range<u64>> {
    let Some(span) = span else { return Ok(0..u64::MAX) };
    let (frames, rate) = (sound.frames()?, f64::from(sound.rate()));
    let (start, seconds) = span_within(span, is_listed, frames as f64 / rate)?;
    let first = ((start * rate).round() as u64).min(frames - 1);
    Ok(first..frames.min(first + ((seconds * rate).round() as u64).max(1)))
}

/// Keeps only one channel.
fn select_channel(planes: &mut Planes, channel: u8) -> Result<()> {
    let count = planes.len();
    ensure!(
        usize::from(channel) < count,
        Sample,
        "its segment takes channel {channel}, counting from 0, and it has {count}"
    );
    planes.swap(0, channel.into());
    planes.truncate(1);
    Ok(())
}

impl Audio {
    fn length_at(&self, rate: u32) -> Option<u64> {
        self.seconds.map(|seconds| ((seconds * f64::from(rate)).round() as u64).max(1))
    }

    /// Returns the rate of the output. If the field has no rate of its own, all members must have the same rate, since a
    /// batch does not tell them apart.
    fn output_rate(&self, stored: u32) -> Result<u32> {
        let rate = self.rate.unwrap_or_else(|| *self.first_rate.get_or_init(|| stored));
        ensure!(
            self.rate.is_some() || rate == stored,
            Data,
            "its rate is {stored} Hz, and that of other samples {rate} Hz; give rate="
        );
        Ok(rate)
    }

    /// Refuses a sound that is not cropped and that would take more than `most_bytes` when decoded.
    fn check_size(&self, frames: u64, most_bytes: u64) -> Result<()> {
        let bytes = frames.saturating_mul((self.channels.unwrap_or(1) * size_of::<f32>()) as u64);
        ensure!(
            self.seconds.is_some() || bytes <= most_bytes,
            Sample,
            "decoded, it would take {}, which is over the limit of {} for one row; give seconds=, or raise memory=",
            text::size(bytes),
            text::size(most_bytes)
        );
        Ok(())
    }

    /// Chooses `length` consecutive frames of a sound that has `frames` in all.
    fn crop_range(&self, frames: u64, length: u64, key: Key) -> Range<u64> {
        let spare = frames.saturating_sub(length);
        let start = match self.crop {
            Crop::Start => 0,
            Crop::Center => spare / 2,
            Crop::Random => key.generator().below(spare + 1),
        };
        start..start + length
    }

    /// Returns the row's channels, or `None` if there is no sound.
    fn planes<'a>(
        &self,
        member: SoundSource<'_>,
        Request { span, is_listed, mut speed, key, most_bytes }: Request,
        scratch: &'a mut Scratch,
    ) -> Result<Option<&'a Planes>> {
        let Scratch { packet, decoded, resampled, resamplers, .. } = scratch;
        let Some(mut sound) = Sound::open(member)? else { return Ok(None) };
        // A span is treated as a sound of its own, so it gives what a file that was cut there would give.
        let taken = frames_of_span(&mut sound, span, is_listed)?;
        let known = span.map(|_| taken.end - taken.start).or(sound.stated_frames());
        // A sound is not slowed down if it would then be too long for Whisper.
        let most_samples =
            self.features.as_ref().and_then(LogMel::most_samples).filter(|_| self.seconds.is_none());
        if let (Some(most), Some(rate), true) = (most_samples, self.rate, speed < 1.0) {
            let slowed = [((f64::from(sound.rate()) * speed).round() as u32).max(1), rate];
            if resampled_length(known.map_or_else(|| sound.frames(), Ok)?, slowed) > most as u64 {
                speed = 1.0;
            }
        }
        // A sound is sped up by taking it to have a higher rate than it has.
        let rates =
            [((f64::from(sound.rate()) * speed).round() as u32).max(1), self.output_rate(sound.rate())?];
        ensure!(
            rates[1] / rates[0] < MAX_UPSAMPLING,
            Sample,
            "it states a rate of {} Hz, which is too far under {} Hz to be resampled",
            rates[0],
            rates[1]
        );
        self.check_size(resampled_length(known.unwrap_or(0), rates), most_bytes)?;
        let frames = if self.crop == Crop::Start { 0 } else { known.map_or_else(|| sound.frames(), Ok)? };
        let wanted = self
            .length_at(rates[1])
            .map(|length| self.crop_range(resampled_length(frames, rates), length, key));

        let resampler = (rates[0] != rates[1]).then(|| resampler_for(rates, resamplers));
        let needed =
            wanted.as_ref().map(|wanted| resampler.as_ref().map_or(wanted.clone(), |it| it.needed(wanted)));
        let needed = needed.unwrap_or(0..u64::MAX);
        let (in_member, channel) =
            (|frame: u64| taken.end.min(taken.start.saturating_add(frame)), span.and_then(|it| it.channel));
        let mixes_down = self.channels == Some(1) && channel.is_none();
        sound.read(in_member(needed.start)..in_member(needed.end), mixes_down, packet, decoded)?;
        channel.map_or(Ok(()), |channel| select_channel(decoded, channel))?;
        let Some(resampler) = resampler else { return Ok(Some(decoded)) };

        let end = resampled_length(needed.start + decoded[0].len() as u64, rates);
        let wanted = wanted.map_or(0..end, |wanted| wanted.start.min(end)..wanted.end.min(end));
        let samples = (wanted.end - wanted.start).saturating_mul(decoded.len() as u64);
        ensure!(
            samples <= MAX_SAMPLES,
            Sample,
            "resampled, it is over the limit of {MAX_SAMPLES} samples; give seconds="
        );
        self.check_size(wanted.end - wanted.start, most_bytes)?;
        resampled.resize(decoded.len(), Vec::new());
        for (plane, out) in decoded.iter().zip(resampled.iter_mut()) {
            resampler.run(plane, needed.start, wanted.clone(), out);
        }
        Ok(Some(resampled))
    }

    fn array(&self, frames: usize, channels: usize) -> ArrayType {
        let shape = if self.channels == Some(1) { vec![frames] } else { vec![frames, channels] };
        ArrayType { dtype: self.dtype, shape }
    }

    fn write_features(
        &self,
        features: &LogMel,
        sound: &[f32],
        buffers: (&mut MelBuffers, &mut Vec<f32>),
        cell: &mut Cell<'_>,
    ) -> Result<()> {
        let (mel, values) = buffers;
        let shape = match features.scale {
            Scale::Whisper(frames) => {
                let out = cell.reserve(features.bands() * frames * self.dtype.size())?;
                if let (Dtype::Float32, Ok(out)) = (self.dtype, bytemuck::try_cast_slice_mut(out)) {
                    return features.for_whisper(sound, frames, mel, out);
                }
                values.resize(features.bands() * frames, 0.0);
                features.for_whisper(sound, frames, mel, values)?;
                vec![features.bands(), frames]
            }
            Scale::Log(_) => {
                features.by_frame(sound, mel, values);
                vec![values.len() / features.bands(), features.bands()]
            }
        };
        let out = cell.reserve_array(ArrayType { dtype: self.dtype, shape })?;
        Dtype::Float32.convert(bytemuck::cast_slice(values), self.dtype, out)
    }

    fn write(&self, planes: &Planes, interleaved: &mut Vec<f32>, cell: &mut Cell<'_>) -> Result<()> {
        let (frames, channels) = (planes[0].len(), self.channels.unwrap_or(planes.len()));
        ensure!(
            planes.len() == channels || planes.len() == 1,
            Sample,
            "it has {} channels, and not {channels}; channels=1 mixes them down",
            planes.len()
        );
        let samples = if channels == 1 {
            &planes[0]
        } else {
            interleaved.clear();
            let frame = |frame: usize| planes.iter().cycle().take(channels).map(move |plane| plane[frame]);
            interleaved.extend((0..frames).flat_map(frame));
            &*interleaved
        };

        let out = cell.reserve_array(self.array(frames, channels))?;
        if self.dtype != Dtype::Int16 {
            return Dtype::Float32.convert(bytemuck::cast_slice(samples), self.dtype, out);
        }
        for (out, sample) in out.as_chunks_mut().0.iter_mut().zip(samples) {
            *out = ((sample * INT16_SCALE).round_ties_even() as i16).to_le_bytes();
        }
        Ok(())
    }
}

impl Codec for Audio {
    fn output(&self) -> Output {
        let length = self.rate.and_then(|rate| self.length_at(rate)).map(|length| length as usize);
        let length = match &self.features {
            Some(features @ LogMel { scale: Scale::Whisper(frames), .. }) => {
                return Output::Fixed(ArrayType {
                    dtype: self.dtype,
                    shape: vec![features.bands(), *frames],
                });
            }
            Some(features) => length.map(|samples| features.frames_of(samples)),
            None => length,
        };
        Output::Padded { pad: Scalar::Int(0), length, advice: "give channels=" }
    }

    fn cost(&self) -> Cost {
        Cost { fixed_ns: SETUP_NS, ns_per_stored_byte: DECODE_NS_PER_BYTE, expands: true }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Input { data, key, open_member, most_bytes, .. } = input;
        let planned = input.planned()?.map(|(planned, parts)| (planned, parts.concat()));
        let member = match &planned {
            Some((PlannedSound::Whole, file)) => SoundSource::InMemory(file),
            &Some((PlannedSound::Part { first_time, seconds }, ref file)) => {
                SoundSource::Part { file, first_time, seconds }
            }
            None => open_member.map_or(SoundSource::InMemory(data), SoundSource::Deferred),
        };
        let (span, is_listed) = match input.segment.map(|it| &it.extent) {
            Some(Extent::Span { span, line }) => (Some(*span), line.is_some()),
            _ => (None, false),
        };
        let draw = |count: usize| input.row_key.with(SPEED_DRAWS).generator().below(count as u64) as usize;
        let speed = if self.speeds.is_empty() { 1.0 } else { self.speeds[draw(self.speeds.len())] };

        let scratch: &mut Scratch = input.per_thread.get();
        let (mut interleaved, mut mel) =
            (std::mem::take(&mut scratch.interleaved), std::mem::take(&mut scratch.mel));
        let Some(planes) =
            foreign(|| self.planes(member, Request { span, is_listed, speed, key, most_bytes }, scratch))??
        else {
            ensure!(self.has_default, Sample, "it has no sound; for an empty row, give default=0");
            return Ok(Outcome::NoValue);
        };
        match &self.features {
            Some(features) => {
                self.write_features(features, &planes[0], (&mut mel, &mut interleaved), cell)?;
                if let Scale::Whisper(_) = features.scale {
                    *input.per_sample.get() = LatestFrames(features.frames_of(planes[0].len()));
                }
            }
            None => self.write(planes, &mut interleaved, cell)?,
        }
        (scratch.interleaved, scratch.mel) = (interleaved, mel);
        Ok(Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        ensure!(self.rate.is_none_or(|rate| rate <= MAX_RATE), Usage, "rate must be at most {MAX_RATE}");
        let length = self.length_at(self.rate.unwrap_or(1)).unwrap_or(0);
        ensure!(
            length <= MAX_SAMPLES,
            Usage,
            "a row may have at most {MAX_SAMPLES} samples; give fewer seconds"
        );
        self.features.as_ref().map_or(Ok(()), LogMel::check)
    }

    fn needs(&self) -> Needs {
        let defers_from = |seconds| MIN_DEFERRED_BYTES.max(seconds * MIN_DEFERRED_BYTES_PER_SECOND);
        Needs {
            usual_members: Some(UsualMembers { noun: "audio", extensions: &SOUNDS }),
            // One byte is enough for clips. It leaves out only gzipped members, which must be read whole.
            defers_from: if self.in_clips { Some(1.0) } else { self.seconds.map(defers_from) },
            parts: self.in_clips.then_some(PartChoice::Sound),
            fill_dtype: Some(self.dtype),
            ..Needs::default()
        }
    }

    /// Writes a row that is all padding.
    fn fill(&self, _: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        match &self.features {
            Some(features) => {
                self.write_features(features, &[], (&mut MelBuffers::default(), &mut Vec::new()), cell)
            }
            None => cell.reserve_array(self.array(0, self.channels.unwrap_or(1))).map(drop),
        }
    }
}

impl Codec for SoundFrames {
    fn output(&self) -> Output {
        Output::Fixed(ArrayType { dtype: Dtype::Int64, shape: Vec::new() })
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let LatestFrames(frames) = std::mem::take(input.per_sample.get());
        cell.write(&(frames as i64).to_le_bytes()).map(|()| Outcome::Written)
    }

    fn needs(&self) -> Needs {
        Needs { takes: Takes::Nothing, ..Needs::default() }
    }
}

/// Returns a member's codec, rate and channels, if it has sound that can be decoded.
pub fn describe(data: &[u8]) -> Option<String> {
    foreign(|| Some(Sound::open(SoundSource::InMemory(data)).ok()??.describe())).ok()?
}

/// Decodes all the sound of a member, and says whether it has any.
fn check_any_sound(data: &[u8], scratch: &mut Scratch) -> Result<bool> {
    foreign(|| {
        let Some(sound) = Sound::open(SoundSource::InMemory(data))? else { return Ok(false) };
        sound.read(0..u64::MAX, true, &mut scratch.packet, &mut scratch.decoded).map(|()| true)
    })?
}

/// Decodes a whole sound, and keeps nothing.
pub fn check_sound(data: &[u8], scratch: &mut Scratch) -> Result<()> {
    ensure!(check_any_sound(data, scratch)?, Sample, "it has no sound");
    Ok(())
}

/// Decodes every frame of a video and all its sound, and keeps nothing.
pub fn check_video(data: &[u8], scratch: &mut Scratch) -> Result<()> {
    let has_frames = ffmpeg::for_video()?.check_video(SoundSource::InMemory(data).to_owned_input()?)?;
    ensure!(check_any_sound(data, scratch)? || has_frames, Sample, "it has neither video nor sound");
    Ok(())
}
