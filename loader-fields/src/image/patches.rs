//! The images of a row of chats, resized, normalised and cut into patches as a vision tower takes them.

use half::{bf16, f16};
use loader_base::{Result, ensure, ring};
use loader_core::codec::{
    ArrayType, Cell, Codec, Cost, Input, Joining, Needs, Outcome, Output, RowImage, Takes,
};
use loader_format::Dtype;
use serde::Deserialize;

use super::geometry::{Geometry, View};
use super::resample::Interpolation;
use super::{DECODE_NS_PER_BYTE, Image, NO_DRAWS, Scratch, decode};

const CHANNELS: usize = 3;
/// Resizing and writing the patches takes about as long as decoding.
const NS_PER_BYTE: f64 = 2.0 * DECODE_NS_PER_BYTE;

#[derive(Deserialize)]
pub struct Patches {
    /// If it has a size, each image is one patch of that size.
    geometry: Geometry,
    interpolation: Interpolation,
    /// The side of a patch, if images are cut up.
    patch: usize,
    /// A token stands for a square of this many patches on each side, and those follow each other.
    merge: usize,
    /// A patch holds this many copies of its pixels, as it would hold the frames of a video.
    frames: usize,
    /// The mean and deviation of each channel, on the scale from 0 to 1.
    normal: [[f32; 2]; CHANNELS],
    dtype: Dtype,
    fast: bool,
}

/// One thread's resized image.
#[derive(Default)]
struct Levels(Vec<u8>);

impl Patches {
    /// Returns the width and height of a patch.
    fn patch_size(&self) -> [usize; 2] {
        self.geometry.size.map_or([self.patch; 2], |[height, width]| [width as usize, height as usize])
    }

    fn view(&self, [width, height]: [u32; 2]) -> Result<View> {
        let mut view = self.geometry.view(width, height, NO_DRAWS)?;
        // transformers rounds the start of a centre crop down, whereas torchvision rounds it to even.
        for axis in [&mut view.x, &mut view.y] {
            axis.offset = (i64::from(axis.scaled) - i64::from(axis.window)) / 2;
        }
        Ok(view)
    }

    fn patches_of(&self, image: &RowImage<'_>) -> usize {
        if self.geometry.size.is_some() { 1 } else { image.tokens.len() * self.merge * self.merge }
    }

    fn array(&self, patches: usize) -> ArrayType {
        let [width, height] = self.patch_size();
        let shape = match self.geometry.size {
            Some(_) => vec![patches, CHANNELS, height, width],
            None => vec![patches, CHANNELS * self.frames * height * width],
        };
        ArrayType { dtype: self.dtype, shape }
    }

    /// Writes the patches of an RGB image that is `width` pixels wide. `encode` gives the bytes of one value.
    fn cut<const N: usize>(&self, levels: &[u8], width: usize, out: &mut [u8], encode: fn(f32) -> [u8; N]) {
        let tables: [[[u8; N]; 256]; CHANNELS] = self.normal.map(|[mean, deviation]| {
            std::array::from_fn(|level| encode((level as f32 / 255.0 - mean) / deviation))
        });
        let (pixels, [across, down], merge) =
            (levels.as_chunks::<CHANNELS>().0, self.patch_size(), self.merge);
        let (plane, blocks_across) = (across * down, width / across / merge);
        for (number, out) in
            out.as_chunks_mut::<N>().0.chunks_exact_mut(CHANNELS * self.frames * plane).enumerate()
        {
            let (block, inside) = (number / (merge * merge), number % (merge * merge));
            let left = (block % blocks_across * merge + inside % merge) * across;
            let top = (block / blocks_across * merge + inside / merge) * down;
            let (reds, rest) = out.split_at_mut(self.frames * plane);
            let (greens, blues) = rest.split_at_mut(self.frames * plane);
            for y in 0..down {
                let [reds, greens, blues] =
                    [&mut *reds, &mut *greens, &mut *blues].map(|it| &mut it[y * across..][..across]);
                let row = &pixels[(top + y) * width + left..][..across];
                for (((pixel, red), green), blue) in row.iter().zip(reds).zip(greens).zip(blues) {
                    *red = tables[0][usize::from(pixel[0])];
                    *green = tables[1][usize::from(pixel[1])];
                    *blue = tables[2][usize::from(pixel[2])];
                }
            }
            for channel in [reds, greens, blues] {
                (1..self.frames).for_each(|frame| channel.copy_within(..plane, frame * plane));
            }
        }
    }

    fn write(
        &self,
        image: &RowImage<'_>,
        scratch: &mut Scratch,
        levels: &mut Vec<u8>,
        out: &mut [u8],
    ) -> Result<()> {
        let field = Image { interpolation: self.interpolation, fast: self.fast, ..Image::square(1) };
        let choose = &mut |width, height| {
            ensure!([width, height] == image.size, Sample, "its headers disagree on its size; save it again");
            self.view(image.size)
        };
        let (pixels, view) = decode::decode(image.data, &field, choose, &mut scratch.decoded)?;
        let width = view.x.window as usize;
        let levels = ring::scratch(levels, width * view.y.window as usize * CHANNELS)?;
        field.write(&pixels, &view, NO_DRAWS, &mut scratch.output, levels)?;
        match self.dtype {
            Dtype::Float32 => self.cut(levels, width, out, f32::to_le_bytes),
            Dtype::Float16 => self.cut(levels, width, out, |value| f16::from_f32(value).to_le_bytes()),
            _ => self.cut(levels, width, out, |value| bf16::from_f32(value).to_le_bytes()),
        }
        Ok(())
    }
}

impl Codec for Patches {
    fn output(&self) -> Output {
        Output::Joined(Joining::FirstAxis)
    }

    fn cost(&self) -> Cost {
        Cost { ns_per_stored_byte: NS_PER_BYTE, expands: true, ..Cost::default() }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Input { images, per_thread, .. } = input;
        let mut rest =
            cell.reserve_array(self.array(images.all.iter().map(|it| self.patches_of(it)).sum()))?;
        let mut levels = std::mem::take(per_thread.get::<Levels>());
        let written = images.decode_each(|image| {
            let out = rest.split_off_mut(..self.array(self.patches_of(image)).bytes());
            self.write(image, per_thread.get(), &mut levels.0, out.expect("there is room for the row"))
        });
        *per_thread.get() = levels;
        written.map(|()| Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        self.geometry.check()
    }

    fn needs(&self) -> Needs {
        Needs { takes: Takes::Arrays(Vec::new()), ..Needs::default() }
    }
}
