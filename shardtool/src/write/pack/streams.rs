//! Tars that can only be read from their start, and are too large to be copied whole.
//!
//! They are listed first, so that the pack is planned as that of plain tars is. Their samples are then shuffled in
//! piles of neighbours, and the members of one pile at a time are copied to a spool.

use std::io::{self, BufRead, Read};

use foldhash::HashMap;
use loader_base::random::{Key, Permutation};
use loader_base::{Result, ensure, interrupt};
use loader_format::compression;
use loader_format::scan::read_error;
use loader_store::Reader;

use super::formats::spool::Spool;
use super::input::{Container, Input, Origin};
use super::plan::PlannedSample;

/// The next pile often goes on in a tar where this one stopped, so the streams that got furthest stay open.
const KEPT_OPEN: usize = 4;
const SKIP_STEP: u64 = 4 << 20;

/// Puts the tars in a random order, and keeps each tar's samples in their stored order.
pub(crate) fn sort_by_tar(samples: &mut [PlannedSample], input: &Input, key: Key) {
    let order = Permutation::new(key, input.containers.len() as u64);
    samples.sort_by_cached_key(|sample| {
        match input.files_of(sample).iter().max_by_key(|file| file.size).map(|file| file.origin) {
            Some(Origin::Streamed { container, offset } | Origin::Inside { container, offset }) => {
                (order.get(container.into()), offset)
            }
            _ => (0, 0),
        }
    });
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct TarExtent {
    container: u32,
    /// The member's offset in the decompressed tar.
    offset: u64,
    size: u64,
}

struct Stream {
    identity: String,
    input: Box<dyn BufRead + Send>,
    position: u64,
}

impl Stream {
    fn skip_to(&mut self, offset: u64) -> Result<()> {
        while self.position < offset {
            interrupt::check()?;
            let mut step = self.input.by_ref().take(SKIP_STEP.min(offset - self.position));
            let count = io::copy(&mut step, &mut io::sink()).map_err(|it| read_error(self.position, it))?;
            ensure!(count > 0, Data, "it is shorter than when it was listed; run the command again");
            self.position += count;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Streams(Vec<Stream>);

impl Streams {
    /// Returns a stream of this tar that has not passed `offset`.
    fn open(&mut self, container: &Container, offset: u64) -> Result<Stream> {
        let location = &container.object.location;
        let identity = location.identity();
        match self.0.iter().position(|it| it.identity == identity && it.position <= offset) {
            Some(found) => Ok(self.0.swap_remove(found)),
            None => {
                let reader = Reader::of_tar(location, container.object.in_place().map(|it| &it.tar))?;
                Ok(Stream { identity, input: compression::plain(reader)?, position: 0 })
            }
        }
    }

    /// Copies the members at these offsets, and says where each now is.
    fn copy(
        &mut self,
        container: &Container,
        members: &[TarExtent],
        spool: &mut Spool,
    ) -> Result<Vec<Origin>> {
        let mut stream = self.open(container, members[0].offset)?;
        let mut origins = Vec::new();
        for &TarExtent { offset, size, .. } in members {
            stream.skip_to(offset)?;
            origins.push(spool.copy(stream.input.by_ref().take(size), size)?);
            stream.position += size;
        }
        ensure!(
            container.object.location.version()? == container.changed,
            Data,
            "it changed while it was being packed; run the command again once nothing writes to it"
        );
        self.0.push(stream);
        self.0.sort_by_key(|stream| std::cmp::Reverse(stream.position));
        self.0.truncate(KEPT_OPEN);
        Ok(origins)
    }

    /// Copies all streamed members of `input` to the spool, so that they can be read in any order.
    pub(crate) fn spool(&mut self, input: &mut Input, mut spool: Spool) -> Result<()> {
        let place = |origin, size| match origin {
            Origin::Streamed { container, offset } => Some(TarExtent { container, offset, size }),
            _ => None,
        };
        let mut members: Vec<_> =
            input.files.iter().filter_map(|file| place(file.origin, file.size)).collect();
        members.sort_unstable();
        // Links share the bytes of their targets.
        members.dedup();
        // Streams that are open come first, before others take their place.
        let mut by_tar: Vec<_> = members.chunk_by(|one, next| one.container == next.container).collect();
        by_tar.sort_by_cached_key(|members| {
            let identity = input.containers[members[0].container as usize].object.location.identity();
            !self.0.iter().any(|stream| stream.identity == identity)
        });
        let mut spooled = HashMap::default();
        for members in by_tar {
            let container = &input.containers[members[0].container as usize];
            let origins =
                self.copy(container, members, &mut spool).map_err(|it| it.at(&container.object.location))?;
            spooled.extend(members.iter().copied().zip(origins));
        }
        for file in &mut input.files {
            file.origin = place(file.origin, file.size).map_or(file.origin, |member| spooled[&member]);
        }
        input.spool = spool.finish()?;
        Ok(())
    }
}
