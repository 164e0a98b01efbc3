//! One file for each subcommand.

mod bench;
mod cache;
mod index;
mod inspect;
mod labelling;
mod layer;
pub mod pack;
mod probe;
mod stage;
mod tokenising;
mod unpack;
mod verify;

use loader_base::Result;

use crate::terminal::Terminal;

/// Returns a line of a summary for each count that is not zero.
fn nonzero_counts(counts: &[(&str, u64)]) -> impl Iterator<Item = String> {
    counts.iter().filter(|(_, number)| *number > 0).map(|(what, number)| format!("  {what}: {number}"))
}

#[derive(clap::Subcommand)]
pub enum Command {
    Pack(Box<pack::Pack>),
    Index(index::Index),
    Layer(layer::Layer),
    Inspect(inspect::Inspect),
    Verify(verify::Verify),
    Unpack(unpack::Unpack),
    Stage(stage::Stage),
    Cache(cache::Cache),
    Bench(bench::Bench),
    Probe(probe::Probe),
}

impl Command {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        match self {
            Self::Pack(command) => command.run(terminal),
            Self::Index(command) => command.run(terminal),
            Self::Layer(command) => command.run(terminal),
            Self::Inspect(command) => command.run(terminal),
            Self::Verify(command) => command.run(terminal),
            Self::Unpack(command) => command.run(terminal),
            Self::Probe(command) => command.run(terminal),
            Self::Stage(command) => command.run(terminal),
            Self::Cache(command) => command.run(terminal),
            Self::Bench(command) => command.run(terminal),
        }
    }
}
