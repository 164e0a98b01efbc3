//! Counts the cache again and makes room, with no lock held. Several processes may do so at once, since they
//! all choose the same files.
//!
//! Datasets that nobody has open go first, and then the shares of open ones that nobody is reading. What is in use
//! is never evicted. An epoch reads each byte once, so what a new one would replace is as likely to be needed;
//! keeping it lets half a dataset serve half the reads.

use std::fs;
use std::io;
use std::time::Duration;

use super::Share;
use super::folder::{self, Folder, StoredDataset};
use super::ledger::{Claim, Ledger};
use super::sparse::SparseCopy;

const LEDGER_PATIENCE: Duration = Duration::from_secs(2);

/// Brings the total down to `target`, and says whether it could.
pub fn evict(folder: &Folder, target: u64) -> io::Result<bool> {
    let ledger = Ledger::open(folder)?;
    let Some(recount) = ledger.begin_recount(LEDGER_PATIENCE)? else { return Ok(false) };
    let datasets = folder.scan();
    let found = datasets.iter().flat_map(|dataset| &dataset.files).map(|file| file.size).sum();
    let mut eviction =
        Eviction { folder, ledger: &ledger, found, target: target.saturating_sub(recount.unwritten) };

    let (open, closed): (Vec<_>, Vec<_>) =
        datasets.iter().partition(|it| eviction.is_claimed(it, Share::NONE));
    eviction.remove_files(&closed)?;
    open.into_iter().try_for_each(|dataset| eviction.drop_idle_shares(dataset))?;

    ledger.end_recount(recount, eviction.found, LEDGER_PATIENCE)?;
    Ok(eviction.is_done())
}

struct Eviction<'a> {
    folder: &'a Folder,
    ledger: &'a Ledger,
    found: u64,
    target: u64,
}

impl Eviction<'_> {
    fn is_done(&self) -> bool {
        self.found <= self.target
    }

    fn is_claimed(&self, dataset: &StoredDataset, share: Share) -> bool {
        self.ledger.is_claimed(Claim::new(dataset.digest, share))
    }

    /// Removes files of these datasets until the target is met, least recently used first.
    fn remove_files(&mut self, datasets: &[&StoredDataset]) -> io::Result<()> {
        let mut left: Vec<usize> = datasets.iter().map(|dataset| dataset.files.len()).collect();
        let mut files: Vec<_> = (0..datasets.len())
            .flat_map(|at| datasets[at].files.iter().map(move |file| (at, file)))
            .collect();
        files.sort_unstable_by_key(|&(_, file)| (file.used, &file.path));
        for (at, file) in files {
            if self.is_done() {
                break;
            }
            // Somebody may have opened it since the scan.
            if self.is_claimed(datasets[at], Share::NONE) {
                continue;
            }
            folder::remove(&file.path)?;
            self.found -= file.size;
            left[at] -= 1;
            if left[at] == 0 {
                self.folder.forget(datasets[at]);
            }
        }
        Ok(())
    }

    fn drop_idle_shares(&mut self, dataset: &StoredDataset) -> io::Result<()> {
        let idle: Vec<Share> =
            dataset.shares.iter().copied().filter(|&it| !self.is_claimed(dataset, it)).collect();
        if idle.is_empty() {
            return Ok(());
        }
        for file in &dataset.files {
            if self.is_done() {
                return Ok(());
            }
            let Some(size) = file.object_size else { continue };
            let copy = SparseCopy::new(self.folder.create(&file.path)?, size);
            match copy.drop_shares(&idle) {
                Err(cause) if cause.kind() == io::ErrorKind::Unsupported => return Ok(()),
                other => other?,
            }
            self.found -= file.size.saturating_sub(folder::disk_size(&copy.file().metadata()?));
        }
        for share in idle {
            let _ = fs::remove_file(self.folder.share_path(dataset.digest, share));
        }
        Ok(())
    }
}
