//! Google Cloud Storage, with credentials found as Google's libraries find them.

use std::path::PathBuf;
use std::sync::Arc;

use google_cloud_auth::credentials::{
    AccessTokenCredentials, external_account, external_account_authorized_user, impersonated,
};
use http::{HeaderValue, header};
use loader_base::process::env_var;
use loader_base::{Result, error};
use object_store::CredentialProvider;
use object_store::gcp::{
    GcpCredential, GoogleCloudStorage, GoogleCloudStorageBuilder, GoogleConfigKey as Key,
};

use super::StorageOptions;
use super::client::{no_retries, unknown_option, wrong_settings};
use super::connector::Connector;
use super::failure::Failure;
use super::options::flag;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

pub fn emulator() -> Option<String> {
    let host = env_var("STORAGE_EMULATOR_HOST")?;
    Some(if host.contains("://") { host } else { format!("http://{host}") })
}

pub fn bucket(name: &str, options: &StorageOptions) -> Result<GoogleCloudStorage> {
    let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(name);
    for (key, value) in options.for_bucket() {
        builder = builder.with_config(key.parse().map_err(|_| unknown_option(key, "gs"))?, value);
    }
    let emulator = emulator().filter(|_| builder.get_config_value(&Key::BaseUrl).is_none());
    if let Some(url) = &emulator {
        builder = builder.with_config(Key::BaseUrl, url.trim_end_matches('/'));
    }
    let is_given = |key| builder.get_config_value(key).is_some();
    if options.anonymous || emulator.is_some() {
        // With a token, which is never sent, the builder reads no file of credentials.
        builder = builder.with_skip_signature(true).with_config(Key::BearerToken, "unused");
    } else if ![Key::BearerToken, Key::ServiceAccount, Key::ServiceAccountKey].iter().any(is_given)
        && let Some(federated) = federated(builder.get_config_value(&Key::ApplicationCredentials))?
    {
        builder = builder.with_credentials(Arc::new(federated));
    }

    let mut connector = Connector::new(options);
    // Otherwise Google inflates an object that was stored gzipped, and gives neither its length nor ranges.
    connector.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    if let Some(payer) = &options.requester_pays {
        connector.headers.insert("x-goog-user-project", billed_project(payer)?);
    }
    builder.with_retry(no_retries()).with_http_connector(connector).build().map_err(wrong_settings)
}

fn billed_project(payer: &str) -> Result<HeaderValue> {
    let project = match flag("requester_pays", payer) {
        Ok(_) => env_var("GOOGLE_CLOUD_PROJECT"),
        Err(_) => Some(payer.to_owned()),
    };
    project.and_then(|project| project.try_into().ok()).ok_or_else(|| {
        error!(Usage, "Google needs a project to bill; set the storage option requester_pays to its id")
    })
}

/// Returns the default credentials, if they are of a type that object_store lacks.
fn federated(named: Option<String>) -> Result<Option<Federated>> {
    let of_gcloud =
        || Some(std::env::home_dir()?.join(".config/gcloud/application_default_credentials.json"));
    let Some(path) = named.map(PathBuf::from).or_else(of_gcloud) else { return Ok(None) };
    // object_store reports a file that is missing or damaged.
    let file = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let file: serde_json::Value = file.unwrap_or_default();
    let built = match file["type"].as_str() {
        Some("external_account") => {
            external_account::Builder::new(file).with_scopes([SCOPE]).build_access_token_credentials()
        }
        Some("external_account_authorized_user") => {
            external_account_authorized_user::Builder::new(file).build_access_token_credentials()
        }
        Some("impersonated_service_account") => {
            impersonated::Builder::new(file).with_scopes([SCOPE]).build_access_token_credentials()
        }
        _ => return Ok(None),
    };
    let incomplete =
        |_| error!(Usage, "the Google credentials in {} are incomplete; make them again", path.display());
    Ok(Some(Federated(built.map_err(incomplete)?)))
}

#[derive(Debug)]
struct Federated(AccessTokenCredentials);

#[async_trait::async_trait]
impl CredentialProvider for Federated {
    type Credential = GcpCredential;

    /// Returns the token, which the library keeps and renews. Its errors quote responses, so they are not shown.
    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        match self.0.access_token().await {
            Ok(found) => Ok(Arc::new(GcpCredential { bearer: found.token })),
            Err(cause) if cause.is_transient() => {
                Err(Failure::Transient("Google's token service gave no token".into()).into())
            }
            Err(_) => Err(Failure::Fatal(error!(
                Denied,
                "the Google credentials were not exchanged for a token; check them with `gcloud auth \
                 application-default print-access-token`, or for a public bucket set the storage option anonymous=true"
            ))
            .into()),
        }
    }
}
