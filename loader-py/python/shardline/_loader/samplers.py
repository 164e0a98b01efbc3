"""Placeholders for the samplers that trainers expect a DataLoader to have."""

import functools
import sys
from collections.abc import Callable
from typing import NoReturn


class Sampler:
    """A placeholder for the DistributedSampler that trainers look for."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch

    def _refuse(self) -> NoReturn:
        raise TypeError("a Loader's sampler only sets its epoch; for its rows, use loader.samples_at(step)")

    __iter__ = __len__ = _refuse

    def __bool__(self) -> bool:
        return True


@functools.cache
def _distributed_sampler() -> type[Sampler]:
    return type("Sampler", (Sampler, sys.modules["torch.utils.data"].DistributedSampler), {})


def sampler_for(set_epoch: Callable[[int], None]) -> Sampler:
    """Some trainers, such as open_clip, tell the epoch only to an instance of torch's own class."""
    return (_distributed_sampler() if "torch.utils.data" in sys.modules else Sampler)(set_epoch)


class BatchSampler:
    """A placeholder for a DataLoader's batch sampler. Using it raises an error that says what to do."""

    def _refuse(self) -> NoReturn:
        raise TypeError(
            "a Loader cannot be rebuilt as a DataLoader, which Accelerate's skip_first_batches does; call "
            "loader.seek(batches) instead, or nothing if the loader is registered for checkpointing. For "
            "transformers, use shardline.transformers.Trainer"
        )

    __iter__ = __len__ = _refuse

    def __bool__(self) -> bool:
        return True
