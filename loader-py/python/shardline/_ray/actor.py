"""What runs in a Ray actor: one portion of each of a rank's batches."""

import dataclasses
import pickle
import sys
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from ray import cloudpickle

from .. import _native
from .._batch.columns import Columns
from .._batch.tensors import map_tensors
from .._bytes import wrapper
from .._fields.declaration import Context
from .._stages.transform import Functions, Transformer


@dataclass
class Portion:
    values: Any
    """What `Pipeline.gather` takes or, with a transform or `collate_fn`, `Samples`."""
    seconds: tuple[float, float, float]
    """How long the actor waited on storage, on decoding and on Python."""


@dataclass
class Samples:
    results: list[Any]
    origins: list[dict[str, Any]]
    """Each result's reserved keys, and the lengths of its sounds."""
    size: int
    tokens: tuple[int, int, int]
    skipped: list[str]


class _Tensor:
    """Is sent as a numpy array, which Ray does not pickle, and arrives as a tensor."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_tensor, (self.array,)


def _as_tensor(array: Any) -> Any:
    return wrapper(True)(array.copy(order="K"))


def _serializable(tensor: Any) -> Any:
    try:
        return _Tensor(tensor.numpy())
    except (TypeError, RuntimeError):
        return tensor.clone()


class Actor:
    """Produces one portion of each batch. It only prefetches, so a new actor can serve any step."""

    def __init__(
        self,
        dataset: bytes,
        timeline: str | None,
        settings: "_native.Settings",
        context: Context,
        has_fields: bool,
        functions: Functions,
    ) -> None:
        """`timeline` is that of a blend, and `context` lacks its data, which the actor opens.

        With `functions` that take samples, the caller gets samples.
        """
        self._dataset = dataset
        self._timeline = timeline
        self._settings = settings
        self._context = context
        self._has_fields = has_fields
        self._transformer: Transformer | None = None
        self._functions = functions
        self._pipeline: _native.Pipeline | None = None
        self._idle: tuple[_native.Cursor, _native.Prefetcher] | None = None

    def fetch(self, at: _native.Cursor) -> Portion:
        # Opening here makes its errors those of a batch, and not the death of an actor.
        if self._pipeline is None:
            data = pickle.loads(self._dataset)._data
            data = data.with_timeline(self._timeline) if self._timeline else data
            by_samples = self._functions.take_samples
            context = dataclasses.replace(
                self._context, data=data, pickle=None if by_samples else cloudpickle.dumps
            )
            columns = Columns(context, self._has_fields, by_samples)
            self._pipeline = _native.Pipeline(data, columns.specs, self._settings)
            if by_samples:
                self._transformer = Transformer(self._pipeline, columns, self._functions)
        prefetcher = self._take_idle_prefetcher(at) or self._pipeline.prefetcher(at)
        prefetcher.open(at.iteration)
        start = perf_counter()
        if self._transformer is None:
            header, slots, after, storage = prefetcher.next_portion()
            self._idle = after, prefetcher
            # Ray passes numpy arrays without pickling them.
            values = header, [np.frombuffer(slot, "u1") for slot in slots]
            return Portion(values, (storage, perf_counter() - start - storage, 0.0))

        batch = prefetcher.next()
        self._idle = batch.after, prefetcher
        came = perf_counter()
        samples = _transformed(batch, self._transformer)
        read_s, read_bytes = _native.take_member_reads()
        samples.size += read_bytes
        decode_s, python_s = came - start - batch.storage_wait, perf_counter() - came - read_s
        return Portion(samples, (batch.storage_wait + read_s, decode_s, python_s))

    def _take_idle_prefetcher(self, at: _native.Cursor) -> _native.Prefetcher | None:
        idle, self._idle = self._idle, None
        return idle[1] if idle and idle[0] == at else None

    def report(self) -> _native.Report | None:
        return self._pipeline.report() if self._pipeline else None


def _transformed(batch: _native.Batch, transformer: Transformer) -> Samples:
    transformer.seeds_globally = True
    results, origins, skipped = transformer.each(batch)
    if "torch" in sys.modules:
        results = map_tensors(results, _serializable, "to")
    return Samples(results, origins, batch.size, batch.tokens, batch.faults + skipped)
