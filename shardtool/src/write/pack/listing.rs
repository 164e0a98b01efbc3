//! Finds out what a source holds, and lists the files of it that are to be packed.

use foldhash::{HashMap, HashSet};
use loader_base::progress::Progress;
use loader_base::{Result, ensure, error, parallel, text};
use loader_core::dataset::source::{self, Item};
use loader_core::dataset::splits::{self, Split};
use loader_core::dataset::stream::{self, StreamedShard};
use loader_format::index::SUFFIX;
use loader_format::manifest::{Listing, Manifest};
use loader_format::name::is_junk;
use loader_store::{InPlaceTar, Listed, Location, Locator, local};

use super::filter::Filter;
use super::formats::pieces::Sources;
use super::formats::spool::Spool;
use super::formats::{Format, Gatherer, NamedFile, lerobot, megatron};
use super::input::{File, Input};
use super::labels::training::adopt_classes;
use super::{Labels, Options, Packed, in_place, split};
use crate::review::verify::verify_shards;

/// Finds a Megatron dataset by the prefix that its two files' names share, which is how Megatron names it.
pub(crate) fn megatron_by_prefix(source: &str) -> Option<String> {
    let prefix = Location::local(source.as_ref()).ok()?;
    let is_prefix = !prefix.path()?.exists() && megatron::file_of(&prefix, megatron::INDEX).path()?.is_file();
    is_prefix.then(|| megatron::file_of(&prefix, megatron::TOKENS).to_string())
}

struct Lister<'a> {
    destination: &'a Location,
    options: &'a Options,
    filter: &'a Filter,
    packed: &'a mut Packed,
    progress: &'a dyn Progress,
    /// Whether the files of one split have been picked out.
    is_split_chosen: bool,
    /// The source's shards that are in place, by their identities.
    in_place: HashMap<String, InPlaceTar>,
}

/// What is packed.
pub enum Named<'a> {
    /// A source as the user wrote it.
    Text(&'a str),
    Folder(&'a Location),
    /// Files that have been chosen already. If they are held out, `training` has those of the training split.
    Files {
        root: &'a Location,
        chosen: &'a [NamedFile],
        training: &'a [NamedFile],
    },
}

/// Lists the files of `source` that are to be packed into `destination`.
pub fn list(
    source: &Named<'_>,
    destination: &Location,
    locator: &mut Locator,
    options: &Options,
    packed: &mut Packed,
    progress: &dyn Progress,
) -> Result<Input> {
    let filter = &Filter::new(&options.include, &options.exclude)?;
    let in_place = HashMap::default();
    let mut lister =
        Lister { destination, options, filter, packed, progress, is_split_chosen: false, in_place };
    match *source {
        Named::Text(source) => lister.list(source, locator),
        Named::Folder(root) => lister.list_items(&[Item::Folder(root.clone())], locator),
        Named::Files { root, chosen, training } => lister.read(root.clone(), chosen.into(), training),
    }
}

impl Lister<'_> {
    fn list(&mut self, source: &str, locator: &mut Locator) -> Result<Input> {
        let source = megatron_by_prefix(source).unwrap_or(source.into());
        self.progress.begin("listing", 0);
        self.list_items(&source::expand(&[source], locator)?, locator)
    }

    fn list_items(&mut self, items: &[Item], locator: &mut Locator) -> Result<Input> {
        let mut input = match items {
            [Item::Folder(root)]
                if root.path().is_some() || !Format::is_remote_file(root, self.options.format)? =>
            {
                self.folder(root, locator)?
            }
            items => self.named(items, locator)?,
        };
        ensure!(
            input.has_tokens || !self.options.tokens.are_given(),
            Usage,
            "--tokenizer, --tokens-column and --dtype need JSON Lines, Parquet or files of tokens as SRC"
        );
        let before = input.files.len();
        if !input.is_filtered {
            input.files.retain(|file| self.filter.admits(&file.name));
        }
        self.choose_split_of_files(&mut input)?;
        input.top_folders.retain(|folder| !self.filter.excludes(folder));
        self.packed.excluded += (before - input.files.len()) as u64;
        if self.options.in_place && input.has_loose_files() {
            in_place::check_loose(&input.files, &input.root, self.options)?;
        }
        Ok(input)
    }

    fn choose_split_of_files(&mut self, input: &mut Input) -> Result<()> {
        let Options { split, labels, require, .. } = self.options;
        // A table chooses the samples itself if those without a row are left out.
        let leaves_out = matches!(labels, Labels::Segments(_)) || !require.is_empty();
        let table_chooses = split.is_none() && !labels.files().is_empty() && leaves_out;
        if !(self.is_split_chosen || table_chooses || input.is_sharded || input.has_records) {
            self.is_split_chosen = split::choose_files(input, self.options)?;
        }
        match split {
            Some(Split::One(name)) if !self.is_split_chosen => Err(error!(
                Usage,
                "no file or folder in {} is named for the split {name}; leave out --split", input.root
            )),
            _ => Ok(()),
        }
    }

    /// Returns whether a named `.json` holds rows, and not a list of shards.
    fn reads_json_as_lines(&self) -> bool {
        self.options.format == Some(Format::JsonLines) || self.options.tokens.are_given()
    }

    fn named(&mut self, items: &[Item], locator: &mut Locator) -> Result<Input> {
        let mut files = Vec::new();
        for item in items {
            match item {
                Item::Listing(file) if file.split().1 != "index.json" && !self.reads_json_as_lines() => {
                    match source::read_listing(file, locator)? {
                        source::Listed::Manifest(manifest) if items.len() == 1 => {
                            return self.sharded(&file.split().0, *manifest, locator);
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
        let (root, names) = source::common_folder(&files).ok_or_else(|| {
            error!(Usage, "the files to pack must be on one store; name local ones without ..")
        })?;
        // A folder that cannot be read, as beside a presigned URL, has no manifest to go by.
        if let Ok(Some(manifest)) = source::manifest_in(&root) {
            let named: HashMap<_, _> = names.iter().zip(&files).collect();
            let listed: Vec<_> =
                manifest.shards.iter().filter_map(|it| Some((it, (*named.get(&it.name)?).clone()))).collect();
            if !listed.is_empty() {
                self.verify(&root, &listed, locator)?;
            }
            if listed.len() == files.len() {
                return self.gather_shards(root, &manifest, listed);
            }
        }
        let given = self.options.format;
        let containers =
            parallel::map(files.into_iter().zip(names), parallel::io_threads(), |(file, name)| {
                let format = given.map_or_else(|| Format::of_file(&file), Ok)?;
                Ok((file, format, name))
            })?;
        self.gather(root, containers)
    }

    /// Verifies shards before they are copied, because copied damage would get a new checksum and never be noticed.
    fn verify(
        &mut self,
        folder: &Location,
        shards: &[(&Listing, Location)],
        locator: &mut Locator,
    ) -> Result<()> {
        if self.options.in_place {
            return Err(in_place::unsuitable("shards"));
        }
        for (listing, file) in shards {
            self.in_place
                .extend(source::in_place_of(folder, listing, locator)?.map(|tar| (file.identity(), tar)));
        }
        let listed = shards.iter().map(|(listing, tar)| StreamedShard {
            origin: stream::Origin::File(tar.clone()),
            catalog: None,
            form: self.in_place.get(&tar.identity()).cloned().into(),
            listed: Some((listing.summary(), folder.join(format!("{}{SUFFIX}", listing.name)))),
        });
        let verified = verify_shards(&listed.collect::<Vec<_>>(), false, self.progress)?;
        let Some(fault) = verified.faults.first() else { return Ok(()) };
        Err(error!(Data, "{fault}; `shardtool verify` lists all faults, and `unpack` saves the good samples"))
    }

    /// Returns the shards of a manifest in `folder`.
    fn sharded(&mut self, folder: &Location, manifest: Manifest, locator: &mut Locator) -> Result<Input> {
        let shard = |listing| Ok((listing, source::tar_of(folder, listing, locator)?));
        let shards: Vec<_> = manifest.shards.iter().map(shard).collect::<Result<_>>()?;
        self.verify(folder, &shards, locator)?;
        self.gather_shards(folder.clone(), &manifest, shards)
    }

    /// Lists the members of shards that are packed again. They keep what their manifest says about them.
    fn gather_shards(
        &mut self,
        root: Location,
        manifest: &Manifest,
        shards: Vec<(&Listing, Location)>,
    ) -> Result<Input> {
        let containers = shards.into_iter().map(|(listing, tar)| (tar, Format::Tar, listing.name.clone()));
        let input = self.gather(root, containers.collect())?;
        let chosen = manifest.columns.chosen.iter().filter(|(_, column)| column.is_some());
        let columns = chosen.map(|(name, _)| name.clone()).collect();
        let (classes, tokenizer) = (manifest.classes.clone(), manifest.tokenizer.clone());
        let source_columns = manifest.source_columns.clone();
        Ok(Input { classes, tokenizer, source_columns, columns, is_sharded: true, ..input })
    }

    fn folder(&mut self, root: &Location, locator: &mut Locator) -> Result<Input> {
        let mut tree = match root.path() {
            Some(path) => local::walk(path, true)?,
            None if root.is_web() => local::Tree::default(),
            None => local::Tree { files: root.list(true)?, ..Default::default() },
        };
        // The shards and the table of labels may be inside the source, and are not part of it.
        let shards = name_under(root, self.destination);
        let tables = self.options.labels.files().iter().filter_map(|table| name_under(root, table));
        let tables: HashSet<Vec<u8>> = tables.collect();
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

        let format = self.format_of(root, &tree.files)?;
        if format == Format::Tar
            && let Some(manifest) = source::manifest_in(root)?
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
        if format == Format::LeRobot {
            return self.episodes(root, &names);
        }
        if self.filters_files(format) {
            let before = names.len();
            names.retain(|name| self.filter.admits(name.as_bytes()));
            self.packed.excluded += (before - names.len()) as u64;
        }
        let has_index = names.iter().any(|name| name == "index.json");
        let is_included = !self.options.include.is_empty();
        let is_named = |name: &String| match format {
            Format::Mds => name == "index.json" || (!has_index && name.ends_with("/index.json")),
            Format::JsonLines if is_included && name.to_lowercase().ends_with(".json") => true,
            _ => format.is_name(name),
        };
        // A format that was given for files with other names means them all.
        let all = !names.iter().any(is_named) && format != Format::Mds;
        let (chosen, mut others): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| all || is_named(name));
        others.retain(|name| !format.is_name(name));
        if !others.is_empty() {
            let (count, first) = (text::count(others.len() as u64, "other file"), text::first_few(&others));
            let advice = if self.wants_tokens(format) {
                "; for JSON Lines that are named .json give --include, and pack other formats apart"
            } else {
                "; to pack its files as they are, give --format files"
            };
            log::warn!("{root} is read as {format} files, leaving out {count} such as {first}{advice}");
            self.packed.left_out += others.len() as u64;
        }
        self.gather(root.clone(), chosen.into_iter().map(|name| (root.join(&name), format, name)).collect())
    }

    fn episodes(&mut self, root: &Location, names: &[String]) -> Result<Input> {
        let names: Vec<&str> =
            names.iter().map(String::as_str).filter(|name| lerobot::is_name(name)).collect();
        if self.options.in_place {
            let named = names.iter().map(|&name| (root.join(name), Format::LeRobot, name.into()));
            in_place::check_files(&named.collect::<Vec<_>>(), self.options)?;
        }
        self.progress.begin("reading", 0);
        lerobot::read(root, &names, Spool::beside(self.destination), self.options, self.packed, self.progress)
    }

    fn format_of(&self, root: &Location, files: &[Listed]) -> Result<Format> {
        if let Some(format) = self.options.format.or(root.is_web().then_some(Format::Tar)) {
            return Ok(format);
        }
        let admitted: Vec<&Listed> = files.iter().filter(|file| self.filter.admits(&file.name)).collect();
        if self.options.tokens.are_given() {
            return Format::of_corpus(root, &admitted, self.options);
        }
        Ok(match Format::of_containers(files) {
            Format::Files => Format::of_loose_files(root, &admitted, self.options),
            format => format,
        })
    }

    fn wants_tokens(&self, format: Format) -> bool {
        format.has_bare_tokens() || self.options.tokens.are_given()
    }

    /// Returns whether the filter chooses among such files, and not among the members that come of them.
    fn filters_files(&self, format: Format) -> bool {
        format == Format::JsonLines || self.wants_tokens(format)
    }

    fn has_tokens(&self, containers: &[NamedFile]) -> bool {
        containers.iter().any(|(_, format, _)| self.wants_tokens(*format))
    }

    /// Chooses among containers by the filter and the split, and reads those that are left.
    fn gather(&mut self, root: Location, mut containers: Vec<NamedFile>) -> Result<Input> {
        let is_filtered = self.has_tokens(&containers)
            || containers.iter().all(|(_, format, _)| self.filters_files(*format));
        let before = containers.len();
        containers.retain(|(_, format, name)| match format {
            _ if is_filtered => self.filter.admits(name.as_bytes()),
            // An MDS dataset is found by its index.json, which a pattern for members must not leave out.
            Format::Mds => true,
            _ => !self.filter.excludes(name.as_bytes()),
        });
        let training = split::training_files(&containers, self.options.split.as_ref());
        self.is_split_chosen =
            split::choose(&mut containers, |(_, _, name)| splits::name_of(name), self.options)?;
        if self.options.split.is_none() {
            split::refuse_held_out(containers.iter().map(|(_, _, name)| name.as_str()))?;
        }
        self.packed.excluded += (before - containers.len()) as u64;
        Ok(Input { is_filtered, ..self.read(root, containers, &training)? })
    }

    fn read(
        &mut self,
        root: Location,
        mut containers: Vec<NamedFile>,
        training: &[NamedFile],
    ) -> Result<Input> {
        let has_tokens = self.has_tokens(&containers);
        join_pairs(&mut containers);
        if self.options.in_place {
            in_place::check_files(&containers, self.options)?;
        }

        self.progress.begin("reading", 0);
        let mut gatherer =
            Gatherer::new(root.clone(), &containers, self.destination, self.options, self.progress);
        gatherer.in_place = std::mem::take(&mut self.in_place);
        if has_tokens || (!containers.is_empty() && containers.iter().all(|(_, format, _)| format.has_rows()))
        {
            let scratch = Spool::beside(self.destination);
            let mut sources = Sources::cut(&containers, self.options, &scratch)?;
            if self.options.in_place {
                in_place::prepare(&mut sources, &containers, self.options)?;
            }
            if !has_tokens {
                adopt_classes(&mut sources, training, self.options, &scratch)?;
            }
            // Joining labels and transcoding take a list of all samples.
            let needs_list = !matches!(self.options.labels, Labels::None) || self.options.transcode.is_some();
            let is_large = sources.size() > self.options.buffer_size() && !needs_list;
            if has_tokens || is_large {
                return Ok(Input {
                    unread: Some(sources),
                    has_tokens,
                    has_records: true,
                    ..Input::new(root)
                });
            }
            self.progress.begin("reading", sources.size());
            gatherer.read_rows(sources)?;
        } else {
            gatherer.read_all()?;
        }
        let (mut input, extents) = gatherer.finish(self.packed)?;
        keep_apart(&mut input.files, &extents);
        if matches!(self.options.labels, Labels::Folder) || self.options.join {
            drop_wrapping_folders(&mut input.files);
        }
        Ok(input)
    }
}

/// Replaces the two files of each Megatron dataset with one entry, the file of tokens.
pub(crate) fn join_pairs(files: &mut Vec<NamedFile>) {
    let mut seen = HashSet::default();
    files.retain_mut(|(location, format, name)| {
        if *format != Format::Megatron {
            return true;
        }
        *location = megatron::file_of(location, megatron::TOKENS);
        *name = megatron::with_suffix(name, megatron::TOKENS);
        seen.insert(name.clone())
    });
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

/// Removes the folders that wrap all files. An archive usually holds one folder, with the classes or trees inside it.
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

/// Returns the name of `inner` under `root`, if it is there.
pub fn name_under(root: &Location, inner: &Location) -> Option<Vec<u8>> {
    let real = |location: &Location| match location.path().and_then(|path| path.canonicalize().ok()) {
        Some(path) => path.display().to_string(),
        None => location.to_string(),
    };
    let (root, inner) = (real(root), real(inner) + "/");
    Some(inner.strip_prefix(root.trim_end_matches('/'))?.strip_prefix('/')?.trim_end_matches('/').into())
}
