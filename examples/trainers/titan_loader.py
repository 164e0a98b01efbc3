"""A data loader for torchtitan 0.4.0, whose checkpoints resume on any data-parallel size.

In the function that makes your `Trainer.Config`, write:

    config.dataloader = ShardlineLoader.Config(data="shards/text", global_batch_size=512)
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

import shardline as sl

ENDLESS = 2**47


class ShardlineLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        data: str
        global_batch_size: int
        """The rows of one optimiser step, which are `num_tokens_per_train_step // max_context_length`."""
        seed: int = 0

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        if num_tokens_per_microbatch % max_context_length:
            raise ValueError("the tokens of a microbatch must be a multiple of max_context_length")
        self.max_num_documents, self._mtp_layers = config.max_num_documents, config.num_mtp_layers
        self.loader = sl.Loader(
            sl.Packed(config.data, max_context_length),
            num_tokens_per_microbatch // max_context_length,
            fields={"input": sl.Tokens(pad=-1), "labels": sl.Labels(shift=True), "positions": sl.Positions()},
            shuffle=True,
            seed=config.seed,
            rank=dp_rank,
            world_size=dp_world_size,
            global_batch_size=config.global_batch_size,
            steps=ENDLESS,
        )

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        for batch in self.loader.resume():
            tokens, labels, positions = (batch[name].flatten() for name in ("input", "labels", "positions"))
            marks = {"positions": positions, "padding_mask": tokens < 0}
            learnt, routed = get_mtp_token_counts(
                target_mask=labels >= 0, num_mtp_layers=self._mtp_layers, **marks
            )
            yield TokenizedTrainingMicrobatch(
                input=tokens.clamp(min=0),
                labels=labels,
                loss_token_counts=learnt if self._mtp_layers else learnt[0],
                routing_token_counts=routed,
                **marks,
            )

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def close(self) -> None:
        self.loader.close()
