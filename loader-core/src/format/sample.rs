//! One sample's members, found in its bytes without copying them.

use std::borrow::Cow;
use std::ops::Range;

use super::name;
use super::tar::{BLOCK, Header, Overrides, Type, padded};
use crate::{Result, ensure, error};

/// Where a sample's key and members are. It is reused, so parsing allocates nothing.
#[derive(Default)]
pub struct Layout {
    /// The key, then each extension.
    names: Vec<u8>,
    key: usize,
    members: Vec<(Range<usize>, Range<usize>)>,
}

impl Layout {
    /// Reads the headers of a sample whose checksum has been checked.
    pub fn parse<'a>(&'a mut self, bytes: &'a [u8]) -> Result<Sample<'a>> {
        let wrong =
            || error!(Sample, "the index does not mark a whole sample; run `shardtool index --overwrite`");
        self.names.clear();
        self.members.clear();
        let (mut at, mut overrides) = (0, Overrides::default());
        while at < bytes.len() {
            let header = Header(bytes[at..].first_chunk::<BLOCK>().ok_or_else(wrong)?);
            at += BLOCK;
            if header.entry_type() == Type::Extension {
                let size = header.extension_size()?;
                overrides.absorb(header, bytes.get(at..at + size).ok_or_else(wrong)?)?;
                at += padded(size as u64) as usize;
                continue;
            }
            let entry = overrides.apply(header)?;
            let data = at..at + entry.size as usize;
            at += padded(entry.size) as usize;
            if at > bytes.len() {
                return Err(wrong());
            }
            if let Some(dot) = name::split(&entry.name).filter(|_| entry.entry_type == Type::File) {
                self.add(entry.name, dot, data).ok_or_else(wrong)?;
            }
        }
        ensure!(!self.members.is_empty(), Sample, "{}", wrong());
        Ok(Sample { layout: self, bytes })
    }

    fn add(&mut self, name: Cow<'_, [u8]>, dot: usize, data: Range<usize>) -> Option<()> {
        if self.members.is_empty() {
            self.names.extend_from_slice(&name[..dot]);
            self.key = dot;
        }
        let start = self.names.len();
        self.names.extend_from_slice(&name[dot + 1..]);
        self.members.push((start..self.names.len(), data));
        (name[..dot] == self.names[..self.key]).then_some(())
    }
}

#[derive(Clone, Copy)]
pub struct Sample<'a> {
    layout: &'a Layout,
    bytes: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// As written, in any letter case.
    pub extension: &'a [u8],
    pub data: &'a [u8],
}

impl<'a> Sample<'a> {
    pub fn key(self) -> &'a [u8] {
        &self.layout.names[..self.layout.key]
    }

    pub fn members(self) -> impl Iterator<Item = Member<'a>> {
        self.layout.members.iter().map(move |(extension, data)| Member {
            extension: &self.layout.names[extension.clone()],
            data: &self.bytes[data.clone()],
        })
    }

    pub fn member(self, extension: &str) -> Option<Member<'a>> {
        self.members().find(|member| name::has_extension(member.extension, extension))
    }
}
