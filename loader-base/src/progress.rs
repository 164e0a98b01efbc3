//! How long work reports on itself, without knowing who is looking.

pub trait Progress: Sync {
    /// A stage of `total` bytes begins.
    fn begin(&self, _stage: &str, _total: u64) {}
    fn advance(&self, _bytes: u64) {}
}

/// Nobody is looking.
impl Progress for () {}
