"""Only what is asked for is read: some members, parts of one, and the samples of a subset."""

import gzip
import io
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest

import shardline as sl
from helpers import ROOT, checked, disk_usage, load, payload, write_numbered, write_samples, write_tar

COUNT, LARGE = 120, 300_000


def sample(n):
    text = {"txt.gz": gzip.compress(b"text %d" % n)} if n % 5 == 0 else {"TXT": f"text {n}"}
    return {
        "big": payload(n, LARGE),
        **text,
        "bin": payload(n, 9000) if n % 9 else b"",
        "cls": n if n % 4 else None,
    }


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heavy") / "shards"
    with sl.Writer(folder, shard_size="5MB") as writer:
        for n in range(COUNT):
            writer.write({"__key__": f"s{n}", **sample(n)})
    return folder


FIELDS = {"text": sl.Text("txt"), "data": sl.Bytes("none;bin"), "label": sl.Int("cls", default=-1)}


def rows(loader):
    columns = lambda batch: (
        batch["__key__"],
        batch["text"],
        map(bytes, batch["data"]),
        batch["label"].tolist(),
    )
    return [row for batch in loader for row in zip(*columns(batch), strict=True)]


def expected_row(n):
    return f"s{n}", f"text {n}", sample(n)["bin"], n if n % 4 else -1


@pytest.mark.parametrize("way", ["plain", "cache", "workers", "full"])
def test_members_that_no_field_names_are_not_fetched(heavy, server, tmp_path, way):
    shutil.copytree(heavy, server.folder / "d")
    data = sl.Dataset(f"{server.url}/d", cache=tmp_path / "cache" if way == "cache" else None)
    options = {"transform": dict, "num_workers": 2} if way == "workers" else {}
    found = rows(load(data, 8, fields=FIELDS, shuffle="full" if way == "full" else True, **options))
    assert sorted(found) == sorted(map(expected_row, range(COUNT)))
    assert server.sent(".tar") < COUNT * 35_000
    if way == "cache":
        before = len(server.requests)
        assert sorted(rows(load(data, 8, fields=FIELDS))) == sorted(found)
        assert len(server.requests) == before


def test_tars_that_are_indexed_on_first_use_are_read_by_member(tmp_path):
    members = {
        f"./{n}.{ext}": data for n in range(9) for ext, data in (("big", bytes(LARGE)), ("Cls", b"%d" % n))
    }
    loader = load(write_tar(tmp_path / "a.tar", members), 9, fields={"x": sl.Int("cls")})
    (batch,) = loader
    assert (batch["x"].tolist(), batch["__key__"]) == (list(range(9)), [f"./{n}" for n in range(9)])
    assert loader.stats().bytes < LARGE


def test_a_member_that_is_read_alone_is_checked(heavy, tmp_path):
    folder = shutil.copytree(heavy, tmp_path / "copy")
    shard = folder / "shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"text 3\0", b"text 4\0"))
    with pytest.raises(sl.DataError, match=r'shard-000000.tar, sample "s3".*checksum'):
        rows(load(folder, 8, fields=FIELDS))
    found = rows(load(folder, 8, fields=FIELDS, on_error="skip"))
    assert found[3] != expected_row(3) and all(row == expected_row(int(row[0][1:])) for row in found)
    with pytest.raises(sl.DataError, match=r"no wav member, only big, txt.gz, bin"):
        load(folder, 8, fields={"x": sl.Bytes("wav")}).peek()


@pytest.fixture(scope="module")
def long_members(tmp_path_factory):
    members = [payload(0, 5_000_000), payload(1, 65536 * 5), payload(2, 70_000), b""]
    folder = tmp_path_factory.mktemp("long") / "shards"
    return write_samples(folder, [*({"cls": 1, "mp4": it} for it in members), {"cls": 1}]), members


@pytest.mark.parametrize("way", ["local", "remote", "cache", "stream", "workers", "blend"])
def test_a_file_behaves_as_a_real_one(long_members, server, tmp_path, way):
    folder, members = long_members
    shutil.copytree(folder, server.folder / "d")
    data = sl.Dataset(
        folder if way == "local" else f"{server.url}/d",
        cache=tmp_path / "cache" if way == "cache" else None,
        stream=way == "stream",
    )
    options = {"transform": dict, "num_workers": 1} if way == "workers" else {}
    data = (
        sl.Blend({"none": data.subset([0]), "all": data}, shares={"none": 0, "all": 1})
        if way == "blend"
        else data
    )
    *files, absent = load(data, 5, fields={"f": sl.File("webm;mp4", default=None)}, **options).peek()["f"]
    assert absent is None
    rng = random.Random(0)
    for file, member in zip(files, members, strict=True):
        real = io.BytesIO(member)
        for _ in range(60):
            if rng.random() < 0.4:
                whence = rng.choice([0, 2])
                offset = rng.randint(0, len(member) + 9) - (len(member) if whence else 0)
                assert file.seek(offset, whence) == real.seek(offset, whence)
            count = rng.choice([0, 1, 1000, 65536, 200_000])
            assert (file.read(count), file.readline(), file.tell()) == (
                real.read(count),
                real.readline(),
                real.tell(),
            )
        assert pickle.loads(pickle.dumps(file)).read() == real.read()
        assert file.seek(0) == 0 and io.BufferedReader(file).read() == member


def test_a_file_fetches_and_checks_only_what_is_read(long_members, server):
    folder, members = long_members
    shard = shutil.copytree(folder, server.folder / "d") / "shard-000000.tar"
    with shard.open("r+b") as out:
        out.seek(4_000_000)
        out.write(b"damage")
    file = load(f"{server.url}/d", 1, fields={"f": sl.File("mp4")}).peek()["f"][0]
    assert server.sent(".tar") <= 1
    file.seek(2_000_000)
    assert file.read(100_000) == members[0][2_000_000:2_100_000]
    assert server.sent(".tar", retries=1) <= 100_000 + 2 * 65536
    with pytest.raises(sl.DataError, match=r'shard-000000.tar, member "s0.mp4".*checksum'):
        file.read()


def test_other_libraries_read_a_file(tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as out:
        out.writestr("large", payload(0, 2_000_000))
        out.writestr("small", "hello")
    folder = write_samples(tmp_path / "s", [{"zip": archive.getvalue(), "npy": np.arange(99_999)}])

    def read(it):
        return {
            "text": zipfile.ZipFile(it["zip"]).read("small"),
            "last": np.load(it["npy"])[-1],
            "n": len(it["b"]),
        }

    fields = {"zip": sl.File("zip"), "npy": sl.File("npy"), "b": sl.Bytes("npy")}
    batch = load(folder, 1, fields=fields, transform=read, num_workers=1).peek()
    assert (batch["text"], batch["last"].tolist(), batch["n"] > 99_999) == ([b"hello"], [99_998], True)


def test_a_file_of_an_old_dataset_is_read_whole():
    data = sl.Dataset(ROOT / "tests/golden/shards")
    assert load(data, 1, fields={"f": sl.File("png")}).peek()["f"][0].read() == data[0]["png"]


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5, 0.99])
def test_a_subset_fetches_at_most_the_rank_s_share(server, share):
    folder = write_numbered(server.folder / "d", 30_000, size=900)
    subset = sl.Dataset(f"{server.url}/d").subset(np.random.default_rng(0).random(30_000) < share)
    loader = load(subset, 16, shuffle=True, rank=1, world_size=2, memory="16MB", steps=len(subset) // 32)
    assert len(set(checked(loader, size=900))) == len(loader) * 16
    loader.close()
    # The loader also reads ahead into the next epoch.
    assert server.sent(".tar", retries=5) < 1.25 * sum(it.stat().st_size for it in folder.glob("*.tar")) / 2


def test_the_cache_keeps_only_what_a_subset_uses(server, tmp_path):
    write_numbered(server.folder / "d", 2000, size=30_000)
    subset = sl.Dataset(f"{server.url}/d", cache=tmp_path / "cache").subset(range(0, 2000, 8))
    assert checked(load(subset, 10), size=30_000) == list(range(0, 2000, 8))
    assert disk_usage(tmp_path / "cache") < 2 * 250 * 32_000
    before = len(server.requests)
    assert checked(load(subset, 10), size=30_000) == list(range(0, 2000, 8))
    assert len(server.requests) == before


def test_a_full_shuffle_fetches_each_page_of_an_index_once(server):
    """The indexes are several times what the planner may hold."""
    write_numbered(server.folder / "one", 4096, size=1)
    for number in range(400):
        (server.folder / str(number)).symlink_to("one")
    loader = load(
        [f"{server.url}/{number}" for number in range(400)], 64, shuffle="full", memory="32MB", steps=60
    )
    assert len(checked(loader, size=1)) == 60 * 64
    loader.close()
    assert sum(request.path.endswith(".slx") for request in server.requests) <= 1.05 * 400 * 4


def test_single_tars_share_one_fetch_of_their_manifest(server):
    folder = write_numbered(server.folder / "d", 90, shard_size="10KB")
    names = sorted(it.name for it in folder.glob("*.tar"))
    assert sum(len(sl.Dataset(f"{server.url}/d/{name}")) for name in names) == 90
    assert server.sent(".json", retries=0) < 2 * (folder / "shardline.json").stat().st_size
    write_numbered(folder, 2, overwrite=True)
    assert len(sl.Dataset(f"{server.url}/d/{names[0]}")) == 2
