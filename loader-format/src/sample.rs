//! One sample's members, found in its bytes without copying them.

use std::ops::Range;

use loader_base::{Error, Result, error};

use super::name;
use super::tar::{BLOCK, Header, Overrides, Type, padded};

/// A sample's members with their tar headers, and then what each layer has for it.
#[derive(Clone, Copy)]
enum Parts<'a> {
    One(&'a [u8]),
    Several(&'a [&'a [u8]]),
}

/// Where a sample's key and members are. It is reused, so parsing allocates nothing.
#[derive(Default)]
pub struct Layout {
    /// The key, then each extension.
    names: Vec<u8>,
    key: usize,
    members: Vec<MemberPlace>,
}

struct MemberPlace {
    extension: Range<usize>,
    part: usize,
    data: Range<usize>,
}

fn not_whole() -> Error {
    error!(Sample, "the index does not mark a whole sample; run `shardtool index --overwrite`")
}

/// Returns the error for a layer whose sample is not the one that it should add to.
pub fn misaligned_layer() -> Error {
    error!(
        Data,
        "a layer has another key at this place, so it was altered; make it again with `shardtool layer`"
    )
}

impl Layout {
    /// Reads the headers of a sample whose checksum has been checked.
    pub fn parse<'a>(&'a mut self, bytes: &'a [u8]) -> Result<Sample<'a>> {
        self.find_members(&[bytes])?;
        Ok(Sample { layout: self, bytes: Parts::One(bytes) })
    }

    /// Parses like [`parse`](Self::parse), for a sample's bytes followed by its bytes in each layer.
    #[inline]
    pub fn read<'a>(&'a mut self, parts: &'a [&'a [u8]]) -> Result<Sample<'a>> {
        self.find_members(parts)?;
        Ok(Sample { layout: self, bytes: Parts::Several(parts) })
    }

    #[inline]
    fn find_members(&mut self, parts: &[&[u8]]) -> Result<()> {
        self.names.clear();
        self.members.clear();
        parts.iter().enumerate().try_for_each(|(part, bytes)| self.add_tar(part, bytes))?;
        if self.members.is_empty() { Err(not_whole()) } else { Ok(()) }
    }

    fn add_tar(&mut self, part: usize, bytes: &[u8]) -> Result<()> {
        let mut at = 0;
        let mut overrides = Overrides::default();
        while at < bytes.len() {
            let header = Header(bytes[at..].first_chunk::<BLOCK>().ok_or_else(not_whole)?);
            at += BLOCK;
            if header.entry_type() == Type::Extension {
                let size = header.extension_size()?;
                overrides.absorb(header, bytes.get(at..at + size).ok_or_else(not_whole)?)?;
                at += padded(size as u64) as usize;
                continue;
            }
            let entry = overrides.apply(header)?;
            let data = at..at + entry.size as usize;
            at += padded(entry.size) as usize;
            if at > bytes.len() {
                return Err(not_whole());
            }
            let Some(dot) = name::split(&entry.name).filter(|_| entry.entry_type == Type::File) else {
                continue;
            };
            let (key, extension) = (&entry.name[..dot], &entry.name[dot + 1..]);
            if self.members.is_empty() {
                self.names.extend_from_slice(key);
                self.key = key.len();
            } else if *key != self.names[..self.key] {
                return Err(if part == 0 { not_whole() } else { misaligned_layer() });
            }
            if part > 0 {
                self.remove(extension);
            }
            let start = self.names.len();
            self.names.extend_from_slice(extension);
            self.members.push(MemberPlace { extension: start..self.names.len(), part, data });
        }
        Ok(())
    }

    /// Removes the members that a layer replaces. A layer's extensions are in lower case.
    fn remove(&mut self, extension: &[u8]) {
        let replaced = String::from_utf8_lossy(extension);
        self.members.retain(|member| !name::has_extension(&self.names[member.extension.clone()], &replaced));
    }
}

#[derive(Clone, Copy)]
pub struct Sample<'a> {
    layout: &'a Layout,
    bytes: Parts<'a>,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// The extension as it is written, in any letter case.
    pub extension: &'a [u8],
    pub data: &'a [u8],
}

impl<'a> Sample<'a> {
    pub fn key(self) -> &'a [u8] {
        &self.layout.names[..self.layout.key]
    }

    #[inline]
    pub fn members(self) -> impl Iterator<Item = Member<'a>> {
        self.layout.members.iter().map(move |member| Member {
            extension: &self.layout.names[member.extension.clone()],
            data: match self.bytes {
                Parts::One(bytes) => &bytes[member.data.clone()],
                Parts::Several(parts) => &parts[member.part][member.data.clone()],
            },
        })
    }

    pub fn member(self, extension: &str) -> Option<Member<'a>> {
        self.members().find(|member| name::has_extension(member.extension, extension))
    }
}
