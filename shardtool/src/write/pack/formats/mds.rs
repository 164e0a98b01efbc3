//! MosaicML Streaming's MDS. Pickled columns are copied as bytes, and never loaded.

use std::io::Read;
use std::ops::Range;

use loader_base::{Error, Result, ensure, error, parallel};
use loader_format::{Dtype, compression, json, manifest};
use loader_store::{Location, Reader};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::pieces::{Content, FileKind, Piece, Row, RowReader, SourceFile, Sources};
use super::record::{self, Cell};

pub(crate) const INDEX: &str = "index.json";
/// Offsets in a shard have 32 bits.
const MAX_SHARD: u64 = 1 << 32;
/// This is numpy's limit on the axes of an array.
const MAX_AXES: usize = 64;

#[derive(Deserialize)]
struct Index {
    shards: Vec<MdsShard>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MdsShard {
    #[serde(flatten)]
    layout: MdsLayout,
    samples: u32,
    compression: Option<String>,
    raw_data: Stored,
    zip_data: Option<Stored>,
}

#[derive(Clone, Serialize, Deserialize)]
struct MdsLayout {
    column_names: Vec<String>,
    column_encodings: Vec<String>,
    column_sizes: Vec<Option<usize>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    basename: String,
    bytes: u64,
}

/// Takes little-endian values off the front of some bytes.
struct Front<'a>(&'a [u8]);

impl<'a> Front<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, size: usize) -> Option<usize> {
        Some(self.take(size)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn numbers(&mut self, count: usize, size: usize) -> Option<Vec<usize>> {
        (0..count).map(|_| self.number(size)).collect()
    }
}

fn dtype(name: &str) -> Option<Dtype> {
    serde_json::from_value(name.into()).ok()
}

fn npy(arguments: &str, bytes: &[u8]) -> Option<Vec<u8>> {
    let (mut arguments, mut front) = (arguments.split(':').filter(|it| !it.is_empty()), Front(bytes));
    let dtype = match arguments.next() {
        Some(name) => dtype(name)?,
        // The code is the width in bits, plus 1 if signed or 2 if a float.
        None => front
            .number(1)
            .and_then(|code| Dtype::from_code(&format!("{}{}", ["u", "i", "f"].get(code % 8)?, code / 8)))?,
    };
    let shape = match arguments.next() {
        Some(sides) => sides.split(',').map(|side| side.parse().ok()).collect::<Option<_>>()?,
        None => front.number(1).and_then(|code| front.numbers(code >> 2, 1 << (code & 3)))?,
    };
    shape
        .iter()
        .try_fold(dtype.size(), |size, &side| size.checked_mul(side))
        .filter(|&size| size == front.0.len())?;
    (shape.len() <= MAX_AXES).then(|| loader_format::npy::encode(dtype.code(), &shape, front.0))
}

/// Converts Pillow's raw pixels to a PNG. A palette is not stored, so its indices become grey.
fn png(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut front = Front(bytes);
    let (width, height, mode) = (front.number(4)? as u32, front.number(4)? as u32, front.number(4)?);
    let (colour, depth) = match front.take(mode)? {
        b"1" => (png::ColorType::Grayscale, png::BitDepth::One),
        b"L" | b"P" => (png::ColorType::Grayscale, png::BitDepth::Eight),
        b"LA" => (png::ColorType::GrayscaleAlpha, png::BitDepth::Eight),
        b"RGB" => (png::ColorType::Rgb, png::BitDepth::Eight),
        b"RGBA" => (png::ColorType::Rgba, png::BitDepth::Eight),
        _ => return None,
    };
    let mut out = Vec::new();
    let mut encoder = png::Encoder::new(&mut out, width, height);
    encoder.set_color(colour);
    encoder.set_depth(depth);
    encoder.set_compression(png::Compression::Fast);
    (u64::from(width) * u64::from(height) <= 8 * front.0.len() as u64).then_some(())?;
    encoder.write_header().ok()?.write_image_data(front.0).ok()?;
    Some(out)
}

fn decode(column: String, encoding: &str, bytes: &[u8], cells: &mut Vec<(String, Cell)>) -> Option<()> {
    let blob = |bytes: Vec<u8>, extension: &str| Cell::blob(bytes, Some(extension.into()));
    let text = || std::str::from_utf8(bytes).ok();
    let cell = match encoding {
        "bytes" => Cell::blob(bytes.into(), None),
        "jpeg" | "png" => blob(bytes.into(), record::sniff(bytes)?),
        "pil" => blob(png(bytes)?, "png"),
        "pkl" => blob(bytes.into(), "pkl"),
        "str" | "str_decimal" => Cell::Value(text()?.into()),
        "str_int" => Cell::Value(text()?.parse::<i64>().map_or(text()?.into(), Value::from)),
        "str_float" => Cell::Value(json::real(text()?.parse().ok()?)),
        "json" => Cell::Value(json::parse(text()?)?),
        "jpeg_array" | "jpegarray" | "list[jpeg]" | "list[png]" | "list[pil]" => {
            let (mut front, inner) =
                (Front(bytes), encoding.strip_prefix("list[").map(|rest| rest.trim_end_matches(']')));
            let count = front.take(if inner.is_some() { 4 } else { 0 }).and_then(|_| front.number(4))?;
            let mut sizes = front.numbers(count, 4)?.into_iter().enumerate();
            return sizes.try_for_each(|(at, size)| {
                decode(format!("{column}_{at}"), inner.unwrap_or("jpeg"), front.take(size)?, cells)
            });
        }
        _ if encoding.starts_with("ndarray") => blob(npy(&encoding["ndarray".len()..], bytes)?, "npy"),
        _ => {
            let from = dtype(if encoding == "int" { "int64" } else { encoding })
                .filter(|from| from.size() == bytes.len())?;
            let wide = |to| {
                let mut out = [0; 8];
                from.convert(bytes, to, &mut out).ok().map(|()| out)
            };
            Cell::Value(match from.code().as_bytes()[0] {
                b'f' => json::real(f64::from_le_bytes(wide(Dtype::Float64)?)),
                b'i' => i64::from_le_bytes(wide(Dtype::Int64)?).into(),
                _ => u64::from_le_bytes(wide(Dtype::Uint64)?).into(),
            })
        }
    };
    cells.push((column, cell));
    Some(())
}

/// Parses a sample, which holds the sizes of the columns that vary in size, and then all columns.
fn sample(bytes: &[u8], layout: &MdsLayout) -> Result<Vec<(String, Cell)>> {
    let (mut front, mut cells) = (Front(bytes), Vec::new());
    let sizes: Option<Vec<usize>> =
        layout.column_sizes.iter().map(|size| size.or_else(|| front.number(4))).collect();
    let sizes = sizes.filter(|sizes| {
        sizes.iter().try_fold(0usize, |sum, &size| sum.checked_add(size)) == Some(front.0.len())
    });
    let sizes = sizes
        .ok_or_else(|| error!(Data, "its columns do not add up to its size, so the shard is damaged"))?;
    for ((column, encoding), size) in layout.column_names.iter().zip(&layout.column_encodings).zip(sizes) {
        let decoded = front.take(size).and_then(|bytes| decode(column.clone(), encoding, bytes, &mut cells));
        decoded.ok_or_else(|| error!(Data, "column {column} cannot be read as {encoding}"))?;
    }
    Ok(cells)
}

/// Returns where a shard's samples are. A shard holds a count, the offset of each sample and of the end, and the samples.
fn split(shard: &[u8]) -> Result<Vec<Range<usize>>> {
    let mut front = Front(shard);
    let offsets = front.number(4).and_then(|count| front.numbers(count + 1, 4));
    let range = |ends: &[usize]| shard.get(ends[0]..ends[1]).map(|_| ends[0]..ends[1]);
    let samples = offsets.and_then(|offsets| offsets.windows(2).map(range).collect());
    samples.ok_or_else(|| error!(Data, "its table of samples is damaged"))
}

impl MdsShard {
    fn name(&self) -> &str {
        &self.zip_data.as_ref().unwrap_or(&self.raw_data).basename
    }

    fn check(&self) -> Result<()> {
        let (layout, name) = (&self.layout, self.name());
        let columns = layout.column_names.len();
        ensure!(
            layout.column_encodings.len() == columns && layout.column_sizes.len() == columns,
            Data,
            "its lists of columns differ in length"
        );
        ensure!(
            manifest::is_inside(name) && self.raw_data.bytes <= MAX_SHARD,
            Data,
            "the shard {name:?} is outside the dataset, or over 4 GiB"
        );
        let method = self.compression.as_deref().and_then(|it| it.split(':').next());
        ensure!(
            matches!(method, None | Some("zstd" | "gz" | "bz2")),
            Data,
            "its shards use {}; only zstd, gz and bz2 can be read",
            method.unwrap_or_default()
        );
        Ok(())
    }

    pub(crate) fn cells(&self, bytes: &[u8]) -> Result<Vec<(String, Cell)>> {
        sample(bytes, &self.layout)
    }
}

/// Cuts a dataset into pieces, one for each shard.
pub fn cut(index: &Location, stem: &str) -> Result<Sources> {
    let listed = serde_json::from_slice(&index.read(manifest::MAX_SIZE)?);
    let Index { shards } =
        listed.map_err(|cause| error!(Data, "it is not the index of an MDS dataset ({cause})"))?;
    let files = parallel::map(&shards, parallel::io_threads(), |shard| {
        shard.check()?;
        SourceFile::new(&index.split().0.join(shard.name()), stem, FileKind::Mds(shard.clone()))
    })?;
    let mut pieces = Vec::new();
    let mut rows = 0;
    for (file, shard) in shards.iter().enumerate() {
        pieces.push(Piece { file, range: None, first_row: Some(rows), size: shard.raw_data.bytes });
        rows += u64::from(shard.samples);
    }
    Ok(Sources { files, pieces, ..Sources::default() })
}

pub struct Samples {
    bytes: Vec<u8>,
    ranges: std::iter::Enumerate<std::vec::IntoIter<Range<usize>>>,
}

impl Samples {
    pub fn open(location: &Location, shard: &MdsShard) -> Result<Self> {
        let input: Box<dyn Read> = match shard.compression {
            Some(_) => compression::plain(Reader::open(location)?)?,
            None => Box::new(Reader::open(location)?),
        };
        let mut bytes = Vec::new();
        let read = input.take(shard.raw_data.bytes + 1).read_to_end(&mut bytes);
        read.map_err(|cause| Error::io("read", location, cause))?;
        ensure!(
            bytes.len() as u64 == shard.raw_data.bytes,
            Data,
            "it does not have the size that is listed, so it was cut or replaced"
        );
        let ranges = split(&bytes)?;
        ensure!(
            ranges.len() == shard.samples as usize,
            Data,
            "it does not have as many samples as are listed, so it was damaged or replaced"
        );
        Ok(Self { bytes, ranges: ranges.into_iter().enumerate() })
    }
}

impl RowReader for Samples {
    fn next_row(&mut self) -> Result<Option<Row>> {
        let Some((number, range)) = self.ranges.next() else { return Ok(None) };
        Ok(Some(Row::new(number as u64, Content::Mds(self.bytes[range].into()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write::pack::formats::damaged_copies;

    #[test]
    fn a_damaged_shard_is_read_or_refused() {
        let words =
            |numbers: &[u32]| numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<u8>>();
        let picture = [words(&[2, 1, 1]), b"Lab".to_vec()].concat();
        let columns = [
            ("ndarray", vec![17, 2 << 2, 1, 2, 1, 0, 2, 0]),
            ("list[pil]", [words(&[0, 1, picture.len() as u32]), picture.clone()].concat()),
            ("pil", picture),
            ("float16", vec![0, 60]),
            ("json", b"[1]".to_vec()),
        ];
        let names = || columns.iter().map(|(name, _)| (*name).to_owned()).collect();
        let layout = MdsLayout {
            column_names: names(),
            column_encodings: names(),
            column_sizes: vec![None; columns.len()],
        };
        let sizes: Vec<u32> = columns.iter().map(|(_, bytes)| bytes.len() as u32).collect();
        let row = [words(&sizes), columns.iter().flat_map(|(_, bytes)| bytes.clone()).collect()].concat();
        let shard = [words(&[1, 12, 12 + row.len() as u32]), row].concat();
        let read = |shard: &[u8]| {
            split(shard)?
                .into_iter()
                .map(|range| Ok(sample(&shard[range], &layout)?.len()))
                .sum::<Result<usize>>()
        };
        assert_eq!(read(&shard), Ok(5));
        assert!(damaged_copies(&shard).filter(|copy| read(copy).is_err()).count() > 0);
    }
}
