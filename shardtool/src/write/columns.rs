//! Makes one list of the columns of shards that were written apart.
//!
//! A shard whose scores all happen to be whole numbers, or missing, cannot know their type. DuckDB and Polars
//! need one schema for all files, so such a shard's file is written again here.

use std::collections::BTreeMap;

use bytes::Bytes;
use loader_base::{Result, parallel};
use loader_core::dataset::shard_columns::chosen_file;
use loader_format::chosen::{self, Footer, KEY};
use loader_format::index::IndexedShard;
use loader_format::manifest::ColumnList;
use loader_format::values::{ValueType, common_type};
use loader_store::Location;

type Types = BTreeMap<String, Option<ValueType>>;

/// Returns the dataset's columns, and rewrites files with other types. Each shard comes with its index's location.
pub fn settle(shards: &[(Location, &IndexedShard)], sync: bool) -> Result<ColumnList> {
    let mut list = ColumnList { chosen: common_types(shards), ..ColumnList::default() };
    shards.iter().for_each(|(_, shard)| list.add_built_in(&shard.columns));
    list.trim();

    let differs = |shard: &IndexedShard| {
        list.chosen.iter().any(|(name, wanted)| shard.columns.chosen.get(name) != Some(wanted))
    };
    let outdated = shards.iter().filter(|(_, shard)| differs(shard));
    parallel::map(outdated, parallel::io_threads(), |(index, shard)| {
        retype(&chosen_file(index), shard, &list.chosen, sync)
    })?;
    Ok(list)
}

/// Finds each column's type. The shards are already written, so a column with conflicting types is only left out.
fn common_types(shards: &[(Location, &IndexedShard)]) -> Types {
    let mut types = Types::new();
    for name in shards.iter().take(1).flat_map(|(_, shard)| shard.columns.chosen.keys()) {
        let common = shards.iter().try_fold(None, |so_far, (index, shard)| {
            let own = shard.columns.chosen.get(name).copied().flatten();
            common_type(so_far, own).map_err(|error| error.at(chosen_file(index)))
        });
        match common {
            Ok(None) => log::warn!(
                "no sample's json has a value at {name:?}; check the column's name, which is a path inside `json` or \
                 else inside the first member like `new.json`, and does not begin with that member's name"
            ),
            Ok(Some(_)) => {}
            Err(ref error) => log::warn!("the column {name:?} is left out: {error}"),
        }
        types.extend(common.map(|common| (name.clone(), common)));
    }
    types
}

fn retype(file: &Location, shard: &IndexedShard, types: &Types, sync: bool) -> Result<()> {
    let bytes = Bytes::from(file.read(chosen::MAX_SIZE)?);
    let located = |error: loader_base::Error| error.at(file);
    let footer = Footer::decode(&bytes, &shard.summary).map_err(located)?;
    let mut columns = Vec::new();
    for (name, &wanted) in types {
        let mut values = footer.column_of_file(name, &bytes).map_err(located)?;
        if let Err(error) = values.widen(wanted) {
            log::warn!("{file} keeps its own type for {name:?}: {error}");
        }
        columns.push((name.clone(), values));
    }
    let keys = footer.column_of_file(KEY, &bytes).map_err(located)?;
    file.put(&chosen::encode(shard.summary.digest, &keys, &columns)?, sync)
}
