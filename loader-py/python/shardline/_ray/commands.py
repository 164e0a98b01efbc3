"""`shardtool`'s long jobs, as Ray tasks that may be run again at any time."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray

from .. import _checks as checks
from .. import _native
from .._dataset import Source, pinned_names
from .._errors import DataError
from .._rows import Path

Options = Mapping[str, object] | None

_PARTS_PER_CPU = 4


def results(references: Any) -> Any:
    """Does what `ray.get` does, but raises a task's exception as its original type."""
    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error


def _cpus() -> int:
    if not ray.is_initialized():
        ray.init()
    return max(1, int(ray.cluster_resources().get("CPU", 1)))


def _run_all(function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Yields the results in order. Few tasks are submitted ahead, because each carries its list of files."""
    most, task = 2 * _cpus(), ray.remote(max_retries=5, scheduling_strategy="SPREAD")(function)
    references: list[Any] = []
    running: list[Any] = []
    try:
        for given in arguments:
            if len(running) >= most:
                done, running = ray.wait(running)
                results(done)
            references.append(task.remote(*given))
            running.append(references[-1])
        return list(results(references))
    except Exception:
        # No task may still be writing once the caller has the error. Cancelling one that is just
        # finishing can abort the driver, so they are waited for.
        ray.wait(running, num_returns=len(running))
        raise


def _absolute(place: Path) -> str:
    return os.fspath(place) if "://" in os.fspath(place) else os.path.abspath(os.path.expanduser(place))


def _keywords(options: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    """Returns the values of each flag as text. `None` and `False` are the same as leaving a flag out."""
    keywords = []
    for name, value in options.items():
        # The result is always what `--json` prints.
        if value is None or value is False or name == "json":
            continue
        if name in ("part", "finish"):
            raise ValueError(f"{name} is for clusters without Ray, which shares out the work itself")
        values = list(value) if isinstance(value, list | tuple) else [value]
        keywords += [(name, [] if value is True else [str(it) for it in values])] if values else []
    return keywords


# Ray cannot pickle native functions, so its tasks run the three wrappers below.
def _index(*arguments: Any) -> dict[str, Any]:
    return _native.index(*arguments)


def _verify(*arguments: Any) -> dict[str, Any]:
    return _native.verify(*arguments)


def _write_shard(task: str, threads: int, options: list[tuple[str, str]]) -> str:
    return _native.Packing.run(task, threads, options)


def _run_tasks(packing: _native.Packing, numbers: list[int], storage: list[tuple[str, str]]) -> list[str]:
    # If there are fewer tasks than CPUs, each task gets several threads.
    threads = max(1, _cpus() // max(1, len(numbers)))
    return _run_all(_write_shard, ((packing.task(number), threads, storage) for number in numbers))


def _in_parts(function: Callable[..., dict[str, Any]], *arguments: Any) -> list[dict[str, Any]]:
    parts = _PARTS_PER_CPU * _cpus()
    return _run_all(function, ((*arguments, (part, parts)) for part in range(parts)))


def pack(
    source: Path, destination: Path, *, storage_options: Options = None, **options: Any
) -> dict[str, Any]:
    """Runs `shardtool pack` on a Ray cluster, and returns what `--json` prints.

    Each flag is a keyword argument, as in `shard_size="1GB"`. The shards have the same bytes as those that
    the command writes.
    """
    pairs = [f"{key}={value}" for key, value in checks.storage_options(storage_options)]
    keywords = _keywords({"storage_option": pairs}) + _keywords(options)
    packing = _native.Packing(_absolute(source), _absolute(destination), keywords)
    storage = packing.storage
    try:
        _run_tasks(packing, packing.surveys(), storage)
        packing.settle()
        return packing.finish(_run_tasks(packing, packing.tasks(), storage))
    finally:
        packing.close()


def index(
    source: Source,
    *,
    output: Path | None = None,
    overwrite: bool = False,
    columns: Iterable[str] = (),
    storage_options: Options = None,
) -> dict[str, Any]:
    """Runs `shardtool index` on a Ray cluster, and returns what `--json` prints."""
    storage = checks.storage_options(storage_options)
    names = [_absolute(name) for name in pinned_names(source, storage)]
    folder = _absolute(output) if output else None
    arguments = names, folder, bool(overwrite), checks.names("columns", columns), storage
    parts = _in_parts(_index, *arguments)
    counts = {name: sum(part[name] for part in parts) for name in ("kept_shards", "stray_members")}
    return {**_index(*arguments, None), **counts}


def verify(source: Source, *, decode: bool = False, storage_options: Options = None) -> dict[str, Any]:
    """Runs `shardtool verify` on a Ray cluster, and returns what `--json` prints.

    Raises:
        DataError: If any shard is damaged. The message lists every fault.
    """
    storage = checks.storage_options(storage_options)
    names = [_absolute(name) for name in pinned_names(source, storage)]
    parts = _in_parts(_verify, names, bool(decode), storage)
    if faults := sorted(fault for part in parts for fault in part["faults"]):
        raise DataError("\n".join([f"the dataset has {len(faults)} faults:", *faults]))
    return {name: [] if name == "faults" else sum(part[name] for part in parts) for name in parts[0]}
