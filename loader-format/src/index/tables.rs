//! Where an index keeps the [seek tables](crate::seek) of its members.
//!
//! The pieces of each table follow each other, and a directory finds a table by the offset of its member.

use std::ops::Range;

use loader_base::Result;

use super::{MAX_PIECE, Summary, damaged};
use crate::array;
use crate::describe::DescribedSample;
use crate::seek::{Table, segments};

/// A member's offset in the shard, the offset of its table's head in the index, and the length of that piece.
const RECORD: usize = 20;

fn head_in(record: &[u8; RECORD]) -> Range<u64> {
    let start = u64::from_le_bytes(array(record, 8));
    start..start.saturating_add(u32::from_le_bytes(array(record, 16)).into())
}

/// Returns where the head of a member's table is, if the member has a table.
pub fn find(directory: &[u8], member_offset: u64) -> Option<Range<u64>> {
    let records = directory.as_chunks::<RECORD>().0;
    let found = records.binary_search_by_key(&member_offset, |record| u64::from_le_bytes(array(record, 0)));
    found.ok().map(|at| head_in(&records[at]))
}

impl Summary {
    /// Refuses a range that no piece of this index can have.
    pub fn check_piece_range(&self, range: &Range<u64>) -> Result<()> {
        let is_inside = range.start < range.end && range.end <= self.index_length();
        (is_inside && range.end - range.start <= MAX_PIECE).then_some(()).ok_or_else(damaged)
    }

    /// Returns a piece of a table, or the directory, without its checksum. It begins at `start` in the index.
    pub fn table_piece<'a>(&self, start: u64, piece: &'a [u8]) -> Result<&'a [u8]> {
        self.checked(start, piece)
    }

    /// Checks all the tables of a whole index.
    pub(super) fn check_tables(&self, directory: Range<u64>, index: &[u8]) -> Result<()> {
        let piece = |range: Range<u64>| {
            self.checked(
                range.start,
                index.get(range.start as usize..range.end as usize).ok_or_else(damaged)?,
            )
        };
        let mut heads: Vec<_> = piece(directory.clone())?.as_chunks().0.iter().map(head_in).collect();
        heads.sort_unstable_by_key(|head| head.start);
        let ends = heads.iter().skip(1).map(|next| next.start).chain([directory.start]);
        for (head, end) in heads.iter().zip(ends) {
            let bytes = piece(head.clone())?;
            // Only a table that has chunks goes on after its head.
            if head.end < end {
                for chunk in crate::seek::Head::decode(bytes)?.chunks {
                    piece(
                        head.end.saturating_add(chunk.bytes.start)..head.end.saturating_add(chunk.bytes.end),
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// Collects the tables of a shard. Each comes with whether it is that of a recording, and with its member's offset.
#[derive(Default)]
pub(super) struct TableWriter(Vec<(bool, u64, Table)>);

impl TableWriter {
    /// Adds the tables of a sample that begins at `start` in the shard.
    pub fn push(&mut self, sample: &DescribedSample, start: u64) {
        for member in &sample.members {
            let place = (member.extension != segments::EXTENSION, start + member.entry.offset);
            self.0.extend(member.table.clone().map(|table| (place.0, place.1, table)));
        }
    }

    /// Adds the tables and their directory, and returns where that is. A shard with no table has no directory.
    pub fn write(mut self, shard: &Summary, index: &mut Vec<u8>) -> Option<Range<u64>> {
        let mut put = |piece: &Vec<u8>| {
            let start = index.len() as u64;
            index.extend_from_slice(piece);
            index.extend(shard.checksum(start, piece));
            start..index.len() as u64
        };
        // The lists of segments lie together, because a column needs all of them.
        self.0.sort_by_key(|&(is_recording, ..)| is_recording);
        let place = |(_, member, table): &(bool, u64, Table)| {
            (*member, table.iter().map(&mut put).collect::<Vec<_>>())
        };
        let mut places: Vec<(u64, Vec<Range<u64>>)> = self.0.iter().map(place).collect();
        places.sort_unstable_by_key(|&(member, _)| member);
        let mut directory = Vec::new();
        for (member, pieces) in &places {
            directory.extend([*member, pieces[0].start].map(u64::to_le_bytes).concat());
            directory.extend(((pieces[0].end - pieces[0].start) as u32).to_le_bytes());
        }
        (!places.is_empty()).then(|| put(&directory))
    }
}
