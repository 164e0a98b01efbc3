"""Lets ranks compare a value without waiting for each other, through the store of torch.distributed.

A collective would hang in a job where only some ranks have a loader, as under pipeline parallelism.
"""

import collections
import contextlib
import hashlib
import os
import sys
from typing import Any

from . import _meshes
from ._ranks import Split

_asked: collections.Counter[str] = collections.Counter()


class Agreement:
    """The ranks that divide one loader's data among them."""

    def __init__(self, split: Split, group: Any, about: str) -> None:
        """`about` tells the loader from others that read the same data."""
        # The store outlives workers that torchrun starts again.
        self._about = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')} {split.world_size} {about}"
        distributed = sys.modules.get("torch.distributed")
        self._store: Any = None
        self._ranks = "all"
        # Ranks that the caller has numbered may be any processes.
        is_known = split.origin is not None and distributed and distributed.is_initialized()
        if distributed and is_known and split.world_size > 1 and distributed.get_backend() != "fake":
            self._store = distributed.distributed_c10d._get_default_store()
            if group is not None and not _meshes.is_mesh(group):
                self._ranks = str(distributed.get_process_group_ranks(group))

    def __bool__(self) -> bool:
        """Whether there are other ranks that it can reach."""
        return self._store is not None

    def first_value(self, question: str, own: str) -> str:
        """Returns the value of the rank that has asked first. A question that is asked again is a new one."""
        if self._store is None:
            return own
        name = hashlib.sha256(f"{self._ranks} {self._about} {question}".encode(errors="replace")).hexdigest()
        _asked[name] += 1
        return bytes(self._store.compare_set(f"shardline/{name}/{_asked[name]}", "", own)).decode()

    def differs(self, question: str, own: str) -> bool:
        """Returns whether another rank has had another value."""
        # The store ends with rank 0, which may have finished its work.
        with contextlib.suppress(RuntimeError):
            return self.first_value(question, own) != own
        return False
