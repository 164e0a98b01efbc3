//! Gives a decoding thread one row after another, as a view of checked bytes.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use loader_base::ring::{self, Ring, Slot};
use loader_base::stats::Meter;
use loader_base::{Error, Result, error};
use loader_format::Dtype;
use loader_format::checksum::Reuse;
use loader_format::sample::Layout;
use loader_format::seek::segments;
use smallvec::SmallVec;

use super::reader::{BatchRead, Reader};
use super::view::{self, Content, Member, Members, RowView};
use super::{FetchedBatch, MemberReads};
use crate::plan::{CHAT_MARK, Contents, ElementRun, MemberNames, PartContent, Read};

/// A read of this size goes into a slot of the ring, which takes it back at once. Buffers of the threads' own would
/// each stay that large.
pub(crate) const LARGE_ROW: u64 = 8 << 20;
/// The row that is this far ahead is brought into the CPU's cache.
const PREFETCH_DISTANCE: usize = 2;

/// One thread's buffers and counts.
pub struct RowReader {
    reader: Reader,
    /// Holds what a view borrows, and the member that a field is reading.
    row_room: Room,
    member_room: Room,
    layout: Layout,
    runs: RunBuffer,
    key: Vec<u8>,
    lengths: Vec<u32>,
}

struct Room {
    ring: Arc<Ring>,
    buffer: Vec<u8>,
}

/// The elements that a row of segments takes from its arrays.
#[derive(Default)]
struct RunBuffer {
    /// It only grows, so that it need not be cleared for each row.
    bytes: Vec<u8>,
    /// The place of an array's extension, its type, and where some of its elements are in `bytes`.
    pieces: Vec<(u16, Dtype, Range<usize>)>,
    end: usize,
}

/// Gives a field the bytes of a view's members, and reads those that are not in memory yet.
pub struct MemberLoader<'a> {
    reader: &'a mut Reader,
    room: &'a mut Room,
    batch: &'a FetchedBatch,
    key: &'a [u8],
    /// Why a member could not be read.
    failure: Option<Error>,
}

impl Room {
    /// Returns room for so many bytes. If that is a slot, it is kept in `large`.
    #[inline]
    fn take<'a>(&'a mut self, bytes: u64, large: &'a mut Option<Slot>) -> Result<&'a mut [u8]> {
        match bytes >= LARGE_ROW {
            true => Ok(large.insert(self.ring.take(bytes as usize)?).bytes_mut()),
            false => ring::scratch(&mut self.buffer, bytes as usize),
        }
    }
}

fn reads<'a>(
    batch: &'a FetchedBatch,
    numbers: Range<usize>,
    key: Option<&'a [u8]>,
) -> impl Iterator<Item = BatchRead<'a>> {
    numbers.map(move |number| BatchRead { batch, number, key })
}

impl RowReader {
    pub fn new(ring: Arc<Ring>, meter: Arc<Meter>) -> Self {
        let room = || Room { ring: ring.clone(), buffer: Vec::new() };
        let (layout, runs, key, lengths) = Default::default();
        Self { reader: Reader::new(meter), row_room: room(), member_room: room(), layout, runs, key, lengths }
    }

    /// Ends a task. Returns the time that went to storage, and the bytes that fields have read without a plan.
    pub fn report(&mut self) -> MemberReads {
        let unplanned = MemberReads::take();
        MemberReads { time: self.reader.report() + unplanned.time, ..unplanned }
    }

    /// Hands `take` a row once its bytes have come and their checksums are right.
    ///
    /// The outer error is one of reading, and names its own place. The inner one is about what the row holds.
    #[inline]
    pub fn with_row<T>(
        &mut self,
        batch: &FetchedBatch,
        row: usize,
        take: impl FnOnce(&RowView<'_>, &mut MemberLoader<'_>) -> Result<T>,
    ) -> Result<Result<T>> {
        let Self { reader, row_room, member_room, layout, runs, key, lengths } = self;
        let (plan, later) = (&*batch.plan, row + PREFETCH_DISTANCE);
        if later < plan.rows.len() {
            reads(batch, plan.reads_of(later..later + 1), None).for_each(BatchRead::prefetch);
        }
        let numbers = plan.reads_of(row..row + 1);
        if let Read::Failed(error) = &plan.reads[numbers.start] {
            return Err(error.clone());
        }
        let stored_bytes = plan.stored_bytes(row..row + 1);
        let hand_over = |reader: &mut Reader, key: &[u8], members: &[Member<'_>], segments: &[u32]| {
            let view = RowView { key, members, segments, stored_bytes };
            let mut loader = MemberLoader { reader, room: member_room, batch, key, failure: None };
            take(&view, &mut loader)
                .map_or_else(|error| loader.failure.map_or(Ok(Err(error)), Err), |value| Ok(Ok(value)))
        };
        match &plan.contents {
            Contents::Samples | Contents::Encoded => {
                let size = reads(batch, numbers.clone(), None)
                    .map(|read| reader.room_for(read))
                    .sum::<Result<u64>>()?;
                let mut large = None;
                let mut room = row_room.take(size, &mut large)?;
                let parts = reads(batch, numbers, None).map(|read| reader.checked(read, &mut room));
                let parts = parts.collect::<Result<SmallVec<[_; 2]>>>()?;
                let parts: SmallVec<[&[u8]; 2]> = parts.iter().map(AsRef::as_ref).collect();
                lengths.clear();
                let found = match plan.contents {
                    Contents::Encoded => view::decode(parts[0], lengths),
                    _ => layout.read(&parts).map(|sample| (sample.key(), view::members_of(sample))),
                };
                match found {
                    Ok((key, members)) => hand_over(reader, key, &members, lengths),
                    Err(error) => Ok(Err(error)),
                }
            }
            Contents::Members(names) => {
                let (mut line, mut text) = (Vec::new(), None);
                let (key, mut members) = (names.key(row), planned_members(names, row, numbers));
                let Some(parts) = names.parts.get(row) else { return hand_over(reader, key, &members, &[]) };
                if let Some(number) = parts.line {
                    line.resize(plan.reads[number].length() as usize, 0);
                    reader.copy(BatchRead { batch, number, key: Some(key) }, &mut line, Reuse::Soon)?;
                    text = segments::text_of(&line);
                    // A segment without a text must not get that of its whole recording.
                    members.retain(|member| {
                        !matches!(member.extension, b"json" | b"txt" | b"json.gz" | b"txt.gz")
                    });
                    members.push(Member { extension: b"json", content: Content::Bytes(&line) });
                }
                members.extend(
                    text.iter()
                        .map(|it| Member { extension: b"txt", content: Content::Bytes(it.as_bytes()) }),
                );
                members.extend(parts.members.iter().map(|(extension, content)| Member {
                    extension: extension.as_bytes(),
                    content: match content {
                        PartContent::Bytes(bytes) => Content::Bytes(bytes),
                        PartContent::Read(number) => Content::Planned(*number),
                    },
                }));
                hand_over(reader, key, &members, &[])
            }
            Contents::Segments(lists) => {
                let (number, segments, own_runs, chats) = lists.row(row);
                runs.read(reader, batch, numbers.start, own_runs)?;
                key.clear();
                write!(key, "{number}").expect("a vector grows as needed");
                let member = |(array, dtype, place): &(u16, Dtype, Range<usize>)| Member {
                    extension: lists.arrays[usize::from(*array)].as_bytes(),
                    content: Content::Elements(*dtype, &runs.bytes[place.clone()]),
                };
                let mut members: Members<'_> = runs.pieces.iter().map(member).collect();
                for chat in chats {
                    members.push(Member {
                        extension: CHAT_MARK,
                        content: Content::Bytes(chat.place.as_bytes()),
                    });
                    members.extend(chat.images.iter().map(|(extension, read)| Member {
                        extension: extension.as_bytes(),
                        content: Content::Planned(*read),
                    }));
                }
                hand_over(reader, key, &members, segments)
            }
        }
    }
}

/// Lists the members that a row's reads have found. One that a field reads now replaces one that another reads later.
#[inline]
fn planned_members(names: &MemberNames, row: usize, reads: Range<usize>) -> Members<'_> {
    let mut members = Members::new();
    for ((read, wanted), found) in reads.zip(&names.choice.wanted).zip(names.extensions(row)) {
        let Some(found) = found else { continue };
        let member =
            Member { extension: wanted.extensions[found].as_bytes(), content: Content::Planned(read) };
        match members.iter_mut().find(|other| other.extension == member.extension) {
            Some(other) if !wanted.is_deferred => *other = member,
            Some(_) => {}
            None => members.push(member),
        }
    }
    members
}

impl RunBuffer {
    /// Returns room for so many bytes after those that are in use.
    #[inline]
    fn room(&mut self, bytes: u64) -> Result<&mut [u8]> {
        let needed = self.end + bytes as usize;
        if self.bytes.len() < needed {
            let grown = self.bytes.try_reserve(needed - self.bytes.len());
            grown.map_err(|_| error!(Storage, "there is not enough memory for a row"))?;
            self.bytes.resize(needed, 0);
        }
        Ok(&mut self.bytes[self.end..needed])
    }

    /// Copies and checks the elements of a row's runs, whose reads begin with this one.
    fn read(
        &mut self,
        reader: &mut Reader,
        batch: &FetchedBatch,
        mut next_read: usize,
        runs: &[ElementRun],
    ) -> Result<()> {
        self.pieces.clear();
        self.end = 0;
        for ElementRun { array, member, elements, has_header, reads: count } in runs {
            let numbers = next_read..next_read + *count as usize;
            next_read = numbers.end;
            for (place, read) in reads(batch, numbers, Some(member.key())).enumerate() {
                let planned = &batch.plan.reads[read.number];
                let room = self.room(planned.range().map_or(0, |range| range.entry.length))?;
                let (header, copied) = if matches!(planned, Read::Part(..)) {
                    let copied = reader.copy_part(read, member, room)?;
                    (member.header_for_part(&room[copied.clone()])?, copied)
                } else {
                    reader.copy(read, room, Reuse::Soon).map_err(|error| member.at(error))?;
                    let header = member.header(room)?;
                    let at = |element: u64| (header.start + element * header.dtype.size() as u64) as usize;
                    (header, at(elements.start)..at(elements.end))
                };
                if !(*has_header && place == 0) {
                    self.pieces.push((*array, header.dtype, self.end + copied.start..self.end + copied.end));
                    self.end += copied.end;
                }
            }
        }
        Ok(())
    }
}

impl MemberLoader<'_> {
    #[inline]
    pub fn length(&self, member: Member<'_>) -> usize {
        match member.content {
            Content::Bytes(bytes) | Content::Elements(_, bytes) => bytes.len(),
            Content::Planned(number) => self.batch.plan.reads[number].length() as usize,
        }
    }

    /// Moves a member to `out`, which has its length. One that has not been read yet is checked there.
    #[inline]
    pub fn copy(&mut self, member: Member<'_>, out: &mut [u8]) -> Result<()> {
        match member.content {
            Content::Bytes(bytes) | Content::Elements(_, bytes) => out.copy_from_slice(bytes),
            Content::Planned(number) => {
                let read = BatchRead { batch: self.batch, number, key: Some(self.key) };
                self.reader
                    .copy(read, out, Reuse::Later)
                    .inspect_err(|error| self.failure = Some(error.clone()))?;
            }
        }
        Ok(())
    }

    /// Returns a member's bytes, for a field that needs several members at once.
    pub fn bytes<'a>(&mut self, member: Member<'a>) -> Result<std::borrow::Cow<'a, [u8]>> {
        match member.content {
            Content::Bytes(bytes) | Content::Elements(_, bytes) => Ok(bytes.into()),
            Content::Planned(_) => self.with_bytes(member, |bytes| Ok(bytes.to_vec().into())),
        }
    }

    /// Hands `take` a member, once it has come and its checksum is right.
    #[inline]
    pub(crate) fn with_bytes<T>(
        &mut self,
        member: Member<'_>,
        take: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let mut large = None;
        let bytes = match member.content {
            Content::Bytes(bytes) | Content::Elements(_, bytes) => bytes.into(),
            Content::Planned(number) => {
                let read = BatchRead { batch: self.batch, number, key: Some(self.key) };
                let room = self.reader.room_for(read).and_then(|size| self.room.take(size, &mut large));
                let bytes = room.and_then(|mut room| self.reader.checked(read, &mut room));
                bytes.inspect_err(|error| self.failure = Some(error.clone()))?
            }
        };
        take(&bytes)
    }
}
