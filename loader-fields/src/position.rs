//! The columns that say which part of its sample a clip or a step is.

use loader_base::{Result, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output, Takes};
use loader_core::rows::{Extent, clamped_steps};
use loader_format::Dtype;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    /// The number of the row's sample.
    Sample,
    /// The start of a clip, in seconds.
    Time,
    Step,
    /// For each of these offsets from the row's step, whether it lies outside the episode.
    IsPad(Vec<i64>),
}

impl Codec for Position {
    fn output(&self) -> Output {
        Output::Fixed(match self {
            Self::Sample | Self::Step => ArrayType { dtype: Dtype::Int64, shape: Vec::new() },
            Self::Time => ArrayType { dtype: Dtype::Float64, shape: Vec::new() },
            Self::IsPad(offsets) => ArrayType { dtype: Dtype::Bool, shape: vec![offsets.len()] },
        })
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        match (self, input.segment.map(|segment| (segment.sample, &segment.extent))) {
            (Self::Sample, Some((sample, _))) => cell.write(&sample.to_le_bytes()),
            (Self::Time, Some((_, Extent::Span { span, .. }))) => cell.write(&span.start.to_le_bytes()),
            (Self::Step, Some((_, Extent::Step { step, .. }))) => cell.write(&step.to_le_bytes()),
            (Self::IsPad(offsets), Some((_, &Extent::Step { step, of }))) => cell
                .write(&Vec::from_iter(clamped_steps(step, of, offsets).map(|(_, is_pad)| u8::from(is_pad)))),
            _ => Err(error!(Internal, "the row is not the part of a sample that the field needs")),
        }?;
        Ok(Outcome::Written)
    }

    fn needs(&self) -> Needs {
        Needs { takes: Takes::Nothing, ..Needs::default() }
    }
}
