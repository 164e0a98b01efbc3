//! Sound in any usual format, cropped, mixed down and resampled.
//!
//! A row is `[T]`, or `[T, C]` with the channels interleaved, since rows are padded along their first axis.

mod native;
mod packets;
mod resample;
mod sound;

use std::ops::Range;
use std::sync::OnceLock;

use loader_base::error::foreign;
use loader_base::random::Key;
use loader_base::{Result, ensure, error, text};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output, UsualMembers};
use loader_format::measure::SOUNDS;
use loader_format::{Dtype, Scalar, ffmpeg};
use serde::Deserialize;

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
const KEPT_RESAMPLERS: usize = 8;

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
    #[serde(skip)]
    first_rate: OnceLock<u32>,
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
}

fn resampler_for(rates: [u32; 2], kept: &mut Vec<Resampler>) -> &mut Resampler {
    let position = kept.iter().position(|it| it.rates == rates).unwrap_or_else(|| {
        kept.truncate(KEPT_RESAMPLERS - 1);
        kept.push(Resampler::new(rates));
        kept.len() - 1
    });
    &mut kept[position]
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
        key: Key,
        most_bytes: u64,
        scratch: &'a mut Scratch,
    ) -> Result<Option<&'a Planes>> {
        let Scratch { packet, decoded, resampled, resamplers, .. } = scratch;
        let Some(mut sound) = Sound::open(member)? else { return Ok(None) };
        let rates = [sound.rate(), self.output_rate(sound.rate())?];
        ensure!(
            rates[1] / rates[0] < MAX_UPSAMPLING,
            Sample,
            "it states a rate of {} Hz, which is too far under {} Hz to be resampled",
            rates[0],
            rates[1]
        );
        let stated = sound.stated_frames().map_or(0, |frames| resampled_length(frames, rates));
        self.check_size(stated, most_bytes)?;
        let frames = if self.crop == Crop::Start { 0 } else { sound.frames()? };
        let wanted = self
            .length_at(rates[1])
            .map(|length| self.crop_range(resampled_length(frames, rates), length, key));

        let resampler = (rates[0] != rates[1]).then(|| resampler_for(rates, resamplers));
        let needed =
            wanted.as_ref().map(|wanted| resampler.as_ref().map_or(wanted.clone(), |it| it.needed(wanted)));
        let needed = needed.unwrap_or(0..u64::MAX);
        sound.read(needed.clone(), self.channels == Some(1), packet, decoded)?;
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
        Output::Padded { pad: Scalar::Int(0), length, advice: "give channels=" }
    }

    fn cost(&self) -> Cost {
        Cost { fixed_ns: SETUP_NS, ns_per_stored_byte: DECODE_NS_PER_BYTE, expands: true }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Input { data, key, open_member, most_bytes, .. } = input;
        let member = open_member.map_or(SoundSource::InMemory(data), SoundSource::Deferred);
        let scratch: &mut Scratch = input.per_thread.get();
        let mut interleaved = std::mem::take(&mut scratch.interleaved);
        let Some(planes) = foreign(|| self.planes(member, key, most_bytes, scratch))?? else {
            ensure!(self.has_default, Sample, "it has no sound; for an empty row, give default=0");
            return Ok(Outcome::NoValue);
        };
        self.write(planes, &mut interleaved, cell)?;
        scratch.interleaved = interleaved;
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
        Ok(())
    }

    fn needs(&self) -> Needs {
        let defers_from = |seconds| MIN_DEFERRED_BYTES.max(seconds * MIN_DEFERRED_BYTES_PER_SECOND);
        Needs {
            usual_members: Some(UsualMembers { noun: "audio", extensions: &SOUNDS }),
            defers_from: self.seconds.map(defers_from),
            fill_dtype: Some(self.dtype),
            ..Needs::default()
        }
    }

    /// Writes a row that is all padding.
    fn fill(&self, _: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        cell.reserve_array(self.array(0, self.channels.unwrap_or(1))).map(drop)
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
    let ffmpeg =
        ffmpeg::get().ok_or_else(|| error!(Sample, "only FFmpeg decodes video; {}", ffmpeg::ADVICE))?;
    let has_frames = ffmpeg.check_video(SoundSource::InMemory(data).to_owned_input()?)?;
    ensure!(check_any_sound(data, scratch)? || has_frames, Sample, "it has neither video nor sound");
    Ok(())
}
