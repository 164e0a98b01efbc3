//! The plainest rows: each is one sample of a dataset.

use std::any::Any;
use std::sync::Arc;

use loader_base::Result;
use loader_format::Digest;
use loader_format::values::Values;

use super::{RowCache, RowShape, Rows, Segment};
use crate::dataset::Dataset;
use crate::dataset::selection::Bitmap;

pub struct Samples(pub Arc<Dataset>);

impl Samples {
    /// Returns the dataset, if these rows are just its samples.
    pub fn behind(rows: &Arc<dyn Rows>) -> Option<&Arc<Dataset>> {
        (&**rows as &dyn Any).downcast_ref::<Self>().map(|samples| &samples.0)
    }
}

impl Rows for Samples {
    fn dataset(&self) -> &Arc<Dataset> {
        &self.0
    }

    fn count(&self) -> u64 {
        self.0.samples()
    }

    fn digest(&self) -> Digest {
        self.0.digest()
    }

    fn shape(&self) -> &RowShape {
        &RowShape::Sample
    }

    fn segments(&self, row: u64, _: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        out.push(Segment::whole(row));
        Ok(())
    }

    fn sample_of(&self, row: u64) -> Option<u64> {
        Some(row)
    }

    fn before_append(&self, digest: Digest) -> Result<Option<Arc<dyn Rows>>> {
        Ok(self.0.before_append(|earlier, _| earlier == digest).map(|it| Arc::new(Self(it)) as _))
    }

    fn column(&self, name: &str, rows: &Bitmap) -> Result<Values> {
        self.0.column_of(name, rows)
    }
}
