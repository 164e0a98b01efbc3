//! How a row of columns becomes a sample's members.
//!
//! The first column of media is stored under its plain extension, such as `jpg`, and any other bytes
//! as `COLUMN.EXTENSION`. All other values go in one `json`; a label is also `cls`, and a caption `txt`.

use serde_json::{Map, Value};

use super::Gatherer;
use crate::Result;
use crate::write::pack::table::{LABEL_COLUMNS, TEXT_COLUMNS, plain};

pub enum Cell {
    Value(Value),
    /// Bytes, and their extension if the format tells it.
    Blob(Vec<u8>, Option<String>),
}

/// What has been settled by the rows so far, so that all samples have the same names.
#[derive(Default)]
pub struct Columns {
    first_medium: Option<String>,
    pub blobs: foldhash::HashSet<String>,
}

/// The extension of well-known content.
pub fn sniff(bytes: &[u8]) -> Option<&'static str> {
    let inner = bytes.get(4..).unwrap_or_default();
    let riff = inner.get(4..).filter(|_| bytes.starts_with(b"RIFF")).unwrap_or_default();
    let signs: [(&[u8], &[u8], _); 13] = [
        (bytes, b"\xff\xd8\xff", "jpg"),
        (bytes, b"\x89PNG\r\n", "png"),
        (bytes, b"GIF87a", "gif"),
        (bytes, b"GIF89a", "gif"),
        (bytes, b"II*\0", "tiff"),
        (bytes, b"MM\0*", "tiff"),
        (bytes, b"fLaC", "flac"),
        (bytes, b"OggS\0", "ogg"),
        (bytes, b"ID3\x03", "mp3"),
        (bytes, b"ID3\x04", "mp3"),
        (riff, b"WEBP", "webp"),
        (riff, b"WAVE", "wav"),
        (inner, b"ftyp", "mp4"),
    ];
    signs.into_iter().find(|(bytes, sign, _)| bytes.starts_with(sign)).map(|(.., extension)| extension)
}

/// The column that `cls` is taken from.
pub fn label_column<'a>(columns: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let named: Vec<_> = columns.map(|column| (plain(column), column)).collect();
    LABEL_COLUMNS
        .iter()
        .find_map(|wanted| named.iter().find(|(name, _)| name == wanted))
        .map(|(_, column)| *column)
}

impl Gatherer<'_> {
    /// Adds the `row`th sample of the container named `stem`.
    pub(super) fn add_record(&mut self, stem: &str, row: u64, cells: Vec<(String, Cell)>) -> Result<()> {
        let (mut values, mut members) = (Map::new(), Vec::new());
        for (column, cell) in cells {
            match cell {
                Cell::Value(value) => drop(values.insert(column, value)),
                Cell::Blob(bytes, named) => {
                    let extension =
                        named.or_else(|| sniff(&bytes).map(Into::into)).unwrap_or_else(|| "bin".into());
                    let is_medium = !["bin", "npy", "pkl", "json"].contains(&&*extension);
                    let is_first = is_medium
                        && *self.columns.first_medium.get_or_insert_with(|| column.clone()) == column;
                    let safe = column.replace(['/', '\0'], "_");
                    members.push((
                        if is_first || safe == extension { extension } else { format!("{safe}.{extension}") },
                        bytes,
                    ));
                }
            }
        }
        if let Some(label) =
            label_column(values.keys().map(String::as_str)).and_then(|column| values[column].as_i64())
        {
            members.push(("cls".into(), label.to_string().into()));
        }
        if let Some(text) = TEXT_COLUMNS.iter().find_map(|column| values.get(*column)?.as_str()) {
            members.push(("txt".into(), text.into()));
        }
        if !values.is_empty() && members.iter().any(|(extension, _)| extension == "json") {
            members
                .iter_mut()
                .filter(|(extension, _)| extension == "json")
                .for_each(|(extension, _)| extension.insert_str(0, "json."));
        }
        if !values.is_empty() || members.is_empty() {
            members.push(("json".into(), Value::Object(values).to_string().into()));
        }
        let key = format!(
            "{}{row:09}",
            if stem.is_empty() || stem.ends_with('/') { stem.into() } else { format!("{stem}/") }
        );
        for (extension, bytes) in members {
            let origin = self.spool(&bytes)?;
            self.progress.advance(bytes.len() as u64);
            self.add(format!("{key}.{extension}").into(), bytes.len() as u64, origin);
            self.input.files.last_mut().into_iter().for_each(|file| file.key = 0..key.len() as u32);
        }
        Ok(())
    }
}

/// JSON has no NaN or infinity, so they become text, which `Float` reads back.
pub fn real(value: f64) -> Value {
    serde_json::Number::from_f64(value).map_or_else(|| value.to_string().into(), Value::Number)
}
