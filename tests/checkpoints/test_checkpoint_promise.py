"""Once `wait()` has returned for a step, a restart restores that step or a later one, with every file."""

import concurrent.futures
import json
import shutil
import subprocess
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardline as sl
from helpers import ROOT, python, write_files
from launching import run
from test_checkpoints import files_of, held, restored, save, steps_in

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SAVE = f"""
        import os
        def save(checkpoints, step, files={ {step: files_of(step) for step in (1, 2, 3)}!r}):
            with checkpoints.save(step) as folder:
                for name, data in files[step].items():
                    (folder / name).parent.mkdir(exist_ok=True)
                    (folder / name).write_bytes(data)
"""


@pytest.fixture
def checkpoints(tmp_path):
    with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging", keep=1) as made:
        save(made, 1)
        made.wait()
        yield made


@pytest.fixture(params=["folder", "minio"])
def destination(request, tmp_path):
    is_local = request.param == "folder"
    return tmp_path / "run" if is_local else f"s3://{request.getfixturevalue('minio').bucket()}/run"


class SlowWriter(dcp.FileSystemWriter):
    def __init__(self, folder, gate):
        super().__init__(folder)
        self.gate = gate

    def prepare_local_plan(self, plan):
        self.gate.wait()
        return super().prepare_local_plan(plan)


def test_an_asynchronous_save_that_is_not_handed_over_displaces_nothing(checkpoints, tmp_path):
    gate = threading.Event()
    with pytest.raises(sl.DataError, match="finish_after"), checkpoints.save(2) as folder:
        (folder / "step.txt").write_text("2")
        dcp.async_save({"weight": torch.ones(3)}, storage_writer=SlowWriter(folder, gate))
        timer = threading.Timer(0.5, gate.set)
        timer.daemon = True
        timer.start()
    checkpoints.wait()
    assert restored(tmp_path / "run", tmp_path / "other") == 1


def test_an_asynchronous_save_that_is_handed_over_is_stored_whole(checkpoints, tmp_path):
    gate, weight = threading.Event(), torch.ones(3)
    with checkpoints.save(2) as folder:
        checkpoints.finish_after(dcp.async_save({"weight": weight}, storage_writer=SlowWriter(folder, gate)))
    weight += 1
    assert restored(tmp_path / "run", tmp_path / "other") == 1
    gate.set()
    step, folder = checkpoints.restore()
    dcp.load({"weight": weight}, checkpoint_id=folder)
    assert (step, weight.tolist()) == (2, [1, 1, 1])


def test_a_future_that_fails_saves_nothing(checkpoints):
    future = concurrent.futures.Future()
    with checkpoints.save(2) as folder:
        write_files(folder, files_of(2))
        checkpoints.finish_after(future)
    future.set_exception(OSError("no space"))
    with pytest.raises(sl.DataError, match=r"step 2 were not written.*no space"):
        checkpoints.wait()
    assert checkpoints.restore()[0] == 1
    with pytest.raises(RuntimeError, match="inside the with block"):
        checkpoints.finish_after(future)


def test_a_file_that_comes_after_the_drain_withdraws_its_checkpoint(tmp_path):
    with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging") as checkpoints:
        save(checkpoints, 1)
        with checkpoints.save(2) as folder:
            write_files(folder, files_of(2))
        checkpoints.wait()
        (folder / "late.bin").write_text("the model")
        with pytest.raises(sl.DataError, match=r"step 2 has been withdrawn: late\.bin"):
            checkpoints.wait()
    assert restored(tmp_path / "run", tmp_path / "staging") == 1


def test_a_second_job_can_restore_but_not_save(destination, tmp_path):
    with sl.Checkpoints(destination, staging=tmp_path / "a", keep=1) as first:
        save(first, 1)
        first.wait()
        with sl.Checkpoints(destination, staging=tmp_path / "b", keep=1) as second:
            assert second.restore()[0] == 1
            for step in (7, 8):
                with pytest.raises(FileExistsError, match="another process is writing"):
                    save(second, step)
        save(first, 2)
        first.wait()
    assert restored(destination, tmp_path / "b") == 2


@pytest.mark.parametrize("starts_first", [False, True])
def test_a_job_that_another_has_overtaken_is_refused(starts_first, destination, tmp_path):
    jobs = [sl.Checkpoints(destination, staging=tmp_path / name) for name in "ab"]
    late, quick = jobs if starts_first else jobs[::-1]
    with quick:
        save(quick, 5)
    with late, pytest.raises(FileExistsError, match="another job has saved step 5"):
        save(late, 1)
    assert restored(destination, tmp_path / "a") == 5


def test_wait_does_not_report_a_destination_that_is_gone(checkpoints, tmp_path):
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(FileExistsError, match="its lock has been deleted"):
        checkpoints.wait()


def killed_after_three_saves(tmp_path):
    """Returns the job, whose forked child lives until the job's input is closed."""
    code = f"""{SAVE}
        checkpoints = sl.Checkpoints(sys.argv[1] + "/run", staging=sys.argv[1] + "/staging", rate="5KB")
        save(checkpoints, 1)
        checkpoints.wait()
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        save(checkpoints, 2)
        save(checkpoints, 3)
        os.kill(os.getpid(), 9)
    """
    job = python(code, tmp_path, stdin=subprocess.PIPE)
    assert job.wait() == -9
    return job


def test_a_child_that_outlives_the_job_keeps_no_save_from_being_finished(tmp_path):
    job = killed_after_three_saves(tmp_path)
    try:
        with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging") as checkpoints:
            assert checkpoints.restore()[0] == 3
            save(checkpoints, 4)
    finally:
        job.communicate()
    assert steps_in(tmp_path / "run")[-1] == 4


def test_a_destination_that_is_deleted_after_a_kill_stays_deleted(tmp_path):
    killed_after_three_saves(tmp_path).communicate()
    shutil.rmtree(tmp_path / "run")
    assert restored(tmp_path / "run", tmp_path / "staging") == 0


def test_the_restored_files_make_room_for_the_next_save(checkpoints, tmp_path):
    checkpoints.close()
    with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging", staging_size=8000) as again:
        assert held(again.restore()[1]) == files_of(1)
        with again.save(2) as folder:
            assert not list((tmp_path / "staging").rglob("model.bin"))
            write_files(folder, files_of(2))
    assert restored(tmp_path / "run", tmp_path / "other") == 2


def test_a_drain_that_fails_at_exit_fails_the_process(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    server.script = lambda request: 403 if request.path.endswith("model.bin") else None
    code = f"""{SAVE}
        import atexit
        atexit.register(print, "cleared up")
        checkpoints = sl.Checkpoints("s3://bucket/run", staging=sys.argv[1])
        save(checkpoints, 1)
    """
    job = python(code, tmp_path)
    printed, errors = job.communicate()
    assert (job.returncode, printed) == (1, "cleared up\n") and "step 1 was not stored" in errors


@pytest.mark.timeout(400)
def test_ranks_get_their_own_state_and_files_or_are_told(tmp_path):
    run(ROOT / "tests/jobs/saves_for_each_rank.py", tmp_path, ranks=2)
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[0, "0"], [1, "1"]]
    with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "other") as alone:
        with pytest.raises(ValueError, match="each of 2 ranks saved a loader state of its own"):
            alone.restore(loader=torch.nn.Linear(1, 1))
        found = held(alone.restore(loader=False)[1])
    assert found == {"config": b"same", "saved-by-rank-0/rng": b"0", "saved-by-rank-1/rng": b"1"}


@pytest.mark.parametrize("successor_saves", [False, True])
def test_a_job_that_outlives_its_destination_brings_nothing_back(successor_saves, tmp_path):
    def start():
        return sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging", keep=1)

    with start() as old:
        save(old, 1)
        old.wait()
        shutil.rmtree(tmp_path / "run")
        if successor_saves:
            with start() as new:
                save(new, 3)
                new.wait()
        with pytest.raises(FileExistsError, match="has been deleted"):
            save(old, 2)
            old.wait()
    with start() as restarted:
        assert restarted.restore()[0] == (3 if successor_saves else 0)


def test_a_restart_withdraws_a_checkpoint_that_got_a_file_just_before_the_kill(tmp_path):
    code = f"""{SAVE}
        checkpoints = sl.Checkpoints(sys.argv[1], staging=sys.argv[2])
        save(checkpoints, 1)
        with checkpoints.save(2) as folder:
            (folder / "config").write_text("early")
        checkpoints.wait()
        (folder / "model").write_text("late")
        os._exit(0)
    """
    assert python(code, tmp_path / "run", tmp_path / "staging").wait() == 0
    with sl.Checkpoints(tmp_path / "run", staging=tmp_path / "staging") as restarted:
        assert restarted.restore()[0] == 1
