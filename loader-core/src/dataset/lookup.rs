//! Looks up many samples in the indexes. The pages that are not in memory are loaded together.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use loader_base::stats::Meter;
use loader_base::{Error, Result};
use loader_store::net;

use super::Shard;
use super::pages::{IndexPages, Page};

/// The pages of indexes that are asked for at once.
const INDEX_REQUESTS: usize = 64;
/// Local pages are read one by one on the planning thread for this long, and this much more for each.
const LOCAL_PAGES_TIME: Duration = Duration::from_millis(20);
const LOCAL_PAGE_TIME: Duration = Duration::from_micros(50);

/// The shards of a window, each listed once.
#[derive(Default)]
pub struct ShardList {
    pub shards: Vec<Arc<Shard>>,
    places: HashMap<u64, u32>,
}

impl ShardList {
    #[inline]
    pub(crate) fn place_of(&mut self, shard: &Arc<Shard>) -> u32 {
        *self.places.entry(shard.id).or_insert_with(|| {
            self.shards.push(shard.clone());
            self.shards.len() as u32 - 1
        })
    }
}

/// A page of the index of one of the window's shards.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PageId {
    shard: u32,
    page: u64,
}

/// The reads that wait for a page, each with the place of its sample's record in that page.
type Waiters<W> = Vec<(W, usize)>;

pub struct Lookup<P, W> {
    pub pages: IndexPages<P>,
    lacking: HashMap<PageId, Waiters<W>>,
}

impl<P: Page, W: Send> Lookup<P, W> {
    pub fn new(pages: IndexPages<P>) -> Self {
        Self { pages, lacking: HashMap::default() }
    }

    /// Notes that `waiter` needs a row of the window's shard at `place`.
    pub fn defer(&mut self, shard: &Shard, place: u32, row: u64, waiter: W) {
        let (page, at) = shard.page_of(row);
        self.lacking.entry(PageId { shard: place, page }).or_default().push((waiter, at));
    }

    /// Loads the pages that are lacking, and gives each waiter its page and its place there, or its error.
    pub fn load(
        &mut self,
        shards: &[Arc<Shard>],
        meter: &Arc<Meter>,
        mut serve: impl FnMut(W, Result<(&P, usize), Error>),
    ) -> Result<()> {
        let mut take = |id: PageId, waiters: Waiters<W>, loaded: Result<(P, Vec<u8>)>| {
            let shard = &shards[id.shard as usize];
            let page = loaded.map(|loaded| self.pages.insert(shard, id.page, loaded));
            for (waiter, at) in waiters {
                serve(waiter, page.as_ref().map(|page| (page, at)).map_err(Error::clone));
            }
        };

        let mut deadline = Instant::now() + LOCAL_PAGES_TIME;
        let mut slow = Vec::new();
        for (id, waiters) in std::mem::take(&mut self.lacking) {
            let shard = &shards[id.shard as usize];
            if shard.index.is_plain_file() && Instant::now() < deadline {
                take(id, waiters, shard.blocks_blocking(shard.blocks(id.page), meter));
                deadline += LOCAL_PAGE_TIME;
            } else {
                slow.push((id, waiters));
            }
        }
        if slow.is_empty() {
            return Ok(());
        }

        let load = |(id, waiters): (PageId, _)| async move {
            let shard = &shards[id.shard as usize];
            (id, waiters, shard.load_blocks(shard.blocks(id.page), meter).await)
        };
        net::block_on(async {
            let mut loaded = stream::iter(slow).map(load).buffer_unordered(INDEX_REQUESTS);
            while let Some((id, waiters, page)) = loaded.next().await {
                take(id, waiters, page);
            }
            Ok(())
        })
    }
}
