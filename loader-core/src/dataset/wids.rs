//! The descriptors of wids, the indexed reader that comes with webdataset.
//!
//! A descriptor lists shards of its own and then those of its `datasets`, each of which is a list or the
//! address of another descriptor. A list's names are relative to its `base`, or else to its file.

use loader_base::{Result, ensure, error};
use loader_format::manifest;
use loader_store::{Location, Locator, redact};
use serde::Deserialize;

use super::source::{follow, read_inflated};

/// wids itself follows one link, and a descriptor that names itself must come to an end.
const MAX_DEPTH: usize = 8;

#[derive(Deserialize)]
struct Descriptor {
    base: Option<String>,
    source_url: Option<String>,
    #[serde(default)]
    shardlist: Vec<WidsShard>,
    #[serde(default)]
    datasets: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct WidsShard {
    url: String,
}

pub(crate) fn is_descriptor(bytes: &[u8]) -> bool {
    ["\"shardlist\"", "\"wids_version\""]
        .iter()
        .any(|key| memchr::memmem::find(bytes, key.as_bytes()).is_some())
}

/// Returns the tars that a descriptor lists. `bytes` are the contents of `file`.
pub fn tars(file: &Location, bytes: &[u8], locator: &mut Locator) -> Result<Vec<Location>> {
    let mut descriptor = parse(file, bytes)?;
    // wids looks for a descriptor's own shards beside it whatever its base, so a downloaded copy works.
    let first =
        descriptor.shardlist.first().filter(|it| descriptor.base.is_some() && manifest::is_inside(&it.url));
    if first.is_some_and(|shard| file.split().0.join(&shard.url).size().is_ok_and(|size| size.is_some())) {
        descriptor.base = None;
    }
    let mut tars = Vec::new();
    collect(descriptor, file, 0, locator, &mut tars)?;
    ensure!(!tars.is_empty(), Data, "{file} lists no shards");
    Ok(tars)
}

fn parse(file: &Location, bytes: &[u8]) -> Result<Descriptor> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(text)
        .map_err(|cause| error!(Data, "{file} is not a valid wids descriptor ({cause})"))
}

fn collect(
    descriptor: Descriptor,
    file: &Location,
    depth: usize,
    locator: &mut Locator,
    tars: &mut Vec<Location>,
) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, Data, "{file} is part of a circle of descriptors; check its source_url");
    let folder = file.split().0;
    if let Some(url) = &descriptor.source_url {
        let other = resolve(file, &folder, url, locator)?;
        return collect(parse(&other, &read_inflated(&other)?)?, &other, depth + 1, locator, tars);
    }
    let base = match descriptor.base.as_deref().filter(|base| !matches!(*base, "" | "." | "./")) {
        Some(base) => resolve(file, &folder, base, locator)?,
        None => folder,
    };
    for shard in &descriptor.shardlist {
        tars.push(resolve(file, &base, &shard.url, locator)?);
    }
    for dataset in descriptor.datasets {
        let count = tars.len();
        collect(dataset, file, depth + 1, locator, tars)?;
        ensure!(
            tars.len() > count,
            Data,
            "{file} has a dataset that lists no shards; give it a shardlist or a source_url"
        );
    }
    Ok(())
}

/// Resolves a `url` that appears in `file` against `base`. The result is never a command.
fn resolve(file: &Location, base: &Location, url: &str, locator: &mut Locator) -> Result<Location> {
    let name = url.trim_start_matches("./").trim_end_matches('/');
    let is_command = name.starts_with("pipe:");
    if !is_command && (name.contains("://") || name.starts_with('/')) {
        return follow(file, name.strip_prefix("file://").unwrap_or(name), locator);
    }
    ensure!(
        manifest::is_inside(name) && !is_command,
        Data,
        "{file} points outside its dataset, to {:?}; name the shards themselves as the source",
        redact(name)
    );
    Ok(base.join(name))
}
