//! Changes the rate of a sound, with a linear-phase filter that is shaped as soxr's of high quality.
//!
//! Overlapping blocks are transformed, filtered, and transformed back at another length. The blocks lie on a grid
//! from the recording's start, so that any stretch gets the samples that the whole would have there.
//! Unlike the rubato crate it pads no block to twice its length, and takes under half the time.

use std::ops::Range;
use std::sync::Arc;

use rustfft::num_complex::Complex32;
use rustfft::{Fft, FftPlanner};

/// The filter's gain falls along a normal distribution with this mean and deviation, as shares of the highest
/// frequency that the lower rate holds. It is flat up to 0.913, and 120 dB down at 1.
const CUTOFF: f64 = 0.9565;
const ROLL_OFF: f64 = 0.0091;
/// How far the filter reaches to each side, in samples at the lower rate.
const REACH: u64 = 144;
/// A block is at least this long at the lower rate, so that little of it is margin.
const BLOCK: u64 = 2048;

pub struct Resampler {
    pub rates: [u32; 2],
    input: Side,
    output: Side,
    /// The filter's gain at each frequency that is kept, from 0 up.
    gains: Vec<f32>,
    scratch: Vec<Complex32>,
    /// A zero-padded copy of the samples, for two blocks that reach past an end of the sound.
    padded: Vec<f32>,
}

/// A block at one of the two rates.
struct Side {
    transform: Arc<dyn Fft<f32>>,
    block: Vec<Complex32>,
    /// The samples at each end that are only there for the filter.
    margin: u64,
    /// The number of samples between the two margins.
    step: u64,
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// Returns the number of frames after resampling from one rate to another.
pub(crate) fn resampled_length(frames: u64, [from, to]: [u32; 2]) -> u64 {
    let (from, to) = (u128::from(from), u128::from(to));
    ((u128::from(frames) * to + from / 2) / from) as u64
}

impl Resampler {
    pub fn new(rates: [u32; 2]) -> Self {
        let divisor = greatest_common_divisor(rates[0].into(), rates[1].into());
        // A period is the shortest time that is a whole number of samples at both rates.
        let [input_period, output_period] = rates.map(|rate| u64::from(rate) / divisor);
        let lower_period = input_period.min(output_period);
        let margin = REACH.div_ceil(lower_period);
        let periods = BLOCK.div_ceil(lower_period).max(4 * margin).next_power_of_two();
        let side = |period: u64, transform: Arc<dyn Fft<f32>>| Side {
            block: vec![Complex32::ZERO; transform.len()],
            transform,
            margin: margin * period,
            step: (periods - 2 * margin) * period,
        };
        let mut planner = FftPlanner::new();
        let input = side(input_period, planner.plan_fft_forward((periods * input_period) as usize));
        let output = side(output_period, planner.plan_fft_inverse((periods * output_period) as usize));

        let kept = periods * lower_period / 2;
        let gain = |frequency: u64| {
            let distance = (frequency as f64 / kept as f64 - CUTOFF) / ROLL_OFF;
            (libm::erfc(distance / std::f64::consts::SQRT_2) / 2.0 / input.block.len() as f64) as f32
        };
        let scratch =
            input.transform.get_inplace_scratch_len().max(output.transform.get_inplace_scratch_len());
        Self {
            rates,
            gains: (0..kept).map(gain).collect(),
            scratch: vec![Complex32::ZERO; scratch],
            padded: Vec::new(),
            input,
            output,
        }
    }

    /// Returns the frames of the input that these frames of the output depend on.
    pub fn needed(&self, output: &Range<u64>) -> Range<u64> {
        let to_input = |frame| resampled_length(frame, [self.rates[1], self.rates[0]]);
        to_input(output.start).saturating_sub(self.input.margin)..to_input(output.end) + self.input.margin
    }

    /// Gives `out` the frames `wanted`. `samples` begin at the frame `start`, and all around them is silence.
    pub fn run(&mut self, samples: &[f32], start: u64, wanted: Range<u64>, out: &mut Vec<f32>) {
        let Side { step, margin, .. } = self.output;
        out.clear();
        // The filter is real, so one transform takes two blocks: as its real part, and as its imaginary one.
        for first in (wanted.start / step..wanted.end.div_ceil(step)).step_by(2) {
            self.load(samples, start, first);
            self.filter();
            let kept = |number: u64| {
                let place = |frame: u64| (margin + frame.saturating_sub(number * step).min(step)) as usize;
                &self.output.block[place(wanted.start)..place(wanted.end)]
            };
            out.extend(kept(first).iter().map(|value| value.re));
            out.extend(kept(first + 1).iter().map(|value| value.im));
        }
    }

    /// Fills the input with a block and the next.
    fn load(&mut self, samples: &[f32], start: u64, number: u64) {
        let Side { block, margin, step, .. } = &mut self.input;
        let (offset, step) = ((number * *step) as i64 - (start + *margin) as i64, *step as usize);
        let inside = usize::try_from(offset).ok().and_then(|at| samples.get(at..at + step + block.len()));
        let both = inside.unwrap_or_else(|| {
            let known = samples.iter().copied().skip(offset.max(0) as usize);
            let silence = std::iter::repeat(0.0);
            let padded = silence.clone().take((-offset).max(0) as usize).chain(known).chain(silence);
            self.padded.clear();
            self.padded.extend(padded.take(step + block.len()));
            &self.padded
        });
        for ((value, &first), &second) in block.iter_mut().zip(both).zip(&both[step..]) {
            *value = Complex32::new(first, second);
        }
    }

    fn filter(&mut self) {
        let Self { input, output, gains, scratch, .. } = self;
        input.transform.process_with_scratch(&mut input.block, scratch);
        output.block.fill(Complex32::ZERO);
        for ((out, value), gain) in output.block.iter_mut().zip(&input.block).zip(&*gains) {
            *out = value * gain;
        }
        // Negative frequencies count down from the end.
        for ((out, value), gain) in
            output.block.iter_mut().rev().zip(input.block.iter().rev()).zip(&gains[1..])
        {
            *out = value * gain;
        }
        output.transform.process_with_scratch(&mut output.block, scratch);
    }
}
