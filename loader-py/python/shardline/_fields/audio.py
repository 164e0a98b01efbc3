"""Sound."""

import numbers
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from .. import _checks as checks
from .field import REQUIRED, Extensions, Field, dtype_name, padded
from .file import File
from .video import Video

_MAX_CHANNELS = 255


class Audio(Field):
    """Sound as `[B, T]`, or with other `channels` than 1 as `[B, C, T]`, padded with zeros.

    Each row's own length comes in `NAME_length`. WAV, AIFF, FLAC, MP3, Vorbis, Opus, AAC and ALAC are told
    by their content. `rate` resamples. One channel is the mean of all, and `channels=None` keeps them.
    `seconds` keeps at most so much, from where `crop` says. Floats go from -1 to 1.

    `like` names a `Video` field, and gives the sound of the same clip. `default=0` gives an empty row for
    a sample with no sound.
    """

    _needs_extension = False
    _gives_arrays = True
    _usual_number = "rate"

    def __init__(
        self,
        ext: Extensions | None = None,
        *,
        rate: int | None = None,
        channels: int | None = 1,
        seconds: float | None = None,
        crop: Literal["start", "center", "random"] = "start",
        dtype: Any = "float32",
        like: str | None = None,
        default: Any = REQUIRED,
    ) -> None:
        checks.choice("crop", crop, "start", "center", "random")
        if not isinstance(like, str | None):
            raise TypeError(f"like must be the name of a Video field, not {like!r}")
        if like is not None and (seconds is not None or crop != "start"):
            raise ValueError(f"like={like!r} takes that field's clip; leave out seconds and crop here")
        if crop != "start" and seconds is None:
            raise ValueError(f"crop={crop!r} needs seconds")
        self._like = like
        self._options: dict[str, Any] = {
            "rate": None if rate is None else checks.integer("rate", rate, 1, 768_000),
            "channels": None if channels is None else checks.integer("channels", channels, 1, _MAX_CHANNELS),
            "seconds": None if seconds is None else checks.positive("seconds", seconds),
            "crop": crop,
            "dtype": checks.choice(
                "dtype", dtype_name("dtype", dtype), "float32", "float16", "float64", "int16"
            ),
            "has_default": default is not REQUIRED,
        }
        super().__init__(ext, {"audio": self._options}, default)

    def _stand_in(self, default: Any) -> object:
        if not isinstance(default, numbers.Real) or default != 0:
            raise TypeError(f"the default of Audio can only be 0, for an empty row, not {default!r}")
        return {"fill": "0"}

    def _read_as(self, fields: Mapping[str, Field]) -> Field:
        if self._like is None:
            return self
        video = fields.get(self._like)
        if not isinstance(video, Video):
            raise ValueError(f'an Audio is like="{self._like}", but no Video field has that name')
        return File(
            self._extensions or video._extensions, default=None if self._options["has_default"] else REQUIRED
        )

    def _from_stacked(self, array: Any) -> Any:
        return array if array.ndim == 2 else array.swapaxes(1, 2)

    def _length_of(self, array: Any) -> int:
        return int(array.shape[-1])

    def _to_length(self, array: Any, length: int) -> Any:
        return padded(array.swapaxes(0, -1), length, 0).swapaxes(0, -1)

    def _pads_to_longest(self) -> bool:
        return self._like is None and None in (self._options["rate"], self._options["seconds"])

    def _finished(self, planes: Any, length: int | None) -> Any:
        """The row for sound that PyAV has decoded, as float `[C, T]`."""
        channels, dtype = self._options["channels"], self._options["dtype"]
        row = (
            planes.mean(0)
            if channels == 1
            else np.broadcast_to(planes, (channels or len(planes), planes.shape[1]))
        )
        if dtype == "int16":
            row = np.clip(np.rint(row * 2**15), -(2**15), 2**15 - 1)
        return self._to_length(row.astype(dtype), length or 0)
