"""Pads the sounds of a batch's samples to one length, after a transform has seen each at its own."""

from typing import Any

from .._fields import Audio
from .._fields.declaration import Context
from .._fields.field import padded

Lengths = dict[str, int]
"""The length that each `Audio` field of one sample had before the transform."""


def _last_axis(value: Any) -> int | None:
    shape: Any = getattr(value, "shape", ())
    return int(shape[-1]) if len(shape) else None


class SoundPadder:
    def __init__(self, context: Context) -> None:
        sounds = {name: it for name, it in context.fields.items() if isinstance(it, Audio) and it._is_padded}
        self._fixed_lengths = {name: it._fixed_length(context) or 0 for name, it in sounds.items()}
        """For each `Audio` field, the length that all its rows have in any batch, or else 0."""

    def trim(self, sample: dict[str, Any]) -> Lengths:
        """Cuts the padding off a sample's sounds, and returns their lengths."""
        lengths = {name: sample[f"{name}_length"] for name in self._fixed_lengths}
        sample.update({name: sample[name][..., :length] for name, length in lengths.items()})
        return lengths

    def pad(self, rows: list[Any], lengths: list[Lengths], name: str | None = None) -> list[Any]:
        """Returns the transformed samples with their sounds padded.

        A sound is known by its field's name or, under another name or in a tuple, by having kept its length.
        """
        first = rows[0]
        if not self._fixed_lengths or any(type(row) is not type(first) for row in rows):
            return rows
        if type(first) is dict:
            return self._pad_dicts(rows, lengths)
        if isinstance(first, tuple | list) and all(len(row) == len(first) for row in rows):
            parts = [self.pad(list(part), lengths) for part in zip(*rows, strict=True)]
            make = getattr(type(first), "_make", type(first))
            return [make(row) for row in zip(*parts, strict=True)] if parts else rows
        found = [_last_axis(row) for row in rows]
        kept = [field for field in self._fixed_lengths if found == [own[field] for own in lengths]]
        field = name if name in self._fixed_lengths else next(iter(kept), None)
        if field is None or None in found:
            return rows
        longest = max(it or 0 for it in found)
        # A transform that gives all rows one length of its own, as of a spectrogram, has done the padding.
        is_done = len(set(found)) == 1 and field not in kept
        length = longest if is_done else max(longest, self._fixed_lengths[field])
        return [padded(row.swapaxes(0, -1), length, 0).swapaxes(0, -1) for row in rows]

    def _pad_dicts(self, rows: list[dict[str, Any]], lengths: list[Lengths]) -> list[Any]:
        rows = [dict(row) for row in rows]
        for row, own in zip(rows, lengths, strict=True):
            for name, before in own.items():
                told, after = row.get(f"{name}_length"), _last_axis(row.get(name))
                # A sound that was only filled up with zeros keeps its length.
                if after is None or not isinstance(told, int) or told != before:
                    continue
                if after < before or row[name][..., before:].any():
                    row[f"{name}_length"] = after
        for name in [name for name in rows[0] if all(name in row for row in rows)]:
            for row, value in zip(rows, self.pad([row[name] for row in rows], lengths, name), strict=True):
                row[name] = value
        return rows
