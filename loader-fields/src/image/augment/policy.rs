//! RandAugment and TrivialAugment, which draw from the same fourteen operations. Golden tests pin the draws.

use loader_base::random::Generator;
use serde::Deserialize;

use super::planar::{Planar, WHITE};
use super::{colour, filters, warp};
use crate::image::resample::Interpolation;

#[derive(Clone, Copy)]
enum Operation {
    Identity,
    ShearX,
    ShearY,
    TranslateX,
    TranslateY,
    Rotate,
    Brightness,
    Colour,
    Contrast,
    Sharpness,
    Posterize,
    Solarize,
    AutoContrast,
    Equalize,
}

const OPERATIONS: [Operation; 14] = {
    use Operation::*;
    [
        Identity,
        ShearX,
        ShearY,
        TranslateX,
        TranslateY,
        Rotate,
        Brightness,
        Colour,
        Contrast,
        Sharpness,
        Posterize,
        Solarize,
        AutoContrast,
        Equalize,
    ]
};

#[derive(Clone, Deserialize)]
pub struct Policy {
    operations: u32,
    /// The fixed magnitude. TrivialAugment has none, and draws one from wider ranges.
    magnitude: Option<u32>,
    bins: u32,
    interpolation: Interpolation,
    fill: [u8; 3],
}

/// What each operation does at the greatest magnitude.
struct Limits {
    shear: f64,
    /// In pixels, across and down.
    shift: [f64; 2],
    degrees: f64,
    enhancement: f64,
    lost_bits: f64,
}

impl Policy {
    fn limits(&self, image: &Planar) -> Limits {
        let shift = [image.width, image.height].map(|side| 150.0 / 331.0 * side as f64);
        match self.magnitude {
            Some(_) => Limits { shear: 0.3, shift, degrees: 30.0, enhancement: 0.9, lost_bits: 4.0 },
            None => {
                Limits { shear: 0.99, shift: [32.0; 2], degrees: 135.0, enhancement: 0.99, lost_bits: 6.0 }
            }
        }
    }

    pub fn apply(&self, image: &mut Planar, random: &mut Generator) {
        for _ in 0..self.operations {
            let operation = OPERATIONS[random.below(OPERATIONS.len() as u64) as usize];
            let bin = self.magnitude.unwrap_or_else(|| random.below(self.bins.into()) as u32);
            let sign = if random.below(2) == 0 { 1.0 } else { -1.0 };
            self.operate(image, operation, f64::from(bin) / f64::from(self.bins - 1), sign);
        }
    }

    /// Applies one operation, with a `strength` from 0 to 1.
    fn operate(&self, image: &mut Planar, operation: Operation, strength: f64, sign: f64) {
        let (limits, signed) = (self.limits(image), strength * sign);
        let factor = (1.0 + signed * limits.enhancement) as f32;
        let (shear, [across, down]) =
            (signed * limits.shear, limits.shift.map(|most| (signed * most).trunc()));
        let inverse = match operation {
            Operation::ShearX => [[1.0, shear, 0.0], [0.0, 1.0, 0.0]],
            Operation::ShearY => [[1.0, 0.0, 0.0], [shear, 1.0, 0.0]],
            Operation::TranslateX => [[1.0, 0.0, -across], [0.0, 1.0, 0.0]],
            Operation::TranslateY => [[1.0, 0.0, 0.0], [0.0, 1.0, -down]],
            Operation::Rotate => warp::rotation(image, signed * limits.degrees),
            Operation::Identity => return,
            Operation::Brightness => return colour::brightness(image, factor),
            Operation::Colour => return colour::saturation(image, factor),
            Operation::Contrast => return colour::contrast(image, factor),
            Operation::Sharpness => return filters::sharpness(image, factor),
            Operation::Posterize => {
                return colour::posterize(
                    image,
                    u8::BITS - (strength * limits.lost_bits).round_ties_even() as u32,
                );
            }
            Operation::Solarize => return colour::solarize(image, WHITE * (1.0 - strength as f32)),
            Operation::AutoContrast => return colour::autocontrast(image),
            Operation::Equalize => return colour::equalize(image),
        };
        warp::warp(image, inverse, self.interpolation, self.fill);
    }
}
