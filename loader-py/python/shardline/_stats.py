"""How long the trainer waited for data, and why."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, Generic, TypeVar

from . import _native

T = TypeVar("T")


class Stats:
    """A loader's figures so far. It prints as a table, and each key of `to_dict()` is an attribute."""

    def __init__(self, report: _native.Report) -> None:
        self._table = str(report)
        self._figures = dict(_flatten("", json.loads(report.to_json())))
        self.bottleneck: str = self._figures.pop("bottleneck")
        """One of none, storage, decode, python, device and network; from `measure`, none or loader."""
        self.advice: str = self._figures.pop("advice")
        """One sentence on what to change."""

    def to_dict(self) -> dict[str, float]:
        """Every number, in one flat dict for TensorBoard or W&B."""
        return dict(self._figures)

    def __getattr__(self, name: str) -> float:
        if name not in self.__dict__.get("_figures", ()):
            raise AttributeError(f"Stats has no figure {name!r}; to_dict() lists them")
        return self.to_dict()[name]

    def __repr__(self) -> str:
        return self._table


def _flatten(prefix: str, figures: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in figures.items():
        yield from (
            _flatten(f"{prefix}{name}_", value) if isinstance(value, dict) else [(prefix + name, value)]
        )


class Measured(Generic[T]):
    """Any loader's batches, with the wait for each recorded. Other attributes are the loader's own."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable, self._recorder = iterable, _native.Recorder()
        # From Python 3.12, a trainer's check for these no longer sees what `__getattr__` gives.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(iterable, name):
                setattr(self, name, getattr(iterable, name))

    def __iter__(self) -> Iterator[T]:
        handed = start = perf_counter()
        for batch in self._iterable:
            now = perf_counter()
            self._recorder.record(start - handed, now - start)
            handed = now
            yield batch
            start = perf_counter()
        self._recorder.add_time(start - handed, perf_counter() - start)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name == "_iterable":
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def stats(self) -> Stats:
        """The wait figures of `Loader.stats()`."""
        return Stats(self._recorder.report())


def measure(iterable: Iterable[T]) -> Measured[T]:
    """Wraps any loader, so that `.stats()` tells how long its batches were waited for."""
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"measure takes something to iterate over, not {type(iterable).__name__}")
    return Measured(iterable)


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records this process's reads, decodes and waits during a `with` block, for Perfetto."""
    watch = _native.Watch.trace(os.fspath(path))
    try:
        yield
    finally:
        watch.close()
