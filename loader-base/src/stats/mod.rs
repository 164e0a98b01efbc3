//! What a loader counts. Nothing here is touched for each sample: only for each read or batch.

mod report;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

pub use self::report::{Bottleneck, Causes, Report};
use crate::sync::Mutex;

/// A distribution of times, to within 1%.
pub struct Times(Histogram<u64>);

impl Default for Times {
    fn default() -> Self {
        Self(Histogram::new(2).expect("two digits are a valid precision"))
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Times {
    pub fn record(&mut self, time: Duration) {
        // The histogram grows as needed, so recording could fail only for a time of centuries.
        let _ = self.0.record(time.as_nanos() as u64);
    }

    pub fn milliseconds(&self) -> Percentiles {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e6;
        Percentiles { p50: at(0.5), p99: at(0.99), p999: at(0.999), max: at(1.0) }
    }
}

/// The reads from one tier of storage.
#[derive(Default)]
pub struct Traffic {
    requests: AtomicU64,
    bytes: AtomicU64,
    retries: AtomicU64,
    latency: Mutex<Times>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TrafficReport {
    pub requests: u64,
    pub bytes: u64,
    /// Requests sent again, after a failure or beside a straggler.
    pub retries: u64,
    pub latency_ms: Percentiles,
}

impl Traffic {
    pub fn request(&self, bytes: u64, took: Duration) {
        self.add(1, bytes);
        self.timed(took);
    }

    pub fn add(&self, requests: u64, bytes: u64) {
        self.requests.fetch_add(requests, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn timed(&self, took: Duration) {
        self.latency.lock().record(took);
    }

    pub fn retried(&self) {
        self.retries.fetch_add(1, Relaxed);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn report(&self) -> TrafficReport {
        let (requests, retries) = (self.requests.load(Relaxed), self.retries.load(Relaxed));
        TrafficReport {
            requests,
            bytes: self.bytes(),
            retries,
            latency_ms: self.latency.lock().milliseconds(),
        }
    }
}

/// The counters that all threads of one loader share.
#[derive(Default)]
pub struct Meter {
    pub remote: Traffic,
    pub file: Traffic,
    pub cache: Traffic,
    /// The bytes of spans that are in memory or on their way.
    pub span_bytes: AtomicU64,
    /// The fetchers that have room to read further ahead, and wait for the storage to answer.
    pub lagging_fetchers: AtomicU64,
    /// The bytes of pinned memory that the caller has made for this loader, and not yet freed.
    pub pinned_bytes: AtomicU64,
}

/// The trainer's side: how long it waited for each batch, and worked between them.
#[derive(Default)]
pub struct Waits {
    times: Times,
    batches: u64,
    /// The sum of all deliveries.
    total: Delivery,
    first: Option<Delivery>,
    /// The padding of all batches, and their whole size, in the units of the buckets' column.
    padding: f64,
    room: f64,
}

/// The tokens of some rows, without padding.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TokenCounts {
    pub all: u64,
    /// Those that have a label. It is 0 if no field gives labels.
    pub labelled: u64,
    /// Those that stand for images.
    pub image: u64,
}

impl std::ops::Add for TokenCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            all: self.all + other.all,
            labelled: self.labelled + other.labelled,
            image: self.image + other.image,
        }
    }
}

/// The size and the timing of one batch that was handed to the trainer.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Delivery {
    /// The time since the batch before it was handed over.
    pub worked: Duration,
    pub waited: Duration,
    /// The seconds of that wait, by what the batch was waiting on.
    pub causes: Causes,
    pub samples: u64,
    pub bytes: u64,
    pub tokens: TokenCounts,
    pub bad_samples: u64,
}

impl Waits {
    pub fn record(&mut self, delivery: Delivery) {
        self.times.record(delivery.waited);
        self.first.get_or_insert(delivery);
        self.batches += 1;
        let total = &mut self.total;
        total.samples += delivery.samples;
        total.bytes += delivery.bytes;
        total.tokens = total.tokens + delivery.tokens;
        total.bad_samples += delivery.bad_samples;
        total.causes = total.causes.plus(delivery.causes, 1.0);
        self.add_time(delivery.worked, delivery.waited);
    }

    pub fn add_padding(&mut self, padding: f64, room: f64) {
        self.padding += padding;
        self.room += room;
    }

    /// Counts time after which no batch was delivered, such as the last step of an epoch.
    pub fn add_time(&mut self, worked: Duration, waited: Duration) {
        self.total.worked += worked;
        self.total.waited += waited;
    }

    pub fn report(&self, meter: &Meter) -> Report {
        let (total, first) = (self.total, self.first.unwrap_or_default());
        let (wall_s, wait_s) = ((total.waited + total.worked).as_secs_f64(), total.waited.as_secs_f64());
        let share = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let (remote, file, cache) = (meter.remote.report(), meter.file.report(), meter.cache.report());
        // The first batch is left out, because starting up says nothing about what limits a long run.
        let first_batch_s = first.waited.as_secs_f64();
        let steady_wait_share = share(wait_s - first_batch_s, wall_s - first_batch_s);
        Report {
            batches: self.batches,
            samples: total.samples,
            bytes: total.bytes,
            tokens: total.tokens.all,
            labelled_tokens: total.tokens.labelled,
            image_tokens: total.tokens.image,
            padding: share(self.padding, self.room),
            bad_samples: total.bad_samples,
            wall_s,
            wait_s,
            wait_share: share(wait_s, wall_s),
            steady_wait_share,
            wait_ms: self.times.milliseconds(),
            wait_on_s: total.causes,
            first_batch_s,
            samples_per_s: share(total.samples as f64, wall_s),
            tokens_per_s: share(total.tokens.all as f64, wall_s),
            bytes_per_s: share(total.bytes as f64, wall_s),
            cache_hit_rate: share(cache.bytes as f64, (cache.bytes + remote.bytes + file.bytes) as f64),
            remote,
            file,
            cache,
            memory_bytes: meter.span_bytes.load(Relaxed) + meter.pinned_bytes.load(Relaxed),
            pinned_bytes: meter.pinned_bytes.load(Relaxed),
            bottleneck: Bottleneck::of(steady_wait_share, total.causes.plus(first.causes, -1.0)),
            ..Report::default()
        }
    }
}
