"""`Checkpoints` on one rank. `soak_checkpoints.py` has several, which are killed."""

import os
import random
import shutil
import threading
import time

import pytest

import shardline as sl
from helpers import ROOT, indices, load, output_of, python, write_files
from soak_checkpoints import soak


def files_of(step):
    return {"model.bin": random.Random(step).randbytes(5000), ".metadata": b"%d" % step, "a b/é.txt": b""}


def save(checkpoints, step, **options):
    with checkpoints.save(step, **options) as folder:
        write_files(folder, files_of(step))


def held(folder):
    return {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def restored(destination, staging, **options):
    with sl.Checkpoints(destination, staging=staging) as checkpoints:
        step, folder = checkpoints.restore(**options)
        assert (folder and held(folder)) == (files_of(step) if step else None)
        return step


def steps_in(destination):
    return sorted(int(it.name.split(".")[0].removeprefix("step-")) for it in destination.glob("step-*"))


@pytest.fixture
def saved(tmp_path):
    with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging") as checkpoints:
        for step in (1, 2, 3):
            save(checkpoints, step)
    return tmp_path / "run"


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    (server.folder / "bucket").mkdir()
    return "s3://bucket/run"


def test_the_position_comes_back_with_the_files(numbered, tmp_path):
    loader, again = (load(numbered, 10, shuffle=True) for _ in range(2))
    checkpoints = sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging")
    assert checkpoints.restore(loader=loader) == (0, None)
    batches = iter(loader)
    next(batches)
    save(checkpoints, 1, loader=loader)
    rest = indices(batches)
    checkpoints.wait()
    assert restored(tmp_path / "run", tmp_path / "elsewhere", loader=again) == 1
    assert indices(again) == rest

    stats = loader.stats()
    assert (stats.saves, stats.durable_step) == (1, 1) and stats.durable_age_s >= 0
    assert 0 < stats.goodput < 1 and stats.save_s > 0 and "step 1, saved" in str(stats)


def test_a_large_file_goes_through_minio(minio, tmp_path):
    data = os.urandom(20 << 20)
    destination = f"s3://{minio.bucket()}/run"
    with sl.Checkpoints(destination, staging=tmp_path / "one", keep=1) as checkpoints:
        for step in (1, 2):
            with checkpoints.save(step) as folder:
                write_files(folder, {**files_of(step), "large": data})
    with sl.Checkpoints(destination, staging=tmp_path / "other") as checkpoints:
        assert held(checkpoints.restore()[1]) == {**files_of(2), "large": data}
        with pytest.raises(FileNotFoundError, match=r"no checkpoint of step 1; the steps are \[2\]"):
            checkpoints.restore(step=1)


def test_what_release_one_stored_is_restored(tmp_path):
    assert (
        restored(shutil.copytree(ROOT / "tests/golden/checkpoints", tmp_path / "run"), tmp_path / "staging")
        == 7
    )


def test_keep_removes_only_what_was_saved_and_goes_by_when(saved, tmp_path):
    (oldest,) = saved.glob("step-1.*")
    write_files(saved, {"notes.txt": "mine", f"{oldest.name}/rank-0/score.txt": "mine"})
    with sl.Checkpoints(saved, staging=tmp_path / "staging", keep=1) as checkpoints:
        with pytest.raises(FileExistsError, match=r"step 3.*call restore"):
            save(checkpoints, 9)
        assert checkpoints.restore(step=1)[0] == 1
        save(checkpoints, 2)
    assert steps_in(saved) == [1, 2] and held(oldest) == {"rank-0/score.txt": b"mine"}
    assert (saved / "notes.txt").exists() and len(list(saved.glob("parts/*"))) == 2
    assert len(list((tmp_path / "staging").rglob("model.bin"))) == 1
    assert restored(saved, tmp_path / "other") == 2


@pytest.mark.parametrize("victim", ["step-3.*/rank-0/model.bin", "records/step-3.*"])
@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(saved, tmp_path, caplog, victim, harm):
    (file,) = saved.glob(victim)
    data = file.read_bytes()
    file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:] if harm == "flip" else data[:-9])
    assert restored(saved, tmp_path / "other") == 2
    assert "step 3 is damaged" in caplog.text


def test_staging_and_the_destination_stand_in_for_each_other(saved, tmp_path):
    (staged,) = (tmp_path / "staging").rglob(".metadata")
    staged.write_text("4")
    for file in saved.rglob("model.bin"):
        file.unlink()
    assert restored(saved, tmp_path / "staging") == 3
    with pytest.raises(sl.DataError, match=r"step 1 is damaged.*no other"):
        restored(saved, tmp_path / "other")


def test_damaged_checkpoints_displace_no_sound_one(saved, tmp_path):
    for file in saved.glob("step-[23].*/rank-0/model.bin"):
        file.unlink()
    with sl.Checkpoints(saved, staging=tmp_path / "other", keep=2) as checkpoints:
        assert checkpoints.restore()[0] == 1
        save(checkpoints, 4)
    assert restored(saved, tmp_path / "third", step=1) == 1


def test_staging_may_be_emptied_under_a_running_job(saved, tmp_path):
    with sl.Checkpoints(saved, staging=tmp_path / "staging") as checkpoints:
        shutil.rmtree(tmp_path / "staging")
        assert held(checkpoints.restore()[1]) == files_of(3)
        shutil.rmtree(tmp_path / "staging")
        save(checkpoints, 4)
        assert held(checkpoints.restore()[1]) == files_of(4)


def test_a_removed_destination_does_not_come_back_from_staging(saved, tmp_path):
    shutil.rmtree(saved)
    assert restored(saved, tmp_path / "staging") == 0


def test_a_link_or_no_file_at_all_is_no_checkpoint(saved, tmp_path):
    with sl.Checkpoints(saved, staging=tmp_path / "staging", keep=1) as checkpoints:
        checkpoints.restore()
        with pytest.raises(ValueError, match="is a link"), checkpoints.save(4) as folder:
            (folder / "link").symlink_to(__file__)
        with checkpoints.save(5):
            pass
        with pytest.raises(sl.DataError, match="no rank wrote a file"):
            checkpoints.wait()
        assert checkpoints.restore()[0] == 3


def test_a_saved_position_is_left_behind_only_on_request(numbered, tmp_path):
    with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging") as checkpoints:
        save(checkpoints, 1, loader=load(numbered, 10))
    with pytest.raises(ValueError, match="give loader= to go on from there, or loader=False"):
        restored(tmp_path / "run", tmp_path / "staging")
    assert restored(tmp_path / "run", tmp_path / "staging", loader=False) == 1


def test_a_block_that_raises_saves_nothing(tmp_path):
    with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging") as checkpoints:
        save(checkpoints, 1)
        with pytest.raises(KeyError), checkpoints.save(2) as folder:
            write_files(folder, files_of(2))
            raise KeyError
        assert not folder.exists() and checkpoints.restore()[0] == 1


def test_a_failed_drain_raises_once_and_the_next_start_finishes_it(server, bucket, tmp_path):
    with sl.Checkpoints(bucket, staging=tmp_path / "staging") as checkpoints:
        server.script = lambda request: 403 if request.path.endswith("model.bin") else None
        save(checkpoints, 1)
        with pytest.raises(PermissionError, match="step 1 was not stored"):
            checkpoints.wait()
        assert checkpoints.restore() == (0, None)
    server.script = lambda request: None
    assert restored(bucket, tmp_path / "staging") == 1


@pytest.mark.parametrize(
    ("options", "ahead", "reason"),
    [({}, 2, "still being drained"), ({"staging_size": 6000}, 1, "staging is full")],
)
def test_a_save_waits_for_drains_and_says_so(server, bucket, tmp_path, caplog, options, ahead, reason):
    gate = threading.Event()
    server.script = lambda request: gate.wait() and None if "/parts/" in request.path else None
    with sl.Checkpoints(bucket, staging=tmp_path / "staging", **options) as checkpoints:
        for step in range(ahead):
            save(checkpoints, step + 1)
        assert not caplog.text
        late = threading.Thread(target=save, args=(checkpoints, 9))
        late.start()
        try:
            while late.is_alive() and reason not in caplog.text:
                time.sleep(0.01)
            assert late.is_alive()
            # Somebody who only restores leaves a running job's staging alone.
            assert restored(bucket, tmp_path / "staging") == 0
        finally:
            gate.set()
            late.join()
    assert restored(bucket, tmp_path / "other") == 9


@pytest.mark.parametrize(("ending", "staging"), [("pass", "other"), ("os.kill(os.getpid(), 9)", "staging")])
def test_an_exit_waits_for_the_drain_and_a_kill_leaves_it_to_the_next_start(tmp_path, ending, staging):
    code = f"""
        import os
        checkpoints = sl.Checkpoints(sys.argv[1] + "/run", staging=sys.argv[1] + "/staging", rate="10KB")
        with checkpoints.save(5) as folder:
            for name, data in {files_of(5)!r}.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(data)
        {ending}
    """
    python(code, tmp_path).communicate(timeout=60)
    assert restored(tmp_path / "run", tmp_path / staging) == 5


def test_a_file_that_grows_after_its_block_is_not_stored(tmp_path):
    checkpoints = sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging", rate="5KB")
    save(checkpoints, 1)
    with checkpoints.save(2) as folder:
        file = (folder / "late").open("w")
        file.write("in a buffer")
    file.close()
    with pytest.raises(sl.DataError, match="inside the with block"):
        checkpoints.wait()


def test_ranks_need_a_process_group(tmp_path):
    code = """
        try:
            sl.Checkpoints(sys.argv[1], staging=sys.argv[1])
        except ValueError as error:
            print(error)
    """
    environment = {**os.environ, "RANK": "1", "WORLD_SIZE": "2"}
    assert "init_process_group" in output_of(python(code, tmp_path, env=environment))


@pytest.mark.timeout(400)
def test_a_short_chaos_run_restores_weights_that_match_the_position(tmp_path):
    counts = soak(tmp_path, seconds=0, seed=1)
    assert (
        counts["waits"] >= 1
        and counts["kills"] >= 3
        and counts["restores"] >= 2
        and counts["store faults"] >= 1
    )


def test_a_record_that_another_rank_prunes_while_it_is_listed_is_no_failure(saved, tmp_path):
    """A link to nothing is listed and then not found, as such a record is."""
    (saved / "records/step-0.run-0-0000000000000000.save-0.jsonl").symlink_to("pruned")
    with sl.Checkpoints(saved, staging=tmp_path / "other") as checkpoints:
        assert checkpoints.restore()[0] == 3
        save(checkpoints, 4)
        checkpoints.wait()
    assert restored(saved, tmp_path / "third") == 4


def test_a_part_that_is_gone_when_it_is_read_is_no_failure(server, bucket, tmp_path):
    gone = iter([404])
    is_part = lambda request: request.method == "GET" and request.path.endswith(".rank-0.jsonl")
    server.script = lambda request: next(gone, None) if is_part(request) else None
    with sl.Checkpoints(bucket, staging=tmp_path / "staging") as checkpoints:
        save(checkpoints, 1)
        checkpoints.wait()
    assert next(gone, None) is None and restored(bucket, tmp_path / "other") == 1
