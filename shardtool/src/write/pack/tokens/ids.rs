//! Takes a document from a row that holds its ids, and perhaps says which of them are learnt and which are padding.

use loader_base::{Result, ensure, text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cells::{Cells, first_rows, list_of, take};
use crate::write::pack::formats::pieces::Sources;
use crate::write::pack::formats::record::Cell;
use crate::write::pack::formats::spool::Spool;

/// The columns that are used as the mask without being named. transformers and TRL write them.
const USUAL_MASKS: [&str; 7] =
    ["labels", "label", "mask", "loss_mask", "completion_mask", "assistant_mask", "assistant_masks"];
const ATTENTION_MASK: &str = "attention_mask";
const USUAL_IDS: &str = "input_ids";
const NO_MASK: &str = "none";
/// The label of a token that is not learnt.
const IGNORED: i64 = -100;

#[derive(Clone, Serialize, Deserialize)]
pub struct IdColumns {
    pub ids: String,
    /// A token is learnt if all of these columns say so.
    pub masks: Vec<String>,
    /// Whether the masks were found in the first rows, and not named by the user.
    are_inferred: bool,
}

fn is_list(cell: &Cell) -> bool {
    match cell {
        Cell::Value(value) | Cell::Numbers(value, _) => value.is_array(),
        // TFRecord stores a single label as a list of one.
        Cell::Feature(items) => items.len() > 1,
        Cell::Blob(..) | Cell::MaybeText(_) => false,
    }
}

fn usual_masks(cells: &Cells) -> impl Iterator<Item = &String> {
    cells
        .iter()
        .filter(|(name, cell)| USUAL_MASKS.contains(&name.as_str()) && is_list(cell))
        .map(|(name, _)| name)
}

fn whole_number(value: &Value) -> Option<i64> {
    let real = || value.as_f64().filter(|real| real.fract() == 0.0).map(|real| real as i64);
    value.as_bool().map(i64::from).or(value.as_i64()).or_else(real)
}

/// Takes a column out of the row that has a 0 or a 1 for each id, or else a label that is the id or -100.
fn take_flags(cells: &mut Cells, column: &str, ids: &[u32]) -> Result<Vec<bool>> {
    let values = list_of(column, take(cells, column, "--mask-column")?, "0 or 1", whole_number)?;
    ensure!(
        values.len() == ids.len(),
        Data,
        "its mask {column:?} has {} for {}; give it one for each, or pack without a mask with --mask-column none",
        text::count(values.len() as u64, "value"),
        text::count(ids.len() as u64, "token")
    );
    let are_labels = values.iter().zip(ids).all(|(&label, &id)| label == IGNORED || label == i64::from(id));
    let are_flags = values.iter().all(|value| matches!(value, 0 | 1));
    ensure!(
        are_labels || are_flags,
        Data,
        "its column {column:?} holds neither a 0 or 1 for each token, nor each token's own id or -100; labels must \
         not be shifted. To pack without a mask, give --mask-column none"
    );
    // Ids that are all 0 or 1 fit both readings, and then the column's name decides.
    let reads_labels = are_labels && (!are_flags || column.starts_with("label"));
    Ok(values.into_iter().map(|value| if reads_labels { value != IGNORED } else { value == 1 }).collect())
}

/// Refuses to tokenise the text of rows that also have ids with a mask, since the mask would be lost.
pub(crate) fn refuse_unused_mask(text: &str, sources: &Sources, scratch: &Spool) -> Result<()> {
    let columns: Vec<String> = [text, USUAL_IDS].into_iter().chain(USUAL_MASKS).map(String::from).collect();
    let rows = first_rows(sources, &columns, scratch)?;
    let with_ids = rows.iter().filter(|cells| cells.iter().any(|(name, _)| name == USUAL_IDS));
    with_ids.flat_map(usual_masks).next().map_or(Ok(()), |mask| {
        Err(loader_base::error!(
            Usage,
            "the rows have {USUAL_IDS} and {mask}, which says what is learnt; give --tokens-column {USUAL_IDS} \
             to use them, or --text-column to tokenise the text again and learn all of it"
        ))
    })
}

impl IdColumns {
    /// Finds the masks in the first rows unless the user has named one, and refuses them if they keep nothing.
    pub fn new(ids: &str, mask: Option<&str>, sources: &Sources, scratch: &Spool) -> Result<Self> {
        let masks = mask.filter(|&mask| mask != NO_MASK).map(String::from).into_iter().collect();
        let mut columns = Self { ids: ids.into(), masks, are_inferred: mask.is_none() };
        let rows = first_rows(sources, &columns.to_read(), scratch)?;
        if columns.are_inferred {
            columns.masks = rows.iter().flat_map(usual_masks).filter(|name| *name != ids).cloned().collect();
            columns.masks.sort_unstable();
            columns.masks.dedup();
        }
        let masks = rows.into_iter().filter_map(|mut cells| Some(columns.take(&mut cells).ok()?.1));
        let flags: Vec<u8> = masks.flatten().collect();
        ensure!(
            flags.is_empty() || flags.contains(&1),
            Data,
            "the mask is all zeros in the first rows, so there is nothing to learn; transformers gives such a mask \
             if the chat template has no {{% generation %}} block, or the answers were truncated away"
        );
        Ok(columns)
    }

    /// Lists the columns that matter. A row need not have any but the first.
    pub(crate) fn to_read(&self) -> Vec<String> {
        let named = [&self.ids].into_iter().chain(&self.masks).map(String::as_str);
        named.chain(USUAL_MASKS).chain([ATTENTION_MASK]).map(String::from).collect()
    }

    /// Takes the ids and the mask out of a row, without any padding. The mask is empty if there is none.
    pub fn take(&self, cells: &mut Cells) -> Result<(Vec<u32>, Vec<u8>)> {
        let cell = take(cells, &self.ids, "--tokens-column")?;
        let ids =
            list_of(&self.ids, cell, "an id from 0 to 2**32 - 1", |it| u32::try_from(it.as_u64()?).ok())?;
        let has_padding = cells.iter().any(|(name, cell)| name == ATTENTION_MASK && is_list(cell));
        let is_real =
            has_padding.then(|| take_flags(&mut cells.clone(), ATTENTION_MASK, &ids)).transpose()?;
        let masks: Vec<_> =
            self.masks.iter().map(|mask| take_flags(cells, mask, &ids)).collect::<Result<_>>()?;
        cells.retain(|(name, _)| !has_padding || name != ATTENTION_MASK);
        if let Some(late) = usual_masks(cells).next().filter(|_| self.are_inferred) {
            return Err(loader_base::error!(
                Usage,
                "it has the column {late:?}, which the first rows lack; pack such rows apart, or give --mask-column none"
            ));
        }

        let kept = || (0..ids.len()).filter(|&place| is_real.as_ref().is_none_or(|is_real| is_real[place]));
        let mask: Vec<u8> = kept()
            .filter(|_| !masks.is_empty())
            .map(|place| masks.iter().all(|mask| mask[place]).into())
            .collect();
        Ok((kept().map(|place| ids[place]).collect(), mask))
    }
}
