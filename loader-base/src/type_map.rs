//! A place where each user keeps one value of its own type.

use std::any::Any;

#[derive(Default)]
pub struct TypeMap(Vec<Box<dyn Any + Send>>);

impl TypeMap {
    /// Returns the value of this type, which is made if there is none.
    pub fn get<T: Any + Send + Default>(&mut self) -> &mut T {
        let position = self.0.iter().position(|value| value.is::<T>()).unwrap_or_else(|| {
            self.0.push(Box::<T>::default());
            self.0.len() - 1
        });
        self.0[position].downcast_mut().expect("it was found by its type")
    }

    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }
}
