//! A row as fields see it: its key, and borrowed members or parts of members.

use loader_base::{Result, error};
use loader_format::index::wire::{self, Input};
use loader_format::sample::Sample;
use loader_format::{Dtype, name};
use smallvec::SmallVec;

use super::MemberLoader;
use crate::plan::PART_MARK;
use crate::rows::Segment;

pub struct RowView<'a> {
    pub key: &'a [u8],
    /// A sample's members. A row of tokens has each array here once for every run of its elements, in their order.
    /// If its segments are chats, the images of each follow.
    pub members: &'a [Member<'a>],
    /// The lengths of the segments of a row of tokens. A whole sample has none.
    pub segments: &'a [u32],
    /// The bytes that the row takes in its shards.
    pub stored_bytes: u64,
}

/// Holds the members that a view borrows.
pub(super) type Members<'a> = SmallVec<[Member<'a>; 6]>;

#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// As it was written, in any letter case.
    pub extension: &'a [u8],
    pub(super) content: Content<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Content<'a> {
    Bytes(&'a [u8]),
    Elements(Dtype, &'a [u8]),
    /// The number of a read of the plan. It is made when a field asks for it, so that it can go straight to its slot.
    Planned(usize),
}

impl<'a> Member<'a> {
    pub(crate) fn elements(extension: &'a [u8], dtype: Dtype, bytes: &'a [u8]) -> Self {
        Self { extension, content: Content::Elements(dtype, bytes) }
    }
}

#[inline]
pub(super) fn members_of(sample: Sample<'_>) -> Members<'_> {
    sample.members().map(|it| Member { extension: it.extension, content: Content::Bytes(it.data) }).collect()
}

/// Returns a whole sample in the form of an [encoded](RowView::encode) row.
pub(super) fn encode_sample(key: &str, members: &[(String, Vec<u8>)]) -> Vec<u8> {
    let members = members.iter().flat_map(|(extension, bytes)| [extension.as_bytes(), b"", bytes]);
    let strings = [key.as_bytes(), b""].into_iter().chain(members);
    let mut out = Vec::with_capacity(strings.clone().map(|it| it.len() + size_of::<u64>()).sum());
    strings.for_each(|it| wire::put_string(&mut out, it));
    out
}

/// Returns the key and the members of a row that was [encoded](RowView::encode), and puts its lengths in `segments`.
pub(super) fn decode<'a>(bytes: &'a [u8], segments: &mut Vec<u32>) -> Result<(&'a [u8], Members<'a>)> {
    let mut input = Input(bytes);
    let mut next = || input.string().ok();
    let (key, lengths) =
        next().zip(next()).ok_or_else(|| error!(Internal, "a row was cut short; please report it"))?;
    segments.extend(lengths.as_chunks().0.iter().map(|&length| u32::from_ne_bytes(length)));
    let member = || {
        let (extension, code, bytes) = (next()?, next()?, next()?);
        let dtype = str::from_utf8(code).ok().and_then(Dtype::from_code);
        Some(Member {
            extension,
            content: dtype.map_or(Content::Bytes(bytes), |dtype| Content::Elements(dtype, bytes)),
        })
    };
    Ok((key, std::iter::from_fn(member).collect()))
}

impl<'a> RowView<'a> {
    /// Returns the member with this extension, which must be in lower case.
    #[inline]
    pub fn member(&self, extension: &str) -> Option<Member<'a>> {
        self.members.iter().find(|member| name::has_extension(member.extension, extension)).copied()
    }

    /// Returns the members that hold the planned parts of a field's recording, of which the first describes the others.
    pub fn parts(&self, field: &str) -> impl Iterator<Item = Member<'a>> {
        let is_its = move |member: &&Member<'_>| {
            member.extension.strip_prefix(PART_MARK.as_bytes()) == Some(field.as_bytes())
        };
        self.members.iter().filter(is_its).copied()
    }

    /// Returns the part of its sample that the row is, if the row was planned with parts.
    pub fn segment(&self) -> Option<Segment> {
        let Content::Bytes(described) = self.parts("").next()?.content else { return None };
        serde_json::from_slice(described).ok()
    }

    /// Returns the number of tokens in a row of tokens.
    #[inline]
    pub fn tokens(&self) -> usize {
        self.segments.iter().map(|&length| length as usize).sum()
    }

    /// Returns the runs of elements that the row has of an array, in order. A run may cover several segments.
    #[inline]
    pub fn array(&self, extension: &str) -> impl Iterator<Item = (Dtype, &'a [u8])> {
        self.members.iter().filter_map(move |member| match member.content {
            Content::Elements(dtype, elements) if member.extension == extension.as_bytes() => {
                Some((dtype, elements))
            }
            _ => None,
        })
    }

    /// Counts the tokens that get a label: all but the first of each segment, where the mask is not 0.
    pub fn labelled_tokens(&self, mask: Option<&str>) -> usize {
        let Some(mask) = mask.filter(|mask| self.array(mask).next().is_some()) else {
            return self.tokens() - self.segments.len();
        };
        let is_set = |element: &[u8]| element.iter().any(|&byte| byte != 0);
        let mut starts = self
            .segments
            .iter()
            .scan(0, |end, &length| Some(std::mem::replace(end, *end + length as usize)))
            .peekable();
        let (mut position, mut count) = (0, 0);
        for (dtype, elements) in self.array(mask) {
            let size = dtype.size();
            count += match size {
                1 => elements.iter().filter(|&&value| value != 0).count(),
                _ => elements.chunks_exact(size).filter(|element| is_set(element)).count(),
            };
            while let Some(start) = starts.next_if(|&start| start < position + elements.len() / size) {
                count -= usize::from(is_set(&elements[(start - position) * size..][..size]));
            }
            position += elements.len() / size;
        }
        count
    }

    /// Adds the row to `out` with all its bytes, for a worker process to decode.
    pub fn encode(&self, loader: &mut MemberLoader<'_>, out: &mut Vec<u8>) -> Result<()> {
        wire::put_string(out, self.key);
        wire::put_string(out, bytemuck::cast_slice(self.segments));
        for &member in self.members {
            wire::put_string(out, member.extension);
            let code = if let Content::Elements(dtype, _) = member.content { dtype.code() } else { "" };
            wire::put_string(out, code.as_bytes());
            loader.with_bytes(member, |bytes| {
                wire::put_string(out, bytes);
                Ok(())
            })?;
        }
        Ok(())
    }
}
