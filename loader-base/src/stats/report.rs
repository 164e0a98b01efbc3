//! The figures as users get them, with a verdict and advice.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Percentiles, TrafficReport};
use crate::text::size;

/// If waiting takes less than this fraction of the time, no bottleneck is reported.
const NEGLIGIBLE: f64 = 0.05;

/// Seconds of waiting, divided by their cause.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Causes {
    pub storage: f64,
    pub decode: f64,
    pub python: f64,
    pub device: f64,
    /// The time on the network between Ray's actors and the trainer.
    pub network: f64,
}

impl Causes {
    pub(super) fn plus(self, other: Self, times: f64) -> Self {
        Self {
            storage: self.storage + times * other.storage,
            decode: self.decode + times * other.decode,
            python: self.python + times * other.python,
            device: self.device + times * other.device,
            network: self.network + times * other.network,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bottleneck {
    #[default]
    None,
    Storage,
    Decode,
    Python,
    Device,
    Network,
    /// Another library's loader, whose causes of waiting are unknown.
    Loader,
}

impl Bottleneck {
    pub fn of(wait_share: f64, Causes { storage, decode, python, device, network }: Causes) -> Self {
        let causes = [
            (1e-12, Self::Loader),
            (storage, Self::Storage),
            (decode, Self::Decode),
            (python, Self::Python),
            (device, Self::Device),
            (network, Self::Network),
        ];
        let largest = causes.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
        largest.filter(|_| wait_share >= NEGLIGIBLE).map_or(Self::None, |(_, cause)| cause)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub batches: u64,
    pub samples: u64,
    pub bytes: u64,
    /// The tokens that were delivered, without padding.
    pub tokens: u64,
    /// The tokens that have a label other than -100.
    pub labelled_tokens: u64,
    /// The tokens that stand for images.
    pub image_tokens: u64,
    /// The fraction of the places in rows of tokens that held a token.
    pub fill: f64,
    /// With buckets, the fraction of the batches that is padding, according to the buckets' column.
    pub padding: f64,
    pub bad_samples: u64,
    pub wall_s: f64,
    pub wait_s: f64,
    pub wait_share: f64,
    /// The fraction of the time that went to waiting, without the first batch.
    pub steady_wait_share: f64,
    pub wait_ms: Percentiles,
    pub wait_on_s: Causes,
    pub first_batch_s: f64,
    pub samples_per_s: f64,
    pub tokens_per_s: f64,
    pub bytes_per_s: f64,
    pub remote: TrafficReport,
    pub file: TrafficReport,
    pub cache: TrafficReport,
    pub cache_hit_rate: f64,
    /// The bytes that Ray's actors sent to the trainer.
    pub network_bytes: u64,
    pub memory_bytes: u64,
    /// The part of `memory_bytes` that is pinned.
    pub pinned_bytes: u64,
    pub memory_limit_bytes: u64,
    /// The number of decoding threads, or 0 for another library's loader.
    pub threads: usize,
    pub bottleneck: Bottleneck,
    pub advice: String,
}

impl Report {
    /// Replaces the report's reads and memory with the totals of these loaders. Latencies are those of the slowest one.
    #[must_use]
    pub fn served_by(self, loaders: &[Self]) -> Self {
        let total = |of: fn(&Self) -> TrafficReport| {
            loaders.iter().map(of).fold(TrafficReport::default(), |all, one| TrafficReport {
                requests: all.requests + one.requests,
                bytes: all.bytes + one.bytes,
                retries: all.retries + one.retries,
                latency_ms: if one.latency_ms.p99 > all.latency_ms.p99 {
                    one.latency_ms
                } else {
                    all.latency_ms
                },
            })
        };
        let (remote, file, cache) = (total(|it| it.remote), total(|it| it.file), total(|it| it.cache));
        Self {
            remote,
            file,
            cache,
            cache_hit_rate: cache.bytes as f64 / (cache.bytes + remote.bytes + file.bytes).max(1) as f64,
            memory_bytes: self.pinned_bytes + loaders.iter().map(|it| it.memory_bytes).sum::<u64>(),
            memory_limit_bytes: loaders.iter().map(|it| it.memory_limit_bytes).sum(),
            ..self
        }
    }

    #[must_use]
    pub fn advise(mut self) -> Self {
        let has_cache = self.cache.requests > 0;
        let advice = match self.bottleneck {
            _ if self.batches < 2 => "Too few batches have been taken to tell.".into(),
            Bottleneck::None => "Data is not the bottleneck.".into(),
            Bottleneck::Storage if has_cache && self.cache_hit_rate < 0.9 => {
                "Storage is the bottleneck: the cache fills during the first epoch, or before it with `shardtool stage`; if it misses after that, raise cache_size.".into()
            }
            Bottleneck::Storage if self.remote.bytes > self.file.bytes + self.cache.bytes => {
                "Storage is the bottleneck: set cache= to a local disk, or raise memory so that requests are longer.".into()
            }
            Bottleneck::Storage => "Storage is the bottleneck: keep the shards or a cache on a faster disk, or store smaller samples.".into(),
            Bottleneck::Decode => format!("Decoding is the bottleneck: give it more cores and raise threads from {}, or store smaller samples.", self.threads),
            Bottleneck::Python => "Python is the bottleneck: raise num_workers, move work from the transform into fields, or use larger batches.".into(),
            Bottleneck::Device => "The copy to the device is the bottleneck: send uint8 images, and normalise them there.".into(),
            Bottleneck::Network => "The way from the actors is the bottleneck: send uint8 images, or use fewer actors with more threads.".into(),
            Bottleneck::Loader => "The loader is the bottleneck.".into(),
        };
        self.advice = advice;
        self
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "p50 {:.3} ms, p99 {:.3} ms, p99.9 {:.3} ms", self.p50, self.p99, self.p999)
    }
}

impl fmt::Display for TrafficReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} retried), {}; {}", self.requests, self.retries, size(self.bytes), self.latency_ms)
    }
}

/// Prints the report as a short table.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: fmt::Arguments<'_>| writeln!(f, "{name:<13}{value}");
        row(
            "batch wait",
            format_args!("{:.3} s of {:.3} s ({:.1}%)", self.wait_s, self.wall_s, 100.0 * self.wait_share),
        )?;
        row("each batch", format_args!("{}; the first {:.3} s", self.wait_ms, self.first_batch_s))?;
        if self.threads == 0 {
            row("delivered", format_args!("{} batches", self.batches))?;
            return f.write_str(&self.advice);
        }
        let Causes { storage, decode, python, device, network } = self.wait_on_s;
        row(
            "waiting on",
            format_args!(
                "storage {storage:.3} s, decode {decode:.3} s, Python {python:.3} s, device {device:.3} s"
            ),
        )?;
        let (batches, samples, bad) = (self.batches, self.samples, self.bad_samples);
        let speed = size(self.bytes_per_s as u64);
        row(
            "delivered",
            format_args!(
                "{batches} batches, {samples} samples ({bad} bad); {:.0} samples/s, {speed}/s",
                self.samples_per_s
            ),
        )?;
        if self.tokens > 0 {
            let (tokens, speed, percent) = (self.tokens, self.tokens_per_s, 100.0 * self.fill);
            row("tokens", format_args!("{tokens}, {speed:.0}/s; rows are {percent:.2}% filled"))?;
        }
        if self.labelled_tokens > 0 {
            row("labelled", format_args!("{} tokens", self.labelled_tokens))?;
        }
        if self.image_tokens > 0 {
            row("images", format_args!("{} tokens", self.image_tokens))?;
        }
        if self.padding > 0.0 {
            row("padding", format_args!("{:.2}%", 100.0 * self.padding))?;
        }
        for (name, tier) in
            [("remote reads", self.remote), ("file reads", self.file), ("cache reads", self.cache)]
        {
            if tier.requests > 0 {
                row(name, format_args!("{tier}"))?;
            }
        }
        if self.network_bytes > 0 {
            row("from actors", format_args!("{}, waited on for {network:.3} s", size(self.network_bytes)))?;
        }
        if self.cache.requests > 0 {
            row("cache hits", format_args!("{:.1}% of bytes", 100.0 * self.cache_hit_rate))?;
        }
        row("memory", format_args!("{} of {}", size(self.memory_bytes), size(self.memory_limit_bytes)))?;
        if self.pinned_bytes > 0 {
            row("pinned", format_args!("{}", size(self.pinned_bytes)))?;
        }
        f.write_str(&self.advice)
    }
}
