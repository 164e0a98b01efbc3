"""URLs and credentials of Google and Azure, signed and versioned URLs, and secrets. Each endpoint is a mock."""

import base64
import gzip
import json
import os
import random
import shutil
import sys
from urllib.parse import parse_qs

import pytest

import shardline as sl
from helpers import checked, contents, load, tool, write_files
from scripted import DATE, Scripted

KEY = base64.b64encode(b"dummy").decode()
EVERY = list(range(3000))


@pytest.fixture
def cloud(server, numbered, monkeypatch):
    shutil.copytree(numbered, server.folder / "bucket/data")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
    return server


@pytest.fixture
def azure(cloud, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", cloud.url)
    return cloud


def headers_used(server, source, name, **options):
    server.requests.clear()
    assert sl.Dataset(source, storage_options=options)[5]["cls"] == b"5"
    return {it.headers[name] for it in server.requests if it.path.startswith("/bucket")}


def signers(server, source, **options):
    return {(it or "").split(":")[0] for it in headers_used(server, source, "Authorization", **options)}


def test_other_tools_names_for_the_schemes(azure):
    for source, options in [
        ("s3a://bucket/data", {}),
        ("gcs://bucket/data", {"bearer_token": "dummy"}),
        ("abfs://bucket/data", {"account_name": "one", "account_key": KEY}),
    ]:
        assert len(sl.Dataset(source, storage_options=options)) == 3000
    source = "abfss://bucket@two.dfs.core.windows.net/data/*.tar"
    assert signers(azure, source, account_key=KEY) == {"SharedKey two"}


def test_settings_from_a_file_with_line_ends_are_as_clean_ones(cloud, monkeypatch):
    settings = {
        "ACCESS_KEY_ID": "one",
        "SECRET_ACCESS_KEY": "x",
        "REGION": "eu-west-3",
        "ENDPOINT_URL": cloud.url,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", f"{value}\r")
    for key, options in {"one": {}, "two": {"key": "two\n", "secret": "x\n"}}.items():
        for signer in signers(cloud, "s3://bucket/data", **options):
            assert f"={key}/" in signer and "/eu-west-3/" in signer
    for options, message in [({"key": "a\nb", "secret": "x"}, "line end"), ({"secret": "x"}, "give both")]:
        with pytest.raises(ValueError, match=message):
            sl.Dataset("s3://bucket/data", storage_options=options)


def test_the_requester_can_pay(cloud, monkeypatch):
    assert headers_used(cloud, "s3://bucket/data", "x-amz-request-payer", requester_pays=True) == {
        "requester"
    }
    assert headers_used(cloud, "s3://bucket/data", "x-amz-request-payer", requester_pays=False) == {None}
    billed = lambda payer: headers_used(
        cloud, "gs://bucket/data", "x-goog-user-project", bearer_token="dummy", requester_pays=payer
    )
    assert billed("mine") == {"mine"}
    with pytest.raises(ValueError, match="project to bill"):
        billed(True)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "exported")
    assert billed(True) == {"exported"}


def test_googles_external_account_is_exchanged_unless_the_reader_is_anonymous(cloud, tmp_path, monkeypatch):
    account = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a/providers/b",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{cloud.url}/v1/token",
        "credential_source": {"file": str(tmp_path / "jwt")},
    }
    write_files(tmp_path, {"jwt": "JWT", "account.json": json.dumps(account)})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    issued = {
        "access_token": "ISSUED",
        "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "token_type": "Bearer",
        "expires_in": 3600,
    }
    answer = 200, {"Content-Type": "application/json"}, json.dumps(issued).encode()
    cloud.script = lambda it: answer if parse_qs(it.query).get("subject_token") == ["JWT"] else None
    assert signers(cloud, "gs://bucket/data") == {"Bearer ISSUED"}
    assert signers(cloud, "gs://bucket/data", anonymous=True) == {""}
    answer = 400, {}, b'{"error": "invalid_grant", "error_description": "JWT"}'
    with pytest.raises(PermissionError, match="not exchanged") as caught:
        sl.Dataset("gs://bucket/data")
    assert "JWT" not in str(caught.value)


def test_a_manifest_that_google_stores_gzipped(cloud):
    """Google inflates it, and gives no length, unless the client accepts gzip."""
    manifest = (cloud.folder / "bucket/data/shardline.json").read_bytes()
    stored = {"ETag": '"1"', "Last-Modified": DATE, "x-goog-stored-content-encoding": "gzip"}

    def script(request):
        if request.path.endswith(".json") and "gzip" in request.headers.get("Accept-Encoding", ""):
            return 200, {**stored, "Content-Encoding": "gzip"}, gzip.compress(manifest)
        if request.path.endswith(".json"):
            chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(manifest), manifest)
            return 200, {**stored, "Transfer-Encoding": "chunked", "Content-Length": None}, chunks

    cloud.script = script
    assert len(sl.Dataset("gs://bucket/data", storage_options={"anonymous": True})) == 3000
    assert len(sl.Dataset(f"{cloud.url}/bucket/data")) == 3000


def test_azure_connection_strings_and_the_variables_of_its_cli(cloud, monkeypatch):
    text = "DefaultEndpointsProtocol=http;AccountName={};AccountKey=" + f"{KEY};BlobEndpoint={cloud.url};"
    assert signers(cloud, "az://bucket/data", connection_string=text.format("given")) == {"SharedKey given"}
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text.format("exported"))
    assert signers(cloud, "az://bucket/data") == {"SharedKey exported"}
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={cloud.url};SharedAccessSignature=sv=1&sig=S"
    )
    assert signers(cloud, "az://bucket/data") == {""} and all("sig=S" in it.query for it in cloud.requests)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "cli")
    monkeypatch.setenv("AZURE_STORAGE_KEY", KEY)
    assert signers(cloud, "az://bucket/data", endpoint=cloud.url) == {"SharedKey cli"}


def test_az_login(azure, tmp_path, monkeypatch):
    token = {"accessToken": "CLI", "expiresOn": "2999-01-01 00:00:00.000000", "tokenType": "Bearer"}
    profile = "\ufeff" + json.dumps({"subscriptions": [{"id": "1", "isDefault": True}]})
    write_files(
        tmp_path,
        {"azureProfile.json": profile, "bin/az": f"#!{sys.executable}\nprint({json.dumps(token)!r})"},
    )
    (tmp_path / "bin/az").chmod(0o755)
    monkeypatch.setenv("AZURE_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    assert signers(azure, "az://bucket/data", account_name="one") == {"Bearer CLI"}
    assert signers(azure, "az://bucket/data", account_name="one", account_key=KEY) == {"SharedKey one"}


@pytest.mark.parametrize("name", ["data", "data/shard-*.tar", "data/shard-00000?.tar", "data/shardline.json"])
def test_a_shared_access_signature_in_the_url(azure, name, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "one")
    monkeypatch.setenv("AZURE_STORAGE_KEY", KEY)
    azure.script = lambda request: None if parse_qs(request.query).get("sig") == ["a+b/c="] else 403
    assert len(sl.Dataset(f"az://bucket/{name}?sv=2024&sp=rl&sig=a%2Bb%2Fc%3D")) == 3000


def test_one_version_of_an_object(minio, numbered, tmp_path):
    client, bucket = minio.client(), minio.bucket(numbered)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    key, older = "data/shard-000000.tar", numbered / "shard-000001.tar"
    version = client.put_object(Bucket=bucket, Key=key, Body=older.read_bytes())["VersionId"]
    client.put_object(Bucket=bucket, Key=key, Body=(numbered / "shard-000000.tar").read_bytes())
    source = f"s3://{bucket}/{key}?versionId={version}"
    tool("index", source, "--output", tmp_path / "ours")
    assert contents(source) == contents(tmp_path / "ours") == contents(older)
    assert "latest version" in tool("index", source, status=None).stderr


def test_indexing_signed_urls_says_how_to_open_the_result(cloud, tmp_path):
    cloud.script = lambda request: None if request.query.endswith("sig=SECRET") else 403
    tars = f"{cloud.url}/bucket/data/shard-{{000000..000001}}.tar"
    assert "storage option query" in tool("index", f"{tars}?sig=SECRET", "--output", tmp_path / "ours").stderr
    dataset = sl.Dataset(tmp_path / "ours", storage_options={"query": "?sig=SECRET"})
    assert checked(load(dataset, 50)) == EVERY[: len(dataset)]
    apart = [f"{cloud.url}/bucket/data/shard-00000{n}.tar?n={n}&sig=SECRET" for n in range(2)]
    assert "different queries" in tool("index", *apart, "--output", tmp_path / "no", status=None).stderr


def test_a_remote_manifest_cannot_choose_another_azure_account(azure):
    path = azure.folder / "bucket/data/shardline.json"
    manifest = json.loads(path.read_text())
    manifest["shards"][0]["url"] = "abfss://bucket@other.dfs.core.windows.net/data/shard-000000.tar"
    path.write_text(json.dumps(manifest))
    with pytest.raises(sl.DataError, match="points outside"):
        sl.Dataset("az://bucket/data", storage_options={"account_name": "one", "token": "dummy"})


def ways_to_give(secret, url):
    """Each is a source with a place for the name, and storage options."""
    azure = {"endpoint": url, "account_name": "one"}
    return [
        (f"{url}/bucket/{{}}?sig={secret}", {}),
        (f"{url}/bucket/{{}}", {"token": secret}),
        (f"{url}/bucket/{{}}", {"authorization": f"Basic {secret}"}),
        (f"{url}/bucket/{{}}", {"query": f"sig={secret}"}),
        (f"{url}/bucket/{{}}", {"proxy_url": f"http://user:{secret}@[", "proxy_excludes": "127.0.0.1"}),
        (url.replace("//", f"//user:{secret}@") + "/bucket/{}", {}),
        ("s3://bucket/{}", {"access_key_id": "KEY", "secret_access_key": secret, "session_token": secret}),
        (f"s3://bucket/{{}}?X-Amz-Signature={secret}", {}),
        ("gs://bucket/{}", {"bearer_token": secret}),
        (f"az://bucket/{{}}?sv=1&sig={secret}", azure),
        ("az://bucket/{}", {**azure, "sas_token": f"sv=1&sig={secret}"}),
        ("az://bucket/{}", {**azure, "account_key": secret}),
        (
            "az://bucket/{}",
            {"connection_string": f"BlobEndpoint={url};SharedAccessSignature=sv=1&sig={secret}"},
        ),
        ("az://bucket/{}", {"connection_string": f"AccountKey={secret}"}),
    ]


def test_no_secret_is_shown_stored_or_sent_to_another_host(cloud, tmp_path, caplog):
    rng, secret = random.Random(0), "SECRETsecret"
    names = [
        "data",
        "data/shard-000000.tar",
        "data/*.tar",
        "data/[",
        "data/{1..99999999999}",
        "absent",
        "a//b.tar",
    ]
    shown, opened = [], 0

    def script(request):
        echo = f"<Error><Code>Odd</Code><Message>{request.query} {request.headers}</Message></Error>".encode()
        redirect = 307, {"Location": other.url + request.path}, b""
        faults = [(status, {}, echo) for status in (400, 403, 404, 409, 429, 500, 501)] + ["drop", "flip"]
        if "shard" in request.path and rng.random() < 0.5:
            return redirect
        return rng.choice(faults) if rng.random() < failing else None

    with Scripted(cloud.folder) as other:
        cloud.script = script
        for case in range(150):
            pattern, options = rng.choice(ways_to_give(secret, cloud.url))
            source, options = pattern.replace("{}", rng.choice(names)), {**options, "retry_timeout": 0.05}
            failing = rng.choice([0, 0, 0.3, 1])
            try:
                dataset = sl.Dataset(source, cache=tmp_path / "kept/cache", storage_options=options)
                with load(dataset, 4) as loader:
                    next(iter(loader))
                    shown += [repr(dataset), repr(loader), str(loader.state_dict()), str(loader.stats())]
                opened += 1
            except (ValueError, sl.ShardlineError) as error:
                shown.append(repr(error))
            if case % 3 == 0:
                flags = [f"--storage-option={key}={value}" for key, value in options.items()]
                done = tool("index", source, "--output", tmp_path / f"kept/{case}", *flags, status=None)
                shown += [done.stdout, done.stderr]
        shown += [f"{request.query} {request.headers}" for request in other.requests]
    files = [path for path in (tmp_path / "kept").rglob("*") if path.is_file()]
    shown += [f"{path} {path.read_bytes()[:10_000]}" for path in files]
    assert opened > 10 and other.requests and any(path.name == "shardline.json" for path in files)
    assert [text for text in [*shown, caplog.text] if secret in text] == []
