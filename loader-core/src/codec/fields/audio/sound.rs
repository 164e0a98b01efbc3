//! Decodes any stretch of a recording's sound. Frames count from the first one that is not the encoder's delay.

use std::ops::Range;

use symphonia::core::formats::well_known::{FORMAT_ID_FLAC, FORMAT_ID_MKV, FORMAT_ID_MP3, FORMAT_ID_OGG};
use symphonia::core::formats::{SeekMode, SeekTo, Track, TrackType};
use symphonia::core::units::Timestamp;

use super::packets::{OPUS_RATE, PacketDecoder, Planes};
use crate::format::recording::{self, Input, OpusHead, Recording};
use crate::{Result, ensure, error, interrupt, text};

pub const MAX_RATE: u32 = 768_000;
/// Of one member, in all channels that are kept: 1 GiB as float32.
pub const MAX_SAMPLES: u64 = 1 << 28;
/// A decoder needs this much before a stretch to settle. Opus takes the longest.
const LEAD_IN_SECONDS: f64 = 0.5;
/// After a seek, the first packets may lack what they refer to, and their times may be off.
const UNSETTLED_PACKETS: u64 = 2;
/// A stated length may be off by a packet or two.
const LENGTH_SLACK_SECONDS: f64 = 0.15;
/// MP3 has no index, so an exact seek reads all before it. In a larger file the place is estimated.
const LARGE_MP3: u64 = 1 << 20;

pub struct Sound<'a> {
    recording: Recording<'a>,
    track: Track,
    decoder: PacketDecoder,
    pub rate: u32,
    /// By its header. Matroska tells only of its longest track.
    stated_frames: Option<u64>,
    /// The frame that the track's time 0 stands for.
    origin: i64,
    /// The frame that the first packet begins with.
    first_frame: i64,
}

/// Adds the mean of these frames of all channels.
fn mix_down(planes: &Planes, frames: Range<usize>, out: &mut Vec<f32>) {
    let start = out.len();
    out.extend_from_slice(&planes[0][frames.clone()]);
    for plane in &planes[1..] {
        out[start..].iter_mut().zip(&plane[frames.clone()]).for_each(|(sum, sample)| *sum += sample);
    }
    if planes.len() > 1 {
        out[start..].iter_mut().for_each(|sum| *sum /= planes.len() as f32);
    }
}

impl<'a> Sound<'a> {
    /// `None` for a video with no sound.
    pub fn open(input: impl Input + 'a, size: u64) -> Result<Option<Self>> {
        let recording = Recording::open(input, size)?;
        let Some(track) = recording.reader.first_track(TrackType::Audio).cloned() else { return Ok(None) };
        let sound = recording::sound_of(&track).expect("it is a track of sound");
        let rate = OpusHead::of(sound).map_or(sound.sample_rate.unwrap_or(0), |_| OPUS_RATE);
        ensure!((1..=MAX_RATE).contains(&rate), Sample, "its rate of {rate} Hz is not from 1 to {MAX_RATE}");
        let decoder = recording.checked(PacketDecoder::new(sound, rate))?;

        let stated = recording.stated_duration(&track).filter(|_| !recording.is_duration_guessed(&track));
        let opus_delay = recording::opus_delay(sound) as i64;
        let start = recording::seconds(&track, recording.start(&track)).unwrap_or(0.0);
        let origin = -(start * f64::from(rate)).round() as i64;
        Ok(Some(Self {
            stated_frames: stated.map(|seconds| (seconds * f64::from(rate)).round() as u64),
            first_frame: origin.min(-i64::from(track.delay.unwrap_or(0)).max(opus_delay)),
            recording,
            track,
            decoder,
            rate,
            origin,
        }))
    }

    /// By its header, if that tells of this very track.
    pub fn stated_frames(&self) -> Option<u64> {
        self.stated_frames.filter(|_| self.track.duration.is_some_and(|it| it.get() > 0))
    }

    /// By reading it all.
    pub fn count_frames(self) -> Result<u64> {
        Ok((self.recording.count_duration(&self.track)? * f64::from(self.rate)).round() as u64)
    }

    /// Its codec, rate and channels, for people.
    pub fn describe(&self) -> String {
        let channels =
            recording::sound_of(&self.track).and_then(|it| it.channels.as_ref()).map(|it| it.count());
        let channels = channels.map(|count| format!(", {}", text::count(count as u64, "channel")));
        format!("{}, {} Hz{}", self.decoder.name(), self.rate, channels.unwrap_or_default())
    }

    fn frames_per_tick(&self) -> f64 {
        recording::seconds(&self.track, self.rate.into()).unwrap_or(1.0)
    }

    fn frame_at(&self, time: Timestamp) -> i64 {
        ((time.get() as f64 * self.frames_per_tick()).round() as i64).saturating_add(self.origin)
    }

    fn frames_in(&self, seconds: f64) -> u64 {
        (seconds * f64::from(self.rate)) as u64
    }

    /// Moves to somewhat before a frame, if that is worth it. Says whether it has moved.
    fn seek(&mut self, frame: u64) -> Result<bool> {
        let lead_in = self.frames_in(LEAD_IN_SECONDS);
        // The library misplaces a seek in ADPCM.
        let has_blocks = recording::sound_of(&self.track).is_some_and(|it| it.frames_per_block > Some(1));
        if frame <= 2 * lead_in || self.stated_frames.is_none() || has_blocks {
            return Ok(false);
        }
        let is_estimated = self.recording.format() == FORMAT_ID_MP3 && self.recording.size > LARGE_MP3;
        let mode = if is_estimated { SeekMode::Coarse } else { SeekMode::Accurate };
        let ticks = ((frame - lead_in) as f64 - self.origin as f64) / self.frames_per_tick();
        let to = SeekTo::Timestamp { ts: Timestamp::new(ticks as i64), track_id: self.track.id };
        let sought = self.recording.reader.seek(mode, to);
        self.recording.checked(sought).map(|_| true)
    }

    /// Decodes these frames into `out`, or those of them that it has. `packet` is a buffer.
    pub fn read(
        mut self,
        wanted: Range<u64>,
        mixes_down: bool,
        packet: &mut Planes,
        out: &mut Planes,
    ) -> Result<()> {
        let format = self.recording.format();
        // Their packets are found by searching, so a damaged one shows only as a gap in time.
        let has_exact_times = matches!(format, FORMAT_ID_FLAC | FORMAT_ID_OGG);
        let stated = self.stated_frames();
        let is_to_the_end = wanted.end >= stated.unwrap_or(u64::MAX);
        let end = wanted.end.min(stated.unwrap_or(u64::MAX)).min(i64::MAX as u64) as i64;
        let has_moved = self.seek(wanted.start)?;

        out.iter_mut().for_each(Vec::clear);
        let mut position = self.first_frame;
        let mut packets = 0;
        let mut channels = None;
        while position < end || is_to_the_end {
            interrupt::check()?;
            let Some(next) = self.recording.next_packet()? else { break };
            if next.track_id != self.track.id {
                continue;
            }
            packets += 1;
            let is_unsettled = packets <= UNSETTLED_PACKETS;
            let tells_delay = format == FORMAT_ID_MKV && packets == 1 && position == 0;
            if tells_delay || (is_unsettled && (has_moved || has_exact_times)) {
                position = self.frame_at(next.pts);
            }
            let is_in_place = !has_exact_times || position == self.frame_at(next.pts) || position >= end;
            ensure!(
                is_in_place,
                Sample,
                "it is damaged after {:.2} s",
                position as f64 / f64::from(self.rate)
            );
            match self.decoder.decode(&next, packet) {
                Err(_) if is_unsettled && has_moved => continue,
                decoded => self.recording.checked(decoded)?,
            }

            let frames = packet.first().ok_or_else(|| error!(Sample, "it has no channels"))?.len() as i64;
            ensure!(
                mixes_down || *channels.get_or_insert(packet.len()) == packet.len(),
                Sample,
                "its number of channels changes"
            );
            let place = |frame: i64| frame.saturating_sub(position).clamp(0, frames) as usize;
            let kept = place((wanted.start as i64).min(end))..place(end);
            out.resize(if mixes_down { 1 } else { packet.len() }, Vec::new());
            ensure!(
                ((out[0].len() + kept.len()) * out.len()) as u64 <= MAX_SAMPLES,
                Sample,
                "decoded, it is over the limit of {MAX_SAMPLES} samples; give seconds="
            );
            match mixes_down {
                true => mix_down(packet, kept, &mut out[0]),
                false => out
                    .iter_mut()
                    .zip(&*packet)
                    .for_each(|(out, it)| out.extend_from_slice(&it[kept.clone()])),
            }
            position = position.saturating_add(frames);
        }
        // An estimated place can be further on than it was taken for.
        let stated = stated.filter(|_| !(has_moved && format == FORMAT_ID_MP3));
        stated.map_or(Ok(()), |stated| self.check_length(position, end, stated))?;
        ensure!(out.first().is_some_and(|it| !it.is_empty()), Sample, "it holds no sound");
        let is_finite = out.iter().all(|plane| plane.iter().fold(true, |all, it| all & it.is_finite()));
        ensure!(is_finite, Sample, "it holds samples that are infinite or not numbers");
        Ok(())
    }

    fn check_length(&self, reached: i64, wanted_end: i64, stated: u64) -> Result<()> {
        let slack = self.frames_in(LENGTH_SLACK_SECONDS) as i64;
        let missing_slack = if self.recording.format() == FORMAT_ID_FLAC { 0 } else { slack };
        let [found, stated_seconds] =
            [reached as f64, stated as f64].map(|frames| frames / f64::from(self.rate));
        ensure!(
            reached.saturating_add(missing_slack) >= wanted_end,
            Sample,
            "it is cut short or damaged, with {found:.2} of its {stated_seconds:.2} s"
        );
        ensure!(
            self.recording.format() != FORMAT_ID_MP3 || reached - 2 * slack <= stated as i64,
            Sample,
            "it has {found:.2} s and states {stated_seconds:.2} s, as files do that were joined; encode it again"
        );
        Ok(())
    }
}
