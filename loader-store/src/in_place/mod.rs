//! Reads a shard that `pack --in-place` wrote as if it were the tar that it stands for.
//!
//! Everything above [`Object`] sees only that tar, so spans, the cache and the checksums need no case for it.

mod gather;
mod local;
mod pages;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use loader_base::stats::Meter;
use loader_base::{Error, Kind, Result, error, text};
use loader_format::Digest;
use loader_format::in_place::{self, BODY, HEAD, Page, Part, Table};
use serde::{Deserialize, Serialize};

use self::gather::Gathering;
pub use self::local::LocalSources;
use self::pages::KeptPages;
use super::{Location, Object, Parts, ReadOptions, net};

/// The most requests that one read has in flight.
const REQUESTS: usize = 8;
pub(crate) const REMEDY: &str =
    "restore it, or run `shardtool pack --in-place` again with --overwrite if the change was meant";

/// What a manifest says of such a shard. `L` is `String` when it is sent to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct InPlaceTar<L = Location> {
    /// The folder of the source files.
    pub root: L,
    pub size: u64,
    pub digest: Digest,
}

impl<L> InPlaceTar<L> {
    pub fn with_root<M>(&self, root: M) -> InPlaceTar<M> {
        InPlaceTar { root, size: self.size, digest: self.digest }
    }
}

pub struct InPlace {
    pub tar: InPlaceTar,
    /// The shard's own file.
    pub(crate) file: Arc<Object>,
    contents: OnceLock<Contents>,
}

struct Contents {
    table: Table,
    /// The shard's own file, and then the source files.
    files: Vec<Arc<Object>>,
    pages: KeptPages,
}

impl InPlace {
    pub(crate) fn new(file: Object, tar: InPlaceTar) -> Arc<Self> {
        Arc::new(Self { tar, file: Arc::new(file), contents: OnceLock::new() })
    }

    pub(crate) fn is_local(&self) -> bool {
        self.file.location.path().is_some() && self.tar.root.path().is_some()
    }

    /// Waits for work on this shard. If all its files are local, that work never yields.
    fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.is_local() {
            true => work.now_or_never().expect("local reads never yield"),
            false => net::block_on(work),
        }
    }

    async fn fetch(&self, file: &Arc<Object>, parts: Parts, options: &ReadOptions) -> Result<Vec<Bytes>> {
        let read = match self.is_local() {
            true => file.read_local(&parts, options),
            false => file.read_stored(parts, options).await,
        };
        read.map_err(|error| self.explained(error, file))
    }

    /// Says what to do if an error means that a source file is missing.
    fn explained(&self, error: Error, file: &Arc<Object>) -> Error {
        if error.kind() != Kind::NotFound || Arc::ptr_eq(file, &self.file) {
            return error;
        }
        let folder = self.file.location.split().0.to_string();
        error!(
            NotFound,
            "there is no {}, which holds samples of {folder}; restore it, or if its folder {} was moved, run \
             `shardtool index {} --source NEW_FOLDER`",
            file.location,
            self.tar.root,
            text::shell_word(&folder)
        )
    }

    /// Reads a range of the shard's own file and decodes it. If that fails, it tries once more, because the network or an
    /// overwrite may be at fault.
    async fn load<T>(
        &self,
        range: Range<u64>,
        meter: &Arc<Meter>,
        decode: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let attempt = || async {
            let bytes = self.fetch(&self.file, vec![range.clone()], &ReadOptions::plain(meter)).await?;
            decode(&bytes[0]).map_err(|error| error.at(&self.file.location))
        };
        match attempt().await {
            Err(error) if error.kind() == Kind::Data => self.file.relocate().await,
            other => return other,
        };
        attempt().await
    }

    async fn contents(&self, meter: &Arc<Meter>) -> Result<&Contents> {
        if let Some(contents) = self.contents.get() {
            return Ok(contents);
        }
        let is_ours = |table: &Table| (table.digest, table.size) == (self.tar.digest, self.tar.size);
        let decode = |start: &[u8]| Some(Table::decode(start)?).filter(is_ours).ok_or_else(in_place::damaged);
        let of_head = |head: &[u8]| match Table::end(head)? {
            end if end > HEAD => Ok(Err(end)),
            _ => decode(head).map(Ok),
        };
        let table = match self.load(0..HEAD, meter, of_head).await? {
            Ok(table) => table,
            Err(end) => self.load(0..end, meter, decode).await?,
        };
        let sources =
            table.sources.iter().map(|(it, _)| Object::source(self.tar.root.join(&it.name), it.size));
        let files = std::iter::once(self.file.clone()).chain(sources.map(Arc::new)).collect();
        let contents = Contents { pages: KeptPages::new(table.page_count()), table, files };
        Ok(self.contents.get_or_init(|| contents))
    }

    /// Returns the pages that have these bytes of the tar. Those that are not kept come with one request.
    async fn pages(&self, bytes: &Range<u64>, meter: &Arc<Meter>) -> Result<Vec<Arc<Page>>> {
        let Contents { table, pages, .. } = self.contents(meter).await?;
        let numbers = table.pages_of(bytes);
        let mut found: Vec<_> = numbers.clone().map(|number| pages.get(number)).collect();
        let lacking: Vec<usize> = numbers.clone().filter(|it| found[it - numbers.start].is_none()).collect();
        if let (Some(&first), Some(&last)) = (lacking.first(), lacking.last()) {
            let whole = table.page_bytes(first).start..table.page_bytes(last).end;
            let decode = |read: &[u8]| -> Result<Vec<Page>> {
                let place = |at: u64| (at - whole.start) as usize;
                let page = |&number: &usize| {
                    let Range { start, end } = table.page_bytes(number);
                    table.decode_page(number, &read[place(start)..place(end)])
                };
                lacking.iter().map(page).collect()
            };
            for (number, page) in lacking.iter().zip(self.load(whole.clone(), meter, decode).await?) {
                found[number - numbers.start] = Some(pages.keep(*number, page));
            }
        }
        Ok(found.into_iter().flatten().collect())
    }

    async fn assemble(&self, parts: Parts, options: &ReadOptions) -> Result<Vec<Bytes>> {
        let whole = parts[0].start..parts[parts.len() - 1].end;
        if whole.end > self.tar.size {
            return Err(in_place::damaged().at(&self.file.location));
        }
        let pages = self.pages(&whole, &options.meter).await?;
        let files = &self.contents(&options.meter).await?.files;
        let gathering = Gathering::new(&pages, &parts);
        let staged = &ReadOptions { pool: options.staging.clone(), ..options.clone() };
        let requests: Vec<_> = gathering
            .requests()
            .map(|(file, ranges)| self.fetch(&files[file as usize], ranges, staged))
            .collect();
        let replies = stream::iter(requests).buffered(REQUESTS).try_concat().await?;
        gathering.finish(replies, &options.pool)
    }

    pub(crate) async fn read(self: &Arc<Self>, parts: Parts, options: &ReadOptions) -> Result<Vec<Bytes>> {
        if !self.is_local() {
            return self.assemble(parts, options).await;
        }
        let (this, options) = (self.clone(), options.clone());
        net::blocking(move || this.read_blocking(parts, &options)).await
    }

    pub(crate) fn read_blocking(&self, parts: Parts, options: &ReadOptions) -> Result<Vec<Bytes>> {
        self.wait(self.assemble(parts, options))
    }

    /// Returns the source files that the shard refers to.
    pub fn sources(&self) -> Result<&[Arc<Object>]> {
        Ok(&self.wait(self.contents(&Arc::default()))?.files[1..])
    }

    /// Reads a byte of each source file, which shows that it is there and has its size.
    pub fn check_sources(&self) -> Result<()> {
        let options = ReadOptions::default();
        self.sources()?.iter().try_for_each(|it| self.wait(self.fetch(it, vec![0..1], &options)).map(drop))
    }

    /// Explains a wrong checksum of these bytes of the tar, as the end of a message.
    pub fn explain_wrong_checksum(&self, bytes: &Range<u64>) -> String {
        let pages = self.wait(self.pages(bytes, &Arc::default())).unwrap_or_default();
        let source = pages.iter().flat_map(|page| page.parts(bytes)).find_map(|(_, part)| match part {
            Part::Stored(file, _) if file != BODY => self.contents.get().map(|it| &it.files[file as usize]),
            _ => None,
        });
        format!(
            "{} was damaged or altered after it was indexed; {REMEDY}",
            source.unwrap_or(&self.file).location
        )
    }
}
