"""Clips of video, and the frames of an episode's steps."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from .. import _checks as checks
from .. import _ffmpeg
from ..augment import Augmentation
from .declaration import Context, Declaration, Output
from .field import REQUIRED, Extensions, NativeField, checked_extensions
from .framing import Crop, Sides
from .image import Image
from .steps import checked_offsets, offsets_in, padding_marks

_EXTENSIONS = "mp4;webm;mkv;mov;m4v;avi;flv;ts"
_MAX_FRAMES = 1 << 16


class Video(NativeField):
    """Frames as `[B, T, C, H, W]`, from a clip of `seconds`, or else from the whole video or a row's span.

    `frames` are spread evenly over the clip, or they come at `fps` for as long as it lasts. Any two of
    `frames`, `fps` and `seconds` decide the third. Rows that differ in shape come as a list.

    `crop_time` says where the clip lies. By default that is `"random"` if the loader shuffles, and otherwise
    `"center"`. All videos of a sample are cropped at the same time, unless it is `"independent"`.

    Each frame is the one that is on screen at its time, as a player shows it, and `NAME_times` says when it
    appeared. A video that is too short repeats its last frame. An HDR video is a bad sample, unless `hdr` is
    True, which gives its values as they are stored.

    In a row of `Timesteps` it gives the frame of that step as `[B, C, H, W]`. `offsets` gives those of
    several steps, counted from the row's own. They are clamped to the episode, and `NAME_is_pad` marks the
    clamped ones.

    `default` is a level such as 0, which fills the frames of a sample that lacks the video. Their times are
    NaN. The other arguments are those of `Image`. All frames of a clip get the same crop, flips and
    augmentations, and `views` gives `[B, N, T, C, H, W]` from one decode.

    It needs `shardline[video]`.
    """

    def __init__(
        self,
        ext: Extensions | None = None,
        *,
        frames: int | None = None,
        fps: float | None = None,
        seconds: float | None = None,
        offsets: Iterable[int] | None = None,
        crop_time: Literal["start", "center", "random", "independent"] | None = None,
        hdr: bool = False,
        size: Sides | Literal["bucket"] | None = None,
        crop: Crop | None = None,
        resize: Sides | None = None,
        max_pixels: int | None = None,
        min_pixels: int | None = None,
        multiple_of: int | None = None,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        zoom: Sequence[float] | None = None,
        fill: int = 0,
        hflip: float = 0.0,
        vflip: float = 0.0,
        views: int | None = None,
        augment: Sequence[Augmentation] = (),
        dtype: Any = None,
        interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        default: Any = REQUIRED,
    ) -> None:
        if not _ffmpeg.is_available():
            raise ModuleNotFoundError("Video needs PyAV 18 or later; install shardline[video]")
        self._frames, self._fps, self._seconds = _checked_timing(frames, fps, seconds)
        self._offsets = checked_offsets(offsets)
        self._crop_time = checks.choice(
            "crop_time", crop_time, None, "start", "center", "random", "independent"
        )
        self._allows_hdr = checks.flag("hdr", hdr)
        self._image = Image(
            size=size,
            crop=crop,
            resize=resize,
            max_pixels=max_pixels,
            min_pixels=min_pixels,
            multiple_of=multiple_of,
            scale=scale,
            ratio=ratio,
            zoom=zoom,
            fill=fill,
            hflip=hflip,
            vflip=vflip,
            views=views,
            augment=augment,
            dtype=dtype,
            interpolation=interpolation,
            mean=mean,
            std=std,
        )
        is_random = crop in ("random", "random_resized") or zoom or augment or 0 < hflip < 1 or 0 < vflip < 1
        if (views or 1) > 1 and crop != "spread" and not is_random:
            raise ValueError(
                'all views would be the same; give crop="spread" for crops from one end of the frame to the '
                "other, or a random crop"
            )
        if default is not REQUIRED and not isinstance(default, numbers.Real):
            raise TypeError(f"the default of Video must be a level such as 0, not {default!r}")
        missing = default is REQUIRED or {"fill": checks.number_text("default", default)}
        super().__init__(checked_extensions(_EXTENSIONS if ext is None else ext), default, missing)

    def _crop_time_in(self, context: Context) -> str:
        return self._crop_time or ("random" if context.is_shuffled else "center")

    def _group(self, name: str, context: Context) -> list[str]:
        """Returns the fields whose clips coincide with its own, because they share one draw."""
        crop_time = self._crop_time_in(context)
        if not self._seconds or crop_time == "independent":
            return [name]
        clips = {other: it for other, it in context.fields.items() if isinstance(it, Video) and it._seconds}
        return [other for other, it in clips.items() if it._crop_time_in(context) == crop_time]

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        offsets = offsets_in(context, name, self._offsets)
        if offsets and (self._frames or self._fps or self._seconds or self._crop_time):
            raise ValueError(
                f"the field {name!r} reads steps, so it takes no frames, fps, seconds or crop_time; "
                "for several steps, give offsets="
            )
        if not (offsets or self._frames or self._fps):
            raise ValueError(f"the field {name!r} needs frames= or fps=, unless the Loader has sl.Timesteps")
        group, crop_time = self._group(name, context), self._crop_time_in(context)
        has_time_axis = not offsets or self._offsets is not None
        choice = {
            "frames": self._frames,
            "fps": self._fps,
            "seconds": self._seconds,
            "crop_time": "random" if crop_time == "independent" else crop_time,
            "offsets": offsets,
            "group": group,
        }
        video = {
            "name": name,
            "choice": choice,
            "image": self._image._options_in(context),
            "has_time_axis": has_time_axis,
            "allows_hdr": self._allows_hdr,
        }
        count = self._frames or len(offsets)
        shape = [] if not has_time_axis else [count] if count else None
        columns = {
            name: self._column({"video": video}, Output("values")),
            f"{name}_times": Declaration({"frametimes": {"video": name, "shape": shape}}, Output("values")),
            **padding_marks(name, self._offsets),
        }
        if len(group) > 1:
            # A clip's place depends on the durations of all videos of its group, so those are opened first.
            missing = "error" if self._default is REQUIRED else "mark"
            opener = {"videoopener": {"video": name}}
            columns[f"{name} (opening)"] = self._column(opener, Output(), missing=missing, order=-1)
        return columns


def _checked_timing(frames: Any, fps: Any, seconds: Any) -> tuple[int | None, float | None, float | None]:
    """Returns the three, of which any two decide the third."""
    frames = checks.optional_integer("frames", frames, 1, _MAX_FRAMES)
    fps = None if fps is None else checks.positive("fps", fps)
    seconds = None if seconds is None else checks.positive("seconds", seconds)
    if fps is None or (frames is None and seconds is None):
        return frames, fps, seconds
    if frames is None:
        frames = checks.integer("fps times seconds", max(1, round(fps * seconds)), 1, _MAX_FRAMES)
    elif seconds is not None and not math.isclose(frames, fps * seconds, abs_tol=0.5):
        raise ValueError(f"{seconds:g} seconds at fps={fps:g} are not {frames} frames; leave one of them out")
    return frames, fps, frames / fps
