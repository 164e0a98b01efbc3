"""Sound."""

import numbers
from collections.abc import Iterable
from typing import Any, Literal

from .. import _checks as checks
from .declaration import Callback, Context, Declaration, Output
from .field import CODEC_FILLS, REQUIRED, Extensions, NativeField, checked_extensions, dtype_name, for_core
from .log_mel import LogMel
from .video import Video

_MAX_CHANNELS = 255
_SPEED_LIMITS = 0.25, 4.0
_MAX_SPEEDS = 16


class Audio(NativeField):
    """Decodes and resamples sound.

    A batch is `[B, T]`, or `[B, C, T]` if `channels` is not 1, and is padded with zeros. Each row's own
    length comes in `NAME_length`. With `rate` and `seconds`, T is always their product. A `transform` gets
    each sound without padding. In a row of `Clips`, the sound is that row's span.

    The content decides the format. Kinds other than the usual WAV, AIFF, FLAC, MP3, Vorbis, Opus, AAC and
    ALAC need `shardline[video]`.

    Args:
        ext: The extension of the member to read, or the name of a source column. By default, any usual
            extension of a sound file is taken. For the sound of a video, name its extension, as in
            `"wav;mp4"`.
        rate: The sample rate to resample to. Without it, samples with different rates are an error.
        channels: 1 gives the mean of all channels, and `None` keeps them as they are. Any other number needs
            that many channels, or repeats a single one.
        seconds: The maximum duration to keep.
        crop: Which part to keep: the `"start"`, which is the default, the `"center"`, or a `"random"` part.
            All random crops of one sample share one time. `"independent"` is a random crop with a time of its
            own.
        dtype: `float16`, `float32` or `float64` for values from -1 to 1, or `int16`.
        speed: Speed factors from 0.25 to 4, such as `(0.9, 1.0, 1.1)`. Each row draws one of them for all its
            sounds. The pitch changes too, as in Kaldi.
        features: A `LogMel` to give in place of the sound, as `[B, M, T]`. `NAME_length` then counts frames.
        like: The name of a `Video` field. The sound is then that of the same clip, with silence in any gaps.
        default: 0 gives an empty row for a sample that has no sound.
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
        speed: float | Iterable[float] | None = None,
        features: LogMel | None = None,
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
        if like is not None and (speed is not None or features is not None):
            raise ValueError(
                "like= takes no speed or features; give the Loader sl.Clips, in whose rows all recordings "
                "have one span"
            )
        rate = checks.optional_integer("rate", rate, 1, 768_000)
        if features is not None:
            if not isinstance(features, LogMel):
                raise TypeError(f"features must be such as sl.LogMel.whisper(80), not {features!r}")
            if channels != 1 or dtype_name("dtype", dtype) == "int16":
                raise ValueError("features are floats, and of one channel; leave out channels and dtype")
            rate = features._rate_for(rate)
        self._like, self._features = like, features
        self._options: dict[str, Any] = {
            "rate": rate,
            "speeds": _checked_speeds(speed),
            "features": features._options(rate) if features and rate else None,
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

    @property
    def _is_padded(self) -> bool:
        """Whisper's features all have one length."""
        return not (self._features and self._features._is_whisper)

    def _fixed_length(self, context: Context) -> int | None:
        """Returns the length that its rows are padded to, if that is the same in every batch."""
        video = context.fields.get(self._like or "")
        seconds = video._seconds if isinstance(video, Video) else self._options["seconds"]
        samples = round((seconds or 0) * (self._options["rate"] or 0))
        return (self._features._frames_of(samples) if self._features and samples else samples) or None

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        if context.data.part == "step":
            raise ValueError(f"the field {name!r} reads sound, which has no steps; use sl.Clips for it")
        output = Output(from_array=_channels_first) if self._is_padded else Output()
        if self._like is not None:
            return {name: self._sound_of_clip(self._like, output, context)}
        self._refuse_out_of_step(name, context)
        in_step = [
            other for other, it in context.fields.items() if isinstance(it, Audio) and it._crop == "random"
        ]
        draws_like = in_step[0] if name in in_step else name
        options = {**self._options, "in_clips": context.data.part == "clip"}
        columns = {name: self._column({"audio": options}, output, draws_like=draws_like)}
        if not self._is_padded:
            columns[f"{name}_length"] = Declaration({"soundframes": None}, Output("numbers"))
        return columns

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
        from .._ffmpeg.clip_sound import SoundDecoder

        decoder = SoundDecoder(self._options, bool(self._extensions))
        callback = Callback(
            lambda file, clip: for_core(decoder.decode(file, clip), context),
            "file",
            "padded",
            self._fixed_length(context),
            lambda: for_core(decoder.silence(), context),
            like,
        )
        return self._column(callback, output, extensions=self._extensions or video._extensions, order=1)


def _checked_speeds(speed: Any) -> list[float]:
    listed = [] if speed is None else list(speed) if isinstance(speed, Iterable) else [speed]
    speeds = [checks.real("speed", it) for it in listed]
    least, most = _SPEED_LIMITS
    if len(speeds) > _MAX_SPEEDS or not all(least <= it <= most for it in speeds):
        raise ValueError(
            f"speed must be up to {_MAX_SPEEDS} factors from {least} to {most}, such as (0.9, 1.0, 1.1), "
            f"not {speed!r}"
        )
    return speeds


def slowest_speed(fields: Iterable[Any]) -> float:
    """Returns the lowest speed at which any of these fields plays a sound, or 1 if that is lower."""
    return min([1.0, *(speed for it in fields if isinstance(it, Audio) for speed in it._options["speeds"])])


def _channels_first(array: Any) -> Any:
    return array if array.ndim == 2 else array.swapaxes(1, 2)
