//! Single requests to one bucket or web server. Retrying is left to `retry`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use http::header;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
    HttpService, ReqwestConnector,
};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ClientConfigKey, ClientOptions, GetOptions, GetRange, ObjectStore, RetryConfig};

use super::failure::{Failure, redact};
use super::remote::Scheme;
use super::{StorageOptions, aws};
use crate::{Error, Result, ensure, error};

/// How long a connection may stay silent. A limit on the whole request would cut off slow links.
const READ_TIMEOUT: Duration = Duration::from_secs(20);

pub trait Bucket: ObjectStore + MultipartStore {}
impl<T: ObjectStore + MultipartStore> Bucket for T {}

pub enum Client {
    Bucket(Box<dyn Bucket>),
    /// object_store's HTTP store wants WebDAV, lengths and ranges, so web servers get its bare client.
    Web {
        http: HttpClient,
        authorization: Option<header::HeaderValue>,
    },
}

/// A response whose body has yet to be read.
pub struct Reply {
    /// The size of the whole object.
    pub size: Option<u64>,
    /// Where the body starts, or `None` if the server ignored the range.
    pub start: Option<u64>,
    pub version: Option<String>,
    pub body: BoxStream<'static, Result<Bytes, Failure>>,
}

pub fn unknown_option(key: &str, scheme: &str) -> Error {
    error!(Usage, "{key:?} is not a storage option for {scheme}://; see docs/storage.md for the list")
}

pub fn check_endpoint(endpoint: &str) -> Result<()> {
    let valid =
        endpoint.parse::<http::Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    ensure!(valid, Usage, "the endpoint {:?} is not a URL; write it as https://host:port", redact(endpoint));
    Ok(())
}

pub fn path(key: &str) -> Result<Path> {
    // `Path::from` would percent-encode, and so name another object.
    Path::parse(key)
        .map_err(|cause| error!(Usage, "{cause}; object names may not hold `//`, `..` or control characters"))
}

impl Client {
    pub async fn new(
        scheme: Scheme,
        host: &str,
        options: &StorageOptions,
        region: Option<String>,
        had_credentials: Arc<AtomicBool>,
    ) -> Result<Self> {
        let invalid = |cause: object_store::Error| {
            error!(Usage, "the storage settings are wrong: {}", redact(&cause.to_string()))
        };
        let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let connector = Connector(options.read_timeout.unwrap_or(READ_TIMEOUT));
        // The two builders have the same methods, but no trait in common.
        macro_rules! configured {
            ($builder:expr, $scheme:literal) => {{
                let mut builder = $builder.with_retry(once).with_http_connector(connector);
                for (key, value) in &options.others {
                    builder =
                        builder.with_config(key.parse().map_err(|_| unknown_option(key, $scheme))?, value);
                }
                if options.anonymous { builder.with_skip_signature(true) } else { builder }
                    .build()
                    .map_err(invalid)?
            }};
        }
        Ok(Self::Bucket(match scheme {
            Scheme::S3 => {
                let builder = aws::builder(host, options, region, had_credentials).await?;
                Box::new(builder.with_retry(once).with_http_connector(connector).build().map_err(invalid)?)
            }
            Scheme::Gs => {
                Box::new(configured!(GoogleCloudStorageBuilder::from_env().with_bucket_name(host), "gs"))
            }
            Scheme::Az => {
                Box::new(configured!(MicrosoftAzureBuilder::from_env().with_container_name(host), "az"))
            }
            Scheme::Http | Scheme::Https => {
                let (settings, authorization) = web_settings(scheme, host, options)?;
                return Ok(Self::Web { http: connector.connect(&settings).map_err(invalid)?, authorization });
            }
        }))
    }

    pub fn bucket(&self) -> Result<&dyn Bucket> {
        match self {
            Self::Bucket(bucket) => Ok(&**bucket),
            Self::Web { .. } => {
                Err(error!(Usage, "a web server can only be read, by the names of its files"))
            }
        }
    }

    /// Asks for `range` of the object, if it is still at `version`.
    pub async fn get(
        &self,
        key: &str,
        url: &str,
        range: Option<Range<u64>>,
        version: Option<&str>,
    ) -> Result<Reply, Failure> {
        match self {
            Self::Bucket(bucket) => {
                let if_match = version.filter(|tag| !tag.starts_with("W/")).map(str::to_owned);
                let options =
                    GetOptions { range: range.map(GetRange::Bounded), if_match, ..GetOptions::default() };
                let got = bucket.get_opts(&path(key)?, options).await?;
                let (size, start, version) =
                    (Some(got.meta.size), Some(got.range.start), got.meta.e_tag.clone());
                Ok(Reply { size, start, version, body: got.into_stream().map_err(Failure::from).boxed() })
            }
            // No If-Match: a host that redirects has other tags than the one that it redirects to.
            // The caller compares the tags of the replies instead.
            Self::Web { http, authorization } => {
                let mut request = http::Request::get(url).header(header::ACCEPT_ENCODING, "identity");
                if let Some(range) = &range {
                    request =
                        request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1));
                }
                if let Some(authorization) = authorization {
                    request = request.header(header::AUTHORIZATION, authorization);
                }
                let request = request
                    .body(HttpRequestBody::empty())
                    .map_err(|_| error!(Usage, "it is not a valid URL"))?;
                web_reply(http.execute(request).await?, range.is_some())
            }
        }
    }
}

fn web_settings(
    scheme: Scheme,
    host: &str,
    options: &StorageOptions,
) -> Result<(ClientOptions, Option<header::HeaderValue>)> {
    let hub = scheme == Scheme::Https && host == "huggingface.co" && !options.anonymous;
    let exported = crate::process::exported("HF_TOKEN").filter(|_| hub);
    let (mut settings, mut authorization) =
        (ClientOptions::new(), exported.map(|token| format!("Bearer {token}")));
    for (key, value) in &options.others {
        match key.as_str() {
            "token" | "bearer_token" => authorization = Some(format!("Bearer {}", value.trim())),
            "authorization" => authorization = Some(value.clone()),
            _ => {
                settings = settings.with_config(
                    key.parse::<ClientConfigKey>().map_err(|_| unknown_option(key, "http"))?,
                    value,
                )
            }
        }
    }
    let mut authorization = authorization
        .map(|text| header::HeaderValue::try_from(text.trim()))
        .transpose()
        .map_err(|_| error!(Usage, "the token holds characters that a header cannot"))?;
    authorization.iter_mut().for_each(|value| value.set_sensitive(true));
    Ok((settings, authorization))
}

fn web_reply(response: HttpResponse, ranged: bool) -> Result<Reply, Failure> {
    let text = |name| response.headers().get(name)?.to_str().ok();
    let version = text(header::ETAG).map(str::to_owned);
    let (start, size) = if response.status() == http::StatusCode::PARTIAL_CONTENT {
        let parsed = text(header::CONTENT_RANGE).and_then(|range| {
            let (range, size) = range.strip_prefix("bytes ")?.split_once('/')?;
            Some((Some(range.split_once('-')?.0.parse().ok()?), size.parse().ok()))
        });
        parsed.ok_or_else(|| error!(Storage, "the server sent a range without saying which"))?
    } else {
        ((!ranged).then_some(0), text(header::CONTENT_LENGTH).and_then(|length| length.parse().ok()))
    };
    Ok(Reply {
        size,
        start,
        version,
        body: response.into_body().bytes_stream().map_err(Failure::from).boxed(),
    })
}

/// Makes HTTP clients whose failed responses arrive as a [`Failure`]. object_store's own errors
/// hide the status and the headers that say what to do next.
#[derive(Clone, Copy, Debug)]
struct Connector(Duration);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let options = options.clone().with_allow_http(true).with_timeout_disabled().with_read_timeout(self.0);
        Ok(HttpClient::new(Classifier(ReqwestConnector::default().connect(&options)?)))
    }
}

#[derive(Debug)]
struct Classifier(HttpClient);

#[async_trait::async_trait]
impl HttpService for Classifier {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let may_fail_late = may_fail_late(&request);
        let mut response = self.0.execute(request).await?;
        let mut has_failed = !response.status().is_success();
        if may_fail_late && !has_failed {
            let (head, body) = response.into_parts();
            let body = body.bytes().await?;
            has_failed = memchr::memmem::find(&body, b"<Error>").is_some();
            response = HttpResponse::from_parts(head, body.into());
        }
        if has_failed {
            return Err(HttpError::new(HttpErrorKind::Unknown, Failure::of_response(response).await));
        }
        Ok(response)
    }
}

/// S3 answers 200 as soon as it begins to copy an object or complete an upload, and tells in the body if that
/// then fails.
fn may_fail_late(request: &HttpRequest) -> bool {
    let completes_upload = request.method() == http::Method::POST
        && request.uri().query().is_some_and(|query| query.starts_with("uploadId="));
    completes_upload || request.headers().contains_key("x-amz-copy-source")
}
