//! Names, URLs and headers. Nothing here makes a request.

use http::{HeaderMap, HeaderValue, StatusCode};
use loader_checkpoint::Name;
use loader_core::dataset::source;
use loader_store::parsers;

use crate::accepted;

/// A longer brace pattern may stand for millions of names, which is sound but slow.
const MOST_DIGITS: usize = 8;

pub fn names(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    accepted(parsers::Address::parse(text));
    accepted(parsers::hub_source(text));
    accepted(parsers::connection_string(text));
    loader_store::redact(text);
    assert!(Name::parse(text).is_none_or(|name| name.to_string() == text));
    if text.matches(char::is_numeric).count() + text.matches('{').count() <= MOST_DIGITS {
        accepted(source::expand_braces(text));
    }
    let Ok(value) = HeaderValue::from_str(text) else { return };
    for name in ["retry-after", "ratelimit"] {
        let mut headers = HeaderMap::new();
        headers.insert(name, value.clone());
        parsers::requested_wait(StatusCode::TOO_MANY_REQUESTS, &headers);
    }
}
