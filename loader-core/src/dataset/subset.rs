//! Subsets of a dataset, and the files that they are saved in.

use std::sync::Arc;

use loader_base::{Result, ensure, error};
use loader_format::subset::{self, Step};
use loader_format::{Digest, Digester};

use super::selection::{Bitmap, Selection};
use super::{Dataset, View};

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

/// Checks the numbers of a subset of so many samples, and gives its digest.
pub(super) fn digest(parent: Digest, samples: u64, numbers: &Bitmap) -> Result<Digest> {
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

/// What subsets can be taken of.
pub trait Selectable: Sized {
    /// Stands for its samples and their order.
    fn numbering(&self) -> Digest;

    /// What it is a subset of, and which samples of that it has.
    fn selected_from(&self) -> Option<(&Self, &Selection)>;

    /// The samples with these numbers, in the parent's order.
    fn subset(parent: Arc<Self>, numbers: Bitmap) -> Result<Self>;

    fn encode_subset(&self) -> Result<Vec<u8>> {
        let mut steps = Vec::new();
        let mut child = self;
        while let Some((parent, selection)) = child.selected_from() {
            steps.insert(0, Step { parent: parent.numbering(), numbers: selection.bitmap() });
            child = parent;
        }
        ensure!(!steps.is_empty(), Usage, "only a subset can be saved, and this is a whole dataset or a Mix");
        Ok(subset::encode(&steps))
    }

    /// The subset that was saved, given any of the datasets that it was taken from.
    fn decode_subset(parent: Arc<Self>, bytes: &[u8]) -> Result<Arc<Self>> {
        let steps = subset::decode(bytes)?;
        let first = steps.iter().position(|step| step.parent == parent.numbering()).ok_or_else(|| {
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

impl Selectable for Dataset {
    fn numbering(&self) -> Digest {
        self.numbering
    }

    fn selected_from(&self) -> Option<(&Self, &Selection)> {
        let View::Subset { parent, selection } = &self.view else { return None };
        Some((parent, selection))
    }

    fn subset(parent: Arc<Self>, numbers: Bitmap) -> Result<Self> {
        parent.check_fixed("a subset of it would too; take subsets of its sources, and mix those")?;
        let numbering = digest(parent.numbering, parent.samples, &numbers)?;
        let samples = numbers.len();
        let view = View::Subset { parent: parent.clone(), selection: Arc::new(Selection::new(numbers)) };
        Ok(Self { samples, numbering, ..parent.with_view(view) })
    }
}
