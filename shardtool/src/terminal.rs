//! Results go to stdout. Progress, warnings and errors go to stderr.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use loader_base::progress::Progress;
use loader_base::{Error, Result, text};
use serde::Serialize;

/// How often a log file, which cannot hold a bar, gets a line of progress.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::no_length);

fn say(line: impl Display) {
    BAR.suspend(|| drop(writeln!(stderr(), "{}", text::printable(&line.to_string()))));
}

/// Returns JSON in which the characters that a terminal obeys are escaped, although JSON does not require that.
fn printable_json(result: &impl Serialize) -> String {
    let json = serde_json::to_string_pretty(result).expect("results hold only text and numbers");
    let show = |c: char| match c != '\n' && text::is_unprintable(c) {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    json.chars().chain(['\n']).map(show).collect()
}

fn printable_lines(lines: Vec<String>) -> String {
    lines.into_iter().map(|line| format!("{}\n", text::printable(&line))).collect()
}

/// Writes to stdout. A closed pipe is not an error.
fn print(text: &str) -> Result<()> {
    match stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush()) {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::io("write", "the result", cause))
        }
        _ => Ok(()),
    }
}

/// Prints the core's warnings.
pub struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        // Other crates' messages may quote URLs and keys.
        ["loader_", "shardtool"].iter().any(|ours| metadata.target().starts_with(ours))
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            say(format_args!("warning: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

pub struct Terminal {
    json: bool,
    /// The words that started this command.
    pub invocation: Vec<OsString>,
    logged: Mutex<Instant>,
}

impl Terminal {
    pub fn new(json: bool, invocation: Vec<OsString>) -> Self {
        Self { json, invocation, logged: Mutex::new(Instant::now()) }
    }

    /// Prints lines ahead of the result, unless that is JSON.
    pub(crate) fn preface(&self, lines: Vec<String>) -> Result<()> {
        if self.json { Ok(()) } else { BAR.suspend(|| print(&printable_lines(lines))) }
    }

    /// Prints the result, as JSON or as these lines.
    pub fn show(&self, result: &impl Serialize, lines: Vec<String>) -> Result<()> {
        BAR.finish_and_clear();
        print(&if self.json { printable_json(result) } else { printable_lines(lines) })
    }

    pub fn fail(&self, error: &Error) {
        BAR.finish_and_clear();
        say(format_args!("error: {error}"));
    }
}

impl Progress for Terminal {
    fn begin(&self, stage: &str, total: u64) {
        let template = match total {
            0 => "{msg} {spinner} {elapsed}",
            _ => {
                "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left"
            }
        };
        BAR.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
        BAR.reset();
        BAR.set_length(total);
        BAR.set_message(stage.to_owned());
        if stderr().is_terminal() {
            BAR.enable_steady_tick(Duration::from_millis(200));
        }
    }

    fn advance(&self, bytes: u64) {
        BAR.inc(bytes);
        if let Ok(mut logged) = self.logged.try_lock()
            && logged.elapsed() > LOG_INTERVAL
            && BAR.is_hidden()
        {
            *logged = Instant::now();
            let (stage, done) = (BAR.message(), text::size(BAR.position()));
            match BAR.length() {
                Some(total @ 1..) => say(format_args!("{stage}: {done} of {}", text::size(total))),
                _ => say(format_args!("{stage}: {done}")),
            }
        }
    }
}
