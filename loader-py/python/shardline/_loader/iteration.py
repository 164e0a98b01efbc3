"""One pass over a loader: hands its stage's batches to the trainer, and tells the core of each."""

import os
import threading
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from .. import _native
from .._errors import ClosedError
from .._stages.stage import Stage

if TYPE_CHECKING:
    from .loader import Loader

_HOW_TO_GO_ON = "a new one starts the next epoch or, after loader.resume(), the rest of this one"
_ENDED_WITH_AN_ERROR = "this iteration ended with an error; a new one goes on where this one stood"


class Iteration:
    """The batches of one epoch. It takes its place at the first `next`, since trainers call
    `set_epoch` after `iter`, and it owns whatever runs for it until the last batch."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader
        self._core: _native.Iteration | None = None
        self._stage: Stage | None = None
        self._has_ended = False
        self._is_paused = False
        self._error: Exception | None = None
        """The error to raise at the next batch, if the iteration was ended early."""
        self._pid = os.getpid()
        self._turn = threading.Lock()
        """Lets threads that share this iteration take their batches one at a time."""

    @property
    def is_running(self) -> bool:
        return self._stage is not None or self._is_paused

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._pid != os.getpid():
            if self._stage:
                raise RuntimeError(
                    "an iteration cannot go on after a fork; begin a new one with iter(loader)"
                )
            # A thread of the parent may have held the lock.
            self._turn = threading.Lock()
        with self._turn:
            return self._next_batch()

    def _next_batch(self) -> Any:
        start = perf_counter()
        core, stage = self._core, self._stage
        if core is None or stage is None:
            core, stage = self._begin()
        try:
            delivery = stage.next()
            is_last = core.advance(delivery.after, delivery.samples, delivery.skipped)
        except BaseException as error:
            # One that was cut off has lost its say in where the next iteration begins.
            if self._stage:
                self._loader._driver.hold_position()
            self.close()
            self._error = RuntimeError(_ENDED_WITH_AN_ERROR)
            if isinstance(error, StopIteration):
                raise RuntimeError("a field, transform or collate_fn raised StopIteration") from error
            raise
        self._loader._note_padding(delivery)
        if is_last:
            self.close()
        core.record(delivery, perf_counter() - start)
        return delivery.batch

    def step_at(self, at_s: float) -> _native.TakenStep:
        """Returns the latest batch as a step of a benchmark, which got it at this time."""
        assert self._core, "a batch has been taken"
        return self._core.step_at(at_s)

    def _begin(self) -> tuple[_native.Iteration, Stage]:
        if self._error:
            raise self._error
        if not self._has_ended:
            self._pid = os.getpid()
            if self._is_paused:
                self._is_paused = False
                self._loader._driver.hold_position()
            try:
                begun = self._loader._begin(self)
            except BaseException:
                self._error = RuntimeError(_ENDED_WITH_AN_ERROR)
                raise
            if begun:
                self._core, self._stage = begun
                return begun
            self._has_ended = True
        if self._core and self._pid == os.getpid():
            self._core.record_end()
        raise StopIteration

    def cut_off(self, reason: str) -> None:
        """Ends the iteration so that continuing it is an error, and never looks like the end of the epoch."""
        if self.is_running:
            self._error = ClosedError(f"{reason} during this iteration; {_HOW_TO_GO_ON}")
            self.close()

    def pause(self) -> None:
        """Drops what it has read ahead. Its next batch then comes from the loader as that is by then."""
        if self._stage:
            self.close()
            self._core, self._has_ended, self._is_paused = None, False, True

    def close(self) -> None:
        """Stops the threads and processes that work for this iteration."""
        stage, self._stage = self._stage, None
        self._has_ended, self._is_paused = True, False
        if self._pid != os.getpid():
            return
        if prefetcher := self._core and self._core.take_prefetcher():
            prefetcher.stop()
        if stage:
            stage.close()

    def __del__(self) -> None:
        self.close()
