"""Clips of video. They are decoded in Python, by the same path as any field that a user writes."""

import importlib.util
from collections.abc import Sequence
from typing import Any, Literal

from .. import _checks as checks
from .. import _native
from .declaration import Callback, Context, Declaration, Output, SampleState
from .field import Extensions, NativeField, checked_extensions, for_core
from .framing import Sides
from .image import Image

_EXTENSIONS = "mp4;webm;mkv;mov;m4v;avi;flv;ts"
_MAX_FRAMES = 1 << 16
_SECONDS_PER_FRAME = 1e-3


class Video(NativeField):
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
        super().__init__(checked_extensions(_EXTENSIONS if ext is None else ext))

    def _crop_time_in(self, context: Context) -> str:
        return self._crop_time or ("random" if context.is_shuffled else "center")

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        from .._ffmpeg.clips import ClipDecoder, clip_name

        options, crop_time = self._image._options_in(context), self._crop_time_in(context)
        _native.Frames.check(options)
        clips = {other: it for other, it in context.fields.items() if isinstance(it, Video) and it._seconds}
        in_step = [other for other, it in clips.items() if it._crop_time_in(context) == crop_time]
        group = in_step if self._seconds and crop_time != "independent" else [name]
        decoder = ClipDecoder(name, self._frames, self._seconds, crop_time, self._allows_hdr, options, group)

        def frames(file: Any, draws: "_native.Draws", state: SampleState) -> Any:
            if len(group) == 1:
                decoder.open(file, draws, state)
            return for_core(decoder.decode(state), context)

        def times(file: None, draws: "_native.Draws", state: SampleState) -> Any:
            return for_core(state.values[clip_name(name)].times, context)

        takes: Any = "file" if len(group) == 1 else "nothing"
        callback = Callback(frames, takes, seconds=self._frames * _SECONDS_PER_FRAME)
        columns = {
            name: self._column(callback, Output("values")),
            f"{name}_times": self._column(Callback(times, "nothing"), Output("values")),
        }
        if len(group) > 1:
            # A clip's place depends on the durations of all videos of its group, so those are opened first.
            opener = Callback(decoder.open, "file", "nothing")
            columns[f"{name} (opening)"] = self._column(opener, Output(), draws_like=name, order=-1)
        return columns
