//! Opens any source. Local files that can stay in place are indexed on first use, and remote Parquet is streamed.

mod advice;
mod discover;
mod first_use;

use std::sync::Arc;

use loader_base::{Error, Kind, Result, ensure};
use loader_core::dataset::conversion::{Converted, Converter, OtherSource};
use loader_core::dataset::stream::Stream;
use loader_core::dataset::{Dataset, OpenOptions, Opened, source};
use loader_store::{Location, Locator, StorageOptions, cache};

use self::advice::Advice;
pub(crate) use self::advice::not_for_index;
use self::discover::{Discovered, Files};
use crate::write::pack::Format;
use crate::write::pack::formats::parquet_stream::ParquetStream;
use crate::write::pack::listing::megatron_by_prefix;

struct OtherFormats<'a> {
    /// The source as the caller wrote it, unless there are several.
    written: Option<&'a str>,
    /// Whether the caller can take a stream that has no tars.
    takes_rows: bool,
}

impl OtherFormats<'_> {
    fn stream(files: Files, advice: &Advice) -> Result<Converted> {
        let reader = ParquetStream::new(files.root, &files.named[0].0)?;
        if files.named[0].0.path().is_none() {
            log::warn!(
                "the Parquet is streamed; for a length, checksums, a full shuffle, and instant resume at any world \
                 size, run {}",
                advice.in_place("")
            );
        }
        let files = files.named.into_iter().map(|(location, ..)| location).collect();
        Ok(Converted::Streamed { files, classes: reader.classes(), reader: Arc::new(reader) })
    }

    fn index(files: &Files, advice: &Advice, locator: &mut Locator) -> Result<Converted> {
        let (folder, manifest) = first_use::index(files, locator).map_err(|error| {
            // Such an error asks for a flag, which only the command has.
            let flags = if error.to_string().contains("--dtype") { " --dtype uint16" } else { "" };
            match error.kind() == Kind::Usage || error.to_string().ends_with("--skip-bad") {
                true => {
                    Error::new(error.kind(), format!("{error}; to choose, run {}", advice.in_place(flags)))
                }
                false => error,
            }
        })?;
        let undivided =
            (files.format == Format::Tokens).then(|| format!("run {}", advice.in_place(" --end-token ID")));
        Ok(Converted::Indexed { folder, manifest: Box::new(manifest), undivided })
    }
}

impl Converter for OtherFormats<'_> {
    fn takes(&self, file: &Location, is_listed: bool) -> Result<bool> {
        discover::is_other_file(file, is_listed)
    }

    fn convert(
        &self,
        source: OtherSource,
        options: &OpenOptions,
        locator: &mut Locator,
    ) -> Result<Converted> {
        let advice = Advice::new(&source, self.written, options.split.as_ref());
        let files = match discover::discover(source, options.split.as_ref(), &advice)? {
            Discovered::Shards(folders, split) => return Ok(Converted::Folders(folders, split)),
            Discovered::Files(files) => files,
        };
        let is_local = files.root.path().is_some();
        if files.format == Format::Parquet && self.takes_rows && options.stream.unwrap_or(!is_local) {
            return Self::stream(files, &advice);
        }
        ensure!(
            is_local,
            Usage,
            "{} holds {} files, which are remote and so must be indexed first; run {}",
            files.root,
            files.format,
            advice.in_place("")
        );
        Self::index(&files, &advice, locator)
    }
}

fn open_for(names: &[String], options: &OpenOptions, takes_rows: bool) -> Result<Opened> {
    let names: Vec<String> =
        names.iter().map(|name| megatron_by_prefix(name).unwrap_or(name.clone())).collect();
    let written = if let [only] = &names[..] { Some(source::without_signatures(only)) } else { None };
    Opened::open_with(&names, options, Some(&OtherFormats { written: written.as_deref(), takes_rows }))
}

/// Opens a source for a loader.
pub fn open(names: &[String], options: &OpenOptions) -> Result<Opened> {
    open_for(names, options, true)
}

/// Opens a source as tars that are read whole.
pub fn streamed(names: &[String], storage: StorageOptions) -> Result<Arc<Stream>> {
    match open_for(names, &OpenOptions { storage, stream: Some(true), ..OpenOptions::default() }, false)? {
        Opened::Streamed(stream) => Ok(stream),
        Opened::Indexed(_) => unreachable!("streaming was asked for"),
    }
}

pub fn indexed(
    names: &[String],
    storage: StorageOptions,
    cache: Option<cache::Settings>,
) -> Result<Arc<Dataset>> {
    match open_for(names, &OpenOptions { cache, storage, stream: Some(false), split: None }, false)? {
        Opened::Indexed(dataset) => Ok(dataset),
        Opened::Streamed(_) => unreachable!("streaming was ruled out"),
    }
}
