"""The fields of `Windows` and `Packed`."""

from typing import Any, Literal

from .. import _checks as checks
from .. import _native
from .declaration import Context, Declaration, Output
from .field import Field, NativeField, dtype_name

IGNORED = -100
"""The label of a token that is not learnt."""
_USUAL_MASK = "mask.npy"


class TokenField(NativeField):
    """The base of token fields. The row length and the tokens' extension come from the loader's dataset."""

    def __init__(self, codec: str, **options: Any) -> None:
        super().__init__([])
        self._codec = codec
        self._options = options
        self._is_flat = False

    def _layout(self, context: Context) -> tuple[dict[str, Any], str]:
        """Returns the core's `TokenLayout` for the loader's rows, and the extension of their tokens."""
        assert context.data.token_row, "the loader has checked its fields"
        length, extension, multiple_of = context.data.token_row
        return {"length": length, "flat": self._is_flat, "multiple_of": multiple_of}, extension

    def _declare(self, name: str, context: Context, **options: Any) -> dict[str, Declaration]:
        shape, extension = self._layout(context)
        codec = {self._codec: {"shape": shape, "array": extension, **self._options, **options}}
        spans_the_batch = self._is_flat or isinstance(self, Boundaries)
        return {name: self._column(codec, Output(joining="none" if spans_the_batch else "stack"))}

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Tokens(TokenField):
    """Gives the tokens of rows such as `Packed` and `Windows`, as `[B, length]`.

    Args:
        ext: Another array to read in place of the tokens. It must be as long as they are, and is cut at the
            same places.
        dtype: The type of the batch.
        pad: The value that fills the rest of a row.
    """

    def __init__(self, ext: str | None = None, dtype: Any = "int64", pad: float = 0) -> None:
        array = {} if ext is None else {"array": checks.extension("ext", ext)}
        element = dtype_name("dtype", "int64" if dtype is None else dtype)
        super().__init__("tokens", dtype=element, pad=checks.number_text("pad", pad), **array)


class Positions(TokenField):
    """Gives each token's position in its document, as `[B, length]`. A row's padding starts from 0 too."""

    def __init__(self) -> None:
        super().__init__("positions")


class Labels(TokenField):
    """Gives the tokens as labels, with -100 wherever there is nothing to learn.

    A label is -100 at padding, at the first token of each document, in the rows that `__pad__` marks, and
    wherever the mask is 0.

    Args:
        mask: The member that holds the mask, or `False` to use none. By default, `mask.npy` is used if the
            samples have it.
        shift: Whether to move each label one place earlier. Leave it off for transformers' models, which
            shift the labels themselves.
    """

    def __init__(self, mask: str | Literal[False] | None = None, shift: bool = False) -> None:
        self._mask = mask if mask is None or mask is False else checks.extension("mask", mask)
        super().__init__("labels", shift=checks.flag("shift", shift))

    def _mask_in(self, data: _native.Data) -> str | None:
        if self._mask is None:
            return _USUAL_MASK if data.has_member(_USUAL_MASK) else None
        return self._mask or None

    def _check_mask(self, data: _native.Data) -> None:
        """Refuses a mask that is missing, that is all zeros, or whose chats the rows would cut apart."""
        if mask := self._mask_in(data):
            if not data.has_member(mask):
                raise ValueError(f"no sample has an array {mask}; leave out mask=, or name another")
            data.check_mask(mask, self._mask is not None)

    def _declare(self, name: str, context: Context, **options: Any) -> dict[str, Declaration]:
        return super()._declare(name, context, mask=self._mask_in(context.data))


class Boundaries(TokenField):
    """Gives the start of each document in the flattened batch, followed by the batch's end, as int32.

    A row's padding counts as a document. The length of the longest document comes in `NAME_longest`.
    """

    def __init__(self) -> None:
        super().__init__("boundaries", joining="offsets_and_longest")


class PackingInput(TokenField):
    """An argument by which transformers keeps the documents of a row apart.

    It follows from the batch's `position_ids`, so after a `transform` or `collate_fn` it is worked out from
    those. With no `joining`, it is the constant False and the core has no part in it.
    """

    def __init__(self, joining: str | None) -> None:
        super().__init__("boundaries", joining=joining)
        self._is_constant = joining is None


def causal_lm(
    mask: str | Literal[False] | None = None, flat: bool = False, *, boundaries: bool = True
) -> dict[str, Field]:
    """Returns the fields for a causal language model, which keep the documents of a row apart.

    With them, `model(**batch)` gives the same loss as the documents would one at a time. They are
    `input_ids`, `labels` and `position_ids`, and the arguments that transformers needs in order to separate
    documents: `use_cache=False`, `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q`, `max_length_k` and
    `seq_idx`.

    Args:
        mask: The loss mask, as for `Labels`. By default a stored `mask.npy` is used.
        flat: Whether to join the batch into one row without padding, as transformers'
            `DataCollatorWithFlattening` does.
        boundaries: `False` gives only the first three fields, for a model that takes no others.
    """
    is_flat = checks.flag("flat", flat)
    fields: dict[str, TokenField] = {
        "input_ids": Tokens(),
        "labels": Labels(mask),
        "position_ids": Positions(),
    }
    if checks.flag("boundaries", boundaries):
        fields["use_cache"] = PackingInput(None)
        fields["seq_idx"] = PackingInput("flat_document_numbers" if is_flat else "document_numbers")
        for side in "qk":
            fields[f"cu_seq_lens_{side}"] = PackingInput("offsets")
            fields[f"max_length_{side}"] = PackingInput("longest")
    for field in fields.values():
        field._is_flat = is_flat
    return dict(fields)
