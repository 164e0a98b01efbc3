"""Checkpoints that are written to a local disk, and drained to a store in the background."""

import contextlib
import json
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from . import _checks as checks
from . import _native
from ._errors import DataError, ExistsError, NotFoundError
from ._late_writers import refuse_late_files
from ._loader import Loader
from ._log import log
from ._stats import CheckpointClock
from ._team import Team

_Fetched = tuple[Path, str | None, int]


class Checkpoints(checks.FixedArguments):
    """Saves checkpoints to a local disk, and uploads them in the background.

        checkpoints = sl.Checkpoints("s3://bucket/run", staging="/nvme/staging")
        step, folder = checkpoints.restore(loader=loader)
        with checkpoints.save(step, loader=loader) as folder:
            torch.save(model.state_dict(), folder / "model.pt")

    The upload, which is called a drain, gives way to the loaders on the same node. A checkpoint exists once
    every rank's files are stored. After `wait` has returned for a step, a restart restores that step or a
    later one of the same run, with every file.

    Create it on every rank after `init_process_group`, and call each method on every rank. Creating it
    finishes the drains that a killed job has left in `staging`.

    Args:
        destination: A folder, or an `s3://`, `gs://` or `az://` URL. A job locks it at its first save, and
            any other job that saves there gets an error.
        staging: A folder on each node's own disk. It needs room for one checkpoint, and holds up to three.
        keep: How many of the newest checkpoints to keep, or `None` to keep all. Only files that a save has
            written are ever removed.
        rate: The maximum number of bytes that a rank uploads in a second, such as `"200MB"`.
        staging_size: The maximum number of bytes that a rank keeps in `staging`. The default is the free
            space. One checkpoint is always allowed.
        storage_options: Credentials and other options for `destination`, as for `Dataset`.
    """

    def __init__(
        self,
        destination: str | os.PathLike[str],
        *,
        staging: str | os.PathLike[str],
        keep: int | None = 3,
        rate: checks.Size | None = None,
        staging_size: checks.Size | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        if "://" in os.fspath(staging) or not os.fspath(staging):
            raise ValueError("staging must be a folder on this node's own disk")
        self._clock = CheckpointClock()
        self._team = team = Team()
        settings: _native.CheckpointSettings = {
            "rank": team.rank,
            "world_size": team.world_size,
            "keep": checks.optional_integer("keep", keep, 1),
            "rate": None if rate is None else checks.integer("rate", checks.size("rate", rate), 1),
            "staging_size": None if staging_size is None else checks.size("staging_size", staging_size),
        }
        options = checks.storage_options(storage_options)

        def open_place() -> None:
            self._place = _native.CheckpointPlace(os.fspath(destination), staging, options)
            self._place.finish_drains()

        with self._clock.timing("restore_s"):
            team.each(open_place)
            run = team.first(self._place.next_run)
            self._unrestored = team.first(self._place.whole)[:1]
            """The newest checkpoint of an earlier run, until `restore` has been called."""
            self._core = self._place.start(run, settings)
        self._clock.core = self._core
        self._futures: list[Any] | None = None
        """What the present save waits for, or None outside a save."""
        self._writing = _AsyncSave(self._core)
        self._finish = weakref.finalize(self, _finish, self._core, self._writing, os.getpid())

    @contextlib.contextmanager
    def save(self, step: int, *, loader: Any = None) -> Iterator[Path]:
        """Returns a context manager that gives an empty folder, and saves the files written to it.

        If the block raises an exception, nothing is saved. A file that is written after the block fails the
        save, unless you call `finish_after`. Links are refused, empty folders are left out, and at least one
        rank must write a file.

        The call first raises the error of any drain that has failed. It waits if two drains are unfinished,
        or if staging is full.

        Args:
            step: The training step, which names the checkpoint.
            loader: A loader whose position is saved with the files.
        """
        step = checks.integer("step", step)
        if self._unrestored:
            raise ExistsError(
                f"the destination has a checkpoint of step {self._unrestored[0][1]}, which new ones would "
                "displace; call restore() to go on from it, or name another destination"
            )
        if self._futures is not None:
            raise RuntimeError("a save cannot begin inside another")
        with self._clock.timing("save_s"):
            state = None if loader is None else self._state_of(self._checked_loader(loader))
            self._writing.wait()
            name, folder = self._core.begin(step)
            self._futures, threads = [], set(threading.enumerate())
            try:
                yield folder
                if self._futures:
                    self._writing.start(self._futures, name, state, step)
                else:
                    refuse_late_files(folder, threads)
                    self._core.finish(name, state)
            except BaseException:
                self._core.abandon(name)
                raise
            finally:
                self._futures = None
        self._clock.saves += 1

    def finish_after(self, future: Any) -> None:
        """Lets the files of the current save be written after its block has ended, until `future` is done.

        Call it inside the block, with the result of `dcp.async_save` or of an executor's `submit`. If the
        future fails, nothing is saved, and the next `save`, `wait` or `close` raises its error.
        """
        if self._futures is None:
            raise RuntimeError("call finish_after inside the with block of save")
        # With asynchronous staging, dcp.async_save returns a pair of futures.
        future = getattr(future, "upload_completion", future)
        if not hasattr(future, "result"):
            raise TypeError(f"finish_after needs a concurrent.futures.Future, not {type(future).__name__}")
        self._futures.append(future)

    def _state_of(self, loader: Any) -> str | None:
        """Returns the loader's state as JSON. If all ranks share the Loader, only rank 0 saves it."""
        is_shared = isinstance(loader, Loader) and loader._split.world_size == self._team.world_size
        return None if is_shared and self._team.rank > 0 else json.dumps(loader.state_dict())

    def restore(self, *, loader: Any = None, step: int | None = None) -> tuple[int, Path | None]:
        """Returns the step and the folder of the newest complete checkpoint, or `(0, None)` if there is none.

        The folder has the files of all ranks, and lasts until the next `save` or `restore`. A damaged
        checkpoint is skipped with a warning.

        Args:
            loader: The loader to move to the saved position. If a position was saved and you want only the
                files, pass `False`.
            step: The step to restore, in place of the newest.
        """
        wanted = checks.optional_integer("step", step)
        wants_state = loader is not None and loader is not False
        if wants_state:
            self._checked_loader(loader)
        self.wait()
        with self._clock.timing("restore_s"):
            whole = self._team.first(self._place.whole)
            candidates = [it for it in whole if wanted in (None, it[1])]
            if not candidates and wanted is not None:
                raise NotFoundError(
                    f"there is no checkpoint of step {wanted}; the steps are {[it[1] for it in whole]}"
                )
            if not candidates:
                return 0, None
            name, found, (folder, state, saved_at) = self._fetch_first_intact(candidates, wants_state)
            if loader is None and state is not None:
                raise ValueError(
                    f"step {found} was saved with a loader's position; give loader= to go on from there, or "
                    "loader=False for the files alone"
                )
            if wants_state:
                if state is None:
                    raise ValueError(f"step {found} was saved without loader=, so restore it without")
                loader.load_state_dict(json.loads(state))
            self._core.adopt(name, saved_at, whole[0][0])
            self._unrestored = []
            return found, folder

    def _fetch_first_intact(
        self, candidates: list[tuple[str, int]], wants_state: bool
    ) -> tuple[str, int, _Fetched]:
        for name, step in candidates:
            try:
                return name, step, self._fetch(name, wants_state)
            except DataError as error:
                self._core.distrust(name)
                damage = f"the checkpoint of step {step} is damaged: {error}"
                if name != candidates[-1][0] and self._team.rank == 0:
                    log.warning("%s; going back to the one before", damage)
        raise DataError(f"{damage}; no other was asked for, or is sound")

    def _fetch(self, name: str, wants_state: bool) -> _Fetched:
        # The ranks need to hear only of each other's errors, and a state may be large.
        own: list[_Fetched] = []
        self._team.each(lambda: own.append(self._core.fetch(name, wants_state)))
        return own[0]

    def _checked_loader(self, loader: Any) -> Any:
        """Checks a loader, and makes the stats of a Loader count these checkpoints."""
        if not hasattr(loader, "state_dict"):
            raise TypeError(f"loader must be a Loader, or have its state_dict, not {type(loader).__name__}")
        if isinstance(loader, Loader):
            loader._checkpoint_clock = self._clock
        return loader

    def wait(self) -> None:
        """Waits until every save is stored at the destination, and raises an error if one has failed."""
        with self._clock.timing("save_s"):
            self._team.each(self._writing.wait)
            self._team.each(self._core.wait)
            self._team.each(self._core.confirm)

    def close(self) -> None:
        """Waits for this rank's drains, and then stops. It needs no other rank, and also runs at exit."""
        try:
            if self._finish.detach():
                _wait_for_all(self._core, self._writing)
        finally:
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _AsyncSave:
    """The save whose files are still being written after its block, if there is one."""

    def __init__(self, core: _native.Checkpoints) -> None:
        self._core = core
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self, futures: list[Any], name: str, state: str | None, step: int) -> None:
        def finish() -> None:
            try:
                for future in futures:
                    future.result()
                self._core.finish(name, state)
            # torch.distributed.checkpoint raises a BaseException.
            except BaseException as error:
                self._error = DataError(f"the files of step {step} were not written: {error!r}")
                self._error.__cause__ = error
                self._core.abandon(name)

        self._thread = threading.Thread(target=finish, name="shardline-save")
        self._thread.start()

    def wait(self) -> None:
        """Waits until the save has been handed to the drain, or raises the error that prevented it."""
        if self._thread:
            self._thread.join()
        self._thread, error, self._error = None, self._error, None
        if error:
            raise error


def _wait_for_all(core: _native.Checkpoints, writing: _AsyncSave) -> None:
    try:
        writing.wait()
    finally:
        core.wait()


def _finish(core: _native.Checkpoints, writing: _AsyncSave, pid: int) -> None:
    if pid != os.getpid():
        return
    try:
        _wait_for_all(core, writing)
    except Exception as error:
        log.error("%s; this process will end with the status 1", error)
        _native.fail_at_exit()
    finally:
        core.close()
