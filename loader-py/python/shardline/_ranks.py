"""Which share of each step is this process's."""

import os
import sys
from typing import Any, NamedTuple

from . import _checks as checks


class Split(NamedTuple):
    rank: int
    world_size: int
    origin: str | None
    """Where it was inferred from, if it was."""


def find_split(rank: int | None, world_size: int | None, group: Any) -> Split:
    if rank is not None or world_size is not None:
        if rank is None or world_size is None:
            raise ValueError("give rank and world_size together, or neither")
        return Split(checks.integer("rank", rank), checks.integer("world_size", world_size, 1), None)
    # Whoever has a process group has imported torch.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        if group is None:
            return Split(distributed.get_rank(), distributed.get_world_size(), "torch.distributed")
        if not isinstance(group, distributed.ProcessGroup):
            raise ValueError("group must be a process group that this process is in: its data-parallel group")
        return Split(distributed.get_rank(group), distributed.get_world_size(group), "the group")
    if group is not None:
        raise ValueError("group needs torch.distributed; call init_process_group first")
    exported = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not exported[1] or exported[1] == "1":
        return Split(0, 1, None)
    if not (exported[0] and exported[0].isdecimal() and exported[1].isdecimal()):
        # Lightning's launcher exports only the size, and starts the process group later.
        if not exported[0] and "LOCAL_RANK" in os.environ and exported[1].isdecimal():
            return Split(0, 1, None)
        raise ValueError(
            f"RANK={exported[0]!r} and WORLD_SIZE={exported[1]!r} are no split; pass rank and world_size"
        )
    return Split(int(exported[0]), int(exported[1]), "RANK and WORLD_SIZE")


def refuse_dataloader_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() is not None:
        raise RuntimeError(
            "a Loader cannot run in a DataLoader's workers, since each would repeat the same samples; "
            "iterate over the Loader itself, and give it num_workers= for a transform"
        )
