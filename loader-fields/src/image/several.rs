//! All of a sample's images whose extensions match a pattern.

use globset::{Glob, GlobSet};
use loader_base::{Result, ensure};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output, Takes};
use serde::Deserialize;

use super::geometry::view_key;
use super::{Image, Scratch, decode, is_image};

#[derive(Deserialize)]
pub struct Images {
    /// The extensions to take. With `None`, every image extension matches.
    patterns: Option<Patterns>,
    image: Image,
}

#[derive(Deserialize)]
#[serde(try_from = "Vec<String>")]
struct Patterns(GlobSet);

impl TryFrom<Vec<String>> for Patterns {
    type Error = globset::Error;

    fn try_from(patterns: Vec<String>) -> Result<Self, Self::Error> {
        let globs: Result<Vec<_>, _> = patterns.iter().map(|pattern| Glob::new(pattern)).collect();
        GlobSet::new(globs?).map(Self)
    }
}

impl Images {
    /// Adds each image to `out`, and gives their types.
    fn write_each(&self, input: Input<'_>, bucket: usize, out: &mut Vec<u8>) -> Result<Vec<ArrayType>> {
        let Scratch { decoded, output, .. } = input.per_thread.get();
        let geometry = self.image.framing.geometry_in(bucket);
        let mut write = |key, data| {
            let choose = &mut |width, height| geometry.view(width, height, key);
            let (pixels, view) = decode::decode(data, &self.image, choose, decoded)?;
            let (array, start) = (self.image.array(view.x.window, view.y.window), out.len());
            out.resize(start + array.bytes(), 0);
            self.image.write(&pixels, &view, key, output, &mut out[start..]).map(|()| array)
        };
        let each = input.several.iter().enumerate().map(|(number, (extension, data))| {
            write(view_key(input.key, number), data).map_err(|error: loader_base::Error| error.at(extension))
        });
        each.collect()
    }
}

impl Codec for Images {
    /// Describes the output. With no size, a row is its images end to end, then the height and width of each, and then
    /// their count. Those numbers take four bytes each.
    fn output(&self) -> Output {
        if self.image.framing.geometry.size.is_some() { Output::Concatenated } else { Output::Bytes }
    }

    fn cost(&self) -> Cost {
        self.image.cost()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let mut bytes = Vec::new();
        let arrays = self.write_each(input, cell.bucket, &mut bytes)?;
        if let Some([height, width]) = self.image.framing.geometry_in(cell.bucket).size {
            cell.reserve_array(self.image.array(width, height).stacked(arrays.len()))?
                .copy_from_slice(&bytes);
            return Ok(Outcome::Written);
        }
        let sides = arrays.iter().flat_map(|array| &array.shape[..2]).copied();
        bytes.extend(sides.chain([arrays.len()]).flat_map(|number| (number as u32).to_le_bytes()));
        cell.write(&bytes).map(|()| Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.image.framing.views.is_none() && !self.image.cache,
            Usage,
            "Images has no views, and no cache"
        );
        self.image.check()
    }

    fn needs(&self) -> Needs {
        let patterns = self.patterns.as_ref().map(|patterns| patterns.0.clone());
        let matches =
            move |extension: &str| patterns.as_ref().map_or(is_image(extension), |it| it.is_match(extension));
        Needs { takes: Takes::Several(Box::new(matches)), ..Needs::default() }
    }
}
