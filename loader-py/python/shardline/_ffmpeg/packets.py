"""Lists a video's packets for the index, and later decodes runs of them without their container."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

import av

from .._errors import BadSampleError
from .files import damage_as_bad_sample
from .frames import configure
from .pictures import Display, Picture

# Each packet of these codecs gives one frame. An index can name no other decoder.
_DECODERS = {"h264", "hevc", "libdav1d", "vp9", "mpeg4", "mjpeg", "png"}
_COLOUR_TAGS = ("color_range", "color_primaries", "color_trc", "colorspace")
_KEPT_DECODERS = 8
_H264_444_PROFILE = 244

Point = tuple[int, int, int, bool, bool]
"""A packet's offset and size in its file, its time in ticks, and whether it is a key and is shown."""


def _parameter_sets(packet: bytes, decoder: Any) -> Iterator[bytes]:
    """Yields the units of a packet of H.264 or HEVC that change how later packets are decoded."""
    is_h264 = decoder.name == "h264"
    width, at = (decoder.extradata[4 if is_h264 else 21] & 3) + 1, 0
    while at + width < len(packet):
        start = at + width
        at = start + int.from_bytes(packet[at:start])
        if (packet[start] & 31 in (7, 8)) if is_h264 else (packet[start] >> 1 & 63 in (32, 33, 34)):
            yield packet[start:at]


def _stands_alone(packet: Any, decoder: Any) -> bool:
    """Returns whether a packet leaves the decoder as the container has set it up."""
    if packet.has_sidedata("new_extradata"):
        return False
    if decoder.name not in ("h264", "hevc"):
        return bool(packet.is_keyframe or decoder.name != "png")
    setup = decoder.extradata or b""
    has_lengths = len(setup) > 21 and setup[0] == 1
    return has_lengths and all(unit in setup for unit in _parameter_sets(bytes(packet), decoder))


def list_packets(
    stream: Any, origin: float, display: Display
) -> tuple[str, float, float, list[Point]] | None:
    """Returns what a seek table holds: a decoder's setup, the ticks of a second, the origin and the points.

    The stream must not have been read. It returns None unless the packets lie in the file as a decoder takes
    them, which is so in most MP4 and MOV files.
    """
    decoder, entries = stream.codec_context, stream.index_entries
    if (
        not stream.container.format.name.startswith("mov")
        or not stream.frames
        or decoder.name not in _DECODERS
    ):
        return None
    points: list[Point] = []
    first_ticks, first_checksum = round(origin / stream.time_base), 0
    for packet in stream.container.demux(stream):
        if not packet.size:
            continue
        if packet.pts is None or packet.is_corrupt or not _stands_alone(packet, decoder):
            return None
        first_checksum = first_checksum if points else zlib.crc32(packet)
        points.append(
            (packet.pos, packet.size, packet.pts - first_ticks, packet.is_keyframe, not packet.is_discard)
        )
    times = [time for _, _, time, _, is_shown in points if is_shown]
    is_as_stored = [point[:2] for point in points] == [(entry.pos, entry.size) for entry in entries]
    if not is_as_stored or min(times, default=None) != 0 or len({it[2] for it in points}) < len(points):
        return None
    # These decoders adapt to the encoder that a first packet names, so two videos must not share one.
    adapts = decoder.name == "mpeg4" or (decoder.name == "h264" and decoder.extradata[1] == _H264_444_PROFILE)
    setup = {
        "decoder": decoder.name,
        "extradata": (decoder.extradata or b"").hex(),
        "size": [decoder.width, decoder.height],
        "colour": [getattr(decoder, tag) for tag in _COLOUR_TAGS],
        "display": display.arguments,
        "only_for": first_checksum if adapts else None,
    }
    return json.dumps(setup, separators=(",", ":")), float(1 / stream.time_base), origin, points


def _open_decoder(text: str) -> tuple[Any, Display]:
    try:
        setup = json.loads(text)
        (name,) = _DECODERS & {setup["decoder"]}
        decoder: Any = av.CodecContext.create(name, "r")
        decoder.extradata = bytes.fromhex(setup["extradata"]) or None
        decoder.width, decoder.height = setup["size"]
        for tag, value in zip(_COLOUR_TAGS, setup["colour"], strict=True):
            setattr(decoder, tag, value)
        configure(decoder)
        # The decoder of AV1 reads `skip_frame` only now, and would keep that of the first packet for ever.
        decoder.open()
        return decoder, Display(*setup["display"])
    except (ValueError, TypeError, KeyError, OverflowError):
        raise BadSampleError("the index describes its decoder wrongly") from None


class PacketDecoders:
    """One thread's decoders. Videos that were encoded alike share one, which stays open between clips."""

    def __init__(self) -> None:
        self._idle: dict[str, tuple[Any, Display]] = {}

    def decode(
        self,
        setup: str,
        data: bytes,
        packets: list[tuple[int, int, int, bool]],
        allows_hdr: bool,
        planes_from: int,
    ) -> Iterator[tuple[int, Picture]]:
        """Yields the time and the picture of each wanted packet. The first packet must be a key frame."""
        wanted = {time for _, _, time, is_wanted in packets if is_wanted}
        with damage_as_bad_sample():
            # A decoder that fails or is left in the middle of a run is not used again.
            decoder, display = self._idle.pop(setup) if setup in self._idle else _open_decoder(setup)
            for frame in _frames(decoder, memoryview(data), packets):
                if frame.is_corrupt:
                    raise BadSampleError("one of its frames is damaged")
                if frame.pts in wanted:
                    yield frame.pts, display.picture(frame, allows_hdr, planes_from)
            decoder.flush_buffers()
        self._idle[setup] = decoder, display
        if len(self._idle) > _KEPT_DECODERS:
            del self._idle[next(iter(self._idle))]

    def close(self) -> None:
        self._idle.clear()


def _frames(decoder: Any, data: memoryview, packets: list[tuple[int, int, int, bool]]) -> Iterator[Any]:
    for offset, size, time, is_wanted in packets:
        # A packet that is made this way has the zeros after its end that decoders read into.
        packet = av.Packet(size)
        packet.update(data[offset : offset + size])  # type: ignore[arg-type]
        # A PNG that is not marked as a key frame would be added to the frame before it.
        packet.pts, packet.is_keyframe = time, offset == 0 or decoder.name == "png"
        # The decoder still decodes the frames that other frames refer to.
        decoder.skip_frame = "DEFAULT" if is_wanted else "NONREF"
        yield from decoder.decode(packet)
    yield from decoder.decode(None)
