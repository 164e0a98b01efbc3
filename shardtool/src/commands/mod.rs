//! One file for each subcommand.

mod bench;
mod cache;
mod index;
mod pack;
mod stage;

use loader_core::Result;

use crate::terminal::Terminal;

#[derive(clap::Subcommand)]
pub enum Command {
    Pack(pack::Pack),
    Index(index::Index),
    Stage(stage::Stage),
    Cache(cache::Cache),
    Bench(bench::Bench),
}

impl Command {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        match self {
            Self::Pack(command) => command.run(terminal),
            Self::Index(command) => command.run(terminal),
            Self::Stage(command) => command.run(terminal),
            Self::Cache(command) => command.run(terminal),
            Self::Bench(command) => command.run(terminal),
        }
    }
}
