//! Opens a source. It reads manifests only: no request is made for each shard.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use loader_base::{Result, ensure, error};
use loader_format::compression::Compression;
use loader_format::index::{IndexedShard, SUFFIX, Summary};
use loader_format::manifest::{ColumnList, Listing, Manifest};
use loader_store::cache::{self, Cache};
use loader_store::{InPlaceTar, Location, Locator, StorageOptions, local, net};

use super::conversion::{Converted, Converter, OtherSource};
use super::neighbours::Neighbours;
use super::source::{self, Item, Listed};
use super::splits::{self, Split};
use super::{Catalog, Dataset, Shard, auto_index};
use crate::dataset::stream::{Form, Origin, Stream, StreamedShard};

#[derive(Clone, Default)]
pub struct OpenOptions {
    pub cache: Option<cache::Settings>,
    pub storage: StorageOptions,
    /// Whether to stream the source. With `None`, only a source that cannot be indexed is streamed.
    pub stream: Option<bool>,
    pub split: Option<Split>,
}

struct Indexed {
    index: Location,
    summary: Summary,
    catalog: Arc<Catalog>,
    in_place: Option<InPlaceTar>,
}

/// A folder of tars that were named one by one, and that has a manifest.
struct ListedFolder {
    neighbours: Arc<Neighbours>,
    catalog: Arc<Catalog>,
}

struct Opener<'a> {
    options: &'a OpenOptions,
    converter: Option<&'a dyn Converter>,
    locator: Locator,
    /// The files of other formats that are streamed.
    converted: Vec<StreamedShard>,
    tars: Vec<(Origin, Option<Indexed>)>,
    classes: Vec<Option<Vec<String>>>,
    folders: HashMap<String, Option<ListedFolder>>,
}

fn indexed(listing: &Listing, catalog: &Arc<Catalog>, locator: &mut Locator) -> Result<Indexed> {
    let index = catalog.folder.join(format!("{}{SUFFIX}", listing.name));
    let in_place = source::in_place_of(&catalog.folder, listing, locator)?;
    Ok(Indexed { index, summary: listing.summary(), catalog: catalog.clone(), in_place })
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
        in_place: None,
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
    /// Opens shards.
    pub fn open(sources: &[String], options: &OpenOptions) -> Result<Self> {
        Self::open_with(sources, options, None)
    }

    /// Opens shards, and any source that `converter` can read.
    pub fn open_with(
        sources: &[String],
        options: &OpenOptions,
        converter: Option<&dyn Converter>,
    ) -> Result<Self> {
        let _net = net::lease();
        let (tars, classes, folders, converted) = Default::default();
        let locator = Locator::new(options.storage.clone());
        let mut opener = Opener { options, converter, locator, converted, tars, classes, folders };
        let items = source::expand(sources, &mut opener.locator)?;
        opener.add_all(items)?;
        let mut seen = HashSet::default();
        let mut is_repeated =
            |tar: &Origin| matches!(tar, Origin::File(file) if !seen.insert(file.public_name()));
        let mut origins =
            opener.tars.iter().map(|(tar, _)| tar).chain(opener.converted.iter().map(|it| &it.origin));
        if let Some(twice) = origins.find(|tar| is_repeated(tar)) {
            return Err(error!(
                Usage,
                "the source names {twice} more than once; name each shard once, or to repeat samples use Blend"
            ));
        }
        let classes = super::Classes::of_all(opener.classes.drain(..).map(Into::into));
        ensure!(
            opener.converted.is_empty() || opener.tars.is_empty(),
            Usage,
            "streamed Parquet cannot be joined with shards; index it with `shardtool pack --in-place`"
        );
        if !opener.converted.is_empty() || opener.must_stream(options)? {
            if options.cache.is_some() {
                log::warn!("a streamed dataset does not use the cache");
            }
            let shard = |(origin, found): (Origin, Option<Indexed>)| StreamedShard {
                origin,
                catalog: found.as_ref().map(|it| it.catalog.clone()),
                form: found.as_ref().and_then(|it| it.in_place.clone()).into(),
                listed: found.map(|found| (found.summary, found.index)),
            };
            let shards = opener.tars.into_iter().map(shard).chain(opener.converted).collect();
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

/// Keeps the tars of a split among those that were named one by one.
fn choose_named_tars(items: &mut Vec<Item>, split: &Split) -> Result<()> {
    let tar = |item: &Item| if let Item::Tar(tar) = item { Some(tar.clone()) } else { None };
    let tars: Vec<_> = items.iter().filter_map(tar).collect();
    let has_command = items.iter().any(|item| matches!(item, Item::Command(_)));
    ensure!(
        !has_command || *split == Split::All,
        Usage,
        "split= cannot choose among commands; give only those of the split"
    );
    let Some(first) = tars.first() else { return Ok(()) };
    let apart = || (first.split().0, tars.iter().map(Location::to_string).collect());
    let (folder, names) = source::common_folder(&tars).unwrap_or_else(apart);
    let mut named: Vec<_> = names.into_iter().zip(tars).collect();
    splits::choose_to_open(&mut named, |(name, _)| name, Some(split), &folder.to_string())?;
    let kept: HashSet<_> = named.iter().map(|(_, tar)| tar.identity()).collect();
    items.retain(|item| tar(item).is_none_or(|tar| kept.contains(&tar.identity())));
    Ok(())
}

impl Opener<'_> {
    /// Returns the file that an item names, if the converter takes it.
    fn other_file(&self, item: &Item, is_one_of_several: bool) -> Result<Option<Location>> {
        let (file, is_listed) = match item {
            Item::Tar(file) => (file, true),
            Item::Folder(file) if file.path().is_none() => (file, is_one_of_several),
            _ => return Ok(None),
        };
        Ok(self.converter.map_or(Ok(false), |it| it.takes(file, is_listed))?.then(|| file.clone()))
    }

    fn add_all(&mut self, items: Vec<Item>) -> Result<()> {
        let (mut shards, mut others) = (Vec::new(), Vec::new());
        let are_several = items.len() > 1;
        // Neighbouring files of another format are one source, so that their rows agree on their members.
        for item in items {
            match self.other_file(&item, are_several)? {
                Some(file) => self.add_shards(std::mem::take(&mut shards)).map(|()| others.push(file))?,
                None => self.add_files(std::mem::take(&mut others)).map(|()| shards.push(item))?,
            }
        }
        self.add_shards(shards).and_then(|()| self.add_files(others))
    }

    fn add_shards(&mut self, mut items: Vec<Item>) -> Result<()> {
        self.options.split.iter().try_for_each(|split| choose_named_tars(&mut items, split))?;
        items.into_iter().try_for_each(|item| self.add(item))
    }

    fn add_files(&mut self, files: Vec<Location>) -> Result<()> {
        let Some(converter) = self.converter.filter(|_| !files.is_empty()) else { return Ok(()) };
        self.add_other(converter, OtherSource::Files(files))
    }

    fn add(&mut self, item: Item) -> Result<()> {
        match item {
            Item::Tar(tar) => self.add_tar(tar),
            Item::Command(command) => {
                self.tars.push((Origin::Command(command), None));
                Ok(())
            }
            Item::Listing(file) => match source::read_listing(&file, &mut self.locator)? {
                Listed::Manifest(manifest) => {
                    self.add_split_of(&file.split().0, *manifest, self.options.split.as_ref())
                }
                Listed::Tars(tars) => self.add_shards(tars.into_iter().map(Item::Tar).collect()),
            },
            Item::Folder(folder) => self.add_folder(folder, self.options.split.as_ref()),
        }
    }

    fn add_folder(&mut self, folder: Location, split: Option<&Split>) -> Result<()> {
        if let Some(manifest) = source::manifest_in(&folder)? {
            return self.add_split_of(&folder, manifest, split);
        }
        let tars = source::tars_in(&folder, split)?;
        if tars.is_empty() {
            let converter = self.converter.ok_or_else(|| source::no_shards(&folder, false))?;
            return self.add_other(converter, OtherSource::Folder(folder));
        }
        self.tars.extend(tars.into_iter().map(|tar| (Origin::File(tar), None)));
        self.classes.push(None);
        Ok(())
    }

    fn add_other(&mut self, converter: &dyn Converter, source: OtherSource) -> Result<()> {
        match converter.convert(source, self.options, &mut self.locator)? {
            Converted::Folders(folders, split) => {
                folders.into_iter().try_for_each(|it| self.add_folder(it, split.as_ref()))
            }
            Converted::Indexed { folder, manifest, undivided } => {
                self.add_listed(Catalog { undivided, ..Catalog::new(&folder, &manifest) }, *manifest)
            }
            Converted::Streamed { files, reader, classes } => {
                self.converted.extend(files.into_iter().map(|file| StreamedShard {
                    origin: Origin::File(file),
                    listed: None,
                    catalog: None,
                    form: Form::Rows(reader.clone()),
                }));
                self.classes.push(classes);
                Ok(())
            }
        }
    }

    /// Adds the shards of a manifest. Whoever wrote it has chosen them, so only an explicit split leaves any out.
    fn add_split_of(
        &mut self,
        folder: &Location,
        mut manifest: Manifest,
        split: Option<&Split>,
    ) -> Result<()> {
        let catalog = Catalog::new(folder, &manifest);
        if split.is_some() {
            splits::choose_to_open(&mut manifest.shards, |shard| &shard.name, split, &folder.to_string())?;
        }
        self.add_listed(catalog, manifest)
    }

    fn add_listed(&mut self, catalog: Catalog, manifest: Manifest) -> Result<()> {
        let catalog = Arc::new(catalog);
        for listing in &manifest.shards {
            let tar = source::tar_of(&catalog.folder, listing, &mut self.locator)?;
            self.tars.push((Origin::File(tar), Some(indexed(listing, &catalog, &mut self.locator)?)));
        }
        self.classes.push(manifest.classes);
        Ok(())
    }

    /// Adds a tar that was named by itself. It still has its index if the manifest beside it lists it.
    fn add_tar(&mut self, tar: Location) -> Result<()> {
        // The manifest describes the latest version of a tar, so it does not apply to a URL that names a version.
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
                Some(listing) => Some(indexed(listing, catalog, &mut self.locator)?),
                // Tars without a manifest may be an unfinished dataset that is replacing this one.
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
            let Indexed { index, summary, catalog, in_place } =
                found.or_else(|| made.next()).expect("each bare tar was indexed");
            let cache = options.cache.as_ref().map(|settings| {
                let open = || Cache::open(settings, catalog.digest, Arc::clone(&warned));
                &*caches.entry(catalog.digest).or_insert_with(open)
            });
            Shard::new(tar, in_place, index, summary, catalog, cache.filter(|cache| cache.is_usable()))
        };
        Ok(tars.into_iter().map(shard).collect())
    }
}
