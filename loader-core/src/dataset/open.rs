//! Opens a source. It reads manifests only: no request is made for each shard.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use loader_base::{Result, ensure, error};
use loader_format::compression::Compression;
use loader_format::index::{IndexedShard, SUFFIX, Summary};
use loader_format::manifest::{ColumnList, Listing, Manifest};
use loader_store::cache::{self, Cache};
use loader_store::{Location, Locator, StorageOptions, local, net};

use super::neighbours::Neighbours;
use super::source::{self, Item, Listed};
use super::{Catalog, Dataset, Shard, auto_index};
use crate::dataset::stream::{Origin, Stream, StreamedShard};

#[derive(Clone, Default)]
pub struct OpenOptions {
    pub cache: Option<cache::Settings>,
    pub storage: StorageOptions,
    /// `None` streams only what cannot be indexed.
    pub stream: Option<bool>,
}

struct Indexed {
    index: Location,
    summary: Summary,
    catalog: Arc<Catalog>,
}

/// A folder of tars that were named one by one, and that has a manifest.
struct ListedFolder {
    neighbours: Arc<Neighbours>,
    catalog: Arc<Catalog>,
}

struct Opener {
    locator: Locator,
    tars: Vec<(Origin, Option<Indexed>)>,
    classes: Vec<Option<Vec<String>>>,
    folders: HashMap<String, Option<ListedFolder>>,
}

fn indexed(listing: &Listing, catalog: &Arc<Catalog>) -> Indexed {
    let index = catalog.folder.join(format!("{}{SUFFIX}", listing.name));
    Indexed { index, summary: listing.summary(), catalog: catalog.clone() }
}

/// Indexes local tars that have no manifest, and gives them one catalog.
fn index_now(tars: &[Location]) -> Result<Vec<Indexed>> {
    let Some(first) = tars.first() else { return Ok(Vec::new()) };
    // Paths that differ in a `..` have no common folder.
    let folder = source::common_folder(tars).map_or_else(|| first.split().0, |(folder, _)| folder);
    let made = auto_index::ensure(&tars.iter().filter_map(Location::path).collect::<Vec<_>>())?;
    let mut columns = ColumnList::default();
    made.iter().for_each(|(_, shard)| columns.add_built_in(&shard.columns));
    columns.trim();
    let listings = made.iter().map(|(_, shard)| Listing::of(String::new(), shard)).collect();
    let catalog = Arc::new(Catalog::new(&folder, &Manifest::new(listings, columns, None)));
    let indexed = |(index, shard): (_, IndexedShard)| Indexed {
        index,
        summary: shard.summary,
        catalog: catalog.clone(),
    };
    Ok(made.into_iter().map(indexed).collect())
}

/// What opening a source gives.
#[derive(Clone)]
pub enum Opened {
    Indexed(Arc<Dataset>),
    Streamed(Arc<Stream>),
}

impl Opened {
    pub fn open(sources: &[String], options: &OpenOptions) -> Result<Self> {
        let _net = net::lease();
        let (tars, classes, folders) = Default::default();
        let mut opener = Opener { locator: Locator::new(options.storage.clone()), tars, classes, folders };
        for item in source::expand(sources, &mut opener.locator)? {
            opener.add(item)?;
        }
        let mut seen = HashSet::default();
        let mut is_repeated =
            |tar: &Origin| matches!(tar, Origin::File(file) if !seen.insert(file.public_name()));
        if let Some(twice) = opener.tars.iter().map(|(tar, _)| tar).find(|tar| is_repeated(tar)) {
            return Err(error!(
                Usage,
                "the source names {twice} more than once; name each shard once, or to repeat samples use Blend"
            ));
        }
        let classes = super::Classes::of_all(opener.classes.drain(..).map(Into::into));
        if opener.must_stream(options)? {
            if options.cache.is_some() {
                log::warn!("a streamed dataset does not use the cache");
            }
            let shard = |(origin, found): (Origin, Option<Indexed>)| StreamedShard {
                origin,
                has_chosen_columns: found.as_ref().is_some_and(|it| !it.catalog.columns.chosen.is_empty()),
                listed: found.map(|found| (found.summary, found.index)),
            };
            let shards = opener.tars.into_iter().map(shard).collect();
            return Ok(Self::Streamed(Arc::new(Stream { shards, classes })));
        }
        let dataset = Dataset::of_shards(opener.shards(options)?, classes, options.cache.clone());
        ensure!(
            dataset.samples > 0,
            Data,
            "{} holds no samples; a sample's files are named KEY.EXTENSION, as `shardtool pack` names them",
            loader_store::redact(&sources[0])
        );
        Ok(Self::Indexed(Arc::new(dataset)))
    }
}

/// Returns the reason and the remedy as part of a message, if a shard cannot be read by ranges.
fn reason_to_stream(
    tar: &Origin,
    is_indexed: bool,
    asked: &mut Vec<Location>,
) -> Result<Option<&'static str>> {
    let Origin::File(file) = tar else {
        return Ok(Some("is a command; saved as plain tars and given to `shardtool index`"));
    };
    let compressed =
        "is compressed; with plain tars from `shardtool pack`, or from decompressing and `shardtool index`";
    if let (Some(path), false) = (file.path(), is_indexed) {
        let mut start = [0; 8];
        let _ = local::open(path)?.0.read_at(&mut start, 0);
        return Ok(Compression::of(&start).map(|_| compressed));
    }
    // Range support is checked with one request for each server.
    if file.is_web() && !asked.iter().any(|other| other.shares_store(file)) {
        asked.push(file.clone());
        if !file.has_ranges()? {
            return Ok(Some(
                "is on a server with no byte ranges; copied by `shardtool pack URL FOLDER`, or after `shardtool index` on one that has them",
            ));
        }
    }
    let is_plain = file.split().1.to_ascii_lowercase().ends_with(".tar");
    Ok((!is_indexed).then_some(if is_plain { "has no index; after `shardtool index`" } else { compressed }))
}

impl Opener {
    fn add(&mut self, item: Item) -> Result<()> {
        match item {
            Item::Tar(tar) => self.add_tar(tar),
            Item::Command(command) => {
                self.tars.push((Origin::Command(command), None));
                Ok(())
            }
            Item::Listing(file) => match source::read_listing(&file, &mut self.locator)? {
                Listed::Manifest(manifest) => self.add_manifest(&file.split().0, manifest),
                Listed::Tars(tars) => tars.into_iter().try_for_each(|tar| self.add_tar(tar)),
            },
            Item::Folder(folder) => match source::manifest_in(&folder)? {
                Some(manifest) => self.add_manifest(&folder, manifest),
                None => {
                    self.tars
                        .extend(source::tars_in(&folder)?.into_iter().map(|tar| (Origin::File(tar), None)));
                    self.classes.push(None);
                    Ok(())
                }
            },
        }
    }

    fn add_manifest(&mut self, folder: &Location, manifest: Manifest) -> Result<()> {
        let catalog = Arc::new(Catalog::new(folder, &manifest));
        for listing in &manifest.shards {
            let tar = source::tar_of(folder, listing, &mut self.locator)?;
            self.tars.push((Origin::File(tar), Some(indexed(listing, &catalog))));
        }
        self.classes.push(manifest.classes);
        Ok(())
    }

    /// Adds a tar that was named by itself. It still has its index if the manifest beside it lists it.
    fn add_tar(&mut self, tar: Location) -> Result<()> {
        // The manifest is about the latest version.
        if tar.is_versioned() {
            self.classes.push(None);
            self.tars.push((Origin::File(tar), None));
            return Ok(());
        }
        let (folder, name) = tar.split();
        if !self.folders.contains_key(&folder.to_string()) {
            let neighbours = Neighbours::of(&folder)?;
            self.classes.push(neighbours.as_ref().and_then(|found| found.manifest.classes.clone()));
            let listed = neighbours.map(|neighbours| ListedFolder {
                catalog: Arc::new(Catalog::new(&folder, &neighbours.manifest)),
                neighbours,
            });
            self.folders.insert(folder.to_string(), listed);
        }
        let found = match &self.folders[&folder.to_string()] {
            Some(ListedFolder { neighbours, catalog }) => match neighbours.listing(&name) {
                Some(listing) => Some(indexed(listing, catalog)),
                // It may be half of a dataset that is replacing this one.
                None => source::refuse_unfinished(&folder).map(|()| None)?,
            },
            None => None,
        };
        self.tars.push((Origin::File(tar), found));
        Ok(())
    }

    fn must_stream(&self, options: &OpenOptions) -> Result<bool> {
        if options.stream == Some(true) {
            return Ok(true);
        }
        let mut asked = Vec::new();
        for (tar, found) in &self.tars {
            let Some(why) = reason_to_stream(tar, found.is_some(), &mut asked)? else { continue };
            ensure!(options.stream.is_none(), Data, "{tar} {why}, it could be read without streaming");
            log::warn!(
                "the dataset is streamed, since {tar} {why}, it would have a length, checksums, a full shuffle, and \
                 instant resume at any world size"
            );
            return Ok(true);
        }
        Ok(false)
    }

    fn shards(self, options: &OpenOptions) -> Result<Vec<Arc<Shard>>> {
        let file = |(tar, found)| if let Origin::File(file) = tar { Some((file, found)) } else { None };
        let tars: Vec<(Location, Option<Indexed>)> = self.tars.into_iter().filter_map(file).collect();
        let bare: Vec<_> =
            tars.iter().filter(|(_, found)| found.is_none()).map(|(tar, _)| tar.clone()).collect();
        let mut made = index_now(&bare)?.into_iter();

        let (mut caches, warned) = (HashMap::default(), Arc::default());
        let shard = |(tar, found): (Location, Option<Indexed>)| {
            let Indexed { index, summary, catalog } =
                found.or_else(|| made.next()).expect("each bare tar was indexed");
            let cache = options.cache.as_ref().map(|settings| {
                let open = || Cache::open(settings, catalog.digest, Arc::clone(&warned));
                &*caches.entry(catalog.digest).or_insert_with(open)
            });
            Shard::new(tar, index, summary, catalog, cache.filter(|cache| cache.is_usable()))
        };
        Ok(tars.into_iter().map(shard).collect())
    }
}
