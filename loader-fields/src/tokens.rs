//! The fields of a row of tokens: the tokens themselves, their positions, labels and boundaries.

use loader_base::{Result, cpu, ensure};
use loader_core::codec::{
    ArrayType, Cell, Codec, Cost, Input, Joining, Labelling, Needs, Outcome, Output, Takes,
};
use loader_core::fetch::RowView;
use loader_format::{Dtype, Scalar};
use serde::Deserialize;

/// The label that torch's cross-entropy leaves out.
const IGNORED: i64 = -100;
const WIDEN_NS_PER_BYTE: f64 = 0.25;
type Int64 = [u8; size_of::<i64>()];

#[derive(Clone, Copy, Deserialize)]
pub struct TokenLayout {
    length: usize,
    /// Whether the rows of a batch are joined into one, without padding.
    flat: bool,
    /// Each document is padded to a multiple of this many places.
    multiple_of: usize,
}

#[derive(Deserialize)]
pub struct Tokens {
    shape: TokenLayout,
    array: String,
    dtype: Dtype,
    /// The value of padding. It is text so that it may be NaN.
    pad: String,
}

#[derive(Deserialize)]
pub struct Positions {
    shape: TokenLayout,
}

#[derive(Deserialize)]
pub struct Labels {
    shape: TokenLayout,
    array: String,
    mask: Option<String>,
    shift: bool,
}

#[derive(Deserialize)]
pub struct Boundaries {
    shape: TokenLayout,
    joining: Joining,
}

impl TokenLayout {
    pub fn output(self, dtype: Dtype) -> Output {
        match self.flat {
            true => Output::Joined(Joining::Flat),
            false => Output::Fixed(ArrayType { dtype, shape: vec![self.length] }),
        }
    }

    /// Returns a cell's bytes for the whole row.
    fn room<'a>(self, row: &RowView<'_>, dtype: Dtype, cell: &'a mut Cell<'_>) -> Result<&'a mut [u8]> {
        match self.flat {
            true => cell.reserve_array(ArrayType { dtype, shape: vec![self.lengths(row).sum()] }),
            false => cell.reserve(self.length * dtype.size()),
        }
    }

    /// Returns a cell's bytes for the row's tokens, and those for its padding. Its documents must have no padding.
    pub fn reserve<'a>(
        self,
        row: &RowView<'_>,
        dtype: Dtype,
        cell: &'a mut Cell<'_>,
    ) -> Result<[&'a mut [u8]; 2]> {
        Ok(self.room(row, dtype, cell)?.split_at_mut(row.tokens() * dtype.size()).into())
    }

    /// Moves the documents, which lie one after another at the start of `out`, to their places, and pads the rest.
    fn spread(self, row: &RowView<'_>, dtype: Dtype, out: &mut [u8], pad: impl Fn() -> Scalar) -> Result<()> {
        let fill = |gap: &mut [u8]| if gap.is_empty() { Ok(()) } else { dtype.fill(pad(), gap) };
        let (mut from, mut end) = (row.tokens() * dtype.size(), out.len());
        if self.multiple_of > 1 {
            let mut to = self.padded_lengths(row).sum::<usize>() * dtype.size();
            for (length, padded) in segment_lengths(row).rev().zip(self.padded_lengths(row).rev()) {
                let bytes = length * dtype.size();
                (from, to) = (from - bytes, to - padded * dtype.size());
                out.copy_within(from..from + bytes, to);
                fill(&mut out[to + bytes..std::mem::replace(&mut end, to)])?;
            }
        }
        fill(&mut out[from..end])
    }

    fn padded_lengths(self, row: &RowView<'_>) -> impl DoubleEndedIterator<Item = usize> {
        segment_lengths(row).map(move |length| length.next_multiple_of(self.multiple_of))
    }

    /// Returns the places that each document takes. The row's padding counts as another, so that nothing attends to it.
    pub fn lengths(self, row: &RowView<'_>) -> impl Iterator<Item = usize> {
        let padding = self.length - self.padded_lengths(row).sum::<usize>();
        self.padded_lengths(row).chain(Some(padding).filter(|&padding| padding > 0 && !self.flat))
    }
}

fn segment_lengths(row: &RowView<'_>) -> impl DoubleEndedIterator<Item = usize> {
    row.segments.iter().map(|&length| length as usize)
}

/// Returns the needs of a field that reads these arrays.
pub fn takes<'a>(arrays: impl IntoIterator<Item = &'a String>) -> Needs {
    Needs { takes: Takes::Arrays(arrays.into_iter().cloned().collect()), ..Needs::default() }
}

pub fn cost() -> Cost {
    Cost { ns_per_stored_byte: WIDEN_NS_PER_BYTE, expands: true, ..Cost::default() }
}

/// Writes one array of the row as `dtype`.
fn convert(row: &RowView<'_>, array: &str, dtype: Dtype, mut out: &mut [u8]) -> Result<()> {
    for (stored, elements) in row.array(array) {
        let part = out.split_off_mut(..elements.len() / stored.size() * dtype.size());
        stored.convert(elements, dtype, part.expect("there is room for the row"))?;
    }
    ensure!(out.is_empty(), Data, "its samples have no {array}");
    Ok(())
}

impl Codec for Tokens {
    fn output(&self) -> Output {
        self.shape.output(self.dtype)
    }

    fn cost(&self) -> Cost {
        cost()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let row = input.view;
        let out = self.shape.room(row, self.dtype, cell)?;
        convert(row, &self.array, self.dtype, &mut out[..row.tokens() * self.dtype.size()])?;
        self.shape.spread(row, self.dtype, out, || Scalar::parse(&self.pad).expect("it was checked"))?;
        Ok(Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        self.dtype.check(&self.pad).map_err(|error| error.at("pad"))
    }

    fn needs(&self) -> Needs {
        takes([&self.array])
    }
}

impl Codec for Positions {
    fn output(&self) -> Output {
        self.shape.output(Dtype::Int64)
    }

    fn cost(&self) -> Cost {
        cost()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let count_up = |out: &mut [Int64]| {
            let places = out.iter_mut().enumerate();
            cpu::vectorised(|| places.for_each(|(position, out)| *out = (position as i64).to_le_bytes()));
        };
        let row = input.view;
        let mut rest = self.shape.room(row, Dtype::Int64, cell)?.as_chunks_mut().0;
        for length in self.shape.lengths(row) {
            count_up(rest.split_off_mut(..length).expect("there is room for the row"));
        }
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        takes([])
    }
}

/// Ignores the labels where these elements of a mask are 0.
fn apply_mask(dtype: Dtype, mask: &[u8], labels: &mut [Int64]) -> Result<()> {
    let size = dtype.size();
    // Labels that are given as a mask would keep every token, since -100 is not 0.
    let is_negative = |value: &[u8]| value[size - 1].cast_signed() < 0;
    ensure!(
        !dtype.code().starts_with(['i', 'f']) || !mask.chunks_exact(size).any(is_negative),
        Data,
        "the mask holds a negative number; store 1 for each token to learn and 0 for the others, as by labels != -100"
    );
    let keep_if =
        |label: &mut Int64, is_kept: bool| *label = if is_kept { *label } else { IGNORED.to_le_bytes() };
    if size == 1 {
        labels.iter_mut().zip(mask).for_each(|(label, &value)| keep_if(label, value != 0));
    } else {
        for (label, value) in labels.iter_mut().zip(mask.chunks_exact(size)) {
            keep_if(label, value.iter().any(|&byte| byte != 0));
        }
    }
    Ok(())
}

impl Codec for Labels {
    fn output(&self) -> Output {
        self.shape.output(Dtype::Int64)
    }

    fn cost(&self) -> Cost {
        cost()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let row = input.view;
        let out = self.shape.room(row, Dtype::Int64, cell)?;
        // A repeated row is learnt in its own turn.
        if input.row.pad {
            out.as_chunks_mut().0.fill(IGNORED.to_le_bytes());
            return Ok(Outcome::Written);
        }
        let tokens = &mut out[..row.tokens() * size_of::<Int64>()];
        convert(row, &self.array, Dtype::Int64, tokens)?;

        let mut rest = tokens.as_chunks_mut().0;
        for (dtype, mask) in self.mask.iter().flat_map(|mask| row.array(mask)) {
            apply_mask(
                dtype,
                mask,
                rest.split_off_mut(..mask.len() / dtype.size()).expect("there is room for the row"),
            )?;
        }

        for image in &input.images.all {
            tokens.as_chunks_mut().0[image.tokens.clone()].fill(IGNORED.to_le_bytes());
        }

        let mut rest = tokens.as_chunks_mut().0;
        for length in segment_lengths(row) {
            let labels = rest.split_off_mut(..length).expect("there is room for the row");
            // Nothing in the row comes before a document's first token, so nothing can predict it.
            labels[0] = IGNORED.to_le_bytes();
            if self.shift {
                labels.rotate_left(1);
            }
        }
        self.shape.spread(row, Dtype::Int64, out, || Scalar::Int(IGNORED.into()))?;
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        let labelling = Some(Labelling { mask: self.mask.clone() });
        Needs { labelling, ..takes(std::iter::once(&self.array).chain(&self.mask)) }
    }
}

impl Codec for Boundaries {
    fn output(&self) -> Output {
        Output::Joined(self.joining)
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let row = input.view;
        let shape = vec![self.shape.lengths(row).count()];
        let out = cell.reserve_array(ArrayType { dtype: Dtype::Int32, shape })?;
        for (out, length) in out.as_chunks_mut().0.iter_mut().zip(self.shape.lengths(row)) {
            *out = (length as i32).to_le_bytes();
        }
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        takes([])
    }
}
