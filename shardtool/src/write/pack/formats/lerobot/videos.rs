//! Cuts the videos of a LeRobot dataset into episodes, without decoding them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use loader_base::{Error, Kind, Result, error};
use loader_format::crc32c;
use loader_format::ffmpeg::{self, Cut};
use loader_store::Object;

use super::Episodes;
use crate::write::pack::input::{Container, Origin, Remuxed};

impl Episodes<'_> {
    /// Adds a video. Only the bytes that its source lacks are spooled.
    fn add_cut(
        &mut self,
        episode: u64,
        extension: &str,
        (container, source): (u32, &str),
        cut: Cut,
    ) -> Result<()> {
        let (offset, mut done) = (self.spool.size(), 0);
        for (range, _) in &cut.shared {
            self.spool.write(&cut.bytes[done..range.start as usize])?;
            done = range.end as usize;
        }
        self.spool.write(&cut.bytes[done..])?;
        let origin = Origin::Remuxed { offset, number: self.input.remuxed.len() as u32 };
        self.input.remuxed.push(Remuxed {
            container,
            source: source.into(),
            shared: cut.shared,
            crc: crc32c(&cut.bytes),
        });
        self.add(episode, extension, cut.bytes.len() as u64, origin);
        self.progress.advance(cut.bytes.len() as u64);
        Ok(())
    }

    /// Cuts these episodes from one file. Each is its start in seconds and its number, and they are in order of time.
    fn cut_file(&mut self, feature: &str, path: &str, mut left: &[(f64, u64)]) -> Result<()> {
        let (location, meta) = (self.input.root.join(path), self.meta);
        let object = Arc::new(Object::new(location.clone(), location.size()?));
        let container = self.input.add_container(Container { object, changed: location.version()? });
        let file = Arc::new(self.spool.seekable(&location)?);
        while !left.is_empty() {
            let stretches: Vec<_> =
                left.iter().map(|&(start, number)| (start, meta.episodes[&number].steps)).collect();
            let outcome =
                ffmpeg::for_video()?.cut_video(Box::new(file.clone()), &stretches, meta.fps, &mut |cut| {
                    let &(_, episode) = left.split_off_first().expect("there is a cut for each stretch");
                    self.add_cut(episode, &format!("{feature}.mp4"), (container, path), cut)
                });
            match (outcome, left.split_first()) {
                (Err(fault), Some((&(_, episode), later))) if fault.kind() == Kind::Sample => {
                    self.faults.insert(
                        episode,
                        Error::new(Kind::Data, format!("{location}: episode {episode}: {fault}")),
                    );
                    left = if self.options.skip_bad { later } else { &[] };
                }
                (outcome, _) => return outcome,
            }
        }
        Ok(())
    }

    /// Adds the videos of all episodes that have been found. `present` has the paths of the dataset's files.
    pub(super) fn cut_videos(&mut self, present: &BTreeSet<&str>) -> Result<()> {
        let meta = self.meta;
        let mut by_file = BTreeMap::<(&str, &str), Vec<(f64, u64)>>::new();
        for (&number, episode) in meta.episodes.iter().filter(|(number, _)| !self.faults.contains_key(number))
        {
            for (feature, (path, start)) in meta.videos().zip(&episode.videos) {
                by_file.entry((feature, path)).or_default().push((*start, number));
            }
        }
        for ((feature, path), mut episodes) in by_file {
            episodes.sort_by(|one, other| one.0.total_cmp(&other.0));
            if present.contains(path) {
                self.cut_file(feature, path, &episodes)?;
                continue;
            }
            let lacking =
                error!(NotFound, "{} has no {path}; fetch the rest of the dataset", self.input.root);
            self.faults.extend(episodes.iter().map(|&(_, number)| (number, lacking.clone())));
        }
        Ok(())
    }
}
