//! The order of numbered rows: the epochs of one dataset, a blend of several, buckets of either, or the caller's lists.

use std::sync::Arc;

use loader_base::{Result, ensure};

use super::blend::{BlendOrder, source_shape};
use super::buckets::{BucketOrder, Buckets};
use super::listed::ListedOrder;
use super::{Batching, Cursor, EpochList, Order, Row, RowId, Schedule, Shuffle, Steps};
use crate::dataset::strands::STRANDS;
use crate::rows::Data;
use crate::rows::blend::Blend;
use crate::rows::growth::{Epochs, History};

/// All that decides an order, beside the data.
#[derive(Clone, Copy)]
pub struct Ordering<'a> {
    pub batching: Batching,
    pub buckets: Option<&'a Arc<Buckets>>,
    pub list: Option<&'a Arc<EpochList>>,
    pub history: &'a History,
}

#[derive(Clone)]
pub enum Sequence {
    Epochs(Schedule),
    Blended(Schedule, Arc<Blend>, Arc<[Epochs]>),
    Bucketed(Arc<BucketOrder>),
    Listed(Arc<ListedOrder>),
}

/// Lists the rows of steps. It is fastest if the steps are asked for in order.
pub struct StepRows {
    sequence: Sequence,
    epochs: Option<Steps>,
    blended: Option<BlendOrder>,
}

impl Sequence {
    /// Chooses the order for the data. The data must not be streamed, unless there are buckets or lists, which then
    /// refuse it.
    pub fn new(data: &Data, Ordering { batching, buckets, list, history }: Ordering<'_>) -> Result<Self> {
        let sizes = Epochs::of_sources(data, history);
        if batching.shuffle == Shuffle::Listed {
            ensure!(
                matches!(data, Data::Rows(_)),
                Usage,
                "order= needs numbered rows; index a streamed dataset, or in place of a Blend give \
                 sl.Dataset([first, second]), whose rows are numbered one after another"
            );
            ensure!(
                buckets.is_none(),
                Usage,
                "order= decides the batches, so it takes no buckets; sort within the array"
            );
            ensure!(
                batching.steps.is_none(),
                Usage,
                "order= decides the length of an epoch, so it takes no steps; return steps * batch_size * world_size rows"
            );
            return Ok(Self::Listed(Arc::new(ListedOrder::new(batching, &sizes[0], list.cloned())?)));
        }
        Ok(match (data, buckets) {
            (_, Some(buckets)) => {
                Self::Bucketed(Arc::new(BucketOrder::new(data, sizes, buckets.clone(), batching)?))
            }
            (Data::Rows(_), None) => Self::Epochs(Schedule::new(batching, sizes[0].clone())?),
            (Data::Blended(blend), None) => {
                let steps = batching.steps.or(Some(batching.steps_for(blend.size())));
                Self::Blended(Schedule::endless(Batching { steps, ..batching })?, blend.clone(), sizes)
            }
            (Data::Streamed(_), None) => unreachable!("a stream has its own schedule"),
        })
    }

    pub fn order(&self) -> &dyn Order {
        match self {
            Self::Epochs(schedule) | Self::Blended(schedule, ..) => schedule,
            Self::Bucketed(order) => &**order,
            Self::Listed(order) => &**order,
        }
    }

    pub fn batching(&self) -> &Batching {
        self.order().batching()
    }

    /// Returns the number of strands that this rank reads at once.
    pub(crate) fn open_strands(&self) -> u64 {
        match self {
            Self::Epochs(schedule) => schedule.open_strands(),
            Self::Listed(_) => STRANDS,
            Self::Blended(schedule, blend, _) => schedule.open_strands() * blend.sources().len() as u64,
            Self::Bucketed(order) => order.open_strands(),
        }
    }

    pub(crate) fn step_rows(&self) -> StepRows {
        StepRows { sequence: self.clone(), epochs: None, blended: None }
    }

    /// Returns the place after the step at `at`. After an iteration's last step, it is the next one's start.
    pub fn advance(&self, at: Cursor) -> Result<Cursor> {
        match self {
            Self::Epochs(schedule) | Self::Blended(schedule, ..) => Ok(schedule.advance(at)),
            Self::Bucketed(order) => order.advance(at),
            Self::Listed(order) => order.advance(at),
        }
    }

    /// Returns which of `count` portions each of the rows of the step at `at` is in.
    pub fn owners(&self, at: Cursor, rows: &[Row], count: u64) -> Result<Vec<u64>> {
        match self {
            Self::Epochs(schedule) | Self::Blended(schedule, ..) => Ok(schedule.owners(at, count)),
            Self::Bucketed(order) => Ok(rows.iter().map(|&row| order.owner(at, row, count)).collect()),
            Self::Listed(order) => order.owners(at, count),
        }
    }

    /// Returns the places of the step's rows that are known to be bad before they are read, each with the reason.
    pub(crate) fn unfit_rows(&self, at: Cursor, rows: &[Row]) -> Result<Vec<(usize, String)>> {
        match self {
            Self::Epochs(_) | Self::Blended(..) | Self::Listed(_) => Ok(Vec::new()),
            Self::Bucketed(order) => order.unfit_rows(at, rows),
        }
    }

    /// Returns the row to try in place of a bad row of the step at `at`. In a blend it comes from the same source, and in a
    /// bucket it has a similar size.
    pub(crate) fn substitute(&self, at: Cursor, bad: Row, attempt: u64) -> Result<Option<Row>> {
        let RowId { source, index, epoch, .. } = bad.id;
        let shape = match self {
            Self::Epochs(schedule) => schedule.shape(at, epoch),
            Self::Blended(schedule, blend, sizes) => {
                let source = usize::from(source);
                source_shape((&blend.sources()[source], &sizes[source]), &schedule.batching, at.lanes, epoch)
            }
            Self::Listed(order) => return order.substitute(at, bad, attempt),
            Self::Bucketed(order) => return order.substitute(at, bad, attempt),
        };
        Ok(shape.substitute(index, attempt).map(|index| bad.replaced_by(index)))
    }
}

impl StepRows {
    /// Returns this rank's rows in the step at `at`.
    pub fn rows(&mut self, at: Cursor) -> Result<Vec<Row>> {
        match &self.sequence {
            Sequence::Listed(order) => order.rows(at),
            Sequence::Epochs(schedule) => {
                Ok(self.epochs.get_or_insert_with(|| Steps::new(schedule.clone())).rows(at))
            }
            Sequence::Blended(schedule, blend, sizes) => {
                self.blended.take_if(|order| order.lanes() != at.lanes);
                blend.check_has_sources_from(at.position)?;
                let new = || BlendOrder::new(blend.clone(), sizes.clone(), schedule.batching, at.lanes);
                let order = self.blended.get_or_insert_with(new);
                Ok(schedule.rows(at, |_, position| order.row(position)))
            }
            Sequence::Bucketed(order) => order.rows(at),
        }
    }
}
