//! A pack that is planned in one process, and whose shards are written in others.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::input::{Container, File, Input, Origin};
use super::labels::{Added, Labelling};
use super::plan::{Plan, PlannedSample, PlannedShard};
use super::{Options, PackJob, Packed, copy};
use crate::format::index::IndexedShard;
use crate::store::{Locator, Object, net};
use crate::write::shard::ShardFile;
use crate::{Result, ensure};

/// All that writing one shard takes. Doing it twice gives the same bytes.
#[derive(Serialize, Deserialize)]
pub struct ShardTask {
    target: String,
    root: String,
    files: Vec<File>,
    containers: Vec<(String, Option<i64>)>,
    samples: Vec<PlannedSample>,
    labels: Vec<Added>,
    columns: Vec<String>,
    skip_bad: bool,
    sync: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Written {
    pub shard: IndexedShard,
    pub skipped: Vec<String>,
}

impl PackJob {
    pub fn task(&self, shard: usize) -> Result<ShardTask> {
        let (plan, Options { columns, skip_bad, sync, .. }) = (&self.plan, &self.options);
        ensure!(
            plan.input.spool.is_none(),
            Usage,
            "only loose files and plain tars can be packed on several machines; pack this source on one"
        );
        let (target, root) =
            (self.destination()?.location(shard).private_name(), plan.input.root.private_name());
        let (files, containers, samples, labels) = Default::default();
        let (mut task, mut numbers) = (
            ShardTask {
                target,
                root,
                files,
                containers,
                samples,
                labels,
                columns: columns.clone(),
                skip_bad: *skip_bad,
                sync: *sync,
            },
            HashMap::default(),
        );
        for sample in &plan.samples[plan.shards[shard].samples.clone()] {
            let start = task.files.len() as u32;
            for mut file in plan.files(sample).iter().cloned() {
                if let Origin::Inside { container, .. } = &mut file.origin {
                    let Container { object, changed } = &plan.input.containers[*container as usize];
                    *container = *numbers.entry(*container).or_insert_with(|| {
                        task.containers.push((object.location.private_name(), *changed));
                        task.containers.len() as u32 - 1
                    });
                }
                task.files.push(file);
            }
            task.labels.extend(sample.label.map(|label| plan.labels.labels[label as usize].clone()));
            let label = sample.label.map(|_| task.labels.len() as u32 - 1);
            task.samples.push(PlannedSample {
                files: start..task.files.len() as u32,
                label,
                length: sample.length,
            });
        }
        Ok(task)
    }
}

impl ShardTask {
    pub fn run(self, locator: &mut Locator) -> Result<Written> {
        let (_net, target, root) = (net::lease(), locator.parse(&self.target)?, locator.parse(&self.root)?);
        let container = |(name, changed): &(String, _)| {
            Ok(Container { object: Arc::new(Object::new(locator.parse(name)?, None)), changed: *changed })
        };
        let input = Input {
            files: self.files,
            containers: self.containers.iter().map(container).collect::<Result<_>>()?,
            ..Input::new(root)
        };
        let shards = vec![PlannedShard { samples: 0..self.samples.len(), size: 0 }];
        let plan = Plan {
            input,
            labels: Labelling { classes: None, labels: self.labels },
            samples: self.samples,
            shards,
        };
        let (options, mut packed) = (
            Options { columns: self.columns, skip_bad: self.skip_bad, ..Options::default() },
            Packed::default(),
        );
        let mut shards = copy::write(
            &plan,
            &[0],
            &|_| ShardFile::create(target.clone(), &options.columns, self.sync),
            &options,
            &mut packed,
            &(),
        )?;
        Ok(Written { shard: shards.remove(0), skipped: packed.skipped })
    }
}
