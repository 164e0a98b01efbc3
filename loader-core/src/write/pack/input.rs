//! The files to pack, wherever their bytes are.

use std::ops::Range;
use std::sync::Arc;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::{Labels, Options, Packed};
use crate::format::name::{base_start, is_junk};
use crate::store::{Listed, Location, Locator, Object, local};
use crate::{Result, ensure, error};

pub struct File {
    /// Its path in the source.
    pub name: Box<[u8]>,
    /// The part of the name that is the key. Grouping sets it, unless the source has.
    pub key: Range<u32>,
    pub size: u64,
    pub origin: Origin,
}

#[derive(Clone, Copy)]
pub enum Origin {
    /// Under the root, last written at this time.
    Loose { changed: i64 },
    /// Inside one of the containers.
    Inside { container: u32, offset: u64 },
}

/// A file that holds others, uncompressed.
pub struct Container {
    pub object: Arc<Object>,
    /// When it was last written, if it is the user's and local.
    pub changed: Option<i64>,
}

pub struct Input {
    pub root: Location,
    pub files: Vec<File>,
    pub containers: Vec<Container>,
    /// The folders right under the root, empty ones too.
    pub top_folders: Vec<Vec<u8>>,
}

fn globs(patterns: &[String]) -> Result<GlobSet> {
    let invalid = |cause: globset::Error| error!(Usage, "{cause}");
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        set.add(
            GlobBuilder::new(pattern.trim_end_matches('/'))
                .case_insensitive(true)
                .build()
                .map_err(invalid)?,
        );
    }
    set.build().map_err(invalid)
}

/// Whether a pattern matches the file or one of its folders, by path or by name.
fn matches(set: &GlobSet, name: &[u8]) -> bool {
    let is_match = |text: &[u8]| set.is_match_candidate(&globset::Candidate::from_bytes(text));
    let mut paths = memchr::memchr_iter(b'/', name).map(|slash| &name[..slash]).chain([name]);
    paths.any(|path| is_match(path) || is_match(&path[base_start(path)..]))
}

pub fn list(
    source: &str,
    destination: &Location,
    locator: &mut Locator,
    options: &Options,
    packed: &mut Packed,
) -> Result<Input> {
    let (include, exclude) = (globs(&options.include)?, globs(&options.exclude)?);
    let mut input = folder(locator.parse(source)?, destination, options, packed)?;
    let before = input.files.len();
    let wanted = |name: &[u8]| {
        (include.is_empty() || matches(&include, name)) && (exclude.is_empty() || !matches(&exclude, name))
    };
    input.files.retain(|file| wanted(&file.name));
    input.top_folders.retain(|folder| !matches(&exclude, folder));
    packed.excluded = (before - input.files.len()) as u64;
    Ok(input)
}

/// The name of `inner` under `root`, if it is there.
fn name_under(root: &Location, inner: &Location) -> Option<Vec<u8>> {
    let real = |location: &Location| match location.path().and_then(|path| path.canonicalize().ok()) {
        Some(path) => path.display().to_string(),
        None => location.to_string(),
    };
    let (root, inner) = (real(root), real(inner) + "/");
    Some(inner.strip_prefix(root.trim_end_matches('/'))?.strip_prefix('/')?.trim_end_matches('/').into())
}

fn folder(root: Location, destination: &Location, options: &Options, packed: &mut Packed) -> Result<Input> {
    let mut tree = match root.path() {
        Some(path) => local::walk(path, true)?,
        None => local::Tree { files: root.list(true)?, ..Default::default() },
    };
    // The shards and the table of labels may be inside the source, and are not part of it.
    let shards = name_under(&root, destination);
    ensure!(
        shards.as_ref().is_none_or(|name| !name.is_empty()),
        Usage,
        "the shards need a folder of their own, not {root}"
    );
    let table = if let Labels::Table(table) = &options.labels { name_under(&root, table) } else { None };
    let is_ours = |name: &[u8]| {
        [&shards, &table]
            .into_iter()
            .flatten()
            .any(|own| name.strip_prefix(&own[..]).is_some_and(|rest| matches!(rest, [] | [b'/', ..])))
    };
    tree.files.retain(|file| !is_ours(&file.name));
    tree.top_folders.retain(|folder| !is_ours(folder));

    let before = tree.files.len();
    tree.files.retain(|file| !file.name.split(|&byte| byte == b'/').any(is_junk));
    packed.junk = tree.junk + (before - tree.files.len()) as u64;
    packed.skip(tree.faults, options)?;
    let file =
        |Listed { name, size, changed }| File { name, key: 0..0, size, origin: Origin::Loose { changed } };
    Ok(Input {
        root,
        files: tree.files.into_iter().map(file).collect(),
        containers: Vec::new(),
        top_folders: tree.top_folders,
    })
}
