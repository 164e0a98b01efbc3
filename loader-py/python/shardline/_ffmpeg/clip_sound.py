"""Decodes the sound of a video's clip, for an `Audio` field that is like a `Video` field."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._errors import BadSampleError, DataError
from .files import damage_as_bad_sample, open_file, start_of
from .sound import read_stretch

Clip = tuple[float, float, float, int | None]
"""The start and the seconds of a clip, the time of its video's first frame on the container's clock, and the
only channel that its segment takes."""


@dataclass
class SoundDecoder:
    options: dict[str, Any]
    """The options of the core's `Audio` codec."""
    has_own_file: bool
    """Whether the sound is in another member than the video."""
    _rates: dict[str, int] = field(default_factory=dict)

    @damage_as_bad_sample()
    def decode(self, file: Any, clip: Clip | None) -> Any:
        """Returns the sound of the clip. There is no clip if the sample lacks the video."""
        with open_file(file) as container:
            if clip is None or not container.streams.audio:
                if self.options["has_default"]:
                    return self.silence()
                lacking = "sound" if clip else "video to be like"
                raise BadSampleError(f"it has no {lacking}; for an empty row, give default=0")
            stream, rate = container.streams.audio[0], self.options["rate"]
            if rate is None and (rate := self._rates.setdefault("first", stream.rate)) != stream.rate:
                raise DataError(
                    f"its rate is {stream.rate} Hz, and that of other samples {rate} Hz; give rate="
                )
            start, seconds, origin, channel = clip
            # A file of its own has its own clock, which in MP3 begins with the encoder's delay.
            origin = start_of(stream) if self.has_own_file else origin
            planes = read_stretch(stream, origin + start, round(seconds * rate), rate)
            if channel is not None and channel >= len(planes):
                raise BadSampleError(
                    f"its segment takes channel {channel}, counting from 0, and it has {len(planes)}"
                )
            return self._row(planes if channel is None else planes[channel : channel + 1])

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
