"""Clips of video. The core gives their files, and `_ffmpeg` decodes those."""

import copy
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from .. import _checks as checks
from .. import _native
from .field import REQUIRED, Batching, Extensions, Field
from .file import File
from .framing import Sides
from .image import Image

_EXTENSIONS = "mp4;webm;mkv;mov;m4v;avi;flv;ts"
_MAX_FRAMES = 1 << 16


class Video(Field):
    """`frames` frames as `[B, T, C, H, W]`, spread evenly over a clip of `seconds`, or the whole video.

    `crop_time` says where the clip lies. By default that is `"random"` if the loader shuffles, and otherwise
    `"center"`. All videos of a sample are cropped at the same time, unless it is `"independent"`.

    Each frame is the one that is on screen at its time, as a player shows it, and `NAME_times` says when it
    appeared. A video that is too short repeats its last frame. An HDR video is a bad sample, unless `hdr` is
    True, which gives its values as they are stored. The other arguments are those of `Image`, and all frames
    of a clip get one crop and flip.

    It needs `shardline[video]`.
    """

    def __init__(
        self,
        ext: Extensions | None = None,
        *,
        frames: int,
        seconds: float | None = None,
        crop_time: Literal["start", "center", "random", "independent"] | None = None,
        hdr: bool = False,
        size: Sides | Literal["bucket"] | None = None,
        crop: Literal["random_resized", "center", "random", "cover"] | None = None,
        resize: Sides | None = None,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        hflip: float = 0.0,
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        if importlib.util.find_spec("av") is None:
            raise ModuleNotFoundError("Video needs PyAV; install shardline[video]")
        self._frames = checks.integer("frames", frames, 1, _MAX_FRAMES)
        self._seconds = None if seconds is None else checks.positive("seconds", seconds)
        self._crop_time = checks.choice(
            "crop_time", crop_time, None, "start", "center", "random", "independent"
        )
        self._allows_hdr = checks.flag("hdr", hdr)
        self._image = Image(
            size=size,
            crop=crop,
            resize=resize,
            scale=scale,
            ratio=ratio,
            hflip=hflip,
            interpolation=interpolation,
            mean=mean,
            std=std,
        )
        super().__init__(_EXTENSIONS if ext is None else ext, None, REQUIRED)

    def _for_loader(self, batching: Batching) -> Self:
        sized = copy.copy(self)
        sized._image = self._image._for_loader(batching)
        sized._crop_time = self._crop_time or ("random" if batching.is_shuffled else "center")
        _native.Frames.check(sized._image._form["image"])
        return sized

    def _read_as(self, fields: Mapping[str, Field]) -> Field:
        return File(self._extensions)

    def _stays_a_list(self, rows: list[Any]) -> bool:
        return self._image._stays_a_list(rows)
