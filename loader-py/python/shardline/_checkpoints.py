"""Checkpoints that are written to a local disk, and drained to a store in the background."""

import contextlib
import json
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from . import _checks as checks
from . import _native
from ._errors import DataError, ExistsError, NotFoundError, ShardlineError
from ._loader import Loader
from ._log import log
from ._stats import CheckpointClock
from ._team import Team

_Fetched = tuple[Path, str | None, int]


class Checkpoints(checks.FixedArguments):
    """Checkpoints in `destination`, a folder or a URL, by way of `staging`, a folder on each node's disk.

    `save` returns once the files are in staging. They are then drained, while this node's loaders can spare
    the bandwidth and at no more than `rate` bytes a second for each rank. A checkpoint exists once every
    rank's files are stored, and the newest `keep` stay. `staging_size` limits what a rank stages.

    Every rank makes it, after `init_process_group`, and every rank calls each method. Making it finishes the
    drains that a killed job left in staging.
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
        self._is_saving = False
        self._has_unloaded_position = False
        self._finish = weakref.finalize(self, _finish, self._core, os.getpid())

    @contextlib.contextmanager
    def save(self, step: int, *, loader: Any = None) -> Iterator[Path]:
        """An empty folder, whose files are saved with the loader's position if the block ends well.

        It first raises the error of any drain that has failed, and waits if two drains are unfinished.
        """
        step = checks.integer("step", step)
        if self._unrestored:
            raise ExistsError(
                f"the destination has a checkpoint of step {self._unrestored[0][1]}, which new ones would "
                "displace; call restore() to go on from it, or name another destination"
            )
        if self._is_saving:
            raise RuntimeError("a save cannot begin inside another")
        if loader is not None and self._has_unloaded_position:
            self._has_unloaded_position = False
            log.warning(
                "restore() was given no loader=, so this loader did not go on from the saved position"
            )
        with self._clock.timing("save_s"):
            state = None if loader is None else json.dumps(self._checked_loader(loader).state_dict())
            name, folder = self._core.begin(step)
            self._is_saving = True
            try:
                yield folder
                self._core.finish(name, state)
            except BaseException:
                self._core.abandon(name)
                raise
            finally:
                self._is_saving = False
        self._clock.saves += 1

    def restore(self, *, loader: Any = None, step: int | None = None) -> tuple[int, Path | None]:
        """The step and folder of the newest whole checkpoint, or `(0, None)`. It moves the loader there.

        The folder has all ranks' files, and lasts until the next save or restore. A damaged checkpoint
        is passed over with a warning. `step` asks for that one alone.
        """
        wanted = checks.optional_integer("step", step)
        if loader is not None:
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
            name, found, (folder, state, saved_at) = self._fetch_first_sound(candidates)
            if loader is not None:
                if state is None:
                    raise ValueError(f"step {found} was saved without loader=, so restore it without")
                loader.load_state_dict(json.loads(state))
            self._core.adopt(name, saved_at, whole[0][0])
            self._unrestored = []
            self._has_unloaded_position = loader is None and state is not None
            return found, folder

    def _fetch_first_sound(self, candidates: list[tuple[str, int]]) -> tuple[str, int, _Fetched]:
        for name, step in candidates:
            try:
                return name, step, self._fetch(name)
            except DataError as error:
                self._core.distrust(name)
                damage = f"the checkpoint of step {step} is damaged: {error}"
                if name != candidates[-1][0] and self._team.rank == 0:
                    log.warning("%s; going back to the one before", damage)
        raise DataError(f"{damage}; no other was asked for, or is sound")

    def _fetch(self, name: str) -> _Fetched:
        return self._team.each(lambda: self._core.fetch(name))[self._team.rank]

    def _checked_loader(self, loader: Any) -> Any:
        """A Loader's stats then count these checkpoints."""
        if not hasattr(loader, "state_dict"):
            raise TypeError(f"loader must be a Loader, or have its state_dict, not {type(loader).__name__}")
        if isinstance(loader, Loader):
            loader._checkpoint_clock = self._clock
        return loader

    def wait(self) -> None:
        """Returns once all that has been saved is durable, or raises the reason why it is not."""
        with self._clock.timing("save_s"):
            self._team.each(self._core.wait)
            self._team.each(self._core.confirm)

    def close(self) -> None:
        """Waits for this rank's drains, as a normal exit does, and stops. It needs no other rank."""
        try:
            if self._finish.detach():
                self._core.wait()
        finally:
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _finish(core: _native.Checkpoints, pid: int) -> None:
    if pid != os.getpid():
        return
    try:
        core.wait()
    except ShardlineError as error:
        log.error("%s; the next start on this node will try again", error)
    finally:
        core.close()
