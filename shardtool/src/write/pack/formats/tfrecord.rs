//! TFRecord files of `tf.train.Example`.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};

use loader_base::{Error, Result, ensure, error};
use loader_format::{Dtype, array, compression, crc32c, json};
use loader_store::{Location, Reader};
use prost::Message;

use super::first_bytes;
use super::pieces::{Content, FileKind, Piece, Row, RowReader, SourceFile, Sources};
use super::record::Cell;

/// The most that a protocol buffer can hold.
const MAX_RECORD: u64 = 2 << 30;

#[derive(Message)]
struct Example {
    #[prost(message, tag = 1)]
    features: Option<Features>,
    /// Only a `SequenceExample` has this.
    #[prost(bytes = "vec", optional, tag = 2)]
    feature_lists: Option<Vec<u8>>,
}

#[derive(Message)]
struct Features {
    #[prost(btree_map = "string, message", tag = 1)]
    feature: BTreeMap<String, Feature>,
}

#[derive(Message, PartialEq)]
struct Feature {
    #[prost(message, tag = 1)]
    bytes: Option<BytesList>,
    #[prost(message, tag = 2)]
    floats: Option<FloatList>,
    #[prost(message, tag = 3)]
    integers: Option<IntegerList>,
}

#[derive(Message, PartialEq)]
struct BytesList {
    #[prost(bytes = "vec", repeated, tag = 1)]
    value: Vec<Vec<u8>>,
}

#[derive(Message, PartialEq)]
struct FloatList {
    #[prost(float, repeated, tag = 1)]
    value: Vec<f32>,
}

#[derive(Message, PartialEq)]
struct IntegerList {
    #[prost(int64, repeated, tag = 1)]
    value: Vec<i64>,
}

fn masked(bytes: &[u8]) -> [u8; 4] {
    crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// Reads the next record, which is a length and the data, each followed by its checksum.
fn next_record(input: &mut impl Read) -> Result<Option<Vec<u8>>> {
    // The buffer grows with what is really there, and not with what a length claims.
    let mut read = |count: u64| {
        let mut bytes = Vec::new();
        input
            .take(count)
            .read_to_end(&mut bytes)
            .map(|_| bytes)
            .map_err(|cause| Error::io("read", "it", cause))
    };
    let head = read(12)?;
    if head.is_empty() {
        return Ok(None);
    }
    ensure!(head.len() == 12, Data, "the file was cut short");
    ensure!(masked(&head[..8]) == head[8..], Data, "its length is damaged, or this is no TFRecord file");
    let length = u64::from_le_bytes(array(&head, 0));
    ensure!(length <= MAX_RECORD, Data, "it is over the 2 GiB limit");
    let mut data = read(length + 4)?;
    ensure!(data.len() as u64 == length + 4, Data, "the file was cut short");
    let stored = data.split_off(length as usize);
    ensure!(masked(&data) == stored[..], Data, "its checksum is wrong, so the file is damaged");
    Ok(Some(data))
}

/// Guesses whether an item is text, because the format does not tell text from other bytes.
fn text_or_bytes(item: Vec<u8>) -> Cell {
    let is_text = |text: &str| !text.contains(|letter: char| letter.is_control() && !letter.is_whitespace());
    match String::from_utf8(item) {
        Ok(text) if is_text(&text) => Cell::MaybeText(text),
        Ok(other) => Cell::blob(other.into_bytes(), None),
        Err(other) => Cell::blob(other.into_bytes(), None),
    }
}

pub(crate) fn cells(record: &[u8]) -> Result<Vec<(String, Cell)>> {
    let example =
        Example::decode(record).map_err(|cause| error!(Data, "it is not a tf.train.Example ({cause})"))?;
    ensure!(
        example.feature_lists.is_none(),
        Data,
        "it is a SequenceExample, and only tf.train.Example can be packed"
    );
    let mut cells = Vec::new();
    for (column, Feature { bytes, floats, integers }) in example.features.unwrap_or_default().feature {
        let bytes = bytes.into_iter().flat_map(|list| list.value).map(text_or_bytes);
        let floats = floats.into_iter().flat_map(|list| list.value);
        let floats = floats.map(|value| Cell::Numbers(json::real(value.into()), Dtype::Float32));
        let integers = integers.into_iter().flat_map(|list| list.value);
        let integers = integers.map(|value| Cell::Numbers(value.into(), Dtype::Int64));
        cells.push((column, Cell::Feature(bytes.chain(floats).chain(integers).collect())));
    }
    Ok(cells)
}

/// Returns whether a file is uncompressed. A plain file may begin like a compressed one, so only its checksum tells.
fn is_plain(head: &[u8]) -> bool {
    head.len() >= 12 && masked(&head[..8]) == head[8..12]
}

pub fn open(location: &Location) -> Result<Examples> {
    let mut input = Reader::open(location)?;
    let mut head = Vec::new();
    input.by_ref().take(12).read_to_end(&mut head).map_err(|cause| Error::io("read", location, cause))?;
    let is_plain = is_plain(&head);
    // zlib has no signature: its first byte names the method, and its first two are a multiple of 31.
    let is_zlib = matches!(head[..], [first, second, ..] if first & 0x0f == 8 && u16::from_be_bytes([first, second]) % 31 == 0);
    let input = Cursor::new(head).chain(input);
    let input: Box<dyn Read> = match (is_plain, is_zlib) {
        (true, _) => Box::new(input),
        (false, true) => Box::new(flate2::bufread::ZlibDecoder::new(input)),
        (false, false) => compression::plain(input)?,
    };
    Ok(Examples { input, count: 0 })
}

/// Makes the whole file one piece, because only the record before it says where a record begins.
pub fn cut(location: &Location, stem: &str) -> Result<Sources> {
    let file = SourceFile::new(location, stem, FileKind::TfRecord)?;
    let piece = Piece::whole(file.estimated_size(!is_plain(&first_bytes(location)?)));
    Ok(Sources::of_file(file, [piece]))
}

pub struct Examples {
    input: Box<dyn Read>,
    count: u64,
}

impl RowReader for Examples {
    fn next_row(&mut self) -> Result<Option<Row>> {
        let number = self.count;
        let record =
            next_record(&mut self.input).map_err(|error| error.at(format_args!("record {number}")))?;
        self.count += 1;
        Ok(record.map(|record| Row::new(number, Content::Example(record))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write::pack::formats::damaged_copies;

    #[test]
    fn damage_is_caught_by_a_checksum_and_is_harmless_behind_one() {
        let feature = Feature {
            bytes: Some(BytesList { value: vec![b"a".into(), vec![0xff]] }),
            floats: Some(FloatList { value: vec![0.5] }),
            integers: Some(IntegerList { value: vec![-1] }),
        };
        let record = Example {
            features: Some(Features { feature: [("x".into(), feature)].into() }),
            feature_lists: None,
        }
        .encode_to_vec();
        let length = (record.len() as u64).to_le_bytes();
        let file = [&length[..], &masked(&length), &record, &masked(&record)].concat();
        assert!(damaged_copies(&file).all(|copy| next_record(&mut &copy[..]).is_ok() == (copy == file)));
        assert_eq!(next_record(&mut &file[..]).unwrap(), Some(record.clone()));
        assert!(damaged_copies(&record).filter(|copy| cells(copy).is_err()).count() > 0);
    }
}
