//! Shards that can only be read whole and in sequence: compressed, piped, or with no index at hand.

mod feeder;
mod pipe;
mod schedule;

use std::fmt;
use std::io::BufRead;
use std::sync::Arc;

pub use self::feeder::StreamFeeder;
pub use self::schedule::StreamSchedule;
use crate::format::index::{Builder, Summary};
use crate::format::scan::{Scanned, Scanner};
use crate::format::{Digest, Digester, compression};
use crate::stats::Meter;
use crate::store::{Location, Reader};
use crate::{Result, ensure};

/// The largest sample that is held in memory.
pub const MAX_SAMPLE: u64 = 4 << 30;

#[derive(Clone)]
pub enum Origin {
    File(Location),
    Command(String),
}

/// Never shows a whole command, which may hold a token.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(location) => location.fmt(f),
            Self::Command(command) => f.write_str(&pipe::shown(command)),
        }
    }
}

impl Origin {
    /// The tar's bytes, decompressed. About `ahead` of them are fetched before they are needed.
    pub fn open(&self, ahead: u64, meter: &Arc<Meter>) -> Result<Box<dyn BufRead + Send>> {
        let plain = match self {
            Self::File(location) => compression::plain(Reader::with(location, ahead, meter)?),
            Self::Command(command) => compression::plain(pipe::run(command)?),
        };
        plain.map_err(|error| error.at(self))
    }
}

#[derive(Clone)]
pub struct StreamedShard {
    pub origin: Origin,
    /// What a manifest says of it.
    pub listed: Option<Summary>,
}

impl StreamedShard {
    /// Hands `take` each sample, for as long as it returns true.
    pub fn scan(
        &self,
        ahead: u64,
        meter: &Arc<Meter>,
        mut take: impl FnMut(Scanned) -> Result<bool>,
    ) -> Result<()> {
        let (mut scanner, mut index) =
            (Scanner::new(self.origin.open(ahead, meter)?, Some(MAX_SAMPLE)), Builder::default());
        while let Some(sample) = scanner.sample().map_err(|error| error.at(&self.origin))? {
            if self.listed.is_some() {
                index.push(sample.entry);
            }
            if !take(sample)? {
                return Ok(());
            }
        }
        ensure!(
            self.listed.is_none_or(|listed| listed == index.finish(scanner.offset()).summary),
            Data,
            "{} is not the shard that its manifest lists, so it was damaged or altered; restore it, or run \
             `shardtool index --overwrite` if the change was meant",
            self.origin
        );
        Ok(())
    }
}

pub struct Stream {
    pub shards: Vec<StreamedShard>,
    pub classes: Option<Vec<String>>,
}

impl Stream {
    /// A streamed sample's number is made of its shard's and its place in that shard.
    pub fn number(shard: usize, row: u64) -> u64 {
        (shard as u64) << 32 | row
    }

    pub fn origin_of(&self, number: u64) -> &Origin {
        &self.shards[(number >> 32) as usize].origin
    }

    /// All that is known of the contents without reading them.
    pub fn digest(&self) -> Digest {
        let mut digester = Digester::default();
        digester.bytes("stream");
        for shard in &self.shards {
            match (&shard.listed, &shard.origin) {
                (Some(listed), _) => digester.digest(listed.digest),
                (None, Origin::File(file)) => digester.bytes(file.split().1),
                (None, Origin::Command(command)) => {
                    digester.bytes(pipe::shown(command).rsplit(['/', ' ']).next().unwrap_or_default())
                }
            };
        }
        digester.finish()
    }
}
