"""What runs in a Ray actor: one portion of each of a rank's batches."""

import pickle
import sys
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from . import _native
from ._bytes import wrapper
from ._columns import Columns
from ._fields import Image
from ._tensors import map_tensors
from ._transform import Functions, Transformer


@dataclass
class Portion:
    values: Any
    """A batch of numpy arrays or, with a transform or `collate_fn`, the samples and their reserved keys."""
    size: int
    skipped: list[str]
    seconds: tuple[float, float, float]
    """How long the actor waited on storage, on decoding and on Python."""


class _Tensor:
    """Travels as a numpy array, which Ray does not pickle, and arrives as a tensor."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_tensor, (self.array,)


def _as_tensor(array: Any) -> Any:
    return wrapper(True)(array.copy(order="K"))


def _for_travel(tensor: Any) -> Any:
    try:
        return _Tensor(tensor.numpy())
    except (TypeError, RuntimeError):
        return tensor.clone()


class Actor:
    """It holds nothing but a head start: any step can be asked of a new one."""

    def __init__(
        self,
        dataset: bytes,
        specs: str | None,
        settings: str,
        columns: Columns,
        transform: Any,
        per_sample: bool,
        skip_bad: bool,
    ) -> None:
        self._given = dataset, specs, settings
        self._columns, self._transform, self._per_sample, self._skip_bad = (
            columns,
            transform,
            per_sample,
            skip_bad,
        )
        self._engine: _native.Engine | None = None
        self._running: tuple[_native.Run, _native.Cursor] | None = None

    def fetch(self, at: _native.Cursor) -> Portion:
        # Opening here makes its errors those of a batch, and not the death of an actor.
        engine = self._engine = self._engine or _native.Engine(
            pickle.loads(self._given[0])._data, *self._given[1:]
        )
        running, self._running = self._running, None
        run = running[0] if running and running[1] == at else engine.run(at)
        del running
        run.open(at.iteration)
        start = perf_counter()
        batch = run.next()
        self._running, came, skipped = (run, batch.after), perf_counter(), batch.skipped
        if self._per_sample:
            transformer = Transformer(engine, self._columns, Functions(self._transform), self._skip_bad)
            transformer.seeds_globally = True
            results, origins, more = transformer.each(batch)
            values: Any = (
                (map_tensors(results, _for_travel, "to") if "torch" in sys.modules else results),
                origins,
            )
            skipped += more
        else:
            values = self._columns.batch(batch)
            # Ray passes only a contiguous array without copying it, so images go as they lie in memory.
            for name, field in self._columns.fields.items():
                if isinstance(field, Image) and not isinstance(values[name], list):
                    values[name] = values[name].transpose(0, 2, 3, 1)
        seconds = (batch.storage_wait, came - start - batch.storage_wait, perf_counter() - came)
        return Portion(values, batch.size, skipped, seconds)

    def report(self) -> str | None:
        return self._engine.recorder().report([], 0)[0] if self._engine else None
