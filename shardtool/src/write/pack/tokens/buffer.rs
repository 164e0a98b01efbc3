//! Holds documents in a temporary file, and then writes them to shards in a random order.

use std::ops::Range;

use foldhash::HashMap;
use loader_base::{Result, parallel};
use loader_core::rows::tokens::MASK;
use loader_format::{Dtype, name, npy, tar};

use super::TokenRecipe;
use super::encoder::Document;
use crate::write::pack::copy::{Direct, LARGE, Sink, blocks};
use crate::write::pack::formats::spool::{Spool, Spooled};
use crate::write::pack::members::{copy_spooled, read_spooled};
use crate::write::pack::piles::{Output, ShuffleBuffer, Tally};
use crate::write::pack::plan;
use crate::write::shard::Block;

/// Documents are bundled into samples of about this many bytes, which makes the size of a tar's headers negligible.
const BUNDLE: u64 = 1_000_000;
/// Smaller shards get smaller bundles, so that they can still be evened out.
const FEWEST_BUNDLES_IN_A_SHARD: u64 = 4;
const TOKENS: &str = "tokens.npy";
const LENGTHS: &str = "lengths.npy";
const JSON: &str = "json";

/// A document in the spool: its tokens, and then whichever it has of its mask, its JSON, its key and its images.
#[derive(Clone, Copy)]
struct SpooledDocument {
    offset: u64,
    tokens: u64,
    json_size: u32,
    key_size: u32,
}

/// The extension and the place in the spool of each image, by the offset of its document.
type SpooledImages = HashMap<u64, Vec<(&'static str, Range<u64>)>>;

pub struct DocumentBuffer<'a> {
    recipe: &'a TokenRecipe,
    spool: Spool,
    entries: Vec<SpooledDocument>,
    images: SpooledImages,
    /// Where the latest document begins, if more of it is to come.
    open: Option<u64>,
}

impl<'a> DocumentBuffer<'a> {
    pub fn new(recipe: &'a TokenRecipe, spool: Spool) -> Self {
        Self { recipe, spool, entries: Vec::new(), images: HashMap::default(), open: None }
    }
}

impl ShuffleBuffer for DocumentBuffer<'_> {
    type Item = Document;

    fn add(&mut self, document: Document, key: &dyn Fn() -> String, tally: &mut Tally) -> Result<()> {
        if document.tokens.is_empty() {
            tally.empty_documents += 1;
            return Ok(());
        }
        let offset = self.open.take().unwrap_or(self.spool.size());
        self.spool.write_placed(&document.tokens, document.placement.as_slice())?;
        if document.continues {
            self.open = Some(offset);
            return Ok(());
        }
        let tokens = (self.spool.size() - offset) / self.recipe.dtype.size() as u64;
        let key = if self.recipe.has_own_samples() { name::escape(key().as_bytes()) } else { Vec::new() };
        for part in
            [&document.mask[..], document.json.as_bytes(), &key].into_iter().filter(|it| !it.is_empty())
        {
            self.spool.write(part)?;
        }
        for image in &document.images {
            let start = self.spool.size();
            self.spool.write_placed(&image.bytes, &image.placements)?;
            self.images.entry(offset).or_default().push((image.extension, start..self.spool.size()));
        }
        self.entries.push(SpooledDocument {
            offset,
            tokens,
            json_size: document.json.len() as u32,
            key_size: key.len() as u32,
        });
        tally.documents += 1;
        tally.tokens += tokens;
        Ok(())
    }

    fn size(&self) -> Option<u64> {
        self.open.is_none().then(|| self.spool.size() + size_of_val(&self.entries[..]) as u64)
    }

    fn write(mut self, output: &mut Output<'_>) -> Result<()> {
        let Some(file) = self.spool.finish()? else { return Ok(()) };
        if let Some(key) = output.shuffle_key() {
            key.generator().shuffle(&mut self.entries);
        }
        let samples = ShuffledDocuments {
            file,
            entries: self.entries,
            dtype: self.recipe.dtype,
            images: self.images,
            has_mask: self.recipe.has_mask(),
            separate: self.recipe.has_own_samples(),
            pile: output.pile,
            first_number: output.samples_so_far(),
        };
        samples.write(output)
    }
}

/// The documents in their final order.
struct ShuffledDocuments {
    file: Spooled,
    entries: Vec<SpooledDocument>,
    images: SpooledImages,
    dtype: Dtype,
    has_mask: bool,
    separate: bool,
    /// A bundle's key is made from `pile` and its number, which counts from `first_number`.
    pile: usize,
    first_number: u64,
}

struct TokenSample {
    number: u64,
    documents: Range<usize>,
    /// The bytes that it takes in a tar.
    length: u64,
}

/// A member: some bytes, and then stretches of the spool.
struct MemberParts {
    extension: String,
    head: Vec<u8>,
    spooled: Vec<Range<u64>>,
}

impl MemberParts {
    fn size(&self) -> u64 {
        self.head.len() as u64 + self.spooled.iter().map(|range| range.end - range.start).sum::<u64>()
    }
}

impl ShuffledDocuments {
    fn tokens_of(&self, entry: &SpooledDocument) -> Range<u64> {
        entry.offset..entry.offset + entry.tokens * self.dtype.size() as u64
    }

    fn mask_of(&self, entry: &SpooledDocument) -> Range<u64> {
        let start = self.tokens_of(entry).end;
        start..start + if self.has_mask { entry.tokens } else { 0 }
    }

    fn json_of(&self, entry: &SpooledDocument) -> Range<u64> {
        let start = self.mask_of(entry).end;
        start..start + u64::from(entry.json_size)
    }

    fn bundle_key(&self, number: u64) -> String {
        format!("{:06}-{number:09}", self.pile)
    }

    fn key(&self, sample: &TokenSample) -> Result<Vec<u8>> {
        if !self.separate {
            return Ok(self.bundle_key(sample.number).into());
        }
        let entry = &self.entries[sample.documents.start];
        let start = self.json_of(entry).end;
        read_spooled(&self.file, start..start + u64::from(entry.key_size))
    }

    fn members(&self, documents: Range<usize>) -> Vec<MemberParts> {
        let entries = &self.entries[documents];
        let tokens: u64 = entries.iter().map(|entry| entry.tokens).sum();
        let array =
            |extension: &str, dtype: Dtype, part: fn(&Self, &SpooledDocument) -> Range<u64>| MemberParts {
                extension: extension.into(),
                head: npy::encode(dtype.code(), &[tokens as usize], &[]),
                spooled: entries.iter().map(|entry| part(self, entry)).collect(),
            };
        let mut members = vec![array(TOKENS, self.dtype, Self::tokens_of)];
        if !self.separate {
            let dtype = if tokens <= u32::MAX.into() { Dtype::Uint32 } else { Dtype::Uint64 };
            let lengths =
                entries.iter().flat_map(|entry| entry.tokens.to_le_bytes().into_iter().take(dtype.size()));
            let head = npy::encode(dtype.code(), &[entries.len()], &lengths.collect::<Vec<u8>>());
            members.push(MemberParts { extension: LENGTHS.into(), head, spooled: Vec::new() });
        }
        if self.has_mask {
            members.push(array(MASK, Dtype::Uint8, Self::mask_of));
        }
        if entries[0].json_size > 0 {
            let spooled = vec![self.json_of(&entries[0])];
            members.push(MemberParts { extension: JSON.into(), head: Vec::new(), spooled });
        }
        for (number, (extension, place)) in
            self.images.get(&entries[0].offset).into_iter().flatten().enumerate()
        {
            let (extension, spooled) = (format!("{number}.{extension}"), vec![place.clone()]);
            members.push(MemberParts { extension, head: Vec::new(), spooled });
        }
        members
    }

    /// Groups the documents into samples.
    fn bundle(&self, shard_size: u64) -> Vec<TokenSample> {
        let limit = if self.separate { 0 } else { BUNDLE.min(shard_size / FEWEST_BUNDLES_IN_A_SHARD) };
        let size_of = |entry: &SpooledDocument| self.mask_of(entry).end - entry.offset;
        let mut samples = Vec::new();
        let mut start = 0;
        while let Some(first) = self.entries.get(start) {
            let mut size = size_of(first);
            let fits = |entry: &&SpooledDocument| {
                size += size_of(entry);
                size <= limit
            };
            let end = start + 1 + self.entries[start + 1..].iter().take_while(fits).count();
            let number = self.first_number + samples.len() as u64;
            let key_size =
                if self.separate { first.key_size as usize } else { self.bundle_key(number).len() };
            let length_of =
                |it: &MemberParts| tar::member_length(key_size + 1 + it.extension.len(), it.size());
            let length = self.members(start..end).iter().map(length_of).sum();
            samples.push(TokenSample { number, documents: start..end, length });
            start = end;
        }
        samples
    }

    fn copy(&self, sample: &TokenSample, sink: &mut impl Sink) -> Result<()> {
        let key = self.key(sample)?;
        for member in self.members(sample.documents.clone()) {
            sink.begin_member(&[&key[..], b".", member.extension.as_bytes()].concat(), member.size())?;
            sink.put(&member.head)?;
            for range in &member.spooled {
                copy_spooled(&self.file, range.clone(), sink)?;
            }
            sink.put(tar::padding(member.size()))?;
        }
        Ok(())
    }

    fn write(&self, output: &mut Output<'_>) -> Result<()> {
        let (shard_size, columns) = (output.settings.shard_size, &output.settings.columns);
        let samples = self.bundle(shard_size);
        for planned in plan::cut(&samples, |sample| sample.length, shard_size) {
            let Some(mut shard) = output.create(0).transpose()? else {
                output.count(&planned);
                continue;
            };
            let read = |range: Range<usize>| {
                let mut block = Block::default();
                for sample in samples[range.clone()].iter().filter(|sample| sample.length <= LARGE) {
                    self.copy(sample, &mut block)?;
                    block.end_sample(columns)?;
                }
                Ok((&samples[range.start], block))
            };
            let jobs = blocks(&samples, planned.samples, |sample| sample.length, usize::MAX);
            parallel::ordered(jobs, parallel::io_threads(), read, |(first, block)| {
                if first.length <= LARGE {
                    return shard.append(&block);
                }
                let mut direct = Direct::new(&mut shard, columns, &());
                self.copy(first, &mut direct)?;
                direct.end_sample()
            })?;
            output.add(shard.finish()?);
        }
        Ok(())
    }
}
