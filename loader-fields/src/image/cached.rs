//! `Image(cache=True)`: decodes an image once, so that later epochs only crop and resize.

use loader_base::{Result, ring};
use loader_store::cache::Records;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::geometry::{Geometry, Resize, View};
use super::pixels::Pixels;
use super::resample::Resampler;
use super::{Image, NO_DRAWS, decode, records};

/// Raised when a file decodes to other pixels than before, so that those in a cache are not used.
const DECODERS_REVISION: u64 = 2;

#[derive(Default)]
pub struct Buffers {
    loaded: Vec<u8>,
    reduced: Vec<u8>,
}

/// A hash of the encoded bytes, and of every option that changes the stored pixels.
fn record_name(image: &Image, data: &[u8]) -> u128 {
    let resizing = [image.interpolation as u64, image.cache_side.unwrap_or(0).into()];
    let options = [DECODERS_REVISION, image.decoding_options(), resizing[0], resizing[1]];
    xxh3_128_with_seed(data, xxh3_64(options.map(u64::to_le_bytes).as_flattened()))
}

/// The view that `choose` makes of the image's size, and at least the pixels that it needs.
pub(crate) fn load_or_decode<'a>(
    image: &Image,
    data: &[u8],
    records: &Records,
    mut choose: impl FnMut(u32, u32) -> Result<View>,
    (decoded, buffers): (&'a mut decode::Buffers, &'a mut Buffers),
    resampler: &mut Resampler,
) -> Result<(Pixels<'a>, View)> {
    let name = record_name(image, data);
    let mut view = None;
    let needed_rows = |[width, height]: [u32; 2], zoom| {
        let [_, rows] = image.needed(view.insert(choose(width, height).ok()?), zoom);
        Some(rows)
    };
    let loaded = records::load(records, name, image.mode.bytes(), needed_rows, &mut buffers.loaded);
    if let Some(found) = loaded.zip(view) {
        return Ok(found);
    }

    let whole = image.decode_whole(data, decoded)?;
    let pixels = reduce(image, whole, resampler, &mut buffers.reduced)?;
    records::store(records, name, [whole.width, whole.height], &pixels);
    Ok((pixels, choose(whole.width, whole.height)?))
}

/// Shrinks an image whose shorter side is over `cache_side`.
fn reduce<'a>(
    image: &Image,
    whole: Pixels<'a>,
    resampler: &mut Resampler,
    buffer: &'a mut Vec<u8>,
) -> Result<Pixels<'a>> {
    let Some(side) = image.cache_side.filter(|&side| side < whole.width.min(whole.height)) else {
        return Ok(whole);
    };
    let geometry =
        Geometry { resize: Some(Resize::ShorterSide(side)), ..Image::plain(None).framing.geometry };
    let view = geometry.view(whole.width, whole.height, NO_DRAWS)?;
    let (width, height) = (view.x.window, view.y.window);
    let out = ring::scratch(buffer, width as usize * height as usize * whole.channels)?;
    resampler.run(&whole, &view, image.interpolation, out)?;
    let zoom = [view.x, view.y].map(|axis| f64::from(axis.scaled) / f64::from(axis.length));
    Ok(Pixels { zoom, ..Pixels::whole(out, whole.channels, width, height) })
}
