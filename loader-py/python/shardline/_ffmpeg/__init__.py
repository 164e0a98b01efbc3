"""Decodes video, and the kinds of sound that the core does not, with FFmpeg through PyAV."""

import importlib.util

_OLDEST_PYAV = 18


def is_available() -> bool:
    """Another package, such as `lerobot`, may have installed a PyAV that is too old."""
    if importlib.util.find_spec("av") is None:
        return False
    return int(importlib.import_module("av").__version__.partition(".")[0]) >= _OLDEST_PYAV
