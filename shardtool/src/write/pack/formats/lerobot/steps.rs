//! Reads the Parquet of a LeRobot dataset, which has a row for each step, and joins the rows of each episode.

use foldhash::HashMap;
use itertools::Itertools;
use loader_base::{Error, Kind, Result, ensure, error};
use loader_format::in_place::Placement;
use loader_format::{ffmpeg, json};
use serde_json::{Value, json};

use super::meta::Feature;
use super::{EPISODE, Episodes, TASK};
use crate::write::pack::formats::pieces::{FileKind, Piece, SourceFile};
use crate::write::pack::formats::record::Cell;
use crate::write::pack::formats::record::array::ArraySurvey;

/// A step's timestamp may be this share of a step away from its number divided by the rate.
const TOLERANCE: f64 = 0.25;

/// The cells of an episode's rows, by column.
type Steps = HashMap<String, Vec<Cell>>;
/// The extension and the bytes of a member, and those of its bytes that may stay in the Parquet.
type Member = (String, Vec<u8>, Vec<Placement>);

fn value_of(cell: &Cell) -> &Value {
    match cell {
        Cell::Value(value) | Cell::Numbers(value, _) => value,
        _ => &Value::Null,
    }
}

/// Some writers store a single number as a list of one.
fn number_of(cell: &Cell) -> Option<f64> {
    value_of(cell).as_f64().or(value_of(cell)[0].as_f64())
}

fn lines(name: &str, values: &[&Value], may_be_text: bool) -> Member {
    match values.iter().all_equal_value().ok().and_then(|it| it.as_str()).filter(|_| may_be_text) {
        Some(text) => (format!("{name}.txt"), text.into(), Vec::new()),
        None => (
            format!("{name}.jsonl"),
            values.iter().map(|it| json::to_string(it) + "\n").join("").into(),
            Vec::new(),
        ),
    }
}

fn video_of_images(name: &str, cells: Vec<Cell>, fps: f64) -> Result<Member> {
    let image = |cell| match cell {
        Cell::Blob(bytes, _, placements) => Ok((bytes, placements)),
        _ => Err(error!(Data, "one of its steps has no image")),
    };
    let (images, placed): (Vec<_>, Vec<_>) = cells.into_iter().map(image).collect::<Result<_>>()?;
    let video = ffmpeg::for_video()?.join_images(&images, fps)?;
    let (mut placements, mut at) = (Vec::new(), memchr::memmem::find(&video, &images[0]).unwrap_or(0));
    for (image, placed) in images.iter().zip(placed) {
        ensure!(video[at..].starts_with(image), Internal, "FFmpeg has changed an image");
        Placement::append(&mut placements, at as u64, &placed);
        at += image.len();
    }
    Ok((format!("{name}.mp4"), video, placements))
}

impl Episodes<'_> {
    /// Refuses steps that would not meet their own frames.
    fn check(&self, number: u64, steps: &Steps) -> Result<()> {
        let (count, listed) =
            (steps[EPISODE].len() as u64, self.meta.episodes.get(&number).map_or(0, |it| it.steps));
        ensure!(
            count == listed && !self.members.contains_key(&number),
            Data,
            "it has {count} steps in a row here, and meta/episodes lists {listed} in all; the dataset is damaged, or \
             was not finalized"
        );
        for (column, rate) in [("frame_index", 1.0), ("timestamp", self.meta.fps)] {
            let numbered = steps.get(column).into_iter().flatten().map(number_of).zip(0u32..);
            let is_even = |&(found, step): &(Option<f64>, u32)| {
                found.is_some_and(|it| (it * rate - f64::from(step)).abs() < TOLERANCE)
            };
            let needs_even = column == "frame_index" || self.meta.videos().next().is_some();
            if let Some((found, step)) = numbered.filter(|_| needs_even).find(|it| !is_even(it)) {
                let (found, due) = (found.unwrap_or(f64::NAN), f64::from(step) / rate);
                return Err(error!(
                    Data,
                    "its step {step} has the {column} {found:.3}, and not {due:.3}; steps must be evenly spaced"
                ));
            }
        }
        Ok(())
    }

    fn members(&self, number: u64, mut steps: Steps) -> Result<Vec<Member>> {
        self.check(number, &steps)?;
        let count = steps[EPISODE].len();
        let task = |cell| Some(Value::from(self.meta.tasks.get(&(number_of(cell)? as u64))?.as_str()));
        let tasks: Option<Vec<Value>> =
            steps.get("task_index").and_then(|cells| cells.iter().map(task).collect());
        let tasks = tasks.ok_or_else(|| error!(Data, "it has a task_index that meta/tasks.parquet lacks"))?;
        let described = json!({EPISODE: number, "fps": self.meta.fps, TASK: tasks[0]});
        let mut members = vec![
            ("json".into(), described.to_string().into(), Vec::new()),
            lines(TASK, &tasks.iter().collect_vec(), true),
        ];

        for (name, feature) in self.meta.features.iter().filter(|(_, feature)| *feature != Feature::Video) {
            let cells = steps.remove(name).filter(|cells| cells.len() == count);
            let cells = cells.ok_or_else(|| error!(Data, "it lacks the feature {name}"))?;
            let member = match *feature {
                Feature::Array(dtype) => {
                    let (all, mut survey) =
                        (cells.iter().map(value_of).cloned().collect(), ArraySurvey::default());
                    survey.add(&all, Some(dtype));
                    survey.encode(&all).map(|bytes| (format!("{name}.npy"), bytes, Vec::new()))
                }
                Feature::Images => video_of_images(name, cells, self.meta.fps),
                other => Ok(lines(name, &cells.iter().map(value_of).collect_vec(), other == Feature::Text)),
            };
            members.push(member.map_err(|error| error.at(name))?);
        }
        Ok(members)
    }

    fn add_steps(&mut self, file: &SourceFile, number: u64, steps: Steps) -> Result<()> {
        match self.members(number, steps) {
            Ok(members) => members
                .iter()
                .try_for_each(|(extension, bytes, placed)| self.add_bytes(number, extension, bytes, placed)),
            Err(fault) if matches!(fault.kind(), Kind::Data | Kind::Sample) => {
                self.faults.insert(
                    number,
                    Error::new(Kind::Data, format!("{}: episode {number}: {fault}", file.location)),
                );
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// Adds all members but the videos of the episodes in this file.
    pub(super) fn read_steps(&mut self, name: &str) -> Result<()> {
        let mut file = SourceFile::new(&self.input.root.join(name), "", FileKind::Parquet)?;
        file.name_in_place = self.options.in_place.then(|| name.into());
        let mut reader = file.open(&Piece::whole(file.size), &[], &self.spool)?;
        let mut open: Option<(u64, Steps)> = None;
        while let Some(row) = reader.next_row()? {
            self.progress.advance(row.content.size() as u64);
            let place = || format!("{}, row {}", file.location, row.number);
            let cells = row.content.cells(&file).map_err(|error| error.at(place()))?;
            let number =
                cells.iter().find(|(column, _)| column == EPISODE).and_then(|(_, cell)| number_of(cell));
            let number = number.ok_or_else(|| error!(Data, "{}: it has no {EPISODE}", place()))? as u64;
            if let Some((ended, steps)) = open.take_if(|(episode, _)| *episode != number) {
                self.add_steps(&file, ended, steps)?;
            }
            let (_, steps) = open.get_or_insert_with(|| (number, Steps::default()));
            cells.into_iter().for_each(|(column, cell)| steps.entry(column).or_default().push(cell));
        }
        open.map_or(Ok(()), |(number, steps)| self.add_steps(&file, number, steps))
    }
}
