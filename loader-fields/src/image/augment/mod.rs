//! Augmentations with torchvision's meanings, on a view's pixels once it has been cropped and scaled.
//!
//! Each is a vectorised pass over planes that stay in the CPU's cache. Golden tests pin the draws, and the package
//! checks the options.

mod colour;
mod erasing;
mod filters;
mod planar;
mod policy;
mod warp;

use loader_base::Result;
use loader_base::random::{Generator, Key};
use loader_core::codec::ArrayType;
use serde::Deserialize;

use self::erasing::Erasing;
pub(crate) use self::planar::Planar;
use self::policy::Policy;

#[derive(Clone, Default, Deserialize)]
pub struct Augmentations(Vec<Step>);

#[derive(Clone, Deserialize)]
struct Step {
    chance: f64,
    operation: Operation,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operation {
    /// The ranges for brightness, contrast, saturation and hue.
    Jitter([Option<[f64; 2]>; 4]),
    Grayscale,
    Blur {
        size: [usize; 2],
        sigma: [f64; 2],
    },
    Solarize(f32),
    Policy(Policy),
    Erasing(Erasing),
}

fn jitter(image: &mut Planar, ranges: &[Option<[f64; 2]>; 4], random: &mut Generator) {
    let changes: [fn(&mut Planar, f32); 4] =
        [colour::brightness, colour::contrast, colour::saturation, colour::hue];
    let mut order = [0, 1, 2, 3];
    random.shuffle(&mut order);
    for kind in order {
        if let Some([low, high]) = ranges[kind] {
            changes[kind](image, random.uniform(low, high) as f32);
        }
    }
}

impl Augmentations {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the augmentations that are chosen at random, each with random draws of its own.
    fn picked(&self, key: Key) -> impl Iterator<Item = (&Operation, Generator)> {
        (0..).zip(&self.0).filter_map(move |(number, step)| {
            let mut random = key.with(number).generator();
            (random.uniform(0.0, 1.0) < step.chance).then_some((&step.operation, random))
        })
    }

    /// Applies all augmentations except erasing to the interleaved levels of an image of this width and height.
    pub(crate) fn apply_to_levels(&self, levels: &mut [u8], size: [usize; 2], key: Key, image: &mut Planar) {
        let mut picked = self.picked(key).filter(|(it, _)| !matches!(it, Operation::Erasing(_))).peekable();
        if picked.peek().is_none() {
            return;
        }
        image.load(levels, size);
        for (operation, mut random) in picked {
            match operation {
                Operation::Jitter(ranges) => jitter(image, ranges, &mut random),
                Operation::Grayscale => colour::grayscale(image),
                &Operation::Blur { size, sigma: [low, high] } => {
                    filters::blur(image, size, random.uniform(low, high) as f32)
                }
                &Operation::Solarize(threshold) => colour::solarize(image, threshold),
                Operation::Policy(policy) => policy.apply(image, &mut random),
                Operation::Erasing(_) => {}
            }
        }
        image.store(levels);
    }

    pub(crate) fn erase(&self, out: &mut [u8], array: &ArrayType, key: Key) -> Result<()> {
        self.picked(key).try_for_each(|(operation, mut random)| match operation {
            Operation::Erasing(erasing) => erasing.apply(out, array, &mut random),
            _ => Ok(()),
        })
    }
}
