//! The tar, index and manifest parsers, against the `tar` crate and against seeded damage.
//! `SHARDLINE_FUZZ_ROUNDS` makes the damage go on for longer.

use std::io::Read;
use std::ops::Range;

use loader_base::Kind;
use loader_format::chosen::Footer;
use loader_format::crc32c;
use loader_format::index::members::MemberPage;
use loader_format::index::{self, Summary};
use loader_format::manifest::{ColumnList, Listing, Manifest};
use loader_format::measure::{Ends, Medium};
use loader_format::sample::Layout;
use loader_format::subset::{self, Step};
use loader_format::tar::BLOCK;

fn rounds() -> usize {
    std::env::var("SHARDLINE_FUZZ_ROUNDS").ok().and_then(|rounds| rounds.parse().ok()).unwrap_or(4000)
}

fn random_tar(random: &mut fastrand::Rng) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for sample in 0..random.usize(1..8) {
        let key = format!("{}é{sample}", "folder/".repeat([0, 1, 15, 50][random.usize(..4)]));
        for extension in &["jpg", "seg.png", "CLS"][..random.usize(1..4)] {
            let data: Vec<u8> =
                (0..[0, 1, 511, 512, 700][random.usize(..5)]).map(|_| random.u8(..)).collect();
            let mut header = [tar::Header::new_gnu, tar::Header::new_ustar][random.usize(..2)]();
            header.set_size(data.len() as u64);
            let mut name = format!("{key}.{extension}");
            if random.bool() {
                builder.append_pax_extensions([("mtime", &b"1.5"[..]), ("path", name.as_bytes())]).unwrap();
                name = "overridden".into();
            }
            builder.append_data(&mut header, name, &data[..]).unwrap();
        }
    }
    builder.into_inner().unwrap()
}

/// Each member's name and data, by way of an index.
fn members(tar: &[u8]) -> loader_base::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let (index, mut layout, mut members) = (index::build(tar, &[])?.0, Layout::default(), Vec::new());
    let summary = index.shard.summary;
    assert_eq!(Summary::decode(&index.bytes).unwrap(), summary);
    summary.check(&index.bytes).unwrap();
    for entry in summary.decode_entries(&index.bytes).unwrap() {
        let bytes = &tar[entry.offset as usize..][..entry.length as usize];
        assert_eq!(crc32c(bytes), entry.crc);
        let sample = layout.parse(bytes).expect("what the scanner calls a sample parses as one");
        members.extend(
            sample.members().map(|it| ([sample.key(), b".", it.extension].concat(), it.data.to_vec())),
        );
    }
    assert_eq!(listed_members(&summary, &index.bytes, tar), in_lower_case(&members));
    Ok(members)
}

fn in_lower_case(members: &[(Vec<u8>, Vec<u8>)]) -> Vec<(String, Vec<u8>)> {
    members.iter().map(|(name, data)| (String::from_utf8_lossy(name).to_lowercase(), data.clone())).collect()
}

/// The same from the index's list of members, with no look at a tar header.
fn listed_members(summary: &Summary, index: &[u8], tar: &[u8]) -> Vec<(String, Vec<u8>)> {
    let mut members = Vec::new();
    for block in 0..summary.blocks() {
        let directory = slice(index, summary.directory_bytes(block..block + 1));
        let bytes = [directory, slice(index, summary.member_bytes(directory).unwrap())].concat();
        let page = MemberPage::decode(summary, block..block + 1, &bytes).unwrap();
        for row in 0..page.samples() {
            for member in page.members(row) {
                let data = slice(tar, member.entry.range());
                assert_eq!(crc32c(data), member.entry.crc);
                members.push(([page.key(row), b".", member.extension.as_bytes()].concat(), data.to_vec()));
            }
        }
    }
    in_lower_case(&members)
}

fn slice(bytes: &[u8], range: Range<u64>) -> &[u8] {
    &bytes[range.start as usize..range.end as usize]
}

fn damage(bytes: &mut [u8], random: &mut fastrand::Rng) {
    for _ in 0..random.usize(1..5) {
        let at = random.usize(..bytes.len());
        bytes[at] = [0, 0x80, 0xff, b'7', b'x', b'L', b'.', b'/', random.u8(..)][random.usize(..9)];
    }
}

#[test]
fn members_are_those_that_the_tar_crate_reads() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let tar = random_tar(&mut random);
        let member = |entry: std::io::Result<tar::Entry<'_, _>>| {
            let (mut entry, mut data) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut data).unwrap();
            (entry.path_bytes().into_owned(), data)
        };
        let expected: Vec<_> = tar::Archive::new(&tar[..]).entries().unwrap().map(member).collect();
        assert_eq!(members(&tar).unwrap(), expected);
    }
}

#[test]
fn a_tar_cut_anywhere_before_its_end_marker_is_refused() {
    let tar = random_tar(&mut fastrand::Rng::with_seed(2));
    for length in (0..tar.len() - BLOCK).step_by(64) {
        assert_eq!(members(&tar[..length]).unwrap_err().kind(), Kind::Data, "cut at {length}");
    }
}

#[test]
fn damaged_headers_are_read_or_refused() {
    let (mut random, mut refused) = (fastrand::Rng::with_seed(3), 0);
    for _ in 0..rounds() {
        let mut tar = random_tar(&mut random);
        let at = random.usize(..tar.len() / BLOCK) * BLOCK;
        let block = &mut tar[at..at + BLOCK];
        let is_header = block[257..262] == *b"ustar";
        damage(&mut block[[0..40, 124..157, 0..BLOCK][random.usize(..3)].clone()], &mut random);
        // With its checksum mended, the damage reaches the code behind that check.
        if is_header {
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        let _ = Layout::default().parse(&tar);
        refused +=
            usize::from(members(&tar).inspect_err(|error| assert_eq!(error.kind(), Kind::Data)).is_err());
    }
    assert!((1..rounds()).contains(&refused));
}

#[test]
fn any_damage_to_an_index_is_noticed() {
    let mut random = fastrand::Rng::with_seed(4);
    let index = index::build(&random_tar(&mut random)[..], &[]).unwrap().0;
    for _ in 0..rounds() {
        let mut bytes = index.bytes.clone();
        damage(&mut bytes, &mut random);
        let read = Summary::decode(&bytes).and_then(|summary| summary.check(&bytes));
        assert_eq!(read.is_ok(), bytes == index.bytes);
    }
}

/// With its checksum mended, the damage reaches the code behind that check.
#[test]
fn an_index_that_lies_is_read_or_refused() {
    let mut random = fastrand::Rng::with_seed(6);
    let mut refused = 0;
    for _ in 0..rounds() {
        let mut index = index::build(&random_tar(&mut random)[..], &[]).unwrap().0;
        let summary = index.shard.summary;
        let columns = summary.check(&index.bytes).unwrap().unwrap().columns;
        let column = columns[random.usize(..columns.len())].bytes.clone();
        let members = summary.member_bytes(slice(&index.bytes, summary.directory_bytes(0..1))).unwrap();
        let contents = columns[columns.len() - 1].bytes.end..summary.index_length() - 4;
        let pieces = [(column.start, column), (0, members), (0, contents)];
        let (number, range) = pieces[random.usize(..pieces.len())].clone();

        let (body, checksum) =
            index.bytes[range.start as usize..range.end as usize].split_last_chunk_mut().unwrap();
        damage(body, &mut random);
        *checksum = (crc32c(body) ^ summary.digest.0 as u32 ^ number as u32).to_le_bytes();
        let read = summary.check(&index.bytes).inspect_err(|error| assert_eq!(error.kind(), Kind::Data));
        refused += usize::from(read.is_err());
    }
    assert!((1..rounds()).contains(&refused));
}

#[test]
fn damaged_chosen_columns_never_give_other_values() {
    let mut tar = Vec::new();
    for n in 0..20 {
        let json = format!(r#"{{"a": {n}.5, "b": "text {n}", "c": {}, "d": {n}}}"#, ["true", "null"][n % 2]);
        loader_format::tar::write_member(&mut tar, format!("{n}.json").as_bytes(), json.as_bytes());
    }
    tar.extend(loader_format::tar::END_MARKER);
    let names = ["a", "b", "c", "d"].map(String::from);
    let index = index::build(&tar[..], &names).unwrap().0;
    let (file, summary) = (index.chosen.unwrap(), index.shard.summary);
    let column = |file: Vec<u8>, name: &str| -> loader_base::Result<String> {
        let values = Footer::decode(&file, &summary)?.column_of_file(name, &file.into())?;
        Ok(format!("{:?}", values.iter().collect::<Vec<_>>()))
    };

    let mut random = fastrand::Rng::with_seed(7);
    let mut refused = 0;
    for _ in 0..rounds() {
        let name = &names[random.usize(..names.len())];
        let mut damaged = file.clone();
        damage(&mut damaged, &mut random);
        match column(damaged, name) {
            Ok(values) => assert_eq!(values, column(file.clone(), name).unwrap()),
            Err(error) => refused += usize::from(error.kind() == Kind::Data),
        }
    }
    assert!((1..rounds()).contains(&refused));
}

#[test]
fn a_subset_that_lies_is_read_or_refused() {
    let mut random = fastrand::Rng::with_seed(8);
    let numbers = (0..300).map(|_| random.u64(..1 << 18)).chain(1 << 33..(1 << 33) + 99).collect();
    let file = subset::encode(&[Step { parent: Default::default(), numbers: &numbers }]);
    assert_eq!(subset::decode(&file).unwrap()[0].numbers, numbers);
    let mut refused = 0;
    for _ in 0..rounds() {
        let mut bytes = file.clone();
        damage(&mut bytes, &mut random);
        assert_eq!(subset::decode(&bytes).is_ok(), bytes == file);
        let (body, checksum) = bytes.split_last_chunk_mut().unwrap();
        *checksum = crc32c(body).to_le_bytes();
        refused += usize::from(subset::decode(&bytes).is_err());
    }
    assert!((1..rounds()).contains(&refused));
}

#[test]
fn damaged_sound_has_a_duration_or_none() {
    let format = [1u16, 1].map(u16::to_le_bytes).concat();
    let rates = [8000u32, 16000].map(u32::to_le_bytes).concat();
    let widths = [2u16, 16].map(u16::to_le_bytes).concat();
    let [all, sixteen, data] = [836u32, 16, 800].map(u32::to_le_bytes);
    let wav =
        [&b"RIFF"[..], &all, b"WAVEfmt ", &sixteen, &format, &rates, &widths, b"data", &data, &[0; 800]]
            .concat();
    assert_eq!(Medium::Audio.describe(Ends::of(&wav)).0.seconds, Some(0.05));
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..rounds() {
        let mut bytes = wav.clone();
        damage(&mut bytes[..44], &mut random);
        assert!(Medium::Audio.describe(Ends::of(&bytes)).0.seconds.is_none_or(|seconds| seconds >= 0.0));
    }
}

#[test]
fn a_damaged_manifest_is_refused_or_stays_inside_its_folder() {
    let mut random = fastrand::Rng::with_seed(5);
    let summary = index::build(&random_tar(&mut random)[..], &[]).unwrap().0.shard.summary;
    let manifest = Manifest::new(
        ["a/b.t", "a/c.t"].map(|name| Listing::new(name.into(), summary)).into(),
        ColumnList::default(),
        Some(vec!["cat".into()]),
    );
    assert_eq!(Manifest::decode(&manifest.encode()).unwrap(), manifest);
    for _ in 0..rounds() {
        let mut bytes = manifest.encode();
        damage(&mut bytes, &mut random);
        match Manifest::decode(&bytes) {
            Ok(read) => assert!(
                read.shards
                    .iter()
                    .all(|shard| !shard.name.starts_with('/') && !shard.name.starts_with("../"))
            ),
            Err(error) => assert_eq!(error.kind(), Kind::Data),
        }
    }
}
