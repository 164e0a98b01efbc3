//! Makes the row that a vision-language model sees from stored chats, which have one placeholder for each image.
//!
//! The result is an ordinary view of a row of tokens, so the fields of tokens need not know about images.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;

use loader_base::{Error, Result, ensure, error, text};
use loader_format::Dtype;
use loader_format::measure::{Ends, Medium};

use crate::fetch::{Member, MemberLoader, RowView};
use crate::plan::CHAT_MARK;
use crate::rows::tokens::MASK;
use crate::rows::vision::Vision;
use crate::rows::{Data, RowShape};

/// What decoding must know of rows that have images.
pub struct ChatFormat {
    vision: Vision,
    length: usize,
    extension: String,
}

/// An image, and the tokens of its row that stand for it.
pub struct RowImage<'a> {
    pub data: &'a [u8],
    /// The upright width and height by which its tokens were counted.
    pub size: [u32; 2],
    /// The columns and rows of its tokens.
    pub grid: [u32; 2],
    pub tokens: Range<usize>,
    extension: &'a [u8],
    /// The place of its chat among those of the row.
    chat: usize,
}

/// The images of a row, in order.
#[derive(Default)]
pub struct RowImages<'a> {
    pub all: Vec<RowImage<'a>>,
    /// The chat whose image a codec could not decode.
    blamed: Cell<Option<usize>>,
}

impl<'a> RowImages<'a> {
    pub(super) fn has_fault(&self) -> bool {
        self.blamed.get().is_some()
    }

    /// Decodes each image. An error here costs only that image's chat, if bad samples are skipped.
    pub fn decode_each(&self, mut decode: impl FnMut(&RowImage<'a>) -> Result<()>) -> Result<()> {
        self.all.iter().try_for_each(|image| {
            decode(image).map_err(|error| {
                self.blamed.set(Some(image.chat));
                error.at(text::name(image.extension))
            })
        })
    }
}

struct StoredImage<'a> {
    extension: &'a [u8],
    data: Cow<'a, [u8]>,
    size: [u32; 2],
}

struct Chat<'a> {
    /// Names its sample in messages. Rows of plain text have no such name.
    place: Option<String>,
    /// Its part of the row's stored tokens.
    stored: Range<usize>,
    images: Vec<StoredImage<'a>>,
}

/// One array of a row, in one type.
struct Array<'a> {
    extension: &'a [u8],
    dtype: Dtype,
    stored: Vec<u8>,
}

/// A stretch of the row that the model sees.
enum Piece {
    /// These stored tokens, as they are.
    Text(Range<usize>),
    /// The stored token at this place, so many times.
    Image(usize, usize),
}

impl Chat<'_> {
    fn at(&self, error: Error) -> Error {
        self.place.iter().fold(error, Error::at)
    }
}

impl<'a> StoredImage<'a> {
    fn load(member: Member<'a>, loader: &mut MemberLoader<'_>) -> Result<Self> {
        let data = loader.bytes(member)?;
        let measures = Medium::Image.describe(Ends::of(&data)).0;
        let (Some(width @ 1..), Some(height @ 1..)) = (measures.width, measures.height) else {
            return Err(error!(
                Sample,
                "{} is damaged or no image; replace it",
                text::name(member.extension)
            ));
        };
        Ok(Self { extension: member.extension, data, size: [width as u32, height as u32] })
    }
}

impl<'a> Array<'a> {
    /// Joins the runs of one array. Those of different types become int64.
    fn joined(view: &RowView<'a>, extension: &'a str) -> Result<Self> {
        let mut types = view.array(extension).map(|(dtype, _)| dtype);
        let dtype = types.next().filter(|&first| types.all(|it| it == first)).unwrap_or(Dtype::Int64);
        Ok(Self { extension: extension.as_bytes(), dtype, stored: converted(view, extension, dtype)? })
    }

    /// Returns the elements for these pieces. The tokens of an image are never learnt, whatever the mask says.
    fn expanded(&self, pieces: &[Piece]) -> Vec<u8> {
        let (mut out, size) = (Vec::new(), self.dtype.size());
        for piece in pieces {
            match *piece {
                Piece::Text(Range { start, end }) => out.extend(&self.stored[start * size..end * size]),
                Piece::Image(_, count) if self.extension == MASK.as_bytes() => {
                    out.resize(out.len() + count * size, 0)
                }
                Piece::Image(at, count) => out.extend(self.stored[at * size..][..size].repeat(count)),
            }
        }
        out
    }
}

fn converted(view: &RowView<'_>, extension: &str, dtype: Dtype) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    for (stored, elements) in view.array(extension) {
        let start = out.len();
        out.resize(start + elements.len() / stored.size() * dtype.size(), 0);
        stored.convert(elements, dtype, &mut out[start..])?;
    }
    Ok(out)
}

impl ChatFormat {
    /// Returns the format of the data's rows, if any of them have images.
    pub fn of(data: &Data) -> Option<Self> {
        let RowShape::Tokens { length, extension, .. } = data.shape() else { return None };
        Some(Self {
            vision: Vision::clone(&*data.vision()?),
            length: *length as usize,
            extension: extension.clone(),
        })
    }

    /// Returns the extension of the tokens, which are always read, because they say where the images are.
    pub fn extension(&self) -> &str {
        &self.extension
    }

    /// Loads a chat's images, and checks them against its placeholders.
    fn load_images<'a>(
        &self,
        ids: &[u32],
        members: &[Member<'a>],
        loader: &mut MemberLoader<'_>,
    ) -> Result<Vec<StoredImage<'a>>> {
        let token = self.vision.image_token;
        let placeholders = ids.iter().filter(|&&id| id == token).count();
        let may_be_truncated = ids.len() == self.length;
        ensure!(
            placeholders == members.len() || (may_be_truncated && placeholders < members.len()),
            Sample,
            "it has {}, but {} with the model's id {token}; store one placeholder for each image, and pack the chats \
             with this model's tokenizer",
            text::count(members.len() as u64, "image"),
            text::count(placeholders as u64, "placeholder")
        );
        members.iter().map(|&member| StoredImage::load(member, loader)).collect()
    }

    /// Returns the pieces of the row, the length of each chat, and the images. A chat that is alone in its row is
    /// truncated if it must be, and then ends before an image that does not fit.
    fn lay_out<'a>(
        &self,
        chats: &'a [Chat<'_>],
        ids: &[u32],
    ) -> Result<(Vec<Piece>, Vec<u32>, RowImages<'a>)> {
        let (mut pieces, mut lengths, mut images, mut end) =
            (Vec::new(), Vec::new(), RowImages::default(), 0);
        for (number, chat) in chats.iter().enumerate() {
            let (first, mut next) = (end, chat.stored.start);
            let placeholders = chat.stored.clone().filter(|&at| ids[at] == self.vision.image_token);
            let mut is_whole = true;
            for (at, image) in placeholders.zip(chat.images.iter().map(Some)).chain([(chat.stored.end, None)])
            {
                let text = (at - next).min(self.length - end);
                pieces.push(Piece::Text(next..next + text));
                end += text;
                let tokens = image.map_or(0, |image| self.vision.sizing.tokens(image.size) as usize);
                is_whole = text == at - next && tokens <= self.length - end;
                let Some(StoredImage { extension, data, size }) = image.filter(|_| is_whole) else { break };
                pieces.push(Piece::Image(at, tokens));
                let grid = self.vision.sizing.grid(*size);
                images.all.push(RowImage {
                    data,
                    size: *size,
                    grid,
                    tokens: end..end + tokens,
                    extension,
                    chat: number,
                });
                (end, next) = (end + tokens, at + 1);
            }
            if !is_whole && chats.len() > 1 {
                let advice = "run `shardtool index --overwrite`";
                return Err(
                    chat.at(error!(Data, "its images do not have the sizes that the index lists; {advice}"))
                );
            }
            if end == first {
                return Err(
                    chat.at(error!(Sample, "its first image alone is longer than a row; lower max_pixels"))
                );
            }
            lengths.push((end - first) as u32);
        }
        Ok((pieces, lengths, images))
    }

    /// Hands `decode` the row that the model sees. Returns what that gave, and the fault of each chat that was left out.
    ///
    /// `skips` says whether a fault may be passed over. The fault of the last remaining chat is an error all the same.
    pub fn with_row<T>(
        &self,
        view: &RowView<'_>,
        loader: &mut MemberLoader<'_>,
        skips: &dyn Fn(&Error) -> bool,
        mut decode: impl FnMut(&RowView<'_>, &RowImages<'_>, &mut MemberLoader<'_>) -> Result<T>,
    ) -> Result<(T, Vec<Error>)> {
        let ids: Vec<u32> = bytemuck::pod_collect_to_vec(&converted(view, &self.extension, Dtype::Uint32)?);
        let mut by_chat = view.members.split(|member| member.extension == CHAT_MARK);
        let of_arrays = by_chat.next().unwrap_or_default();
        let mut names: Vec<&str> =
            of_arrays.iter().filter_map(|it| str::from_utf8(it.extension).ok()).collect();
        names.dedup();
        let arrays = names.into_iter().map(|name| Array::joined(view, name)).collect::<Result<Vec<_>>>()?;

        let mut marks = view.members.iter().filter(|member| member.extension == CHAT_MARK);
        let (mut chats, mut faults, mut start) = (Vec::new(), Vec::new(), 0);
        for &length in view.segments {
            let place = marks.next().map(|&mark| loader.bytes(mark)).transpose()?;
            let place = place.map(|it| String::from_utf8_lossy(&it).into_owned());
            let chat = Chat { place, stored: start..start + length as usize, images: Vec::new() };
            start = chat.stored.end;
            match self.load_images(&ids[chat.stored.clone()], by_chat.next().unwrap_or_default(), loader) {
                Ok(images) => chats.push(Chat { images, ..chat }),
                Err(error) if skips(&error) => faults.push(chat.at(error)),
                Err(error) => return Err(chat.at(error)),
            }
        }
        while !chats.is_empty() {
            let (pieces, segments, images) = self.lay_out(&chats, &ids)?;
            let expanded: Vec<_> = arrays.iter().map(|array| array.expanded(&pieces)).collect();
            let members = arrays
                .iter()
                .zip(&expanded)
                .map(|(it, bytes)| Member::elements(it.extension, it.dtype, bytes));
            let members: Vec<_> = members.collect();
            let outcome =
                decode(&RowView { members: &members, segments: &segments, ..*view }, &images, loader);
            match (outcome, images.blamed.get()) {
                (Ok(value), _) => return Ok((value, faults)),
                (Err(error), Some(chat)) if skips(&error) => faults.push(chats.remove(chat).at(error)),
                (Err(error), Some(chat)) => return Err(chats[chat].at(error)),
                (Err(error), None) => return Err(error),
            }
        }
        Err(faults.swap_remove(0))
    }
}
