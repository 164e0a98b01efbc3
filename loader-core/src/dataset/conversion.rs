//! Lets a caller open sources that are not tars. The core knows no other format.

use std::sync::Arc;

use loader_base::Result;
use loader_base::stats::Meter;
use loader_format::manifest::{Manifest, SourceColumn};
use loader_store::{Location, Locator};

use super::OpenOptions;
use super::splits::Split;

/// A source that has no shards.
pub enum OtherSource {
    Folder(Location),
    Files(Vec<Location>),
}

/// The form in which such a source can be read.
pub enum Converted {
    /// The shards are in these other folders, and the split is still to be chosen if there is one.
    Folders(Vec<Location>, Option<Split>),
    /// The source has been indexed into `folder`.
    Indexed {
        folder: Location,
        manifest: Box<Manifest>,
        /// If the source's tokens are not divided into documents, this says how to divide them.
        undivided: Option<String>,
    },
    Streamed {
        files: Vec<Location>,
        reader: Arc<dyn SampleReader>,
        classes: Option<Vec<String>>,
    },
}

pub trait Converter {
    /// Returns whether this names a file of another format. `is_listed` says that it is known not to be a remote prefix.
    fn takes(&self, file: &Location, is_listed: bool) -> Result<bool>;

    /// Returns a form of the source that can be read, or an error that says what the source is.
    fn convert(&self, source: OtherSource, options: &OpenOptions, locator: &mut Locator)
    -> Result<Converted>;
}

/// Takes a sample's key, and the extension and the bytes of each of its members.
pub type TakeSample<'a> = &'a mut dyn FnMut(&str, &[(String, Vec<u8>)]) -> Result<()>;

/// Makes samples of files that are streamed.
pub trait SampleReader: Send + Sync {
    fn columns(&self) -> &[SourceColumn];

    /// Hands `take` each sample of a file in order. About `ahead` bytes may be fetched before they are needed.
    fn read(&self, file: &Location, ahead: u64, meter: &Arc<Meter>, take: TakeSample<'_>) -> Result<()>;
}
