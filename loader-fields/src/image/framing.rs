//! How a field frames its image: the geometry of each view, in each bucket. A field that is like another has its copy.

use loader_base::Result;
use loader_base::random::Key;
use serde::Deserialize;

use super::geometry::{Crop, Geometry, View, view_key};

#[derive(Clone, Deserialize)]
pub struct Framing {
    pub geometry: Geometry,
    /// The buckets' sizes, if each batch takes one of them. `geometry` then has the first.
    #[serde(default)]
    pub sizes: Vec<[u32; 2]>,
    /// The number of views. If it is given, the output has an axis for them.
    #[serde(default)]
    pub views: Option<usize>,
}

impl Framing {
    pub fn check(&self) -> Result<()> {
        (0..self.sizes.len().max(1)).try_for_each(|bucket| self.geometry_in(bucket).check())
    }

    pub(crate) fn geometry_in(&self, bucket: usize) -> Geometry {
        Geometry { size: self.sizes.get(bucket).copied().or(self.geometry.size), ..self.geometry }
    }

    /// Returns the views of an image of this width and height.
    pub fn views(&self, [width, height]: [u32; 2], key: Key, bucket: usize) -> Result<Vec<View>> {
        let (geometry, count) = (self.geometry_in(bucket), self.views.unwrap_or(1));
        let view = |number: usize| {
            let view = geometry.view(width, height, view_key(key, number))?;
            let is_spread = geometry.crop == Some(Crop::Spread) && count > 1;
            Ok(if is_spread { view.moved_to(number as f64 / (count - 1) as f64) } else { view })
        };
        (0..count).map(view).collect()
    }

    /// Returns the shape of a row, given that of one view.
    pub fn shape(&self, of_a_view: &[usize]) -> Vec<usize> {
        self.views.iter().chain(of_a_view).copied().collect()
    }
}
