//! TFRecord files of `tf.train.Example`.

use std::collections::BTreeMap;
use std::io::Read;

use prost::Message;
use serde_json::Value;

use super::Gatherer;
use super::record::{self, Cell};
use crate::format::{array, compression, crc32c};
use crate::store::{Location, Reader};
use crate::{Error, Result, ensure, error};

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

/// The next record: a length and the data, each followed by its checksum.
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

fn one_or_list(mut values: Vec<Value>) -> Cell {
    Cell::Value(if values.len() == 1 { values.remove(0) } else { values.into() })
}

fn cells(record: &[u8], columns: &mut record::Columns) -> Result<Vec<(String, Cell)>> {
    let example =
        Example::decode(record).map_err(|cause| error!(Data, "it is not a tf.train.Example ({cause})"))?;
    ensure!(
        example.feature_lists.is_none(),
        Data,
        "it is a SequenceExample, and only tf.train.Example can be packed"
    );
    let mut cells = Vec::new();
    for (column, Feature { bytes, floats, integers }) in example.features.unwrap_or_default().feature {
        let Some(BytesList { value: items }) = bytes else {
            let floats =
                floats.into_iter().flat_map(|list| list.value).map(|value| record::real(value.into()));
            cells.push((
                column,
                one_or_list(
                    floats.chain(integers.into_iter().flat_map(|list| list.value).map(Value::from)).collect(),
                ),
            ));
            continue;
        };
        // The format does not tell text from other bytes. A column that has once held others stays bytes.
        let is_text = |item: &Vec<u8>| {
            std::str::from_utf8(item)
                .is_ok_and(|text| !text.contains(|it: char| it.is_control() && !it.is_whitespace()))
        };
        if !columns.blobs.contains(&column) && items.iter().all(is_text) {
            cells.push((
                column,
                one_or_list(items.iter().map(|item| String::from_utf8_lossy(item).into()).collect()),
            ));
            continue;
        }
        let name = |at: usize, count| if count == 1 { column.clone() } else { format!("{column}_{at}") };
        let count = items.len();
        cells.extend(
            items.into_iter().enumerate().map(|(at, item)| (name(at, count), Cell::Blob(item, None))),
        );
        columns.blobs.insert(column);
    }
    Ok(cells)
}

pub fn read(location: &Location, stem: &str, gatherer: &mut Gatherer<'_>) -> Result<()> {
    let mut input = compression::plain(Reader::open(location)?)?;
    for number in 0.. {
        let located = |error: Error| error.at(format_args!("record {number}"));
        let Some(record) = next_record(&mut input).map_err(located)? else { break };
        let cells = cells(&record, &mut gatherer.columns).map_err(located)?;
        gatherer.add_record(stem, number, cells)?;
    }
    Ok(())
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
        assert!(
            damaged_copies(&record).filter(|copy| cells(copy, &mut Default::default()).is_err()).count() > 0
        );
    }
}
