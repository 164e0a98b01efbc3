"""Finds this process's rank and the world size, which decide its share of each step."""

import os
import sys
from typing import Any, NamedTuple

from . import _checks as checks
from . import _lightning, _meshes

INFERRED = "torch.distributed"
# The variables in which mpirun and its relatives give the number of tasks.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


class Split(NamedTuple):
    rank: int
    world_size: int
    origin: str | None
    """Where the split was inferred from, if it was inferred."""


def _distributed() -> Any:
    """Returns torch.distributed if it has been set up. Whoever has done so has imported it."""
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def find_split(rank: int | None, world_size: int | None, group: Any) -> Split:
    if rank is not None or world_size is not None:
        if rank is None or world_size is None:
            raise ValueError("give rank and world_size together, or neither")
        return Split(checks.integer("rank", rank), checks.integer("world_size", world_size, 1), None)
    if distributed := _distributed():
        if group is None:
            return Split(distributed.get_rank(), distributed.get_world_size(), INFERRED)
        if _meshes.is_mesh(group):
            return Split(*_meshes.place_in_mesh(group, distributed.get_world_size()), "the mesh")
        if not isinstance(group, distributed.ProcessGroup):
            raise ValueError("group must be a DeviceMesh, or the data-parallel process group of this process")
        return Split(distributed.get_rank(group), distributed.get_world_size(group), "the group")
    if group is not None:
        raise ValueError("group needs torch.distributed; call init_process_group first")
    env_rank, env_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not env_size or env_size == "1":
        return Split(0, 1, None)
    # Lightning's launcher exports only the size, and starts the process group later.
    if not env_rank and "LOCAL_RANK" in os.environ and env_size.isdecimal():
        return Split(0, 1, None)
    if not (env_rank and env_rank.isdecimal() and env_size.isdecimal()):
        raise ValueError(
            f"RANK={env_rank!r} and WORLD_SIZE={env_size!r} are no split; pass rank and world_size"
        )
    return Split(int(env_rank), int(env_size), "RANK and WORLD_SIZE")


def lightning_split() -> Split | None:
    """Returns the share that Lightning would give a sampler, if its trainer is the caller."""
    trainer = _lightning.running_trainer() if _distributed() else None
    share = trainer and trainer.distributed_sampler_kwargs
    return Split(share["rank"], share["num_replicas"], "Lightning's strategy") if share else None


def _env_int(name: str) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else 0


def _multi_task_env_var() -> str | None:
    """Returns the variable that shows this process to be one of several, in a job with no process group."""
    if os.environ.get("WORLD_SIZE"):
        return "WORLD_SIZE" if _env_int("WORLD_SIZE") > 1 else None
    # A batch script has SLURM_NTASKS too, although it is a single process. Only srun's tasks are in a step.
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        slurm = ["SLURM_STEP_NUM_TASKS"]
    else:
        slurm = ["SLURM_NTASKS"] if _env_int("SLURM_PROCID") or "SLURM_STEP_ID" in os.environ else []
    return next((name for name in (*slurm, *_MPI_SIZES) if _env_int(name) > 1), None)


def refuse_doubtful(split: Split) -> None:
    """Refuses an inferred split if there are signs that it is not the one that the job needs."""
    if split.origin is None and (name := _multi_task_env_var()):
        raise ValueError(
            f"{name} is {os.environ[name]}, but there is no process group, so every task would read all "
            "the data; call torch.distributed.init_process_group first, or give the Loader rank= and "
            "world_size=, which are 0 and 1 if each task is a run of its own"
        )
    is_shared = split.origin == INFERRED and split.world_size > 1
    if found := is_shared and _meshes.find_model_parallel_group(_distributed()):
        raise ValueError(
            f"this job has {found}, and ranks that share a model need the same rows; give the Loader "
            "group=mesh, or the data-parallel process group, which is torch.distributed.group.WORLD if every "
            "rank needs rows of its own"
        )


def guess_local_ranks() -> int:
    """Returns the number of ranks on this node, for launchers that do not export it."""
    distributed = _distributed()
    if not distributed:
        return 1
    if trainer := _lightning.running_trainer():
        return int(trainer.num_devices)
    world_size = int(distributed.get_world_size())
    if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1"):
        return world_size
    return max(1, min(world_size, sys.modules["torch"].cuda.device_count()))


def refuse_dataloader_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() is not None:
        raise RuntimeError(
            "a Loader cannot run in a DataLoader's workers, since each would repeat the same samples; "
            "iterate over the Loader itself, and give it num_workers= for a transform"
        )
