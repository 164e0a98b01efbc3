import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import servers
from helpers import write_numbered
from hub import Hub
from minio import Minio
from scripted import Scripted

CLOUD = (
    "AWS_",
    "AZURE_",
    "GOOGLE_",
    "GCE_",
    "HF_",
    "SHARDLINE_CACHE",
    "SHARDLINE_RETRY",
    "IDENTITY_",
    "MSI_",
    "HUGGING_FACE_",
    "STORAGE_EMULATOR_",
)
LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "SLURM_", "OMPI_", "PMI_")


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the children that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def sealed_environment(tmp_path_factory):
    """No test, and no process that it starts, can find real keys or a metadata address."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch, socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{unanswered.getsockname()[1]}"
        for name in list(os.environ):
            if name.startswith(CLOUD + LAUNCHERS):
                patch.delenv(name)
        sealed = {
            "XDG_CACHE_HOME": home / "cache",
            "UV_CACHE_DIR": os.environ.get("UV_CACHE_DIR", Path.home() / ".cache/uv"),
            "AWS_ACCESS_KEY_ID": "testtest",
            "AWS_SECRET_ACCESS_KEY": "testtest",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://{nowhere}",
            "AWS_CONFIG_FILE": home / "aws-config",
            "AWS_SHARED_CREDENTIALS_FILE": home / "aws-credentials",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{nowhere}",
            "GCE_METADATA_HOST": nowhere,
            "GCE_METADATA_IP": nowhere,
            "IDENTITY_ENDPOINT": f"http://{nowhere}",
            "AZURE_CONFIG_DIR": home / "azure",
            "HF_ENDPOINT": f"http://{nowhere}",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HOME": home / "hf",
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
        }
        for name, value in sealed.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """3,000 small samples in several shards, which no test may change."""
    return write_numbered(tmp_path_factory.mktemp("numbered") / "shards", 3000, shard_size="1MB")


@pytest.fixture
def server(tmp_path):
    """A loopback server over `tmp_path / "served"`, whose faults a test scripts."""
    (tmp_path / "served").mkdir()
    with Scripted(tmp_path / "served") as running:
        yield running


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as running:
        monkeypatch.setenv("HF_ENDPOINT", running.site.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield running


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    try:
        program = Minio.find_or_install()
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"MinIO is not available: {error}")
    with Minio(program, tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture
def minio(minio_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio_server.url)
    return minio_server


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    """Starts one of `servers` on first use, and gives its folder and its address."""
    try:
        servers.install()
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the servers are not available: {error}")

    @functools.cache
    def start(name):
        folder = tmp_path_factory.mktemp(name)
        servers.private_authority(folder)
        return folder, stack.enter_context(getattr(servers, name)(folder))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def ffmpeg():
    """Runs the real `ffmpeg` command in a folder, and gives what it wrote to standard output."""
    try:
        program = servers.install_ffmpeg()
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"FFmpeg is not available: {error}")

    def run(folder, arguments):
        done = subprocess.run(
            [program, "-nostdin", "-v", "error", *arguments.split()], cwd=folder, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run.folder = program.parent
    return run


@pytest.fixture
def ffmpeg_on_path(ffmpeg, monkeypatch):
    monkeypatch.setenv("PATH", f"{ffmpeg.folder}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="session")
def public_files():
    """Other projects' test files, which are not ours to keep: see CONTRIBUTING.md."""
    folder = Path(os.environ.get("SHARDLINE_PUBLIC_FILES", Path(__file__).parents[2] / "shared/public-files"))
    if not folder.is_dir():
        pytest.skip("set SHARDLINE_PUBLIC_FILES to a folder with pngsuite/, exif/ and webdataset/")
    return folder


@pytest.fixture
def copied(numbered, tmp_path):
    """A copy of `numbered` to damage."""
    return Path(shutil.copytree(numbered, tmp_path / "copy"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA GPU")


def pytest_collection_modifyitems(items):
    """Starts the clusters first. They take minutes, and at the end the other workers would be idle."""
    items.sort(key=lambda item: not item.name.startswith("test_on_a_cluster"))
