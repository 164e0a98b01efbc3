//! Reads segments from a table that has a row for each, as NeMo's manifests do.

use itertools::Itertools;
use loader_base::{Result, ensure, error, text};
use loader_format::json;
use loader_format::seek::segments::{CHANNEL, DURATION, OFFSET, Span, TEXT};
use serde_json::{Map, Value};

use super::{Manifest, Segment, seconds_between};
use crate::write::pack::labels::names::{Names, as_path};
use crate::write::pack::labels::roles::find_file_column;
use crate::write::pack::table::numbers::{self, Reading};
use crate::write::pack::table::{Table, TableOptions, TableRow, columns};

const NEMO_FILE: &str = "audio_filepath";
/// A heading of times is one of these words, perhaps with one of [`UNITS`] before or after it.
const STARTS: [&str; 4] = [OFFSET, "start", "begin", "onset"];
const ENDS: [&str; 3] = ["end", "stop", "finish"];
const DURATIONS: [&str; 2] = [DURATION, "dur"];
const UNITS: [&str; 7] = ["", "time", "timestamp", "s", "sec", "secs", "seconds"];

struct Columns {
    file: usize,
    text: Option<usize>,
    start: Option<usize>,
    end: Option<usize>,
    duration: Option<usize>,
    /// NeMo's rows may leave out their times. In any other table, that would be a mistake.
    is_nemo: bool,
}

/// Returns the column of one kind of time.
fn time_column(table: &Table, words: &[&str]) -> Option<usize> {
    let has = |word: &str, name: &str| {
        name.strip_prefix(word).or(name.strip_suffix(word)).is_some_and(|it| UNITS.contains(&it))
    };
    words.iter().find_map(|word| table.columns.iter().position(|name| has(word, &columns::plain(name))))
}

/// Parses seconds, or a time such as `1:02:03.5`.
fn seconds_of(cell: &Value) -> Result<Option<f64>> {
    let mut written = json::as_text(cell);
    // Subtitles have a decimal comma, as in `00:00:01,500`.
    if written.contains(':') {
        written = written.replace(',', ".").into();
    }
    let parts = || written.trim().split(':').map(|part| part.parse::<f64>().ok().filter(|it| it.is_finite()));
    let seconds =
        parts().try_fold(0.0, |sum, part| Some(sum * 60.0 + part?)).filter(|_| parts().count() <= 3);
    ensure!(
        seconds.is_some() || cell.is_null(),
        Data,
        "{} is not a time; write seconds, such as 12.5",
        text::excerpt(&written)
    );
    Ok(seconds)
}

impl Columns {
    fn find(table: &Table, names: &Names<'_>, options: &TableOptions) -> Result<Self> {
        let chosen = |flag, choice: &Option<String>| columns::chosen(&table.columns, flag, choice.as_deref());
        let text = chosen("--text-column", &options.text_column)?;
        let [mut start, mut end, duration] =
            [&STARTS[..], &ENDS, &DURATIONS].map(|words| time_column(table, words));
        // Beside an onset, as in tables of sound events, an offset is where a segment ends.
        if let Some(other) = time_column(table, &STARTS[1..]).filter(|&other| Some(other) != start) {
            let is_onset =
                columns::plain(&table.columns[other]).contains("onset") && end.or(duration).is_none();
            ensure!(
                is_onset,
                Usage,
                "{table}: both {OFFSET} and {} may say where a segment begins; rename one",
                table.columns[other]
            );
            (start, end) = (Some(other), start);
        }
        let file = chosen("--file-column", &options.file_column)?
            .or(table.columns.iter().position(|it| it == NEMO_FILE));
        let file = file.map_or_else(|| find_file_column(table, names, &[text, start, end, duration]), Ok)?;

        // A time under another name, such as `start_ms` or `seg_end`, must not be passed over in silence.
        let is_nemo = table.columns[file] == NEMO_FILE;
        let has_heading = |words: &[&str]| {
            table.columns.iter().any(|name| words.iter().any(|word| columns::plain(name).contains(word)))
        };
        let repeats_files = || !table.rows.iter().map(|row| as_path(row.cell(file))).all_unique();
        let lacks_start = start.is_none() && (has_heading(&STARTS) || (!is_nemo && repeats_files()));
        let lacks_end =
            end.or(duration).is_none() && (!is_nemo || has_heading(&DURATIONS) || start.is_none());
        ensure!(
            !lacks_start && !lacks_end,
            Usage,
            "{table}: its times are not clear from the columns {}; call them start, and end or duration, and write \
             seconds",
            text::first_so_many(table.columns.iter().map(|it| text::excerpt(it)), 20)
        );
        // Programs count channels from 0 or from 1, and the word has other meanings too.
        let channels = table.columns.iter().position(|name| columns::plain(name) == "channel");
        let is_code =
            |row: &TableRow| channels.is_some_and(|it| json::as_text(row.cell(it)).trim().len() == 1);
        ensure!(
            !table.rows.iter().all(is_code)
                || table.rows.iter().map(|row| channels.map(|it| row.cell(it))).all_equal()
                || table.columns.iter().any(|name| name == CHANNEL),
            Usage,
            "{table}: it is not clear what its channels mean; to take one channel of each recording, call that column \
             {CHANNEL} and count from 0, or else give it another name"
        );
        let text = text.or_else(|| columns::named_for_text(&table.columns, &[Some(file)]));
        Ok(Self { file, text, start, end, duration, is_nemo })
    }

    fn segment(&self, table: &Table, row: &TableRow) -> Result<Segment> {
        let time = |column: Option<usize>| column.map_or(Ok(None), |column| seconds_of(row.cell(column)));
        let (start, end, duration) = (time(self.start)?, time(self.end)?, time(self.duration)?);
        // NeMo leaves out an offset of 0. An empty cell under any other heading is a mistake.
        let may_lack_start = self.start.is_none_or(|column| table.columns[column] == OFFSET);
        ensure!(start.is_some() || may_lack_start, Data, "it does not say where the segment begins");
        let start = start.unwrap_or(0.0);
        ensure!(
            end.or(duration).is_some() || (self.is_nemo && self.end.is_none()),
            Data,
            "it does not say where the segment ends"
        );
        // Beside an end, a duration may be that of the whole recording.
        let seconds = end.map(|end| seconds_between(start, end)).or(duration);

        let mut values: Map<String, Value> =
            table.columns.iter().cloned().zip(row.cells.iter().cloned()).collect();
        let channel = match values.get(CHANNEL).filter(|it| !it.is_null() && *it != "average") {
            None => None,
            Some(chosen) => Some(chosen.as_u64().and_then(|it| it.try_into().ok()).ok_or_else(|| {
                error!(
                    Data,
                    "its {CHANNEL} is {}; give one channel, counting from 0",
                    text::excerpt(&chosen.to_string())
                )
            })?),
        };
        if let Some(words) = self.text.map(|column| row.cell(column)).filter(|it| !json::is_missing(it)) {
            values.insert(TEXT.into(), json::as_text(words).into());
        }
        ensure!(!json::is_missing(row.cell(self.file)), Data, "it names no file; fill in its cell");
        Segment::new(as_path(row.cell(self.file)), Span { start, seconds, channel }, values)
    }
}

pub(super) fn read(mut table: Table, names: &Names<'_>, options: &TableOptions) -> Result<Manifest> {
    let found = Columns::find(&table, names, options)?;
    for column in (0..table.columns.len()).filter(|&it| it != found.file && Some(it) != found.text) {
        let is_time = [found.start, found.end, found.duration].contains(&Some(column));
        numbers::convert(
            &mut table,
            column,
            if is_time { Reading::Measurement } else { Reading::LabelOrMeasurement },
        );
    }
    let kind = if found.is_nemo { "a manifest of NeMo" } else { "a table of segments" };
    Ok(Manifest { kind, segments: table.rows.iter().map(|row| found.segment(&table, row)).collect(), table })
}
