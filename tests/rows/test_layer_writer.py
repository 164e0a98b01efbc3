"""Writing a model's outputs as a layer, with `Writer(layer_of=)`."""

import json

import numpy as np
import pytest
import torch

import shardline as sl
from helpers import contents, tool, write_files

KEYS = [f"a.b/{number}.x" for number in range(21)]


@pytest.fixture
def base(tmp_path):
    with sl.Writer(tmp_path / "base", columns=["score"]) as writer:
        for number, key in enumerate(KEYS):
            writer.write({"__key__": key, "cls": number, "json": {"score": -1, "url": "kept"}})
    return sl.Dataset(tmp_path / "base")


def score(data, folder, rank=0, world_size=1, **options):
    with sl.Writer(folder, layer_of=data, columns=["score"], **options) as writer:
        for batch in sl.Loader(data, 4, fields={"n": sl.Int("cls")}, rank=rank, world_size=world_size):
            vectors = batch["n"][:, None] * torch.ones(3, requires_grad=True)
            writer.write_batch(batch, {"vector.npy": vectors, "new.json": {"score": batch["n"] / 2}})


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("numbers", [range(21), [2, 3, 17]])
def test_ranks_write_one_layer_in_one_step(base, numbers, world_size, tmp_path):
    data, folder = base.subset(numbers), tmp_path / "layer"
    for rank in range(world_size):
        score(data, folder, rank, world_size, part=(rank, world_size) if world_size > 1 else None)
    if world_size > 1:
        sl.Writer.finish(folder)
    joined = base.join(folder, missing="drop")
    assert joined.column("new.score").tolist() == [it / 2 for it in numbers] and set(
        joined.column("score")
    ) == {-1}
    (batch,) = sl.Loader(joined, 21, fields={"x": sl.Array("vector.npy"), "url": sl.Text("json", path="url")})
    assert batch["x"].tolist() == [[it] * 3 for it in numbers] and set(batch["url"]) == {"kept"}
    tool("verify", folder)


def test_the_json_of_the_base_is_replaced_only_on_request(base, tmp_path):
    sample = {"__key__": KEYS[0], "JSON.gz": {"score": 5}}
    with (
        pytest.raises(ValueError, match=r'new\.json.*replace=\["json"\]'),
        sl.Writer(tmp_path / "a", layer_of=base) as writer,
    ):
        writer.write(sample)
    with sl.Writer(tmp_path / "a", layer_of=base, replace=["json"]) as writer:
        writer.write({"__key__": KEYS[0], "json": {"score": 5}})
    assert base.join(tmp_path / "a", missing="keep").column("score")[:2].tolist() == [5, -1]

    table = write_files(tmp_path, {"scores.jsonl": json.dumps({"key": KEYS[0], "score": 7})}) / "scores.jsonl"
    for source in (table, tmp_path / "a"):
        assert "--prefix new" in tool("layer", tmp_path / "base", source, tmp_path / "b", status=2).stderr
    tool("layer", tmp_path / "base", table, tmp_path / "b", "--only", "json")
    assert base.join(tmp_path / "b", missing="drop").column("score").tolist() == [7]


def test_mistakes_are_refused_and_the_base_stays(base, tmp_path):
    before = contents(tmp_path / "base")
    with sl.Writer(tmp_path / "layer", layer_of=tmp_path / "base") as writer:
        writer.write({"__key__": KEYS[5], "txt": "a"})
        for key, message in [(KEYS[5], "__pad__"), (KEYS[4], "without shuffle"), ("none", "has no sample")]:
            with pytest.raises(ValueError, match=message):
                writer.write({"__key__": key, "txt": "a"})
        with pytest.raises(ValueError, match="each of the batch's 2 rows"):
            writer.write_batch({"__key__": KEYS[6:8], "__pad__": np.zeros(2, bool)}, {"txt": "ab"})
    with pytest.raises(ValueError, match="folder of its own"):
        sl.Writer(tmp_path / "base", layer_of=base, overwrite=True)
    for rank in range(2):
        score(base, tmp_path / "parts", 1 - rank, 2, part=(rank, 2))
    with pytest.raises(sl.DataError, match="do not come after"):
        sl.Writer.finish(tmp_path / "parts")
    assert contents(tmp_path / "base") == before


def test_a_member_of_a_joined_layer_is_kept_and_a_row_without_values_is_left_out(tmp_path):
    with sl.Writer(tmp_path / "base") as writer:
        for number in range(3):
            writer.write({"__key__": number, "cls": number})
    batch = sl.Loader(tmp_path / "base", 3).peek()
    with sl.Writer(tmp_path / "first", layer_of=tmp_path / "base") as writer:
        writer.write_batch(batch, {"new.txt": ["a", None, "c"]})
    joined = sl.Dataset(tmp_path / "base").join(tmp_path / "first", missing="drop")
    assert [it["new.txt"] for it in joined] == [b"a", b"c"]
    with (
        pytest.raises(ValueError, match=r"has new\.txt too"),
        sl.Writer(tmp_path / "b", layer_of=joined) as writer,
    ):
        writer.write_batch(batch, {"new.txt": ["x", "y", "z"]})


def test_scores_in_bfloat16_are_written_as_json_numbers(tmp_path):
    import torch

    with sl.Writer(tmp_path / "s") as writer:
        batch = {"__key__": ["a", "b"], "__pad__": torch.zeros(2, dtype=torch.bool)}
        writer.write_batch(batch, {"json": {"score": torch.tensor([0.5, -3.0]).bfloat16()}})
    assert [it["json"] for it in sl.Dataset(tmp_path / "s")] == [b'{"score": 0.5}', b'{"score": -3.0}']
