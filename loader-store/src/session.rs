//! One bucket or server, its client, and the loop that every request goes through.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use loader_base::Result;
use loader_base::process::PerProcess;
use loader_base::stats::Traffic;
use loader_base::sync::Mutex;

use super::StorageOptions;
use super::address::Server;
use super::client::{Client, History};
use super::failure::Failure;
use super::hedge::Hedger;
use super::retry::{self, Next, Retries};

/// One outage fails hundreds of requests, but needs a warning only this often.
const WARN_EVERY: Duration = Duration::from_secs(30);

pub struct Store {
    pub server: Server,
    pub options: StorageOptions,
    /// Where requests go, for a web server or the Hub.
    pub origin: Option<url::Url>,
    history: History,
    session: PerProcess<Session>,
}

/// A child must not speak on its parent's connections.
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
        let origin = server.origin()?;
        Ok(Self { server, options, origin, history: History::default(), session: PerProcess::default() })
    }

    async fn client(&self, session: &Session) -> Result<Arc<Client>> {
        let mut client = session.client.lock().await;
        if let Some(client) = &*client {
            return Ok(client.clone());
        }
        let region = session.region.lock().clone();
        let made = Box::pin(Client::new(self, region, &self.history));
        Ok(client.insert(Arc::new(made.await?)).clone())
    }

    fn patience(&self) -> Duration {
        let usual = match self.history.has_answered.load(Ordering::Relaxed) {
            true => retry::RETRY_TIMEOUT,
            false => retry::FIRST_CONTACT_TIMEOUT,
        };
        self.options.retry_timeout.unwrap_or(usual)
    }

    /// Repeats `attempt` until it succeeds, fails for good, or has failed for too long.
    pub async fn retried<T, F>(
        &self,
        object: &(impl Display + Sync),
        traffic: Option<&Traffic>,
        attempt: impl Fn(Arc<Client>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let session = self.session.get();
        let mut retries = Retries::default();
        loop {
            let client = self.client(&session).await?;
            let outcome = retries.timed(Box::pin(attempt(client.clone()))).await;
            if matches!(outcome, Ok(_) | Err(Failure::Throttled { .. })) {
                self.history.has_answered.store(true, Ordering::Relaxed);
            }
            let failure = match outcome {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let patience = self.patience();
            let next = retries.judge(failure, patience)?;
            traffic.inspect(|traffic| traffic.retried());
            match next {
                Next::Repeat => {}
                Next::Wait { symptom } => {
                    if retries.failing_for() > retry::WARN_AFTER && session.may_warn() {
                        log::warn!("{object} {symptom}; trying again for up to {} s", patience.as_secs_f64());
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

    /// As [`retried`](Self::retried), with a second request for a straggler.
    pub(crate) async fn hedged<T, F>(
        &self,
        object: &(impl Display + Sync),
        bytes: u64,
        traffic: Option<&Traffic>,
        attempt: impl Fn(Arc<Client>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (session, attempt) = (&self.session.get(), &attempt);
        self.retried(object, traffic, |client| {
            session.hedger.run(bytes, move |second| {
                traffic.filter(|_| second).inspect(|traffic| traffic.retried());
                attempt(client.clone())
            })
        })
        .await
    }
}
