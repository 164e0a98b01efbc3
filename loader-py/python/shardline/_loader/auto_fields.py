"""Chooses the fields for `fields="auto"`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _fields, _native
from .._dataset import Dataset
from .._log import log
from .._rows import Readable
from .named_columns import OWN_MEMBERS, Layout, columns_named

_FIELDS = {
    "image": "Image",
    "audio": "Audio",
    "video": "Video",
    "bytes": "Bytes",
    "array": "Array",
    "label": "Int",
    "int": "Int",
    "float": "Float",
    "double": "Float",
    "text": "Text",
    "json": "Json",
}
_KINDS_BY_ENDING = {"cls": "int", "txt": "text", "text": "text", "json": "json"}
_MEDIA = ("image", "audio", "video")
_MASK_WORDS = {"mask", "label", "labels", "annotation", "seg", "segmentation"}
"""An image with one of these words in its name holds class numbers, and not colours."""
_LIST_ITEM = re.compile(r"(.+)_\d+")
_VIDEO_FRAMES = 8


class _Call(NamedTuple):
    """A field, in a form that can be both made and shown."""

    kind: str
    member: str
    options: dict[str, Any]

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"sl.{self.kind}({self.member!r}{options})"


def _call(name: str, kind: str, member: str, is_optional: bool, **options: Any) -> _Call:
    field = _FIELDS[kind]
    if kind == "image" and _MASK_WORDS & set(re.split("[._]", name.lower())):
        field = "Mask"
    if kind == "double":
        options["dtype"] = "float64"
    if is_optional:
        # The rows of these fields form one array, which has no place for a value that is missing.
        field = {"Int": "Json", "Array": "Bytes", "Audio": "Bytes", "Video": "Bytes"}.get(field, field)
        options["default"] = None
    elif member in ("tokens.npy", "mask.npy", "cls.npy"):
        options["pad"] = -1 if member == "cls.npy" else 0
    elif field == "Video":
        options["frames"] = _VIDEO_FRAMES
    return _Call(field, member, options)


def _of_column(column: dict[str, Any], layout: Layout) -> _Call:
    """Names the column, or its place if the name would mean something else."""
    name, kind, is_optional = column["name"], column["kind"], column["is_optional"]
    if (
        columns_named(name.lower(), layout) == [column]
        and name == name.strip().lstrip(".")
        and ";" not in name
    ):
        return _call(name, kind, name, is_optional)
    if kind in (*OWN_MEMBERS, "label"):
        return _call(name, kind, ";".join(column["members"]), is_optional)
    return _call(name, kind, "json", is_optional, path=name)


def _of_columns(layout: Layout) -> dict[str, _Call]:
    columns = layout["columns"]
    images = {it["name"] for it in columns if it["kind"] == "image"}
    lists = {name.removesuffix("_0") for name in images if name.endswith("_0")} - images
    media = {it["name"] for it in columns if it["kind"] in _MEDIA}
    calls: dict[str, _Call] = {}
    for column in columns:
        name, item = column["name"], _LIST_ITEM.fullmatch(column["name"])
        whole = item[1] if item and item[1] in lists else name
        if whole in lists:
            calls[whole] = _Call("Images", whole, {})
        elif not (name.endswith("_path") and name.removesuffix("_path") in media):
            calls[name] = _of_column(column, layout)
    return calls


def _kind_of(member: str) -> str:
    plain = member.removesuffix(".gz")
    return _KINDS_BY_ENDING.get(plain.rpartition(".")[2]) or _native.medium_of(plain) or "bytes"


def _of_members(counts: Counter[str], samples: int) -> dict[str, _Call]:
    groups = defaultdict(list)
    for member in counts:
        kind = _kind_of(member)
        groups[member.rpartition(".")[0] if kind in _MEDIA else member, kind].append(member)
    calls = {}
    for (prefix, kind), members in groups.items():
        # Formats that no sample needs to have together, such as `jpg` and `png`, are one field.
        total = sum(counts[member] for member in members)
        if len(members) > 1 and total == samples:
            calls[prefix or kind] = _call(prefix, kind, ";".join(members), False)
        else:
            calls |= {it: _call(it, kind, it, counts[it] < samples) for it in members}
    return calls


def _calls(data: Readable, layouts: Sequence[Layout]) -> dict[str, _Call]:
    sources = [layout for layout in layouts if not layout["is_layer"]]
    counts = sum((Counter(layout["members"]) for layout in sources), Counter[str]())
    samples = sum(layout["samples"] for layout in sources)
    if "lengths.npy" in counts:
        raise ValueError(
            "these samples hold several documents each; give the Loader sl.Packed or sl.Windows of them"
        )
    if not counts and isinstance(data, Dataset):
        # A stream has no index that lists its members.
        counts, samples = Counter(name for name in next(iter(data)) if name != "__key__"), 1
    has_columns = (
        sources and sources[0]["columns"] and all(it["columns"] == sources[0]["columns"] for it in sources)
    )
    calls = _of_columns(sources[0]) if has_columns else _of_members(counts, samples)
    added = Counter[str]()
    taken = (
        {it for column in sources[0]["columns"] for it in column.get("members", ())}
        if has_columns
        else counts
    )
    for layer in (layout for layout in layouts if layout["is_layer"]):
        added |= Counter({it: count for it, count in layer["members"].items() if it not in taken})
    return calls | _of_members(added, samples)


def _for_part(calls: dict[str, _Call], part: str | None) -> dict[str, _Call]:
    """Adapts the fields of whole samples to rows that are clips or steps."""
    if part == "step":
        return {
            name: _Call(it.kind, it.member, {}) if it.kind == "Video" else it for name, it in calls.items()
        }
    if part == "clip":
        # As bytes, a recording that only some samples have would be the whole recording.
        for name, it in calls.items():
            medium = _native.medium_of(it.member.partition(";")[0])
            if it.kind == "Bytes" and medium in ("audio", "video"):
                frames = {"frames": _VIDEO_FRAMES} if medium == "video" else {}
                calls[name] = _Call(_FIELDS[medium], it.member, {**frames, "default": 0})
    if part == "clip" and "segments.jsonl" in calls:
        del calls["segments.jsonl"]
        # A segment has these two of its own. A clip on a grid has them only if its recording does.
        return calls | {name: _call(name, _kind_of(name), name, True) for name in ("txt", "json")}
    return calls


def auto_fields(data: Readable) -> dict[str, _fields.Field]:
    """Returns the natural field for each column or member, and logs them as code."""
    if data._data.token_row:
        chosen = _fields.vision_lm if data._data.vision else _fields.causal_lm
        log.warning('fields="auto" has chosen fields=sl.%s()', chosen.__name__)
        return chosen()
    calls = _for_part(_calls(data, data._data.layouts()), data._data.part)
    # Names such as pandas' `__index_level_0__` are reserved in a batch.
    calls = {name: it for name, it in calls.items() if not (name.startswith("__") and name.endswith("__"))}
    log.warning('fields="auto" has chosen fields=%r', calls)
    return {name: getattr(_fields, it.kind)(it.member, **it.options) for name, it in calls.items()}
