"""Sound."""

import numbers
from typing import Any, Literal

from .. import _checks as checks
from .. import _native
from .declaration import Callback, Context, Declaration, Output, SampleState
from .field import CODEC_FILLS, REQUIRED, Extensions, NativeField, checked_extensions, dtype_name, for_core
from .video import Video

_MAX_CHANNELS = 255


class Audio(NativeField):
    """Sound as `[B, T]`, or with other `channels` than 1 as `[B, C, T]`, padded with zeros.

    Each row's own length comes in `NAME_length`. The format is told by the content, and all but the
    usual kinds need `shardline[video]`. `rate` resamples. One channel is the mean of all, and `channels=None`
    keeps them. Floats go from -1 to 1. A `transform` gets each sound without padding.

    `seconds` keeps at most so much, from the start or from where `crop` says. All sounds of a sample that are
    cropped at `"random"` are cropped at the same time, and each `"independent"` one at a time of its own.

    `like` names a `Video` field, and gives the sound of the same clip. `default=0` gives an empty row for
    a sample with no sound.
    """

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
        """The crop that the caller gave, or None for the default."""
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
            "rate": checks.optional_integer("rate", rate, 1, 768_000),
            "channels": checks.optional_integer("channels", channels, 1, _MAX_CHANNELS),
            "seconds": None if seconds is None else checks.positive("seconds", seconds),
            "crop": "random" if crop == "independent" else crop,
            "dtype": checks.choice(
                "dtype", dtype_name("dtype", dtype), "float32", "float16", "float64", "int16"
            ),
            "has_default": default is not REQUIRED,
        }
        if default is not REQUIRED and (not isinstance(default, numbers.Real) or default != 0):
            raise TypeError(f"the default of Audio can only be 0, for an empty row, not {default!r}")
        super().__init__(checked_extensions(ext, "rate"), default, CODEC_FILLS)

    def _fixed_length(self, context: Context) -> int | None:
        """Returns the length that its rows are padded to, if that is the same in every batch."""
        video = context.fields.get(self._like or "")
        seconds = video._seconds if isinstance(video, Video) else self._options["seconds"]
        return round((seconds or 0) * (self._options["rate"] or 0)) or None

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        output = Output(from_array=_channels_first)
        if self._like is not None:
            return {name: self._sound_of_clip(self._like, output, context)}
        self._refuse_out_of_step(name, context)
        in_step = [
            other for other, it in context.fields.items() if isinstance(it, Audio) and it._crop == "random"
        ]
        draws_like = in_step[0] if name in in_step else name
        return {name: self._column({"audio": self._options}, output, draws_like=draws_like)}

    def _refuse_out_of_step(self, name: str, context: Context) -> None:
        for clip, video in context.fields.items():
            if not (isinstance(video, Video) and video._seconds and self._options["seconds"]):
                continue
            if self._crop == "random" or (self._crop is None and video._crop_time_in(context) != "start"):
                raise ValueError(
                    f"the field {name!r} would be cropped at another time than {clip!r}; give it "
                    f'like={clip!r} for the sound of that clip, or choose crop="start" or "independent"'
                )

    def _sound_of_clip(self, like: str, output: Output, context: Context) -> Declaration:
        video = context.fields.get(like)
        if not isinstance(video, Video):
            raise ValueError(f'an Audio is like="{like}", but no Video field has that name')
        from .._ffmpeg.clips import SoundDecoder

        decoder = SoundDecoder(like, self._options)

        def decode(file: Any, draws: "_native.Draws", state: SampleState) -> Any:
            return for_core(decoder.decode(file, state), context)

        callback = Callback(
            decode,
            "file" if self._extensions else "nothing",
            "padded",
            self._fixed_length(context),
            lambda: for_core(decoder.silence(), context),
        )
        return self._column(callback, output, extensions=self._extensions or video._extensions, order=1)


def _channels_first(array: Any) -> Any:
    return array if array.ndim == 2 else array.swapaxes(1, 2)
