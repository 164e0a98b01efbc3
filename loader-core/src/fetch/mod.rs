//! Reads sample data and checks it. No other module does, and this one knows nothing of fields.
//!
//! The order is known, so plans come a window at a time, and the `Fetcher` gives each read a route:
//!
//! | The bytes are | Route |
//! | --- | --- |
//! | in the page cache | copied from a mapping (`files`) by the thread that decodes them, and checked as they land |
//! | on a disk of this machine, and large | read a few `chunks` ahead by the thread that decodes them |
//! | anywhere else | merged into long spans (`coalesce`), and fetched ahead (`spans`) within a byte `budget` |
//!
//! A disk is read directly, unless it is worth filling the `page_cache` for the next epoch.
//!
//! A decoding thread then gets each row of a [`FetchedBatch`] as a [`RowView`] from its own [`RowReader`].
//!
//! Three kinds of read cannot be planned, and are made when they are asked for: a [`stream`], the parts of a
//! [`MemberFile`] that has no seek table, and the single samples and lists of lengths of [`direct`].

mod array_member;
mod budget;
mod chunks;
mod coalesce;
pub(crate) mod config;
pub mod direct;
mod files;
mod kept_blocks;
mod member_file;
mod page_cache;
mod pipe;
mod reader;
mod router;
mod row;
pub(crate) mod shuffle_buffer;
mod spans;
pub mod stream;
pub(crate) mod tables;
mod view;

use std::sync::Arc;

use loader_base::Error;

pub(crate) use self::array_member::ArrayMember;
use self::budget::Piece;
use self::files::ShardFile;
pub(crate) use self::files::ShardFiles;
pub use self::member_file::{MemberFile, MemberReads};
use self::page_cache::DiskPolicy;
pub(crate) use self::router::Fetcher;
pub use self::row::RowReader;
pub(crate) use self::row::{LARGE_ROW, MemberLoader};
pub use self::view::{Member, RowView};
use crate::dataset::Shard;
use crate::plan::{BatchPlan, Read};

/// How the bytes of one read arrive.
#[derive(Clone)]
enum Route {
    /// The decoding thread reads them from the file, unless the plan holds them already.
    Direct,
    Prefetched(Arc<Piece>),
    Chunked(Arc<DiskPolicy>),
    /// Its shard could not be opened.
    Failed(Error),
}

/// For each shard of a window, its file if that is being kept mapped or open.
type WindowFiles = Arc<[Option<Arc<ShardFile>>]>;

/// A plan whose bytes have come, or are on their way. Dropping it frees them.
pub struct FetchedBatch {
    pub plan: Arc<BatchPlan>,
    /// One for each of the plan's reads.
    routes: Vec<Route>,
    files: WindowFiles,
}

impl FetchedBatch {
    /// Wraps a plan of which nothing is read ahead.
    pub fn direct(plan: BatchPlan) -> Self {
        let routes = plan.reads.iter().map(|_| Route::Direct).collect();
        Self { plan: Arc::new(plan), routes, files: Arc::default() }
    }

    /// Returns the first shard whose bytes have not come.
    pub(crate) fn awaited_shard(&self) -> Option<&Shard> {
        self.plan.reads.iter().map(Read::range).zip(&self.routes).find_map(|pair| match pair {
            (Some(range), Route::Prefetched(piece)) if !piece.has_come() => {
                Some(&*self.plan.shards[range.shard as usize])
            }
            _ => None,
        })
    }
}
