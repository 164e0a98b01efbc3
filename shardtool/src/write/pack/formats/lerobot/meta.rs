//! Reads the folder `meta` of a LeRobot dataset.

use std::collections::BTreeMap;

use loader_base::{Result, ensure, error, text};
use loader_format::{Dtype, manifest};
use loader_store::Location;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::write::pack::formats::parquet;
use crate::write::pack::table::MAX_SIZE;

pub const INFO: &str = "meta/info.json";
pub const EPISODES: &str = "meta/episodes";
const TASKS: &str = "meta/tasks.parquet";

#[derive(Deserialize)]
struct Info {
    fps: f64,
    features: Map<String, Value>,
    video_path: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Array(Dtype),
    Video,
    /// Each step has an image in the Parquet.
    Images,
    Text,
    Json,
}

pub struct Episode {
    pub steps: u64,
    /// For each video feature, the path of the file that has the episode, and its start there in seconds.
    pub videos: Vec<(String, f64)>,
}

pub struct Meta {
    pub fps: f64,
    pub features: Vec<(String, Feature)>,
    pub episodes: BTreeMap<u64, Episode>,
    pub tasks: BTreeMap<u64, String>,
}

fn for_each_row(file: &Location, mut take: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let mut outcome = Ok(());
    let mut take_next = |number, row: Map<String, Value>| {
        if outcome.is_ok() {
            outcome = take(row.into()).map_err(|error| error.at(format_args!("row {number}")));
        }
    };
    let read = parquet::read_values(file.read(MAX_SIZE)?.into(), &mut take_next);
    read.and(outcome).map_err(|error| error.at(file))
}

pub fn whole_number(row: &Value, column: &str) -> Result<u64> {
    row[column].as_u64().ok_or_else(|| error!(Data, "it has no whole number {column}"))
}

/// Fills in a template such as `videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4`.
fn video_path(template: &str, key: &str, row: &Value) -> Result<String> {
    let mut path = String::new();
    for part in template.split_inclusive('}') {
        let (plain, field) = part.strip_suffix('}').and_then(|it| it.split_once('{')).unwrap_or((part, ""));
        let (name, format) = field.split_once(':').unwrap_or((field, ""));
        let width = format.trim_end_matches('d').parse::<u8>().map_or(0, usize::from);
        path += plain;
        path += &match name {
            "" => String::new(),
            "video_key" => key.into(),
            _ => format!("{:0width$}", whole_number(row, &format!("videos/{key}/{name}"))?),
        };
    }
    ensure!(
        manifest::is_inside(&path),
        Data,
        "its video {} is not in the dataset's folder",
        text::excerpt(&path)
    );
    Ok(path)
}

/// Returns what a feature is stored as. Depth maps are left out, since `Video` would give their codes as colours.
fn feature_of(name: &str, described: &Value) -> Option<Feature> {
    let marks = [&described["info"], &described["video_info"]]
        .map(|it| [&it["is_depth_map"], &it["video.is_depth_map"]]);
    if marks.as_flattened().iter().any(|it| **it == true) {
        log::warn!("the feature {} is left out, since depth maps are not supported", text::excerpt(name));
        return None;
    }
    Some(match described["dtype"].as_str() {
        Some("video") => Feature::Video,
        Some("image") => Feature::Images,
        Some("string") => Feature::Text,
        _ => Dtype::deserialize(&described["dtype"]).map_or(Feature::Json, Feature::Array),
    })
}

fn read_info(root: &Location) -> Result<Info> {
    let file = root.join(INFO);
    let invalid = |cause| error!(Data, "{file} does not describe a LeRobot dataset ({cause}); copy it again");
    let described: Value = serde_json::from_slice(&file.read(manifest::MAX_SIZE)?).map_err(invalid)?;
    let version = described["codebase_version"].as_str().unwrap_or("unknown");
    ensure!(
        version.starts_with("v3."),
        Data,
        "{root} is a LeRobot dataset of the version {}, and only v3 is read; convert it with LeRobot's script \
         convert_dataset_v21_to_v30, or for its plain rows name the folder {root}/data",
        text::excerpt(version)
    );
    let info = Info::deserialize(described).map_err(invalid)?;
    ensure!(info.fps > 0.0, Data, "{file}: its fps must be above 0");
    Ok(info)
}

impl Meta {
    /// `names` are the paths of the dataset's files.
    pub fn read(root: &Location, names: &[&str]) -> Result<Self> {
        let Info { fps, features, video_path: template } = read_info(root)?;
        let features =
            features.iter().filter_map(|(name, it)| Some((name.clone(), feature_of(name, it)?))).collect();
        let mut meta = Self { fps, features, episodes: BTreeMap::new(), tasks: BTreeMap::new() };
        for_each_row(&root.join(TASKS), |row| {
            // The text is the index of a data frame, to which older versions gave no name.
            let task = row["task"].as_str().or(row["__index_level_0__"].as_str());
            let task = task.ok_or_else(|| error!(Data, "it has no text for its task"))?;
            meta.tasks.insert(whole_number(&row, "task_index")?, task.into());
            Ok(())
        })?;
        for name in names.iter().filter(|name| name.starts_with(EPISODES) && name.ends_with(".parquet")) {
            for_each_row(&root.join(name), |row| {
                let video = |key: &str| {
                    let start = row[format!("videos/{key}/from_timestamp")].as_f64().filter(|&it| it >= 0.0);
                    let start =
                        start.ok_or_else(|| error!(Data, "it does not say where its video {key} begins"))?;
                    Ok((video_path(template.as_deref().unwrap_or_default(), key, &row)?, start))
                };
                let videos = meta.videos().map(video).collect::<Result<_>>()?;
                let (number, steps) = (whole_number(&row, "episode_index")?, whole_number(&row, "length")?);
                let is_new = meta.episodes.insert(number, Episode { steps, videos }).is_none();
                ensure!(is_new, Data, "episode {number} is listed twice");
                Ok(())
            })?;
        }
        Ok(meta)
    }

    pub fn videos(&self) -> impl Iterator<Item = &str> {
        self.features.iter().filter(|(_, kind)| *kind == Feature::Video).map(|(name, _)| name.as_str())
    }
}
