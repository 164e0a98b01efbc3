"""A real S3 server on loopback, for tests and benchmarks."""

import fcntl
import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path
from typing import Any, Self

KEY = "testtest"
HOME = Path(__file__).parents[2] / "build/minio"


class Minio:
    def __init__(self, program: Path, folder: Path, host: str = "127.0.0.1") -> None:
        """Another `host` is only for a network namespace that nothing else can reach."""
        with socket.socket() as probe:
            probe.bind((host, 0))
            self.address = f"{host}:{probe.getsockname()[1]}"
        self.program, self.folder, self.url = program, folder, f"http://{self.address}"

    @staticmethod
    def find_or_install() -> Path:
        if found := shutil.which("minio"):
            return Path(found)
        HOME.parent.mkdir(exist_ok=True)
        # Test processes start together, and only one may install it.
        with HOME.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (HOME / "bin/minio").exists():
                if not shutil.which("micromamba"):
                    raise FileNotFoundError("put minio or micromamba on the PATH")
                install = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(HOME)]
                subprocess.run(
                    [*install, "--override-channels", "--channel", "conda-forge", "minio-server"], check=True
                )
        return HOME / "bin/minio"

    def start(self) -> None:
        quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        self.process = subprocess.Popen(
            [self.program, "server", self.folder, "--address", self.address, "--quiet"],
            env={
                **os.environ,
                **quiet,
                "HOME": str(self.folder.parent),
                "MINIO_ROOT_USER": KEY,
                "MINIO_ROOT_PASSWORD": KEY,
            },
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(600):
            try:
                direct.open(f"{self.url}/minio/health/cluster", timeout=5).close()
                return
            except OSError:
                time.sleep(0.05)
        self.stop()
        raise TimeoutError("MinIO did not start")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def environment(self) -> dict[str, str]:
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": KEY, "AWS_REGION": "us-east-1"}
        return {**keys, "AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}

    def client(self) -> Any:
        import boto3
        from botocore.config import Config

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY, "region_name": "us-east-1"}
        return boto3.client("s3", endpoint_url=self.url, config=Config(signature_version="s3v4"), **keys)

    def bucket(self, folder: Path | None = None, public: bool = False) -> str:
        """The name of a new bucket, which holds the folder's files under `data/`."""
        client, name = self.client(), f"b{uuid.uuid4().hex[:12]}"
        client.create_bucket(Bucket=name)
        for file in folder.rglob("*") if folder else ():
            if file.is_file():
                client.upload_file(str(file), name, f"data/{file.relative_to(folder or '')}")
        if public:
            statement = (
                '{"Effect":"Allow","Principal":"*","Action":["s3:GetObject","s3:ListBucket"],"Resource":%s}'
            )
            resources = f'["arn:aws:s3:::{name}","arn:aws:s3:::{name}/*"]'
            client.put_bucket_policy(
                Bucket=name, Policy=f'{{"Version":"2012-10-17","Statement":[{statement % resources}]}}'
            )
        return name

    def objects(self, bucket: str, prefix: str) -> dict[str, bytes]:
        """The bytes of each object under a prefix, by the rest of its name."""
        client = self.client()
        names = [it["Key"] for it in client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])]
        return {
            name.removeprefix(prefix): client.get_object(Bucket=bucket, Key=name)["Body"].read()
            for name in names
        }
