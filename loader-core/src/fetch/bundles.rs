//! Small samples of warm files, read several at a time.
//!
//! A system call costs more than copying a few KB, so the neighbouring samples that a window needs are
//! read as one stretch. The first thread to need a sample reads its bundle of stretches, and checks them
//! while they are in the CPU's cache. If anything is wrong, each is read by itself and gives its own error.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use foldhash::{HashMap, HashMapExt};

use super::{Opened, Want, Way};
use crate::format::crc32c;
use crate::pool::{Buffer, Pool};

/// Larger samples gain less from a shared call than they lose by leaving the CPU's cache.
pub const LARGEST_SAMPLE: u64 = 12 << 10;
/// A window is long enough for stretches of about this size. Longer ones gain no more than they cost in memory.
pub const USUAL_STRETCH: u64 = 32 << 10;
const LONGEST_STRETCH: u32 = 64 << 10;
const BUNDLE: u32 = 256 << 10;

/// A sample of a stretch, and the place of the next one in the list of all.
struct Link {
    length: u32,
    crc: u32,
    next: Option<u32>,
}

struct Stretch {
    shard: u32,
    offset: u64,
    length: u32,
    links: (u32, u32),
    /// Its bundle, and its offset there.
    place: Option<(u32, u32)>,
}

struct Bundle {
    stretches: Range<usize>,
    size: u32,
    bytes: OnceLock<Option<Buffer>>,
}

/// One window's bundles, which are freed together.
#[derive(Default)]
pub struct Bundles {
    pool: Pool,
    links: Vec<Link>,
    stretches: Vec<Stretch>,
    bundles: Vec<Bundle>,
}

impl Bundles {
    /// Bundles up to `limit` bytes of the rows that would be read directly.
    pub fn plan<'a>(
        wants: impl ExactSizeIterator<Item = &'a mut Want>,
        shards: &[Opened],
        pool: Pool,
        mut limit: u64,
    ) -> Self {
        let (mut links, mut stretches) = (Vec::<Link>::with_capacity(wants.len()), Vec::<Stretch>::new());
        let (mut ends, mut members) = (HashMap::with_capacity(4096), Vec::with_capacity(wants.len()));
        for want in wants {
            let (shard, entry, link) = (want.shard, want.entry, links.len() as u32);
            let is_open = matches!(want.way, Way::Direct) && shards[shard as usize].file.is_some();
            if !is_open || entry.length > limit.min(4 * LARGEST_SAMPLE) {
                continue;
            }
            let before = ends.remove(&(shard, entry.offset));
            let number = before.filter(|&it: &usize| stretches[it].length < LONGEST_STRETCH);
            let number = number.unwrap_or_else(|| {
                let links = (link, link);
                stretches.push(Stretch { shard, offset: entry.offset, length: 0, links, place: None });
                stretches.len() - 1
            });
            let stretch = &mut stretches[number];
            if stretch.length > 0 {
                links[std::mem::replace(&mut stretch.links.1, link) as usize].next = Some(link);
            }
            links.push(Link { length: entry.length as u32, crc: entry.crc, next: None });
            members.push((want, number, stretch.length));
            ends.insert((shard, entry.range().end), number);
            stretch.length += entry.length as u32;
            limit -= entry.length;
        }

        let mut bundles = Vec::<Bundle>::new();
        for (at, stretch) in stretches.iter_mut().enumerate().filter(|(_, it)| it.links.0 != it.links.1) {
            if bundles.last().is_none_or(|bundle| bundle.size >= BUNDLE) {
                bundles.push(Bundle { stretches: at..at, size: 0, bytes: OnceLock::new() });
            }
            let number = bundles.len() - 1;
            let bundle = &mut bundles[number];
            stretch.place = Some((number as u32, bundle.size));
            (bundle.stretches.end, bundle.size) = (at + 1, bundle.size + stretch.length);
        }
        for (want, stretch, inside) in members {
            if let Some((bundle, start)) = stretches[stretch].place {
                want.way = Way::Bundled { bundle, offset: start + inside };
            }
        }
        Self { pool, links, stretches, bundles }
    }

    /// A bundle's checked bytes, once it has been read. They are `None` if that failed.
    pub fn bytes(&self, bundle: u32) -> Option<Option<&[u8]>> {
        self.bundles[bundle as usize].bytes.get().map(Option::as_deref)
    }

    /// Reads a bundle unless another thread does, and gives the calls and bytes that this took.
    pub fn read(&self, bundle: u32, shards: &[Opened]) -> (u64, u64) {
        let (bundle, mut calls, mut total) = (&self.bundles[bundle as usize], 0, 0);
        bundle.bytes.get_or_init(|| {
            let mut buffer = self.pool.take(bundle.size.into()).ok()?;
            for stretch in &self.stretches[bundle.stretches.clone()] {
                let Some((_, start)) = stretch.place else { continue };
                let bytes = &mut buffer[start as usize..][..stretch.length as usize];
                shards[stretch.shard as usize].file.as_ref()?.read_exact_at(bytes, stretch.offset).ok()?;
                (calls, total) = (calls + 1, total + bytes.len() as u64);
                let (mut rest, mut next) = (&bytes[..], Some(stretch.links.0));
                while let Some(link) = next.map(|link| &self.links[link as usize]) {
                    next = link.next;
                    (crc32c(rest.split_off(..link.length as usize)?) == link.crc).then_some(())?;
                }
            }
            Some(buffer)
        });
        (calls, total)
    }
}

/// Starts to bring bytes into the CPU's cache.
pub fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        #[allow(unsafe_code)]
        // SAFETY: every x86-64 processor has the instruction, which changes no memory and cannot fault.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast());
        }
    }
    let _ = bytes;
}
