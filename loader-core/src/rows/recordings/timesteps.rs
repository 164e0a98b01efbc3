//! One row for each step of each episode. An episode is a sample whose arrays have a row for each step.

use std::sync::Arc;

use loader_base::{Result, ensure, error, text};
use loader_format::index::columns::LENGTH;
use loader_format::values::{Value, Values};
use loader_format::{Digest, Digester};

use super::{Numbering, SAMPLE, START, column_of};
use crate::dataset::Dataset;
use crate::dataset::selection::Bitmap;
use crate::dataset::strands::RUN_BYTES;
use crate::rows::{Extent, RowCache, RowShape, Rows, Segment, columns};

/// If the caller names no array, this one counts the steps wherever it exists.
const ACTIONS: &str = "action.npy";

pub struct Timesteps {
    dataset: Arc<Dataset>,
    steps: Numbering,
    digest: Digest,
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
        let mut digester = Digester::default();
        digester.bytes("timesteps").digest(dataset.digest());
        let digest = steps.iter().fold(&mut digester, |digester, &count| digester.number(count)).finish();
        Ok(Self { steps: Numbering::new(steps, "steps")?, dataset, digest })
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
        self.digest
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
            START => column_of(rows.iter().map(|row| Value::Int(self.steps.locate(row).1 as i64))),
            _ => columns::values(self, name, rows),
        }
    }
}
