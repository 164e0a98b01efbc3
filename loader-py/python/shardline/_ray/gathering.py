"""The stage that asks every actor for a few steps ahead, and puts their portions together."""

import collections
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import ray

from .. import _native
from .._batch.columns import Columns
from .._stages.background import LOOK_EVERY_S, Background
from .._stages.device import Pinner
from .._stages.stage import Delivery
from .._stages.transform import Transformer
from .actor import Portion, Samples
from .commands import results

STEPS_IN_FLIGHT = 3
_BATCHES_AHEAD = 2


class Gathering(Background):
    def __init__(
        self,
        actors: list[Any],
        at: _native.Cursor,
        columns: Columns,
        transformer: Transformer,
        pinner: Pinner | None,
        count_received: Callable[[int], None],
    ) -> None:
        super().__init__(_BATCHES_AHEAD, pinner)
        self._actors = actors
        self._pipeline = transformer.pipeline
        self._columns = columns
        self._transformer = transformer
        self._count_received = count_received
        self._start(lambda: self._gather_from(at))

    def _gather_from(self, first: _native.Cursor) -> None:
        asked: collections.deque[tuple[_native.Cursor, list[Any]]] = collections.deque()
        following = first
        while self._room.acquire() and not self._closed:
            while len(asked) < STEPS_IN_FLIGHT and following.iteration == first.iteration:
                asked.append((following, [actor.fetch.remote(following) for actor in self._actors]))
                _, following = self._pipeline.outline(following, 1)
            if not asked:
                return
            at, references = asked.popleft()
            start = perf_counter()
            if not self._wait_for(references):
                return
            portions = results(references)
            came = perf_counter()
            self._hand_over(self._join(at, portions, came - start), start, came)

    def _wait_for(self, references: list[Any]) -> bool:
        """Waits for the results, and returns False if the stage is closed first."""
        while not self._closed:
            _, pending = ray.wait(references, num_returns=len(references), timeout=LOOK_EVERY_S)
            if not pending:
                break
        return not self._closed

    def _stuck_on(self) -> str:
        return "the Ray actors; if they have not started, the cluster may lack the CPUs that they ask for"

    def _join(self, at: _native.Cursor, portions: list[Portion], waited: float) -> Delivery:
        join = self._join_samples if self._transformer.functions.take_samples else self._join_columns
        delivery, first_key = join(at, [portion.values for portion in portions])
        delivery.batch = self._transformer.transform_batch(delivery.batch, at, f"sample {first_key!r}")
        # Whatever the slowest actor's own waits do not explain was spent on the way, or in Ray's queues.
        storage, decode, python = max((portion.seconds for portion in portions), key=sum)
        own = storage + decode + python
        share = waited / own if own > waited else 1.0
        delivery.storage_s = share * storage
        delivery.decode_s = share * decode
        delivery.network_s = waited - share * own
        return delivery

    def _join_columns(self, at: _native.Cursor, portions: list[Any]) -> tuple[Delivery, str]:
        self._count_received(sum(slot.nbytes for _, slots in portions for slot in slots))
        batch = self._pipeline.gather(at, portions)
        values = self._columns.batch(batch)
        delivery = Delivery(values, batch.pad(), batch.after, len(batch.keys), batch.size, batch.faults)
        delivery.tokens = batch.tokens
        return delivery, batch.keys[0]

    def _join_samples(self, at: _native.Cursor, portions: list[Samples]) -> tuple[Delivery, str]:
        owners, after = self._pipeline.outline(at, len(portions))
        rows = [zip(portion.results, portion.origins, strict=True) for portion in portions]
        samples, origins = map(list, zip(*(next(rows[owner]) for owner in owners), strict=True))
        first_key = origins[0]["__key__"]
        pad = np.array([origin["__pad__"] for origin in origins])
        self._count_received(_bytes_in(samples))
        batch = self._transformer.collate(samples, origins, at, f"sample {first_key!r}")
        # An actor with no row in a short batch has read a stand-in, which does not count.
        used = [portions[owner] for owner in sorted(set(owners))]
        skipped = [fault for portion in used for fault in portion.skipped]
        delivery = Delivery(batch, pad, after, len(owners), sum(portion.size for portion in used), skipped)
        every, labelled, image = map(sum, zip(*(it.tokens for it in used), strict=True))
        delivery.tokens = every, labelled, image
        return delivery, first_key


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else int(getattr(value, "nbytes", 0))
