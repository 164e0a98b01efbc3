//! Subsets of a dataset, and the files that they are saved in.

use std::sync::Arc;

use super::selection::{Bitmap, Selection};
use super::{Dataset, View};
use crate::format::Digester;
use crate::format::subset::{self, Step};
use crate::{Result, ensure, error};

/// Adds numbers, none of which may have come before.
pub fn select(bitmap: &mut Bitmap, numbers: impl IntoIterator<Item = u64>) -> Result<()> {
    match numbers.into_iter().find(|&number| !bitmap.insert(number)) {
        Some(number) => Err(error!(
            Usage,
            "the subset names sample {number} twice; to repeat samples, use Mix(repeats=...)"
        )),
        None => Ok(()),
    }
}

impl Dataset {
    /// The samples with these numbers, in the parent's order.
    pub fn subset(parent: Arc<Self>, numbers: Bitmap) -> Result<Self> {
        parent.check_fixed("a subset of it would too; take subsets of its sources, and mix those")?;
        let last =
            numbers.max().ok_or_else(|| error!(Usage, "the subset is empty; select at least one sample"))?;
        ensure!(
            last < parent.samples,
            Usage,
            "the subset names sample {last}, but there are only {}",
            parent.samples
        );
        let mut digester = Digester::default();
        digester.bytes("subset").digest(parent.numbering);
        for number in &numbers {
            digester.number(number);
        }
        let samples = numbers.len();
        let view = View::Subset { parent: parent.clone(), selection: Arc::new(Selection::new(numbers)) };
        Ok(Self { samples, numbering: digester.finish(), ..parent.with_view(view) })
    }

    /// The selections that led to it, from the first.
    fn steps(&self) -> Vec<Step<&Bitmap>> {
        let View::Subset { parent, selection } = &self.view else { return Vec::new() };
        let mut steps = parent.steps();
        steps.push(Step { parent: parent.numbering, numbers: selection.bitmap() });
        steps
    }

    pub fn encode_subset(&self) -> Result<Vec<u8>> {
        let steps = self.steps();
        ensure!(!steps.is_empty(), Usage, "only a subset can be saved, and this is a whole dataset or a Mix");
        Ok(subset::encode(&steps))
    }

    /// The subset that was saved, given any of the datasets that it was taken from.
    pub fn decode_subset(parent: Arc<Self>, bytes: &[u8]) -> Result<Arc<Self>> {
        let steps = subset::decode(bytes)?;
        let first = steps.iter().position(|step| step.parent == parent.numbering).ok_or_else(|| {
            error!(
                Usage,
                "the subset was taken from another dataset; load it before any other subset or missing=\"drop\", \
                 and make it again if shards were added or changed"
            )
        })?;
        steps
            .into_iter()
            .skip(first)
            .try_fold(parent, |parent, step| Self::subset(parent, step.numbers).map(Arc::new))
    }
}
