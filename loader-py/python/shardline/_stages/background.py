"""The base of the stages that work ahead of the trainer, on threads."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from .. import _native
from .._batch.tensors import claim, finish_gpu_work
from .._errors import ClosedError
from .._log import log
from .device import Pinner
from .stage import Delivery

STALL_S = 10.0
LOOK_EVERY_S = 0.1
CLOSING_S = 0.3


@dataclass(slots=True)
class Transformed:
    """A batch after the caller's functions."""

    batch: Any
    pad: Any
    skipped: list[str]
    read_bytes: int = 0
    """The bytes that were read from member files after the core had made the batch."""
    storage_share: float = 0.0
    """The share of the batch's time that went to reading member files."""
    decode_share: float = 0.0
    """The share of the batch's time that a worker spent on decoding."""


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
            source.size + result.read_bytes,
            [*source.faults, *result.skipped],
            tokens=source.tokens,
            storage_share=result.storage_share,
            decode_share=result.decode_share,
            storage_s=source.storage_wait,
            decode_s=self.came - self.asked - source.storage_wait,
        )


class Background:
    """Threads that work on one iteration's batches, at most `ahead` before the trainer.

    They stop at the iteration's end, so that a transform never runs for an epoch that has not begun.
    """

    def __init__(self, ahead: int, pinner: Pinner | None) -> None:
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

    def _feed(self, prefetcher: _native.Prefetcher, take: Callable[[Fed], None]) -> None:
        while self._room.acquire() and not self._closed:
            asked = perf_counter()
            batch = prefetcher.next()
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
        # The wait for the core counts only as far as it overlapped the trainer's own wait.
        overlap = max(0.0, came - max(asked, since)) / max(came - asked, 1e-9)
        delivery.storage_s *= overlap
        delivery.decode_s *= overlap
        delivery.network_s *= overlap
        return delivery

    def next(self) -> Delivery:
        start, stall = perf_counter(), STALL_S
        while not self._closed:
            try:
                item = self._done.get(timeout=LOOK_EVERY_S)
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
        deadline = perf_counter() + CLOSING_S
        for thread in self._threads:
            # A transform that is still running cannot be stopped, and must not hold up Ctrl-C.
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - perf_counter()))
        while not self._done.empty():
            self._done.get()
