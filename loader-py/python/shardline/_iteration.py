"""One pass over a loader."""

import math
import os
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from . import _native
from ._errors import ClosedError, DataError
from ._stages import Delivery, Stage, log

if TYPE_CHECKING:
    from ._loader import Loader

_LOGGED_IN_FULL = 20
_HOW_TO_GO_ON = (
    "a new one starts the next epoch or, after load_state_dict(state_dict()), the rest of this one"
)


class Iteration:
    """The batches of one epoch. It takes its place at the first `next`, since trainers call
    `set_epoch` after `iter`, and it owns whatever runs for it until the last batch."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader
        self._stage: Stage | None = None
        self._run: _native.Run | None = None
        self._ended = False
        self._broken: Exception | None = None
        self._handed: float | None = None
        self._pid = os.getpid()
        self._bad = self._samples = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        start = perf_counter()
        stage = self._stage or self._begin(start)
        if self._pid != os.getpid():
            raise RuntimeError("an iteration cannot go on after a fork; begin a new one with iter(loader)")
        try:
            delivery = stage.next()
            self._samples += delivery.samples
            if delivery.skipped:
                self._count_bad(delivery)
        except BaseException as error:
            self.close()
            if isinstance(error, StopIteration):
                raise RuntimeError("a transform or collate_fn raised StopIteration") from error
            self._broken = RuntimeError(f"this iteration ended with an error; {_HOW_TO_GO_ON}")
            raise
        self._loader._note_padding(delivery)
        is_last = delivery.after.iteration != self._number
        self._loader._moved(delivery.after, self._run if is_last else None)
        if is_last:
            self._run = None
            self.close()
        end = perf_counter()
        rest = max(
            0.0, end - start - delivery.storage_s - delivery.decode_s - delivery.device_s - delivery.network_s
        )
        decode = rest * delivery.decode_share
        causes = (
            delivery.storage_s,
            delivery.decode_s + decode,
            rest - decode,
            delivery.device_s,
            delivery.network_s,
        )
        worked = start - (self._handed or start)
        self._recorder.record(
            worked, end - start, causes, delivery.samples, delivery.size, len(delivery.skipped)
        )
        self._handed = end
        return delivery.batch

    def _begin(self, now: float) -> Stage:
        if self._broken:
            raise self._broken
        if not self._ended:
            self._pid = os.getpid()
            if begun := self._loader._begin(self):
                self._number, self._run, self._stage, self._recorder = begun
                return self._stage
            self._ended = True
        if self._handed:
            self._recorder.add_time(now - self._handed, 0.0)
            self._handed = None
        raise StopIteration

    def _count_bad(self, delivery: Delivery) -> None:
        share, whole = self._loader._max_skipped, self._loader._iteration_rows() or max(self._samples, 1000)
        for fault in delivery.skipped:
            self._bad += 1
            if self._bad > math.ceil(round(share * whole, 6)):
                raise DataError(
                    f"{self._bad} of this rank's {whole} samples in the epoch were bad or skipped, which "
                    f"is over max_skipped={share}; mend the data, or raise it. The latest: {fault}"
                )
            if self._bad <= _LOGGED_IN_FULL:
                log.warning("replaced a bad sample: %s", fault)
            elif self._bad.bit_count() == 1:
                log.warning("replaced %d bad samples in this epoch so far. The latest: %s", self._bad, fault)

    def cut_off(self, reason: str) -> None:
        """Ends it so that going on is an error, and never looks like the end of the epoch."""
        if self._stage:
            self._broken = ClosedError(f"{reason} during this iteration; {_HOW_TO_GO_ON}")
            self.close()

    def close(self) -> None:
        """Stops the threads and processes that work for this iteration."""
        stage, run, self._stage, self._run, self._ended = self._stage, self._run, None, None, True
        if self._pid == os.getpid():
            if run:
                run.stop()
            if stage:
                stage.close()

    def __del__(self) -> None:
        self.close()
