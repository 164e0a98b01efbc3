"""Where credentials go, which settings decide the server, and what reaches a terminal."""

import copy
import json
import multiprocessing
import pickle
import shutil

import pytest
import torch

import shardline as sl
from helpers import checked, load, output_of, python, tool, write_files, write_samples

EVERY = list(range(3000))


@pytest.fixture
def guarded(server, numbered):
    """A dataset that needs both a token and a signature."""
    shutil.copytree(numbered, server.folder / "data")
    is_allowed = lambda it: it.headers["Authorization"] == "Bearer TOKEN" and "sig=SIGNED" in it.query
    server.script = lambda request: None if is_allowed(request) else 403
    return sl.Dataset(f"{server.url}/data?sig=SIGNED", storage_options={"token": "TOKEN", "read_timeout": 77})


def test_a_saved_pickle_holds_no_secret(guarded, tmp_path):
    loader = load(guarded.subset(range(50)), 10)
    torch.save({"loader": loader}, tmp_path / "checkpoint.pt")
    (tmp_path / "loader.pickle").write_bytes(pickled := pickle.dumps(loader))
    for saved in (pickled, (tmp_path / "checkpoint.pt").read_bytes()):
        assert b"TOKEN" not in saved and b"SIGNED" not in saved and b"read_timeout" in saved
    for twin in (pickle.loads(pickled).dataset, copy.copy(guarded), copy.deepcopy(guarded)):
        assert twin[7] == guarded[7]
    code = """
        import pickle
        try:
            pickle.load(open(sys.argv[1], "rb"))
        except PermissionError:
            print("denied")
    """
    assert output_of(python(code, tmp_path / "loader.pickle")).split() == ["denied"]


def test_secrets_reach_spawned_workers(guarded):
    batches = torch.utils.data.DataLoader(
        guarded, None, sampler=[7], num_workers=1, multiprocessing_context="spawn"
    )
    assert [it["__key__"] for it in batches] == [guarded[7]["__key__"]]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(len, (guarded,)) == 3000


@pytest.mark.parametrize("store", ["web", "bucket"])
def test_a_remote_manifest_leads_to_no_local_file_and_takes_no_secret_along(
    store, server, numbered, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    folder = shutil.copytree(numbered, server.folder / "bucket/data")
    manifest = json.loads((folder / "shardline.json").read_text())
    source = f"{server.url}/bucket/data" if store == "web" else "s3://bucket/data"

    def read(place):
        shards = [{**it, "url": f"{place}/{it['name']}"} for it in manifest["shards"]]
        (folder / "shardline.json").write_text(json.dumps({**manifest, "shards": shards}))
        return checked(load(sl.Dataset(source, storage_options={"token": "TOKEN"}), 100))

    for local in (numbered, f"file://{numbered}"):
        with pytest.raises(sl.DataError, match="points outside its dataset"):
            read(local)
    stranger = f"http://localhost:{server.server_port}/bucket/data"
    if store == "web":
        with pytest.raises(sl.DataError, match="points outside its dataset"):
            read(stranger)
    else:
        assert read(stranger) == EVERY
    assert not [
        it for it in server.requests if "localhost" in it.headers["Host"] and "TOKEN" in str(it.headers)
    ]


@pytest.mark.parametrize("way", ["profile", "option"])
def test_a_virtual_host_has_the_bucket_in_its_name(way, server, numbered, tmp_path, monkeypatch):
    """The mock stands in as a proxy, so that no name needs to be resolved."""
    shutil.copytree(numbered, server.folder / "data")
    options = {"endpoint": "http://store.test", "proxy_url": server.url}
    if way == "option":
        options["virtual_hosted_style_request"] = True
    else:
        write_files(tmp_path, {"config": "[default]\ns3 =\n  addressing_style = virtual\n"})
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert checked(load(sl.Dataset("s3://bucket/data", storage_options=options), 100)) == EVERY
    assert {it.headers["Host"] for it in server.requests} == {"bucket.store.test"}


def test_an_ipv6_address_is_one_source(server, numbered):
    shutil.copytree(numbered, server.folder / "data")
    dataset = sl.Dataset("http://[::1]:8000/data", storage_options={"proxy_url": server.url})
    assert checked(load(dataset, 100)) == EVERY and server.requests[0].headers["Host"] == "[::1]:8000"


def test_an_option_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="give read_timeout or retry_timeout"):
        sl.Dataset("s3://bucket/data", storage_options={"timeout": "5s"})


def test_names_cannot_drive_a_terminal_or_reorder_its_text(tmp_path):
    name = "a\u202eb\x9bc"
    folder = write_samples(tmp_path / "s", [{f"{name}.jpg": b"no image"}])
    for command in (["inspect"], ["verify", "--decode"]):
        for flags in ([], ["--json"]):
            done = tool(*command, folder, *flags, status=None)
            shown = done.stdout + done.stderr
            assert "202e" in shown and not {"\u202e", "\x9b"} & set(shown)
    found = json.loads(tool("inspect", folder, "--json").stdout)
    assert name in json.dumps(found, ensure_ascii=False)
