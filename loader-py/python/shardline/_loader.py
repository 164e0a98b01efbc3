"""The loader, which alone holds the position."""

import atexit
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NoReturn, Self

from . import _checks as checks
from . import _device, _native
from ._columns import Columns
from ._dataset import Dataset, Source
from ._fields import Field
from ._iteration import Iteration
from ._ranks import Split, find_split, refuse_dataloader_worker
from ._stages import Delivery, Direct, Stage, log
from ._stats import Stats
from ._transform import Functions, OnThread, Transformer
from ._workers import InWorkers

_loaders: "weakref.WeakSet[Loader]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for loader in list(_loaders):
        loader.close()


class Loader(checks.FixedArguments):
    """Batches from shards: each sample once an epoch, in an order that a saved state resumes.

    A batch is a dict with an entry for each of `fields`, and `__key__`, `__index__` and `__pad__`.
    Without `fields`, each extension is a `Bytes` field. Each new iteration starts the next epoch.
    `docs/python.md` describes every argument.
    """

    # Accelerate copies this into the DataLoader that it rebuilds, which must get as far as `BatchSampler`.
    prefetch_factor = None

    def __init__(
        self,
        data: Dataset | Source,
        batch_size: int,
        *,
        fields: Mapping[str, Field] | None = None,
        shuffle: bool | Literal["full"] = False,
        seed: int = 0,
        drop_last: bool = False,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: float = 0.01,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        global_batch_size: int | None = None,
        steps: int | None = None,
        threads: int | None = None,
        memory: checks.Size | None = None,
        device: Any = None,
        arrays: Literal["torch", "numpy"] = "torch",
    ) -> None:
        self._functions = Functions(transform, collate_fn, batch_transform)
        # With no Python to run, workers would only add copies to what threads already do.
        self._workers = checks.integer("num_workers", num_workers, 0, 1024) * bool(self._functions)
        self._max_skipped = checks.real("max_skipped", max_skipped)
        if not 0 <= self._max_skipped <= 1:
            raise ValueError(f"max_skipped is a share of the samples, from 0 to 1, not {max_skipped!r}")
        self._settings: dict[str, Any] = {
            "batch_size": checks.integer("batch_size", batch_size, 1),
            "global_batch_size": checks.optional_integer("global_batch_size", global_batch_size, 1),
            "shuffle": {False: "off", True: "strands", "full": "full"}[
                checks.choice("shuffle", shuffle, False, True, "full")
            ],
            "seed": checks.integer("seed", seed, -(2**63), 2**64 - 1) % 2**64,
            "drop_last": checks.flag("drop_last", drop_last),
            "steps": checks.optional_integer("steps", steps, 1),
            "threads": checks.optional_integer("threads", threads, 1),
            "memory": None if memory is None else checks.size("memory", memory),
            "skip": checks.choice("on_error", on_error, "raise", "skip") == "skip",
            "unstacked": self._functions.take_samples,
            "undecoded": self._workers > 0,
        }
        self._fields = _checked_fields(fields)
        self._as_tensors = checks.choice("arrays", arrays, "torch", "numpy") == "torch"
        self._device = _checked_device(device, self._as_tensors)
        self._placement = rank, world_size, group
        find_split(*self._placement)
        self._dataset = data if isinstance(data, Dataset) else Dataset(data)
        self._start(None)

    def _start(self, state: str | None) -> None:
        self._columns = Columns(self._fields, self._as_tensors, self._dataset._data.mix_counts is not None)
        self._iterations: weakref.WeakSet[Iteration] = weakref.WeakSet()
        self._parked: tuple[_native.Run, _native.Cursor, int] | None = None
        self._metrics: _native.Watch | None = None
        self._pad: Any = None
        self._has_warned_of_padding = False
        self._build(find_split(*self._placement))
        self._cursor = self._engine.resume(state) if state else self._engine.seek(None, 0)
        """Where the next batch is."""
        self._chosen: _native.Cursor | None = None
        """Where the caller has said that the next iteration begins."""
        self._is_loaded = self._has_begun = False
        _loaders.add(self)

    def _described(self, split: Split, **more: object) -> tuple[str | None, str]:
        """The fields and the settings, as the core takes them."""
        specs = [field._spec(name) for name, field in (self._fields or {}).items()]
        settings = {**self._settings, "rank": split.rank, "world_size": split.world_size, **more}
        return None if self._fields is None else json.dumps(specs), json.dumps(settings)

    def _build(self, split: Split) -> None:
        self._engine, self._split = _native.Engine(self._dataset._data, *self._described(split)), split
        self._parked = None
        if self._metrics:
            self._metrics.follow(self._engine)
        if split.origin and split.world_size > 1:
            log.info("reading as rank %d of %d, from %s", *split)

    def _follow_split(self) -> None:
        """Launchers often start the process group after the loader has been made."""
        split = find_split(*self._placement) if self._placement[2] is None else self._split
        if split[:2] != self._split[:2]:
            states = [self._engine.state(at) for at in (self._cursor, self._chosen or self._cursor)]
            is_untouched = (
                self._cursor == self._engine.seek(None, self._cursor.iteration) and not self._is_loaded
            )
            self._build(split)
            if is_untouched:
                self._cursor = self._engine.seek(None, self._cursor.iteration)
                self._chosen = self._chosen and self._engine.seek(None, self._chosen.iteration)
            else:
                self._cursor, self._chosen = (
                    self._engine.resume(states[0]),
                    self._chosen and self._engine.resume(states[1]),
                )

    @property
    def dataset(self) -> Dataset:
        """The dataset that it reads."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The rows in each of this rank's batches."""
        return int(self._settings["batch_size"])

    @property
    def epoch(self) -> int:
        """The epoch of the next batch or, under `steps=`, its iteration: what `set_epoch` sets."""
        return self._cursor.iteration

    @property
    def step(self) -> int:
        """The batches of that epoch that have been handed out, counted at the present batch size."""
        return self._cursor.step

    @property
    def samples_seen(self) -> int | None:
        """The samples before the next batch, over all epochs and ranks.

        Unlike `step`, it never goes back when a run resumes with a larger batch. It counts the samples that
        an epoch left out too, and is None for a streamed dataset without `steps=`.
        """
        return self._engine.samples_before(self._cursor)

    @property
    def pad(self) -> Any:
        """The latest batch's `__pad__`, on the CPU, whatever shape a transform gave the batch."""
        return None if self._pad is None else self._columns.wrap(self._pad)

    @property
    def sampler(self) -> "Sampler":
        """For trainers that call `loader.sampler.set_epoch`."""
        return Sampler(self)

    @property
    def batch_sampler(self) -> "BatchSampler":
        """For trainers that look at a DataLoader's. It cannot be iterated."""
        return BatchSampler()

    def __len__(self) -> int:
        """The steps in a whole epoch, which are the same on every rank."""
        self._follow_split()
        if self._engine.steps is None:
            raise TypeError(
                "a streamed dataset has no length; pass steps=, or `shardtool index` or `pack` it"
            )
        return self._engine.steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return Iteration(self)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "a Loader makes batches itself, so iterate over it and do not wrap it in a DataLoader; "
            "for single samples, index loader.dataset; for transformers, use shardline.transformers.Trainer"
        )

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration this epoch. A state just loaded for that epoch keeps its position."""
        epoch = checks.integer("epoch", epoch)
        if not (self._is_loaded and self._chosen and self._chosen.iteration == epoch):
            self._cursor = self._chosen = self._engine.seek(self._cursor, epoch)

    def seek(self, step: int) -> None:
        """Makes the next iteration begin at this step of the present epoch. What lies before is not read."""
        self._follow_split()
        self._choose(
            self._engine.seek_step(self._cursor, checks.integer("step", step)), "the loader was moved"
        )

    def _choose(self, at: _native.Cursor, reason: str) -> None:
        self._cursor = self._chosen = at
        self._is_loaded = True
        for iteration in list(self._iterations):
            iteration.cut_off(reason)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: a few plain values, the same on every rank."""
        if not self._has_begun:
            self._follow_split()
        return dict(json.loads(self._engine.state(self._cursor)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from a state, which any world size may have saved."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a state is the dict that state_dict() returned, not {type(state).__name__}")
        self._follow_split()
        text = json.dumps(
            dict(state), default=lambda value: value.item() if hasattr(value, "item") else repr(value)
        )
        self._choose(self._engine.resume(text), "a state was loaded")

    def peek(self) -> Any:
        """The next batch, without moving."""
        refuse_dataloader_worker()
        self._follow_split()
        is_live = any(iteration._stage for iteration in self._iterations)
        at = self._cursor if is_live else self._next_start()
        at = self._engine.seek(at, at.iteration + 1) if self._engine.is_spent(at) else at
        run, stage = self._launch(at, None, min(self._workers, 1))
        try:
            delivery = stage.next()
            self._note_padding(delivery)
            return delivery.batch
        finally:
            if run:
                run.stop()
            stage.close()

    def stats(self) -> Stats:
        """How long batches have been waited for since the loader was made, and on what."""
        return Stats(self._engine.recorder())

    def serve_metrics(self, port: int = 0, host: str = "127.0.0.1") -> str:
        """Serves `stats()` to Prometheus until `close()`, and returns the URL. Port 0 takes any free one."""
        self._follow_split()
        self._metrics = None
        self._metrics = _native.Watch.metrics(self._engine, host, checks.integer("port", port, 0, 65535))
        return f"http://{self._metrics.address}/metrics"

    def close(self) -> None:
        """Stops all threads and processes. Iterating again starts new ones, at the next epoch."""
        for iteration in list(self._iterations):
            iteration.cut_off("the loader was closed")
        self._parked = self._metrics = None
        self._engine.recall()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        running = ("_columns", "_iterations", "_parked", "_metrics", "_engine", "_cursor", "_chosen", "_pad")
        kept = {name: value for name, value in vars(self).items() if name not in running}
        return {**kept, "_saved": (self._engine.state(self._cursor), self._chosen is not None)}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        # Loaders of release 0.1 were pickled with a pair.
        if isinstance(self._functions, tuple):
            self._functions = Functions(*self._functions)
        state, is_chosen = vars(self).pop("_saved")
        self._start(state if saved["_has_begun"] or saved["_is_loaded"] or is_chosen else None)
        self._chosen = self._cursor if is_chosen else None
        self._is_loaded, self._has_begun = saved["_is_loaded"], saved["_has_begun"]

    def __repr__(self) -> str:
        rank = f"rank {self._split.rank} of {self._split.world_size}"
        place = f"epoch {self.epoch}, step {self.step}"
        return f"<Loader over {self._dataset!r}: batch {self.batch_size}, {rank}, {place}>"

    def _next_start(self) -> _native.Cursor:
        at = self._chosen or self._cursor
        return at if self._chosen or at.step == 0 else self._engine.seek(at, at.iteration + 1)

    def _launch(
        self, at: _native.Cursor, run: _native.Run | None, workers: int
    ) -> tuple[_native.Run | None, Stage]:
        pinner = self._pinner()
        lender = _device.Lender(self._engine, pinner) if pinner and not self._functions else None
        if lender and run is None:
            lender.lend()
        run = run or self._engine.run(at)
        run.open(at.iteration)
        stage: Stage
        if self._functions:
            transformer = Transformer(self._engine, self._columns, self._functions, self._settings["skip"])
            stage = (
                InWorkers(run, transformer, pinner, workers)
                if workers
                else OnThread(run, transformer, pinner)
            )
        else:
            stage = (
                _device.Pinned(Direct(run, self._columns), lender) if lender else Direct(run, self._columns)
            )
        return run, self._on_device(stage, at)

    def _pinner(self) -> _device.Pinner | None:
        return _device.pinner(self._device) if self._as_tensors else None

    def _on_device(self, stage: Stage, at: _native.Cursor) -> Stage:
        if self._device is None or self._device.type == "cpu":
            return stage
        return _device.OnDevice(stage, _device.copier(self._device), at.iteration)

    def _begin(self, iteration: Iteration) -> tuple[int, _native.Run | None, Stage, _native.Recorder] | None:
        """Starts an iteration, unless a loaded state has left nothing of it."""
        refuse_dataloader_worker()
        self._follow_split()
        at, parked = self._next_start(), self._parked
        self._cursor, self._chosen, self._parked = at, None, None
        self._is_loaded, self._has_begun = False, True
        if self._engine.is_spent(at):
            self._cursor = self._engine.seek(at, at.iteration + 1)
            return None
        run = parked[0] if parked and parked[1:] == (at, os.getpid()) else None
        del parked
        self._iterations.add(iteration)
        return at.iteration, *self._launch(at, run, self._workers), self._engine.recorder()

    def _note_padding(self, delivery: Delivery) -> None:
        self._pad = delivery.pad
        if self._has_warned_of_padding or isinstance(delivery.batch, Mapping) or not delivery.pad.any():
            return
        self._has_warned_of_padding = True
        log.warning(
            "this batch is filled up with a repeated sample, and as a %s it has no __pad__ to say so; to "
            "count each sample once, leave out the rows where loader.pad is true",
            type(delivery.batch).__name__,
        )

    def _moved(self, after: _native.Cursor, finished: _native.Run | None) -> None:
        self._cursor = after
        if finished:
            # It has read on into the next epoch, which then starts at once.
            self._parked = finished, after, os.getpid()

    def _iteration_rows(self) -> int | None:
        return self._engine.steps and self._engine.steps * self.batch_size


class Sampler:
    """Stands where trainers look for a DistributedSampler."""

    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


class BatchSampler:
    """Stands where trainers look for a DataLoader's, and tells one that would use it what to do instead."""

    def _refuse(self) -> NoReturn:
        raise TypeError(
            "a Loader cannot be rebuilt as a DataLoader, which Accelerate's skip_first_batches does; call "
            "loader.seek(batches) instead, or nothing if the loader is registered for checkpointing. For "
            "transformers, use shardline.transformers.Trainer"
        )

    __iter__ = __len__ = _refuse

    def __bool__(self) -> bool:
        return True


def _checked_fields(fields: Mapping[str, Field] | None) -> dict[str, Field] | None:
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        raise TypeError(f'fields must be a dict such as {{"label": sl.Int("cls")}}, not {fields!r}')
    for name, field in fields.items():
        if not isinstance(name, str) or not isinstance(field, Field):
            raise TypeError(
                f'each field needs a name and a value such as sl.Int("cls"), not {name!r}: {field!r}'
            )
        if name.startswith("__") and name.endswith("__"):
            raise ValueError(f"names like {name!r} are reserved; give the field another")
    return dict(fields)


def _checked_device(device: Any, as_tensors: bool) -> Any:
    if device is None:
        return None
    if not as_tensors:
        raise ValueError('device needs arrays="torch"')
    import torch

    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a device: {error}") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(
            f"device={str(device)!r}, but torch finds no CUDA GPU; leave device out to stay on the CPU"
        )
    return device
