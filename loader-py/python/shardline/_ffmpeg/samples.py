"""Replaces the files in a sample with the clips and the sound that its fields want of them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._batch.columns import Columns
from .._errors import BadSampleError, DataError
from .._fields import Audio, Video
from .files import damage_as_bad_sample, open_file, start_of
from .frames import VideoStream
from .sound import read_stretch


class Clip(NamedTuple):
    video: VideoStream
    start: float
    seconds: float


@contextlib.contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        with damage_as_bad_sample():
            yield
    except DataError as error:
        raise type(error)(f"field {field!r}: {error}") from None


class ClipDecoder:
    """Decodes the `Video` fields of a sample, and the `Audio` fields that are like them, on any thread."""

    def __init__(self, pipeline: _native.Pipeline, columns: Columns) -> None:
        self._pipeline = pipeline
        self._columns = columns
        self._videos = {name: it for name, it in columns.fields.items() if isinstance(it, Video)}
        self._first_rates: dict[str, int] = {}

    def __call__(self, sample: dict[str, Any], row: _native.Row) -> None:
        with contextlib.ExitStack() as files:
            videos, renderers = {}, {}
            for name, field in self._videos.items():
                with _naming(name):
                    videos[name] = VideoStream(files.enter_context(open_file(sample[name])))
                renderers[name] = _native.Frames(self._pipeline, row, name, field._image._form["image"])
            for name, field in self._videos.items():
                clip = self._choose_clip(name, videos, renderers)
                with _naming(name):
                    frames, times = clip.video.read(
                        clip.start, clip.seconds, field._frames, renderers[name], field._allows_hdr
                    )
                sample[name] = self._columns.wrap(frames.transpose(0, 3, 1, 2))
                sample[f"{name}_times"] = self._columns.wrap(times)
                self._add_sounds(sample, name, clip, files)

    def _choose_clip(
        self, name: str, videos: dict[str, VideoStream], renderers: dict[str, _native.Frames]
    ) -> Clip:
        """Fields with the same `crop_time` share one draw and one duration, so their clips coincide."""
        field = self._videos[name]
        if field._seconds is None:
            return Clip(videos[name], 0.0, videos[name].duration)
        group = [
            other for other, it in self._videos.items() if it._seconds and it._crop_time == field._crop_time
        ]
        group = [name] if field._crop_time == "independent" else group
        place = {"start": 0.0, "center": 0.5}.get(field._crop_time or "", renderers[group[0]].draw)
        duration = min(videos[other].duration for other in group)
        return Clip(videos[name], place * max(0.0, duration - field._seconds), field._seconds)

    def _add_sounds(
        self, sample: dict[str, Any], video: str, clip: Clip, files: contextlib.ExitStack
    ) -> None:
        for name, field in self._columns.fields.items():
            if isinstance(field, Audio) and field._like == video:
                with _naming(name):
                    is_apart = bool(field._extensions)
                    file = (
                        (sample[name] and files.enter_context(open_file(sample[name])))
                        if is_apart
                        else clip.video.file
                    )
                    planes = self._sound(name, field, file, clip)
                sample[name] = self._columns.wrap(field._finished(planes))
                sample[f"{name}_length"] = planes.shape[1]

    def _sound(self, name: str, field: Audio, file: Any, clip: Clip) -> Any:
        """Returns the sound of a clip as `[C, T]`."""
        rate, channels = field._options["rate"], field._options["channels"]
        if file and file.streams.audio:
            stream = file.streams.audio[0]
            if rate is None and (rate := self._first_rates.setdefault(name, stream.rate)) != stream.rate:
                raise DataError(
                    f"its rate is {stream.rate} Hz, and that of other samples {rate} Hz; give rate="
                )
            # A file of its own has its own clock, which in MP3 begins with the encoder's delay.
            origin = clip.video.origin if file is clip.video.file else start_of(stream)
            planes = read_stretch(stream, origin + clip.start, round(clip.seconds * rate), rate)
        elif field._options["has_default"]:
            planes = np.zeros((1, 0), np.float32)
        else:
            raise BadSampleError("it has no sound; for an empty row, give default=0")
        if channels not in (None, 1) and len(planes) not in (1, channels):
            raise BadSampleError(
                f"it has {len(planes)} channels, and not {channels}; channels=1 mixes them down"
            )
        return planes
