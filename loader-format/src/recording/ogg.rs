//! Reads the headers of Ogg pages, for what the library does not tell.

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

use super::CUT_SHORT;
use super::source::Source;
use crate::array;

/// The length of a page without its table of segments.
const FIXED_HEADER: usize = 27;
pub(crate) const LONGEST_HEADER: u64 = FIXED_HEADER as u64 + u8::MAX as u64;
const LARGEST_PAGE: u64 = 65_307;
const FLAGS_AT: usize = 5;
const GRANULE_AT: usize = 6;
const STREAM_AT: usize = 14;
const CHECKSUM_AT: usize = 22;
const CONTINUED_FLAG: u8 = 1;
const LAST_PAGE_FLAG: u8 = 4;

pub(crate) struct PageHeader {
    /// The length of the whole page.
    pub length: usize,
    /// The time at which the last packet that ends on the page ends, or -1 if none does.
    pub granule: i64,
    /// Whether the page begins with the rest of a packet.
    pub is_continued: bool,
}

impl PageHeader {
    /// Parses the start of a page, if it holds the whole header.
    pub fn parse(page: &[u8]) -> Option<Self> {
        let count = *page.get(FIXED_HEADER - 1).filter(|_| page.starts_with(b"OggS"))?;
        let segments = page.get(FIXED_HEADER..)?.get(..count.into())?;
        Some(Self {
            length: FIXED_HEADER + segments.len() + segments.iter().map(|&it| usize::from(it)).sum::<usize>(),
            granule: i64::from_le_bytes(array(page, GRANULE_AT)),
            is_continued: page[FLAGS_AT] & CONTINUED_FLAG != 0,
        })
    }
}

/// Returns whether the pages of a file are intact up to the first that has sound.
///
/// Readers pass over a damaged page. If that is the first with sound, no gap in time shows the loss.
pub(super) fn begins_intact(source: &mut Source<'_>, mut start: u64) -> bool {
    const MOST_PAGES: usize = 1000;
    for _ in 0..MOST_PAGES {
        let bytes = source.bytes_in(start..start + LONGEST_HEADER);
        let Some(header) = PageHeader::parse(&bytes) else { return bytes.is_empty() };
        let mut page = source.bytes_in(start..start + header.length as u64);
        let stated = u32::from_le_bytes(array(&page, CHECKSUM_AT));
        page[CHECKSUM_AT..][..size_of::<u32>()].fill(0);
        let mut checksum = Crc32::new(0);
        checksum.process_buf_bytes(&page);
        if checksum.crc() != stated || header.granule > 0 {
            return checksum.crc() == stated;
        }
        start += header.length as u64;
    }
    true
}

/// Says what is unusual about a file, going by its last page.
pub(super) fn unusual(source: &mut Source<'_>) -> Option<&'static str> {
    let first_stream = source.word_at(STREAM_AT as u64)?;
    let tail = source.bytes_in(source.size.saturating_sub(LARGEST_PAGE)..source.size);
    let page = &tail[memchr::memmem::rfind(&tail, b"OggS\0")?..];
    if PageHeader::parse(page).is_none_or(|header| header.length > page.len()) {
        return Some(CUT_SHORT);
    }
    if array(page, STREAM_AT) != first_stream {
        return Some("an Ogg file with several streams");
    }
    (page[FLAGS_AT] & LAST_PAGE_FLAG == 0).then_some("a piece of a longer Ogg stream")
}
