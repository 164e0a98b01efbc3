//! The one policy for failed requests: reads, pages of listings and parts of uploads all follow it.

use std::pin::pin;
use std::time::{Duration, Instant};

use loader_base::{Result, ensure, error};

use super::failure::{Failure, replaced};

/// How long an outage is waited out.
pub const RETRY_TIMEOUT: Duration = Duration::from_secs(600);
/// How long to wait for a store that has never answered, which usually means a wrong address.
pub const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(15);
/// A wait is worth a warning after this long.
pub const WARN_AFTER: Duration = Duration::from_secs(3);
/// Failing time is counted in steps of this length. A step that takes far longer means that the process was
/// suspended, which is not the store's fault.
const TICK: Duration = Duration::from_millis(250);
const MAX_RENEWALS: u32 = 3;
/// Replicas may give the same bytes different ETags. This many tries are enough to reach the first replica again.
const MAX_OTHER_VERSIONS: u32 = 40;

/// What to do about a failure that may pass.
pub enum Next {
    Repeat,
    Wait {
        /// The text that follows the object's name in a warning.
        symptom: String,
    },
    /// Make a new client, for this region if there is one.
    Renew {
        region: Option<String>,
    },
}

/// The failures of one request so far.
#[derive(Default)]
pub struct Retries {
    failures: u32,
    renewals: u32,
    other_versions: u32,
    /// The time since the first failure, not counting any time for which the process was suspended.
    failing_for: Duration,
}

impl Retries {
    pub fn failing_for(&self) -> Duration {
        self.failing_for
    }

    /// Runs `work`, whose time counts if there has been a failure.
    pub async fn timed<T>(&mut self, work: impl Future<Output = T>) -> T {
        if self.failures == 0 {
            return work.await;
        }
        let mut work = pin!(work);
        loop {
            let start = Instant::now();
            let outcome = tokio::time::timeout(TICK, &mut work).await;
            self.failing_for += start.elapsed().min(2 * TICK);
            if let Ok(value) = outcome {
                return value;
            }
        }
    }

    /// Sleeps before the next attempt. The pause is jittered, so that ranks do not all return at once.
    pub async fn back_off(&mut self, patience: Duration) {
        let longest = Duration::from_millis(25 << self.failures.saturating_sub(1).min(8));
        let pause = longest.mul_f64(0.25 + 0.75 * fastrand::f64());
        self.timed(tokio::time::sleep(pause.min(patience.saturating_sub(self.failing_for)))).await;
    }

    /// Decides what to do after a failure. Returns an error if the request must not be tried again.
    pub fn judge(&mut self, failure: Failure, patience: Duration) -> Result<Next> {
        let (symptom, why, advice) = match failure {
            Failure::Transient(why) => ("is not answering", why, "check the address and the network"),
            Failure::Throttled { said, wait } => {
                let wait = wait.unwrap_or_default();
                ensure!(
                    wait <= patience,
                    Storage,
                    "the server is limiting requests ({said}), and asks for a wait of {} s; try again later, or \
                     raise the storage option retry_timeout",
                    wait.as_secs_f64().ceil()
                );
                ("is being throttled", said, "the server is limiting requests: use a cache or fewer readers")
            }
            Failure::Exhausted(why) => (
                "cannot be asked for, since this machine is at a limit",
                why,
                "that is a limit of this machine and not of the store: raise `ulimit -n`, open less at once",
            ),
            // Waiting cures none of the remaining failures.
            Failure::Expired(why) => {
                ensure!(
                    self.may_renew(),
                    Denied,
                    "the credentials have expired ({why}), and no newer ones were found; renew them"
                );
                return Ok(Next::Renew { region: None });
            }
            Failure::Moved(region) => {
                ensure!(
                    self.may_renew(),
                    Storage,
                    "the bucket is in {region}, which this endpoint does not serve; correct the endpoint"
                );
                return Ok(Next::Renew { region: Some(region) });
            }
            Failure::OtherVersion if self.other_versions < MAX_OTHER_VERSIONS => {
                self.other_versions += 1;
                return Ok(Next::Repeat);
            }
            Failure::OtherVersion | Failure::Unmet => return Err(replaced()),
            Failure::Unsatisfiable => {
                return Err(error!(Data, "it is shorter than when it was indexed; restore it"));
            }
            Failure::Unsupported(said) => return Err(error!(Storage, "{said}")),
            Failure::Fatal(error) => return Err(error),
        };
        self.failures += 1;
        ensure!(
            self.failing_for < patience,
            Storage,
            "gave up after {} s of failures, the last because {why}; {advice}, or raise the storage option \
             retry_timeout",
            patience.as_secs_f64()
        );
        Ok(Next::Wait { symptom: format!("{symptom} ({why})") })
    }

    fn may_renew(&mut self) -> bool {
        self.renewals += 1;
        self.renewals <= MAX_RENEWALS
    }
}
