//! Works out the chats of every row from the indexes' columns, without reading any sample.

use std::collections::BTreeSet;
use std::ops::Range;

use loader_base::random::{Key, Purpose};
use loader_base::{Result, ensure, error, interrupt, parallel};
use loader_format::index::columns::LENGTH;
use loader_format::values::Value;

use super::balancing::{Load, balance};
use super::{Vision, image_number};
use crate::dataset::Dataset;
use crate::rows::tokens::packing::{GROUP_ROWS, JITTER_DIVISOR};
use crate::rows::tokens::{RowOptions, TooLong};

/// The columns of this many samples are held at once.
const SAMPLES_AT_ONCE: u64 = 1 << 20;

/// A chat as the indexes describe it.
#[derive(Clone, Copy)]
struct Chat {
    sample: u64,
    stored_tokens: u64,
    load: Load,
}

/// The chats of all rows, in a list of numbers that can be kept on disk.
///
/// The list has the chats row by row, then where each row ends among them, and then the `Totals`. A chat is its sample's
/// number in the upper half of a number, and the length of its stored tokens in the lower.
pub struct Layout(pub Vec<u64>);

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub rows: u64,
    pub tokens: u64,
    /// The chats that are longer than a row.
    pub long_chats: u64,
}

impl Layout {
    pub fn totals(&self) -> Totals {
        let &[rows, tokens, long_chats] = self.0.last_chunk().expect("the totals come last");
        Totals { rows, tokens, long_chats }
    }

    /// Returns the sample and the number of stored tokens of each chat in a row.
    pub fn row(&self, row: u64) -> impl Iterator<Item = (u64, u64)> {
        let ends = &self.0[self.0.len() - 3 - self.totals().rows as usize..];
        let start = row.checked_sub(1).map_or(0, |before| ends[before as usize]);
        self.0[start as usize..ends[row as usize] as usize]
            .iter()
            .map(|it| (it >> 32, it & u64::from(u32::MAX)))
    }
}

pub struct Packer<'a> {
    pub dataset: &'a Dataset,
    pub extension: &'a str,
    pub vision: &'a Vision,
    pub options: &'a RowOptions,
    pub too_long: TooLong,
}

impl Packer<'_> {
    /// Returns a built-in column of these samples. It has `None` where they lack the value.
    fn column(&self, member: &str, measure: &str, samples: &Range<u64>) -> Result<Vec<Option<u64>>> {
        if !self.dataset.members_with(measure).contains(member) {
            return Ok(samples.clone().map(|_| None).collect());
        }
        let values = self.dataset.column_of(&format!("{member}.{measure}"), &samples.clone().collect())?;
        Ok(values
            .iter()
            .map(|it| if let Value::Int(number) = it { Some(number as u64) } else { None })
            .collect())
    }

    fn chats(&self, samples: Range<u64>, images: &BTreeSet<&str>) -> Result<Vec<Chat>> {
        let extension = self.extension;
        let chat = |(sample, tokens): (u64, Option<u64>)| match tokens {
            Some(text @ 1..=0xffff_ffff) => {
                Ok(Chat { sample, stored_tokens: text, load: Load { text, image: 0 } })
            }
            _ => Err(error!(
                Data,
                "{}: its {extension} is missing or empty; leave such samples out with \
                 data.subset(data.column(\"{extension}.{LENGTH}\") > 0)",
                self.dataset.describe(sample, &Default::default())
            )),
        };
        let lengths = self.column(extension, LENGTH, &samples)?;
        let mut chats = samples.clone().zip(lengths).map(chat).collect::<Result<Vec<_>>>()?;
        for image in images {
            let (widths, heights) =
                (self.column(image, "width", &samples)?, self.column(image, "height", &samples)?);
            // An image that has no size is damaged, and makes its chat bad when that is read.
            for (chat, size) in chats.iter_mut().zip(widths.into_iter().zip(heights)) {
                if let (Some(width @ 1..), Some(height @ 1..)) = size {
                    chat.load.text = chat.load.text.saturating_sub(1);
                    chat.load.image += self.vision.sizing.tokens([width as u32, height as u32]);
                }
            }
        }
        Ok(chats)
    }

    /// Returns the tokens that a chat takes of a row, or `None` if it is left out.
    fn fitted(&self, chat: &Chat) -> Result<Option<Load>> {
        let (length, tokens) = (self.options.length, chat.load.total());
        match self.too_long {
            _ if tokens <= length => Ok(Some(chat.load)),
            TooLong::Drop => Ok(None),
            // Where it ends is known only when it is read, so it gets a row to itself.
            TooLong::Truncate => Ok(Some(Load { text: length, image: 0 })),
            TooLong::Split | TooLong::Raise => Err(error!(
                Usage,
                "{}: the chat has {tokens} tokens, {} of them for images, and a row holds {length}; give Packed a \
                 greater length, or too_long=\"drop\" or \"truncate\", or lower max_pixels",
                self.dataset.describe(chat.sample, &Default::default()),
                chat.load.image
            )),
        }
    }

    fn key(&self) -> Key {
        Key::new(self.options.regroup, 0, Purpose::Regroup)
    }

    fn rows_of(&self, group: &[Chat]) -> Vec<Vec<Chat>> {
        let loads: Vec<Load> = group.iter().map(|chat| chat.load).collect();
        let rank = |number: usize| {
            let tokens = loads[number].total();
            let jitter =
                || self.key().with(group[number].sample).generator().below(tokens / JITTER_DIVISOR + 1);
            tokens + if self.options.regroup == 0 { 0 } else { jitter() }
        };
        let mut rows = balance(&loads, self.options.length, rank);
        // The first rows have the longest chats.
        self.key().with(group[0].sample).generator().shuffle(&mut rows);
        rows.iter_mut().for_each(|row| row.sort_unstable());
        rows.iter().map(|row| row.iter().map(|&number| group[number]).collect()).collect()
    }

    /// Takes whole groups from the start of `waiting`. The last group of all may be half as large again as the others.
    fn take_groups(&self, waiting: &mut Vec<Chat>, is_first: bool, is_last: bool) -> Vec<Vec<Chat>> {
        let usual = GROUP_ROWS * self.options.length;
        let is_shifted = is_first && self.options.regroup != 0;
        let mut wanted = if is_shifted { usual / 2 + self.key().generator().below(usual) } else { usual };
        let mut left: u64 = waiting.iter().map(|chat| chat.load.total()).sum();
        let (mut groups, mut group, mut tokens) = (Vec::new(), Vec::new(), 0);
        for chat in waiting.drain(..) {
            (tokens, left) = (tokens + chat.load.total(), left - chat.load.total());
            group.push(chat);
            if tokens >= wanted && left >= usual / 2 {
                groups.push(std::mem::take(&mut group));
                (tokens, wanted) = (0, usual);
            }
        }
        if is_last && !group.is_empty() {
            groups.push(group);
        } else {
            *waiting = group;
        }
        groups
    }

    pub fn lay_out(&self) -> Result<Layout> {
        let (dataset, count) = (self.dataset, self.dataset.samples());
        ensure!(
            count <= u32::MAX.into(),
            Usage,
            "at most 2**32 chats can be packed together; blend several parts"
        );
        let mut images = dataset.all_extensions().ok_or_else(|| {
            error!(
                Data,
                "the chats have too many kinds of member to list; pack them again without those that have hundreds of images"
            )
        })?;
        images.retain(|it| image_number(it).is_some());
        let (mut numbers, mut ends, mut waiting) = (Vec::new(), Vec::new(), Vec::new());
        let mut totals = Totals::default();
        for start in (0..count).step_by(SAMPLES_AT_ONCE as usize) {
            let end = count.min(start + SAMPLES_AT_ONCE);
            for chat in self.chats(start..end, &images)? {
                totals.long_chats += u64::from(chat.load.total() > self.options.length);
                waiting.extend(self.fitted(&chat)?.map(|load| Chat { load, ..chat }));
            }
            let groups = self.take_groups(&mut waiting, start == 0, end == count);
            let lay_out = |group: &Vec<Chat>| interrupt::check().map(|()| self.rows_of(group));
            for row in parallel::map(&groups, parallel::read_threads(true), lay_out)?.iter().flatten() {
                totals.tokens += row.iter().map(|chat| chat.load.total()).sum::<u64>();
                numbers.extend(row.iter().map(|chat| chat.sample << 32 | chat.stored_tokens));
                ends.push(numbers.len() as u64);
            }
        }
        numbers.extend(&ends);
        numbers.extend([ends.len() as u64, totals.tokens, totals.long_chats]);
        Ok(Layout(numbers))
    }
}
