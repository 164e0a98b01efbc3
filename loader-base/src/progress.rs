//! How long work reports on itself, without knowing who is looking.

pub trait Progress: Sync {
    /// Starts a stage of `total` bytes.
    fn begin(&self, _stage: &str, _total: u64) {}
    fn advance(&self, _bytes: u64) {}
}

/// Nobody is looking.
impl Progress for () {}
