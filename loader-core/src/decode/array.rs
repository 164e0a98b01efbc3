//! `.npy` members and raw arrays, and how rows of them stack.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Deserialize;

use super::cells::{self, Cell, Column, Packed, Ragged};
use super::dtype::{Dtype, Scalar};
use super::field::Form;
use crate::format::array;
use crate::order::random::Key;
use crate::ring::{Ring, Slot};
use crate::{Result, ensure, error, text};

#[derive(Clone, Deserialize)]
pub struct Array {
    dtype: Option<Dtype>,
    raw_dtype: Option<Dtype>,
    /// Along the first axis.
    length: Option<usize>,
    pub(super) pad: Option<String>,
    truncate: Option<Truncate>,
}

/// Where the part that is kept begins.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Truncate {
    Start,
    Random,
}

/// Little-endian elements in C order.
struct Stored<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    data: Cow<'a, [u8]>,
}

/// The header is a Python literal, which is searched and never evaluated.
fn npy(bytes: &[u8]) -> Result<Stored<'_>> {
    ensure!(
        bytes.len() >= 12 && bytes.starts_with(b"\x93NUMPY"),
        Sample,
        "it is not a .npy file; for bare elements, give raw_dtype="
    );
    let (start, length) = match bytes[6] {
        1 => (10, u16::from_le_bytes(array(bytes, 8)).into()),
        _ => (12, u32::from_le_bytes(array(bytes, 8)) as usize),
    };
    let damaged = || error!(Sample, "its .npy header is damaged");
    let (header, data) = bytes[start..].split_at_checked(length).ok_or_else(damaged)?;
    let header = text::name(header).replace('"', "'");
    let value = |key: &str| Some(header.split_once(key)?.1.trim_start().strip_prefix(':')?.trim_start());
    let descr =
        value("'descr'").ok_or_else(damaged)?.trim_start_matches('\'').split('\'').next().unwrap_or_default();
    let dtype =
        Dtype::from_code(descr.trim_start_matches(['<', '>', '|', '='])).ok_or_else(|| match descr {
            "|O" => error!(Sample, "it holds pickled objects, which are never loaded; save it as numbers"),
            _ => error!(Sample, "its elements are not plain numbers; read it with Bytes and numpy.load"),
        })?;
    let sides = value("'shape'")
        .and_then(|rest| Some(rest.strip_prefix('(')?.split_once(')')?.0))
        .ok_or_else(damaged)?;
    let sides =
        sides.split(',').map(|side| side.trim().trim_end_matches('L')).filter(|side| !side.is_empty());
    let shape: Vec<usize> = sides.map(|side| side.parse().map_err(|_| damaged())).collect::<Result<_>>()?;
    // An empty array may claim any other sides, so their product is bounded too.
    let extent = shape
        .iter()
        .try_fold(dtype.size(), |size, &side| size.checked_mul(side.max(1)))
        .filter(|&size| size < 1 << 41);
    let size = extent
        .filter(|_| shape.len() <= 32)
        .map(|size| if shape.contains(&0) { 0 } else { size })
        .ok_or_else(damaged)?;
    ensure!(size == data.len(), Sample, "its shape needs {size} bytes, but it has {}", data.len());

    let mut data = Cow::Borrowed(data);
    if descr.starts_with('>') {
        data.to_mut().chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    if value("'fortran_order'").ok_or_else(damaged)?.starts_with("True") && shape.len() > 1 {
        let place = |at: usize| {
            shape
                .iter()
                .rev()
                .fold((0, at), |(place, rest), side| (place * side + rest % side, rest / side))
                .0
        };
        data = (0..size / dtype.size())
            .flat_map(|at| &data[place(at) * dtype.size()..][..dtype.size()])
            .copied()
            .collect();
    }
    Ok(Stored { dtype, shape, data })
}

impl Array {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.length.is_none_or(|length| (1..1 << 32).contains(&length)),
            Usage,
            "length must be between 1 and 2**32"
        );
        ensure!(self.truncate.is_none() || self.length.is_some(), Usage, "truncate needs a length");
        let dtype = self.dtype.or(self.raw_dtype).unwrap_or(Dtype::Float64);
        self.pad.as_ref().map_or(Ok(()), |pad| dtype.check(pad).map_err(|error| error.at("pad")))
    }

    pub(super) fn decode(&self, bytes: &[u8], key: Key, cell: &mut Cell<'_>) -> Result<()> {
        let Stored { dtype, mut shape, data } = match self.raw_dtype {
            None => npy(bytes)?,
            Some(dtype) => {
                ensure!(
                    !bytes.starts_with(b"\x93NUMPY"),
                    Sample,
                    "it is a .npy file, whose header is not data; leave out raw_dtype="
                );
                ensure!(
                    bytes.len().is_multiple_of(dtype.size()),
                    Sample,
                    "its {} bytes are not a whole number of {dtype}",
                    bytes.len()
                );
                Stored { dtype, shape: vec![bytes.len() / dtype.size()], data: bytes.into() }
            }
        };
        let mut data = &data[..];
        ensure!(
            !shape.is_empty() || (self.length.is_none() && self.pad.is_none()),
            Sample,
            "it is a single number, which has no length"
        );
        if let Some(length) = self.length.filter(|&length| length != shape[0]) {
            let found = shape[0];
            if found < length {
                ensure!(
                    self.pad.is_some(),
                    Sample,
                    "its length is {found}, under length={length}; give pad= to fill the rest"
                );
            } else {
                let start = match self.truncate {
                    None => {
                        return Err(error!(
                            Sample,
                            "its length is {found}, over length={length}; give truncate=\"start\" or \"random\""
                        ));
                    }
                    Some(Truncate::Start) => 0,
                    Some(Truncate::Random) => key.generator().below((found - length + 1) as u64) as usize,
                };
                let step = data.len() / found;
                (shape[0], data) = (length, &data[start * step..][..length * step]);
            }
        }
        let to = self.dtype.unwrap_or(dtype);
        dtype.convert(data, to, cell.reserve_array(to, shape)?)
    }
}

/// Makes one array of the rows and, if they are padded, another of their lengths.
pub fn stack(
    ragged: Ragged,
    form: &Form,
    keys: &Packed,
    ring: &Arc<Ring>,
) -> Result<(Column, Option<Column>)> {
    let (pad, length) = match form {
        Form::Array(array) => (array.pad.as_deref().and_then(Scalar::parse), array.length),
        _ => (None, None),
    };
    let rows: Vec<_> = ragged.shapes.iter().flatten().collect();
    let ((dtype, first), free) = (rows[0], usize::from(pad.is_some()));
    if let Some(odd) = rows.iter().position(|(other, shape)| {
        other != dtype || shape.len() != first.len() || shape[free..] != first[free..]
    }) {
        let mend = match form {
            Form::Array(_) if rows[odd].0 != *dtype => "give dtype=",
            Form::Array(_) => "give pad= if only the first axis differs, or a collate_fn",
            _ => "make the mask like= an Image that has a size",
        };
        let show = |row: usize| {
            format!("sample {:?} is {} of shape {:?}", text::name(keys.get(row)), rows[row].0, rows[row].1)
        };
        return Err(error!(Data, "{}, but {}, so they do not stack; {mend}", show(0), show(odd)));
    }
    let (dtype, mut shape) = (*dtype, [&[rows.len()], &first[..]].concat());
    let Some(pad) = pad else { return Ok((Column::Dense { slot: ragged.slot, dtype, shape }, None)) };

    shape[1] = length.or_else(|| rows.iter().map(|(_, shape)| shape[0]).max()).unwrap_or(0);
    let lengths = Slot::of(rows.iter().map(|(_, shape)| (shape[0] as i64).to_le_bytes()));
    let lengths = Column::Dense { slot: lengths, dtype: Dtype::Int64, shape: vec![rows.len()] };
    let size = shape.iter().try_fold(dtype.size(), |size, &side| size.checked_mul(side));
    let size = size.ok_or_else(|| error!(Data, "padded to the shape {shape:?}, it is too large"))?;
    if size == ragged.slot.bytes().len() {
        return Ok((Column::Dense { slot: ragged.slot, dtype, shape }, Some(lengths)));
    }
    let mut slot = cells::allocate(ring, size)?;
    for (out, ends) in slot.bytes_mut().chunks_exact_mut(size / rows.len()).zip(ragged.offsets.windows(2)) {
        let (data, rest) = out.split_at_mut(ends[1] - ends[0]);
        data.copy_from_slice(&ragged.slot.bytes()[ends[0]..ends[1]]);
        dtype.fill(pad, rest).map_err(|error| error.at("pad"))?;
    }
    Ok((Column::Dense { slot, dtype, shape }, Some(lengths)))
}
