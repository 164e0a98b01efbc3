//! Stores a column of numbers as `.npy`, with one type and one number of axes for all rows.

use loader_base::{Error, Kind, Result, ensure, error, text};
use loader_format::{Dtype, Scalar, json, npy};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The types and shapes of the numbers that a column has had so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ArraySurvey {
    declared: Option<Dtype>,
    has_fractions: bool,
    /// The shape of an item of the first list that had any. An empty list does not tell its own.
    item_shape: Option<Vec<usize>>,
    pub longest: usize,
}

/// Returns the lengths of the lists down to the first element.
fn shape_of(mut value: &Value) -> Vec<usize> {
    let mut shape = Vec::new();
    while let Some(items) = value.as_array() {
        shape.push(items.len());
        value = items.first().unwrap_or(&Value::Null);
    }
    shape
}

fn has_fractions(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_fractions),
        _ => value.is_f64() || json::as_verbatim(value).is_some(),
    }
}

impl ArraySurvey {
    fn declare(&mut self, dtype: Option<Dtype>) {
        self.declared = match (self.declared, dtype) {
            // Files that disagree get the widest type of their kind.
            (Some(one), Some(other)) if one != other => {
                let has_float = [one, other].iter().any(|it| it.code().starts_with('f'));
                Some(if has_float { Dtype::Float64 } else { Dtype::Int64 })
            }
            (one, other) => one.or(other),
        };
    }

    /// Adds the survey of later rows.
    pub fn merge(&mut self, other: &Self) {
        self.declare(other.declared);
        self.has_fractions |= other.has_fractions;
        self.longest = self.longest.max(other.longest);
        self.item_shape = self.item_shape.take().or_else(|| other.item_shape.clone());
    }

    pub fn add(&mut self, value: &Value, dtype: Option<Dtype>) {
        self.declare(dtype);
        self.has_fractions |= dtype.is_none() && has_fractions(value);
        let Some(items) = value.as_array() else { return };
        self.longest = self.longest.max(items.len());
        if self.item_shape.is_none() {
            self.item_shape = items.first().map(shape_of);
        }
    }

    /// Returns whether the numbers are stored as real numbers of at most 32 bits.
    pub(crate) fn is_narrow(&self) -> bool {
        matches!(self.declared, Some(Dtype::Float16 | Dtype::Float32))
    }

    pub(crate) fn has_numbers(&self) -> bool {
        self.declared.is_some()
    }

    pub fn encode(&self, value: &Value) -> Result<Vec<u8>> {
        let dtype = self.declared.unwrap_or(if self.has_fractions { Dtype::Float64 } else { Dtype::Int64 });
        let mut shape = shape_of(value);
        if shape == [0] {
            shape.extend(self.item_shape.iter().flatten());
        }
        let mut elements = Vec::new();
        write(value, &shape, dtype, &mut elements)
            .map_err(|error| Error::new(Kind::Data, error.to_string()))?;
        Ok(npy::encode(dtype.code(), &shape, &elements))
    }
}

fn write(value: &Value, shape: &[usize], dtype: Dtype, out: &mut Vec<u8>) -> Result<()> {
    if let [length, inner @ ..] = shape {
        let items = value.as_array().map_or(&[][..], Vec::as_slice);
        ensure!(
            value.is_array() && items.len() == *length,
            Data,
            "its lists differ in length, so it is no array"
        );
        return items.iter().try_for_each(|item| write(item, inner, dtype, out));
    }
    let scalar = match value {
        Value::Bool(truth) => Some(Scalar::Int((*truth).into())),
        Value::Number(number) => number.as_i128().map(Scalar::Int).or(number.as_f64().map(Scalar::Float)),
        _ => json::as_verbatim(value).and_then(Scalar::parse),
    };
    let scalar =
        scalar.ok_or_else(|| error!(Data, "{} is not a number", text::excerpt(&json::as_text(value))))?;
    let start = out.len();
    out.resize(start + dtype.size(), 0);
    dtype.write(scalar, &mut out[start..])
}
