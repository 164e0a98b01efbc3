//! What the image fields of one sample tell each other: sizes, and pixels that are decoded once for all.

use std::any::Any;

use loader_base::random::Key;
use loader_base::{Result, error, ring};
use loader_core::codec::Codec;

use super::Image;
use super::geometry::View;
use super::pixels::Pixels;

#[derive(Default)]
pub struct SampleImages {
    pub sizes: SeenSizes,
    pub decoded: Vec<SharedPixels>,
}

/// The size of each image of a sample so far, by the key of its draws.
#[derive(Default)]
pub struct SeenSizes(Vec<(u64, [u32; 2])>);

/// The part of an image that several fields crop.
pub struct SharedPixels {
    pub decode: usize,
    /// The width and height of the whole image.
    pub size: [u32; 2],
    data: Vec<u8>,
    place: Pixels<'static>,
}

impl SeenSizes {
    pub fn of(&self, key: Key) -> Option<[u32; 2]> {
        self.0.iter().find(|&&(seen_key, _)| seen_key == key.value()).map(|&(_, size)| size)
    }

    /// Records an image's size. Images with the same random key get the same crop only if their sizes are equal.
    pub fn note(&mut self, key: Key, size: [u32; 2]) -> Result<()> {
        if let Some(other) = self.of(key).filter(|&other| other != size) {
            let [own, other] = [size, other].map(|[width, height]| format!("{width}x{height}"));
            return Err(error!(
                Sample,
                "it is {own} and the field that shares its crop is {other}, so they would not line up; if one was drawn on the photo as it is stored, before EXIF turns it, give the photo exif=False"
            ));
        }
        self.0.push((key.value(), size));
        Ok(())
    }
}

impl SharedPixels {
    pub fn new(decode: usize, size: [u32; 2], pixels: Pixels<'_>) -> Result<Self> {
        let mut data = ring::reserved(pixels.data.len() as u64)?;
        data.extend_from_slice(pixels.data);
        Ok(Self { decode, size, data, place: pixels.with_data(&[]) })
    }

    pub fn pixels(&self) -> Pixels<'_> {
        self.place.with_data(&self.data)
    }
}

/// Returns a view that needs all the pixels that these fields do, of an image of this size. A field whose own views fail is
/// left to say so itself.
pub(crate) fn covering<'a>(
    fields: impl Iterator<Item = (&'a dyn Codec, Key)>,
    size: [u32; 2],
    bucket: usize,
) -> View {
    let images = fields.filter_map(|(codec, key)| Some(((codec as &dyn Any).downcast_ref::<Image>()?, key)));
    let needs = images.flat_map(|(image, key)| {
        let views = image.framing.views(size, key, bucket).unwrap_or_default();
        views.into_iter().map(|view| image.needed(&view, [1.0; 2]))
    });
    let area = needs.reduce(|[x, y], [other_x, other_y]| {
        [(x, other_x), (y, other_y)].map(|(one, other)| one.start.min(other.start)..one.end.max(other.end))
    });
    View::of_area(area.unwrap_or(size.map(|side| 0..side)), 1.0)
}
