//! Carries some rows of a batch from the machine that decoded them, and gathers the batch again.
//!
//! A portion travels as a small [`PortionLayout`] and the bytes of its slots, which need not be copied.

use std::sync::Arc;

use loader_base::Result;
use loader_base::ring::{Ring, Slot};
use serde::{Deserialize, Serialize};

use super::{ArrayType, BatchPart, ByteStrings, Cell, Column, Decoded, Decoder, Ragged};

#[derive(Serialize, Deserialize)]
pub struct PortionLayout {
    keys: ByteStrings,
    columns: Vec<(String, ColumnLayout)>,
}

/// A [`Column`] without its slot.
#[derive(Serialize, Deserialize)]
enum ColumnLayout {
    Dense,
    Ragged { offsets: Vec<usize>, missing: Vec<usize>, arrays: Vec<Option<ArrayType>> },
}

/// A portion as it has arrived, with the bytes of each column.
pub struct Portion<'a> {
    pub layout: &'a PortionLayout,
    pub slots: &'a [&'a [u8]],
}

impl Decoded {
    pub fn into_portion(self) -> (PortionLayout, Vec<Slot>) {
        let split = |(name, column)| match column {
            Column::Dense { slot, .. } => ((name, ColumnLayout::Dense), slot),
            Column::Ragged(Ragged { slot, offsets, missing, arrays, objects }) => {
                assert!(objects.is_empty(), "a field that runs for another machine writes only bytes");
                ((name, ColumnLayout::Ragged { offsets, missing, arrays }), slot)
            }
        };
        let (columns, slots) = self.columns.into_iter().map(split).unzip();
        (PortionLayout { keys: self.keys, columns }, slots)
    }
}

impl Portion<'_> {
    fn bytes(&self) -> u64 {
        self.slots.iter().map(|slot| slot.len() as u64).sum()
    }

    fn copy_cell(&self, column: usize, row: usize, cell: &mut Cell<'_>) -> Result<()> {
        let slot = self.slots[column];
        let ColumnLayout::Ragged { offsets, missing, arrays } = &self.layout.columns[column].1 else {
            let row_bytes = slot.len() / self.layout.keys.len();
            return cell.write(&slot[row * row_bytes..][..row_bytes]);
        };
        let bytes = &slot[offsets[row]..offsets[row + 1]];
        match arrays.get(row) {
            _ if missing.binary_search(&row).is_ok() => cell.mark_missing(),
            Some(Some(array)) => cell.reserve_array(array.clone())?.copy_from_slice(bytes),
            _ => cell.write(bytes)?,
        }
        Ok(())
    }
}

impl Decoder {
    /// Builds a batch from these rows. Each is given as the number of a portion and a row in that portion.
    pub fn gather(
        &self,
        portions: &[Portion<'_>],
        rows: &[(usize, usize)],
        ring: &Arc<Ring>,
    ) -> Result<Decoded> {
        let bytes: u64 = portions.iter().map(Portion::bytes).sum();
        let mut parts = vec![BatchPart::new(rows.len(), bytes)];
        // Without fields, the columns come in the order that the portions give them.
        if !self.named().is_empty() {
            parts = self.with_columns(parts, &[rows.len()], &|_| None, ring)?;
        }
        let whole = &mut parts[0];
        for &(portion, row) in rows {
            let portion = &portions[portion];
            whole.begin_row(bytes / rows.len() as u64);
            for (source, (name, _)) in portion.layout.columns.iter().enumerate() {
                let found = whole.columns.iter().position(|(known, _)| known == name);
                let target = found.unwrap_or_else(|| whole.add_column(name.clone()));
                portion.copy_cell(source, row, &mut whole.cell(target, ring))?;
            }
            whole.end_row(portion.layout.keys.get(row));
        }
        self.finish(parts, ring, 1)
    }
}
