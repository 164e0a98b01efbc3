//! Why a request failed, and whether to try again.
//!
//! Messages are put together here from a status and an error code. The libraries' own messages
//! quote URLs and response bodies, which can hold signatures and keys.

use std::error::Error as StdError;
use std::{fmt, io};

use object_store::client::{HttpError, HttpErrorKind, HttpResponse};

use crate::{Error, Kind, error};

#[derive(Clone, Debug)]
pub enum Failure {
    /// It may work later.
    Transient(String),
    /// It may work with new credentials.
    Expired(String),
    /// It will work in this region.
    Moved(String),
    Fatal(Error),
    /// The range starts past the end of the object.
    Unsatisfiable,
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

pub fn replaced() -> Error {
    error!(
        Data,
        "it was replaced while it was being read; open the dataset again once it has stopped changing"
    )
}

impl Failure {
    /// What a response that is not a success means.
    pub async fn of_response(response: HttpResponse) -> Self {
        use futures_util::StreamExt;
        let status = response.status();
        let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        let (region, code) = (header("x-amz-bucket-region"), header("x-ms-error-code"));
        let (mut stream, mut body) = (response.into_body().bytes_stream(), Vec::new());
        while let (true, Some(Ok(chunk))) = (body.len() < 4096, stream.next().await) {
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
            (408 | 429 | 500 | 502..=599, ..) | (_, "InternalError" | "RequestTimeout" | "SlowDown", _) => {
                Self::Transient(said)
            }
            (401 | 403, ..) => error!(
                Denied,
                "access is denied ({said}); check the credentials, that a signed URL has not expired, and \
                 that the name is right"
            )
            .into(),
            (404 | 410, ..) => error!(NotFound, "it does not exist ({said}); check the name").into(),
            (412, ..) => replaced().into(),
            (416, ..) => Self::Unsatisfiable,
            _ => Error::new(Kind::Storage, said).into(),
        }
    }

    fn of(error: &(dyn StdError + 'static)) -> Self {
        let chain = || std::iter::successors(Some(error), |&error| cause_of(error));
        if let Some(ours) = chain().find_map(|error| error.downcast_ref::<Self>()) {
            return ours.clone();
        }
        let cause = redact(&chain().last().unwrap_or(error).to_string());
        match chain().find_map(|error| error.downcast_ref::<HttpError>()).map(HttpError::kind) {
            Some(HttpErrorKind::Timeout) => Self::Transient("the request timed out".into()),
            Some(_) if !chain().any(is_lasting) => Self::Transient(cause),
            _ => Error::new(Kind::Storage, cause).into(),
        }
    }
}

/// `io::Error::source` passes over the error that it wraps.
fn cause_of<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a (dyn StdError + 'static)> {
    match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => error.source(),
    }
}

/// Whether the client would refuse the same request again: for its URL, its redirects or the server's certificate.
fn is_lasting(error: &(dyn StdError + 'static)) -> bool {
    let is_refused = |error: &reqwest::Error| error.is_builder() || error.is_redirect();
    error.downcast_ref().is_some_and(is_refused)
        || matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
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
