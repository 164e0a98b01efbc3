"""The functions that the core calls when it needs FFmpeg. Each takes a member as a file object."""

import contextlib
from typing import Any

from .files import damage_as_bad_sample, open_file
from .frames import VideoStream, video_streams
from .packets import PacketDecoders, list_packets
from .remux import cut_video, join_images
from .sound import Sound

__all__ = [
    "PacketDecoders",
    "check_video",
    "cut_video",
    "describe_video",
    "join_images",
    "open_sound",
    "open_video",
]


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
def open_video(file: Any) -> VideoStream:
    with contextlib.ExitStack() as opened:
        video = VideoStream(opened.enter_context(open_file(file)))
        opened.pop_all()
        return video


@damage_as_bad_sample()
def describe_video(file: Any) -> tuple[float, int, int, Any] | None:
    """Returns the seconds that play, the width and height of the picture as it is shown, and its packets."""
    with open_file(file) as container:
        if not video_streams(container):
            return None
        video = VideoStream(container)
        display = video.display()
    with open_file(file) as container:
        packets = list_packets(video_streams(container)[0], video.origin, display)
    times = [time / packets[1] for _, _, time, _, is_shown in packets[3] if is_shown] if packets else [0.0]
    # The header of a video whose rate varies may state an end before its last frames.
    seconds = video.duration if max(times) < video.duration else max(times) * (1 + 1 / len(times))
    return seconds, *display.size, packets


@damage_as_bad_sample()
def check_video(file: Any) -> bool:
    with open_file(file) as container:
        if found := bool(video_streams(container)):
            VideoStream(container).decode_all()
        return found
