//! Decodes any stretch of a sound that needs no FFmpeg. Frames count from the first one that is not the encoder's delay.

use std::ops::Range;

use loader_base::{Result, ensure, error, interrupt};
use loader_format::recording::{LEAD_IN_SECONDS, OpusHead, Recording};
use symphonia::core::formats::well_known::{FORMAT_ID_FLAC, FORMAT_ID_MP3, FORMAT_ID_OGG};
use symphonia::core::units::Timestamp;

use super::packets::{OPUS_RATE, PacketDecoder, Planes};
use super::sound::MAX_SAMPLES;

/// The number of bytes that may follow a FLAC file's frames without being taken for more sound.
const TRAILING_BYTES: u64 = 1024;
/// After a seek, the first packets may lack what they refer to, and their times may be off.
const UNSETTLED_PACKETS: u64 = 2;
/// A stated length may be off by a packet or two.
const LENGTH_SLACK_SECONDS: f64 = 0.15;
pub struct NativeSound<'a> {
    recording: Box<Recording<'a>>,
    decoder: PacketDecoder,
    pub rate: u32,
    /// The frame that the track's time 0 stands for.
    origin: i64,
    /// The frame that the first packet begins with.
    first_frame: i64,
    /// The length of the whole sound, if the recording holds only a planned part of it.
    whole_frames: Option<u64>,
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

impl<'a> NativeSound<'a> {
    pub fn new(recording: Box<Recording<'a>>) -> Result<Self> {
        let sound = recording.sound();
        let opus = OpusHead::of(sound);
        let rate = opus.map_or(sound.sample_rate.unwrap_or(0), |_| OPUS_RATE);
        let decoder = recording.checked(PacketDecoder::new(sound, rate))?;
        let origin = -(recording.seconds(recording.start()) * f64::from(rate)).round() as i64;
        let delay = i64::from(recording.track.delay.unwrap_or(0));
        Ok(Self { first_frame: origin.min(-delay), recording, decoder, rate, origin, whole_frames: None })
    }

    /// Opens a part that a seek table has found. It begins with the frame `first`, of a sound that lasts `seconds`.
    pub fn of_part(file: &'a [u8], first: i64, seconds: f64) -> Result<Self> {
        let mut sound = Self::new(Recording::open_part(file)?)?;
        // The packets of the other formats carry their own times.
        if !matches!(sound.recording.format(), FORMAT_ID_FLAC | FORMAT_ID_OGG) {
            sound.origin = first;
        }
        Ok(Self {
            first_frame: first,
            whole_frames: Some((seconds * f64::from(sound.rate)).round() as u64),
            ..sound
        })
    }

    /// Returns its length by its header, if that states one.
    pub(crate) fn stated_frames(&self) -> Option<u64> {
        let stated =
            || self.recording.stated_seconds().map(|seconds| (seconds * f64::from(self.rate)).round() as u64);
        self.whole_frames.or_else(stated)
    }

    /// Returns its length by reading it all.
    pub fn count_frames(self) -> Result<u64> {
        Ok((self.recording.count_seconds()? * f64::from(self.rate)).round() as u64)
    }

    /// Returns the name of its codec, and the number of its channels.
    pub fn describe(&self) -> (String, usize) {
        (self.decoder.name().into(), self.recording.channels())
    }

    fn frames_per_tick(&self) -> f64 {
        self.recording.seconds(self.rate.into())
    }

    fn frame_at(&self, time: Timestamp) -> i64 {
        ((time.get() as f64 * self.frames_per_tick()).round() as i64).saturating_add(self.origin)
    }

    fn frames_in(&self, seconds: f64) -> u64 {
        (seconds * f64::from(self.rate)) as u64
    }

    /// Moves to somewhat before a frame, if that is worth it. Says whether it has moved.
    fn seek(&mut self, frame: u64) -> Result<bool> {
        if self.whole_frames.is_some() {
            // The plan has made the move, and has allowed a lossy decoder its lead-in.
            return Ok(
                self.first_frame > 0 && matches!(self.recording.format(), FORMAT_ID_MP3 | FORMAT_ID_OGG)
            );
        }
        let lead_in = self.frames_in(LEAD_IN_SECONDS);
        if frame <= 2 * lead_in || self.stated_frames().is_none() {
            return Ok(false);
        }
        let ticks = ((frame - lead_in) as f64 - self.origin as f64) / self.frames_per_tick();
        self.recording.seek(ticks as i64).map(|()| true)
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
        // The packets of these formats are found by searching, so a damaged one shows only as a gap in time.
        let has_exact_times = matches!(format, FORMAT_ID_FLAC | FORMAT_ID_OGG);
        let stated = self.stated_frames();
        let is_to_the_end = wanted.end >= stated.unwrap_or(u64::MAX);
        let end = wanted.end.min(stated.unwrap_or(u64::MAX)).min(i64::MAX as u64) as i64;
        let has_moved = self.seek(wanted.start)?;

        out.iter_mut().for_each(Vec::clear);
        let mut position = self.first_frame;
        let (mut packets, mut bytes) = (0, 0);
        let largest_packet = self.recording.largest_flac_frame().unwrap_or(u64::MAX);
        let mut channels = None;
        while position < end || is_to_the_end {
            interrupt::check()?;
            let Some(next) = self.recording.next_packet()? else { break };
            packets += 1;
            bytes += (next.data.len() as u64).min(largest_packet);
            let is_unsettled = packets <= UNSETTLED_PACKETS;
            if is_unsettled && (has_moved || has_exact_times) {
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
        stated.map_or(Ok(()), |stated| self.check_length(position, end, stated))?;
        // The library passes over the frames that do not fit the file's header, or adds them to its last packet.
        let all_bytes = self.recording.flac_frame_bytes.filter(|_| is_to_the_end && !has_moved);
        ensure!(
            all_bytes.is_none_or(|all| all <= bytes + TRAILING_BYTES),
            Sample,
            "more follows its stated end, as where the rate changes or files were joined; encode it again"
        );
        Ok(())
    }

    fn check_length(&self, reached: i64, wanted_end: i64, stated: u64) -> Result<()> {
        let slack = self.frames_in(LENGTH_SLACK_SECONDS) as i64;
        let format = self.recording.format();
        let slack = if format == FORMAT_ID_FLAC { 0 } else { slack };
        let [found, stated_seconds] =
            [reached as f64, stated as f64].map(|frames| frames / f64::from(self.rate));
        ensure!(
            reached.saturating_add(slack) >= wanted_end,
            Sample,
            "it is cut short or damaged, with {found:.2} of its {stated_seconds:.2} s; if it was cut on purpose, \
             encode it again"
        );
        ensure!(
            !matches!(format, FORMAT_ID_MP3 | FORMAT_ID_FLAC) || reached - 2 * slack <= stated as i64,
            Sample,
            "it has {found:.2} s and states {stated_seconds:.2} s, as files do that were joined; encode it again"
        );
        Ok(())
    }
}
