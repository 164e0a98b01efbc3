//! Log-mel spectrograms, as torchaudio and Whisper compute them. The package supplies the window and the filters.
//!
//! Frames are taken a block at a time, with the frames of a block side by side in memory. The filters and the
//! logarithm then work on whole vectors.

use std::sync::{Arc, OnceLock};

use loader_base::{Result, cpu, ensure};
use rustfft::num_complex::Complex32;
use rustfft::{Fft, FftPlanner};
use serde::Deserialize;

/// The frames of a block. One transform takes two of them: as its real part, and as its imaginary one.
const BLOCK: usize = 16;
/// Whisper takes no power to be under this, and keeps this many powers of ten below the loudest.
const WHISPER_FLOOR: f32 = 1e-10;
const WHISPER_RANGE: f32 = 8.0;

type Lanes = [f32; BLOCK];

#[derive(Deserialize)]
pub struct LogMel {
    /// It has the length of a transform.
    window: Vec<f32>,
    hop_length: usize,
    /// How the sound is continued past its ends, if frames are centred on their times.
    padding: Option<Padding>,
    power: f32,
    /// For each band, the first frequency that it takes and its weights from there on.
    filters: Vec<(usize, Vec<f32>)>,
    pub scale: Scale,
    #[serde(skip)]
    transform: OnceLock<Arc<dyn Fft<f32>>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Padding {
    Reflect,
    Constant,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scale {
    /// The natural logarithm of the value plus this.
    Log(f32),
    /// Whisper's scale, for a sound that is filled up with silence to so many frames.
    Whisper(usize),
}

/// One thread's buffers.
#[derive(Default)]
pub struct MelBuffers {
    padded: Vec<f32>,
    spectra: Vec<Complex32>,
    scratch: Vec<Complex32>,
    powers: Vec<Lanes>,
    /// For each block, the values of each band.
    blocks: Vec<Lanes>,
}

/// Returns the natural logarithm of a positive, normal number to about 1e-7. Unlike the library's, it can be vectorised.
#[inline(always)]
fn logarithm(value: f32) -> f32 {
    // The value is a power of two times a number between the square roots of a half and of two.
    let exponent = (value.to_bits() as i32 - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let near_one = f32::from_bits((value.to_bits() as i32 - (exponent << 23)) as u32);
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    let square = ratio * ratio;
    let series = 2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0)));
    exponent as f32 * std::f32::consts::LN_2 + ratio * series
}

impl LogMel {
    pub fn bands(&self) -> usize {
        self.filters.len()
    }

    /// Returns the length of the longest sound that it takes, if there is such a limit.
    pub fn most_samples(&self) -> Option<usize> {
        if let Scale::Whisper(frames) = self.scale { Some(frames * self.hop_length) } else { None }
    }

    pub fn check(&self) -> Result<()> {
        let fits = |(first, weights): &(usize, Vec<f32>)| first + weights.len() <= self.window.len() / 2 + 1;
        ensure!(
            self.hop_length > 0 && self.filters.iter().all(fits),
            Internal,
            "the filters do not fit the window"
        );
        Ok(())
    }

    /// Returns the number of frames of a sound with so many samples, leaving out those that are only padding.
    pub fn frames_of(&self, samples: usize) -> usize {
        let margins = if self.padding.is_some() { self.window.len() / 2 * 2 } else { 0 };
        match self.scale {
            _ if samples == 0 => 0,
            Scale::Whisper(_) => samples.div_ceil(self.hop_length),
            Scale::Log(_) => (samples + margins)
                .checked_sub(self.window.len())
                .map_or(0, |spare| 1 + spare / self.hop_length),
        }
    }

    /// Fills `padded` with a sound that is followed by silence up to `length`, and with its margins.
    fn pad(&self, sound: &[f32], length: usize, padded: &mut Vec<f32>) {
        let margin = if self.padding.is_some() { self.window.len() / 2 } else { 0 };
        // A sound that is shorter than its margin is mirrored again and again.
        let outside = |distance: usize, is_before: bool| {
            let period = (2 * (length - 1)).max(1);
            let inside = (distance % period).min(period - distance % period);
            let place = if is_before { inside } else { length - 1 - inside };
            sound
                .get(place)
                .copied()
                .filter(|_| matches!(self.padding, Some(Padding::Reflect)))
                .unwrap_or(0.0)
        };
        padded.clear();
        padded.extend((1..=margin).rev().map(|distance| outside(distance, true)));
        padded.extend_from_slice(sound);
        // The frames that lie wholly in the silence are not computed.
        let silence = (length - sound.len()).min(self.window.len());
        padded.resize(padded.len() + silence, 0.0);
        if sound.len() + silence == length {
            padded.extend((1..=margin).map(|distance| outside(distance, false)));
        }
    }

    /// Fills `powers` with the spectra of the block of frames whose samples begin here.
    #[inline(always)]
    fn spectra(&self, samples: &[f32], MelBuffers { spectra, scratch, powers, .. }: &mut MelBuffers) {
        let length = self.window.len();
        for (pair, spectrum) in spectra.chunks_exact_mut(length).enumerate() {
            let [one, other] = [0, 1].map(|which| &samples[(2 * pair + which) * self.hop_length..][..length]);
            for (((out, one), other), weight) in spectrum.iter_mut().zip(one).zip(other).zip(&self.window) {
                *out = Complex32::new(one * weight, other * weight);
            }
        }
        self.transform.get().expect("it was planned").process_with_scratch(spectra, scratch);
        for (frequency, lanes) in powers.iter_mut().enumerate() {
            let mirrored = if frequency == 0 { 0 } else { length - frequency };
            let [mut ahead, mut behind] = [[0.0; BLOCK]; 2];
            for (pair, spectrum) in spectra.chunks_exact(length).take(BLOCK / 2).enumerate() {
                [ahead[2 * pair], ahead[2 * pair + 1]] = [spectrum[frequency].re, spectrum[frequency].im];
                [behind[2 * pair], behind[2 * pair + 1]] = [spectrum[mirrored].re, spectrum[mirrored].im];
            }
            // The sum and the difference of the two sides hold the spectra of both frames.
            *lanes = std::array::from_fn(|lane| {
                let (sum, difference) = (ahead[lane] + behind[lane], ahead[lane ^ 1] - behind[lane ^ 1]);
                0.25 * (sum * sum + difference * difference)
            });
        }
        if self.power != 2.0 {
            powers.as_flattened_mut().iter_mut().for_each(|value| *value = value.powf(self.power / 2.0));
        }
    }

    /// Computes the logarithms of the first `frames` frames of the padded sound.
    fn compute(&self, frames: usize, buffers: &mut MelBuffers) {
        let (length, blocks) = (self.window.len(), frames.div_ceil(BLOCK));
        let transform = self.transform.get_or_init(|| FftPlanner::new().plan_fft_forward(length));
        buffers.spectra.resize(length * BLOCK / 2, Complex32::ZERO);
        buffers.scratch.resize(transform.get_inplace_scratch_len(), Complex32::ZERO);
        buffers.powers.resize(length / 2 + 1, [0.0; BLOCK]);
        buffers.blocks.clear();
        let mut padded = std::mem::take(&mut buffers.padded);
        padded.resize(padded.len().max(blocks * BLOCK * self.hop_length + length), 0.0);
        let (offset, floor) = match self.scale {
            Scale::Log(offset) => (offset, f32::MIN_POSITIVE),
            Scale::Whisper(_) => (0.0, WHISPER_FLOOR),
        };
        cpu::vectorised(
            #[inline(always)]
            || {
                for block in 0..blocks {
                    self.spectra(&padded[block * BLOCK * self.hop_length..], buffers);
                    for (first, weights) in &self.filters {
                        let mut sums = [offset; BLOCK];
                        for (weight, powers) in weights.iter().zip(&buffers.powers[*first..]) {
                            sums.iter_mut().zip(powers).for_each(|(sum, power)| *sum += weight * power);
                        }
                        sums.iter_mut()
                            .for_each(|sum| *sum = logarithm(if *sum > floor { *sum } else { floor }));
                        buffers.blocks.push(sums);
                    }
                }
            },
        );
        buffers.padded = padded;
    }

    /// Fills `out` with the frames of a sound as `[T, M]`.
    pub fn by_frame(&self, sound: &[f32], buffers: &mut MelBuffers, out: &mut Vec<f32>) {
        let frames = self.frames_of(sound.len());
        self.pad(sound, sound.len().max(1), &mut buffers.padded);
        self.compute(frames, buffers);
        out.clear();
        for frame in 0..frames {
            out.extend(
                buffers.blocks[frame / BLOCK * self.bands()..][..self.bands()]
                    .iter()
                    .map(|band| band[frame % BLOCK]),
            );
        }
    }

    /// Fills `out` with Whisper's input as `[M, T]`, where `T` is `all_frames`.
    pub fn for_whisper(
        &self,
        sound: &[f32],
        all_frames: usize,
        buffers: &mut MelBuffers,
        out: &mut [f32],
    ) -> Result<()> {
        let length = all_frames * self.hop_length;
        ensure!(
            sound.len() <= length,
            Sample,
            "it has {} samples, and Whisper takes at most {length}; leave such rows out with a subset, or crop them with \
             seconds=30 if their texts allow that",
            sound.len()
        );
        let frames = (sound.len() + self.window.len() / 2).div_ceil(self.hop_length).min(all_frames);
        self.pad(sound, length, &mut buffers.padded);
        self.compute(frames, buffers);
        let (bands, silence) = (self.bands(), logarithm(WHISPER_FLOOR));
        // The last block may reach past the frames that count.
        let last_block = buffers.blocks.len() - bands;
        buffers.blocks[last_block..]
            .iter_mut()
            .for_each(|lanes| lanes[(frames - 1) % BLOCK + 1..].fill(silence));
        cpu::vectorised(
            #[inline(always)]
            || {
                let larger = |one: f32, other: f32| if one > other { one } else { other };
                let loudest = buffers.blocks.iter().fold([silence; BLOCK], |so_far, lanes| {
                    std::array::from_fn(|lane| larger(so_far[lane], lanes[lane]))
                });
                let least =
                    loudest.into_iter().fold(silence, larger) - WHISPER_RANGE * std::f32::consts::LN_10;
                let scaled = |value: f32| larger(value, least) * (std::f32::consts::LOG10_E / 4.0) + 1.0;
                for (band, row) in out.chunks_exact_mut(all_frames).enumerate() {
                    let (computed, rest) = row.split_at_mut(frames);
                    for (out, lanes) in
                        computed.chunks_mut(BLOCK).zip(buffers.blocks[band..].iter().step_by(bands))
                    {
                        out.iter_mut().zip(lanes).for_each(|(out, &value)| *out = scaled(value));
                    }
                    rest.fill(scaled(silence));
                }
            },
        );
        Ok(())
    }
}
