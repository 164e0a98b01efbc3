//! Which files make one sample, and what they are called in a shard.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use loader_format::name::{base_start, escape, split};
use memchr::{memchr, memchr_iter, memrchr};

use super::input::{File, Origin};

/// Where a file's key ends.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Keys {
    /// At the last dot, but .nii.gz stays whole and 0001.seg.png joins 0001.jpg
    Auto,
    FirstDot,
    LastDot,
    /// Each file is a sample of its own
    Whole,
}

impl File {
    pub fn key(&self) -> &[u8] {
        &self.name[self.key.start as usize..self.key.end as usize]
    }

    /// Returns the member's extension. If trees are joined, it begins with the folder that the key leaves out.
    pub fn extension(&self) -> Vec<u8> {
        let dot = match self.key.end as usize {
            end if end < self.name.len() => end,
            whole => key_end(&self.name, Keys::Auto).unwrap_or(whole - 1),
        };
        let own = &self.name[dot + 1..];
        match self.key.start as usize {
            0 => own.to_vec(),
            start => [&self.name[..start - 1], b".", own].concat(),
        }
    }

    pub(crate) fn member_name(&self) -> Vec<u8> {
        self.sibling_name(&self.extension())
    }

    /// Returns the name of this sample's member with this extension.
    pub(crate) fn sibling_name(&self, extension: &[u8]) -> Vec<u8> {
        let name = [self.key(), b".", extension].concat();
        // A key that readers already take whole must survive resharding unchanged.
        if self.is_member && split(&name) == Some(self.key().len()) {
            return name;
        }
        [&escape(self.key()), &b"."[..], extension].concat()
    }
}

/// Returns whether this is a tag such as `seg` or `left_2`, unlike the `0 (Clean)` of a title or the `113` of a number.
fn is_word(part: &[u8]) -> bool {
    part.first().is_some_and(u8::is_ascii_alphabetic) && is_tag(part)
}

/// Returns whether this is a word or a number.
fn is_tag(part: &[u8]) -> bool {
    part.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte))
}

fn key_end(name: &[u8], keys: Keys) -> Option<usize> {
    let base = base_start(name);
    let last_dot = |end: usize| memrchr(b'.', &name[base..end]).map(|dot| base + dot);
    let last = last_dot(name.len()).filter(|&dot| dot + 1 < name.len())?;
    let is_compressed =
        [&b"gz"[..], b"zst", b"bz2", b"xz"].iter().any(|it| name[last + 1..].eq_ignore_ascii_case(it));
    Some(match keys {
        Keys::Whole => name.len(),
        Keys::FirstDot => base + memchr(b'.', &name[base..])?,
        Keys::Auto if is_compressed => {
            last_dot(last).filter(|&dot| is_word(&name[dot + 1..last])).unwrap_or(last)
        }
        _ => last,
    })
}

/// Gives each file its key, and returns those that have no extension.
pub fn find_keys(files: &mut Vec<File>, keys: Keys, join: bool) -> Vec<File> {
    let bare = files.extract_if(.., |file| {
        if !file.key.is_empty() {
            return false;
        }
        let start = if join { memchr(b'/', &file.name).map_or(0, |slash| slash + 1) } else { 0 };
        key_end(&file.name, keys).map(|end| file.key = start as u32..end as u32).is_none()
    });
    let bare = bare.collect();
    if keys == Keys::Auto {
        join_tagged(files);
    }
    bare
}

/// Shortens a key that is another file's key followed by words. In a tar, which is probably a
/// WebDataset, words need no such file, and numbers count too if there is one.
fn join_tagged(files: &mut [File]) {
    /// Returns each shorter key, and whether only words follow it.
    fn stems(file: &File) -> impl Iterator<Item = (&[u8], bool)> {
        let (key, base) = (file.key(), base_start(file.key()));
        memchr_iter(b'.', &key[base..]).filter_map(move |dot| {
            let all = |test: fn(&[u8]) -> bool| key[base + dot + 1..].split(|&byte| byte == b'.').all(test);
            (all(is_word) || (file.is_member && all(is_tag))).then(|| (&key[..base + dot], all(is_word)))
        })
    }
    let wanted: HashSet<&[u8]> = files.iter().flat_map(stems).map(|(stem, _)| stem).collect();
    if wanted.is_empty() {
        return;
    }
    let present: HashSet<&[u8]> = files.iter().map(File::key).filter(|key| wanted.contains(key)).collect();
    let length = |file: &File| {
        let stem =
            stems(file).find(|(stem, are_words)| present.contains(stem) || (file.is_member && *are_words));
        stem.map_or(file.key(), |(stem, _)| stem).len() as u32
    };
    let lengths: Vec<u32> = files.iter().map(length).collect();
    for (file, length) in files.iter_mut().zip(lengths) {
        file.key.end = file.key.start + length;
    }
}

/// Returns the folder of a file's key, and the rest. The dot after the key takes part, as it does when whole names are
/// compared.
fn folder_and_stem(file: &File) -> (&[u8], &[u8]) {
    let base = base_start(file.key());
    let stem = file.key.start as usize + base..file.name.len().min(file.key.end as usize + 1);
    (&file.key()[..base], &file.name[stem])
}

/// Numbers the folders in order: by top folder, then by their whole paths.
fn rank_folders(files: &[File]) -> HashMap<Box<[u8]>, usize> {
    fn place(folder: &[u8]) -> (&[u8], &[u8]) {
        (&folder[..memchr(b'/', folder).unwrap_or(0)], &folder[..folder.len().saturating_sub(1)])
    }
    let folders: HashSet<&[u8]> = files.iter().map(|file| folder_and_stem(file).0).collect();
    let mut folders = Vec::from_iter(folders);
    folders.sort_unstable_by_key(|folder| place(folder));
    let equals = folders.chunk_by(|a, b| place(a) == place(b)).enumerate();
    equals.flat_map(|(rank, same)| same.iter().map(move |&folder| (folder.into(), rank))).collect()
}

/// Sorts files as torchvision's ImageFolder does: by top folder, then by folder, then by name.
pub fn sort(files: &mut [File]) {
    let ranks = rank_folders(files);
    // Comparing these numbers settles most comparisons, without reading the names, which are scattered in memory.
    let rough_place = |file: &File| {
        let (folder, stem) = folder_and_stem(file);
        let mut start = [0; size_of::<u64>()];
        start.iter_mut().zip(stem).for_each(|(to, &from)| *to = from);
        (ranks[folder], u64::from_be_bytes(start))
    };
    files.sort_by_cached_key(rough_place);

    // The members of a sharded sample keep their order, and loose files go by name.
    fn exact_place(file: &File) -> (&[u8], (u32, u64), &[u8]) {
        let offset = match file.origin {
            Origin::Inside { offset, .. } | Origin::Spooled { offset } if file.is_member => (0, offset),
            Origin::Streamed { container, offset } => (container, offset),
            _ => (0, 0),
        };
        (folder_and_stem(file).1, offset, &file.name)
    }
    for close in files.chunk_by_mut(|a, b| rough_place(a) == rough_place(b)) {
        close.sort_unstable_by(|a, b| exact_place(a).cmp(&exact_place(b)));
    }
}

/// Returns the runs of sorted files that share a key.
pub fn samples(files: &[File]) -> impl Iterator<Item = Range<usize>> {
    files.chunk_by(|a, b| a.key() == b.key()).scan(0, |end, members| {
        *end += members.len();
        Some(*end - members.len()..*end)
    })
}
