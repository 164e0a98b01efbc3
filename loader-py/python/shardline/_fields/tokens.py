"""The fields of `Windows` and `Packed`."""

import copy
from typing import Any, Self

from .. import _checks as checks
from .. import _native
from .._log import log
from .field import REQUIRED, Field, dtype_name

_ROW_EXTENSION = "token-row"


class TokenField(Field):
    """It learns the length of its rows, and the name of their tokens, from the loader's dataset."""

    _takes_token_rows = True

    def __init__(self, codec: str, **options: Any) -> None:
        super().__init__(_ROW_EXTENSION, None, REQUIRED)
        self._codec = codec
        self._options = options
        self._is_flat = False

    def _flattened(self) -> Self:
        self._is_flat = True
        return self

    def _attach(self, data: _native.Data) -> Self:
        assert data.token_row, "the loader has checked its fields"
        length, extension = data.token_row
        attached = copy.copy(self)
        shape = {"length": length, "flat": self._is_flat}
        attached._form = {self._codec: {"shape": shape, "array": extension, **self._options}}
        return attached

    def _spans_the_batch(self) -> bool:
        return self._is_flat

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Tokens(TokenField):
    """The rows' tokens as `[B, length]`, filled up with `pad`.

    `ext` may name any other array that is as long as the tokens, which then follows the same cuts.
    """

    def __init__(self, ext: str | None = None, dtype: Any = "int64", pad: float = 0) -> None:
        array = {} if ext is None else {"array": checks.extension("ext", ext)}
        element = dtype_name("dtype", "int64" if dtype is None else dtype)
        super().__init__("tokens", dtype=element, pad=checks.number_text("pad", pad), **array)


class Positions(TokenField):
    """`[B, length]`, starting again from 0 at each document, and where the padding begins."""

    def __init__(self) -> None:
        super().__init__("positions")


class Labels(TokenField):
    """The tokens, with -100 at padding, at each document's first token, and where the array `mask` is 0.

    transformers' models shift labels themselves. For others, `shift` puts each label one place earlier.
    """

    def __init__(self, mask: str | None = None, shift: bool = False) -> None:
        extension = None if mask is None else checks.extension("mask", mask)
        super().__init__("labels", mask=extension, shift=checks.flag("shift", shift))

    def _attach(self, data: _native.Data) -> Self:
        if self._options["mask"] is None and data.has_token_array("mask.npy"):
            log.warning(
                'the samples have a mask.npy, which the labels ignore; to use it, give mask="mask.npy"'
            )
        return super()._attach(data)


class Boundaries(TokenField):
    """Where each document begins in the flattened batch, and then its end, as int32.

    A row's padding counts as a document. The longest one's length comes in `NAME_longest`.
    """

    def __init__(self) -> None:
        super().__init__("boundaries", joining="offsets_and_longest")

    def _spans_the_batch(self) -> bool:
        return True


def causal_lm(mask: str | None = None, flat: bool = False) -> dict[str, Field]:
    """The fields that transformers' causal models take: `input_ids`, `labels` and `position_ids`.

    `flat` joins a batch into one row without padding, and adds the boundaries that flash attention takes.
    """
    fields: dict[str, TokenField] = {
        "input_ids": Tokens(),
        "labels": Labels(mask),
        "position_ids": Positions(),
    }
    if not checks.flag("flat", flat):
        return dict(fields)
    for side in "qk":
        fields[f"cu_seq_lens_{side}"] = TokenField("boundaries", joining="offsets")
        fields[f"max_length_{side}"] = TokenField("boundaries", joining="longest")
    return {name: field._flattened() for name, field in fields.items()}
