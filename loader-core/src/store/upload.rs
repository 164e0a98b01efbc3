//! A file that appears whole or not at all: by a rename, or by completing a multipart upload.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::multipart::PartId;
use tempfile::NamedTempFile;

use super::net::{self, AbortOnDrop, Net};
use super::remote::Remote;
use super::{Location, client, local};
use crate::{Result, interrupt};

const PART: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 4;

/// Dropping it unfinished removes what was written.
pub struct Upload {
    location: Location,
    sink: Sink,
}

enum Sink {
    File { file: NamedTempFile, sync: bool },
    Remote(Multipart),
}

struct Multipart {
    remote: Remote,
    net: Arc<Net>,
    buffer: Vec<u8>,
    /// The request for an id. It outlives an interrupted wait, since only its answer can abort the upload.
    creating: Option<AbortOnDrop<Result<String>>>,
    /// Set while there is an upload to abort.
    id: Option<String>,
    sent: Vec<PartId>,
    sending: VecDeque<AbortOnDrop<Result<PartId>>>,
}

impl Upload {
    /// With `sync`, a finished local file outlasts a power cut.
    pub fn new(location: &Location, sync: bool) -> Result<Self> {
        let sink = match location {
            Location::Local(path) => Sink::File { file: local::temporary(path)?, sync },
            Location::Remote(remote) => {
                let (buffer, sent, sending) = Default::default();
                Sink::Remote(Multipart {
                    remote: remote.clone(),
                    net: net::lease(),
                    buffer,
                    creating: None,
                    id: None,
                    sent,
                    sending,
                })
            }
        };
        Ok(Self { location: location.clone(), sink })
    }

    pub fn finish(self) -> Result<()> {
        match (self.sink, &self.location) {
            (Sink::File { file, sync }, Location::Local(path)) => local::publish(file, path, sync),
            (Sink::Remote(mut upload), location) => {
                upload.finish().map_err(|error| error.at(format_args!("cannot write {location}")))
            }
            (Sink::File { .. }, _) => unreachable!("a file is only made for a path"),
        }
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.sink {
            Sink::File { file, .. } => file.as_file_mut().write(bytes),
            Sink::Remote(upload) => Ok(upload
                .write(bytes)
                .map_err(|error| error.at(format_args!("cannot write {}", self.location)))?),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Multipart {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        // An upload may have 10,000 parts, so they grow after the first 8 GB.
        let part = PART << (self.sent.len() + self.sending.len()).div_euclid(1000).min(8);
        let count = bytes.len().min(part - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..count]);
        if self.buffer.len() == part {
            self.send()?;
        }
        Ok(count)
    }

    /// The upload's id, which the store is asked for at first.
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
        net::block_on(self.remote.retried(None, |client| async move {
            Ok(client.bucket()?.complete_multipart(path, id, parts.clone()).await?)
        }))?;
        self.id = None;
        Ok(())
    }
}

impl Drop for Multipart {
    fn drop(&mut self) {
        // A part that arrives after the abort can bring the upload back, so those on their way may land first.
        let start = std::time::Instant::now();
        let land = || {
            self.id = self.id.take().or_else(|| self.creating.take()?.wait().ok());
            self.sending.drain(..).for_each(|part| drop(part.wait()));
        };
        interrupt::scope(move || start.elapsed() > Duration::from_secs(5), land);
        let (Some(id), Ok(path)) = (&self.id, &client::path(&self.remote.key)) else { return };
        let abort = self
            .remote
            .retried(None, |client| async move { Ok(client.bucket()?.abort_multipart(path, id).await?) });
        // This must run even when an interrupt is what ended the upload, but not for long.
        let start = std::time::Instant::now();
        if interrupt::scope(move || start.elapsed() > Duration::from_secs(5), || net::block_on(abort))
            .is_err()
        {
            log::warn!(
                "could not abort the upload of {}; its parts are billed until a lifecycle rule removes them",
                self.remote
            );
        }
    }
}
