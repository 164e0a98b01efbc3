//! Numbers, text and JSON. Each function says whether it found a value at the path.

use std::borrow::Cow;

use super::cells::Cell;
use super::dtype::{Dtype, Scalar};
use super::json;
use crate::text::excerpt;
use crate::{Result, error};

/// UTF-8, or whatever a byte-order mark says, without the mark.
fn unicode(data: &[u8]) -> Result<Cow<'_, str>> {
    let (encoding, mark) = encoding_rs::Encoding::for_bom(data).unwrap_or((encoding_rs::UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&data[mark..]);
    text.ok_or_else(|| {
        error!(Sample, "it is not valid {} text; read it with Bytes and decode it yourself", encoding.name())
    })
}

pub fn number(data: &[u8], path: Option<&str>, dtype: Dtype, cell: &mut Cell<'_>) -> Result<bool> {
    // Most are a label of a few digits.
    if path.is_none() && (1..10).contains(&data.len()) && data.iter().all(u8::is_ascii_digit) {
        let label = data.iter().fold(0u32, |value, digit| 10 * value + u32::from(digit - b'0'));
        return dtype.write(Scalar::Int(label.into()), cell.reserve(dtype.size())?).map(|()| true);
    }
    let text = unicode(data)?;
    let value = |text: &str| match text.trim_matches('"').trim() {
        "null" if path.is_some() => Ok(None),
        "true" => Ok(Some(Scalar::Int(1))),
        "false" => Ok(Some(Scalar::Int(0))),
        plain => Scalar::parse(plain).map(Some).ok_or_else(|| {
            let hint = if text.starts_with(['{', '[']) { "; give the path= of one inside it" } else { "" };
            error!(Sample, "{} is not a number{hint}", excerpt(text))
        }),
    };
    let found =
        if path.is_some() { json::select(&text, path, value)?.flatten() } else { value(text.trim())? };
    found
        .map(|value| dtype.write(value, cell.reserve(dtype.size())?))
        .transpose()
        .map(|written| written.is_some())
}

pub fn text(data: &[u8], path: Option<&str>, cell: &mut Cell<'_>) -> Result<bool> {
    let text = unicode(data)?;
    if path.is_none() {
        return cell.push(text.as_bytes()).map(|()| true);
    }
    let string = |value: &str| {
        serde_json::from_str::<Option<String>>(value)
            .map_err(|_| error!(Sample, "{} is not text; read it with Json", excerpt(value)))
    };
    let found = json::select(&text, path, string)?.flatten();
    found.map(|string| cell.push(string.as_bytes())).transpose().map(|written| written.is_some())
}

/// Gives checked text, for the caller's own parser.
pub fn json(data: &[u8], path: Option<&str>, cell: &mut Cell<'_>) -> Result<bool> {
    let text = unicode(data)?;
    // The caller follows the path again, since the text that was searched may have had NaN quoted.
    let found = json::select(&text, path, |_| Ok(()))?;
    found.map(|()| cell.push(text.as_bytes())).transpose().map(|written| written.is_some())
}
