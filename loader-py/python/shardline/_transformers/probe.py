"""Checks that a model keeps the documents of a packed row apart, by running it on a few tokens."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import torch

from .._batch.packing import packing_inputs

_DOCUMENT_TOKENS = 8
_ALL_INPUTS = ("position_ids", *packing_inputs([[0]], lambda it: it))
# A leak counts if it is this many times the numerical noise, or this share of a real change in the input.
_OVER_NOISE = 4.0
_LEAST_SHARE = 1e-4
_PLAIN_SHARE = 0.5


def with_position_rows(inputs: dict[str, Any], config: Any) -> dict[str, Any]:
    """Gives a model with multimodal rotary positions the four rows by which it finds documents.

    The first row is the position in the text, and the other three are time, height and width.
    """
    positions = inputs.get("position_ids")
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    has_sections = "mrope_section" in (getattr(text, "rope_parameters", None) or {})
    if not has_sections or positions is None or positions.ndim != 2:
        return inputs
    return {**inputs, "position_ids": positions.expand(4, -1, -1)}


def _measure(logits_of: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor) -> list[float]:
    """Returns how far the middle document's logits move if the first, the last or its own tokens change."""
    middle = slice(_DOCUMENT_TOKENS, 2 * _DOCUMENT_TOKENS)
    before = logits_of(ids)[:, middle].float()
    changes = []
    for tokens in (slice(0, middle.start), slice(middle.stop, None), slice(middle.start, middle.start + 1)):
        changed = ids.clone()
        changed[:, tokens] += 1
        changes.append((logits_of(changed)[:, middle].float() - before).square().mean().sqrt().item())
    return changes


def check_packing(
    model: Any,
    *,
    rows: int = 2,
    inputs: Collection[str] = _ALL_INPUTS,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> None:
    """Raises `ValueError` if the documents in a row of `causal_lm()` would affect each other in this model.

    Our Trainer calls this before its first step. Call it yourself before a plain loop, on all ranks. It runs
    the model four times on 24 tokens a row, and leaves its weights and torch's random state as they are.

    Args:
        model: A causal language model that gives `logits`, on the device where it trains.
        rows: 1 if each batch is a single row, as with `flat=True`.
        inputs: The names of the arguments that the model gets besides `input_ids`.
        prepare: Changes the probe's inputs as the training loop would. By default it moves them to the model.
    """
    inner = getattr(model, "module", model)
    device = next(inner.parameters()).device
    config: Any = getattr(inner, "config", None)
    vocabulary = config.get_text_config().vocab_size if hasattr(config, "get_text_config") else 32
    # Special tokens tend to be at either end of a vocabulary.
    lowest = vocabulary // 4
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(lowest, 2 * lowest + 1, (rows, 3 * _DOCUMENT_TOKENS), generator=generator)
    positions = torch.arange(_DOCUMENT_TOKENS).repeat(rows, 3)
    known = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
    known |= packing_inputs(positions, torch.from_numpy)

    def logits_of(ids: torch.Tensor) -> torch.Tensor:
        batch = {"input_ids": ids, **{name: it for name, it in known.items() if name in inputs}}
        if prepare:
            batch = prepare(batch)
        else:
            batch = {name: it.to(device) if torch.is_tensor(it) else it for name, it in batch.items()}
        output = model(**batch)
        logits: torch.Tensor = output if torch.is_tensor(output) else output["logits"]
        return logits.full_tensor() if hasattr(logits, "full_tensor") else logits

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        # Compiling for the probe's shapes would take long, and make the real shapes dynamic.
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        try:
            leak, noise, signal = _measure(logits_of, ids)
        except Exception as error:
            error.add_note(f"It was raised while checking that {type(inner).__name__} keeps documents apart.")
            raise

    # A later document cannot reach an earlier one, so its effect is rounding, as in a mixture of experts.
    precision = torch.finfo(getattr(inner, "dtype", torch.float32)).eps
    if leak > min(_OVER_NOISE * noise + max(_LEAST_SHARE, precision) * signal, _PLAIN_SHARE * signal):
        raise ValueError(
            f"{type(inner).__name__} lets the documents of a packed row affect each other; {_advice(inputs)}"
        )


def _advice(inputs: Collection[str]) -> str:
    if "attention_mask" in inputs:
        return "leave out attention_mask, with which transformers ignores where documents begin"
    if not all(name in inputs for name in _ALL_INPUTS):
        return "give the Loader all the fields of sl.causal_lm(), or use one document in each row"
    return (
        'use one document in each row, by packing with --separate and reading sl.Array("tokens.npy", pad=0); '
        "or to accept that documents see each other, leave the field position_ids out"
    )
