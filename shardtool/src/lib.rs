//! The `shardtool` command. It is a library so that the Python package can carry it.

mod arguments;
mod commands;
mod simulation;
mod terminal;

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Parser;
use loader_core::store::net;
use loader_core::write::pack::Job;
use loader_core::{Error, Kind, Result, interrupt};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::commands::Command;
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
    std::panic::set_hook(Box::new(|_| {}));
    let (terminal, _net) = (Terminal::new(cli.json, [program, arguments].concat()), net::lease());
    let work = || loader_core::error::guarded(|| cli.command.run(&terminal));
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

fn parse(arguments: Vec<OsString>) -> Result<Command> {
    let cli = Cli::try_parse_from(["shardtool".into()].into_iter().chain(arguments));
    let first_line = |usage: clap::Error| {
        usage.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
    };
    cli.map(|cli| cli.command).map_err(|usage| Error::new(Kind::Usage, first_line(usage)))
}

/// Runs a subcommand for another program, and gives its JSON. A result that lists faults is no error.
pub fn call(arguments: Vec<OsString>) -> Result<String> {
    let terminal = Terminal::silent();
    let ended = parse(arguments)?.run(&terminal);
    terminal.result().map_or_else(|| ended.map(|()| "null".into()), Ok)
}

/// Plans what `shardtool pack` with these arguments would write, for others to carry out.
pub fn plan_pack(arguments: Vec<OsString>) -> Result<Job> {
    let Command::Pack(pack) = parse([vec!["pack".into()], arguments].concat())? else {
        unreachable!("it is a pack")
    };
    pack.plan(&())
}
