//! A file that appears whole or not at all: by a rename, or by completing a multipart upload.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use loader_base::{Error, Kind, Result, interrupt};
use object_store::multipart::PartId;
use tempfile::NamedTempFile;

use super::net::{self, AbortOnDrop, Net};
use super::remote::Remote;
use super::{Location, Object, client, local};

const PART_SIZE: usize = 8 << 20;
/// An upload may have 10,000 parts, and Cloudflare R2 wants them all of one size. So they grow only after this many,
/// which an upload of a known size never reaches.
const EQUAL_PART_COUNT: usize = 9000;
const PARTS_PER_DOUBLING: usize = 100;
const MAX_DOUBLINGS: usize = 9;
const PARTS_IN_FLIGHT: usize = 4;
/// An upload is recognised by its size, and by this much of its end.
const TAIL: usize = 256 << 10;

/// A file that is being written. Dropping it before it is finished removes what was written.
pub struct Upload(Sink);

enum Sink {
    File { file: NamedTempFile, path: PathBuf, sync: bool },
    Remote(Box<Multipart>),
}

struct Multipart {
    remote: Remote,
    net: Arc<Net>,
    buffer: Vec<u8>,
    /// The size of the whole file, or 0 if that is unknown.
    expected: u64,
    /// The request for an id. It outlives an interrupted wait, since only its answer can abort the upload.
    creating: Option<AbortOnDrop<Result<String>>>,
    /// Set while there is an upload to abort.
    id: Option<String>,
    /// The total size of the parts so far. `tail` holds their last bytes.
    size: u64,
    tail: Vec<u8>,
    sent: Vec<PartId>,
    sending: VecDeque<AbortOnDrop<Result<PartId>>>,
}

impl Upload {
    /// Starts an upload. With `sync`, a finished local file outlasts a power cut.
    pub fn new(location: &Location, sync: bool) -> Result<Self> {
        let sink = match location {
            Location::Local(path) => Sink::File { file: local::temporary(path)?, path: path.clone(), sync },
            Location::Remote(remote) => Sink::Remote(Box::new(Multipart {
                remote: remote.clone(),
                net: net::lease(),
                buffer: Vec::new(),
                expected: 0,
                creating: None,
                id: None,
                size: 0,
                tail: Vec::new(),
                sent: Vec::new(),
                sending: VecDeque::new(),
            })),
        };
        Ok(Self(sink))
    }

    /// Says how large the file will be, before anything is written.
    #[must_use]
    pub fn of_size(mut self, size: u64) -> Self {
        if let Sink::Remote(upload) = &mut self.0 {
            upload.expected = size;
        }
        self
    }

    pub fn finish(self) -> Result<()> {
        match self.0 {
            Sink::File { file, path, sync } => local::publish(file, &path, sync),
            Sink::Remote(mut upload) => upload.finish().map_err(|error| upload.failed(error)),
        }
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Sink::File { file, .. } => file.as_file_mut().write(bytes),
            Sink::Remote(upload) => Ok(upload.write(bytes).map_err(|error| upload.failed(error))?),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn part_size(number: usize, expected: u64) -> usize {
    let doublings = number.checked_sub(EQUAL_PART_COUNT).map_or(0, |beyond| 1 + beyond / PARTS_PER_DOUBLING);
    (PART_SIZE << doublings.min(MAX_DOUBLINGS)).max((expected as usize).div_ceil(EQUAL_PART_COUNT))
}

impl Multipart {
    fn failed(&self, error: Error) -> Error {
        error.at(format_args!("cannot write {}", self.remote))
    }

    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let part = part_size(self.sent.len() + self.sending.len(), self.expected);
        let count = bytes.len().min(part - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..count]);
        if self.buffer.len() == part {
            self.send()?;
        }
        Ok(count)
    }

    /// Returns the upload's id. The first call asks the store for it.
    fn begin(&mut self) -> Result<String> {
        if let Some(id) = &self.id {
            return Ok(id.clone());
        }
        let (remote, path) = (self.remote.clone(), client::path(&self.remote.key)?);
        let create = async move {
            let path = &path;
            remote
                .retried(None, |client| async move { Ok(client.bucket()?.create_multipart(path).await?) })
                .await
        };
        let creating = match &mut self.creating {
            Some(creating) => creating,
            none => none.insert(self.net.spawn(create)?),
        };
        let created = creating.outcome()?;
        self.creating = None;
        Ok(self.id.insert(created?).clone())
    }

    fn send(&mut self) -> Result<()> {
        let (remote, path, id) = (self.remote.clone(), client::path(&self.remote.key)?, self.begin()?);
        self.settle(PARTS_IN_FLIGHT - 1)?;
        let (number, bytes) =
            (self.sent.len() + self.sending.len(), Bytes::from(std::mem::take(&mut self.buffer)));
        self.size += bytes.len() as u64;
        self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        self.sending.push_back(self.net.spawn(async move {
            let (path, id, bytes) = (&path, &id, &bytes);
            let put = |client: Arc<client::Client>| async move {
                Ok(client.bucket()?.put_part(path, id, number, bytes.clone().into()).await?)
            };
            remote.retried(None, put).await
        })?);
        Ok(())
    }

    /// Waits until at most `left` parts are on their way.
    fn settle(&mut self, left: usize) -> Result<()> {
        while self.sending.len() > left {
            let part = self.sending[0].outcome()?;
            self.sending.pop_front();
            self.sent.push(part?);
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let Some(id) = &self.id.clone() else {
            return net::block_on(self.remote.put(std::mem::take(&mut self.buffer).into()));
        };
        if !self.buffer.is_empty() {
            self.send()?;
        }
        self.settle(0)?;
        let (path, parts) = (&client::path(&self.remote.key)?, &self.sent);
        let attempts = &AtomicU32::new(0);
        let completed = net::block_on(self.remote.changed(|client| async move {
            attempts.fetch_add(1, Ordering::Relaxed);
            Ok(client.bucket()?.complete_multipart(path, id, parts.clone()).await.map(drop)?)
        }));
        // If the answer to an earlier attempt was lost, the upload is gone because it was completed.
        let is_gone = completed.as_ref().is_err_and(|error| error.kind() == Kind::NotFound);
        if !(is_gone && attempts.load(Ordering::Relaxed) > 1 && self.is_stored()) {
            completed?;
        }
        self.id = None;
        Ok(())
    }

    fn is_stored(&self) -> bool {
        let object = Arc::new(Object::new(Location::Remote(self.remote.clone()), Some(self.size)));
        let tail = object.read_blocking(self.size - self.tail.len() as u64..self.size, &Arc::default());
        tail.is_ok_and(|tail| tail == self.tail)
    }
}

impl Drop for Multipart {
    fn drop(&mut self) {
        // A part that arrives after the abort can bring the upload back, so those on their way may land first.
        interrupt::briefly(|| {
            self.id = self.id.take().or_else(|| self.creating.take()?.wait().ok());
            self.sending.drain(..).for_each(|part| drop(part.wait()));
        });
        let (Some(id), Ok(path)) = (&self.id, &client::path(&self.remote.key)) else { return };
        let abort = self
            .remote
            .retried(None, |client| async move { Ok(client.bucket()?.abort_multipart(path, id).await?) });
        if interrupt::briefly(|| net::block_on(abort)).is_err() {
            log::warn!(
                "could not abort the upload of {}; its parts are billed until a lifecycle rule removes them",
                self.remote
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_equal_for_any_known_size_and_for_75_gb_of_an_unknown_one() {
        let sizes = |total: u64, expected: u64| {
            let mut left = total;
            let parts = (0..).map(|number| part_size(number, expected) as u64);
            let is_needed = |&size: &u64| {
                let before = left;
                left = left.saturating_sub(size);
                before > 0
            };
            parts.take_while(is_needed).collect::<Vec<_>>()
        };
        for (total, expected) in [(75_000_000_000, 0), (9 << 30, 9 << 30), (4 << 40, 4 << 40)] {
            let parts = sizes(total, expected);
            assert!(parts.len() <= 10_000 && parts.iter().all(|&size| size == parts[0]), "{total}");
        }
        assert!(sizes(1 << 40, 0).len() <= 10_000);
    }
}
