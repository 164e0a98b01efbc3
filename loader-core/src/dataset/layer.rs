//! Layers: datasets that add members to the samples of another, and are in its order.

use std::sync::Arc;

use loader_base::{Result, ensure, error};
use loader_format::index::columns::LABEL;
use loader_format::manifest::{self, LAYER_SUBSET, LayerBase};
use loader_format::{Digester, subset};

use super::selection::{Bitmap, Selection};
use super::{Dataset, Shard, View};

#[derive(Clone)]
pub struct Layer {
    pub(super) dataset: Arc<Dataset>,
    /// The base's samples that the layer covers. Without a selection, it covers a prefix of the base.
    selection: Option<Arc<Selection>>,
    /// The member that its chosen columns come from.
    pub(super) json_member: String,
    /// The prefix of its chosen columns, such as `new.` for `new.json`. It is empty if that member replaces the base's.
    pub(super) column_prefix: String,
}

impl Layer {
    fn open(dataset: &Arc<Dataset>, base: &Dataset) -> Result<Self> {
        let [catalog] = &dataset.catalogs()[..] else { return Err(not_a_layer()) };
        let made_for =
            catalog.layer_of.filter(|_| catalog.digest == dataset.digest()).ok_or_else(not_a_layer)?;
        let folder = &catalog.folder;
        ensure!(
            base.begins_with(made_for),
            Usage,
            "the layer {folder} was made for another dataset, of {} samples; open that one, or if the same keys name \
             the same samples in both, give the old layer to `shardtool layer` as its SOURCE",
            made_for.samples
        );
        let json_member = dataset.json_member().unwrap_or("json").to_owned();
        let is_beside = base.json_member() != Some(&json_member);
        let stem = json_member.rsplit_once("json").filter(|_| is_beside).unwrap_or_default().0;
        let whole =
            Self { dataset: dataset.clone(), selection: None, column_prefix: stem.into(), json_member };
        if dataset.samples == made_for.samples {
            return Ok(whole);
        }

        let file = folder.join(format!("{LAYER_SUBSET}{}", catalog.digest));
        let step = subset::decode(&file.read(subset::MAX_SIZE)?).map_err(|error| error.at(&file))?.pop();
        let numbers = step.map(|step| step.numbers).unwrap_or_default();
        ensure!(
            numbers.len() == dataset.samples && numbers.max() < Some(made_for.samples),
            Data,
            "{file} does not belong to its layer; make the layer again"
        );
        Ok(Self { selection: Some(Arc::new(Selection::new(numbers))), ..whole })
    }

    /// Returns the layer's own name for a chosen column of the joined dataset, if the layer has the column.
    pub(super) fn own_column<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(&self.column_prefix).filter(|own| self.dataset.has_chosen(own))
    }

    /// Returns the layer's own number for a sample of the base, if the layer has the sample.
    pub(super) fn number_of(&self, base_number: u64) -> Option<u64> {
        match &self.selection {
            Some(selection) => selection.position(base_number),
            None => (base_number < self.dataset.samples).then_some(base_number),
        }
    }

    pub(super) fn locate(&self, base_number: u64) -> Option<(&Arc<Shard>, u64)> {
        let place = self.dataset.locate(self.number_of(base_number)?);
        Some((place.shard, place.row))
    }
}

fn not_a_layer() -> loader_base::Error {
    error!(
        Usage,
        "only a whole layer can be joined; make one with `shardtool layer BASE SOURCE DST` or \
         Writer(DST, layer_of=BASE), and name DST"
    )
}

fn not_one_dataset() -> loader_base::Error {
    error!(Usage, "a layer belongs to one dataset; make and join it before you concatenate that with others")
}

impl Dataset {
    /// Returns the dataset that a layer for these samples belongs to, which has no subset and no layers.
    pub fn base(self: &Arc<Self>) -> Result<&Arc<Self>> {
        match &self.view {
            View::Shards { .. } => Ok(self),
            View::Joined { base, .. } => Ok(base),
            View::Subset { parent, .. } => parent.base(),
            View::Concatenated { .. } => Err(not_one_dataset()),
        }
    }

    /// Returns whether this dataset starts with the shards that a layer was made for. Later shards do not matter.
    fn begins_with(&self, base: LayerBase) -> bool {
        let first = self.shards().get(..base.shards as usize).unwrap_or_default();
        let summaries = || first.iter().map(|shard| shard.summary);
        manifest::digest(summaries()) == base.digest
            && summaries().map(|it| it.samples).sum::<u64>() == base.samples
    }

    /// Returns the same samples in the same order, with the layer's members added to their own.
    pub fn join(self: &Arc<Self>, layer: &Arc<Self>) -> Result<Self> {
        let (base, mut layers) = match &self.view {
            View::Shards { .. } => (self.clone(), Vec::new()),
            View::Joined { base, layers } => (base.clone(), layers.clone()),
            View::Subset { parent, selection } => {
                let parent = Arc::new(parent.join(layer)?);
                let view = View::Subset { parent: parent.clone(), selection: selection.clone() };
                return Ok(Self {
                    samples: self.samples,
                    numbering: self.numbering,
                    ..parent.with_view(view)
                });
            }
            View::Concatenated { .. } => return Err(not_one_dataset()),
        };
        layers.push(Layer::open(layer, &base)?);
        let digest =
            Digester::default().digest(self.layers.unwrap_or_default()).digest(layer.digest()).finish();
        let added_size = u128::from(layer.mean_size) * u128::from(layer.samples) / u128::from(self.samples);
        let has_labels = layer.column_names().iter().any(|name| name == LABEL);
        Ok(Self {
            classes: if has_labels { layer.classes.clone() } else { self.classes.clone() },
            layers: Some(digest),
            stored_size: self.stored_size + added_size as u64,
            ..self.with_view(View::Joined { base, layers })
        })
    }

    /// Returns the largest number of shards that hold parts of one sample.
    pub(crate) fn most_parts(&self) -> u64 {
        match &self.view {
            View::Shards { .. } => 1,
            View::Joined { layers, .. } => 1 + layers.len() as u64,
            View::Subset { parent, .. } => parent.most_parts(),
            View::Concatenated { parts, .. } => parts.iter().map(|part| part.most_parts()).max().unwrap_or(1),
        }
    }

    /// Returns the samples that the dataset's last layer has, or `None` if it has all of them.
    pub fn covered_samples(&self) -> Option<Bitmap> {
        let covered = match &self.view {
            View::Shards { .. } | View::Concatenated { .. } => return None,
            View::Joined { layers, .. } => match layers.last()? {
                Layer { selection: Some(selection), .. } => selection.bitmap().clone(),
                Layer { dataset, .. } => super::selection::bitmap_of_all(dataset.samples),
            },
            View::Subset { parent, selection } => {
                let in_parent = parent.covered_samples()?;
                let numbers = (0u64..).zip(selection.bitmap());
                numbers.filter_map(|(own, number)| in_parent.contains(number).then_some(own)).collect()
            }
        };
        (covered.len() < self.samples).then_some(covered)
    }
}
