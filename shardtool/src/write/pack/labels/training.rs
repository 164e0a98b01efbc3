//! Numbers the class names in the rows of a held-out split as the training split numbers them.
//!
//! A split that lacks a class would otherwise give other numbers to all the classes after it.

use itertools::Itertools;
use loader_base::Result;

use super::Labels;
use crate::write::pack::Options;
use crate::write::pack::formats::NamedFile;
use crate::write::pack::formats::pieces::Sources;
use crate::write::pack::formats::record::survey::LabelValues;
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::table::columns;
use crate::write::pack::tokens::first_rows;

/// Returns the column of labels, if the first rows have names in it.
fn column_of_names(sources: &Sources, options: &Options, scratch: &Spool) -> Result<Option<String>> {
    let rows = first_rows(sources, &[], scratch)?;
    let names: Vec<String> = rows.iter().flatten().map(|(name, _)| name).unique().cloned().collect();
    let chosen = columns::chosen(&names, "", options.table.label_column.as_deref()).ok().flatten();
    let Some(column) = chosen.or_else(|| columns::named_for_labels(&names, &[])).map(|it| &names[it]) else {
        return Ok(None);
    };
    let mut values = LabelValues::default();
    for (_, cell) in rows.into_iter().flatten().filter(|(name, _)| name == column) {
        values.add(&cell.into_value(), chosen.is_some(), &options.classes);
    }
    // A column that is null in all these rows may still have names.
    Ok(((values.has_names || values.survey.is_empty()) && !values.has_text).then(|| column.clone()))
}

fn labels_in(sources: &Sources, column: &String, options: &Options, scratch: &Spool) -> Result<LabelValues> {
    let mut values = LabelValues::default();
    for piece in &sources.pieces {
        let file = &sources.files[piece.file];
        let is_stored = file.partitions().all(|(name, _)| name != *column);
        let mut rows =
            file.open(piece, if is_stored { std::slice::from_ref(column) } else { &[] }, scratch)?;
        while let Some(row) = rows.next_row()? {
            loader_base::interrupt::check()?;
            // A bad row is reported when its own split is packed.
            let cell =
                row.content.cells(file).unwrap_or_default().into_iter().find(|(name, _)| name == column);
            if let Some((_, cell)) = cell {
                values.add(&cell.into_value(), options.table.label_column.is_some(), &options.classes);
            }
        }
    }
    Ok(values)
}

/// Lists the classes of the `training` files for `sources`, and after them any that only `sources` has.
pub fn adopt_classes(
    sources: &mut Sources,
    training: &[NamedFile],
    options: &Options,
    scratch: &Spool,
) -> Result<()> {
    if training.is_empty() || options.classes.renumbers() || !matches!(options.labels, Labels::None) {
        return Ok(());
    }
    let is_listed = |column: &String| sources.classes.iter().flatten().any(|(name, _)| name == column);
    let Some(column) = column_of_names(sources, options, scratch)?.filter(|it| !is_listed(it)) else {
        return Ok(());
    };
    let trained = Sources::cut(training, options, scratch)?;
    if column_of_names(&trained, options, scratch)?.as_ref() != Some(&column) {
        return Ok(());
    }
    let values = labels_in(&trained, &column, options, scratch)?;
    if values.has_text || (options.table.label_column.is_none() && values.survey.is_free_text()) {
        return Ok(());
    }
    let Some(names) = values.survey.classes(&column, &[], &options.classes)?.and_then(|it| it.names) else {
        return Ok(());
    };
    let own = labels_in(sources, &column, options, scratch)?.survey;
    let names = names.into_iter().chain(own.labels().cloned()).unique().collect();
    sources.classes.get_or_insert_default().push((column, names));
    Ok(())
}
