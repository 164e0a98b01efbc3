//! `storage_options`: the few that are ours, and the rest for the store's own client.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use loader_base::{Result, error};

/// Settings for object stores and web servers. It has no `Debug`, since it holds secrets.
#[derive(Clone, Default)]
pub struct StorageOptions {
    pub(super) anonymous: bool,
    pub(super) profile: Option<String>,
    pub(super) retry_timeout: Option<Duration>,
    pub(super) read_timeout: Option<Duration>,
    pub(super) ca_bundle: Option<PathBuf>,
    /// `true`, or the project that Google is to bill.
    pub(super) requester_pays: Option<String>,
    /// The query for URLs that have none of their own, without its `?`.
    pub(super) query: Option<String>,
    pub(super) others: BTreeMap<String, String>,
}

impl StorageOptions {
    pub fn new(pairs: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let mut options = Self::default();
        if let Some(value) = loader_base::process::env_var("SHARDLINE_RETRY_TIMEOUT") {
            options.retry_timeout = Some(seconds("SHARDLINE_RETRY_TIMEOUT", &value)?);
        }
        for (key, value) in pairs {
            // A key that was read from a file ends with a newline.
            let value = value.trim().to_owned();
            match key.to_ascii_lowercase().as_str() {
                "anonymous" | "anon" | "skip_signature" | "aws_skip_signature" => {
                    options.anonymous = flag(&key, &value)?
                }
                "profile" => options.profile = Some(value),
                "ca_bundle" => options.ca_bundle = Some(value.into()),
                "requester_pays" if flag(&key, &value) == Ok(false) => {}
                "requester_pays" => options.requester_pays = Some(value),
                "query" => options.query = Some(value.trim_start_matches('?').to_owned()),
                "retry_timeout" => options.retry_timeout = Some(seconds(&key, &value)?),
                "read_timeout" => options.read_timeout = Some(seconds(&key, &value)?),
                "timeout" | "aws_timeout" | "azure_timeout" | "google_timeout" => {
                    return Err(error!(
                        Usage,
                        "the storage option {key} would cut off a slow request that is making progress; give \
                         read_timeout or retry_timeout, in seconds"
                    ));
                }
                other => drop(options.others.insert(other.to_owned(), value)),
            }
        }
        Ok(options)
    }

    /// Returns the options for a bucket's client. The Hub's token is not among them, though S3 and Azure know the name.
    pub(super) fn for_bucket(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.others.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        pairs.filter(|&(key, value)| key != "token" || !super::hub::may_be_token(value))
    }

    /// Returns only the options that hold no secret and name no server.
    pub(super) fn for_stranger(&self) -> Self {
        let Self { retry_timeout, read_timeout, ca_bundle, .. } = self.clone();
        Self { retry_timeout, read_timeout, ca_bundle, ..Self::default() }
    }
}

pub(super) fn flag(key: &str, value: &str) -> Result<bool> {
    loader_base::text::parse_switch(value)
        .ok_or_else(|| error!(Usage, "the storage option {key} must be true or false"))
}

fn seconds(key: &str, value: &str) -> Result<Duration> {
    let seconds = value.trim().parse::<f64>().ok().filter(|seconds| *seconds > 0.0);
    let seconds = seconds.ok_or_else(|| error!(Usage, "{key} must be a number of seconds above 0"))?;
    Ok(Duration::from_secs_f64(seconds.min(1e9)))
}
