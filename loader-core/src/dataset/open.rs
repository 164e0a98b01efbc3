//! Opens a source. It reads manifests only: no request is made for each shard.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::source::{self, Item, Listed};
use super::{Dataset, Shard, auto_index};
use crate::cache::{self, Cache};
use crate::dataset::stream::{Origin, Stream, StreamedShard};
use crate::format::Digest;
use crate::format::compression::Compression;
use crate::format::index::{SUFFIX, Summary};
use crate::format::manifest::{self, Listing, Manifest};
use crate::store::{Location, Locator, StorageOptions, local, net};
use crate::{Kind, Result, ensure, error};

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
    /// The digest of the whole manifest that lists it, under which the cache files it.
    family: Option<Digest>,
}

/// A folder's manifest, arranged for finding shards by name.
struct Neighbours {
    manifest: Manifest,
    family: Digest,
    by_name: HashMap<String, usize>,
}

struct Opener {
    locator: Locator,
    tars: Vec<(Origin, Option<Indexed>)>,
    classes: Vec<Option<Vec<String>>>,
    folders: HashMap<String, Option<Neighbours>>,
}

fn family(manifest: &Manifest) -> Digest {
    manifest::digest(manifest.shards.iter().map(Listing::summary))
}

fn indexed(folder: &Location, listing: &Listing, family: Digest) -> Option<Indexed> {
    Some(Indexed {
        index: folder.join(format!("{}{SUFFIX}", listing.name)),
        summary: listing.summary(),
        family: Some(family),
    })
}

/// What a source turned out to be.
#[derive(Clone)]
pub enum Data {
    Indexed(Arc<Dataset>),
    Streamed(Arc<Stream>),
}

impl Data {
    pub fn open(sources: &[String], options: &OpenOptions) -> Result<Self> {
        let _net = net::lease();
        let (tars, classes, folders) = Default::default();
        let mut opener = Opener { locator: Locator::new(options.storage.clone()), tars, classes, folders };
        for item in source::expand(sources, &mut opener.locator)? {
            opener.add(item)?;
        }
        let mut seen = HashSet::default();
        if let Some((twice, _)) = opener
            .tars
            .iter()
            .find(|(tar, _)| matches!(tar, Origin::File(file) if !seen.insert(file.to_string())))
        {
            log::warn!("the source names {twice} more than once, so each epoch repeats its samples");
        }
        let classes = opener.classes();
        if opener.must_stream(options)? {
            if options.cache.is_some() {
                log::warn!("a streamed dataset does not use the cache");
            }
            let shard = |(origin, found): (Origin, Option<Indexed>)| StreamedShard {
                origin,
                listed: found.map(|found| (found.summary, found.index)),
            };
            return Ok(Self::Streamed(Arc::new(Stream {
                shards: opener.tars.into_iter().map(shard).collect(),
                classes,
            })));
        }
        let dataset = Dataset::of_shards(opener.shards(options)?, classes, options.cache.clone());
        ensure!(
            dataset.samples > 0,
            Data,
            "{} holds no samples; a sample's files are named KEY.EXTENSION, as `shardtool pack` names them",
            crate::store::redact(&sources[0])
        );
        Ok(Self::Indexed(Arc::new(dataset)))
    }

    pub fn classes(&self) -> Option<&[String]> {
        match self {
            Self::Indexed(dataset) => dataset.classes(),
            Self::Streamed(stream) => stream.classes.as_deref(),
        }
    }

    /// The samples, unless it is streamed.
    pub fn samples(&self) -> Option<u64> {
        match self {
            Self::Indexed(dataset) => Some(dataset.samples()),
            Self::Streamed(_) => None,
        }
    }

    /// Shard bytes for each sample, unless it is streamed.
    pub fn mean_size(&self) -> Option<u64> {
        match self {
            Self::Indexed(dataset) => Some(dataset.mean_size()),
            Self::Streamed(_) => None,
        }
    }

    pub fn digest(&self) -> Digest {
        match self {
            Self::Indexed(dataset) => dataset.digest(),
            Self::Streamed(stream) => stream.digest(),
        }
    }
}

/// Why a shard cannot be read by ranges and what would mend that, if it cannot.
fn obstacle(tar: &Origin, is_indexed: bool, asked: &mut Vec<Location>) -> Result<Option<&'static str>> {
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
    // One request speaks for each server.
    if (file.is_web() || !is_indexed) && !asked.iter().any(|other| other.shares_store(file)) {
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
        let family = family(&manifest);
        for listing in &manifest.shards {
            self.tars.push((
                Origin::File(source::tar_of(folder, listing, &mut self.locator)?),
                indexed(folder, listing, family),
            ));
        }
        self.classes.push(manifest.classes);
        Ok(())
    }

    /// A tar named by itself still has its index, if the manifest beside it lists it.
    fn add_tar(&mut self, tar: Location) -> Result<()> {
        let (folder, name) = tar.split();
        if !self.folders.contains_key(&folder.to_string()) {
            let manifest = match source::manifest_in(&folder) {
                // Leave to read one object is not leave to read its neighbours.
                Err(error) if error.kind() == Kind::Denied => None,
                other => other?,
            };
            let neighbours = manifest.map(|manifest| {
                let by_name =
                    manifest.shards.iter().enumerate().map(|(at, shard)| (shard.name.clone(), at)).collect();
                Neighbours { family: family(&manifest), by_name, manifest }
            });
            self.classes.push(neighbours.as_ref().and_then(|found| found.manifest.classes.clone()));
            self.folders.insert(folder.to_string(), neighbours);
        }
        let found = match &self.folders[&folder.to_string()] {
            Some(it) => match it.by_name.get(&name) {
                Some(&at) => indexed(&folder, &it.manifest.shards[at], it.family),
                // It may be half of a dataset that is replacing this one.
                None => source::refuse_unfinished(&folder).map(|()| None)?,
            },
            None => None,
        };
        self.tars.push((Origin::File(tar), found));
        Ok(())
    }

    fn classes(&mut self) -> Option<Vec<String>> {
        self.classes.dedup();
        if self.classes.iter().flatten().count() > 1 {
            log::warn!(
                "the sources number their classes differently, so one label has several meanings; pack them together"
            );
        }
        self.classes.pop().filter(|_| self.classes.is_empty())?
    }

    fn must_stream(&self, options: &OpenOptions) -> Result<bool> {
        if options.stream == Some(true) {
            return Ok(true);
        }
        let mut asked = Vec::new();
        let mut obstacles = self
            .tars
            .iter()
            .map(|(tar, found)| Ok(obstacle(tar, found.is_some(), &mut asked)?.map(|why| (tar, why))));
        let found: Option<_> = obstacles.find_map(Result::transpose).transpose()?;
        match (found, options.stream) {
            (None, _) => return Ok(false),
            (Some((tar, why)), Some(false)) => {
                return Err(error!(Data, "{tar} {why}, it could be read without streaming"));
            }
            (Some((tar, why)), _) => log::warn!(
                "the dataset is streamed, since {tar} {why}, it would have a length, checksums, a full shuffle, and \
                 instant resume at any world size"
            ),
        }
        Ok(true)
    }

    fn shards(self, options: &OpenOptions) -> Result<Vec<Arc<Shard>>> {
        let file = |(tar, found)| if let Origin::File(file) = tar { Some((file, found)) } else { None };
        let tars: Vec<(Location, Option<Indexed>)> = self.tars.into_iter().filter_map(file).collect();
        let bare: Vec<_> =
            tars.iter().filter(|(_, found)| found.is_none()).filter_map(|(tar, _)| tar.path()).collect();
        let made = if bare.is_empty() { Vec::new() } else { auto_index::ensure(&bare)? };
        let own_family = manifest::digest(made.iter().map(|(_, summary)| *summary));
        let mut made = made.into_iter().map(|(index, summary)| Indexed { index, summary, family: None });

        let (mut caches, warned) = (HashMap::default(), Arc::default());
        let shard = |(tar, found): (Location, Option<Indexed>)| {
            let Indexed { index, summary, family } =
                found.or_else(|| made.next()).expect("each bare tar was indexed");
            let family = family.unwrap_or(own_family);
            let cache = options.cache.as_ref().map(|settings| {
                &*caches.entry(family).or_insert_with(|| Cache::open(settings, family, Arc::clone(&warned)))
            });
            Shard::new(tar, index, summary, cache.filter(|cache| cache.is_usable()))
        };
        Ok(tars.into_iter().map(shard).collect())
    }
}
