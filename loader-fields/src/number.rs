//! One number, from decimal text or from inside a JSON member.

use loader_base::text::excerpt;
use loader_base::{Result, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output};
use loader_format::json_path::{self, Unmatched};
use loader_format::{Dtype, Scalar};
use serde::Deserialize;

use super::text::unicode;

const DECODE_NS: f64 = 50.0;
/// A number with at most this many digits always fits in 32 bits.
const SHORT_DIGITS: usize = 9;

#[derive(Deserialize)]
pub struct Number(pub Dtype);

/// Parses a label of a few digits, which is what most numbers are.
fn short_label(data: &[u8]) -> Option<Scalar> {
    let is_short = (1..=SHORT_DIGITS).contains(&data.len()) && data.iter().all(u8::is_ascii_digit);
    let value = || data.iter().fold(0u32, |value, digit| 10 * value + u32::from(digit - b'0'));
    is_short.then(|| Scalar::Int(value().into()))
}

fn unquoted(text: &str) -> &str {
    text.trim_matches('"').trim()
}

fn parse(text: &str) -> Result<Scalar> {
    match unquoted(text) {
        "true" => Ok(Scalar::Int(1)),
        "false" => Ok(Scalar::Int(0)),
        plain => Scalar::parse(plain).ok_or_else(|| {
            let hint = if text.starts_with(['{', '[']) { "; give the path= of one inside it" } else { "" };
            error!(Sample, "{} is not a number{hint}", excerpt(plain))
        }),
    }
}

fn read(data: &[u8], path: Option<&str>) -> Result<Option<Scalar>> {
    if path.is_none() {
        return short_label(data).map_or_else(|| parse(unicode(data)?.trim()), Ok).map(Some);
    }
    let json = unicode(data)?;
    let value = json_path::select(&json, path, Unmatched::Missing)?.filter(|value| unquoted(value) != "null");
    value.map(|value| parse(&value)).transpose()
}

impl Codec for Number {
    fn output(&self) -> Output {
        Output::Fixed(ArrayType { dtype: self.0, shape: Vec::new() })
    }

    fn cost(&self) -> Cost {
        Cost { fixed_ns: DECODE_NS, ..Cost::default() }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Some(value) = read(input.data, input.path)? else { return Ok(Outcome::NoValue) };
        self.0.write(value, cell.reserve(self.0.size())?)?;
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        Needs { fill_dtype: Some(self.0), ..Needs::default() }
    }
}
