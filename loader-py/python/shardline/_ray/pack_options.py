"""The flags of `shardtool pack`, as keywords."""

from collections.abc import Mapping
from typing import Any

from .. import _checks as checks
from .. import _native

FORMATS = ("files", "tar", "zip", "parquet", "tfrecord", "mds", "jsonl", "megatron", "tokens")
KEY_RULES = ("auto", "first-dot", "last-dot", "whole")
CONFLICTS = (("no_shuffle", "seed"), ("numbered_classes", "classes_from"))


class Keywords:
    """Hands out each keyword once. `None` and `False` are the same as leaving one out."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.left = {
            name.replace("-", "_"): value
            for name, value in given.items()
            if value is not None and value is not False
        }

    def switch(self, name: str) -> bool:
        return checks.flag(name, self.left.pop(name, False))

    def texts(self, name: str) -> list[str]:
        value = self.left.pop(name, [])
        return [str(each) for each in value] if isinstance(value, list | tuple) else [str(value)]

    def text(self, name: str) -> str | None:
        values = self.texts(name)
        if len(values) > 1:
            raise ValueError(f"{name} takes one value, not {values!r}")
        return values[0] if values else None

    def storage_options(self) -> list[tuple[str, str]]:
        pairs = [text.partition("=") for text in self.texts("storage_option")]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("write each storage_option as KEY=VALUE")
        return [(key, value) for key, _, value in pairs]


def pack_options(keywords: Keywords) -> "_native.PackOptions":
    for one, other in CONFLICTS:
        if one in keywords.left and other in keywords.left:
            raise ValueError(f"give {one} or {other}, not both")
    seed = checks.integer("seed", int(keywords.text("seed") or 0), 0, 2**64 - 1)
    buffer = keywords.text("shuffle_buffer")
    options: _native.PackOptions = {
        "shard_size": checks.size("shard_size", keywords.text("shard_size") or "256MB"),
        "seed": None if keywords.switch("no_shuffle") else seed,
        "shuffle_buffer": None if buffer is None else checks.size("shuffle_buffer", buffer),
        "format": checks.choice("format", keywords.text("format"), None, *FORMATS),
        "keys": checks.choice("keys", keywords.text("keys") or "auto", *KEY_RULES),
        "split": keywords.text("split"),
        "join": keywords.switch("join"),
        "include": keywords.texts("include"),
        "exclude": keywords.texts("exclude"),
        "require": [extension for text in keywords.texts("require") for extension in text.split(",")],
        "skip_bad": keywords.switch("skip_bad"),
        "dry_run": keywords.switch("dry_run"),
        "overwrite": keywords.switch("overwrite"),
        "sync": not keywords.switch("no_sync"),
        "labels": keywords.text("labels"),
        "file_column": keywords.text("file_column"),
        "label_column": keywords.text("label_column"),
        "text_column": keywords.text("text_column"),
        "label_separator": keywords.text("label_separator"),
        "delimiter": keywords.text("delimiter"),
        "no_header": keywords.switch("no_header"),
        "encoding": keywords.text("encoding"),
        "classes_from": keywords.text("classes_from"),
        "numbered_classes": keywords.switch("numbered_classes"),
        "literal_labels": keywords.switch("literal_labels"),
        "arrays": keywords.texts("array"),
        "columns": keywords.texts("column") + keywords.texts("columns"),
        "tokenizer": keywords.text("tokenizer"),
        "tokens_column": keywords.text("tokens_column"),
        "mask_column": keywords.text("mask_column"),
        "special_tokens": keywords.text("special_tokens"),
        "end_token": keywords.text("end_token"),
        "dtype": keywords.text("dtype"),
        "separate": keywords.switch("separate"),
    }
    # The result is always what this flag prints.
    keywords.switch("json")
    for name in keywords.left:
        if name in ("part", "finish"):
            raise ValueError(f"{name} is for clusters without Ray, which shares out the work itself")
        raise ValueError(f"there is no {name}=, since `shardtool pack` has no `--{name.replace('_', '-')}`")
    return options
