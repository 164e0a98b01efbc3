"""What a new user gets wrong: each slip is refused or warned of, with what to do."""

import numpy as np
import pytest

import shardline as sl
from helpers import contents, load, real_rows, tool, write_files, write_numbered, write_samples, write_tar


@pytest.fixture
def splits(tmp_path):
    names = ["train/ant/0", "train/bee/1", "train/cat/2", "val/ant/3", "val/cat/4"]
    write_files(tmp_path / "files", {f"{name}.bin": "x" for name in names})
    tool("pack", tmp_path / "files/train", tmp_path / "train", "--labels", "folder")
    return tmp_path


def test_a_split_that_lacks_a_class_can_keep_the_numbers(splits):
    table = write_files(splits, {"val.csv": "file,label\n3.bin,ant\n4.bin,cat"}) / "val.csv"
    for labels in ("folder", table):
        options = ["--labels", labels, "--classes-from", splits / "train", "--overwrite"]
        tool("pack", splits / "files/val", splits / "val", *options)
        assert {key: it["cls"] for key, it in contents(splits / "val").items()} == {
            "ant/3": b"0",
            "cat/4": b"2",
        }
        assert sl.Dataset([splits / "train", splits / "val"]).classes == ["ant", "bee", "cat"]

    tool("pack", splits / "files/val", splits / "own", "--labels", "folder")
    both = sl.Dataset([splits / "train", splits / "own"])
    assert both.classes is None
    with pytest.raises(ValueError, match="--classes-from"):
        load(both, 1, fields={"label": sl.Int("cls")})
    options = ["--labels", "folder", "--classes-from", splits / "own"]
    assert 'no class "bee"' in tool("pack", splits / "files/train", splits / "no", *options, status=1).stderr


def test_packing_from_too_high_or_with_a_misspelt_word(splits):
    assert "--split" in tool("pack", splits / "files", splits / "all", "--labels", "folder", status=2).stderr
    assert (
        "the word folder"
        in tool("pack", splits / "files", splits / "no", "--labels", "folders", status=1).stderr
    )


def test_a_server_with_no_ranges_is_not_advised_in_a_circle(server, tmp_path, caplog):
    server.ranges, url = False, f"{server.url}/s.tar"
    write_tar(server.folder / "s.tar", {"a.txt": b"x"})
    assert "shardtool pack" in tool("index", url, "--output", tmp_path / "index").stderr
    tool("index", tmp_path / "index", "--output", tmp_path / "again")
    sl.Dataset(tmp_path / "again")
    assert "shardtool pack URL" in caplog.text
    tool("pack", url, tmp_path / "copy")
    assert len(sl.Dataset(tmp_path / "copy")) == 1


@pytest.mark.parametrize("name", ["", "s-*.tar"])
def test_a_web_server_cannot_be_listed(server, name):
    with pytest.raises((ValueError, FileNotFoundError), match="name its shards with braces"):
        sl.Dataset(f"{server.url}/{name}")


def test_bare_arrays_have_one_type_and_a_default_one_is_pointed_out(tmp_path, caplog):
    with sl.Writer(tmp_path / "s") as writer:
        writer.write({"__key__": "a", "tokens": np.arange(3)})
        assert 'raw_dtype="int64"' in caplog.text
        with pytest.raises(TypeError, match="give them one dtype"):
            writer.write({"__key__": "b", "tokens": np.arange(3, dtype="uint16")})
        with pytest.raises(TypeError, match="must be JSON"):
            writer.write({"__key__": "b", "json": "hello"})
    with pytest.raises(ValueError, match="not a pattern"):
        sl.Writer(tmp_path / "s-%06d.tar")


def test_image_arguments(tmp_path):
    with pytest.raises(ValueError, match="divide both by 255"):
        sl.Image(size=8, mean=(123, 116, 103), std=58)
    with pytest.raises(TypeError, match="size=224"):
        sl.Image(224)
    data = write_samples(tmp_path / "s", [{"png": np.zeros((2, 2), np.uint8)}])
    with pytest.raises(sl.DataError, match=r"jpg;png"):
        load(data, 1, fields={"x": sl.Image("jpg")}).peek()


def test_resuming_past_a_shorter_iteration_says_so(tmp_path, caplog):
    data = write_numbered(tmp_path / "s", 50)
    loader = load(data, 1, steps=10)
    list(zip(range(5), loader, strict=False))
    load(data, 1, steps=4).load_state_dict(loader.state_dict())
    assert "its iteration is over" in caplog.text


def test_numbered_folders_are_pointed_out_and_can_keep_their_numbers(tmp_path):
    files = write_files(tmp_path / "files", {f"{n}/a.jpg": "" for n in range(12)})
    warnings = tool("pack", files, tmp_path / "named", "--labels", "folder").stderr
    assert '"9" is class 11' in warnings and "--numbered-classes" in warnings
    assert tool("pack", files, tmp_path / "out", "--labels", "folder", "--numbered-classes").stderr == ""
    assert {key: int(it["cls"]) for key, it in contents(tmp_path / "out").items()} == {
        f"{n}/a": n for n in range(12)
    }
    assert sl.Dataset(tmp_path / "out").classes == [str(n) for n in range(12)]


CLASSES = [f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(3)]
TREES = [f"images/{n}.jpg" for n in range(3)]


@pytest.mark.parametrize(
    ("names", "flags", "message", "remedy", "samples"),
    [
        ([*CLASSES, "cat/1.png"], ["--labels", "folder"], "cat/1.jpg and cat/1.png", ["--keys", "whole"], 7),
        (
            [*CLASSES, "cat/boxes.txt", "dog/boxes.txt"],
            ["--labels", "folder"],
            "cat/boxes.txt",
            ["--exclude", "*.txt"],
            6,
        ),
        ([*TREES, *(f"masks/{n}.png" for n in range(3))], [], "images/0.jpg and masks/0.png", ["--join"], 3),
        ([*TREES, *(f"masks/{n}.jpg" for n in range(3))], [], "images/0.jpg and masks/0.jpg", ["--join"], 3),
        ([*TREES, *(f"texts/{n}.txt" for n in range(3))], [], "images/0.jpg and texts/0.txt", ["--join"], 3),
    ],
)
def test_a_surprising_layout_is_pointed_out_with_its_flag(tmp_path, names, flags, message, remedy, samples):
    command = ["pack", write_files(tmp_path / "files", dict.fromkeys(names, "")), tmp_path / "out", *flags]
    # Stray files make samples without an image, which a loader reports. The rest would go unnoticed.
    told = tool(*command, "--dry-run", status=0 if "--exclude" in remedy else 2).stderr
    assert message in told and remedy[0] in told
    assert tool(*command, *remedy).stderr == ""
    assert len(sl.Dataset(tmp_path / "out")) == samples


@pytest.mark.parametrize(
    "names", [[f"{n}.{it}" for n in range(3) for it in ("jpg", "png")], ["a.txt", "b.bin"]]
)
def test_an_ordinary_layout_gets_no_warning(tmp_path, names):
    assert (
        tool("pack", write_files(tmp_path / "files", dict.fromkeys(names, "")), tmp_path / "out").stderr == ""
    )


def test_advice_fits_the_case(tmp_path):
    data = write_samples(
        tmp_path / "s", [{"png": np.zeros((9, 9), np.uint8), "txt": "x"}] * 19 + [{"txt": "x"}]
    )
    with pytest.raises(sl.DataError, match="make resize at least as large as size"):
        load(data, 1, fields={"x": sl.Image(size=8, crop="random", resize=4)}).peek()
    with pytest.raises(FileExistsError, match="replace it with overwrite=True"):
        sl.Writer(data)
    assert "1 sample had no image," in tool("inspect", data).stdout


def test_arguments_cannot_be_changed_afterwards(numbered):
    field = sl.Image(size=8)
    loader = load(numbered, 1)
    for thing, name in [
        (field, "size"),
        (field, "default"),
        (loader, "fields"),
        (loader, "seed"),
        (loader.dataset, "cache"),
    ]:
        with pytest.raises(AttributeError, match=rf"make a new \w+\(\.\.\., {name}="):
            setattr(thing, name, 128)
    # Trainers note their own things on a loader, and so may a subclass.
    loader.num_samples = 3
    own = type("Own", (sl.Loader,), {})(numbered, 1)
    own.seed = 4
    assert (loader.num_samples, own.seed) == (3, 4)


@pytest.mark.parametrize(
    ("batch_size", "shuffle", "is_uneven"), [(2048, True, True), (2048, "full", False), (64, True, False)]
)
def test_drop_last_that_always_drops_from_the_same_samples_is_pointed_out(
    numbered, caplog, batch_size, shuffle, is_uneven
):
    loader = load(numbered, batch_size, shuffle=shuffle, drop_last=True)
    assert ('shuffle="full"' in caplog.text) == is_uneven
    if is_uneven:
        missed = {n for _ in range(30) for n in set(range(3000)) - set(real_rows(loader))}
        assert f"from the same {len(missed)}, each of which is missing from one epoch in 2" in caplog.text


def test_resuming_steps_of_another_size_says_where_the_iteration_ends(numbered, caplog):
    options = {"shuffle": True, "steps": 60, "global_batch_size": 8, "rank": 0}
    first = load(numbered, 4, world_size=2, **options)
    first.seek(30)
    load(numbered, 4, world_size=2, **options).load_state_dict(first.state_dict())
    assert not caplog.text
    (second := load(numbered, 4, world_size=1, **options)).load_state_dict(first.state_dict())
    list(second)
    assert "ends at row 360" in caplog.text and second.samples_seen == 360


def test_setting_a_later_epoch_over_a_loaded_state_is_pointed_out(numbered, caplog):
    loader = load(numbered, 100)
    loader.seek(5)
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    assert not caplog.text
    loader.set_epoch(1)
    assert "step 5 of epoch 0, and set_epoch(1) leaves the rest" in caplog.text


def test_reading_bundled_documents_as_one_array_is_refused(tmp_path):
    data = write_samples(tmp_path / "s", [{"tokens.npy": np.arange(5), "lengths.npy": np.array([2, 3])}])
    load(data, 1, fields={"x": sl.Array("tokens.npy"), "lengths": sl.Array("lengths.npy")})
    with pytest.raises(ValueError, match="--separate"):
        load(sl.Blend({"a": data}), 1, fields={"x": sl.Array("tokens.npy")})


def test_segments_of_a_recording_are_refused(tmp_path):
    files = write_files(tmp_path / "in", {"a.wav": "a"})
    for offset in (0, 1.5):
        table = write_files(tmp_path, {"t.csv": f"file,offset,text\na.wav,{offset},some words\n"}) / "t.csv"
        done = tool("pack", files, tmp_path / "out", "--labels", table, "--dry-run", status=None)
        assert ("give --segments" in done.stderr) == (done.returncode != 0) == (offset > 0)


def test_a_tar_of_tars_is_pointed_out(tmp_path):
    inner = write_tar(tmp_path / "inner.tar", {"1.jpg": b"a"}).read_bytes()
    outer = write_tar(tmp_path / "outer.tar", {"cat.tar": inner, "dog.tar": inner})
    assert "each sample is a whole tar" in tool("pack", outer, tmp_path / "out").stderr


def test_packing_one_split_does_not_bury_its_summary(tmp_path):
    files = write_files(tmp_path / "in", {"0.txt": "kept", **{f"{n}.wav": "a" for n in range(100)}})
    command = "pack", files, tmp_path / "out", "--require", "txt", "--skip-bad"
    assert tool(*command, "--dry-run").stderr.count("has no txt") == 99
    errors = tool(*command).stderr
    assert errors.count("has no txt") == 20 and "skipped 79 more" in errors


def test_classes_from_a_misspelt_place(splits):
    flags = "--labels", "folder", "--classes-from", splits / "trian"
    assert "there is no packed dataset" in tool("pack", splits, splits / "out", *flags, status=1).stderr


def test_exclude_leaves_out_whole_archives(tmp_path):
    for split in ("train", "test"):
        write_tar(tmp_path / f"in/{split}.tar", {f"{split}_1.txt": b"a"})
    tool("pack", tmp_path / "in", tmp_path / "out", "--exclude", "test.tar")
    assert list(contents(tmp_path / "out")) == ["train_1"]


def test_shards_that_are_named_by_a_pattern_keep_their_columns(tmp_path):
    with sl.Writer(tmp_path / "in", columns=["score"]) as writer:
        writer.write({"__key__": "a", "json": {"score": 3}})
    tool("pack", tmp_path / "in/*.tar", tmp_path / "out")
    assert sl.Dataset(tmp_path / "out").column("score").tolist() == [3]


def test_tables_of_text_and_of_json_keep_their_own_labels(tmp_path):
    files = write_files(tmp_path / "in", {f"{name}.jpg": name for name in "abc"})
    tables = {
        "1.csv": "file,label\na.jpg,1\n",
        "2.jsonl": '{"file": "b.jpg", "label": 2}',
        "3.csv": "file,label\nc.jpg,3\n",
    }
    tool("pack", files, tmp_path / "out", "--labels", write_files(tmp_path / "t", tables) / "*")
    assert {key: it["cls"] for key, it in contents(tmp_path / "out").items()} == {
        "a": b"1",
        "b": b"2",
        "c": b"3",
    }


def test_bare_tars_on_both_sides_of_the_working_folder(tmp_path, monkeypatch):
    write_tar(tmp_path / "a/x.tar", {"1.txt": b"x"})
    write_tar(tmp_path / "here/b/y.tar", {"2.txt": b"y"})
    monkeypatch.chdir(tmp_path / "here")
    assert list(contents(["../a/x.tar", "b/y.tar"])) == ["1", "2"]


def test_numbers_that_no_one_type_holds_stay_exact(numbered):
    hashed = lambda sample: 2**63 + 5 if sample["__index__"] else -1
    assert load(numbered, 2, transform=hashed).peek() == [-1, 2**63 + 5]
