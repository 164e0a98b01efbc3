"""A loader whose fetching, decoding and transforms run in Ray actors."""

import collections
import contextlib
import json
import pickle
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import ray

from . import _checks as checks
from . import _device, _loader, _native
from ._bytes import ByteColumn
from ._cluster_actor import Actor, Portion
from ._cluster_commands import results
from ._collate import padded
from ._columns import Columns
from ._errors import DataError
from ._fields import Array, Image
from ._ranks import Split
from ._stages import Background, Delivery, Stage
from ._stats import Stats
from ._transform import Transformer

STEPS_IN_FLIGHT = 3


class Loader(_loader.Loader):
    """`shardline.Loader`, with the same batches and state, served by `actors` Ray actors.

    Each actor owns some of this rank's lanes, and has `threads` and `memory` of its own. `actor_options`
    go to Ray, such as `{"resources": {"cpu_node": 1}}`. `collate_fn` and `batch_transform` run on a
    thread of this process.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        actors: int,
        actor_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._count = checks.integer("actors", actors, 1, checks.integer("batch_size", batch_size, 1))
        self._actor_options = dict(actor_options or {})
        if options.get("num_workers"):
            raise ValueError("the actors run the transform, so raise actors in place of num_workers")
        options["threads"] = options.get("threads") or max(1, int(self._actor_options.get("num_cpus", 1)))
        super().__init__(data, batch_size, **options)
        len(self.dataset)
        arrays = [field for field in (self._fields or {}).values() if isinstance(field, Array)]
        if self._settings["unstacked"] and any(it._pad is not None and not it._length for it in arrays):
            raise ValueError(
                "an actor's transform cannot know a batch's longest array; give the padded Array a length"
            )

    def _build(self, split: Split) -> None:
        self._actors: list[Any] = []
        self._reports: list[str] = []
        self._received = 0
        super()._build(split)

    def _hire(self) -> list[Any]:
        usual = {"num_cpus": self._settings["threads"], "scheduling_strategy": "SPREAD"}
        kind = ray.remote(**{**usual, "max_restarts": -1, "max_task_retries": 5, **self._actor_options})(
            Actor
        )
        per_sample, dataset = self._settings["unstacked"], pickle.dumps(self.dataset)
        columns = Columns(self._fields, self._as_tensors and per_sample, self._columns.is_mix)
        shared = (columns, self._functions.transform, per_sample, self._settings["skip"])
        return [
            kind.remote(dataset, *self._described(self._split, portion=(number, self._count)), *shared)
            for number in range(self._count)
        ]

    def _launch(self, at: _native.Cursor, run: _native.Run | None, workers: int) -> tuple[None, Stage]:
        self._actors = self._actors or self._hire()
        transformer = Transformer(self._engine, self._columns, self._functions, False)
        # The stage must not keep the loader alive, or dropping the loader would not stop it.
        loader = weakref.ref(self)

        def count(size: int) -> None:
            if living := loader():
                living._received += size

        stage = _Gathering(self._engine, self._actors, at, self._columns, transformer, self._pinner(), count)
        return None, self._on_device(stage, at)

    def _actor_reports(self) -> list[str]:
        with contextlib.suppress(ray.exceptions.RayError):
            if self._actors and ray.is_initialized():
                return [
                    it for it in ray.get([actor.report.remote() for actor in self._actors], timeout=10) if it
                ]
        return []

    def stats(self) -> Stats:
        """As `shardline.Loader.stats`, with the actors' reads and memory, and what the network carried."""
        return Stats(self._engine.recorder(), self._reports + self._actor_reports(), self._received)

    def close(self) -> None:
        """Ends the actors. Iterating again starts new ones."""
        super().close()
        self._reports += [
            json.dumps({**json.loads(it), "memory_bytes": 0, "memory_limit_bytes": 0})
            for it in self._actor_reports()
        ]
        for actor in self._actors if ray.is_initialized() else ():
            ray.kill(actor)
        self._actors = []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_actors": []}


class _Gathering(Background):
    """Asks every actor for a few steps ahead, and puts their portions together."""

    def __init__(
        self,
        engine: _native.Engine,
        actors: list[Any],
        at: _native.Cursor,
        columns: Columns,
        transformer: Transformer,
        pinner: _device.Pinner | None,
        count: Callable[[int], None],
    ) -> None:
        super().__init__(2, pinner)
        self._engine, self._columns, self._transformer, self._count = engine, columns, transformer, count

        def gather() -> None:
            asked: collections.deque[tuple[_native.Cursor, list[Any]]] = collections.deque()
            following = at
            while self._room.acquire() and not self._closed:
                while len(asked) < STEPS_IN_FLIGHT and following.iteration == at.iteration:
                    asked.append((following, [actor.fetch.remote(following) for actor in actors]))
                    following = engine.advance(following)
                if not asked:
                    return
                (step, references), start = asked.popleft(), perf_counter()
                while not self._closed and ray.wait(references, num_returns=len(references), timeout=0.1)[1]:
                    pass
                if not self._closed:
                    portions, came = results(references), perf_counter()
                    self._hand_over(self._join(step, portions, came - start), start, came)

        self._start(gather)

    def _stuck_on(self) -> str:
        return "the Ray actors; if they have not started, the cluster may lack the CPUs that they ask for"

    def _join(self, at: _native.Cursor, portions: list[Portion], waited: float) -> Delivery:
        # An actor with no row in a short batch has read a stand-in, which is dropped here.
        owners = np.array(self._engine.owners(at, len(portions)))
        used = [(portions[owner], np.flatnonzero(owners == owner)) for owner in np.unique(owners)]
        places = [place for _, place in used]
        if self._transformer.functions.take_samples:
            samples, origins = (
                _merged([portion.values[part] for portion, _ in used], places) for part in (0, 1)
            )
            first = f"sample {origins[0]['__key__']!r}"
            pad = np.array([origin["__pad__"] for origin in origins])
            batch = self._transformer.collate(samples, origins, at, first)
        else:
            names = dict.fromkeys(name for portion, _ in used for name in portion.values)
            batch = {
                name: self._column(name, [portion.values.get(name) for portion, _ in used], places)
                for name in names
            }
            first = f"sample {batch['__key__'][0]!r}"
            pad = np.asarray(batch["__pad__"])
        self._count(_bytes_in(batch))
        batch = self._transformer.transform_batch(batch, at, first)
        # Whatever the slowest actor's own waits do not explain was spent on the way, or in Ray's queues.
        storage, decode, python = max((portion.seconds for portion in portions), key=sum)
        share = min(1.0, waited / max(storage + decode + python, 1e-9))
        skipped = [fault for portion, _ in used for fault in portion.skipped]
        delivery = Delivery(
            batch,
            pad,
            self._engine.advance(at),
            len(owners),
            sum(portion.size for portion, _ in used),
            skipped,
            share * storage,
            share * decode,
        )
        delivery.network_s = waited - share * (storage + decode + python)
        return delivery

    def _column(self, name: str, parts: list[Any], places: list[Any]) -> Any:
        field, first = self._columns.fields.get(name), next(part for part in parts if part is not None)
        if isinstance(first, ByteColumn):
            rows = _merged(
                [part or [None] * len(place) for part, place in zip(parts, places, strict=True)], places
            )
            offsets = np.cumsum([0, *(0 if row is None else len(row) for row in rows)], dtype=np.int64)
            missing = [at for at, row in enumerate(rows) if row is None]
            return ByteColumn(
                bytearray().join(row for row in rows if row is not None),
                bytearray(offsets),
                missing,
                self._columns.as_tensors,
            )
        if isinstance(first, list):
            return [
                self._columns.wrap(row.copy(order="K")) if isinstance(row, np.ndarray) else row
                for row in _merged(parts, places)
            ]
        rows = _merged(parts, places)
        if isinstance(field, Array) and field._pad is not None:
            longest = max(map(len, rows))
            rows = [padded(row, longest, field._pad) for row in rows]
        if len({(row.dtype, row.shape) for row in rows}) > 1:
            raise DataError(
                f"field {name!r}: the samples of a batch differ in type or shape, so they do not stack"
            )
        if not isinstance(field, Image):
            return self._columns.wrap(np.stack(rows) if first.ndim > 1 else np.array(rows))
        # A slot has been touched before, and faulting in fresh pages would cost more than the copy.
        slot = memoryview(self._engine.slot(len(rows) * rows[0].nbytes))
        whole = np.stack(rows, out=np.ndarray((len(rows), *rows[0].shape), rows[0].dtype, slot))
        return self._columns.wrap(whole.transpose(0, 3, 1, 2))


def _merged(parts: list[Any], places: list[Any]) -> list[Any]:
    rows = {
        at: row
        for part, place in zip(parts, places, strict=True)
        for at, row in zip(place.tolist(), part, strict=True)
    }
    return [rows[at] for at in range(len(rows))]


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple | ByteColumn):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else int(getattr(value, "nbytes", 0))
