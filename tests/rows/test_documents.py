"""Choosing the documents of bundles, and padding them for context parallelism."""

import itertools
import pickle

import numpy as np
import pytest

import shardline as sl
from helpers import load, write_samples

RNG = np.random.default_rng(0)
DOCUMENTS = [100 * number + np.arange(RNG.integers(1, 40), dtype="u4") for number in range(1, 401)]
FIELDS = {
    "x": sl.Tokens(pad=-1),
    "labels": sl.Labels(shift=True),
    "at": sl.Positions(),
    "ends": sl.Boundaries(),
}


def write(folder, documents, bundle):
    groups = [documents[start : start + bundle] for start in range(0, len(documents), bundle)]
    lengths = lambda group: {"lengths.npy": np.array([*map(len, group)], "u4")} if bundle > 1 else {}
    with sl.Writer(folder, shard_size="30KB") as writer:
        for number, group in enumerate(groups):
            tokens = np.concatenate(group)
            writer.write(
                {"__key__": number, "tokens.npy": tokens, "weight.npy": 2 * tokens, **lengths(group)}
            )
    return folder


@pytest.mark.parametrize("bundle", [1, 23])
def test_a_subset_of_documents_gives_the_rows_of_packing_only_those(bundle, tmp_path):
    documents = sl.Documents(write(tmp_path / "all", DOCUMENTS, bundle), 30)
    assert documents.column("length").tolist() == [len(it) for it in DOCUMENTS]
    assert documents.column("__sample__").tolist() == [n // bundle for n in range(400)]
    scored = load(documents, 400, fields={"x": sl.Tokens(pad=-1)}).peek()["x"]
    assert [it[it >= 0].tolist() for it in scored] == [it[:30].tolist() for it in DOCUMENTS]

    first = np.flatnonzero((RNG.random(400) < 0.7) & (np.arange(400) // 50 != 3))
    documents.subset(first).subset(range(5, len(first))).save(tmp_path / "kept")
    uncut = sl.Documents(tmp_path / "all")
    assert load(uncut, 2).peek()["tokens"].shape == (2, max(map(len, DOCUMENTS)))
    kept = uncut.load_subset(tmp_path / "kept")
    alone = write(tmp_path / "alone", [DOCUMENTS[it] for it in first[5:]], 7)
    fields = {**FIELDS, "weight": sl.Tokens("weight.npy")}
    for rows in (
        lambda it: sl.Packed(it, 8),
        lambda it: sl.Packed(it, 64, regroup=2),
        lambda it: sl.Windows(it, 50, overlap=1),
    ):
        chosen = pickle.loads(pickle.dumps(rows(kept)))
        found, expected = (load(it, len(it), fields=fields).peek() for it in (chosen, rows(alone)))
        assert chosen.tokens == rows(alone).tokens and all(
            np.array_equal(found[it], expected[it]) for it in fields
        )
    with pytest.raises(ValueError, match="another dataset"):
        load(sl.Packed(documents.subset(first), 8), 1).load_state_dict(
            load(sl.Packed(kept, 8), 1).state_dict()
        )


def test_all_documents_are_their_dataset(tmp_path):
    folder = write(tmp_path / "s", DOCUMENTS, 23)
    assert (
        load(sl.Packed(sl.Documents(folder), 64), 1).state_dict()
        == load(sl.Packed(folder, 64), 1).state_dict()
    )
    assert sl.Documents(folder)[30]["tokens.npy"].endswith(DOCUMENTS[30].tobytes())


@pytest.mark.parametrize("unit", [2, 8])
def test_multiple_of_pads_each_document_and_learns_none_of_the_padding(unit, tmp_path):
    rows = sl.Packed(write(tmp_path / "s", DOCUMENTS, 23), 48, multiple_of=unit)
    batch, found = load(rows, len(rows), fields=FIELDS).peek(), []
    assert not (batch["ends"] % unit).any() and batch["ends"][-1] == batch["x"].size
    for start, end in itertools.pairwise(batch["ends"]):
        tokens, labels, positions = (batch[it].ravel()[start:end] for it in ("x", "labels", "at"))
        own = tokens[: np.count_nonzero(tokens >= 0)].tolist()
        assert positions.tolist() == list(range(end - start)) and (not own or end - start - len(own) < unit)
        assert labels.tolist() == own[1:] + [-100] * (end - start - len(own[1:]))
        found += [own] * bool(own)
    assert sorted(found) == [it.tolist() for it in DOCUMENTS]
    flat = load(rows, len(rows), fields=sl.causal_lm(flat=True)).peek()
    assert sorted(np.diff(flat["cu_seq_lens_q"])) == sorted(-(-len(it) // unit) * unit for it in DOCUMENTS)
    assert flat["input_ids"].shape == flat["labels"].shape == (1, flat["cu_seq_lens_q"][-1])
    assert np.array_equal(flat["input_ids"][flat["input_ids"] > 0], batch["x"][batch["x"] > 0])


def test_rows_that_cannot_be_padded_alike_are_refused(tmp_path):
    folder = write_samples(tmp_path / "s", [{"tokens.npy": DOCUMENTS[0]}])
    with pytest.raises(ValueError, match="multiple of multiple_of"):
        sl.Packed(folder, 50, multiple_of=4)
    with pytest.raises(ValueError, match="multiple_of=4"):
        sl.Blend({"a": sl.Packed(folder, 48), "b": sl.Packed(folder, 48, multiple_of=4)})
