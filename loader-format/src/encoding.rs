//! Turns the bytes of a user's table, or the names in a zip, into text.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
pub use encoding_rs::Encoding;
use loader_base::{Result, error, text};

/// How much the detector sees after the first byte that is not ASCII. It reads only a few MB a second.
const EVIDENCE_BYTES: usize = 1 << 20;

pub fn by_name(name: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or_else(|| {
        error!(
            Usage,
            "{name:?} is not an encoding; write one such as utf-8, utf-16le, windows-1252, gbk or shift_jis"
        )
    })
}

fn detect(bytes: &[u8]) -> &'static Encoding {
    let end = bytes.len().min(Encoding::ascii_valid_up_to(bytes) + EVIDENCE_BYTES);
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&bytes[..end], end == bytes.len());
    detector.guess(None, Utf8Detection::Allow)
}

/// Returns the text and its encoding, which is detected unless it is `given`. `what` names the bytes in messages.
pub fn decode<'a>(
    bytes: &'a [u8],
    given: Option<&'static Encoding>,
    what: impl std::fmt::Display,
) -> Result<(Cow<'a, str>, &'static Encoding)> {
    let (decoded, encoding, is_malformed) = given.unwrap_or_else(|| detect(bytes)).decode(bytes);
    let name = encoding.name();
    let line_with = |wanted: fn(char) -> bool| {
        let (number, line) =
            (1..).zip(decoded.lines()).find(|(_, line)| line.contains(wanted)).unwrap_or((1, ""));
        format!("line {number} reads {}", text::excerpt(line))
    };
    if is_malformed {
        let line = line_with(|letter| letter == char::REPLACEMENT_CHARACTER);
        return Err(error!(
            Data,
            "{what} is not valid {name}: {line}; correct it, or give the right --encoding"
        ));
    }
    let is_unicode = encoding.output_encoding() == encoding_rs::UTF_8;
    if given.is_none() && !is_unicode {
        let line = line_with(|letter| !letter.is_ascii());
        log::warn!(
            "{what} is not UTF-8, and is taken as {name}: {line}; if that is garbled, give --encoding"
        );
    }
    Ok((decoded, encoding))
}
