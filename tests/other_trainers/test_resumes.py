"""Each trainer is killed and resumed, and must take the rows of an unbroken run. `make test-trainers` runs these."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardline as sl

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples/trainers"
STEP = 8
"""The rows of an optimiser step."""
NEVER = 10**9
QUIET = {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    rng = np.random.default_rng(0)
    with sl.Writer(folder := tmp_path_factory.mktemp("tokens")) as writer:
        for number in range(90):
            writer.write({"__key__": number, "tokens.npy": rng.integers(1, 200, rng.integers(3, 30), "u2")})
    return folder


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("pictures")
    for split, count in [("train", 24), ("val", 8)]:
        with sl.Writer(folder / split, classes="ab") as writer:
            for number in range(count):
                pixels = rng.integers(0, 256, (40, 48, 3), "u1")
                writer.write({"__key__": number, "png": pixels, "cls": number % 2, "txt": f"photo {number}"})
    return folder


def run(log, kill_after, ranks, command, **environment):
    """Returns the rows of each optimiser step that it took. With no `ranks`, it runs without torchrun."""
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address] if ranks else []
    arguments = [sys.executable, *launcher, HERE / "watched.py", log, kill_after, *command]
    done = subprocess.run(
        list(map(str, arguments)),
        capture_output=True,
        text=True,
        cwd=log.parent,
        env={**os.environ, **QUIET, **environment},
        timeout=600,
    )
    assert (done.returncode == 0) == (kill_after == NEVER) and log.exists(), done.stderr[-6000:]
    # Ranks that share a model must agree, or else they count twice here.
    batches = {(seen, rank, *rows) for seen, rank, rows in map(json.loads, log.read_text().splitlines())}
    steps = collections.defaultdict(list)
    for seen, _, *rows in batches:
        steps[(seen - 1) // STEP] += rows
    return {step: sorted(rows) for step, rows in steps.items()}


def check_resumes(folder, command, ranks, steps, saved_step, **resumed_environment):
    """`command` takes a folder for checkpoints. The second run is killed one step after `saved_step`."""
    first, later = ranks
    unbroken = run(folder / "unbroken.log", NEVER, first, command(folder / "unbroken"))
    assert sorted(unbroken) == list(range(steps)) and {len(it) for it in unbroken.values()} == {STEP}
    assert len({tuple(it) for it in unbroken.values()}) == steps
    killed = run(folder / "killed.log", (saved_step + 1) * STEP, first, command(folder / "broken"))
    resumed = run(folder / "resumed.log", NEVER, later, command(folder / "broken"), **resumed_environment)
    assert min(resumed) == saved_step and {**killed, **resumed} == unbroken


def test_torchtitan_resumes_on_fewer_ranks(tokens, tmp_path):
    check_resumes(tmp_path, lambda out: [HERE / "titan_job.py", tokens, out], (2, 1), 10, 4)


def test_megatron_resumes_on_fewer_ranks_under_context_parallelism(tokens, tmp_path):
    check_resumes(tmp_path, lambda out: [HERE / "megatron_job.py", tokens, out], (4, 2), 10, 4)
    unbroken, resumed = (np.load(tmp_path / it / "state.npz")["weights"] for it in ("unbroken", "broken"))
    np.testing.assert_allclose(resumed, unbroken, atol=1e-5)


def test_open_clip_resumes_at_its_epoch(pictures, tmp_path):
    tower = {"layers": 1, "width": 64}
    config = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 32, "patch_size": 16, **tower},
        "text_cfg": {"context_length": 8, "vocab_size": 49_408, "heads": 1, **tower},
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    flags = (
        f"--batch-size {STEP} --epochs 3 --device cpu --precision fp32 --resume latest --name run --warmup 1"
    )
    data = "--train-data", pictures / "train", "--model", f"local-dir:{tmp_path}"
    command = lambda out: [EXAMPLES / "open_clip_main.py", *data, "--logs", out, *flags.split()]
    check_resumes(tmp_path, command, (0, 0), 9, 3)


def test_timm_resumes_at_its_epoch(pictures, tmp_path):
    command = lambda out: [EXAMPLES / "timm_main.py", HERE / "timm_job.py", pictures, out]
    check_resumes(tmp_path, command, (0, 0), 9, 3)


def test_jax_resumes_on_more_devices(pictures, tmp_path):
    flags = f"--global-batch-size {STEP} --steps 10 --save-every 2".split()
    command = lambda out: [EXAMPLES / "jax_training.py", pictures / "train", f"{out}.npz", *flags]
    check_resumes(tmp_path, command, (0, 0), 10, 4, JAX_NUM_CPU_DEVICES="2")
    unbroken, resumed = (np.load(tmp_path / f"{it}.npz")["weights"] for it in ("unbroken", "broken"))
    assert unbroken.any() and np.allclose(resumed, unbroken, atol=1e-6)
