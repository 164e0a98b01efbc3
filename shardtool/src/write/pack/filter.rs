//! Chooses files by the patterns of `--include` and `--exclude`.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use loader_base::{Result, error};
use loader_format::name::base_start;

fn globs(patterns: &[String]) -> Result<GlobSet> {
    let invalid = |cause: globset::Error| error!(Usage, "{cause}");
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        let glob = GlobBuilder::new(pattern.trim_end_matches('/')).case_insensitive(true).build();
        set.add(glob.map_err(invalid)?);
    }
    set.build().map_err(invalid)
}

/// Returns whether a pattern matches the file or one of its folders, by path or by name.
fn matches(set: &GlobSet, name: &[u8]) -> bool {
    let is_match = |text: &[u8]| set.is_match_candidate(&globset::Candidate::from_bytes(text));
    let mut paths = memchr::memchr_iter(b'/', name).map(|slash| &name[..slash]).chain([name]);
    paths.any(|path| is_match(path) || is_match(&path[base_start(path)..]))
}

/// What `--include` and `--exclude` let through.
pub struct Filter {
    include: GlobSet,
    exclude: GlobSet,
}

impl Filter {
    pub fn new(include: &[String], exclude: &[String]) -> Result<Self> {
        Ok(Self { include: globs(include)?, exclude: globs(exclude)? })
    }

    pub fn admits(&self, name: &[u8]) -> bool {
        (self.include.is_empty() || matches(&self.include, name))
            && (self.exclude.is_empty() || !self.excludes(name))
    }

    /// Returns whether `--exclude` names it, whatever `--include` says.
    pub fn excludes(&self, name: &[u8]) -> bool {
        matches(&self.exclude, name)
    }
}
