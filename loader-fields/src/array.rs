//! `.npy` members and bare elements, converted and cut to length.

use std::ops::Range;

use loader_base::random::Key;
use loader_base::{Result, ensure, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Outcome, Output};
use loader_format::{Dtype, Scalar};
use serde::Deserialize;

use super::npy::{self, Elements};

const HEADER_NS: f64 = 300.0;
const CONVERT_NS_PER_BYTE: f64 = 1.0;
const MAX_LENGTH: usize = 1 << 32;
const SHAPE_ADVICE: &str = "give pad= if only the first axis differs, or a collate_fn";

#[derive(Deserialize)]
pub struct Array {
    dtype: Option<Dtype>,
    raw_dtype: Option<Dtype>,
    /// The length of the first axis.
    length: Option<usize>,
    /// The padding value. It is text, so that it may be NaN.
    pad: Option<String>,
    truncate: Option<Truncate>,
}

/// Where the part that is kept begins.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Truncate {
    Start,
    Random,
}

fn read_bare(bytes: &[u8], dtype: Dtype) -> Result<Elements<'_>> {
    ensure!(
        !bytes.starts_with(loader_format::npy::MAGIC),
        Sample,
        "it is a .npy file, whose header is not data; leave out raw_dtype="
    );
    ensure!(
        bytes.len().is_multiple_of(dtype.size()),
        Sample,
        "its {} bytes are not a whole number of {dtype}",
        bytes.len()
    );
    Ok(Elements { array: ArrayType { dtype, shape: vec![bytes.len() / dtype.size()] }, data: bytes.into() })
}

impl Array {
    /// Returns what is kept of a first axis of `found` items.
    fn kept(&self, found: usize, key: Key) -> Result<Range<usize>> {
        let length = self.length.unwrap_or(found);
        if found <= length {
            ensure!(
                found == length || self.pad.is_some(),
                Sample,
                "its length is {found}, under length={length}; give pad= to fill the rest"
            );
            return Ok(0..found);
        }
        let truncate = self.truncate.ok_or_else(|| {
            error!(
                Sample,
                "its length is {found}, over length={length}; give truncate=\"start\" or \"random\""
            )
        })?;
        let start = match truncate {
            Truncate::Start => 0,
            Truncate::Random => key.generator().below((found - length + 1) as u64) as usize,
        };
        Ok(start..start + length)
    }
}

impl Codec for Array {
    fn output(&self) -> Output {
        match self.pad.as_deref().and_then(Scalar::parse) {
            Some(pad) => Output::Padded { pad, length: self.length, advice: SHAPE_ADVICE },
            None => Output::Stacked { advice: SHAPE_ADVICE },
        }
    }

    fn cost(&self) -> Cost {
        let ns_per_stored_byte = if self.dtype.is_some() { CONVERT_NS_PER_BYTE } else { 0.0 };
        Cost { fixed_ns: HEADER_NS, ns_per_stored_byte, expands: false }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Elements { array, data } = match self.raw_dtype {
            Some(dtype) => read_bare(input.data, dtype)?,
            None => npy::read(input.data)?,
        };
        let ArrayType { dtype: stored, mut shape } = array;
        let mut data = &data[..];
        if self.length.is_some() || self.pad.is_some() {
            let found =
                *shape.first().ok_or_else(|| error!(Sample, "it is a single number, which has no length"))?;
            let kept = self.kept(found, input.key)?;
            let item_bytes = data.len() / found.max(1);
            data = &data[kept.start * item_bytes..kept.end * item_bytes];
            shape[0] = kept.len();
        }
        let dtype = self.dtype.unwrap_or(stored);
        stored.convert(data, dtype, cell.reserve_array(ArrayType { dtype, shape })?)?;
        Ok(Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.length.is_none_or(|length| (1..MAX_LENGTH).contains(&length)),
            Usage,
            "length must be between 1 and 2**32"
        );
        ensure!(self.truncate.is_none() || self.length.is_some(), Usage, "truncate needs a length");
        let Some(pad) = &self.pad else { return Ok(()) };
        let dtype = self.dtype.or(self.raw_dtype).unwrap_or(Dtype::Float64);
        dtype.check(pad).map_err(|error| error.at("pad"))
    }
}
