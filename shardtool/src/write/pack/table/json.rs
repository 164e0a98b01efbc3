//! Tables in JSON: an object on each line, or one list of objects.

use loader_base::{Error, Kind, Result, error};
use loader_format::json;
use serde_json::{Map, Value};

use super::{Syntax, Table, coco};

type Object = Map<String, Value>;

/// The number of lines that are searched for an object. JSON Lines under a comment or a code fence must be refused
/// as JSON, and not searched for columns.
const LEADING_LINES: usize = 4;

pub fn is_json(text: &str) -> bool {
    let is_object = |line| serde_json::from_str::<Object>(line).is_ok_and(|object| !object.is_empty());
    text.trim_start().starts_with(['{', '[']) || text.lines().take(LEADING_LINES).any(is_object)
}

pub fn read(text: &str) -> Result<Table> {
    let text = json::mark_non_finite(text).map_err(|error| Error::new(Kind::Data, error))?;
    if !text.trim_start().starts_with('[') {
        return coco::read(&text).unwrap_or_else(|| read_lines(&text));
    }
    let objects: Vec<Object> = serde_json::from_str(&text)
        .map_err(|cause| error!(Data, "it is not a JSON list of objects ({cause})"))?;
    let mut table = Table::new(Syntax::JsonList);
    for (number, object) in (1..).zip(objects) {
        table.push_object(number, object);
    }
    Ok(table)
}

fn read_lines(text: &str) -> Result<Table> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let mut table = Table::new(Syntax::JsonLines);
    for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.trim().is_empty()) {
        let object = serde_json::from_str(line).map_err(|cause| {
            error!(
                Data,
                "line {number} is not one JSON object ({cause}); a JSON table is an object on each line, a list \
                 of objects, or COCO's images and annotations"
            )
        })?;
        table.push_object(number, object);
    }
    Ok(table)
}
