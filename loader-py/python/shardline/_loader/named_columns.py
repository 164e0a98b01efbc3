"""Lets a field name a column of the rows that a dataset was made from, in place of a member."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _native
from .._fields import Array, Boxes, Field, Float, Image, Images, Int, Json, Points, Text
from .._fields.field import REQUIRED
from .._log import log

Layout = Mapping[str, Any]
"""What one manifest says: its `members` with their counts, its source `columns`, and more."""
_Place = tuple[tuple[str, ...], str | None]
"""The extensions that a value's member may have, and the value's path in that member."""

OWN_MEMBERS = ("image", "audio", "video", "bytes", "array")
"""The kinds of column that are not in the member `json`."""


def with_columns_found(fields: Mapping[str, Field], data: _native.Data) -> dict[str, Field]:
    """Returns the fields, with a copy that names the members in place of each one that names a column."""
    layouts = data.layouts()
    if any(layout["columns"] for layout in layouts):
        fields = {name: _found(name, field, layouts) for name, field in fields.items()}
    return {name: _of_step(field) if data.part == "step" else field for name, field in fields.items()}


def _of_step(field: Field) -> Field:
    """A number that differs from step to step is stored as an array."""
    if not isinstance(field, Int | Float) or not all(it.endswith("npy") for it in field._extensions):
        return field
    dtype = field._dtype if isinstance(field, Float) else "int64"
    default = field._default
    return Array(field._extensions, dtype=dtype, default=math.nan if default is None else default)


def _found(name: str, field: Field, layouts: Sequence[Layout]) -> Field:
    # Images finds the items of a list by their names.
    if isinstance(field, Images) or not field._extensions:
        return field
    known = [_place_in_all(name, field, wanted, layouts) for wanted in field._extensions]
    if not any(known):
        _refuse_unknown(name, field, layouts)
    places = [it or ((wanted,), None) for it, wanted in zip(known, field._extensions, strict=True)]
    if places == [((wanted,), None) for wanted in field._extensions]:
        return field
    if len({path for _, path in places}) > 1:
        raise ValueError(
            f"the field {name!r} has choices that are not all bytes; give each a field of its own"
        )
    found: Any = copy.copy(field)
    found._extensions = list(dict.fromkeys(member for members, _ in places for member in members))
    if (column := places[0][1]) is not None:
        found._enter(column)
    return found  # type: ignore[no-any-return]


def _refuse_unknown(name: str, field: Field, layouts: Sequence[Layout]) -> None:
    """Refuses a name that is neither a column nor a member, unless it may be a member that is not listed."""
    may_be_member = any("." in it for it in field._extensions) or not all(it["members"] for it in layouts)
    if field._default is not REQUIRED and all(it["members"] for it in layouts):
        log.warning(
            "no source has %r, so the field %r gives its default in every row", field._extensions[0], name
        )
    elif field._default is REQUIRED and not may_be_member:
        columns = dict.fromkeys(column["name"] for layout in layouts for column in layout["columns"])
        raise ValueError(
            f"the field {name!r} names {field._extensions[0]!r}, which is no column or member; "
            f"the columns are {', '.join(map(repr, [*columns][:50]))}"
        )


def _place_in_all(name: str, field: Field, wanted: str, layouts: Sequence[Layout]) -> _Place | None:
    """Returns one place that means the same in every source. A member of that name comes before a column."""
    sources = [layout for layout in layouts if not layout["is_layer"]]
    replaced = {member for layout in layouts if layout["is_layer"] for member in layout["members"]}
    if wanted in replaced:
        return (wanted,), None
    places = [_place(name, field, wanted, layout, replaced) for layout in sources]
    if not any(places):
        return None
    members = tuple(dict.fromkeys(member for place in places if place for member in place[0]))
    paths = {place[1] for place in places if place}
    for layout, place in zip(sources, places, strict=True):
        # A source that lacks the column also lacks its path in the JSON.
        others = (set(members) & layout["members"].keys()) - set(place[0] if place else ())
        if len(paths) > 1 or (others and paths == {None}):
            raise ValueError(
                f"the field {name!r} names {wanted!r}, which the sources do not all store alike; name the "
                f"member itself, such as {members[0]!r}"
            )
    return members, paths.pop()


def columns_named(wanted: str, layout: Layout) -> list[dict[str, Any]]:
    """Returns the columns that a name in lower case can mean. There are none if it is another member's."""
    columns = [column for column in layout["columns"] if column["name"].lower() == wanted]
    is_other_member = wanted in layout["members"] and not any(
        wanted in it.get("members", ()) for it in columns
    )
    return [] if is_other_member else columns


def _column_called_json(name: str, field: Field, wanted: str, layout: Layout) -> list[dict[str, Any]]:
    """Returns any column that is called `json`, if the field means that and not the member with the row."""
    found = [
        it for it in layout["columns"] if it["name"] == wanted == "json" and it["kind"] not in OWN_MEMBERS
    ]
    if not found or not isinstance(field, Int | Float | Text | Json | Boxes | Points):
        return []
    first = (field._path or "").partition(".")[0]
    # A column whose name means another member or several columns can be reached only by its path.
    if not first or len(columns_named(first.lower(), layout)) == 1:
        raise ValueError(
            f'in the field {name!r}, "json" may be the column of that name, or the member with the whole '
            'row; for the column, begin the path with "json", and name any other column in place of "json"'
        )
    return [] if any(it["name"] == first for it in layout["columns"]) else found


def _place(name: str, field: Field, wanted: str, layout: Layout, replaced: set[str]) -> _Place | None:
    columns = columns_named(wanted, layout) or _column_called_json(name, field, wanted, layout)
    if not columns:
        return ((wanted,), None) if wanted in layout["members"] else None
    if len(columns) > 1:
        raise ValueError(
            f"the field {name!r} names {wanted!r}, and several columns differ from that only in case; name "
            'the member, or "json" with a path'
        )
    (column,) = columns
    members, kind = tuple(column.get("members", ())), column["kind"]
    if kind == "video" and isinstance(field, Image | Array):
        raise ValueError(f"the field {name!r} names the video {column['name']!r}; read it with sl.Video")
    # The JSON keeps a label or a text as it was written. Its member has its number, or a layer's new value.
    if members == ("txt",):
        takes_member = isinstance(field, Text) and "txt" in replaced
    elif any(it.endswith(".jsonl") for it in members):
        takes_member = True
    else:
        takes_member = bool(members) and isinstance(field, Int if kind == "label" else Array)
    if kind in OWN_MEMBERS or takes_member or wanted in members:
        return members, None
    if isinstance(field, Int | Float | Text | Json | Boxes | Points):
        return ("json",), column["name"]
    advice = f", or pack the source with --array {column['name']}" if isinstance(field, Array) else ""
    raise ValueError(
        f"the field {name!r} names the column {column['name']!r}, which holds no bytes; read it with sl.Int, "
        f"Float, Text or Json{advice}"
    )
