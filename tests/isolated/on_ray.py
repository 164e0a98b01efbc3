"""`shardline.ray` on two real nodes, with MinIO as the store. `test_ray.py` starts this."""

import gzip
import itertools
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow.parquet
import pytest
import ray
import torch
import torchvision.transforms as T

import corpus
import media
import shardline as sl
import shardline.ray
import tables
import vision_models
from cluster import two_nodes
from corpus import files_of
from helpers import (
    ROOT,
    contents,
    encoded,
    eventually,
    payload,
    picture,
    tool,
    tool_json,
    write_files,
    write_numbered,
    write_samples,
    write_tar,
)
from scripted import Scripted
from shardline.augment import RandAugment
from token_models import documents, random_lengths, write_unevenly


@pytest.fixture(scope="module")
def store(minio_server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", minio_server.url)
        with two_nodes():
            yield minio_server


def ours(title):
    """The cluster's processes with this in their title. The namespace holds no others."""
    return [
        it
        for it in psutil.process_iter(["cmdline"])
        if (it.info["cmdline"] or [""])[0].startswith(f"ray::{title}")
    ]


def test_a_killed_worker_changes_nothing_in_a_pack(store, tmp_path):
    files = write_files(tmp_path / "b/files", {f"c{n % 3}/{n:03d}.bin": payload(n) for n in range(120)})
    tool("pack", files, tmp_path / "local", "--labels", "folder", "--shard-size", "40KB")
    held, released = threading.Event(), threading.Event()
    with Scripted(tmp_path) as source, ThreadPoolExecutor() as pool:
        source.script = lambda request: (
            (held.set() or released.wait(60)) and None if request.path.endswith("077.bin") else None
        )
        options = {"labels": "folder", "shard_size": "40KB", "storage_options": {"endpoint": source.url}}
        packing = pool.submit(shardline.ray.pack, "s3://b/files", tmp_path / "out", **options)
        eventually(lambda: held.is_set() or packing.done(), 60)
        victims = ours("_write_shard")
        for victim in victims:
            victim.kill()
        assert victims and not (tmp_path / "out/shardline.json").exists()
        released.set()
        assert packing.result()["samples"] == 120
        assert sum("list-type" in request.query for request in source.requests) == 1
    expected = {path.name: path.read_bytes() for path in (tmp_path / "local").iterdir()}
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == expected
    bucket = store.bucket(files)
    shardline.ray.pack(f"s3://{bucket}/data", f"s3://{bucket}/out", labels="folder", shard_size="40KB")
    assert store.objects(bucket, "out/") == expected
    with pytest.raises(FileExistsError, match="with overwrite=True"):
        shardline.ray.pack(files, f"s3://{bucket}/out")
    with pytest.raises(ValueError, match="--shardsize"):
        shardline.ray.pack(files, tmp_path / "no", shardsize=1)


def test_parquet_is_indexed_in_place_and_read_by_actors(store, tmp_path):
    source = tables.write_photos(tmp_path / "source", files=4)
    tool("pack", source, tmp_path / "local", "--in-place", "--shuffle-buffer", "150KB")
    shardline.ray.pack(source, tmp_path / "index", in_place=True, shuffle_buffer="150KB")
    assert files_of(tmp_path / "index") == files_of(tmp_path / "local")
    assert shardline.ray.pack(tmp_path / "index", tmp_path / "tars", shard_size="200KB")["samples"] == 60
    assert contents(tmp_path / "tars") == contents(source)
    options = {"fields": {"x": sl.Image("image", size=8), "y": sl.Int("label")}, "shuffle": True}
    for data in (source, tmp_path / "index"):
        with shardline.ray.Loader(data, 6, actors=2, **options) as served:
            assert_same(list(served), list(sl.Loader(data, 6, **options)))


def test_chats_are_packed_and_read_by_actors(store, tmp_path):
    vision_models.saved("qwen3_vl", model := tmp_path / "model")
    local = vision_models.pack(vision_models.chats(20, [0, 0, 0, 0, 2]), model, tmp_path / "local")
    shardline.ray.pack(
        f"{local}.parquet", tmp_path / "s", tokenizer=model, chat_column="messages", no_shuffle=True
    )
    assert contents(tmp_path / "s") == contents(local)
    rows = sl.Packed(local, 200, vision=sl.VisionConfig.from_pretrained(model))
    with shardline.ray.Loader(rows, 2, actors=2, fields=sl.vision_lm()) as served:
        assert_same(list(served), list(sl.Loader(rows, 2, fields=sl.vision_lm())))
        assert served.stats().image_tokens > 0


def test_keywords_mean_what_the_flags_do(store, tmp_path):
    write_files(tmp_path / "files", {f"{n}.bin": b"x" * n for n in range(9)} | {"junk.log": b""})
    (table := tmp_path / "table.txt").write_text("".join(f"{n}.bin\t{n % 2} 7\n" for n in range(9)))
    flags = [
        "--labels",
        table,
        "--no-header",
        "--delimiter=tab",
        "--label-column=2",
        "--label-separator=space",
    ]
    flags += ["--exclude=*.log", "--require=bin,cls.npy", "--seed=5", "--keys=last-dot", "--shard-size=9KB"]
    keywords = {
        "labels": table,
        "no_header": True,
        "delimiter": "tab",
        "label_column": 2,
        "label_separator": "space",
    }
    keywords |= {
        "exclude": "*.log",
        "require": "bin,cls.npy",
        "seed": 5,
        "keys": "last-dot",
        "shard_size": 9000,
    }
    expected = tool_json("pack", tmp_path / "files", tmp_path / "a", *flags)
    assert shardline.ray.pack(tmp_path / "files", tmp_path / "b", **keywords, join=False) == expected
    assert (tmp_path / "a/shardline.json").read_text() == (tmp_path / "b/shardline.json").read_text()
    with pytest.raises(ValueError, match=r"no_shuffle=True.* cannot be used with .*seed="):
        shardline.ray.pack(tmp_path / "files", tmp_path / "c", no_shuffle=True, seed=1)


def test_columns_layers_and_files_work_on_ray(store, tmp_path):
    files = {
        f"{n}.{ext}": data
        for n in range(40)
        for ext, data in (("json", f'{{"x": {n}, "y": 0.5}}'), ("big", bytes([n]) * 300_000))
    }
    shardline.ray.pack(write_files(tmp_path / "files", files), tmp_path / "s", shard_size="2MB", column="x")
    assert {"x", "y"} < set(shardline.ray.index(tmp_path / "s", columns=["y"])["columns"])
    captions = write_files(tmp_path / "captions", {f"{n}.txt": f"text {n}" for n in range(40)})
    tool("layer", tmp_path / "s", captions, tmp_path / "layer")
    data = sl.Dataset(tmp_path / "s").join(tmp_path / "layer")
    fields = {"text": sl.Text("txt"), "file": sl.File("big")}
    with shardline.ray.Loader(data.subset(data.column("x") < 9), 9, fields=fields, actors=2) as loader:
        (batch,) = loader
    found = {text: file.read(2) for text, file in zip(batch["text"], batch["file"], strict=True)}
    assert found == {f"text {n}": bytes([n, n]) for n in range(9)}


def test_index_and_verify_agree_with_the_commands(store, copied):
    manifest = (copied / "shardline.json").read_bytes()
    for path in [copied / "shardline.json", *copied.glob("*.slx")]:
        path.unlink()
    assert shardline.ray.index(copied)["kept_shards"] == 0
    assert (copied / "shardline.json").read_bytes() == manifest
    assert shardline.ray.verify(copied) == tool_json("verify", copied)
    for number in (1, 4):
        os.truncate(copied / f"shard-00000{number}.tar", 9999)
    with pytest.raises(sl.DataError, match=r"2 faults:\n.*000001.*\n.*000004"):
        shardline.ray.verify(copied)


@pytest.fixture(scope="module")
def varied(store, tmp_path_factory):
    with sl.Writer(folder := tmp_path_factory.mktemp("varied") / "s", classes="abc") as writer:
        for n in range(197):
            jpeg = encoded(picture(30 + n % 9, 30, n), "JPEG")
            writer.write(
                {
                    "__key__": n,
                    "jpg": jpeg,
                    "cls": n % 3,
                    "bin": payload(n, 1 + n % 50),
                    "txt": "t" * n if n % 7 else None,
                }
            )
    return f"s3://{store.bucket(folder)}/data"


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, dict | list):
        assert type(ours) is type(theirs) and len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_same(ours[key], theirs[key])
    else:
        assert ours == theirs


FIELDS = {
    "image": sl.Image(size=16, crop="random_resized", hflip=0.5),
    "whole": sl.Image(),
    "label": sl.Int("cls"),
    "tokens": sl.Array("bin", raw_dtype="uint8", dtype="int64", pad=-1),
    "text": sl.Text("txt", default=None),
}


def test_a_batch_transform_and_pad_are_as_without_actors(varied):
    options = {
        "fields": FIELDS,
        "rank": 1,
        "world_size": 2,
        "batch_transform": lambda it: [it["label"] + it["__seed__"]],
    }
    local = sl.Loader(varied, 6, **options)
    with shardline.ray.Loader(varied, 6, actors=2, **options) as served:
        assert_same(*([[batch, it.pad] for batch in it] for it in (served, local)))
        assert served.pad.any()


def test_a_killed_actor_changes_nothing_in_the_batches(varied):
    options = {"fields": FIELDS, "shuffle": True, "rank": 1, "world_size": 2}
    local = sl.Loader(varied, 6, **options)
    with shardline.ray.Loader(varied, 6, actors=3, **options) as served:
        iterator = iter(served)
        first = list(itertools.islice(iterator, 3))
        assert len({it.ppid() for it in ours("Actor")}) == 2
        ours("Actor")[0].kill()
        assert_same(first + list(iterator), list(local))
        assert served.state_dict() == local.state_dict()
        next(iter(local))
        state = local.state_dict()
        for loader in (served, local):
            loader.load_state_dict(state)
        assert_same(served.peek(), local.peek())
        assert_same(list(served), list(local))
    eventually(lambda: not ours("Actor"))


def test_members_and_transforms_come_as_they_do_locally(varied):
    with shardline.ray.Loader(varied, 7, actors=2) as served:
        batches, local = list(served), list(sl.Loader(varied, 7))
        assert_same(batches, local)
        assert [list(it) for it in batches] == [list(it) for it in local]
    jitter = T.ColorJitter(0.5)

    def transform(sample):
        if sample["__index__"] == 5:
            raise sl.Skip
        return {"image": jitter(sample["image"]), "label": sample["label"]}

    options = {
        "fields": {name: FIELDS[name] for name in ("image", "label")},
        "shuffle": True,
        "transform": transform,
    }
    with shardline.ray.Loader(varied, 8, actors=2, **options) as served:
        assert_same(list(served), list(sl.Loader(varied, 8, num_workers=1, **options)))
        assert served.stats().bad_samples == 1
    with (
        shardline.ray.Loader(varied, 8, actors=1, fields={"x": sl.Int("txt")}) as served,
        pytest.raises(sl.DataError, match='sample "0"'),
    ):
        list(served)


@pytest.mark.parametrize("flat", [False, True])
def test_a_blend_of_tokens_resumes_with_other_shares(store, tmp_path, flat):
    folder = write_unevenly(tmp_path / "s", documents(random_lengths(0, 900, 9)), 0, 40)
    data = sl.Dataset(f"s3://{store.bucket(folder)}/data", cache=tmp_path / "cache")
    sources = {"packed": sl.Packed(data, 32, too_long="split"), "windows": sl.Windows(data, 32)}
    options = {"fields": {**sl.causal_lm("mask.npy", flat), "bounds": sl.Boundaries()}, "shuffle": True}
    first = sl.Loader(sl.Blend(sources), 6, steps=20, **options)
    first.seek(7)
    later = sl.Blend(sources, shares={"packed": 5, "windows": 1})
    local = sl.Loader(later, 6, steps=20, **options)
    with shardline.ray.Loader(later, 6, steps=20, actors=2, **options) as served:
        assert_same(served.peek(), local.peek())
        for loader in (served, local):
            loader.load_state_dict(first.state_dict())
        assert_same(list(served), list(local))
        assert served.state_dict() == local.state_dict()
        assert served.stats().tokens == local.stats().tokens > 0


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"order": lambda epoch, rng, rows: rng.choice(rows, 9 + epoch)}]
)
def test_actors_follow_an_append_and_an_order(store, tmp_path, options):
    rows = sl.Packed(write_unevenly(tmp_path / "s", documents(random_lengths(0, 90, 9)), 0, 40), 32)
    local = sl.Loader(rows, 4, **options)
    with shardline.ray.Loader(rows, 4, actors=2, **options) as served:
        running = [iter(served), iter(local)]
        assert_same(*map(next, running))
        with sl.Writer(tmp_path / "s", append=True) as writer:
            writer.write({"__key__": "new", "tokens.npy": np.arange(70, dtype="u2")})
        assert served.refresh() == local.refresh() > 0
        assert_same(*map(list, running))
        assert_same(list(served), list(local))


@pytest.mark.parametrize("has_video", [False, True])
def test_buckets_of_sound_and_video_come_as_they_do_locally(store, tmp_path, has_video):
    film = media.film(np.arange(20) / 10)
    sounds = [media.by_soundfile(media.voice(0.01 * (n + 1), 8000), 8000, "FLAC") for n in range(41)]
    folder = write_samples(tmp_path / "s", [{"flac": it, "mp4": film} for it in sounds])
    fields = {"sound": sl.Audio(rate=4000)} | ({"clip": sl.Video(frames=2, seconds=1)} if has_video else {})
    options = {"fields": fields, "buckets": sl.Buckets("flac.seconds", budget=1, window=9), "shuffle": True}
    local = sl.Loader(folder, 8, rank=1, world_size=2, **options)
    with shardline.ray.Loader(folder, 8, rank=1, world_size=2, actors=2, **options) as served:
        assert_same(list(served), list(local))
        assert served.stats().padding == local.stats().padding > 0


@pytest.mark.parametrize("rows", [sl.Timesteps, lambda data: sl.Clips(data, seconds=0.5)])
def test_steps_and_clips_come_as_they_do_locally(store, tmp_path, rows):
    episode = {"mp4": media.film(np.arange(15) / 10), "action.npy": np.arange(15)}
    data = rows(write_samples(tmp_path / "s", [episode] * 3))
    timing = {"offsets": [-1, 0]} if rows is sl.Timesteps else {"frames": 2}
    options = {"fields": {"x": sl.Video(size=16, **timing), "y": sl.Array("action.npy")}, "shuffle": True}
    with shardline.ray.Loader(data, 4, actors=2, **options) as served:
        assert_same(list(served), list(sl.Loader(data, 4, **options)))


@pytest.mark.parametrize("transform", [None, dict])
def test_fields_written_in_python_run_in_the_actors(numbered, transform):
    class Drawn(sl.Field):
        def decode(self, data, rng):
            if int(data) == 7:
                raise sl.Skip
            return {"label": int(data), "draw": rng.random()}

    class Halves(sl.Field):
        def decode(self, data, rng):
            return np.array([len(data) / 2, rng.random()])

    data = sl.Dataset([sl.Dataset(numbered).subset(range(20)), sl.Dataset(numbered).subset(range(90, 99))])
    options = {"fields": {"a": Drawn("cls"), "b": Halves("bin")}, "transform": transform, "max_skipped": 1}
    with shardline.ray.Loader(data, 8, actors=2, shuffle=True, **options) as served:
        for ours, local in zip(served, sl.Loader(data, 8, shuffle=True, **options), strict=True):
            assert ours["a"] == local["a"] and ours["b"].tolist() == local["b"].tolist()
        assert served.stats().bad_samples == 1


def test_secrets_reach_actors_and_tasks(server, numbered):
    shutil.copytree(numbered, server.folder / "data")
    server.script = lambda request: None if request.headers["Authorization"] == "Bearer TOKEN" else 403
    data = sl.Dataset(f"{server.url}/data", storage_options={"token": "TOKEN"}).subset(range(20))
    assert ray.get(ray.remote(lambda given: len(given)).remote(data)) == 20
    assert ray.get(ray.remote(lambda: len(data)).remote()) == 20
    with shardline.ray.Loader(data, 10, actors=1) as loader:
        assert [len(it["__key__"]) for it in loader] == [10, 10]


def test_a_bucketed_blend_of_joined_subsets_gives_its_images_as_it_does_locally(store, tmp_path):
    photos = [{"0.jpg": encoded(picture(20 + n, 40, n), "JPEG")} for n in range(40)]
    base = write_samples(tmp_path / "base", photos)
    boxes = write_samples(tmp_path / "boxes", [{"json": [[n, 1, 9, 9]]} for n in range(40)])
    tool("layer", base, boxes, tmp_path / "layer")
    data = sl.Dataset(f"s3://{store.bucket(base)}/data", cache=tmp_path / "cache").join(tmp_path / "layer")
    blend = sl.Blend({"narrow": data.subset(range(20)), "wide": data.subset(range(20, 40))})
    fields = {
        "image": sl.Image("0.jpg", size="bucket", crop="cover", hflip=0.5),
        "boxes": sl.Boxes("json", like="image"),
        "views": sl.Image("0.jpg", size=8, crop="random_resized", views=2, augment=[RandAugment()]),
        "pages": sl.Images("jpg", size=8),
    }
    buckets = sl.Buckets("aspect", sizes=[(16, 8), (8, 16)], window=16)
    options = {"fields": fields, "buckets": buckets, "shuffle": True}
    local = sl.Loader(blend, 4, **options)
    with shardline.ray.Loader(blend, 4, actors=2, **options) as served:
        assert_same(list(served), list(local))
        with served.replace(batch_size=2) as smaller:
            assert_same(smaller.peek(), local.replace(batch_size=2).peek())


def test_the_source_is_read_once_and_stats_cover_the_actors(store, tmp_path):
    folder = write_numbered(tmp_path / "s", 4096, size=5000)
    with shardline.ray.Loader(
        f"s3://{store.bucket(folder)}/data", 16, actors=2, shuffle=True, arrays="numpy"
    ) as served:
        assert np.array_equal(
            np.sort(np.concatenate([batch["__index__"] for batch in served])), np.arange(4096)
        )
        stats = served.stats()
    assert 1 <= stats.remote_bytes / (4096 * 6656) < 1.1
    assert stats.network_bytes > 4096 * 5000 and "from actors" in str(stats)


def test_the_ray_train_example(varied, tmp_path):
    sys.path.insert(0, str(ROOT / "examples"))
    import with_ray_train

    ray.cloudpickle.register_pickle_by_value(with_ray_train)
    result = with_ray_train.fit(varied, str(tmp_path))
    assert result.metrics["samples"] == 3 * 99
    with result.checkpoint.as_directory() as folder:
        assert torch.load(f"{folder}/state.pt")["loader"]["epoch"] == 3


@pytest.mark.parametrize("kind", ["text", "parquet", "tar", "small"])
def test_sources_that_are_copied_give_the_commands_bytes(store, tmp_path, kind):
    texts, source = corpus.texts(2000), tmp_path / "in"
    options = {"shuffle_buffer": "2GB" if kind == "small" else "80KB", "shard_size": "200KB"}
    if kind == "text":
        write_files(
            source, {"a.jsonl": corpus.lines(texts), "b.jsonl.gz": gzip.compress(corpus.lines(texts))}
        )
        options["tokenizer"] = corpus.saved(corpus.train_tokenizer(), tmp_path / "t.json")
    elif kind == "tar":
        write_tar(source / "a.tar.gz", {f"{n}.bin": payload(n) for n in range(300)}, "w:gz")
    else:
        source.mkdir()
        table = pyarrow.table({"text": texts, "label": [f"c{n // 700}" for n in range(2000)]})
        pyarrow.parquet.write_table(table, source / "a.parquet", row_group_size=50)
    bucket = store.bucket(source)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    expected = tool_json("pack", f"s3://{bucket}/data", tmp_path / "local", *flags)
    assert shardline.ray.pack(f"s3://{bucket}/data", f"s3://{bucket}/out", **options) == expected
    assert expected["shards"] > 3 and store.objects(bucket, "out/") == corpus.files_of(tmp_path / "local")


def test_a_bad_record_on_a_worker_names_its_line(store, tmp_path):
    write_files(tmp_path, {"a.jsonl": corpus.lines([{"ids": [1, 2]}] * 900) + b"{"})
    with pytest.raises(sl.DataError, match=r"a\.jsonl, line 901: .* skip_bad=True"):
        shardline.ray.pack(tmp_path / "a.jsonl", tmp_path / "out", tokens_column="ids", shuffle_buffer="4KB")
