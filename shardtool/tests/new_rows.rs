//! A kind of row needs nothing but the trait `Rows`. `Heads` is the example of `docs/architecture.md`.

use std::sync::Arc;

use loader_base::{Result, ensure, error};
use loader_core::codec::{Field, Fields};
use loader_core::dataset::Dataset;
use loader_core::dataset::{OpenOptions, Opened};
use loader_core::driver::{Driver, Settings};
use loader_core::order::{Batching, Shuffle};
use loader_core::rows::blend::{Amounts, Blend};
use loader_core::rows::{Data, views};
use loader_core::rows::{RowCache, RowShape, Rows, Segment};
use loader_fields::NamedCodec;
use loader_format::npy;
use loader_format::values::Value;
use loader_format::{Digest, Digester};
use loader_store::{Location, cache};
use serde_json::json;
use shardtool::write::{Writer, WriterOptions};
use tempfile::TempDir;

/// Each row is the beginning of one sample's tokens.
pub struct Heads {
    dataset: Arc<Dataset>,
    shape: RowShape,
    length: u64,
    /// The number of tokens that each sample has.
    sample_lengths: Vec<u64>,
}

impl Heads {
    pub fn new(dataset: Arc<Dataset>, length: u64) -> Result<Self> {
        let has_bundles = dataset.column_names().iter().any(|name| name == "lengths.npy.length");
        ensure!(!has_bundles, Usage, "these samples hold several documents; pack them with --separate");
        let column = dataset.column("tokens.npy.length")?;
        let length_of = |value| match value {
            Value::Int(tokens @ 1..) => Ok(tokens as u64),
            _ => Err(error!(Data, "a sample has no tokens; leave it out with a subset")),
        };
        let sample_lengths = column.iter().map(length_of).collect::<Result<_>>()?;
        let shape = RowShape::Tokens { length, extension: "tokens.npy".into(), multiple_of: 1 };
        Ok(Self { dataset, shape, length, sample_lengths })
    }
}

impl Rows for Heads {
    fn dataset(&self) -> &Arc<Dataset> {
        &self.dataset
    }

    fn count(&self) -> u64 {
        self.dataset.samples()
    }

    fn digest(&self) -> Digest {
        Digester::default().bytes("heads").digest(self.dataset.digest()).number(self.length).finish()
    }

    fn shape(&self) -> &RowShape {
        &self.shape
    }

    fn segments(&self, row: u64, _: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        let tokens = self.sample_lengths[row as usize];
        out.push(Segment::elements(row, 0..tokens.min(self.length), tokens));
        Ok(())
    }
}

const SAMPLES: u64 = 40;
const LENGTH: u64 = 6;

/// Sample `n` has `n + 1` tokens, which count up from `100 * n + 1`.
fn tokens_of(sample: u64) -> impl Iterator<Item = u16> {
    (1..=sample + 1).map(move |place| (100 * sample + place) as u16)
}

fn heads(options: &OpenOptions) -> (Arc<dyn Rows>, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::new(&Location::local(folder.path()).unwrap(), WriterOptions::default()).unwrap();
    for sample in 0..SAMPLES {
        let bytes: Vec<u8> = tokens_of(sample).flat_map(u16::to_le_bytes).collect();
        let array = npy::encode("u2", &[bytes.len() / 2], &bytes);
        writer.write(sample.to_string().as_bytes(), &[("tokens.npy", &array)]).unwrap();
    }
    writer.finish().unwrap();
    let Opened::Indexed(dataset) = Opened::open(&[folder.path().display().to_string()], options).unwrap()
    else {
        panic!("the dataset has an index")
    };
    (Arc::new(Heads::new(dataset, LENGTH).unwrap()), folder)
}

fn driver(data: Data) -> Arc<Driver> {
    let shape = json!({"length": LENGTH, "flat": false, "multiple_of": 1});
    let codec = json!({"tokens": {"shape": shape, "array": "tokens.npy", "dtype": "uint16", "pad": "0"}});
    let field = json!({"name": "x", "extensions": [], "missing": "error", "codec": codec});
    let field = serde_json::from_value::<Field<NamedCodec>>(field).unwrap().resolve(NamedCodec::into_codec);
    let batching = Batching { shuffle: Shuffle::Strands, ..Batching::new(4) };
    Driver::new(data, Fields::Named(vec![field]), Settings::new(batching)).unwrap()
}

/// Returns the source and the sample of each row of up to so many steps, and checks the row's tokens.
fn read(driver: &Arc<Driver>, steps: usize) -> Vec<(u16, u64)> {
    let (mut iteration, mut rows) = (driver.begin().unwrap(), Vec::new());
    for (batch, _) in std::iter::from_fn(|| iteration.next_batch().unwrap()).take(steps) {
        let tokens =
            batch.decoded.columns[0].1.slot().bytes().as_chunks().0.iter().map(|it| u16::from_le_bytes(*it));
        for (row, tokens) in batch.rows.iter().zip(tokens.collect::<Vec<_>>().chunks(LENGTH as usize)) {
            let sample = u64::from(tokens[0] / 100);
            assert_eq!(tokens, tokens_of(sample).chain([0; 6]).take(LENGTH as usize).collect::<Vec<_>>());
            rows.push((row.id.source, sample));
        }
    }
    rows
}

#[test]
fn a_new_kind_of_row_has_exact_epochs_and_resumes() {
    let (rows, _folder) = heads(&OpenOptions::default());
    let (first, second) = (driver(Data::Rows(rows.clone())), driver(Data::Rows(rows.clone())));
    let mut seen = read(&first, 3);
    second.load_state(&first.state()).unwrap();
    seen.extend(read(&second, usize::MAX));
    assert_eq!(seen, read(&driver(Data::Rows(rows)), usize::MAX));
    seen.sort_unstable();
    assert_eq!(seen, (0..SAMPLES).map(|sample| (0, sample)).collect::<Vec<_>>());
}

#[test]
fn it_has_subsets_and_blends() {
    let (rows, _folder) = heads(&OpenOptions::default());
    let few = views::subset(&rows, [3, 9].into_iter().collect()).unwrap();
    let named = vec![("all".into(), Data::Rows(rows)), ("few".into(), Data::Rows(few))];
    let blend = Blend::new(named, &Amounts::Shares(vec![3.0, 1.0]), &[]).unwrap();
    let seen = read(&driver(Data::Blended(blend.into())), 8);
    let mut of_few: Vec<u64> =
        seen.iter().filter(|(source, _)| *source == 1).map(|&(_, sample)| sample).collect();
    of_few.sort_unstable();
    assert_eq!(of_few, [3, 3, 3, 3, 9, 9, 9, 9]);
}

#[test]
fn its_second_epoch_comes_from_the_cache() {
    let home = tempfile::tempdir().unwrap();
    let cache = cache::Settings::resolve(Some(home.path()), Some(1 << 30)).unwrap();
    let (rows, _folder) = heads(&OpenOptions { cache, ..OpenOptions::default() });
    read(&driver(Data::Rows(rows.clone())), usize::MAX);
    let again = driver(Data::Rows(rows));
    assert_eq!(read(&again, usize::MAX).len() as u64, SAMPLES);
    assert!(again.report().cache.bytes > 0 && again.report().file.bytes == 0);
}
