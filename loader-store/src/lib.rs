//! Bytes at a location: a local path, an object store or a web server.
//!
//! [`Location`] has the blocking operations that opening and packing need. [`Object`] reads ranges
//! of one version of a file, which is all that an epoch needs.

mod address;
mod aws;
mod azure;
pub mod cache;
mod client;
mod connector;
mod disk;
mod failure;
mod gcs;
mod guard;
mod hedge;
mod hub;
mod in_place;
mod lease;
pub mod local;
mod location;
mod lock;
pub mod mapping;
pub mod net;
mod object;
mod options;
mod reader;
mod relocation;
mod remote;
mod retry;
mod session;
mod throttle;
mod transport;
mod upload;
mod web;

pub use address::{split_query, split_version};
pub use failure::{if_found, redact, replaced};
pub use guard::Guard;
pub use in_place::{InPlace, InPlaceTar, LocalSources};
pub use location::{Listed, Location, Locator};
pub use lock::{Access, FolderLock};
pub use mapping::Mapping;
pub use object::{Object, Parts, ReadOptions};
pub use options::StorageOptions;
pub use reader::Reader;
pub use relocation::{Relocation, Role};
pub use upload::Upload;

/// The functions that parse text from users and servers, and make no request. They are public for the fuzz targets.
pub mod parsers {
    pub use super::address::Address;
    pub use super::azure::connection_string;
    pub use super::hub::split as hub_source;
    pub use super::throttle::requested_wait;
}
