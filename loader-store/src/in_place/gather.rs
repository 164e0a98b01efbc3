//! Turns the parts of a read of the tar into requests to its files, and the replies into those parts.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use loader_base::Result;
use loader_base::pool::Pool;
use loader_format::in_place::{Page, Part};

use crate::Parts;

/// Within one part, a gap of up to this size is fetched and held with the bytes around it.
const MAX_HELD_GAP: u64 = 4 << 10;
/// A request reads through a gap of up to this size.
const MAX_GAP: u64 = 64 << 10;

/// A range of a file that one part needs.
struct Stretch {
    part: usize,
    file: u32,
    range: Range<u64>,
}

/// Says where each range of one part of a read comes from.
type Pieces<'a> = Vec<(Range<usize>, Part<'a>)>;

pub struct Gathering<'a> {
    parts: Vec<Pieces<'a>>,
    /// These are in the order of their files and places.
    stretches: Vec<Stretch>,
}

impl<'a> Gathering<'a> {
    pub fn new(pages: &'a [Arc<Page>], parts: &[Range<u64>]) -> Self {
        let pieces = |part| pages.iter().flat_map(|page| page.parts(part)).collect::<Vec<_>>();
        let parts: Vec<_> = parts.iter().map(pieces).collect();
        let mut stretches = Vec::new();
        for (part, pieces) in parts.iter().enumerate() {
            stretches.extend(pieces.iter().filter_map(|(_, piece)| match piece {
                Part::Stored(file, reference) => {
                    Some(Stretch { part, file: *file, range: reference.stored() })
                }
                _ => None,
            }));
        }
        stretches.sort_unstable_by_key(|it| (it.part, it.file, it.range.start));
        stretches.dedup_by(|next, last| {
            let is_near = (next.part, next.file) == (last.part, last.file)
                && next.range.start <= last.range.end + MAX_HELD_GAP;
            if is_near {
                last.range.end = last.range.end.max(next.range.end);
            }
            is_near
        });
        stretches.sort_unstable_by_key(|it| (it.file, it.range.start, it.range.end));
        Self { parts, stretches }
    }

    /// Returns the file and the ranges of each request.
    pub fn requests(&self) -> impl Iterator<Item = (u32, Parts)> {
        // Values that a dictionary repeats may lie inside another part's range, and a request's ends must rise.
        let follows = |one: &Stretch, next: &Stretch| {
            one.file == next.file
                && one.range.end <= next.range.end
                && next.range.start <= one.range.end + MAX_GAP
        };
        self.stretches
            .chunk_by(follows)
            .map(|run| (run[0].file, run.iter().map(|it| it.range.clone()).collect()))
    }

    /// Makes the parts from the replies to all requests. Each reply is freed once its part has been made.
    pub fn finish(self, replies: Vec<Bytes>, pool: &Pool) -> Result<Vec<Bytes>> {
        let mut held: Vec<Vec<(Stretch, Bytes)>> = self.parts.iter().map(|_| Vec::new()).collect();
        for (stretch, bytes) in self.stretches.into_iter().zip(replies) {
            held[stretch.part].push((stretch, bytes));
        }
        let make = |(pieces, held): (Pieces<'_>, Vec<(Stretch, Bytes)>)| {
            let mut out = pool.take(pieces.last().map_or(0, |(place, _)| place.end) as u64)?;
            for (place, piece) in pieces {
                let Part::Stored(file, reference) = piece else {
                    piece.write(&mut out[place]);
                    continue;
                };
                let Range { start, end } = reference.stored();
                let found = held.partition_point(|(it, _)| (it.file, it.range.start) <= (file, start)) - 1;
                let (Stretch { range, .. }, bytes) = &held[found];
                let stored = &bytes[(start - range.start) as usize..(end - range.start) as usize];
                reference.decode(stored, &mut out[place]);
            }
            Ok(out.into())
        };
        self.parts.into_iter().zip(held).map(make).collect()
    }
}
