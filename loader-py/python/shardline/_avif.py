"""Decodes AVIF images for the core, with Pillow."""

import importlib.util
import io

from ._errors import BadSampleError, DataError

_ORIENTATION_TAG = 0x0112


def decode(data: bytes) -> tuple[bytes, tuple[int, int], int, int]:
    """Returns the first frame's pixels as they are stored, its size, its channels and its orientation."""
    if not (importlib.util.find_spec("PIL") and importlib.util.find_spec("PIL._avif")):
        # This is no bad sample, because skipping would silently leave out every AVIF image.
        raise DataError("AVIF images need Pillow 11.3 or later; install shardline[avif]")
    from PIL.AvifImagePlugin import AvifImageFile

    try:
        with AvifImageFile(io.BytesIO(data)) as image:
            orientation = image.getexif().get(_ORIENTATION_TAG, 1)
            return image.tobytes(), image.size, len(image.getbands()), orientation
    except (OSError, RuntimeError, SyntaxError, ValueError, EOFError) as error:
        raise BadSampleError(f"the AVIF is damaged ({error})") from None
