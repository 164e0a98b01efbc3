"""What hands batches to an iteration, one after another."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from . import _native
from ._columns import Columns, pad_of
from ._errors import ClosedError
from ._tensors import claim, finish_gpu_work

if TYPE_CHECKING:
    from ._device import Pinner

log = logging.getLogger("shardline")

STALL_S = 10.0


@dataclass(slots=True)
class Delivery:
    batch: Any
    pad: Any
    """Which rows only fill the batch, as a numpy array."""
    after: _native.Cursor
    samples: int
    size: int
    skipped: Sequence[str]
    storage_s: float = 0.0
    """This and the next three are parts of the trainer's wait for it."""
    decode_s: float = 0.0
    device_s: float = 0.0
    network_s: float = 0.0
    decode_share: float = 0.0
    """The part of the remaining wait that a worker spent on decoding, and not in Python."""
    gpu_tensors: Sequence[Any] = ()
    """Those that a transform made, on a stream of its own."""


@dataclass(slots=True)
class Transformed:
    """A batch after the caller's functions."""

    batch: Any
    pad: Any
    skipped: list[str]


class Stage(Protocol):
    def next(self) -> Delivery: ...

    def poll(self) -> Delivery | None:
        """The next batch, if it is ready."""

    def close(self) -> None:
        """Ends whatever the stage started. The run is not its own."""


class Direct:
    """Batches as the core makes them."""

    def __init__(self, run: _native.Run, columns: Columns) -> None:
        self._run, self._columns = run, columns

    def _deliver(self, batch: _native.Batch, waited: float) -> Delivery:
        storage = batch.storage_wait
        values = self._columns.batch(batch)
        return Delivery(
            values,
            pad_of(batch),
            batch.after,
            len(batch.keys),
            batch.size,
            batch.skipped,
            storage,
            waited - storage,
        )

    def next(self) -> Delivery:
        if batch := self._run.poll():
            return self._deliver(batch, 0.0)
        start = perf_counter()
        batch = self._run.next()
        return self._deliver(batch, perf_counter() - start)

    def poll(self) -> Delivery | None:
        batch = self._run.poll()
        return batch and self._deliver(batch, 0.0)

    def close(self) -> None:
        pass


@dataclass(slots=True)
class Fed:
    """A native batch, and when it was waited for."""

    batch: _native.Batch
    asked: float
    came: float

    def delivery(self, result: Transformed) -> Delivery:
        source = self.batch
        return Delivery(
            result.batch,
            result.pad,
            source.after,
            len(source.keys),
            source.size,
            [*source.skipped, *result.skipped],
            storage_s=source.storage_wait,
            decode_s=self.came - self.asked - source.storage_wait,
        )


class Background:
    """Threads that work on one iteration's batches, at most `ahead` before the trainer.

    They stop at the iteration's end, so that a transform never runs for an epoch that has not begun.
    """

    def __init__(self, ahead: int, pinner: "Pinner | None") -> None:
        self._room, self._pinner = threading.Semaphore(ahead), pinner
        self._done: queue.SimpleQueue[tuple[Delivery, float, float] | BaseException] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                if self._pinner:
                    self._pinner.adopt_thread()
                work()
            except BaseException as error:
                self._done.put(error)

        self._threads.append(threading.Thread(target=guarded, name="shardline", daemon=True))
        self._threads[-1].start()

    def _hand_over(self, delivery: Delivery, asked: float, came: float) -> None:
        """Queues a batch, whose samples were waited for between these times."""
        if self._pinner:
            delivery.batch = self._pinner.pin(delivery.batch)
        delivery.gpu_tensors = finish_gpu_work(delivery.batch)
        self._done.put((delivery, asked, came))

    def _feed(self, run: _native.Run, take: Callable[[Fed], None]) -> None:
        while self._room.acquire() and not self._closed:
            asked = perf_counter()
            batch = run.next()
            take(Fed(batch, asked, perf_counter()))
            if batch.after.iteration != batch.at.iteration:
                return
            del batch

    def _take(self, item: tuple[Delivery, float, float] | BaseException, since: float) -> Delivery:
        if isinstance(item, BaseException):
            raise item
        self._room.release()
        delivery, asked, came = item
        claim(delivery.gpu_tensors)
        # Of the wait for the core, only what overlapped the trainer's own wait counts.
        overlap = max(0.0, came - max(asked, since)) / max(came - asked, 1e-9)
        delivery.storage_s *= overlap
        delivery.decode_s *= overlap
        delivery.network_s *= overlap
        return delivery

    def next(self) -> Delivery:
        start, stall = perf_counter(), STALL_S
        while not self._closed:
            try:
                item = self._done.get(timeout=0.1)
            except queue.Empty:
                if perf_counter() - start > stall:
                    log.warning(
                        "the next batch has taken %d s, and is waiting for %s", stall, self._stuck_on()
                    )
                    stall *= 2
            else:
                return self._take(item, start)
        raise ClosedError("the loader was closed")

    def _stuck_on(self) -> str:
        return "the transform, collate_fn or batch_transform, or for the samples that they need"

    def poll(self) -> Delivery | None:
        return None if self._done.empty() else self._take(self._done.get(), perf_counter())

    def close(self) -> None:
        self._closed = True
        self._room.release()
        deadline = perf_counter() + 0.3
        for thread in self._threads:
            # A transform that is still running cannot be stopped, and must not hold up Ctrl-C.
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - perf_counter()))
        while not self._done.empty():
            self._done.get()
