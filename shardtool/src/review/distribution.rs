//! How the values of a column are spread.

use foldhash::HashMap;
use loader_base::text;
use loader_format::values::{Value, ValueType, Values};
use serde::Serialize;

const PERCENTILES: [usize; 5] = [0, 5, 50, 95, 100];
const COMMONEST: usize = 3;

#[derive(Serialize)]
pub struct Distribution {
    #[serde(rename = "type")]
    pub value_type: Option<ValueType>,
    /// The number of samples that have a value. NaN counts as missing.
    pub present: u64,
    pub missing: u64,
    /// For numbers: the least, the 5th, 50th and 95th percentiles, and the greatest.
    pub percentiles: Option<[f64; PERCENTILES.len()]>,
    /// For other types: the commonest values, and their counts.
    pub commonest: Vec<(String, u64)>,
}

impl Distribution {
    pub fn of(values: &Values) -> Self {
        let mut numbers = Vec::new();
        let mut counts = HashMap::<&[u8], u64>::default();
        for (row, value) in values.iter().enumerate() {
            match value {
                Value::Int(whole) => numbers.push(whole as f64),
                Value::Float(real) if !real.is_nan() => numbers.push(real),
                Value::Bool(truth) => *counts.entry(if truth { b"true" } else { b"false" }).or_default() += 1,
                Value::Text(_) => *counts.entry(values.text_at(row)).or_default() += 1,
                Value::Float(_) | Value::Missing => {}
            }
        }
        let present = numbers.len() as u64 + counts.values().sum::<u64>();
        numbers.sort_unstable_by(f64::total_cmp);
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_unstable_by_key(|&(value, count)| (std::cmp::Reverse(count), value));
        Self {
            value_type: values.value_type(),
            present,
            missing: values.len() as u64 - present,
            percentiles: numbers
                .len()
                .checked_sub(1)
                .map(|last| PERCENTILES.map(|it| numbers[(last * it + 50) / 100])),
            commonest: counts
                .iter()
                .take(COMMONEST)
                .map(|(value, count)| (text::name(value).into(), *count))
                .collect(),
        }
    }
}
