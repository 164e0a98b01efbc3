"""Several datasets as one endless stream."""

from collections.abc import Mapping
from typing import Any

from . import _checks as checks
from ._dataset import Source, as_readable
from ._rows import Derivation, Readable

Amounts = Mapping[str, float]


class Blend(Readable):
    """Mixes named datasets into one endless stream, in which every batch has the same shares of them.

        blend = sl.Blend({"web": web, "code": code}, shares={"web": 0.75, "code": 0.25})

    A run may resume with other shares, or with sources added or removed. Each source then continues where it
    stopped.

    Args:
        sources: A dict from names to datasets or rows. Rows of tokens must have one length and one tokenizer.
        shares: Each source's share of the rows. The shares need not add up to 1.
        repeats: An alternative to `shares`. Each source gets a share in proportion to its size times this
            number. If neither is given, the shares follow the sizes.
        changes: A dict from row numbers to the new shares, or the new repeats, that apply from that row on.
            Rows are counted over all ranks, as in `Loader.samples_seen`.
        own_classes: Whether the sources may number their classes differently. You must then tell the sources
            apart by `__source__`. By default, reading such labels is an error.
    """

    def __init__(
        self,
        sources: Mapping[str, Readable | Source],
        *,
        shares: Amounts | None = None,
        repeats: Amounts | None = None,
        changes: Mapping[int, Amounts] | None = None,
        own_classes: bool = False,
    ) -> None:
        self._has_own_classes = checks.flag("own_classes", own_classes)
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise TypeError('a Blend takes a dict of named datasets, such as {"web": web, "code": code}')
        if shares is not None and repeats is not None:
            raise ValueError("give a Blend shares or repeats, not both")
        if not isinstance(changes, Mapping | None):
            raise TypeError('changes must be a dict such as {90_000: {"web": 0.4, "code": 0.6}}')
        names = list(sources)
        listed_changes = [
            (checks.integer("a change's row", row), _in_order(f"the change at row {row}", amounts, names))
            for row, amounts in (changes or {}).items()
        ]
        parents = [as_readable(it) for it in sources.values()]
        arguments = {
            "names": names,
            "shares": None if shares is None else _in_order("shares", shares, names),
            "repeats": None if repeats is None else _in_order("repeats", repeats, names),
            "changes": sorted(listed_changes),
        }
        self._begin(Derivation("blend", parents, arguments))

    @property
    def sources(self) -> dict[str, Any]:
        """The datasets by name, in the order in which `__source__` numbers them."""
        assert isinstance(self._recipe, Derivation)
        return dict(zip(self._recipe.arguments["names"], self._recipe.parents, strict=True))

    def __len__(self) -> int:
        """Returns the rows of all sources, each counted as often as it is repeated."""
        return self._data.count or 0

    def __repr__(self) -> str:
        return f"<Blend of {', '.join(map(repr, self.sources))}>"


def _in_order(what: str, amounts: Amounts, names: list[str]) -> list[float]:
    if not isinstance(amounts, Mapping):
        raise TypeError(f"{what} must be a dict with a number for each of {names}, not {amounts!r}")
    if unknown := [name for name in amounts if name not in names]:
        raise ValueError(f"{what} names {unknown[0]!r}, but the sources are {names}")
    if lacking := [name for name in names if name not in amounts]:
        raise ValueError(f"{what} has no number for {lacking[0]!r}; to leave that source out, give it 0")
    return [checks.real(f"{name!r} in {what}", amounts[name]) for name in names]
