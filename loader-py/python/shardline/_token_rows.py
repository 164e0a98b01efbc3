"""Datasets whose rows are made from the documents of another."""

from typing import Any, Literal

from . import _checks as checks
from ._dataset import Dataset, Source, as_readable
from ._rows import Derivation, Rows
from ._vision import VisionConfig


class Documents(Rows):
    """Rows that are single documents, however many `pack` has bundled into one sample.

        documents = sl.Documents("shards/text")
        rows = sl.Packed(documents.subset(scores > 0.5), 2048)

    `Packed` and `Windows` treat a subset of it as if only those documents had been packed. A `Loader` gives
    each document in a row of its own, with its number in `__index__`. The columns are `length`, `__sample__`
    and `__start__`, which is the position of the document's first token in its sample.

    Args:
        data: A `Dataset`, or any source that `Dataset` takes.
        length: The number of tokens in each row of a `Loader`, which cuts longer documents. The default is
            the length of the longest document. It does not affect `Packed`, `Windows` or a saved subset.
        ext: The member that holds the tokens, if the samples have several arrays and none is `tokens.npy`.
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
        """The number of tokens in a row, including padding."""
        return self._length

    @property
    def tokens(self) -> int:
        """The number of the documents' tokens that are in any row. Each is counted once."""
        return self._data.tokens or 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows of {self.length} tokens>"


class Windows(_TokenRows):
    """Rows of tokens that are cut from all documents, joined in their stored order.

    Only the last row is padded. The rows have the columns `length`, which leaves out padding, and
    `documents`.

    Args:
        data: A `Dataset`, a subset of `Documents`, or any source that `Dataset` takes.
        length: The number of tokens in each row.
        ext: The member that holds the tokens, if the samples have several arrays and none is `tokens.npy`.
        overlap: The number of tokens that each row repeats from the end of the row before.
        regroup: A seed that moves the cuts. A saved state resumes only with the same value.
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
    """Rows of tokens that are filled with whole documents, and then padded.

    Documents are placed by best fit, within groups of about 256 rows. A document that fits in a row is never
    cut. The rows have the column `documents` and, unless they have images, `length`, which leaves out
    padding.

    Args:
        data: A `Dataset`, a subset of `Documents`, or any source that `Dataset` takes.
        length: The number of tokens in each row.
        ext: The member that holds the tokens, if the samples have several arrays and none is `tokens.npy`.
        too_long: What to do with a document that is longer than a row: `"split"`, `"truncate"`, `"drop"` or
            `"raise"`. By default it is split. If it has a loss mask or images, you must choose, because a
            split would part an answer from its question.
        regroup: A seed that gives the documents other neighbours. A saved state resumes only with the same
            value.
        multiple_of: Pad each document to a multiple of this many tokens, as context parallelism needs. That
            padding has no labels, and belongs to its document in `Positions` and `Boundaries`.
        vision: The model's `VisionConfig`, if the documents are chats with images. Each image then counts as
            the tokens that the model makes of it, and the rows get even shares of image tokens. Such chats
            cannot be split. Read the rows with `vision_lm()`.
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
