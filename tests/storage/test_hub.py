"""hf:// sources, and any resolver that redirects."""

import collections
import json
import pickle
import shutil

import pytest

import shardline as sl
from helpers import checked, contents, load, tool, tool_json, write_files, write_numbered
from hub import REPOSITORY

URL = f"hf://{REPOSITORY}"
EVERY = list(range(3000))


@pytest.fixture
def bare(numbered, tmp_path):
    return shutil.copytree(numbered, tmp_path / "bare", ignore=shutil.ignore_patterns("*.slx", "*.json"))


def test_the_mock_serves_huggingface_hub_itself(hub, numbered, monkeypatch):
    import huggingface_hub.constants

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    commit, hub.page_size = hub.push(numbered), 3
    api = huggingface_hub.HfApi(endpoint=hub.site.url)
    assert api.dataset_info("owner/set", revision="main").sha == commit
    names = api.list_repo_files("owner/set", repo_type="dataset")
    assert names == sorted(f"data/{path.name}" for path in numbered.iterdir())


@pytest.mark.parametrize("by_url", [False, True])
def test_an_epoch_asks_the_resolver_once_for_each_file(hub, numbered, by_url):
    hub.push(numbered)
    source = f"{hub.site.url}/{REPOSITORY}/resolve/main/data" if by_url else f"{URL}/data"
    assert sorted(checked(load(source, 50, shuffle=True, memory="2MB"))) == EVERY
    assert max(collections.Counter(hub.asked("resolve")).values()) <= 3
    assert len(hub.cdn.requests) > 10 * len(hub.asked("resolve"))


def test_a_resolver_that_is_not_the_hub_is_spared_too(hub, numbered, monkeypatch):
    hub.push(numbered)
    monkeypatch.delenv("HF_ENDPOINT")
    source = f"{hub.site.url}/{REPOSITORY}/resolve/main/data/shard-{{000000..000002}}.tar"
    assert checked(load(source, 50, shuffle=True, memory="2MB"))
    assert max(collections.Counter(hub.asked("resolve")).values()) <= 3


def test_a_link_is_asked_for_again_when_it_expires(hub, numbered):
    hub.push(numbered)
    batches = iter(load(f"{URL}/data", 50, shuffle=True, memory="2MB"))
    first = checked([next(batches) for _ in range(10)])
    hub.expire_links()
    assert sorted(first + checked(batches)) == EVERY
    assert 2 <= max(collections.Counter(hub.asked("resolve")).values()) <= 3


def test_a_link_that_expires_before_its_first_use_is_asked_for_once_more(hub, numbered):
    hub.push(numbered)
    refusals = iter([403])
    hub.cdn.script = lambda request: next(refusals, None)
    assert checked(load(f"{URL}/data", 100)) == EVERY

    hub.cdn.script = lambda request: 403
    with pytest.raises(PermissionError, match="403"):
        sl.Dataset(f"{URL}/data")[0]
    assert not any(".shardline-previous" in path for path in hub.asked("resolve"))


def test_a_dataset_keeps_its_commit_through_pushes_and_pickling(hub, numbered, tmp_path):
    commit = hub.push(numbered)
    dataset = sl.Dataset(f"{URL}/data")
    hub.push(write_numbered(tmp_path / "other", 10, salt=1))
    assert checked(load(pickle.loads(pickle.dumps(dataset)), 100)) == checked(load(dataset, 100)) == EVERY
    assert len(hub.asked("revision")) == 1
    assert (len(sl.Dataset(f"{URL}/data")), len(sl.Dataset(f"{URL}@{commit}/data"))) == (10, 3000)


@pytest.mark.parametrize(
    ("revision", "typed"),
    [("v1.0", "v1.0"), ("refs/convert/parquet", "refs/convert/parquet"), ("my/branch", "my%2Fbranch")],
)
def test_revisions(hub, numbered, revision, typed):
    hub.push(numbered, revision=revision)
    assert len(sl.Dataset(f"{URL}@{typed}/data")) == 3000
    with pytest.raises(FileNotFoundError, match="no such revision"):
        sl.Dataset(f"{URL}/data")


def test_patterns_over_pages_and_odd_names(hub, bare):
    hub.push(bare, "a b/c#é")
    hub.page_size = 2
    for pattern in ("a b/c#é", "a b/c#é/*.tar", "**/shard-*.tar"):
        assert contents(f"{URL}/{pattern}") == contents(bare)
    with pytest.raises(FileNotFoundError, match="no file matches"):
        sl.Dataset(f"{URL}/absent/*.tar")


def test_indexing_elsewhere_pins_the_commit_and_then_needs_no_api(hub, bare, tmp_path):
    commit = hub.push(bare)
    assert "--output" in tool("index", f"{URL}/data/*.tar", status=None).stderr
    assert tool_json("index", f"{URL}/data/*.tar", "--output", tmp_path / "ours")["samples"] == 3000
    listed = json.loads((tmp_path / "ours/shardline.json").read_text())["shards"][0]
    assert listed["url"] == f"{URL}@{commit}/data/shard-000000.tar"
    hub.push(write_files(tmp_path / "emptied", {"README.md": ""}))
    hub.site.requests.clear()
    assert sorted(checked(load(tmp_path / "ours", 50, shuffle=True))) == EVERY
    assert hub.asked("revision") == hub.asked("tree") == []


def test_packing_from_the_hub_to_a_bucket_sends_the_token_to_the_hub_alone(hub, server, bare, monkeypatch):
    hub.push(bare)
    hub.token = "hf_SECRET"
    options = [f"--storage-option=endpoint={server.url}", "--storage-option=token=hf_SECRET"]
    assert tool_json("pack", f"{URL}/data", "s3://bucket/copy", *options)["samples"] == 3000
    assert not any("SECRET" in str(it.headers) for it in server.requests + hub.cdn.requests)
    assert "can only be read" in tool("pack", bare, f"{URL}/data", *options, status=None).stderr


def test_tokens_are_found_as_huggingface_hub_finds_them(hub, numbered, tmp_path, monkeypatch):
    def opens_with(wanted, **options):
        hub.token = wanted
        try:
            return sl.Dataset(f"{URL}/data", storage_options=options)[7]["cls"] == b"7"
        except PermissionError as error:
            assert "hf auth login" in str(error)
            return False

    hub.push(numbered)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert not opens_with("hf_file")
    write_files(tmp_path, {"token": "hf_file\r\n", "elsewhere": "hf_path"})
    assert opens_with("hf_file") and not opens_with("hf_file", anonymous=True)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "elsewhere"))
    assert opens_with("hf_path")
    monkeypatch.setenv("HF_TOKEN", "hf_variable")
    assert opens_with("hf_variable") and opens_with("hf_given", token="hf_given")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert not opens_with("hf_variable")
    assert not any(request.headers["Authorization"] for request in hub.cdn.requests)


def test_what_is_wrong_with_a_name_is_said(hub, numbered):
    hub.push(numbered)
    with pytest.raises(PermissionError, match=r"no such repository.*datasets/ before it"):
        sl.Dataset("hf://owner/set/data")
    with pytest.raises(ValueError, match="hf://datasets/OWNER/NAME"):
        sl.Dataset("hf://datasets/set")
    hub.token, hub.is_gated = "hf_x", True
    with pytest.raises(PermissionError, match=r"gated.*accept its terms"):
        sl.Dataset(f"{URL}/data")


def test_a_token_that_is_refreshed_in_a_home_with_a_tilde_is_taken_up(hub, numbered, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", "~/hf")
    hub.push(numbered)
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(token := "hf_first")
    hub.token = token
    dataset = sl.Dataset("hf://datasets/owner/set/data")
    (tmp_path / "hf/token").write_text(token := "hf_second")
    hub.token = token
    assert checked(load(dataset, 100)) == EVERY


def test_offline_means_no_request(hub, numbered, monkeypatch):
    hub.push(numbered)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ValueError, match="HF_HUB_OFFLINE forbids"):
        sl.Dataset("hf://datasets/owner/set/data")
    assert not hub.site.requests


def test_a_bucket_is_read_by_its_manifest_or_a_pattern(hub, numbered):
    for name in ("data", "data-old"):
        shutil.copytree(numbered, hub.folder / "buckets/owner/store" / name)
    for source in ("data", "data/*.tar"):
        assert checked(load(f"hf://buckets/owner/store/{source}", 100)) == EVERY
