"""Decodes the clips of `Video` fields, and the sound of `Audio` fields that are like them, on any thread."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._errors import BadSampleError, DataError
from .._fields.declaration import SampleState
from .files import damage_as_bad_sample, open_file, start_of
from .frames import VideoStream
from .sound import read_stretch


class OpenVideo(NamedTuple):
    stream: VideoStream
    renderer: _native.Frames


class Clip(NamedTuple):
    video: VideoStream
    start: float
    seconds: float
    times: Any
    """The time at which each of its frames appeared."""


@dataclass
class ClipDecoder:
    name: str
    frames: int
    seconds: float | None
    crop_time: str
    allows_hdr: bool
    image_options: dict[str, Any]
    group: list[str]
    """The fields whose clips coincide, because they share one draw and one duration."""

    @damage_as_bad_sample()
    def open(self, file: Any, draws: "_native.Draws", state: SampleState) -> None:
        stream = VideoStream(state.enter_context(open_file(file)))
        state.values[self.name] = OpenVideo(stream, _native.Frames(draws, self.image_options))

    @damage_as_bad_sample()
    def decode(self, state: SampleState) -> Any:
        """Returns the frames as `[T, C, H, W]`. All videos of the group must be open."""
        video, renderer = state.values[self.name]
        start, seconds = 0.0, self.seconds or video.duration
        if self.seconds:
            group: list[OpenVideo] = [state.values[name] for name in self.group]
            place = {"start": 0.0, "center": 0.5}.get(self.crop_time, group[0].renderer.draw)
            start = place * max(0.0, min(it.stream.duration for it in group) - seconds)
        frames, times = video.read(start, seconds, self.frames, renderer, self.allows_hdr)
        state.values[clip_name(self.name)] = Clip(video, start, seconds, times)
        return frames


def clip_name(video: str) -> str:
    """Returns the name under which a field's `Clip` is in the sample's state."""
    return f"__clip of {video}__"


@dataclass
class SoundDecoder:
    video: str
    options: dict[str, Any]
    """The options of the core's `Audio` codec."""
    _rates: dict[str, int] = field(default_factory=dict)

    @damage_as_bad_sample()
    def decode(self, own_file: Any, state: SampleState) -> Any:
        """Returns the sound of the clip, from a file of its own or else from that of the video."""
        clip: Clip = state.values[clip_name(self.video)]
        file = clip.video.file if own_file is None else state.enter_context(open_file(own_file))
        if not file.streams.audio:
            if self.options["has_default"]:
                return self.silence()
            raise BadSampleError("it has no sound; for an empty row, give default=0")
        stream, rate = file.streams.audio[0], self.options["rate"]
        if rate is None and (rate := self._rates.setdefault("first", stream.rate)) != stream.rate:
            raise DataError(f"its rate is {stream.rate} Hz, and that of other samples {rate} Hz; give rate=")
        # A file of its own has its own clock, which in MP3 begins with the encoder's delay.
        origin = clip.video.origin if own_file is None else start_of(stream)
        return self._row(read_stretch(stream, origin + clip.start, round(clip.seconds * rate), rate))

    def silence(self) -> Any:
        return self._row(np.zeros((1, 0), np.float32))

    def _row(self, planes: Any) -> Any:
        """Turns float `[C, T]` into `[T]` or `[T, C]` of the field's type."""
        channels, dtype = self.options["channels"], self.options["dtype"]
        if channels == 1:
            row = planes.mean(0)
        elif channels is None or len(planes) in (1, channels):
            row = np.broadcast_to(planes, (channels or len(planes), planes.shape[1])).T
        else:
            raise BadSampleError(
                f"it has {len(planes)} channels, and not {channels}; channels=1 mixes them down"
            )
        if dtype == "int16":
            row = np.clip(np.rint(row * 2**15), -(2**15), 2**15 - 1)
        return row.astype(dtype)
