"""Fields say which member of a sample to take, and how to decode it.

Each is the Python half of a codec in the core. It checks its arguments, and says through the hooks of
`Field` how the codec's column becomes the caller's value.
"""

from .annotations import Boxes, Geometry, Points
from .array import Array
from .audio import Audio
from .field import Field
from .file import File
from .image import Image, Mask
from .images import Images
from .plain import Bytes, Float, Int, Json, Text
from .tokens import Boundaries, Labels, Positions, Tokens, causal_lm
from .video import Video

__all__ = [
    "Array",
    "Audio",
    "Boundaries",
    "Boxes",
    "Bytes",
    "Field",
    "File",
    "Float",
    "Geometry",
    "Image",
    "Images",
    "Int",
    "Json",
    "Labels",
    "Mask",
    "Points",
    "Positions",
    "Text",
    "Tokens",
    "Video",
    "causal_lm",
]
