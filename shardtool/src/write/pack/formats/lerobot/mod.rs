//! Makes a sample of each episode of a LeRobot dataset, in the form that `Timesteps` reads.
//!
//! LeRobot puts many episodes into each file. A feature of numbers becomes `NAME.npy`, and a camera becomes `NAME.mp4`,
//! whose packets are those of the dataset's own file. Text becomes `NAME.txt`, or `NAME.jsonl` if it changes from step
//! to step.

mod meta;
mod steps;
mod videos;

use std::collections::{BTreeMap, BTreeSet};

use loader_base::progress::Progress;
use loader_base::{Error, Result, ensure, error, text};
use loader_format::in_place::Placement;
use loader_format::manifest::{ColumnKind, SourceColumn};
use loader_store::{Listed, Location};

use self::meta::{Feature, Meta};
use super::record::safe;
use super::spool::Spool;
use crate::write::pack::input::{File, Input, Origin};
use crate::write::pack::{Options, Packed};

const TASK: &str = "task";
const EPISODE: &str = "episode_index";

/// Returns whether the files of a folder are a LeRobot dataset, of any version.
pub(crate) fn is_dataset(files: &[Listed]) -> bool {
    [meta::INFO, meta::EPISODES]
        .iter()
        .all(|start| files.iter().any(|file| file.name.starts_with(start.as_bytes())))
}

pub(crate) fn is_name(name: &str) -> bool {
    ["meta/", "data/", "videos/"].iter().any(|folder| name.starts_with(folder))
}

/// Gathers the members of episodes.
struct Episodes<'a> {
    meta: &'a Meta,
    options: &'a Options,
    progress: &'a dyn Progress,
    input: Input,
    spool: Spool,
    /// The bytes of the spool that no source file has.
    copied: u64,
    /// The members of each episode that has been found.
    members: BTreeMap<u64, Vec<File>>,
    faults: BTreeMap<u64, Error>,
}

impl Episodes<'_> {
    fn add(&mut self, episode: u64, extension: &str, size: u64, origin: Origin) {
        let width = self.meta.episodes.keys().next_back().map_or(0, |last| last.to_string().len()).max(6);
        let key = format!("episode_{episode:0width$}");
        let name = format!("{key}.{}", safe(extension)).into_bytes().into();
        let file = File { name, key: 0..key.len() as u32, size, origin, is_member: false };
        self.members.entry(episode).or_default().push(file);
    }

    fn add_bytes(
        &mut self,
        episode: u64,
        extension: &str,
        bytes: &[u8],
        placements: &[Placement],
    ) -> Result<()> {
        self.copied += bytes.len() as u64 - placements.iter().map(|it| it.reference.length()).sum::<u64>();
        let most = self.options.most_copied.unwrap_or(u64::MAX);
        ensure!(
            self.copied <= most,
            Usage,
            "over {} of numbers and small images would have to be copied",
            text::size(most)
        );
        let origin = self.spool.write_placed(bytes, placements)?;
        self.add(episode, extension, bytes.len() as u64, origin);
        Ok(())
    }

    fn columns(&self) -> Vec<SourceColumn> {
        let column = |(name, feature): &(String, Feature)| {
            let (kind, endings): (_, &[&str]) = match feature {
                Feature::Array(_) => (ColumnKind::Array, &["npy"]),
                Feature::Video | Feature::Images => (ColumnKind::Video, &["mp4"]),
                Feature::Text => (ColumnKind::Text, &["txt", "jsonl"]),
                Feature::Json => (ColumnKind::Json, &["jsonl"]),
            };
            let members =
                endings.iter().map(|ending| format!("{}.{ending}", safe(name).to_lowercase())).collect();
            SourceColumn { name: name.clone(), kind, members, is_optional: false }
        };
        self.meta.features.iter().chain([&(TASK.into(), Feature::Text)]).map(column).collect()
    }
}

/// Reads the dataset under `root`, whose files have these paths.
pub(crate) fn read(
    root: &Location,
    names: &[&str],
    spool: Spool,
    options: &Options,
    packed: &mut Packed,
    progress: &dyn Progress,
) -> Result<Input> {
    let meta = &Meta::read(root, names)?;
    let (input, members, faults) = (Input::new(root.clone()), BTreeMap::new(), BTreeMap::new());
    let mut episodes = Episodes { meta, options, progress, input, spool, copied: 0, members, faults };
    for name in names.iter().filter(|name| name.starts_with("data/") && name.ends_with(".parquet")) {
        episodes.read_steps(name)?;
    }
    for &number in meta.episodes.keys().filter(|number| !episodes.members.contains_key(number)) {
        let lacking =
            || error!(Data, "{root}/data has no steps of episode {number}; fetch the rest of the dataset");
        episodes.faults.entry(number).or_insert_with(lacking);
    }
    episodes.cut_videos(&BTreeSet::from_iter(names.iter().copied()))?;

    let source_columns = episodes.columns();
    let Episodes { input, spool, mut members, faults, .. } = episodes;
    members.retain(|number, _| !faults.contains_key(number));
    packed.skip(faults.into_values().collect(), options)?;
    Ok(Input {
        files: members.into_values().flatten().collect(),
        spool: spool.finish()?,
        source_columns,
        columns: vec![EPISODE.into(), TASK.into()],
        has_records: true,
        ..input
    })
}
