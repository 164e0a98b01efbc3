"""Chooses the stage that makes batches on this machine."""

from collections.abc import Callable

from .. import _native
from .._batch.columns import Columns
from .device import PinnedSupply, Pinner
from .direct import Direct, Pinned
from .stage import Stage
from .transform import Functions, OnThread, Transformer
from .workers import InWorkers


def local_stage(
    pipeline: _native.Pipeline,
    start_prefetcher: Callable[[], _native.Prefetcher],
    columns: Columns,
    functions: Functions,
    workers: int,
    pinner: Pinner | None,
) -> Stage:
    """Returns the cheapest stage that runs the functions, and that pins batches if there is a `pinner`."""
    if functions or workers:
        transformer = Transformer(pipeline, columns, functions)
        if workers:
            return InWorkers(start_prefetcher(), transformer, pinner, workers)
        return OnThread(start_prefetcher(), transformer, pinner)
    if pinner is None:
        return Direct(start_prefetcher(), columns)
    supply = PinnedSupply(pipeline, pinner)
    supply.stock()
    return Pinned(start_prefetcher(), columns, supply)
