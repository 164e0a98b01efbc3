//! S3 credentials, region and endpoint, found as the AWS CLI finds them.
//!
//! object_store reads neither profiles nor SSO, and ignores `AWS_EC2_METADATA_DISABLED`. So it is
//! always handed credentials from aws-config, or told not to sign.

use std::error::Error as StdError;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::{Region, SdkConfig};
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use tokio::sync::Mutex;

use super::StorageOptions;
use super::failure::{Failure, redact};
use crate::process::exported;
use crate::{Result, error};

/// Credentials are renewed this long before they expire.
const RENEW_AHEAD: Duration = Duration::from_secs(300);

/// The endpoint that options or the environment name. A profile's is found later.
pub fn named_endpoint(options: &StorageOptions) -> Option<String> {
    let given =
        options.others.iter().find(|(key, _)| matches!(key.parse(), Ok(Key::Endpoint | Key::S3Endpoint)));
    given
        .map(|(_, value)| value.clone())
        .or_else(|| exported("AWS_ENDPOINT_URL_S3"))
        .or_else(|| exported("AWS_ENDPOINT_URL"))
}

/// A builder for `bucket`. `region` is the one that the server has named, if it has.
pub async fn builder(
    bucket: &str,
    options: &StorageOptions,
    region: Option<String>,
    found_before: Arc<AtomicBool>,
) -> Result<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::new();
    for (key, value) in &options.others {
        let name = match key.as_str() {
            "key" => "access_key_id",
            "secret" => "secret_access_key",
            "region_name" => "region",
            other => other,
        };
        builder =
            builder.with_config(name.parse().map_err(|_| super::client::unknown_option(key, "s3"))?, value);
    }
    let profile = profile(options).await;
    let configured =
        builder.get_config_value(&Key::Region).or_else(|| profile.region().map(Region::to_string));
    let home = configured.unwrap_or_else(|| "us-east-1".into());
    builder = builder.with_bucket_name(bucket).with_region(region.unwrap_or_else(|| home.clone()));
    if let Some(endpoint) = named_endpoint(options).or_else(|| profile.endpoint_url().map(str::to_owned)) {
        super::client::check_endpoint(&endpoint)?;
        builder = builder.with_endpoint(endpoint);
    }
    Ok(if options.anonymous {
        builder.with_skip_signature(true)
    } else if builder.get_config_value(&Key::AccessKeyId).is_some() {
        builder
    } else {
        let (profile, region) = (options.profile.clone(), Region::new(home));
        builder.with_credentials(Arc::new(Credentials {
            profile,
            region,
            found_before,
            held: Mutex::default(),
        }))
    })
}

/// Settings from the environment and the profile. Nothing here asks the network.
async fn profile(options: &StorageOptions) -> SdkConfig {
    let (mut loader, mut file) =
        (aws_config::from_env().no_credentials(), ProfileFileRegionProvider::builder());
    if let Some(name) = &options.profile {
        (loader, file) = (loader.profile_name(name), file.profile_name(name));
    }
    loader
        .region(
            RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new()).or_else(file.build()),
        )
        .load()
        .await
}

struct Credentials {
    profile: Option<String>,
    region: Region,
    /// Once credentials have been found, failing to find them again is an outage, not a mistake.
    found_before: Arc<AtomicBool>,
    held: Mutex<Option<Held>>,
}

struct Held {
    credential: Arc<AwsCredential>,
    expiry: Option<SystemTime>,
    asked: Instant,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Credentials")
    }
}

impl Credentials {
    /// The chain is made anew each time, so that it rereads files that another program has renewed.
    async fn find(&self) -> Result<Held, CredentialsError> {
        let found = match &self.profile {
            // A profile that the caller names wins over exported keys, as with `aws --profile`.
            Some(name) => {
                let config = ProviderConfig::without_region().with_region(Some(self.region.clone()));
                let provider =
                    ProfileFileCredentialsProvider::builder().configure(&config).profile_name(name).build();
                provider.provide_credentials().await?
            }
            None => {
                DefaultCredentialsChain::builder()
                    .region(self.region.clone())
                    .build()
                    .await
                    .provide_credentials()
                    .await?
            }
        };
        let credential = Arc::new(AwsCredential {
            key_id: found.access_key_id().into(),
            secret_key: found.secret_access_key().into(),
            token: found.session_token().map(Into::into),
        });
        Ok(Held { credential, expiry: found.expiry(), asked: Instant::now() })
    }

    fn failure(&self, cause: &CredentialsError) -> Failure {
        if self.found_before.load(Ordering::Relaxed) {
            return Failure::Transient("the AWS credentials have expired, and no new ones were found".into());
        }
        let why = match cause {
            CredentialsError::CredentialsNotLoaded(_) => String::new(),
            // Only the first cause: deeper ones quote files and the output of credential programs.
            _ => cause.source().map(|cause| format!(" ({})", first_line(cause))).unwrap_or_default(),
        };
        Failure::Fatal(error!(
            Denied,
            "no AWS credentials were found{why}; export keys, set AWS_PROFILE, run `aws sso login`, or for a \
             public bucket set the storage option anonymous=true"
        ))
    }
}

fn first_line(cause: &dyn StdError) -> String {
    redact(cause.to_string().split(['\n', ':']).next().unwrap_or_default())
}

#[async_trait::async_trait]
impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut held = self.held.lock().await;
        let lasts = |held: &Held, time| held.expiry.is_none_or(|expiry| SystemTime::now() + time < expiry);
        // Some providers keep handing out the same short-lived keys: ask them only now and then.
        let good = |held: &&Held| {
            lasts(held, RENEW_AHEAD) || (held.asked.elapsed().as_secs() < 10 && lasts(held, Duration::ZERO))
        };
        if let Some(held) = held.as_ref().filter(good) {
            return Ok(held.credential.clone());
        }
        match (self.find().await, held.as_mut()) {
            (Ok(found), _) => {
                self.found_before.store(true, Ordering::Relaxed);
                Ok(held.insert(found).credential.clone())
            }
            (Err(_), Some(old)) if lasts(old, Duration::ZERO) => {
                old.asked = Instant::now();
                Ok(old.credential.clone())
            }
            (Err(cause), _) => {
                Err(object_store::Error::Generic { store: "S3", source: Box::new(self.failure(&cause)) })
            }
        }
    }
}
