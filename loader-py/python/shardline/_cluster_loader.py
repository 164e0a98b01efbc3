"""Where release 0.1's pickles look for `shardline.ray.Loader`."""

from ._ray.loader import Loader

__all__ = ["Loader"]
