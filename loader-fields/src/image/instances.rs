//! Draws COCO's polygons and run lengths as one mask for each box that was kept.
//!
//! Masks are drawn at the output's size. A pixel belongs to an object if its centre does.

use std::ops::Range;

use loader_base::{Result, ensure, error, text};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Outcome, Output};
use loader_format::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::MAX_PIXELS;
use super::annotations::{Annotations, KeptBoxes, Scale, check_is_a_share, extent, image_of};
use super::framing::Framing;
use super::geometry::View;

const COST: Cost = Cost { fixed_ns: 100_000.0, ns_per_stored_byte: 20.0, expands: true };

#[derive(Deserialize)]
pub struct BoxMasks {
    /// The name of the field of boxes.
    name: String,
    framing: Framing,
    relative: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Segmentation {
    /// Each has x and y in turns.
    Polygons(Vec<Vec<f64>>),
    /// The size is the height and the width.
    Runs { size: [u32; 2], counts: Counts },
}

/// The lengths of runs down the columns. They are outside and inside the object in turns.
#[derive(Deserialize)]
#[serde(untagged)]
enum Counts {
    Plain(Vec<u64>),
    Compressed(String),
}

/// One object's mask, with the scales from the stored places to its pixels.
struct Canvas<'a> {
    pixels: &'a mut [u8],
    scales: [Scale; 2],
    /// The image's width and height in the stored numbers.
    extent: [f64; 2],
}

impl Counts {
    fn into_lengths(self) -> Option<Vec<u64>> {
        let text = match self {
            Self::Plain(lengths) => return Some(lengths),
            Self::Compressed(text) => text,
        };
        // A character holds five bits, the lowest first, and a sixth which says that more follow. A number is signed, and
        // from the fourth on it is the difference from the one two before.
        let (mut lengths, mut value, mut bits) = (Vec::<u64>::new(), 0i64, 0);
        for character in text.bytes() {
            let code = character.checked_sub(b'0').filter(|&code| code < 64 && bits < 55)?;
            (value, bits) = (value | i64::from(code & 31) << bits, bits + 5);
            if code & 32 == 0 {
                let earlier = if lengths.len() > 2 { lengths[lengths.len() - 2] } else { 0 };
                lengths.push(earlier.checked_add_signed(value << (64 - bits) >> (64 - bits))?);
                (value, bits) = (0, 0);
            }
        }
        (bits == 0).then_some(lengths)
    }
}

impl Canvas<'_> {
    /// Returns the pixels along an axis whose centres lie between two stored places, and inside the image.
    fn covered(&self, axis: usize, ends: [f64; 2]) -> Range<usize> {
        let scale = &self.scales[axis];
        let [one, other] = ends.map(|place| {
            let place = scale.apply(place.clamp(0.0, self.extent[axis]));
            // A centre that lies on an edge goes to the same side whether or not the image is flipped.
            let pixel = if scale.factor < 0.0 { (place + 0.5).floor() } else { (place - 0.5).ceil() };
            pixel.clamp(0.0, scale.window) as usize
        });
        one.min(other)..one.max(other)
    }

    fn fill(&mut self, columns: Range<usize>, rows: Range<usize>) {
        let width = self.scales[0].window as usize;
        for row in rows.take_while(|_| !columns.is_empty()) {
            self.pixels[row * width..][columns.clone()].fill(1);
        }
    }

    fn draw_polygon(&mut self, corners: &[[f64; 2]]) {
        // For each row of pixels, these are the places where an edge crosses its middle.
        let (mut crossings, down) = (Vec::new(), &self.scales[1]);
        for (&[x, y], &[next_x, next_y]) in corners.iter().zip(corners.iter().cycle().skip(1)) {
            for row in self.covered(1, [y, next_y]) {
                let along = ((row as f64 + 0.5 - down.shift) / down.factor - y) / (next_y - y);
                crossings.push((row, x + along * (next_x - x)));
            }
        }
        crossings.sort_unstable_by(|one, other| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)));
        for &[(row, start), (_, end)] in crossings.as_chunks().0 {
            self.fill(self.covered(0, [start, end]), row..row + 1);
        }
    }

    /// The extent must be the size that the runs cover.
    fn draw_runs(&mut self, lengths: &[u64]) {
        let (height, mut end) = (self.extent[1] as u64, 0);
        for &[outside, inside] in lengths.as_chunks().0 {
            let mut start = end + outside;
            end = start + inside;
            while start < end {
                let (column, row) = ((start / height) as f64, start % height);
                let count = (height - row).min(end - start);
                let rows = self.covered(1, [row as f64, (row + count) as f64]);
                self.fill(self.covered(0, [column, column + 1.0]), rows);
                start += count;
            }
        }
    }
}

impl BoxMasks {
    fn draw(
        &self,
        object: &Value,
        (view, size): (&View, [f64; 2]),
        stated_size: Option<[f64; 2]>,
        pixels: &mut [u8],
    ) -> Result<()> {
        ensure!(!object.is_null(), Sample, "one of its objects has no mask; give each a list of polygons");
        let shown = || text::excerpt(&object.to_string()).to_string();
        let scales = |extent| Scale::both(view, size, extent, false);
        let segmentation = Segmentation::deserialize(object).map_err(|_| {
            error!(Sample, "a mask is {}, and must be a list of polygons, or have size and counts", shown())
        })?;
        match segmentation {
            Segmentation::Polygons(polygons) => {
                let extent = extent(stated_size, size, self.relative)?;
                let mut canvas = Canvas { pixels, scales: scales(extent), extent };
                for polygon in polygons {
                    let (corners, []) = polygon.as_chunks() else {
                        return Err(error!(Sample, "a polygon in {} has an x without a y", shown()));
                    };
                    ensure!(
                        corners.len() != 1,
                        Sample,
                        "a polygon in {} is one point; each must be one flat list of x and y in turns",
                        shown()
                    );
                    if self.relative {
                        polygon.iter().copied().try_for_each(check_is_a_share)?;
                    }
                    canvas.draw_polygon(corners);
                }
            }
            Segmentation::Runs { size: [height, width], counts } => {
                let all = u64::from(height) * u64::from(width);
                let covers = |lengths: &Vec<u64>| {
                    lengths.iter().try_fold(0, |sum: u64, &length| sum.checked_add(length)) == Some(all)
                };
                let lengths =
                    counts.into_lengths().filter(|it| (1..=MAX_PIXELS).contains(&all) && covers(it));
                let lengths = lengths.ok_or_else(|| {
                    error!(
                        Sample,
                        "the counts of a mask are damaged, or do not add up to its size of {width}x{height}"
                    )
                })?;
                let extent = extent(Some([width, height].map(f64::from)), size, false)?;
                Canvas { pixels, scales: scales(extent), extent }.draw_runs(&lengths);
            }
        }
        Ok(())
    }
}

impl Codec for BoxMasks {
    fn output(&self) -> Output {
        Output::Arrays
    }

    fn cost(&self) -> Cost {
        COST
    }

    /// Decodes the masks. Their member may be missing, in which case `input.data` is empty.
    fn decode(&self, mut input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let found = if input.data.is_empty() { None } else { Annotations::read(&input)? };
        let (objects, stated_size) = match found {
            Some(Annotations { value: Value::Array(objects), stated_size, .. }) => (objects, stated_size),
            _ => (Vec::new(), None),
        };
        let (size, views) = image_of(&self.framing, &mut input, cell.bucket)?;
        let is_kept = input.per_sample.get::<KeptBoxes>().of(&self.name);
        ensure!(
            objects.len() == is_kept.len(),
            Sample,
            "there are {} masks for {} boxes; check that masks= names a path that the sample has",
            objects.len(),
            is_kept.len()
        );
        let kept = || objects.iter().zip(is_kept).filter_map(|(object, keep)| keep.then_some(object));
        let [width, height] = [views[0].x.window, views[0].y.window].map(|side| side as usize);
        let out = cell
            .reserve_array(ArrayType { dtype: Dtype::Uint8, shape: vec![kept().count(), height, width] })?;
        out.fill(0);
        for (object, pixels) in kept().zip(out.chunks_exact_mut(width * height)) {
            self.draw(object, (&views[0], size), stated_size, pixels)?;
        }
        Ok(Outcome::Written)
    }
}
