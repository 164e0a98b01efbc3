//! All that an index says of one sample, worked out from its bytes as they pass.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Once};

use loader_base::{Result, text};

use super::index::{CHECKED_BLOCK, Entry, has_block_checksums};
use super::measure::{END_BYTES, Ends, Measures, Medium};
use super::sample::Layout;
use super::seek::Table;
use super::values::Value;
use super::{Crc, chosen, crc32c, name};

pub struct DescribedSample {
    pub entry: Entry,
    pub key: Vec<u8>,
    pub members: Vec<DescribedMember>,
    /// A value for each chosen column, or `None` if the sample's JSON cannot be read.
    pub chosen: Option<Vec<Value<'static>>>,
}

pub struct DescribedMember {
    pub extension: String,
    /// The position and checksum of the member's data. The offset counts from the start of the sample.
    pub entry: Entry,
    pub block_checksums: Vec<u32>,
    pub measures: Measures,
    pub table: Option<Table>,
}

/// Describes a sample that is in memory, and that will stand at `offset`.
pub fn describe(
    bytes: &[u8],
    offset: u64,
    columns: &[String],
    layout: &mut Layout,
) -> Result<DescribedSample> {
    let sample = layout.parse(bytes)?;
    let mut json = JsonMember::default();
    let mut members = Vec::new();
    for member in sample.members() {
        let extension = name::extension(member.extension);
        let length = member.data.len() as u64;
        if json.is_wanted(&extension, columns) {
            json.set(&extension, Ends::of(member.data));
        }
        let blocks = if has_block_checksums(length) { member.data } else { &[] };
        let start = member.data.as_ptr().addr() - bytes.as_ptr().addr();
        let medium = Medium::of_member(&extension, member.data);
        let (measures, table) = medium.map(|it| it.describe(it.ends_of(member.data))).unwrap_or_default();
        members.push(DescribedMember {
            entry: Entry { offset: start as u64, length, crc: crc32c(member.data) },
            block_checksums: blocks.chunks(CHECKED_BLOCK as usize).map(crc32c).collect(),
            measures,
            table,
            extension,
        });
    }
    Ok(DescribedSample {
        entry: Entry { offset, length: bytes.len() as u64, crc: crc32c(bytes) },
        chosen: json.values(columns, sample.key())?,
        key: sample.key().into(),
        members,
    })
}

/// The member that chosen columns come from: `json`, or failing that the first like `meta.json`.
#[derive(Default)]
struct JsonMember {
    extension: Option<String>,
    /// The member's bytes. They are empty if it is too large to be held.
    bytes: Vec<u8>,
}

impl JsonMember {
    fn is_wanted(&self, extension: &str, columns: &[String]) -> bool {
        let plain = extension.strip_suffix(".gz").unwrap_or(extension);
        !columns.is_empty() && (plain == "json" || (plain.ends_with(".json") && self.extension.is_none()))
    }

    fn set(&mut self, extension: &str, ends: Ends<'_>) {
        self.extension = Some(extension.into());
        self.bytes = if ends.tail.is_empty() { ends.head.into() } else { Vec::new() };
    }

    fn values(&self, columns: &[String], key: &[u8]) -> Result<Option<Vec<Value<'static>>>> {
        let Some(extension) = &self.extension else { return Ok(Some(vec![Value::Missing; columns.len()])) };
        let values = chosen::values_in(&self.bytes, extension.ends_with(".gz"), columns);
        values.map_err(|error| error.at(format_args!("sample {:?}", text::name(key))))
    }
}

/// Describes a sample whose bytes come in pieces, and that may be too large to hold.
#[derive(Default)]
pub struct SampleScan {
    members: Vec<DescribedMember>,
    json: JsonMember,
    open: Option<MemberScan>,
    /// The open member's first bytes, and its last, if it is of a kind that is looked into.
    head: Vec<u8>,
    tail: Vec<u8>,
}

struct MemberScan {
    member: DescribedMember,
    medium: Option<Medium>,
    is_json: bool,
    seen: u64,
    crc: Crc,
    block: Crc,
    /// A temporary copy of a member that is too large to hold, if all of it must be looked at.
    copy: Option<File>,
}

/// Warns that a recording could not be copied. It is then measured by its two ends, and can still be read.
fn warn_of_no_copy(cause: &std::io::Error) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        log::warn!(
            "a long recording could not be copied to {} ({cause}), so its clips will be slower to read; set TMPDIR \
             to a folder with room for it, and run `shardtool index --overwrite`",
            std::env::temp_dir().display()
        );
    });
}

impl SampleScan {
    /// Starts a member whose data begins `offset` bytes into the sample, and is passed to `update` next.
    pub fn begin_member(&mut self, extension: String, offset: u64, length: u64, columns: &[String]) {
        self.end_member();
        let medium = Medium::of(&extension);
        let needs_copy = length > 2 * END_BYTES as u64 && medium.is_some_and(Medium::needs_all_bytes);
        self.open = Some(MemberScan {
            medium,
            copy: needs_copy.then(|| tempfile::tempfile().inspect_err(warn_of_no_copy).ok()).flatten(),
            is_json: self.json.is_wanted(&extension, columns),
            member: DescribedMember {
                extension,
                entry: Entry { offset, length, crc: 0 },
                block_checksums: Vec::new(),
                measures: Measures::default(),
                table: None,
            },
            seen: 0,
            crc: Crc::default(),
            block: Crc::default(),
        });
    }

    /// Bytes after the member's end, such as padding, are passed over.
    pub fn update(&mut self, bytes: &[u8]) {
        let Some(open) = &mut self.open else { return };
        let length = open.member.entry.length;
        let bytes = &bytes[..(length - open.seen).min(bytes.len() as u64) as usize];
        if open.medium.is_some() || open.is_json {
            let is_large = length > 2 * END_BYTES as u64;
            let (head_end, tail_start) =
                if is_large { (END_BYTES as u64, length - END_BYTES as u64) } else { (length, length) };
            let place = |offset: u64| offset.saturating_sub(open.seen).min(bytes.len() as u64) as usize;
            self.head.extend_from_slice(&bytes[..place(head_end)]);
            self.tail.extend_from_slice(&bytes[place(tail_start)..]);
        }
        open.copy.take_if(|copy| copy.write_all(bytes).inspect_err(warn_of_no_copy).is_err());
        open.crc.update(bytes);
        if has_block_checksums(length) {
            open.update_blocks(bytes);
        }
        open.seen += bytes.len() as u64;
    }

    fn end_member(&mut self) {
        let Some(MemberScan { mut member, medium, is_json, crc, copy, .. }) = self.open.take() else {
            return;
        };
        let copy = copy.map(Arc::new);
        let ends =
            Ends { head: &self.head, tail: &self.tail, size: member.entry.length, copy: copy.as_ref() };
        member.entry.crc = crc.value();
        let medium = medium.and(Medium::of_member(&member.extension, ends.head));
        (member.measures, member.table) = medium.map(|medium| medium.describe(ends)).unwrap_or_default();
        if is_json {
            self.json.set(&member.extension, ends);
        }
        self.members.push(member);
        self.head.clear();
        self.tail.clear();
    }

    /// Ends the sample, and is then ready for the next.
    pub fn finish(&mut self, key: Vec<u8>, entry: Entry, columns: &[String]) -> Result<DescribedSample> {
        self.end_member();
        let members = std::mem::take(&mut self.members);
        let chosen = std::mem::take(&mut self.json).values(columns, &key)?;
        Ok(DescribedSample { entry, key, members, chosen })
    }
}

impl MemberScan {
    fn update_blocks(&mut self, mut bytes: &[u8]) {
        let mut at = self.seen;
        while !bytes.is_empty() {
            let room = CHECKED_BLOCK - at % CHECKED_BLOCK;
            let (piece, rest) = bytes.split_at(bytes.len().min(room as usize));
            self.block.update(piece);
            at += piece.len() as u64;
            bytes = rest;
            if at.is_multiple_of(CHECKED_BLOCK) || at == self.member.entry.length {
                self.member.block_checksums.push(std::mem::take(&mut self.block).value());
            }
        }
    }
}
