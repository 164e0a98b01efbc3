//! Packs rows that need not fit in memory or on the temporary disk.
//!
//! The files are cut into pieces, and the pieces are dealt at random into piles of about the shuffle buffer's size.
//! Each pile is then read, shuffled and written by itself, by any process, and leaves a receipt beside its shards. The
//! manifest is made from the receipts. All of this follows from the files' sizes and the seed, so the bytes do not
//! depend on threads, machines or interruptions.
//!
//! Rows that become samples must agree on their members' names and types, so every pile is surveyed first. Tokens
//! need no survey, and are read once.

mod fill;
mod read;
mod rows;
mod store;
mod task;

use loader_base::progress::Progress;
use loader_base::random::{Key, Purpose};
use loader_base::{Result, ensure, error, parallel, process, text};
use loader_format::{Digest, Digester};
use loader_store::{Location, Locator};
use serde::{Deserialize, Serialize};

pub use self::fill::{Output, ShuffleBuffer};
use self::read::Pile;
pub(crate) use self::read::bad_record;
use self::rows::RowRecipe;
pub(crate) use self::store::Receipt;
pub use self::store::Tally;
use self::store::Target;
pub(crate) use self::task::PileTask;
use self::task::Worker;
use super::formats::pieces::{Piece, Sources, join_adjacent};
use super::formats::record::Schema;
use super::formats::record::survey::PassingSurvey;
use super::formats::spool::Spool;
use super::input::Input;
use super::labels::classes::{self, ClassOptions};
use super::tokens::TokenRecipe;
use super::{Options, Packed, Share, plan};
use crate::write::destination::{Description, Destination};
use crate::write::folder::size_of_ours;

/// The settings with which every pile is written.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub shard_size: u64,
    buffer_size: u64,
    seed: Option<u64>,
    pub columns: Vec<String>,
    skip_bad: bool,
    sync: bool,
}

/// What is done with the rows.
#[derive(Clone, Serialize, Deserialize)]
enum Recipe {
    Tokens(TokenRecipe),
    Survey { label_column: Option<String>, classes: ClassOptions },
    Rows(Box<RowRecipe>),
}

pub struct PiledPack {
    root: Location,
    folder: Location,
    /// Finds the files that rows name, with the caller's storage options.
    locator: Locator,
    sources: Sources,
    piles: Vec<Vec<Piece>>,
    settings: Settings,
    recipe: Recipe,
    /// Where the shards go, or `None` in a dry run.
    target: Option<Target>,
    /// The numbers of this run's piles, each with its receipt once it is finished.
    ours: Vec<(usize, Option<Receipt>)>,
}

fn deal(sources: &mut Sources, options: &Options) -> Vec<Vec<Piece>> {
    let mut pieces: Vec<(usize, Piece)> =
        std::mem::take(&mut sources.pieces).into_iter().enumerate().collect();
    if let Some(seed) = options.seed {
        Key::new(seed, 0, Purpose::Pack).generator().shuffle(&mut pieces);
    }
    let pile = |share: plan::PlannedShard| {
        let mut ours = pieces[share.samples].to_vec();
        ours.sort_unstable_by_key(|(position, _)| *position);
        let mut ours: Vec<Piece> = ours.into_iter().map(|(_, piece)| piece).collect();
        join_adjacent(&mut ours, &sources.files);
        ours
    };
    let shares = plan::cut(&pieces, |(_, piece)| piece.size.max(1), options.buffer_size());
    let largest = pieces.iter().map(|(_, piece)| piece).max_by_key(|piece| piece.size);
    if let Some(piece) = largest.filter(|piece| piece.size > options.buffer_size()) {
        options.warn_of_weak_shuffle(&sources.files[piece.file].location);
    }
    shares.into_iter().map(pile).collect()
}

impl PiledPack {
    pub fn plan(
        input: Input,
        mut sources: Sources,
        folder: &Location,
        locator: &mut Locator,
        options: &Options,
        packed: &mut Packed,
    ) -> Result<Self> {
        let recipe = if input.has_tokens {
            let (recipe, report) = TokenRecipe::new(&mut sources, options, locator, &Spool::beside(folder))?;
            packed.tokens = Some(report);
            Recipe::Tokens(recipe)
        } else {
            Recipe::Survey {
                label_column: options.table.label_column.clone(),
                classes: options.classes.clone(),
            }
        };
        let settings = Settings {
            shard_size: options.shard_size,
            buffer_size: options.buffer_size(),
            seed: options.seed,
            columns: options.columns.clone(),
            skip_bad: options.skip_bad,
            sync: options.sync,
        };
        let piles = deal(&mut sources, options);
        let ours = options.share.of(piles.len()).map(|pile| (pile, None)).collect();
        let (root, folder) = (input.root, folder.clone());
        Ok(Self {
            root,
            folder,
            locator: locator.clone(),
            sources,
            piles,
            settings,
            recipe,
            target: None,
            ours,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.piles.is_empty()
    }

    /// Changes whenever the shards would. `skip_bad` is not part of it, so that a run which stopped at a bad record can
    /// go on with that.
    pub fn digest(&self, options: &Options) -> Digest {
        let mut digester = Digester::default();
        self.sources.add_to(&mut digester);
        let settings = Settings { skip_bad: false, sync: false, ..self.settings.clone() };
        let Options { arrays, include, exclude, require, table, .. } = options;
        let choices = (arrays, include, exclude, require, &table.text_column);
        digester.bytes(serde_json::json!((settings, &self.recipe, choices)).to_string());
        digester.finish()
    }

    /// Finds the piles that earlier runs have finished.
    pub fn resume(&mut self, destination: &Destination, share: Share, packed: &mut Packed) -> Result<()> {
        let target = Target::new(destination, self.piles.len() == 1);
        // The parts' own flags decided what they skipped.
        let settings =
            Settings { skip_bad: self.settings.skip_bad || share == Share::Finish, ..self.settings.clone() };
        let receipts =
            parallel::map(&self.ours, parallel::io_threads(), |(pile, _)| target.receipt(*pile, &settings))?;
        for ((_, ours), receipt) in self.ours.iter_mut().zip(receipts) {
            packed.kept_shards += receipt.tally.shards;
            *ours = Some(receipt).filter(|receipt| receipt.is_done);
        }
        self.target = Some(target);
        if let (Share::Finish, missing @ [first, ..]) = (share, &self.missing()[..]) {
            return Err(error!(
                Data,
                "{} lacks the shards of {} of {}, from number {first}; run the parts that failed, with the same options",
                self.folder,
                text::count(missing.len() as u64, "pile"),
                self.piles.len()
            ));
        }
        Ok(())
    }

    pub fn missing(&self) -> Vec<usize> {
        self.ours.iter().filter(|(_, receipt)| receipt.is_none()).map(|(pile, _)| *pile).collect()
    }

    /// Returns the piles that are still to be surveyed.
    pub(crate) fn unsurveyed(&self) -> Result<Vec<usize>> {
        let (Recipe::Survey { .. }, Some(target)) = (&self.recipe, &self.target) else {
            return Ok(Vec::new());
        };
        let found =
            parallel::map(0..self.piles.len(), parallel::io_threads(), |pile| target.has_survey(pile))?;
        Ok((0..self.piles.len()).filter(|&pile| !found[pile]).collect())
    }

    fn pile(&self, number: usize) -> Pile<'_> {
        Pile { number, files: &self.sources.files, pieces: &self.piles[number] }
    }

    fn worker<'a>(&'a self, progress: &'a dyn Progress) -> Worker<'a> {
        Worker {
            settings: &self.settings,
            target: self.target.as_ref(),
            scratch: Spool::beside(&self.folder),
            threads: process::cores(),
            progress,
        }
    }

    fn size_of(&self, piles: impl IntoIterator<Item = usize>) -> u64 {
        let pieces = piles.into_iter().flat_map(|pile| &self.piles[pile]);
        pieces.map(|piece| piece.size).fold(0, u64::saturating_add)
    }

    /// Returns the task that surveys a pile or, once the rows are [settled](Self::settle), writes its shards.
    pub fn task(&self, number: usize) -> Result<PileTask> {
        let target = self.target.as_ref().ok_or_else(|| error!(Usage, "a dry run writes nothing"))?;
        ensure!(number < self.piles.len(), Usage, "there is no pile {number}");
        Ok(PileTask::new(&self.pile(number), &self.settings, &self.recipe, target))
    }

    /// Surveys the piles that no other process has surveyed, and names the rows' members.
    pub fn settle(&mut self, options: &Options, packed: &mut Packed, progress: &dyn Progress) -> Result<()> {
        let Recipe::Survey { label_column, classes } = &self.recipe else { return Ok(()) };
        let count = self.piles.len();
        progress.begin("reading", self.size_of(0..count));
        let worker = self.worker(progress);
        let survey = |pile| worker.survey(&self.pile(pile), label_column.as_deref(), classes);
        // Parts that run together each begin with their own piles, and then find the others' done.
        let first = options.share.of(count).start;
        if self.target.is_some() && first > 0 {
            (first..count).try_for_each(|pile| survey(pile).map(drop))?;
        }
        let mut all = PassingSurvey::default();
        (0..count).try_for_each(|pile| survey(pile).map(|it| all.merge(it)))?;
        all.survey.classes = self.sources.classes.clone();

        let schema = Schema::settle(all.survey.clone(), options, |column, _| all.labels_of(column))?;
        let report = schema.report(&self.root);
        classes::check_renumbered(report.class_names.as_deref(), &options.classes)?;
        packed.classes = report.class_names.as_ref().map(Vec::len);
        packed.labels = Some(report);
        self.recipe = Recipe::Rows(Box::new(RowRecipe::new(schema, &self.sources, options)));
        Ok(())
    }

    pub fn record(&mut self, pile: usize, receipt: Receipt) {
        if let Ok(position) = self.ours.binary_search_by_key(&pile, |(ours, _)| *ours) {
            self.ours[position].1 = Some(receipt);
        }
    }

    /// Writes what is missing, and publishes the dataset unless `destination` is `None`.
    pub fn finish(
        mut self,
        destination: Option<Destination>,
        options: &Options,
        packed: &mut Packed,
        progress: &dyn Progress,
    ) -> Result<()> {
        let missing = self.missing();
        progress.begin("packing", self.size_of(missing.iter().copied()));
        let piles: Vec<Pile<'_>> = missing.iter().map(|&pile| self.pile(pile)).collect();
        let mut receipts = Vec::new();
        // The footers that a copy is estimated from do not tell how far a dictionary expands.
        for some in piles.chunks(if options.most_copied.is_some() { 1 } else { piles.len().max(1) }) {
            receipts.extend(self.worker(progress).write(some, &self.recipe, &mut self.locator.clone())?);
            if let Some(most) = options.most_copied {
                let is_within = size_of_ours(&self.folder)? <= most;
                ensure!(is_within, Usage, "over {} would have to be copied", text::size(most));
            }
        }
        missing.into_iter().zip(receipts).for_each(|(pile, receipt)| self.record(pile, receipt));

        let is_whole = self.ours.len() == self.piles.len();
        let mut shards = Vec::new();
        for (pile, receipt) in self.ours.into_iter().filter_map(|(pile, receipt)| Some((pile, receipt?))) {
            receipt.tally.add_to(packed);
            let names =
                self.target.iter().flat_map(|target| (0..).map(move |number| target.name(pile, number)));
            shards.extend(names.zip(receipt.shards));
        }
        if is_whole {
            packed.tokens.iter().try_for_each(|report| report.check_end_divides(&self.sources))?;
        }
        let Some(destination) = destination else { return Ok(()) };
        ensure!(
            packed.samples > 0 || !packed.skipped.is_empty(),
            Data,
            "there is nothing to pack in {}, since every row is empty or left out",
            self.root
        );
        packed.check_not_empty()?;
        let tokenizer = packed.tokens.as_ref().and_then(|report| report.tokenizer.clone());
        let (names, shards): (Vec<_>, Vec<_>) = shards.into_iter().unzip();
        let classes = packed.labels.as_ref().and_then(|report| report.class_names.clone());
        let source_columns =
            if let Recipe::Rows(rows) = &self.recipe { rows.schema.source_columns() } else { Vec::new() };
        destination.publish_as(
            &names,
            &shards,
            Description { classes, tokenizer, source_columns, ..Description::default() },
        )
    }
}
