"""Opens a member with FFmpeg, and reads what its container states."""

import contextlib
from collections.abc import Iterator
from typing import Any

import av

from .._errors import BadSampleError

# FFmpeg also knows playlists, which would make it open other files.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,wav,w64,aiff,caf,au,nistsphere,flac,mp3,ogg,aac,ac3,eac3,amr"


@contextlib.contextmanager
def damage_as_bad_sample() -> Iterator[None]:
    """Turns FFmpeg's errors into ours."""
    try:
        yield
    except av.FFmpegError as error:
        raise BadSampleError(f"it is cut short, damaged or of an unknown format ({error.strerror})") from None


def open_file(file: Any) -> Any:
    """Opens a file object from its start."""
    file.seek(0)
    return av.open(file, "r", container_options={"format_whitelist": _FORMATS}, metadata_errors="replace")


def start_of(stream: Any) -> float:
    """Returns the time at which a stream begins, on the file's clock."""
    return float((stream.start_time or 0) * stream.time_base)


def seek(stream: Any, time: float) -> None:
    """Moves to the last key frame that is not after a time on the file's clock, or else to the first."""
    ticks = int(time / stream.time_base)
    try:
        stream.container.seek(ticks, stream=stream)
    except av.error.PermissionError:
        # This is how some formats say that no key frame comes before the time.
        stream.container.seek(max(0, ticks), stream=stream, backward=False)


def stated_end(stream: Any) -> float | None:
    """Returns the time at which the container says that a stream ends, on the file's clock."""
    file = stream.container
    # For a fragmented MP4, which has no count of frames, FFmpeg gives either the duration or the end.
    if file.format.name.startswith("mov") and not stream.frames and start_of(stream) > 0:
        return None
    if stream.duration:
        return start_of(stream) + float(stream.duration * stream.time_base)
    # Matroska has only a tag for when a stream ends, and a recording from a browser has nothing.
    with contextlib.suppress(ValueError):
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "").split(":"))
        return (hours * 60 + minutes) * 60 + seconds
    if file.duration and len(file.streams) == 1 and file.format.name.startswith(("matroska", "flv")):
        return float(file.duration / av.time_base)
    return None
