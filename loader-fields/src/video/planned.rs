//! Decodes planned runs of packets, with no container. A run that several rows of a batch need is decoded once.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use loader_base::process::PerProcess;
use loader_base::sync::Mutex;
use loader_base::type_map::TypeMap;
use loader_base::{Result, ensure, error};
use loader_core::codec::parts::{PacketRun, PlannedFrames};
use loader_format::ffmpeg::{self, PacketDecoders, Picture};

use super::Video;
use crate::image::frames::Canvas;

/// A run that no row has asked for in so long is dropped. A row that is skipped, or an iteration that is left, would
/// otherwise leave its runs there for ever.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// The wanted frames of a run, each after its time, once a thread has decoded them.
type Frames = Mutex<Option<Arc<[(i64, Picture)]>>>;

struct WaitingRun {
    name: u64,
    rows_left: u32,
    last_use: Instant,
    frames: Arc<Frames>,
}

/// The runs that some rows have had, and others will still ask for.
#[derive(Default)]
pub(super) struct SharedRuns(PerProcess<Mutex<Vec<WaitingRun>>>);

/// One thread's decoders.
#[derive(Default)]
struct Decoders(Option<Box<dyn PacketDecoders>>);

impl SharedRuns {
    /// Returns the frames of a run that so many rows share. The first of those rows to come calls `decode`.
    fn take(
        &self,
        (name, rows): (u64, u32),
        decode: impl FnOnce() -> Result<Vec<(i64, Picture)>>,
    ) -> Result<Arc<[(i64, Picture)]>> {
        let all = self.0.get();
        let mut waiting = all.lock();
        let now = Instant::now();
        let position = waiting.iter().position(|run| run.name == name).unwrap_or_else(|| {
            waiting.push(WaitingRun { name, rows_left: rows, last_use: now, frames: Arc::default() });
            waiting.len() - 1
        });
        let run = &mut waiting[position];
        (run.rows_left, run.last_use) = (run.rows_left - 1, now);
        let shared = run.frames.clone();
        let is_over = |run: &mut WaitingRun| run.rows_left == 0 || now - run.last_use > LONGEST_WAIT;
        let over: Vec<WaitingRun> = waiting.extract_if(.., is_over).collect();
        // Dropping frames takes the GIL, so the list is unlocked first.
        drop((waiting, over));

        let mut frames = shared.lock();
        if let Some(frames) = &*frames {
            return Ok(frames.clone());
        }
        Ok(frames.insert(decode()?.into()).clone())
    }
}

impl Video {
    /// Draws all frames of a clip. `bytes` has those of each of its runs that has packets.
    pub(super) fn read_planned(
        &self,
        planned: &PlannedFrames,
        bytes: &[Cow<'_, [u8]>],
        canvas: &mut Canvas<'_, '_>,
        per_thread: &mut TypeMap,
    ) -> Result<()> {
        let kept = per_thread.get::<Decoders>().0.take();
        let mut decoders = kept.map_or_else(|| ffmpeg::for_video()?.packet_decoders(), Ok)?;
        let mut is_drawn = vec![false; planned.times.len()];
        let mut draw = |time: i64, picture: &Picture| {
            let frames: Vec<usize> =
                (0..is_drawn.len()).filter(|&it| planned.times[it] == time && !is_drawn[it]).collect();
            frames.iter().for_each(|&frame| is_drawn[frame] = true);
            canvas.draw(picture, &frames, planned.times.len(), per_thread.get())
        };
        let mut bytes = bytes.iter();
        let outcome = planned.runs.iter().try_for_each(|PacketRun { packets, shared }| {
            let bytes = if packets.is_empty() { None } else { bytes.next() };
            let mut decode = |take: &mut dyn FnMut(i64, Picture) -> Result<()>| {
                // The caller opens the container after this error.
                let bytes = bytes.ok_or_else(|| error!(Sample, "the row before it has left no frames"))?;
                decoders.decode(&planned.setup, bytes, packets, self.picture_options(), take)
            };
            let Some(shared) = *shared else { return decode(&mut |time, picture| draw(time, &picture)) };
            let decode_all = || {
                let mut frames = Vec::new();
                decode(&mut |time, picture| {
                    frames.push((time, picture));
                    Ok(())
                })?;
                Ok(frames)
            };
            self.shared.take(shared, decode_all)?.iter().try_for_each(|(time, picture)| draw(*time, picture))
        });
        per_thread.get::<Decoders>().0 = Some(decoders);
        outcome?;
        ensure!(is_drawn.iter().all(|&it| it), Sample, "one of its packets gives no frame");
        Ok(())
    }
}
