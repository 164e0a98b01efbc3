//! Draws the frames of a clip with the options of an image. All frames of a view get the same random draws.
//!
//! A large frame comes as planes of Y, U and V. Those are cropped and scaled first, so that only the pixels of the output
//! are converted to RGB.

use loader_base::random::Key;
use loader_base::{Result, cpu, ensure, ring, text};
use loader_core::codec::{ArrayType, Cell};
use loader_format::Scalar;
use loader_format::ffmpeg::{Colour, Picture, Plane};

use super::geometry::{Resize, View, view_key};
use super::output::OutputBuffers;
use super::pixels::Pixels;
use super::resample::{Interpolation, Resampler};
use super::{Image, Scratch};

const CHANNELS: usize = 3;
/// Scaling three planes pays if the frame has this many times the pixels of the output.
const WORTH_PLANES: u64 = 2;
/// The factors of a conversion have this many bits after the point.
const FRACTION_BITS: u32 = 14;

/// One thread's buffers.
#[derive(Default)]
pub(super) struct FrameBuffers {
    /// The scaled planes of a frame.
    planes: Vec<u8>,
    /// A finished frame, with its channels last.
    finished: Vec<u8>,
}

/// The cell of one clip. It is reserved for the first frame, whose size decides the views.
pub struct Canvas<'a, 'b> {
    image: &'a Image,
    key: Key,
    has_time_axis: bool,
    most_bytes: u64,
    cell: Option<&'a mut Cell<'b>>,
    out: &'a mut [u8],
    size: [u32; 2],
    views: Vec<View>,
}

/// Converts planes of Y, U and V to planes of red, green and blue, in place.
fn to_rgb(planes: &mut [u8], Colour { weights: [red, blue], is_full_range, .. }: Colour) {
    let (black, luma_gain, chroma_gain) =
        if is_full_range { (0, 1.0, 1.0) } else { (16, 255.0 / 219.0, 255.0 / 224.0) };
    let (of_v, of_u) = (2.0 * (1.0 - red) * chroma_gain, 2.0 * (1.0 - blue) * chroma_gain);
    let [gain, red_of_v, green_of_u, green_of_v, blue_of_u] =
        [luma_gain, of_v, of_u * blue / (1.0 - red - blue), of_v * red / (1.0 - red - blue), of_u]
            .map(|factor| (factor * (1 << FRACTION_BITS) as f32).round() as i32);
    let (first, rest) = planes.split_at_mut(planes.len() / CHANNELS);
    let (second, third) = rest.split_at_mut(first.len());
    cpu::vectorised(
        #[inline(always)]
        || {
            for ((first, second), third) in first.iter_mut().zip(second).zip(third) {
                let luma = (i32::from(*first) - black) * gain + (1 << (FRACTION_BITS - 1));
                let (u, v) = (i32::from(*second) - 128, i32::from(*third) - 128);
                let level = |sum: i32| (sum >> FRACTION_BITS).clamp(0, 255) as u8;
                *first = level(luma + red_of_v * v);
                *second = level(luma - green_of_u * u - green_of_v * v);
                *third = level(luma + blue_of_u * u);
            }
        },
    );
}

fn interleave(planes: &[u8], out: &mut [u8]) {
    let (red, rest) = planes.split_at(planes.len() / CHANNELS);
    let (green, blue) = rest.split_at(red.len());
    cpu::vectorised(
        #[inline(always)]
        || {
            for (((out, &red), &green), &blue) in
                out.as_chunks_mut().0.iter_mut().zip(red).zip(green).zip(blue)
            {
                *out = [red, green, blue];
            }
        },
    );
}

/// Turns pixels whose values have `SIZE` bytes into one plane for each channel.
fn split_channels<const SIZE: usize>(pixels: &[u8], out: &mut [u8]) {
    let (red, rest) = out.as_chunks_mut::<SIZE>().0.split_at_mut(pixels.len() / SIZE / CHANNELS);
    let (green, blue) = rest.split_at_mut(red.len());
    let pixels = pixels.as_chunks::<SIZE>().0.as_chunks::<CHANNELS>().0;
    cpu::vectorised(
        #[inline(always)]
        || {
            for (((pixel, red), green), blue) in pixels.iter().zip(red).zip(green).zip(blue) {
                [*red, *green, *blue] = *pixel;
            }
        },
    );
}

fn channels_first(pixels: &[u8], value_bytes: usize, out: &mut [u8]) {
    match value_bytes {
        1 => split_channels::<1>(pixels, out),
        2 => split_channels::<2>(pixels, out),
        _ => split_channels::<4>(pixels, out),
    }
}

/// Returns a plane as pixels. Its rows' padding counts as further columns, which no view takes.
fn pixels_of<'a>(plane: &'a Plane, picture: &Picture, channels: usize, zoom: [f64; 2]) -> Result<Pixels<'a>> {
    let [columns, rows] = [(picture.width, zoom[0]), (picture.height, zoom[1])]
        .map(|(side, zoom)| (f64::from(side) * zoom).ceil() as usize);
    let bytes = (*plane.bytes).as_ref();
    let is_whole =
        rows > 0 && (1..=plane.stride / channels).contains(&columns) && bytes.len() >= rows * plane.stride;
    ensure!(is_whole, Internal, "a frame does not have its size");
    Ok(Pixels { zoom, ..Pixels::whole(bytes, channels, (plane.stride / channels) as u32, rows as u32) })
}

/// Fills `out` with a view of a frame in Y, U and V, as planes of RGB. The view must have no padding.
fn scale_planes(
    (picture, colour): (&Picture, Colour),
    view: &View,
    interpolation: Interpolation,
    resampler: &mut Resampler,
    out: &mut [u8],
) -> Result<()> {
    let zooms = [[1.0; 2], colour.chroma_zoom, colour.chroma_zoom];
    for ((plane, zoom), out) in
        picture.planes.iter().zip(zooms).zip(out.chunks_exact_mut(out.len() / CHANNELS))
    {
        resampler.run(&pixels_of(plane, picture, 1, zoom)?, view, interpolation, out)?;
    }
    to_rgb(out, colour);
    Ok(())
}

impl Image {
    /// Returns the pixels from which a frame is better scaled before its colours are converted.
    pub(crate) fn planes_from(&self) -> u64 {
        let geometry = &self.framing.geometry;
        let area = |[height, width]: [u32; 2]| u64::from(height) * u64::from(width);
        let scaled = match (geometry.resize, geometry.size) {
            (Some(Resize::ShorterSide(side)), _) => area([side; 2]),
            (Some(Resize::Native(native)), _) => native.max_pixels,
            (Some(Resize::Exact(sides)), _) => area(sides),
            (None, Some(sides)) if geometry.scales() => area(sides),
            (None, _) => u64::MAX,
        };
        scaled.saturating_mul(WORTH_PLANES)
    }

    fn clip_of_size(&self, [height, width]: [u32; 2], frames: Option<usize>) -> ArrayType {
        let of_a_view: Vec<usize> =
            frames.into_iter().chain([CHANNELS, height as usize, width as usize]).collect();
        ArrayType { dtype: self.dtype(), shape: self.framing.shape(&of_a_view) }
    }

    /// Returns the type of a clip, if every clip has the same. Without `frames` it is one frame, and has no axis for time.
    pub(crate) fn clip_type(&self, frames: Option<usize>) -> Option<ArrayType> {
        let size = self.framing.geometry.size.filter(|_| self.framing.sizes.is_empty())?;
        Some(self.clip_of_size(size, frames))
    }

    /// Writes a clip of one level. With no size to go by, its frames have one pixel.
    pub(crate) fn fill_clip(&self, level: Scalar, frames: Option<usize>, cell: &mut Cell<'_>) -> Result<()> {
        let size = self.framing.geometry_in(cell.bucket).size.unwrap_or([1, 1]);
        let (mut levels, mut pixel) = ([0; CHANNELS], vec![0; CHANNELS * self.dtype().size()]);
        self.level_dtype().fill(level, &mut levels)?;
        self.convert(&levels, &mut pixel)?;
        let plane_bytes = size[0] as usize * size[1] as usize * self.dtype().size();
        let planes = cell.reserve_array(self.clip_of_size(size, frames))?.chunks_exact_mut(plane_bytes);
        for (plane, value) in planes.zip(pixel.chunks_exact(self.dtype().size()).cycle()) {
            plane.chunks_exact_mut(value.len()).for_each(|out| out.copy_from_slice(value));
        }
        Ok(())
    }

    /// Writes one view of a frame into all of `out`, with its channels first. `key` is the random key of the view.
    fn write_frame(
        &self,
        picture: &Picture,
        view: &View,
        key: Key,
        scratch: &mut Scratch,
        out: &mut [u8],
    ) -> Result<()> {
        let (output, FrameBuffers { planes, finished }) = (&mut scratch.output, &mut scratch.frames);
        let is_plain = self.augment.is_empty() && self.normal.is_none() && !view.is_padded();
        let finished = ring::scratch(finished, out.len())?;
        match picture.colour {
            Some(colour) if is_plain => {
                return scale_planes((picture, colour), view, self.interpolation, &mut output.resampler, out);
            }
            Some(colour) => {
                let scale = &mut |view: &View, buffers: &mut OutputBuffers, out: &mut [u8]| {
                    let planes = ring::scratch(planes, out.len())?;
                    scale_planes(
                        (picture, colour),
                        view,
                        self.interpolation,
                        &mut buffers.resampler,
                        planes,
                    )?;
                    interleave(planes, out);
                    Ok(())
                };
                self.write_scaled(scale, view, key, output, finished)?;
            }
            None => self.write(
                &pixels_of(&picture.planes[0], picture, CHANNELS, [1.0; 2])?,
                view,
                key,
                output,
                finished,
            )?,
        }
        channels_first(finished, self.dtype().size(), out);
        Ok(())
    }
}

impl<'a, 'b> Canvas<'a, 'b> {
    /// `most_bytes` limits a clip whose size the caller has not chosen.
    pub fn new(
        image: &'a Image,
        cell: &'a mut Cell<'b>,
        key: Key,
        has_time_axis: bool,
        most_bytes: u64,
    ) -> Self {
        Self {
            image,
            key,
            has_time_axis,
            most_bytes,
            cell: Some(cell),
            out: &mut [],
            size: [0; 2],
            views: Vec::new(),
        }
    }

    fn reserve(&mut self, size: [u32; 2], count: usize) -> Result<()> {
        let Some(bucket) = self.cell.as_ref().map(|cell| cell.bucket) else { return Ok(()) };
        (self.size, self.views) = (size, self.image.framing.views(size, self.key, bucket)?);
        let window = [self.views[0].y.window, self.views[0].x.window];
        let array = self.image.clip_of_size(window, self.has_time_axis.then_some(count));
        ensure!(
            array.bytes() as u64 <= self.most_bytes,
            Sample,
            "decoded, it would take {}, which is over the limit of {} for one row; take fewer or smaller frames, or \
             raise memory=",
            text::size(array.bytes() as u64),
            text::size(self.most_bytes)
        );
        self.out = self.cell.take().expect("it was there above").reserve_array(array)?;
        Ok(())
    }

    /// Draws a picture as each of these frames of a clip that has `count`.
    pub fn draw(
        &mut self,
        picture: &Picture,
        frames: &[usize],
        count: usize,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Some((&first, repeats)) = frames.split_first() else { return Ok(()) };
        let size = [picture.width, picture.height];
        self.reserve(size, count)?;
        ensure!(size == self.size, Sample, "its frames change in size");
        let view_bytes = self.out.len() / self.views.len();
        let place = |frame: usize| frame * (view_bytes / count)..(frame + 1) * (view_bytes / count);
        for (number, (view, out)) in self.views.iter().zip(self.out.chunks_exact_mut(view_bytes)).enumerate()
        {
            self.image.write_frame(
                picture,
                view,
                view_key(self.key, number),
                scratch,
                &mut out[place(first)],
            )?;
            repeats.iter().for_each(|&repeat| out.copy_within(place(first), place(repeat).start));
        }
        Ok(())
    }
}
