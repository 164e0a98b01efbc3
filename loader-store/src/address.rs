//! What a URL names: a server, an object on it, and a query that may be secret.

use loader_base::{Result, ensure, error};
use url::Url;

use super::failure::redact;
use super::{azure, hub};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    S3,
    Gs,
    Az,
    Hub,
    Http,
    Https,
}

/// The names of each scheme. Messages use the first name.
const SCHEMES: [(&str, Scheme); 11] = [
    ("s3", Scheme::S3),
    ("s3a", Scheme::S3),
    ("s3n", Scheme::S3),
    ("gs", Scheme::Gs),
    ("gcs", Scheme::Gs),
    ("az", Scheme::Az),
    ("abfs", Scheme::Az),
    ("abfss", Scheme::Az),
    ("hf", Scheme::Hub),
    ("http", Scheme::Http),
    ("https", Scheme::Https),
];
/// S3 and Azure, and Google, name a version of an object by these parameters.
const VERSION_PARAMETERS: [&str; 2] = ["versionid", "generation"];

impl Scheme {
    pub fn name(self) -> &'static str {
        SCHEMES.iter().find(|(_, scheme)| *scheme == self).map_or("", |(name, _)| name)
    }

    pub fn is_web(self) -> bool {
        matches!(self, Self::Http | Self::Https)
    }
}

/// A bucket, a web server or a repository. It has no `Debug`, since it may hold a secret.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Server {
    pub scheme: Scheme,
    /// The bucket or host. On the Hub it is `[KIND/]OWNER/NAME@REVISION`.
    pub host: String,
    /// An Azure URL's shared access signature.
    pub signature: Option<String>,
}

pub struct Address {
    pub server: Server,
    /// The object's name. On a web server it is percent-encoded.
    pub key: String,
    /// The URL's query, without its `?`.
    pub query: String,
}

pub fn web_url(text: &str) -> Result<Url> {
    Url::parse(text).map_err(|cause| error!(Usage, "{} is not a valid URL ({cause})", redact(text)))
}

/// Splits a URL before its query. In a bucket's, a `?` is a wildcard unless `name=` follows it.
pub fn split_query(text: &str) -> (&str, &str) {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    let is_query = |&at: &usize| text[at + 1..].split_once('=').is_some_and(|(name, _)| is_name(name));
    let start = text.match_indices('?').map(|(at, _)| at).find(is_query).filter(|_| text.contains("://"));
    text.split_at(start.unwrap_or(text.len()))
}

/// Returns the parameter of a query that names a version, and the other ones.
pub fn split_version(query: &str) -> (Option<&str>, Vec<&str>) {
    let is_version = |parameter: &&str| {
        let name = parameter.split('=').next().unwrap_or_default();
        VERSION_PARAMETERS.iter().any(|known| known.eq_ignore_ascii_case(name))
    };
    let parameters = query.split('&').filter(|parameter| !parameter.is_empty());
    let (versions, others): (Vec<_>, Vec<_>) = parameters.partition(is_version);
    (versions.first().copied(), others)
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let shown = redact(text.split('?').next().unwrap_or_default());
        let name = text.split("://").next().unwrap_or_default();
        let Some(&(_, scheme)) = SCHEMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            return Err(error!(
                Usage,
                "cannot read {shown}: use a path, s3://, gs://, az://, hf://, http:// or https://"
            ));
        };
        let (rest, query) = split_query(text);
        let rest = rest.split_once("://").unwrap_or_default().1;
        let server = |host: &str| Server { scheme, host: host.to_owned(), signature: None };
        if scheme == Scheme::Hub {
            let (repository, key) = hub::split(rest).map_err(|error| error.at(&shown))?;
            return Ok(Self { server: server(&repository), key: key.into(), query: String::new() });
        }

        let (host, key) = rest.split_once('/').unwrap_or((rest, ""));
        let account =
            host.split_once('@').filter(|(_, at)| scheme == Scheme::Az && azure::account_of(at).is_some());
        ensure!(
            account.is_some()
                || (!host.contains('@') && shown.contains(host.split('?').next().unwrap_or_default())),
            Usage,
            "{shown}: give credentials as storage options, not inside the URL"
        );
        if scheme.is_web() {
            let url = web_url(text)?;
            let key = url.path().trim_start_matches('/').trim_end_matches('/').to_owned();
            return Ok(Self {
                server: server(url.authority()),
                key,
                query: url.query().unwrap_or_default().into(),
            });
        }

        let bucket = account.map_or(host, |(container, _)| container);
        let valid =
            !bucket.is_empty() && bucket.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._$".contains(&c));
        ensure!(valid, Usage, "{shown} does not name a bucket; write it as {name}://bucket/prefix");
        let query = query.trim_start_matches('?');
        let (_, others) = split_version(query);
        ensure!(
            others.is_empty() || scheme == Scheme::Az,
            Usage,
            "{shown} has a query that names no version; give a presigned URL with its https://, and other settings \
             as storage options"
        );
        let signature = (!others.is_empty()).then(|| others.join("&"));
        let key = key.trim_end_matches('/').to_owned();
        Ok(Self { server: Server { signature, ..server(host) }, key, query: query.into() })
    }
}
