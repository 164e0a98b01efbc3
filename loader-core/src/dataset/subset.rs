//! Subsets of a dataset's samples.

use std::sync::Arc;

use loader_base::{Result, ensure, error};
use loader_format::{Digest, Digester};

use super::selection::{Bitmap, Selection};
use super::{Dataset, View};

/// Adds numbers to a bitmap, and refuses one that is there already.
pub fn select(bitmap: &mut Bitmap, numbers: impl IntoIterator<Item = u64>) -> Result<()> {
    match numbers.into_iter().find(|&number| !bitmap.insert(number)) {
        Some(number) => Err(error!(
            Usage,
            "the subset names sample {number} twice; to repeat samples, use Blend(repeats=...)"
        )),
        None => Ok(()),
    }
}

/// Checks the numbers of a subset of so many samples or rows, and returns its digest.
pub fn digest(parent: Digest, samples: u64, numbers: &Bitmap) -> Result<Digest> {
    let last =
        numbers.max().ok_or_else(|| error!(Usage, "the subset is empty; select at least one sample"))?;
    ensure!(last < samples, Usage, "the subset names sample {last}, but there are only {samples}");
    let mut digester = Digester::default();
    digester.bytes("subset").digest(parent);
    for number in numbers {
        digester.number(number);
    }
    Ok(digester.finish())
}

impl Dataset {
    /// Returns the samples with these numbers, in this dataset's order.
    pub fn subset(self: &Arc<Self>, numbers: Bitmap) -> Result<Self> {
        let numbering = digest(self.numbering, self.samples, &numbers)?;
        let samples = numbers.len();
        let view = View::Subset { parent: self.clone(), selection: Arc::new(Selection::new(numbers)) };
        Ok(Self { samples, numbering, ..self.with_view(view) })
    }

    /// Returns a digest of its samples and their order, which does not depend on its layers.
    pub(crate) fn numbering(&self) -> Digest {
        self.numbering
    }

    /// Returns the parent dataset and the selected samples, if this is a subset.
    pub(crate) fn selected_from(&self) -> Option<(&Arc<Self>, &Arc<Selection>)> {
        let View::Subset { parent, selection } = &self.view else { return None };
        Some((parent, selection))
    }
}
