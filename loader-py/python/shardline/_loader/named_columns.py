"""Lets a field name a column of the rows that a dataset was made from, in place of a member."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from .._fields import Array, Boxes, Field, Float, Images, Int, Json, Points, Text

Layout = Mapping[str, Any]
"""What one manifest says: its `members` with their counts, its source `columns`, and more."""
_Place = tuple[tuple[str, ...], str | None]
"""The extensions that a value's member may have, and the value's path in that member."""

_OWN_MEMBERS = ("image", "audio", "video", "bytes", "array")


def with_columns_found(fields: Mapping[str, Field], layouts: Sequence[Layout]) -> dict[str, Field]:
    """Returns the fields, with a copy that names the members in place of each one that names a column."""
    if not any(layout["columns"] for layout in layouts):
        return dict(fields)
    return {name: _found(name, field, layouts) for name, field in fields.items()}


def _found(name: str, field: Field, layouts: Sequence[Layout]) -> Field:
    # Images finds the items of a list by their names.
    if isinstance(field, Images):
        return field
    places = [_place_in_all(name, field, wanted, layouts) for wanted in field._extensions]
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


def _place_in_all(name: str, field: Field, wanted: str, layouts: Sequence[Layout]) -> _Place:
    """Returns one place that means the same in every source. A member of that name comes before a column."""
    sources = [layout for layout in layouts if not layout["is_layer"]]
    places = [_place(name, field, wanted, layout) for layout in sources]
    is_in_layer = any(wanted in layout["members"] for layout in layouts if layout["is_layer"])
    if is_in_layer or not any(places):
        return (wanted,), None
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


def _place(name: str, field: Field, wanted: str, layout: Layout) -> _Place | None:
    columns = [column for column in layout["columns"] if column["name"].lower() == wanted]
    if wanted in layout["members"] and not any(wanted in it.get("members", ()) for it in columns):
        return (wanted,), None
    if not columns:
        return None
    if len(columns) > 1:
        raise ValueError(
            f"the field {name!r} names {wanted!r}, and several columns differ from that only in case"
        )
    (column,) = columns
    members, kind = tuple(column.get("members", ())), column["kind"]
    # Labels have a member with their numbers, and the JSON keeps them as they were written.
    takes_numbers = isinstance(field, Int if kind == "label" else Array)
    if kind in _OWN_MEMBERS or (members and takes_numbers) or wanted in members:
        return members, None
    if isinstance(field, Int | Float | Text | Json | Boxes | Points):
        return ("json",), column["name"]
    advice = f", or pack the source with --array {column['name']}" if isinstance(field, Array) else ""
    raise ValueError(
        f"the field {name!r} names the column {column['name']!r}, which holds no bytes; read it with sl.Int, "
        f"Float, Text or Json{advice}"
    )
