//! Single requests to one bucket or web server. Retrying is left to `retry`.

use bytes::Bytes;
use futures_util::stream::BoxStream;
use loader_base::{Error, Kind, Result, ensure, error};
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ObjectStore, RetryConfig};

use super::address::Scheme;
use super::failure::{Failure, redact};
use super::session::Store;
use super::web::Web;
use super::{aws, azure, gcs};

pub trait Bucket: ObjectStore + MultipartStore + PaginatedListStore {}
impl<T: ObjectStore + MultipartStore + PaginatedListStore> Bucket for T {}

pub enum Client {
    Bucket(Box<dyn Bucket>),
    /// object_store's HTTP store wants WebDAV, lengths and ranges, so web servers get a client of ours.
    Web(Box<Web>),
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
    let particular = match scheme {
        "s3" => "profile, endpoint, region, access_key_id, secret_access_key, session_token, requester_pays",
        "az" => "account_name, account_key, sas_token, connection_string, query",
        "gs" => "service_account, requester_pays",
        _ => "token, authorization, query",
    };
    error!(
        Usage,
        "{key:?} is not a storage option for {scheme}://; the usual ones are {particular}, anonymous, ca_bundle, \
         retry_timeout and read_timeout"
    )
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

pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// Converts the error of an object_store builder.
pub fn wrong_settings(cause: object_store::Error) -> Error {
    let shown = redact(&cause.to_string());
    match Failure::from(cause) {
        Failure::Fatal(ours) if ours.kind() == Kind::Usage => ours,
        _ => error!(Usage, "the storage settings are wrong: {shown}"),
    }
}

impl Client {
    /// Makes a client. `region` is the region that the server has redirected us to, if any.
    pub async fn new(store: &Store, region: Option<String>) -> Result<Self> {
        let Store { server, options, .. } = store;
        if let Some(origin) = &store.origin {
            return Ok(Self::Web(Box::new(Web::new(origin, options, store.redirects.clone())?)));
        }
        Ok(Self::Bucket(match server.scheme {
            Scheme::Gs => Box::new(gcs::bucket(&server.host, options)?),
            Scheme::Az => Box::new(azure::container(server, options)?),
            _ => Box::new(aws::bucket(&server.host, options, region, store.had_credentials.clone()).await?),
        }))
    }

    pub fn bucket(&self) -> Result<&dyn Bucket> {
        match self {
            Self::Bucket(bucket) => Ok(&**bucket),
            Self::Web(_) => Err(error!(
                Usage,
                "a web server can only be read, by the names of its files; write to a folder or a bucket"
            )),
        }
    }
}
