"""Opening Parquet and token files by their names, and the advice for any other source."""

import os
import pickle
import re
import shlex
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import corpus
import shardline as sl
import tables
from helpers import contents, load, output_of, python, tool, write_files, write_numbered, write_tar

FIELDS = {"x": sl.Image("image", size=8), "y": sl.Int("label")}


@pytest.fixture(autouse=True)
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home/shardline/indexes"


def written(indexes):
    return {path: path.stat().st_mtime_ns for path in indexes.rglob("*.refs")}


def widths(source, **options):
    return sl.Dataset(source, **options).column("width").tolist()


def follow(error):
    """Runs the command that an error gives, and opens what it then says to open."""
    command, folder = re.search(
        r"`shardtool (pack [^`]*)`, and then open ([\w-]+)", str(error.value)
    ).groups()
    tool(*shlex.split(command))
    return sl.Dataset(folder)


def test_a_folder_of_parquet_opens_as_its_index_would(tmp_path):
    write_files(tables.write_photos(tmp_path / "set/data").parent, {"README.md": "words " * 200_000})
    loader = load("set/", 60, fields=FIELDS)
    assert (loader.peek()["y"].tolist(), loader.dataset.classes) == ([0, 1, 2] * 20, tables.CLASSES)
    tool("pack", "set/data", "set/index", "--in-place", "--column", "Score")
    assert list(contents("set/data").items()) == list(contents("set/index").items())
    assert len(sl.Dataset("set")) == len(pickle.loads(pickle.dumps(loader)).dataset) == 60


@pytest.mark.parametrize("name", ["c.idx", "c.bin", "c", "."])
def test_megatron_opens_by_any_of_its_names(tmp_path, name):
    documents = [[np.arange(n, 2 * n + 5)] for n in range(40)]
    corpus.write_megatron(tmp_path / "corpus/c", documents)
    found = []
    for batch in load(
        sl.Packed(f"corpus/{name}", 64), 1, fields={"t": sl.Tokens(), "p": sl.Positions(), "l": sl.Labels()}
    ):
        starts = np.flatnonzero(batch["p"][0] == 0)
        found += [it.tolist() for it in np.split(batch["t"][0], starts[1:]) if it.any()]
    assert sorted(found) == [it.tolist() for (it,) in documents]


def test_flat_tokens_give_windows_and_need_an_end_token_to_be_packed():
    np.save("t.npy", tokens := np.arange(1000, dtype=np.uint16) % 50)
    assert np.array_equal(load(sl.Windows("t.npy", 100), 10).peek()["tokens"].ravel(), tokens)
    with pytest.raises(ValueError, match=r"use Windows, or run .* --in-place --end-token ID"):
        sl.Packed("t.npy", 100)
    tokens.tofile("t.bin")
    with pytest.raises(ValueError, match="do not tell their type") as error:
        sl.Windows("t.bin", 100)
    assert sl.Windows(follow(error), 100).tokens == 1000


def test_processes_that_start_together_make_one_index(tmp_path, indexes):
    source = tables.write_photos(tmp_path / "set")
    code = """
        import glob, os
        assert len(sl.Dataset(sys.argv[1])) == 60
        print([os.stat(it).st_ino for it in glob.glob(sys.argv[2] + "/*/*.refs")])
    """
    seen = {output_of(it) for it in [python(code, source, indexes) for _ in range(4)]}
    assert len(seen) == len(written(indexes)) == 1


def test_an_index_survives_a_move_and_follows_a_change(tmp_path, indexes):
    source = tables.write_photos(tmp_path / "set")
    state, before = load(source, 4).state_dict(), written(indexes)
    moved = source.rename(tmp_path / "moved")
    assert (len(contents(moved)), written(indexes)) == (60, before)

    times = {path: path.stat() for path in moved.iterdir()}
    tables.write_photos(moved, first=100)
    for path, old in times.items():
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert widths(moved) == list(range(200, 260))
    with pytest.raises(ValueError, match="dataset"):
        load(moved, 4).load_state_dict(state)

    next(iter(written(indexes))).unlink()
    assert len(contents(moved)) == 60


def test_splits_are_chosen_as_the_hub_names_them(tmp_path):
    for first, split in enumerate(["train", "val", "test_hard", "test_easy", "unsupervised"]):
        tables.write_photos(tmp_path / "set/data", 1, 1, split, first)
    with pytest.raises(ValueError, match=r"train, val, test_easy, test_hard, unsupervised; .*split="):
        sl.Dataset("set")
    for split, width in [
        ("train", 100),
        ("validation", 101),
        ("val", 101),
        ("test_easy", 103),
        ("unsupervised", 104),
    ]:
        assert widths("set", split=split) == widths("set/data/*.parquet", split=split) == [width]
        tool("pack", "set", "out", "--split", split, "--overwrite")
        assert widths("out") == [width]
    assert len(sl.Dataset("set", split="all")) == 5
    with pytest.raises(ValueError, match="no split test, only train, "):
        sl.Dataset("set", split="test")


@pytest.mark.parametrize("names", [("dev", "validation"), ("corpus", "queries")])
def test_the_hubs_splits_stay_apart_whatever_their_words(tmp_path, names):
    for first, split in enumerate(names):
        tables.write_photos(tmp_path / "set", 1, 1, split, first)
    assert [widths("set", split=it) for it in names] == [[100], [101]]
    with pytest.raises(ValueError, match="holds the splits"):
        sl.Dataset("set")


def test_a_held_out_split_numbers_class_names_as_the_training_split_does(tmp_path):
    (tmp_path / "set").mkdir()
    for split, labels in [("train", ["emu", "cat", "dog"]), ("val", ["emu", "dog", "ant"])]:
        pyarrow.parquet.write_table(pyarrow.table({"label": labels}), f"set/{split}.parquet")
    tool("pack", "set", "copy", "--split", "val", "--no-shuffle")
    for data in (sl.Dataset("set", split="validation"), sl.Dataset("copy")):
        assert load(data, 3, fields="auto").peek()["label"].tolist() == [2, 1, 3]
        assert data.classes == ["cat", "dog", "emu", "ant"]


def test_hive_partitions_are_splits_and_columns():
    table = pyarrow.table(
        {"n": range(6), "split": ["train"] * 4 + ["test"] * 2, "label": ["a b", "c", "c"] * 2}
    )
    pyarrow.parquet.write_to_dataset(table, "set", partition_cols=["split", "label"])
    fields = {"n": sl.Int("n"), "name": sl.Text("label"), "y": sl.Int("label")}
    for split, rows in [
        ("train", {(0, "a b", 0), (1, "c", 1), (2, "c", 1), (3, "a b", 0)}),
        ("test", {(4, "c", 1), (5, "c", 1)}),
    ]:
        batch = load("set", 6, split=split, fields=fields).peek()
        assert set(zip(batch["n"], batch["name"], batch["y"], strict=True)) == rows


def test_a_folder_that_lacks_some_of_its_numbered_files_is_refused(tmp_path):
    (tables.write_photos(tmp_path / "set", 3, 3) / "train-00001-of-00003.parquet").unlink()
    with pytest.raises(sl.DataError, match="has 2 of the 3 files of train") as error:
        sl.Dataset("set")
    assert widths(str(error.value).rpartition(" as ")[2]) == [100, 102]


def test_labels_beside_ids_are_never_taken_for_the_tokens():
    pyarrow.parquet.write_table(
        pyarrow.table({"input_ids": [[7, 8, 9]], "labels": [[-100, 8, 9]]}), "t.parquet"
    )
    with pytest.raises(ValueError, match="--tokens-column input_ids"):
        sl.Packed("t.parquet", 5)


def test_splits_of_tars_and_of_packed_folders(tmp_path):
    for count, split in enumerate(["train", "test"], 1):
        write_tar(tmp_path / f"tars/{split}-0.tar", {f"{n}.txt": b"a" for n in range(count)})
        write_numbered(tmp_path / "packed" / split, count)
    for source in ("tars", "tars/*.tar", "packed"):
        assert [len(sl.Dataset(source, split=it)) for it in ("train", "test")] == [1, 2]
    assert len(sl.Dataset("packed", split="all")) == len(load("tars", 1, split="all")) == 3
    assert len(sl.Dataset(["tars/train-0.tar", "packed/../tars/test-0.tar"], split="test")) == 2
    with pytest.raises(ValueError, match="among commands"):
        sl.Dataset("pipe:cat tars/{train,test}-0.tar", split="train")
    assert len(sl.Dataset("packed/test", split="test")) == 2
    with pytest.raises(ValueError, match="named for the split train"):
        sl.Dataset("packed/test", split="train")


def test_the_subsets_of_a_repository_are_not_joined_unasked(tmp_path):
    for first, language in enumerate(["en", "fr"]):
        tables.write_photos(tmp_path / "set" / language, 1, 1, first=first)
    with pytest.raises(ValueError, match="folders en, fr"):
        sl.Dataset("set", split="train")
    assert (widths("set/fr"), widths("set/**/*.parquet")) == ([101], [100, 101])


@pytest.mark.parametrize("layout", ["{}/{}.jpg", "train/{}/{}.jpg"])
def test_class_folders_get_the_command_that_labels_them(tmp_path, layout):
    files = {layout.format(name, n): tables.photo(n) for n, name in enumerate(["cat", "dog", "dog"])}
    write_files(tmp_path / "my photos", files)
    with pytest.raises(
        sl.DataError, match=r"3 loose files in folders that look like classes \(cat, dog\)"
    ) as error:
        sl.Loader("my photos", 2)
    tool(*shlex.split(re.search("`shardtool (.*)`", str(error.value))[1]))
    assert sl.Dataset("my photos-shards").classes == ["cat", "dog"]
    flags = re.search("add (--labels folder.*)", tool("pack", "my photos", "unlabelled").stderr)[1]
    assert "--labels" not in tool("pack", "my photos", "labelled", *flags.split()).stderr
    assert sl.Dataset("labelled").classes == ["cat", "dog"]


@pytest.mark.parametrize("name", ["texts", "texts/a.jsonl"])
def test_json_lines_get_their_command(tmp_path, name):
    write_files(tmp_path, {"texts/a.jsonl": corpus.lines(["one", "two"])})
    with pytest.raises(sl.DataError, match="is JSON Lines") as error:
        sl.Dataset(name)
    assert len(follow(error)) == 2


def test_a_web_servers_listing_gets_the_pattern_of_its_files(server):
    for n in range(8, 11):
        write_tar(server.folder / f"set/s-{n:03d}.tar", {f"{n}.txt": b"a"})
    page = "<!DOCTYPE html>" + "".join(
        f'<a href="{it.name}">x</a>' for it in (server.folder / "set").iterdir()
    )
    server.script = lambda request: (200, {}, page.encode()) if request.path.rstrip("/") == "/set" else None
    with pytest.raises(
        sl.DataError, match=re.escape(f"open {server.url}/set/s-{{008..010}}.tar in")
    ) as error:
        sl.Dataset(f"{server.url}/set/")
    command = re.search("`shardtool (.*)`", str(error.value))[1]
    tool(*shlex.split(command))
    assert len(sl.Dataset("set-shards")) == 3


def test_remote_tokens_get_the_command_that_indexes_them(tmp_path, minio):
    corpus.write_megatron(tmp_path / "corpus/c", [[[1, 2, 3]]])
    with pytest.raises(ValueError, match="must be indexed first") as error:
        sl.Packed(f"s3://{minio.bucket(tmp_path / 'corpus')}/data/c.idx", 4)
    assert sl.Packed(follow(error), 4).tokens == 3


def test_other_libraries_datasets_get_their_step(tmp_path):
    import torch
    import torchvision

    write_files(tmp_path / "photos", {"cat/1.jpg": tables.photo(1)})
    # The package `datasets` needs an older numpy than the tests have.
    of_datasets = type("Dataset", (), {"__module__": "datasets.arrow_dataset", "__iter__": None})()
    for source, words in [
        (torchvision.datasets.ImageFolder("photos"), "`shardtool pack photos shards --labels folder`"),
        (of_datasets, r"datasets\.Dataset; save it with source\.to_parquet"),
        (pyarrow.table({"a": [1]}), "write_table"),
        (torch.utils.data.TensorDataset(torch.zeros(1)), "sl.Writer"),
    ]:
        with pytest.raises(TypeError, match=words):
            sl.Loader(source, 1)
    write_files(tmp_path / "saved", {"data-00000-of-00001.arrow": "x" * 99, "state.json": "{}"})
    with pytest.raises(sl.DataError, match="load_from_disk"):
        sl.Dataset("saved")


def test_damaged_parquet_is_named_and_leaves_no_index(tmp_path):
    file = tables.write_photos(tmp_path / "set") / "train-00001-of-00002.parquet"
    whole = shutil.copy(file, tmp_path / "whole")
    os.truncate(file, 5000)
    with pytest.raises(sl.DataError, match=f"{file}.*not a whole Parquet file"):
        sl.Dataset("set")
    shutil.copy(whole, file)
    assert len(sl.Dataset("set")) == 60
