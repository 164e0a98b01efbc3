"""Makes MP4 files from packets that are already encoded."""

import io
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import av

from .._errors import BadSampleError
from .files import damage_as_bad_sample, open_file

Shared = list[tuple[int, int, int]]
"""Stretches that two files have in common: each one's start in the new file, its size, and its old start."""

# A frame may be this share of a step away from the time of its step.
_TOLERANCE = 0.25
_IMAGE_CODECS = {b"\x89PNG": "png", b"\xff\xd8\xff": "mjpeg"}


def _new_mp4(file: io.BytesIO) -> Any:
    """The file does not name the version of FFmpeg, so the same input always gives the same bytes."""
    return av.open(file, "w", format="mp4", container_options={"fflags": "bitexact"})


def _copy(stream: Any, packets: list[Any], first_ticks: int) -> tuple[bytes, Shared]:
    """Returns a file of these packets. Those that are played before `first_ticks` are not shown."""
    with _new_mp4(file := io.BytesIO()) as container:
        copied = container.add_stream_from_template(stream, opaque=True)
        for packet in packets:
            own = av.Packet(bytes(packet))
            own.pts, own.dts, own.duration = (
                packet.pts - first_ticks,
                packet.dts - first_ticks,
                packet.duration,
            )
            own.stream, own.time_base, own.is_keyframe = copied, stream.time_base, packet.is_keyframe
            container.mux(own)
    data = file.getvalue()
    shared: Shared = []
    at = data.index(b"mdat") + 4
    for packet in packets:
        if not data.startswith(packet, at):
            break
        start, size, source = shared[-1] if shared else (0, 0, -1)
        if source + size == packet.pos:
            shared[-1] = start, size + packet.size, source
        else:
            shared.append((at, packet.size, packet.pos))
        at += packet.size
    return data, shared


def _from_last_key(packets: list[Any], ticks: float) -> list[Any]:
    """Leaves out the packets that no frame from this time on needs."""
    keys = [at for at, it in enumerate(packets) if it.is_keyframe and it.pts <= ticks]
    return packets[max(keys, default=0) :]


def cut_video(
    file: Any, stretches: Sequence[tuple[float, int]], fps: float
) -> Iterator[tuple[bytes, Shared]]:
    """Yields a file for each stretch, which is a start in seconds and a count of frames, in order of time."""
    with damage_as_bad_sample(), open_file(file) as container:
        if not container.format.name.startswith("mov") or not container.streams.video:
            raise BadSampleError("it is not an MP4 with video")
        stream = container.streams.video[0]
        packets = (it for it in container.demux(stream) if it.size)
        step = 1 / fps / float(stream.time_base)
        held: list[Any] = []
        for seconds, count in stretches:
            start = seconds / float(stream.time_base)
            first, end = start - step / 2, start + (count - 0.5) * step
            found = sum(first <= it.pts < end for it in held)
            while found < count and (packet := next(packets, None)) is not None:
                held = [] if packet.is_keyframe and packet.pts <= first else held
                held.append(packet)
                found += first <= packet.pts < end
                if packet.dts >= end:
                    break
            held = _from_last_key(held, start + step / 2)
            times = sorted(it.pts for it in held if first <= it.pts < end)
            is_even = all(abs(it - start - at * step) < _TOLERANCE * step for at, it in enumerate(times))
            if len(times) != count or not is_even or not held[0].is_keyframe:
                raise BadSampleError(
                    f"it should have {count} frames at {fps:g} a second from {seconds:.2f} s on, and has "
                    f"{len(times)}{'' if is_even else ' at uneven times'}; it is cut short, or is not the "
                    "video that the dataset describes"
                )
            if any(it.pts >= end for it in held):
                raise BadSampleError(
                    f"the frames from {seconds:.2f} s on refer to those of the next episode; encode it again "
                    "with `ffmpeg -bf 0`"
                )
            yield _copy(stream, held, times[0])


@damage_as_bad_sample()
def join_images(images: Sequence[bytes], fps: float) -> bytes:
    """Returns a video whose frames are these files, which must be all PNG or all JPEG."""
    codecs = [name for start, name in _IMAGE_CODECS.items() if all(it.startswith(start) for it in images)]
    if len(codecs) != 1:
        raise BadSampleError("its images must be all PNG or all JPEG")
    decoder: Any = av.CodecContext.create(codecs[0], "r")
    (first,) = decoder.decode(av.Packet(images[0])) + decoder.decode(None)
    rate = Fraction(fps).limit_denominator(1001)
    with _new_mp4(file := io.BytesIO()) as container:
        stream = container.add_mux_stream(codecs[0], rate, width=first.width, height=first.height)
        stream.time_base = 1 / rate
        for number, image in enumerate(images):
            packet = av.Packet(image)
            packet.pts, packet.dts, packet.duration = number, number, 1
            packet.stream, packet.time_base, packet.is_keyframe = stream, 1 / rate, True
            container.mux(packet)
    return file.getvalue()
