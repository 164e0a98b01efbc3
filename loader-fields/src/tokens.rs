//! The fields of a row of tokens: the tokens themselves, their positions, labels and boundaries.

use loader_base::{Result, cpu, ensure, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Joining, Outcome, Output};
use loader_core::plan::Labelling;
use loader_format::token_row::{Segment, TokenRow, element_size};
use loader_format::{Dtype, Scalar};
use serde::Deserialize;

/// The label that torch's cross-entropy leaves out.
const IGNORED: i64 = -100;
const WIDEN_NS_PER_BYTE: f64 = 0.25;
type Int64 = [u8; size_of::<i64>()];

#[derive(Clone, Copy, Deserialize)]
pub struct RowShape {
    length: usize,
    /// Whether the rows of a batch are joined into one, without padding.
    flat: bool,
}

#[derive(Deserialize)]
pub struct Tokens {
    shape: RowShape,
    array: String,
    dtype: Dtype,
    /// As text, so that it may be NaN.
    pad: String,
}

#[derive(Deserialize)]
pub struct Positions {
    shape: RowShape,
}

#[derive(Deserialize)]
pub struct Labels {
    shape: RowShape,
    array: String,
    mask: Option<String>,
    shift: bool,
}

#[derive(Deserialize)]
pub struct Boundaries {
    shape: RowShape,
    joining: Joining,
}

impl RowShape {
    fn output(self, dtype: Dtype) -> Output {
        match self.flat {
            true => Output::Joined(Joining::Flat),
            false => Output::Fixed(ArrayType { dtype, shape: vec![self.length] }),
        }
    }

    /// A cell's bytes for the row's tokens, and those for its padding.
    fn reserve<'a>(
        self,
        row: TokenRow<'_>,
        dtype: Dtype,
        cell: &'a mut Cell<'_>,
    ) -> Result<[&'a mut [u8]; 2]> {
        let out = match self.flat {
            true => cell.reserve_array(ArrayType { dtype, shape: vec![row.tokens()] })?,
            false => cell.reserve(self.length * dtype.size())?,
        };
        Ok(out.split_at_mut(row.tokens() * dtype.size()).into())
    }

    /// The lengths of the row's documents. Its padding counts as another, so that nothing attends to it.
    fn lengths(self, row: TokenRow<'_>) -> impl Iterator<Item = usize> {
        let padding = Some(self.length - row.tokens()).filter(|&padding| padding > 0 && !self.flat);
        row.lengths().chain(padding)
    }
}

fn cost() -> Cost {
    Cost { ns_per_stored_byte: WIDEN_NS_PER_BYTE, expands: true, ..Cost::default() }
}

/// Writes one array of the row as `dtype`.
fn convert(row: TokenRow<'_>, array: &str, dtype: Dtype, mut out: &mut [u8]) -> Result<()> {
    let segments = row.array(array).ok_or_else(|| error!(Data, "its samples have no {array}"))?;
    for Segment { code, length, elements } in segments {
        let stored = match &code {
            b"u2" => Some(Dtype::Uint16),
            b"u4" => Some(Dtype::Uint32),
            other => str::from_utf8(other).ok().and_then(Dtype::from_code),
        };
        let stored = stored.ok_or_else(|| error!(Internal, "a row has the type {code:?}"))?;
        let part = out.split_off_mut(..length * dtype.size()).expect("there is room for the row");
        stored.convert(elements, dtype, part)?;
    }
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
        let row = TokenRow::new(input.data);
        let [tokens, padding] = self.shape.reserve(row, self.dtype, cell)?;
        convert(row, &self.array, self.dtype, tokens)?;
        if !padding.is_empty() {
            self.dtype.fill(Scalar::parse(&self.pad).expect("it was checked"), padding)?;
        }
        Ok(Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        self.dtype.check(&self.pad).map_err(|error| error.at("pad"))
    }

    fn token_arrays(&self) -> Vec<&str> {
        vec![&self.array]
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
        let row = TokenRow::new(input.data);
        let [tokens, padding] = self.shape.reserve(row, Dtype::Int64, cell)?;
        let mut rest = tokens.as_chunks_mut().0;
        for length in row.lengths() {
            count_up(rest.split_off_mut(..length).expect("there is room for the row"));
        }
        count_up(padding.as_chunks_mut().0);
        Ok(Outcome::Written)
    }
}

/// Labels that are given as a mask would keep every token, since -100 is not 0.
fn check_mask(mask: Segment<'_>) -> Result<()> {
    let size = element_size(mask.code);
    let is_signed = matches!(mask.code[0], b'i' | b'f');
    let is_negative = |value: &[u8]| value[size - 1].cast_signed() < 0;
    ensure!(
        !is_signed || !mask.elements.chunks_exact(size).any(is_negative),
        Data,
        "the mask holds a negative number; store 1 for each token to learn and 0 for the others, as by labels != -100"
    );
    Ok(())
}

/// Ignores the labels where a segment of the mask is 0.
fn apply_mask(mask: Segment<'_>, labels: &mut [Int64]) {
    let keep_if =
        |label: &mut Int64, is_kept: bool| *label = if is_kept { *label } else { IGNORED.to_le_bytes() };
    match element_size(mask.code) {
        1 => labels.iter_mut().zip(mask.elements).for_each(|(label, &value)| keep_if(label, value != 0)),
        size => {
            for (label, value) in labels.iter_mut().zip(mask.elements.chunks_exact(size)) {
                keep_if(label, value.iter().any(|&byte| byte != 0));
            }
        }
    }
}

impl Codec for Labels {
    fn output(&self) -> Output {
        self.shape.output(Dtype::Int64)
    }

    fn cost(&self) -> Cost {
        cost()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let row = TokenRow::new(input.data);
        let [tokens, padding] = self.shape.reserve(row, Dtype::Int64, cell)?;
        padding.as_chunks_mut().0.fill(IGNORED.to_le_bytes());
        // A repeated row is learnt in its own turn.
        if input.is_padding {
            tokens.as_chunks_mut().0.fill(IGNORED.to_le_bytes());
            return Ok(Outcome::Written);
        }
        convert(row, &self.array, Dtype::Int64, tokens)?;

        let mut masks = self.mask.as_ref().and_then(|mask| row.array(mask));
        let mut rest = tokens.as_chunks_mut().0;
        for length in row.lengths() {
            let labels = rest.split_off_mut(..length).expect("there is room for the row");
            if let Some(mask) = masks.as_mut().and_then(Iterator::next) {
                check_mask(mask)?;
                apply_mask(mask, labels);
            }
            // Nothing in the row comes before a document's first token, so nothing can predict it.
            labels[0] = IGNORED.to_le_bytes();
            if self.shift {
                labels.rotate_left(1);
            }
        }
        Ok(Outcome::Written)
    }

    fn token_arrays(&self) -> Vec<&str> {
        std::iter::once(&self.array).chain(&self.mask).map(String::as_str).collect()
    }

    fn labelling(&self) -> Option<Labelling> {
        Some(Labelling { mask: self.mask.clone() })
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
        let row = TokenRow::new(input.data);
        let shape = vec![self.shape.lengths(row).count()];
        let out = cell.reserve_array(ArrayType { dtype: Dtype::Int32, shape })?;
        for (out, length) in out.as_chunks_mut().0.iter_mut().zip(self.shape.lengths(row)) {
            *out = (length as i32).to_le_bytes();
        }
        Ok(Outcome::Written)
    }
}
