//! Reading from a web server.
//!
//! A resolver, such as the Hugging Face Hub's, answers with a link to the bytes and allows few requests. So a
//! file's link is asked for by one request, and serves all until it is refused.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::{StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use loader_base::sync::Mutex;
use loader_base::{Kind, Result, error};
use object_store::client::HttpResponse;
use object_store::{ClientConfigKey, ClientOptions};
use url::Url;

use super::client::{Reply, unknown_option};
use super::connector::Connector;
use super::failure::Failure;
use super::transport::{Answer, Request, Transport};
use super::{StorageOptions, hub, throttle};

/// This limits the links that are kept, because each takes a kilobyte or two.
const MAX_LINKS: usize = 1 << 15;
/// How long a request waits for another that is asking for the same link.
const WAIT_FOR_LINK: Duration = Duration::from_secs(3);
/// A link that fails is given up if it is older than this, since the resolver may know a better one.
const MIN_LINK_LIFE: Duration = Duration::from_secs(30);
/// A link can expire before its first use, as when requests are held back for a rate limit.
const MAX_NEW_LINKS: u32 = 2;

pub struct Web {
    transport: Transport,
    authorization: Option<HeaderValue>,
    /// The Hub's stored token as it was when this client was made, unless the caller has chosen the credentials.
    stored_token: Option<Option<String>>,
    /// Whether the server has been seen to redirect.
    redirects: Arc<AtomicBool>,
    files: Mutex<HashMap<Url, Arc<ResolvedFile>>>,
}

#[derive(Default)]
struct ResolvedFile {
    target: Mutex<Option<ResolvedLink>>,
    resolving: tokio::sync::Mutex<()>,
}

/// Where a file's bytes are, which may be its own URL.
#[derive(Clone, PartialEq)]
struct ResolvedLink {
    url: Url,
    found: Instant,
}

impl ResolvedFile {
    fn target(&self) -> Option<ResolvedLink> {
        self.target.lock().clone()
    }

    fn remember(&self, url: &Url) -> ResolvedLink {
        self.target.lock().insert(ResolvedLink { url: url.clone(), found: Instant::now() }).clone()
    }
}

impl Web {
    pub fn new(origin: &Url, options: &StorageOptions, redirects: Arc<AtomicBool>) -> Result<Self> {
        let is_hub = hub::serves(origin);
        let mut settings = ClientOptions::new();
        let mut authorization = None;
        for (key, value) in &options.others {
            match (key.as_str(), key.parse::<ClientConfigKey>()) {
                ("token" | "bearer_token", _) if !is_hub || hub::may_be_token(value) => {
                    authorization = Some(format!("Bearer {}", value.trim()))
                }
                ("authorization", _) => authorization = Some(value.clone()),
                (_, Ok(key)) => settings = settings.with_config(key, value),
                // One command reads from the Hub and writes to a bucket, with one set of options.
                _ if is_hub => {}
                _ => return Err(unknown_option(key, "http")),
            }
        }
        is_hub.then(hub::refuse_if_offline).transpose()?;
        let stored_token = (is_hub && !options.anonymous && authorization.is_none()).then(hub::stored_token);
        if let Some(Some(token)) = &stored_token {
            authorization = Some(format!("Bearer {token}"));
        }
        let mut authorization = authorization
            .map(|text| HeaderValue::try_from(text.trim()))
            .transpose()
            .map_err(|_| error!(Usage, "the token holds characters that a header cannot"))?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        redirects.fetch_or(is_hub, Ordering::Relaxed);
        let transport = Connector::new(options).transport(&settings)?;
        Ok(Self { transport, authorization, stored_token, redirects, files: Mutex::default() })
    }

    fn request(&self, url: &Url, range: Option<&Range<u64>>) -> Request {
        let mut headers = HeaderMap::new();
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(range) = range {
            let text = format!("bytes={}-{}", range.start, range.end - 1);
            headers.insert(header::RANGE, text.try_into().expect("digits fit in a header"));
        }
        headers.extend(self.authorization.clone().map(|value| (header::AUTHORIZATION, value)));
        Request { method: Method::GET, url: url.clone(), headers, body: Bytes::new() }
    }

    /// Asks for a new client if a request was denied and the stored token has been replaced meanwhile.
    fn with_new_token(&self, failure: Failure) -> Failure {
        let is_outdated = || self.stored_token.as_ref().is_some_and(|used| *used != hub::stored_token());
        match failure {
            Failure::Fatal(error) if error.kind() == Kind::Denied && is_outdated() => {
                Failure::Expired("the Hub refused its token".into())
            }
            other => other,
        }
    }

    /// Calls an API at `origin`, and returns the headers and the body of its answer.
    pub async fn call(&self, origin: &Url, url: &Url) -> Result<(HeaderMap, Bytes), Failure> {
        let mut request = self.request(origin, None);
        request.redirect(url.clone());
        let response = self.transport.send(request, |_| {}).await;
        let (head, body) = response.map_err(|it| self.with_new_token(it))?.into_parts();
        Ok((head.headers, body.bytes().await?))
    }

    pub async fn get(&self, url: &Url, range: Option<Range<u64>>) -> Result<Reply, Failure> {
        let request = self.request(url, range.as_ref());
        let response = if self.redirects.load(Ordering::Relaxed) {
            self.get_by_link(url, range.as_ref()).await.map_err(|it| self.with_new_token(it))?
        } else {
            let redirected = |to: &Url| {
                self.redirects.store(true, Ordering::Relaxed);
                self.file(url).remember(to);
            };
            self.transport.send(request, redirected).await?
        };
        reply(response, range.is_some())
    }

    fn file(&self, url: &Url) -> Arc<ResolvedFile> {
        let mut files = self.files.lock();
        if let Some(file) = files.get(url) {
            return file.clone();
        }
        if files.len() >= MAX_LINKS {
            files.retain(|_, _| fastrand::bool());
        }
        files.entry(url.clone()).or_default().clone()
    }

    async fn get_by_link(&self, url: &Url, range: Option<&Range<u64>>) -> Result<HttpResponse, Failure> {
        let file = self.file(url);
        let start = Instant::now();
        let mut new_links_refused = 0;
        loop {
            let target = match file.target() {
                Some(target) => target,
                None => match self.resolve(url, &file).await? {
                    (_, Some(response)) if range.is_none() => return Ok(response),
                    (target, _) => target,
                },
            };
            let mut request = self.request(url, range);
            request.redirect(target.url.clone());
            let mut used = target.clone();
            let failure = match self.transport.send(request, |to| used = file.remember(to)).await {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };

            let is_refused = match &failure {
                Failure::Fatal(error) => matches!(error.kind(), Kind::Denied | Kind::NotFound),
                other => matches!(other, Failure::Expired(_)),
            };
            if is_refused || used.found.elapsed() > MIN_LINK_LIFE {
                file.target.lock().take_if(|kept| *kept == used);
            }
            new_links_refused += u32::from(used.found >= start);
            if !is_refused || used.url == *url || new_links_refused == MAX_NEW_LINKS {
                return Err(failure);
            }
        }
    }

    /// Gives the whole file's response too, if the resolver serves it itself. The request has no range, since a
    /// link may be signed for the range that was asked for.
    async fn resolve(
        &self,
        url: &Url,
        file: &ResolvedFile,
    ) -> Result<(ResolvedLink, Option<HttpResponse>), Failure> {
        let _turn = loop {
            match tokio::time::timeout(WAIT_FOR_LINK, file.resolving.lock()).await {
                Err(_) if throttle::time_left(url.authority()).is_some() => {}
                turn => break turn,
            }
        };
        if let Some(target) = file.target() {
            return Ok((target, None));
        }
        Ok(match self.transport.send_once(&self.request(url, None)).await? {
            Answer::Redirect(to) => (file.remember(&to), None),
            Answer::Success(response) => (file.remember(url), Some(response)),
        })
    }
}

fn reply(response: HttpResponse, ranged: bool) -> Result<Reply, Failure> {
    let text = |name| response.headers().get(name)?.to_str().ok();
    let version = text(header::ETAG).map(str::to_owned);
    let (start, size) = if response.status() == StatusCode::PARTIAL_CONTENT {
        let parsed = text(header::CONTENT_RANGE).and_then(|range| {
            let (range, size) = range.strip_prefix("bytes ")?.split_once('/')?;
            Some((Some(range.split_once('-')?.0.parse().ok()?), size.parse().ok()))
        });
        parsed.ok_or_else(|| error!(Storage, "the server sent a range without saying which"))?
    } else {
        ((!ranged).then_some(0), text(header::CONTENT_LENGTH).and_then(|length| length.parse().ok()))
    };
    let body = response.into_body().bytes_stream().map_err(Failure::from).boxed();
    Ok(Reply { size, start, version, body })
}
