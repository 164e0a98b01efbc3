//! How a field frames its image: the geometry of each view, in each bucket. A field that is like another has its copy.

use loader_base::Result;
use loader_base::random::Key;
use serde::Deserialize;

use super::geometry::{Geometry, View, view_key};

#[derive(Clone, Deserialize)]
pub struct Framing {
    pub geometry: Geometry,
    /// The sizes of the buckets, if each batch takes one of those. The geometry has the first.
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
        let geometry = self.geometry_in(bucket);
        (0..self.views.unwrap_or(1)).map(|view| geometry.view(width, height, view_key(key, view))).collect()
    }

    /// Returns the shape of a row, given that of one view.
    pub fn shape(&self, of_a_view: &[usize]) -> Vec<usize> {
        self.views.iter().chain(of_a_view).copied().collect()
    }
}
