"""Lets the ranks of a job do something together, so that all succeed or all raise."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ._errors import ShardlineError
from ._ranks import INFERRED, find_split

T = TypeVar("T")


class Team:
    """All ranks of torch.distributed, on a gloo group of their own, which leaves the trainer's alone."""

    def __init__(self) -> None:
        self.rank, self.world_size, origin = find_split(None, None, None)
        self._group: Any = None
        if self.world_size == 1:
            return
        if origin != INFERRED:
            raise ValueError(
                f"WORLD_SIZE is {self.world_size}, and ranks must agree on their checkpoints; call "
                "torch.distributed.init_process_group before making Checkpoints"
            )
        self._group = sys.modules["torch.distributed"].new_group(backend="gloo")

    def _gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self._group is not None:
            sys.modules["torch.distributed"].all_gather_object(values, value, self._group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and returns all results. If one rank raises, all ranks do."""
        try:
            result = work()
        except Exception as error:
            is_ours = isinstance(error, ShardlineError | ValueError)
            self._gather((None, (type(error) if is_ours else RuntimeError, f"rank {self.rank}: {error}")))
            raise
        outcomes: list[tuple[T, Any]] = self._gather((result, None))
        for _, failure in outcomes:
            if failure:
                kind, message = failure
                raise kind(message)
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only, and returns its result on every rank."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        result: T = results[0]
        return result
