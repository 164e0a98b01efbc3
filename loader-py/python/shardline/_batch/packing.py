"""Works out from `position_ids` what else a model needs to keep the documents of a row apart.

The core gives the same values. This serves batches that are put together in Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def packing_inputs(position_ids: Any, wrap: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns the arguments under transformers' names. `wrap` turns a numpy array into the batch's kind."""
    is_first = np.asarray(position_ids) == 0
    is_first[:, 0] = True
    offsets = np.append(np.flatnonzero(is_first), is_first.size).astype(np.int32)
    inputs: dict[str, Any] = {"use_cache": False}
    inputs["seq_idx"] = wrap((np.cumsum(is_first, dtype=np.int32) - 1).reshape(is_first.shape))
    for side in "qk":
        inputs[f"cu_seq_lens_{side}"] = wrap(offsets.copy())
        inputs[f"max_length_{side}"] = int(np.diff(offsets).max())
    return inputs
