//! Reads one column of one shard: from its index, or from its Parquet file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use loader_base::stats::Meter;
use loader_base::{Error, Kind, Result, error};
use loader_format::chosen::{self, Footer};
use loader_format::index::columns::Contents;
use loader_format::index::members::MemberPage;
use loader_format::index::{SUFFIX, Summary};
use loader_format::values::{ValueType, Values};
use loader_store::{Location, Object};

use super::Shard;

/// The list of a file's columns nearly always fits in this much of its end.
const TAIL: u64 = 4 << 10;
/// A Parquet file that is thought to be no larger is read whole, in one request.
const SMALL_FILE: u64 = 256 << 10;
const LIKELY_TEXT_BYTES: u64 = 64;

/// Returns the file of chosen columns that goes with an index.
pub fn chosen_file(index: &Location) -> Location {
    let (folder, name) = index.split();
    let stem = name.strip_suffix(SUFFIX).unwrap_or(&name);
    folder.join(format!("{}/{stem}{}", chosen::FOLDER, chosen::SUFFIX))
}

pub(crate) fn old_index(shard: &Shard) -> Error {
    let catalog = &shard.catalog;
    let command = catalog.index_command(None);
    error!(
        Usage,
        "the indexes in {} have version 1, with no keys or columns; upgrade them with `{command}`",
        catalog.folder
    )
}

pub fn keys(shard: &Shard, meter: &Arc<Meter>) -> Result<Values> {
    shard.summary.index_size.ok_or_else(|| old_index(shard))?;
    let (page, _) = shard.blocks_blocking::<Arc<MemberPage>>(0..shard.summary.blocks(), meter)?;
    Ok((0..page.samples()).map(|row| page.key(row)).collect())
}

/// Reads the footer of a file, whose last bytes give the footer's length.
fn read_footer(
    size: u64,
    read: impl Fn(Range<u64>) -> Result<Vec<u8>>,
    length: impl Fn(&[u8]) -> Result<u64>,
) -> Result<Vec<u8>> {
    let tail = if size == 0 { Vec::new() } else { read(size.saturating_sub(TAIL)..size)? };
    match length(&tail)? {
        length if length <= TAIL => Ok(tail),
        length => read(size.saturating_sub(length)..size),
    }
}

/// Reads the list of an index's columns. `read` returns a byte range of the index.
pub fn contents(summary: &Summary, read: impl Fn(Range<u64>) -> Result<Vec<u8>>) -> Result<Contents> {
    let footer = read_footer(summary.index_length(), read, |tail| Contents::length(summary, tail))?;
    Contents::decode(summary, &footer)
}

pub fn built_in(shard: &Shard, name: &str, meter: &Arc<Meter>) -> Result<Values> {
    let summary = &shard.summary;
    summary.index_size.ok_or_else(|| old_index(shard))?;
    let read = |range| shard.index.read_blocking(range, meter);
    let load = || match contents(summary, read)?.columns.iter().find(|column| column.name == name) {
        Some(column) => column.decode(summary, &read(column.bytes.clone())?),
        None => Ok(Values::missing(summary.samples as usize)),
    };
    shard.once_more_if_damaged(|| load().map_err(|error| shard.index_error(error)))
}

pub fn chosen(shard: &Shard, name: &str, meter: &Arc<Meter>) -> Result<Values> {
    let (summary, catalog) = (&shard.summary, &shard.catalog);
    if !catalog.has_chosen(name) {
        return Ok(Values::missing(summary.samples as usize));
    }
    let file = chosen_file(&shard.index.object.location);
    let value_bytes =
        |it: &Option<ValueType>| if *it == Some(ValueType::Text) { LIKELY_TEXT_BYTES } else { 8 };
    let likely_size = summary.samples * catalog.columns.chosen.values().map(value_bytes).sum::<u64>();
    let load = || {
        let file = chosen_file(&shard.index.object.current());
        if likely_size <= SMALL_FILE {
            let whole = Bytes::from(file.read(chosen::MAX_SIZE)?);
            return Footer::decode(&whole, summary)?.column_of_file(name, &whole);
        }
        let size = file.size()?.ok_or_else(|| error!(NotFound, "there is no such file"))?;
        let object = Arc::new(Object::new(file.clone(), Some(size)));
        let read = |range| object.read_blocking(range, meter);
        let footer = Footer::decode(&read_footer(size, read, Footer::length)?, summary)?;
        let range = footer.range(name, size)?;
        footer.column(name, range.start, read(range)?.into())
    };
    shard.once_more_if_damaged(load).map_err(|error| match error.kind() {
        Kind::NotFound => {
            error!(NotFound, "{file} is missing; restore it, or run `{}`", catalog.index_command(Some(name)))
        }
        Kind::Data => error.at(&file),
        _ => error,
    })
}
