"""Any number of images in one sample."""

from typing import Any

import numpy as np

from .. import _bfloat16, _native
from .._bytes import ByteColumn, wrapper
from .declaration import Context, Declaration, Output
from .field import Extensions, NativeField, checked_extensions
from .image import Image

_NUMBER = np.dtype("<u4")
_NOT_FOR_SEVERAL = ("views", "like", "cache", "cache_side", "default")


class Images(NativeField):
    """Decodes all the images of each sample, however many it has.

    The images come in the order of their names, with `2.jpg` before `10.jpg`, and a bare `jpg` first. Each
    has its own random draws.

    With a `size`, the images of a batch are one `[N, C, H, W]`. Row `i` has those from `NAME_offsets[i]` up
    to `NAME_offsets[i + 1]`. Without a `size`, each row is a list of `[C, H, W]`.

    Args:
        pattern: The ending of the extensions to take, or the name of a source column that holds a list of
            images. For example, `"*.jpg"` takes `doc.0.jpg` and `doc.1.jpg`. By default all images are taken.
        **options: The arguments of `Image`, except `views`, `like`, `cache` and `default`.
    """

    def __init__(self, pattern: Extensions | None = None, **options: Any) -> None:
        for name in _NOT_FOR_SEVERAL:
            if name in options:
                raise TypeError(f"Images takes no {name}=; only Image does")
        super().__init__(checked_extensions(pattern, "size"))
        self._image = Image(**options)
        self._has_size = options.get("size") is not None

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        endings = [it.removeprefix("*.") for it in self._extensions]
        globs = [form.format(it) for form in ("{}", "*.{}", "{}_[0-9]*.*") for it in endings]
        codec = {"images": {"patterns": globs or None, "image": self._image._options_in(context)}}

        def split_rows(column: ByteColumn, batch: _native.Batch) -> list[list[Any]]:
            return [self._split(row, context.as_tensors) for row in column]

        whole = Output(from_array=self._image._output.from_array, joining="concatenate")
        output = whole if self._has_size else Output("bytes", from_bytes=split_rows)
        return {name: self._column(codec, output, extensions=[])}

    def _split(self, row: Any, as_tensors: bool) -> list[Any]:
        """A row is its images end to end, then the height and width of each, and then their count."""
        (count,) = np.frombuffer(row[-_NUMBER.itemsize :], _NUMBER).tolist()
        sides = np.frombuffer(row[-_NUMBER.itemsize * (2 * count + 1) : -_NUMBER.itemsize], _NUMBER)
        is_bfloat16 = self._image._dtype == "bfloat16"
        dtype = _bfloat16.CODE if is_bfloat16 else self._image._dtype
        images, start = [], 0
        for height, width in sides.reshape(-1, 2).tolist():
            array: Any = np.ndarray((height, width, self._image._channels), dtype, row, start)
            start += array.nbytes
            pixels = _bfloat16.from_opaque(array, as_tensors) if is_bfloat16 else wrapper(as_tensors)(array)
            images.append(self._image._output.from_array(pixels))
        return images
