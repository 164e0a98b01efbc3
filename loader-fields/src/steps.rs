//! The rows of an episode's array at some offsets from a step.

use std::borrow::Cow;

use loader_base::{Result, ensure, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Origin, Outcome, Output};
use loader_core::fetch::MemberFile;
use loader_core::rows::{Extent, clamped_steps};
use loader_format::npy::Header;
use loader_format::{Dtype, Scalar};
use serde::Deserialize;

use super::npy::{self, Elements};

const SETUP_NS: f64 = 2000.0;
/// Arrays that are this large on average are not read whole for each step.
const MIN_DEFERRED_BYTES: f64 = 1e6;
/// The header of a `.npy` file fits in this many bytes, unless it was padded on purpose.
const HEADER_BYTES: u64 = 4096;
const SHAPE_ADVICE: &str = "to fill up the shorter values, give pad= and length=";

#[derive(Deserialize)]
pub struct Steps {
    offsets: Vec<i64>,
    /// Whether a row has an axis for its offsets.
    has_time_axis: bool,
    dtype: Option<Dtype>,
    /// The length to which each step's value is filled up along its own first axis, and the number that fills it.
    padding: Option<(usize, String)>,
}

/// Returns the type of one step's value, given that of an array which must have a row for each step.
fn of_one_step(array: &ArrayType, steps: u64) -> Result<ArrayType> {
    let (rows, shape) = array.shape.split_first().map_or((0, &[][..]), |(&rows, shape)| (rows, shape));
    ensure!(
        rows as u64 == steps,
        Sample,
        "it has {rows} rows, and its episode has {steps} steps; read an array that describes the whole episode with \
         Bytes, or with a Field of your own"
    );
    Ok(ArrayType { dtype: array.dtype, shape: shape.into() })
}

/// Returns the type of one step's value, and the values of these steps.
fn gather(file: &[u8], wanted: &[u64], steps: u64) -> Result<(ArrayType, Vec<u8>)> {
    let Elements { array, data } = npy::read(file)?;
    let value = of_one_step(&array, steps)?;
    let values = wanted.iter().flat_map(|&step| &data[step as usize * value.bytes()..][..value.bytes()]);
    let values = values.copied().collect();
    Ok((value, values))
}

/// Does what [`gather`] does, and reads only the header and those values if they are stored one after another.
fn gather_from(mut file: MemberFile, wanted: &[u64], steps: u64) -> Result<(ArrayType, Vec<u8>)> {
    let (size, head) = (file.size(), file.read_at(0, HEADER_BYTES)?);
    let plain = Header::split(head).ok().filter(|(header, _)| header.is_stored_plainly());
    let Some((header, start)) = plain.map(|(header, after)| (header, (head.len() - after.len()) as u64))
    else {
        return gather(file.read_at(0, size)?, wanted, steps);
    };
    let value = of_one_step(&npy::array_type(&header, (size - start) as usize)?, steps)?;
    let (mut values, value_bytes) = (Vec::new(), value.bytes() as u64);
    for step in wanted {
        values.extend_from_slice(file.read_at(start + step * value_bytes, value_bytes)?);
    }
    Ok((value, values))
}

impl Steps {
    /// Returns the values filled up to the field's length, and the type of each.
    fn padded<'a>(&self, value: ArrayType, values: &'a [u8]) -> Result<(ArrayType, Cow<'a, [u8]>)> {
        let Some((length, pad)) = &self.padding else { return Ok((value, values.into())) };
        let found = *value
            .shape
            .first()
            .ok_or_else(|| error!(Sample, "each step has a single number, which has no length"))?;
        ensure!(
            found <= *length,
            Sample,
            "each step's value has the length {found}, which is over length={length}"
        );
        let longer = ArrayType { dtype: value.dtype, shape: [&[*length], &value.shape[1..]].concat() };
        let mut out = vec![0; longer.bytes() * self.offsets.len()];
        value
            .dtype
            .fill(Scalar::parse(pad).expect("it was checked"), &mut out)
            .map_err(|error| error.at("pad"))?;
        for step in 0..self.offsets.len() {
            out[step * longer.bytes()..][..value.bytes()]
                .copy_from_slice(&values[step * value.bytes()..][..value.bytes()]);
        }
        Ok((longer, out.into()))
    }
}

impl Codec for Steps {
    fn output(&self) -> Output {
        Output::Stacked { advice: SHAPE_ADVICE }
    }

    fn cost(&self) -> Cost {
        Cost { fixed_ns: SETUP_NS, ns_per_stored_byte: 0.0, expands: true }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Some(&Extent::Step { step, of }) = input.segment.map(|segment| &segment.extent) else {
            return Err(error!(Internal, "the row is not a step"));
        };
        let wanted: Vec<u64> = clamped_steps(step, of, &self.offsets).map(|(step, _)| step).collect();
        let (stored, values) = match input.open_member {
            Some(open) => gather_from(open()?, &wanted, of)?,
            // A default is the value of one step.
            None if input.origin == Origin::StandIn => {
                npy::read(input.data).map(|Elements { array, data }| (array, data.repeat(wanted.len())))?
            }
            None => gather(input.data, &wanted, of)?,
        };
        let value = ArrayType { dtype: self.dtype.unwrap_or(stored.dtype), shape: stored.shape };
        let mut converted = vec![0; value.bytes() * wanted.len()];
        stored.dtype.convert(&values, value.dtype, &mut converted)?;
        let (value, values) = self.padded(value, &converted)?;
        let shape = self.has_time_axis.then_some(wanted.len()).into_iter().chain(value.shape).collect();
        cell.reserve_array(ArrayType { dtype: value.dtype, shape })?.copy_from_slice(&values);
        Ok(Outcome::Written)
    }

    fn check(&self) -> Result<()> {
        let Some((_, pad)) = &self.padding else { return Ok(()) };
        self.dtype.unwrap_or(Dtype::Float64).check(pad).map_err(|error| error.at("pad"))
    }

    fn needs(&self) -> Needs {
        Needs { defers_from: Some(MIN_DEFERRED_BYTES), ..Needs::default() }
    }
}
