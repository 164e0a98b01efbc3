//! Reads segments from Lhotse's cuts, or from its supervisions with their recordings. Each supervision is one segment.

use foldhash::{HashMap, HashSet};
use loader_base::{Result, ensure, error, text};
use loader_format::seek::segments::Span;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Manifest, Segment, kaldi, seconds_between};
use crate::write::pack::table::{Syntax, Table, TableOptions, TableRow};

#[derive(Deserialize)]
struct Recording {
    id: String,
    sources: Vec<Source>,
    transforms: Option<Vec<Transform>>,
}

#[derive(Deserialize)]
struct Source {
    #[serde(rename = "type")]
    kind: String,
    channels: Vec<u64>,
    source: String,
}

#[derive(Deserialize)]
struct Transform {
    name: String,
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Channels {
    One(u64),
    Several(Vec<u64>),
}

/// A supervision, or a cut that has none.
#[derive(Clone, Deserialize)]
struct Stretch {
    start: f64,
    duration: f64,
    channel: Option<Channels>,
    #[serde(flatten)]
    values: Map<String, Value>,
}

#[derive(Deserialize)]
struct Cut {
    recording: Recording,
    #[serde(default)]
    supervisions: Vec<Stretch>,
    #[serde(flatten)]
    whole: Stretch,
}

fn has(table: &Table, column: &str) -> bool {
    table.columns.iter().any(|it| it == column)
}

pub(super) fn is_manifest(table: &Table) -> bool {
    let is_json = matches!(table.syntax, Syntax::JsonLines | Syntax::JsonList);
    let of_supervisions =
        ["id", "recording_id", "start", "duration", "channel"].iter().all(|it| has(table, it));
    is_json && (of_supervisions || ["supervisions", "tracks"].iter().any(|it| has(table, it)))
}

fn parse<T: for<'a> Deserialize<'a>>(table: &Table, row: &TableRow, what: &str) -> Result<T> {
    let cells =
        table.columns.iter().cloned().zip(row.cells.iter().cloned()).filter(|(_, cell)| !cell.is_null());
    serde_json::from_value(Value::Object(cells.collect()))
        .map_err(|cause| error!(Data, "it is not {what} ({cause})"))
}

impl Recording {
    fn segment(&self, Stretch { start, duration, channel, mut values }: Stretch) -> Result<Segment> {
        if let Some(Transform { name }) = self.transforms.iter().flatten().find(|it| it.name != "Resample") {
            return Err(error!(
                Data,
                "its recording is changed by {} when it is loaded; pack the manifest from before that step, and for \
                 other speeds give Audio speed=",
                text::excerpt(name)
            ));
        }
        let channels = match channel.unwrap_or(Channels::One(0)) {
            Channels::One(channel) => vec![channel],
            Channels::Several(channels) => channels,
        };
        let in_source = |source: &Source| match channels[..] {
            _ if source.channels == channels => Some(None),
            [only] => {
                source.channels.iter().position(|&it| it == only).and_then(|at| at.try_into().ok()).map(Some)
            }
            _ => None,
        };
        let (source, channel) = self.sources.iter().find_map(|it| Some((it, in_source(it)?))).ok_or_else(|| {
            error!(Data, "it takes the channels {channels:?}, which are neither one channel of a file nor all of them")
        })?;
        let (file, chosen) = match source.kind.as_str() {
            "file" | "url" => (source.source.clone(), None),
            "command" => kaldi::file_of(&format!("{}|", source.source))?,
            other => {
                return Err(error!(
                    Data,
                    "its recording is of the type {}, and not a file",
                    text::excerpt(other)
                ));
            }
        };
        // Lhotse keeps the values that it has no name for under this one.
        if let Some(Value::Object(custom)) = values.remove("custom") {
            values = custom.into_iter().chain(values).collect();
        }
        Segment::new(file, Span { start, seconds: Some(duration), channel: chosen.or(channel) }, values)
    }
}

/// Returns the segments of a cut. A supervision that overlaps several cuts is in each, and counts only the first time.
fn of_cut(cut: Cut, seen: &mut HashSet<(String, String, i64)>) -> Vec<Result<Segment>> {
    let Cut { recording, supervisions, mut whole } = cut;
    if supervisions.is_empty() {
        whole.values.retain(|name, _| ["id", "custom"].contains(&name.as_str()));
        return vec![recording.segment(whole)];
    }
    let placed = supervisions.into_iter().map(|mut it| {
        it.start = seconds_between(-whole.start, it.start).max(0.0);
        // A cut of several channels has the supervisions of each. Any other cut says itself which channel is loaded.
        it.channel = match &whole.channel {
            Some(Channels::Several(all)) if all.len() > 1 => it.channel.or(whole.channel.clone()),
            own => own.clone().or(it.channel),
        };
        it
    });
    let is_new = |it: &Stretch| {
        let channel = if let Some(Channels::One(channel)) = it.channel { channel } else { 0 };
        let id = format!("{}/{channel}", it.values.get("id").unwrap_or_default());
        seen.insert((recording.id.clone(), id, (it.start * 1e3).round() as i64))
    };
    placed.filter(is_new).map(|it| recording.segment(it)).collect()
}

/// Reads the recordings that Lhotse's recipes save beside these supervisions.
fn recordings_beside(table: &Table, options: &TableOptions) -> Result<HashMap<String, Recording>> {
    let mut files = Vec::new();
    for (folder, name) in table.files.iter().map(|file| file.split()) {
        let file = folder.join(name.replace("supervisions", "recordings"));
        ensure!(
            name.contains("supervisions") && file.size()?.is_some(),
            NotFound,
            "{table} has Lhotse's supervisions; put their recordings beside it, with `recordings` in place of \
             `supervisions` in the name, or give --segments the cuts"
        );
        files.push(file);
    }
    let listed = Table::read(&files, options, &|_| false)?;
    let recording = |row| {
        let found = parse::<Recording>(&listed, row, "a recording");
        found
            .map(|it| (it.id.clone(), it))
            .map_err(|error| error.at(format_args!("{listed}, {}", listed.place(row))))
    };
    listed.rows.iter().map(recording).collect()
}

pub(super) fn read(mut table: Table, options: &TableOptions) -> Result<Manifest> {
    let are_cuts = !has(&table, "recording_id");
    let recordings = if are_cuts { HashMap::default() } else { recordings_beside(&table, options)? };
    let of_supervision = |supervision: Stretch| {
        let id = supervision.values.get("recording_id").and_then(Value::as_str).unwrap_or_default();
        let recording =
            recordings.get(id).ok_or_else(|| error!(Data, "there is no recording {}", text::excerpt(id)))?;
        recording.segment(supervision)
    };
    let (mut rows, mut segments, mut seen) = (Vec::new(), Vec::new(), HashSet::default());
    for row in std::mem::take(&mut table.rows) {
        segments.extend(match are_cuts {
            true => parse(
                &table,
                &row,
                "a cut of one recording; pack the cuts from before they were mixed or padded",
            )
            .map_or_else(|error| vec![Err(error)], |cut| of_cut(cut, &mut seen)),
            false => vec![parse(&table, &row, "a supervision").and_then(of_supervision)],
        });
        rows.resize_with(segments.len(), || TableRow { cells: Vec::new(), ..row });
    }
    let kind = if are_cuts { "cuts of Lhotse" } else { "supervisions of Lhotse" };
    Ok(Manifest { kind, table: Table { rows, ..table }, segments })
}
