//! The pause that a host asks for, which all requests of the process to that host then keep.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;
use http::{HeaderMap, StatusCode, header};
use loader_base::process::PerProcess;
use loader_base::sync::Mutex;

use super::failure::Failure;
use super::retry::WARN_AFTER;

/// Longer waits are cut to this, so that no time overflows.
const MAX_PAUSE: Duration = Duration::from_secs(7 * 24 * 3600);
/// Requests resume at random within this fraction of the pause after its end, so that they do not all come at once.
const SPREAD: f64 = 0.1;

/// When each host may be asked again.
static PAUSES: LazyLock<PerProcess<Mutex<HashMap<String, Instant>>>> = LazyLock::new(PerProcess::default);

/// Returns the wait that a response asks for. A success asks for one if it was the last that the quota allows.
pub fn requested_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| headers.get(name)?.to_str().ok().map(str::trim);
    let is_refusal = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
    let retry_after = text(header::RETRY_AFTER.as_str()).filter(|_| is_refusal).and_then(|value| {
        // A date in the reply is compared with the server's clock, and not with ours.
        let now = text(header::DATE.as_str()).and_then(|date| httpdate::parse_http_date(date).ok());
        let until = httpdate::parse_http_date(value).ok();
        seconds(value).or_else(|| until?.duration_since(now.unwrap_or_else(SystemTime::now)).ok())
    });
    let wait =
        retry_after.or_else(|| until_reset(text("ratelimit")?, status == StatusCode::TOO_MANY_REQUESTS));
    wait.map(|wait| wait.min(MAX_PAUSE))
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

/// Returns the wait that a `RateLimit` header implies. Its value is `"name";r=0;t=55` for each quota, or `limit=100,
/// remaining=0, reset=55` in earlier drafts.
fn until_reset(value: &str, is_refusal: bool) -> Option<Duration> {
    let mut remaining = None;
    let mut resets = Vec::new();
    for parameter in value.split([';', ',']) {
        match parameter.trim().split_once('=') {
            Some(("r" | "remaining", count)) => remaining = count.parse::<u64>().ok(),
            Some(("t" | "reset", time)) => resets.push((remaining.take() == Some(0), seconds(time)?)),
            _ => {}
        }
    }
    let of_spent = resets.iter().filter(|(is_spent, _)| *is_spent).map(|(_, time)| *time).max();
    of_spent.or_else(|| resets.iter().map(|(_, time)| *time).min().filter(|_| is_refusal))
}

pub fn pause(host: &str, wait: Duration) {
    let now = Instant::now();
    let pauses = PAUSES.get();
    let mut pauses = pauses.lock();
    pauses.retain(|_, end| *end > now);
    if wait > WARN_AFTER && !pauses.contains_key(host) {
        log::warn!("{host} is limiting requests, and asks for a wait of {} s", wait.as_secs_f64().ceil());
    }
    let end = pauses.entry(host.to_owned()).or_insert(now);
    *end = (now + wait).max(*end);
}

pub fn time_left(host: &str) -> Option<Duration> {
    PAUSES.get().lock().get(host)?.checked_duration_since(Instant::now())
}

/// Waits until `host` may be asked, unless that takes longer than `patience`.
pub async fn wait(host: &str, patience: Duration) -> Result<(), Failure> {
    while let Some(left) = time_left(host) {
        if left > patience {
            return Err(Failure::Throttled { said: "its quota is used up".into(), wait: Some(left) });
        }
        tokio::time::sleep(left.mul_f64(1.0 + SPREAD * fastrand::f64())).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_asking_for_a_wait_is_understood() {
        let date = ("date", "Mon, 01 Jan 2024 00:00:00 GMT");
        let cases = [
            (429, &[("retry-after", "7")][..], Some(7)),
            (503, &[date, ("retry-after", "Mon, 01 Jan 2024 00:01:30 GMT")], Some(90)),
            (429, &[("ratelimit", "\"resolvers\";r=0;t=55")], Some(55)),
            (429, &[("ratelimit", "\"day\";r=900;t=8000, \"burst\";r=0;t=4")], Some(4)),
            (429, &[("ratelimit", "limit=100, remaining=0, reset=12")], Some(12)),
            (302, &[("ratelimit", "\"resolvers\";r=0;t=9")], Some(9)),
            (200, &[("ratelimit", "\"resolvers\";r=1;t=9")], None),
            (200, &[("retry-after", "7")], None),
            (429, &[("retry-after", "-1")], None),
            (429, &[("retry-after", "1e18")], Some(MAX_PAUSE.as_secs())),
        ];
        for (status, pairs, expected) in cases {
            let headers = pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            let wait = requested_wait(StatusCode::from_u16(status).unwrap(), &headers.collect());
            assert_eq!(wait, expected.map(Duration::from_secs), "{status} {pairs:?}");
        }
    }
}
