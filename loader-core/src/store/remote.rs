//! An object in a bucket or on a web server, and the retry loop that every request goes through.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::client::{self, Client, Reply};
use super::failure::{Failure, redact};
use super::retry::{self, Hedger};
use super::{Listed, StorageOptions, aws};
use crate::process::PerProcess;
use crate::stats::Traffic;
use crate::sync::Mutex;
use crate::{Kind, Result, ensure, error, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    S3,
    Gs,
    Az,
    Http,
    Https,
}

const SCHEMES: [(&str, Scheme); 5] = [
    ("s3", Scheme::S3),
    ("gs", Scheme::Gs),
    ("az", Scheme::Az),
    ("http", Scheme::Http),
    ("https", Scheme::Https),
];

impl Scheme {
    fn name(self) -> &'static str {
        SCHEMES.iter().find(|(_, scheme)| *scheme == self).map_or("", |(name, _)| name)
    }

    fn is_web(self) -> bool {
        matches!(self, Self::Http | Self::Https)
    }
}

/// One bucket or web server.
pub struct Store {
    scheme: Scheme,
    host: String,
    options: StorageOptions,
    answered: AtomicBool,
    had_credentials: Arc<AtomicBool>,
    session: PerProcess<Session>,
}

/// A child must not speak on its parent's connections.
#[derive(Default)]
struct Session {
    client: tokio::sync::Mutex<Option<Arc<Client>>>,
    region: Mutex<Option<String>>,
    warned: Mutex<Option<Instant>>,
    hedger: Hedger,
}

impl Store {
    pub fn new(scheme: Scheme, host: &str, options: StorageOptions) -> Self {
        let (answered, had_credentials, session) = Default::default();
        Self { scheme, host: host.to_owned(), options, answered, had_credentials, session }
    }

    async fn client(&self, session: &Session) -> Result<Arc<Client>> {
        let mut client = session.client.lock().await;
        if let Some(client) = &*client {
            return Ok(client.clone());
        }
        let region = session.region.lock().clone();
        let made = Box::pin(Client::new(
            self.scheme,
            &self.host,
            &self.options,
            region,
            self.had_credentials.clone(),
        ));
        Ok(client.insert(Arc::new(made.await?)).clone())
    }

    fn patience(&self) -> Duration {
        let usual = if self.answered.load(Ordering::Relaxed) {
            retry::RETRY_TIMEOUT
        } else {
            retry::FIRST_CONTACT_TIMEOUT
        };
        self.options.retry_timeout.unwrap_or(usual)
    }
}

impl Session {
    /// Drops a client that has the wrong region or old credentials, unless that has been done.
    async fn renew(&self, stale: &Arc<Client>) {
        self.client.lock().await.take_if(|client| Arc::ptr_eq(client, stale));
    }

    /// One outage fails hundreds of requests, but needs only a warning now and then.
    fn may_warn(&self) -> bool {
        let mut warned = self.warned.lock();
        let due = warned.is_none_or(|at| at.elapsed() > Duration::from_secs(30));
        if due {
            *warned = Some(Instant::now());
        }
        due
    }
}

#[derive(Clone)]
pub struct Remote {
    store: Arc<Store>,
    /// The object's name. On a web server it is percent-encoded.
    pub(super) key: String,
    /// A web URL's query, with its `?`. It may hold a signature, and is never shown.
    query: Arc<str>,
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.store.scheme.name(), self.store.host, self.key)
    }
}

impl Remote {
    pub fn parse(text: &str, store: impl FnOnce(Scheme, &str) -> Arc<Store>) -> Result<Self> {
        let (name, rest) = text.split_once("://").unwrap_or_default();
        let shown = redact(text.split('?').next().unwrap_or_default());
        let Some(&(_, scheme)) = SCHEMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            return Err(error!(
                Usage,
                "cannot read {shown}: use a path, s3://, gs://, az://, http:// or https://"
            ));
        };
        let (host, key) = rest.split_once('/').unwrap_or((rest, ""));
        ensure!(
            !host.contains('@') && shown.contains(host.split('?').next().unwrap_or_default()),
            Usage,
            "{shown}: give credentials as storage options, not inside the URL"
        );
        if scheme.is_web() {
            let url = url::Url::parse(text)
                .map_err(|cause| error!(Usage, "{shown} is not a valid URL ({cause})"))?;
            let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
            let key = url.path().trim_start_matches('/').trim_end_matches('/').to_owned();
            return Ok(Self { store: store(scheme, url.authority()), key, query: query.into() });
        }
        let valid =
            !host.is_empty() && host.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._$".contains(&c));
        ensure!(valid, Usage, "{shown} does not name a bucket; write it as {name}://bucket/prefix");
        Ok(Self { store: store(scheme, host), key: key.trim_end_matches('/').to_owned(), query: "".into() })
    }

    pub fn is_web(&self) -> bool {
        self.store.scheme.is_web()
    }

    pub fn shares_store(&self, other: &Self) -> bool {
        (self.store.scheme, &self.store.host) == (other.store.scheme, &other.store.host)
    }

    /// The name that tells this object from all others: the same bucket name can be on two servers.
    pub fn identity(&self) -> String {
        let options = &self.store.options;
        let server = match self.store.scheme {
            Scheme::S3 => aws::named_endpoint(options),
            _ => ["endpoint", "base_url", "account_name"]
                .iter()
                .find_map(|key| options.others.get(*key).cloned()),
        };
        format!("{self} {}", redact(&server.unwrap_or_default()))
    }

    pub fn join(&self, name: &str) -> Self {
        const RESERVED: &AsciiSet =
            &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
        let name =
            if self.is_web() { utf8_percent_encode(name, RESERVED).to_string() } else { name.to_owned() };
        let key = if self.key.is_empty() { name } else { format!("{}/{name}", self.key) };
        Self { store: self.store.clone(), key, query: self.query.clone() }
    }

    /// The folder and the last part of the name.
    pub fn split(&self) -> (Self, String) {
        let (folder, name) = self.key.rsplit_once('/').unwrap_or(("", &self.key));
        let name = if self.is_web() {
            percent_decode_str(name).decode_utf8_lossy().into_owned()
        } else {
            name.to_owned()
        };
        (Self { key: folder.to_owned(), ..self.clone() }, name)
    }

    /// Repeats `attempt` until it succeeds, fails for good, or has failed for too long.
    pub(super) async fn retried<T, F>(
        &self,
        traffic: Option<&Traffic>,
        attempt: impl Fn(Arc<Client>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (store, session) = (&self.store, self.store.session.get());
        let (start, mut renewals) = (Instant::now(), 0);
        for retries in 0.. {
            let client = store.client(&session).await?;
            let failure = match attempt(client.clone()).await {
                Ok(value) => {
                    store.answered.store(true, Ordering::Relaxed);
                    return Ok(value);
                }
                Err(failure) => failure,
            };
            match failure {
                Failure::Transient(why) => {
                    let limit = store.patience().as_secs_f64();
                    ensure!(
                        start.elapsed() < store.patience(),
                        Storage,
                        "gave up after {limit} s of failures, the last because {why}; check the address and the \
                         network, or raise the storage option retry_timeout"
                    );
                    if start.elapsed() > retry::WARN_AFTER && session.may_warn() {
                        log::warn!("{self} is not answering ({why}); trying again for up to {limit} s");
                    }
                }
                Failure::Expired(why) if renewals >= 3 => {
                    return Err(error!(
                        Denied,
                        "the credentials have expired ({why}), and no newer ones were found; renew them"
                    ));
                }
                Failure::Moved(region) if renewals >= 3 => {
                    return Err(error!(
                        Storage,
                        "the bucket is in {region}, which this endpoint does not serve; correct the endpoint"
                    ));
                }
                Failure::Expired(_) | Failure::Moved(_) => {
                    if let Failure::Moved(region) = failure {
                        *session.region.lock() = Some(region);
                    }
                    session.renew(&client).await;
                    renewals += 1;
                }
                Failure::Unsatisfiable => {
                    return Err(error!(Data, "it is shorter than when it was indexed; restore it"));
                }
                Failure::Fatal(error) => return Err(error),
            }
            traffic.inspect(|traffic| traffic.retried());
            tokio::time::sleep(
                retry::back_off(retries).min(store.patience().saturating_sub(start.elapsed())),
            )
            .await;
        }
        unreachable!("the loop has no end")
    }

    /// As [`retried`](Self::retried), with a second request for a straggler.
    pub(super) async fn hedged<T, F>(
        &self,
        bytes: u64,
        traffic: Option<&Traffic>,
        attempt: impl Fn(Arc<Client>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (session, attempt) = (&self.store.session.get(), &attempt);
        self.retried(traffic, |client| {
            session.hedger.run(bytes, move |second| {
                traffic.filter(|_| second).inspect(|traffic| traffic.retried());
                attempt(client.clone())
            })
        })
        .await
    }

    pub(super) async fn get(
        &self,
        client: &Client,
        range: Option<std::ops::Range<u64>>,
        version: Option<&str>,
    ) -> Result<Reply, Failure> {
        client.get(&self.key, &format!("{self}{}", self.query), range, version).await
    }

    pub async fn read_all(&self, limit: u64) -> Result<Vec<u8>> {
        self.hedged(1 << 20, None, |client| async move {
            let mut reply = self.get(&client, None, None).await?;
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

    /// The size, if the server tells it, and whether it serves ranges. This is a GET, since a
    /// presigned URL allows no HEAD and the refusal of a HEAD gives no reason.
    pub async fn probe(&self) -> Result<(Option<u64>, bool)> {
        self.hedged(1, None, |client| async move {
            match self.get(&client, Some(0..1), None).await {
                Err(Failure::Unsatisfiable) => Ok((Some(0), true)),
                reply => reply.map(|reply| (reply.size, reply.start.is_some())),
            }
        })
        .await
    }

    pub async fn version(&self) -> Result<Option<String>> {
        self.hedged(1, None, |client| async move {
            match self.get(&client, Some(0..1), None).await {
                Err(Failure::Unsatisfiable) => Ok(None),
                reply => reply.map(|reply| reply.version),
            }
        })
        .await
    }

    pub async fn list(&self, recursive: bool) -> Result<Vec<Listed>> {
        let prefix = &client::path(&self.key)?;
        let objects = self.retried(None, |client| async move {
            let bucket = client.bucket()?;
            Ok(match recursive {
                true => bucket.list(Some(prefix)).try_collect().await?,
                false => bucket.list_with_delimiter(Some(prefix)).await?.objects,
            })
        });
        let start = if self.key.is_empty() { 0 } else { self.key.len() + 1 };
        let listed = |object: object_store::ObjectMeta| {
            let name = object.location.as_ref().get(start..)?.as_bytes().into();
            Some(Listed { name, size: object.size, changed: object.last_modified.timestamp_micros() })
        };
        let mut all: Vec<Listed> = objects.await?.into_iter().filter_map(listed).collect();
        // Consoles make an empty object for each folder, and the listing drops its last slash.
        let folders: foldhash::HashSet<&[u8]> = all
            .iter()
            .flat_map(|file| memchr::memchr_iter(b'/', &file.name).map(|at| &file.name[..at]))
            .collect();
        let real: Vec<bool> =
            all.iter().map(|file| file.size > 0 || !folders.contains(&file.name[..])).collect();
        let mut real = real.into_iter();
        all.retain(|_| real.next() == Some(true));
        Ok(all)
    }

    pub async fn put(&self, bytes: bytes::Bytes) -> Result<()> {
        let (path, bytes) = (&client::path(&self.key)?, &bytes);
        self.retried(None, |client| async move {
            Ok(client.bucket()?.put(path, bytes.clone().into()).await.map(drop)?)
        })
        .await
    }

    pub async fn copy_to(&self, other: &Self) -> Result<()> {
        let (from, to) = (&client::path(&self.key)?, &client::path(&other.key)?);
        self.retried(None, |client| async move { Ok(client.bucket()?.copy(from, to).await?) }).await
    }

    pub async fn remove(&self) -> Result<()> {
        let path = &client::path(&self.key)?;
        match self.retried(None, |client| async move { Ok(client.bucket()?.delete(path).await?) }).await {
            Err(error) if error.kind() == Kind::NotFound => Ok(()),
            other => other,
        }
    }
}
