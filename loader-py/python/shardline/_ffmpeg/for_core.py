"""The functions that the core calls when it needs FFmpeg. Each takes a member as a file object."""

import contextlib
from typing import Any

from .files import damage_as_bad_sample, open_file
from .frames import VideoStream, has_video
from .sound import Sound


@damage_as_bad_sample()
def open_sound(file: Any) -> Sound | None:
    with contextlib.ExitStack() as opened:
        container = opened.enter_context(open_file(file))
        if not container.streams.audio:
            return None
        sound = Sound(file, container)
        opened.pop_all()
        return sound


@damage_as_bad_sample()
def measure_video(file: Any) -> tuple[float, int, int] | None:
    """Returns the seconds that play, and the width and height of the picture as it is shown."""
    with open_file(file) as container:
        if not has_video(container):
            return None
        video = VideoStream(container)
        return video.duration, *video.shown_size()


@damage_as_bad_sample()
def check_video(file: Any) -> bool:
    with open_file(file) as container:
        if found := has_video(container):
            VideoStream(container).decode_all()
        return found
