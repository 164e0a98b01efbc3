//! An image with its channels apart, which lets every operation be a plain loop over bytes.

use loader_base::cpu::vectorised;

/// Adding this to a float leaves the nearest whole number in its lowest bits. Unlike a cast, that vectorises.
const ROUNDER: f32 = 12_582_912.0;
const PIXELS_AT_ONCE: usize = 1024;
pub const WHITE: f32 = 255.0;

#[derive(Default)]
pub struct Planar {
    pub width: usize,
    pub height: usize,
    /// The levels of the image, in one plane or three.
    pub levels: Vec<u8>,
    /// A buffer for operations that cannot work in place.
    pub spare: Vec<u8>,
    /// For blurring: levels with eight more binary digits, before a pass and after it.
    pub fine: [Vec<u16>; 2],
}

#[inline(always)]
pub fn min(one: f32, other: f32) -> f32 {
    if one < other { one } else { other }
}

#[inline(always)]
pub fn max(one: f32, other: f32) -> f32 {
    if one > other { one } else { other }
}

#[inline(always)]
pub fn rounded(level: f32) -> u8 {
    (min(max(level, 0.0), WHITE) + ROUNDER).to_bits() as u8
}

/// Rounds a level down, as torchvision does with most of its results.
#[inline(always)]
pub fn truncated(level: f32) -> u8 {
    rounded(level - 0.4999)
}

impl Planar {
    pub fn pixels(&self) -> usize {
        self.width * self.height
    }

    pub fn planes(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let pixels = self.pixels();
        self.levels.chunks_exact_mut(pixels)
    }

    /// Returns the red, green and blue planes, unless the image is grey.
    pub fn colours(&mut self) -> Option<[&mut [u8]; 3]> {
        let mut planes = self.planes();
        Some([planes.next()?, planes.next()?, planes.next()?])
    }

    pub fn load(&mut self, interleaved: &[u8], [width, height]: [usize; 2]) {
        (self.width, self.height) = (width, height);
        self.levels.resize(interleaved.len(), 0);
        let Some([red, green, blue]) = self.colours() else {
            return self.levels.copy_from_slice(interleaved);
        };
        vectorised(
            #[inline(always)]
            || split(interleaved, red, green, blue),
        );
    }

    pub fn store(&mut self, interleaved: &mut [u8]) {
        let Some([red, green, blue]) = self.colours() else {
            return interleaved.copy_from_slice(&self.levels);
        };
        vectorised(
            #[inline(always)]
            || interleave(red, green, blue, interleaved),
        );
    }

    /// Replaces each pixel's colour, unless it is grey.
    #[inline(always)]
    pub(crate) fn map_colours(&mut self, change: impl Fn([f32; 3]) -> [u8; 3]) {
        let Some([red, green, blue]) = self.colours() else { return };
        vectorised(
            #[inline(always)]
            || {
                // The compiler vectorises only writes that it can tell apart from the reads.
                let mut new = [[0; PIXELS_AT_ONCE]; 3];
                let [red, green, blue] = [red, green, blue].map(|plane| plane.chunks_mut(PIXELS_AT_ONCE));
                for ((red, green), blue) in red.zip(green).zip(blue) {
                    let count = red.len().min(green.len()).min(blue.len()).min(PIXELS_AT_ONCE);
                    for at in 0..count {
                        let colour = [f32::from(red[at]), f32::from(green[at]), f32::from(blue[at])];
                        [new[0][at], new[1][at], new[2][at]] = change(colour);
                    }
                    for (plane, new) in [red, green, blue].into_iter().zip(&new) {
                        plane.copy_from_slice(&new[..count]);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn split(interleaved: &[u8], red: &mut [u8], green: &mut [u8], blue: &mut [u8]) {
    for (((red, green), blue), pixel) in
        red.iter_mut().zip(green).zip(blue).zip(interleaved.as_chunks::<3>().0)
    {
        (*red, *green, *blue) = (pixel[0], pixel[1], pixel[2]);
    }
}

#[inline(always)]
fn interleave(red: &[u8], green: &[u8], blue: &[u8], interleaved: &mut [u8]) {
    for (((red, green), blue), pixel) in
        red.iter().zip(green).zip(blue).zip(interleaved.as_chunks_mut::<3>().0)
    {
        (pixel[0], pixel[1], pixel[2]) = (*red, *green, *blue);
    }
}

#[inline(always)]
pub(crate) fn map_levels(levels: &mut [u8], change: impl Fn(u8) -> u8) {
    vectorised(
        #[inline(always)]
        || levels.iter_mut().for_each(|level| *level = change(*level)),
    );
}
