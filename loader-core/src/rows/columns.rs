//! The columns that any rows have, which follow from their segments.

use std::sync::Arc;

use loader_base::{Result, error, interrupt};
use loader_format::chosen::KEY;
use loader_format::values::{Value, ValueType, Values};
use loader_store::net;

use super::recordings::SAMPLE;
use super::{RowCache, RowShape, Rows, Segment, checked_segments};
use crate::dataset::selection::{Bitmap, Selection};

/// The columns of rows of tokens: the number of segments, and the number of tokens without padding.
const DOCUMENTS: &str = "documents";
const LENGTH: &str = "length";
const ROWS_AT_ONCE: usize = 1 << 14;

pub fn names(rows: &(impl Rows + ?Sized)) -> Vec<String> {
    match rows.shape() {
        RowShape::Sample | RowShape::Clip | RowShape::Step => rows.dataset().column_names(),
        // The segments of chats do not say how many tokens their images take.
        RowShape::Tokens { .. } if rows.vision().is_some() => vec![DOCUMENTS.into()],
        RowShape::Tokens { .. } => vec![DOCUMENTS.into(), LENGTH.into()],
    }
}

/// Returns a number for each of these rows, given its segments.
fn measured(
    rows: &(impl Rows + ?Sized),
    numbers: &Bitmap,
    measure: impl Fn(&[Segment]) -> u64,
) -> Result<Vec<u64>> {
    let _net = net::lease();
    let (mut cache, mut segments) = (RowCache::for_one_caller(Arc::default()), Vec::new());
    let mut numbers: Vec<u64> = numbers.iter().collect();
    for chunk in numbers.chunks_mut(ROWS_AT_ONCE) {
        interrupt::check()?;
        rows.prepare(chunk, &mut cache)?;
        for number in chunk {
            checked_segments(rows, *number, &mut cache, &mut segments)?;
            *number = measure(&segments);
        }
    }
    Ok(numbers)
}

/// Returns the value that each row's sample has in a column. Each row must lie in one sample.
pub fn of_samples(rows: &(impl Rows + ?Sized), name: &str, numbers: &Bitmap) -> Result<Values> {
    let known: Option<Vec<u64>> = numbers.iter().map(|row| rows.sample_of(row)).collect();
    let samples = known.map_or_else(|| measured(rows, numbers, |segments| segments[0].sample), Ok)?;
    if name == SAMPLE {
        return whole_numbers(samples);
    }
    let distinct = Selection::new(samples.iter().copied().collect());
    let places = samples.iter().map(|&sample| distinct.position(sample).expect("it was selected") as usize);
    rows.dataset().column_of(name, distinct.bitmap())?.take(places)
}

pub fn values(rows: &(impl Rows + ?Sized), name: &str, numbers: &Bitmap) -> Result<Values> {
    if rows.shape().is_of_one_sample() {
        return of_samples(rows, name, numbers);
    }
    let counts = match name {
        DOCUMENTS => measured(rows, numbers, |segments| segments.len() as u64)?,
        LENGTH if rows.vision().is_none() => {
            measured(rows, numbers, |segments| segments.iter().map(Segment::length).sum())?
        }
        KEY => {
            let keys: Vec<String> = numbers.iter().map(|row| rows.key(row).to_string()).collect();
            return Ok(keys.iter().map(String::as_bytes).collect());
        }
        _ => {
            return Err(error!(
                Usage,
                "rows of tokens have no column {name:?}, only {}; for the columns of their samples, use the \
                 dataset that they are made from",
                names(rows).join(" and ")
            ));
        }
    };
    whole_numbers(counts)
}

pub fn whole_numbers(counts: Vec<u64>) -> Result<Values> {
    let mut values = Values::default();
    values.widen(Some(ValueType::Int64))?;
    counts.into_iter().try_for_each(|count| values.push(&Value::Int(count as i64))).map(|()| values)
}
