"""Transforms in forked processes.

This process reads and checks the samples, once, and sends them on undecoded, which is far less than
their pixels. Workers are forked anew for each iteration, so they see the transform as it then is.
"""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any

import numpy as np

from .. import _native
from .._bytes import ByteColumn
from .._errors import ShardlineError
from . import wire
from .background import Background, Fed
from .device import Pinner
from .transform import Transformer

_LOOK_EVERY_S = 0.2


class WorkerTraceback(Exception):
    """Where in a worker process an exception was raised."""


def _portable(error: BaseException) -> tuple[Any, ...]:
    """Returns an exception in parts, because many classes cannot be pickled, or come back changed."""

    def survivor(value: Any) -> Any:
        try:
            pickle.loads(pickle.dumps(value))
        except Exception:
            return repr(value)
        return value

    slots = {
        name: getattr(error, name) for name in ("errno", "strerror", "filename") if getattr(error, name, None)
    }
    attributes = {name: survivor(value) for name, value in {**slots, **vars(error)}.items()}
    names = [(id(kind), kind.__qualname__) for kind in type(error).__mro__]
    return (
        survivor(error),
        names,
        [survivor(it) for it in error.args],
        attributes,
        "".join(traceback.format_exception(error)),
    )


def _rebuilt(
    whole: Any, names: list[tuple[int, str]], args: list[Any], attributes: dict[str, Any], trace: str
) -> BaseException:
    def family(kind: type[BaseException]) -> Iterator[type[BaseException]]:
        yield kind
        for child in type.__subclasses__(kind):
            yield from family(child)

    if isinstance(whole, BaseException):
        error = whole
    else:
        # The worker is a fork, so a class that existed before it has the same address here.
        known = {(id(kind), kind.__qualname__): kind for kind in family(BaseException)}
        kind = next(known[name] for name in names if name in known)
        error = kind.__new__(kind)
    error.args = tuple(args)
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError):
            setattr(error, name, value)
    error.__cause__ = WorkerTraceback(f"\n{trace}")
    return error


def _signal_name(number: int) -> str:
    """Most real-time signals have no name."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _keep_memory() -> None:
    """Makes the allocator keep freed memory. Page faults otherwise take a fifth of a worker's time."""
    # glibc would hand each batch's samples back to the system. These are its trim and mmap thresholds.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-1, 512 << 20)
        mallopt(-3, 32 << 20)


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """A worker must never collect its parent's garbage, not even as it starts.

    Freeing an object that owns threads, as PyAV's do, waits for ever where those threads do not exist.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that lands in a library's fork hook, so it is raised afterwards."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def _serve(
    channel: socket.socket,
    inherited: list[socket.socket],
    transformer: Transformer,
    threads: int,
    parent: int,
) -> None:
    # From here on collections leave the parent's objects alone, which also spares copying their pages.
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _native.end_with_parent(parent)
    _keep_memory()
    for other in inherited:
        other.close()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    transformer.seeds_globally = True
    if not transformer.reads_its_batches:
        transformer.collator.stack = wire.stack_later
    while True:
        try:
            file, (at, rows, data, offsets) = wire.receive(channel, transformer.pipeline.slot)
        except EOFError:
            return
        try:
            start = perf_counter()
            samples = [bytes(row or b"") for row in ByteColumn(data, offsets, (), False)]
            decoded = transformer.pipeline.decode(at, rows, samples, threads)
            decoder_read = max(0, decoded.size - sum(map(len, samples)))
            del samples, data
            middle = perf_counter()
            result = transformer(decoded)
            result.skipped[:0] = decoded.faults
            end = perf_counter()
            storage_s = decoded.storage_wait + result.storage_share * (end - middle)
            result.read_bytes += decoder_read
            result.storage_share = storage_s / (end - start)
            result.decode_share = (middle - start - decoded.storage_wait) / (end - start)
            wire.send(channel, file, (None, result))
            del result, decoded
        except BaseException as error:
            with contextlib.suppress(OSError):
                wire.send(channel, file, (_portable(error), None))


class InWorkers(Background):
    """Gives batches to the workers in turn, and takes their answers in the same order."""

    def __init__(
        self, prefetcher: _native.Prefetcher, transformer: Transformer, pinner: Pinner | None, count: int
    ) -> None:
        super().__init__(2 * count + 1, pinner)
        self._pipeline = transformer.pipeline
        self._spare: list[wire.File] = []
        self._workers: list[tuple[BaseProcess, socket.socket]] = []
        self._sent: queue.SimpleQueue[tuple[Fed, int] | BaseException | None] = queue.SimpleQueue()
        self._awaited: BaseProcess | None = None
        try:
            for _ in range(count):
                with _interrupts_held(), _collection_paused():
                    self._fork(transformer, max(1, transformer.pipeline.threads // count))
            self._start(lambda: self._send_all(prefetcher))
            self._start(self._receive_all)
        except BaseException:
            self.close()
            raise

    def _fork(self, transformer: Transformer, threads: int) -> None:
        ours, theirs = socket.socketpair()
        # The process's default timeout would end a worker that waits through a validation.
        theirs.settimeout(None)
        arguments = (
            theirs,
            [ours, *(channel for _, channel in self._workers)],
            transformer,
            threads,
            os.getpid(),
        )
        process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
        with theirs, warnings.catch_warnings():
            # Python warns about forking while threads run. The core's threads are safe to fork beside.
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            process.start()
        ours.settimeout(_LOOK_EVERY_S)
        self._workers.append((process, ours))

    def _send_all(self, prefetcher: _native.Prefetcher) -> None:
        turns = itertools.cycle(range(len(self._workers)))

        def take(fed: Fed) -> None:
            turn = next(turns)
            samples: Any = fed.batch.columns.popitem()[1]
            # If the worker has died, the receiving thread reports that when it reaches this batch.
            with contextlib.suppress(ConnectionError):
                work = (
                    fed.batch.at,
                    fed.batch.rows(),
                    np.frombuffer(samples.data, "u1"),
                    bytes(samples.offsets),
                )
                wire.send(self._workers[turn][1], self._spare.pop() if self._spare else wire.File.new(), work)
            self._sent.put((fed, turn))

        try:
            self._feed(prefetcher, take)
            self._sent.put(None)
        except BaseException as error:
            self._sent.put(error)

    def _receive_all(self) -> None:
        while (sent := self._sent.get()) is not None:
            if isinstance(sent, BaseException):
                raise sent
            failure, answer = self._answer(*self._workers[sent[1]])
            if failure:
                raise _rebuilt(*failure)
            fed = sent[0]
            self._hand_over(fed.delivery(answer), fed.asked, fed.came)
            del answer, fed

    def _answer(self, process: BaseProcess, channel: socket.socket) -> Any:
        self._awaited = process
        with contextlib.suppress(EOFError):
            while not self._closed:
                try:
                    file, answer = wire.receive(channel, self._pipeline.slot)
                    self._spare.append(file)
                    return answer
                except TimeoutError:
                    if not process.is_alive():
                        break
        process.join(1)
        code = process.exitcode or 0
        fate = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
        hint = (
            "it may have run out of memory"
            if code == -signal.SIGKILL
            else "run with num_workers=0 to see why"
        )
        raise ShardlineError(f"transform worker {process.pid} {fate}; {hint}")

    def _stuck_on(self) -> str:
        return (
            f"{super()._stuck_on()}, in worker {self._awaited.pid}" if self._awaited else super()._stuck_on()
        )

    def close(self) -> None:
        self._closed = True
        self._sent.put(None)
        for process, _ in self._workers:
            process.kill()
        super().close()
        for process, channel in self._workers:
            process.join()
            channel.close()
        self._workers, self._spare, self._awaited = [], [], None
