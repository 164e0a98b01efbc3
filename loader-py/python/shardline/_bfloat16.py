"""numpy has no bfloat16. As ml_dtypes and JAX do, we store one as two opaque bytes."""

from typing import Any

import numpy as np

CODE = "V2"


def to_numpy(value: Any) -> Any:
    """Converts a tensor to an array, and bfloat16 to opaque pairs of bytes. Other values stay as they are."""
    if hasattr(value, "detach"):
        import torch

        tensor = value.detach().cpu()
        return (
            tensor.view(torch.int16).numpy().view(CODE) if tensor.dtype == torch.bfloat16 else tensor.numpy()
        )
    is_bfloat16 = getattr(getattr(value, "dtype", None), "name", None) == "bfloat16"
    return np.asarray(value).view(CODE) if is_bfloat16 else value


def holds_numbers(array: Any) -> bool:
    return bool(array.dtype.kind in "biuf" or array.dtype == CODE)


def from_opaque(array: Any, as_tensor: bool) -> Any:
    if as_tensor:
        import torch

        return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
    try:
        import ml_dtypes
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'numpy has no bfloat16; give the field dtype="float32", or install ml_dtypes'
        ) from error
    return array.view(ml_dtypes.bfloat16)


def to_float32(array: Any) -> Any:
    return (array.view("<u2").astype("<u4") << 16).view("<f4")
