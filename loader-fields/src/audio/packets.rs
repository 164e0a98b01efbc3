//! Turns one packet of any codec into float samples.

use loader_format::recording::OpusHead;
use opus_pure::{MAX_PACKET_SAMPLES, OpusMSDecoder};
use symphonia::core::codecs::audio::well_known::CODEC_ID_PCM_S16LE;
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::{Error as SymphoniaError, Result};
use symphonia::core::packet::Packet;

pub(crate) const OPUS_RATE: u32 = 48_000;
pub(crate) const INT16_SCALE: f32 = 32_768.0;

/// One list of samples for each channel.
pub type Planes = Vec<Vec<f32>>;

pub enum PacketDecoder {
    /// 16-bit PCM with this many channels, which is the commonest kind of WAV. The library would take several times as
    /// long.
    Int16(usize),
    Opus(Box<OpusMSDecoder>, Vec<f32>),
    Other(Box<dyn AudioDecoder>, u32),
}

fn split_channels<T: Copy>(
    interleaved: &[T],
    channels: usize,
    planes: &mut Planes,
    convert: impl Fn(T) -> f32,
) {
    planes.resize(channels, Vec::new());
    for (channel, plane) in planes.iter_mut().enumerate() {
        plane.clear();
        match channels {
            1 => plane.extend(interleaved.iter().map(|&sample| convert(sample))),
            _ => plane.extend(interleaved.chunks_exact(channels).map(|frame| convert(frame[channel]))),
        }
    }
}

impl PacketDecoder {
    pub fn new(sound: &AudioCodecParameters, rate: u32) -> Result<Self> {
        if let Some(OpusHead { channels, gain, .. }) = OpusHead::of(sound) {
            let decoder = OpusMSDecoder::new(OPUS_RATE as i32, channels.into(), 0);
            let mut decoder =
                decoder.map_err(|_| SymphoniaError::Unsupported("opus: this mapping of channels"))?;
            decoder.streams_mut().iter_mut().for_each(|stream| stream.gain_q8 = gain.into());
            return Ok(Self::Opus(Box::new(decoder), vec![0.0; MAX_PACKET_SAMPLES * usize::from(channels)]));
        }
        let channels = sound.channels.as_ref().map_or(0, |channels| channels.count());
        if sound.codec == CODEC_ID_PCM_S16LE && channels > 0 {
            return Ok(Self::Int16(channels));
        }
        // Gapless decoding is off, because the library would also cut a stream at a length that it has only guessed.
        let options = AudioDecoderOptions::default().gapless(false);
        Ok(Self::Other(symphonia::default::get_codecs().make_audio_decoder(sound, &options)?, rate))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Int16(_) => "pcm_s16le",
            Self::Opus(..) => "opus",
            Self::Other(decoder, _) => decoder.codec_info().short_name,
        }
    }

    pub fn decode(&mut self, packet: &Packet, planes: &mut Planes) -> Result<()> {
        match self {
            &mut Self::Int16(channels) => {
                let convert = |bytes| f32::from(i16::from_le_bytes(bytes)) / INT16_SCALE;
                split_channels(packet.data.as_chunks().0, channels, planes, convert);
            }
            Self::Opus(decoder, buffer) => {
                let frames = decoder.decode(&packet.data, MAX_PACKET_SAMPLES, buffer);
                let frames = frames.map_err(|_| SymphoniaError::DecodeError("opus: invalid packet"))?;
                let channels = decoder.channels();
                split_channels(&buffer[..frames * channels], channels, planes, |sample| sample);
            }
            Self::Other(decoder, rate) => {
                let decoded = decoder.decode(packet)?;
                if decoded.spec().rate() != *rate {
                    return Err(SymphoniaError::Unsupported("its rate is not that of its header"));
                }
                decoded.copy_to_vecs_planar(planes);
            }
        }
        Ok(())
    }
}
