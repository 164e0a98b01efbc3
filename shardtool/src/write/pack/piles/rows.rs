//! Makes samples of a pile's rows, by a schema that was settled from all piles.

use loader_base::{Result, error};
use loader_store::Location;
use serde::{Deserialize, Serialize};

use super::{Buffer, Converter, Output, Tally, bad_record};
use crate::write::pack::formats::pieces::{Content, FileKind, SourceFile, Sources};
use crate::write::pack::formats::record::{Cell, Schema};
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::input::{File, Filter, Input};
use crate::write::pack::plan::Plan;
use crate::write::pack::{Options, Packed, copy};

/// About what planning takes for each member, with its name.
const MEMORY_OF_A_MEMBER: u64 = 200;

#[derive(Clone, Serialize, Deserialize)]
pub struct RowRecipe {
    schema: Schema,
    /// This and the next are for the names of members.
    include: Vec<String>,
    exclude: Vec<String>,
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

pub struct RowConverter<'a> {
    recipe: &'a RowRecipe,
    filter: Filter,
}

impl<'a> RowConverter<'a> {
    pub fn new(recipe: &'a RowRecipe) -> Result<Self> {
        Ok(Self { recipe, filter: Filter::new(&recipe.include, &recipe.exclude)? })
    }
}

impl Converter for RowConverter<'_> {
    type Item = Vec<(String, Cell)>;
    type Buffer<'b>
        = RowBuffer<'b>
    where
        Self: 'b;

    fn columns(&self) -> Vec<String> {
        Vec::new()
    }

    fn convert(&self, content: Content, file: &SourceFile) -> Result<Self::Item> {
        content.cells(file).map_err(bad_record)
    }

    fn buffer(&self, spool: Spool) -> RowBuffer<'_> {
        RowBuffer { recipe: self.recipe, filter: &self.filter, spool, files: Vec::new() }
    }
}

pub struct RowBuffer<'a> {
    recipe: &'a RowRecipe,
    filter: &'a Filter,
    spool: Spool,
    files: Vec<File>,
}

impl Buffer for RowBuffer<'_> {
    type Item = Vec<(String, Cell)>;

    fn add(&mut self, cells: Self::Item, key: &dyn Fn() -> String, tally: &mut Tally) -> Result<()> {
        let schema = &self.recipe.schema;
        let sample = schema.sample(schema.stage(cells, &mut self.spool)?).map_err(bad_record)?;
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
            shard_size: output.shard_size(),
            seed: output.shuffle_key().map(|key| key.value()),
            columns: output.columns().to_vec(),
            require: self.recipe.require.clone(),
            skip_bad: output.skips_bad(),
            ..Options::default()
        };
        let root = Location::Local(self.spool.folder().into());
        let input =
            Input { files: self.files, spool: self.spool.finish()?, has_records: true, ..Input::new(root) };
        let mut packed = Packed::default();
        let plan = Plan::new(input, &options, &mut packed)?;
        if output.is_dry_run() {
            plan.shards.iter().for_each(|shard| output.count(shard));
        } else {
            let all: Vec<usize> = (0..plan.shards.len()).collect();
            let create =
                |number| output.create(number).ok_or_else(|| error!(Usage, "a dry run writes nothing"))?;
            let shards = copy::write(&plan, &all, &create, &options, &mut packed, &())?;
            shards.into_iter().for_each(|shard| output.add(shard));
        }
        packed.skipped.iter().for_each(|fault| output.tally().skip(fault));
        Ok(())
    }
}
