"""Real servers on loopback: SeaweedFS, nginx and Azurite."""

import base64
import contextlib
import fcntl
import http.client
import json
import os
import shutil
import socket
import subprocess
import time

from helpers import ROOT

HOME = ROOT / "build/servers"
AZURE_ACCOUNT, AZURE_KEY = "account", base64.b64encode(b"dummy").decode()


@contextlib.contextmanager
def installing():
    """Test processes start together, and only one at a time may install anything."""
    HOME.parent.mkdir(exist_ok=True)
    with HOME.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def install_ffmpeg():
    with installing():
        return conda_environment("ffmpeg", "ffmpeg") / "bin/ffmpeg"


def install():
    with installing():
        if (HOME / "azurite/done").exists():
            return
        conda_environment(HOME.name, "seaweedfs", "nginx", "nodejs=22")
        npm = ["npm", "install", "--prefix", HOME / "azurite", "--silent", "--no-audit", "--ignore-scripts"]
        subprocess.run([*npm, "azurite"], check=True, env=with_programs())
        (HOME / "azurite/done").touch()


def conda_environment(name, *packages):
    """The folder in `build` that has these packages of conda-forge."""
    folder = ROOT / "build" / name
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder, "--override-channels"]
        subprocess.run([*create, "--channel", "conda-forge", *packages], check=True)
        (folder / "done").touch()
    return folder


def with_programs(**more):
    return {**os.environ, "PATH": f"{HOME}/bin{os.pathsep}{os.environ['PATH']}", **more}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [it.getsockname()[1] for it in sockets]


@contextlib.contextmanager
def running(command, port, folder, **environment):
    with (folder / "log").open("w") as log:
        environment = with_programs(HOME=str(folder), **environment)
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        while not answers(port):
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


def answers(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/")
            return bool(connection.getresponse())
        except OSError:
            return False


@contextlib.contextmanager
def seaweedfs(folder):
    keys = [{"accessKey": "testtest", "secretKey": "testtest"}]
    identities = [{"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += [
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        "-volume.max=200",
        "-master.volumeSizeLimitMB=64",
    ]
    command += [
        "-volume.minFreeSpace=0",
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    with running(command, ports[0], folder):
        yield f"http://127.0.0.1:{ports[0]}"


def private_authority(folder):
    """Makes `ca.pem`, and `server.pem` with `server.key`, which it has signed for 127.0.0.1."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for rest in [
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
        " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1",
    ]:
        subprocess.run(f"{new} {rest}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "ca.pem"


@contextlib.contextmanager
def nginx(folder):
    """Serves `folder/www` over TLS."""
    (port,) = free_ports(1)
    temporary = " ".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    user = "user root root;" if os.geteuid() == 0 else ""
    (folder / "nginx.conf").write_text(f"""
        {user} daemon off; master_process off; pid {folder}/pid; events {{}}
        http {{
            access_log off; {temporary}
            server {{
                listen 127.0.0.1:{port} ssl; root {folder}/www;
                ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.key;
            }}
        }}
    """)
    with running([HOME / "sbin/nginx", "-e", "stderr", "-c", folder / "nginx.conf"], port, folder):
        yield f"https://127.0.0.1:{port}"


@contextlib.contextmanager
def azurite(folder):
    """Gives a connection string."""
    (port,) = free_ports(1)
    command = [HOME / "azurite/node_modules/.bin/azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent", "--location", folder]
    with running(command, port, folder, AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}"):
        endpoint = f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
        yield f"DefaultEndpointsProtocol=http;AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={endpoint};"
