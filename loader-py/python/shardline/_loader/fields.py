"""Refuses fields that are not well formed, or that would give wrong values for a loader's data."""

from collections.abc import Mapping

from .._blend import Blend
from .._fields import Array, Field, Labels
from .._fields.field import NativeField
from .._fields.tokens import TokenField
from .._fields.vision import PixelValues
from .._rows import Readable

_LABEL_MEMBERS = {"cls", "cls.npy", "row.cls", "row.cls.npy"}


def checked_fields(fields: Mapping[str, Field] | None) -> dict[str, Field] | None:
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        raise TypeError(
            f'fields must be a dict such as {{"label": sl.Int("cls")}}, or "auto", not {fields!r}'
        )
    for name, field in fields.items():
        if not isinstance(name, str) or not isinstance(field, Field):
            raise TypeError(
                f'each field needs a name and a value such as sl.Int("cls"), not {name!r}: {field!r}; to '
                "decode with code of your own, give an instance of a subclass of sl.Field"
            )
        if name.startswith("__") and name.endswith("__"):
            raise ValueError(f"names like {name!r} are reserved; give the field another")
        kind = type(field).__name__
        if not hasattr(field, "_extensions"):
            raise TypeError(f'{kind} has not named its member; in its __init__, call super().__init__("ext")')
        if isinstance(field, NativeField) and hasattr(field, "decode"):
            raise TypeError(
                f"the decode of {kind} would never run; subclass sl.Field itself, or use a transform"
            )
        if not isinstance(field, NativeField) and not hasattr(field, "decode"):
            raise TypeError(f"the field {name!r} cannot decode; give {kind} a method decode(self, data, rng)")
    return dict(fields)


def check_fields_suit(fields: Mapping[str, Field], dataset: Readable) -> None:
    has_token_rows = dataset._data.token_row is not None
    for name, field in fields.items():
        if isinstance(field, TokenField) and not has_token_rows:
            raise TypeError(
                f"the field {name!r} needs rows of tokens; give the Loader sl.Packed(data, length) or "
                'sl.Windows(data, length), or for a document in each row use sl.Array("tokens.npy", pad=0)'
            )
        if has_token_rows and not isinstance(field, TokenField):
            raise TypeError(
                f"the field {name!r} reads whole samples, and these rows are made of several; use sl.Tokens, "
                "Positions, Labels, Boundaries or causal_lm"
            )
        if isinstance(field, Array) and "tokens.npy" in field._extensions and _has_bundles(dataset, fields):
            raise ValueError(
                f"these samples hold several documents each, which the field {name!r} would give as one; use "
                'sl.Packed, or pack them with --separate, or divide them yourself by sl.Array("lengths.npy")'
            )
        if isinstance(field, Labels):
            field._check_mask(dataset._data)
            if dataset._data.vision and not any(isinstance(it, PixelValues) for it in fields.values()):
                raise ValueError(
                    "these rows have images, which the model would not get; use fields=sl.vision_lm()"
                )


def refuse_conflicting_classes(fields: Mapping[str, Field] | None, dataset: Readable) -> None:
    """Refuses to read labels whose numbers mean different classes in different sources."""
    reads_labels = fields is None or any(_LABEL_MEMBERS & set(it._extensions) for it in fields.values())
    sources = (
        dataset.sources.values() if isinstance(dataset, Blend) and dataset._has_own_classes else [dataset]
    )
    conflict = next(filter(None, (source._data.class_conflict for source in sources)), None)
    if conflict and reads_labels:
        raise ValueError(
            f"the sources number their classes differently: {conflict}; pack them with --classes-from, or "
            "if you tell them apart by __source__, use Blend(..., own_classes=True)"
        )


def _has_bundles(dataset: Readable, fields: Mapping[str, Field]) -> bool:
    """Whether samples have the lengths of their documents, and no field reads those."""
    are_read = any("lengths.npy" in field._extensions for field in fields.values())
    return not are_read and dataset._data.has_member("lengths.npy")
