//! Images and masks.
//!
//! A row takes three steps. The image's size and the row's random key give a view: the crop, scale and
//! flip (`geometry`). Only the pixels that the view needs are decoded (`decode`), or loaded from the cache
//! (`cached`). Those are resampled straight into the slot (`resample`).

#[cfg(target_arch = "x86_64")]
mod baseline;
mod cached;
mod decode;
mod formats;
mod geometry;
mod pixels;
mod records;
mod resample;
#[cfg(target_arch = "x86_64")]
mod tiles;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::Deserialize;

use self::geometry::{Crop, Geometry, View};
use self::pixels::Pixels;
use self::resample::{Interpolation, Resampler};
use crate::codec::{ArrayType, Cell, Codec, Cost, Dtype, Input, Outcome, Output, Scalar, UsualMembers};
use crate::random::Key;
use crate::ring::Slot;
use crate::{Result, ensure, error, ring};

/// What a field with no extension takes, by priority.
pub const EXTENSIONS: [&str; 10] = ["jpg", "jpeg", "png", "webp", "jfif", "jpe", "bmp", "gif", "tif", "tiff"];
pub const MAX_PIXELS: u64 = 1 << 28;
const DECODE_NS_PER_BYTE: f64 = 8.0;
const RESAMPLE_NS_PER_BYTE: f64 = 2.0;
/// Setting up a decoder, which is most of the work for a tiny image.
const SETUP_NS: f64 = 10_000.0;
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
    geometry: Geometry,
    /// The sizes of the buckets, if each batch takes one of those. The geometry has the first.
    #[serde(default)]
    sizes: Vec<[u32; 2]>,
    /// The field that the geometry was taken from.
    like: Option<String>,
    interpolation: Interpolation,
    mode: Mode,
    /// The mean and deviation of each channel, on the scale from 0 to 1.
    normal: Option<Vec<[f32; 2]>>,
    exif: bool,
    /// Whether a JPEG may be decoded at a fraction of its size, where the output is that much smaller.
    #[serde(default)]
    fast: bool,
    #[serde(default)]
    cache: bool,
    /// The most that the shorter side of cached pixels may be.
    cache_side: Option<u32>,
    #[serde(skip)]
    has_warned_of_clipping: Arc<AtomicBool>,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    decoded: decode::Buffers,
    cached: cached::Buffers,
    resampler: Resampler,
    resampled: Vec<u8>,
}

/// The size of each image of a sample so far, by the key of its draws.
#[derive(Default)]
struct SeenSizes(Vec<(u64, [u32; 2])>);

/// What the image fields of one sample tell each other.
#[derive(Default)]
struct SampleImages {
    sizes: SeenSizes,
    shared: Vec<SharedImage>,
}

/// A whole image that several fields crop.
struct SharedImage {
    decode: usize,
    data: Vec<u8>,
    size: [u32; 2],
}

impl SeenSizes {
    /// Images that draw alike get the same crop only if they have one size.
    fn note(&mut self, key: Key, size: [u32; 2]) -> Result<()> {
        let differs = |&&(seen_key, seen): &&(u64, [u32; 2])| seen_key == key.value() && seen != size;
        if let Some((_, other)) = self.0.iter().find(differs) {
            let [own, other] = [size, *other].map(|[width, height]| format!("{width}x{height}"));
            return Err(error!(
                Sample,
                "it is {own} and the field that shares its crop is {other}, so they would not line up"
            ));
        }
        self.0.push((key.value(), size));
        Ok(())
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
            sizes: Vec::new(),
            like: None,
            interpolation: Interpolation::Bilinear,
            mode: Mode::Rgb,
            normal: None,
            exif: false,
            fast: false,
            cache: false,
            cache_side: None,
            has_warned_of_clipping: Arc::new(true.into()),
        }
    }

    /// Randomly cropped to a square and flipped, as a trainer would ask.
    pub fn for_training(side: u32) -> Self {
        let plain = Self::plain(Some([side, side]));
        Self { geometry: Geometry { crop: Some(Crop::RandomResized), hflip: 0.5, ..plain.geometry }, ..plain }
    }

    fn geometry_in(&self, bucket: usize) -> Geometry {
        Geometry { size: self.sizes.get(bucket).copied().or(self.geometry.size), ..self.geometry }
    }

    /// The type of a pixel's values before they are normalised.
    fn level_dtype(&self) -> Dtype {
        match self.mode {
            Mode::Labels => Dtype::Int64,
            Mode::Grey16 => Dtype::Uint16,
            _ => Dtype::Uint8,
        }
    }

    fn dtype(&self) -> Dtype {
        if self.normal.is_some() { Dtype::Float32 } else { self.level_dtype() }
    }

    fn array(&self, width: u32, height: u32) -> ArrayType {
        let mut shape = vec![height as usize, width as usize];
        if self.mode != Mode::Labels {
            shape.push(self.mode.channels());
        }
        ArrayType { dtype: self.dtype(), shape }
    }

    /// The columns and rows that a view reads, of pixels at this zoom.
    fn needed(&self, view: &View, zoom: [f64; 2]) -> [std::ops::Range<u32>; 2] {
        view.needed(self.interpolation.radius(), zoom)
    }

    /// All the pixels, at their full size.
    fn decode_whole<'a>(&self, data: &[u8], buffers: &'a mut decode::Buffers) -> Result<Pixels<'a>> {
        let whole = Self { geometry: Self::plain(None).geometry, fast: false, ..self.clone() };
        let choose = |width, height| whole.geometry.view(width, height, NO_DRAWS);
        decode::decode(data, &whole, choose, buffers).map(|(pixels, _)| pixels)
    }

    /// The whole image, which only the first of the fields that share it decodes.
    fn decode_shared<'a>(
        &self,
        data: &[u8],
        decode: usize,
        shared: &'a mut Vec<SharedImage>,
        buffers: &mut decode::Buffers,
    ) -> Result<Pixels<'a>> {
        let position = shared.iter().position(|image| image.decode == decode).unwrap_or(shared.len());
        if position == shared.len() {
            let pixels = self.decode_whole(data, buffers)?;
            let mut data = ring::reserved(pixels.data.len() as u64)?;
            data.extend_from_slice(pixels.data);
            shared.push(SharedImage { decode, data, size: [pixels.width, pixels.height] });
        }
        let SharedImage { data, size: [width, height], .. } = &shared[position];
        Ok(Pixels::whole(data, self.mode.bytes(), *width, *height))
    }

    /// Resamples a view into all of `out`, in the output's type.
    fn write(
        &self,
        pixels: &Pixels<'_>,
        view: &View,
        resampler: &mut Resampler,
        buffer: &mut Vec<u8>,
        out: &mut [u8],
    ) -> Result<()> {
        let (width, height) = (view.x.window, view.y.window);
        if self.dtype() == Dtype::Uint8 {
            return resampler.run(pixels, view, self.interpolation, out);
        }
        let levels = ring::scratch(buffer, width as usize * height as usize * self.mode.bytes())?;
        resampler.run(pixels, view, self.interpolation, levels)?;
        let Some(normal) = &self.normal else { return Dtype::Uint16.convert(levels, self.dtype(), out) };
        pixels::normalise(levels, self.mode, normal, out);
        Ok(())
    }

    /// What it makes of a frame that the caller has decoded, whose pixels are in its own mode.
    pub fn render(
        &self,
        frame: &[u8],
        [width, height]: [u32; 2],
        (key, bucket): (Key, usize),
        scratch: &mut Scratch,
    ) -> Result<(ArrayType, Slot)> {
        let bytes = width as usize * height as usize * self.mode.bytes();
        ensure!(bytes > 0 && frame.len() == bytes, Internal, "a frame does not have its size");
        let view = self.geometry_in(bucket).view(width, height, key)?;
        let array = self.array(view.x.window, view.y.window);
        let mut slot = Slot::ordinary(array.bytes());
        let pixels = Pixels::whole(frame, self.mode.bytes(), width, height);
        self.write(&pixels, &view, &mut scratch.resampler, &mut scratch.resampled, slot.bytes_mut())?;
        Ok((array, slot))
    }
}

impl Codec for Image {
    fn output(&self) -> Output {
        match self.geometry.size {
            Some(_) if !self.sizes.is_empty() => Output::Stacked { advice: "please report it" },
            Some([height, width]) => Output::Fixed(self.array(width, height)),
            None if self.mode == Mode::Labels && self.like.is_none() => {
                Output::Stacked { advice: "make the mask like= an Image that has a size" }
            }
            None => Output::Arrays,
        }
    }

    fn cost(&self) -> Cost {
        let written = self.geometry.size.map_or(0, |[height, width]| self.array(width, height).bytes());
        Cost {
            fixed_ns: SETUP_NS + written as f64 * RESAMPLE_NS_PER_BYTE,
            ns_per_stored_byte: DECODE_NS_PER_BYTE,
            expands: true,
        }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Input { data, key, .. } = input;
        let bucket = cell.bucket;
        let Scratch { decoded, cached, resampler, resampled } = input.per_thread.get();
        let SampleImages { sizes, shared } = input.per_sample.get();
        let mut choose = |width, height| {
            sizes.note(key, [width, height])?;
            self.geometry_in(bucket).view(width, height, key)
        };
        let (pixels, view) = if let Some(records) = input.records {
            cached::load_or_decode(self, data, records, choose, (decoded, cached), resampler)?
        } else if let Some(decode) = input.shared_decode {
            let pixels = self.decode_shared(data, decode, shared, decoded)?;
            (pixels, choose(pixels.width, pixels.height)?)
        } else {
            decode::decode(data, self, choose, decoded)?
        };
        let out = cell.reserve_array(self.array(view.x.window, view.y.window))?;
        self.write(&pixels, &view, resampler, resampled, out)?;
        Ok(Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        let channels = self.mode.channels();
        if let Some(normal) = &self.normal {
            ensure!(
                normal.len() == channels,
                Usage,
                "mean and std need one value, or one for each of {channels} channels"
            );
            ensure!(normal.iter().all(|[_, deviation]| *deviation != 0.0), Usage, "std must not be 0");
        }
        (0..self.sizes.len().max(1)).try_for_each(|bucket| self.geometry_in(bucket).check())
    }

    fn usual_members(&self) -> Option<UsualMembers> {
        Some(UsualMembers { noun: "image", extensions: &EXTENSIONS })
    }

    fn fill_dtype(&self) -> Option<Dtype> {
        Some(self.level_dtype())
    }

    /// With no size to go by, the image has one pixel.
    fn fill(&self, value: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        let [height, width] = self.geometry_in(cell.bucket).size.unwrap_or([1, 1]);
        let out = cell.reserve_array(self.array(width, height))?;
        let Some(normal) = &self.normal else { return self.dtype().fill(value, out) };
        let mut levels = vec![0; out.len() / size_of::<f32>() * self.level_dtype().size()];
        self.level_dtype().fill(value, &mut levels)?;
        pixels::normalise(&levels, self.mode, normal, out);
        Ok(())
    }

    /// A reduced decode, or one from the cache, gives other pixels than a shared one would.
    fn decode_key(&self) -> Option<u64> {
        (!self.fast && !self.cache).then_some((self.mode as u64) << 1 | u64::from(self.exif))
    }

    fn cache_option(&self) -> Option<&'static str> {
        self.cache.then_some("Image(cache=True)")
    }
}

/// Decodes a whole image, and writes it in RGB to fill a square of `side` pixels.
pub fn thumbnail(data: &[u8], side: u32, scratch: &mut Scratch) -> Result<Vec<u8>> {
    whole_square(data, &Image::plain(Some([side, side])), side, scratch)
}

/// The same for a mask, whose pixels are 16-bit labels.
pub fn label_thumbnail(data: &[u8], side: u32, scratch: &mut Scratch) -> Result<Vec<u16>> {
    let mask = Image {
        mode: Mode::Labels,
        interpolation: Interpolation::Nearest,
        ..Image::plain(Some([side, side]))
    };
    Ok(whole_square(data, &mask, side, scratch)?
        .as_chunks()
        .0
        .iter()
        .map(|it| u16::from_le_bytes(*it))
        .collect())
}

fn whole_square(data: &[u8], image: &Image, side: u32, scratch: &mut Scratch) -> Result<Vec<u8>> {
    let choose = |width, height| image.geometry.view(width, height, NO_DRAWS);
    let (pixels, view) = decode::decode(data, image, choose, &mut scratch.decoded)?;
    let mut out = vec![0; (side * side) as usize * image.mode.bytes()];
    scratch.resampler.run(&pixels, &view, image.interpolation, &mut out)?;
    Ok(out)
}
