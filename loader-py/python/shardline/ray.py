"""Packing, indexing, checking and loading on a Ray cluster. It needs `pip install shardline[ray]`.

Paths must mean the same on every node: a bucket, or a shared file system.
"""

from ._cluster_commands import index, pack, verify
from ._cluster_loader import Loader

__all__ = ["Loader", "index", "pack", "verify"]
