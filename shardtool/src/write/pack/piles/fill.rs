//! Fills a shuffle buffer with a pile's rows, and empties it into shards.

use loader_base::Result;
use loader_base::random::{Key, Purpose};
use loader_format::index::IndexedShard;

use super::Settings;
use super::read::Pile;
use super::store::{Receipt, Tally, Target};
use super::task::Worker;
use crate::write::pack::formats::pieces::{Content, SourceFile};
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::plan::PlannedShard;
use crate::write::shard::ShardFile;

/// A pile's size is only an estimate. Its buffer is emptied early once it holds this many times what it should.
const SLACK: u64 = 2;

/// Makes rows ready for a buffer, on many threads.
pub trait Converter: Sync {
    type Item: Send;
    type Buffer<'a>: Buffer<Item = Self::Item>
    where
        Self: 'a;

    /// The columns that it needs, or none if it needs all.
    fn columns(&self) -> Vec<String>;

    /// An error of the kind `Sample` makes the row [bad](super::bad_record).
    fn convert(&self, content: Content, file: &SourceFile) -> Result<Self::Item>;

    fn buffer(&self, spool: Spool) -> Self::Buffer<'_>;
}

pub trait Buffer {
    type Item;

    /// An error of the kind `Sample` makes the row bad.
    fn add(&mut self, item: Self::Item, key: &dyn Fn() -> String, tally: &mut Tally) -> Result<()>;

    /// What it takes on disk and in memory, or `None` while it holds only a part of a row.
    fn size(&self) -> Option<u64>;

    /// Shuffles what it holds into shards.
    fn write(self, output: &mut Output<'_>) -> Result<()>;
}

/// The shards of one pile.
pub struct Output<'a> {
    settings: &'a Settings,
    /// `None` in a dry run.
    target: Option<&'a Target>,
    pile: usize,
    receipt: Receipt,
}

impl<'a> Output<'a> {
    pub fn pile(&self) -> usize {
        self.pile
    }

    pub(crate) fn samples_so_far(&self) -> u64 {
        self.receipt.tally.samples
    }

    pub fn shard_size(&self) -> u64 {
        self.settings.shard_size
    }

    pub fn columns(&self) -> &'a [String] {
        &self.settings.columns
    }

    pub(crate) fn skips_bad(&self) -> bool {
        self.settings.skip_bad
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.target.is_none()
    }

    pub fn tally(&mut self) -> &mut Tally {
        &mut self.receipt.tally
    }

    /// The start of this buffer's draws, unless its order is to be kept.
    pub(crate) fn shuffle_key(&self) -> Option<Key> {
        let key = Key::new(self.settings.seed?, 0, Purpose::Pack);
        Some(key.with(self.pile as u64).with(self.samples_so_far()))
    }

    /// Begins the shard that comes `ahead` after the next to be [added](Self::add). A dry run has none.
    pub fn create(&self, ahead: usize) -> Option<Result<ShardFile>> {
        let location = self.target?.shard(self.pile, self.receipt.shards.len() + ahead);
        Some(ShardFile::create(location, &self.settings.columns, self.settings.sync))
    }

    pub fn add(&mut self, shard: IndexedShard) {
        self.count_shard(shard.summary.samples, shard.summary.size);
        self.receipt.shards.push(shard);
    }

    /// Counts a shard that a dry run would have written.
    pub fn count(&mut self, shard: &PlannedShard) {
        self.count_shard(shard.samples.len() as u64, shard.size);
    }

    fn count_shard(&mut self, samples: u64, bytes: u64) {
        let tally = self.tally();
        tally.shards += 1;
        tally.samples += samples;
        tally.bytes += bytes;
    }

    fn save_receipt(&self) -> Result<()> {
        self.target.map_or(Ok(()), |target| target.save_receipt(self.pile, &self.receipt, self.settings.sync))
    }
}

impl Worker<'_> {
    /// Writes a pile's shards, from where an earlier run stopped.
    pub(super) fn write_pile(&self, pile: &Pile<'_>, converter: &impl Converter) -> Result<Receipt> {
        let Self { settings, target, .. } = *self;
        let receipt = target.map(|it| it.receipt(pile.number, settings)).transpose()?.unwrap_or_default();
        if receipt.is_done {
            return Ok(receipt);
        }
        let done = receipt.chunks;
        let mut output = Output { settings, target, pile: pile.number, receipt };
        let mut buffer = converter.buffer(self.scratch.another());
        let convert = |content, file: &SourceFile| converter.convert(content, file);
        self.read(pile, &converter.columns(), done, convert, |rows| {
            for (origin, item) in rows {
                if let Err(error) = item.and_then(|item| buffer.add(item, &|| origin.key(), output.tally())) {
                    output.tally().skip(&origin.judge(error, settings.skip_bad)?);
                }
            }
            output.receipt.chunks += 1;
            if buffer.size().is_some_and(|size| size >= settings.buffer_size.saturating_mul(SLACK)) {
                std::mem::replace(&mut buffer, converter.buffer(self.scratch.another()))
                    .write(&mut output)?;
                output.save_receipt()?;
            }
            Ok(())
        })?;
        buffer.write(&mut output)?;
        output.receipt.is_done = true;
        output.save_receipt()?;
        Ok(output.receipt)
    }
}
