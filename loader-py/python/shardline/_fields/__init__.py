"""Fields say which member of a sample to take, and how to decode it.

Each checks its arguments, and declares as data which columns the core must make for it, and how those become
the caller's values.
"""

from .annotations import Boxes, Geometry, Points
from .array import Array
from .audio import Audio
from .field import Field
from .file import File
from .image import Image, Mask
from .images import Images
from .log_mel import LogMel
from .plain import Bytes, Float, Int, Json, Text
from .tokens import Boundaries, Labels, Positions, Tokens, causal_lm
from .video import Video
from .vision import vision_lm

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
    "LogMel",
    "Mask",
    "Points",
    "Positions",
    "Text",
    "Tokens",
    "Video",
    "causal_lm",
    "vision_lm",
]
