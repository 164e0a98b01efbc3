//! Crops, sizes and flips, with torchvision's arithmetic. Golden tests pin the draws.

use loader_base::random::{Generator, Key};
use loader_base::{Result, ensure};
use loader_core::rows::vision::NativeResolution;
use serde::Deserialize;

use super::MAX_PIXELS;

/// The values that extend a field's random key, so that other draws do not change those of its crop. The place of
/// a video's clip takes 0.
#[derive(Clone, Copy)]
pub enum Draws {
    VerticalFlip = 1,
    Views = 2,
    Augmentations = 3,
}

/// Returns the random key of a view. The first view draws as a field with no views does.
pub(crate) fn view_key(key: Key, view: usize) -> Key {
    if view == 0 { key } else { key.with(Draws::Views as u64).with(view as u64) }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Crop {
    RandomResized,
    Center,
    Random,
    /// Spaces the views evenly from one end of the longer side to the other.
    Spread,
    /// Scales the image until it covers the size, and keeps the middle.
    Cover,
    /// Scales it until it just fits, and puts it in the middle.
    Pad,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
pub enum Resize {
    ShorterSide(u32),
    /// Height and width.
    Exact([u32; 2]),
    Native(NativeResolution),
}

#[derive(Clone, Copy, Deserialize)]
pub struct Geometry {
    /// Height and width.
    pub size: Option<[u32; 2]>,
    pub crop: Option<Crop>,
    pub resize: Option<Resize>,
    pub scale: [f64; 2],
    pub ratio: [f64; 2],
    pub hflip: f64,
    #[serde(default)]
    pub vflip: f64,
    /// The range of a further random factor on the scale that covers or fits. The image is then placed at random.
    #[serde(default)]
    pub zoom: Option<[f64; 2]>,
}

/// One direction of a view: a stretch of the image is scaled, and a window of that is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub start: u32,
    pub length: u32,
    pub scaled: u32,
    /// Where the window starts. Outside `0..scaled` it holds zeros.
    pub offset: i64,
    pub window: u32,
}

/// The crop, the scale and the flips that are applied to one image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub x: Axis,
    pub y: Axis,
    pub flip: bool,
    pub vflip: bool,
}

impl Axis {
    fn whole(start: u32, length: u32, scaled: u32) -> Self {
        Self { start, length, scaled, offset: 0, window: scaled }
    }

    /// Returns the part of `0..scaled` that is in the window.
    pub(crate) fn visible(&self) -> std::ops::Range<u32> {
        self.offset.max(0) as u32..(self.offset + i64::from(self.window)).min(self.scaled.into()) as u32
    }

    pub fn margin(&self) -> usize {
        (-self.offset).max(0) as usize
    }

    /// Returns the visible part of this axis, without padding.
    pub(crate) fn unpadded(self) -> Self {
        Self { offset: self.visible().start.into(), window: self.visible().len() as u32, ..self }
    }

    /// Returns the factor and the shift that take a place in the image to a place in the window.
    fn mapping(self, is_flipped: bool) -> [f64; 2] {
        let shift = -f64::from(self.start) / self.step() - self.offset as f64;
        if is_flipped {
            [-1.0 / self.step(), f64::from(self.window) - shift]
        } else {
            [1.0 / self.step(), shift]
        }
    }

    pub fn step(&self) -> f64 {
        f64::from(self.length) / f64::from(self.scaled)
    }

    /// Returns the pixels that a filter of this radius reads, of an image that is held at this zoom.
    fn needed(&self, radius: f64, zoom: f64) -> std::ops::Range<u32> {
        let reach = if self.length == self.scaled && zoom == 1.0 {
            0.0
        } else {
            radius * (self.step() * zoom).max(1.0) + 1.0
        };
        let (visible, all) = (self.visible(), self.edge(0, zoom)..self.edge(self.scaled, zoom));
        let first = (self.edge(visible.start, zoom) - reach).max(all.start) as u32;
        first..(((self.edge(visible.end, zoom) + reach).min(all.end) - 1e-7).ceil() as u32).max(first + 1)
    }

    /// Returns where the edge before a scaled pixel lies, in an image that is held at this zoom.
    pub fn edge(&self, scaled: u32, zoom: f64) -> f64 {
        (f64::from(self.start) + f64::from(scaled) * f64::from(self.length) / f64::from(self.scaled)) * zoom
    }
}

impl View {
    /// Returns a view of these columns and rows, with one output pixel for every `step`.
    pub(crate) fn of_area(area: [std::ops::Range<u32>; 2], step: f64) -> Self {
        let axis = |it: std::ops::Range<u32>| {
            Axis::whole(it.start, it.len() as u32, (it.len() as f64 / step).ceil() as u32)
        };
        let [x, y] = area.map(axis);
        Self { x, y, flip: false, vflip: false }
    }

    /// Moves a centred view along the direction that has more room. `place` is 0 at one end, and 1 at the other.
    pub(crate) fn moved_to(mut self, place: f64) -> Self {
        let spare = |axis: &Axis| i64::from(axis.scaled) - i64::from(axis.window);
        let axis = if spare(&self.x) >= spare(&self.y) { &mut self.x } else { &mut self.y };
        if spare(axis) > 0 {
            axis.offset = (place * spare(axis) as f64).round_ties_even() as i64;
        }
        self
    }

    pub(crate) fn is_padded(&self) -> bool {
        [self.x, self.y].iter().any(|axis| axis.unpadded() != *axis)
    }

    /// Returns the factor and the shift from the image's pixels to the output's, for x and for y.
    pub fn mapping(&self) -> [[f64; 2]; 2] {
        [self.x.mapping(self.flip), self.y.mapping(self.vflip)]
    }

    /// Returns the columns and the rows that a filter reads.
    pub fn needed(&self, radius: f64, zoom: [f64; 2]) -> [std::ops::Range<u32>; 2] {
        [self.x.needed(radius, zoom[0]), self.y.needed(radius, zoom[1])]
    }
}

/// Returns the size in the image's proportions that just covers these sides or just fits them, times a zoom.
fn scaled_to(crop: Crop, [height, width]: [u32; 2], [rows, columns]: [u32; 2], zoom: f64) -> [u32; 2] {
    let (down, across) = (f64::from(rows) / f64::from(height), f64::from(columns) / f64::from(width));
    let scale = zoom * if crop == Crop::Cover { down.max(across) } else { down.min(across) };
    [height, width].map(|side| ((f64::from(side) * scale).round() as u32).max(1))
}

impl Geometry {
    pub fn check(&self) -> Result<()> {
        let resize = self.resize.map(|resize| match resize {
            Resize::ShorterSide(side) => [side, side],
            Resize::Exact(sides) => sides,
            Resize::Native(native) => [native.multiple_of; 2],
        });
        for [height, width] in [self.size, resize].into_iter().flatten() {
            let pixels = u64::from(height) * u64::from(width);
            ensure!(
                (1..=MAX_PIXELS).contains(&pixels),
                Usage,
                "a size must have between 1 and {MAX_PIXELS} pixels, not {height} by {width}"
            );
        }
        ensure!(self.crop.is_none() || self.size.is_some(), Usage, "crop needs a size");
        let resizes = matches!(
            (self.crop, self.size),
            (Some(Crop::Center | Crop::Random | Crop::Spread), _) | (None, None)
        );
        ensure!(
            resizes || self.resize.is_none(),
            Usage,
            "with a size, resize needs crop=\"center\", \"random\" or \"spread\""
        );
        for (name, [low, high]) in
            [("scale", self.scale), ("ratio", self.ratio), ("zoom", self.zoom.unwrap_or([1.0; 2]))]
        {
            ensure!(
                0.0 < low && low <= high && high.is_finite(),
                Usage,
                "{name} must be (low, high) with 0 < low <= high"
            );
        }
        for (name, chance) in [("hflip", self.hflip), ("vflip", self.vflip)] {
            ensure!((0.0..=1.0).contains(&chance), Usage, "{name} is a probability, from 0 to 1");
        }
        let is_scaled = matches!(self.crop, Some(Crop::Cover | Crop::Pad));
        ensure!(is_scaled || self.zoom.is_none(), Usage, "zoom needs crop=\"pad\" or \"cover\"");
        Ok(())
    }

    /// Returns whether an image is scaled to its size, and not just cut to it, if there is no `resize`.
    pub(crate) fn scales(&self) -> bool {
        !matches!(self.crop, Some(Crop::Center | Crop::Random | Crop::Spread))
    }

    pub fn view(&self, width: u32, height: u32, key: Key) -> Result<View> {
        let mut random = key.generator();
        let flip = random.uniform(0.0, 1.0) < self.hflip;
        let [scaled_height, scaled_width] = match (self.resize, self.crop, self.size) {
            (Some(Resize::ShorterSide(side)), ..) => {
                let scale = |other: u32| {
                    (u64::from(side) * u64::from(other) / u64::from(width.min(height))).min(u32::MAX.into())
                        as u32
                };
                [scale(height), scale(width)]
            }
            (Some(Resize::Native(native)), ..) => native.resized([height, width]),
            (_, Some(crop @ (Crop::Cover | Crop::Pad)), Some(sides)) => {
                let zoom = self.zoom.map_or(1.0, |[low, high]| random.uniform(low, high));
                scaled_to(crop, [height, width], sides, zoom)
            }
            (Some(Resize::Exact(sides)), ..) | (_, None | Some(Crop::RandomResized), Some(sides)) => sides,
            _ => [height, width],
        };
        let (mut x, mut y) = (Axis::whole(0, width, scaled_width), Axis::whole(0, height, scaled_height));
        match (self.crop, self.size) {
            (Some(Crop::RandomResized), _) => {
                [(x.start, x.length), (y.start, y.length)] = self.random_box(width, height, &mut random)
            }
            (Some(crop), Some([rows, columns])) => {
                let fits = crop != Crop::Random || (rows <= y.scaled && columns <= x.scaled);
                let advice = if self.resize.is_some() {
                    "make resize at least as large as size"
                } else {
                    "give resize="
                };
                ensure!(
                    fits,
                    Sample,
                    "at {} by {} pixels it is smaller than the crop; {advice}",
                    y.scaled,
                    x.scaled
                );
                for (axis, window) in [(&mut y, rows), (&mut x, columns)] {
                    let spare = i64::from(axis.scaled) - i64::from(window);
                    axis.window = window;
                    axis.offset = match crop {
                        Crop::Random => random.below(spare as u64 + 1) as i64,
                        _ if self.zoom.is_some() => {
                            spare.signum() * random.below(spare.unsigned_abs() + 1) as i64
                        }
                        _ if spare < 0 => spare / 2,
                        _ => (spare as f64 / 2.0).round_ties_even() as i64,
                    };
                }
            }
            _ => ensure!(
                u64::from(x.window) * u64::from(y.window) <= MAX_PIXELS,
                Sample,
                "resized, it is over the limit of {MAX_PIXELS} pixels"
            ),
        }
        let vflip = key.with(Draws::VerticalFlip as u64).generator().uniform(0.0, 1.0) < self.vflip;
        Ok(View { x, y, flip, vflip })
    }

    /// Returns the start and length across and down. libm gives the same results on every platform.
    fn random_box(&self, width: u32, height: u32, random: &mut Generator) -> [(u32, u32); 2] {
        let (across, down) = (f64::from(width), f64::from(height));
        for _ in 0..10 {
            let area = across * down * random.uniform(self.scale[0], self.scale[1]);
            let ratio = libm::exp(random.uniform(libm::log(self.ratio[0]), libm::log(self.ratio[1])));
            let [w, h] = [area * ratio, area / ratio].map(|square| square.sqrt().round_ties_even() as u32);
            if (1..=width).contains(&w) && (1..=height).contains(&h) {
                let top = random.below(u64::from(height - h) + 1) as u32;
                return [(random.below(u64::from(width - w) + 1) as u32, w), (top, h)];
            }
        }
        let w = ((down * self.ratio[1]).round_ties_even() as u32).clamp(1, width);
        let h = ((across / self.ratio[0]).round_ties_even() as u32).clamp(1, height);
        [((width - w) / 2, w), ((height - h) / 2, h)]
    }
}
