//! Indexes and a manifest for tars that exist. The tars themselves are only read.

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use crate::dataset::indexing::scan;
use crate::dataset::source::{self, Item};
use crate::format::index::{SUFFIX, Summary};
use crate::format::manifest::{self, Listing, Manifest};
use crate::progress::Progress;
use crate::store::{Location, Locator, net};
use crate::{Result, ensure, error, parallel};

#[derive(Default)]
pub struct Options {
    /// Where the manifest and indexes go, if not beside the tars.
    pub output: Option<Location>,
    pub overwrite: bool,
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
    /// Members of no sample, in the shards that were read.
    pub stray_members: u64,
}

/// The summary of an index that is there and sound.
pub(super) fn stored(index: &Location) -> Result<Option<Summary>> {
    let Some(bytes) = index.read_if_present(u64::MAX)? else { return Ok(None) };
    Ok(Summary::decode(&bytes).ok().filter(|summary| summary.decode_entries(&bytes).is_ok()))
}

fn points_elsewhere(folder: &Location) -> bool {
    matches!(source::manifest_in(folder), Ok(Some(found)) if found.shards.iter().any(|shard| shard.url.is_some()))
}

fn tars(sources: &[String], locator: &mut Locator) -> Result<Vec<Location>> {
    let mut tars = Vec::new();
    for item in source::expand(sources, locator)? {
        match item {
            Item::Tar(tar) => tars.push(tar),
            // The folder that `--output` wrote has only a manifest, which says where the tars are.
            Item::Folder(folder) if points_elsewhere(&folder) => {
                tars.extend(source::tars_listed(&folder.join(manifest::NAME), locator)?)
            }
            Item::Folder(folder) => {
                tars.extend(source::refuse_unfinished(&folder).and_then(|()| source::tars_in(&folder))?)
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

/// The size of each file in the folders of `files`, and when it was written.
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

pub fn index(
    sources: &[String],
    locator: &mut Locator,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Indexed> {
    let _net = net::lease();
    let tars = tars(sources, locator)?;
    let (home, names) = source::common_folder(&tars)
        .ok_or_else(|| error!(Usage, "the tars are on several stores; index each store's apart"))?;
    ensure!(names.iter().collect::<HashSet<_>>().len() == names.len(), Usage, "the source names a tar twice");
    let folder = options.output.as_ref().unwrap_or(&home);
    ensure!(
        !folder.is_web(),
        Usage,
        "{folder} cannot be written to; choose a place for the indexes with --output"
    );
    let target = folder.join(manifest::NAME);
    let old = target.read_if_present(manifest::MAX_SIZE)?;
    ensure!(
        old.is_none() || options.overwrite,
        Exists,
        "{target} exists; to index the tars again, add --overwrite"
    );

    if tars[0].is_web() && !tars[0].has_ranges()? {
        log::warn!(
            "{home} is on a server with no byte ranges, so an index adds only checksums; for a length and exact resume, copy the shards with `shardtool pack`"
        );
    }

    let indexes: Vec<_> = names.iter().map(|name| folder.join(format!("{name}{SUFFIX}"))).collect();
    let found = survey(tars.iter().chain(&indexes).chain([&target]));
    let look = |file: &Location| found.get(&file.to_string()).copied();
    let ours = |at: &usize| options.part.is_none_or(|(part, parts)| at % parts == part);
    let chosen: Vec<usize> = (0..tars.len()).filter(ours).collect();
    progress.begin("indexing", chosen.iter().filter_map(|&at| look(&tars[at])).map(|(size, _)| size).sum());
    let results = parallel::map(chosen, parallel::io_threads(), |at| {
        // The manifest is written last, so an index that is newer comes from a run that stopped.
        let is_newest =
            |(_, made)| [&tars[at], &target].into_iter().filter_map(look).all(|(_, changed)| changed < made);
        if look(&indexes[at]).is_some_and(is_newest)
            && let Some(summary) = stored(&indexes[at])?
            && tars[at].size()? == Some(summary.size)
        {
            progress.advance(summary.size);
            return Ok((summary, None));
        }
        let (index, strays) = scan(&tars[at], progress)?;
        indexes[at].put(&index.bytes, true).map(|()| (index.summary, Some(strays)))
    })?;

    let total = |of: fn(&(Summary, Option<u64>)) -> u64| results.iter().map(of).sum();
    let samples = total(|it| it.0.samples);
    if options.part.is_none() {
        ensure!(
            samples > 0,
            Data,
            "the tars in {home} hold no samples; a sample's files are named KEY.EXTENSION"
        );
        let elsewhere = folder.identity() != home.identity();
        let listings = names.into_iter().zip(&results).zip(&tars).map(|((name, (summary, _)), tar)| {
            let mut listing = Listing::new(name, *summary);
            listing.url = elsewhere.then(|| tar.to_string());
            listing
        });
        let classes = old.and_then(|bytes| Manifest::decode(&bytes).ok()?.classes);
        target.put(&Manifest::new(listings.collect(), classes).encode(), true)?;
    }
    Ok(Indexed {
        manifest: options.part.is_none().then(|| target.to_string()),
        shards: results.len() as u64,
        samples,
        bytes: total(|it| it.0.size),
        kept_shards: total(|it| it.1.is_none().into()),
        stray_members: total(|it| it.1.unwrap_or(0)),
    })
}
