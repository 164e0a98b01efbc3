"""Documents whose every token is another number, and naive models of how they become rows."""

import itertools
import logging
import random

import numpy as np

import shardline as sl

IGNORED = -100


def documents(lengths, first=1):
    """No token is 0, which pads."""
    ends = np.cumsum([first, *lengths])
    return [np.arange(start, end, dtype=np.int32) for start, end in itertools.pairwise(ends)]


def random_lengths(seed, count, median):
    rng = np.random.default_rng(seed)
    return np.maximum(1, rng.lognormal(np.log(median), 1.0, count)).astype(int).tolist()


def mask_of(tokens):
    return (tokens % 3 > 0).astype(np.uint8)


def write_documents(folder, docs, bundle=lambda: 1, **options):
    """`bundle` says how many documents the next sample has."""
    logging.disable(logging.WARNING)
    try:
        with sl.Writer(folder, **options) as writer:
            start = 0
            while start < len(docs):
                some = docs[start : start + bundle()]
                tokens = np.concatenate(some)
                sample = {"__key__": f"{start:07d}", "tokens.npy": tokens, "mask.npy": mask_of(tokens)}
                if len(some) > 1:
                    sample["lengths.npy"] = np.array([len(it) for it in some], np.uint32)
                writer.write(sample)
                start += len(some)
    finally:
        logging.disable(logging.NOTSET)
    return folder


def write_unevenly(folder, docs, seed, most, **options):
    rng = random.Random(seed)
    return write_documents(folder, docs, lambda: rng.choice([1, 2, rng.randint(1, most)]), **options)


def naive_windows(docs, length, overlap=0):
    """Each row is a list of segments."""
    tokens = np.concatenate(docs)
    owners = np.repeat(np.arange(len(docs)), [len(it) for it in docs])
    rows = []
    for start in range(0, max(1, len(tokens) - overlap), length - overlap):
        cuts = np.flatnonzero(np.diff(owners[start : start + length])) + 1
        rows.append([it.tolist() for it in np.split(tokens[start : start + length], cuts)])
    return rows


def naive_packed(docs, length, too_long="split"):
    """The rows of each group, in no order."""
    groups, offset = {}, 0
    for doc in docs:
        kept = {"split": doc, "truncate": doc[:length], "drop": doc if len(doc) <= length else doc[:0]}[
            too_long
        ]
        for start in range(0, len(kept), length):
            group = groups.setdefault((offset + start) // (256 * length), [])
            group.append(kept[start : start + length].tolist())
        offset += len(doc)
    return [best_fit(groups[number], length) for number in sorted(groups)]


def best_fit(pieces, length):
    rows, rooms = [], []
    for piece in sorted(pieces, key=len, reverse=True):
        fitting = [(room, row) for row, room in enumerate(rooms) if room >= len(piece)]
        _, row = min(fitting, default=(0, len(rows)))
        if row == len(rows):
            rows.append([])
            rooms.append(length)
        rows[row].append(piece)
        rooms[row] -= len(piece)
    return [sorted(row) for row in rows]


def naive_fields(row, length):
    padding = length - sum(map(len, row))
    labels = [[IGNORED] + [it if it % 3 else IGNORED for it in piece[1:]] for piece in row]
    return {
        "tokens": sum(row, []) + [0] * padding,
        "mask": [int(it % 3 > 0) for it in sum(row, [])] + [7] * padding,
        "positions": [at for size in [*map(len, row), padding] for at in range(size)],
        "labels": sum(labels, []) + [IGNORED] * padding,
        "shifted": sum(([*piece[1:], IGNORED] for piece in labels), []) + [IGNORED] * padding,
    }


FIELDS = {
    "tokens": sl.Tokens(),
    "mask": sl.Tokens("mask.npy", "int8", pad=7),
    "positions": sl.Positions(),
    "labels": sl.Labels("mask.npy"),
    "shifted": sl.Labels("mask.npy", shift=True),
}


def segments(tokens, positions):
    """A row's documents, without its padding."""
    pieces = np.split(np.asarray(tokens), np.flatnonzero(np.asarray(positions) == 0)[1:])
    return [piece.tolist() for piece in pieces if piece.any()]


def real_tokens(batches):
    tokens = np.concatenate([batch["tokens"][~batch["__pad__"]].ravel() for batch in batches] or [[]])
    return tokens[tokens > 0]
