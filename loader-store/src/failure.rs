//! Why a request failed, and whether to try again.
//!
//! Messages are put together here from a status and an error code. The libraries' own messages
//! quote URLs and response bodies, which can hold signatures and keys.

use std::error::Error as StdError;
use std::time::Duration;
use std::{fmt, io};

use futures_util::StreamExt;
use loader_base::{Error, Kind, error};
use object_store::client::{HttpError, HttpErrorKind, HttpResponse};

/// An error's code comes within this many bytes of its body.
const ERROR_BODY: usize = 4096;

#[derive(Clone, Debug)]
pub enum Failure {
    /// The request may succeed later.
    Transient(String),
    /// The server limits requests, and may say for how long.
    Throttled {
        said: String,
        wait: Option<Duration>,
    },
    /// This machine has run out of descriptors, ports or buffers.
    Exhausted(String),
    /// The request may succeed with new credentials.
    Expired(String),
    /// The bucket is in this other region.
    Moved(String),
    Fatal(Error),
    /// The range starts past the end of the object.
    Unsatisfiable,
    /// The reply is about another version of the object than earlier replies, or comes from a replica with another ETag.
    OtherVersion,
    /// The request's condition does not hold.
    Unmet,
    /// The server lacks a feature that the request uses.
    Unsupported(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl StdError for Failure {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// A failure of ours keeps its meaning on its way through object_store.
impl From<Failure> for object_store::Error {
    fn from(failure: Failure) -> Self {
        Self::Generic { store: "Shardline", source: Box::new(failure) }
    }
}

/// Turns a `NotFound` error into `None`.
pub fn if_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.kind() == Kind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn replaced() -> Error {
    error!(
        Data,
        "it was replaced while it was being read; open the dataset again once it has stopped changing"
    )
}

impl Failure {
    pub(crate) fn timed_out() -> Self {
        Self::Transient("the request timed out".into())
    }

    /// Classifies a response that is not a success. `wait` is the pause that it asks for.
    pub(crate) async fn of_response(response: HttpResponse, wait: Option<Duration>) -> Self {
        let status = response.status();
        let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        let region = header("x-amz-bucket-region");
        let code = header("x-ms-error-code").or_else(|| header("x-error-code"));
        let (mut stream, mut body) = (response.into_body().bytes_stream(), Vec::new());
        while let (true, Some(Ok(chunk))) = (body.len() < ERROR_BODY, stream.next().await) {
            body.extend_from_slice(&chunk);
        }
        let body = String::from_utf8_lossy(&body);
        let word =
            |text: &String| text.len() < 64 && text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        let tag = |name| Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.to_owned());
        let code = code.or_else(|| tag("Code")).filter(word).unwrap_or_default();
        let said = format!("the server answered {status}{}{code}", if code.is_empty() { "" } else { ", " });

        match (status.as_u16(), code.as_str(), region.or_else(|| tag("Region")).filter(word)) {
            (301 | 307, _, Some(region))
            | (
                400,
                "" | "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException",
                Some(region),
            ) => Self::Moved(region),
            (_, "ExpiredToken" | "TokenRefreshRequired" | "InvalidToken", _) => Self::Expired(said),
            (429, ..) | (_, "SlowDown" | "ServerBusy", _) => Self::Throttled { said, wait },
            (503, ..) if wait.is_some() => Self::Throttled { said, wait },
            (408 | 500 | 502..=506 | 508..=599, ..)
            | (_, "InternalError" | "RequestTimeout" | "ConditionalRequestConflict", _) => {
                Self::Transient(said)
            }
            (412, ..) | (409, "BlobAlreadyExists", _) => Self::Unmet,
            (416, ..) => Self::Unsatisfiable,
            (501, ..) | (_, "NotImplemented", _) => Self::Unsupported(said),
            (status, code, _) => refusal(status, code, &said).into(),
        }
    }

    fn of(error: &(dyn StdError + 'static)) -> Self {
        let chain = || std::iter::successors(Some(error), |&error| cause_of(error));
        if let Some(ours) = chain().find_map(|error| error.downcast_ref::<Self>()) {
            return ours.clone();
        }
        let cause = redact(&chain().last().unwrap_or(error).to_string());
        match chain().find_map(|error| error.downcast_ref::<HttpError>()).map(HttpError::kind) {
            _ if chain().any(is_local_limit) => Self::Exhausted(cause),
            _ if chain().any(is_bad_certificate) => error!(
                Storage,
                "the server's certificate is not trusted ({cause}); if a private authority signed it, name that \
                 one's PEM file with the storage option ca_bundle"
            )
            .into(),
            Some(HttpErrorKind::Timeout) => Self::timed_out(),
            Some(_) if !chain().any(is_bad_request) => Self::Transient(cause),
            _ => Error::new(Kind::Storage, cause).into(),
        }
    }
}

/// Returns the error for an answer that asking again would not change.
fn refusal(status: u16, code: &str, said: &str) -> Error {
    const LOG_IN: &str = "run `hf auth login` or export HF_TOKEN";
    match (status, code) {
        (_, "RepoNotFound") => error!(
            Denied,
            "there is no such repository, or it is private ({said}); check its name and the datasets/ before it, \
             and for a private one {LOG_IN}"
        ),
        (_, "GatedRepo") => {
            error!(Denied, "the repository is gated ({said}); accept its terms on its page, and {LOG_IN}")
        }
        (_, "RevisionNotFound") => {
            error!(NotFound, "it has no such revision ({said}); check what follows the @")
        }
        (_, "InvalidPart" | "EntityTooSmall" | "EntityTooLarge") => {
            error!(Storage, "the store does not take parts of these sizes ({said}); write smaller files")
        }
        (400, _) => error!(
            Denied,
            "the request was refused ({said}); check the credentials, the region and any query in the URL"
        ),
        (401 | 403, _) => error!(
            Denied,
            "access is denied ({said}); check the credentials, that a signed URL has not expired, and that the \
             name is right"
        ),
        (404 | 410, _) => error!(NotFound, "it does not exist ({said}); check the name"),
        (507, _) => error!(Storage, "the store is full ({said}); free some space and try again"),
        _ => Error::new(Kind::Storage, said),
    }
}

/// Returns an error's cause. `io::Error::source` alone would pass over the error that it wraps.
fn cause_of<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a (dyn StdError + 'static)> {
    match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => error.source(),
    }
}

/// Returns whether the client itself refuses the request, as for a redirect to another protocol.
fn is_bad_request(error: &(dyn StdError + 'static)) -> bool {
    error.downcast_ref().is_some_and(reqwest::Error::is_builder)
}

fn is_bad_certificate(error: &(dyn StdError + 'static)) -> bool {
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
}

fn is_local_limit(error: &(dyn StdError + 'static)) -> bool {
    let code = error.downcast_ref().and_then(io::Error::raw_os_error);
    matches!(code, Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

impl From<HttpError> for Failure {
    fn from(error: HttpError) -> Self {
        Self::of(&error)
    }
}

impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        match error {
            object_store::Error::InvalidPath { source } => {
                error!(Storage, "{source}; rename that object, or choose a prefix without it").into()
            }
            object_store::Error::NotImplemented { operation, .. } => Self::Unsupported(operation),
            error => Self::of(&error),
        }
    }
}

/// Removes the user, password and query from every URL in `text`.
pub fn redact(text: &str) -> String {
    let clean = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
        let rest = rest.split_once('?').map_or(rest, |(before, _)| before);
        let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
        // A password may hold a slash, and then what follows its colon is no port.
        let has_password = authority.rsplit_once(':').is_some_and(|(_, port)| {
            !scheme.ends_with("http") && !scheme.ends_with("https") || port.parse::<u16>().is_err()
        });
        let host = if has_password && !authority.contains('@') { rest } else { authority }
            .rfind('@')
            .map_or(0, |at| at + 1);
        format!("{scheme}://{}", &rest[host..])
    };
    text.split(' ').map(clean).collect::<Vec<_>>().join(" ")
}
