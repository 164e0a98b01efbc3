"""One suite over every store, and what is special to S3 and to web servers."""

import base64
import json
import shutil
import ssl
import subprocess
import time
import uuid

import pytest

import shardline as sl
from helpers import (
    BIN,
    checked,
    contents,
    eventually,
    indices,
    load,
    payload,
    tool,
    tool_json,
    write_files,
    write_numbered,
    write_tar,
)
from scripted import Scripted
from servers import private_authority

ODD_NAME = "a b%41+é#~=&"


class Store:
    def __init__(self, url, put, remove, **options):
        self.url, self.put, self.remove, self.options = url, put, remove, options
        self.flags = [f"--storage-option={key}={value}" for key, value in options.items()]

    def upload(self, folder, name):
        for file in folder.iterdir():
            self.put(f"{name}/{file.name}", file.read_bytes())
        return f"{self.url}/{name}"

    def open(self, source, **options):
        return sl.Dataset(source, storage_options=self.options, **options)


def in_folder(url, folder, **options):
    put = lambda name, data: write_files(folder, {name: data})
    return Store(str(url), put, lambda name: (folder / name).unlink(), **options)


def on_real_server(name, folder, address):
    bucket = f"b{uuid.uuid4().hex[:12]}"
    if name == "nginx":
        return in_folder(f"{address}/{bucket}", folder / "www" / bucket, ca_bundle=folder / "ca.pem")
    if name == "azurite":
        from azure.storage.blob import ContainerClient

        blobs = ContainerClient.from_connection_string(address, bucket)
        blobs.create_container()
        put = lambda name, data: blobs.upload_blob(name, data, overwrite=True)
        return Store(f"az://{bucket}", put, blobs.delete_blob, connection_string=address)
    import boto3

    client = boto3.client("s3", endpoint_url=address)
    client.create_bucket(Bucket=bucket)
    put = lambda name, data: client.put_object(Bucket=bucket, Key=name, Body=data)
    return Store(
        f"s3://{bucket}", put, lambda name: client.delete_object(Bucket=bucket, Key=name), endpoint=address
    )


REAL_SERVERS = ["seaweedfs", "azurite", "nginx"]


@pytest.fixture(params=["file", "minio", "minio over http", "http", "s3", "gs", "az", *REAL_SERVERS])
def store(request, server):
    if request.param in REAL_SERVERS:
        return on_real_server(request.param, *request.getfixturevalue("real_server")(request.param))
    if request.param.startswith("minio"):
        minio = request.getfixturevalue("minio")
        client, bucket = minio.client(), minio.bucket(public=True)
        url = f"s3://{bucket}" if request.param == "minio" else f"{minio.url}/{bucket}"
        put = lambda name, data: client.put_object(Bucket=bucket, Key=name, Body=data)
        return Store(url, put, lambda name: client.delete_object(Bucket=bucket, Key=name))
    folder, key = server.folder / "bucket", base64.b64encode(b"dummy").decode()
    url, options = {
        "file": (folder, {}),
        "http": (f"{server.url}/bucket", {}),
        "s3": ("s3://bucket", {"endpoint": server.url}),
        "gs": ("gs://bucket", {"base_url": server.url, "bearer_token": "dummy"}),
        "az": ("az://bucket", {"endpoint": server.url, "account_name": "dummy", "access_key": key}),
    }[request.param]
    return in_folder(url, folder, **options)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("few") / "s", 300, shard_size="250KB")


def test_every_store_gives_the_same_batches(store, few, tmp_path):
    url = store.upload(few, "data")
    expected = indices(load(few, 16, shuffle=True))
    for source, cache in [
        (url, None),
        (f"{url}/", tmp_path / "c"),
        (f"{url}/shardline.json", tmp_path / "c"),
        (url + "/shard-{000000..000003}.tar", None),
    ]:
        dataset = store.open(source, cache=cache)
        assert checked(load(dataset, 16, shuffle=True)) == sum(expected, [])
        assert dataset[299]["bin"] == payload(299)
    assert tool_json("bench", url, *store.flags)["samples"] == 300
    assert tool_json("verify", url, *store.flags)["faults"] == []
    assert tool_json("inspect", url, *store.flags)["samples"] == 300


def test_every_store_takes_odd_names_and_streams_bare_tars(store, few, tmp_path):
    manifest = json.loads((few / "shardline.json").read_text())
    manifest["shards"] = [{**manifest["shards"][0], "name": f"{ODD_NAME}.tar"}]
    store.put("odd/shardline.json", json.dumps(manifest).encode())
    for suffix in ("", ".slx"):
        store.put(f"odd/{ODD_NAME}.tar{suffix}", (few / f"shard-000000.tar{suffix}").read_bytes())
    store.put("bare/0.tar", (few / "shard-000000.tar").read_bytes())
    assert (
        contents(f"{store.url}/odd", storage_options=store.options)
        == contents(f"{store.url}/bare/0.tar", storage_options=store.options)
        == contents(few / "shard-000000.tar")
    )


def test_every_store_says_what_is_missing_cut_or_replaced(store, few):
    url, shard = store.upload(few, "data"), (few / "shard-000001.tar").read_bytes()
    with pytest.raises(FileNotFoundError, match="nowhere"):
        store.open(f"{store.url}/nowhere")
    for data, message in [
        (shard[:-2048], "cut short|shorter"),
        (shard[1024:] + shard[:1024], "checksum is wrong"),
    ]:
        store.put("data/shard-000001.tar", data)
        with pytest.raises(sl.DataError, match=f"shard-000001.tar.*({message})"):
            checked(load(store.open(url), 16))
    store.remove("data/shard-000001.tar")
    with pytest.raises(FileNotFoundError, match=r"shard-000001\.tar"):
        checked(load(store.open(url), 16))


def test_every_store_that_lists_takes_patterns(store, few):
    url = store.upload(few, "data")
    if not url.startswith("http"):
        assert len(store.open(f"{url}/shard-*")) == 300
    assert len(store.open(f"{url}/shard-000000.tar::{url}/shard-000001.tar")) == len(
        sl.Dataset(sorted(few.glob("*.tar"))[:2])
    )


@pytest.mark.parametrize("store", ["file", "minio", "s3", "seaweedfs", "azurite"], indirect=True)
def test_every_store_that_writes_has_one_writer_and_keeps_the_old_dataset(store):
    url, options = f"{store.url}/out", {"storage_options": store.options}
    large = payload(0, 20_000_000)
    with sl.Writer(url, **options) as writer:
        writer.write({"__key__": "a", "bin": large})
        with pytest.raises(FileExistsError, match="another process is writing"):
            sl.Writer(url, overwrite=True, **options)
    old = store.open(url)
    write_numbered(url, 300, shard_size="250KB", overwrite=True, **options)
    assert old[0]["bin"] == large and checked(load(store.open(url), 50)) == list(range(300))


def test_a_private_authority_is_trusted_when_it_is_named(server, few, tmp_path, monkeypatch):
    authority, context = private_authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    shutil.copytree(few, server.folder / "bucket/data")
    secure = Scripted(server.folder)
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    url = f"https://127.0.0.1:{secure.server_port}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    with secure:
        with pytest.raises(sl.StorageError, match=r"not trusted.*ca_bundle"):
            sl.Dataset("s3://bucket/data")
        write_files(tmp_path, {"config": f"[default]\nca_bundle={authority}\n"})
        for name, value, source in [
            ("AWS_CA_BUNDLE", authority, "s3://bucket/data"),
            ("AWS_CONFIG_FILE", tmp_path / "config", "s3://bucket/data"),
            ("REQUESTS_CA_BUNDLE", authority, f"{url}/bucket/data"),
        ]:
            with monkeypatch.context() as patch:
                patch.setenv(name, str(value))
                assert len(sl.Dataset(source)) == 300
    with pytest.raises(ValueError, match="holds no certificate"):
        sl.Dataset("s3://bucket/data", storage_options={"ca_bundle": tmp_path / "config"})


def test_pack_reads_from_and_writes_to_s3(minio, tmp_path):
    files = write_files(
        tmp_path / "files",
        {
            f"c{n % 2}/{ODD_NAME}{n}.bin": payload(n, 9_000_000 * (n < 2) + 18_000_000 * (n == 2))
            for n in range(60)
        },
    )
    bucket = minio.bucket(files)
    tool("pack", files, tmp_path / "local", "--labels", "folder")
    tool("pack", files, f"s3://{bucket}/out", "--shard-size", "1MB")
    assert "--overwrite" in tool("pack", files, f"s3://{bucket}/out", status=1).stderr
    tool("pack", f"s3://{bucket}/data", f"s3://{bucket}/out", "--labels", "folder", "--overwrite")
    objects = minio.objects(bucket, "out/")
    assert {name: data for name, data in objects.items() if not name.startswith(".shardline-previous/")} == {
        path.name: path.read_bytes() for path in (tmp_path / "local").iterdir()
    }


def test_index_and_the_writer_write_to_s3(minio, few, tmp_path):
    (tmp_path / "bare").mkdir()
    for shard in few.glob("*.tar"):
        shutil.copy(shard, tmp_path / "bare")
    bucket = minio.bucket(tmp_path / "bare")
    tool("index", f"s3://{bucket}/data", "--output", tmp_path / "ours")
    assert len(minio.objects(bucket, "data/")) == 4
    assert checked(load(tmp_path / "ours", 50)) == list(range(300))
    tool("index", f"s3://{bucket}/data")
    write_numbered(f"s3://{bucket}/written", 300, shard_size="250KB")
    assert (
        minio.objects(bucket, "data/")
        == minio.objects(bucket, "written/")
        == {it.name: it.read_bytes() for it in few.iterdir()}
    )


def test_a_failed_upload_is_aborted(minio):
    bucket = minio.bucket()
    uploads = lambda: (
        minio.client().list_multipart_uploads(Bucket=bucket, Prefix="s/shard-000000.tar").get("Uploads", [])
    )
    with pytest.raises(KeyError), sl.Writer(f"s3://{bucket}/s") as writer:
        writer.write({"__key__": "a", "bin": bytes(20_000_000)})
        assert len(uploads()) == 1
        raise KeyError
    assert (uploads(), minio.objects(bucket, "")) == ([], {})


def test_an_interrupted_pack_aborts_its_upload(minio, server, tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(20 << 30)
    bucket = minio.bucket()
    uploads = lambda: (
        minio.client().list_multipart_uploads(Bucket=bucket, Prefix="s/shard-000000.tar").get("Uploads", [])
    )
    with subprocess.Popen([BIN / "shardtool", "pack", tmp_path, f"s3://{bucket}/s"]) as process:
        try:
            eventually(uploads)
        finally:
            process.terminate()
    assert (process.returncode, uploads(), list(minio.objects(bucket, "s/"))) == (
        130,
        [],
        ["shardline.unfinished"],
    )


@pytest.mark.parametrize("slow", ["uploads", "partNumber=1&"])
def test_an_interrupt_lets_a_slow_request_land_before_the_abort(server, tmp_path, monkeypatch, slow):
    (files := tmp_path / "files").mkdir()
    with (files / "huge.bin").open("wb") as file:
        file.truncate(1 << 30)
    events = []

    def script(request):
        if request.query.startswith(slow):
            time.sleep(0.5)
            events.append("interrupted")
            process.terminate()
            time.sleep(1)
            events.append("landed")
        if request.method == "DELETE" and request.query.startswith("uploadId="):
            events.append("aborted")

    server.script = script
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    process = subprocess.Popen([BIN / "shardtool", "pack", files, "s3://bucket/s"])
    assert (process.wait(), events, server.uploads) == (130, ["interrupted", "landed", "aborted"], {})


def test_an_object_replaced_during_a_run_fails_at_once(minio, few):
    bucket = minio.bucket(few)
    dataset, shard = sl.Dataset(f"s3://{bucket}/data"), (few / "shard-000000.tar").read_bytes()
    assert dataset[0]["cls"] == b"0"
    minio.client().put_object(Bucket=bucket, Key="data/shard-000000.tar", Body=shard[::-1])
    with pytest.raises(sl.DataError, match=r"shard-000000\.tar.*replaced while"):
        dataset[1]


def test_minio_restarted_mid_epoch_changes_nothing(minio, numbered):
    iterator = iter(load(f"s3://{minio.bucket(numbered)}/data", 50, memory="400KB"))
    first = checked([next(iterator) for _ in range(10)])
    minio.stop()
    minio.start()
    assert first + checked(iterator) == list(range(3000))


def test_denied_and_anonymous_access(minio, few, monkeypatch):
    private, public, secret = minio.bucket(few), minio.bucket(few, public=True), uuid.uuid4().hex
    for options in ({"anonymous": True}, {"access_key_id": "testtest", "secret_access_key": secret}):
        with pytest.raises(PermissionError, match=f"s3://{private}/data.*denied") as caught:
            sl.Dataset(f"s3://{private}/data", storage_options=options)
        assert secret not in str(caught.value)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert len(sl.Dataset(f"s3://{public}/data", storage_options={"anonymous": True})) == 300
    with pytest.raises(PermissionError, match=r"no AWS credentials.*anonymous=true"):
        sl.Dataset(f"s3://{public}/data")
    with pytest.raises(ValueError, match='"regoin" is not a storage option'):
        sl.Dataset(f"s3://{public}/data", storage_options={"regoin": "x"})


def test_a_presigned_url_is_read_and_never_shown(minio, few, caplog):
    bucket = minio.bucket(few)
    url = minio.client().generate_presigned_url(
        "get_object", {"Bucket": bucket, "Key": "data/shard-000000.tar"}
    )
    assert contents(url) == contents(few / "shard-000000.tar")
    with pytest.raises(PermissionError) as caught:
        contents(url.replace("shard-000000", "shard-000001"))
    assert "X-Amz" not in caplog.text + str(caught.value) + json.dumps(load(url, 4).state_dict())


def test_redirects_and_a_bearer_token(server, few, tmp_path, caplog):
    shutil.copytree(few, server.folder / "blobs")
    with Scripted(tmp_path) as hub:

        def script(request):
            if request.headers["Authorization"] != "Bearer hf_SECRET":
                return 401
            return (
                302,
                {"Location": f"{server.url}/blobs/{request.path.split('/')[-1]}?Signature=SECRET"},
                b"",
            )

        hub.script = script
        dataset = sl.Dataset(
            f"{hub.url}/resolve/main?key=SECRET",
            storage_options={"token": "hf_SECRET"},
            cache=tmp_path / "cache",
        )
        assert checked(load(dataset, 50)) == list(range(300))
        assert not any(request.headers["Authorization"] for request in server.requests)
        server.script = lambda request: "drop"
        with pytest.raises(sl.StorageError, match="gave up") as caught:
            sl.Dataset(
                f"{hub.url}/resolve/main?key=SECRET",
                storage_options={"token": "hf_SECRET", "retry_timeout": 0.2},
            )
        with pytest.raises(PermissionError):
            sl.Dataset(f"{hub.url}/resolve/main")
    assert "SECRET" not in f"{caught.value} {caplog.text} {dataset!r} {list((tmp_path / 'cache').rglob('*'))}"


def test_a_manifest_cannot_point_outside_its_dataset(server, few, tmp_path):
    outside = write_tar(tmp_path / "outside.tar", {"secret.txt": b"x"})
    folder = shutil.copytree(few, server.folder / "data")
    manifest = json.loads((folder / "shardline.json").read_text())
    changes = [
        (folder, {"name": name}) for name in ("../../outside.tar", str(outside), f"{server.url}/x.tar")
    ]
    changes += [(folder, {"url": f"pipe:touch {tmp_path}/ran"})]
    changes += [
        (f"{server.url}/data", {"url": url})
        for url in (str(outside), f"file://{outside}", "s3://bucket/x.tar")
    ]
    for source, change in changes:
        (folder / "shardline.json").write_text(
            json.dumps({**manifest, "shards": [{**manifest["shards"][0], **change}]})
        )
        with pytest.raises(sl.DataError, match=r"outside|invalid url"):
            sl.Dataset(source)
    assert not (tmp_path / "ran").exists()


def test_a_redirect_loop_and_an_unknown_certificate_are_not_retried(server, tmp_path):
    server.script = lambda request: (302, {"Location": request.path}, b"")
    with pytest.raises(sl.StorageError, match="too many redirects"):
        sl.Dataset(f"{server.url}/shardline.json")
    assert len(server.requests) <= 11

    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context, greetings = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(certificate, key)
    context.sni_callback = lambda *_: greetings.append("hello")
    secure = Scripted(tmp_path)
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    with secure, pytest.raises(sl.StorageError, match="certificate"):
        sl.Dataset(f"https://127.0.0.1:{secure.server_port}/shardline.json")
    assert greetings == ["hello"]


def test_an_upload_that_fails_inside_a_200_is_completed_again(server, monkeypatch):
    failures = [(200, {}, b"  <Error><Code>InternalError</Code></Error>")]
    is_completion = lambda request: request.method == "POST" and request.query.startswith("uploadId")
    server.script = lambda request: failures.pop() if is_completion(request) and failures else None
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    with sl.Writer("s3://bucket/data") as writer:
        writer.write({"__key__": "a", "bin": bytes(20 << 20)})
    assert failures == [] and contents("s3://bucket/data") == {"a": {"bin": bytes(20 << 20)}}
