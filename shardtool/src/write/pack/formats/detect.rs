//! Tells what a source holds, from the names of its files.

use foldhash::HashSet;
use loader_base::{Result, error, text};
use loader_core::dataset::source;
use loader_format::measure::Medium;
use loader_format::name::base_start;
use loader_format::{in_place, manifest};
use loader_store::{Listed, Location};

use super::{Format, lerobot, mds, megatron, without_compression};
use crate::write::folder::is_ours;
use crate::write::pack::{Keys, Labels, Options};

/// A file of JSON Lines under this size may well be one sample's annotations.
const SMALL_LINES: u64 = 1_000_000;

fn base_name(name: &str) -> String {
    name[base_start(name.as_bytes())..].to_ascii_lowercase()
}

/// Returns the path up to the first dot of the base name.
fn key_of(name: &[u8]) -> &[u8] {
    let base = base_start(name);
    &name[..memchr::memchr(b'.', &name[base..]).map_or(name.len(), |dot| base + dot)]
}

fn bytes_of<'a>(files: impl IntoIterator<Item = &'a Listed>) -> u64 {
    files.into_iter().map(|file| file.size).sum()
}

fn is_json_lines(name: &str) -> bool {
    let name = base_name(name);
    [".jsonl", ".ndjson"].iter().any(|suffix| without_compression(&name).ends_with(suffix))
}

impl Format {
    /// Returns the kind of container that a name can only be.
    pub(crate) fn of_name(name: &str) -> Self {
        let name = base_name(name);
        match name {
            _ if source::is_tar_name(&name) => Self::Tar,
            _ if name.ends_with(in_place::SUFFIX) && is_ours(&name) => Self::Tar,
            _ if name.ends_with(".zip") => Self::Zip,
            _ if name.ends_with(".parquet") => Self::Parquet,
            _ if name.contains(".tfrec") || name.ends_with(".record") => Self::TfRecord,
            _ if name.ends_with(".mds") || name.contains(".mds.") => Self::Mds,
            // TensorFlow's own scripts write `train-00000-of-01024`.
            _ if !name.contains('.')
                && name.contains("-of-")
                && name.ends_with(|it: char| it.is_ascii_digit()) =>
            {
                Self::TfRecord
            }
            _ => Self::Files,
        }
    }

    /// Returns whether a file of this name has this format, in a source that is known to hold the format.
    pub fn is_name(self, name: &str) -> bool {
        let base = base_name(name);
        let plain = without_compression(&base);
        match self {
            // C4 and Dolma call their files `.json.gz`.
            Self::JsonLines => is_json_lines(name) || (plain.ends_with(".json") && plain != base),
            Self::Megatron => [megatron::TOKENS, megatron::INDEX].iter().any(|it| base.ends_with(it)),
            Self::LeRobot => lerobot::is_name(name),
            Self::Tokens => [".npy", ".bin", ".tokens", ".tok"].iter().any(|it| base.ends_with(it)),
            _ => Self::of_name(name) == self,
        }
    }

    /// Returns the format of a file that was named by itself or by a pattern. Such a file is never a sample.
    pub fn of_file(file: &Location) -> Result<Self> {
        let name = file.split().1;
        Ok(match Self::of_name(&name) {
            _ if name.ends_with(mds::INDEX) => Self::Mds,
            Self::Files if Self::JsonLines.is_name(&name) || name.to_lowercase().ends_with(".json") => {
                Self::JsonLines
            }
            Self::Files
                if Self::Megatron.is_name(&name)
                    && megatron::file_of(file, megatron::INDEX).size()?.is_some() =>
            {
                Self::Megatron
            }
            Self::Files if Self::Tokens.is_name(&name) => Self::Tokens,
            other => other,
        })
    }

    /// Returns whether a remote name is a file to read, and not a prefix.
    pub(crate) fn is_remote_file(location: &Location, given: Option<Self>) -> Result<bool> {
        let name = location.split().1;
        let may_be = |format: &Self| format.is_name(&name) || given == Some(*format);
        Ok(Self::of_name(&name) != Self::Files
            || ([Self::JsonLines, Self::Megatron, Self::Tokens].iter().any(may_be)
                && location.size()?.is_some()))
    }

    /// Returns a kind of container if such containers are most of a folder's bytes, or if a listing vouches for them.
    pub(crate) fn of_containers(files: &[Listed]) -> Self {
        let bytes =
            |format| bytes_of(files.iter().filter(|file| Self::of_name(&text::name(&file.name)) == format));
        let has = |name: &str| files.iter().any(|file| *file.name == *name.as_bytes());
        if lerobot::is_dataset(files) {
            return Self::LeRobot;
        }
        let loose = bytes(Self::Files);
        if loose == bytes_of(files) {
            return Self::Files;
        }
        if has(manifest::NAME) && bytes(Self::Tar) > 0 {
            return Self::Tar;
        }
        let kinds = [Self::Tar, Self::Zip, Self::Parquet, Self::TfRecord, Self::Mds]
            .map(|format| (bytes(format), format));
        match kinds.into_iter().max_by_key(|(bytes, _)| *bytes) {
            Some((_, Self::Mds)) if has(mds::INDEX) => Self::Mds,
            Some((bytes, format)) if bytes > loose => format,
            _ => Self::Files,
        }
    }

    /// Returns the format of a folder without containers. Most often its files are the samples.
    pub(crate) fn of_loose_files(root: &Location, files: &[&Listed], options: &Options) -> Self {
        let groups_files =
            options.join || options.keys != Keys::Auto || !matches!(options.labels, Labels::None);
        if !groups_files && holds_megatron(root, files) {
            return Self::Megatron;
        }
        let (lines, others): (Vec<&Listed>, Vec<&Listed>) =
            files.iter().partition(|file| is_json_lines(&text::name(&file.name)));
        if !groups_files && are_rows(&lines, &others) {
            return Self::JsonLines;
        }
        if let Some(large) = lines.iter().filter(|file| file.size >= SMALL_LINES).map(|it| &it.name).min() {
            log::warn!(
                "{} is packed whole, as one member of one sample; to pack its lines, give --format jsonl",
                text::name(large)
            );
        }
        Self::Files
    }

    /// Returns the format with the most bytes, of those that text or tokens can be taken from.
    pub(crate) fn of_corpus(root: &Location, files: &[&Listed], options: &Options) -> Result<Self> {
        if holds_megatron(root, files) {
            return Ok(Self::Megatron);
        }
        let bytes = |format: &Self| {
            bytes_of(files.iter().copied().filter(|it| format.is_name(&text::name(&it.name))))
        };
        let names_column = options.table.text_column.is_some() || options.tokens.tokens_column.is_some();
        let candidates = [Self::JsonLines, Self::Parquet, Self::TfRecord, Self::Mds, Self::Tokens];
        let possible = candidates.into_iter().filter(|&format| format != Self::Tokens || !names_column);
        possible.max_by_key(bytes).filter(|format| bytes(format) > 0).ok_or_else(|| {
            error!(
                Usage,
                "{root} has no JSON Lines, Parquet or files of tokens that are named as such; save plain text or CSV \
                 as JSON Lines first, with {{\"text\": ...}} for each document; or check the path and any filters, \
                 and for other names give --format"
            )
        })
    }
}

fn holds_megatron(root: &Location, files: &[&Listed]) -> bool {
    let mut indexes = files.iter().filter(|file| file.name.ends_with(megatron::INDEX.as_bytes()));
    let pairs = files.iter().copied().filter(|file| Format::Megatron.is_name(&text::name(&file.name)));
    indexes.next().is_some_and(|first| {
        2 * bytes_of(pairs) > bytes_of(files.iter().copied()) && megatron::is_index(&root.join(&first.name))
    })
}

/// Returns whether files of JSON Lines are the dataset, and do not just describe the other files.
fn are_rows(lines: &[&Listed], others: &[&Listed]) -> bool {
    let bytes = bytes_of(lines.iter().copied());
    if bytes <= bytes_of(others.iter().copied()) {
        return false;
    }
    if bytes / lines.len() as u64 >= SMALL_LINES && others.len() < lines.len() {
        return true;
    }
    let keys: HashSet<&[u8]> = lines.iter().map(|file| key_of(&file.name)).collect();
    let is_medium = |file: &&Listed| Medium::of(&base_name(&text::name(&file.name))).is_some();
    let namesakes = others.iter().filter(|file| keys.contains(key_of(&file.name))).count();
    let are_annotations = bytes / (lines.len() as u64) < SMALL_LINES && 2 * namesakes >= lines.len();
    !are_annotations && !others.iter().any(is_medium)
}
