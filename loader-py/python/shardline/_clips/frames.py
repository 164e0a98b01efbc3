"""The frames of a clip of a video."""

import bisect
import collections
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from .. import _native
from .._errors import BadSampleError

MAX_PIXELS = 1 << 26
# Some containers keep times to a millisecond.
_ROUNDING_S = 1e-3
# A video's last frame may begin this long before its stated end, beyond the time that it says it lasts.
_END_SLACK_S = 1.0
# A seek throws away the frames that the decoder holds, so it pays only if it passes over this much.
_WORTH_A_SEEK_S = 0.5
# Frames are stored at most this many places away from their order on screen.
_REORDERED_FRAMES = 16
_QUARTER_TURN = 90


class Clip:
    """A clip of a file's first video stream. `place` is from 0, for its start, to 1, for its end."""

    def __init__(self, file: Any, seconds: float | None, place: float) -> None:
        streams = [it for it in file.streams.video if not it.disposition & av.stream.Disposition.attached_pic]
        if not streams or streams[0].codec_context is None:
            raise BadSampleError("it has no video of a known codec")
        self.file = file
        self._stream = streams[0]
        decoder = self._stream.codec_context
        if decoder.width * decoder.height > MAX_PIXELS:
            raise BadSampleError(f"its frames are over the limit of {MAX_PIXELS} pixels")
        # Clips are decoded side by side. FFmpeg would otherwise paint over damage.
        decoder.thread_count = 1
        decoder.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
        self._tick = float(self._stream.time_base)
        self.origin = (self._stream.start_time or 0) * self._tick
        """The time of its first frame on the file's clock. All other times here count from that."""
        self._duration = self._find_duration()
        self.has_fixed_length = seconds is not None
        self.seconds = seconds or self._duration
        self.start = place * max(0.0, self._duration - self.seconds)

    def _find_duration(self) -> float:
        stream = self._stream
        if stream.duration:
            return float(stream.duration * self._tick)
        # Matroska has only a tag for when a stream ends, and a recording from a browser has nothing.
        if tag := stream.metadata.get("DURATION"):
            hours, minutes, seconds = map(float, tag.split(":"))
            return (hours * 60 + minutes) * 60 + seconds - self.origin
        if self.file.duration and len(self.file.streams) == 1:
            return float(self.file.duration / av.time_base)
        ends = (it.pts + (it.duration or 0) for it in self.file.demux(stream) if it.pts is not None)
        return float(max(ends, default=0) * self._tick - self.origin)

    def _time_of(self, frame: Any) -> float:
        if frame.best_effort_timestamp is None or frame.is_corrupt:
            raise BadSampleError("one of its frames is damaged")
        return float(frame.best_effort_timestamp * self._tick - self.origin)

    def _ticks(self, time: float) -> int:
        return int((time + self.origin) / self._tick)

    def _decode(self, wanted: list[float]) -> Iterator[Any]:
        """The frames from here on, but for some that are on screen at none of these times."""
        recent: collections.deque[float] = collections.deque(maxlen=_REORDERED_FRAMES)
        for packet in self.file.demux(self._stream):
            is_passed = False
            if packet.pts is not None:
                time = packet.pts * self._tick - self.origin
                next_wanted = wanted[min(bisect.bisect_left(wanted, time), len(wanted) - 1)]
                is_passed = any(time < other <= next_wanted for other in recent)
                recent.append(time)
            # The decoder still takes those that others refer to.
            self._stream.codec_context.skip_frame = "NONREF" if is_passed else "DEFAULT"
            yield from packet.decode()

    def _decode_from(self, time: float, wanted: list[float]) -> tuple[Any, Iterator[Any]]:
        """A frame that is not after this time, or else the very first, and those that follow it."""
        earlier = 0.0
        while True:
            self.file.seek(self._ticks(max(0.0, time - earlier)), stream=self._stream)
            frames = self._decode(wanted)
            first = next(frames, None)
            # An index may go by the order of decoding, where a key frame comes before some that it follows.
            if first is not None and (self._time_of(first) <= time or earlier >= time):
                return first, frames
            if earlier >= time:
                raise BadSampleError("it has no frame that can be decoded")
            earlier = 2 * earlier + _WORTH_A_SEEK_S

    def _has_key_frame(self, after: float, until: float) -> bool:
        entries = self._stream.index_entries
        found = entries.search_timestamp(self._ticks(until))
        return bool(found >= 0 and entries[found].timestamp > self._ticks(after))

    def _shown_at(self, times: list[float]) -> Iterator[Any]:
        shown, frames = self._decode_from(times[0], times)
        following = next(frames, None)
        for time in times:
            if following is not None and self._has_key_frame(
                self._time_of(following) + _WORTH_A_SEEK_S, time
            ):
                shown, frames = self._decode_from(time, times)
                following = next(frames, None)
            while following is not None and self._time_of(following) <= time:
                shown, following = following, next(frames, None)
            end = self._time_of(shown) + (shown.duration or 0) * self._tick
            if following is None and end + _END_SLACK_S < min(time, self._duration):
                raise BadSampleError(
                    f"it is cut short or damaged, with {end:.2f} of its {self._duration:.2f} s"
                )
            yield shown

    def read(self, count: int, renderer: _native.Frames) -> tuple[Any, Any]:
        """So many frames as `[T, H, W, C]`, and their times."""
        wanted = [self.start + number * self.seconds / count + _ROUNDING_S for number in range(count)]
        reformatter = VideoReformatter()
        decoder = self._stream.codec_context
        width, height = round(decoder.width * (self._stream.sample_aspect_ratio or 1)), decoder.height
        if not 0 < width * height <= MAX_PIXELS:
            raise BadSampleError(f"its frames are {width} by {height} pixels")
        pictures, times, turns = [], [], None
        for frame in self._shown_at(wanted):
            turns = round(frame.rotation / _QUARTER_TURN) if turns is None else turns
            pixels = reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
            upright = np.ascontiguousarray(np.rot90(pixels, turns))
            rendered = renderer.render(upright, upright.shape[1], upright.shape[0])
            pictures.append(np.ndarray(rendered.shape, rendered.dtype, rendered.data))
            times.append(self._time_of(frame))
        return np.stack(pictures), np.array(times)
