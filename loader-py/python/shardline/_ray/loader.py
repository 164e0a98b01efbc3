"""A loader whose fetching, decoding and transforms run in Ray actors."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import ray

from .. import _checks as checks
from .. import _loader, _native
from .._ranks import Split
from .._stages.device import Pinner
from .._stages.stage import Stage
from .._stages.transform import Functions, Transformer
from .._stats import Stats
from .actor import Actor
from .gathering import Gathering

_REPORT_TIMEOUT_S = 10


class Loader(_loader.Loader):
    """A `shardline.Loader` that reads and decodes in Ray actors. It has the same batches and state.

    `transform` runs in the actors. `collate_fn` and `batch_transform` run on a thread of this process.

    Args:
        data: The data, as for `shardline.Loader`. It cannot be streamed.
        batch_size: The number of rows in one rank's batch.
        actors: The number of actors for this rank. Each has its own `threads` and `memory`.
        actor_options: Ray's options for each actor, such as `{"num_cpus": 8}`.
        **options: The other arguments of `shardline.Loader`.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        actors: int,
        actor_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._count = checks.integer("actors", actors, 1, checks.integer("batch_size", batch_size, 1))
        self._actor_options = dict(actor_options or {})
        if options.get("num_workers"):
            raise ValueError("the actors run the transform, so raise actors in place of num_workers")
        options["threads"] = options.get("threads") or max(1, int(self._actor_options.get("num_cpus", 1)))
        super().__init__(data, batch_size, **options)
        if self._dataset._data.count is None:
            raise TypeError(
                "a streamed dataset cannot be shared out over actors; `shardtool index` or `pack` it"
            )
        if self._functions.take_samples and any(it.pads_to_longest for it in self._columns.outputs.values()):
            raise ValueError(
                "an actor's transform cannot know a batch's longest array; give the padded Array a length, "
                "or use batch_transform"
            )

    def _remade(self, **changes: Any) -> Self:
        return super()._remade(**{"actors": self._count, "actor_options": self._actor_options, **changes})

    def _adopt_split(self, split: Split) -> None:
        super()._adopt_split(split)
        self._actors: list[Any] = []
        self._past_reports: list[_native.Report] = []
        self._received = 0
        self._served: object = None

    def _start_actors(self) -> list[Any]:
        options = {
            "num_cpus": self._settings["threads"],
            "scheduling_strategy": "SPREAD",
            "max_restarts": -1,
            "max_task_retries": 5,
            **self._actor_options,
        }
        kind = ray.remote(**options)(Actor)
        dataset = bytes(ForkingPickler.dumps(self.dataset))
        # A collate_fn runs here, and only needs the actors to give samples.
        transform = self._functions.transform or (dict if self._functions.take_samples else None)
        settings = [self._core_settings(self._split, (number, self._count)) for number in range(self._count)]
        for it in settings:
            it["list"], it["history"] = self._driver.pipeline.epoch_list, self._driver.pipeline.history
        context = dataclasses.replace(self._columns.context, data=None)  # type: ignore[arg-type]
        timeline, has_fields = self._driver.pipeline.timeline, self._fields is not None
        return [
            kind.remote(dataset, timeline, it, context, has_fields, Functions(transform)) for it in settings
        ]

    def _first_stage(
        self,
        at: _native.Cursor,
        start_prefetcher: Callable[[], _native.Prefetcher],
        workers: int,
        pinner: Pinner | None,
    ) -> Stage:
        # The actors were told all this when they started.
        pipeline = self._driver.pipeline
        rows = pipeline.epoch_list and (pipeline.epoch_list.epoch, pipeline.epoch_list.digest)
        served = self._dataset._data.digest, pipeline.timeline, pipeline.history, rows
        if served != self._served:
            self._stop_actors()
        self._actors, self._served = self._actors or self._start_actors(), served
        transformer = Transformer(self._driver.pipeline, self._columns, self._functions)
        # The stage must not keep the loader alive, or dropping the loader would not stop it.
        loader = weakref.ref(self)

        def count_received(size: int) -> None:
            if living := loader():
                living._received += size

        return Gathering(self._actors, at, self._columns, transformer, pinner, count_received)

    def _actor_reports(self) -> list[_native.Report]:
        with contextlib.suppress(ray.exceptions.RayError):
            if self._actors and ray.is_initialized():
                asked = [actor.report.remote() for actor in self._actors]
                return [report for report in ray.get(asked, timeout=_REPORT_TIMEOUT_S) if report]
        return []

    def stats(self) -> Stats:
        """Returns the statistics of `shardline.Loader.stats`, with the actors' reads, memory and traffic."""
        actors = self._past_reports + self._actor_reports()
        return Stats(self._driver.report().served_by(actors, self._received), self._checkpoint_clock)

    def close(self) -> None:
        """Stops the actors. Another loop starts new ones."""
        super().close()
        self._stop_actors()

    def _stop_actors(self) -> None:
        self._past_reports += [report.without_memory() for report in self._actor_reports()]
        for actor in self._actors if ray.is_initialized() else ():
            ray.kill(actor)
        self._actors = []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_actors": []}
