//! From a view's decoded pixels to its bytes in the slot: scaled, padded, augmented and normalised.

use std::ops::Range;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use loader_base::random::Key;
use loader_base::{Result, error, ring};
use loader_format::Dtype;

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

    /// Fills the padding around a view's visible part, and returns the rows of the window that have pixels and the
    /// place of those in each row. `padding` is one whole row.
    fn pad<'a>(view: &View, padding: &[u8], out: &'a mut [u8]) -> (&'a mut [u8], Range<usize>) {
        let [columns, rows] = [(view.x, view.flip), (view.y, view.vflip)].map(|(axis, is_flipped)| {
            let length = axis.visible().len();
            let start =
                if is_flipped { axis.window as usize - length - axis.margin() } else { axis.margin() };
            start..start + length
        });
        let pixel_bytes = padding.len() / view.x.window as usize;
        let visible = columns.start * pixel_bytes..columns.end * pixel_bytes;
        for (y, row) in out.chunks_exact_mut(padding.len()).enumerate() {
            let kept = if rows.contains(&y) { visible.clone() } else { 0..0 };
            row[..kept.start].copy_from_slice(&padding[..kept.start]);
            row[kept.end..].copy_from_slice(&padding[kept.end..]);
        }
        (&mut out[rows.start * padding.len()..rows.end * padding.len()], visible)
    }

    /// Fills `out` with a padded view. `write` makes its visible part, in `spare` unless that has whole rows.
    fn write_padded(
        view: &View,
        pixel: &[u8],
        spare: &mut Vec<u8>,
        out: &mut [u8],
        write: impl FnOnce(&View, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let padding = pixel.repeat(view.x.window as usize);
        let (rows, columns) = Self::pad(view, &padding, out);
        let inner = View { x: view.x.unpadded(), y: view.y.unpadded(), ..*view };
        if columns.len() == padding.len() {
            return write(&inner, rows);
        }
        let visible = ring::scratch(spare, columns.len() * inner.y.window as usize)?;
        write(&inner, visible)?;
        for (out, row) in rows.chunks_exact_mut(padding.len()).zip(visible.chunks_exact(columns.len())) {
            out[columns.clone()].copy_from_slice(row);
        }
        Ok(())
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
        let mut spare = std::mem::take(&mut buffers.unpadded);
        Self::write_padded(view, &self.padding(), &mut spare, out, |inner, out| scale(inner, buffers, out))?;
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
        let write = |inner: &View, out: &mut [u8]| self.write(pixels, inner, Key::ROOT, buffers, out);
        Self::write_padded(view, &fill.to_le_bytes(), &mut Vec::new(), out, write)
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
