"""Tells the ranks that need different data from those that share a model, by their groups' names."""

import gc
import math
import re
import sys
from typing import Any, Literal

_DATA_WORDS = {"dp", "ddp", "fsdp", "efsdp", "hsdp", "data", "batch", "replica", "replicate", "shard", "ep"}
_MODEL_WORDS = {
    "tp",
    "etp",
    "tensor",
    "mp",
    "model",
    "pp",
    "pipe",
    "pipeline",
    "cp",
    "context",
    "sp",
    "sequence",
}
# These are what Megatron calls the groups whose ranks must get the same rows.
_MEGATRON_GROUPS = ("TENSOR_MODEL_PARALLEL_GROUP", "PIPELINE_MODEL_PARALLEL_GROUP", "CONTEXT_PARALLEL_GROUP")


def _kind(dimension: str) -> Literal["data", "model"] | None:
    words = set(re.findall("[a-z]+", dimension.lower()))
    is_data, is_model = bool(words & _DATA_WORDS), bool(words & _MODEL_WORDS)
    return None if is_data == is_model else "data" if is_data else "model"


def _mesh_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)


def is_mesh(value: object) -> bool:
    return _mesh_class() is not None and isinstance(value, _mesh_class())


def _dimensions(mesh: Any) -> list[tuple[str, int]]:
    names = mesh.mesh_dim_names or [f"number {it}" for it in range(mesh.ndim)]
    return list(zip(names, mesh.shape, strict=True))


def place_in_mesh(mesh: Any, world_size: int) -> tuple[int, int]:
    """Returns this process's rank among those that need different data, and their number."""
    coordinate, dimensions = mesh.get_coordinate(), _dimensions(mesh)
    if coordinate is None:
        raise ValueError("group must be a mesh that this process is in")
    if mesh.ndim == 1 and _kind(dimensions[0][0]) != "model":
        return coordinate[0], mesh.size()
    if unknown := [name for name, size in dimensions if size > 1 and _kind(name) is None]:
        raise ValueError(
            f"the mesh does not say whether ranks along its dimension {unknown[0]!r} need different data; "
            'give the data-parallel dimension alone, as in group=mesh["dp"] or group=mesh.get_group(0)'
        )
    data = [
        (at, size) for at, (name, size) in zip(coordinate, dimensions, strict=True) if _kind(name) == "data"
    ]
    if not data and mesh.size() < world_size:
        raise ValueError(
            'group has no data-parallel dimension; give the whole mesh, or one such as mesh["dp"]'
        )
    rank = 0
    for at, size in data:
        rank = rank * size + at
    return rank, math.prod(size for _, size in data)


def find_model_parallel_group(distributed: Any) -> str | None:
    """Describes a group of this job whose ranks may share a model, if one can be seen."""
    # A dimension that spans all ranks gets no process group of its own, so only its mesh tells of it.
    for mesh in filter(is_mesh, gc.get_referrers(_mesh_class()) if _mesh_class() else ()):
        for name, size in _dimensions(mesh):
            if size > 1 and (_kind(name) == "model" or (_kind(name) is None and mesh.ndim > 1)):
                return f"a DeviceMesh with the dimension {name!r}"
    for group in list(distributed.distributed_c10d._world.pg_map):
        name = getattr(group, "group_desc", "")
        is_shared = name in _MEGATRON_GROUPS or (name.startswith("mesh_") and _kind(name) == "model")
        if is_shared and group.size() > 1:
            return f"the process group {name!r}"
    return None
