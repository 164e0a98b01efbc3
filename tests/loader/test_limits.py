"""Input past a limit is refused with its cause, and what grows does so in proportion."""

import json
import signal
import subprocess
import threading

import numpy as np
import pytest

import shardline as sl
from helpers import load, python, write_samples
from media import film
from odd_inputs import CASES


@pytest.mark.parametrize("name", CASES)
def test_odd_input_is_refused_with_its_cause(name, tmp_path):
    CASES[name].write(tmp_path / "s")
    job = python(f"source = sys.argv[1]; {CASES[name].code}", tmp_path / "s")
    assert CASES[name].message in job.communicate()[1] and job.returncode == 1


def test_more_memory_or_a_crop_admits_a_long_sound(tmp_path):
    CASES["ten minutes among short clips"].write(tmp_path / "s")
    assert load(tmp_path / "s", 8, fields={"x": sl.Audio()}).peek()["x"].shape == (8, 9_600_000)
    cropped = load(tmp_path / "s", 16, fields={"x": sl.Audio(seconds=2)}, memory="256MB")
    assert cropped.peek()["x"].shape == (16, 32_000)


def test_a_thousand_columns_keep_their_values(tmp_path):
    values = {f"c{n}": n / 2 for n in range(997)} | {"a.b": 1, "a": {"b": 2, "c": [3, {"d": np.inf}]}}
    with sl.Writer(tmp_path, columns=[*list(values)[:-1], "a.c.0", "a.c.1.d"]) as writer:
        writer.write({"__key__": 0, "json": values})
    found = {name: sl.Dataset(tmp_path).column(name)[0] for name in ("c0", "c996", "a.b", "a.c.0", "a.c.1.d")}
    assert found == {"c0": 0, "c996": 498, "a.b": 1, "a.c.0": 3, "a.c.1.d": np.inf}


def test_a_damaged_file_of_counts_is_written_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = write_samples(tmp_path / "s", [{"tokens.npy": np.arange(1, 9)}] * 50)
    rows = len(sl.Packed(folder, 16))
    whole = {file: file.read_bytes() for file in (tmp_path / "cache").rglob("*.counts")}
    for file in whole:
        file.write_bytes(b"damaged")
    assert len(sl.Packed(folder, 16)) == rows
    assert whole and {file: file.read_bytes() for file in whole} == whole


def test_the_state_of_a_blend_names_each_source_once(numbered):
    data = sl.Dataset(numbered)
    sources = {f"source-{n}": data.subset([n]) for n in range(20)}
    shares = lambda turn: {name: 1 + (n + turn) % 3 for n, name in enumerate(sources)}
    blend = lambda: sl.Blend(
        sources, shares=shares(0), changes={10 * turn: shares(turn) for turn in range(1, 50)}
    )
    loader, again = (load(blend(), 10, steps=100) for _ in range(2))
    loader.seek(60)
    state = json.dumps(loader.state_dict())
    assert state.count("source-7") == 1 and len(state) < 25 * 20 * 50
    again.load_state_dict(json.loads(state))
    assert again.peek()["__key__"] == loader.peek()["__key__"]


@pytest.mark.parametrize("ending", ["next(iter(loader))", "loader.peek()", "exit"])
def test_video_on_a_stalled_store_gives_way_to_ctrl_c_and_to_an_exit(ending, server):
    write_samples(server.folder / "s", [{"mp4": film(np.arange(20) / 10) + bytes(3 << 20)}] * 2)
    is_stalled = threading.Event()

    def script(request):
        # Opening the dataset asks for a first byte, to see whether the server has ranges.
        if request.path.endswith(".tar") and not request.headers["Range"].startswith("bytes=0-"):
            is_stalled.set()
            server.closing.wait()

    server.script = script
    leaving = "threading.Thread(target=list, args=[loader], daemon=True).start(); sys.stdin.readline()"
    code = f"""
        import threading
        loader = sl.Loader(sys.argv[1], 1, fields={{"x": sl.Video(frames=2, seconds=1)}}, arrays="numpy")
        {leaving if ending == "exit" else ending}
    """
    job = python(code, f"{server.url}/s", stdin=subprocess.PIPE)
    try:
        assert is_stalled.wait(100)
        if ending != "exit":
            job.send_signal(signal.SIGINT)
        errors = job.communicate("\n", timeout=100)[1]
    finally:
        job.kill()
    assert job.returncode == (0 if ending == "exit" else -signal.SIGINT), errors
