"""Says what to do with another library's dataset that was given as a source."""

import shlex
from typing import Any


def refuse_foreign(source: Any) -> None:
    """Raises for a dataset of another library. It is not iterated over, since that may read all of it."""
    kinds = {(it.__module__.partition(".")[0], it.__name__) for it in type(source).__mro__}
    given = f"the source is a {type(source).__module__.partition('.')[0]}.{type(source).__name__}"
    then = 'and then open it with sl.Loader("train.parquet", ...)'
    if kinds & {("datasets", "DatasetDict"), ("datasets", "IterableDatasetDict")}:
        raise TypeError(f'{given}; save a split with source["train"].to_parquet("train.parquet"), {then}')
    if kinds & {("datasets", "Dataset"), ("datasets", "IterableDataset"), ("pandas", "DataFrame")}:
        on_hub = '; a dataset on the Hub opens as "hf://datasets/OWNER/NAME"' * ("datasets" in given)
        raise TypeError(f'{given}; save it with source.to_parquet("train.parquet"), {then}{on_hub}')
    if ("pyarrow", "Table") in kinds:
        raise TypeError(f'{given}; save it with pyarrow.parquet.write_table(source, "train.parquet"), {then}')
    if ("polars", "DataFrame") in kinds:
        raise TypeError(
            f'{given}; save it with source.write_parquet("train.parquet", compression="snappy"), {then}'
        )
    if ("torchvision", "DatasetFolder") in kinds:
        command = f"shardtool pack {shlex.quote(str(source.root))} shards --labels folder"
        raise TypeError(f'{given}; run `{command}`, and then open "shards"')
    if kinds & {("torch", "Dataset"), ("torch", "DataLoader")}:
        raise TypeError(
            f"{given}, whose samples only Python can make; write them to shards once with sl.Writer"
        )
