//! A trace of the process's reads, decodes and waits, in the JSON format that Perfetto opens.

use std::path::Path;
use std::sync::LazyLock;

use loader_base::{Error, Result, ensure, error, trace};
use tracing_chrome::{ChromeLayer, ChromeLayerBuilder, FlushGuard, TraceStyle};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Registry, reload};

static SWITCH: LazyLock<reload::Handle<Option<ChromeLayer<Registry>>, Registry>> = LazyLock::new(|| {
    let (layer, switch) = reload::Layer::new(None);
    // Other crates' spans may quote URLs and keys.
    let ours = Targets::new().with_target("shardline", LevelFilter::INFO);
    let _ = tracing::subscriber::set_global_default(Registry::default().with(layer).with(ours));
    switch
});

/// A trace that is being recorded. The file is complete once this is dropped.
pub struct Trace {
    writer: Option<FlushGuard>,
    pid: u32,
}

impl Trace {
    pub fn start(path: &Path) -> Result<Self> {
        ensure!(!trace::is_on(), Usage, "a trace is already being written");
        let file = std::fs::File::create(path).map_err(|cause| Error::io("write", path.display(), cause))?;
        // Reads overlap on one thread, so each span gets a track of its own.
        let (layer, writer) = ChromeLayerBuilder::new()
            .writer(file)
            .trace_style(TraceStyle::Async)
            .include_args(true)
            .include_locations(false)
            .build();
        SWITCH.reload(Some(layer)).map_err(|cause| error!(Internal, "cannot start a trace ({cause})"))?;
        trace::switch(true);
        Ok(Self { writer: Some(writer), pid: std::process::id() })
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        trace::switch(false);
        if self.pid == std::process::id() {
            let _ = SWITCH.reload(None);
        } else {
            std::mem::forget(self.writer.take());
        }
    }
}
