//! A dataset's columns: one value for each sample, read without the samples.

use std::collections::BTreeSet;
use std::sync::Arc;

use loader_base::{Error, Result, ensure, error, parallel, text};
use loader_format::chosen::KEY;
use loader_format::index::columns::{self, BYTES, LABEL, MEASURES};
use loader_format::values::{Value, ValueType, Values};
use loader_store::net;

use super::selection::{Bitmap, bitmap_of_all, numbers_in};
use super::{Catalog, Dataset, Layer, Shard, View, shard_columns};

#[derive(Clone, Copy)]
pub(super) enum Column<'a> {
    Keys,
    BuiltIn(&'a str),
    Chosen(&'a str),
}

/// A callback that receives a column's values piece by piece, in order.
pub(super) type Take<'a> = &'a mut dyn FnMut(Values) -> Result<()>;

impl Dataset {
    fn built_in_names(&self) -> BTreeSet<&str> {
        self.catalogs().into_iter().flat_map(|it| it.columns.built_in.keys()).map(String::as_str).collect()
    }

    /// Returns the columns that [`column`](Self::column) gives, by their full names.
    pub fn column_names(&self) -> Vec<String> {
        let mut names: BTreeSet<String> = self.built_in_names().into_iter().map(Into::into).collect();
        names.extend(self.chosen_names().into_iter().filter(|name| self.has_chosen(name)));
        names.into_iter().collect()
    }

    /// Returns the sorted names of the chosen columns that any part of the dataset has.
    pub fn chosen_names(&self) -> Vec<String> {
        let names: BTreeSet<String> = match &self.view {
            View::Shards { catalogs, .. } => {
                let listed = catalogs.iter().flat_map(|catalog| &catalog.columns.chosen);
                listed.filter(|(_, value_type)| value_type.is_some()).map(|(name, _)| name.clone()).collect()
            }
            View::Subset { parent, .. } => return parent.chosen_names(),
            View::Joined { base, layers } => {
                let of_layer = |layer: &Layer| {
                    let names = layer.dataset.chosen_names().into_iter();
                    names.map(|name| format!("{}{name}", layer.column_prefix)).collect::<Vec<_>>()
                };
                base.chosen_names().into_iter().chain(layers.iter().flat_map(of_layer)).collect()
            }
            View::Concatenated { parts, .. } => parts.iter().flat_map(|part| part.chosen_names()).collect(),
        };
        names.into_iter().collect()
    }

    /// Returns the extensions of the members that have this built-in column.
    pub fn members_with(&self, measure: &str) -> BTreeSet<&str> {
        let names = self.built_in_names().into_iter();
        names.filter_map(|name| name.strip_suffix(measure)?.strip_suffix('.')).collect()
    }

    /// Returns the extension of every member, unless an index is too old to list them.
    pub fn extensions(&self) -> Option<BTreeSet<&str>> {
        self.shard_without_columns().is_none().then(|| self.members_with(BYTES))
    }

    /// Returns the same as [`extensions`](Self::extensions), or `None` if a manifest may have left out the rarest ones.
    pub(crate) fn all_extensions(&self) -> Option<BTreeSet<&str>> {
        self.extensions().filter(|_| self.catalogs().iter().all(|catalog| catalog.columns.is_complete()))
    }

    /// Returns the member that chosen columns come from: `json`, or failing that one like `meta.json`.
    pub(crate) fn json_member(&self) -> Option<&str> {
        let members = self.members_with(BYTES).into_iter();
        let is_json = |member: &&str| member.trim_end_matches(".gz").rsplit('.').next() == Some("json");
        members.filter(is_json).min_by_key(|member| member.trim_end_matches(".gz") != "json")
    }

    /// Returns whether this chosen column is stored for every sample. Some of its values may still be missing.
    pub fn has_chosen(&self, name: &str) -> bool {
        match &self.view {
            View::Shards { catalogs, .. } => catalogs.iter().all(|catalog| catalog.has_chosen(name)),
            View::Subset { parent, .. } => parent.has_chosen(name),
            View::Joined { base, layers } => {
                base.has_chosen(name) || layers.iter().any(|layer| layer.own_column(name).is_some())
            }
            View::Concatenated { parts, .. } => parts.iter().all(|part| part.has_chosen(name)),
        }
    }

    /// Returns whether any part of it has a chosen column of text with this name.
    pub(crate) fn is_text_column(&self, name: &str) -> bool {
        match &self.view {
            View::Shards { catalogs, .. } => {
                catalogs.iter().any(|it| it.columns.chosen.get(name) == Some(&Some(ValueType::Text)))
            }
            View::Subset { parent, .. } => parent.is_text_column(name),
            View::Joined { base, layers } => {
                let has_it = |layer: &Layer| {
                    layer.own_column(name).is_some_and(|own| layer.dataset.is_text_column(own))
                };
                base.is_text_column(name) || layers.iter().any(has_it)
            }
            View::Concatenated { parts, .. } => parts.iter().any(|part| part.is_text_column(name)),
        }
    }

    /// Returns the layer whose prefix a chosen column's name begins with, and the rest of that name.
    fn prefixed_layer<'a>(&self, name: &'a str) -> Option<(&Layer, &'a str)> {
        match &self.view {
            View::Subset { parent, .. } => parent.prefixed_layer(name),
            View::Joined { layers, .. } => {
                let mut prefixed = layers.iter().filter(|layer| !layer.column_prefix.is_empty());
                prefixed.find_map(|layer| Some((layer, name.strip_prefix(&layer.column_prefix)?)))
            }
            View::Shards { .. } | View::Concatenated { .. } => None,
        }
    }

    pub fn column(&self, name: &str) -> Result<Values> {
        self.column_of(name, &bitmap_of_all(self.samples))
    }

    /// Returns a column's values for the given samples only.
    pub fn column_of(&self, name: &str, numbers: &Bitmap) -> Result<Values> {
        let _net = net::lease();
        if name == KEY {
            return self.gather(Column::Keys, numbers);
        }
        if self.has_chosen(name) {
            return self
                .gather(Column::Chosen(name), numbers)
                .map_err(|error| error.at(format_args!("column {name:?}")));
        }
        let built_in = self.built_in_names();
        let is_meant = |full: &&str| {
            *full == name || (MEASURES.contains(&name) && full.rsplit('.').next() == Some(name))
        };
        let meant: Vec<&str> = built_in.into_iter().filter(is_meant).collect();
        // A chosen column that only some sources have must not quietly become the built-in one.
        let is_partly_chosen = self.chosen_names().iter().any(|chosen| chosen == name);
        let (first, others) =
            meant.split_first().filter(|_| !is_partly_chosen).ok_or_else(|| self.no_column(name))?;

        let mut values = self.gather(Column::BuiltIn(first), numbers)?;
        for other in others {
            let more = self.gather(Column::BuiltIn(other), numbers)?;
            let has_both = values.present().iter().zip(more.present()).any(|(one, another)| one & another);
            ensure!(
                !has_both,
                Usage,
                "some samples have more than one {name}; name one of {}",
                text::first_few(&meant)
            );
            values = overlay(&values, more.iter().map(|value| (value != Value::Missing).then_some(value)))?;
        }
        values.widen(Some(columns::value_type(name)))?;
        Ok(values)
    }

    fn no_column(&self, name: &str) -> Error {
        let catalogs = self.catalogs();
        // The JSON of the last layer that has any is the one that a loader gives.
        let has_json = |catalog: &Catalog| catalog.columns.built_in.contains_key(&format!("json.{BYTES}"));
        let lacking = catalogs.iter().rfind(|catalog| catalog.layer_of.is_some() && has_json(catalog));
        let lacking = lacking.into_iter().chain(&catalogs).find(|catalog| !catalog.has_chosen(name));
        let (lacking, own_name) = match self.prefixed_layer(name) {
            Some((layer, own_name)) => (layer.dataset.catalogs()[0], own_name),
            None => (*lacking.unwrap_or(&catalogs[0]), name),
        };
        let is_built_in =
            name == LABEL || name.rsplit('.').next().is_some_and(|last| MEASURES.contains(&last));
        let advice = match self.shard_without_columns() {
            Some(shard) if is_built_in => return shard_columns::old_index(shard),
            _ if lacking.columns.chosen.contains_key(own_name) => {
                "no sample's json has a value at that path".into()
            }
            _ => format!("if each sample's json has it, run `{}`", lacking.index_command(Some(own_name))),
        };
        let names = self.column_names();
        let present = if names.is_empty() {
            String::new()
        } else {
            format!(", only {}", text::first_so_many(&names, 20))
        };
        error!(Usage, "there is no column {name:?}{present}; {advice}")
    }

    /// Returns a shard whose index has version 1, if there is one.
    pub fn shard_without_columns(&self) -> Option<&Shard> {
        let mut shards = self.leaves().into_iter().flat_map(Self::shards);
        shards.find(|shard| shard.summary.index_size.is_none()).map(|shard| &**shard)
    }

    fn gather(&self, column: Column<'_>, numbers: &Bitmap) -> Result<Values> {
        let mut all = Values::default();
        self.for_each_piece(column, numbers, &mut |piece| all.append(&piece))?;
        Ok(all)
    }

    /// Hands `take` the values of these samples. Only the shards that have any of them are asked.
    pub(super) fn for_each_piece(&self, column: Column<'_>, numbers: &Bitmap, take: Take<'_>) -> Result<()> {
        match &self.view {
            View::Shards { shards, starts, .. } => read_shards(shards, starts, column, numbers, take),
            View::Subset { parent, selection } if numbers.len() == self.samples => {
                parent.for_each_piece(column, selection.bitmap(), take)
            }
            View::Subset { parent, selection } => {
                parent.for_each_piece(column, &numbers.iter().map(|it| selection.number(it)).collect(), take)
            }
            View::Joined { base, .. } if matches!(column, Column::Keys) => {
                base.for_each_piece(column, numbers, take)
            }
            View::Joined { base, layers } => {
                let add = |values, layer| add_layer(values, layer, column, numbers);
                take(layers.iter().try_fold(base.gather(column, numbers)?, add)?)
            }
            View::Concatenated { parts, starts } => {
                parts.iter().zip(starts).try_for_each(|(part, &start)| {
                    part.for_each_piece(column, &numbers_in(numbers, start..start + part.samples), take)
                })
            }
        }
    }
}

fn read_shards(
    shards: &[Arc<Shard>],
    starts: &[u64],
    column: Column<'_>,
    numbers: &Bitmap,
    take: Take<'_>,
) -> Result<()> {
    let meter = Arc::default();
    let mut wanted = numbers.iter().peekable();
    // Each shard that has any of the samples, with those as its own rows.
    let with_rows = shards.iter().zip(starts).filter_map(|(shard, &start)| {
        let end = start + shard.summary.samples;
        let rows = std::iter::from_fn(|| wanted.next_if(|&number| number < end));
        let rows: Vec<usize> = rows.map(|number| (number - start) as usize).collect();
        (!rows.is_empty()).then_some((shard, rows))
    });
    let read = |(shard, rows): (&Arc<Shard>, Vec<usize>)| {
        let values = match column {
            Column::Keys => shard_columns::keys(shard, &meter)?,
            Column::BuiltIn(name) => shard_columns::built_in(shard, name, &meter)?,
            Column::Chosen(name) => shard_columns::chosen(shard, name, &meter)?,
        };
        if rows.len() == values.len() { Ok(values) } else { values.take(rows) }
    };
    let is_local = shards.iter().all(|shard| shard.index.is_plain_file());
    parallel::ordered(with_rows, parallel::read_threads(is_local), read, take)
}

/// Applies a layer to `values`. A sample whose member the layer replaces gets the new member's value, or none.
fn add_layer(values: Values, layer: &Layer, column: Column<'_>, numbers: &Bitmap) -> Result<Values> {
    let (own_column, member) = match column {
        Column::BuiltIn(name) => (column, name.rsplit_once('.').map_or(name, |(member, _)| member)),
        Column::Chosen(name) => match layer.own_column(name) {
            Some(own) => (Column::Chosen(own), layer.json_member.as_str()),
            None => return Ok(values),
        },
        Column::Keys => return Ok(values),
    };
    let own_numbers = numbers.iter().filter_map(|number| layer.number_of(number)).collect();
    let own = layer.dataset.gather(own_column, &own_numbers)?;
    let sizes = layer.dataset.gather(Column::BuiltIn(&format!("{member}.{BYTES}")), &own_numbers)?;
    let mut own = own.iter().zip(sizes.present()).map(|(value, &has_member)| has_member.then_some(value));
    let value = |number| layer.number_of(number).and_then(|_| own.next()?);
    overlay(&values, numbers.iter().map(value))
        .map_err(|error| error.at(format_args!("the layer {}", layer.dataset.catalogs()[0].folder)))
}

fn overlay<'a>(under: &Values, over: impl Iterator<Item = Option<Value<'a>>>) -> Result<Values> {
    let mut values = Values::default();
    values.widen(under.value_type())?;
    for (under, over) in under.iter().zip(over) {
        values.push(over.as_ref().unwrap_or(&under))?;
    }
    Ok(values)
}
