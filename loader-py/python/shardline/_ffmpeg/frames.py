"""Finds and decodes the frames of a video that are on screen at given times."""

import bisect
import collections
import itertools
from collections.abc import Iterator
from typing import Any

import av

from .._errors import BadSampleError
from .files import damage_as_bad_sample, seek, start_of, stated_end
from .pictures import MAX_PIXELS, Display, Picture, refuse_hdr

# Some containers keep times to a millisecond.
_ROUNDING_S = 1e-3
# A video's last frame may begin this long before its stated end, beyond the time that it says it lasts.
_END_SLACK_S = 1.0
# A seek throws away the frames that the decoder holds, so it pays only if it passes over this much.
_WORTH_A_SEEK_S = 0.5
# Frames are stored at most this many places away from their order on screen.
_REORDERED_FRAMES = 16
_LONGER_THAN_ANY_S = 1e6


def video_streams(file: Any) -> list[Any]:
    return [it for it in file.streams.video if not it.disposition & av.stream.Disposition.attached_pic]


def configure(decoder: Any) -> None:
    """Sets up a decoder that has not been opened yet."""
    if decoder.width * decoder.height > MAX_PIXELS:
        raise BadSampleError(f"its frames are over the limit of {MAX_PIXELS} pixels")
    # Clips are decoded side by side.
    decoder.thread_count = 1
    # FFmpeg would otherwise paint over damage. H.264 marks the frames that it has painted over, and would
    # take it for damage that a key frame of an open group refers to frames from before a seek.
    strictness = {} if decoder.name == "h264" else {"err_detect": "explode"}
    decoder.options = {**strictness, "max_pixels": str(MAX_PIXELS)}


class VideoStream:
    """The first stream of video in a file. All times count from its first frame that can be decoded."""

    def __init__(self, file: Any) -> None:
        if not video_streams(file) or video_streams(file)[0].codec_context is None:
            raise BadSampleError("it has no video of a known codec")
        self.file = file
        self._stream = stream = video_streams(file)[0]
        configure(stream.codec_context)
        self._tick = float(stream.time_base)
        # AVI stores no times of display. FFmpeg numbers its frames as they leave the decoder.
        self._has_display_times = file.format.name != "avi"
        self.origin = 0.0
        """The time of its first frame on the file's clock."""
        self.origin, end = self._find_span()
        self.duration = end - self.origin

    def _find_span(self) -> tuple[float, float]:
        """Returns the times at which it begins and ends, on the file's clock."""
        stream = self._stream
        start, end = start_of(stream), stated_end(stream)
        packets = self.file.demux(stream)
        first = next(packets)
        if not (first.is_keyframe and first.pts == stream.start_time and self._has_display_times):
            frame = next(self._decode(itertools.chain([first], packets), []), None)
            if frame is None:
                raise BadSampleError("it is damaged, and has no frame that can be decoded")
            delay, start = self._time_of(frame) - start, self._time_of(frame)
            if end is not None and not self._has_display_times and first.is_keyframe:
                end += delay
        if end is None:
            # A jump to the last key frame spares reading it all. Not every format can make one.
            seek(stream, start + _LONGER_THAN_ANY_S if self.file.format.name.startswith("mov") else start)
            timed = (it for it in self.file.demux(stream) if it.pts is not None)
            end = max((it.pts + (it.duration or 0) for it in timed), default=0) * self._tick
        return start, end

    def _time_of(self, frame: Any) -> float:
        return float(frame.pts * self._tick - self.origin)

    def _ticks(self, time: float) -> int:
        return int((time + self.origin) / self._tick)

    def _decodable(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Leaves out the packets before the first key frame, and those that are shown before it.

        They refer to frames that the decoder has not had.
        """
        key = next((it for it in packets if it.is_keyframe), None)
        if key is None:
            return
        yield key
        may_compare = self._has_display_times and key.pts is not None
        yield from itertools.dropwhile(
            lambda it: may_compare and it.pts is not None and it.pts < key.pts, packets
        )

    def _decode(self, packets: Iterator[Any], wanted: list[float]) -> Iterator[Any]:
        """Yields the packets' frames, but for some that are on screen at none of the `wanted` times."""
        recent: collections.deque[float] = collections.deque(maxlen=_REORDERED_FRAMES)
        following, entries, interval = None, self._stream.index_entries, 0
        if not self._has_display_times and len(entries) > 1:
            # A frame of an AVI lasts one tick, even where most ticks have no frame.
            interval = (entries[len(entries) - 1].timestamp - entries[0].timestamp) // (len(entries) - 1)
        for packet in self._decodable(packets):
            # An AVI that is shorter than its decoder's delay gives no frame a time.
            if not self._has_display_times and len(entries) and packet.dts == entries[0].timestamp:
                following = packet.dts
            is_passed = False
            if wanted and self._has_display_times and packet.pts is not None:
                time = packet.pts * self._tick - self.origin
                next_wanted = wanted[min(bisect.bisect_left(wanted, time), len(wanted) - 1)]
                is_passed = any(time < other <= next_wanted for other in recent)
                recent.append(time)
            # The decoder still decodes the frames that other frames refer to.
            self._stream.codec_context.skip_frame = "NONREF" if is_passed else "DEFAULT"
            for frame in packet.decode():
                stated = frame.best_effort_timestamp if self._has_display_times else frame.dts
                frame.pts = following if stated is None else stated
                if frame.pts is None and not self._has_display_times:
                    # The last frames have no times of their own, so the caller must begin further back.
                    return
                if frame.pts is None or frame.is_corrupt:
                    raise BadSampleError("one of its frames is damaged")
                following = frame.pts + (interval or frame.duration or 1)
                yield frame

    def _decode_from(self, time: float, wanted: list[float]) -> tuple[Any, Iterator[Any]]:
        """Returns a frame that is not after this time, or else the very first, and those that follow it."""
        earlier = 0.0
        while True:
            # Where a seek goes by the order of decoding, the first key frame lies before the first time.
            is_at_start = earlier > time + _WORTH_A_SEEK_S
            seek(self._stream, self.origin + time - earlier)
            frames = self._decode(self.file.demux(self._stream), wanted)
            first = next(frames, None)
            # An index may go by the order of decoding, where a key frame comes before some that it follows.
            if first is not None and (self._time_of(first) <= time or is_at_start):
                return first, frames
            if is_at_start:
                raise BadSampleError("it is damaged, and has no frame that can be decoded")
            earlier = 2 * earlier + _WORTH_A_SEEK_S

    def _has_key_frame(self, after: float, until: float) -> bool:
        entries = self._stream.index_entries
        found = entries.search_timestamp(self._ticks(until))
        return bool(found >= 0 and entries[found].timestamp > self._ticks(after))

    def _check_reaches(self, last: Any, time: float) -> None:
        end = self._time_of(last) + (last.duration or 0) * self._tick
        if end + _END_SLACK_S < min(time, self.duration):
            raise BadSampleError(f"it is cut short or damaged, with {end:.2f} of its {self.duration:.2f} s")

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
            if following is None:
                self._check_reaches(shown, time)
            yield shown

    def display(self) -> Display:
        return Display.of(self._stream, self._decode_from(_ROUNDING_S, [])[0])

    def decode_all(self) -> None:
        """Raises whatever reading any clip of it would."""
        last, frames = self._decode_from(_ROUNDING_S, [])
        Display.of(self._stream, last)
        refuse_hdr(last)
        self._check_reaches(collections.deque(itertools.chain([last], frames), maxlen=1)[0], self.duration)

    @damage_as_bad_sample()
    def frame_times(self) -> list[float]:
        """Returns the times of all its frames."""
        if not self._has_display_times:
            first, frames = self._decode_from(0.0, [])
            return [self._time_of(frame) for frame in itertools.chain([first], frames)]
        seek(self._stream, self.origin - _WORTH_A_SEEK_S)
        shown = (it for it in self.file.demux(self._stream) if it.pts is not None and not it.is_discard)
        times = sorted(self._time_of(packet) for packet in shown)
        return [time for time in times if time > -_ROUNDING_S]

    def read(self, times: list[float], allows_hdr: bool, planes_from: int) -> Iterator[tuple[float, Picture]]:
        """Yields the picture that is on screen at each of these times, after the time when it appeared."""
        display = None
        with damage_as_bad_sample():
            for frame in self._shown_at(times):
                display = display or Display.of(self._stream, frame)
                yield self._time_of(frame), display.picture(frame, allows_hdr, planes_from)

    def close(self) -> None:
        self.file.close()
