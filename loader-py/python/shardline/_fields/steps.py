"""What the fields of clips and steps share: their offsets, and the columns that say where a row is."""

from collections.abc import Iterable
from typing import Any

from .. import _checks as checks
from .declaration import Context, Declaration, Output

_MAX_OFFSETS = 1 << 16


def checked_offsets(offsets: Any) -> list[int] | None:
    if offsets is None:
        return None
    if not isinstance(offsets, Iterable) or isinstance(offsets, str):
        raise TypeError(f"offsets must be a list of steps, such as [-1, 0] or range(16), not {offsets!r}")
    listed = list(offsets)
    if not 0 < len(listed) <= _MAX_OFFSETS:
        raise ValueError(f"offsets must have from 1 to {_MAX_OFFSETS} steps, not {len(listed)}")
    if any(isinstance(it, float) for it in listed):
        raise TypeError("offsets count whole steps, not seconds; for a time t, write round(t * fps)")
    return [checks.integer("an offset", it, -(2**31), 2**31) for it in listed]


def offsets_in(context: Context, name: str, given: list[int] | None) -> list[int]:
    """Returns the steps that a field takes, counted from its row's. There are none unless rows are steps."""
    if context.data.part == "step":
        return given or [0]
    if given:
        raise ValueError(
            f"the field {name!r} has offsets, which count steps; give the Loader sl.Timesteps(data)"
        )
    return []


def padding_marks(name: str, offsets: list[int] | None) -> dict[str, Declaration]:
    return {f"{name}_is_pad": Declaration({"position": {"is_pad": offsets}})} if offsets else {}


def positions(context: Context) -> dict[str, Declaration]:
    """Returns the columns that give each row's sample and its place there, if rows are parts of samples."""
    if context.data.part is None:
        return {}
    start = "step" if context.data.part == "step" else "time"
    codecs = {"__sample__": "sample", "__start__": start}
    return {name: Declaration({"position": it}, Output("numbers")) for name, it in codecs.items()}
