//! How many tokens an image takes, which follows from its width and height.

use serde::Deserialize;

/// What rows must know of a vision-language model.
#[derive(Clone, PartialEq, Eq, Deserialize)]
pub struct Vision {
    /// A stored chat has this id once for each image, and a row repeats it for each of the image's tokens.
    pub image_token: u32,
    pub sizing: Sizing,
    /// The caller's own description of the model. Rows that share a batch must have the same one.
    pub description: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sizing {
    /// Every image takes so many tokens.
    Fixed(u32),
    /// An image takes one token for each square of `multiple_of` pixels.
    Native(NativeResolution),
}

/// Keeps an image near its own size and proportions.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub struct NativeResolution {
    pub multiple_of: u32,
    pub min_pixels: u64,
    pub max_pixels: u64,
}

impl NativeResolution {
    /// Returns the sides that an image is resized to. The arithmetic is that of Qwen2-VL's `smart_resize`.
    pub fn resized(self, sides: [u32; 2]) -> [u32; 2] {
        let (unit, sides) = (f64::from(self.multiple_of), sides.map(f64::from));
        let (least, most, pixels) = (self.min_pixels as f64, self.max_pixels as f64, sides[0] * sides[1]);
        let nearest = sides.map(|side| (side / unit).round_ties_even());
        let units = match nearest[0] * nearest[1] * unit * unit {
            area if area > most => sides.map(|side| (side / (pixels / most).sqrt() / unit).floor()),
            area if area < least => sides.map(|side| (side * (least / pixels).sqrt() / unit).ceil()),
            _ => nearest,
        };
        units.map(|count| (count.max(1.0) * unit) as u32)
    }
}

impl Sizing {
    /// Returns the columns and rows of tokens that an image of this width and height takes.
    pub fn grid(self, size: [u32; 2]) -> [u32; 2] {
        match self {
            Self::Fixed(tokens) => [tokens, 1],
            Self::Native(native) => native.resized(size).map(|side| side / native.multiple_of),
        }
    }

    pub fn tokens(self, size: [u32; 2]) -> u64 {
        self.grid(size).map(u64::from).iter().product()
    }
}
