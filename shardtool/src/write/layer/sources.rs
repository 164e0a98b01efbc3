//! What a layer is made from: shards, a folder of files, or tables.

use std::sync::Arc;

use loader_base::{Result, ensure, parallel, text};
use loader_core::dataset::source::{self, Item};
use loader_core::dataset::stream::Stream;
use loader_core::fetch::stream::scan;
use loader_format::name::{self, is_junk};
use loader_format::sample::Layout;
use loader_format::{manifest, tar};
use loader_store::{Listed, Location, Locator};
use prost::Message;

use super::Options;
use super::rows::RowReader;
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::group;
use crate::write::pack::input::File;

const TABLE_SUFFIXES: [&str; 7] = [".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", PARQUET];
pub(crate) const PARQUET: &str = ".parquet";
const READ_AHEAD: u64 = 32 << 20;

/// A sample of the source. It is a Protocol Buffers message, so that it can be stored in a temporary file.
#[derive(Message)]
pub struct SourceSample {
    #[prost(bytes, tag = 1)]
    pub key: Vec<u8>,
    #[prost(message, repeated, tag = 2)]
    pub members: Vec<SourceMember>,
}

#[derive(Clone, Message)]
pub struct SourceMember {
    /// The extension, in lower case.
    #[prost(string, tag = 1)]
    pub extension: String,
    #[prost(bytes, tag = 2)]
    pub data: Vec<u8>,
}

pub type Take<'a> = &'a mut dyn FnMut(SourceSample) -> Result<()>;

pub enum Source {
    Shards(Arc<Stream>),
    Files(Location, Vec<Listed>),
    Tables(Vec<Location>),
}

fn has_suffix(name: &str, suffixes: &[&str]) -> bool {
    let name = name.to_ascii_lowercase();
    let plain = crate::write::pack::formats::without_compression(&name);
    suffixes.iter().any(|suffix| plain.ends_with(suffix)) && name != manifest::NAME
}

fn as_table(item: &Item) -> Option<Location> {
    let file = match item {
        Item::Tar(file) | Item::Listing(file) => file,
        // A remote name that is no tar's is taken for a prefix.
        Item::Folder(file) if file.path().is_none() => file,
        Item::Folder(_) | Item::Command(_) => return None,
    };
    has_suffix(&file.split().1, &TABLE_SUFFIXES).then(|| file.clone())
}

impl Source {
    pub fn find(name: &str, options: &Options) -> Result<Self> {
        let names = [name.to_owned()];
        let items = source::expand(&names, &mut Locator::new(options.storage.clone()))?;
        if let Some(tables) = items.iter().map(as_table).collect() {
            return Ok(Self::Tables(tables));
        }
        if let [Item::Folder(folder)] = &items[..]
            && !folder.is_web()
            && source::manifest_in(folder)?.is_none()
            && !folder.list(false)?.iter().any(|file| source::is_shard_name(&text::name(&file.name)))
        {
            return Self::of_folder(folder, options);
        }
        ensure!(
            !options.rows.has_any(),
            Usage,
            "the flags about columns need a table as SOURCE, such as 'DIR/*.parquet'"
        );
        crate::open::streamed(&names, options.storage.clone()).map(Self::Shards)
    }

    fn of_folder(folder: &Location, options: &Options) -> Result<Self> {
        let mut files = folder.list(true)?;
        files.retain(|file| !file.name.split(|&byte| byte == b'/').any(is_junk));
        let tables = files.iter().filter(|file| has_suffix(&text::name(&file.name), &[PARQUET]));
        let tables: Vec<_> = tables.map(|file| folder.join(&file.name)).collect();
        if !tables.is_empty() {
            return Ok(Self::Tables(tables));
        }
        ensure!(
            !options.rows.has_any(),
            Usage,
            "the flags about columns need a table as SOURCE, such as 'DIR/*.csv'"
        );
        Ok(Self::Files(folder.clone(), files))
    }

    pub fn classes(&self) -> Option<Vec<String>> {
        match self {
            Self::Shards(stream) => stream.classes.names().map(<[String]>::to_vec),
            Self::Files(..) | Self::Tables(_) => None,
        }
    }

    /// Hands `take` every sample, and says what became of each column of a table.
    pub fn read(&self, options: &Options, scratch: &Spool, take: Take<'_>) -> Result<Vec<(String, String)>> {
        match self {
            Self::Shards(stream) => read_shards(stream, take).map(|()| Vec::new()),
            Self::Files(folder, files) => read_files(folder, files, options, take).map(|()| Vec::new()),
            Self::Tables(tables) => {
                let mut reader = RowReader::new(&options.rows);
                tables.iter().try_for_each(|table| reader.read(table, scratch, take))?;
                Ok(reader.outcomes)
            }
        }
    }
}

fn read_shards(stream: &Stream, take: Take<'_>) -> Result<()> {
    let mut layout = Layout::default();
    for shard in &stream.shards {
        scan(shard, READ_AHEAD, &Default::default(), &Arc::default(), |scanned| {
            let sample = layout.parse(&scanned.bytes)?;
            let members = sample
                .members()
                .map(|it| SourceMember { extension: name::extension(it.extension), data: it.data.into() });
            take(SourceSample { key: sample.key().into(), members: members.collect() })
        })?;
    }
    Ok(())
}

/// Files make samples as they do for `pack`.
fn read_files(folder: &Location, listed: &[Listed], options: &Options, take: Take<'_>) -> Result<()> {
    let mut files: Vec<File> = listed.iter().cloned().map(File::from).collect();
    if let Some(bare) = group::find_keys(&mut files, options.keys, false).first() {
        log::warn!("files with no extension are left out, such as {}", text::name(&bare.name));
    }
    group::sort(&mut files);
    let member = |file: &File| {
        let data = folder.join(&file.name).read(tar::MAX_MEMBER)?;
        Ok(SourceMember { extension: name::extension(&file.extension()), data })
    };
    let read = |sample: std::ops::Range<usize>| {
        let key = name::escape(files[sample.start].key());
        Ok(SourceSample { key, members: files[sample].iter().map(member).collect::<Result<_>>()? })
    };
    parallel::ordered(group::samples(&files), parallel::io_threads(), read, take)
}
