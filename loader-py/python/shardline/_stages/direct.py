"""Batches as the core makes them."""

from time import perf_counter

from .. import _native
from .._batch.columns import Columns
from .device import PinnedSupply
from .stage import Delivery


class Direct:
    def __init__(self, prefetcher: _native.Prefetcher, columns: Columns) -> None:
        self._prefetcher, self._columns = prefetcher, columns

    def _deliver(self, batch: _native.Batch, waited: float) -> Delivery:
        storage = batch.storage_wait
        values = self._columns.batch(batch)
        return Delivery(
            values,
            batch.pad(),
            batch.after,
            len(batch.keys),
            batch.size,
            batch.faults,
            storage,
            waited - storage,
            tokens=batch.tokens,
        )

    def next(self) -> Delivery:
        if batch := self._prefetcher.poll():
            return self._deliver(batch, 0.0)
        start = perf_counter()
        batch = self._prefetcher.next()
        return self._deliver(batch, perf_counter() - start)

    def poll(self) -> Delivery | None:
        batch = self._prefetcher.poll()
        return batch and self._deliver(batch, 0.0)

    def close(self) -> None:
        pass


class Pinned(Direct):
    """Adds a pinned buffer for each one that leaves, and pins the columns that had none."""

    def __init__(self, prefetcher: _native.Prefetcher, columns: Columns, supply: PinnedSupply) -> None:
        super().__init__(prefetcher, columns)
        self._supply = supply

    def _deliver(self, batch: _native.Batch, waited: float) -> Delivery:
        delivery = super()._deliver(batch, waited)
        start = perf_counter()
        self._supply.add(batch.pinned_sizes)
        delivery.batch = self._supply.pinner.pin(delivery.batch)
        delivery.device_s = perf_counter() - start
        return delivery
