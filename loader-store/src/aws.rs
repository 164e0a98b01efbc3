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
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{self, TlsContext, TrustStore};
use aws_types::service_config::ServiceConfigKey;
use loader_base::process::env_var;
use loader_base::{Result, ensure, error};
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use tokio::sync::Mutex;

use super::StorageOptions;
use super::client::{check_endpoint, no_retries, unknown_option, wrong_settings};
use super::connector::Connector;
use super::failure::{Failure, redact};

/// Credentials are renewed this long before they expire.
const RENEW_AHEAD: Duration = Duration::from_secs(300);
/// The suffix of the names of S3 Express buckets.
const DIRECTORY_BUCKET: &str = "--x-s3";

fn given_endpoint(options: &StorageOptions) -> Option<String> {
    let mut given =
        options.for_bucket().filter(|(key, _)| matches!(key.parse(), Ok(Key::Endpoint | Key::S3Endpoint)));
    given.next().map(|(_, value)| value.to_owned())
}

/// Returns the endpoint that the options or the environment name. A profile's endpoint is found later.
pub fn named_endpoint(options: &StorageOptions) -> Option<String> {
    given_endpoint(options).or_else(|| env_var("AWS_ENDPOINT_URL_S3")).or_else(|| env_var("AWS_ENDPOINT_URL"))
}

/// Makes a client for a bucket. `region` is the region that the server has redirected us to, if any.
pub async fn bucket(
    name: &str,
    options: &StorageOptions,
    region: Option<String>,
    found_before: Arc<AtomicBool>,
) -> Result<AmazonS3> {
    let profile = profile(options).await;
    let mut connector = Connector::new(options);
    connector.ca_bundle =
        connector.ca_bundle.or_else(|| setting(&profile, "AWS_CA_BUNDLE", "ca_bundle").map(Into::into));

    let mut builder = configured(options)?;
    let has_style =
        options.for_bucket().any(|(key, _)| matches!(key.parse(), Ok(Key::VirtualHostedStyleRequest)));
    if !has_style && asks_for_virtual_hosts(&profile) {
        builder = builder.with_virtual_hosted_style_request(true);
    }
    let home = builder.get_config_value(&Key::Region).or_else(|| profile.region().map(Region::to_string));
    let home = header_text("region", home.as_deref().unwrap_or("us-east-1"))?;
    let endpoint = given_endpoint(options).or_else(|| setting(&profile, "AWS_ENDPOINT_URL", "endpoint_url"));
    builder = located(builder, name, region.as_ref().unwrap_or(&home), endpoint)?;
    if options.anonymous {
        builder = builder.with_skip_signature(true);
    } else if builder.get_config_value(&Key::AccessKeyId).is_none() {
        builder = builder.with_credentials(Arc::new(Credentials {
            profile: options.profile.clone(),
            region: Region::new(home),
            ca_bundle: connector.read_ca_bundle()?,
            found_before,
            held: Mutex::default(),
        }));
    }
    builder.with_retry(no_retries()).with_http_connector(connector).build().map_err(wrong_settings)
}

fn configured(options: &StorageOptions) -> Result<AmazonS3Builder> {
    // Objects are removed one at a time anyway, and not every store has DeleteObjects.
    let mut builder = AmazonS3Builder::new().with_config(Key::DisableBulkDelete, "true");
    if options.requester_pays.is_some() {
        builder = builder.with_request_payer(true);
    }
    for (key, value) in options.for_bucket() {
        let name = match key {
            "key" => "access_key_id",
            "secret" => "secret_access_key",
            "region_name" => "region",
            other => other,
        };
        let setting = name.parse().map_err(|_| unknown_option(key, "s3"))?;
        if matches!(setting, Key::AccessKeyId | Key::Token) {
            header_text(key, value)?;
        }
        builder = builder.with_config(setting, value);
    }
    let has = |key| builder.get_config_value(&key).is_some();
    ensure!(
        options.anonymous || has(Key::AccessKeyId) == has(Key::SecretAccessKey),
        Usage,
        "give both the storage options access_key_id and secret_access_key, or neither"
    );
    Ok(builder)
}

/// Trims a value and checks that a header can hold it, since object_store would panic otherwise.
fn header_text(what: &str, value: &str) -> Result<String> {
    let text = value.trim();
    ensure!(
        !text.contains(char::is_control),
        Usage,
        "the AWS {what} holds a line end or the like; remove that"
    );
    Ok(text.into())
}

/// Sets the bucket, region and endpoint. object_store knows neither China's domain nor the names of S3 Express buckets.
fn located(
    builder: AmazonS3Builder,
    bucket: &str,
    region: &str,
    endpoint: Option<String>,
) -> Result<AmazonS3Builder> {
    let builder = builder.with_bucket_name(bucket).with_region(region);
    let is_hosted = builder.get_config_value(&Key::VirtualHostedStyleRequest);
    let is_hosted = is_hosted.as_deref().and_then(loader_base::text::parse_switch) == Some(true);
    Ok(match endpoint {
        Some(endpoint) => {
            check_endpoint(&endpoint)?;
            let hosted = is_hosted.then(|| with_bucket_in_host(&endpoint, bucket)).flatten();
            let builder = builder.with_virtual_hosted_style_request(hosted.is_some());
            let endpoint = hosted.unwrap_or(endpoint);
            builder.with_config(Key::S3Endpoint, &endpoint).with_endpoint(endpoint)
        }
        None if bucket.ends_with(DIRECTORY_BUCKET) => builder.with_s3_express(true),
        None if region.starts_with("cn-") => {
            let subdomain = if is_hosted { format!("{bucket}.") } else { String::new() };
            builder.with_endpoint(format!("https://{subdomain}s3.{region}.amazonaws.com.cn"))
        }
        None => builder,
    })
}

/// Puts the bucket's name into the endpoint's host, as object_store expects for a virtual host. Returns `None` for an IP
/// address.
fn with_bucket_in_host(endpoint: &str, bucket: &str) -> Option<String> {
    let is_named = url::Url::parse(endpoint).ok()?.domain()?.starts_with(&format!("{bucket}."));
    Some(if is_named { endpoint.into() } else { endpoint.replacen("://", &format!("://{bucket}."), 1) })
}

/// Returns whether the profile has `addressing_style = virtual` among its nested settings for S3.
fn asks_for_virtual_hosts(profile: &SdkConfig) -> bool {
    let nested = setting(profile, "AWS_S3", "s3").unwrap_or_default();
    let mut pairs = nested.lines().filter_map(|line| line.split_once('='));
    pairs.any(|(key, value)| (key.trim(), value.trim()) == ("addressing_style", "virtual"))
}

/// Returns a setting for S3, from the variable or the profile's key, with or without the service's name.
fn setting(profile: &SdkConfig, variable: &str, key: &str) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id("S3").env(variable).profile(key).build().ok()?;
    profile
        .service_config()?
        .load_config(key)
        .map(|value| value.trim().to_owned())
        .filter(|value| !value.is_empty())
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
    ca_bundle: Option<Vec<u8>>,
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
    /// Configures the clients of the services that issue credentials. They are behind the same private authority as the
    /// store.
    fn provider_config(&self) -> Result<ProviderConfig, CredentialsError> {
        let config = ProviderConfig::without_region().with_region(Some(self.region.clone()));
        let Some(pem) = self.ca_bundle.clone() else { return Ok(config) };
        let context = TlsContext::builder().with_trust_store(TrustStore::empty().with_pem_certificate(pem));
        let context = context.build().map_err(CredentialsError::invalid_configuration)?;
        let client =
            aws_smithy_http_client::Builder::new().build_with_connector_fn(move |settings, parts| {
                let mut connector = aws_smithy_http_client::Connector::builder()
                    .tls_provider(tls::Provider::Rustls(tls::rustls_provider::CryptoMode::AwsLc))
                    .tls_context(context.clone())
                    .proxy_config(ProxyConfig::from_env());
                connector.set_connector_settings(settings.cloned());
                connector.set_sleep_impl(parts.and_then(|parts| parts.sleep_impl()));
                connector.build()
            });
        Ok(config.with_http_client(client))
    }

    /// Looks for credentials. The chain is made anew each time, so that it rereads files that another program has renewed.
    async fn find(&self) -> Result<Held, CredentialsError> {
        let config = self.provider_config()?;
        let found = match &self.profile {
            // A profile that the caller names wins over exported keys, as with `aws --profile`.
            Some(name) => {
                let provider =
                    ProfileFileCredentialsProvider::builder().configure(&config).profile_name(name).build();
                provider.provide_credentials().await?
            }
            None => {
                DefaultCredentialsChain::builder()
                    .configure(config)
                    .region(self.region.clone())
                    .build()
                    .await
                    .provide_credentials()
                    .await?
            }
        };
        let checked = |what, value| header_text(what, value).map_err(CredentialsError::invalid_configuration);
        let credential = Arc::new(AwsCredential {
            key_id: checked("key", found.access_key_id())?,
            secret_key: found.secret_access_key().trim().into(),
            token: found.session_token().map(|token| checked("token", token)).transpose()?,
        });
        Ok(Held { credential, expiry: found.expiry(), asked: Instant::now() })
    }

    fn failure(&self, cause: &CredentialsError) -> Failure {
        if self.found_before.load(Ordering::Relaxed) {
            return Failure::Transient("the AWS credentials have expired, and no new ones were found".into());
        }
        let why = match cause {
            CredentialsError::CredentialsNotLoaded(_) => String::new(),
            // Only the first cause is shown, because deeper ones quote files and the output of credential programs.
            _ => cause.source().map(|cause| format!(" ({})", first_line(cause))).unwrap_or_default(),
        };
        Failure::Fatal(error!(
            Denied,
            "no AWS credentials were found{why}; export keys, set AWS_PROFILE, run `aws login` or `aws sso login`, or for a \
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
            (Err(cause), _) => Err(self.failure(&cause).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use object_store::path::Path;
    use object_store::signer::Signer;

    use super::*;

    /// A signed URL shows where a request would go, and sends none.
    #[test]
    fn china_and_s3_express_have_their_own_hosts() {
        let cases = [
            ("data", "eu-west-3", "https://s3.eu-west-3.amazonaws.com/data/a"),
            ("data", "cn-north-1", "https://s3.cn-north-1.amazonaws.com.cn/data/a"),
            (
                "d--usw2-az1--x-s3",
                "us-west-2",
                "https://d--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com/a",
            ),
        ];
        for (bucket, region, expected) in cases {
            let keys = AmazonS3Builder::new().with_access_key_id("dummy").with_secret_access_key("dummy");
            let builder = located(keys, bucket, region, None).unwrap();
            let store =
                builder.with_http_connector(Connector::new(&StorageOptions::default())).build().unwrap();
            let sign = async { Ok(store.signed_url(http::Method::GET, &Path::from("a"), RENEW_AHEAD).await) };
            let url = crate::net::block_on(sign).unwrap().unwrap();
            assert_eq!(url.as_str().split('?').next(), Some(expected));
        }
    }
}
