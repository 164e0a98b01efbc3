//! Images and masks: decode what the view needs, resample it, and write it into the slot.

mod codec;
mod geometry;
mod jpeg;
mod pixels;
mod resample;
mod tiff;

use serde::Deserialize;

use self::geometry::{Crop, Geometry, View};
use self::pixels::Pixels;
use self::resample::Interpolation;
use super::cells::Cell;
use super::dtype::{Dtype, Scalar};
use crate::order::random::Key;
use crate::{Result, ensure, ring};

/// What a field with no extension takes, by priority.
pub const EXTENSIONS: [&str; 10] = ["jpg", "jpeg", "png", "webp", "jfif", "jpe", "bmp", "gif", "tif", "tiff"];
pub const MAX_PIXELS: u64 = 1 << 28;

/// Whether an extension such as `seg.png` ends as an image's does.
pub fn is_image(extension: &str) -> bool {
    extension.rsplit('.').next().is_some_and(|last| EXTENSIONS.contains(&last))
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Mode {
    #[serde(rename = "L")]
    Grey,
    #[serde(rename = "RGB")]
    Rgb,
    #[serde(rename = "RGBA")]
    Rgba,
    /// A mask's values, which are 16-bit until they are written.
    #[serde(rename = "labels")]
    Labels,
}

impl Mode {
    /// The bytes of a decoded pixel.
    fn bytes(self) -> usize {
        match self {
            Self::Grey => 1,
            Self::Labels => 2,
            Self::Rgb => 3,
            Self::Rgba => 4,
        }
    }
}

#[derive(Clone, Deserialize)]
pub struct Image {
    pub(super) geometry: Geometry,
    pub(super) like: Option<String>,
    interpolation: Interpolation,
    mode: Mode,
    /// The mean and deviation of each channel, on the scale from 0 to 1.
    normal: Option<Vec<[f32; 2]>>,
    exif: bool,
}

#[derive(Default)]
pub struct Scratch {
    buffers: codec::Buffers,
    resampler: resample::Resampler,
    finished: Vec<u8>,
    /// The salt, width and height of each image of this sample so far.
    sizes: Vec<(u64, u32, u32)>,
}

impl Scratch {
    pub(super) fn begin_sample(&mut self) {
        self.sizes.clear();
    }
}

impl Image {
    fn plain(size: Option<[u32; 2]>) -> Self {
        let geometry = Geometry {
            size,
            crop: None,
            resize: None,
            scale: [0.08, 1.0],
            ratio: [3.0 / 4.0, 4.0 / 3.0],
            hflip: 0.0,
        };
        Self {
            geometry,
            like: None,
            interpolation: Interpolation::Bilinear,
            mode: Mode::Rgb,
            normal: None,
            exif: false,
        }
    }

    pub(super) fn for_training(side: u32) -> Self {
        let plain = Self::plain(Some([side, side]));
        Self { geometry: Geometry { crop: Some(Crop::RandomResized), hflip: 0.5, ..plain.geometry }, ..plain }
    }

    pub(super) fn check(&self) -> Result<()> {
        let channels = self.mode.bytes();
        if let Some(normal) = &self.normal {
            ensure!(
                normal.len() == channels,
                Usage,
                "mean and std need one value, or one for each of {channels} channels"
            );
            ensure!(normal.iter().all(|[_, deviation]| *deviation != 0.0), Usage, "std must not be 0");
        }
        self.geometry.check()
    }

    pub(super) fn is_mask(&self) -> bool {
        self.mode == Mode::Labels
    }

    /// The type of the number that may stand in for a missing image.
    pub(super) fn fill_dtype(&self) -> Dtype {
        if self.is_mask() { Dtype::Int64 } else { Dtype::Uint8 }
    }

    pub(super) fn dtype(&self) -> Dtype {
        if self.normal.is_some() { Dtype::Float32 } else { self.fill_dtype() }
    }

    pub(super) fn shape(&self, width: u32, height: u32) -> Vec<usize> {
        [height as usize, width as usize]
            .into_iter()
            .chain((!self.is_mask()).then_some(self.mode.bytes()))
            .collect()
    }

    /// Writes an image of one value. With no size to go by, it has one pixel.
    pub(super) fn fill(&self, value: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        let [height, width] = self.geometry.size.unwrap_or([1, 1]);
        let out = cell.reserve_array(self.dtype(), self.shape(width, height))?;
        let Some(normal) = &self.normal else { return self.dtype().fill(value, out) };
        let mut levels = vec![0; out.len() / 4];
        Dtype::Uint8.fill(value, &mut levels).map(|()| pixels::normalise(&levels, normal, out))
    }

    pub(super) fn decode(
        &self,
        data: &[u8],
        key: Key,
        salt: u64,
        cell: &mut Cell<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Scratch { buffers, resampler, finished, sizes } = scratch;
        let choose = |width, height| {
            if let Some(&(_, w, h)) =
                sizes.iter().find(|size| size.0 == salt && (size.1, size.2) != (width, height))
            {
                return Err(crate::error!(
                    Sample,
                    "it is {width}x{height} and the field that shares its crop is {w}x{h}, so they would not line up"
                ));
            }
            sizes.push((salt, width, height));
            self.geometry.view(width, height, key)
        };
        let (pixels, view) = codec::decode(data, self, choose, buffers)?;
        let out = cell.reserve_array(self.dtype(), self.shape(view.x.window, view.y.window))?;
        if self.dtype() == Dtype::Uint8 {
            return resampler.run(&pixels, &view, self.interpolation, out);
        }
        let finished =
            ring::scratch(finished, view.x.window as usize * view.y.window as usize * self.mode.bytes())?;
        resampler.run(&pixels, &view, self.interpolation, finished)?;
        match &self.normal {
            Some(normal) => {
                pixels::normalise(finished, normal, out);
                Ok(())
            }
            None => Dtype::Uint16.convert(finished, Dtype::Int64, out),
        }
    }

    /// The columns and rows that a view reads.
    fn needed(&self, view: &View) -> [std::ops::Range<u32>; 2] {
        [view.x, view.y].map(|axis| axis.needed(self.interpolation.radius()))
    }
}

/// Decodes a whole image, and writes it in RGB to fill a square of `side` pixels.
pub fn thumbnail(data: &[u8], side: u32, scratch: &mut Scratch) -> Result<Vec<u8>> {
    let (image, mut out) = (Image::plain(Some([side, side])), vec![0; (side * side * 3) as usize]);
    let key = Key::new(0, 0, crate::order::random::Purpose::Sample);
    let (pixels, view): (Pixels<'_>, _) = codec::decode(
        data,
        &image,
        |width, height| image.geometry.view(width, height, key),
        &mut scratch.buffers,
    )?;
    scratch.resampler.run(&pixels, &view, image.interpolation, &mut out).map(|()| out)
}
