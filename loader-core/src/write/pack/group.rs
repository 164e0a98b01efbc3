//! Which files make one sample, and what they are called in a shard.

use std::ops::Range;

use foldhash::HashSet;
use memchr::{memchr, memchr_iter, memrchr};

use super::input::File;
use crate::format::name::{base_start, escape};

/// Where a file's key ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    /// At the last dot, but `.nii.gz` stays whole and `0001.seg.png` joins `0001.jpg`.
    Auto,
    FirstDot,
    LastDot,
}

impl File {
    pub fn key(&self) -> &[u8] {
        &self.name[self.key.start as usize..self.key.end as usize]
    }

    /// The folder that the key leaves out, if trees are joined, and then the name's own extension.
    pub fn extension(&self) -> Vec<u8> {
        let own = &self.name[self.key.end as usize + 1..];
        match self.key.start as usize {
            0 => own.to_vec(),
            start => [&self.name[..start - 1], b".", own].concat(),
        }
    }

    pub fn member_name(&self) -> Vec<u8> {
        member_name(self.key(), &self.extension())
    }
}

pub fn member_name(key: &[u8], extension: &[u8]) -> Vec<u8> {
    [&escape(key), &b"."[..], extension].concat()
}

/// A tag such as `seg` or `left_2`, unlike the `0 (Clean)` of a title or the `113` of a number.
fn is_word(part: &[u8]) -> bool {
    part.first().is_some_and(u8::is_ascii_alphabetic)
        && part.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte))
}

fn key_end(name: &[u8], keys: Keys) -> Option<usize> {
    let base = base_start(name);
    let last_dot = |end: usize| memrchr(b'.', &name[base..end]).map(|dot| base + dot);
    let last = last_dot(name.len()).filter(|&dot| dot + 1 < name.len())?;
    let is_compressed =
        [&b"gz"[..], b"zst", b"bz2", b"xz"].iter().any(|it| name[last + 1..].eq_ignore_ascii_case(it));
    Some(match keys {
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
        let start = if join { memchr(b'/', &file.name).map_or(0, |slash| slash + 1) } else { 0 };
        key_end(&file.name, keys).map(|end| file.key = start as u32..end as u32).is_none()
    });
    let bare = bare.collect();
    if keys == Keys::Auto {
        join_tagged(files);
    }
    bare
}

/// Shortens a key that is another file's key followed by tags.
fn join_tagged(files: &mut [File]) {
    fn stems(key: &[u8]) -> impl Iterator<Item = &[u8]> {
        let base = base_start(key);
        let dots = memchr_iter(b'.', &key[base..]).map(move |dot| base + dot);
        dots.filter(|&dot| key[dot + 1..].split(|&byte| byte == b'.').all(is_word)).map(|dot| &key[..dot])
    }
    let wanted: HashSet<&[u8]> = files.iter().flat_map(|file| stems(file.key())).collect();
    if wanted.is_empty() {
        return;
    }
    let present: HashSet<&[u8]> = files.iter().map(File::key).filter(|key| wanted.contains(key)).collect();
    let length = |file: &File| {
        stems(file.key()).find(|stem| present.contains(stem)).unwrap_or(file.key()).len() as u32
    };
    let lengths: Vec<u32> = files.iter().map(length).collect();
    for (file, length) in files.iter_mut().zip(lengths) {
        file.key.end = file.key.start + length;
    }
}

/// Sorts files as torchvision's ImageFolder does: by top folder, then by folder, then by name.
pub fn sort(files: &mut [File]) {
    fn place(file: &File) -> (&[u8], &[u8], &[u8], &[u8]) {
        let (key, base) = (file.key(), base_start(file.key()));
        // The dot after the key takes part, as it does when whole names are compared.
        let stem = &file.name[file.key.start as usize + base..=file.key.end as usize];
        (&key[..memchr(b'/', key).unwrap_or(0)], &key[..base.saturating_sub(1)], stem, &file.name)
    }
    files.sort_unstable_by(|a, b| place(a).cmp(&place(b)));
}

/// The runs of sorted files that share a key.
pub fn samples(files: &[File]) -> impl Iterator<Item = Range<usize>> {
    files.chunk_by(|a, b| a.key() == b.key()).scan(0, |end, members| {
        *end += members.len();
        Some(*end - members.len()..*end)
    })
}
