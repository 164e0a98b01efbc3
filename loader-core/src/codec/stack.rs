//! Makes one array of rows whose sizes were not known beforehand.

use std::sync::Arc;

use loader_base::ring::{Ring, Slot};
use loader_base::{Result, ensure, error, text};
use loader_format::{Dtype, Scalar};

use super::{ArrayType, ByteStrings, Column, Joining, Output, Ragged};

/// Returns the name of the extra column that a field gives, and a description of what it holds.
pub(crate) fn companion(name: &str, output: &Output) -> Option<(String, &'static str)> {
    match output {
        Output::Padded { .. } => Some((format!("{name}_length"), "the lengths")),
        Output::Joined(Joining::OffsetsAndLongest) => Some((format!("{name}_longest"), "the longest")),
        Output::Concatenated => Some((format!("{name}_offsets"), "the offsets")),
        _ => None,
    }
}

/// Refuses rows that would take more than `most` bytes once they are padded to the longest.
pub(crate) fn check_padding(rows: &Ragged, output: &Output, keys: &ByteStrings, most: u64) -> Result<()> {
    let Output::Padded { length: None, .. } = output else { return Ok(()) };
    let Some(longest) = (0..rows.rows()).max_by_key(|&row| rows.row(row).len()) else { return Ok(()) };
    let size = (rows.row(longest).len() as u64).saturating_mul(rows.rows() as u64);
    ensure!(
        size <= most,
        Data,
        "padded to the length of sample {:?}, the batch would take {}, which is over the limit of {}; crop the \
         rows, batch them with Buckets and a budget, or raise memory=",
        text::name(keys.get(longest)),
        text::size(size),
        text::size(most)
    );
    Ok(())
}

/// Returns the stacked column, and its companion if it has one.
pub fn stack(
    rows: Ragged,
    name: &str,
    output: &Output,
    keys: &ByteStrings,
    ring: &Arc<Ring>,
) -> Result<Vec<(String, Column)>> {
    let names = std::iter::once(name.to_owned()).chain(companion(name, output).map(|(name, _)| name));
    Ok(names.zip(columns(rows, output, keys, ring)?).collect())
}

fn columns(rows: Ragged, output: &Output, keys: &ByteStrings, ring: &Arc<Ring>) -> Result<Vec<Column>> {
    let arrays: Vec<&ArrayType> = rows.arrays.iter().flatten().collect();
    match *output {
        Output::Values if arrays.len() == rows.rows() && arrays.iter().all(|it| *it == arrays[0]) => {
            let array = arrays[0].stacked(arrays.len());
            Ok(vec![Column::Dense { slot: rows.slot, array }])
        }
        Output::Stacked { advice } => {
            check_alike(&arrays, 0, keys, advice)?;
            let array = arrays[0].stacked(arrays.len());
            Ok(vec![Column::Dense { slot: rows.slot, array }])
        }
        Output::Padded { pad, length, advice } => {
            check_alike(&arrays, 1, keys, advice)?;
            let lengths = || arrays.iter().map(|array| array.shape[0]);
            let mut array = arrays[0].stacked(arrays.len());
            array.shape[1] = length.or_else(|| lengths().max()).unwrap_or(0);
            let lengths = Column::Dense {
                slot: Slot::of(lengths().map(|length| (length as i64).to_le_bytes())),
                array: ArrayType { dtype: Dtype::Int64, shape: vec![arrays.len()] },
            };
            let slot = pad_rows(rows, &array, pad, ring)?;
            Ok(vec![Column::Dense { slot, array }, lengths])
        }
        Output::Concatenated => {
            let mut starts = vec![0];
            arrays.iter().for_each(|array| starts.push(starts[starts.len() - 1] + array.shape[0]));
            let mut array = arrays[0].clone();
            array.shape[0] = starts[arrays.len()];
            let offsets = Column::Dense {
                array: ArrayType { dtype: Dtype::Int64, shape: vec![starts.len()] },
                slot: Slot::of(starts.into_iter().map(|start| (start as i64).to_le_bytes())),
            };
            Ok(vec![Column::Dense { slot: rows.slot, array }, offsets])
        }
        Output::Joined(Joining::Flat) => {
            let dtype = arrays[0].dtype;
            let array = ArrayType { dtype, shape: vec![1, rows.end() / dtype.size()] };
            Ok(vec![Column::Dense { slot: rows.slot, array }])
        }
        Output::Joined(Joining::FirstAxis) => {
            let mut array = arrays[0].clone();
            array.shape[0] = arrays.iter().map(|array| array.shape[0]).sum();
            Ok(vec![Column::Dense { slot: rows.slot, array }])
        }
        Output::Joined(Joining::Offsets) => Ok(vec![offsets(&rows)?]),
        Output::Joined(Joining::Longest) => Ok(vec![longest(&rows)]),
        Output::Joined(Joining::OffsetsAndLongest) => Ok(vec![offsets(&rows)?, longest(&rows)]),
        Output::Joined(Joining::DocumentNumbers) => Ok(vec![document_numbers(&rows, rows.rows(), ring)?]),
        Output::Joined(Joining::FlatDocumentNumbers) => Ok(vec![document_numbers(&rows, 1, ring)?]),
        Output::Fixed(_) | Output::Bytes | Output::Arrays | Output::Values | Output::Nothing => {
            Ok(vec![Column::Ragged(rows)])
        }
    }
}

fn int32s(rows: &Ragged) -> impl Iterator<Item = i32> {
    rows.slot.bytes()[..rows.end()].as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes))
}

fn offsets(lengths: &Ragged) -> Result<Column> {
    let mut offsets = vec![0i32];
    for length in int32s(lengths) {
        let end = offsets[offsets.len() - 1].checked_add(length);
        offsets.push(
            end.ok_or_else(|| error!(Usage, "int32 cannot count a batch's tokens; use a smaller one"))?,
        );
    }
    let array = ArrayType { dtype: Dtype::Int32, shape: vec![offsets.len()] };
    Ok(Column::Dense { slot: Slot::of(offsets.into_iter().map(i32::to_le_bytes)), array })
}

fn longest(lengths: &Ragged) -> Column {
    let longest = int32s(lengths).max().unwrap_or(0);
    let array = ArrayType { dtype: Dtype::Int32, shape: Vec::new() };
    Column::Dense { slot: Slot::of(std::iter::once(longest.to_le_bytes())), array }
}

fn document_numbers(lengths: &Ragged, rows: usize, ring: &Arc<Ring>) -> Result<Column> {
    let tokens: usize = int32s(lengths).map(|length| length as usize).sum();
    let array = ArrayType { dtype: Dtype::Int32, shape: vec![rows, tokens / rows] };
    let mut slot = ring.allocate_pinnable(array.bytes())?;
    let mut rest = slot.bytes_mut().as_chunks_mut().0;
    for (number, length) in (0i32..).zip(int32s(lengths)) {
        rest.split_off_mut(..length as usize).expect("the lengths were added up").fill(number.to_le_bytes());
    }
    Ok(Column::Dense { slot, array })
}

/// Checks that the arrays differ only in their first `free_axes` dimensions.
fn check_alike(arrays: &[&ArrayType], free_axes: usize, keys: &ByteStrings, advice: &str) -> Result<()> {
    let first = arrays[0];
    let differs = |other: &&ArrayType| {
        other.dtype != first.dtype
            || other.shape.len() != first.shape.len()
            || other.shape[free_axes..] != first.shape[free_axes..]
    };
    let Some(odd) = arrays.iter().position(differs) else { return Ok(()) };
    let advice = if arrays[odd].dtype == first.dtype { advice } else { "give dtype=" };
    let show = |row: usize| {
        let ArrayType { dtype, shape } = arrays[row];
        format!("sample {:?} is {dtype} of shape {shape:?}", text::name(keys.get(row)))
    };
    Err(error!(Data, "{}, but {}, so they do not stack; {advice}", show(0), show(odd)))
}

fn pad_rows(rows: Ragged, whole: &ArrayType, pad: Scalar, ring: &Arc<Ring>) -> Result<Slot> {
    let size = whole.shape.iter().try_fold(whole.dtype.size(), |size, &side| size.checked_mul(side));
    let size = size.ok_or_else(|| error!(Data, "padded to the shape {:?}, it is too large", whole.shape))?;
    let is_full = size == rows.end();
    if is_full && (size == 0 || !ring.has_pinned()) {
        return Ok(rows.slot);
    }
    let mut slot = ring.allocate_pinnable(size)?;
    for (row, out) in slot.bytes_mut().chunks_exact_mut(size / rows.rows()).enumerate() {
        let (data, padding) = out.split_at_mut(rows.row(row).len());
        data.copy_from_slice(rows.row(row));
        whole.dtype.fill(pad, padding).map_err(|error| error.at("pad"))?;
    }
    Ok(slot)
}
