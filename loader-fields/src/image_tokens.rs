//! The fields that say where the images are in a row of chats.

use loader_base::Result;
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Joining, Needs, Outcome, Output};
use loader_format::Dtype;
use serde::Deserialize;

use crate::tokens::{TokenLayout, cost, takes};

/// Gives 1 for each token of an image, and 0 for the others.
#[derive(Deserialize)]
pub struct TokenTypes {
    shape: TokenLayout,
}

/// Gives each image's frames, rows and columns of patches.
#[derive(Deserialize)]
pub struct ImageGrids {
    /// A token stands for a square of this many patches on each side.
    merge: u32,
}

/// Gives four positions for each token: that in its chat, and then the time, row and column of multimodal RoPE.
#[derive(Deserialize)]
pub struct MultimodalPositions {
    shape: TokenLayout,
}

impl Codec for TokenTypes {
    fn output(&self) -> Output {
        self.shape.output(Dtype::Int64)
    }

    fn cost(&self) -> Cost {
        cost()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let [tokens, padding] = self.shape.reserve(input.view, Dtype::Int64, cell)?;
        padding.fill(0);
        tokens.fill(0);
        for image in &input.images.all {
            tokens.as_chunks_mut().0[image.tokens.clone()].fill(1i64.to_le_bytes());
        }
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        takes([])
    }
}

impl Codec for ImageGrids {
    fn output(&self) -> Output {
        Output::Joined(Joining::FirstAxis)
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let images = &input.images.all;
        let out = cell.reserve_array(ArrayType { dtype: Dtype::Int64, shape: vec![images.len(), 3] })?;
        let sides =
            images.iter().flat_map(|image| [1, image.grid[1] * self.merge, image.grid[0] * self.merge]);
        out.as_chunks_mut()
            .0
            .iter_mut()
            .zip(sides)
            .for_each(|(out, side)| *out = i64::from(side).to_le_bytes());
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        takes([])
    }
}

impl Codec for MultimodalPositions {
    /// The tokens of all rows are joined, and the caller divides them again.
    fn output(&self) -> Output {
        Output::Joined(Joining::FirstAxis)
    }

    fn cost(&self) -> Cost {
        cost()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let shape = vec![self.shape.lengths(input.view).sum(), 4];
        let out = cell.reserve_array(ArrayType { dtype: Dtype::Int64, shape })?;
        let out = out.as_chunks_mut::<8>().0.as_chunks_mut::<4>().0;
        let (mut images, mut start) = (input.images.all.iter().peekable(), 0);
        for length in self.shape.lengths(input.view) {
            let (mut at, mut position) = (start, 0);
            while at < start + length {
                // A token of text counts as an image of one token.
                let image = images.next_if(|image| image.tokens.start == at);
                let [columns, rows] = image.map_or([1, 1], |image| image.grid.map(|side| side as usize));
                for number in 0..columns * rows {
                    let places =
                        [at - start, position, position + number / columns, position + number % columns];
                    out[at] = places.map(|place| (place as i64).to_le_bytes());
                    at += 1;
                }
                position += columns.max(rows);
            }
            start += length;
        }
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        takes([])
    }
}
