"""Trains a table of bigrams with those parts of Megatron-Core that run on a CPU. Its layers and schedules need CUDA."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

# This release of Megatron-Core names a function that torch 2.16 no longer has, and compiles its kernels with it.
torch.jit.script = torch.compile = lambda function=None, **_: function or (lambda it: it)

from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_num_microbatches, init_num_microbatches_calculator
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron_loader import MegatronBatches, packed_seq_params

GLOBAL, MICRO, LENGTH = 8, 2, 32
data, checkpoint = sys.argv[1], Path(sys.argv[2], "state.npz")
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(context_parallel_size=2)
init_num_microbatches_calculator(
    dist.get_rank(), None, GLOBAL, MICRO, parallel_state.get_data_parallel_world_size()
)

saved = np.load(checkpoint) if checkpoint.exists() else {"weights": np.zeros((200, 200), "f4"), "consumed": 0}
weights, consumed = torch.tensor(saved["weights"], requires_grad=True), int(saved["consumed"])
batches = RerunDataIterator(MegatronBatches(data, LENGTH, MICRO, GLOBAL).after(consumed))
while consumed < 10 * GLOBAL:
    for _ in range(get_num_microbatches()):
        batch = next(batches)
        bounds = packed_seq_params(batch).cu_seqlens_q_padded
        assert bounds.dtype == torch.int32 and bounds[-1] == MICRO * LENGTH and not (bounds % 4).any()
        is_learnt = batch["loss_mask"][:, :-1].bool()
        assert torch.equal(batch["labels"][:, :-1][is_learnt], batch["tokens"][:, 1:][is_learnt])
        own = get_batch_on_this_cp_rank({name: batch[name] for name in ("tokens", "labels", "loss_mask")})
        (
            vocab_parallel_cross_entropy(weights[own["tokens"]], own["labels"]) * own["loss_mask"]
        ).sum().backward()
    dist.all_reduce(weights.grad)
    weights.data -= 0.1 * weights.grad
    weights.grad, consumed = None, consumed + GLOBAL
    if consumed % (2 * GLOBAL) == 0 and dist.get_rank() == 0:
        checkpoint.parent.mkdir(exist_ok=True)
        np.savez(checkpoint, weights=weights.detach(), consumed=consumed)
    dist.barrier()
dist.destroy_process_group()
