//! Reads everything, and lists all faults.

use loader_base::progress::Progress;
use loader_base::{Error, Kind, Result, interrupt, parallel, text};
use loader_core::codec::parts::span_within;
use loader_core::dataset::shard_columns::chosen_file;
use loader_core::dataset::stream::{Stream, StreamedShard};
use loader_fields::{audio, image};
use loader_format::chosen::{self, Footer};
use loader_format::measure::Medium;
use loader_format::sample::Layout;
use loader_format::seek::segments;
use loader_format::{compression, name};
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Verified {
    pub shards: u64,
    pub samples: u64,
    pub images: u64,
    pub sounds: u64,
    pub videos: u64,
    /// Shards with no checksums to compare, of which only the structure was checked.
    pub unindexed_shards: u64,
    pub faults: Vec<String>,
}

/// Checks the chosen columns, and the parts of the index that reading whole samples does not use.
fn check_tables(shard: &StreamedShard) -> Result<()> {
    let Some((summary, index)) = &shard.listed else { return Ok(()) };
    summary.check(&index.read(u64::MAX)?).map_err(|error| error.at(index))?;
    if shard.catalog.as_ref().is_some_and(|catalog| !catalog.columns.chosen.is_empty()) {
        let file = chosen_file(index);
        Footer::check(file.read(chosen::MAX_SIZE)?.into(), summary).map_err(|error| error.at(&file))?;
    }
    Ok(())
}

impl Verified {
    /// Lists a failed check as a fault, after `locate` has said where it is. An interrupt is returned instead.
    fn record(&mut self, outcome: Result<()>, locate: &dyn Fn(Error) -> Error) -> Result<()> {
        match outcome {
            Err(fault) if fault.kind() != Kind::Interrupted => self.faults.push(locate(fault).to_string()),
            other => other?,
        }
        Ok(())
    }

    /// Decodes a member, if it is of a kind that can be, and counts it.
    fn decode(
        &mut self,
        extension: &str,
        data: &[u8],
        scratch: &mut (image::Scratch, audio::Scratch),
    ) -> Result<()> {
        if let Some(inner) = extension.strip_suffix(".gz").filter(|inner| Medium::of(inner).is_some()) {
            let mut plain = Vec::new();
            compression::gunzip(data, compression::MAX_INFLATED, &mut plain)?;
            return self.decode(inner, &plain, scratch);
        }
        if image::is_image(extension) {
            self.images += 1;
            return image::thumbnail(data, 1, &mut scratch.0).map(drop);
        }
        match Medium::of_member(extension, data) {
            Some(Medium::Audio) => {
                self.sounds += 1;
                audio::check_sound(data, &mut scratch.1)
            }
            Some(Medium::Video) => {
                self.videos += 1;
                audio::check_video(data, &mut scratch.1)
            }
            _ => Ok(()),
        }
    }
}

/// Refuses a sample that lists a segment beyond the end of its longest recording. Each member comes after its extension.
fn check_segments(members: Vec<(String, &[u8])>) -> Result<()> {
    let Some((_, list)) = members.iter().find(|(extension, _)| extension == segments::EXTENSION) else {
        return Ok(());
    };
    let seconds_of = |(extension, data): &(String, &[u8])| {
        let medium =
            Medium::of_member(extension, data).filter(|it| matches!(it, Medium::Audio | Medium::Video))?;
        medium.describe(medium.ends_of(data)).0.seconds
    };
    let Some(seconds) = members.iter().filter_map(seconds_of).reduce(f64::max) else { return Ok(()) };
    segments::spans(list)?.into_iter().try_for_each(|span| span_within(span, true, seconds).map(drop))
}

fn shard(shard: &StreamedShard, decode: bool, progress: &dyn Progress) -> Result<Verified> {
    let mut found =
        Verified { shards: 1, unindexed_shards: shard.listed.is_none().into(), ..Verified::default() };
    let (mut layout, mut scratch) = (Layout::default(), Default::default());
    let walked = loader_core::fetch::stream::walk(shard, |bytes| {
        interrupt::check()?;
        found.samples += 1;
        progress.advance(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64));
        let parsed = bytes.and_then(|bytes| layout.parse(bytes).map_err(|error| error.at(&shard.origin)));
        let Ok(sample) = parsed.map_err(|fault| found.faults.push(fault.to_string())) else { return Ok(()) };
        for member in sample.members().filter(|_| decode) {
            let decoded = found.decode(&name::extension(member.extension), member.data, &mut scratch);
            found.record(decoded, &|fault| {
                let (key, extension) = (text::name(sample.key()), text::name(member.extension));
                fault.at(format_args!("{}, sample {key:?}, member {extension}", shard.origin))
            })?;
        }
        if decode {
            let checked =
                check_segments(sample.members().map(|it| (name::extension(it.extension), it.data)).collect());
            let key = text::name(sample.key());
            found.record(checked, &|fault| fault.at(format_args!("{}, sample {key:?}", shard.origin)))?;
        }
        Ok(())
    });
    found.record(walked.and_then(|()| check_tables(shard)), &|fault| fault)?;
    Ok(found)
}

/// Checks the Ith of each N shards, where `part` is I and N.
pub fn verify(
    stream: &Stream,
    part: (usize, usize),
    decode: bool,
    progress: &dyn Progress,
) -> Result<Verified> {
    let shards: &Vec<_> = &stream.shards.iter().skip(part.0).step_by(part.1).cloned().collect();
    verify_shards(shards, decode, progress)
}

pub(crate) fn verify_shards(
    shards: &[StreamedShard],
    decode: bool,
    progress: &dyn Progress,
) -> Result<Verified> {
    progress.begin("verifying", Stream::listed_bytes(shards).unwrap_or(0));
    let mut all = Verified::default();
    let add = |one: Verified| {
        all.shards += one.shards;
        all.samples += one.samples;
        all.images += one.images;
        all.sounds += one.sounds;
        all.videos += one.videos;
        all.unindexed_shards += one.unindexed_shards;
        all.faults.extend(one.faults);
        Ok(())
    };
    parallel::ordered(shards, parallel::io_threads(), |it| shard(it, decode, progress), add)?;
    Ok(all)
}
