"""Datasets whose rows are made from the documents of another."""

from typing import Any, Literal

from . import _checks as checks
from ._dataset import Dataset, Source, as_readable
from ._rows import Derivation, Rows
from ._vision import VisionConfig


class Documents(Rows):
    """One row for each document, however many `pack` has bundled in a sample.

        documents = sl.Documents("shards/text")
        rows = sl.Packed(documents.subset(scores > 0.5), 2048)

    `Packed` and `Windows` make their rows from a subset of it as if only those documents had been packed. A
    Loader gives each document in a row of its own, with its number in `__index__`. It has the columns
    `length`, `__sample__` and `__start__`, which is its first token in that sample.

    Args:
        data: A `Dataset`, or what `Dataset` takes.
        length: The tokens in a row of a Loader, which cuts longer documents. By default no document is cut,
            and rows are as long as the longest one. It does not affect `Packed`, `Windows` or a saved subset.
        ext: The tokens, if the samples have several arrays.
    """

    def __init__(self, data: Dataset | Source, length: int | None = None, *, ext: str | None = None) -> None:
        arguments = {
            "extension": None if ext is None else checks.extension("ext", ext),
            "length": checks.optional_integer("length", length, 1),
        }
        self._begin(Derivation("documents", [as_readable(data)], arguments))


class _TokenRows(Rows):
    def _cut(
        self,
        data: Rows | Source,
        length: int,
        ext: str | None,
        method: Any,
        regroup: int,
        vision: VisionConfig | None = None,
        **more: int,
    ) -> None:
        options = {
            "extension": None if ext is None else checks.extension("ext", ext),
            "length": checks.integer("length", length, 1),
            "method": method,
            "regroup": checks.integer("regroup", regroup),
            **more,
        }
        self._length: int = options["length"]
        arguments = {"options": options, **({"vision": vision._for_core()} if vision else {})}
        self._begin(Derivation("vision_rows" if vision else "token_rows", [as_readable(data)], arguments))

    @property
    def length(self) -> int:
        """The tokens that a row holds."""
        return self._length

    @property
    def tokens(self) -> int:
        """The tokens of its documents that are in a row, each counted once."""
        return self._data.tokens or 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows of {self.length} tokens>"


class Windows(_TokenRows):
    """All documents joined in storage order, and cut into rows of `length` tokens. The last row is padded.

    Each row begins with the last `overlap` tokens of the one before. `ext` names the tokens, if the samples
    have several arrays. A `regroup` other than 0 moves the cuts.
    """

    def __init__(
        self,
        data: Rows | Source,
        length: int,
        *,
        ext: str | None = None,
        overlap: int = 0,
        regroup: int = 0,
    ) -> None:
        self._cut(data, length, ext, {"windows": {"overlap": checks.integer("overlap", overlap)}}, regroup)


class Packed(_TokenRows):
    """Rows of `length` tokens that are filled with whole documents, and then padded.

    `too_long` says what becomes of a document that no row can hold. By default it is split, but labels with a
    mask refuse that, since an answer would be cut off from its question. `ext` names the tokens, if the
    samples have several arrays. A `regroup` other than 0 gives the documents other neighbours.

    `multiple_of` pads each document to a multiple of so many tokens, as context parallelism needs. That
    padding belongs to its document in `Positions` and `Boundaries`, and has no labels.

    With `vision`, the documents are chats with images, and each image counts as the tokens that the model
    makes of it. The rows then get even shares of image tokens. A chat is never split, so one that is too long
    is an error unless `too_long` is `"drop"` or `"truncate"`. Read such rows with `vision_lm()`.
    """

    def __init__(
        self,
        data: Rows | Source,
        length: int,
        *,
        ext: str | None = None,
        too_long: Literal["split", "truncate", "drop", "raise"] | None = None,
        regroup: int = 0,
        multiple_of: int = 1,
        vision: VisionConfig | None = None,
    ) -> None:
        if not isinstance(vision, VisionConfig | None):
            raise TypeError(
                f"vision must be sl.VisionConfig.from_pretrained(MODEL), not {type(vision).__name__}"
            )
        checks.choice("too_long", too_long, None, "split", "truncate", "drop", "raise")
        method = {"packed": {"too_long": too_long or "split"}}
        more = {
            "is_too_long_chosen": too_long is not None,
            "multiple_of": checks.integer("multiple_of", multiple_of, 1),
        }
        self._cut(data, length, ext, method, regroup, vision, **more)
