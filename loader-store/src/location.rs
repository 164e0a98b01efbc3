//! A file or folder on any store, and the blocking operations on it.

use std::fmt;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::{Error, Result, ensure, error, text};
use object_store::PutMode;

use super::address::{Address, Scheme, Server};
use super::net::block_on;
use super::remote::{Remote, Written};
use super::session::Store;
use super::{Reader, StorageOptions, Upload, hub, if_found, lease, local};

#[derive(Clone)]
pub enum Location {
    /// An absolute path.
    Local(PathBuf),
    Remote(Remote),
}

/// A file in a listing.
#[derive(Clone, Debug)]
pub struct Listed {
    /// Its path under the listed folder.
    pub name: Box<[u8]>,
    pub size: u64,
    /// A timestamp that changes whenever the file is written.
    pub changed: i64,
}

/// Turns text into locations, which share a client for each bucket or server.
#[derive(Clone, Default)]
pub struct Locator {
    options: StorageOptions,
    stores: HashMap<Server, Arc<Store>>,
    stranger: Option<Box<Self>>,
}

impl Locator {
    pub fn new(options: StorageOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// Parses like [`parse`](Self::parse), for a server that must see none of the caller's credentials.
    pub fn parse_as_stranger(&mut self, text: &str) -> Result<Location> {
        let options = self.options.for_stranger();
        self.stranger.get_or_insert_with(|| Box::new(Self::new(options))).parse(text)
    }

    pub fn parse(&mut self, text: &str) -> Result<Location> {
        ensure!(!text.is_empty(), Usage, "the path is empty");
        let text = text.strip_prefix("file://").unwrap_or(text);
        if !text
            .split_once("://")
            .is_some_and(|(scheme, _)| scheme.bytes().all(|c| c.is_ascii_alphanumeric()))
        {
            return Location::local(Path::new(text));
        }
        let Address { server, key, query } = Address::parse(text)?;
        Ok(Location::Remote(Remote::new(self.store(server)?, key, &query)))
    }

    /// Returns the store for a server. A revision on the Hub is asked for once, and then stands for one commit.
    fn store(&mut self, server: Server) -> Result<Arc<Store>> {
        if let Some(store) = self.stores.get(&server) {
            return Ok(store.clone());
        }
        let mut store = Arc::new(Store::new(server.clone(), self.options.clone())?);
        if server.scheme == Scheme::Hub && !hub::is_pinned(&server.host) {
            let repository = Remote::new(store, String::new(), "");
            let host = Location::Remote(repository.clone()).ask("open", hub::pin(&repository))?;
            store = self.store(Server { host, ..server.clone() })?;
        }
        self.stores.insert(server, store.clone());
        Ok(store)
    }
}

/// Shows the location without a URL's query, which may hold a signature.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Remote(remote) => remote.fmt(f),
        }
    }
}

impl Location {
    /// Wraps a local path, and makes it absolute so that a later change of the working folder does not move it.
    pub fn local(path: &Path) -> Result<Self> {
        let home = path.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        let absolute = std::path::absolute(home.as_deref().unwrap_or(path));
        Ok(Self::Local(
            absolute.map_err(|cause| Error::io("find", path.display(), cause))?.components().collect(),
        ))
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Local(path) => Some(path),
            Self::Remote(_) => None,
        }
    }

    /// Returns whether this is on a web server, which cannot be listed or written.
    pub fn is_web(&self) -> bool {
        matches!(self, Self::Remote(remote) if remote.scheme().is_web())
    }

    /// Returns whether this is on a web server or the Hub.
    pub fn is_read_only(&self) -> bool {
        self.is_web() || matches!(self, Self::Remote(remote) if remote.scheme() == Scheme::Hub)
    }

    /// Returns whether its URL names an Azure account, and so chooses where the caller's credentials go.
    pub fn names_account(&self) -> bool {
        matches!(self, Self::Remote(remote) if remote.scheme() == Scheme::Az && remote.host().contains('@'))
    }

    /// Returns whether its URL names one version of an object.
    pub fn is_versioned(&self) -> bool {
        matches!(self, Self::Remote(remote) if remote.version_parameter().is_some())
    }

    /// Returns the URL's query without any version. It is likely to be secret.
    pub fn signature(&self) -> String {
        match self {
            Self::Local(_) => String::new(),
            Self::Remote(remote) => remote.signature(),
        }
    }

    /// Returns the name to store in a file: with any version, and with no secret.
    pub fn public_name(&self) -> String {
        match self {
            Self::Local(_) => self.to_string(),
            Self::Remote(remote) => remote.with_query(remote.version_parameter()),
        }
    }

    /// Returns the name by which another process of the same job can open it. It may hold a secret.
    pub fn private_name(&self) -> String {
        match self {
            Self::Local(_) => self.to_string(),
            Self::Remote(remote) => remote.with_query(Some(&remote.query)),
        }
    }

    pub fn shares_store(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Remote(a), Self::Remote(b)) if a.shares_store(b))
    }

    /// Returns a text that identifies this location, and holds no secret.
    pub fn identity(&self) -> String {
        match self {
            Self::Local(path) => path.display().to_string(),
            Self::Remote(remote) => remote.identity(),
        }
    }

    #[must_use]
    pub fn join(&self, name: impl AsRef<[u8]>) -> Self {
        match self {
            Self::Local(path) => Self::Local(local::under(path, name.as_ref())),
            Self::Remote(remote) => Self::Remote(remote.join(&text::name(name.as_ref()))),
        }
    }

    /// Returns the folder and the last part of the name.
    pub fn split(&self) -> (Self, String) {
        match self {
            Self::Local(path) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                (Self::Local(path.parent().unwrap_or(path).to_owned()), name)
            }
            Self::Remote(remote) => {
                let (folder, name) = remote.split();
                (Self::Remote(folder), name)
            }
        }
    }

    /// Waits for a request about this location, and names it in the error.
    pub(super) fn ask<T>(&self, verb: &str, request: impl Future<Output = Result<T>>) -> Result<T> {
        block_on(request).map_err(|error| error.at(format_args!("cannot {verb} {self}")))
    }

    /// Returns the size of the file here, or `None` for a folder or nothing. A server that will not tell gives `u64::MAX`.
    pub fn size(&self) -> Result<Option<u64>> {
        match self {
            Self::Local(path) => match path.metadata() {
                Ok(metadata) => Ok((!metadata.is_dir()).then_some(metadata.len())),
                Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                    Ok(None)
                }
                Err(cause) => Err(Error::io("read", self, cause)),
            },
            Self::Remote(remote) if remote.key.is_empty() => Ok(None),
            Self::Remote(remote) => {
                Ok(if_found(self.ask("read", remote.probe()))?.map(|(size, _)| size.unwrap_or(u64::MAX)))
            }
        }
    }

    /// Returns whether parts of the file can be read without the rest.
    pub fn has_ranges(&self) -> Result<bool> {
        match self {
            Self::Remote(remote) if self.is_web() => Ok(self.ask("read", remote.probe())?.1),
            _ => Ok(true),
        }
    }

    /// Reads the whole file, which may hold at most `limit` bytes.
    pub fn read(&self, limit: u64) -> Result<Vec<u8>> {
        match self {
            Self::Local(path) => {
                let (file, metadata) = local::open(path)?;
                ensure!(metadata.len() <= limit, Data, "{self} is over the limit of {}", text::size(limit));
                let mut bytes = Vec::with_capacity(metadata.len() as usize + 1);
                file.take(limit).read_to_end(&mut bytes).map_err(|cause| Error::io("read", self, cause))?;
                Ok(bytes)
            }
            Self::Remote(remote) => self.ask("read", remote.read_all(limit)),
        }
    }

    /// Reads like [`read`](Self::read), but returns `None` for a missing file.
    pub fn read_if_present(&self, limit: u64) -> Result<Option<Vec<u8>>> {
        if self.path().is_some() && self.size()?.is_none() {
            return Ok(None);
        }
        if_found(self.read(limit))
    }

    /// Returns a number that changes when the file does, if its store tells.
    pub fn version(&self) -> Result<Option<i64>> {
        Ok(match self {
            Self::Local(path) => path.metadata().ok().map(|found| local::changed(&found)),
            Self::Remote(remote) => self
                .ask("read", remote.first_byte())?
                .and_then(|reply| reply.version)
                .map(|tag| xxhash_rust::xxh3::xxh3_64(tag.as_bytes()) as i64),
        })
    }

    /// Returns the files in this folder, sorted. Locally, hidden files are left out.
    pub fn list(&self, recursive: bool) -> Result<Vec<Listed>> {
        let mut files = match self {
            Self::Local(path) => {
                let tree = local::walk(path, recursive)?;
                tree.faults.into_iter().next().map_or(Ok(tree.files), Err)?
            }
            Self::Remote(remote) => self.ask("list", remote.list(recursive))?,
        };
        files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    /// Returns the names in this folder, including hidden ones. A missing folder has none.
    pub fn names(&self) -> Result<Vec<String>> {
        let Some(path) = self.path() else {
            return Ok(self.list(false)?.iter().map(|file| text::name(&file.name).into_owned()).collect());
        };
        match std::fs::read_dir(path) {
            Ok(entries) => Ok(entries.flatten().map(|it| it.file_name().to_string_lossy().into()).collect()),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(cause) => Err(Error::io("list", self, cause)),
        }
    }

    /// Writes a whole file, which appears at once or not at all.
    pub fn put(&self, bytes: &[u8], sync: bool) -> Result<()> {
        let mut upload = Upload::new(self, sync)?;
        upload.write_all(bytes).map_err(|cause| Error::io("write", self, cause))?;
        upload.finish()
    }

    /// Writes a small file, unless there is one. A store without conditional writes replaces it.
    pub fn create(&self, bytes: &[u8], sync: bool) -> Result<()> {
        let written = match self {
            Self::Local(path) => return local::create(path, bytes, sync),
            Self::Remote(remote) => {
                self.ask("write", remote.put_if(bytes.to_vec().into(), PutMode::Create))?
            }
        };
        match written {
            Written::Done | Written::Refused => Ok(()),
            Written::Unsupported => self.put(bytes, sync),
        }
    }

    /// Removes a file, if it is there.
    pub fn remove(&self) -> Result<()> {
        match self {
            Self::Local(path) => lease::check_path(path).and_then(|()| local::remove(path)),
            Self::Remote(remote) => self.ask("remove", remote.remove()),
        }
    }

    /// Gives a file a second name on the same store, replacing whatever had that name.
    pub fn duplicate(&self, to: &Self, sync: bool) -> Result<()> {
        /// S3 copies no more than 5 GB in one request.
        const LARGEST_COPY: u64 = 4 << 30;
        let size =
            self.size()?.ok_or_else(|| error!(NotFound, "{self} has vanished; run the command again"))?;
        match (self, to) {
            (Self::Local(from), Self::Local(path)) => {
                let folder = path.parent().unwrap_or(path);
                local::create_folder(folder)?;
                let mut builder = tempfile::Builder::new();
                let link =
                    builder.prefix(local::TEMPORARY).make_in(folder, |at| std::fs::hard_link(from, at));
                if let Ok(link) = link {
                    lease::check_path(path)?;
                    // Renaming onto another link of the same file leaves both; the guard removes ours.
                    return std::fs::rename(link.path(), path).map_err(|cause| Error::io("write", to, cause));
                }
            }
            (Self::Remote(from), Self::Remote(to)) if size <= LARGEST_COPY => {
                return self.ask("copy", from.copy_to(to));
            }
            _ => {}
        }
        let mut upload = Upload::new(to, sync)?.of_size(size);
        std::io::copy(&mut Reader::open(self)?, &mut upload)
            .map_err(|cause| Error::io("copy", self, cause))?;
        upload.finish()
    }
}
