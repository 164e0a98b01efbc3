//! Gets the bytes of planned reads, and checks them. It knows nothing of fields.
//!
//! The order is known, so plans come a window at a time, and the [`Fetcher`] gives each read a route:
//!
//! | The bytes are | Route |
//! | --- | --- |
//! | in the page cache | copied from a mapping (`files`) by the thread that decodes them, and checked as they land |
//! | the same, small, and not to be mapped | read several at a time (`bundles`), by the first thread that needs one |
//! | anywhere else | merged into long spans (`coalesce`), and fetched ahead (`spans`) within a byte `budget` |
//!
//! Spans come from a disk directly, unless the `page_cache` could keep them for the next epoch.
//!
//! A decoding thread then takes each row of a [`FetchedBatch`] through its own [`RowReader`].

mod budget;
mod bundles;
mod coalesce;
mod files;
mod page_cache;
mod reader;
mod router;
mod row;
mod spans;

use std::sync::Arc;

use loader_base::Error;

use self::budget::Piece;
use self::bundles::Bundles;
use self::files::ShardFile;
pub use self::router::Fetcher;
pub use self::row::{LARGE_ROW, MemberRow, RowReader};
use crate::dataset::Shard;
use crate::plan::{BatchPlan, Read};

/// How the bytes of one read arrive.
#[derive(Clone)]
enum Route {
    /// From the file or, if the plan has them, from there.
    Direct,
    Bundled {
        bundle: u32,
        offset: u32,
        length: u32,
    },
    Prefetched(Arc<Piece>),
    /// Its shard could not be opened.
    Failed(Arc<Error>),
}

/// What the batches of one window share.
#[derive(Default)]
struct Window {
    /// For each of the window's shards, its file if that is being kept mapped or open.
    files: Vec<Option<Arc<ShardFile>>>,
    bundles: Bundles,
}

/// A plan whose bytes have come, or are on their way. Dropping it frees them.
pub struct FetchedBatch {
    pub plan: Arc<BatchPlan>,
    /// One for each of the plan's reads.
    routes: Vec<Route>,
    window: Arc<Window>,
}

impl FetchedBatch {
    /// A batch of which nothing is read ahead.
    pub fn direct(plan: BatchPlan) -> Self {
        let routes = plan.reads.iter().map(|_| Route::Direct).collect();
        Self { plan: Arc::new(plan), routes, window: Arc::default() }
    }

    /// The first shard whose bytes have not come.
    pub fn awaited_shard(&self) -> Option<&Shard> {
        self.plan.reads.iter().zip(&self.routes).find_map(|pair| match pair {
            (Read::Range(range), Route::Prefetched(piece)) if !piece.has_come() => {
                Some(&*self.plan.shards[range.shard as usize])
            }
            _ => None,
        })
    }
}
