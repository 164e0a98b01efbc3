//! The files to pack, wherever their bytes are.

use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

use super::formats::{Format, Gatherer};
use super::plan::PlannedSample;
use super::{Labels, Options, Packed};
use crate::dataset::source::{self, Item};
use crate::dataset::stream::{self, StreamedShard};
use crate::format::index::SUFFIX;
use crate::format::manifest::{Listing, Manifest, Tokenizer};
use crate::format::name::{base_start, is_junk};
use crate::progress::Progress;
use crate::review::verify::verify_shards;
use crate::store::{Listed, Location, Locator, Object, local};
use crate::{Result, ensure, error, text};

#[derive(Clone, Serialize, Deserialize)]
pub struct File {
    /// Its path in the source.
    pub name: Box<[u8]>,
    /// The part of the name that is the key. Grouping sets it, unless the source has.
    pub key: Range<u32>,
    pub size: u64,
    pub origin: Origin,
    /// Whether it comes from a tar, and so may already be named as WebDataset names members.
    pub is_member: bool,
}

impl From<Listed> for File {
    fn from(Listed { name, size, changed }: Listed) -> Self {
        Self { name, key: 0..0, size, origin: Origin::Loose { changed }, is_member: false }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Origin {
    /// Under the root, last written at this time.
    Loose {
        changed: i64,
    },
    Inside {
        container: u32,
        offset: u64,
    },
    Spooled {
        offset: u64,
    },
}

/// A plain tar.
pub struct Container {
    pub object: Arc<Object>,
    /// Its version when it was listed.
    pub changed: Option<i64>,
}

pub struct Input {
    pub root: Location,
    pub files: Vec<File>,
    pub containers: Vec<Container>,
    /// A temporary file, and the checksum of all that it holds.
    pub spool: Option<(std::fs::File, u32)>,
    /// The folders right under the root, empty ones too.
    pub top_folders: Vec<Vec<u8>>,
    /// The names of classes that the source has already numbered.
    pub classes: Option<Vec<String>>,
    /// What made the tokens of shards that are packed again.
    pub tokenizer: Option<Tokenizer>,
    /// The chosen columns that the source has.
    pub columns: Vec<String>,
    /// Whether a manifest vouches that the source is WebDataset shards.
    pub is_sharded: bool,
    /// Whether the samples are the rows of Parquet, TFRecord or MDS.
    pub has_records: bool,
}

impl Input {
    pub fn new(root: Location) -> Self {
        Self {
            root,
            files: Vec::new(),
            containers: Vec::new(),
            spool: None,
            top_folders: Vec::new(),
            classes: None,
            tokenizer: None,
            columns: Vec::new(),
            is_sharded: false,
            has_records: false,
        }
    }

    pub fn files_of(&self, sample: &PlannedSample) -> &[File] {
        &self.files[sample.files.start as usize..sample.files.end as usize]
    }

    /// Whether reading a file is a round trip.
    pub fn is_remote(&self) -> bool {
        self.root.path().is_none() && self.spool.is_none()
    }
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

pub struct Lister<'a> {
    pub destination: &'a Location,
    pub options: &'a Options,
    pub packed: &'a mut Packed,
    pub progress: &'a dyn Progress,
}

impl Lister<'_> {
    pub fn list(&mut self, source: &str, locator: &mut Locator) -> Result<Input> {
        let (include, exclude) = (globs(&self.options.include)?, globs(&self.options.exclude)?);
        self.progress.begin("listing", 0);
        let mut input = match &source::expand(&[source.into()], locator)?[..] {
            [Item::Folder(root)]
                if root.path().is_some() || Format::of_name(&root.split().1) == Format::Files =>
            {
                self.folder(root, locator)?
            }
            items => self.named(items, locator)?,
        };
        let before = input.files.len();
        let wanted = |name: &[u8]| {
            (include.is_empty() || matches(&include, name))
                && (exclude.is_empty() || !matches(&exclude, name))
        };
        input.files.retain(|file| wanted(&file.name));
        input.top_folders.retain(|folder| !matches(&exclude, folder));
        self.packed.excluded = (before - input.files.len()) as u64;
        Ok(input)
    }

    fn named(&mut self, items: &[Item], locator: &mut Locator) -> Result<Input> {
        let mut files = Vec::new();
        for item in items {
            match item {
                Item::Listing(file) if file.split().1 != "index.json" => {
                    match source::read_listing(file, locator)? {
                        source::Listed::Manifest(manifest) if items.len() == 1 => {
                            return self.sharded(&file.split().0, manifest, locator);
                        }
                        _ => files.extend(source::tars_listed(file, locator)?),
                    }
                }
                Item::Tar(file) | Item::Listing(file) => files.push(file.clone()),
                Item::Folder(file) if file.path().is_none() => files.push(file.clone()),
                Item::Folder(_) => {
                    return Err(error!(
                        Usage,
                        "only one folder can be packed; name their parent, and choose with --include"
                    ));
                }
                Item::Command(_) => {
                    return Err(error!(
                        Usage,
                        "the output of a command cannot be packed; save it as a file first"
                    ));
                }
            }
        }
        let (root, names) = source::common_folder(&files)
            .ok_or_else(|| error!(Usage, "the files to pack must be on one store"))?;
        // A folder that cannot be read, as beside a presigned URL, has no manifest to go by.
        if let Ok(Some(manifest)) = source::manifest_in(&root) {
            let named: HashMap<_, _> = names.iter().zip(&files).collect();
            let listed: Vec<_> =
                manifest.shards.iter().filter_map(|it| Some((it, (*named.get(&it.name)?).clone()))).collect();
            self.verify(&root, &listed)?;
            if listed.len() == files.len() {
                let shards =
                    listed.into_iter().map(|(listing, tar)| (tar, Format::Tar, listing.name.clone()));
                let input = self.gather(root, shards.collect())?;
                return Ok(Input {
                    classes: manifest.classes,
                    tokenizer: manifest.tokenizer,
                    is_sharded: true,
                    ..input
                });
            }
        }
        let format = |name: &str| {
            self.options.format.unwrap_or(if name.ends_with("index.json") {
                Format::Mds
            } else {
                Format::of_name(name)
            })
        };
        let containers =
            files.into_iter().zip(names).map(|(file, name)| (file, format(&name), name)).collect();
        self.gather(root, containers)
    }

    /// Damage that was copied would get a new checksum, and never be noticed again.
    fn verify(&self, folder: &Location, shards: &[(&Listing, Location)]) -> Result<()> {
        let listed = shards.iter().map(|(listing, tar)| StreamedShard {
            origin: stream::Origin::File(tar.clone()),
            has_chosen_columns: false,
            listed: Some((listing.summary(), folder.join(format!("{}{SUFFIX}", listing.name)))),
        });
        verify_shards(&listed.collect::<Vec<_>>(), false, self.progress)?.faults.first().map_or(
            Ok(()),
            |fault| {
                Err(error!(
                    Data,
                    "{fault}; `shardtool verify` lists all faults, and `unpack` saves the good samples"
                ))
            },
        )
    }

    /// The shards of a manifest in `folder`.
    fn sharded(&mut self, folder: &Location, manifest: Manifest, locator: &mut Locator) -> Result<Input> {
        let shard = |listing| Ok((listing, source::tar_of(folder, listing, locator)?));
        let shards: Vec<_> = manifest.shards.iter().map(shard).collect::<Result<_>>()?;
        self.verify(folder, &shards)?;
        let containers = shards.into_iter().map(|(listing, tar)| (tar, Format::Tar, listing.name.clone()));
        let input = self.gather(folder.clone(), containers.collect())?;
        let columns = manifest.columns.chosen.into_iter().filter_map(|(name, it)| it.map(|_| name)).collect();
        Ok(Input {
            classes: manifest.classes,
            tokenizer: manifest.tokenizer,
            columns,
            is_sharded: true,
            ..input
        })
    }

    fn folder(&mut self, root: &Location, locator: &mut Locator) -> Result<Input> {
        let mut tree = match root.path() {
            Some(path) => local::walk(path, true)?,
            None if root.is_web() => local::Tree::default(),
            None => local::Tree { files: root.list(true)?, ..Default::default() },
        };
        // The shards and the table of labels may be inside the source, and are not part of it.
        let shards = name_under(root, self.destination);
        let tables: HashSet<Vec<u8>> = match &self.options.labels {
            Labels::Tables(tables) => tables.iter().filter_map(|table| name_under(root, table)).collect(),
            _ => HashSet::default(),
        };
        let is_ours = |name: &[u8]| {
            let rest = shards.as_ref().and_then(|shards| name.strip_prefix(&shards[..]));
            matches!(rest, Some([] | [b'/', ..])) || tables.contains(name)
        };
        tree.files.retain(|file| !is_ours(&file.name));
        tree.top_folders.retain(|folder| !is_ours(folder));
        let before = tree.files.len();
        tree.files.retain(|file| !file.name.split(|&byte| byte == b'/').any(is_junk));
        self.packed.junk = tree.junk + (before - tree.files.len()) as u64;
        self.packed.skip(tree.faults, self.options)?;

        let format = self
            .options
            .format
            .unwrap_or_else(|| if root.is_web() { Format::Tar } else { Format::of_folder(&tree.files) });
        if let Some(manifest) =
            (format == Format::Tar).then(|| source::manifest_in(root)).transpose()?.flatten()
        {
            return self.sharded(root, manifest, locator);
        }
        ensure!(
            shards.is_none_or(|name| !name.is_empty()),
            Usage,
            "the shards need a folder of their own, not {root}"
        );
        if format == Format::Files {
            return Ok(Input {
                files: tree.files.into_iter().map(File::from).collect(),
                top_folders: tree.top_folders,
                ..Input::new(root.clone())
            });
        }

        let mut names: Vec<String> =
            tree.files.iter().map(|file| text::name(&file.name).into_owned()).collect();
        names.sort_unstable();
        let has_index = names.iter().any(|name| name == "index.json");
        let is_named = |name: &String| match format {
            Format::Mds => name == "index.json" || (!has_index && name.ends_with("/index.json")),
            _ => Format::of_name(name) == format,
        };
        // A format that was given for files with other names means them all.
        let all = !names.iter().any(is_named) && format != Format::Mds;
        let (chosen, mut others): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| all || is_named(name));
        others.retain(|name| Format::of_name(name) != format);
        if let Some(first) = others.first() {
            let count = text::count(others.len() as u64, "other file");
            log::warn!(
                "{root} is read as {format:?} files, leaving out {count} such as {first}; to pack its files as they are, give --format files"
            );
            self.packed.left_out += others.len() as u64;
        }
        self.gather(root.clone(), chosen.into_iter().map(|name| (root.join(&name), format, name)).collect())
    }

    fn gather(&mut self, root: Location, containers: Vec<(Location, Format, String)>) -> Result<Input> {
        let mut gatherer = Gatherer::new(root, self.destination, self.options, self.progress);
        self.progress.begin("reading", 0);
        containers.iter().try_for_each(|(location, format, name)| gatherer.read(location, name, *format))?;
        let (mut input, extents) = gatherer.finish(self.packed)?;
        keep_apart(&mut input.files, &extents);
        if matches!(self.options.labels, Labels::Folder) || self.options.join {
            drop_wrapping_folders(&mut input.files);
        }
        Ok(input)
    }
}

/// Archives that use the same names hold different samples, so each then becomes a folder.
fn keep_apart(files: &mut [File], extents: &[(usize, String)]) {
    let archive_of = |at: usize| extents.partition_point(|(end, _)| *end <= at);
    let mut seen = HashMap::default();
    let is_repeated =
        |&at: &usize| *seen.entry(&files[at].name[..]).or_insert(archive_of(at)) != archive_of(at);
    let Some(file) = (0..files.len()).filter(|_| extents.len() > 1).find(is_repeated).map(|at| &files[at])
    else {
        return;
    };
    log::warn!(
        "several archives hold a {}, so each key now begins with the name of its archive",
        text::name(&file.name)
    );
    for (at, file) in files.iter_mut().enumerate().filter(|(_, file)| file.key.is_empty()) {
        file.name = [extents[archive_of(at)].1.as_bytes(), b"/", &file.name].concat().into();
    }
}

/// An archive usually holds one folder, and the classes or trees are inside that.
fn drop_wrapping_folders(files: &mut [File]) {
    while let Some(slash) = files.first().and_then(|first| memchr::memchr(b'/', &first.name)) {
        let top = files[0].name[..=slash].to_vec();
        let is_inside = |file: &File| file.key.is_empty() && file.name.starts_with(&top);
        if !files.iter().all(is_inside) || !files.iter().any(|file| file.name[top.len()..].contains(&b'/')) {
            return;
        }
        files.iter_mut().for_each(|file| file.name = file.name[top.len()..].into());
    }
}

/// The name of `inner` under `root`, if it is there.
pub fn name_under(root: &Location, inner: &Location) -> Option<Vec<u8>> {
    let real = |location: &Location| match location.path().and_then(|path| path.canonicalize().ok()) {
        Some(path) => path.display().to_string(),
        None => location.to_string(),
    };
    let (root, inner) = (real(root), real(inner) + "/");
    Some(inner.strip_prefix(root.trim_end_matches('/'))?.strip_prefix('/')?.trim_end_matches('/').into())
}
