//! The samples in their final order, and where the shards are cut.

use std::ops::Range;

use super::input::{File, Input, Origin};
use super::labels::{self, Labelling, Labels, classes};
use super::{Keys, Options, Packed, group, surprises};
use crate::format::{Digest, Digester, name, tar};
use crate::random::{Key, Purpose};
use crate::{Error, Result, ensure, error, text};

#[derive(serde::Serialize, serde::Deserialize)]
pub struct PlannedSample {
    pub files: Range<u32>,
    pub label: Option<u32>,
    /// The bytes that it takes in a tar.
    pub length: u64,
}

pub struct PlannedShard {
    pub samples: Range<usize>,
    pub size: u64,
}

pub struct Plan {
    pub input: Input,
    pub labels: Labelling,
    pub samples: Vec<PlannedSample>,
    pub shards: Vec<PlannedShard>,
}

impl Plan {
    pub fn new(mut input: Input, options: &Options, packed: &mut Packed) -> Result<Self> {
        let keys = if input.is_sharded && options.keys == Keys::Auto { Keys::FirstDot } else { options.keys };
        let bare = group::find_keys(&mut input.files, keys, options.join);
        if let Some(first) = bare.iter().map(|file| &file.name).min() {
            let count = text::count(bare.len() as u64, "file");
            log::warn!(
                "left out {count} with no extension, such as {}; readers need one to name a member",
                text::name(first)
            );
            packed.left_out += bare.len() as u64;
        }
        group::sort(&mut input.files);
        ensure!(
            input.files.len() < u32::MAX as usize,
            Usage,
            "there are over 2**32 files; pack them as several datasets"
        );
        let sample = |files: Range<usize>| PlannedSample {
            files: files.start as u32..files.end as u32,
            label: None,
            length: 0,
        };
        let mut samples: Vec<PlannedSample> = group::samples(&input.files).map(sample).collect();
        surprises::warn(&input, &samples, options);
        let labels = match &options.labels {
            _ if samples.is_empty() => Labelling::default(),
            Labels::None => Labelling { classes: input.classes.take(), labels: Vec::new() },
            Labels::Folder => labels::by_folder(&input, &mut samples, &options.classes, packed)?,
            Labels::Tables(tables) => labels::by_table(tables, &input, &mut samples, options, packed)?,
        };
        if !samples.is_empty() {
            classes::check_renumbered(labels.classes.as_deref(), &options.classes)?;
        }

        let mut plan = Self { input, labels, samples: Vec::new(), shards: Vec::new() };
        let mut faults = Vec::new();
        samples.retain_mut(|sample| {
            plan.measure(sample, &options.require)
                .map(|length| sample.length = length)
                .map_err(|fault| faults.push(fault))
                .is_ok()
        });
        packed.skip(faults, options)?;
        if let Some(seed) = options.seed {
            Key::new(seed, 0, Purpose::Pack).generator().shuffle(&mut samples);
        }
        (plan.shards, plan.samples) = (cut(&samples, options.shard_size), samples);
        Ok(plan)
    }

    pub fn files(&self, sample: &PlannedSample) -> &[File] {
        self.input.files_of(sample)
    }

    /// The members that a sample's label adds, by name.
    pub fn added(&self, sample: &PlannedSample) -> impl Iterator<Item = (Vec<u8>, &[u8])> {
        let (first, added) =
            (&self.files(sample)[0], sample.label.map(|label| &self.labels.labels[label as usize]));
        added
            .into_iter()
            .flatten()
            .map(move |(extension, data)| (first.sibling_name(extension.as_bytes()), &data[..]))
    }

    /// A sample's length in a tar, if readers will see it whole.
    fn measure(&self, sample: &PlannedSample, required: &[String]) -> Result<u64, Error> {
        let files = self.files(sample);
        let own = files.iter().map(|file| (file.member_name(), file.size));
        let (mut length, mut extensions) = (0, Vec::new());
        for (at, (member, size)) in
            own.chain(self.added(sample).map(|(name, data)| (name, data.len() as u64))).enumerate()
        {
            let shown = |at: usize| files.get(at).map_or("the label".into(), |file| text::name(&file.name));
            let dot = name::split(&member)
                .ok_or_else(|| error!(Data, "readers would pass over {}; rename it", shown(at)))?;
            let extension = name::extension(&member[dot + 1..]);
            if let Some(other) = extensions.iter().position(|other| *other == extension) {
                let (one, other) = (shown(other), shown(at));
                return Err(error!(
                    Data,
                    "{one} and {other} would both be member {extension:?} of one sample; rename or --exclude one"
                ));
            }
            ensure!(size <= tar::MAX_MEMBER, Data, "{} is over the 1 TiB limit", shown(at));
            extensions.push(extension);
            length += tar::member_length(member.len(), size);
        }
        let has = |choices: &&String| {
            choices.split(';').any(|it| extensions.contains(&it.trim_start_matches('.').to_lowercase()))
        };
        match required.iter().find(|choices| !has(choices)) {
            Some(lacking) => Err(error!(
                Data,
                "sample {} has no {lacking}, only {}; add it",
                text::name(files[0].key()),
                extensions.join(", ")
            )),
            None => Ok(length),
        }
    }

    /// Changes whenever the shards would.
    pub fn digest(&self) -> Digest {
        let mut digester = Digester::default();
        digester
            .bytes(self.input.root.identity())
            .number(self.input.spool.as_ref().map_or(0, |(_, crc)| (*crc).into()));
        for container in &self.input.containers {
            digester.number(container.changed.unwrap_or(0) as u64);
        }
        for shard in &self.shards {
            digester.number(shard.samples.end as u64);
        }
        for sample in &self.samples {
            for file in self.files(sample) {
                digester
                    .bytes(&file.name)
                    .number(file.key.start.into())
                    .number(file.key.end.into())
                    .number(file.size);
                match file.origin {
                    Origin::Loose { changed } => digester.number(changed as u64),
                    Origin::Inside { container, offset } => digester.number(container.into()).number(offset),
                    Origin::Spooled { offset } => digester.number(offset),
                };
            }
            for (name, data) in self.added(sample) {
                digester.bytes(name).bytes(data);
            }
        }
        digester.finish()
    }
}

/// As few shards as the size allows, each ending at the sample nearest to an even share of the rest.
fn cut(samples: &[PlannedSample], shard_size: u64) -> Vec<PlannedShard> {
    let marker = tar::END_MARKER.len() as u64;
    let mut left: u64 = samples.iter().map(|sample| sample.length).sum();
    let count = left.div_ceil(shard_size.saturating_sub(marker).max(1)).min(samples.len() as u64);
    let (mut shards, mut end) = (Vec::new(), 0);
    for later in (0..count).rev() {
        let (start, share, mut size) = (end, left / (later + 1), 0);
        while end + (later as usize) < samples.len()
            && (end == start || later == 0 || size + samples[end].length / 2 <= share)
        {
            (size, end) = (size + samples[end].length, end + 1);
        }
        shards.push(PlannedShard { samples: start..end, size: size + marker });
        left -= size;
    }
    shards
}
