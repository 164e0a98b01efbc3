//! A member as it is stored.

use loader_base::Result;
use loader_core::codec::{Cell, Codec, Cost, Input, Outcome, Output};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Bytes;

impl Codec for Bytes {
    fn output(&self) -> Output {
        Output::Bytes
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        cell.write(input.data)?;
        Ok(Outcome::Written)
    }

    fn copies_member(&self) -> bool {
        true
    }

    fn takes_stored_bytes(&self) -> bool {
        true
    }
}
