"""Decodes sound: a stretch that is found by its time, or one that is counted from the first sample."""

import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from .._errors import BadSampleError
from .files import damage_as_bad_sample, open_file, seek, start_of, stated_end

# A decoder needs this much before a stretch to settle.
_LEAD_IN_S = 0.5
# A time that is further than this from the samples so far shows a gap, and is no rounding error.
_GAP_S = 0.01
# A stream may end this long before the end that its container states.
_END_SLACK_S = 0.15
# These containers state a length that can be trusted, and a seek in them lands where it should.
_INDEXED_FORMATS = {"mov", "matroska", "wav", "w64", "caf", "aiff"}
# A shorter sound is decoded from its start for every crop, which gives exact places.
_WORTH_A_SEEK_S = 60.0
# While a sound is counted, up to this many samples are kept so that they need not be decoded again.
_KEPT_SAMPLES = 1 << 23
_MAX_SAMPLES = 1 << 28
_TOO_LONG = f"decoded, it is over the limit of {_MAX_SAMPLES} samples; give seconds="


def _check_codec(stream: Any) -> None:
    if stream.codec_context is None or not stream.rate or not stream.channels:
        raise BadSampleError("its sound is damaged, or has an unknown codec")


def _frames(stream: Any, is_big_endian: bool) -> Iterator[Any]:
    """Yields the stream's frames. FFmpeg opens a big-endian WAV, but would swap the bytes of its samples."""
    decoder = stream.codec_context
    if is_big_endian and decoder.name.endswith("le"):
        decoder = av.CodecContext.create(decoder.name.removesuffix("le") + "be", "r")
        decoder.sample_rate, decoder.layout = stream.rate, stream.layout
    for packet in stream.container.demux(stream):
        yield from decoder.decode(packet)


def _decode(stream: Any, rate: int, is_big_endian: bool) -> Iterator[tuple[float | None, Any]]:
    """Yields the time and the float `[C, T]` samples of each frame from the file's present position."""
    resampler, stated = av.AudioResampler("flt", rate=rate), (stream.rate, stream.channels)
    for decoded in itertools.chain(_frames(stream, is_big_endian), [None]):
        # FFmpeg's own command would convert the rest, but may lose a frame where the change is.
        if decoded and (decoded.rate, decoded.layout.nb_channels) != stated:
            raise BadSampleError("its rate or its number of channels changes; encode it again")
        for frame in resampler.resample(decoded):
            yield frame.time, frame.to_ndarray().reshape(-1, stated[1]).T


def read_stretch(stream: Any, start: float, length: int, rate: int, is_big_endian: bool = False) -> Any:
    """Returns `length` samples from a time on the file's clock, as float `[C, T]`.

    Gaps are silent, and sound that ends early gives fewer samples.
    """
    _check_codec(stream)
    if length * stream.channels > _MAX_SAMPLES:
        raise BadSampleError(_TOO_LONG)
    # Near the start this goes before the first sample, to the encoder's delay, which the decoder needs.
    seek(stream, start - _LEAD_IN_S)

    out = np.zeros((stream.channels, length), np.float32)
    position = None
    for time, samples in _decode(stream, rate, is_big_endian):
        stated = round(((time or 0.0) - start) * rate)
        if position is None or (time is not None and abs(stated - position) > _GAP_S * rate):
            position = stated
        kept = samples[:, max(0, -position) : max(0, length - position)]
        out[:, max(0, position) :][:, : kept.shape[1]] = kept
        position += samples.shape[1]
        if position >= length:
            break
    return out[:, : max(0, position or 0)]


class Sound:
    """The first stream of sound in a file, for an `Audio` field that the core does not decode itself."""

    def __init__(self, file: Any, container: Any) -> None:
        self._file, self._container = file, container
        stream = container.streams.audio[0]
        _check_codec(stream)
        self.codec: str = stream.codec_context.name
        self.rate: int = stream.rate
        self.channels: int = stream.channels
        is_indexed = container.format.name.partition(",")[0] in _INDEXED_FORMATS
        self._start, self._end = start_of(stream), stated_end(stream) if is_indexed else None
        self._is_mp4 = container.format.name.startswith("mov")
        position = file.tell()
        file.seek(0)
        self._is_big_endian = file.read(4) == b"RIFX"
        file.seek(position)
        self._is_read = False
        self._kept: list[Any] | None = None

    @property
    def _seekable_frames(self) -> int | None:
        """The stated length of a sound that is long enough to seek in."""
        seconds = 0.0 if self._end is None else self._end - self._start
        return round(seconds * self.rate) if seconds > _WORTH_A_SEEK_S else None

    def _stream(self) -> Any:
        """Returns the stream at its start. Opening the file again is the only exact way to get back there."""
        if self._is_read:
            self._container.close()
            self._container = open_file(self._file)
        self._is_read = True
        stream = self._container.streams.audio[0]
        # FFmpeg would otherwise paint over damage.
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        return stream

    def _first_time(self) -> float:
        """Returns the time of its first sample. Opus begins earlier, with samples that are dropped."""
        if self.codec != "opus":
            return self._start
        time, _ = next(_decode(self._stream(), self.rate, False), (None, None))
        return self._start if time is None else time

    def _check_end(self, reached: float) -> None:
        if self._end is not None and reached + _END_SLACK_S < self._end:
            found, stated = reached - self._start, self._end - self._start
            raise BadSampleError(f"it is cut short or damaged, with {found:.2f} of its {stated:.2f} s")

    def _blocks(self) -> Iterator[Any]:
        """Yields all its samples in order."""
        reached = self._start
        for time, samples in _decode(self._stream(), self.rate, self._is_big_endian):
            begins = reached if time is None else time
            reached = begins + samples.shape[1] / self.rate
            # An MP4 may end inside its last frame, whose rest is padding. FFmpeg 9 drops that too.
            if self._is_mp4 and self._end is not None and begins < self._end < reached:
                samples = samples[:, : round((self._end - begins) * self.rate)]
            yield samples
        self._check_end(reached)

    @damage_as_bad_sample()
    def count_frames(self) -> int:
        if stated := self._seekable_frames:
            return stated
        frames, kept = 0, []
        for samples in self._blocks():
            frames += samples.shape[1]
            if frames * self.channels <= _KEPT_SAMPLES:
                kept.append(samples)
        self._kept = kept if frames * self.channels <= _KEPT_SAMPLES else None
        return frames

    @damage_as_bad_sample()
    def read(self, start: int, end: int, mixes_down: bool) -> Any:
        """Returns these frames, or those of them that it has, as contiguous float `[C, T]`."""
        if start > 0 and (stated := self._seekable_frames):
            time, length = self._first_time() + start / self.rate, min(end, stated) - start
            blocks = [read_stretch(self._stream(), time, length, self.rate, self._is_big_endian)]
            if blocks[0].shape[1] < length:
                self._check_end(time + blocks[0].shape[1] / self.rate)
            start, end = 0, length
        else:
            blocks = self._kept or self._blocks()  # type: ignore[assignment]

        parts, position = [np.zeros((1 if mixes_down else self.channels, 0), np.float32)], 0
        for samples in blocks:
            part = samples[:, max(0, start - position) : min(end - position, samples.shape[1])]
            if part.size:
                parts.append(part.mean(0, keepdims=True) if mixes_down else part)
            position += samples.shape[1]
            if (min(position, end) - start) * len(parts[0]) > _MAX_SAMPLES:
                raise BadSampleError(_TOO_LONG)
            if position >= end:
                break
        return np.ascontiguousarray(np.concatenate(parts, axis=1))

    def close(self) -> None:
        self._container.close()
