//! From a view's decoded pixels to its bytes in the slot: scaled, padded, augmented and normalised.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use loader_base::random::Key;
use loader_base::{Result, error, ring};
use loader_format::{Dtype, Scalar};

use super::augment::Planar;
use super::geometry::{Draws, View};
use super::pixels::{self, Pixels};
use super::resample::Resampler;
use super::{Image, Mode};

/// Half precision is made from this many float32 at a time. It is a multiple of every number of channels.
const NARROWED_AT_ONCE: usize = 3072;

/// One thread's buffers.
#[derive(Default)]
pub struct OutputBuffers {
    pub resampler: Resampler,
    unpadded: Vec<u8>,
    levels: Vec<u8>,
    planar: Planar,
}

/// Fills its last argument with the interleaved levels of a view that has no padding.
type Scale<'a> = &'a mut dyn FnMut(&View, &mut OutputBuffers, &mut [u8]) -> Result<()>;

impl Image {
    /// Returns the bytes of a decoded pixel that pads.
    fn padding(&self) -> Vec<u8> {
        let bytes = (self.fill.unwrap_or(0) as u16).to_le_bytes();
        if self.mode.is_wide() { bytes.into() } else { vec![bytes[0]; self.mode.bytes()] }
    }

    /// Puts the rows of a view's visible part in their place in its window, whose other bytes stay.
    fn place_visible(view: &View, pixel_bytes: usize, visible: &[u8], out: &mut [u8]) {
        let [left, top] = [(view.x, view.flip), (view.y, view.vflip)].map(|(axis, is_flipped)| {
            if is_flipped {
                axis.window as usize - axis.visible().len() - axis.margin()
            } else {
                axis.margin()
            }
        });
        let rows = out.chunks_exact_mut(view.x.window as usize * pixel_bytes).skip(top);
        for (out, row) in rows.zip(visible.chunks_exact(view.x.visible().len() * pixel_bytes)) {
            out[left * pixel_bytes..][..row.len()].copy_from_slice(row);
        }
    }

    /// Fills `out` with the view's resampled and padded pixels.
    fn resample(
        &self,
        scale: Scale<'_>,
        view: &View,
        buffers: &mut OutputBuffers,
        out: &mut [u8],
    ) -> Result<()> {
        if !view.is_padded() {
            return scale(view, buffers, out);
        }
        let padding = self.padding().repeat(view.x.window as usize);
        out.chunks_exact_mut(padding.len()).for_each(|row| row.copy_from_slice(&padding));
        let inner = View { x: view.x.unpadded(), y: view.y.unpadded(), ..*view };
        let visible_bytes = inner.x.window as usize * inner.y.window as usize * self.mode.bytes();
        let mut spare = std::mem::take(&mut buffers.unpadded);
        let visible = ring::scratch(&mut spare, visible_bytes)?;
        scale(&inner, buffers, visible)?;
        Self::place_visible(view, self.mode.bytes(), visible, out);
        buffers.unpadded = spare;
        Ok(())
    }

    /// Fills `out` with these levels, converted to the output's type.
    pub(super) fn convert(&self, levels: &[u8], out: &mut [u8]) -> Result<()> {
        let Some(normal) = &self.normal else {
            let stored = if self.mode.is_wide() { Dtype::Uint16 } else { Dtype::Uint8 };
            return stored.convert(levels, self.dtype(), out);
        };
        if self.dtype() == Dtype::Float32 {
            pixels::normalise(levels, self.mode, normal, out);
            return Ok(());
        }
        let mut floats = [0f32; NARROWED_AT_ONCE];
        let mut narrow = [0u16; NARROWED_AT_ONCE];
        let level_bytes = self.mode.bytes() / self.mode.channels();
        for (levels, out) in
            levels.chunks(NARROWED_AT_ONCE * level_bytes).zip(out.chunks_mut(2 * NARROWED_AT_ONCE))
        {
            let (floats, narrow) = (&mut floats[..out.len() / 2], &mut narrow[..out.len() / 2]);
            pixels::normalise(levels, self.mode, normal, bytemuck::cast_slice_mut(floats));
            match self.dtype() {
                Dtype::Float16 => narrow.reinterpret_cast_mut::<f16>().convert_from_f32_slice(floats),
                _ => narrow.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(floats),
            }
            out.copy_from_slice(bytemuck::cast_slice(narrow));
        }
        Ok(())
    }

    /// Writes a mask with its padding, which may be any label, such as -100.
    fn write_padded_labels(
        &self,
        pixels: &Pixels<'_>,
        view: &View,
        buffers: &mut OutputBuffers,
        out: &mut [u8],
    ) -> Result<()> {
        let fill = self.fill.ok_or_else(|| {
            error!(Data, "its crop reaches past the mask; give fill= a label for that, such as one that the loss ignores")
        })?;
        let inner = View { x: view.x.unpadded(), y: view.y.unpadded(), ..*view };
        let mut labels = ring::zeroed(self.array(inner.x.window, inner.y.window).bytes() as u64)?;
        self.write(pixels, &inner, Key::ROOT, buffers, &mut labels)?;
        Dtype::Int64.fill(Scalar::Int(fill.into()), out)?;
        Self::place_visible(view, Dtype::Int64.size(), &labels, out);
        Ok(())
    }

    /// Writes one view into all of `out`. `key` is the random key of the view.
    pub(super) fn write(
        &self,
        pixels: &Pixels<'_>,
        view: &View,
        key: Key,
        buffers: &mut OutputBuffers,
        out: &mut [u8],
    ) -> Result<()> {
        if self.mode == Mode::Labels && view.is_padded() {
            return self.write_padded_labels(pixels, view, buffers, out);
        }
        let scale = &mut |view: &View, buffers: &mut OutputBuffers, out: &mut [u8]| {
            buffers.resampler.run(pixels, view, self.interpolation, out)
        };
        self.write_scaled(scale, view, key, buffers, out)
    }

    /// Does what [`write`](Self::write) does for pixels that `scale` resamples.
    pub(super) fn write_scaled(
        &self,
        scale: Scale<'_>,
        view: &View,
        key: Key,
        buffers: &mut OutputBuffers,
        out: &mut [u8],
    ) -> Result<()> {
        let (size, key) =
            ([view.x.window as usize, view.y.window as usize], key.with(Draws::Augmentations as u64));
        let mut spare = std::mem::take(&mut buffers.levels);
        let is_converted = self.dtype() != Dtype::Uint8;
        let level_bytes = size[0] * size[1] * self.mode.bytes();
        let levels = if is_converted { ring::scratch(&mut spare, level_bytes)? } else { &mut *out };
        self.resample(scale, view, buffers, levels)?;
        self.augment.apply_to_levels(levels, size, key, &mut buffers.planar);
        if is_converted {
            self.convert(&spare[..level_bytes], out)?;
        }
        buffers.levels = spare;
        self.augment.erase(out, &self.array(view.x.window, view.y.window), key)
    }
}
