//! The `shardtool` command. It is a library so that the Python package can carry it.

mod arguments;
mod commands;
pub mod keywords;
pub mod open;
pub mod review;
mod simulation;
pub mod telemetry;
mod terminal;
pub mod write;

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Parser;
use loader_base::{Kind, interrupt};
use loader_store::net;
use signal_hook::consts::{SIGINT, SIGTERM};

use self::commands::Command;
pub use self::simulation::{Outcome, Pace, Step, page};
use self::terminal::Terminal;
pub use self::terminal::Warnings;

/// Pack, index, check and measure WebDataset shards.
#[derive(Parser)]
#[command(
    name = "shardtool",
    version,
    after_help = "Example:\n  shardtool pack photos/train shards/train --labels folder"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

/// Runs the command and gives its exit status. `program` is the words that start it again.
pub fn run(program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let cli = match Cli::try_parse_from(["shardtool".into()].into_iter().chain(arguments.clone())) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    // The first signal lets unfinished files be removed, and a second ends the process at once.
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        let _ = signal_hook::flag::register_conditional_default(signal, stop.clone());
        let _ = signal_hook::flag::register(signal, stop.clone());
    }
    // A panic is reported as an error, like any other.
    loader_base::error::silence_panics();
    let (terminal, _net) = (Terminal::new(cli.json, [program, arguments].concat()), net::lease());
    let work = || loader_base::error::guarded(|| cli.command.run(&terminal));
    match interrupt::scope(move || stop.load(Ordering::Relaxed), work) {
        Ok(()) => 0,
        Err(error) => {
            terminal.fail(&error);
            match error.kind() {
                Kind::Usage => 2,
                Kind::Interrupted => 130,
                _ => 1,
            }
        }
    }
}
