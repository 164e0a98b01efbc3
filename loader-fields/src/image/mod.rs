//! Images and masks.
//!
//! A row takes three steps. The image's size and the row's random key give a view: the crop, scale and
//! flip (`geometry`). Only the pixels that the view needs are decoded (`decode`), or loaded from the cache
//! (`cached`), once for all its views and all fields of its member (`shared`). Each view is then resampled,
//! augmented and normalised into the slot (`output`).

pub(crate) mod annotations;
mod augment;
mod cached;
mod cropped_jpeg;
mod decode;
mod formats;
pub(crate) mod frames;
mod framing;
mod geometry;
pub(crate) mod instances;
mod output;
pub(crate) mod patches;
mod pixels;
mod records;
mod resample;
pub(crate) mod several;
mod shared;
mod simd;
mod tiles;

use loader_base::random::Key;
use loader_base::{Result, ensure};
use loader_core::codec::{
    ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output, Sharing, UsualMembers,
};
use loader_format::{Dtype, Scalar};
use serde::Deserialize;

use self::augment::Augmentations;
pub use self::formats::avif::{DecodedAvif, provide_avif_decoder};
use self::framing::Framing;
use self::geometry::{Crop, Geometry, View, view_key};
use self::pixels::Pixels;
use self::resample::Interpolation;
use self::shared::{SampleImages, SharedPixels};

/// The extensions that a field without an `ext` takes, in order of priority.
pub const EXTENSIONS: [&str; 11] =
    ["jpg", "jpeg", "png", "webp", "jfif", "jpe", "bmp", "gif", "tif", "tiff", "avif"];
const USUAL_MEMBERS: UsualMembers = UsualMembers { noun: "image", extensions: &EXTENSIONS };
pub(crate) const MAX_PIXELS: u64 = 1 << 28;
const DECODE_NS_PER_BYTE: f64 = 8.0;
const RESAMPLE_NS_PER_BYTE: f64 = 2.0;
/// The time to set up a decoder, which is most of the work for a tiny image.
const SETUP_NS: f64 = 10_000.0;
/// The random key for a geometry that draws nothing.
const NO_DRAWS: Key = Key::ROOT;
/// Neither crops, resizes nor flips. `scale` and `ratio` are torchvision's defaults.
const PLAIN_GEOMETRY: Geometry = Geometry {
    size: None,
    crop: None,
    resize: None,
    scale: [0.08, 1.0],
    ratio: [3.0 / 4.0, 4.0 / 3.0],
    hflip: 0.0,
    vflip: 0.0,
    zoom: None,
};

/// Returns whether an extension such as `seg.png` ends as an image's does.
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
    /// Returns whether a pixel is one 16-bit value.
    fn is_wide(self) -> bool {
        matches!(self, Self::Labels | Self::Grey16)
    }

    fn channels(self) -> usize {
        if self.is_wide() { 1 } else { self.bytes() }
    }

    /// Returns the bytes of a decoded pixel.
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
    #[serde(flatten)]
    framing: Framing,
    /// The field that the geometry was taken from.
    like: Option<String>,
    interpolation: Interpolation,
    mode: Mode,
    /// The mean and deviation of each channel, on the scale from 0 to 1.
    normal: Option<Vec<[f32; 2]>>,
    /// The type of normalised values, if it is not float32.
    dtype: Option<Dtype>,
    /// The level or the label of padding.
    fill: Option<i64>,
    #[serde(default)]
    augment: Augmentations,
    exif: bool,
    /// The colour that transparent pixels are laid on, in modes without alpha. With none, alpha is just dropped.
    #[serde(default)]
    background: Option<[u8; 3]>,
    /// Whether a JPEG may be decoded at a fraction of its size, where the output is that much smaller.
    #[serde(default)]
    fast: bool,
    #[serde(default)]
    cache: bool,
    /// The most that the shorter side of cached pixels may be.
    cache_side: Option<u32>,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    decoded: decode::DecodeBuffers,
    cached: cached::CacheBuffers,
    output: output::OutputBuffers,
    frames: frames::FrameBuffers,
}

impl Image {
    /// Returns a field that resizes to a square, with the default for every other option.
    fn square(side: u32) -> Self {
        let geometry = Geometry { size: Some([side, side]), ..PLAIN_GEOMETRY };
        Self {
            framing: Framing { geometry, sizes: Vec::new(), views: None },
            like: None,
            interpolation: Interpolation::Bilinear,
            mode: Mode::Rgb,
            normal: None,
            dtype: None,
            fill: None,
            augment: Augmentations::default(),
            exif: true,
            background: Some([u8::MAX; 3]),
            fast: false,
            cache: false,
            cache_side: None,
        }
    }

    /// Returns a field that crops randomly to a square and flips, as a trainer would ask.
    pub fn for_training(side: u32) -> Self {
        let mut image = Self::square(side);
        image.framing.geometry.crop = Some(Crop::RandomResized);
        image.framing.geometry.hflip = 0.5;
        image
    }

    /// Returns a number that stands for all the options on which the decoded pixels depend. It fits in 32 bits.
    fn decoding_options(&self) -> u64 {
        let background =
            self.background.map_or(0, |[red, green, blue]| u32::from_be_bytes([1, red, green, blue]));
        u64::from(background) << 4 | (self.mode as u64) << 1 | u64::from(self.exif)
    }

    /// Returns the type of a pixel's values before they are normalised.
    fn level_dtype(&self) -> Dtype {
        match self.mode {
            Mode::Labels => Dtype::Int64,
            Mode::Grey16 => Dtype::Uint16,
            _ => Dtype::Uint8,
        }
    }

    fn dtype(&self) -> Dtype {
        if self.normal.is_some() { self.dtype.unwrap_or(Dtype::Float32) } else { self.level_dtype() }
    }

    fn array(&self, width: u32, height: u32) -> ArrayType {
        let mut shape = vec![height as usize, width as usize];
        if self.mode != Mode::Labels {
            shape.push(self.mode.channels());
        }
        ArrayType { dtype: self.dtype(), shape }
    }

    /// Returns the type of a row, which holds all the views.
    fn row(&self, width: u32, height: u32) -> ArrayType {
        let ArrayType { dtype, shape } = self.array(width, height);
        ArrayType { dtype, shape: self.framing.shape(&shape) }
    }

    /// Returns the columns and rows that a view reads, of pixels at this zoom.
    fn needed(&self, view: &View, zoom: [f64; 2]) -> [std::ops::Range<u32>; 2] {
        view.needed(self.interpolation.radius(), zoom)
    }

    /// Returns all the pixels, at their full size.
    fn decode_whole<'a>(&self, data: &[u8], buffers: &'a mut decode::DecodeBuffers) -> Result<Pixels<'a>> {
        let whole = Self { fast: false, ..self.clone() };
        let choose = &mut |width, height| Ok(View::of_area([0..width, 0..height], 1.0));
        decode::decode(data, &whole, choose, buffers).map(|(pixels, _)| pixels)
    }

    /// Returns one view that covers all `views`. It is the whole image if pixels may be reduced, as those reach
    /// further.
    fn cover(&self, views: &[View], size: [u32; 2], key: Key, bucket: usize) -> View {
        let least_step =
            views.iter().map(|view| view.x.step().min(view.y.step())).fold(f64::INFINITY, f64::min);
        match views {
            &[only] => only,
            _ if self.fast || self.cache => View::of_area(size.map(|side| 0..side), least_step.max(1.0)),
            _ => shared::covering(std::iter::once((self as &dyn Codec, key)), size, bucket),
        }
    }

    /// Returns the pixels for all fields that share a decode, which only the first of them makes.
    fn decode_shared<'a>(
        &self,
        data: &[u8],
        sharing: Sharing<'_>,
        bucket: usize,
        shared: &'a mut Vec<SharedPixels>,
        buffers: &mut decode::DecodeBuffers,
    ) -> Result<&'a SharedPixels> {
        let position = shared.iter().position(|it| it.decode == sharing.number).unwrap_or(shared.len());
        if position == shared.len() {
            let mut size = [0; 2];
            let choose = &mut |width, height| {
                size = [width, height];
                Ok(shared::covering(sharing.fields.iter().copied(), size, bucket))
            };
            let (pixels, _) = decode::decode(data, self, choose, buffers)?;
            shared.push(SharedPixels::new(sharing.number, size, pixels)?);
        }
        Ok(&shared[position])
    }
}

impl Codec for Image {
    fn output(&self) -> Output {
        match self.framing.geometry.size {
            Some(_) if !self.framing.sizes.is_empty() => Output::Stacked { advice: "please report it" },
            Some([height, width]) => Output::Fixed(self.row(width, height)),
            None if self.mode == Mode::Labels && self.like.is_none() => {
                Output::Stacked { advice: "make the mask like= an Image that has a size" }
            }
            None => Output::Arrays,
        }
    }

    fn cost(&self) -> Cost {
        let written = self.framing.geometry.size.map_or(0, |[height, width]| self.row(width, height).bytes());
        Cost {
            fixed_ns: SETUP_NS + written as f64 * RESAMPLE_NS_PER_BYTE,
            ns_per_stored_byte: DECODE_NS_PER_BYTE,
            expands: true,
        }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Input { data, key, .. } = input;
        let bucket = cell.bucket;
        let Scratch { decoded, cached, output, .. } = input.per_thread.get();
        let SampleImages { sizes, decoded: shared } = input.per_sample.get();
        let mut views = Vec::new();
        let choose = &mut |width, height| {
            sizes.note(key, [width, height])?;
            views = self.framing.views([width, height], key, bucket)?;
            Ok(self.cover(&views, [width, height], key, bucket))
        };
        let pixels = if let Some(records) = input.records {
            cached::load_or_decode(self, data, records, choose, (decoded, cached), &mut output.resampler)?
        } else if let Some(sharing) = input.sharing {
            let found = self.decode_shared(data, sharing, bucket, shared, decoded)?;
            choose(found.size[0], found.size[1])?;
            found.pixels()
        } else {
            decode::decode(data, self, choose, decoded)?.0
        };

        let out = cell.reserve_array(self.row(views[0].x.window, views[0].y.window))?;
        let view_bytes = out.len() / views.len();
        for (number, (view, out)) in views.iter().zip(out.chunks_exact_mut(view_bytes)).enumerate() {
            self.write(&pixels, view, view_key(key, number), output, out)?;
        }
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
        self.framing.check()
    }

    fn needs(&self) -> Needs {
        Needs {
            usual_members: Some(USUAL_MEMBERS),
            fill_dtype: Some(self.level_dtype()),
            // A reduced decode, or one from the cache, gives other pixels than a shared one would.
            decode_key: (!self.fast && !self.cache).then(|| self.decoding_options()),
            cache_option: self.cache.then_some("Image(cache=True)"),
            ..Needs::default()
        }
    }

    /// Writes an image of one value. With no size to go by, it has one pixel.
    fn fill(&self, value: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        let [height, width] = self.framing.geometry_in(cell.bucket).size.unwrap_or([1, 1]);
        let out = cell.reserve_array(self.row(width, height))?;
        if self.normal.is_none() {
            return self.dtype().fill(value, out);
        }
        let mut levels = vec![0; out.len() / self.dtype().size() * self.level_dtype().size()];
        self.level_dtype().fill(value, &mut levels)?;
        self.convert(&levels, out)
    }
}

/// Decodes a whole image, and writes it in RGB to fill a square of `side` pixels.
pub fn thumbnail(data: &[u8], side: u32, scratch: &mut Scratch) -> Result<Vec<u8>> {
    whole_square(data, &Image::square(side), side, scratch)
}

/// Does what [`thumbnail`] does for a mask, whose pixels are 16-bit labels.
pub fn label_thumbnail(data: &[u8], side: u32, scratch: &mut Scratch) -> Result<Vec<u16>> {
    let mask = Image { mode: Mode::Labels, interpolation: Interpolation::Nearest, ..Image::square(side) };
    let bytes = whole_square(data, &mask, side, scratch)?;
    Ok(bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect())
}

fn whole_square(data: &[u8], image: &Image, side: u32, scratch: &mut Scratch) -> Result<Vec<u8>> {
    let choose = &mut |width, height| image.framing.geometry.view(width, height, NO_DRAWS);
    let (pixels, view) = decode::decode(data, image, choose, &mut scratch.decoded)?;
    let mut out = vec![0; (side * side) as usize * image.mode.bytes()];
    scratch.output.resampler.run(&pixels, &view, image.interpolation, &mut out)?;
    Ok(out)
}
