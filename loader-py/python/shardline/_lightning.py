"""Finds the Lightning trainer that is using a loader.

Lightning tells an iterable nothing about its strategy. Its trainer is on the call stack whenever it asks a
loader for anything, so that is where it is looked for.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _frames_in(module: str) -> Iterator[FrameType]:
    """Yields the frames on the call stack that belong to this module of Lightning."""
    names = [f"{package}.{module}" for package in _PACKAGES if package in sys.modules]
    frame = inspect.currentframe() if names else None
    while frame:
        if frame.f_globals.get("__name__") in names:
            yield frame
        frame = frame.f_back


def running_trainer() -> Any:
    """Returns the trainer whose `fit`, `validate`, `test` or `predict` has led to this call, or None."""
    return next((frame.f_locals.get("self") for frame in _frames_in("trainer.trainer")), None)


def is_planning_training() -> bool:
    """Whether this call comes from where Lightning decides how many batches its epochs have."""
    return any(frame.f_code.co_name == "setup_data" for frame in _frames_in("loops.fit_loop"))


def is_fetching_for_training() -> bool:
    """Whether this call comes from Lightning's own use of a training loader."""
    trainer = running_trainer()
    return bool(trainer and trainer.training and any(_frames_in("utilities.combined_loader")))
