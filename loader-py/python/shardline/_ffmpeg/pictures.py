"""Turns a decoded frame into the picture that a player would show."""

from typing import Any, NamedTuple, Self

import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import VideoReformatter

from .._errors import BadSampleError

MAX_PIXELS = 1 << 26
# The transfer functions of HDR, by their numbers in ITU-T H.273.
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
# The weights of red and blue in luma, by the number of their matrix there. FFmpeg takes 2, "unknown", as 6.
_WEIGHTS = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593), **dict.fromkeys((2, 5, 6), (0.299, 0.114))}
_FULL_RANGE = 2
# The size of the colour planes relative to luma, across and down, in the formats that the core can convert.
_CHROMA_ZOOMS = {
    f"yuv{kind}{sampling}p": zoom
    for kind in ("", "j")
    for sampling, zoom in {"420": (0.5, 0.5), "422": (0.5, 1.0), "444": (1.0, 1.0)}.items()
}


class Picture(NamedTuple):
    """This is the core's `Picture`."""

    width: int
    height: int
    planes: list[tuple[Any, int]]
    """Either interleaved RGB, or Y, U and V. Each comes with the bytes from one row to the next."""
    colour: dict[str, Any] | None


def refuse_hdr(frame: Any) -> None:
    """HDR values look washed out if they are taken as they are, and there is no one way to map them."""
    if transfer := _HDR_TRANSFERS.get(frame.color_trc):
        raise BadSampleError(
            f"it is HDR ({transfer}); convert it with FFmpeg's tonemap filter, or give Video hdr=True to "
            "get its values as they are stored"
        )


class Display:
    """How all frames of a video are stretched, turned and mirrored."""

    def __init__(self, width: int, height: int, is_transposed: bool, down: int, across: int) -> None:
        """A frame is stretched to the size, and then transposed. A step of -1 mirrors it along that axis."""
        if not 0 < width * height <= MAX_PIXELS:
            raise BadSampleError(f"its frames are {width} by {height} pixels")
        self.arguments = width, height, is_transposed, down, across
        self._stored, self._is_transposed, self._steps = (width, height), is_transposed, (down, across)
        self._is_upright = not is_transposed and down == across == 1
        self._reformatter = VideoReformatter()

    @classmethod
    def of(cls, stream: Any, first: Any) -> Self:
        """Returns the display that a stream and its first frame state."""
        # The matrix takes a stored place (x, y) to (a x + c y, b x + d y) on the screen.
        matrix = first.side_data.get(SideData.DISPLAYMATRIX)
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
        if (a or d) and (b or c):
            raise BadSampleError("it is turned by other than a right angle; encode it again with FFmpeg")
        width = round(first.width * (stream.sample_aspect_ratio or 1))
        return cls(width, first.height, bool(b or c), -1 if (b or d) < 0 else 1, -1 if (a or c) < 0 else 1)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the pictures."""
        width, height = self._stored
        return (height, width) if self._is_transposed else (width, height)

    def picture(self, frame: Any, allows_hdr: bool, planes_from: int) -> Picture:
        """A frame of at least `planes_from` pixels stays in its planes if the core can convert those."""
        if not allows_hdr:
            refuse_hdr(frame)
        width, height = self.size
        if width * height >= planes_from and self._is_upright and (frame.width, frame.height) == self._stored:
            name, weights = frame.format.name, _WEIGHTS.get(frame.colorspace)
            if weights and name in _CHROMA_ZOOMS:
                is_full_range = frame.color_range == _FULL_RANGE or name.startswith("yuvj")
                colour = {
                    "weights": weights,
                    "is_full_range": is_full_range,
                    "chroma_zoom": _CHROMA_ZOOMS[name],
                }
                return Picture(width, height, [(it, it.line_size) for it in frame.planes], colour)
        pixels: Any = self._reformatter.reformat(
            frame, *self._stored, "rgb24", interpolation="BICUBIC", threads=1
        ).to_ndarray()
        pixels = pixels.swapaxes(0, 1) if self._is_transposed else pixels
        pixels = np.ascontiguousarray(pixels[:: self._steps[0], :: self._steps[1]])
        return Picture(width, height, [(pixels, 3 * width)], None)
