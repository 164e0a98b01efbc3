//! The member that lists the segments of a sample's recordings, and the index's table of it.
//!
//! The member has a JSON object on each line, with the names that NeMo's manifests use. Its table has a record of one
//! size for each line, so that a row finds its times and its own line without reading the member.

use std::collections::BTreeMap;

use loader_base::{Result, error};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::index::{Entry, damaged};
use crate::json_path::{self, Unmatched};
use crate::{array, crc32c, json};

pub const EXTENSION: &str = "segments.jsonl";
/// The names in a line. Without a duration, the segment lasts until the end of the recording.
pub const OFFSET: &str = "offset";
pub const DURATION: &str = "duration";
pub const TEXT: &str = "text";
pub const CHANNEL: &str = "channel_selector";
/// What an error says about a member that is refused.
pub const RULE: &str = "each line must be a JSON object whose times are seconds, and are called offset and duration, not start and end";

/// The start and the seconds as float64, the line's offset, length and checksum, and the channel plus one.
const RECORD: usize = 29;

#[derive(Deserialize)]
struct Line {
    offset: Option<f64>,
    duration: Option<f64>,
    channel_selector: Option<u8>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

impl Line {
    /// Whether it gives a time only under another name, so that the default would be the wrong part of the recording.
    fn misnames_a_time(&self) -> bool {
        let has = |words: &[&str]| {
            let mut names = self.others.keys().map(|name| name.to_lowercase());
            names.any(|name| name.trim_end_matches("time").split('_').any(|it| words.contains(&it)))
        };
        (self.offset.is_none() && has(&["start", "begin", "onset"]))
            || (self.duration.is_none() && has(&["end", "stop", "dur"]))
    }
}

/// A stretch of time in a sample's recordings.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, Deserialize)]
pub struct Span {
    pub start: f64,
    /// With `None`, it lasts until the end of the recording.
    pub seconds: Option<f64>,
    /// The only channel that it takes of a sound.
    pub channel: Option<u8>,
}

impl Span {
    pub fn is_valid(&self) -> bool {
        let is_time = |seconds: f64| (0.0..1e9).contains(&seconds);
        is_time(self.start)
            && self.seconds.is_none_or(|it| is_time(it) && it > 0.0)
            && self.channel != Some(u8::MAX)
    }
}

/// Makes the table of a member. Returns `None` if one of its lines is not a segment.
pub(crate) fn encode(member: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(member).ok()?.trim_start_matches('\u{feff}');
    let mut table = Vec::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let parsed: Line = serde_json::from_str(&json::mark_non_finite(line).ok()?)
            .ok()
            .filter(|_| line.starts_with('{'))?;
        let span = Span {
            start: parsed.offset.unwrap_or(0.0),
            seconds: parsed.duration,
            channel: parsed.channel_selector,
        };
        (span.is_valid() && !parsed.misnames_a_time()).then_some(())?;
        let offset = u32::try_from(line.as_ptr().addr() - member.as_ptr().addr()).ok()?;
        table.extend([span.start, span.seconds.unwrap_or(f64::NAN)].map(f64::to_le_bytes).concat());
        table.extend(
            [offset, line.len().try_into().ok()?, crc32c(line.as_bytes())].map(u32::to_le_bytes).concat(),
        );
        table.push(span.channel.map_or(0, |channel| channel + 1));
    }
    Some(table)
}

pub fn count(table: &[u8]) -> u64 {
    (table.len() / RECORD) as u64
}

/// Returns a segment of the member at `member`, and where its line is in the shard.
pub fn decode(table: &[u8], number: u64, member: Entry) -> Result<(Span, Entry)> {
    let record = table.as_chunks::<RECORD>().0.get(number as usize).ok_or_else(damaged)?;
    let [start, seconds] = [0, 8].map(|at| f64::from_le_bytes(array(record, at)));
    let [offset, length, crc] = [16, 20, 24].map(|at| u32::from_le_bytes(array(record, at)));
    let span =
        Span { start, seconds: Some(seconds).filter(|it| !it.is_nan()), channel: record[28].checked_sub(1) };
    let line = Entry { offset: member.offset + u64::from(offset), length: length.into(), crc };
    let is_inside = length > 0 && line.range().end <= member.range().end;
    (is_inside && span.is_valid()).then_some((span, line)).ok_or_else(damaged)
}

/// Returns the span of each line of a member.
pub fn spans(member: &[u8]) -> Result<Vec<Span>> {
    let table =
        encode(member).ok_or_else(|| error!(Sample, "a line of its {EXTENSION} is not a segment; {RULE}"))?;
    let whole = Entry { offset: 0, length: member.len() as u64, crc: 0 };
    (0..count(&table)).map(|number| Ok(decode(&table, number, whole)?.0)).collect()
}

/// Returns the text of a segment's line, if it has one.
pub fn text_of(line: &[u8]) -> Option<String> {
    let value = json_path::select(str::from_utf8(line).ok()?, Some(TEXT), Unmatched::Missing).ok()??;
    serde_json::from_str(&value).ok()
}
