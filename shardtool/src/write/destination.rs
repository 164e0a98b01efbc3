//! The folder that a dataset is written to. Wherever the writing stops, the folder opens as the old
//! dataset, as the new one, or not at all.
//!
//! A new folder holds a marker until its manifest is written. Beside an old dataset, shards are
//! written under hidden names; the manifest switches to those, the shards then also get their usual
//! names, and the manifest switches back. Marker and hidden names both carry the plan's digest, which
//! is how a second run knows what it may keep.

use loader_base::{Result, ensure, parallel};
use loader_format::Digest;
use loader_format::index::{IndexedShard, SUFFIX};
use loader_format::manifest::{
    self, LAYER_SUBSET, LayerBase, Listing, Manifest, SourceColumn, Tokenizer, UNFINISHED,
};
use loader_store::{Access, FolderLock, Location};

use super::columns;
use super::folder::{
    self, Names, OVERWRITE_ADVICE, files_of, holds_dataset, is_ours, name_in_place, names, shard_name,
};
use super::shard::{index_of, size_of_tar, stored_index};

const MAX_MARKER: u64 = 4096;

/// What a manifest says besides its shards and columns.
#[derive(Default)]
pub struct Description {
    pub classes: Option<Vec<String>>,
    pub tokenizer: Option<Tokenizer>,
    pub source_columns: Vec<SourceColumn>,
    pub layer_of: Option<LayerBase>,
    /// The saved subset of its base that a layer has, unless that is all of it.
    pub layer_subset: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub struct WriteMode {
    pub overwrite: bool,
    pub sync: bool,
    /// Whether other processes are writing other shards of the same plan.
    pub shared: bool,
    /// Whether other processes have written all the shards, so that no file may be removed.
    pub finishing: bool,
}

pub struct Destination {
    folder: Location,
    mode: WriteMode,
    plan: Digest,
    /// Whether there is an old dataset to keep whole.
    replacing: bool,
    /// The folder that the shards refer to, if they are in place.
    source: Option<String>,
    /// The files that were there at the start.
    found: Names,
    lock: FolderLock,
}

impl Destination {
    /// Checks for the errors that [`begin`](Self::begin) would give, before any time is spent on a plan.
    pub fn check(folder: &Location, overwrite: bool) -> Result<()> {
        holds_dataset(folder, &names(folder)?, overwrite, OVERWRITE_ADVICE).map(drop)
    }

    pub fn begin(folder: &Location, plan: Digest, mode: WriteMode) -> Result<Self> {
        Self::begin_with_advice(folder, plan, mode, OVERWRITE_ADVICE)
    }

    /// Locks the folder and prepares it. If it holds a dataset that may not be replaced, the error ends with `advice`.
    pub fn begin_with_advice(folder: &Location, plan: Digest, mode: WriteMode, advice: &str) -> Result<Self> {
        let lock = folder::lock(folder, if mode.shared { Access::Shared } else { Access::Exclusive })?;
        let folder = &lock.folder().clone();
        let found = names(folder)?;
        let replacing = holds_dataset(folder, &found, mode.overwrite, advice)?;
        let mut this = Self { folder: folder.clone(), mode, plan, replacing, source: None, found, lock };
        if !mode.shared {
            this.remove(folder::is_temporary)?;
        }
        if !replacing {
            this.mark()?;
        }
        Ok(this)
    }

    /// Makes the shards refer to the files in a folder, if one is given.
    #[must_use]
    pub fn referring_to(self, source: Option<String>) -> Self {
        Self { source, ..self }
    }

    pub fn is_in_place(&self) -> bool {
        self.source.is_some()
    }

    fn shard_name(&self, number: usize) -> String {
        if self.is_in_place() { name_in_place(&shard_name(number)) } else { shard_name(number) }
    }

    /// Claims a new folder for this plan, and removes the files that another plan left.
    fn mark(&mut self) -> Result<()> {
        let (folder, mode, ours) = (self.folder.clone(), self.mode, self.marker().into_bytes());
        let file = folder.join(UNFINISHED);
        let mut marker = file.read_if_present(MAX_MARKER)?;
        if marker.as_ref() == Some(&ours) {
            return Ok(());
        }
        if mode.shared && marker.is_none() {
            // Several parts may begin at once, and may have different plans.
            file.create(&ours, mode.sync)?;
            marker = file.read_if_present(MAX_MARKER)?.filter(|marker| *marker != ours);
        }
        ensure!(
            !(mode.shared || mode.finishing) || marker.is_none(),
            Exists,
            "{folder} holds parts made from other files or options; give every part and --finish the same ones, or empty it and start again"
        );
        ensure!(!mode.finishing, Data, "{folder} holds no parts; run the parts first, with the same options");
        if !mode.shared {
            self.remove(is_ours)?;
            file.put(&ours, mode.sync)?;
        }
        self.found.retain(|name| !is_ours(name));
        Ok(())
    }

    fn marker(&self) -> String {
        format!("This dataset is still being written. Plan: {}\n", self.plan)
    }

    fn remove(&mut self, unwanted: impl Fn(&str) -> bool) -> Result<()> {
        let names: Vec<String> = self.found.extract_if(|name| unwanted(name)).collect();
        if names.is_empty() { Ok(()) } else { folder::remove(&self.folder, names) }
    }

    pub fn folder(&self) -> &Location {
        &self.folder
    }

    /// Returns the name of a file of this plan that is removed once the dataset is published.
    pub(crate) fn hidden_name(&self, name: &str) -> String {
        manifest::staged_name(self.plan, name)
    }

    /// Returns the name that a shard is first written under.
    pub fn first_name(&self, name: &str) -> String {
        if self.replacing { self.hidden_name(name) } else { name.into() }
    }

    /// Returns a shard that an earlier run of the same plan finished.
    pub fn finished(&self, number: usize, columns: &[String]) -> Result<Option<IndexedShard>> {
        let name = self.first_name(&self.shard_name(number));
        if !self.found.contains(&format!("{name}{SUFFIX}")) {
            return Ok(None);
        }
        let shard = self.folder.join(name);
        let size = size_of_tar(&shard)?;
        Ok(stored_index(&index_of(&shard), columns)?.filter(|stored| Some(stored.summary.size) == size))
    }

    pub fn location(&self, number: usize) -> Location {
        self.folder.join(self.first_name(&self.shard_name(number)))
    }

    pub fn publish(self, shards: &[IndexedShard], description: Description) -> Result<()> {
        let names: Vec<String> = (0..shards.len()).map(|number| self.shard_name(number)).collect();
        self.publish_as(&names, shards, description)
    }

    /// Publishes shards under `names`. Each must have been written under its [first name](Self::first_name).
    pub(crate) fn publish_as(
        self,
        names: &[String],
        shards: &[IndexedShard],
        description: Description,
    ) -> Result<()> {
        let (folder, sync) = (&self.folder, self.mode.sync);
        let indexes = names.iter().map(|name| index_of(&folder.join(self.first_name(name))));
        let columns = columns::settle(&indexes.zip(shards).collect::<Vec<_>>(), sync)?;
        let has_columns = !columns.chosen.is_empty();
        let switch = |rename: &dyn Fn(&str) -> String| {
            let listings = names.iter().zip(shards).map(|(name, shard)| {
                let mut listing = Listing::of(rename(name), shard);
                listing.source = self.source.clone();
                listing
            });
            let mut manifest =
                Manifest::new(listings.collect(), columns.clone(), description.classes.clone());
            manifest.source_columns = description.source_columns.clone();
            manifest.layer_of = description.layer_of;
            manifest.tokenizer = description.tokenizer.clone();
            self.lock.confirm()?;
            folder.join(manifest::NAME).put(&manifest.encode(), sync).map(|()| manifest)
        };
        let digest = manifest::digest(shards.iter().map(|shard| shard.summary));
        if let Some(subset) = &description.layer_subset {
            folder.join(format!("{LAYER_SUBSET}{digest}")).put(subset, sync)?;
        }

        let old = folder::old_manifest(folder)?;
        if self.replacing {
            old.iter().try_for_each(|old| folder::retire(folder, old, digest, self.is_in_place(), sync))?;
            folder.join(UNFINISHED).put(self.marker().as_bytes(), sync)?;
            switch(&|name| self.first_name(name))?;
            parallel::map(names, parallel::io_threads(), |name| {
                let staged = files_of(&self.first_name(name), has_columns);
                let mut pairs = staged.into_iter().zip(files_of(name, has_columns));
                pairs.try_for_each(|(from, to)| folder.join(from).duplicate(&folder.join(to), sync))
            })?;
        }
        folder::clear_up(folder, old.as_ref(), &switch(&|name| name.into())?)
    }

    /// Removes the first `count` shards, for a writer that cannot resume.
    pub fn abandon(self, count: usize, has_columns: bool) -> Result<()> {
        let files = |number| files_of(&self.first_name(&self.shard_name(number)), has_columns);
        folder::remove(&self.folder, (0..count).flat_map(files))?;
        if self.replacing { Ok(()) } else { self.folder.join(UNFINISHED).remove() }
    }
}
