//! An object in a bucket, on a web server or on the Hub, and the requests about it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use loader_base::{Kind, Result, ensure, error, text};
use object_store::list::PaginatedListOptions;
use object_store::{GetOptions, GetRange, ObjectMeta, ObjectStoreExt, PutMode, UpdateVersion};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use super::address::{Scheme, split_version, web_url};
use super::client::{self, Client, Reply};
use super::failure::{Failure, if_found, redact};
use super::lease::Fence;
use super::session::Store;
use super::{Listed, aws, gcs, hub};

pub const RESERVED_IN_PATHS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone)]
pub struct Remote {
    pub(super) store: Arc<Store>,
    /// The object's name. On a web server it is percent-encoded.
    pub(super) key: String,
    /// The URL's query, without its `?`. It may hold a signature, and is never shown.
    pub(super) query: Arc<str>,
    fence: Option<Arc<Fence>>,
}

/// The outcome of a conditional write.
pub enum Written {
    Done,
    Refused,
    Unsupported,
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.scheme().name(), self.host(), self.key)
    }
}

impl Remote {
    pub fn new(store: Arc<Store>, key: String, query: &str) -> Self {
        Self { store, key, query: query.into(), fence: None }
    }

    pub fn scheme(&self) -> Scheme {
        self.store.server.scheme
    }

    pub fn host(&self) -> &str {
        &self.store.server.host
    }

    pub(super) fn origin(&self) -> &Url {
        self.store.origin.as_ref().expect("only requests to a web server or the Hub have a URL of ours")
    }

    pub fn shares_store(&self, other: &Self) -> bool {
        self.scheme() == other.scheme() && (self.scheme() == Scheme::Hub || self.host() == other.host())
    }

    /// Returns the name that tells this object from all others: the same bucket name can be on two servers.
    pub fn identity(&self) -> String {
        let options = &self.store.options;
        let given = || {
            ["endpoint", "base_url", "account_name"].iter().find_map(|key| options.others.get(*key).cloned())
        };
        let server = match self.scheme() {
            Scheme::S3 => aws::named_endpoint(options),
            Scheme::Gs => given().or_else(gcs::emulator),
            _ => given(),
        };
        format!("{} {}", self.with_query(self.version_parameter()), redact(&server.unwrap_or_default()))
    }

    pub(crate) fn with_query(&self, query: Option<&str>) -> String {
        query
            .filter(|query| !query.is_empty())
            .map_or_else(|| self.to_string(), |query| format!("{self}?{query}"))
    }

    /// Returns the part of the query that names a version of the object.
    pub(crate) fn version_parameter(&self) -> Option<&str> {
        split_version(&self.query).0
    }

    /// Returns the query without the part that names a version.
    pub fn signature(&self) -> String {
        split_version(&self.query).1.join("&")
    }

    /// Returns the same object, which is written only while the fence allows.
    pub(crate) fn fenced(&self, fence: Arc<Fence>) -> Self {
        Self { fence: Some(fence), ..self.clone() }
    }

    pub fn join(&self, name: &str) -> Self {
        let name = match self.scheme().is_web() {
            true => utf8_percent_encode(name, RESERVED_IN_PATHS).to_string(),
            false => name.to_owned(),
        };
        let key = if self.key.is_empty() { name } else { format!("{}/{name}", self.key) };
        Self { key, ..self.clone() }
    }

    /// Returns the folder and the last part of the name.
    pub fn split(&self) -> (Self, String) {
        let (folder, name) = self.key.rsplit_once('/').unwrap_or(("", &self.key));
        let name = match self.scheme().is_web() {
            true => percent_decode_str(name).decode_utf8_lossy().into_owned(),
            false => name.to_owned(),
        };
        // A version belongs to one object, so it is not passed on to neighbouring objects.
        let query = self.version_parameter().map_or_else(|| self.query.clone(), |_| self.signature().into());
        (Self { key: folder.to_owned(), query, ..self.clone() }, name)
    }

    /// Retries a request that changes the store. Each attempt first checks that the folder's lock is still held.
    pub(super) async fn changed<T, F>(&self, attempt: impl Fn(Arc<Client>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let attempt = &attempt;
        self.retried(None, |client| async move {
            self.fence.iter().try_for_each(|fence| fence.check())?;
            attempt(client).await
        })
        .await
    }

    fn url(&self) -> Result<Url> {
        if self.scheme() == Scheme::Hub {
            return hub::file_url(self.origin(), self.host(), &self.key);
        }
        match self.store.options.query.as_deref().filter(|_| self.signature().is_empty()) {
            Some(given) if self.query.is_empty() => web_url(&format!("{self}?{given}")),
            Some(given) => web_url(&format!("{self}?{}&{given}", self.query)),
            None => web_url(&self.with_query(Some(&self.query))),
        }
    }

    pub(super) async fn get(&self, client: &Client, range: Option<Range<u64>>) -> Result<Reply, Failure> {
        if let Client::Web(web) = client {
            return web.get(&self.url()?, range).await;
        }
        let id = self.version_parameter().and_then(|parameter| parameter.split_once('='));
        let version = id.map(|(_, id)| percent_decode_str(id).decode_utf8_lossy().into_owned());
        let options = GetOptions { range: range.map(GetRange::Bounded), version, ..GetOptions::default() };
        let got = client.bucket()?.get_opts(&client::path(&self.key)?, options).await?;
        Ok(Reply {
            size: Some(got.meta.size),
            start: Some(got.range.start),
            version: got.meta.e_tag.clone(),
            body: got.into_stream().map_err(Failure::from).boxed(),
        })
    }

    pub async fn read_all(&self, limit: u64) -> Result<Vec<u8>> {
        self.hedged(1 << 20, None, |client| async move {
            let mut reply = self.get(&client, None).await?;
            let mut bytes = Vec::new();
            loop {
                if reply.size.unwrap_or(0).max(bytes.len() as u64) > limit {
                    return Err(error!(Data, "it is over the limit of {}", text::size(limit)).into());
                }
                let Some(chunk) = reply.body.next().await else { return Ok(bytes) };
                bytes.extend_from_slice(&chunk?);
            }
        })
        .await
    }

    /// Asks for the object's first byte, and returns `None` if the object is empty. This is a GET, since a
    /// presigned URL allows no HEAD and the refusal of a HEAD gives no reason.
    pub(super) async fn first_byte(&self) -> Result<Option<Reply>> {
        self.hedged(1, None, |client| async move {
            match self.get(&client, Some(0..1)).await {
                Err(Failure::Unsatisfiable) => Ok(None),
                reply => reply.map(Some),
            }
        })
        .await
    }

    /// Returns the object's size, if the server reports it, and whether the server supports byte ranges.
    pub async fn probe(&self) -> Result<(Option<u64>, bool)> {
        Ok(self.first_byte().await?.map_or((Some(0), true), |reply| (reply.size, reply.start.is_some())))
    }

    /// Returns a small object and its version, or `None` if the object does not exist.
    pub(crate) async fn read_versioned(&self) -> Result<Option<(Bytes, UpdateVersion)>> {
        let path = &client::path(&self.key)?;
        let read = self.hedged(1, None, |client| async move {
            let got = client.bucket()?.get(path).await?;
            let version = UpdateVersion { e_tag: got.meta.e_tag.clone(), version: got.meta.version.clone() };
            Ok((got.bytes().await?, version))
        });
        if_found(read.await)
    }

    /// Lists the objects in this folder. Each page is a request of its own, and is retried by itself.
    async fn objects(&self, recursive: bool) -> Result<Vec<ObjectMeta>> {
        let prefix = client::path(&self.key)?;
        let prefix = &(!self.key.is_empty()).then(|| format!("{prefix}/"));
        let delimiter = (!recursive).then_some("/".into());
        let mut options = PaginatedListOptions { delimiter, ..PaginatedListOptions::default() };
        let mut objects = Vec::new();
        loop {
            let asked = &options;
            let page = self.retried(None, |client| async move {
                Ok(client.bucket()?.list_paginated(prefix.as_deref(), asked.clone()).await?)
            });
            let page = page.await?;
            objects.extend(page.result.objects);
            let Some(next) = page.page_token.filter(|token| !token.is_empty()) else { return Ok(objects) };
            ensure!(
                Some(&next) != options.page_token.as_ref(),
                Storage,
                "the server sends the same page for ever"
            );
            options.page_token = Some(next);
        }
    }

    pub async fn list(&self, recursive: bool) -> Result<Vec<Listed>> {
        if self.scheme() == Scheme::Hub {
            return hub::list(self, recursive).await;
        }
        let start = if self.key.is_empty() { 0 } else { self.key.len() + 1 };
        let listed = |object: ObjectMeta| {
            let name = object.location.as_ref().get(start..)?.as_bytes().into();
            Some(Listed { name, size: object.size, changed: object.last_modified.timestamp_micros() })
        };
        let all: Vec<Listed> = self.objects(recursive).await?.into_iter().filter_map(listed).collect();
        // Consoles make an empty object for each folder, and the listing drops its last slash.
        let folders: foldhash::HashSet<&[u8]> = all
            .iter()
            .flat_map(|file| memchr::memchr_iter(b'/', &file.name).map(|at| &file.name[..at]))
            .collect();
        let is_real: Vec<bool> =
            all.iter().map(|file| file.size > 0 || !folders.contains(&file.name[..])).collect();
        Ok(all.into_iter().zip(is_real).filter_map(|(file, is_real)| is_real.then_some(file)).collect())
    }

    pub async fn put(&self, bytes: Bytes) -> Result<()> {
        let (path, bytes) = (&client::path(&self.key)?, &bytes);
        self.changed(
            |client| async move { Ok(client.bucket()?.put(path, bytes.clone().into()).await.map(drop)?) },
        )
        .await
    }

    pub(crate) async fn put_if(&self, bytes: Bytes, mode: PutMode) -> Result<Written> {
        let (path, bytes, mode) = (&client::path(&self.key)?, &bytes, &mode);
        self.changed(|client| async move {
            let put = client.bucket()?.put_opts(path, bytes.clone().into(), mode.clone().into()).await;
            match (put.map_err(Failure::from), mode) {
                (Ok(_), _) => Ok(Written::Done),
                (Err(failure), PutMode::Overwrite) => Err(failure),
                (Err(Failure::Unmet), _) => Ok(Written::Refused),
                (Err(Failure::Fatal(error)), PutMode::Update(_)) if error.kind() == Kind::NotFound => {
                    Ok(Written::Refused)
                }
                // Some stores answer an unknown header with "bad request". If the refusal has another cause, the plain
                // write will get it too.
                (Err(Failure::Fatal(error)), _) if error.kind() == Kind::Denied => Ok(Written::Unsupported),
                (Err(Failure::Unsupported(_)), _) => Ok(Written::Unsupported),
                (Err(failure), _) => Err(failure),
            }
        })
        .await
    }

    pub(crate) async fn copy_to(&self, other: &Self) -> Result<()> {
        let (from, to) = (&client::path(&self.key)?, &client::path(&other.key)?);
        other.changed(|client| async move { Ok(client.bucket()?.copy(from, to).await?) }).await?;
        if self.scheme() != Scheme::Az {
            return Ok(());
        }
        // The transport lets this fail for as long as the copy is pending.
        other.retried(None, |client| async move { Ok(client.bucket()?.head(to).await.map(drop)?) }).await
    }

    pub async fn remove(&self) -> Result<()> {
        let path = &client::path(&self.key)?;
        let removed = self.changed(|client| async move { Ok(client.bucket()?.delete(path).await?) });
        if_found(removed.await).map(drop)
    }
}
