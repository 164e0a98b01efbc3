//! Keeps the pages that were read last, within one limit for the whole process.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, Weak};

use arc_swap::ArcSwapOption;
use loader_base::process::PerProcess;
use loader_base::sync::Mutex;
use loader_format::in_place::Page;

/// This holds about two pages for each strand of a shuffled epoch.
const MAX_KEPT_BYTES: usize = 64 << 20;

static QUEUE: LazyLock<PerProcess<Mutex<Queue>>> = LazyLock::new(PerProcess::default);

type Slots = [ArcSwapOption<Page>];

/// Lists the kept pages from the oldest on, each with its shard's slots, its number and its size.
#[derive(Default)]
struct Queue {
    pages: VecDeque<(Weak<Slots>, usize, usize)>,
    bytes: usize,
}

/// Has a slot for each page of one shard. Finding a page takes no lock.
pub struct KeptPages(Arc<Slots>);

impl KeptPages {
    pub fn new(count: usize) -> Self {
        Self((0..count).map(|_| ArcSwapOption::empty()).collect())
    }

    pub fn get(&self, number: usize) -> Option<Arc<Page>> {
        self.0[number].load_full()
    }

    /// Runs `read` on a page if it is kept, which is cheaper than [`get`](Self::get).
    #[inline]
    pub fn with<T>(&self, number: usize, read: impl FnOnce(&Page) -> T) -> Option<T> {
        self.0[number].load().as_deref().map(read)
    }

    pub fn keep(&self, number: usize, page: Page) -> Arc<Page> {
        let page = Arc::new(page);
        if self.0[number].swap(Some(page.clone())).is_some() {
            return page;
        }
        let queue = QUEUE.get();
        let mut queue = queue.lock();
        queue.pages.push_back((Arc::downgrade(&self.0), number, page.memory()));
        queue.bytes += page.memory();
        while queue.bytes > MAX_KEPT_BYTES
            && let Some((slots, number, bytes)) = queue.pages.pop_front()
        {
            slots.upgrade().inspect(|slots| slots[number].store(None));
            queue.bytes -= bytes;
        }
        page
    }
}
