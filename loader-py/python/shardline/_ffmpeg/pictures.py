"""Turns a decoded frame into the RGB picture that a player would show."""

from typing import Any

import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import VideoReformatter

from .._errors import BadSampleError

MAX_PIXELS = 1 << 26
# The transfer functions of HDR, by their numbers in ITU-T H.273.
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}


def refuse_hdr(frame: Any) -> None:
    """HDR values look washed out if they are taken as they are, and there is no one way to map them."""
    if transfer := _HDR_TRANSFERS.get(frame.color_trc):
        raise BadSampleError(
            f"it is HDR ({transfer}); convert it with FFmpeg's tonemap filter, or give Video hdr=True to "
            "get its values as they are stored"
        )


class Display:
    """How all frames of a video are stretched, turned and mirrored, going by its stream and first frame."""

    def __init__(self, stream: Any, first: Any) -> None:
        self._stored = round(first.width * (stream.sample_aspect_ratio or 1)), first.height
        if not 0 < self._stored[0] * self._stored[1] <= MAX_PIXELS:
            raise BadSampleError(f"its frames are {self._stored[0]} by {self._stored[1]} pixels")
        # The matrix takes a stored place (x, y) to (a x + c y, b x + d y) on the screen.
        matrix = first.side_data.get(SideData.DISPLAYMATRIX)
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
        if (a or d) and (b or c):
            raise BadSampleError("it is turned by other than a right angle; encode it again with FFmpeg")
        self._is_transposed = bool(b or c)
        self._steps = (-1 if (b or d) < 0 else 1), (-1 if (a or c) < 0 else 1)
        self._reformatter = VideoReformatter()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the pictures."""
        width, height = self._stored
        return (height, width) if self._is_transposed else (width, height)

    def picture(self, frame: Any) -> Any:
        """Returns the frame as contiguous uint8 `[H, W, 3]`."""
        pixels = self._reformatter.reformat(
            frame, *self._stored, "rgb24", interpolation="BICUBIC", threads=1
        ).to_ndarray()
        pixels = pixels.swapaxes(0, 1) if self._is_transposed else pixels
        return np.ascontiguousarray(pixels[:: self._steps[0], :: self._steps[1]])
