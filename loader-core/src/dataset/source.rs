//! What a source's text names: lists, braces and globs, folders, manifests and tars.

use std::io::BufRead;

use foldhash::HashSet;
use loader_base::{Result, ensure, error, text};
use loader_format::compression::{self, Compression};
use loader_format::index::Summary;
use loader_format::manifest::{self, Listing, Manifest};
use loader_store::{InPlaceTar, Location, Locator, Reader, redact, split_query, split_version};

use super::splits::{self, Split};
use super::wids;

/// The most names that braces may stand for.
const MAX_NAMES: usize = 10_000_000;
/// How the names of locks, and of staged and retired shards, begin.
const HIDDEN_PREFIX: &str = ".shardline-";
const BRACES_ADVICE: &str =
    "a web server cannot be listed, so name its shards with braces, as in shard-{000..127}.tar";
const SHARD_SUFFIXES: [&str; 6] = [".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.zstd", ".tzst"];
/// These archives are too slow to train from. One that lies among shards is therefore taken for a download or a backup.
const ARCHIVE_SUFFIXES: [&str; 5] = [".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz"];

pub enum Item {
    /// A folder or prefix.
    Folder(Location),
    /// A JSON file that lists shards.
    Listing(Location),
    /// A tar, or any other file.
    Tar(Location),
    /// A shell command that prints a tar. Only a caller's own text becomes one, never a file's.
    Command(String),
}

/// What a JSON file lists.
pub enum Listed {
    Manifest(Box<Manifest>),
    /// The tars of a wids descriptor.
    Tars(Vec<Location>),
}

/// Returns the name without its suffix, if the suffix is that of a tar.
pub fn tar_stem(name: &str) -> Option<&str> {
    let lower = name.to_ascii_lowercase();
    let suffix = SHARD_SUFFIXES.iter().chain(&ARCHIVE_SUFFIXES).find(|suffix| lower.ends_with(*suffix))?;
    Some(&name[..name.len() - suffix.len()])
}

pub fn is_tar_name(name: &str) -> bool {
    tar_stem(name).is_some()
}

/// Returns whether this names a tar that is plain, or quick to decompress.
pub fn is_shard_name(name: &str) -> bool {
    SHARD_SUFFIXES.iter().any(|suffix| name.to_ascii_lowercase().ends_with(suffix))
}

/// Keeps only the names of tars, if there are any. Shards are preferred to archives.
fn keep_tars(names: &mut Vec<impl AsRef<str>>) {
    if names.iter().any(|name| is_tar_name(name.as_ref())) {
        names.retain(|name| is_tar_name(name.as_ref()));
    }
    let archive = names.iter().find(|name| !is_shard_name(name.as_ref()));
    if let Some(archive) = archive.filter(|_| names.iter().any(|name| is_shard_name(name.as_ref()))) {
        log::warn!("{} is left out, since other tars lie beside it; to read it, name it", archive.as_ref());
        names.retain(|name| is_shard_name(name.as_ref()));
    }
}

/// Returns the items that `sources` name, in order.
pub fn expand(sources: &[String], locator: &mut Locator) -> Result<Vec<Item>> {
    ensure!(!sources.is_empty(), Usage, "the list of sources is empty");
    let mut items = Vec::new();
    for source in sources {
        // A local name that exists means itself, whatever characters it has.
        let exists = |name: &str| std::path::Path::new(name).exists();
        let names = match exists(source) {
            true => vec![source.clone()],
            false => split_list(source).into_iter().map(expand_braces).collect::<Result<Vec<_>>>()?.concat(),
        };
        for name in names {
            if let Some(command) = name.strip_prefix("pipe:") {
                items.push(Item::Command(command.to_owned()));
                continue;
            }
            let location = locator.parse(&name)?;
            ensure!(
                !location.is_web() || !location.to_string().contains('*'),
                Usage,
                "{location}: {BRACES_ADVICE}"
            );
            let (pattern, query) = split_query(&name);
            match pattern.find(['*', '?', '[']).filter(|_| !location.is_web() && !exists(&name)) {
                Some(at) => items.extend(expand_glob(pattern, query, at, locator)?),
                None => items.push(classify(location)?),
            }
        }
    }
    Ok(items)
}

/// Returns a source that names the same shards in another process, whatever its working folder.
///
/// Paths become absolute, and each revision on the Hub becomes its present commit. If `is_path` says that the caller's
/// value was a path object, it never becomes a command.
pub fn pin(source: &str, is_path: bool, locator: &mut Locator) -> Result<String> {
    let absolute = |path: &str| {
        let whole = std::path::absolute(path).map_err(|cause| loader_base::Error::io("find", path, cause))?;
        Ok(whole.into_os_string().into_string().unwrap_or_else(|_| path.to_owned()))
    };
    if std::path::Path::new(source).exists() || (is_path && source.starts_with("pipe:")) {
        return absolute(source);
    }
    // The name of the working folder must not be taken for a pattern, and a command may hold anything.
    let here: String = absolute(".")?;
    let may_anchor =
        !source.contains("pipe:") && !here.contains(['[', ']', '*', '?', '{', '}']) && !here.contains("::");
    let is_relative = |part: &str| {
        let mut starts =
            part.strip_prefix('{').map_or(vec![part], |choices| choices.split(',').collect()).into_iter();
        !part.is_empty() && !part.contains("://") && !starts.any(|start| start.starts_with(['/', '~']))
    };
    let pin_part = |part: &str| {
        let is_in_repository =
            |at: usize| part[..at].matches('/').count() < "hf://kind/owner/name/".matches('/').count();
        match part.starts_with("hf://") && !part.find('{').is_some_and(is_in_repository) {
            true => locator.parse(part).map(|pinned| pinned.to_string()),
            false if may_anchor && is_relative(part) => absolute(part),
            false => Ok(part.to_owned()),
        }
    };
    Ok(split_list(source).into_iter().map(pin_part).collect::<Result<Vec<_>>>()?.join("::"))
}

/// Returns the source without the signatures in its URLs.
pub fn without_signatures(source: &str) -> String {
    let public = |part: &str| {
        let (name, query) = if part.starts_with("pipe:") { (part, "") } else { split_query(part) };
        let version = split_version(query.trim_start_matches('?')).0;
        version.map_or_else(|| name.to_owned(), |version| format!("{name}?{version}"))
    };
    split_list(source).into_iter().map(public).collect::<Vec<_>>().join("::")
}

fn classify(location: Location) -> Result<Item> {
    let name = location.split().1;
    let is_file = match location.path() {
        Some(path) => {
            !path.metadata().map_err(|cause| loader_base::Error::io("open", &location, cause))?.is_dir()
        }
        None => is_tar_name(&name) || name.ends_with(".json"),
    };
    Ok(match is_file {
        true if name.ends_with(".json") => Item::Listing(location),
        true => Item::Tar(location),
        false => Item::Folder(location),
    })
}

/// Splits at each `::` that is not part of an IPv6 address.
pub(crate) fn split_list(source: &str) -> Vec<&str> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for (at, _) in source.match_indices("::") {
        if source[start..at].rfind('[') <= source[start..at].rfind(']') {
            parts.push(&source[start..at]);
            start = at + 2;
        }
    }
    parts.push(&source[start..]);
    parts
}

/// Expands `{a,b}` and `{000..123}` as a shell does. Other braces stand for themselves.
pub fn expand_braces(pattern: &str) -> Result<Vec<String>> {
    let too_many =
        || error!(Usage, "{} stands for over {MAX_NAMES} names; check its braces", redact(pattern));
    ensure!(pattern.matches('{').count() <= 64, Usage, "{} has too many braces", redact(pattern));
    for (open, _) in pattern.match_indices('{') {
        let (mut depth, mut cuts) = (0, vec![open]);
        for (at, byte) in pattern.bytes().enumerate().skip(open) {
            depth += i32::from(byte == b'{') - i32::from(byte == b'}');
            if depth == 0 || (depth == 1 && byte == b',') {
                cuts.push(at);
            }
            if depth == 0 {
                break;
            }
        }
        let choices: Vec<&str> = cuts.windows(2).map(|cut| &pattern[cut[0] + 1..cut[1]]).collect();
        let middles = match choices[..] {
            _ if depth != 0 => continue,
            [only] => match numbers(only) {
                Some((count, _)) if count > MAX_NAMES as u64 => return Err(too_many()),
                Some((_, numbers)) => numbers.collect(),
                None => continue,
            },
            _ => choices.into_iter().map(expand_braces).collect::<Result<Vec<_>>>()?.concat(),
        };
        let ends = expand_braces(&pattern[cuts[cuts.len() - 1] + 1..])?;
        if middles.len().saturating_mul(ends.len()) > MAX_NAMES {
            return Err(too_many());
        }
        return Ok(middles
            .iter()
            .flat_map(|middle| ends.iter().map(move |end| format!("{}{middle}{end}", &pattern[..open])))
            .collect());
    }
    Ok(vec![pattern.to_owned()])
}

/// Expands `FIRST..LAST` or `FIRST..LAST..STEP`. The numbers are padded with zeros if either end is.
fn numbers(range: &str) -> Option<(u64, impl Iterator<Item = String>)> {
    let parts: Vec<&str> = range.split("..").collect();
    let values: Vec<u64> = parts.iter().map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let (first, last, step) = match values[..] {
        [first, last] => (first, last, 1),
        [first, last, step] => (first, last, step.max(1)),
        _ => return None,
    };
    let padded = parts[..2].iter().any(|part| part.len() > 1 && part.starts_with('0'));
    let width = if padded { parts[0].len().max(parts[1].len()) } else { 0 };
    let count = (first.abs_diff(last) / step).saturating_add(1);
    let value = move |at| if first <= last { first + at * step } else { first - at * step };
    Some((count, (0..count).map(move |at| format!("{:0width$}", value(at)))))
}

fn expand_glob(
    pattern: &str,
    query: &str,
    first_wildcard: usize,
    locator: &mut Locator,
) -> Result<Vec<Item>> {
    let (folder, rest) = pattern.split_at(pattern[..first_wildcard].rfind('/').map_or(0, |slash| slash + 1));
    let glob = globset::GlobBuilder::new(rest).literal_separator(true).build();
    let glob = glob
        .map_err(|cause| error!(Usage, "{pattern} is not a valid pattern: {}", cause.kind()))?
        .compile_matcher();
    let folder = locator.parse(&format!("{}{query}", if folder.is_empty() { "." } else { folder }))?;
    let files = folder.list(rest.contains('/'))?;
    let is_named =
        |name: &str| glob.is_match(name) && !name.split('/').any(|part| part.starts_with(HIDDEN_PREFIX));
    let mut names: Vec<_> =
        files.iter().map(|file| text::name(&file.name)).filter(|name| is_named(name)).collect();
    ensure!(!names.is_empty(), NotFound, "no file matches {pattern}; check the pattern");
    // A pattern such as `shard-*` also matches indexes and other tools' files, which the user does not mean.
    keep_tars(&mut names);
    // What a listing has is a file, whatever its name.
    let as_file = |item| if let Item::Folder(file) = item { Item::Tar(file) } else { item };
    names.into_iter().map(|name| classify(folder.join(&*name)).map(as_file)).collect()
}

/// Resolves a shard's URL in a listing that was read from `from`. Somebody else's listing must not make us read local
/// files, or send a token to another server.
pub(super) fn follow(from: &Location, url: &str, locator: &mut Locator) -> Result<Location> {
    let mut to = locator.parse(url)?;
    if to.is_web() && from.path().is_none() && !from.is_read_only() {
        to = locator.parse_as_stranger(url)?;
    }
    let may_leave_store = !from.is_read_only() && !to.names_account();
    let allowed =
        from.path().is_some() || (to.path().is_none() && (may_leave_store || from.shares_store(&to)));
    ensure!(
        allowed,
        Data,
        "{from} points outside its dataset, to {to}; if you trust it, download it and name your copy"
    );
    Ok(to)
}

/// Returns the tar that a manifest in `folder` lists.
pub fn tar_of(folder: &Location, listing: &Listing, locator: &mut Locator) -> Result<Location> {
    match &listing.url {
        Some(url) => follow_absolute(folder, url, locator),
        None => Ok(folder.join(&listing.name)),
    }
}

/// Returns what a manifest in `folder` says of a shard, if that is in place.
pub fn in_place_of(
    folder: &Location,
    listing: &Listing,
    locator: &mut Locator,
) -> Result<Option<InPlaceTar>> {
    let Summary { size, digest, .. } = listing.summary();
    let root = listing.source.as_ref().map(|root| follow_absolute(folder, root, locator)).transpose()?;
    Ok(root.map(|root| InPlaceTar { root, size, digest }))
}

/// Resolves a URL or an absolute path that a manifest in `folder` holds.
pub fn follow_absolute(folder: &Location, url: &str, locator: &mut Locator) -> Result<Location> {
    ensure!(
        url.contains("://") || url.starts_with('/'),
        Data,
        "the manifest in {folder} has the invalid url {url:?}"
    );
    follow(folder, url, locator)
}

/// Decompresses a listing if it is gzipped. `gsutil cp -z json` stores one that way under its plain name.
pub fn inflated(listing: Vec<u8>) -> Result<Vec<u8>> {
    if Compression::of(&listing) != Some(Compression::Gzip) {
        return Ok(listing);
    }
    let mut plain = Vec::new();
    compression::gunzip(&listing, compression::MAX_INFLATED, &mut plain)
        .map_err(|error| error!(Data, "{error}"))?;
    Ok(plain)
}

pub(super) fn read_inflated(file: &Location) -> Result<Vec<u8>> {
    inflated(file.read(manifest::MAX_SIZE)?).map_err(|error| error.at(file))
}

pub fn read_listing(file: &Location, locator: &mut Locator) -> Result<Listed> {
    let bytes = read_inflated(file)?;
    if wids::is_descriptor(&bytes) {
        return wids::tars(file, &bytes, locator).map(Listed::Tars);
    }
    Manifest::decode(&bytes).map(|it| Listed::Manifest(Box::new(it))).map_err(|error| error.at(file))
}

/// Returns the tars that a JSON file lists.
pub fn tars_listed(file: &Location, locator: &mut Locator) -> Result<Vec<Location>> {
    match read_listing(file, locator)? {
        Listed::Tars(tars) => Ok(tars),
        Listed::Manifest(manifest) => {
            ensure!(
                manifest.shards.iter().all(|listing| listing.source.is_none()),
                Usage,
                "{file} lists shards that are in place, which are not tars; name it alone, or make tars of them with `shardtool pack`"
            );
            manifest.shards.iter().map(|listing| tar_of(&file.split().0, listing, locator)).collect()
        }
    }
}

/// Returns the deepest folder that holds all the tars, and their names under it.
pub fn common_folder(tars: &[Location]) -> Option<(Location, Vec<String>)> {
    let name_under = |tar: &Location, top: &str| {
        let (mut folder, mut name) = tar.split();
        while folder.to_string() != top {
            let (parent, part) = folder.split();
            (folder, name) = (parent, format!("{}/{name}", Some(part).filter(|part| !part.is_empty())?));
        }
        Some(name)
    };
    let mut folder = tars.first()?.split().0;
    loop {
        let top = folder.to_string();
        if let Some(names) = tars.iter().map(|tar| name_under(tar, &top)).collect() {
            return Some((folder, names));
        }
        folder = Some(folder.split()).filter(|(_, part)| !part.is_empty())?.0;
    }
}

/// Returns the manifest in a folder. A folder that is still being written is an error.
pub fn manifest_in(folder: &Location) -> Result<Option<Manifest>> {
    let location = folder.join(manifest::NAME);
    let Some(bytes) = location.read_if_present(manifest::MAX_SIZE)? else {
        return refuse_unfinished(folder).map(|()| None);
    };
    inflated(bytes).and_then(|bytes| Manifest::decode(&bytes)).map(Some).map_err(|error| error.at(location))
}

pub fn refuse_unfinished(folder: &Location) -> Result<()> {
    ensure!(
        folder.join(manifest::UNFINISHED).size()?.is_none(),
        Data,
        "{folder} holds an unfinished dataset; wait for the command that is writing it, or run that command again; \
         after Writers in parts, call Writer.finish"
    );
    Ok(())
}

/// Returns the tars of a split in a folder that has no manifest. If it holds only other files, there are none.
pub fn tars_in(folder: &Location, split: Option<&Split>) -> Result<Vec<Location>> {
    let files = if folder.is_web() { Vec::new() } else { folder.list(false)? };
    let is_tar = |name: &str| !name.starts_with('.') && is_tar_name(name);
    let mut names: Vec<_> =
        files.iter().map(|file| text::name(&file.name)).filter(|name| is_tar(name)).collect();
    keep_tars(&mut names);
    if !names.is_empty() {
        splits::choose_to_open(&mut names, |name| name, split, &folder.to_string())?;
    }
    let names: HashSet<_> = names.into_iter().collect();
    let kept = files.iter().filter(|file| names.contains(&text::name(&file.name)));
    let tars: Vec<_> = kept.map(|file| folder.join(&file.name)).collect();
    // Only a request can tell a remote file with an unusual name from a prefix.
    let is_file = folder.path().is_none() && files.is_empty() && folder.size()?.is_some();
    Ok(if is_file && !is_web_page(folder)? { vec![folder.clone()] } else { tars })
}

/// Returns whether a web server answers with a page of HTML, as it does for a folder.
fn is_web_page(location: &Location) -> Result<bool> {
    if !location.is_web() {
        return Ok(false);
    }
    let mut reader = Reader::with(location, 0, &Default::default())?;
    let start = reader.fill_buf().map_err(|cause| loader_base::Error::io("read", location, cause))?;
    Ok(start.trim_ascii_start().starts_with(b"<"))
}

/// Returns the error for a folder that has no shards, if nothing more is known about it.
pub fn no_shards(folder: &Location, has_files: bool) -> loader_base::Error {
    if folder.path().is_none() && !has_files {
        let advice = if folder.is_web() { BRACES_ADVICE } else { "check the name" };
        return error!(NotFound, "there is no {} or tar file at {folder}; {advice}", manifest::NAME);
    }
    error!(
        Data,
        "{folder} holds no {} and no tar files; name the folder that the shards are in, or make shards with \
         `shardtool pack`",
        manifest::NAME
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_expand_as_in_a_shell() {
        let cases = [
            ("s-{08..10}.tar", "s-08.tar s-09.tar s-10.tar"),
            ("{9..11}", "9 10 11"),
            ("{3..1}{a,b}", "3a 3b 2a 2b 1a 1b"),
            ("{0..6..3}", "0 3 6"),
            ("{a,b{1..2}}/x", "a/x b1/x b2/x"),
            ("{x}{1,2}", "{x}1 {x}2"),
            ("{a,b", "{a,b"),
        ];
        for (pattern, names) in cases {
            assert_eq!(expand_braces(pattern).unwrap().join(" "), names);
        }
        assert!(expand_braces("{0..99999999999}").is_err());
        assert!(expand_braces("{0..9999}{0..9999}").is_err());
    }

    #[test]
    fn lists_split_outside_addresses() {
        assert_eq!(split_list("a::http://[::1]:80/b::c"), ["a", "http://[::1]:80/b", "c"]);
    }
}
