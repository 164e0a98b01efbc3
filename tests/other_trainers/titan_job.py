"""Runs torchtitan's own Trainer, model and checkpoints on CPU ranks. Only the device and the attention kernel are replaced."""

import collections
import sys
import types

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

nothing = lambda *_: None
utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(["set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"], nothing),
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: collections.defaultdict(int),
    device_count=lambda: 1,
    current_device=lambda: 0,
)


def attend(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, enable_gqa=False, **_):
    rows = q_THK, k_THK, v_THV
    places = torch.arange(len(rows[0]))
    document = torch.bucketize(places, attention_metadata.cu_seq_q, right=True)
    sees = (document[:, None] == document) & (places[:, None] >= places)
    by_head = (it.transpose(0, 1) for it in rows)
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*by_head, sees, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


def main():
    from titan_loader import ShardlineLoader
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.tokenizer import HuggingFaceTokenizer
    from torchtitan.models.common.attention.attention import VarlenInnerAttention
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    VarlenInnerAttention.forward = attend
    # Gloo cannot multiply while it sums.
    divide = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = lambda module, factor: (
        divide(module, factor),
        module.set_force_sum_reduction_for_comms(True),
    )
    HuggingFaceTokenizer.__init__ = lambda *_, **__: None
    config = llama3_debugmodel(seq_len=32)
    config.dataloader = ShardlineLoader.Config(data=sys.argv[1], global_batch_size=8, max_num_documents=32)
    config.dump_folder, config.checkpointer = sys.argv[2], CheckpointManager.Config(interval=4)
    config.training.num_tokens_per_microbatch_per_dp_rank, config.training.num_tokens_per_train_step = 64, 256
    config.training.disable_cuda_graphs, config.training.mixed_precision_param = True, "float32"
    trainer = config.build()
    trainer.train()
    trainer.close()
    torch.distributed.destroy_process_group()


main()
