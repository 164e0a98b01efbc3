//! A member as it is stored.

use loader_base::Result;
use loader_core::codec::{Cell, Codec, Cost, Input, Needs, Outcome, Output};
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

    fn needs(&self) -> Needs {
        Needs { copies_member: true, takes_stored_bytes: true, ..Needs::default() }
    }
}
