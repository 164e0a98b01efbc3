//! Bytes at a location: a local path, an object store or a web server.
//!
//! [`Location`] has the blocking operations that opening and packing need. [`Object`] reads ranges
//! of one version of a file, which is all that an epoch needs.

mod aws;
mod client;
mod failure;
pub mod local;
mod location;
pub mod net;
mod object;
mod options;
mod reader;
mod remote;
mod retry;
mod upload;

pub use failure::redact;
pub use location::{Listed, Location, Locator};
pub use object::{Object, Parts};
pub use options::StorageOptions;
pub use reader::Reader;
pub use upload::Upload;
