"""The examples, under the real launchers."""

import contextlib
import gzip
import json
import re

import numpy as np
import psutil
import pytest

import shardline as sl
from helpers import ROOT, picture, write_files
from launching import assert_same_weights, run, start

EXAMPLES = ROOT / "examples"


def test_the_demo_learns():
    printed = run(EXAMPLES / "demo.py")
    assert float(re.search(r"test accuracy: ([\d.]+)%", printed)[1]) > 90
    assert "batch wait" in printed


def test_fashion_mnist_on_two_ranks(tmp_path):
    """A few made-up garments in the real format, each a stripe at its class's height."""
    for prefix, count in {"train": 1300, "t10k": 101}.items():
        labels, images = np.arange(count, dtype=np.uint8) % 10, np.zeros((count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels] = 255
        files = {"images-idx3": bytes(16) + images.tobytes(), "labels-idx1": bytes(8) + labels.tobytes()}
        write_files(
            tmp_path, {f"{prefix}-{name}-ubyte.gz": gzip.compress(data) for name, data in files.items()}
        )
    run(EXAMPLES / "fashion_mnist.py", "prepare", tmp_path, "--idx", tmp_path)
    assert "100.00%" in run(
        EXAMPLES / "fashion_mnist.py", "train", tmp_path, "--seeds", 1, "--epochs", 4, ranks=2
    )


@pytest.mark.timeout(600)
def test_four_ranks_killed_and_resumed_on_two_with_a_new_source_end_as_an_unbroken_run(tmp_path):
    script = [EXAMPLES / "language_model.py", tmp_path]
    texts = {"tests": "tests/*/test_*.py", "rust": "loader-core/src/order/*.rs", "docs": "docs/*.md"}
    for name, pattern in texts.items():
        paragraphs = [it for file in sorted(ROOT.glob(pattern)) for it in file.read_text().split("\n\n")]
        write_files(
            tmp_path, {f"{name}.jsonl": "".join(json.dumps({"text": it}) + "\n" for it in paragraphs)}
        )
    run(*script, "--prepare", *(tmp_path / f"{name}.jsonl" for name in texts))
    before, after = "tests=0.7,rust=0.3", "tests=0.2,rust=0.3,docs=0.5"
    killed = start(*script, "--shares", before, ranks=4)
    try:
        # Rank 0 may be done with a save before the others are, but not with the next.
        assert "saved at row 640" in killed.stdout.readline()
        assert "saved at row 1280" in killed.stdout.readline()
    finally:
        for process in [psutil.Process(killed.pid), *psutil.Process(killed.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        killed.communicate()
    printed = run(*script, "--shares", after, ranks=2)
    row = re.match(r"resuming at row (640|1280|1920)\n", printed)[1]
    assert float(printed.split()[-1]) < 5.5
    run(*script, "--name", "unbroken", "--shares", before, "--change", row, after, ranks=1)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken", rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Twelve steps an epoch, on two ranks."""
    with sl.Writer(folder := tmp_path_factory.mktemp("labelled") / "s", classes="abc") as writer:
        for number in range(189):
            writer.write({"__key__": number, "png": picture(24, 24, number), "cls": number % 3})
    return folder


@pytest.mark.timeout(600)
def test_lightning_resumes_mid_epoch(labelled, tmp_path):
    script = [EXAMPLES / "with_lightning.py", labelled]
    run(*script, tmp_path / "unbroken", "--devices", 2, cwd=tmp_path)
    run(
        *script,
        tmp_path / "resumed",
        "--devices",
        2,
        "--resume",
        tmp_path / "unbroken/step=15.ckpt",
        cwd=tmp_path,
    )
    assert sorted(it.stem for it in (tmp_path / "resumed").glob("*.ckpt")) == [
        f"step={n}" for n in (20, 25, 30, 35)
    ]
    assert_same_weights(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.timeout(600)
def test_accelerate_resumes_mid_epoch(labelled, tmp_path):
    script = [EXAMPLES / "with_accelerate.py", labelled]
    run(*script, tmp_path / "unbroken", ranks=2)
    run(*script, tmp_path / "resumed", "--resume", tmp_path / "unbroken/step=15", ranks=2)
    assert sorted(it.name for it in (tmp_path / "resumed").glob("step*")) == [
        f"step={n}" for n in (20, 25, 30, 35)
    ]
    assert_same_weights(tmp_path / "unbroken", tmp_path / "resumed")


def test_ranks_reduce_at_each_step_of_uneven_shards_and_a_group_shares_its_batches(tmp_path):
    with sl.Writer(tmp_path / "s", shard_size=11 * 1024) as writer:
        for number in range(27):
            writer.write({"__key__": number, "txt": "x"})
    code = """
import json, sys, torch, torch.distributed as dist, shardline as sl
dist.init_process_group("gloo")
groups, rank, seen = [dist.new_group([0, 2]), dist.new_group([1, 3])], dist.get_rank(), []
for source, group in [(sys.argv[1], None), (sys.argv[1] + "/shard-000002.tar", None), (sys.argv[1], groups[rank % 2])]:
    seen.append([])
    for batch in sl.Loader(source, 2, shuffle=True, group=group):
        dist.all_reduce(torch.ones(1))
        seen[-1] += batch["__index__"][~batch["__pad__"]].tolist()
json.dump(seen, open(f"{sys.argv[1]}/{rank}.json", "w"))
dist.destroy_process_group()
"""
    run(write_files(tmp_path, {"job.py": code}) / "job.py", tmp_path / "s", ranks=4)
    whole, one_shard, grouped = zip(
        *(json.loads((tmp_path / f"s/{rank}.json").read_text()) for rank in range(4)), strict=True
    )
    assert sorted(sum(whole, [])) == sorted(grouped[0] + grouped[2]) == list(range(27))
    assert sorted(sum(one_shard, [])) == list(range(7))
    assert (grouped[0], grouped[2]) == (grouped[1], grouped[3])
