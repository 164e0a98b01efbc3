"""Starting and stopping: nothing is left running, and nothing hangs."""

import contextlib
import copy
import gc
import os
import signal
import threading
from unittest import mock

import psutil
import pytest
import torch

import shardline as sl
from helpers import checked, eventually, indices, load, output_of, python, write_numbered

# A stall that this dataset meets cannot end by itself.
PATIENT = "sl.Dataset(sys.argv[1], storage_options={'read_timeout': 3600, 'retry_timeout': 3600})"
MODES = ["", "transform=dict", "transform=dict, num_workers=2"]


@pytest.fixture
def url(server, numbered):
    (server.folder / "s").symlink_to(numbered)
    return f"{server.url}/s"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("remote", [False, True])
def test_every_way_of_stopping_leaves_nothing_running(numbered, url, mode, remote):
    code = f"""
        import gc, psutil, time
        gc.disable()
        me = psutil.Process()
        make = lambda: sl.Loader(sys.argv[1], 500, arrays="numpy", {mode})
        before = me.num_threads()

        def check(way):
            for _ in range(6000):
                if me.num_threads() <= before and not me.children():
                    return
                time.sleep(0.01)
            sys.exit(f"{{way}} left {{me.num_threads() - before}} threads and {{me.children()}}")

        loader = make()
        for _ in loader:
            break
        check("break")
        iterator = iter(loader)
        next(iterator)
        loader.close()
        check("close")
        loader.peek()
        check("peek")
        with make() as other:
            list(other)
        check("with")
        list(make())
        check("collection")
    """
    output_of(python(code, url if remote else numbered))


@pytest.mark.parametrize("remote", [False, True])
def test_many_broken_epochs_keep_memory_threads_and_descriptors_flat(server, remote):
    code = """
        import psutil, time
        me = psutil.Process()
        idle = me.num_threads()
        # The first read through the I/O threads leaves tokio's one pair of signal sockets open for good.
        # A local file takes that way only when it happens to be slow, so it is taken here for certain.
        sl.Dataset(sys.argv[2])[0]
        loader = sl.Loader(sys.argv[1], 8, shuffle=True, arrays="numpy", memory="8MB")
        for epoch in range(230):
            for _ in zip(range(3), loader):
                pass
            if epoch in (29, 229):
                deadline = time.monotonic() + 60
                while me.num_threads() > idle and time.monotonic() < deadline:
                    time.sleep(0.01)
                print(me.memory_info().rss, me.num_threads(), me.num_fds())
    """
    folder, url = write_numbered(server.folder / "s", 300, size=100_000), f"{server.url}/s"
    early, late = (
        list(map(int, line.split()))
        for line in output_of(python(code, url if remote else folder, url)).splitlines()
    )
    # Each epoch maps over 3 MB of slots, so keeping even a tenth of them would show.
    assert late[0] - early[0] < 30e6
    assert late[1] <= early[1] and late[2] <= early[2]


@pytest.mark.parametrize("mode", MODES)
def test_ctrl_c_ends_a_wait_on_a_stalled_store(server, url, mode):
    server.script = lambda request: "stall" if request.path.endswith(".tar") else None
    process = python(f"list(sl.Loader({PATIENT}, 8, arrays='numpy', {mode}))", url, start_new_session=True)
    eventually(lambda: server.sent(".tar"))
    family = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=100)[1]
    assert (errors.count("Traceback"), errors.splitlines()[-1]) == (1, "KeyboardInterrupt")
    assert not any(child.is_running() for child in family)


def test_ctrl_c_is_not_lost_while_workers_are_forked(numbered):
    code = """
        import os, signal
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        list(sl.Loader(sys.argv[1], 8, arrays="numpy", transform=dict, num_workers=2))
    """
    process = python(code, numbered)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0 and errors.splitlines()[-1] == "KeyboardInterrupt"


def test_an_iteration_that_was_interrupted_as_it_began_does_not_move_on(numbered, monkeypatch):
    loader = load(numbered, 8, transform=dict, num_workers=1)
    loader.seek(5)
    batches = iter(loader)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fork", mock.Mock(side_effect=KeyboardInterrupt))
        next(batches)
    with pytest.raises(RuntimeError, match="ended with an error"):
        next(batches)
    assert (loader.epoch, loader.step) == (0, 5)


def test_a_worker_never_frees_its_parents_garbage(numbered):
    """PyAV's would wait there for threads that only the parent has."""
    code = """
        import gc, os
        parent = os.getpid()

        class Garbage:
            def __del__(self):
                if os.getpid() != parent:
                    os._exit(7)

        def litter():
            garbage = Garbage()
            garbage.cycle = garbage

        os.register_at_fork(before=litter, after_in_child=lambda: [[] for _ in range(100_000)])
        print(sl.Loader(sys.argv[1], 1, arrays="numpy", transform=lambda _: gc.isenabled(), num_workers=1).peek(), gc.isenabled())
    """
    assert output_of(python(code, numbered)) == "[ True] True\n"


def test_ctrl_c_ends_opening(server, url):
    server.script = lambda request: "stall"
    process = python(PATIENT, url)
    eventually(lambda: server.requests)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=100)[1].splitlines()[-1] == "KeyboardInterrupt"


@pytest.mark.parametrize("mode", MODES)
def test_exit_with_a_live_iterator_is_clean(server, url, mode):
    server.script = lambda request: "stall" if request.path.endswith("1.tar") else None
    process = python(
        f"iterator = iter(sl.Loader({PATIENT}, 100, arrays='numpy', {mode})); next(iterator)", url
    )
    assert (process.communicate(timeout=100), process.returncode) == (("", ""), 0)


def test_workers_end_when_their_parent_is_killed(numbered):
    process = python(
        "iterator = iter(sl.Loader(sys.argv[1], 8, arrays='numpy', transform=dict, num_workers=2)); next(iterator); print(flush=True); input()",
        numbered,
        stdin=-1,
    )
    process.stdout.readline()
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.communicate(timeout=100)
    assert len(workers) == 2
    eventually(lambda: not any(it.is_running() and it.status() != "zombie" for it in workers))


@pytest.mark.parametrize(
    "work", ["time.sleep(600)", "re.match('(a*)*b', 'a' * 99)"], ids=["sleeps", "holds the GIL"]
)
def test_workers_end_with_their_parent_in_the_middle_of_a_transform(numbered, work):
    code = f"""
        import os, re, time
        stuck = lambda _: (print(os.getpid(), flush=True), {work})
        next(iter(sl.Loader(sys.argv[1], 1, transform=stuck, num_workers=1, arrays="numpy")))
    """
    with python(code, numbered) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    try:
        eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


def test_close_from_another_thread_ends_a_wait(server, url):
    server.script = lambda request: "stall" if request.path.endswith(".tar") else None
    loader = load(url, 8)
    threading.Thread(target=lambda: eventually(lambda: server.sent(".tar")) or loader.close()).start()
    with pytest.raises(sl.ShardlineError):
        list(loader)


def test_a_forked_child_uses_the_dataset_and_the_loader_afresh(url, tmp_path):
    code = """
        import os
        dataset = sl.Dataset(sys.argv[1], cache=sys.argv[2])
        loader = sl.Loader(dataset, 100, arrays="numpy", memory="1MB")
        iterator = iter(loader)
        kept = next(iterator), dataset[1]
        for _ in range(20):
            if (child := os.fork()) == 0:
                assert dataset[2999]["cls"] == b"2999" and bytes(kept[0]["cls"][7]) == b"7"
                try:
                    next(iterator)
                except RuntimeError:
                    sys.exit(len(list(loader)) != 30)
                sys.exit(2)
            assert (status := os.waitpid(child, 0)[1]) == 0, status
        print(len(list(iterator)))
    """
    assert output_of(python(code, url, tmp_path / "cache")) == "29\n"


def test_going_on_after_close_or_a_loaded_state_is_an_error_and_not_an_early_end(numbered):
    loader = load(numbered, 100)
    for cut in (loader.close, lambda: loader.load_state_dict(loader.state_dict())):
        iterator = iter(loader)
        next(iterator)
        cut()
        with pytest.raises(sl.ShardlineError, match="during this iteration"):
            next(iterator)


def test_loading_its_own_state_finishes_an_epoch_that_was_closed(numbered):
    loader = load(numbered, 500, shuffle=True)
    seen = checked([next(iter(loader))])
    loader.close()
    loader.load_state_dict(loader.state_dict())
    assert sorted(seen + checked(loader)) == list(range(3000))


def test_a_look_at_another_batch_does_not_shorten_the_epoch(numbered):
    loader, seen = load(numbered, 500, shuffle=True), []
    for batch in loader:
        next(iter(loader))
        seen += checked([batch])
    assert sorted(seen) == list(range(3000))


def test_a_copy_goes_on_from_the_same_place(numbered):
    loader = load(numbered, 500, shuffle=True)
    list(loader)
    assert indices(copy.deepcopy(copy.deepcopy(loader))) == indices(loader)


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_a_dataloader_around_a_loader_is_refused_where_it_would_repeat_samples(numbered):
    loader = sl.Loader(numbered, 500)
    with pytest.raises(TypeError, match="do not wrap it in a DataLoader"):
        list(torch.utils.data.DataLoader(loader))
    with pytest.raises(RuntimeError, match="would repeat the same samples"):
        list(torch.utils.data.DataLoader(Wrapped(loader), None, num_workers=2))
    gc.collect()
