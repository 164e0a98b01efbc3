"""`pack` of text and tokens, and of sources that are larger than its shuffle buffer."""

import gzip
import json
import os
import random
import resource
import subprocess
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers

import shardline as sl
from corpus import (
    END,
    documents,
    files_of,
    lines,
    manifest,
    samples,
    saved,
    texts,
    train_tokenizer,
    write_megatron,
)
from helpers import BIN, contents, payload, tool, tool_json, write_files, write_tar
from hub import REPOSITORY, Hub

TEXTS = texts(3000)
SMALL = ("--shuffle-buffer", "60KB", "--shard-size", "30KB", "--no-sync")


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer()


@pytest.fixture(scope="module")
def file(tokenizer, tmp_path_factory):
    return saved(tokenizer, tmp_path_factory.mktemp("tiny") / "tiny/tokenizer.json")


@pytest.fixture(scope="module")
def expected(tokenizer):
    return [[*it.ids, tokenizer.token_to_id(END)] for it in tokenizer.encode_batch(TEXTS)]


def zstd(data):
    return bytes(pyarrow.Codec("zstd").compress(data))


def parquet(columns, **options):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


def one_file(tmp_path, name, data):
    return write_files(tmp_path / "in", {name: data}) / name


def refusal(source, tmp_path, *flags, status=1):
    message = tool("pack", source, tmp_path / "refused", *flags, status=status).stderr
    assert not (tmp_path / "refused/shardline.json").exists()
    return message


def write_arrays(folder, lengths, **options):
    with sl.Writer(folder, shard_size="5KB", **options) as writer:
        for length in lengths:
            writer.write({"__key__": f"k{length}", "tokens.npy": np.arange(length), "txt": "x"})
    return folder


def check_lengths(folder):
    for shard in manifest(folder)["shards"]:
        dataset = sl.Dataset(folder / shard["name"])
        assert shard["lengths"] == {"tokens.npy": int(dataset.column("tokens.npy.length").sum())}


def test_every_writer_of_manifests_gives_lengths_and_keeps_the_tokenizer(file, tmp_path):
    first = write_arrays(tmp_path / "first", range(1, 9), tokenizer=file)
    recorded = manifest(first)["tokenizer"]
    assert (recorded["name"], recorded["vocabulary_size"]) == ("tiny/tokenizer.json", 300)
    write_arrays(first, range(9, 12), append=True)
    for part in range(2):
        write_arrays(tmp_path / "parts", [part + 1, 50], part=(part, 2), tokenizer=file.parent)
    sl.Writer.finish(tmp_path / "parts")
    tool("pack", first, tmp_path / "repacked", "--shard-size", "9KB")
    tool("index", first, "--output", tmp_path / "elsewhere")
    assert [it["lengths"] for it in manifest(tmp_path / "elsewhere")["shards"]] == [
        it["lengths"] for it in manifest(first)["shards"]
    ]
    whole = manifest(first)
    earlier = [{name: it[name] for name in it if name != "lengths"} for it in whole["shards"]]
    (first / "shardline.json").write_text(json.dumps(whole | {"shards": earlier}))
    tool("index", first)
    assert manifest(first) == whole
    assert sum(it["lengths"]["tokens.npy"] for it in whole["shards"]) == sum(range(12))
    for name in ("first", "parts", "repacked"):
        check_lengths(tmp_path / name)
    for name in ("first", "parts", "repacked", "elsewhere"):
        assert manifest(tmp_path / name)["tokenizer"] == recorded
    assert "tiny/tokenizer.json; 300 tokens" in tool("inspect", first).stdout


def test_lengths_are_listed_only_for_listed_columns(numbered, tmp_path):
    assert not any("lengths" in it for it in manifest(numbered)["shards"])
    with sl.Writer(tmp_path) as writer:
        for n in range(700):
            writer.write({"__key__": n, f"{n}.npy": np.zeros(2), "tokens.npy": np.zeros(3)})
    listed = {
        it.removesuffix(".length") for it in manifest(tmp_path)["columns"]["built_in"] if "length" in it
    }
    lengths = manifest(tmp_path)["shards"][0]["lengths"]
    assert set(lengths) == listed and len(listed) < 700 and lengths["tokens.npy"] == 2100


def test_tokens_of_another_tokenizer_are_not_joined(file, tmp_path):
    other = saved(train_tokenizer(size=290), tmp_path / "other.json")
    relaid = json.loads(file.read_text())
    relaid["model"]["vocab"] = dict(reversed(relaid["model"]["vocab"].items()))
    same = write_files(tmp_path, {"same.json": json.dumps(relaid, indent=3)}) / "same.json"
    folder = write_arrays(tmp_path / "s", [1], tokenizer=file)
    write_arrays(folder, [2], append=True, tokenizer=same)
    with pytest.raises(ValueError, match=r"other\.json numbers its tokens differently"):
        write_arrays(folder, [3], append=True, tokenizer=other)
    assert len(sl.Dataset(folder)) == 2
    for part, given in enumerate([file, other]):
        write_arrays(tmp_path / "parts", [part + 1], part=(part, 2), tokenizer=given)
    with pytest.raises(ValueError, match=r"part 1 .* numbers its tokens differently"):
        sl.Writer.finish(tmp_path / "parts")


def test_text_gives_the_librarys_tokens_in_bundles(file, expected, tmp_path):
    source = one_file(tmp_path, "a.jsonl", lines(["", *TEXTS, ""]))
    packed = tool_json("pack", source, tmp_path / "out", "--tokenizer", file, "--no-shuffle")
    assert documents(tmp_path / "out") == expected
    total = sum(map(len, expected))
    report = packed["tokens"]
    assert (report["documents"], report["tokens"], report["empty_documents"]) == (3000, total, 2)
    (sample,) = samples(tmp_path / "out").values()
    assert (sample["tokens.npy"].dtype, sample["lengths.npy"].dtype) == (np.uint16, np.uint32)
    written = manifest(tmp_path / "out")
    assert written["shards"][0]["lengths"] == {"tokens.npy": total, "lengths.npy": 3000}
    assert written["tokenizer"]["end_token"] == expected[0][-1]
    assert (
        tool_json("pack", source, tmp_path / "dry", "--tokenizer", file, "--no-shuffle", "--dry-run")
        == packed
    )
    assert not (tmp_path / "dry").exists()
    tool("verify", tmp_path / "out")


CLEAN = lines(TEXTS[:300])
SAVED_AS = {
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank.ndjson": b"\n" + CLEAN.replace(b"\n", b"\n \n"),
    "unended.json": CLEAN[:-1],
    "utf16.jsonl": CLEAN.decode().encode("utf-16"),
    "two streams.json.gz": gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]),
    "a.jsonl.zst": zstd(CLEAN),
    "a.parquet": parquet({"id": range(300), "text": TEXTS[:300]}, row_group_size=70),
}


def test_every_form_of_a_corpus_gives_the_same_bytes(file, expected, tmp_path):
    tool("pack", one_file(tmp_path, "clean.jsonl", CLEAN), tmp_path / "clean", "--tokenizer", file)
    shuffled = documents(tmp_path / "clean")
    assert shuffled != expected[:300] and sorted(shuffled) == sorted(expected[:300])
    for name, data in SAVED_AS.items():
        tool("pack", one_file(tmp_path, name, data), tmp_path / name, "--tokenizer", file)
        assert files_of(tmp_path / name) == files_of(tmp_path / "clean"), name


def test_separate_documents_keep_their_other_columns(file, expected, tmp_path):
    rows = [{"id": 2**80 + n, "body": TEXTS[n], "meta": {"score": n / 2}} for n in range(20)]
    source = write_files(tmp_path / "in", {"en/v1.0.jsonl": lines(rows), "README.md": "x"})
    flags = ("--tokenizer", file, "--text-column", "body", "--separate", "--column", "meta.score")
    assert "README.md" in tool("pack", source, tmp_path / "out", *flags).stderr
    found = contents(tmp_path / "out")
    assert sorted(found) == [f"en/v1.0/{n:09d}" for n in range(20)]
    for key, sample in found.items():
        n = int(key[-9:])
        assert sorted(sample) == ["json", "tokens.npy"]
        assert json.loads(sample["json"]) == {"id": 2**80 + n, "meta": {"score": n / 2}}
        assert sample["tokens.npy"].endswith(np.array(expected[n], "<u2").tobytes())
    assert sorted(sl.Dataset(tmp_path / "out").column("meta.score")) == [n / 2 for n in range(20)]


def test_the_end_token_is_found_or_asked_for(tmp_path):
    tokenizer = train_tokenizer(["<s>", "</s>", END])
    file, source = (
        saved(tokenizer, tmp_path / "t/tokenizer.json"),
        one_file(tmp_path, "a.jsonl", lines(["a", ""])),
    )

    def packed(*flags):
        tool("pack", source, tmp_path / "out", "--tokenizer", file, "--overwrite", *flags)
        return documents(tmp_path / "out")

    (a,) = tokenizer.encode("a").ids
    assert "--end-token" in refusal(source, tmp_path, "--tokenizer", file, status=2)
    assert "not in the vocabulary" in refusal(
        source, tmp_path, "--tokenizer", file, "--end-token", "<e>", status=2
    )
    assert [packed("--end-token", it) for it in (END, 0, "none")] == [[[a, 2]], [[a, 0]], [[a]]]
    write_files(tmp_path, {"t/tokenizer_config.json": json.dumps({"eos_token": {"content": "</s>"}})})
    assert packed() == [[a, 1]]
    for template in ("<s> $A", "<s> $A </s>"):
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=[("<s>", 0), ("</s>", 1)]
        )
        saved(tokenizer, file)
        assert packed() == [[0, a, 1]]


def test_truncation_padding_and_dropout_in_the_file_are_ignored(file, expected, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=500)
    tokenizer.model.dropout = 0.5
    flags = ("--tokenizer", saved(tokenizer, tmp_path / "t.json"), "--no-shuffle")
    tool("pack", one_file(tmp_path, "a.jsonl", CLEAN), tmp_path / "out", *flags)
    assert documents(tmp_path / "out") == expected[:300]


@pytest.mark.parametrize(("size", "dtype"), [(256, "uint8"), (65536, "uint16"), (65537, "uint32")])
def test_the_type_is_the_smallest_that_fits(tmp_path, size, dtype):
    model = tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, unk_token="w0")
    file = saved(tokenizers.Tokenizer(model), tmp_path / "t.json")
    source = one_file(tmp_path, "a.jsonl", lines([f"w{size - 1}"]))
    tool("pack", source, tmp_path / "out", "--tokenizer", file, "--end-token", 1)
    (sample,) = samples(tmp_path / "out").values()
    assert (sample["tokens.npy"].dtype, sample["tokens.npy"].tolist()) == (dtype, [size - 1, 1])


def test_a_tokenizer_and_a_corpus_come_from_the_hub(file, expected, tmp_path, monkeypatch):
    files = {"tokenizer.json": file.read_bytes(), "data/a.jsonl": CLEAN}
    with Hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.site.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        hub.push(write_files(tmp_path / "repository", files), "")
        url = f"hf://{REPOSITORY}"
        tool("pack", f"{url}/data", tmp_path / "out", "--tokenizer", url, "--no-shuffle")
        write_arrays(tmp_path / "out", [], append=True, tokenizer=url)
    assert documents(tmp_path / "out") == expected[:300]
    assert manifest(tmp_path / "out")["tokenizer"]["name"] == url


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_ids_and_masks_stay_together(file, tmp_path, name):
    rng = random.Random(0)
    ids = [[rng.randrange(1, 300) for _ in range(n % 30)] for n in range(600)]
    rows = [{"ids": it, "loss": [token % 2 == 1 for token in it]} for it in ids]
    data = parquet(pyarrow.Table.from_pylist(rows), row_group_size=50) if "parquet" in name else lines(rows)
    source, flags = (
        one_file(tmp_path, name, data),
        ("--tokens-column", "ids", "--mask-column", "loss", *SMALL),
    )
    assert tool_json("pack", source, tmp_path / "out", *flags)["tokens"]["empty_documents"] == 20
    found = documents(tmp_path / "out")
    assert sorted(found) == sorted(filter(None, ids))
    assert documents(tmp_path / "out", "mask.npy") == [[token % 2 for token in it] for it in found]
    assert {it["mask.npy"].dtype.name for it in samples(tmp_path / "out").values()} == {"uint8"}
    packed = tool_json("pack", source, tmp_path / "ended", *flags, "--tokenizer", file, "--end-token", END)
    assert packed["tokens"]["dtype"] == "uint16"
    found = documents(tmp_path / "ended")
    assert sorted(found) == sorted([*it, 0] for it in ids if it)
    assert documents(tmp_path / "ended", "mask.npy") == [[n % 2 for n in [*it[:-1], it[-2]]] for it in found]


@pytest.mark.parametrize(
    ("dtype", "name"), [("uint16", "a"), ("int32", "a.idx"), ("int64", "*"), ("uint8", "")]
)
def test_megatron(tmp_path, dtype, name):
    rng = np.random.default_rng(0)
    sentences = [
        [rng.integers(0, 256, rng.integers(1, 90)).tolist() for _ in range(n % 4)] for n in range(900)
    ]
    sentences.append([rng.integers(0, 256, 150_000).tolist()])
    write_megatron(tmp_path / "in/a", sentences, dtype)
    packed = tool_json("pack", tmp_path / "in" / name, tmp_path / "out", *SMALL)
    assert sorted(documents(tmp_path / "out")) == sorted(sum(it, []) for it in sentences if it)
    assert packed["tokens"]["empty_documents"] == 225


def test_flat_tokens_are_cut_at_the_end_token(tmp_path):
    # The bytes of 257 also come across two neighbours, as in 256 and 1.
    tokens = np.random.default_rng(0).choice(
        np.array([1, 256, 257, 9], "<u2"), 200_000, p=[0.33, 0.33, 0.01, 0.33]
    )
    tokens[50_000:140_000] = 9
    split = [it.tolist() for it in np.split(tokens, np.flatnonzero(tokens == 257) + 1)]
    wanted = [it for it in split if it not in ([], [257])]
    source = one_file(tmp_path, "a.bin", tokens.tobytes())
    np.save(tmp_path / "in/b.npy", tokens.astype("int32"))
    tool("pack", source, tmp_path / "bare", "--dtype", "uint16", "--end-token", 257, *SMALL)
    assert sorted(documents(tmp_path / "bare")) == sorted(wanted)
    tool("pack", tmp_path / "in/b.npy", tmp_path / "array", "--end-token", 257, "--no-shuffle", *SMALL)
    assert documents(tmp_path / "array") == wanted
    header = np.array([20240520, 1, len(tokens)] + [0] * 253, "<i4").tobytes()
    tool("pack", one_file(tmp_path, "c.bin", header + tokens.tobytes()), tmp_path / "llm.c")
    assert documents(tmp_path / "llm.c") == [tokens.tolist()]


def test_a_long_flat_file_is_cut_and_a_long_document_is_not(tmp_path):
    tokens = np.random.default_rng(0).integers(1, 60_000, 9_000_000, np.uint16)
    tokens[-5] = 0
    source, flags = (
        one_file(tmp_path, "a.bin", tokens.tobytes()),
        ("--dtype", "uint16", "--shuffle-buffer", "5MB"),
    )
    tool("pack", source, tmp_path / "cut", *flags, "--no-shuffle")
    parts = [it["tokens.npy"] for it in samples(tmp_path / "cut").values()]
    assert {len(it) for it in parts[:-1]} == {2**19} and np.array_equal(np.concatenate(parts), tokens)
    tool("pack", source, tmp_path / "whole", *flags, "--end-token", 0)
    long, short = sorted((it["tokens.npy"] for it in samples(tmp_path / "whole").values()), key=len)[::-1]
    assert np.array_equal(long, tokens[:-4]) and np.array_equal(short, tokens[-4:])
    tool("verify", tmp_path / "whole")


def test_json_lines_are_rows_unless_they_describe_other_files(tmp_path):
    rows = [{"text": f"row {n}", "label": "ab"[n % 2], "x": float("nan")} for n in range(30)]
    files = {"a.jsonl": lines(rows[:10]), "b.jsonl.gz": gzip.compress(lines(rows[10:]))}
    source = write_files(tmp_path / "rows", files)
    tool("pack", source, tmp_path / "out", "--no-shuffle")
    found = contents(tmp_path / "out")
    assert [it["txt"].decode() for it in found.values()] == [it["text"] for it in rows]
    assert found["b/000000001"] == {
        "cls": b"1",
        "txt": b"row 11",
        "json": b'{"text":"row 11","label":"b","x":NaN}',
    }
    assert tool_json("pack", source, tmp_path / "some", "--include", "a.jsonl")["samples"] == 10
    assert tool_json("pack", source, tmp_path / "whole", "--format", "files")["samples"] == 2
    for other in ("jpg", "pkl"):
        pairs = {f"{n}.{ext}": data for n in range(3) for ext, data in ((other, "x"), ("jsonl", lines(rows)))}
        tool("pack", write_files(tmp_path / other, pairs), tmp_path / f"{other}-out")
        assert contents(tmp_path / f"{other}-out")["1"] == {other: b"x", "jsonl": lines(rows)}
    write_files(source, {"a.jsonl.gz": gzip.compress(files["a.jsonl"])})
    assert "may be copies" in refusal(source, tmp_path, status=2)


def limit_files(size):
    """Neither a shard nor a temporary file may be larger."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def large_source(kind, folder, file):
    """Files that hold many shuffle buffers, and their flags."""
    rows = [{"text": text, "label": f"c{n // 500}"} for n, text in enumerate(TEXTS)]
    rows[-1]["late"] = 1
    if kind == "text":
        files = {"a.jsonl": lines(TEXTS[:2000]), "b.jsonl.gz": gzip.compress(lines(TEXTS[2000:]))}
        return write_files(folder, files), ("--tokenizer", file, *SMALL)
    if kind == "parquet":
        table = pyarrow.Table.from_pylist([row | {"blob": payload(n, 200)} for n, row in enumerate(rows)])
        write_files(folder, {"a.parquet": parquet(table, row_group_size=20)})
    elif kind == "jsonl":
        write_files(folder, {"a.jsonl.zst": zstd(lines(rows[:1000])), "b.jsonl": lines(rows[1000:])})
    else:
        for name, numbers in (("a", range(600)), ("b", range(600, 700))):
            write_tar(folder / f"{name}.tar.gz", {f"{n}.bin": payload(n, 1500) for n in numbers}, "w:gz")
        write_tar(folder / "labels.tar.gz", {f"{n}.cls": b"%d" % n for n in range(700)}, "w:gz")
    return folder, ("--shuffle-buffer", "150KB", "--shard-size", "400KB", "--no-sync")


@pytest.mark.parametrize("kind", ["text", "parquet", "jsonl", "tar"])
def test_a_large_source_gives_the_same_bytes_in_any_way(file, expected, server, tmp_path, monkeypatch, kind):
    source, flags = large_source(kind, server.folder / "bucket/in", file)
    limit = limit_files(200_000 if kind == "text" else 500_000)
    packed = tool_json("pack", source, tmp_path / "whole", *flags, preexec_fn=limit)
    whole = files_of(tmp_path / "whole")
    assert packed["shards"] > 5 and not any(name.startswith(".") for name in whole)
    tool("pack", source, tmp_path / "one core", *flags, preexec_fn=one_core)
    for part in (2, 0):
        tool("pack", source, tmp_path / "parts", *flags, "--part", f"{part}/3")
    assert (
        "run the parts that failed"
        in tool("pack", source, tmp_path / "parts", *flags, "--finish", status=1).stderr
    )
    tool("pack", source, tmp_path / "parts", *flags, "--part", "1/3")
    assert (
        tool_json("pack", source, tmp_path / "parts", *flags, "--finish")["kept_shards"] == packed["shards"]
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    tool("pack", "s3://bucket/in", tmp_path / "remote", *flags)
    for name in ("one core", "parts", "remote"):
        assert files_of(tmp_path / name) == whole, name

    if kind == "text":
        assert sorted(documents(tmp_path / "whole")) == sorted(expected)
        return
    tool("pack", source, tmp_path / "at once", "--no-sync")
    ours, theirs = contents(tmp_path / "whole"), contents(tmp_path / "at once")
    assert sorted(sorted(it.items()) for it in ours.values()) == sorted(
        sorted(it.items()) for it in theirs.values()
    )
    assert kind == "jsonl" or ours == theirs
    assert sl.Dataset(tmp_path / "whole").classes == sl.Dataset(tmp_path / "at once").classes


def test_each_shard_mixes_all_parts_of_a_plain_file(tmp_path):
    source = one_file(tmp_path, "a.jsonl", lines({"ids": [n] * 5} for n in range(20_000)))
    flags = ("--tokens-column", "ids", "--shuffle-buffer", "100KB", "--shard-size", "1MB")
    for seed in (0, 1):
        assert tool_json("pack", source, tmp_path / f"{seed}", *flags, "--seed", seed)["shards"] >= 8
    order = np.array([it[0] for it in documents(tmp_path / "0")])
    assert np.array_equal(np.sort(order), np.arange(20_000))
    assert np.mean(np.abs(np.diff(order)) == 1) < 0.01
    for stretch in np.split(order, 20):
        assert np.bincount(stretch // 5000, minlength=4).min() > 125
    assert documents(tmp_path / "1") != documents(tmp_path / "0")


def test_a_killed_pack_goes_on_inside_one_compressed_file(file, server, tmp_path, monkeypatch):
    source = one_file(tmp_path, "a.jsonl.gz", gzip.compress(lines(TEXTS * 4)))
    flags = ("--tokenizer", file, "--shuffle-buffer", "100KB", "--shard-size", "100KB")
    assert "raise --shuffle-buffer" in tool("pack", source, tmp_path / "whole", *flags).stderr
    (server.folder / "bucket").mkdir()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    reached, killed = threading.Event(), threading.Event()

    def hold(request):
        if request.method == "PUT" and request.path.endswith("shard-000006.tar") and not killed.is_set():
            reached.set()
            killed.wait(60)
            return 500

    server.script = hold
    command = ["pack", source, "s3://bucket/out", *flags]
    with subprocess.Popen([BIN / "shardtool", *map(str, command)], stderr=subprocess.DEVNULL) as process:
        assert reached.wait(60)
        process.kill()
    killed.set()
    # The dead writer's lock would take a while to lapse.
    for lock in (server.folder / "bucket/out").glob(".shardline-lock*"):
        lock.unlink()
    before = len(server.requests)
    assert 3 <= tool_json(*command)["kept_shards"] <= 6
    assert not any(it.method == "PUT" and it.path.endswith("000000.tar") for it in server.requests[before:])
    assert files_of(server.folder / "bucket/out") == files_of(tmp_path / "whole")


def test_a_lost_shard_or_a_changed_source_is_packed_again(file, expected, tmp_path):
    source = one_file(tmp_path, "a.jsonl", lines(TEXTS))
    command = ("pack", source, tmp_path / "out", "--tokenizer", file, *SMALL)
    shards = tool_json(*command, "--part", "0/1")["shards"]
    min((tmp_path / "out").glob("*.tar")).unlink()
    assert 0 < tool_json(*command)["kept_shards"] < shards
    assert sorted(documents(tmp_path / "out")) == sorted(expected)
    tool(*command, "--overwrite", "--part", "0/1", "--seed", 1)
    source.write_bytes(lines(reversed(TEXTS[1:])))
    assert tool_json(*command, "--overwrite", "--seed", 1)["kept_shards"] == 0
    assert sorted(documents(tmp_path / "out")) == sorted(expected[1:])


BAD_LINES = {
    b'{"text": "cut': "not valid JSON",
    b'["text"]': "not a JSON object",
    b'{"body": "a"}': 'no column "text", only "body"',
    b'{"text": null}': "holds null, and not text",
    b'{"text": 7}': 'holds "7", and not text',
    b'{"text": "caf\xe9"}': "byte 14 is not valid UTF-8",
}


@pytest.mark.parametrize(("line", "message"), BAD_LINES.items())
def test_a_bad_line_is_named(file, expected, tmp_path, line, message):
    source = one_file(tmp_path, "a.jsonl", b"\n" + lines(TEXTS[:1500]) + line + b"\n" + lines(TEXTS[1500:]))
    for flags in ((), SMALL):
        error = refusal(source, tmp_path, "--tokenizer", file, *flags)
        assert f"{source}, line 1502: " in error and message in error and "--skip-bad" in error
    (fault,) = tool_json("pack", source, tmp_path / "refused", "--tokenizer", file, *SMALL, "--skip-bad")[
        "skipped"
    ]
    assert message in fault and sorted(documents(tmp_path / "refused")) == sorted(expected)


def test_bad_ids_and_masks_are_named(file, tmp_path):
    flags = ("--tokens-column", "ids", "--mask-column", "mask", "--tokenizer", file)
    cases = [
        ([1, 300], [1, 1], "the token 300 is out of range"),
        ([1, -100], [1, 1], 'holds "-100", and not an id'),
        (None, [], "holds null, and not a list"),
        ([1, 2], [1], 'its mask "mask" has 1 value for 2 tokens'),
        ([1, 2], [1, 3], "neither a 0 or 1"),
    ]
    for ids, mask, message in cases:
        data = parquet({"ids": [[5]] * 7 + [ids], "mask": [[1]] * 7 + [mask]}, row_group_size=3)
        error = refusal(one_file(tmp_path, "a.parquet", data), tmp_path, *flags)
        assert "a.parquet, row 7: " in error and message in error
    assert 'no column "text", only "ids", "mask"' in refusal(tmp_path / "in", tmp_path, "--tokenizer", file)


def test_cut_and_wrong_files_are_named(file, tmp_path):
    for name, data in (("a.jsonl.gz", gzip.compress(CLEAN)), ("a.jsonl.zst", zstd(CLEAN))):
        error = refusal(one_file(tmp_path, name, data[:-20]), tmp_path, "--tokenizer", file, "--skip-bad")
        assert name in error and "cut short" in error
    for suffix in (".idx", ".bin"):
        cut = write_megatron(tmp_path / "m/a", [[[1, 2]], [[3]]]).with_suffix(suffix)
        cut.write_bytes(cut.read_bytes()[:-2])
        error = refusal(tmp_path / "m", tmp_path)
        assert str(cut) in error and "cut short" in error
    assert "no integer" in refusal(write_megatron(tmp_path / "m/a", [[[1]]], "float32"), tmp_path)
    error = refusal(write_megatron(tmp_path / "m/a", [[[1]], [[-1]]], "int32"), tmp_path, "--skip-bad")
    assert "a.bin, document 1: a token is out of range" in error
    odd = one_file(tmp_path, "odd.bin", b"abc")
    assert "--dtype" in refusal(odd, tmp_path, status=2)
    assert "3 bytes" in refusal(odd, tmp_path, "--dtype", "uint16")
    np.save(tmp_path / "rows.npy", np.zeros((2, 2), int))
    assert "one axis" in refusal(tmp_path / "rows.npy", tmp_path)
    assert "not a tokenizer.json" in refusal(
        one_file(tmp_path, "b.jsonl", CLEAN), tmp_path, "--tokenizer", odd
    )
    assert "nothing to pack" in refusal(
        one_file(tmp_path, "c.jsonl", lines([""])), tmp_path, "--tokenizer", file
    )


def test_a_damaged_index_of_megatron_is_refused_or_changes_no_token(tmp_path):
    prefix = write_megatron(tmp_path / "a", [[[1, 2], [3]], [[4]], [[5, 6]]])
    index = prefix.with_suffix(".idx").read_bytes()
    for position in range(18, len(index), 4):
        prefix.with_suffix(".idx").write_bytes(index[:position] + b"\x03" + index[position + 1 :])
        done = tool("pack", prefix, tmp_path / f"{position}", "--no-shuffle", "--no-sync", status=None)
        assert done.returncode == 1 or sum(documents(tmp_path / f"{position}"), []) == [1, 2, 3, 4, 5, 6]


def test_flags_without_effect_are_refused(file, numbered, tmp_path):
    source = one_file(tmp_path, "a.jsonl", CLEAN)
    for flags in (["--separate"], ["--dtype", "uint16"], ["--tokenizer", file, "--mask-column", "m"]):
        assert "--tokens-column" in refusal(source, tmp_path, *flags, status=2)
    assert "without --array" in refusal(source, tmp_path, "--tokenizer", file, "--array", "x", status=2)
    for shards in (numbered, numbered / "shard-000000.tar"):
        refusal(shards, tmp_path, "--tokenizer", file, status=2)


def test_slips_with_flat_files_and_chats_are_told(tmp_path):
    np.tile(np.array([*range(5, 99), 999], np.uint32), 50).tofile(flat := tmp_path / "flat.bin")
    pack = lambda *flags: tool("pack", flat, tmp_path / "out", "--dry-run", *flags, status=None)
    assert pack("--dtype", "uint32", "--end-token", 999).returncode == 0
    for dtype, end, message in [("uint32", 998, "998 divides no file"), ("uint16", 999, "wider than uint16")]:
        done = pack("--dtype", dtype, "--end-token", end)
        assert done.returncode and message in done.stderr
    (chats := tmp_path / "chats.jsonl").write_bytes(lines([{"text": [{"role": "user"}]}]))
    tokenizer = saved(train_tokenizer(), tmp_path / "t.json")
    done = tool("pack", chats, tmp_path / "out", "--tokenizer", tokenizer, status=None)
    assert done.returncode and "chat template" in done.stderr and "--skip-bad" not in done.stderr


def test_included_json_files_and_long_zstd_windows_are_read(tmp_path):
    line = lines([{"ids": [1, 2]}])
    # A frame with a window of 2**31 bytes, and one block that is stored as it is.
    long = bytes.fromhex("28b52ffd00a8") + (len(line) << 3 | 1).to_bytes(3, "little") + line
    write_files(tmp_path / "in", {"a.jsonl": line, "b.json": line, "c.jsonl.zst": long})
    tool("pack", tmp_path / "in", tmp_path / "out", "--tokens-column", "ids", "--include", "*.json*")
    assert documents(tmp_path / "out") == [[1, 2]] * 3
