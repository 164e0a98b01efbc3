"""`shardtool bench`, for a loader with the caller's own fields and transforms."""

import json
import os
import time
from pathlib import Path
from typing import Any

from . import _checks as checks
from . import _native
from ._loader import Loader
from ._loader.iteration import Iteration


class Verdict:
    """The result of `bench`. It prints as `shardtool bench` does.

    Its attributes are `utilization`, `samples_per_s`, `bottleneck` and `advice`.
    """

    def __init__(self, lines: list[str], figures: dict[str, Any]) -> None:
        self._lines = lines
        self._figures = figures
        self.utilization: float = figures["utilization"]
        """The share of the time, after the first batch, that was spent in steps."""
        self.samples_per_s: float = figures["samples_per_s"]
        self.bottleneck: str = figures["bottleneck"]
        self.advice: str = figures["advice"]

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures that `shardtool bench --json` prints."""
        return dict(self._figures)

    def __repr__(self) -> str:
        return "\n".join(self._lines)


def bench(
    loader: Loader,
    step_ms: float = 0,
    *,
    seconds: float = 10,
    target: float = 0.9,
    html: str | os.PathLike[str] | None = None,
) -> Verdict:
    """Measures whether a loader keeps up with a training step of a given length.

    It runs a copy of the loader on this rank alone, and sleeps in place of each step. The loader itself does
    not move.

    Args:
        loader: The loader to measure.
        step_ms: The length of one training step, in milliseconds.
        seconds: The time limit. The run also ends after one epoch.
        target: The fraction of the time that should go to training steps and not to waiting.
        html: The path of a report to write.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"bench takes a Loader, not {type(loader).__name__}; for others, use sl.measure")
    step_s = checks.real("step_ms", step_ms) / 1000
    if step_s < 0:
        raise ValueError(f"step_ms must be at least 0, not {step_ms!r}")
    seconds = checks.positive("seconds", seconds)
    target = checks.chance("target", target)

    with loader._remade() as copy:
        steps = _take_steps(Iteration(copy), step_s, seconds)
        lines, figures, page = _native.bench_outcome(copy._driver, steps, step_s, target, repr(copy.dataset))
    if html is not None:
        Path(html).write_text(page, "utf-8")
    return Verdict(lines, json.loads(figures))


def _take_steps(iteration: Iteration, step_s: float, seconds: float) -> "list[_native.TakenStep]":
    steps: list[_native.TakenStep] = []
    start, first_s = time.perf_counter(), None
    for _ in iteration:
        at_s = time.perf_counter() - start
        steps.append(iteration.step_at(at_s))
        # The wait for the first batch is not counted.
        first_s = first_s or at_s
        if at_s - first_s > seconds:
            break
        time.sleep(step_s)
    if not steps:
        raise ValueError("the loader gives no batch to measure")
    return steps
