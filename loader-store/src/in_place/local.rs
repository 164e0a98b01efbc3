//! Copies bytes of the tar straight from mappings of its source files, for data that is in the page cache.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use loader_base::Result;
use loader_format::checksum::{Reuse, copy_and_sum};
use loader_format::crc32c;
use loader_format::in_place::{Page, Part, Reference};

use super::{Contents, InPlace};
use crate::{Guard, Mapping, ReadOptions};

/// A process may have 65,530 mappings of any kind. Files beyond this number are opened for each read.
const MAX_MAPPINGS: usize = 16_384;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// The files of a shard that is all on this machine.
pub struct LocalSources {
    shard: Arc<InPlace>,
    /// Each file is mapped when it is first read, if it can be.
    mappings: Box<[OnceLock<Option<Mapping>>]>,
}

impl LocalSources {
    /// Returns `None` if the shard or its source is remote.
    pub fn open(shard: &Arc<InPlace>) -> Result<Option<Self>> {
        if !shard.is_local() {
            return Ok(None);
        }
        let mappings = (0..=shard.sources()?.len()).map(|_| OnceLock::new()).collect();
        Ok(Some(Self { shard: shard.clone(), mappings }))
    }

    #[inline]
    fn contents(&self) -> &Contents {
        self.shard.contents.get().expect("opening has loaded them")
    }

    /// Returns a file's mapping, and the offset in the file where that begins. A file that cannot be opened has none.
    #[inline]
    fn mapping(&self, file: u32) -> Option<(&Mapping, u64)> {
        let used = self.contents().table.used(file)?;
        let map = || {
            let opened = self.contents().files[file as usize].open().ok()??;
            let is_whole = opened.metadata().ok()?.len() >= used.end;
            (is_whole && MAPPINGS.load(Relaxed) < MAX_MAPPINGS).then_some(())?;
            Mapping::new(&opened, used.clone()).inspect(|_| {
                MAPPINGS.fetch_add(1, Relaxed);
            })
        };
        Some((self.mappings[file as usize].get_or_init(map).as_ref()?, used.start))
    }

    /// Returns whether the files seem to be mappable, going by the last one.
    pub fn are_mapped(&self) -> bool {
        self.mapping(self.mappings.len() as u32 - 1).is_some()
    }

    pub fn mapped_size(&self) -> u64 {
        self.mappings.iter().filter_map(|it| it.get()?.as_ref()).map(Mapping::size).sum()
    }

    /// Returns the file that has the longest part of these bytes of the tar, and the offset of that part. A short range is
    /// lengthened, because a label says nothing of the large values beside it.
    pub fn longest_stored(&self, bytes: &Range<u64>) -> Option<(&Path, u64)> {
        const SHORTEST: u64 = 16 << 10;
        let bytes = &(bytes.start..bytes.end.max(bytes.start + SHORTEST));
        let pages = self.shard.wait(self.shard.pages(bytes, &Arc::default())).ok()?;
        let parts = pages.iter().flat_map(|page| page.parts(bytes));
        let stored = parts
            .filter_map(|(_, part)| if let Part::Stored(file, it) = part { Some((file, it)) } else { None });
        let (file, reference) = stored.max_by_key(|(_, reference)| reference.length())?;
        Some((self.contents().files[file as usize].location.path()?, reference.stored().start))
    }

    /// Returns a mapping that has these bytes of the tar in one piece and their offset in it, if their page is at hand.
    #[inline]
    pub fn in_one_piece(&self, bytes: &Range<u64>) -> Option<(&Mapping, u64)> {
        let Contents { table, pages, .. } = self.contents();
        let find = |page: &Page| match page.parts(bytes).next()? {
            (_, Part::Stored(file, it)) if it.is_plain() && it.length() == bytes.end - bytes.start => {
                self.mapping(file).map(|(mapping, origin)| (mapping, it.stored().start - origin))
            }
            _ => None,
        };
        pages.with(table.pages_of(bytes).start, find)?
    }

    /// Starts to bring these bytes into the CPU's cache, if their page is at hand.
    #[inline]
    pub fn prefetch(&self, bytes: Range<u64>) {
        let Contents { table, pages, .. } = self.contents();
        pages.with(table.pages_of(&bytes).start, |page| {
            for (_, part) in page.parts(&bytes) {
                if let Part::Stored(file, reference) = part
                    && reference.is_plain()
                    && let Some((mapping, origin)) = self.mapping(file)
                {
                    mapping.prefetch(reference.stored().start - origin..reference.stored().end - origin);
                }
            }
        });
    }

    /// Fills `out` from this offset of the tar, and returns its checksum.
    #[inline]
    pub fn copy_and_sum(&self, guard: Guard, offset: u64, out: &mut [u8], reuse: Reuse) -> Result<u32> {
        let Contents { table, pages, .. } = self.contents();
        let range = offset..offset + out.len() as u64;
        // Plain bytes are summed as they are copied. After any other part, the sum is taken at the end.
        let mut sum = Some(0);
        for number in table.pages_of(&range) {
            let mut copy = |page: &Page| {
                page.parts(&range).try_for_each(|(place, part)| {
                    self.copy_part(guard, &part, &mut out[place], sum, reuse).map(|after| sum = after)
                })
            };
            match pages.with(number, &mut copy) {
                Some(copied) => copied?,
                None => {
                    let loaded = self.shard.wait(self.shard.pages(&range, &Arc::default()))?;
                    copy(&loaded[number - table.pages_of(&range).start])?;
                }
            }
        }
        Ok(sum.unwrap_or_else(|| crc32c(out)))
    }

    /// Fills `out` with a part. Returns the checksum with those bytes added, if that came with the copy.
    #[inline]
    fn copy_part(
        &self,
        guard: Guard,
        part: &Part<'_>,
        out: &mut [u8],
        sum: Option<u32>,
        reuse: Reuse,
    ) -> Result<Option<u32>> {
        match (part, sum) {
            (Part::Inline(bytes), Some(sum)) => return Ok(Some(copy_and_sum(sum, bytes, out, reuse))),
            (Part::Stored(file, reference), _) => match self.mapping(*file) {
                Some((mapping, origin)) if reference.is_plain() => {
                    let offset = reference.stored().start - origin;
                    let after = mapping.copy_and_sum(guard, sum.unwrap_or(0), offset, out, reuse);
                    return Ok(sum.and(Some(after)));
                }
                _ => self.decode(guard, *file, reference, out)?,
            },
            _ => part.write(out),
        }
        Ok(None)
    }

    fn decode(&self, guard: Guard, file: u32, reference: &Reference, out: &mut [u8]) -> Result<()> {
        let range = reference.stored();
        if let Some((mapping, origin)) = self.mapping(file) {
            let mut stored = vec![0; (range.end - range.start) as usize];
            mapping.copy(guard, range.start - origin, &mut stored);
            reference.decode(&stored, out);
            return Ok(());
        }
        let (file, options) = (&self.contents().files[file as usize], ReadOptions::default());
        reference.decode(&self.shard.wait(self.shard.fetch(file, vec![range], &options))?[0], out);
        Ok(())
    }
}

impl Drop for LocalSources {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(self.mappings.iter().filter_map(|it| it.get()?.as_ref()).count(), Relaxed);
    }
}
