"""AWS credentials from every place that the AWS CLI looks. Each endpoint is a loopback mock."""

import hashlib
import json
import re
import shutil
import sys
import time

import pytest

import shardline as sl
from helpers import checked, load, tool, write_files


def stamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))


def issued(key, seconds=3600):
    return {"AccessKeyId": key, "SecretAccessKey": "SECRET", "Token": "TOKEN", "Expiration": stamp(seconds)}


def as_json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


@pytest.fixture
def aws(server, numbered, monkeypatch, tmp_path):
    """A bucket, and an environment with no keys."""
    shutil.copytree(numbered, server.folder / "bucket/data")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    exported = {
        "AWS_CONFIG_FILE": tmp_path / "config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
        "HOME": tmp_path,
    }
    for name, value in {
        **exported,
        "AWS_ENDPOINT_URL": server.url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.url,
    }.items():
        monkeypatch.setenv(name, str(value))
    return server


def signer(request):
    """The key and the region that signed a request."""
    return re.search(r"Credential=(\w+)/\d+/([\w-]+)/", request.headers["Authorization"]).groups()


def keys_used(server, **options):
    assert sl.Dataset("s3://bucket/data", storage_options=options)[5]["cls"] == b"5"
    used, server.requests = {signer(it)[0] for it in server.requests if it.path.startswith("/bucket")}, []
    return used


def test_options_then_the_environment_then_profiles(aws, tmp_path, monkeypatch):
    profile = "[{}]\naws_access_key_id={}\naws_secret_access_key=SECRET\n"
    write_files(
        tmp_path, {"credentials": profile.format("default", "DEFAULT") + profile.format("work", "WORK")}
    )
    assert keys_used(aws) == {"DEFAULT"}
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert keys_used(aws) == {"WORK"}
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "EXPORTED")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
    assert keys_used(aws) == {"EXPORTED"}
    assert keys_used(aws, profile="default") == {"DEFAULT"}
    assert keys_used(aws, access_key_id="GIVEN", secret_access_key="SECRET") == {"GIVEN"}


def test_a_credential_process(aws, tmp_path):
    answer = {"Version": 1, "AccessKeyId": "PROCESS", "SecretAccessKey": "SECRET"}
    write_files(
        tmp_path,
        {
            "keys.py": f"print({json.dumps(answer)!r})",
            "config": f"[default]\ncredential_process={sys.executable} {tmp_path}/keys.py",
        },
    )
    assert keys_used(aws) == {"PROCESS"}


def test_single_sign_on(aws, tmp_path):
    start = f"{aws.url}/start"
    config = (
        f"[default]\nsso_start_url={start}\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=reader\n"
    )
    token = json.dumps(
        {"accessToken": "TOKEN", "expiresAt": stamp(3600), "region": "us-east-1", "startUrl": start}
    )
    write_files(
        tmp_path, {"config": config, f".aws/sso/cache/{hashlib.sha1(start.encode()).hexdigest()}.json": token}
    )
    role = {
        "accessKeyId": "SSO",
        "secretAccessKey": "SECRET",
        "sessionToken": "T",
        "expiration": int(time.time() + 3600) * 1000,
    }
    aws.script = lambda request: (
        as_json({"roleCredentials": role}) if request.path == "/federation/credentials" else None
    )
    assert keys_used(aws) == {"SSO"}


def test_aws_login(aws, tmp_path):
    session = "arn:aws:iam::000000000000:user/reader"
    keys = {"accessKeyId": "LOGIN", "secretAccessKey": "SECRET", "sessionToken": "T", "accountId": "0"}
    token = {
        "accessToken": {**keys, "expiresAt": stamp(3600)},
        "tokenType": "aws_sigv4",
        "refreshToken": "R",
        "idToken": "I",
        "clientId": "arn:aws:signin:::devtools/same-device",
        "dpopKey": "unused while the keys are good",
    }
    name = f".aws/login/cache/{hashlib.sha256(session.encode()).hexdigest()}.json"
    write_files(tmp_path, {"config": f"[default]\nlogin_session={session}\n", name: json.dumps(token)})
    assert keys_used(aws) == {"LOGIN"}


def test_a_profiles_endpoint_for_s3_comes_before_its_general_one(aws, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    config = f"[default]\nendpoint_url={aws.url}/wrong\nservices=ours\n[services ours]\ns3 =\n  endpoint_url = {aws.url}\n"
    write_files(tmp_path, {"config": config})
    assert keys_used(aws, key="GIVEN", secret="SECRET") == {"GIVEN"}


def test_web_identity(aws, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(write_files(tmp_path, {"jwt": "JWT"}) / "jwt"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/reader")
    body = "".join(
        f"<{name}>{value}</{name}>" for name, value in {**issued("WEB"), "SessionToken": "T"}.items()
    )
    for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
        body = f"<{tag}>{body}</{tag}>"
    aws.script = lambda request: (200, {}, body.encode()) if "WebIdentityToken=JWT" in request.query else None
    assert keys_used(aws) == {"WEB"}


def test_an_instance_role_unless_metadata_is_disabled(aws, monkeypatch):
    answers = {
        "/latest/api/token": (200, {"x-aws-ec2-metadata-token-ttl-seconds": "600"}, b"TOKEN"),
        "/latest/meta-data/iam/security-credentials/": (200, {}, b"reader"),
        "/latest/meta-data/iam/security-credentials/reader": as_json(
            {"Code": "Success", **issued("INSTANCE")}
        ),
    }
    aws.script = lambda request: answers.get(request.path)
    with pytest.raises(PermissionError, match="no AWS credentials"):
        keys_used(aws)
    assert aws.requests == []
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    assert keys_used(aws) == {"INSTANCE"}


def test_a_container_role_is_renewed_before_it_expires(aws, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{aws.url}/role")
    keys = (issued(*it) for it in [("FIRST", 4), ("SECOND",)])
    aws.script = lambda request: as_json(next(keys)) if request.path == "/role" else None
    dataset = sl.Dataset("s3://bucket/data")
    opening = len(aws.requests)
    time.sleep(4.1)
    assert dataset[5]["cls"] == b"5"
    signers = lambda requests: [signer(it)[0] for it in requests if it.path != "/role"]
    assert signers(aws.requests)[0] == "FIRST" and set(signers(aws.requests[opening:])) == {"SECOND"}


def test_expired_keys_are_read_again_or_reported(aws, tmp_path):
    def give(key):
        write_files(
            tmp_path, {"credentials": f"[default]\naws_access_key_id={key}\naws_secret_access_key=SECRET\n"}
        )

    give("OLD")
    iterator = iter(load("s3://bucket/data", 50, memory="400KB"))
    first = checked([next(iterator)])
    give("NEW")
    expired = 400, {}, b"<Error><Code>ExpiredToken</Code><Token-0>SECRET</Token-0></Error>"
    aws.script = lambda request: expired if signer(request)[0] == "OLD" else None
    assert first + checked(iterator) == list(range(3000))
    give("OLD")
    with pytest.raises(PermissionError, match="credentials have expired") as caught:
        sl.Dataset("s3://bucket/data")
    assert "SECRET" not in str(caught.value)


def test_the_buckets_region_is_discovered(aws):
    moved = 301, {"x-amz-bucket-region": "eu-west-3"}, b""
    aws.script = lambda request: None if signer(request)[1] == "eu-west-3" else moved
    dataset = sl.Dataset(
        "s3://bucket/data", storage_options={"access_key_id": "KEY", "secret_access_key": "SECRET"}
    )
    assert dataset[5]["cls"] == b"5"
    assert [signer(request)[1] for request in aws.requests] == ["us-east-1", *["eu-west-3"] * 3]


@pytest.mark.parametrize(
    "source",
    [
        "s3://KEY:SECRET/x@bucket/data",
        "s3://KEY:1/SECRET@bucket/data",
        'pipe:AUTH="Bearer SECRET" false x.tar',
    ],
)
def test_a_secret_written_into_a_source_is_not_shown(source, caplog):
    with pytest.raises((ValueError, sl.ShardlineError)) as caught:
        list(sl.Dataset(source))
    assert "SECRET" not in str(caught.value) + caplog.text


def test_a_buckets_manifest_cannot_send_its_token_to_a_web_server(server, numbered, monkeypatch):
    (server.folder / "web").symlink_to(numbered)
    tool("index", f"{server.url}/web/shard-000000.tar", "--output", server.folder / "bucket/index")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    assert sl.Dataset("s3://bucket/index", storage_options={"token": "SECRET"})[5]["cls"] == b"5"
    headers = [str(it.headers) for it in server.requests if it.path.startswith("/web")]
    assert headers and not any("SECRET" in it for it in headers)
