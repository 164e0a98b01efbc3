//! Points a dataset that is in place at the folder that its source was moved to.

use loader_base::progress::Progress;
use loader_base::{Kind, Result, ensure, error, parallel};
use loader_core::dataset::source;
use loader_format::crc32c;
use loader_format::index::SUFFIX;
use loader_format::manifest::{self, Listing};
use loader_store::{Access, Location, Locator, Object, net};

use super::folder;
use super::pack::stored_root;

/// Checks that a shard's source files have their sizes, and that its first and last samples have their checksums.
fn check(folder: &Location, listing: &Listing, tar: Object) -> Result<()> {
    let tar = std::sync::Arc::new(tar);
    tar.in_place().iter().try_for_each(|it| it.check_sources()).map_err(|error| match error.kind() {
        Kind::NotFound => error.reworded(|message| {
            let missing = message.split("; ").next().unwrap_or_default();
            format!(
                "{missing}; give the folder that takes the place of {}",
                listing.source.as_deref().unwrap_or_default()
            )
        }),
        _ => error,
    })?;
    let index = folder.join(format!("{}{SUFFIX}", listing.name));
    let entries =
        listing.summary().decode_entries(&index.read(u64::MAX)?).map_err(|error| error.at(&index))?;
    for entry in entries.first().into_iter().chain(entries.last()) {
        let is_intact = crc32c(&tar.read_blocking(entry.range(), &Default::default())?) == entry.crc;
        ensure!(is_intact, Data, "{}", tar.explain_wrong_checksum(&entry.range()));
    }
    Ok(())
}

/// Changes the manifest in `folder`, once the files under `root` have proved to be the same. Returns the number of shards.
pub fn repoint(
    folder: &Location,
    root: &Location,
    locator: &mut Locator,
    progress: &dyn Progress,
) -> Result<u64> {
    let (_net, name) = (net::lease(), stored_root(root, folder, locator)?);
    let not_in_place =
        || error!(Usage, "{folder} holds no dataset from `shardtool pack --in-place`, so it has no source");
    source::manifest_in(folder)?.ok_or_else(not_in_place)?;
    let lock = folder::lock(folder, Access::Exclusive)?;
    let mut manifest = source::manifest_in(folder)?.ok_or_else(not_in_place)?;
    let mut shards = Vec::new();
    for listing in manifest.shards.iter_mut().filter(|listing| listing.source.is_some()) {
        let before = listing.clone();
        listing.source = Some(name.clone());
        let file = Object::new(source::tar_of(folder, listing, locator)?, None);
        shards.push((before, file.standing_for(source::in_place_of(folder, listing, locator)?)));
    }
    let count = Some(shards.len() as u64).filter(|&count| count > 0).ok_or_else(not_in_place)?;
    progress.begin("checking", 0);
    parallel::map(shards, parallel::io_threads(), |(listing, tar)| check(folder, &listing, tar))
        .map_err(|error| error.at("nothing was changed"))?;
    lock.confirm()?;
    folder.join(manifest::NAME).put(&manifest.encode(), true).map(|()| count)
}
