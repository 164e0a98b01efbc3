//! The shapes of MLPerf Storage's training workloads on an H100.

use std::time::Duration;

use loader_base::progress::Progress;
use loader_base::{Kind, Result, interrupt};
use loader_store::Location;

use crate::write::{Writer, WriterOptions};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    Resnet50,
    Unet3d,
    Cosmoflow,
}

#[derive(Clone, Copy)]
pub struct WorkloadSizes {
    sample: u64,
    pub batch_size: u64,
    pub step: Duration,
    pub target: f64,
}

impl Workload {
    pub fn shape(self) -> WorkloadSizes {
        let (sample, batch_size, micros, target) = match self {
            Self::Resnet50 => (114_660, 400, 224_000, 0.9),
            Self::Unet3d => (146_600_628, 7, 323_000, 0.9),
            Self::Cosmoflow => (2_828_486, 1, 3500, 0.7),
        };
        WorkloadSizes { sample, batch_size, step: Duration::from_micros(micros), target }
    }

    /// Writes random samples of the workload's size, unless a dataset is there.
    pub(crate) fn generate(
        self,
        folder: &Location,
        size: Option<u64>,
        progress: &dyn Progress,
    ) -> Result<()> {
        let WorkloadSizes { sample, batch_size, .. } = self.shape();
        let count =
            size.map_or((2_000_000_000 / sample).max(8 * batch_size), |size| size.div_ceil(sample).max(1));
        let mut writer = match Writer::new(folder, WriterOptions::default()) {
            Err(error) if error.kind() == Kind::Exists => {
                log::warn!("{folder} already holds a dataset, which is used as it is");
                return Ok(());
            }
            other => other?,
        };
        progress.begin("generating", count * sample);
        let (mut bytes, mut random) = (vec![0; sample as usize], fastrand::Rng::with_seed(0));
        let written = (0..count).try_for_each(|number| {
            random.fill(&mut bytes);
            progress.advance(sample);
            interrupt::check()
                .and_then(|()| writer.write(format!("{number:09}").as_bytes(), &[("bin", &bytes)]))
        });
        match written {
            Ok(()) => writer.finish(),
            Err(error) => writer.abandon().and(Err(error)),
        }
    }
}
