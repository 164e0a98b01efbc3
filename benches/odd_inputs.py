"""Small inputs that would take much time or memory, each with the code that must refuse it."""

import gzip
import io
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

import shardline as sl


class Case(NamedTuple):
    write: Callable[[Path], None]
    code: str
    """It finds what was written at `source`."""
    message: str


def samples(*members: Callable[[], dict[str, Any]]) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        with sl.Writer(folder) as writer:
            for number, make in enumerate(members):
                writer.write({"__key__": number, **make()})

    return write


def silence(seconds: float, rate: int = 16000, kind: str = "flac") -> dict[str, bytes]:
    soundfile.write(file := io.BytesIO(), np.zeros(int(seconds * rate), np.int16), rate, format=kind)
    return {kind: file.getvalue()}


def false_array() -> dict[str, bytes]:
    header = f"{{'descr': '<u2', 'fortran_order': False, 'shape': ({2**40},)}}".ljust(117) + "\n"
    return {"tokens.npy": b"\x93NUMPY\x01\0" + struct.pack("<H", len(header)) + header.encode()}


def line(item: bytes, count: int) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        folder.mkdir()
        (folder / "rows.jsonl").write_bytes(b'{"ids": [' + item * count + b"0]}\n")

    return write


def reading(field: str, batch_size: int = 1, **options: object) -> str:
    return (
        f"next(iter(sl.Loader(source, {batch_size}, fields={{'x': {field}}}, arrays='numpy', **{options})))"
    )


SHORT_CLIPS = [lambda: silence(1)] * 15
PACK = "assert sl._native.command(['shardtool'], ['pack', source, source + '-packed']) == 0, 'pack failed'"
CASES = {
    "an array that claims 2^40 tokens": Case(
        samples(false_array), "sl.Packed(source, 2048)", "claims 1099511627776 tokens"
    ),
    "a WAV that states 1 Hz": Case(
        samples(lambda: silence(16000, 1, "wav")), reading("sl.Audio(rate=16000)"), "a rate of 1 Hz"
    ),
    "an hour among short clips": Case(
        samples(lambda: silence(3600), *SHORT_CLIPS), reading("sl.Audio()", 16, memory="256MB"), "for one row"
    ),
    "ten minutes among short clips": Case(
        samples(lambda: silence(600), *SHORT_CLIPS),
        reading("sl.Audio()", 16, memory="256MB"),
        'padded to the length of sample "0"',
    ),
    "a gzip member of 0.9 GB": Case(
        samples(lambda: {"txt.gz": gzip.compress(bytes(9_000_000)) * 100}),
        reading("sl.Text('txt')"),
        "for one row; raise memory=",
    ),
    "a JSON line of 17 million numbers": Case(line(b"0,", 17_000_000), PACK, "4194304 values"),
    "a JSON line of a million objects": Case(line(b'{"a":1},', 1_000_000), PACK, "4194304 values"),
    "a JSON line of 140 MB": Case(line(b" ", 140_000_000), PACK, "over the limit of 134.2 MB"),
    "a mistyped field that would be skipped": Case(
        samples(*SHORT_CLIPS),
        reading("sl.Bytes('falc')", on_error="skip"),
        'no sample has a member for the field "x", only flac',
    ),
}
