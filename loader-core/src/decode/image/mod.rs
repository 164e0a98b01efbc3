//! Images and masks: decode what the view needs, resample it, and write it into the slot.

#[cfg(target_arch = "x86_64")]
mod baseline;
mod codec;
mod formats;
mod geometry;
mod kept;
mod pixels;
mod resample;
#[cfg(target_arch = "x86_64")]
mod tiles;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::Deserialize;

use self::geometry::{Crop, Geometry, Resize, View};
use self::pixels::Pixels;
use self::resample::Interpolation;
use super::cells::Cell;
use super::dtype::{Dtype, Scalar};
use crate::cache::Records;
use crate::order::random::Key;
use crate::{Result, ensure, ring};

/// What a field with no extension takes, by priority.
pub const EXTENSIONS: [&str; 10] = ["jpg", "jpeg", "png", "webp", "jfif", "jpe", "bmp", "gif", "tif", "tiff"];
pub const MAX_PIXELS: u64 = 1 << 28;
/// Raised when a file decodes to other pixels than before, so that those in a cache are not used.
const DECODERS_REVISION: u64 = 1;
/// For a geometry with nothing random in it.
const NO_DRAWS: Key = Key::ROOT;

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
    #[serde(rename = "I;16")]
    Grey16,
}

impl Mode {
    /// Whether a pixel is one 16-bit value.
    fn is_wide(self) -> bool {
        matches!(self, Self::Labels | Self::Grey16)
    }

    fn channels(self) -> usize {
        if self.is_wide() { 1 } else { self.bytes() }
    }

    /// The bytes of a decoded pixel.
    fn bytes(self) -> usize {
        match self {
            Self::Grey => 1,
            Self::Labels | Self::Grey16 => 2,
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
    /// Whether a JPEG may be decoded at a fraction of its size, where the output is that much smaller.
    #[serde(default)]
    fast: bool,
    #[serde(default)]
    pub(super) cache: bool,
    /// The most that the shorter side of cached pixels may be.
    cache_side: Option<u32>,
    #[serde(skip)]
    pub(super) records: Option<Arc<Records>>,
    #[serde(skip)]
    has_warned_of_clipping: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct Scratch {
    buffers: codec::Buffers,
    resampler: resample::Resampler,
    finished: Vec<u8>,
    kept: Vec<u8>,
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
            fast: false,
            cache: false,
            cache_side: None,
            records: None,
            has_warned_of_clipping: Arc::new(true.into()),
        }
    }

    pub(super) fn for_training(side: u32) -> Self {
        let plain = Self::plain(Some([side, side]));
        Self { geometry: Geometry { crop: Some(Crop::RandomResized), hflip: 0.5, ..plain.geometry }, ..plain }
    }

    pub(super) fn check(&self) -> Result<()> {
        let channels = self.mode.channels();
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
        match self.mode {
            Mode::Labels => Dtype::Int64,
            Mode::Grey16 => Dtype::Uint16,
            _ => Dtype::Uint8,
        }
    }

    pub(super) fn dtype(&self) -> Dtype {
        if self.normal.is_some() { Dtype::Float32 } else { self.fill_dtype() }
    }

    pub(super) fn shape(&self, width: u32, height: u32) -> Vec<usize> {
        [height as usize, width as usize]
            .into_iter()
            .chain((!self.is_mask()).then_some(self.mode.channels()))
            .collect()
    }

    /// Writes an image of one value. With no size to go by, it has one pixel.
    pub(super) fn fill(&self, value: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        let [height, width] = self.geometry.size.unwrap_or([1, 1]);
        let out = cell.reserve_array(self.dtype(), self.shape(width, height))?;
        let Some(normal) = &self.normal else { return self.dtype().fill(value, out) };
        let mut levels = vec![0; out.len() / 4 * self.fill_dtype().size()];
        self.fill_dtype().fill(value, &mut levels)?;
        pixels::normalise(&levels, self.mode, normal, out);
        Ok(())
    }

    pub(super) fn decode(
        &self,
        data: &[u8],
        key: Key,
        salt: u64,
        cell: &mut Cell<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Scratch { buffers, resampler, finished, kept, sizes } = scratch;
        let mut choose = |width, height| {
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
        let mut reduced = Vec::new();
        let (pixels, view) = match &self.records {
            None => codec::decode(data, self, choose, buffers)?,
            Some(records) => {
                let how = self.mode as u64 | u64::from(self.exif) << 4 | (self.interpolation as u64) << 5;
                let how = how | DECODERS_REVISION << 40;
                let (name, mut view) = (
                    xxhash_rust::xxh3::xxh3_128_with_seed(
                        data,
                        how | u64::from(self.cache_side.unwrap_or(0)) << 8,
                    ),
                    None,
                );
                let rows = |[width, height]: [u32; 2], zoom| {
                    Some(self.needed(view.insert(choose(width, height).ok()?), zoom)[1].clone())
                };
                match kept::load(records, name, self.mode.bytes(), rows, kept).zip(view) {
                    Some(found) => found,
                    None => {
                        let (original, pixels) =
                            self.decode_to_keep(data, buffers, resampler, &mut reduced)?;
                        kept::store(records, name, original, &pixels);
                        (pixels, choose(original[0], original[1])?)
                    }
                }
            }
        };
        let out = cell.reserve_array(self.dtype(), self.shape(view.x.window, view.y.window))?;
        if self.dtype() == Dtype::Uint8 {
            return resampler.run(&pixels, &view, self.interpolation, out);
        }
        let finished =
            ring::scratch(finished, view.x.window as usize * view.y.window as usize * self.mode.bytes())?;
        resampler.run(&pixels, &view, self.interpolation, finished)?;
        match &self.normal {
            Some(normal) => {
                pixels::normalise(finished, self.mode, normal, out);
                Ok(())
            }
            None => Dtype::Uint16.convert(finished, self.dtype(), out),
        }
    }

    /// The image's size, and all its pixels, reduced to `cache_side`.
    fn decode_to_keep<'a>(
        &self,
        data: &[u8],
        buffers: &'a mut codec::Buffers,
        resampler: &mut resample::Resampler,
        reduced: &'a mut Vec<u8>,
    ) -> Result<([u32; 2], Pixels<'a>)> {
        let mut whole = Self { geometry: Self::plain(None).geometry, fast: false, ..self.clone() };
        let (pixels, _) = codec::decode(
            data,
            &whole,
            |width, height| whole.geometry.view(width, height, NO_DRAWS),
            buffers,
        )?;
        let original = [pixels.width, pixels.height];
        let Some(side) = self.cache_side.filter(|&side| side < pixels.width.min(pixels.height)) else {
            return Ok((original, pixels));
        };
        whole.geometry.resize = Some(Resize::ShorterSide(side));
        let view = whole.geometry.view(pixels.width, pixels.height, NO_DRAWS)?;
        let out = ring::scratch(reduced, view.x.window as usize * view.y.window as usize * pixels.channels)?;
        resampler.run(&pixels, &view, self.interpolation, out)?;
        let zoom = [view.x, view.y].map(|axis| f64::from(axis.scaled) / f64::from(axis.length));
        Ok((original, Pixels { zoom, ..Pixels::whole(out, pixels.channels, view.x.window, view.y.window) }))
    }

    /// The columns and rows that a view reads, of pixels at this zoom.
    fn needed(&self, view: &View, zoom: [f64; 2]) -> [std::ops::Range<u32>; 2] {
        view.needed(self.interpolation.radius(), zoom)
    }
}

/// Decodes a whole image, and writes it in RGB to fill a square of `side` pixels.
pub fn thumbnail(data: &[u8], side: u32, scratch: &mut Scratch) -> Result<Vec<u8>> {
    let (image, mut out) = (Image::plain(Some([side, side])), vec![0; (side * side * 3) as usize]);
    let (pixels, view): (Pixels<'_>, _) = codec::decode(
        data,
        &image,
        |width, height| image.geometry.view(width, height, NO_DRAWS),
        &mut scratch.buffers,
    )?;
    scratch.resampler.run(&pixels, &view, image.interpolation, &mut out).map(|()| out)
}
