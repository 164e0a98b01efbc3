//! Tar headers: ustar, GNU and PAX.
//!
//! The `tar` crate writes our headers and is the oracle in tests, but it does not read for us: it
//! allocates for each entry, takes a cut file for a whole one, and has no cap on extension headers.

use std::borrow::Cow;

use loader_base::{Result, ensure, error};

pub const BLOCK: usize = 512;
/// Two zero blocks end a tar.
pub const END_MARKER: [u8; 2 * BLOCK] = [0; 2 * BLOCK];
/// The largest PAX or long-name header.
pub const MAX_EXTENSION: u64 = 1 << 20;
/// The largest member.
pub const MAX_MEMBER: u64 = 1 << 40;

#[inline]
pub fn padded(size: u64) -> u64 {
    size.next_multiple_of(BLOCK as u64)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    File,
    HardLink,
    SymbolicLink,
    Sparse,
    Folder,
    /// A header whose data describes the next entry, or the whole archive.
    Extension,
    Other,
}

#[derive(Clone, Copy)]
pub struct Header<'a>(pub &'a [u8; BLOCK]);

impl<'a> Header<'a> {
    pub fn is_zero(self) -> bool {
        *self.0 == [0; BLOCK]
    }

    pub(crate) fn has_right_checksum(self) -> bool {
        let sum = |value: fn(u8) -> i64| {
            let of = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i64>();
            of(self.0) - of(&self.0[148..156]) + 8 * i64::from(b' ')
        };
        // Some old writers summed signed bytes.
        number(&self.0[148..156]).is_some_and(|stored| {
            stored as i64 == sum(i64::from) || stored as i64 == sum(|byte| i64::from(byte as i8))
        })
    }

    pub fn entry_type(self) -> Type {
        match self.0[156] {
            0 if until_nul(&self.0[..100]).ends_with(b"/") => Type::Folder,
            0 | b'0' | b'7' => Type::File,
            b'1' => Type::HardLink,
            b'2' => Type::SymbolicLink,
            b'5' => Type::Folder,
            b'S' => Type::Sparse,
            b'x' | b'X' | b'g' | b'L' | b'K' => Type::Extension,
            _ => Type::Other,
        }
    }

    #[inline]
    fn size(self) -> Result<u64> {
        number(&self.0[124..136]).ok_or_else(|| error!(Data, "a tar header has no valid size"))
    }

    /// Returns the size of an extension header's data.
    pub(crate) fn extension_size(self) -> Result<usize> {
        let size = self.size()?;
        ensure!(
            size <= MAX_EXTENSION,
            Data,
            "a tar extension header of {size} bytes is over the 1 MiB limit"
        );
        Ok(size as usize)
    }

    #[inline]
    fn name(self) -> Cow<'a, [u8]> {
        let name = until_nul(&self.0[..100]);
        // GNU headers keep times where ustar keeps the prefix.
        if self.0[345] == 0 || &self.0[257..263] != b"ustar\0" {
            return name.into();
        }
        [until_nul(&self.0[345..500]), b"/", name].concat().into()
    }
}

/// What extension headers said about the entry that follows them.
#[derive(Default)]
pub struct Overrides {
    name: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
    sparse: bool,
}

/// A file, folder or link, with its overrides applied.
pub struct Entry<'a> {
    pub entry_type: Type,
    pub name: Cow<'a, [u8]>,
    /// The bytes of data after the header, without padding.
    pub size: u64,
}

impl Overrides {
    pub fn absorb(&mut self, header: Header<'_>, data: &[u8]) -> Result<()> {
        match header.0[156] {
            b'L' => self.name = Some(until_nul(data).to_vec()),
            b'K' => self.link = Some(until_nul(data).to_vec()),
            b'g' => {}
            _ => self.absorb_pax(data).ok_or_else(|| error!(Data, "a PAX header is malformed"))?,
        }
        Ok(())
    }

    /// Applies the records of a pax header. Each is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
    fn absorb_pax(&mut self, mut data: &[u8]) -> Option<()> {
        while data.first().is_some_and(|&byte| byte != 0) {
            let space = data.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = data.split_at_checked(usize::try_from(decimal(&data[..space])?).ok()?)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            match (&record[..equals], &record[equals + 1..]) {
                (b"path", value) => self.name = Some(value.to_vec()),
                (b"linkpath", value) => self.link = Some(value.to_vec()),
                (b"size", value) => self.size = Some(decimal(value)?),
                (key, _) => self.sparse |= key.starts_with(b"GNU.sparse."),
            }
            data = rest;
        }
        Some(())
    }

    /// Returns the name that a link points to.
    pub fn link(&self, header: Header<'_>) -> Vec<u8> {
        self.link.clone().unwrap_or_else(|| until_nul(&header.0[157..257]).to_vec())
    }

    /// Applies the overrides to the entry that they describe, and forgets them.
    #[inline]
    pub fn apply<'a>(&mut self, header: Header<'a>) -> Result<Entry<'a>> {
        let overrides = std::mem::take(self);
        let size = match (header.0[156], overrides.size) {
            // Links, devices and folders have no data, whatever their size says.
            (b'1'..=b'6', _) => 0,
            (_, Some(size)) => size,
            (_, None) => header.size()?,
        };
        ensure!(size <= MAX_MEMBER, Data, "a member of {size} bytes is over the 1 TiB limit");
        Ok(Entry {
            entry_type: if overrides.sparse { Type::Sparse } else { header.entry_type() },
            name: overrides.name.map_or_else(|| header.name(), Cow::Owned),
            size,
        })
    }
}

fn until_nul(field: &[u8]) -> &[u8] {
    &field[..memchr::memchr(0, field).unwrap_or(field.len())]
}

fn digits(text: &[u8], base: u8) -> Option<u64> {
    text.iter().try_fold(0u64, |value, byte| {
        let digit = byte.checked_sub(b'0').filter(|&digit| digit < base)?;
        value.checked_mul(base.into())?.checked_add(digit.into())
    })
}

fn decimal(text: &[u8]) -> Option<u64> {
    digits(text, 10).filter(|_| !text.is_empty())
}

/// Parses a number of a header. It is octal text, or big-endian bytes after 0x80 for values that octal cannot hold.
#[inline]
fn number(field: &[u8]) -> Option<u64> {
    // Nearly all sizes are eleven digits and a terminator.
    if let [ref plain @ .., 0 | b' '] = *field
        && plain.iter().fold(true, |all, byte| all & (byte & 0xf8 == b'0'))
    {
        return Some(plain.iter().fold(0, |value, byte| value << 3 | u64::from(byte & 7)));
    }
    unusual_number(field)
}

fn unusual_number(field: &[u8]) -> Option<u64> {
    if field[0] == 0x80 {
        return field[1..]
            .iter()
            .try_fold(0u64, |value, &byte| Some(value.checked_mul(256)? | u64::from(byte)));
    }
    let end = field.iter().position(|&byte| byte == 0).unwrap_or(field.len());
    digits(field[..end].trim_ascii(), 8)
}

/// Returns the bytes that [`write_header`], the data and its padding take.
pub fn member_length(name_length: usize, size: u64) -> u64 {
    let long_name = if name_length > 100 { BLOCK as u64 + padded(name_length as u64 + 1) } else { 0 };
    long_name + BLOCK as u64 + padded(size)
}

/// Appends a file's header. Owner and time are fixed, so that equal input gives equal bytes.
pub fn write_header(out: &mut Vec<u8>, name: &[u8], size: u64) {
    fn block(out: &mut Vec<u8>, entry_type: tar::EntryType, name: &[u8], size: u64) {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name);
        header.set_entry_type(entry_type);
        header.set_size(size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        out.extend_from_slice(header.as_bytes());
    }
    if name.len() > 100 {
        block(out, tar::EntryType::GNULongName, b"././@LongLink", name.len() as u64 + 1);
        let end = out.len() + padded(name.len() as u64 + 1) as usize;
        out.extend_from_slice(name);
        out.resize(end, 0);
    }
    block(out, tar::EntryType::Regular, &name[..name.len().min(100)], size);
}

pub fn write_member(out: &mut Vec<u8>, name: &[u8], data: &[u8]) {
    write_header(out, name, data.len() as u64);
    out.extend_from_slice(data);
    out.extend_from_slice(padding(data.len() as u64));
}

/// Returns the zeros that follow `size` bytes of data.
pub fn padding(size: u64) -> &'static [u8] {
    &END_MARKER[..(padded(size) - size) as usize]
}
