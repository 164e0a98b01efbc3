"""Finds the tensors in a batch of any shape."""

import collections
import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from .._bytes import ByteColumn


def _rebuilt(container: Any, visit: Callable[[Any], Any]) -> Any:
    """Returns a copy of a dict, list, tuple or dataclass with `visit` applied to its items, or any other
    value as it is."""
    if isinstance(container, Mapping):
        items = {key: item if key == "__key__" else visit(item) for key, item in container.items()}
        if not isinstance(container, MutableMapping):
            with contextlib.suppress(TypeError):
                return type(container)(items)  # type: ignore[call-arg]
            return items
        changed: Any = copy.copy(container)
        for key, item in items.items():
            changed[key] = item
        return changed
    if isinstance(container, tuple):
        parts = map(visit, container)
        return type(container)(*parts) if hasattr(container, "_fields") else type(container)(parts)
    if isinstance(container, list | collections.deque):
        changed = copy.copy(container)
        for position, item in enumerate(container):
            changed[position] = visit(item)
        return changed
    if dataclasses.is_dataclass(container) and not isinstance(container, type | ByteColumn):
        changed = copy.copy(container)
        declared = [field.name for field in dataclasses.fields(container) if hasattr(container, field.name)]
        # `__post_init__` may have added attributes that are no fields.
        for name in dict.fromkeys([*declared, *getattr(container, "__dict__", ())]):
            object.__setattr__(changed, name, visit(getattr(container, name)))
        return changed
    return container


def map_tensors(
    value: Any,
    change: Callable[[Any], Any],
    method: str | None = None,
    call: Callable[[Any], Any] | None = None,
) -> Any:
    """The value with `change` applied to each tensor, inside dicts, lists, tuples and dataclasses too.

    An object that has its own `method` is not entered, but given to `call`, or else left as it is. A
    PackedSequence, say, keeps one of its tensors on the CPU.
    """
    import torch

    def visit(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return change(item)
        if method and not isinstance(item, Mapping | type) and callable(getattr(item, method, None)):
            result = call(item) if call else None
            # Some objects change themselves in place, and return nothing.
            return item if result is None else result
        return _rebuilt(item, visit)

    return visit(value)


def is_cuda_started() -> bool:
    """Returns whether CUDA is in use, without starting the driver, which would break a later fork."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def finish_gpu_work(batch: Any) -> list[Any]:
    """Waits for the kernels that this thread has queued for a batch, and gives its tensors on GPUs."""
    if not is_cuda_started():
        return []
    found: list[Any] = []

    def note(tensor: Any) -> Any:
        if tensor.is_cuda:
            found.append(tensor)
        return tensor

    map_tensors(batch, note)
    for device in {tensor.device for tensor in found}:
        sys.modules["torch"].cuda.current_stream(device).record_event().synchronize()
    return found


def claim(tensors: Iterable[Any]) -> None:
    """Keeps the stream that made these tensors from reusing their memory while the caller's reads it."""
    for tensor in tensors:
        tensor.record_stream(sys.modules["torch"].cuda.current_stream(tensor.device))
