//! The other ranks: this same command, started again, which takes a batch for each line that it reads.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use crossbeam::channel::{Receiver, unbounded};
use loader_base::stats::{Delivery, Report};
use loader_base::{Error, Result, error, interrupt, process};
use loader_core::driver::{Driver, Iteration};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Step;

const RANK_VARIABLE: &str = "SHARDLINE_BENCH_SEAT";

/// What a started rank must know beyond the command's own arguments.
#[derive(Serialize, Deserialize)]
pub struct RankSettings {
    pub rank: usize,
    pub ranks: usize,
    pub cache: Option<PathBuf>,
}

impl RankSettings {
    pub(crate) fn of_this_process() -> Option<Self> {
        serde_json::from_str(&std::env::var(RANK_VARIABLE).ok()?).ok()
    }
}

pub fn begin(driver: &Arc<Driver>) -> Iteration {
    driver.begin().expect("a new driver stands at the start of an epoch")
}

pub fn take(iteration: &mut Iteration) -> Result<Step> {
    let (batch, delivery) = iteration.next_batch()?.expect("all ranks stop at the last step");
    let samples = batch.rows.iter().filter(|row| !row.pad).count() as u64;
    Ok(Step { at_s: 0.0, delivery: Delivery { samples, ..delivery }, is_last: iteration.is_over() })
}

/// Serves the leading process until it hangs up.
pub fn follow(driver: &Arc<Driver>) -> Result<()> {
    let say =
        |value: serde_json::Value| writeln!(std::io::stdout(), "{value}").map_err(|_| Error::interrupted());
    say(true.into())?;
    let mut iteration = begin(driver);
    for _ in std::io::stdin().lines().map_while(Result::ok) {
        say(serde_json::json!(take(&mut iteration)?))?;
    }
    drop(iteration);
    driver.rest();
    say(serde_json::json!(driver.report()))
}

pub struct Rank {
    child: Child,
    lines: Receiver<String>,
}

impl Rank {
    pub fn spawn(invocation: &[OsString], rank_settings: &RankSettings) -> Result<Self> {
        let mut command = Command::new(&invocation[0]);
        command
            .args(&invocation[1..])
            .env(RANK_VARIABLE, serde_json::json!(rank_settings).to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().map_err(|cause| Error::io("start", "a rank", cause))?;
        let (output, (sender, lines)) =
            (BufReader::new(child.stdout.take().expect("it is piped")), unbounded());
        let rank = Self { child, lines };
        process::spawn("rank", move || {
            drop(output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)))
        })?;
        Ok(rank)
    }

    fn lost(&self) -> Error {
        interrupt::check().err().unwrap_or_else(|| {
            error!(
                Storage,
                "the rank in process {} ended early; see any message of its own above",
                self.child.id()
            )
        })
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        interrupt::receive(&self.lines)?
            .and_then(|line| serde_json::from_str(&line).ok())
            .ok_or_else(|| self.lost())
    }

    pub fn ready(&mut self) -> Result<()> {
        self.answer::<bool>().map(drop)
    }

    pub fn ask(&mut self) -> Result<()> {
        self.child.stdin.as_mut().and_then(|input| input.write_all(b"\n").ok()).ok_or_else(|| self.lost())
    }

    pub fn finish(mut self) -> Result<Report> {
        self.child.stdin = None;
        self.answer()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
