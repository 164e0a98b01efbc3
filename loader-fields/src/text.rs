//! A member's text, or a string inside a JSON member, as UTF-8.

use std::borrow::Cow;

use loader_base::text::excerpt;
use loader_base::{Result, error};
use loader_core::codec::{Cell, Codec, Cost, Input, Origin, Outcome, Output};
use loader_format::json::NON_FINITE;
use loader_format::json_path::{self, Unmatched};
use serde::Deserialize;

/// The time to decode a caption of ordinary length.
const DECODE_NS: f64 = 100.0;

#[derive(Deserialize)]
pub struct Text;

/// Decodes UTF-8, or the encoding that a byte-order mark names, and drops the mark.
pub(super) fn unicode(data: &[u8]) -> Result<Cow<'_, str>> {
    let (encoding, mark) = encoding_rs::Encoding::for_bom(data).unwrap_or((encoding_rs::UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&data[mark..]);
    text.ok_or_else(|| {
        error!(Sample, "it is not valid {} text; read it with Bytes and decode it yourself", encoding.name())
    })
}

fn string_at(json: &str, path: Option<&str>) -> Result<Option<String>> {
    let Some(value) = json_path::select(json, path, Unmatched::Missing)? else { return Ok(None) };
    if NON_FINITE.contains(&&*value) {
        return Ok(Some(value.into()));
    }
    serde_json::from_str(&value)
        .map_err(|_| error!(Sample, "{} is not text; read it with Json", excerpt(&value)))
}

impl Codec for Text {
    fn output(&self) -> Output {
        Output::Bytes
    }

    fn cost(&self) -> Cost {
        Cost { fixed_ns: DECODE_NS, ..Cost::default() }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let whole = unicode(input.data)?;
        let text = match input.path {
            None if input.origin != Origin::Line => Some(whole),
            path => string_at(&whole, path)?.map(Cow::from),
        };
        let Some(text) = text else { return Ok(Outcome::NoValue) };
        cell.write(text.as_bytes())?;
        Ok(Outcome::Written)
    }
}
