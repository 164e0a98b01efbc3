//! A column in memory: one value for each sample, all of one type, any of which may be missing.

use std::borrow::Cow;
use std::fmt;

use loader_base::{Result, error};
use serde::{Deserialize, Serialize};

use super::Crc;

/// A float holds every whole number up to this.
const MAX_EXACT: u64 = 1 << f64::MANTISSA_DIGITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ValueType {
    Bool,
    Int64,
    Float64,
    Text,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Missing,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Cow<'a, [u8]>),
}

#[derive(Clone, Default)]
pub struct Values {
    /// The type of the values, or `None` while every value is missing.
    value_type: Option<ValueType>,
    /// For each row the bits of its number, or where its text ends.
    words: Vec<u64>,
    text: Vec<u8>,
    present: Vec<bool>,
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "true or false",
            Self::Int64 | Self::Float64 => "a number",
            Self::Text => "text",
        })
    }
}

/// Returns the type that holds both, where `None` stands for no value at all.
pub fn common_type(earlier: Option<ValueType>, later: Option<ValueType>) -> Result<Option<ValueType>> {
    use ValueType::{Float64, Int64};
    match (earlier, later) {
        (Some(Int64), Some(Float64)) | (Some(Float64), Some(Int64)) => Ok(Some(Float64)),
        (Some(earlier), Some(later)) if earlier != later => {
            Err(error!(Data, "it is {later}, and in other samples {earlier}; give them all one type"))
        }
        _ => Ok(earlier.or(later)),
    }
}

pub fn exact_float(whole: i64) -> Result<f64> {
    match whole.unsigned_abs() <= MAX_EXACT {
        true => Ok(whole as f64),
        false => Err(error!(Data, "it holds both fractions and {whole}, which a float would round")),
    }
}

impl Value<'_> {
    pub fn value_type(&self) -> Option<ValueType> {
        match self {
            Self::Missing => None,
            Self::Bool(_) => Some(ValueType::Bool),
            Self::Int(_) => Some(ValueType::Int64),
            Self::Float(_) => Some(ValueType::Float64),
            Self::Text(_) => Some(ValueType::Text),
        }
    }
}

impl Values {
    pub fn missing(rows: usize) -> Self {
        Self { words: vec![0; rows], present: vec![false; rows], ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn value_type(&self) -> Option<ValueType> {
        self.value_type
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn present(&self) -> &[bool] {
        &self.present
    }

    #[inline]
    pub fn get(&self, row: usize) -> Value<'_> {
        let word = self.words[row];
        match self.value_type.filter(|_| self.present[row]) {
            None => Value::Missing,
            Some(ValueType::Bool) => Value::Bool(word != 0),
            Some(ValueType::Int64) => Value::Int(word as i64),
            Some(ValueType::Float64) => Value::Float(f64::from_bits(word)),
            Some(ValueType::Text) => Value::Text(self.text_at(row).into()),
        }
    }

    /// Returns a row of a column of text.
    pub fn text_at(&self, row: usize) -> &[u8] {
        let start = row.checked_sub(1).map_or(0, |before| self.words[before]);
        &self.text[start as usize..self.words[row] as usize]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Value<'_>> {
        (0..self.len()).map(|row| self.get(row))
    }

    /// Widens the column's type so that it can also hold `other`. Integers become floats if both occur.
    pub fn widen(&mut self, other: Option<ValueType>) -> Result<()> {
        let common = common_type(self.value_type, other)?;
        if (self.value_type, common) == (Some(ValueType::Int64), Some(ValueType::Float64)) {
            let floats = self.words.iter().map(|&word| exact_float(word as i64).map(f64::to_bits));
            self.words = floats.collect::<Result<_>>()?;
        }
        self.value_type = common;
        Ok(())
    }

    #[inline]
    pub fn push(&mut self, value: &Value<'_>) -> Result<()> {
        if value.value_type() != self.value_type {
            self.widen(value.value_type())?;
        }
        let word = match value {
            Value::Missing => self.text.len() as u64,
            Value::Bool(truth) => u64::from(*truth),
            Value::Int(whole) if self.value_type == Some(ValueType::Float64) => {
                exact_float(*whole)?.to_bits()
            }
            Value::Int(whole) => *whole as u64,
            Value::Float(real) => real.to_bits(),
            Value::Text(text) => {
                self.text.extend_from_slice(text);
                self.text.len() as u64
            }
        };
        self.words.push(word);
        self.present.push(!matches!(value, Value::Missing));
        Ok(())
    }

    pub fn append(&mut self, other: &Self) -> Result<()> {
        self.widen(other.value_type)?;
        other.iter().try_for_each(|value| self.push(&value))
    }

    /// Returns the given rows, in the given order.
    pub fn take(&self, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut taken = Self { value_type: self.value_type, ..Self::default() };
        rows.into_iter().try_for_each(|row| taken.push(&self.get(row)))?;
        Ok(taken)
    }

    pub fn checksum(&self) -> u32 {
        let mut crc = Crc::default();
        crc.update(bytemuck::cast_slice(&self.words));
        crc.update(bytemuck::cast_slice(&self.present));
        crc.update(&self.text);
        crc.value()
    }
}

impl<'a> FromIterator<&'a [u8]> for Values {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(texts: I) -> Self {
        let mut values = Self::default();
        for text in texts {
            values.push(&Value::Text(text.into())).expect("all values are text");
        }
        values
    }
}
