//! A member that the caller reads later, in parts. The batch holds only what is needed to open it.

use loader_base::Result;
use loader_core::codec::{Cell, Codec, Cost, Input, Outcome, Output};
use serde::Deserialize;

/// A row's first byte. After this one come the epoch and the sample's number, 8 bytes each.
const REFERENCE: u8 = 1;
/// After this one comes the member, from a stream or from an index that lists no members.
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
        if let Some(row) = input.deferred {
            cell.write(&[&[REFERENCE][..], &row.epoch.to_le_bytes(), &row.sample.to_le_bytes()].concat())?;
        } else {
            let out = cell.reserve(1 + input.data.len())?;
            out[0] = WHOLE;
            out[1..].copy_from_slice(input.data);
        }
        Ok(Outcome::Written)
    }

    fn takes_stored_bytes(&self) -> bool {
        true
    }

    fn defers_reading(&self, _: f64) -> bool {
        true
    }
}
