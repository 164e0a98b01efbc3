//! Indexes and a manifest for tars that exist. The tars themselves are only read.
//!
//! A dataset that has a manifest is upgraded: it gets the present version of index, and more columns. Each new
//! file serves the old manifest too, and the new manifest comes last, so stopping at any point harms nothing.

use foldhash::{HashMap, HashSet};
use loader_base::progress::Progress;
use loader_base::{Result, ensure, error, parallel};
use loader_core::dataset::indexing::scan;
use loader_core::dataset::source::{self, Item};
use loader_format::chosen;
use loader_format::index::{IndexedShard, SUFFIX, Summary};
use loader_format::manifest::{self, LAYER_SUBSET, Listing, Manifest};
use loader_store::{Access, FolderLock, InPlaceTar, Location, Locator, net};
use serde::Serialize;

use super::columns;
use super::folder::{self, old_manifest};
use super::shard::{save_index, stored_index};
use super::stragglers::Stragglers;

#[derive(Default)]
pub struct Options {
    /// Where the manifest and indexes go, if not beside the tars.
    pub output: Option<Location>,
    pub overwrite: bool,
    /// Paths into each sample's JSON, besides those that the dataset has.
    pub columns: Vec<String>,
    /// Index only the Ith of each N tars, and write no manifest.
    pub part: Option<(usize, usize)>,
}

#[derive(Serialize)]
pub struct Indexed {
    pub manifest: Option<String>,
    pub shards: u64,
    pub samples: u64,
    pub bytes: u64,
    /// Shards whose index an earlier run had finished.
    pub kept_shards: u64,
    /// The number of members that belong to no sample, in the shards that were read.
    pub stray_members: u64,
    /// The names of the manifest's columns.
    pub columns: Vec<String>,
}

/// The tars to index, and where their indexes go.
struct IndexJob {
    folder: Location,
    tars: Vec<Location>,
    /// For each of those, whether it only stands for a tar.
    in_place: Vec<Option<InPlaceTar>>,
    /// Each tar's entry in the manifest. Its figures are known only in an upgrade.
    listings: Vec<Listing>,
    /// The manifest that the new one follows, and its folder.
    old: Option<(Location, Manifest)>,
    is_upgrade: bool,
}

struct ShardOutcome {
    shard: IndexedShard,
    /// `None` if the tar was not read, since its index was finished.
    strays: Option<u64>,
}

fn points_elsewhere(folder: &Location) -> bool {
    matches!(source::manifest_in(folder), Ok(Some(found)) if found.shards.iter().any(|shard| shard.url.is_some()))
}

fn tars(items: Vec<Item>, locator: &mut Locator) -> Result<Vec<Location>> {
    let mut tars = Vec::new();
    for item in items {
        match item {
            Item::Tar(tar) => tars.push(tar),
            // The folder that `--output` wrote has only a manifest, which says where the tars are.
            Item::Folder(folder) if points_elsewhere(&folder) => {
                tars.extend(source::tars_listed(&folder.join(manifest::NAME), locator)?)
            }
            Item::Folder(folder) => {
                source::refuse_unfinished(&folder)?;
                let found = source::tars_in(&folder, None)?;
                if found.is_empty() {
                    return Err(crate::open::not_for_index(&folder));
                }
                tars.extend(found);
            }
            Item::Listing(file) => tars.extend(source::tars_listed(&file, locator)?),
            Item::Command(_) => {
                return Err(error!(
                    Usage,
                    "the output of a command cannot be indexed; save it as a file first"
                ));
            }
        }
    }
    Ok(tars)
}

/// Returns the size of each file in the folders of `files`, and when it was written.
fn survey<'a>(files: impl Iterator<Item = &'a Location>) -> HashMap<String, (u64, i64)> {
    let (mut seen, mut found) = (HashSet::default(), HashMap::default());
    for folder in
        files.map(|file| file.split().0).filter(|folder| !folder.is_web() && seen.insert(folder.to_string()))
    {
        // Local times are in nanoseconds and remote ones in microseconds.
        let unit = if folder.path().is_some() { 1 } else { 1000 };
        // A folder that cannot be listed only means that nothing in it is kept.
        let listed = folder.list(false).unwrap_or_default().into_iter();
        found.extend(listed.map(|file| {
            (folder.join(&file.name).to_string(), (file.size, file.changed.saturating_mul(unit)))
        }));
    }
    found
}

/// Returns the manifest that a source names, and its folder.
fn named_manifest(items: &[Item]) -> Result<Option<(Location, Manifest)>> {
    let folder = match items {
        [Item::Folder(folder)] => folder.clone(),
        [Item::Listing(file)] if file.split().1 == manifest::NAME => file.split().0,
        _ => return Ok(None),
    };
    Ok(old_manifest(&folder)?.map(|manifest| (folder, manifest)))
}

fn exists(folder: &Location) -> loader_base::Error {
    error!(Exists, "{} exists; to index the tars again, add --overwrite", folder.join(manifest::NAME))
}

fn warn_of_unlisted_tars(folder: &Location, manifest: &Manifest) -> Result<()> {
    if let Some(tar) = folder::unlisted_tar(&folder::names(folder)?, Some(manifest)) {
        log::warn!(
            "{folder} holds {tar}, which its manifest does not list; to take new tars in, add --overwrite"
        );
    }
    Ok(())
}

impl IndexJob {
    fn find(sources: &[String], locator: &mut Locator, options: &Options) -> Result<(Self, FolderLock)> {
        let items = source::expand(sources, locator)?;
        let named = named_manifest(&items)?;
        let is_in_place =
            named.iter().flat_map(|(_, manifest)| &manifest.shards).any(|it| it.source.is_some());
        ensure!(
            !(is_in_place && options.overwrite),
            Usage,
            "these shards are in place, and are indexed again by `shardtool pack SRC DST --in-place --overwrite`"
        );
        let mut work = match named.filter(|_| !options.overwrite) {
            Some((home, manifest)) => Self::listed_by(home, manifest, options, locator)?,
            None => Self::of_tars(tars(items, locator)?, options)?,
        };
        ensure!(
            !work.folder.is_read_only(),
            Usage,
            "{} cannot be written to; choose a place for the indexes with --output",
            work.folder
        );
        work.check_signatures()?;
        let lock = folder::lock(&work.folder, options.part.map_or(Access::Exclusive, |_| Access::Shared))?;
        let folder = lock.folder().clone();
        work.folder = folder.clone();
        if folder.join(manifest::NAME).size()?.is_none() {
            return Ok((work, lock));
        }

        let present = old_manifest(&folder)?;
        if !options.overwrite {
            let lists_them = |present: &Manifest| {
                present.shards.iter().map(|it| &it.name).eq(work.listings.iter().map(|it| &it.name))
            };
            let present =
                present.as_ref().filter(|present| lists_them(present)).ok_or_else(|| exists(&folder))?;
            warn_of_unlisted_tars(&folder, present)?;
            let is_current = present.shards.iter().all(|listing| listing.summary().index_size.is_some());
            if is_current && present.has_all_lengths() && options.columns.is_empty() {
                return Err(exists(&folder));
            }
            for (listing, known) in work.listings.iter_mut().zip(&present.shards) {
                let url = listing.url.take();
                *listing = known.clone();
                listing.url = url;
            }
            work.is_upgrade = true;
        }
        work.old = present.map(|present| (folder, present)).or(work.old);
        Ok((work, lock))
    }

    /// Checks the signatures of the tars' URLs. A manifest never holds a signature, so whoever opens it must give that
    /// again.
    fn check_signatures(&self) -> Result<()> {
        let listed_by_url = self.tars.iter().zip(&self.listings).filter(|(_, listing)| listing.url.is_some());
        let signatures: HashSet<String> = listed_by_url.map(|(tar, _)| tar.signature()).collect();
        ensure!(
            signatures.len() <= 1,
            Usage,
            "the tars' URLs have different queries, and a manifest keeps none, since they may be secret; name the \
             tars by their bucket, or copy them with `shardtool pack`"
        );
        if signatures.iter().any(|signature| !signature.is_empty()) {
            log::warn!(
                "the manifest does not keep the query of the tars' URLs, which may be secret; give it as the storage \
                 option query when you open {}",
                self.folder
            );
        }
        Ok(())
    }

    fn listed_by(
        home: Location,
        manifest: Manifest,
        options: &Options,
        locator: &mut Locator,
    ) -> Result<Self> {
        let folder = options.output.clone().unwrap_or(home.clone());
        let tars = manifest.shards.iter().map(|listing| source::tar_of(&home, listing, locator));
        let tars = tars.collect::<Result<Vec<_>>>()?;
        let in_place = manifest.shards.iter().map(|listing| source::in_place_of(&home, listing, locator));
        let in_place = in_place.collect::<Result<_>>()?;
        let mut listings = manifest.shards.clone();
        if folder.identity() != home.identity() {
            listings.iter_mut().zip(&tars).for_each(|(listing, tar)| listing.url = Some(tar.public_name()));
        }
        Ok(Self { folder, tars, in_place, listings, old: Some((home, manifest)), is_upgrade: true })
    }

    fn of_tars(tars: Vec<Location>, options: &Options) -> Result<Self> {
        let (home, names) = source::common_folder(&tars)
            .ok_or_else(|| error!(Usage, "the tars are on several stores; index each store's apart"))?;
        ensure!(
            names.iter().collect::<HashSet<_>>().len() == names.len(),
            Usage,
            "the source names a tar twice"
        );
        let folder = options.output.clone().unwrap_or(home.clone());
        let is_elsewhere = folder.identity() != home.identity();
        ensure!(
            is_elsewhere || !tars.iter().any(Location::is_versioned),
            Usage,
            "an index beside a tar is for its latest version; for another, choose a place with --output"
        );
        let listing = |(name, tar): (String, &Location)| {
            let mut listing = Listing::new(name, Summary::default());
            listing.url = is_elsewhere.then(|| tar.public_name());
            listing
        };
        let listings = names.into_iter().zip(&tars).map(listing).collect();
        Ok(Self { folder, in_place: vec![None; tars.len()], tars, listings, old: None, is_upgrade: false })
    }

    fn index_of(&self, at: usize) -> Location {
        self.folder.join(format!("{}{SUFFIX}", self.listings[at].name))
    }

    /// Returns whether an index has the data that the manifest lists, or else was made after the tar.
    fn may_keep(&self, at: usize, stored: &Summary) -> Result<bool> {
        match self.is_upgrade {
            true => Ok(stored.digest == self.listings[at].summary().digest),
            false => Ok(self.tars[at].size()? == Some(stored.size)),
        }
    }

    fn index_shard(
        &self,
        at: usize,
        columns: &[String],
        is_recent: bool,
        progress: &dyn Progress,
    ) -> Result<ShardOutcome> {
        let (tar, location) = (&self.tars[at], self.index_of(at));
        if (self.is_upgrade || is_recent)
            && let Some(shard) = stored_index(&location, columns)?
            && self.may_keep(at, &shard.summary)?
        {
            progress.advance(shard.summary.size);
            return Ok(ShardOutcome { shard, strays: None });
        }
        let (index, strays) = scan(tar, self.in_place[at].as_ref(), columns, progress)?;
        ensure!(
            !self.is_upgrade || index.shard.summary.digest == self.listings[at].summary().digest,
            Data,
            "{tar} is not what the manifest lists, so it was damaged or altered; restore it, or add --overwrite if \
             the change was meant"
        );
        Ok(ShardOutcome { shard: save_index(&location, index, true)?, strays: Some(strays) })
    }

    fn publish(&self, outcomes: &[ShardOutcome], lock: &FolderLock) -> Result<Manifest> {
        let shards: Vec<_> =
            outcomes.iter().enumerate().map(|(at, it)| (self.index_of(at), &it.shard)).collect();
        let listing = |(old, outcome): (&Listing, &ShardOutcome)| {
            let mut listing = Listing::of(old.name.clone(), &outcome.shard);
            (listing.url, listing.source) = (old.url.clone(), old.source.clone());
            listing
        };
        let listings = self.listings.iter().zip(outcomes).map(listing).collect();
        let mut manifest = Manifest::new(listings, columns::settle(&shards, true)?, None);
        if let Some((home, old)) = &self.old {
            manifest.classes = old.classes.clone();
            manifest.tokenizer = old.tokenizer.clone();
            manifest.source_columns = old.source_columns.clone();
            manifest.layer_of = old.layer_of.filter(|_| old.digest() == manifest.digest());
            if manifest.layer_of.is_some() && home.identity() != self.folder.identity() {
                let name = format!("{LAYER_SUBSET}{}", old.digest());
                let subset = home.join(&name).read_if_present(loader_format::subset::MAX_SIZE)?;
                subset.iter().try_for_each(|subset| self.folder.join(&name).put(subset, true))?;
            }
        }
        lock.confirm()?;
        self.folder.join(manifest::NAME).put(&manifest.encode(), true).map(|()| manifest)
    }
}

pub fn index(
    sources: &[String],
    locator: &mut Locator,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Indexed> {
    let _net = net::lease();
    let (work, lock) = IndexJob::find(sources, locator, options)?;
    let tars = &work.tars;
    // A column that no sample has was probably a typo, so it is dropped.
    let earlier = work.old.iter().flat_map(|(_, old)| &old.columns.chosen).filter(|(_, it)| it.is_some());
    let columns = chosen::checked_names(earlier.map(|(name, _)| name).chain(&options.columns).cloned())?;
    if let Some(tar) = tars.first().filter(|tar| tar.is_web())
        && !tar.has_ranges()?
    {
        log::warn!(
            "{} is on a server with no byte ranges, so an index adds only checksums; for a length and exact resume, copy the shards with `shardtool pack`",
            tar.split().0
        );
    }

    let target = work.folder.join(manifest::NAME);
    let indexes: Vec<_> = (0..tars.len()).map(|at| work.index_of(at)).collect();
    let found = survey(tars.iter().chain(&indexes).chain([&target]));
    let look = |file: &Location| found.get(&file.to_string()).copied();
    let is_ours = |at: &usize| options.part.is_none_or(|(part, parts)| at % parts == part);
    let ours: Vec<usize> = (0..tars.len()).filter(is_ours).collect();
    progress.begin("indexing", ours.iter().filter_map(|&at| look(&tars[at])).map(|(size, _)| size).sum());
    let stragglers = Stragglers::watch()?;
    let outcomes = parallel::map(ours, parallel::io_threads(), |at| {
        // The manifest is written last, so an index that is newer comes from a run that stopped.
        let is_newest =
            |(_, made)| [&tars[at], &target].into_iter().filter_map(look).all(|(_, changed)| changed < made);
        let is_recent = look(&indexes[at]).is_some_and(is_newest);
        stragglers.time(&tars[at], || work.index_shard(at, &columns, is_recent, progress))
    })?;

    let total = |of: fn(&ShardOutcome) -> u64| outcomes.iter().map(of).sum();
    let mut indexed = Indexed {
        manifest: None,
        shards: outcomes.len() as u64,
        samples: total(|it| it.shard.summary.samples),
        bytes: total(|it| it.shard.summary.size),
        kept_shards: total(|it| it.strays.is_none().into()),
        stray_members: total(|it| it.strays.unwrap_or(0)),
        columns: Vec::new(),
    };
    if options.part.is_none() {
        ensure!(
            indexed.samples > 0,
            Data,
            "the tars hold no samples; a sample's files are named KEY.EXTENSION"
        );
        indexed.columns = work.publish(&outcomes, &lock)?.columns.names();
        indexed.manifest = Some(target.to_string());
    }
    Ok(indexed)
}
