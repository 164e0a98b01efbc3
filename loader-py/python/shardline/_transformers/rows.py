"""Takes rows out of a model's inputs, and counts what a loss is the mean of."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._fields.tokens import IGNORED


class NotByRowsError(ValueError):
    """An array does not have one row for each sample."""


def take_rows(value: Any, rows: Any, count: int) -> Any:
    """Returns these rows of each array in the value, which must have `count` of them."""
    if isinstance(value, Mapping):
        return {name: take_rows(item, rows, count) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(take_rows(item, rows, count) for item in value)
    if not isinstance(value, torch.Tensor | np.ndarray) or value.ndim == 0:
        return value
    if len(value) != count:
        raise NotByRowsError(
            f"an array of shape {tuple(value.shape)} does not have a row for each of {count} samples, so "
            "the rows that only fill the batch cannot be left out; keep one row for each sample, or give the "
            "Loader drop_last=True"
        )
    return value[rows]


def token_labels(inputs: Mapping[str, Any]) -> torch.Tensor | None:
    """Returns the labels if there is one for each token, so that -100 leaves a token out of the loss."""
    labels = inputs.get("labels")
    is_by_tokens = torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point()
    return labels if is_by_tokens else None


def without_padding(inputs: dict[str, Any], pad: Any) -> dict[str, Any]:
    """Returns inputs whose loss does not depend on the rows that `pad` marks, unless it marks them all.

    Those rows are left out if that can be done, and otherwise lose their labels. A rank with nothing but
    padding still runs its model, since the other ranks may wait for that.
    """
    if not pad.any():
        return inputs
    real, labels = np.flatnonzero(~pad), token_labels(inputs)

    def take(column: Any) -> Any:
        is_list_of_rows = isinstance(column, list) and len(column) == len(pad)
        return [column[row] for row in real] if is_list_of_rows else take_rows(column, real, len(pad))

    has_rows = labels is not None and len(labels) == len(pad)
    if len(real):
        try:
            return {name: take(column) for name, column in inputs.items()}
        except NotByRowsError:
            if not has_rows:
                raise
    if labels is None or not has_rows:
        return inputs
    return {
        **inputs,
        "labels": labels.masked_fill(torch.as_tensor(pad, device=labels.device)[:, None], IGNORED),
    }
