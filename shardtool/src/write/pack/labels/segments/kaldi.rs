//! Reads segments from a data folder of Kaldi, whose files each map an id to a value.

use foldhash::HashMap;
use loader_base::{Result, ensure, error, text};
use loader_format::encoding;
use loader_format::seek::segments::{Span, TEXT};
use loader_store::Location;
use serde_json::{Map, Value};

use super::{Manifest, Segment, seconds_between};
use crate::write::pack::table::{MAX_SIZE, Table, TableOptions, TableRow};

const RECORDINGS: &str = "wav.scp";
const SEGMENTS: &str = "segments";
/// Each of these files gives the segments a value, under the name beside it.
const VALUES: [(&str, &str); 3] = [("text", TEXT), ("utt2spk", "speaker"), ("utt2lang", "language")];

/// Returns the data folder, if the user has named one or its list of segments.
pub(super) fn folder_of(files: &[Location]) -> Result<Option<Location>> {
    let [named] = files else { return Ok(None) };
    let (parent, name) = named.split();
    let folder = match named.size()? {
        None => named.clone(),
        Some(_) if [RECORDINGS, SEGMENTS].contains(&name.as_str()) => parent,
        Some(_) => return Ok(None),
    };
    ensure!(
        folder.join(RECORDINGS).size()?.is_some(),
        Usage,
        "{folder} has no {RECORDINGS}; give --segments a data folder of Kaldi, or the file of a manifest"
    );
    Ok(Some(folder))
}

/// Returns the file that an entry of `wav.scp` stands for, and the only channel that it takes.
///
/// Commands are never run. Two are understood: one that just decodes FLAC, and the one that Lhotse exports.
pub(super) fn file_of(entry: &str) -> Result<(String, Option<u8>)> {
    let Some(command) = entry.trim().strip_suffix('|') else { return Ok((entry.trim().into(), None)) };
    let words: Vec<&str> = command.split_whitespace().collect();
    if let [
        "ffmpeg",
        "-threads",
        _,
        "-i",
        file,
        "-ar",
        _,
        "-map_channel",
        map,
        "-f",
        "wav",
        "-threads",
        _,
        "pipe:1",
    ] = words[..]
        && let Some(Ok(channel)) = map.strip_prefix("0.0.").map(str::parse)
    {
        return Ok((file.into(), Some(channel)));
    }
    let is_harmless =
        |flag: &&str| flag.strip_prefix('-').is_some_and(|it| it.chars().all(|it| "cds".contains(it)));
    match words[..] {
        [program, ref flags @ .., file] if program.ends_with("flac") && flags.iter().all(is_harmless) => {
            Ok((file.into(), None))
        }
        _ => Err(error!(
            Data,
            "its recording comes from the command {}, and commands are not run; if it only decodes and resamples, \
             write the path of its file in its place, and otherwise save its output as a file",
            text::excerpt(command)
        )),
    }
}

fn text_of(file: &Location, options: &TableOptions) -> Result<Option<String>> {
    let bytes = file.read_if_present(MAX_SIZE)?;
    bytes.map(|bytes| Ok(encoding::decode(&bytes, options.encoding, file)?.0.into_owned())).transpose()
}

/// Returns the number, the id and the rest of each line.
fn entries(text: &str) -> impl Iterator<Item = (u64, &str, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty()).map(|(number, line)| {
        let (id, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        (number, id, rest.trim_start())
    })
}

fn by_id<'a>(file: &Location, text: &'a str) -> Result<HashMap<&'a str, &'a str>> {
    let mut found = HashMap::default();
    for (number, id, value) in entries(text) {
        let is_new = *found.entry(id).or_insert(value) == value;
        ensure!(
            is_new,
            Data,
            "{file}, line {number}: {} is there twice, with different values; keep one",
            text::excerpt(id)
        );
    }
    Ok(found)
}

/// Parses what follows the id in a line of `segments`, and returns the id of the recording with the span.
fn parse_segment(rest: &str) -> Option<(&str, Span)> {
    let (recording, start, end, channel) = match rest.split_whitespace().collect::<Vec<_>>()[..] {
        [recording, start, end] => (recording, start, end, None),
        [recording, start, end, channel] => (recording, start, end, Some(channel.parse().ok()?)),
        _ => return None,
    };
    let (start, end): (f64, f64) = (start.parse().ok()?, end.parse().ok()?);
    // An end of -1 is that of the recording.
    Some((recording, Span { start, seconds: (end != -1.0).then(|| seconds_between(start, end)), channel }))
}

pub(super) fn read(folder: &Location, options: &TableOptions) -> Result<Manifest> {
    let [recordings_file, segments_file] = [RECORDINGS, SEGMENTS].map(|name| folder.join(name));
    let recordings_text = text_of(&recordings_file, options)?.unwrap_or_default();
    let recordings = by_id(&recordings_file, &recordings_text)?;
    let texts: Vec<_> =
        VALUES.iter().map(|(file, _)| text_of(&folder.join(file), options)).collect::<Result<_>>()?;
    let mut maps = Vec::new();
    for ((file, name), text) in VALUES.iter().zip(&texts) {
        maps.push((*name, by_id(&folder.join(file), text.as_deref().unwrap_or_default())?));
    }

    // Without a list of segments, each recording is one.
    let listed = text_of(&segments_file, options)?;
    let segment = |id: &str, rest: &str| {
        let whole = (id, Span { start: 0.0, seconds: None, channel: None });
        let (recording, span) = if listed.is_some() { parse_segment(rest) } else { Some(whole) }
            .ok_or_else(|| error!(Data, "it must have an id, a recording, a start and an end"))?;
        let entry = recordings
            .get(recording)
            .ok_or_else(|| error!(Data, "{RECORDINGS} has no recording {}", text::excerpt(recording)))?;
        let values = maps.iter().filter_map(|(name, map)| Some((*name, *map.get(id)?))).chain([("id", id)]);
        let values: Map<String, Value> = values.map(|(name, value)| (name.into(), value.into())).collect();
        let (file, channel) = file_of(entry)?;
        Segment::new(file, Span { channel: channel.or(span.channel), ..span }, values)
    };
    let (rows, segments) = entries(listed.as_deref().unwrap_or(&recordings_text))
        .map(|(number, id, rest)| (TableRow { file: 0, number, cells: Vec::new() }, segment(id, rest)))
        .unzip();
    let files = vec![if listed.is_some() { segments_file } else { recordings_file }];
    Ok(Manifest {
        kind: "a data folder of Kaldi",
        table: Table { files, rows, ..Table::default() },
        segments,
    })
}
