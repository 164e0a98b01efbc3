//! Subsets and concatenations of any rows, and the files that subsets are saved in.
//!
//! Those of plain samples are datasets again, so that they keep their keys and layers, and other rows can be made of them.

use std::any::Any;
use std::sync::Arc;

use loader_base::{Result, ensure, error};
use loader_format::index::columns::BYTES;
use loader_format::subset::{self, Step};
use loader_format::values::Values;
use loader_format::{Digest, Digester};

use super::vision::Vision;
use super::{RowCache, RowShape, Rows, Samples, Segment, check_alike};
use crate::dataset::selection::{Bitmap, Selection, numbers_in};
use crate::dataset::{self, Dataset, part_of, starts_of, weighted_mean};

struct Subset {
    parent: Arc<dyn Rows>,
    selection: Arc<Selection>,
    count: u64,
    digest: Digest,
}

struct Concatenated {
    parts: Vec<Arc<dyn Rows>>,
    /// The number of each part's first row, and of its first sample in `dataset`.
    first_rows: Vec<u64>,
    first_samples: Vec<u64>,
    dataset: Arc<Dataset>,
}

/// Returns the rows with these numbers, in their parent's order.
pub fn subset(parent: &Arc<dyn Rows>, numbers: Bitmap) -> Result<Arc<dyn Rows>> {
    if let Some(dataset) = Samples::behind(parent) {
        return Ok(Arc::new(Samples(dataset.subset(numbers)?.into())));
    }
    Ok(Arc::new(Subset {
        digest: dataset::subset::digest(parent.digest(), parent.count(), &numbers)?,
        count: numbers.len(),
        parent: parent.clone(),
        selection: Selection::new(numbers).into(),
    }))
}

/// Returns the rows of all parts, one part after another.
pub fn concatenate(parts: Vec<Arc<dyn Rows>>) -> Result<Arc<dyn Rows>> {
    ensure!(!parts.is_empty(), Usage, "the list of sources is empty");
    let named = parts.iter().enumerate().map(|(number, rows)| (format!("item {number} of the list"), rows));
    check_alike(named, "the parts of a Dataset")?;
    let datasets = parts.iter().map(|part| part.dataset().clone()).collect();
    let dataset = Arc::new(Dataset::concatenated_as_opened(datasets));
    if parts.iter().all(|part| Samples::behind(part).is_some()) {
        return Ok(Arc::new(Samples(dataset)));
    }
    Ok(Arc::new(Concatenated {
        first_rows: starts_of(parts.iter().map(|part| part.count())),
        first_samples: starts_of(parts.iter().map(|part| part.dataset().samples())),
        parts,
        dataset,
    }))
}

/// Returns the digest by which a saved subset knows its parent. Layers do not change it.
fn numbering(rows: &Arc<dyn Rows>) -> Digest {
    Samples::behind(rows).map_or_else(|| rows.numbering(), |dataset| dataset.numbering())
}

fn selected_from(rows: &Arc<dyn Rows>) -> Option<(Arc<dyn Rows>, Arc<Selection>)> {
    if let Some(Subset { parent, selection, .. }) = (&**rows as &dyn Any).downcast_ref() {
        return Some((parent.clone(), selection.clone()));
    }
    let (parent, selection) = Samples::behind(rows)?.selected_from()?;
    Some((Arc::new(Samples(parent.clone())), selection.clone()))
}

/// Returns the rows that are no subset behind these rows, and the numbers that these have there, unless that is all.
pub(super) fn whole_and_chosen(rows: &Arc<dyn Rows>) -> (Arc<dyn Rows>, Option<Bitmap>) {
    let (mut whole, mut chosen) = (rows.clone(), None::<Bitmap>);
    while let Some((parent, selection)) = selected_from(&whole) {
        let in_parent = |numbers: Bitmap| numbers.iter().map(|row| selection.number(row)).collect();
        (whole, chosen) = (parent, Some(chosen.map_or_else(|| selection.bitmap().clone(), in_parent)));
    }
    (whole, chosen)
}

pub fn encode_subset(rows: &Arc<dyn Rows>) -> Result<Vec<u8>> {
    let ancestors: Vec<_> =
        std::iter::successors(selected_from(rows), |(parent, _)| selected_from(parent)).collect();
    ensure!(!ancestors.is_empty(), Usage, "only a subset can be saved, and this is a whole dataset");
    let steps = ancestors
        .iter()
        .rev()
        .map(|(parent, selection)| Step { parent: numbering(parent), numbers: selection.bitmap() });
    Ok(subset::encode(&steps.collect::<Vec<_>>()))
}

/// Returns the subset that was saved, given any of the rows that it was taken from.
pub fn decode_subset(parent: &Arc<dyn Rows>, bytes: &[u8]) -> Result<Arc<dyn Rows>> {
    let steps = subset::decode(bytes)?;
    let first = steps.iter().position(|step| step.parent == numbering(parent)).ok_or_else(|| {
        error!(
            Usage,
            "the subset was taken from another dataset; load it before any other subset or missing=\"drop\", and make \
             it again if shards were added or changed"
        )
    })?;
    steps.into_iter().skip(first).try_fold(parent.clone(), |parent, step| subset(&parent, step.numbers))
}

impl Rows for Subset {
    fn dataset(&self) -> &Arc<Dataset> {
        self.parent.dataset()
    }

    fn count(&self) -> u64 {
        self.count
    }

    fn digest(&self) -> Digest {
        self.digest
    }

    fn shape(&self) -> &RowShape {
        self.parent.shape()
    }

    fn segments(&self, row: u64, cache: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        self.parent.segments(self.selection.number(row), cache, out)
    }

    fn prepare(&self, rows: &[u64], cache: &mut RowCache) -> Result<()> {
        self.parent.prepare(&rows.iter().map(|&row| self.selection.number(row)).collect::<Vec<_>>(), cache)
    }

    fn sample_of(&self, row: u64) -> Option<u64> {
        self.parent.sample_of(self.selection.number(row))
    }

    fn nominal_size(&self) -> u64 {
        self.parent.nominal_size()
    }

    fn key(&self, row: u64) -> u64 {
        self.parent.key(self.selection.number(row))
    }

    fn vision(&self) -> Option<&Arc<Vision>> {
        self.parent.vision()
    }

    fn column_names(&self) -> Vec<String> {
        self.parent.column_names()
    }

    fn column(&self, name: &str, rows: &Bitmap) -> Result<Values> {
        self.parent.column(name, &rows.iter().map(|row| self.selection.number(row)).collect())
    }

    fn check_keeps_chats(&self, mask: &str, is_named: bool) -> Result<()> {
        self.parent.check_keeps_chats(mask, is_named)
    }
}

impl Rows for Concatenated {
    fn dataset(&self) -> &Arc<Dataset> {
        &self.dataset
    }

    fn count(&self) -> u64 {
        self.parts.iter().map(|part| part.count()).sum()
    }

    fn digest(&self) -> Digest {
        let mut digester = Digester::default();
        self.parts
            .iter()
            .fold(digester.bytes("concatenated rows"), |digester, part| digester.digest(part.digest()))
            .finish()
    }

    fn shape(&self) -> &RowShape {
        self.parts[0].shape()
    }

    fn segments(&self, row: u64, cache: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        let (part, row) = part_of(&self.first_rows, row);
        self.parts[part].segments(row, cache, out)?;
        out.iter_mut().for_each(|segment| segment.sample += self.first_samples[part]);
        Ok(())
    }

    fn prepare(&self, rows: &[u64], cache: &mut RowCache) -> Result<()> {
        let mut by_part = vec![Vec::new(); self.parts.len()];
        for (part, row) in rows.iter().map(|&row| part_of(&self.first_rows, row)) {
            by_part[part].push(row);
        }
        self.parts.iter().zip(by_part).try_for_each(|(part, rows)| part.prepare(&rows, cache))
    }

    fn sample_of(&self, row: u64) -> Option<u64> {
        let (part, row) = part_of(&self.first_rows, row);
        Some(self.first_samples[part] + self.parts[part].sample_of(row)?)
    }

    fn nominal_size(&self) -> u64 {
        weighted_mean(self.parts.iter().map(|part| (part.count(), part.nominal_size())))
    }

    fn vision(&self) -> Option<&Arc<Vision>> {
        self.parts.iter().find_map(|part| part.vision())
    }

    fn column_names(&self) -> Vec<String> {
        let mut names = self.parts[0].column_names();
        names.retain(|name| self.parts.iter().all(|part| part.column_names().contains(name)));
        names
    }

    fn column(&self, name: &str, rows: &Bitmap) -> Result<Values> {
        if [loader_format::chosen::KEY, super::recordings::SAMPLE].contains(&name) {
            return super::columns::values(self, name, rows);
        }
        let mut values = Values::default();
        for (part, &first) in self.parts.iter().zip(&self.first_rows) {
            values.append(&part.column(name, &numbers_in(rows, first..first + part.count()))?)?;
        }
        Ok(values)
    }

    fn check_keeps_chats(&self, mask: &str, is_named: bool) -> Result<()> {
        let lacks_mask = |part: &Arc<dyn Rows>| !part.dataset().members_with(BYTES).contains(mask);
        if let Some(number) = self.parts.iter().position(lacks_mask) {
            return Err(error!(
                Usage,
                "item {number} of the Dataset has no {mask}, and others have one; use Blend, which learns every token of \
                 a source that has no mask, or give the labels mask=False"
            ));
        }
        self.parts.iter().try_for_each(|part| part.check_keeps_chats(mask, is_named))
    }
}
