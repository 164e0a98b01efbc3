"""The interface of a stage, and the batch that it delivers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .. import _native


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
    """The part of the trainer's wait that went to storage. The other times are parts of that wait too."""
    decode_s: float = 0.0
    device_s: float = 0.0
    network_s: float = 0.0
    storage_share: float = 0.0
    """The part of the remaining wait in which the caller's functions or a worker read parts of members."""
    decode_share: float = 0.0
    """The part of the remaining wait in which a worker decoded. The rest went to the caller's functions."""
    tokens: tuple[int, int, int] = 0, 0, 0
    """All its tokens, those that have a label, and those of images."""
    gpu_tensors: Sequence[Any] = ()
    """The GPU tensors that a transform has made on a stream of its own."""


class Stage(Protocol):
    def next(self) -> Delivery: ...

    def poll(self) -> Delivery | None:
        """Returns the next batch if it is ready."""

    def close(self) -> None:
        """Stops whatever the stage has started. It leaves the iteration's prefetcher alone."""
