//! A pack whose every sample and shard is known before any is written.

use loader_base::progress::Progress;
use loader_base::{Result, ensure, error, parallel, text};
use loader_format::index::IndexedShard;

use super::formats::spool::Spool;
use super::input::Input;
use super::plan::Plan;
use super::streams::Streams;
use super::tasks::ShardTask;
use super::{Options, Packed, Share, copy};
use crate::write::destination::{Description, Destination};
use crate::write::shard::ShardFile;

pub struct PlannedPack {
    pub plan: Plan,
    /// The numbers of this run's shards, each with its index once it is finished.
    shards: Vec<(usize, Option<IndexedShard>)>,
}

impl PlannedPack {
    pub fn plan(input: Input, options: &Options, packed: &mut Packed) -> Result<Self> {
        let plan = Plan::new(input, options, packed)?;
        packed.classes = plan.labels.classes.as_ref().map(Vec::len);
        Ok(Self { plan, shards: Vec::new() })
    }

    /// Finds the shards that earlier runs have finished.
    pub fn resume(
        &mut self,
        destination: &Destination,
        options: &Options,
        packed: &mut Packed,
    ) -> Result<()> {
        let (count, is_finishing) = (self.plan.shards.len(), options.share == Share::Finish);
        let planned = |number: usize| self.plan.shards[number].samples.len() as u64;
        let shards = parallel::map(options.share.of(count), parallel::io_threads(), |number| {
            // A shard that lacks samples is written again, so that their faults are reported again.
            let may_keep = |kept: &IndexedShard| {
                kept.summary.samples == planned(number) || (is_finishing && options.skip_bad)
            };
            Ok((number, destination.finished(number, &options.columns)?.filter(may_keep)))
        })?;
        let lacks = |(number, kept): &(usize, Option<IndexedShard>)| {
            Some(planned(*number).saturating_sub(kept.as_ref()?.summary.samples))
        };
        if let skipped @ 1.. = shards.iter().filter_map(lacks).sum() {
            log::warn!("the parts skipped {}, which their own output lists", text::count(skipped, "sample"));
        }
        self.shards = shards;
        let missing = self.missing();
        packed.kept_shards = (self.shards.len() - missing.len()) as u64;
        if let (true, Some(first)) = (is_finishing, missing.first()) {
            return Err(error!(
                Data,
                "{} lacks {} of {count}, from number {first}; run the parts that failed, with the same options",
                destination.folder(),
                text::count(missing.len() as u64, "shard")
            ));
        }
        Ok(())
    }

    fn missing(&self) -> Vec<usize> {
        self.shards.iter().filter(|(_, kept)| kept.is_none()).map(|(number, _)| *number).collect()
    }

    /// Shards of one pile are written together, since their members are spooled together.
    fn pile_of(&self, shard: usize) -> usize {
        match &self.plan.pile_ends[..] {
            [] => shard,
            ends => ends.partition_point(|&end| end <= shard),
        }
    }

    /// Returns the first missing shard of each task. A plan with a spool has no tasks, since only this process can read
    /// it.
    pub fn tasks(&self) -> Vec<usize> {
        let mut shards = if self.plan.input.spool.is_some() { Vec::new() } else { self.missing() };
        shards.dedup_by_key(|shard| self.pile_of(*shard));
        shards
    }

    pub fn task(&self, first: usize, destination: &Destination, options: &Options) -> Result<ShardTask> {
        let later = &self.shards[self.shards.partition_point(|(number, _)| *number < first)..];
        let pile = later.iter().take_while(|(number, _)| self.pile_of(*number) == self.pile_of(first));
        let numbers: Vec<usize> =
            pile.filter(|(_, kept)| kept.is_none()).map(|(number, _)| *number).collect();
        ensure!(!numbers.is_empty() && self.plan.input.spool.is_none(), Usage, "there is no task {first}");
        Ok(ShardTask::new(&self.plan, &numbers, destination, options))
    }

    pub fn record(&mut self, number: usize, shard: IndexedShard) {
        if let Ok(position) = self.shards.binary_search_by_key(&number, |(ours, _)| *ours) {
            self.shards[position].1 = Some(shard);
        }
    }

    /// Writes the missing shards in this process.
    pub fn write(
        &mut self,
        destination: &Destination,
        options: &Options,
        packed: &mut Packed,
        progress: &dyn Progress,
    ) -> Result<()> {
        let missing = self.missing();
        progress.begin("packing", missing.iter().map(|&shard| self.plan.shards[shard].size).sum());
        let create = |number| ShardFile::create(destination.location(number), &options.columns, options.sync);
        let (mut written, scratch) = (Vec::new(), &Spool::beside(destination.folder()));
        if self.plan.pile_ends.is_empty() {
            written = copy::write(&self.plan, Some(&missing), &create, scratch, options, packed, progress)?;
        } else {
            let mut streams = Streams::default();
            for pile in missing.chunk_by(|&one, &next| self.pile_of(one) == self.pile_of(next)) {
                let mut plan = self.plan.extract(pile);
                streams.spool(&mut plan.input, scratch.another())?;
                let create = |shard: usize| create(pile[shard]);
                written.extend(copy::write(&plan, None, &create, scratch, options, packed, progress)?);
            }
        }
        missing.into_iter().zip(written).for_each(|(number, shard)| self.record(number, shard));
        Ok(())
    }

    /// Counts what a dry run would have written.
    pub fn count(&self, packed: &mut Packed) {
        packed.samples = self.plan.samples.len() as u64;
        packed.shards = self.plan.shards.len() as u64;
        packed.bytes = self.plan.shards.iter().map(|shard| shard.size).sum();
    }

    /// Counts what is written, and publishes it unless `destination` is `None`.
    pub fn finish(self, destination: Option<Destination>, packed: &mut Packed) -> Result<()> {
        let shards: Vec<IndexedShard> = self.shards.into_iter().filter_map(|(_, shard)| shard).collect();
        packed.shards = shards.len() as u64;
        packed.samples = shards.iter().map(|shard| shard.summary.samples).sum();
        packed.bytes = shards.iter().map(|shard| shard.summary.size).sum();
        let Some(destination) = destination else { return Ok(()) };
        packed.check_not_empty()?;
        let Plan { labels, input, .. } = self.plan;
        destination.publish(
            &shards,
            Description {
                classes: labels.classes,
                tokenizer: input.tokenizer,
                source_columns: input.source_columns,
                ..Description::default()
            },
        )
    }
}
