"""Sound."""

import numbers
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from .. import _checks as checks
from .field import REQUIRED, Extensions, Field, dtype_name
from .file import File
from .video import Video

_MAX_CHANNELS = 255


class Audio(Field):
    """Sound as `[B, T]`, or with other `channels` than 1 as `[B, C, T]`, padded with zeros.

    Each row's own length comes in `NAME_length`. The format is told by the content, and all but the
    usual kinds need `shardline[video]`. `rate` resamples. One channel is the mean of all, and `channels=None`
    keeps them. Floats go from -1 to 1. A `transform` gets each sound without padding.

    `seconds` keeps at most so much, from the start or from where `crop` says. All sounds of a sample that are
    cropped at `"random"` are cropped at the same time, and each `"independent"` one at a time of its own.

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
        crop: Literal["start", "center", "random", "independent"] | None = None,
        dtype: Any = "float32",
        like: str | None = None,
        default: Any = REQUIRED,
    ) -> None:
        self._crop = crop
        """None if it was left to the default."""
        crop = "start" if crop is None else crop
        checks.choice("crop", crop, "start", "center", "random", "independent")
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
            "crop": "random" if crop == "independent" else crop,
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

    def _spec(self, name: str, fields: Mapping[str, Field]) -> dict[str, Any]:
        in_step = [other for other, it in fields.items() if isinstance(it, Audio) and it._crop == "random"]
        return {**super()._spec(name, fields), "draws_like": in_step[0] if name in in_step else name}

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

    def _finished(self, planes: Any) -> Any:
        """The row for sound that PyAV has decoded, as float `[C, T]`."""
        channels, dtype = self._options["channels"], self._options["dtype"]
        row = (
            planes.mean(0)
            if channels == 1
            else np.broadcast_to(planes, (channels or len(planes), planes.shape[1]))
        )
        if dtype == "int16":
            row = np.clip(np.rint(row * 2**15), -(2**15), 2**15 - 1)
        return row.astype(dtype)
