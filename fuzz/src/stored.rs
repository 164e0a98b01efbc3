//! What Shardline stores: shards, indexes, manifests, subsets and states.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use loader_core::codec::Fields;
use loader_core::dataset::{OpenOptions, Opened, source};
use loader_core::driver::RandomAccess;
use loader_core::driver::{Driver, Settings};
use loader_core::order::{Batching, Shuffle, State};
use loader_core::rows::timeline::Timeline;
use loader_core::rows::tokens::TokenRows;
use loader_core::rows::{Data, Rows};
use loader_format::chosen::Footer;
use loader_format::in_place::{self, Part, Placement, Reference, Source, Table};
use loader_format::sample::Layout;
use loader_format::{Dtype, crc32c, index, npy, seek, subset, tar};
use loader_store::{Location, Locator};
use serde_json::json;
use shardtool::write::{Writer, WriterOptions};
use tempfile::TempDir;

use crate::{accepted, two_files};

pub struct Written {
    pub data: Data,
    _folder: TempDir,
}

type Members<'a> = [(&'a str, &'a [u8])];

fn write(folder: &Path, samples: &[&Members<'_>]) -> loader_base::Result<Data> {
    let mut writer = Writer::new(&Location::local(folder)?, WriterOptions::default())?;
    for (number, members) in samples.iter().enumerate() {
        writer.write(number.to_string().as_bytes(), members)?;
    }
    writer.finish()?;
    Opened::open(&[folder.display().to_string()], &OpenOptions::default()).map(Data::from)
}

/// The dataset from which `seeds.py` takes its states.
pub static DATASET: LazyLock<Written> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let sample: &Members<'_> = &[("txt", b"a")];
    Written { data: write(folder.path(), &[sample; 50]).unwrap(), _folder: folder }
});

pub fn tar(input: &[u8]) {
    accepted(Layout::default().parse(input));
    let Some((index, _)) = accepted(index::build(input, &["a".into()])) else { return };
    let summary = index.shard.summary;
    summary.check(&index.bytes).expect("an index that was just made is sound");
    for entry in summary.decode_entries(&index.bytes).unwrap() {
        let bytes = &input[entry.offset as usize..][..entry.length as usize];
        assert_eq!(crc32c(bytes), entry.crc);
        Layout::default().parse(bytes).expect("what the scanner calls a sample parses as one");
    }
}

fn small_tar() -> Vec<u8> {
    let mut shard = Vec::new();
    for n in 0..4 {
        let json = format!(r#"{{"a": {n}.5, "b": "text {n}"}}"#);
        tar::write_member(&mut shard, format!("{n}.json").as_bytes(), json.as_bytes());
        tar::write_member(&mut shard, format!("{n}.npy").as_bytes(), &npy::encode("u1", &[n], &vec![0; n]));
    }
    shard.extend(tar::END_MARKER);
    shard
}

/// Takes the input as changes to a sound file, since no random one would get past its digest.
fn flip(bytes: &mut [u8], changes: &[u8]) {
    bytes.iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
}

/// The first byte chooses a piece, whose checksum is then made to fit.
pub fn index(input: &[u8]) {
    let Some((&choice, changes)) = input.split_first() else { return };
    let mut index = index::build(&small_tar()[..], &[]).unwrap().0;
    let summary = index.shard.summary;
    let places = |range: Range<u64>| range.start as usize..range.end as usize;
    let columns = summary.check(&index.bytes).unwrap().unwrap().columns;
    let members = summary.member_bytes(&index.bytes[places(summary.directory_bytes(0..1))]).unwrap();
    let contents = columns[columns.len() - 1].bytes.end..summary.index_length() - 4;
    let mut pieces = vec![(0, members), (0, contents)];
    pieces.extend(columns.iter().map(|column| (column.bytes.start, column.bytes.clone())));

    let (salt, range) = pieces.swap_remove(usize::from(choice) % pieces.len());
    let (body, checksum) = index.bytes[places(range)].split_last_chunk_mut().unwrap();
    flip(body, changes);
    *checksum = (crc32c(body) ^ summary.digest.0 as u32 ^ salt as u32).to_le_bytes();
    accepted(summary.check(&index.bytes));

    let Some(header) = changes.first_chunk::<60>() else { return };
    let header = [header, &crc32c(header).to_le_bytes()[..]].concat();
    accepted(index::Summary::decode(&header).and_then(|summary| summary.check(&index.bytes)));
}

/// Takes the input as the head of a seek table, as one of its chunks, and as the table of a list of segments.
pub fn seek_table(input: &[u8]) {
    const MEMBER: index::Entry = index::Entry { offset: 512, length: 1 << 20, crc: 0 };
    if let Some(head) = accepted(seek::Head::decode(input)) {
        assert!(head.chunk_at(7) < head.chunks.len() && head.chunk_of(head.shown - 1) < head.chunks.len());
    }
    if let Some(chunk) = accepted(seek::Chunk::decode(input, MEMBER.length)) {
        for at in chunk.played() {
            assert!(chunk.range(chunk.key_of(at)..at + 1).range().end <= MEMBER.length);
        }
    }
    accepted(seek::segments::decode(input, 0, MEMBER));
}

/// Changes the table and the page of a shard that is in place, and then makes their checksums fit.
pub fn in_place(input: &[u8]) {
    let (tar, mut builder) = (small_tar(), in_place::Builder::default());
    let source = Arc::new(Source { name: "a".into(), size: 1000 });
    let references = [Reference::snappy(0..9, 20), Reference::integers(30, 5, Dtype::Int64, Dtype::Uint16)];
    let place = |(start, reference)| Placement { start, source: source.clone(), reference };
    let placements: Vec<_> = [512, 1536].into_iter().zip(references).map(place).collect();
    builder.add(&tar, &placements, &mut |_| Ok(())).unwrap();
    let mut file = builder.finish(Default::default()).0;
    let end = Table::end(&file).unwrap() as usize;
    flip(&mut file[16..], input);
    // The table ends with the checksum of the only page, and one byte for the size of the body.
    let of_page = crc32c(&file[end..]).to_le_bytes();
    file[end - 5..end - 1].copy_from_slice(&of_page);
    let of_table = crc32c(&file[16..end]).to_le_bytes();
    file[12..16].copy_from_slice(&of_table);

    let Some(table) = accepted(Table::decode(&file)) else { return };
    let Some(page) = accepted(table.decode_page(0, &file[end..])) else { return };
    for (place, part) in page.parts(&(3..tar.len() as u64)) {
        let mut out = vec![0; place.len()];
        part.write(&mut out);
        if let Part::Stored(_, reference) = part {
            reference
                .decode(&vec![1; (reference.stored().end - reference.stored().start) as usize], &mut out);
        }
    }
}

pub fn columns(input: &[u8]) {
    let names = ["a", "b"].map(String::from);
    let index = index::build(&small_tar()[..], &names).unwrap().0;
    let sound = index.chosen.unwrap();
    let mut changed = sound.clone();
    flip(&mut changed, input);
    for name in &names {
        let values = |file: &Vec<u8>| {
            let footer = Footer::decode(file, &index.shard.summary)?;
            let values = footer.column_of_file(name, &file.clone().into())?;
            Ok(format!("{:?}", values.iter().collect::<Vec<_>>()))
        };
        assert!(accepted(values(&changed)).is_none_or(|found| Ok(found) == values(&sound)));
    }
}

/// Reads the input as our manifest, or as a wids descriptor.
pub fn manifest(input: &[u8]) {
    // That key, which gzip or an escape could hide, would have other files or hosts read.
    let text = String::from_utf8_lossy(input);
    if input.starts_with(b"\x1f") || ["source_url", "\\u", "://", "\\/"].iter().any(|it| text.contains(it)) {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    accepted(source::tars_listed(&Location::local(file.path()).unwrap(), &mut Locator::default()));
}

pub fn subset(input: &[u8]) {
    accepted(subset::decode(&[input, &crc32c(input).to_le_bytes()].concat()));
}

pub fn state(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let Some(state) = accepted(State::from_json(text)) else { return };
    if let Some(blend) = &state.blend {
        accepted(Timeline::from_json(blend));
    }
    let buckets = json!({"column": "bytes", "budget": 3, "power": 1, "window": 8, "sizes": []});
    let buckets = state.buckets.as_ref().map(|_| Arc::new(serde_json::from_value(buckets).unwrap()));
    for steps in [None, Some(9)] {
        let batching = Batching { shuffle: Shuffle::Strands, steps, ..Batching::new(4) };
        let settings = Settings { buckets: buckets.clone(), ..Settings::new(batching) };
        let driver = Driver::new(DATASET.data.clone(), Fields::Members, settings).unwrap();
        if accepted(driver.load_state(&state)).is_some() {
            accepted(driver.rows_at(None, driver.cursor().step));
            driver.samples_seen();
        }
    }
}

/// A sample's `tokens.npy` and `lengths.npy`.
pub fn tokens(input: &[u8]) {
    let (tokens, lengths) = two_files(input);
    let folder = tempfile::tempdir().unwrap();
    let Some(data) = accepted(write(folder.path(), &[&[("tokens.npy", tokens), ("lengths.npy", lengths)]]))
    else {
        return;
    };
    let options =
        serde_json::from_value(json!({"length": 4, "regroup": 0, "method": {"windows": {"overlap": 1}}}))
            .unwrap();
    if let Some(rows) = accepted(TokenRows::new(data.dataset().unwrap().clone(), &options)) {
        let rows: Arc<dyn Rows> = Arc::new(rows);
        accepted(
            RandomAccess::new(&rows, &["tokens.npy"]).with_row(rows.count() / 2, |view| Ok(view.tokens())),
        );
    }
}
