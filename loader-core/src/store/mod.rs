//! Bytes at a location: a local path, an object store or a web server.
//!
//! [`Location`] has the blocking operations that opening and packing need. [`Object`] reads ranges
//! of one version of a file, which is all that an epoch needs.

mod aws;
mod client;
pub mod disk;
mod failure;
mod guard;
pub mod local;
mod location;
pub mod mapping;
pub mod net;
mod object;
mod options;
mod reader;
mod remote;
mod retry;
mod upload;

pub use failure::redact;
pub use guard::Guard;
pub use location::{Listed, Location, Locator};
pub use mapping::Mapping;
pub use object::{Object, Parts, ReadOptions};
pub use options::StorageOptions;
pub use reader::Reader;
pub use upload::Upload;
