//! HTTP, for every store.
//!
//! object_store's own client will not do. It times out an upload that is making progress, tells a redirect's
//! target the signed URL in `Referer`, and hides the status and headers that say what to do about a failure.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderName, Method, header};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use loader_base::{Result, error};
use object_store::client::{
    HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use url::Url;

use super::connector::Connector;
use super::failure::Failure;
use super::throttle;

const MAX_REDIRECTS: usize = 10;
/// The only headers that a redirect takes to another origin.
const HARMLESS_HEADERS: [HeaderName; 3] = [header::RANGE, header::ACCEPT_ENCODING, header::CONTENT_TYPE];
/// An upload's progress is seen in pieces of this size.
const UPLOAD_PIECE: usize = 64 << 10;
/// The kernel's buffers hide the progress of up to this much of an upload.
const BUFFERED_UNSEEN: u64 = 4 << 20;
/// An upload that fills those buffers gets this many extra read timeouts before it counts as stalled.
const SILENCES_FOR_BUFFERS: f64 = 2.0;

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Request {
    /// Points the request at another URL, which gets no credentials unless it has the same origin.
    pub fn redirect(&mut self, to: Url) {
        if to.origin() != self.url.origin() {
            let harmless = |name: HeaderName| Some((name.clone(), self.headers.get(name)?.clone()));
            self.headers = HARMLESS_HEADERS.into_iter().filter_map(harmless).collect();
        }
        self.url = to;
    }

    /// Returns whether a failure may come in the body of a 200 response. S3 answers 200 as soon as it begins to copy an
    /// object or complete an upload.
    fn may_fail_late(&self) -> bool {
        let completes_upload = self.method == Method::POST
            && self.url.query().is_some_and(|query| query.starts_with("uploadId="));
        completes_upload || self.headers.contains_key("x-amz-copy-source")
    }
}

#[derive(Debug)]
pub struct Transport {
    pub client: Arc<reqwest::Client>,
    pub settings: Connector,
}

/// The result of one request, without following any redirect.
pub enum Answer {
    Success(HttpResponse),
    Redirect(Url),
}

impl Transport {
    /// Follows redirects, and tells `redirected` of each.
    pub async fn send(
        &self,
        mut request: Request,
        mut redirected: impl FnMut(&Url),
    ) -> Result<HttpResponse, Failure> {
        for _ in 0..MAX_REDIRECTS {
            match self.send_once(&request).await? {
                Answer::Success(response) => return Ok(response),
                Answer::Redirect(to) => {
                    redirected(&to);
                    request.redirect(to);
                }
            }
        }
        Err(error!(Storage, "the server sent too many redirects; check the address").into())
    }

    pub async fn send_once(&self, request: &Request) -> Result<Answer, Failure> {
        let host = request.url.authority().rsplit('@').next().unwrap_or_default();
        throttle::wait(host, self.settings.longest_pause).await?;
        let response = self.response(request).await?;
        let wait = throttle::requested_wait(response.status(), response.headers());
        wait.inspect(|&wait| throttle::pause(host, wait));

        if let Some(to) = redirect_of(request, &response) {
            // The body is read and dropped, because leaving it unread would close the connection.
            let _ = http_body_util::Limited::new(response.into_body(), UPLOAD_PIECE).collect().await;
            return Ok(Answer::Redirect(to));
        }
        if !response.status().is_success() {
            return Err(Failure::of_response(response, wait).await);
        }
        // Azure may answer a copy before it has made it, and then tells of its progress with the new blob's properties.
        let copy_status =
            response.headers().get("x-ms-copy-status").filter(|_| request.method == Method::HEAD);
        match copy_status.map(http::HeaderValue::as_bytes) {
            Some(b"pending") => return Err(Failure::Transient("a copy to it is still pending".into())),
            Some(b"failed" | b"aborted") => {
                return Err(error!(Storage, "the store gave up the copy; try again").into());
            }
            _ => {}
        }
        if !request.may_fail_late() {
            return Ok(Answer::Success(response));
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await?;
        let has_failed = memchr::memmem::find(&body, b"<Error>").is_some();
        let response = HttpResponse::from_parts(head, body.into());
        if has_failed {
            Err(Failure::of_response(response, wait).await)
        } else {
            Ok(Answer::Success(response))
        }
    }

    /// Waits for the head of the response for as long as the request's body keeps moving.
    async fn response(&self, request: &Request) -> Result<HttpResponse, Failure> {
        let sent = Arc::new(AtomicU64::new(0));
        let mut outgoing = reqwest::Request::new(request.method.clone(), request.url.clone());
        *outgoing.headers_mut() = request.headers.clone();
        if !request.body.is_empty() || matches!(request.method, Method::PUT | Method::POST) {
            outgoing.headers_mut().insert(header::CONTENT_LENGTH, request.body.len().into());
            *outgoing.body_mut() = Some(counted(request.body.clone(), sent.clone()));
        }
        let silence = self.settings.read_timeout;
        let unseen = (request.body.len() as u64).min(BUFFERED_UNSEEN) as f64 / BUFFERED_UNSEEN as f64;
        let limit = silence.mul_f64(1.0 + SILENCES_FOR_BUFFERS * unseen);

        let mut response = pin!(self.client.execute(outgoing));
        // The kernel accepts a small body at once, which does not show that the server is alive.
        let mut seen = request.body.len().min(UPLOAD_PIECE) as u64;
        loop {
            match tokio::time::timeout(limit, &mut response).await {
                Ok(response) => return Ok(with_limit_on_silence(response.map_err(http_error)?, silence)),
                Err(_) if sent.load(Ordering::Relaxed) <= seen => return Err(Failure::timed_out()),
                Err(_) => seen = sent.load(Ordering::Relaxed),
            }
        }
    }
}

/// Returns the URL that a response redirects to, if it is to be followed. S3 also names a bucket's region this way, but
/// that needs a new signature.
fn redirect_of(request: &Request, response: &HttpResponse) -> Option<Url> {
    let is_followed = match response.status().as_u16() {
        307 | 308 => true,
        301..=303 => request.method == Method::GET,
        _ => false,
    };
    let is_for_signer =
        response.headers().contains_key("x-amz-bucket-region") && request.headers.contains_key("x-amz-date");
    let target = response.headers().get(header::LOCATION).filter(|_| is_followed && !is_for_signer)?;
    request.url.join(&String::from_utf8_lossy(target.as_bytes())).ok()
}

fn counted(body: Bytes, sent: Arc<AtomicU64>) -> reqwest::Body {
    let pieces = (0..body.len()).step_by(UPLOAD_PIECE).map(move |start| {
        let end = body.len().min(start + UPLOAD_PIECE);
        sent.store(end as u64, Ordering::Relaxed);
        Ok::<_, std::convert::Infallible>(body.slice(start..end))
    });
    reqwest::Body::wrap_stream(stream::iter(pieces))
}

fn with_limit_on_silence(response: reqwest::Response, silence: Duration) -> HttpResponse {
    let (head, body) = http::Response::<reqwest::Body>::from(response).into_parts();
    let next = move |mut body: reqwest::Body| async move {
        let frame: Option<Frame<Bytes>> = match tokio::time::timeout(silence, body.frame()).await {
            Ok(frame) => frame.transpose().map_err(http_error)?,
            Err(_) => return Err(HttpError::new(HttpErrorKind::Timeout, Failure::timed_out())),
        };
        Ok(frame.map(|frame| (frame, body)))
    };
    HttpResponse::from_parts(head, HttpResponseBody::new(StreamBody::new(stream::try_unfold(body, next))))
}

fn http_error(cause: reqwest::Error) -> HttpError {
    let kind = if cause.is_timeout() { HttpErrorKind::Timeout } else { HttpErrorKind::Unknown };
    HttpError::new(kind, cause.without_url())
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let failed = |failure| HttpError::new(HttpErrorKind::Unknown, failure);
        let (head, body) = request.into_parts();
        let url = Url::parse(&head.uri.to_string())
            .map_err(|_| failed(Failure::from(error!(Usage, "the endpoint is not a valid URL"))))?;
        let mut headers = head.headers;
        headers.extend(self.settings.headers.clone());
        let body = body.collect().await?.to_bytes();
        self.send(Request { method: head.method, url, headers, body }, |_| {}).await.map_err(failed)
    }
}
