//! A JSON member, or a value inside one, as checked text for the caller's own parser.

use loader_base::Result;
use loader_core::codec::{Cell, Codec, Cost, Input, Outcome, Output};
use loader_format::json_path::{self, Unmatched};
use serde::Deserialize;

use super::text::unicode;

/// The time to check a record of a few hundred bytes.
const DECODE_NS: f64 = 1000.0;

#[derive(Deserialize)]
pub struct Json;

impl Codec for Json {
    fn output(&self) -> Output {
        Output::Bytes
    }

    fn cost(&self) -> Cost {
        Cost { fixed_ns: DECODE_NS, ..Cost::default() }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let text = unicode(input.data)?;
        let found = json_path::select(&text, input.path, Unmatched::MissingUnlessEmpty)?;
        let Some(value) = found else { return Ok(Outcome::NoValue) };
        cell.write(value.as_bytes())?;
        Ok(Outcome::Written)
    }
}
