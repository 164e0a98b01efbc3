//! What a checkpoint is called. No two saves share a name, so their files never mix.

use std::fmt;

/// Identifies one start of a job. Its number is higher than that of any earlier run that wrote to the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunId {
    pub number: u64,
    pub token: u64,
}

/// Names are ordered by when they were saved, since a job may go back to an earlier step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub run: RunId,
    /// The number of saves that the run had begun before this one.
    pub save: u64,
    pub step: u64,
}

impl RunId {
    pub fn parse(text: &str) -> Option<Self> {
        let (number, token) = text.strip_prefix("run-")?.split_once('-')?;
        let run = Self { number: number.parse().ok()?, token: u64::from_str_radix(token, 16).ok()? };
        (run.to_string() == text).then_some(run)
    }
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let (step, rest) = text.strip_prefix("step-")?.split_once('.')?;
        let (run, save) = rest.split_once(".save-")?;
        let name = Self { run: RunId::parse(run)?, save: save.parse().ok()?, step: step.parse().ok()? };
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "run-{}-{:016x}", self.number, self.token)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step-{}.{}.save-{}", self.step, self.run, self.save)
    }
}

/// Returns the folder of one rank's files, in staging and at the destination alike.
pub fn folder_of(name: Name, rank: u64) -> String {
    format!("{name}/rank-{rank}")
}
