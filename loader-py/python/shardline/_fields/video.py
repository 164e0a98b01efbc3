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
    """Decodes the frames of a clip to RGB. It needs `shardline[video]`.

        sl.Video(frames=16, seconds=2, size=224, crop="random_resized")

    A batch is `[B, T, C, H, W]`, or a list if its rows differ in shape. Each frame is the one that a player
    shows at its time, and `NAME_times` says when it first appeared. A video that is too short repeats its
    last frame. In a row of `Clips`, the frames come from that row's span. In a row of `Timesteps`, a batch
    has the frame of each row's step, as `[B, C, H, W]`.

    The arguments that are not listed here are those of `Image`. All frames of a clip get the same crop, flips
    and augmentations.

    Args:
        ext: The extension of the member to read, or the name of a source column. By default, any usual
            extension of a video is taken.
        frames: The number of frames, which are spread evenly over the clip. Any two of `frames`, `fps` and
            `seconds` decide the third.
        fps: The number of frames to take in each second. Alone, it gives as many frames as the video has time
            for.
        seconds: The duration of the clip. By default the clip is the whole video.
        offsets: In a row of `Timesteps`, the steps to take, counted from the row's own. Offsets are clamped
            to the episode, and `NAME_is_pad` marks the clamped ones.
        crop_time: Where the clip lies: at a `"random"` time, at the `"start"` or at the `"center"`. The
            default is random if the loader shuffles, and otherwise the centre. All videos of a sample share
            one time. `"independent"` is a random time of the field's own.
        hdr: Whether to give the values of an HLG or PQ video as they are stored. By default, such a video is
            a bad sample.
        views: The number of crops to make from one decode. A batch is then `[B, N, T, C, H, W]`.
        default: A pixel value, such as 0, for the frames of a sample that lacks the video. Their times are
            NaN.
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
