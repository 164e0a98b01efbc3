//! Azure Blob Storage, with the account and credentials found as the Azure CLI finds them.

use std::path::PathBuf;

use loader_base::process::env_var;
use loader_base::{Result, ensure, error};
use object_store::azure::{AzureConfigKey as Key, MicrosoftAzure, MicrosoftAzureBuilder};

use super::StorageOptions;
use super::address::Server;
use super::client::{check_endpoint, no_retries, unknown_option, wrong_settings};
use super::connector::Connector;

/// An account's host is `NAME.blob.SUFFIX`, or `NAME.dfs.SUFFIX` for Data Lake, in one of these clouds.
const SUFFIXES: [&str; 3] = ["core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net"];

type Settings = Vec<(Key, String)>;

/// Returns the name and the suffix in an account's host.
pub fn account_of(host: &str) -> Option<(&str, &str)> {
    let (name, rest) = host.split_once('.')?;
    let suffix = rest.strip_prefix("blob.").or_else(|| rest.strip_prefix("dfs."))?;
    let is_name = !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric());
    (is_name && SUFFIXES.contains(&suffix)).then_some((name, suffix))
}

pub fn container(server: &Server, options: &StorageOptions) -> Result<MicrosoftAzure> {
    let (container, host) = server.host.split_once('@').unwrap_or((&server.host, ""));
    let account = account_of(host);
    let mut given = Settings::new();
    if let Some((name, _)) = account {
        given.push((Key::AccountName, name.into()));
    }
    for (key, value) in options.for_bucket() {
        match key {
            "connection_string" => given.extend(connection_string(value)?),
            _ => given.push((key.parse().map_err(|_| unknown_option(key, "az"))?, value.into())),
        }
    }
    let signature = server.signature.as_ref().or(options.query.as_ref());
    given.extend(signature.map(|signature| (Key::SasKey, signature.clone())));

    let mut builder = MicrosoftAzureBuilder::from_env().with_container_name(container);
    for (key, value) in exported_settings(&given)?.into_iter().chain(given.iter().cloned()) {
        builder = builder.with_config(key, value);
    }
    // The caller's signature comes before a key from the environment, which object_store would prefer.
    if signature.is_some()
        || (value(&given, Key::SasKey).is_some() && value(&given, Key::AccessKey).is_none())
    {
        builder = builder.with_config(Key::CredentialType, "sas_token");
    }
    if let Some((name, suffix)) = account {
        let named = builder.get_config_value(&Key::AccountName).unwrap_or_default();
        ensure!(named == name, Usage, "the URL names the account {name}, and the storage options {named}");
        if builder.get_config_value(&Key::Endpoint).is_none() {
            builder = builder.with_endpoint(format!("https://{name}.blob.{suffix}"));
        }
    }
    builder.get_config_value(&Key::Endpoint).iter().try_for_each(|endpoint| check_endpoint(endpoint))?;
    if options.anonymous {
        builder = builder.with_skip_signature(true);
    }
    builder
        .with_retry(no_retries())
        .with_http_connector(Connector::new(options))
        .build()
        .map_err(wrong_settings)
}

fn value(settings: &Settings, key: Key) -> Option<&String> {
    settings.iter().rfind(|(other, _)| *other == key).map(|(_, value)| value)
}

/// Returns the settings that the Azure CLI reads and object_store does not, unless they are for another account than the
/// given one.
fn exported_settings(given: &Settings) -> Result<Settings> {
    let mut settings = match env_var("AZURE_STORAGE_CONNECTION_STRING") {
        Some(text) => connection_string(&text)?,
        None => [(Key::AccountName, "AZURE_STORAGE_ACCOUNT"), (Key::AccessKey, "AZURE_STORAGE_KEY")]
            .into_iter()
            .filter_map(|(key, variable)| Some((key, env_var(variable)?)))
            .collect(),
    };
    let wanted = value(given, Key::AccountName).cloned().or_else(|| env_var("AZURE_STORAGE_ACCOUNT_NAME"));
    let is_for_other = match value(&settings, Key::AccountName) {
        Some(own) => wanted.is_some_and(|wanted| wanted != *own),
        None => wanted.is_some() && value(&settings, Key::UseEmulator).is_some(),
    };
    if is_for_other {
        settings.clear();
    }
    // object_store tries the CLI after all other credentials but a managed identity, which a client id asks for.
    let has_chosen = env_var("AZURE_USE_AZURE_CLI").or_else(|| env_var("AZURE_CLIENT_ID")).is_some();
    if !has_chosen && value(given, Key::ClientId).is_none() && is_logged_in() {
        settings.push((Key::UseAzureCli, "true".into()));
    }
    Ok(settings)
}

/// Returns whether `az login` has been run, and `az` is here to be asked for a token.
fn is_logged_in() -> bool {
    let folder =
        env_var("AZURE_CONFIG_DIR").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".azure")));
    let profile = folder.and_then(|folder| std::fs::read_to_string(folder.join("azureProfile.json")).ok());
    let profile: serde_json::Value =
        serde_json::from_str(profile.unwrap_or_default().trim_start_matches('\u{feff}')).unwrap_or_default();
    let path = std::env::var_os("PATH").unwrap_or_default();
    profile["subscriptions"][0].is_object()
        && std::env::split_paths(&path).any(|folder| folder.join("az").is_file())
}

/// Reads `Name=value;Name=value`, whose names may be in any case.
pub fn connection_string(text: &str) -> Result<Settings> {
    let field = |name: &str| {
        let mut fields = text.split(';').filter_map(|field| field.trim().split_once('='));
        fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_owned())
    };
    if let Some(value) = field("UseDevelopmentStorage") {
        return Ok(vec![(Key::UseEmulator, value)]);
    }
    let of_endpoint =
        || Some(url::Url::parse(&field("BlobEndpoint")?).ok()?.host_str()?.split('.').next()?.to_owned());
    let account = field("AccountName").or_else(of_endpoint).ok_or_else(|| {
        error!(
            Usage,
            "the Azure connection string has no AccountName or BlobEndpoint; copy all of it, in quotes"
        )
    })?;
    let of_suffix = || {
        let protocol = field("DefaultEndpointsProtocol").unwrap_or_else(|| "https".into());
        Some(format!("{protocol}://{account}.blob.{}", field("EndpointSuffix")?))
    };
    let optional = [
        (Key::Endpoint, field("BlobEndpoint").or_else(of_suffix)),
        (Key::AccessKey, field("AccountKey")),
        (Key::SasKey, field("SharedAccessSignature")),
    ];
    let present = optional.into_iter().filter_map(|(key, value)| Some((key, value?)));
    Ok(present.chain([(Key::AccountName, account)]).collect())
}
