//! One bucket or server, its client, and the loop that every request goes through.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use loader_base::Result;
use loader_base::process::PerProcess;
use loader_base::stats::Traffic;
use loader_base::sync::Mutex;

use super::address::{Scheme, Server, web_url};
use super::client::Client;
use super::failure::Failure;
use super::hedge::Hedger;
use super::remote::Remote;
use super::retry::{self, Next, Retries};
use super::{StorageOptions, hub};

/// One outage fails hundreds of requests, but needs a warning only this often.
const WARN_EVERY: Duration = Duration::from_secs(30);

pub struct Store {
    pub server: Server,
    pub options: StorageOptions,
    /// Where requests go, for a web server or the Hub.
    pub origin: Option<url::Url>,
    /// Whether the server has ever answered. Like the other flags here, it outlasts a client and a fork.
    has_answered: AtomicBool,
    pub had_credentials: Arc<AtomicBool>,
    pub redirects: Arc<AtomicBool>,
    session: PerProcess<Session>,
}

/// The state of a store that belongs to one process. A forked child must not use its parent's connections.
#[derive(Default)]
struct Session {
    client: tokio::sync::Mutex<Option<Arc<Client>>>,
    region: Mutex<Option<String>>,
    warned: Mutex<Option<Instant>>,
    hedger: Hedger,
}

impl Session {
    fn may_warn(&self) -> bool {
        let mut warned = self.warned.lock();
        let due = warned.is_none_or(|at| at.elapsed() > WARN_EVERY);
        if due {
            *warned = Some(Instant::now());
        }
        due
    }
}

impl Store {
    pub fn new(server: Server, options: StorageOptions) -> Result<Self> {
        let origin = match server.scheme {
            Scheme::Hub => Some(hub::endpoint()?),
            Scheme::Http | Scheme::Https => {
                Some(web_url(&format!("{}://{}", server.scheme.name(), server.host))?)
            }
            Scheme::S3 | Scheme::Gs | Scheme::Az => None,
        };
        Ok(Self {
            server,
            options,
            origin,
            has_answered: AtomicBool::default(),
            had_credentials: Arc::default(),
            redirects: Arc::default(),
            session: PerProcess::default(),
        })
    }

    async fn client(&self, session: &Session) -> Result<Arc<Client>> {
        let mut client = session.client.lock().await;
        if let Some(client) = &*client {
            return Ok(client.clone());
        }
        let region = session.region.lock().clone();
        let made = Box::pin(Client::new(self, region));
        Ok(client.insert(Arc::new(made.await?)).clone())
    }

    fn patience(&self) -> Duration {
        let usual = match self.has_answered.load(Ordering::Relaxed) {
            true => retry::RETRY_TIMEOUT,
            false => retry::FIRST_CONTACT_TIMEOUT,
        };
        self.options.retry_timeout.unwrap_or(usual)
    }
}

impl Remote {
    /// Repeats `attempt` until it succeeds, fails for good, or has failed for too long.
    pub(super) async fn retried<T, F>(
        &self,
        traffic: Option<&Traffic>,
        attempt: impl Fn(Arc<Client>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let session = self.store.session.get();
        let mut retries = Retries::default();
        loop {
            let client = self.store.client(&session).await?;
            let outcome = retries.timed(Box::pin(attempt(client.clone()))).await;
            if matches!(outcome, Ok(_) | Err(Failure::Throttled { .. })) {
                self.store.has_answered.store(true, Ordering::Relaxed);
            }
            let failure = match outcome {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let patience = self.store.patience();
            let next = retries.judge(failure, patience)?;
            traffic.inspect(|traffic| traffic.retried());
            match next {
                Next::Repeat => {}
                Next::Wait { symptom } => {
                    if retries.failing_for() > retry::WARN_AFTER && session.may_warn() {
                        log::warn!("{self} {symptom}; trying again for up to {} s", patience.as_secs_f64());
                    }
                    retries.back_off(patience).await;
                }
                Next::Renew { region } => {
                    if region.is_some() {
                        *session.region.lock() = region;
                    }
                    // Another request may have renewed it already.
                    session.client.lock().await.take_if(|present| Arc::ptr_eq(present, &client));
                    retries.back_off(patience).await;
                }
            }
        }
    }

    /// Retries like [`retried`](Self::retried), and also sends a second request for a straggler.
    pub(crate) async fn hedged<T, F>(
        &self,
        bytes: u64,
        traffic: Option<&Traffic>,
        attempt: impl Fn(Arc<Client>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (session, attempt) = (&self.store.session.get(), &attempt);
        self.retried(traffic, |client| {
            session.hedger.run(bytes, move |second| {
                traffic.filter(|_| second).inspect(|traffic| traffic.retried());
                attempt(client.clone())
            })
        })
        .await
    }
}
