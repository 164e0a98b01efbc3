"""Tiny random language models of many families, and the loss of documents that are taken one at a time."""

import io
import itertools

import numpy as np
import torch
import transformers

from token_models import IGNORED, mask_of

VOCABULARY = 50
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    **{f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}
TEXT_MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 1},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS,
    "gemma2": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "sliding_window": 6},
    "phi3": {},
    "olmo2": {},
    "granite": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "falcon": {},
    "bloom": {},
    "mamba": {"state_size": 4},
    "qwen3_next": {**LINEAR, **EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "use_mamba_kernels": False,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
        "num_local_experts": 0,
        "shared_intermediate_size": 16,
    },
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
CLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
VISION_MODELS = {
    "llava": ({"model_type": "llama"}, CLIP),
    "qwen2_5_vl": (ROPE, VISION),
    "qwen3_vl": ({**ROPE, "head_dim": 16}, {**VISION, "deepstack_visual_indexes": []}),
}
FAMILIES = [*TEXT_MODELS, *VISION_MODELS]


def tiny_model(family, **options):
    """It has no dropout, and keeps a cache unless it is told not to, as a pretrained model does."""
    torch.manual_seed(0)
    if family in TEXT_MODELS:
        config = transformers.AutoConfig.for_model(family, **SIZES, **TEXT_MODELS[family])
        kind = transformers.AutoModelForCausalLM
    else:
        text, vision = VISION_MODELS[family]
        config = transformers.AutoConfig.for_model(
            family, text_config={**SIZES, **text}, vision_config=dict(vision)
        )
        kind = transformers.AutoModelForImageTextToText
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return kind.from_config(config, **options)


def documents_in(view, numbers):
    found = []
    for row in map(view.__getitem__, map(int, numbers)):
        tokens, lengths = (np.load(io.BytesIO(row[name])) for name in ("tokens.npy", "lengths.npy"))
        found += np.split(tokens, np.cumsum(lengths)[:-1])
    return found


def loss_apart(model, documents):
    """The mean loss of the tokens that `mask_of` keeps, with each document in a forward pass of its own."""
    total, count = 0, 0
    for document in documents:
        ids = torch.as_tensor(document).long()
        labels = torch.where(torch.as_tensor(mask_of(document)) > 0, ids, IGNORED)[1:]
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += int((labels != IGNORED).sum())
    return total / count


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: it.grad.clone() for name, it in model.named_parameters() if it.grad is not None}


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    """Stands in for flash-attn's function of this name, which takes `[batch, tokens, heads, size]`."""
    q, k, v = (it.transpose(1, 2) for it in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
):
    """The same for `[tokens, heads, size]`, in which each sequence attends only to itself."""
    assert (
        cu_seqlens_q.dtype == torch.int32
        and torch.equal(cu_seqlens_q, cu_seqlens_k)
        and cu_seqlens_q[-1] == len(q)
    )
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    parts = [slice(*ends) for ends in itertools.pairwise(cu_seqlens_q.tolist())]
    return torch.cat(
        [
            flash_attn_func(q[None, it], k[None, it], v[None, it], 0.0, softmax_scale, causal)[0]
            for it in parts
        ]
    )
