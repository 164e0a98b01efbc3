//! A field needs nothing but a codec. These are written outside the crate, and `Histogram` is the example of
//! `docs/architecture.md`.

use std::sync::Arc;

use loader_base::{Kind, Result, ensure, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Field, Fields, Input, Needs, Outcome, Output};
use loader_core::dataset::{OpenOptions, Opened};
use loader_core::driver::{Batch, Driver, OnError, Settings};
use loader_core::order::Batching;
use loader_format::Dtype;
use loader_store::Location;
use shardtool::write::{Writer, WriterOptions};
use tempfile::TempDir;

const SAMPLES: u8 = 12;

/// How many of a member's bytes fall into each of `bins` equal ranges.
struct Histogram {
    bins: usize,
}

impl Codec for Histogram {
    fn output(&self) -> Output {
        Output::Fixed(ArrayType { dtype: Dtype::Int64, shape: vec![self.bins] })
    }

    fn cost(&self) -> Cost {
        Cost { ns_per_stored_byte: 1.0, ..Cost::default() }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        ensure!(!input.data.is_empty(), Sample, "it is empty; leave it out");
        let mut counts = vec![0i64; self.bins];
        for &byte in input.data {
            counts[usize::from(byte) * self.bins / 256] += 1;
        }
        let bytes: Vec<u8> = counts.iter().flat_map(|count| count.to_le_bytes()).collect();
        cell.write(&bytes)?;
        Ok(Outcome::Written)
    }
}

/// Runs a function as its decode, and gives its result as one byte.
struct Probe<F>(F);

impl<F: Fn(Input<'_>) -> Result<bool> + Send + Sync + 'static> Codec for Probe<F> {
    fn output(&self) -> Output {
        Output::Bytes
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        cell.write(&[self.0(input)?.into()])?;
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        Needs { decode_key: Some(0), ..Needs::default() }
    }
}

/// Sample `n` has `n` bytes of the value `20 * n`, so that the first is empty.
fn driver(fields: Vec<Field>) -> (Arc<Driver>, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::new(
        &Location::local(folder.path()).unwrap(),
        WriterOptions { shard_size: 1 << 20, ..WriterOptions::default() },
    )
    .unwrap();
    for number in 0..SAMPLES {
        let members = [("bin", &vec![20 * number; number.into()][..]), ("txt", &[number])];
        writer.write(format!("s{number}").as_bytes(), &members).unwrap();
    }
    writer.finish().unwrap();
    let data = Opened::open(&[folder.path().display().to_string()], &OpenOptions::default()).unwrap();
    let batching = Batching::new(SAMPLES.into());
    let settings = Settings { on_error: OnError::Substitute, max_skipped: 1.0, ..Settings::new(batching) };
    (Driver::new(data.into(), Fields::Named(fields), settings).unwrap(), folder)
}

fn first_batch(fields: Vec<Field>) -> Result<Batch> {
    let (driver, _folder) = driver(fields);
    Ok(driver.begin().unwrap().next_batch()?.unwrap().0)
}

fn counts(batch: &Batch) -> Vec<i64> {
    batch.decoded.columns[0]
        .1
        .slot()
        .bytes()
        .as_chunks()
        .0
        .iter()
        .map(|bytes| i64::from_le_bytes(*bytes))
        .collect()
}

#[test]
fn a_new_codec_gets_batching_and_substitutes() {
    let batch = first_batch(vec![Field::new("x", &["bin"], Histogram { bins: 2 })]).unwrap();
    let expected = |sample: i64| if 20 * sample < 128 { [sample, 0] } else { [0, sample] };
    assert_eq!(
        counts(&batch),
        batch.rows.iter().flat_map(|row| expected(row.id.index as i64)).collect::<Vec<_>>()
    );
    assert!(batch.rows[0].pad && batch.rows[0].id.index != 0);
    assert!(batch.faults[0].ends_with("sample \"s0\": field \"x\": it is empty; leave it out"));
}

#[test]
fn our_own_panic_is_never_skipped_and_a_librarys_is_a_bad_sample() {
    let fails_on_first = |data: &[u8]| *data.first().expect("out of bounds") > 0;
    let ours = Probe(move |input: Input<'_>| Ok(fails_on_first(input.data)));
    let failure = first_batch(vec![Field::new("x", &["bin"], ours)]).err().unwrap();
    assert_eq!(failure.kind(), Kind::Internal);
    assert_eq!(failure.to_string(), "internal error (out of bounds); please report it");

    let theirs = Probe(move |input: Input<'_>| error::foreign(|| fails_on_first(input.data)));
    assert_eq!(first_batch(vec![Field::new("x", &["bin"], theirs)]).unwrap().faults.len(), 1);
}

#[test]
fn fields_of_one_member_share_a_decode() {
    let must_decode = |input: Input<'_>| {
        let done: &mut Vec<usize> = input.per_sample.get();
        let shared_decode = input.sharing.map(|it| it.number);
        let is_first = shared_decode.is_none_or(|shared| !done.contains(&shared));
        done.extend(shared_decode);
        Ok(is_first)
    };
    let field = |name, member| Field::new(name, &[member], Probe(must_decode));
    let batch = first_batch(vec![field("a", "bin"), field("b", "txt"), field("c", "bin")]).unwrap();
    let decodes = batch.decoded.columns.iter().map(|(_, column)| column.slot().bytes().iter().sum::<u8>());
    assert_eq!(decodes.collect::<Vec<_>>(), [SAMPLES, SAMPLES, 0]);
}
