//! `Image(cache=True)`: decodes an image once, so that later epochs only crop and resize.

use loader_base::{Result, ring};
use loader_store::cache::Records;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::geometry::{Geometry, Resize};
use super::pixels::Pixels;
use super::resample::Resampler;
use super::{Image, NO_DRAWS, PLAIN_GEOMETRY, decode, records};

/// Increase this when a file decodes to other pixels than before, so that cached pixels are not used.
const DECODERS_REVISION: u64 = 2;

#[derive(Default)]
pub struct CacheBuffers {
    loaded: Vec<u8>,
    reduced: Vec<u8>,
}

/// Returns a hash of the encoded bytes, and of every option that changes the stored pixels.
fn record_name(image: &Image, data: &[u8]) -> u128 {
    let resizing = [image.interpolation as u64, image.cache_side.unwrap_or(0).into()];
    let options = [DECODERS_REVISION, image.decoding_options(), resizing[0], resizing[1]];
    xxh3_128_with_seed(data, xxh3_64(options.map(u64::to_le_bytes).as_flattened()))
}

/// Returns at least the pixels that are needed for the view that `choose` makes of the image's size.
pub(crate) fn load_or_decode<'a>(
    image: &Image,
    data: &[u8],
    records: &Records,
    choose: decode::ChooseView<'_>,
    (decoded, buffers): (&'a mut decode::DecodeBuffers, &'a mut CacheBuffers),
    resampler: &mut Resampler,
) -> Result<Pixels<'a>> {
    let name = record_name(image, data);
    let needed_rows = |[width, height]: [u32; 2], zoom| {
        let [_, rows] = image.needed(&choose(width, height).ok()?, zoom);
        Some(rows)
    };
    if let Some(pixels) = records::load(records, name, image.mode.bytes(), needed_rows, &mut buffers.loaded) {
        return Ok(pixels);
    }

    let whole = image.decode_whole(data, decoded)?;
    let pixels = reduce(image, whole, resampler, &mut buffers.reduced)?;
    records::store(records, name, [whole.width, whole.height], &pixels);
    choose(whole.width, whole.height).map(|_| pixels)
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
    let geometry = Geometry { resize: Some(Resize::ShorterSide(side)), ..PLAIN_GEOMETRY };
    let view = geometry.view(whole.width, whole.height, NO_DRAWS)?;
    let (width, height) = (view.x.window, view.y.window);
    let out = ring::scratch(buffer, width as usize * height as usize * whole.channels)?;
    resampler.run(&whole, &view, image.interpolation, out)?;
    let zoom = [view.x, view.y].map(|axis| f64::from(axis.scaled) / f64::from(axis.length));
    Ok(Pixels { zoom, ..Pixels::whole(out, whole.channels, width, height) })
}
