//! Fills a shuffle buffer with a pile's rows, and empties it into shards.

use loader_base::Result;
use loader_base::random::{Key, Purpose};
use loader_format::index::IndexedShard;

use super::Settings;
use super::read::{Convert, Pile};
use super::store::{Receipt, Tally, Target};
use super::task::Worker;
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::plan::PlannedShard;
use crate::write::shard::ShardFile;

/// A pile's size is only an estimate. Its buffer is emptied early once it holds this many times what it should.
const SLACK: u64 = 2;

/// Holds converted rows until they are shuffled and written.
pub trait ShuffleBuffer {
    type Item: Send;

    /// Adds an item to the buffer. An error of the kind `Sample` makes the row bad.
    fn add(&mut self, item: Self::Item, key: &dyn Fn() -> String, tally: &mut Tally) -> Result<()>;

    /// Returns the bytes used on disk and in memory, or `None` while the buffer holds only a part of a row.
    fn size(&self) -> Option<u64>;

    /// Shuffles what it holds into shards.
    fn write(self, output: &mut Output<'_>) -> Result<()>;
}

/// The shards of one pile.
pub struct Output<'a> {
    pub settings: &'a Settings,
    /// Where the shards go, or `None` in a dry run.
    pub(super) target: Option<&'a Target>,
    pub pile: usize,
    receipt: Receipt,
}

impl Output<'_> {
    pub(crate) fn samples_so_far(&self) -> u64 {
        self.receipt.tally.samples
    }

    pub fn tally(&mut self) -> &mut Tally {
        &mut self.receipt.tally
    }

    /// Returns the random key that shuffles this buffer, or `None` if the order is to be kept.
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
    ///
    /// `convert` runs on many threads, and needs only `columns`, or all columns if that is empty.
    pub(super) fn write_pile<B: ShuffleBuffer>(
        &self,
        pile: &Pile<'_>,
        columns: &[String],
        convert: Convert<'_, B::Item>,
        new_buffer: &dyn Fn(Spool) -> B,
    ) -> Result<Receipt> {
        let Self { settings, target, .. } = *self;
        let receipt = target.map(|it| it.receipt(pile.number, settings)).transpose()?.unwrap_or_default();
        if receipt.is_done {
            return Ok(receipt);
        }
        let done = receipt.chunks;
        let mut output = Output { settings, target, pile: pile.number, receipt };
        let mut buffer = new_buffer(self.scratch.another());
        self.read(pile, columns, done, convert, |rows| {
            for (origin, item) in rows {
                if let Err(error) = item.and_then(|item| buffer.add(item, &|| origin.key(), output.tally())) {
                    output.tally().skip(&origin.skip_or_fail(error, settings.skip_bad)?);
                }
            }
            output.receipt.chunks += 1;
            if buffer.size().is_some_and(|size| size >= settings.buffer_size.saturating_mul(SLACK)) {
                std::mem::replace(&mut buffer, new_buffer(self.scratch.another())).write(&mut output)?;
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
