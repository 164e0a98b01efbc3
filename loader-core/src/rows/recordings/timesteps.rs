//! One row for each step of each episode. An episode is a sample whose arrays have a row for each step.

use std::sync::Arc;

use loader_base::{Result, ensure, error, interrupt, text};
use loader_format::chosen;
use loader_format::index::columns::{BYTES, LENGTH};
use loader_format::values::{Value, Values};
use loader_format::{Digest, Digester};

use super::{Numbering, SAMPLE, SAMPLES_AT_ONCE, START, check_index_version, column_of};
use crate::dataset::selection::Bitmap;
use crate::dataset::strands::RUN_BYTES;
use crate::dataset::{Dataset, members};
use crate::fetch::direct::{self, StoredMember};
use crate::rows::{Extent, RowCache, RowShape, Rows, Segment, columns};

/// If the caller names no array, this one counts the steps wherever it exists.
const ACTIONS: &str = "action.npy";

pub struct Timesteps {
    dataset: Arc<Dataset>,
    steps: Numbering,
    /// The array that counts the steps.
    extension: String,
}

/// Returns the length of an array in each sample.
fn lengths(dataset: &Dataset, extension: &str) -> Result<Vec<u64>> {
    let length = |(sample, value)| match value {
        Value::Int(steps @ 0..) => Ok(steps as u64),
        _ => Err(error!(
            Data,
            "{} has no {extension} with a row for each step; leave it out with a subset, or name the array that counts \
             the steps with ext=",
            dataset.describe(sample, &Arc::default())
        )),
    };
    (0..).zip(dataset.column(&format!("{extension}.{LENGTH}"))?.iter()).map(length).collect()
}

impl Timesteps {
    /// `extension` names the array that counts the steps. Without it, that is the actions, or else all arrays must agree.
    pub fn new(dataset: Arc<Dataset>, extension: Option<&str>) -> Result<Self> {
        check_index_version(&dataset)?;
        let mut arrays =
            Vec::from_iter(dataset.members_with(LENGTH).into_iter().filter(|it| it.ends_with("npy")));
        ensure!(
            !arrays.is_empty(),
            Usage,
            "Timesteps needs episodes, whose .npy members have a row for each step; for parts of recordings, use Clips"
        );
        let wanted = extension.unwrap_or(ACTIONS);
        match arrays.iter().find(|it| **it == wanted || it.strip_suffix(".npy") == Some(wanted)) {
            Some(&named) => arrays = vec![named],
            None => ensure!(
                extension.is_none(),
                Usage,
                "there is no array {wanted:?}, only {}",
                text::first_few(&arrays)
            ),
        }
        let steps = lengths(&dataset, arrays[0])?;
        for other in &arrays[1..] {
            ensure!(
                lengths(&dataset, other)? == steps,
                Usage,
                "{} and {other} differ in length; name the array that counts the steps with ext=",
                arrays[0]
            );
        }
        Ok(Self { steps: Numbering::new(steps, "steps")?, extension: arrays[0].into(), dataset })
    }

    /// Returns the digest that the steps would have on the first samples, which have this digest.
    fn digest_on(&self, dataset: Digest, samples: u64) -> Digest {
        Digester::default()
            .bytes("timesteps")
            .digest(dataset)
            .number(self.steps.parts_before(samples))
            .finish()
    }

    /// Returns the line of each of these steps in `NAME.jsonl`, which takes reading that member. An episode that has
    /// `NAME.txt` instead has that text in every step.
    fn lines(&self, name: &str, rows: &Bitmap) -> Result<Values> {
        let extensions = [format!("{name}.jsonl"), format!("{name}.txt")];
        let (_net, mut cache) = (loader_store::net::lease(), RowCache::for_one_caller(Arc::default()));
        let mut places = rows.iter().map(|row| self.steps.locate(row)).peekable();
        let samples = Vec::from_iter(places.clone().map(|(sample, _)| sample).collect::<Bitmap>());
        let mut values = Values::default();
        for samples in samples.chunks(SAMPLES_AT_ONCE) {
            interrupt::check()?;
            let listed = cache.listed(&samples.iter().map(|&it| (&*self.dataset, it)).collect::<Vec<_>>())?;
            let (mut stored, mut are_texts) = (Vec::new(), Vec::new());
            for (&sample, listed) in samples.iter().zip(listed) {
                let listed = listed?;
                let found = members::find(&listed, &extensions);
                are_texts.push(found.map(|(_, member)| *member.extension == *extensions[1]));
                stored.extend(found.map(|(part, member)| StoredMember {
                    shard: self.dataset.locate(sample).shard_of_part(part),
                    entry: member.entry,
                    key: listed[0].key.clone(),
                }));
            }
            let mut read = direct::read_members(&Vec::from_iter(&stored), &Arc::default())?.into_iter();
            for (&sample, is_text) in samples.iter().zip(are_texts) {
                let member = is_text.and_then(|_| read.next()).transpose()?.unwrap_or_default();
                let text = String::from_utf8_lossy(&member);
                let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
                while let Some((_, step)) = places.next_if(|&(owner, _)| owner == sample) {
                    values.push(&match lines.get(step as usize) {
                        _ if is_text == Some(true) => Value::Text(member[..].into()),
                        Some(line) => chosen::parse_value(line)?,
                        None => Value::Missing,
                    })?;
                }
            }
        }
        Ok(values)
    }
}

impl Rows for Timesteps {
    fn dataset(&self) -> &Arc<Dataset> {
        &self.dataset
    }

    fn count(&self) -> u64 {
        self.steps.count
    }

    fn digest(&self) -> Digest {
        self.digest_on(self.dataset.digest(), self.dataset.samples())
    }

    fn before_append(&self, digest: Digest) -> Result<Option<Arc<dyn Rows>>> {
        let earlier =
            self.dataset.before_append(|dataset, samples| self.digest_on(dataset, samples) == digest);
        earlier.map(|it| Ok(Arc::new(Self::new(it, Some(&self.extension))?) as _)).transpose()
    }

    fn shape(&self) -> &RowShape {
        &RowShape::Step
    }

    fn segments(&self, row: u64, _: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        let (sample, step) = self.steps.locate(row);
        out.push(Segment { sample, extent: Extent::Step { step, of: self.steps.parts_of(sample) } });
        Ok(())
    }

    fn sample_of(&self, row: u64) -> Option<u64> {
        Some(self.steps.locate(row).0)
    }

    /// Neighbouring steps are nearly the same, so the shuffle must not take them in runs. This size makes a run one row.
    fn nominal_size(&self) -> u64 {
        RUN_BYTES
    }

    fn column_names(&self) -> Vec<String> {
        [SAMPLE, START].map(String::from).into_iter().chain(self.dataset.column_names()).collect()
    }

    fn column(&self, name: &str, rows: &Bitmap) -> Result<Values> {
        match name {
            _ if self.dataset.members_with(BYTES).contains(&*format!("{name}.jsonl")) => {
                self.lines(name, rows)
            }
            START => column_of(rows.iter().map(|row| Value::Int(self.steps.locate(row).1 as i64))),
            _ => columns::values(self, name, rows),
        }
    }
}
