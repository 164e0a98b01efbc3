"""How long the trainer waited for data, and why."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, Generic, TypeVar

from . import _native

T = TypeVar("T")


class CheckpointClock:
    """The time that a `Checkpoints` has held the trainer, since it was made."""

    def __init__(self) -> None:
        self._start = perf_counter()
        self._seconds = {"save_s": 0.0, "restore_s": 0.0}
        self.core: _native.Checkpoints | None = None
        self.saves = 0

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self._seconds[name] += perf_counter() - start

    def figures(self, wait_s: float, wall_s: float) -> dict[str, float]:
        """Returns the checkpoint figures, given the wait for batches and the time spent iterating."""
        lost_s = wait_s + sum(self._seconds.values())
        figures = {"saves": self.saves, **self._seconds}
        figures["goodput"] = 1 - lost_s / max(perf_counter() - self._start, wall_s, lost_s)
        # The core raises ValueError if it is closed, or if this is a forked child.
        with contextlib.suppress(ValueError):
            if durable := self.core and self.core.durable():
                figures["durable_step"] = durable[0]
                figures["durable_age_s"] = time.time() - durable[1] / 1000
        return figures


def _checkpoint_rows(figures: dict[str, Any]) -> list[str]:
    durable = "none yet"
    if "durable_step" in figures:
        durable = "step {durable_step}, saved {durable_age_s:.0f} s ago".format_map(figures)
    return [
        "checkpoints  {saves} saves held it {save_s:.3f} s, and restoring {restore_s:.3f} s".format_map(
            figures
        ),
        f"durable      {durable}",
        f"goodput      {figures['goodput']:.1%}",
    ]


class Stats:
    """A loader's statistics. It prints as a table, and each key of `to_dict()` is also an attribute."""

    def __init__(self, report: _native.Report, clock: CheckpointClock | None = None) -> None:
        self._table = str(report)
        self._figures = dict(_flatten("", json.loads(report.to_json())))
        self.bottleneck: str = self._figures.pop("bottleneck")
        """One of none, storage, decode, python, device and network; from `measure`, none or loader."""
        self.advice: str = self._figures.pop("advice")
        """One sentence on what to change."""
        self._figures["goodput"] = 1 - self._figures["wait_share"]
        if clock:
            self._figures |= clock.figures(self._figures["wait_s"], self._figures["wall_s"])
            *rows, advice = self._table.splitlines()
            self._table = "\n".join([*rows, *_checkpoint_rows(self._figures), advice])

    def to_dict(self) -> dict[str, float]:
        """Returns all the numbers in one flat dict, for TensorBoard or W&B."""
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
    """The wrapper that `measure` returns. It passes on the batches and the attributes of its loader."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable, self._recorder = iterable, _native.Recorder()
        # From Python 3.12 on, a trainer's check for these methods does not see what `__getattr__` returns.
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
        """Returns the same figures about waiting as `Loader.stats()` does."""
        return Stats(self._recorder.report())


def measure(iterable: Iterable[T]) -> Measured[T]:
    """Wraps any other loader, so that its `stats()` tell how long the caller has waited for batches."""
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
