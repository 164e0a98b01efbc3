"""A data iterator for Megatron-Core 0.16.1, which resumes on any data-parallel size.

Under Megatron-LM, give `--dataloader-type external`, and return it from the function that provides datasets:

    batches = MegatronBatches("shards/text", args.seq_length, args.micro_batch_size, args.global_batch_size)
    return batches.after(args.consumed_train_samples), None, None
"""

from collections.abc import Iterator
from typing import Any, Self

from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

import shardline as sl

ENDLESS = 2**47


class MegatronBatches:
    """Gives `tokens`, `labels`, `loss_mask` and `position_ids` as `[B, length]`, and the documents' bounds.

    The ranks that share a model get the same rows. Under context parallelism, each document is padded to a
    multiple of twice its size.
    """

    def __init__(
        self, data: Any, length: int, micro_batch_size: int, global_batch_size: int, seed: int = 0
    ) -> None:
        context_ranks = parallel_state.get_context_parallel_world_size()
        fields = {
            "tokens": sl.Tokens(),
            "labels": sl.Labels(shift=True),
            "position_ids": sl.Positions(),
            "cu_seqlens": sl.Boundaries(),
        }
        self._step_size = micro_batch_size * parallel_state.get_data_parallel_world_size()
        self.loader = sl.Loader(
            sl.Packed(data, length, multiple_of=2 * context_ranks if context_ranks > 1 else 1),
            micro_batch_size,
            fields=fields,
            shuffle=True,
            seed=seed,
            group=parallel_state.get_data_parallel_group(),
            global_batch_size=global_batch_size,
            steps=ENDLESS,
        )
        self._batches: Iterator[Any] = iter(self.loader)

    def after(self, consumed_samples: int) -> Self:
        """Begins after so many rows, which Megatron keeps in its checkpoints.

        That holds while the data and the global batch size stay. Otherwise save `loader.state_dict()`.
        """
        self.loader.seek(consumed_samples // self._step_size)
        self._batches = iter(self.loader)
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        batch = next(self._batches)
        return {
            "tokens": batch["tokens"],
            # Megatron's loss looks up every label, and then multiplies by the mask.
            "labels": batch["labels"].clamp(min=0),
            "loss_mask": (batch["labels"] >= 0).float(),
            "position_ids": batch["position_ids"],
            "cu_seqlens": batch["cu_seqlens"][None],
            "max_seqlen": batch["cu_seqlens"].diff().max()[None],
        }


def packed_seq_params(batch: dict[str, Any]) -> PackedSeqParams:
    """Returns what keeps the documents apart in attention. The model then takes the batch as one row."""
    bounds, longest = batch["cu_seqlens"][0], int(batch["max_seqlen"])
    return PackedSeqParams("thd", bounds, bounds, bounds, bounds, longest, longest)
