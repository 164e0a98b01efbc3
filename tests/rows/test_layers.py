"""`shardtool layer` and `Dataset.join`."""

import csv
import gzip
import io
import json
import lzma
import pickle
import random
import shutil

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardline as sl
from helpers import contents, load, payload, picture, tool, tool_json, write_files, write_samples, write_tar

COUNT = 300
KEYS = [f"{n:05d}" for n in range(COUNT)]
SHUFFLED = random.Random(0).sample(KEYS, COUNT)


def write_base(folder, size=None, **options):
    with sl.Writer(folder, shard_size="2MB" if size else "200KB", **options) as writer:
        for n, key in enumerate(KEYS):
            writer.write({"__key__": key, "bin": payload(n, size), "txt": f"old {key}", "json": {"n": n}})
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base") / "shards", columns=["n"])


def caption(key):
    return f'née "{key}",\non two lines'


def as_csv(rows, **options):
    csv.writer(file := io.StringIO(), **options).writerows(rows)
    return file.getvalue()


def make_source(folder, kind):
    rows = [("key", "caption"), *((key, caption(key)) for key in SHUFFLED)]
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    tables = {
        "a.csv": as_csv(rows),
        "excel.csv": as_csv(rows, delimiter=";").encode("utf-8-sig"),
        "utf16.tsv": as_csv(rows, delimiter="\t").encode("utf-16"),
        "names.csv": as_csv(
            [("file_name", "described"), *((f"./{key}.jpg", text) for key, text in rows[1:])]
        ),
        "a.jsonl": lines,
        "a.jsonl.gz": gzip.compress(lines.encode()),
        "a.json": json.dumps(records, indent=1),
    }
    if kind in tables:
        return write_files(folder, {kind: tables[kind]}) / kind
    if kind == "files":
        return write_files(folder, {f"{key}.txt": text for key, text in rows[1:]} | {".DS_Store": "x"})
    if kind == "tar":
        return write_tar(folder / "a.tgz", {f"./{key}.TXT": text.encode() for key, text in rows[1:]}, "w:gz")
    folder.mkdir()
    for start in range(0, COUNT, 100):
        pq.write_table(pa.Table.from_pylist(records[start : start + 100]), folder / f"{start}.parquet")
    return folder if kind == "parquet" else folder / "*.parquet"


KINDS = "a.csv excel.csv utf16.tsv names.csv a.jsonl a.jsonl.gz a.json files tar parquet glob"


@pytest.mark.parametrize("kind", KINDS.split())
def test_every_source_gives_the_same_layer(base, tmp_path, kind):
    report = tool_json("layer", base, make_source(tmp_path / "source", kind), tmp_path / "layer")
    assert (report["members"], report["replaced"], report["lacking"]["count"]) == ({"txt": COUNT}, ["txt"], 0)
    assert list(contents(tmp_path / "layer").items()) == [
        (key, {"txt": caption(key).encode()}) for key in KEYS
    ]


def test_a_table_of_many_pieces_loses_no_row(base, tmp_path):
    long = lambda key: caption(key) * 3000 + "."
    table = (
        write_files(tmp_path, {"a.csv": as_csv([("key", "text"), *((it, long(it)) for it in SHUFFLED)])})
        / "a.csv"
    )
    tool("layer", base, table, tmp_path / "layer")
    assert contents(tmp_path / "layer") == {key: {"txt": long(key).encode()} for key in KEYS}


def test_img2dataset_s_parquet_gives_captions_scores_and_arrays(base, tmp_path):
    keys = [*SHUFFLED[:250], "99999"]
    table = {
        "caption": [f"new {key}" for key in keys],
        "url": [f"https://example.org/{key}" for key in keys],
        "key": keys,
        "status": ["success"] * 250 + ["failed_to_download"],
        "similarity": [int(key) / 4 for key in keys],
        "Clip": pa.array([[int(key), 0.5] for key in keys], pa.list_(pa.float32())),
    }
    pq.write_table(pa.table(table), tmp_path / "00000.parquet")
    flags = ["--prefix", "new", "--array", "Clip", "--column", "similarity"]
    done = tool("layer", base, tmp_path / "00000.parquet", tmp_path / "layer", *flags)
    assert "50 samples of the base" in done.stderr and '"99999"' in done.stderr

    with pytest.raises(ValueError, match="lacks 50 of the 300"):
        sl.Dataset(base).join(tmp_path / "layer")
    joined = sl.Dataset(base).join(tmp_path / "layer", missing="keep")
    assert joined.column("new.similarity").tolist() == [
        n / 4 if key in keys else None for n, key in enumerate(KEYS)
    ]
    assert joined.column("n").tolist() == list(range(COUNT))
    fields = {"old": sl.Text("txt"), "new": sl.Text("new.txt", default=None)}
    (batch,) = load(joined, COUNT, fields=fields)
    assert batch["old"] == [f"old {key}" for key in KEYS]
    assert batch["new"] == [f"new {key}" if key in keys else None for key in KEYS]
    with pytest.raises(sl.DataError, match=r"no new.txt member"):
        list(load(joined, COUNT, fields={"new": sl.Text("new.txt")}))

    covered = sl.Dataset(base).subset(range(100)).join(tmp_path / "layer", missing="drop")
    (batch,) = load(covered, COUNT, fields={"clip": sl.Array("new.clip.npy")})
    assert batch["__key__"] == sorted(set(keys) & set(KEYS[:100])) and batch["clip"].dtype == np.float32
    assert batch["clip"].tolist() == [[int(key), 0.5] for key in batch["__key__"]]


@pytest.mark.parametrize("size", [None, 40_000], ids=["whole", "by member"])
@pytest.mark.parametrize("way", ["local", "remote", "workers"])
def test_layers_stack_and_leave_the_order_alone(tmp_path, server, size, way):
    write_base(server.folder / "base", size)
    for name, keys in {"one": KEYS[::2], "two": KEYS[::3]}.items():
        write_files(tmp_path / name, {f"{key}.txt": f"{name} {key}" for key in keys})
        tool("layer", server.folder / "base", tmp_path / name, server.folder / name)
    root = server.folder if way == "local" else server.url
    plain = sl.Dataset(f"{root}/base")
    joined = (
        plain.join(f"{root}/one", missing="keep").subset(range(7, 290)).join(f"{root}/two", missing="keep")
    )
    joined = pickle.loads(pickle.dumps(joined))
    text = lambda key: f"{'two' if int(key) % 3 == 0 else 'one' if int(key) % 2 == 0 else 'old'} {key}"

    options = {"fields": {"text": sl.Text("txt"), "n": sl.Int("json", path="n")}, "shuffle": True}
    options |= {"transform": dict, "num_workers": 1} if way == "workers" else {}
    batches = list(load(joined, 16, **options))
    if size and way != "local":
        assert server.sent("000.tar") > 0
    unjoined = load(plain.subset(range(7, 290)), 16, **options)
    assert [batch["__key__"] for batch in batches] == [batch["__key__"] for batch in unjoined]
    for batch in batches:
        assert batch["text"] == list(map(text, batch["__key__"]))
        assert batch["n"].tolist() == list(map(int, batch["__key__"]))
    assert [it["txt"].decode() for it in joined] == list(map(text, KEYS[7:290]))
    assert joined["00012"] == {**plain[12], "txt": b"two 00012"}
    with pytest.raises(ValueError, match="dataset"):
        load(joined, 16, **options).load_state_dict(unjoined.state_dict())


def test_training_on_latents_reads_no_image(server, tmp_path):
    write_base(server.folder / "base", 40_000)
    with sl.Writer(tmp_path / "encoded") as writer:
        for key in SHUFFLED:
            writer.write({"__key__": key, "latent.npy": np.full(9, int(key)), "txt": "unwanted"})
    tool(
        "layer",
        server.folder / "base",
        tmp_path / "encoded",
        server.folder / "latents",
        "--only",
        "latent.npy",
    )
    joined = sl.Dataset(f"{server.url}/base").join(f"{server.url}/latents")
    for batch in load(joined, 32, fields={"x": sl.Array("latent.npy")}, shuffle=True):
        assert batch["x"][:, 0].tolist() == list(map(int, batch["__key__"]))
    assert (
        sum(it.sent for it in server.requests if it.path.startswith("/base") and it.path.endswith(".tar"))
        <= 1
    )
    assert joined[0]["txt"] == b"old 00000"


def test_a_layer_fits_its_own_dataset_alone(base, tmp_path):
    tool("layer", base, make_source(tmp_path / "source", "a.csv"), tmp_path / "layer")
    tool("pack", base, tmp_path / "reshuffled")
    with pytest.raises(ValueError, match="made for another dataset"):
        sl.Dataset(tmp_path / "reshuffled").join(tmp_path / "layer")
    with pytest.raises(ValueError, match="only a whole layer"):
        sl.Dataset(base).join(tmp_path / "reshuffled")
    tool("layer", tmp_path / "reshuffled", tmp_path / "layer", tmp_path / "again")
    joined = sl.Dataset(tmp_path / "reshuffled").join(tmp_path / "again")
    assert all(it["txt"].decode() == caption(it["__key__"]) for it in joined)

    grown = shutil.copytree(base, tmp_path / "grown")
    with sl.Writer(grown, append=True) as writer:
        writer.write({"__key__": "late", "txt": "own"})
    joined = sl.Dataset(grown).join(tmp_path / "layer", missing="keep")
    assert [joined[n]["txt"].decode() for n in (-2, -1)] == [caption(KEYS[-1]), "own"]

    sl.Dataset(base).subset([3]).save(tmp_path / "three")
    assert sl.Dataset(base).join(tmp_path / "layer").load_subset(tmp_path / "three")[0][
        "txt"
    ].decode() == caption(KEYS[3])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("key,text\n00001,a\n00002,b\n00001,c\n", 'has the key "00001" twice'),
        ("key,text\n1,a\n2,b\n", "leading zeros"),
        ("00001,a\n00002,b\n", "--no-header"),
        ("key,text\n00001,a\n,b\n", "line 3: it has no key"),
        ('key,text\n00001,"a\n00002,b\n', "quote on line 2"),
        ("key,text\n", "no members"),
        ('{"key": {"0": "00001"}, "text": {"0": "a"}}', 'orient="records"'),
    ],
)
def test_a_doubtful_table_is_refused_and_leaves_nothing(base, tmp_path, table, message):
    source = write_files(tmp_path, {"a.csv": table}) / "a.csv"
    assert message in tool("layer", base, source, tmp_path / "layer", status=1).stderr
    assert not (tmp_path / "layer").exists()


def layer_of(base, folder, table, *flags):
    """The joined dataset, and what the command warned of."""
    source = write_files(folder, {"a.csv": table}) / "a.csv"
    warnings = tool("layer", base, source, folder / "layer", *flags).stderr
    return sl.Dataset(base).join(folder / "layer", missing="keep"), warnings


@pytest.mark.parametrize(
    "table",
    [",key,blip\n0,00001,new\n", "Unnamed: 0,key,caption\n7,00001,new\n", "sep=;\nkey;text\n00001;new\n"],
)
def test_what_pandas_and_excel_add_to_a_table_is_left_out(base, tmp_path, table):
    joined, _ = layer_of(base, tmp_path, table)
    assert (joined[1]["txt"], json.loads(joined[1]["json"])) == (b"new", {"n": 1})


def test_a_joined_column_has_what_the_loader_gives(base, tmp_path):
    table = "key,n,x\n00000,50,1\n00001,,2\n00002,,\n"
    joined, _ = layer_of(base, tmp_path / "over", table, "--only", "json")
    (batch,) = load(joined.subset(range(4)), 4, fields={"json": sl.Json("json")})
    assert joined.column("n")[:4].tolist() == [it.get("n") for it in batch["json"]] == [50, None, 2, 3]

    joined, _ = layer_of(base, tmp_path / "beside", table, "--prefix", "new", "--column", "n")
    assert joined.table(["n", "new.n"]).slice(0, 2).to_pydict()["new.n"] == [50, None]
    assert joined.column("n").tolist() == list(range(COUNT)) and "new.n" in joined.columns

    with pytest.raises(ValueError, match=r"shardtool index \S*over/layer --column x"):
        sl.Dataset(base).join(tmp_path / "over/layer", missing="keep").column("x")


def test_a_replaced_image_does_not_keep_the_size_of_the_old(tmp_path):
    for name, images in {"base": [picture(40, 40)] * 2, "new": [b"damaged", picture(8, 8)]}.items():
        with sl.Writer(tmp_path / name) as writer:
            for key, image in zip("ab", images, strict=True):
                writer.write({"__key__": key, "jpg": image})
    tool("layer", tmp_path / "base", tmp_path / "new", tmp_path / "layer")
    assert sl.Dataset(tmp_path / "base").join(tmp_path / "layer").column("width").tolist() == [None, 8]


@pytest.mark.parametrize("nothing", ["nan", "NA", "#N/A"])
def test_a_missing_score_does_not_make_text_of_the_others(base, tmp_path, nothing):
    table = f"key,aes\n00000,0.5\n00001,{nothing}\n"
    joined, _ = layer_of(base, tmp_path, table, "--column", "aes", "--only", "json")
    assert (joined.column("aes")[:2].tolist(), joined[1]["txt"]) == ([0.5, None], b"old 00001")


@pytest.mark.parametrize("cell", ["#DIV/0!", "1,135"])
def test_a_cell_that_makes_text_of_scores_is_named(base, tmp_path, cell):
    table = f"key;text;aes\n00000;a;0,5\n00001;b;{cell}\n00002;c;0,25\n"
    _, warnings = layer_of(base, tmp_path, table, "--prefix", "new")
    assert "column aes is taken as text, since line 3" in warnings and cell in warnings


def test_overwrite_replaces_only_a_layer(base, tmp_path):
    layer_of(base, tmp_path, "key,text\n00001,a\n")
    assert layer_of(base, tmp_path, "key,text\n00001,b\n", "--overwrite")[0][1]["txt"] == b"b"
    other = write_base(tmp_path / "other")
    assert "not a layer" in tool("layer", base, tmp_path / "a.csv", other, "--overwrite", status=1).stderr
    assert len(sl.Dataset(other)) == COUNT


def test_the_sheet_shows_the_few_samples_of_a_small_layer(base, tmp_path):
    layer_of(base, tmp_path, "key,text\n00007,seventh\n00290,late\n")
    tool("inspect", base, "--join", tmp_path / "layer", "--sheet", tmp_path / "sheet.html")
    page = (tmp_path / "sheet.html").read_text()
    assert page.count("<figure>") == 2 and "seventh" in page and "late" in page


def test_a_key_that_the_base_has_twice_is_refused(base, tmp_path):
    source = make_source(tmp_path / "source", "a.csv")
    both = f"{base}::{shutil.copytree(base, tmp_path / 'copy')}"
    assert "both have the key" in tool("layer", both, source, tmp_path / "layer", status=1).stderr


def test_the_sheet_shows_a_join(tmp_path):
    with sl.Writer(tmp_path / "base", classes=["<b>cat"]) as writer:
        writer.write({"__key__": "a", "jpg": picture(40, 40), "cls": 0})
    with sl.Writer(tmp_path / "more") as writer:
        writer.write({"__key__": "a", "txt": "猫 <script>", "mask.png": np.repeat(np.uint8([[0, 1]]), 20, 1)})
    tool("layer", tmp_path / "base", tmp_path / "more", tmp_path / "layer")
    for name in ("sheet.html", "sheet.png"):
        tool("inspect", tmp_path / "base", "--join", tmp_path / "layer", "--sheet", tmp_path / name)
    page = (tmp_path / "sheet.html").read_text()
    assert page.count("<img") == 2 and "txt: 猫 &lt;script&gt;" in page and "cls: &lt;b&gt;cat" in page
    pixels = np.asarray(PIL.Image.open(tmp_path / "sheet.png"))
    assert pixels[100, 220].max() == 0 and pixels[100, 380].max() > 100
    assert (pixels[200:] == 0).any()


@pytest.fixture
def two(tmp_path):
    return write_samples(tmp_path / "two", [{"txt": "old", "json": {}}] * 2)


def joined_with(base, name, table, *flags):
    tool("layer", base, write_files(base.parent, {name: table}) / name, base.parent / "layer", *flags)
    return sl.Dataset(base).join(base.parent / "layer", missing="keep")


def test_a_lone_array_does_not_replace_the_captions(two):
    sample = joined_with(two, "t.csv", 'key,emb\ns0,"[0.5, 1]"\n', "--array", "emb")[0]
    assert (sample["txt"], np.load(io.BytesIO(sample["emb.npy"])).tolist()) == (b"old", [0.5, 1])


def test_our_own_row_numbers_are_left_out_of_a_compressed_table(two):
    sample = joined_with(two, "t.csv.xz", lzma.compress(b"__key__,__index__,new_caption\ns0,0,a cat\n"))[0]
    assert (sample["txt"], sample["json"]) == (b"a cat", b"{}")


def test_the_columns_of_a_prefixed_layer_are_known_as_its_own(two):
    joined = joined_with(two, "t.csv", "key,lang,score\ns0,en,1\ns1,de,2\n", "--prefix=new", "--column=lang")
    with pytest.raises(ValueError, match=r"index \S+/layer --column score"):
        joined.column("new.score")
    with pytest.raises(ValueError, match="text"):
        load(joined, 2, buckets=sl.Buckets("new.lang", budget=5))


def test_only_refuses_what_is_no_extension(two, tmp_path):
    assert "--only" in tool("layer", two, two, tmp_path / "layer", "--only", "a/b", status=2).stderr
