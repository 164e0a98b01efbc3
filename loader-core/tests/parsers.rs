//! The tar, index and manifest parsers, against the `tar` crate and against seeded damage.
//! `SHARDLINE_FUZZ_ROUNDS` makes the damage go on for longer.

use std::io::Read;

use loader_core::Kind;
use loader_core::format::index::{self, HEADER, Summary};
use loader_core::format::manifest::{Listing, Manifest};
use loader_core::format::sample::Layout;
use loader_core::format::{crc32c, tar::BLOCK};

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
fn members(tar: &[u8]) -> loader_core::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let (index, mut layout, mut members) = (index::build(tar)?.0, Layout::default(), Vec::new());
    assert_eq!(Summary::decode(&index.bytes).unwrap(), index.summary);
    for entry in index.summary.decode_blocks(0..index.summary.blocks(), &index.bytes[HEADER..]).unwrap() {
        let bytes = &tar[entry.offset as usize..][..entry.length as usize];
        assert_eq!(crc32c(bytes), entry.crc);
        let sample = layout.parse(bytes).expect("what the scanner calls a sample parses as one");
        members.extend(
            sample.members().map(|it| ([sample.key(), b".", it.extension].concat(), it.data.to_vec())),
        );
    }
    Ok(members)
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
fn a_damaged_index_never_gives_other_entries() {
    let mut random = fastrand::Rng::with_seed(4);
    let index = index::build(&random_tar(&mut random)[..]).unwrap().0;
    for _ in 0..rounds() {
        let mut bytes = index.bytes.clone();
        damage(&mut bytes, &mut random);
        let read = Summary::decode(&bytes)
            .and_then(|summary| summary.decode_blocks(0..summary.blocks(), &bytes[HEADER..]));
        assert_eq!(read.is_ok(), bytes == index.bytes);
    }
}

#[test]
fn a_damaged_manifest_is_refused_or_stays_inside_its_folder() {
    let mut random = fastrand::Rng::with_seed(5);
    let summary = index::build(&random_tar(&mut random)[..]).unwrap().0.summary;
    let manifest = Manifest::new(
        ["a/b.t", "a/c.t"].map(|name| Listing::new(name.into(), summary)).into(),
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
