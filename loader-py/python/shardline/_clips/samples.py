"""Replaces the files in a sample with what its fields want of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from .. import _native
from .._batch.columns import Columns
from .._errors import BadSampleError, DataError
from .._fields import Audio, Video
from .frames import Clip
from .sound import read_sound

# FFmpeg also knows playlists, which would make it open other files.
_FORMATS = "mov,matroska,avi,wav,aiff,flac,mp3,ogg,aac"


@contextlib.contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise BadSampleError(
            f"field {field!r}: it is damaged, or of an unknown format ({error.strerror})"
        ) from None
    except DataError as error:
        raise type(error)(f"field {field!r}: {error}") from None


def _open(file: Any) -> Any:
    return av.open(file, "r", container_options={"format_whitelist": _FORMATS}, metadata_errors="replace")


class ClipDecoder:
    """It may be used from many threads."""

    def __init__(self, pipeline: _native.Pipeline, columns: Columns) -> None:
        self._pipeline = pipeline
        self._columns = columns
        self._first_rates: dict[str, int] = {}

    def __call__(self, sample: dict[str, Any], row: _native.Row) -> None:
        for name, field in self._columns.fields.items():
            if isinstance(field, Video):
                with contextlib.ExitStack() as files:
                    with _naming(name):
                        clip = self._add_frames(
                            sample, row, name, field, files.enter_context(_open(sample[name]))
                        )
                    self._add_sounds(sample, name, clip, files)

    def _add_frames(
        self, sample: dict[str, Any], row: _native.Row, name: str, field: Video, file: Any
    ) -> Clip:
        renderer = _native.Frames(self._pipeline, row, name, field._image._form["image"])
        place = {"start": 0.0, "center": 0.5, "random": renderer.draw}[field._crop_time]
        clip = Clip(file, field._seconds, place)
        frames, times = clip.read(field._frames, renderer)
        sample[name] = self._columns.wrap(frames.transpose(0, 3, 1, 2))
        sample[f"{name}_times"] = self._columns.wrap(times)
        return clip

    def _add_sounds(
        self, sample: dict[str, Any], video: str, clip: Clip, files: contextlib.ExitStack
    ) -> None:
        for name, field in self._columns.fields.items():
            if isinstance(field, Audio) and field._like == video:
                with _naming(name):
                    is_apart = bool(field._extensions)
                    file = (
                        sample[name] and files.enter_context(_open(sample[name])) if is_apart else clip.file
                    )
                    planes, length = self._sound(
                        name, field, file, clip.start + (0 if is_apart else clip.origin), clip
                    )
                sample[name] = self._columns.wrap(field._finished(planes, length))
                sample[f"{name}_length"] = planes.shape[1]

    def _sound(self, name: str, field: Audio, file: Any, start: float, clip: Clip) -> tuple[Any, int | None]:
        """The sound as `[C, T]`, and the length that all rows have, if they have one."""
        rate, channels = field._options["rate"], field._options["channels"]
        if file and file.streams.audio:
            stream = file.streams.audio[0]
            if rate is None and (rate := self._first_rates.setdefault(name, stream.rate)) != stream.rate:
                raise DataError(
                    f"its rate is {stream.rate} Hz, and that of other samples {rate} Hz; give rate="
                )
            planes = read_sound(stream, start, clip.seconds, rate)
        elif field._options["has_default"]:
            planes = np.zeros((1, 0), np.float32)
        else:
            raise BadSampleError("it has no sound; for an empty row, give default=0")
        if channels not in (None, 1) and len(planes) not in (1, channels):
            raise BadSampleError(
                f"it has {len(planes)} channels, and not {channels}; channels=1 mixes them down"
            )
        return planes, round(clip.seconds * rate) if rate and clip.has_fixed_length else None
