//! Says which samples of its base a layer has, while the layer is written in the base's order.

use std::sync::Arc;

use loader_base::{Result, ensure, error, text};
use loader_core::dataset::Dataset;
use loader_core::dataset::selection::Bitmap;
use loader_format::index::columns::BYTES;
use loader_format::manifest::LayerBase;
use loader_format::subset::{self, Step};
use loader_store::Location;

use super::folder;

pub struct LayerOptions {
    /// The dataset that the layer is for, or a subset of it.
    pub base: Arc<Dataset>,
    /// The members of the base that the layer may replace.
    pub replace: Vec<String>,
}

pub(super) struct Coverage {
    base: Arc<Dataset>,
    /// The members that the layer must not have.
    protected: Vec<String>,
    pub covered: Bitmap,
}

pub(super) fn layer_base(base: &Dataset) -> LayerBase {
    LayerBase { digest: base.digest(), shards: base.shards().len() as u64, samples: base.samples() }
}

/// Returns the file that lists a layer's samples, unless it has all those of its base.
pub(super) fn saved_subset(base: LayerBase, covered: &Bitmap) -> Option<Vec<u8>> {
    let mut numbers = covered.clone();
    numbers.optimize();
    (covered.len() < base.samples).then(|| subset::encode(&[Step { parent: base.digest, numbers: &numbers }]))
}

/// Refuses a folder in which a layer would replace its base, or any other dataset that is not a layer.
pub(super) fn check_folder(base: &Dataset, folder: &Location, overwrite: bool, advice: &str) -> Result<()> {
    ensure!(
        base.catalogs().iter().all(|catalog| catalog.folder.identity() != folder.identity()),
        Usage,
        "the layer needs a folder of its own, not that of its base"
    );
    let holds_dataset = folder::holds_dataset(folder, &folder::names(folder)?, overwrite, advice)?;
    ensure!(
        !holds_dataset || folder::old_manifest(folder)?.is_some_and(|old| old.layer_of.is_some()),
        Exists,
        "{folder} holds a dataset that is not a layer, and overwriting replaces only a layer; choose another folder"
    );
    Ok(())
}

impl Coverage {
    pub fn new(LayerOptions { base, replace }: LayerOptions) -> Result<Self> {
        // The members of layers that have been joined to it count too.
        let members = base.members_with(BYTES).into_iter().map(|it| it.trim_end_matches(".gz").to_owned());
        let protected = members.filter(|it| !replace.contains(it)).collect();
        Ok(Self { base: base.base()?.clone(), protected, covered: Bitmap::new() })
    }

    pub fn base(&self) -> &Dataset {
        &self.base
    }

    /// Returns the number of the base's sample with this key, and the key as the base has stored it.
    pub fn find(&self, key: &[u8], members: &[(&str, &[u8])]) -> Result<(u64, Box<[u8]>)> {
        let shown = text::name(key);
        for (extension, _) in members {
            let plain = extension.to_lowercase();
            let plain = plain.trim_end_matches(".gz");
            ensure!(
                !self.protected.iter().any(|it| it == plain),
                Usage,
                "the base has {plain} too, and the layer's would replace it; put a word before its name, as in \
                 new.{plain}, or give the Writer replace=[{plain:?}]"
            );
        }
        let (number, stored) = self
            .base
            .find_key(key)?
            .ok_or_else(|| error!(Usage, "the base has no sample with the key {shown:?}"))?;
        ensure!(
            !self.covered.contains(number),
            Usage,
            "sample {shown:?} has been written already; leave out the rows where __pad__ is true, as write_batch does"
        );
        ensure!(
            self.covered.max() < Some(number),
            Usage,
            "sample {shown:?} comes before one that has been written, and a layer is written in the order of its base; \
             read the base without shuffle or buckets, or write plain shards and give them to `shardtool layer`"
        );
        Ok((number, stored))
    }
}
