//! A loader's figures, for Prometheus to scrape.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use loader_base::stats::{Percentiles, Report, TrafficReport};
use loader_base::{Error, Result, interrupt, process};
use loader_core::driver::Driver;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::sync::oneshot;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Debug)]
struct Figures(Report);

type Series = Vec<(Vec<(&'static str, &'static str)>, f64)>;

fn family<M: EncodeMetric>(
    encoder: &mut DescriptorEncoder<'_>,
    make: fn(f64) -> M,
    name: &str,
    help: &str,
    series: Series,
) -> std::fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, make(0.0).metric_type())?;
    series.into_iter().try_for_each(|(labels, value)| make(value).encode(family.encode_family(&labels)?))
}

impl Collector for Figures {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let it = &self.0;
        let one = |value: f64| vec![(vec![], value)];
        let tiers = [("remote", it.remote), ("file", it.file), ("cache", it.cache)];
        let by_tier = |of: fn(TrafficReport) -> u64| {
            tiers.iter().map(|&(tier, traffic)| (vec![("tier", tier)], of(traffic) as f64)).collect()
        };
        let quantiles = |times: Percentiles, tier: Option<&'static str>| -> Series {
            let labels = |percentile| {
                tier.map(|tier| ("tier", tier)).into_iter().chain([("percentile", percentile)]).collect()
            };
            [("50", times.p50), ("99", times.p99), ("99.9", times.p999)]
                .map(|(percentile, ms)| (labels(percentile), ms / 1e3))
                .into()
        };
        let on = it.wait_on_s;
        let causes = [
            ("storage", on.storage),
            ("decode", on.decode),
            ("python", on.python),
            ("device", on.device),
            ("network", on.network),
        ];
        let counters = [
            ("batches", "Batches handed out", one(it.batches as f64)),
            ("samples", "Samples handed out", one(it.samples as f64)),
            ("tokens", "Tokens handed out, without padding", one(it.tokens as f64)),
            ("labelled_tokens", "Tokens handed out with a label", one(it.labelled_tokens as f64)),
            ("image_tokens", "Tokens handed out that stand for images", one(it.image_tokens as f64)),
            ("bad_samples", "Samples that were replaced", one(it.bad_samples as f64)),
            ("wall_seconds", "Time spent iterating", one(it.wall_s)),
            (
                "wait_seconds",
                "Time spent waiting for batches",
                causes.map(|(cause, seconds)| (vec![("cause", cause)], seconds)).into(),
            ),
            ("requests", "Reads from storage", by_tier(|it| it.requests)),
            ("retries", "Reads that were sent again", by_tier(|it| it.retries)),
            ("read_bytes", "Bytes read from storage", by_tier(|it| it.bytes)),
        ];
        let gauges = [
            ("batch_wait_seconds", "The wait for one batch", quantiles(it.wait_ms, None)),
            (
                "read_seconds",
                "The time of one read",
                tiers.iter().flat_map(|(tier, it)| quantiles(it.latency_ms, Some(tier))).collect(),
            ),
            ("memory_bytes", "Spans and slots in memory", one(it.memory_bytes as f64)),
        ];
        counters.into_iter().try_for_each(|(name, help, series)| {
            family(&mut encoder, ConstCounter::new, name, help, series)
        })?;
        gauges
            .into_iter()
            .try_for_each(|(name, help, series)| family(&mut encoder, ConstGauge::new, name, help, series))
    }
}

/// An HTTP server for a loader's metrics. It runs until it is dropped.
pub struct MetricsServer {
    pub address: SocketAddr,
    /// The server's thread, and the sender whose dropping stops it.
    running: Option<(JoinHandle<()>, oneshot::Sender<()>)>,
    pid: u32,
}

fn answer(driver: &Weak<Driver>) -> Option<hyper::Response<String>> {
    let (driver, mut body) = (driver.upgrade()?, String::new());
    let rank = [("rank".into(), driver.pipeline().batching().rank.to_string().into())];
    let mut registry = Registry::with_prefix_and_labels("shardline", rank.into_iter());
    registry.register_collector(Box::new(Figures(driver.report())));
    text::encode(&mut body, &registry).ok()?;
    hyper::Response::builder().header(CONTENT_TYPE, OPEN_METRICS).body(body).ok()
}

/// Gives every request the same answer.
async fn serve(listener: TcpListener, driver: Weak<Driver>) -> std::io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(interrupt::SLICE).await;
            continue;
        };
        let driver = driver.clone();
        let service = service_fn(move |_| std::future::ready(answer(&driver).ok_or("the loader is gone")));
        tokio::spawn(
            http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
        );
    }
}

impl MetricsServer {
    pub fn start(driver: &Arc<Driver>, host: &str, port: u16) -> Result<Self> {
        let failed = |cause| Error::io("serve metrics on", format_args!("{host}:{port}"), cause);
        let listener = TcpListener::bind((host, port)).map_err(failed)?;
        let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(failed)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
        runtime.spawn(serve(listener, Arc::downgrade(driver)));
        let (stop, stopped) = oneshot::channel();
        let thread = process::spawn("metrics", move || drop(runtime.block_on(stopped)))?;
        Ok(Self { address, running: Some((thread, stop)), pid: std::process::id() })
    }
}

impl Drop for MetricsServer {
    fn drop(&mut self) {
        match self.running.take() {
            Some((thread, stop)) if self.pid == std::process::id() => {
                drop(stop);
                drop(thread.join());
            }
            // A forked child does not have the thread.
            running => std::mem::forget(running),
        }
    }
}
