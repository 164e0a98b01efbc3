//! A pack that is planned in one process, and whose shards are written in others.

use std::sync::Arc;

use loader_base::{Result, process};
use loader_format::index::IndexedShard;
use loader_store::{InPlaceTar, Location, Locator, Object, net};
use serde::{Deserialize, Serialize};

use super::formats::spool::Spool;
use super::input::{Container, File, Input};
use super::labels::{Added, Labelling};
use super::piles::{PileTask, Receipt};
use super::plan::{Plan, PlannedSample, PlannedShard};
use super::streams::Streams;
use super::{Options, Packed, Transcode, copy};
use crate::write::destination::Destination;
use crate::write::shard::ShardFile;

/// Work that another process can do. Running a task twice writes the same bytes.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Shards(Box<ShardTask>),
    Pile(Box<PileTask>),
}

/// What a task has done.
#[derive(Serialize, Deserialize)]
pub enum Written {
    Shards { shards: Vec<(usize, IndexedShard)>, skipped: Vec<String> },
    Pile(usize, Receipt),
    Survey,
}

impl Task {
    /// Runs the task, and converts rows on at most `threads` threads.
    pub fn run(self, locator: &mut Locator, threads: usize) -> Result<Written> {
        let _net = net::lease();
        match self {
            Self::Shards(task) => task.run(locator),
            Self::Pile(task) => task.run(locator, threads.clamp(1, process::cores())),
        }
    }
}

/// Everything that another process needs to write some planned shards.
#[derive(Serialize, Deserialize)]
pub struct ShardTask {
    folder: String,
    /// Each shard's number in the dataset, and where it goes.
    targets: Vec<(usize, String)>,
    root: String,
    files: Vec<File>,
    containers: Vec<(String, Option<i64>, Option<InPlaceTar<String>>)>,
    samples: Vec<PlannedSample>,
    shards: Vec<PlannedShard>,
    labels: Vec<Added>,
    columns: Vec<String>,
    in_place: bool,
    transcode: Option<Transcode>,
    skip_bad: bool,
    sync: bool,
}

impl ShardTask {
    pub(super) fn new(plan: &Plan, numbers: &[usize], destination: &Destination, options: &Options) -> Self {
        let Plan { input, labels, samples, shards, .. } = plan.extract(numbers);
        let container = |Container { object, changed }: &Container| {
            let in_place = object.in_place().map(|it| it.tar.with_root(it.tar.root.private_name()));
            (object.location.private_name(), *changed, in_place)
        };
        Self {
            folder: destination.folder().private_name(),
            targets: numbers.iter().map(|&it| (it, destination.location(it).private_name())).collect(),
            root: input.root.private_name(),
            containers: input.containers.iter().map(container).collect(),
            files: input.files,
            samples,
            shards,
            labels: labels.labels,
            columns: options.columns.clone(),
            in_place: options.in_place,
            transcode: options.transcode,
            skip_bad: options.skip_bad,
            sync: options.sync,
        }
    }

    fn run(self, locator: &mut Locator) -> Result<Written> {
        let targets: Vec<Location> =
            self.targets.iter().map(|(_, it)| locator.parse(it)).collect::<Result<_>>()?;
        let container = |(name, changed, in_place): &(String, _, Option<InPlaceTar<String>>)| {
            let in_place = in_place.as_ref().map(|it| locator.parse(&it.root).map(|root| it.with_root(root)));
            let object = Object::new(locator.parse(name)?, None).standing_for(in_place.transpose()?);
            Ok(Container { object: Arc::new(object), changed: *changed })
        };
        let containers = self.containers.iter().map(container).collect::<Result<_>>()?;
        let mut input = Input { files: self.files, containers, ..Input::new(locator.parse(&self.root)?) };
        let scratch = Spool::beside(&locator.parse(&self.folder)?);
        Streams::default().spool(&mut input, scratch.another())?;
        let labels = Labelling { classes: None, labels: self.labels };
        let plan = Plan { samples: self.samples, shards: self.shards, ..Plan::empty(input, labels) };

        let Self { columns, in_place, transcode, skip_bad, .. } = self;
        let options = Options { columns, in_place, transcode, skip_bad, ..Options::default() };
        let mut packed = Packed::default();
        let create = |shard: usize| ShardFile::create(targets[shard].clone(), &options.columns, self.sync);
        let shards = copy::write(&plan, None, &create, &scratch, &options, &mut packed, &())?;
        let numbers = self.targets.into_iter().map(|(number, _)| number);
        Ok(Written::Shards { shards: numbers.zip(shards).collect(), skipped: packed.skipped })
    }
}
