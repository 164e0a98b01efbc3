//! Makes HTTP clients: their certificates, proxies and limits.

use std::error::Error as StdError;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use foldhash::HashMap;
use http::HeaderMap;
use loader_base::process::{PerProcess, env_var};
use loader_base::sync::Mutex;
use loader_base::{Error, Result, ensure, error};
use loader_format::{Digest, Digester};
use object_store::client::{HttpClient, HttpConnector};
use object_store::{ClientConfigKey as Key, ClientOptions};
use reqwest::{Certificate, ClientBuilder, NoProxy, Proxy};

use super::failure::Failure;
use super::options::{StorageOptions, flag};
use super::retry;
use super::transport::Transport;

/// How long a connection may stay silent. A limit on the whole request would cut off slow links.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const USER_AGENT: &str = concat!("shardline/", env!("CARGO_PKG_VERSION"));

/// HTTP clients, by the digest of their settings.
type Clients = HashMap<Digest, Weak<reqwest::Client>>;

/// Stores with the same settings share a client, or hundreds of datasets would each keep connections open.
static CLIENTS: LazyLock<PerProcess<Mutex<Clients>>> = LazyLock::new(PerProcess::default);

/// The settings of ours that each [`Transport`] gets.
#[derive(Clone, Debug)]
pub struct Connector {
    pub read_timeout: Duration,
    pub longest_pause: Duration,
    /// The authorities to trust, in place of the system's.
    pub ca_bundle: Option<PathBuf>,
    /// Headers that are added to each request, and are not signed.
    pub headers: HeaderMap,
}

impl Connector {
    pub fn new(options: &StorageOptions) -> Self {
        Self {
            read_timeout: options.read_timeout.unwrap_or(READ_TIMEOUT),
            longest_pause: options.retry_timeout.unwrap_or(retry::RETRY_TIMEOUT),
            ca_bundle: options.ca_bundle.clone(),
            headers: HeaderMap::new(),
        }
    }

    pub fn read_ca_bundle(&self) -> Result<Option<Vec<u8>>> {
        let Some(path) = &self.ca_bundle else { return Ok(None) };
        let pem = std::fs::read(path)
            .map_err(|cause| error!(Usage, "cannot read the CA bundle {}: {cause}", path.display()))?;
        ensure!(
            Certificate::from_pem_bundle(&pem).is_ok_and(|found| !found.is_empty()),
            Usage,
            "the CA bundle {} holds no certificate; give one in PEM format",
            path.display()
        );
        Ok(Some(pem))
    }

    pub fn transport(&self, options: &ClientOptions) -> Result<Transport> {
        let bundle = self.read_ca_bundle()?;
        // A client also reads these variables as it is made.
        let is_for_client =
            |name: &str| ["_PROXY", "SSL_CERT_", "_CA_BUNDLE"].iter().any(|part| name.contains(part));
        let variables =
            std::env::vars_os().filter(|(name, _)| is_for_client(&name.to_string_lossy().to_uppercase()));
        let settings = format!("{options:?} {:?}", variables.collect::<Vec<_>>());
        let key = Digester::default().bytes(settings).bytes(bundle.as_deref().unwrap_or_default()).finish();

        let clients = CLIENTS.get();
        let mut clients = clients.lock();
        clients.retain(|_, client| client.strong_count() > 0);
        let client = match clients.get(&key).and_then(Weak::upgrade) {
            Some(client) => client,
            None => Arc::new(new_client(options, bundle.as_deref())?),
        };
        clients.insert(key, Arc::downgrade(&client));
        Ok(Transport { client, settings: self.clone() })
    }
}

fn new_client(options: &ClientOptions, bundle: Option<&[u8]>) -> Result<reqwest::Client> {
    let certificates = |pem: &[u8]| Certificate::from_pem_bundle(pem).map_err(wrong_setting);
    let of_proxy = options.get_config_value(&Key::ProxyCaCertificate).unwrap_or_default();
    let mut trusted = certificates(of_proxy.as_bytes())?;
    trusted.extend(certificates(bundle.unwrap_or_default())?);
    if bundle.is_none() && !is_set(options, Key::NoSystemCertificates)? {
        // Other tools' variables only add to the system's authorities, since they were not set for us.
        let path = env_var("REQUESTS_CA_BUNDLE").or_else(|| env_var("CURL_CA_BUNDLE"));
        let pem = path.and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        trusted.extend(certificates(&pem).unwrap_or_default());
        // This fails on a machine with no authorities, which plain HTTP does not need.
        if let Ok(client) = client_builder(options)?.tls_certs_merge(trusted.clone()).build() {
            return Ok(client);
        }
    }
    client_builder(options)?.tls_certs_only(trusted).build().map_err(wrong_setting)
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.transport(options).map_err(Failure::Fatal)?))
    }
}

/// Returns a general error, since the libraries' own messages may quote a proxy's password.
fn wrong_setting(_: impl StdError) -> Error {
    error!(
        Usage,
        "a storage option for the HTTP client has a wrong value; check proxies, times and certificates"
    )
}

fn is_set(options: &ClientOptions, key: Key) -> Result<bool> {
    options.get_config_value(&key).map_or(Ok(false), |value| flag(key.as_ref(), &value))
}

/// Applies the options of object_store's client.
fn client_builder(options: &ClientOptions) -> Result<ClientBuilder> {
    let text = |key| options.get_config_value(&key);
    let time = |key| text(key).map(|it| humantime::parse_duration(&it)).transpose().map_err(wrong_setting);
    let count = |key| text(key).map(|it| it.parse::<u32>()).transpose().map_err(wrong_setting);
    let mut builder = ClientBuilder::new()
        .user_agent(text(Key::UserAgent).unwrap_or_else(|| USER_AGENT.into()))
        .redirect(reqwest::redirect::Policy::none())
        .tls_danger_accept_invalid_certs(is_set(options, Key::AllowInvalidCertificates)?)
        .http2_keep_alive_interval(time(Key::Http2KeepAliveInterval)?)
        .http2_keep_alive_while_idle(is_set(options, Key::Http2KeepAliveWhileIdle)?)
        .http2_max_frame_size(count(Key::Http2MaxFrameSize)?);
    if let Some(url) = text(Key::ProxyUrl) {
        let excluded = text(Key::ProxyExcludes).and_then(|hosts| NoProxy::from_string(&hosts));
        builder = builder.proxy(Proxy::all(url).map_err(wrong_setting)?.no_proxy(excluded));
    }
    if let Some(limit) = time(Key::ConnectTimeout)? {
        builder = builder.connect_timeout(limit);
    }
    if let Some(limit) = time(Key::PoolIdleTimeout)? {
        builder = builder.pool_idle_timeout(limit);
    }
    if let Some(limit) = time(Key::Http2KeepAliveTimeout)? {
        builder = builder.http2_keep_alive_timeout(limit);
    }
    if let Some(most) = count(Key::PoolMaxIdlePerHost)? {
        builder = builder.pool_max_idle_per_host(most as usize);
    }
    if is_set(options, Key::RandomizeAddresses)? {
        builder = builder.dns_resolver(ShuffledAddresses);
    }
    if is_set(options, Key::Http2Only)? {
        builder = builder.http2_prior_knowledge();
    } else if is_set(options, Key::Http1Only)? {
        builder = builder.http1_only();
    }
    Ok(builder)
}

/// Spreads connections over all of a store's addresses.
struct ShuffledAddresses;

impl reqwest::dns::Resolve for ShuffledAddresses {
    fn resolve(&self, name: reqwest::dns::Name) -> reqwest::dns::Resolving {
        Box::pin(async move {
            let mut addresses: Vec<SocketAddr> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            fastrand::shuffle(&mut addresses);
            Ok(Box::new(addresses.into_iter()) as reqwest::dns::Addrs)
        })
    }
}
