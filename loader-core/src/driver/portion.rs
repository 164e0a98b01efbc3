//! Batches that several machines make, each some rows of every step.

use std::time::Duration;

use loader_base::Result;
use loader_base::ring::Slot;
use loader_base::stats::TokenCounts;
use serde::{Deserialize, Serialize};

use super::{Batch, Pipeline};
use crate::codec::{Portion, PortionLayout};
use crate::order::{Cursor, Row};

/// Everything in a portion except the bytes of its slots.
#[derive(Serialize, Deserialize)]
pub struct PortionHeader {
    rows: Vec<Row>,
    layout: PortionLayout,
    faults: Vec<String>,
    bytes: u64,
    tokens: TokenCounts,
}

impl Batch {
    pub fn into_portion(self) -> (PortionHeader, Vec<Slot>) {
        let Self { rows, decoded, faults, bytes, tokens, .. } = self;
        let (layout, slots) = decoded.into_portion();
        (PortionHeader { rows, layout, faults, bytes, tokens }, slots)
    }
}

impl Pipeline {
    /// Builds the batch at `at` from all its portions, which must be in order.
    pub fn gather(&self, at: Cursor, portions: &[(PortionHeader, Vec<&[u8]>)]) -> Result<Batch> {
        let outline = self.outline(at, portions.len() as u64)?;
        let mut taken = vec![0; portions.len()];
        let mut places = Vec::with_capacity(outline.owners.len());
        for owner in outline.owners {
            places.push((owner as usize, taken[owner as usize]));
            taken[owner as usize] += 1;
        }
        let header = |portion: usize| &portions[portion].0;
        let rows: Vec<Row> = places.iter().map(|&(portion, row)| header(portion).rows[row]).collect();
        // A portion with no row in a short batch has read a stand-in, which is dropped here.
        let used = || (0..portions.len()).filter(|&portion| taken[portion] > 0).map(header);

        let columns: Vec<_> =
            portions.iter().map(|(header, slots)| Portion { layout: &header.layout, slots }).collect();
        let decoded = self.decoder.gather(&columns, &places, &self.ring());
        Ok(Batch {
            at,
            after: outline.after,
            decoded: decoded.map_err(|error| self.in_batch(error, rows[0]))?,
            rows,
            meter: self.meter(),
            faults: used().flat_map(|header| header.faults.clone()).collect(),
            bytes: used().map(|header| header.bytes).sum(),
            tokens: used().fold(TokenCounts::default(), |sum, header| sum + header.tokens),
            storage_share: 0.0,
            storage_wait: Duration::ZERO,
            plan: None,
        })
    }
}
