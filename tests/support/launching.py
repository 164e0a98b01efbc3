"""Starts training scripts, alone or under torchrun."""

import os
import socket
import subprocess
import sys

import torch

from helpers import BIN, output_of


def start(*command, ranks=None, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        [BIN / "torchrun", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]
        if ranks
        else [sys.executable]
    )
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    return subprocess.Popen(
        [*map(str, [*launcher, *command])], stdout=-1, stderr=-1, text=True, env=environment, **options
    )


def run(*command, **options):
    return output_of(start(*command, **options), timeout=220)


def assert_same_weights(one, other, **tolerance):
    torch.testing.assert_close(torch.load(one / "final.pt"), torch.load(other / "final.pt"), **tolerance)
