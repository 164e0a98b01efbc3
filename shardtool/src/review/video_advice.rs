//! Says when transcoding a dataset's videos would pay, and what it would cost in disk.

use std::io::{Cursor, Write};

use loader_base::text;
use loader_format::ffmpeg;
use loader_store::Location;

use crate::write::pack::Transcode;
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::transcode::check_program;

/// This many videos are looked at, and the first seconds of each are transcoded.
const TRIED_VIDEOS: usize = 4;
const TRIED_SECONDS: f64 = 5.0;
const MAX_HELD_BYTES: usize = 500_000_000;
/// Most models take frames of 224 pixels, cropped from this size.
const USUAL_SIZE: u32 = 256;
const LARGE_SIZE: i64 = 360;

struct TriedVideo {
    bytes: Vec<u8>,
    seconds: f64,
    shorter_side: i64,
    /// The frames from one key frame to the next, on average, if the index can list its packets.
    keyframe_interval: Option<f64>,
}

#[derive(Default)]
pub struct VideoSurvey {
    videos: Vec<TriedVideo>,
    seen: usize,
}

impl VideoSurvey {
    pub fn add(&mut self, video: &[u8]) {
        self.seen += 1;
        let held: usize = self.videos.iter().map(|it| it.bytes.len()).sum();
        let Some(ffmpeg) = ffmpeg::get().filter(|_| self.seen <= TRIED_VIDEOS && held < MAX_HELD_BYTES)
        else {
            return;
        };
        let Ok(Some(found)) = ffmpeg.describe_video(Box::new(Cursor::new(video.to_vec()))) else { return };
        let interval = found
            .packets
            .map(|(_, all)| all.len() as f64 / all.iter().filter(|it| it.is_key).count().max(1) as f64);
        self.videos.push(TriedVideo {
            bytes: video.into(),
            seconds: found.measures.seconds.unwrap_or(0.0),
            shorter_side: found.measures.width.min(found.measures.height).unwrap_or(0),
            keyframe_interval: interval,
        });
    }

    /// Returns the size that the videos would have, relative to their present one.
    fn size_ratio(&self, transcode: Transcode) -> Option<f64> {
        check_program().ok()?;
        let scratch = Spool::beside(&Location::Local(std::env::temp_dir()));
        let mut after = 0.0;
        for video in &self.videos {
            let mut file = scratch.another_file().ok()?;
            file.write_all(&video.bytes).ok()?;
            let size = transcode.run(&file, Some(TRIED_SECONDS), &scratch).ok()?.metadata().ok()?.len();
            after += size as f64 * (video.seconds / TRIED_SECONDS).max(1.0);
        }
        Some(after / self.videos.iter().map(|it| it.bytes.len() as f64).sum::<f64>())
    }

    /// `bytes` is the size of all videos of the dataset. Episodes are read a step at a time.
    pub fn advice(&self, bytes: Option<u64>, are_episodes: bool) -> Option<String> {
        let interval = if are_episodes { 1 } else { Transcode::KEYFRAME_INTERVAL };
        let side = self.videos.iter().map(|it| it.shorter_side).max()?;
        let sparse = self.videos.iter().filter_map(|it| it.keyframe_interval).fold(0.0, f64::max);
        let reasons = [
            (side >= LARGE_SIZE).then(|| format!("have a shorter side of up to {side} pixels")),
            (sparse > 1.5 * f64::from(interval))
                .then(|| format!("have a key frame only every {sparse:.0} frames")),
            self.videos
                .iter()
                .any(|it| it.keyframe_interval.is_none())
                .then(|| "must be opened for every clip".into()),
        ];
        let reasons = itertools::join(reasons.iter().flatten(), " and ");
        if reasons.is_empty() {
            return None;
        }
        let size = (side >= LARGE_SIZE).then_some(USUAL_SIZE);
        let cost = match self.size_ratio(Transcode {
            size,
            keyframe_interval: interval,
            quality: Transcode::QUALITY,
        }) {
            Some(ratio) => {
                let total = bytes.map(|bytes| format!(", or {}", text::size((bytes as f64 * ratio) as u64)));
                format!(
                    "They would then take about {:.0}% of their present size{}.",
                    100.0 * ratio,
                    total.unwrap_or_default()
                )
            }
            None if check_program().is_ok() => "FFmpeg could not transcode those that were tried.".into(),
            None => "With the program ffmpeg installed, this would also say what that costs in disk.".into(),
        };
        let flag = size.map(|size| format!(" --video-size {size}")).unwrap_or_default();
        let rows = if are_episodes { "single steps" } else { "short clips" };
        Some(format!(
            "Its videos {reasons}, so {rows} decode faster after `shardtool pack SRC DST{flag} --keyframe-interval \
             {interval}`. {cost}"
        ))
    }
}
