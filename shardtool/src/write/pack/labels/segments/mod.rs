//! Gives each recording the list of its segments, from a manifest of NeMo, Kaldi or Lhotse, or from any table with times.
//!
//! Each reader turns its manifest into the same [`Segment`]s. Those are matched with files as the rows of a table of
//! labels are, and become the lines of the member `segments.jsonl`.

mod kaldi;
mod lhotse;
mod timed_rows;

use itertools::Itertools;
use loader_base::{Error, Result, ensure, error, text};
use loader_format::json;
use loader_format::seek::segments::{CHANNEL, DURATION, EXTENSION, OFFSET, Span, TEXT};
use loader_store::Location;
use serde::Serialize;
use serde_json::{Map, Value};

use super::Labelling;
use super::names::{Match, Names};
use crate::write::pack::input::{File, Input};
use crate::write::pack::plan::PlannedSample;
use crate::write::pack::table::{Table, TableRow};
use crate::write::pack::{Options, Packed};

const SECONDS_IN_AN_HOUR: f64 = 3600.0;

struct Segment {
    /// The path of its recording, as the manifest has it.
    file: String,
    span: Span,
    /// The other values of its line, such as its text and its speaker.
    values: Map<String, Value>,
}

/// What a reader has made of a manifest.
struct Manifest {
    kind: &'static str,
    /// Its files, and one row for each segment that says where in them the segment is.
    table: Table,
    segments: Vec<Result<Segment>>,
}

/// How a manifest was understood.
#[derive(Serialize)]
pub struct SegmentReport {
    source: String,
    format: &'static str,
    segments: u64,
    with_text: u64,
    /// Segments that last until the end of their recording are not counted.
    hours: f64,
    example: String,
}

impl SegmentReport {
    pub fn lines(&self) -> Vec<String> {
        let Self { source, format, segments, with_text, hours, example } = self;
        let advice = if *with_text == 0 { " (--text-column chooses it in a table)" } else { "" };
        vec![
            format!("Read {source} as {format}"),
            format!("  segments: {segments}, of which {with_text} have a text{advice}; {hours:.2} hours"),
            format!("  for example: {example}"),
        ]
    }
}

impl Segment {
    fn new(file: String, span: Span, values: Map<String, Value>) -> Result<Self> {
        let length = span.seconds.map(|seconds| format!(" and last {seconds} s")).unwrap_or_default();
        ensure!(
            span.is_valid(),
            Data,
            "a segment cannot begin at {} s{length}; correct its times",
            span.start
        );
        Ok(Self { file, span, values })
    }

    fn line(&self) -> String {
        let Span { start, seconds, channel } = self.span;
        let mut values = self.values.clone();
        values.extend(
            [(OFFSET, start.into()), (DURATION, seconds.into()), (CHANNEL, channel.into())]
                .map(|(name, value)| (name.to_owned(), value)),
        );
        values.retain(|_, value| !value.is_null());
        json::to_string(&values.into()) + "\n"
    }

    fn describe(&self) -> String {
        let Span { start, seconds, .. } = self.span;
        let end = seconds.map_or("its end".into(), |seconds| format!("{:.2} s", start + seconds));
        let words =
            self.values.get(TEXT).and_then(Value::as_str).map(|it| format!(": {}", text::excerpt(it)));
        format!("{} from {start:.2} s to {end}{}", text::printable(&self.file), words.unwrap_or_default())
    }
}

/// Returns the seconds between two times. Their difference as floats would have stray digits.
fn seconds_between(start: f64, end: f64) -> f64 {
    ((end - start) * 1e9).round() / 1e9
}

fn read(files: &[Location], names: &Names<'_>, options: &Options) -> Result<Manifest> {
    if let Some(folder) = kaldi::folder_of(files)? {
        return kaldi::read(&folder, &options.table);
    }
    let table = Table::read(files, &options.table, &|cell| names.is_file(cell))?;
    match lhotse::is_manifest(&table) {
        true => lhotse::read(table, &options.table),
        false => timed_rows::read(table, names, &options.table),
    }
}

/// Returns a sound that has the name of the recording at `path`, but for its format.
fn rival_sound<'a>(files: &'a [File], path: &str) -> Option<&'a File> {
    let split =
        |name: &str| name.to_lowercase().rsplit_once('.').map(|(stem, it)| (stem.to_owned(), it.to_owned()));
    let (_, format) = split(path)?;
    let recordings = files.iter().filter(|file| file.is_recording());
    let named = recordings.filter_map(|file| Some((file, split(&text::name(&file.name))?))).collect_vec();
    let (_, (stem, _)) = named.iter().find(|(_, (_, own))| *own == format)?;
    let is_rival = |(file, (its_stem, own)): &&(&File, (String, String))| {
        !file.is_video() && its_stem == stem && *own != format
    };
    named.iter().find(is_rival).map(|(file, _)| *file)
}

/// Returns the sample of each segment, or what is wrong with the segment.
fn match_files(manifest: Manifest, names: &Names<'_>) -> Result<Vec<Result<(u32, Segment)>>> {
    let Manifest { mut table, segments, .. } = manifest;
    let name = |segment: &Result<Segment>| segment.as_ref().map_or(Value::Null, |it| it.file.as_str().into());
    table.rows.iter_mut().zip(&segments).for_each(|(row, segment)| row.cells = vec![name(segment)]);
    let matches = names.match_rows(&table, &table.rows, 0);
    names.refuse_other_split(&table, 0, &matches)?;

    // Two paths that differ are two recordings, even if the source has only one file of their name.
    let mut paths = foldhash::HashMap::<u32, &Value>::default();
    let mut sample_of = |row: &'_ TableRow, cell, found: Match, segment: Result<Segment>| {
        let located = |error: Error| error.at(format_args!("{table}, {}", table.place(row)));
        let segment = segment.map_err(located)?;
        let file = text::printable(&segment.file);
        let rival = if let Match::One(sample) = found {
            rival_sound(names.files_of(sample), &segment.file)
        } else {
            None
        };
        let fault = match found {
            _ if rival.is_some() => format!(
                "{file} and {} are one sample, whose rows could get the sound of either; leave one out with --exclude",
                text::name(&rival.expect("it was found").name)
            ),
            Match::One(sample) if *paths.entry(sample).or_insert(cell) == cell => {
                return Ok((sample, segment));
            }
            Match::One(sample) => {
                format!(
                    "{file} and {} both mean one file; spell them alike, or pack a folder that has both",
                    paths[&sample]
                )
            }
            Match::Several => format!("several files are called {file}; write its folder too"),
            Match::None => {
                format!("{} has no recording {file}; pack the folder that has it", names.input.root)
            }
        };
        Err(located(error!(Data, "{fault}")))
    };
    let rows = table.rows.iter().zip(matches).zip(segments);
    Ok(rows.map(|((row, found), segment)| sample_of(row, row.cell(0), found, segment)).collect())
}

/// Adds the segments to their samples. Samples that have none are left out, since they may belong to another split.
pub(crate) fn by_segments(
    files: &[Location],
    input: &Input,
    samples: &mut Vec<PlannedSample>,
    options: &Options,
    packed: &mut Packed,
) -> Result<Labelling> {
    samples.retain(|sample| input.files_of(sample).iter().any(File::is_recording));
    ensure!(
        !samples.is_empty(),
        Data,
        "{} has no sound or video; give the folder of the recordings as SRC",
        input.root
    );
    let names = Names::new(input, samples);
    let manifest = read(files, &names, options)?;
    let (source, format) = (manifest.table.to_string(), manifest.kind);
    let (mut found, faults): (Vec<_>, _) = match_files(manifest, &names)?.into_iter().partition_result();
    drop(names);
    packed.skip(faults, options)?;
    packed.segments = found.first().map(|(_, first)| SegmentReport {
        source: source.clone(),
        format,
        segments: found.len() as u64,
        with_text: found.iter().filter(|(_, it)| it.values.get(TEXT).is_some_and(Value::is_string)).count()
            as u64,
        hours: found.iter().filter_map(|(_, it)| it.span.seconds).sum::<f64>().abs() / SECONDS_IN_AN_HOUR,
        example: first.describe(),
    });

    found.sort_by(|(one, first), (other, second)| {
        one.cmp(other).then(first.span.start.total_cmp(&second.span.start))
    });
    let mut labels = Vec::new();
    for own in found.chunk_by(|(one, _), (next, _)| one == next) {
        samples[own[0].0 as usize].label = Some(labels.len() as u32);
        labels.push(vec![(
            EXTENSION.into(),
            own.iter().map(|(_, it)| it.line()).collect::<String>().into_bytes(),
        )]);
    }
    let bare: Vec<PlannedSample> = samples.extract_if(.., |sample| sample.label.is_none()).collect();
    if !bare.is_empty() {
        let examples = text::first_few(bare.iter().map(|sample| text::name(&input.files_of(sample)[0].name)));
        log::warn!(
            "left out {} that {source} has no segment of: {examples}",
            text::count(bare.len() as u64, "recording")
        );
    }
    packed.samples_without_row = bare.len() as u64;
    Ok(Labelling { classes: None, labels })
}
