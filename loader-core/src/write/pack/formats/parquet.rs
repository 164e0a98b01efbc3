//! Parquet, with the image and audio columns of Hugging Face's `datasets`.

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::Value;

use super::Gatherer;
use super::record::{self, Cell};
use crate::store::Location;
use crate::{Result, ensure, error};

fn holds_bytes(field: &Field) -> bool {
    match field {
        Field::Bytes(_) => true,
        Field::Group(group) => group.get_column_iter().any(|(_, field)| holds_bytes(field)),
        Field::ListInternal(list) => list.elements().iter().any(holds_bytes),
        _ => false,
    }
}

fn flatten(column: String, field: &Field, cells: &mut Vec<(String, Cell)>) -> Result<()> {
    let part = |wanted: &str| match field {
        Field::Group(group) if group.len() == 2 => {
            group.get_column_iter().find(|(name, _)| *name == wanted).map(|(_, part)| part)
        }
        _ => None,
    };
    match (field, part("bytes"), part("path")) {
        (_, Some(Field::Bytes(bytes)), Some(path)) => {
            let path = if let Field::Str(path) = path { Some(path) } else { None };
            let named = path
                .and_then(|path| path.rsplit_once('.'))
                .map(|(_, extension)| extension.to_ascii_lowercase());
            let named = named.filter(|it| {
                (1..8).contains(&it.len()) && it.bytes().all(|byte| byte.is_ascii_alphanumeric())
            });
            cells.extend(path.map(|path| (format!("{column}_path"), Cell::Value(path.as_str().into()))));
            cells.push((
                column,
                Cell::Blob(bytes.data().into(), record::sniff(bytes.data()).map(Into::into).or(named)),
            ));
        }
        (_, Some(Field::Null), Some(Field::Str(path))) => {
            return Err(error!(
                Data,
                "column {column} holds only the path {path}; write the table with its files embedded, or pack their folder"
            ));
        }
        (Field::Bytes(bytes), ..) => cells.push((column, Cell::Blob(bytes.data().into(), None))),
        (Field::Group(group), ..) if holds_bytes(field) => {
            group
                .get_column_iter()
                .try_for_each(|(name, field)| flatten(format!("{column}_{name}"), field, cells))?;
        }
        (Field::ListInternal(list), ..) if holds_bytes(field) => {
            list.elements()
                .iter()
                .enumerate()
                .try_for_each(|(at, field)| flatten(format!("{column}_{at}"), field, cells))?;
        }
        (Field::Float(value), ..) => cells.push((column, Cell::Value(record::real((*value).into())))),
        (Field::Double(value), ..) => cells.push((column, Cell::Value(record::real(*value)))),
        _ => cells.push((column, Cell::Value(field.to_json_value()))),
    }
    Ok(())
}

/// The names of the label column's classes, if `datasets` wrote them.
fn classes(reader: &impl FileReader) -> Option<Vec<String>> {
    let pairs = reader.metadata().file_metadata().key_value_metadata()?;
    let described: Value =
        serde_json::from_str(pairs.iter().find(|pair| pair.key == "huggingface")?.value.as_ref()?).ok()?;
    let features = described["info"]["features"].as_object()?;
    serde_json::from_value(
        features[record::label_column(features.keys().map(String::as_str))?]["names"].clone(),
    )
    .ok()
}

pub fn read(location: &Location, stem: &str, gatherer: &mut Gatherer<'_>) -> Result<()> {
    let damaged = |cause| error!(Data, "it is not a whole Parquet file ({cause})");
    let reader = SerializedFileReader::new(gatherer.seekable(location)?).map_err(damaged)?;
    if let Some(found) = classes(&reader) {
        let same = *gatherer.input.classes.get_or_insert_with(|| found.clone()) == found;
        ensure!(same, Data, "it names its classes differently from the files before it; pack them apart");
    }
    // Rows may be whole images, so few are held at once.
    for (number, row) in (0..).zip(reader.get_row_iter(None).map_err(damaged)?.with_batch_size(64)) {
        let mut cells = Vec::new();
        match row
            .map_err(damaged)?
            .get_column_iter()
            .try_for_each(|(column, field)| flatten(column.clone(), field, &mut cells))
        {
            Ok(()) => gatherer.add_record(stem, number, cells)?,
            Err(fault) => gatherer.faults.push(fault.at(format_args!("{location}, row {number}"))),
        }
    }
    Ok(())
}
