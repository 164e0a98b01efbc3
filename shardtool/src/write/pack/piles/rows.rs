//! Makes samples of a pile's rows, by a schema that was settled from all piles.

use loader_base::{Result, error};
use loader_store::Location;
use serde::{Deserialize, Serialize};

use super::{Output, ShuffleBuffer, Tally, bad_record};
use crate::write::pack::filter::Filter;
use crate::write::pack::formats::pieces::{FileKind, Sources};
use crate::write::pack::formats::record::{Cell, Schema};
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::input::{File, Input};
use crate::write::pack::plan::Plan;
use crate::write::pack::{Options, Packed, copy};

/// The approximate memory that planning takes for each member, including its name.
const MEMORY_OF_A_MEMBER: u64 = 200;

#[derive(Clone, Serialize, Deserialize)]
pub struct RowRecipe {
    pub schema: Schema,
    /// `include` and `exclude` are patterns for the names of members.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    require: Vec<String>,
}

impl RowRecipe {
    pub fn new(schema: Schema, sources: &Sources, options: &Options) -> Self {
        // With JSON Lines the patterns have chosen the files.
        let are_used = sources.files.iter().all(|file| matches!(file.kind, FileKind::JsonLines { .. }));
        let patterns = |given: &Vec<String>| if are_used { Vec::new() } else { given.clone() };
        let (include, exclude) = (patterns(&options.include), patterns(&options.exclude));
        Self { schema, include, exclude, require: options.require.clone() }
    }
}

pub struct RowBuffer<'a> {
    pub recipe: &'a RowRecipe,
    pub filter: &'a Filter,
    pub spool: Spool,
    pub files: Vec<File>,
}

impl ShuffleBuffer for RowBuffer<'_> {
    type Item = Vec<(String, Cell)>;

    fn add(&mut self, cells: Self::Item, key: &dyn Fn() -> String, tally: &mut Tally) -> Result<()> {
        let schema = &self.recipe.schema;
        let sample = schema.sample(schema.survey.stage(cells, &mut self.spool)?).map_err(bad_record)?;
        for file in sample.into_files(&key(), &mut self.spool)? {
            match self.filter.admits(&file.name) {
                true => self.files.push(file),
                false => tally.excluded += 1,
            }
        }
        Ok(())
    }

    fn size(&self) -> Option<u64> {
        Some(self.spool.size() + self.files.len() as u64 * MEMORY_OF_A_MEMBER)
    }

    fn write(self, output: &mut Output<'_>) -> Result<()> {
        let options = Options {
            shard_size: output.settings.shard_size,
            seed: output.shuffle_key().map(|key| key.value()),
            columns: output.settings.columns.clone(),
            require: self.recipe.require.clone(),
            skip_bad: output.settings.skip_bad,
            ..Options::default()
        };
        let (root, scratch) = (Location::Local(self.spool.folder().into()), self.spool.another());
        let input =
            Input { files: self.files, spool: self.spool.finish()?, has_records: true, ..Input::new(root) };
        let mut packed = Packed::default();
        let plan = Plan::new(input, &options, &mut packed)?;
        if output.target.is_none() {
            plan.shards.iter().for_each(|shard| output.count(shard));
        } else {
            let create =
                |number| output.create(number).ok_or_else(|| error!(Usage, "a dry run writes nothing"))?;
            let shards = copy::write(&plan, None, &create, &scratch, &options, &mut packed, &())?;
            shards.into_iter().for_each(|shard| output.add(shard));
        }
        packed.skipped.iter().for_each(|fault| output.tally().skip(fault));
        Ok(())
    }
}
