//! The samples in their final order, and where the shards are cut.

use std::ops::Range;

use foldhash::HashMap;
use loader_base::random::{Key, Purpose};
use loader_base::{Error, Result, ensure, error, text};
use loader_format::in_place::Placement;
use loader_format::{Digest, Digester, name, tar};

use super::input::{File, Input, Origin};
use super::labels::{self, Labelling, Labels, classes};
use super::{Keys, Options, Packed, group, streams, surprises};

#[derive(serde::Serialize, serde::Deserialize)]
pub struct PlannedSample {
    pub files: Range<u32>,
    pub label: Option<u32>,
    /// The bytes that it takes in a tar.
    pub length: u64,
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct PlannedShard {
    pub samples: Range<usize>,
    pub size: u64,
}

pub struct Plan {
    pub input: Input,
    pub labels: Labelling,
    pub samples: Vec<PlannedSample>,
    pub shards: Vec<PlannedShard>,
    /// If there are streamed members, the shard after each run of shards whose members are spooled together.
    pub pile_ends: Vec<usize>,
}

impl Plan {
    pub fn empty(input: Input, labels: Labelling) -> Self {
        Self { input, labels, samples: Vec::new(), shards: Vec::new(), pile_ends: Vec::new() }
    }

    pub fn new(mut input: Input, options: &Options, packed: &mut Packed) -> Result<Self> {
        let keys = match (options.keys, &options.labels) {
            (Keys::Auto, _) if input.is_sharded => Keys::FirstDot,
            // A manifest may name both `meeting.wav` and `meeting.headset.wav`.
            (Keys::Auto, Labels::Segments(_)) => Keys::LastDot,
            (given, _) => given,
        };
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
        let mut samples = group::samples(&input.files)
            .map(|files| PlannedSample {
                files: files.start as u32..files.end as u32,
                label: None,
                length: 0,
            })
            .collect::<Vec<_>>();
        surprises::check(&input, &samples, options)?;
        let labels = match &options.labels {
            _ if samples.is_empty() => Labelling::default(),
            Labels::None => Labelling { classes: input.classes.take(), labels: Vec::new() },
            Labels::Folder => {
                let has_all_splits = options.split == Some(super::Split::All);
                labels::by_folder(&input, &mut samples, &options.classes, has_all_splits, packed)?
            }
            Labels::Tables(tables) => labels::by_table(tables, &input, &mut samples, options, packed)?,
            Labels::Segments(files) => labels::by_segments(files, &input, &mut samples, options, packed)?,
        };
        if !samples.is_empty() {
            classes::check_renumbered(labels.classes.as_deref(), &options.classes)?;
        }

        let mut plan = Self::empty(input, labels);
        let mut faults = Vec::new();
        samples.retain_mut(|sample| {
            plan.measure(sample, &options.require)
                .map(|length| sample.length = length)
                .map_err(|fault| faults.push(fault))
                .is_ok()
        });
        packed.skip(faults, options)?;
        plan.arrange(samples, options);
        Ok(plan)
    }

    /// Shuffles the samples, and cuts them into shards.
    fn arrange(&mut self, mut samples: Vec<PlannedSample>, options: &Options) {
        let key = options.seed.map(|seed| Key::new(seed, 0, Purpose::Pack));
        let length = |sample: &PlannedSample| sample.length;
        let is_streamed = self.input.files.iter().any(|file| matches!(file.origin, Origin::Streamed { .. }));
        let mut piles = vec![0..samples.len()];
        if is_streamed && samples.iter().map(length).sum::<u64>() > options.buffer_size() {
            key.iter().for_each(|&key| streams::sort_by_tar(&mut samples, &self.input, key));
            piles =
                cut(&samples, length, options.buffer_size()).into_iter().map(|pile| pile.samples).collect();
            if piles.len() > self.input.containers.len() {
                options.warn_of_weak_shuffle(&self.input.containers[0].object.location);
            }
        }
        for (number, pile) in (0..).zip(piles) {
            let ours = &mut samples[pile.clone()];
            if let Some(key) = key {
                if number == 0 { key } else { key.with(number) }.generator().shuffle(ours);
            }
            for PlannedShard { samples, size } in cut(ours, length, options.shard_size) {
                let samples = pile.start + samples.start..pile.start + samples.end;
                self.shards.push(PlannedShard { samples, size });
            }
            self.pile_ends.extend(is_streamed.then_some(self.shards.len()));
        }
        self.samples = samples;
    }

    /// Returns a plan of only these shards, which holds nothing that they do not need. There must be no spool.
    pub fn extract(&self, shards: &[usize]) -> Self {
        let mut part = Self::empty(Input::new(self.input.root.clone()), Labelling::default());
        let mut containers = HashMap::default();
        for shard in shards.iter().map(|&shard| &self.shards[shard]) {
            let start = part.samples.len();
            for sample in &self.samples[shard.samples.clone()] {
                part.take_sample(self, sample, &mut containers);
            }
            part.shards.push(PlannedShard { samples: start..part.samples.len(), size: shard.size });
        }
        part
    }

    /// Copies a sample of `whole` into this plan. `containers` maps the numbers that containers have in `whole` to those
    /// here.
    fn take_sample(&mut self, whole: &Self, sample: &PlannedSample, containers: &mut HashMap<u32, u32>) {
        let start = self.input.files.len() as u32;
        for mut file in whole.files(sample).iter().cloned() {
            if let Origin::Inside { container, .. } | Origin::Streamed { container, .. } = &mut file.origin {
                let add = || self.input.add_container(whole.input.containers[*container as usize].clone());
                *container = *containers.entry(*container).or_insert_with(add);
            }
            self.input.files.push(file);
        }
        self.labels.labels.extend(sample.label.map(|label| whole.labels.labels[label as usize].clone()));
        let label = sample.label.map(|_| self.labels.labels.len() as u32 - 1);
        let files = start..self.input.files.len() as u32;
        self.samples.push(PlannedSample { files, label, ..*sample });
    }

    pub fn files(&self, sample: &PlannedSample) -> &[File] {
        self.input.files_of(sample)
    }

    /// Returns the members that a sample's label adds, by name.
    pub fn added(&self, sample: &PlannedSample) -> impl Iterator<Item = (Vec<u8>, &[u8])> {
        let first = &self.files(sample)[0];
        let added = sample.label.map_or(&[][..], |label| &self.labels.labels[label as usize]);
        added.iter().map(move |(extension, data)| (first.sibling_name(extension.as_bytes()), &data[..]))
    }

    /// Returns a sample's length in a tar, or an error if readers would not see all its members.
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
        let Some(lacking) = required.iter().find(|choices| !has(choices)) else { return Ok(length) };
        let key = text::name(files[0].key());
        Err(error!(Data, "sample {key} has no {lacking}, only {}", extensions.join(", ")))
    }

    /// Returns a digest that changes whenever the shards would.
    pub fn digest(&self) -> Digest {
        let mut digester = Digester::default();
        digester
            .bytes(self.input.root.identity())
            .number(self.input.spool.as_ref().map_or(0, |spool| spool.crc.into()));
        for Placement { source, reference, .. } in self.input.spool.iter().flat_map(|spool| &spool.placements)
        {
            digester.number(source.size).number(reference.stored().start);
        }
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
                    Origin::Inside { container, offset } | Origin::Streamed { container, offset } => {
                        digester.number(container.into()).number(offset)
                    }
                    Origin::Spooled { offset } => digester.number(offset),
                    Origin::Remuxed { number, .. } => {
                        digester.number(self.input.remuxed[number as usize].crc.into())
                    }
                };
            }
            for (name, data) in self.added(sample) {
                digester.bytes(name).bytes(data);
            }
        }
        digester.finish()
    }
}

/// Cuts samples into as few shards as the size allows. Each ends at the sample nearest to an even share of the rest.
pub fn cut<T>(samples: &[T], length: impl Fn(&T) -> u64, shard_size: u64) -> Vec<PlannedShard> {
    let marker = tar::END_MARKER.len() as u64;
    let mut left: u64 = samples.iter().map(&length).sum();
    let count = left.div_ceil(shard_size.saturating_sub(marker).max(1)).min(samples.len() as u64);
    let (mut shards, mut end) = (Vec::new(), 0);
    for later in (0..count).rev() {
        let (start, share, mut size) = (end, left / (later + 1), 0);
        while end + (later as usize) < samples.len()
            && (end == start || later == 0 || size + length(&samples[end]) / 2 <= share)
        {
            (size, end) = (size + length(&samples[end]), end + 1);
        }
        shards.push(PlannedShard { samples: start..end, size: size + marker });
        left -= size;
    }
    shards
}
