"""Pinned slots, and copies to the device."""

import functools
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from .. import _native
from .._batch.tensors import is_cuda_started, map_tensors
from .stage import Delivery, Stage


def _pinned(tensor: Any) -> Any:
    if not tensor.is_cpu or tensor.is_sparse:
        return tensor
    # Pinning keeps the strides, and cannot write to elements that share their memory, as after `expand`.
    is_expanded = any(
        stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()


def _count(pipeline: _native.Pipeline, tensor: Any) -> None:
    """Makes a pinned tensor count in the loader's memory for as long as its storage lives."""
    storage = tensor.untyped_storage()
    weakref.finalize(storage, lambda counted: None, pipeline.count_pinned(storage.nbytes()))


def _pin_whole(value: Any) -> Any:
    return value if getattr(value, "is_cuda", False) else value.pin_memory()


def _gpu_in_use(cuda: Any) -> int:
    """A rank may have moved its model to its GPU without making that the current one."""
    candidates = [cuda.current_device(), *range(cuda.device_count())]
    return int(next((index for index in candidates if cuda.memory_reserved(index)), candidates[0]))


class Pinner:
    """Pins memory for one GPU, on any thread: a new thread's current GPU is always the first."""

    def __init__(self, device: Any, pipeline: _native.Pipeline) -> None:
        import torch

        self._torch: Any = torch
        self._pipeline = pipeline
        if device is None:
            self._index = _gpu_in_use(torch.cuda)
        else:
            self._index = torch.cuda.current_device() if device.index is None else device.index

    def adopt_thread(self) -> None:
        self._torch.cuda.set_device(self._index)

    def allocate(self, size: int) -> Any:
        with self._torch.cuda.device(self._index):
            return self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def pin(self, batch: Any) -> Any:
        with self._torch.cuda.device(self._index):
            return map_tensors(batch, self._pin_tensor, "pin_memory", _pin_whole)

    def _pin_tensor(self, tensor: Any) -> Any:
        pinned = _pinned(tensor)
        if pinned is not tensor:
            _count(self._pipeline, pinned)
        return pinned


def pinner(device: Any, pipeline: _native.Pipeline) -> Pinner | None:
    """Returns a pinner if batches will go to a GPU, because the caller has named one or has started CUDA."""
    is_wanted = is_cuda_started() if device is None else device.type == "cuda"
    return Pinner(device, pipeline) if is_wanted else None


class PinnedSupply:
    """Keeps the core supplied with fresh tensors to use as slots.

    Each is used once and then dropped. torch's pinned allocator holds a freed block back until the
    copies from it have finished, on whatever stream; a ring of our own could not know of them.
    """

    SPARE = 2

    def __init__(self, pipeline: _native.Pipeline, pinner: Pinner) -> None:
        self._pipeline = pipeline
        self.pinner = pinner
        self._batches = pipeline.depth + self.SPARE

    def stock(self) -> None:
        """Adds the buffers that a new prefetcher is known to begin with."""
        if not self._pipeline.has_pinned():
            for _ in range(self._batches):
                self.add(self._pipeline.known_pinned_sizes())

    def add(self, sizes: list[int]) -> None:
        """Adds the buffers of one batch."""
        for size in sizes:
            tensor = self.pinner.allocate(size)
            _count(self._pipeline, tensor)
            self._pipeline.add_pinned(tensor.data_ptr(), size, tensor, self._batches * len(sizes))


class Copier:
    """Copies a batch synchronously, which is all that most devices allow."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def begin(self, batch: Any) -> Callable[[], Any]:
        """Starts a copy. The result gives the batch, safe to use on the caller's stream."""
        moved = map_tensors(batch, self._move, "to", self._move)
        return lambda: moved

    def _move(self, value: Any) -> Any:
        return value.to(self._device)


@functools.cache
def _side_stream(index: int) -> Any:
    """Returns the GPU's one side stream. torch caches freed memory by stream, so more would hold more."""
    import torch

    cuda: Any = torch.cuda
    return cuda.Stream(index)


class CudaCopier(Copier):
    """Copies on a stream of its own, beside the training step."""

    def __init__(self, device: Any) -> None:
        import torch

        self._cuda: Any = torch.cuda
        self._stream = _side_stream(torch.cuda.current_device() if device.index is None else device.index)
        super().__init__(self._stream.device)

    def begin(self, batch: Any) -> Callable[[], Any]:
        with self._cuda.stream(self._stream):
            moved = map_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=True), "to")
            copied = self._stream.record_event()

        def finish() -> Any:
            stream = self._cuda.current_stream(self._device)
            stream.wait_event(copied)
            # The memory belongs to the side stream, which could otherwise reuse it during the step.
            # What moves itself does so now, on the caller's stream, since its tensors are out of sight.
            return map_tensors(moved, lambda tensor: tensor.record_stream(stream) or tensor, "to", self._move)

        return finish


def copier(device: Any) -> Copier:
    return CudaCopier(device) if device.type == "cuda" else Copier(device)


class OnDevice:
    """Starts the next batch's copy as it hands one over, if that batch is ready."""

    def __init__(self, inner: Stage, copier: Copier, iteration: int) -> None:
        self._inner, self._copier, self._iteration = inner, copier, iteration
        self._ahead: Delivery | Exception | None = None

    def _begin(self, delivery: Delivery) -> Delivery:
        delivery.batch = self._copier.begin(delivery.batch)
        return delivery

    def next(self) -> Delivery:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        delivery = ahead or self._inner.next()
        start = perf_counter()
        delivery.batch = (ahead or self._begin(delivery)).batch()
        if delivery.after.iteration == self._iteration:
            try:
                following = self._inner.poll()
                self._ahead = following and self._begin(following)
            except Exception as error:
                self._ahead = error
        delivery.device_s = (0.0 if ahead else delivery.device_s) + perf_counter() - start
        return delivery

    def poll(self) -> Delivery | None:
        return self.next() if self._ahead else None

    def close(self) -> None:
        self._ahead = None
        self._inner.close()


def checked(device: Any, as_tensors: bool) -> Any:
    """Returns the `torch.device` that a loader's `device` argument names, or None."""
    if device is None:
        return None
    if not as_tensors:
        raise ValueError('device needs arrays="torch"')
    import torch

    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a device: {error}") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(
            f"device={str(device)!r}, but torch finds no CUDA GPU; leave device out to stay on the CPU"
        )
    return device
