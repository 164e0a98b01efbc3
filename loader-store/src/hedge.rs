//! Hedged requests: a request that is unusually slow is sent again.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use loader_base::sync::Mutex;

use super::failure::Failure;

/// Sends a request again when it takes far longer than its kind does, and takes the first answer.
pub struct Hedger(Mutex<HedgeState>);

struct HedgeState {
    /// A moving mean of seconds for each [`weight`] of a request.
    usual: Option<f64>,
    /// Second requests that may be sent. They are earned by finished requests, so that a store that
    /// is slow all over is not loaded further.
    credit: f64,
}

const MAX_CREDIT: f64 = 32.0;
const MAX_COPIES: usize = 4;

/// Returns how long a request of this size takes, relative to an empty one. At S3's speed, 4 MB take about as long as the
/// wait for the first byte.
fn weight(bytes: u64) -> f64 {
    1.0 + bytes as f64 / 4e6
}

impl Default for Hedger {
    fn default() -> Self {
        Self(Mutex::new(HedgeState { usual: None, credit: MAX_CREDIT }))
    }
}

impl Hedger {
    fn patience(&self, bytes: u64) -> Duration {
        Duration::from_secs_f64(
            self.0.lock().usual.map_or(1.5, |usual| (4.0 * usual * weight(bytes)).max(0.25)),
        )
    }

    pub async fn run<T, F>(&self, bytes: u64, attempt: impl Fn(bool) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let copy = |second| {
            let (start, request) = (Instant::now(), attempt(second));
            async move { (request.await, start.elapsed(), second) }
        };
        let (mut copies, mut latest) = (FuturesUnordered::from_iter([copy(false)]), Instant::now());
        loop {
            match tokio::time::timeout(self.patience(bytes).min(Duration::from_secs(1)), copies.next()).await
            {
                Ok(Some((Ok(value), took, second))) => {
                    let (mut pace, seconds) = (self.0.lock(), took.as_secs_f64() / weight(bytes));
                    pace.usual = Some(pace.usual.map_or(seconds, |usual| 0.95 * usual + 0.05 * seconds));
                    // A second request that wins was worth sending, and is refunded.
                    pace.credit = (pace.credit + if second { 1.0 } else { 0.02 }).min(MAX_CREDIT);
                    return Ok(value);
                }
                Ok(Some((Err(Failure::Transient(_)), ..))) if !copies.is_empty() => {}
                Ok(Some((Err(failure), ..))) => return Err(failure),
                Ok(None) => unreachable!("the last copy's failure is returned"),
                Err(_)
                    if copies.len() < MAX_COPIES
                        && latest.elapsed() >= self.patience(bytes) * copies.len() as u32 =>
                {
                    let mut pace = self.0.lock();
                    if pace.credit >= 1.0 {
                        (pace.credit, latest) = (pace.credit - 1.0, Instant::now());
                        copies.push(copy(true));
                    }
                }
                Err(_) => {}
            }
        }
    }
}
