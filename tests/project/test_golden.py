"""What users have stored must mean the same in every release. Nothing in `golden/` may change."""

import hashlib
import itertools
import json
import re
import shutil

import numpy as np
import pyarrow.parquet
import pytest

import corpus
import media
import shardline as sl
from helpers import ROOT, indices, load, tool, write_files, write_samples
from shardline import augment

GOLDEN = ROOT / "tests/golden"
FILM = media.film(np.arange(30) / 10)


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def observed(shards):
    """Each PNG numbers its own pixels, which gives away crops and flips."""
    dataset = sl.Dataset(shards)
    resumed = load(dataset, 2, shuffle=True, seed=7)
    resumed.load_state_dict(json.loads((GOLDEN / "state.json").read_text()))
    found = {
        "keys": [it["__key__"] for it in dataset],
        "classes": dataset.classes,
        "resumed": indices(resumed),
    }
    for crop, size in [("random_resized", 16), ("random", 5)]:
        fields = {"image": sl.Image(size=size, crop=crop, hflip=0.5), "mask": sl.Mask("png", like="image")}
        found[crop] = load(dataset, 6, fields=fields, seed=7).peek()["mask"][:, [0, -1], [0, -1]].tolist()
    found["seeds"] = load(dataset, 3, seed=7, transform=lambda it: it["__seed__"]).peek().tolist()
    found["windows"] = digest(
        load(dataset, 6, fields={"x": sl.Array("png", raw_dtype="uint8", length=9, truncate="random")})
        .peek()["x"]
        .tolist()
    )
    found["stream"] = indices(load(sl.Dataset(shards, stream=True), 6, shuffle=True, seed=7))
    return found


@pytest.mark.parametrize("shards", ["shards", "index-2/shards"])
def test_the_stored_dataset_and_state_mean_what_they_did(shards):
    expected = json.loads((GOLDEN / "expected.json").read_text())
    # The entries that begin with a size are the orders of a `Mix`, whose states now migrate to a `Blend`.
    assert observed(GOLDEN / shards) == {name: it for name, it in expected.items() if not name[0].isdigit()}


def test_the_orders_of_long_datasets_are_what_they_were(numbered):
    """These datasets are long enough to have runs: a few in each strand, and very many."""
    data, found = sl.Dataset(numbered), {}
    # Subsets are joined as they are, whereas whole datasets would have their shards listed one by one.
    whole = data.subset(range(len(data)))
    for copies, shuffle in itertools.product((30, 10_000), (False, True, "full")):
        loader = load(
            sl.Dataset([whole] * copies), 100, shuffle=shuffle, seed=7, rank=1, world_size=3, steps=60
        )
        loader.set_epoch(5)
        found[f"{copies} {shuffle}"] = digest([loader.samples_at(step) for step in range(60)])
    assert found == json.loads((GOLDEN / "long-orders.json").read_text())


@pytest.mark.parametrize("kind", ["epochs", "steps", "buckets"])
def test_the_state_of_a_mix_goes_on_in_a_blend(kind, caplog):
    saved = json.loads((GOLDEN / "mix-states.json").read_text())[kind]
    data = sl.Dataset(GOLDEN / "index-2/shards")
    options = {"steps": {"steps": 10}, "buckets": {"buckets": sl.Buckets("width", window=4)}}.get(kind, {})

    def resumed(state):
        amounts = {"repeats" if kind == "buckets" else "shares": {"all": 2, "two": 1}}
        blend = sl.Blend({"all": data, "two": data.subset([1, 4])}, **amounts)
        loader = load(blend, 2, shuffle=True, seed=7, **options)
        loader.load_state_dict(state)
        return loader

    loader = resumed(saved["state"])
    assert (loader.epoch, loader.step) == (saved["epoch"], saved["step"])
    # A window of buckets that has begun is drawn again from its start.
    assert loader.samples_seen == saved["samples_seen"] - (2 if kind == "buckets" else 0)
    again = resumed(loader.state_dict())
    assert caplog.text.count("Mix of the same sources") == 1
    batches = [batch for _ in range(4) for batch in loader]
    assert indices(batches) == indices(batch for _ in range(4) for batch in again)
    drawn = [int(n) for it in batches for n in it["__index__"][it["__source__"] == 0]]
    assert set(drawn) == set(range(6))


def test_the_state_of_a_mix_with_other_amounts_loads_only_when_it_is_vouched_for():
    saved = json.loads((GOLDEN / "mix-states.json").read_text())["epochs"]
    data = sl.Dataset(GOLDEN / "index-2/shards")
    blend = sl.Blend({"all": data, "two": data.subset([1, 4])}, shares={"all": 1, "two": 3})
    loader = load(blend, 2, shuffle=True, seed=7)
    with pytest.raises(ValueError, match=r'same amounts.*"blend": "mix"'):
        loader.load_state_dict(saved["state"])
    loader.load_state_dict({**saved["state"], "blend": "mix"})
    assert loader.samples_seen == saved["samples_seen"]


def test_pack_writes_the_same_bytes(tmp_path):
    tool("unpack", GOLDEN / "shards", tmp_path / "files")
    tool(
        "pack",
        tmp_path / "files",
        tmp_path / "shards",
        "--exclude",
        "*.cls",
        "--labels",
        "folder",
        "--shard-size",
        "8KB",
    )
    for stored in [*(GOLDEN / "shards").glob("*.tar"), *(GOLDEN / "index-2/shards").iterdir()]:
        assert (tmp_path / "shards" / stored.name).read_bytes() == stored.read_bytes(), stored
    assert np.array_equal(
        load(tmp_path / "shards", 1, fields={"x": sl.Mask("png")}).peek()["x"].ravel(), np.arange(256)
    )


def test_stored_columns_layers_and_subsets_mean_what_they_did():
    base = sl.Dataset(GOLDEN / "index-2/shards")
    joined = base.join(GOLDEN / "index-2/layer", missing="keep").load_subset(GOLDEN / "index-2/kept.subset")
    loader = load(joined, 2, shuffle=True, seed=7, fields={"text": sl.Text("txt", default=None)})
    found = {
        "table": joined.table().to_pydict(),
        "state": loader.state_dict(),
        "texts": [it["text"] for it in loader],
    }
    assert found == json.loads((GOLDEN / "index-2/expected.json").read_text())


def test_stored_indexes_in_place_give_the_values_of_their_sources(tmp_path):
    folder = shutil.copytree(GOLDEN / "in-place", tmp_path / "in-place")
    for name in ("rows", "tokens"):
        tool("index", folder / f"{name}-index", "--source", folder / name)
    batch = load(folder / "rows-index", 6, fields={"blob": sl.Bytes("blob"), "n": sl.Int("n")}).peek()
    expected = pyarrow.parquet.read_table(folder / "rows").to_pydict()
    assert {"blob": [bytes(it) for it in batch["blob"]], "n": batch["n"].tolist()} == expected
    windows = sl.Windows(folder / "tokens-index", 11, regroup=0)
    tokens = load(windows, len(windows), fields={"x": sl.Tokens()}).peek()["x"]
    assert np.array_equal(tokens.ravel(), np.fromfile(folder / "tokens/corpus.bin", "<u2"))


def observed_rows_and_buckets(folder):
    """The documents follow from arithmetic alone, so their shards need not be kept."""
    with sl.Writer(folder, columns=["n"]) as writer:
        for number in range(3000):
            length = 1 + number**2 % 97
            tokens = np.arange(length, dtype="<u2") + number
            writer.write({"__key__": number, "tokens.npy": tokens, "json": {"n": length}})
    data = sl.Dataset(folder)
    views = {
        f"{kind.__name__} {regroup}": kind(data, 48, regroup=regroup, **options)
        for kind, options in [(sl.Windows, {"overlap": 1}), (sl.Packed, {})]
        for regroup in (0, 5)
    }
    changes = {100: dict(zip(views, [1, 0, 2, 4], strict=True))}
    samples = sl.Blend({"all": data, "few": data.subset(range(700))}, shares={"all": 2, "few": 1})
    orders = {
        **{name: (view, None) for name, view in views.items()},
        "blend": (sl.Blend(views, changes=changes), None),
        "buckets": (data, sl.Buckets("n", window=100)),
        "budget": (data, sl.Buckets("n", budget=20_000, power=2, window=100)),
        "blended budget": (samples, sl.Buckets("length", budget=300, window=100)),
    }
    found = {}
    for name, (rows, buckets) in orders.items():
        field = sl.Array("tokens.npy", pad=0) if buckets else sl.Tokens()
        options = {"shuffle": True, "seed": 7, "rank": 1, "world_size": 3, "steps": 150}
        loader = load(rows, 8, fields={"tokens": field}, buckets=buckets, **options)
        loader.set_epoch(1)
        batches = [it["tokens"].tolist() for it in itertools.islice(loader, 77)]
        found[name] = {"batches": digest(batches), "state": loader.state_dict()}
    return found


def test_rows_of_tokens_blends_and_buckets_are_what_they_were(tmp_path):
    assert observed_rows_and_buckets(tmp_path) == json.loads((GOLDEN / "orders.json").read_text())


def observed_chats(folder):
    """The first token of each chat is its number. Its images follow from arithmetic alone."""
    samples = []
    for number in range(900):
        sizes = [(5 + (number * 7 + at) % 60, 5 + number**2 % 45) for at in range(number % 3)]
        tokens = np.array([10 + number, *[7] * len(sizes), *[8] * (number**2 % 11)], "<u2")
        samples.append(
            {"tokens.npy": tokens, **{f"{at}.png": np.zeros(it, "u1") for at, it in enumerate(sizes)}}
        )
    data, found = write_samples(folder, samples), {}
    vision = sl.VisionConfig(
        "qwen2_vl", 7, (0.5,) * 3, (0.5,) * 3, "bicubic", 7, 2, 2, 196, 1960, None, None, None
    )
    for regroup in (0, 5):
        loader = load(
            sl.Packed(data, 24, vision=vision, too_long="drop", regroup=regroup),
            8,
            shuffle=True,
            seed=7,
            rank=1,
            world_size=3,
        )
        batches = [it["tokens"].tolist() for it in itertools.islice(loader, 15)]
        found[f"regroup {regroup}"] = {"batches": digest(batches), "state": loader.state_dict()}
    return found


def test_rows_of_chats_are_what_they_were(tmp_path):
    assert observed_chats(tmp_path / "s") == json.loads((GOLDEN / "chats.json").read_text())


def observed_draws(folder):
    """Places, and the mean levels of each quarter of a view, which any other draw would move."""
    y, x = np.mgrid[:24, :32]
    data = write_samples(folder, [{"png": np.stack([8 * x, 10 * y, 40 + x * y // 4], -1).astype("u1")}] * 2)
    steps = {
        "colour": [
            augment.ColorJitter(0.4, 0.4, 0.4, 0.2),
            augment.Grayscale(p=0.3),
            augment.Solarize(99, 0.5),
        ],
        "policies": [augment.RandAugment(2, 20), augment.TrivialAugment(p=0.5)],
        "erasing": [augment.RandomErasing(0.7)],
    }
    fields = {name: sl.Image(views=4, augment=it) for name, it in steps.items()}
    fields["zoomed"] = sl.Image(size=40, crop="pad", zoom=(0.3, 2), hflip=0.5, vflip=0.5, views=4)
    batch = load(data, 2, fields={**fields, "matrix": sl.Geometry("zoomed")}, seed=7).peek()
    means = {name: np.stack(batch[name]).reshape(8, 3, 2, 12, 2, 16).mean((3, 5)) for name in steps}
    return {"matrix": batch["matrix"].astype(float), **means}


def test_the_draws_of_views_and_augmentations_are_what_they_were(tmp_path):
    expected = json.loads((GOLDEN / "draws.json").read_text())
    for name, found in observed_draws(tmp_path / "s").items():
        assert np.allclose(found.ravel(), expected[name], rtol=0, atol=0.01 if name == "matrix" else 1), name


def observed_recordings_and_pages(folder):
    """A sound counts its own samples, and a picture its pixels, which gives away where each was cut."""
    samples = []
    for number in range(24):
        height, width = 8 + number % 5, 8 + number % 7
        pixels = np.arange(height * width, dtype="u1").reshape(height, width)
        ramp = media.by_soundfile(np.arange(800, dtype="i2")[:, None], 8000, "WAV")
        samples.append(
            {"wav": ramp, "0.png": pixels, "1.png": pixels, "mp4": FILM, "txt": b"\xff" * (number == 9)}
        )
    data = write_samples(folder, samples)
    first = lambda field, **options: load(
        data, 6, fields={"x": field}, shuffle=True, seed=7, **options
    ).peek()
    clips = first(sl.Video(frames=1, seconds=0.1))
    sizes = sl.Buckets("0.png.aspect", sizes=[(4, 4), (4, 6), (6, 4)], window=12)
    shaped = load(
        data, 3, fields={"x": sl.Image("0.png", size="bucket")}, buckets=sizes, shuffle=True, seed=7
    )
    skipping = {
        "fields": {"x": sl.Text("txt")},
        "on_error": "skip",
        "max_skipped": 1,
        "shuffle": True,
        "seed": 7,
    }
    return {
        "sounds": first(sl.Audio("wav", seconds=0.01, crop="random", dtype="int16"))["x"][:, 0].tolist(),
        "clips": np.round(10 * clips["x_times"].ravel()).tolist(),
        "pages": first(sl.Images("png", size=3, crop="random", hflip=0.5))["x"][:, 0, 0, 0].tolist(),
        "seed of a step": first(sl.Bytes("txt"), batch_transform=lambda it: it["__seed__"]),
        "aspect buckets": [[it["__index__"].tolist(), list(it["x"].shape[2:])] for it in shaped],
        "substitutes": indices(load(data, 3, **skipping)),
        "substitutes in buckets": indices(load(data, 3, buckets=sl.Buckets("0.png.width"), **skipping)),
    }


def test_the_draws_of_recordings_pages_and_substitutes_are_what_they_were(tmp_path):
    assert observed_recordings_and_pages(tmp_path / "s") == json.loads(
        (GOLDEN / "recordings.json").read_text()
    )


def observed_parts(folder):
    """The stored recordings have seek tables. The sound counts its own samples, and the video its frames."""
    sound, video = sl.Audio(dtype="int16", speed=(0.5, 1)), sl.Video(frames=2, seconds=0.4)
    cases = {
        "segments": (sl.Clips(folder), {"x": sound, "text": sl.Text("txt")}),
        "grid": (sl.Clips(folder, seconds=1, ext="mp4"), {"x": video}),
        "steps": (sl.Timesteps(folder), {"x": sl.Video(offsets=[-1, 0])}),
    }
    found = {}
    for name, (rows, fields) in cases.items():
        loader = load(rows, 3, fields=fields, shuffle=True, seed=7, rank=1, world_size=2)
        batch = next(iter(loader))
        if name == "segments":
            values = [batch["text"], batch["x_length"].tolist(), np.round(batch["x"][:, 100], -2).tolist()]
        else:
            values = [[media.number_in(frame) for frame in row] for row in batch["x"]]
        found[name] = {"rows": batch["__index__"].tolist(), "values": values, "state": loader.state_dict()}
    return found


def test_stored_seek_tables_and_the_orders_of_parts_are_what_they_were():
    assert observed_parts(GOLDEN / "parts") == json.loads((GOLDEN / "parts.json").read_text())


def observed_growth(folder):
    """Each run takes some steps, and goes on after an append. The last one goes on as a blend."""

    def append(numbers):
        with sl.Writer(folder, append=folder.exists()) as writer:
            for number in numbers:
                writer.write(
                    {"__key__": number, "tokens.npy": np.arange(1 + number**2 % 23, dtype="<u2") + number}
                )

    def take(data, state, options):
        loader = load(
            data, 4, fields={"x": sl.Tokens(), "at": sl.Positions()}, seed=7, rank=1, world_size=2, **options
        )
        if state:
            loader.load_state_dict(state)
        batches = [
            [it["x"].tolist(), it["at"].tolist()] for it in itertools.islice(loader, 30 if state else 5)
        ]
        return {"batches": digest(batches), "state": loader.state_dict()}

    joined, chosen = {"shuffle": True, "steps": 99}, range(0, 200, 3)
    blend = lambda: sl.Blend(
        {"a": sl.Packed(folder, 32, multiple_of=4), "b": sl.Packed(few, 32, multiple_of=4)}
    )
    runs = {
        "packed": (lambda: sl.Packed(folder, 32, multiple_of=4), joined),
        "blend": (blend, joined),
        "listed": (lambda: sl.Documents(folder, 32), {"order": lambda *_: np.arange(90) ** 2 % 200}),
    }
    append(range(200))
    few = sl.Documents(folder).subset(chosen)
    states = {name: take(data(), None, options)["state"] for name, (data, options) in runs.items()}
    append(range(200, 260))
    found = {name: take(data(), states[name], options) for name, (data, options) in runs.items()}
    return {**found, "before": states, "packed, then a blend": take(blend(), states["packed"], joined)}


def test_the_orders_after_an_append_are_what_they_were(tmp_path):
    assert observed_growth(tmp_path / "s") == json.loads((GOLDEN / "growth.json").read_text())


def pack_tokens(folder):
    """The buffer is small enough for several piles."""
    rows = [
        {"ids": list(range(n, n + 1 + n**2 % 41)), "mask": [n % 2] * (1 + n**2 % 41)} for n in range(1, 120)
    ]
    source = write_files(folder / "in", {"a.jsonl": corpus.lines(rows)})
    flags = "--tokens-column=ids", "--mask-column=mask", "--end-token=0", "--shuffle-buffer=8KB"
    tool("pack", source, folder / "tokens", *flags)
    return folder / "tokens"


def labels_as_stored(batch, data):
    """A repeated row has no labels, so it is given those that it has in its own turn."""
    labels = batch["labels"].tolist()
    for row in np.flatnonzero(batch["__pad__"]):
        assert set(labels[row]) == {-100}
        alone = load(data, 1, fields={"x": sl.Labels("mask.npy")})
        alone.seek(int(batch["__index__"][row]))
        labels[row] = alone.peek()["x"][0].tolist()
    return labels


def observed_tokens(shards):
    rows = {it: sl.Packed(shards, 24, too_long=it) for it in ("split", "truncate", "drop")}
    found = {}
    for name, data in {
        **rows,
        "blend": sl.Blend(rows, repeats=dict(zip(rows, [1, 2, 3], strict=True))),
    }.items():
        for shuffle in (False, True, "full"):
            loader = load(
                data, 4, fields=sl.causal_lm("mask.npy"), shuffle=shuffle, seed=7, rank=1, world_size=2
            )
            batches = [
                [batch["input_ids"].tolist(), labels_as_stored(batch, data), batch["position_ids"].tolist()]
                for batch in loader
            ]
            found[f"{name} {shuffle}"] = digest([batches, loader.state_dict()])
    return found


def test_stored_tokens_are_what_pack_writes_and_mean_what_they_did(tmp_path):
    assert corpus.files_of(pack_tokens(tmp_path)) == corpus.files_of(GOLDEN / "tokens")
    assert observed_tokens(GOLDEN / "tokens") == json.loads((GOLDEN / "tokens.json").read_text())


def test_the_index_is_as_its_page_shows(tmp_path):
    with sl.Writer(tmp_path) as writer:
        writer.write({"__key__": "a", "cls": 7})
    index = (tmp_path / "shard-000000.tar.slx").read_bytes()
    shown = re.findall(r"^((?:[0-9a-f]{2} )+) |^(\{.*)", (ROOT / "docs/index-format.md").read_text(), re.M)
    assert b"".join(bytes.fromhex(digits) + text.encode() for digits, text in shown) == index


def test_a_newer_format_is_refused(tmp_path):
    manifest = shutil.copytree(GOLDEN / "shards", tmp_path / "shards") / "shardline.json"
    manifest.write_text('{"version": 3, "shards": "anything"}')
    with pytest.raises(sl.DataError, match=r"format version 3.*upgrade Shardline"):
        sl.Dataset(manifest)
