//! A member that the caller reads later, in parts. The batch holds only what is needed to open it.

use loader_base::Result;
use loader_core::codec::{Cell, Codec, Cost, Input, Needs, Outcome, Output};
use loader_core::order::RowId;
use serde::Deserialize;

/// A row that starts with this byte holds the row's source and its number there, in 8 bytes each.
const REFERENCE: u8 = 1;
/// A row that starts with this byte holds the whole member. Streams and indexes without members need this.
const WHOLE: u8 = 0;

#[derive(Deserialize)]
pub struct File;

impl Codec for File {
    fn output(&self) -> Output {
        Output::Bytes
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        if input.open_member.is_some() {
            let RowId { source, index, .. } = input.row.id;
            cell.write(&[&[REFERENCE][..], &u64::from(source).to_le_bytes(), &index.to_le_bytes()].concat())?;
        } else {
            let out = cell.reserve(1 + input.data.len())?;
            out[0] = WHOLE;
            out[1..].copy_from_slice(input.data);
        }
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        Needs { takes_stored_bytes: true, defers_from: Some(0.0), ..Needs::default() }
    }
}
