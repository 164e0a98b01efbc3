"""The loader. The core's driver holds its position, its skip limit and its statistics."""

import atexit
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NoReturn, Self, cast

from .. import _checks as checks
from .. import _native, _ranks
from .._agreement import Agreement
from .._batch.columns import Columns
from .._blend import Blend
from .._buckets import Buckets
from .._dataset import Dataset, Source, as_readable
from .._fields import Field, Tokens
from .._fields.audio import slowest_speed
from .._fields.declaration import Context
from .._fields.vision import fitted_to_family
from .._log import log
from .._ranks import Split, find_split, refuse_dataloader_worker
from .._rows import Readable
from .._stages import device as devices
from .._stages.local import local_stage
from .._stages.stage import Delivery, Stage
from .._stages.transform import Functions
from .._stats import CheckpointClock, Stats
from . import epoch_lengths
from .auto_fields import auto_fields
from .fields import check_fields_suit, checked_fields, refuse_conflicting_classes
from .iteration import Iteration
from .named_columns import with_columns_found
from .options import checked_max_skipped, core_options
from .orders import EpochLists, Order, checked_order
from .reopening import check_same_version, reopened, source_names
from .samplers import BatchSampler, Sampler, sampler_for

_loaders: "weakref.WeakSet[Loader]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for loader in list(_loaders):
        loader.close()
    _native.end_callbacks()


class Loader(checks.FixedArguments):
    """Iterates over batches of a dataset, with each sample once an epoch, in an order that can be resumed.

        fields = {"image": sl.Image(size=224, crop="random_resized"), "label": sl.Int("cls")}
        for batch in sl.Loader("shards/train", 256, fields=fields, shuffle=True):
            train_step(batch["image"], batch["label"])

    Each `for` loop is the next epoch. If the loader raises an error, the next loop continues at the batch
    that failed. A loader takes its own rank's share of the data, so do not wrap it in a DataLoader.

    A batch is a dict with one entry for each field. It also has these entries:

    - `__key__` is a list with the key of each row.
    - `__index__` has the number of each row in the dataset.
    - `__pad__` is true for a row that only fills the batch, or that replaces a bad sample.
    - `__source__` has the number of each row's source, if the data is a `Blend`.
    - `__sample__` and `__start__` have the number of each row's sample, and the row's time or step in it, if
      the data is `Clips` or `Timesteps`.

    Args:
        data: A `Dataset`, rows that are made from one, a `Blend`, or any path or URL that `Dataset` takes.
        batch_size: The number of rows in one rank's batch. With a budget in `buckets`, it is the maximum.
        split: The split to read, if `data` is a path or a URL. See `Dataset`.
        fields: A dict from names in the batch to the fields that decode them. By default, each extension in
            the batch's samples becomes a `Bytes` field. `"auto"` gives each member or column its natural
            field, and logs the dict that it has chosen.
        shuffle: `True` draws at random from about 1,024 places in the dataset at a time, which allows long
            reads. `"full"` is a uniform permutation, which suits only a fast local disk.
        order: A function `order(epoch, rng)` that returns the row numbers of an epoch for all ranks. It
            replaces `shuffle`, and may repeat rows. It must return the same array on every rank, and may be
            called more than once for an epoch. If it has a parameter `rows` without a default, that gets the
            number of rows in the data for that epoch.
        seed: The seed of the order and of all augmentation. It must be the same on every rank.
        drop_last: Whether to leave out the last global batch of an epoch if it is short.
        buckets: A `Buckets`, which makes each batch from samples of similar length or shape.
        transform: A function that gets each sample's dict, and returns the new sample. It may raise `Skip`.
        collate_fn: A function that gets the list of a batch's samples, and returns the batch.
        batch_transform: A function that gets each whole batch, and returns the new batch.
        num_workers: The number of forked processes that run those three functions, and the fields that are
            written in Python. With 0, they run on threads.
        on_error: `"raise"` stops at a bad sample. `"skip"` logs it, and replaces it with a good one.
        max_skipped: The fraction of a rank's epoch that may be skipped before the loader raises an error.
        rank: This process's number among those that divide the data. By default it comes from
            torch.distributed, or from torchrun's variables.
        world_size: The number of processes that divide the data. Give it together with `rank`.
        group: A process group or a `DeviceMesh` of the ranks that need different data. In a mesh with several
            dimensions, the data-parallel ones are found by their names.
        global_batch_size: The number of samples in one optimiser step, over all ranks. It is a multiple of
            `batch_size * world_size`, which is the default. While it stays the same, any number of ranks gets
            the same global batches.
        steps: Treat the data as an endless stream of full batches, and end each `for` loop after this many.
            The next loop continues where the last one stopped.
        threads: The number of decoding threads, by default this rank's share of the cores. It does not affect
            the sample order.
        memory: The budget for read-ahead and for batches in progress, in bytes or as text such as `"2GB"`.
            The default is 1 GiB, or five batches if that is more. For a large dataset in a remote store, the
            ranks of a node may by default take up to an eighth of its available memory. The budget must hold
            two batches of mean size.
        device: The device to move every tensor to, one batch ahead of the training loop.
        arrays: `"torch"` gives tensors. `"numpy"` gives arrays, and does not need torch.
    """

    _trainer_split: Split | None = None
    """The share that a trainer has chosen, which counts if the caller has chosen none."""
    _checks_classes = True
    _needs_one_length = False
    """Whether its trainer asks for its length only once."""
    _planned_rows: int | None = None
    """The rows that the data had when such a trainer asked."""

    def __init__(
        self,
        data: Readable | Source,
        batch_size: int,
        *,
        split: str | None = None,
        fields: Mapping[str, Field] | Literal["auto"] | None = None,
        shuffle: bool | Literal["full"] = False,
        order: Order | None = None,
        seed: int = 0,
        drop_last: bool = False,
        buckets: Buckets | None = None,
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
        self._arguments = dict(locals())
        del self._arguments["self"], self._arguments["data"], self._arguments["split"]
        if not isinstance(buckets, Buckets | None):
            raise TypeError(f'buckets must be such as sl.Buckets("seconds"), not {buckets!r}')
        given_fields = None if fields == "auto" else checked_fields(fields)
        self._order = checked_order(order, shuffle)
        self._functions = Functions(transform, collate_fn, batch_transform)
        self._workers = checks.integer("num_workers", num_workers, 0, 1024)
        self._max_skipped = checked_max_skipped(max_skipped)
        self._settings = core_options(self._arguments, unstacked=self._functions.take_samples)
        self._as_tensors = checks.choice("arrays", arrays, "torch", "numpy") == "torch"
        self._device = devices.checked(device, self._as_tensors)
        self._placement = rank, world_size, group
        find_split(*self._placement)
        self._dataset = as_readable(data) if split is None else Dataset(cast(Source, data), split=split)
        self._arguments["fields"] = auto_fields(self._dataset) if fields == "auto" else given_fields
        self._fields = self._fields_for(self._dataset)
        self._buckets = buckets._options_at(slowest_speed((self._fields or {}).values())) if buckets else None
        self._open()

    def _fields_for(self, dataset: Readable) -> dict[str, Field] | None:
        """Returns the caller's fields as they apply to this data, and refuses those that do not suit it."""
        fields, data = self._arguments["fields"], dataset._data
        if fields is not None:
            fields = fitted_to_family(with_columns_found(fields, data), data, self.batch_size)
        elif data.token_row:
            fields = {"tokens": Tokens()}
        check_fields_suit(fields or {}, dataset)
        if self._checks_classes:
            refuse_conflicting_classes(fields, dataset)
        return cast(dict[str, Field] | None, fields)

    def _columns_for(self, dataset: Readable, fields: dict[str, Field] | None) -> Columns:
        sizes = self._buckets["sizes"] if self._buckets else []
        is_shuffled = self._settings["shuffle"] != "off"
        context = Context(fields or {}, dataset._data, sizes, is_shuffled, self._as_tensors)
        return Columns(context, fields is not None, self._functions.take_samples)

    def _open(self) -> None:
        """Creates the parts of the loader that are not pickled."""
        self._columns = self._columns_for(self._dataset, self._fields)
        for name, output in self._columns.outputs.items():
            if output.joining == "none" and self._functions.take_samples:
                raise ValueError(
                    f"the field {name!r} spans the batch, so a transform or collate_fn cannot have it row by "
                    "row; use batch_transform"
                )
        # With no Python to run, workers would only add copies to what threads already do.
        self._workers *= bool(self._functions) or self._columns.runs_python
        self._iterations: weakref.WeakSet[Iteration] = weakref.WeakSet()
        self._metrics: _native.Watch | None = None
        self._checkpoint_clock: CheckpointClock | None = None
        self._pad: Any = None
        self._has_warned_of_padding = False
        self._is_split_checked = False
        self._is_state_unused = False
        split = find_split(*self._placement)
        self._local_ranks = _native.assume_local_ranks(_ranks.guess_local_ranks())
        self._driver = _native.Driver(self._dataset._data, self._columns.specs, self._core_settings(split))
        self._lists = None
        if self._order is not None:
            self._lists = EpochLists(self._order, self._settings["seed"], self._driver.rows_in)
        self._adopt_split(split)
        _loaders.add(self)

    def _core_settings(self, split: Split, portion: tuple[int, int] | None = None) -> "_native.Settings":
        return {
            **self._settings,
            "rank": split.rank,
            "world_size": split.world_size,
            "portion": portion,
            "undecoded": self._workers > 0,
            "max_skipped": self._max_skipped,
            "buckets": self._buckets,
            "list": None,
            "history": {},
        }

    def _adopt_split(self, split: Split) -> None:
        self._split = split
        if split.origin and split.world_size > 1:
            log.info("reading as rank %d of %d, from %s", *split)

    @property
    def _infers_split(self) -> bool:
        return all(it is None for it in self._placement)

    def _follow_split(self) -> None:
        """Takes the share that holds now. The process group often starts after the loader is made."""
        split = self._split
        if self._infers_split:
            self._trainer_split = _ranks.lightning_split() or self._trainer_split
            split = self._trainer_split or find_split(None, None, None)
        local_ranks = self._local_ranks
        if not self._driver.has_begun:
            local_ranks = _native.assume_local_ranks(_ranks.guess_local_ranks())
        if (split[:2], local_ranks) != (self._split[:2], self._local_ranks):
            self._driver.set_rank(split.rank, split.world_size)
            self._adopt_split(split)
        self._split, self._local_ranks = split, local_ranks

    @property
    def _agreement(self) -> Agreement:
        about = [self._settings["seed"], self._settings["shuffle"], self.batch_size, *(self._fields or ())]
        return Agreement(self._split, self._placement[2], str(about))

    def _follow_order(self, epoch: int, digest: int | None) -> None:
        """Gives the core an epoch's rows, if the caller lists them. `digest` is that of a cursor's list."""
        if self._lists:
            self._driver.set_list(self._lists.preview(epoch, digest))

    def _follow_position(self, epoch: int | None = None) -> None:
        """Prepares the core for questions about an epoch, by default the present one."""
        self._follow_split()
        at = self._driver.cursor
        is_present = epoch is None or epoch == at.iteration
        self._follow_order(at.iteration if epoch is None else epoch, at.list_digest if is_present else None)

    def _begin_order(self, lists: EpochLists) -> None:
        at = self._driver.upcoming(False)
        rows = lists.begin(at.iteration, at.list_digest)
        question = f"order of epoch {at.iteration} from step {at.step} in {source_names(self._dataset)}"
        if self._agreement.differs(question, str(rows.digest)):
            raise ValueError(
                f"order has given epoch {at.iteration} another array here than on another rank; it must draw "
                "only from its rng, and whatever else it reads, such as weights, must be the same everywhere"
            )
        epoch_lengths.refuse_uneven_order(self, at.iteration, len(rows), lists.first_length)
        self._driver.set_list(rows)

    @property
    def dataset(self) -> Any:
        """The data that the loader reads. After `refresh()`, it includes the new samples."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The number of rows in each of this rank's batches."""
        return int(self._settings["batch_size"])

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0. With `steps=`, each `for` loop counts as one epoch.

        It moves on as soon as the last batch of an epoch has been returned.
        """
        return self._driver.cursor.iteration

    @property
    def step(self) -> int:
        """The number of batches of the current epoch that have been returned, at the current batch size."""
        return self._driver.cursor.step

    @property
    def samples_seen(self) -> int | None:
        """The number of samples before the next batch, over all epochs and all ranks.

        Use it to name checkpoints. Unlike `step`, it keeps increasing when you resume with a larger batch
        size. It also counts the samples that an epoch has left out. It is `None` for a streamed dataset
        without `steps=`.
        """
        return self._driver.samples_seen

    @property
    def pad(self) -> Any:
        """The `__pad__` of the latest batch, on the CPU. Use it if a transform has removed that entry."""
        return None if self._pad is None else self._columns.wrap(self._pad)

    @property
    def sampler(self) -> Sampler:
        """An object with `set_epoch`, for trainers that call `loader.sampler.set_epoch`."""
        return sampler_for(self.set_epoch)

    @property
    def batch_sampler(self) -> BatchSampler:
        """A placeholder for trainers that inspect a DataLoader's batch sampler. It cannot be iterated."""
        return BatchSampler()

    @property
    def prefetch_factor(self) -> None:
        """Always `None`. Accelerate reads this attribute of a DataLoader."""

    def __len__(self) -> int:
        """Returns the number of batches in the whole of the current or the next loop, on every rank."""
        at = self._upcoming()
        epoch_lengths.note_planned_length(self, at.iteration)
        steps = self._driver.steps(at)
        if steps is None:
            raise TypeError(
                "a streamed dataset has no length; pass steps=, or `shardtool index` or `pack` it"
            )
        return steps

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
        """Makes the next loop read this epoch. If a state of that epoch was just loaded, its step is kept."""
        epoch = checks.integer("epoch", epoch)
        if self._is_state_unused and self.step and epoch > self.epoch:
            log.warning(
                "the loaded state stands at step %d of epoch %d, and set_epoch(%d) leaves the rest unread",
                self.step,
                self.epoch,
                epoch,
            )
        if self._lists and epoch != self.epoch:
            # `samples_seen` counts the epochs in between with the length of this one.
            self._follow_position(epoch)
        self._driver.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Makes the next loop begin at this step of the current epoch.

        The earlier steps are not read, unless the dataset is streamed. A loop that is still running raises an
        error at its next batch.
        """
        self._follow_position()
        self._driver.seek(checks.integer("step", step))
        self._cut_off("the loader was moved")

    def resume(self) -> Self:
        """Makes the next loop continue after the latest batch, and returns the loader.

        Without this call, a loop that follows a `break` begins the next epoch.
        """
        self._driver.hold_position()
        self._cut_off("another loop was resumed")
        return self

    def refresh(self, data: Readable | Source | None = None) -> int:
        """Picks up samples that have been appended to the data, and returns the number of new rows.

        An epoch that has begun is finished on the old samples, and the next epoch has all of them. In a
        `Blend`, this applies to the epochs of each source. You may call this method inside a loop over the
        loader.

        Call it on every rank at the same step. All ranks then use the samples that the first of them found.

        Args:
            data: The data with its new samples. By default, the same paths are opened again. It is required
                if you gave `rank` and `world_size`, because such ranks cannot compare what they find.
        """
        self._follow_split()
        if self._dataset._data.count is None:
            raise TypeError("a streamed dataset cannot be refreshed; `shardtool index` or `pack` it")
        if self._lists and not self._lists.follows_growth:
            raise TypeError(
                "order cannot know of new rows; give it a third parameter that is called rows and has no "
                "default, as in lambda epoch, rng, rows: rng.permutation(rows)"
            )
        if data is None and self._split.world_size > 1 and not self._agreement:
            raise ValueError(
                "these ranks cannot compare what they find; leave out rank and world_size under "
                "torch.distributed, or give refresh a dataset that you know to be the same on all ranks"
            )
        old, new = (
            self._dataset,
            reopened(self._dataset, self._agreement) if data is None else as_readable(data),
        )
        if new._data.digest == old._data.digest:
            return 0
        fields = self._fields_for(new)
        columns = self._columns_for(new, fields)
        try:
            self._driver.replace_data(new._data, columns.specs)
        except ValueError as error:
            raise ValueError(
                "the loader cannot follow how its data has changed, and goes on with the old data. It "
                "follows only shards that are appended at the very end. It cannot follow a subset, new files "
                "in a folder that is read in place, a list of Packed or other rows, or rows of tokens in "
                "buckets. After such a change, make a new Loader"
            ) from error
        self._dataset, self._fields, self._columns = new, fields, columns
        if self._lists:
            self._lists.forget_preview()
        # A running loop has taken a step, unless `set_epoch` has moved the loader on.
        if self.step == 0:
            self._cut_off("the data was refreshed after set_epoch")
        for iteration in list(self._iterations):
            iteration.pause()
        return (new._data.count or 0) - (old._data.count or 0)

    def source_progress(self) -> dict[str, dict[str, float]]:
        """Returns the `rows` and the `epochs` that all ranks have taken from each source of a `Blend`.

        With buckets the figures are estimates, because samples are drawn before they are batched.
        """
        if not isinstance(self._dataset, Blend):
            raise TypeError("only a Blend has sources; for other data, see samples_seen and epoch")
        progress = zip(self._dataset.sources, self._driver.source_progress(), strict=True)
        return {name: {"rows": rows, "epochs": epochs} for name, (rows, epochs) in progress}

    def samples_at(self, step: int, *, epoch: int | None = None) -> list[int]:
        """Returns the `__index__` of this rank's batch at a step, without reading data or moving the loader.

        A bad sample is listed as itself, and not as its substitute. Streamed datasets are not supported.

        Args:
            step: The number of the batch in its epoch, from 0.
            epoch: The epoch. The default is `loader.epoch`, which is already the next epoch once the last
                batch has been returned.
        """
        return [sample for _, sample in self._planned_at(step, epoch)]

    def sources_at(self, step: int, *, epoch: int | None = None) -> list[int]:
        """Returns the `__source__` of each row that `samples_at` lists."""
        return [source for source, _ in self._planned_at(step, epoch)]

    def _planned_at(self, step: int, epoch: int | None) -> list[tuple[int, int]]:
        self._follow_position(epoch := checks.optional_integer("epoch", epoch, 0))
        return self._driver.samples_at(epoch, checks.integer("step", step))

    def _cut_off(self, reason: str) -> None:
        for iteration in list(self._iterations):
            iteration.cut_off(reason)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the latest batch, as a few plain values that are equal on every rank."""
        if not self._driver.has_begun:
            self._follow_split()
        return dict(json.loads(self._driver.state()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue from a state, which may have been saved on any number of ranks.

        The data may have been appended to since then, or may have become a source of a `Blend`.

        Raises:
            ValueError: If the state belongs to other data, or to another `seed` or `shuffle`.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"a state is the dict that state_dict() returned, not {type(state).__name__}")
        self._follow_split()
        text = json.dumps(
            dict(state), default=lambda value: value.item() if hasattr(value, "item") else repr(value)
        )
        self._driver.load_state(text)
        self._cut_off("a state was loaded")
        self._is_state_unused = True
        self._warn_of_another_step_size()

    def _warn_of_another_step_size(self) -> None:
        steps, seen = self._settings["steps"], self.samples_seen
        if steps is None or seen is None or self._buckets or self.epoch:
            return
        step_size = self.batch_size * self._split.world_size
        if seen != self.step * step_size:
            log.warning(
                "the state's %d steps took %d rows, but a step now takes %d over all ranks; steps=%d counts "
                "batches, so this iteration ends at row %d",
                self.step,
                seen,
                step_size,
                steps,
                seen + max(0, steps - self.step) * step_size,
            )

    def peek(self) -> Any:
        """Returns the next batch without moving the loader."""
        return self._peek().batch

    def _upcoming(self) -> _native.Cursor:
        """Returns the place of the next batch, and prepares the core for questions about its epoch."""
        self._follow_split()
        at = self._driver.upcoming(any(iteration.is_running for iteration in self._iterations))
        self._follow_order(at.iteration, at.list_digest)
        return at

    def _peek(self) -> Delivery:
        refuse_dataloader_worker()
        at = self._upcoming()
        prefetchers: list[_native.Prefetcher] = []

        def start_prefetcher() -> _native.Prefetcher:
            prefetchers.append(self._driver.pipeline.prefetcher(at))
            return prefetchers[-1]

        stage = self._chain_stages(at, start_prefetcher, min(self._workers, 1))
        try:
            return stage.next()
        finally:
            for prefetcher in prefetchers:
                prefetcher.stop()
            stage.close()

    def preview(self, path: str | os.PathLike[str], rows: int = 16, *, tokenizer: Any = None) -> None:
        """Saves a picture of the next batch as the model will see it, without moving the loader.

        It shows labels, masks, boxes and points. For rows of tokens, it shows each document with its images,
        and marks the tokens that have labels. It needs Pillow.

        Args:
            path: The image file to write.
            rows: The maximum number of rows to draw.
            tokenizer: The model's tokenizer or processor. With it, tokens are shown as text and not as ids.
        """
        from .._preview.batch import picture_of

        most = checks.integer("rows", rows, 1)
        picture_of(self._peek(), self._dataset, self._fields or {}, most, tokenizer).save(path)

    def replace(self, **changes: Any) -> Self:
        """Returns a loader with some arguments changed, which continues from this loader's position.

        This loader is not affected, so close it if it is in the middle of an epoch.
        """
        loader = self._remade(**changes)
        loader.load_state_dict(self.state_dict())
        return loader

    def _remade(self, **changes: Any) -> Self:
        return type(self)(**{"data": self._dataset, **self._arguments, **changes})

    def stats(self) -> Stats:
        """Returns how long the caller has waited for batches since the loader was made, and why."""
        return Stats(self._driver.report(), self._checkpoint_clock)

    def serve_metrics(self, port: int = 0, host: str = "127.0.0.1") -> str:
        """Serves `stats()` to Prometheus until `close()`, and returns the URL. Port 0 takes any free one."""
        self._follow_split()
        self._metrics = None
        self._metrics = _native.Watch.metrics(self._driver, host, checks.integer("port", port, 0, 65535))
        return f"http://{self._metrics.address}/metrics"

    def close(self) -> None:
        """Stops all threads and processes. Another loop starts them again, at the next epoch."""
        self._cut_off("the loader was closed")
        self._metrics = None
        self._driver.rest()
        self._driver.pipeline.release_pinned()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        running = (
            "_columns",
            "_iterations",
            "_metrics",
            "_driver",
            "_lists",
            "_pad",
            "_checkpoint_clock",
            "_trainer_split",
        )
        kept = {name: value for name, value in vars(self).items() if name not in running}
        state, is_chosen, is_loaded, has_begun = self._driver.snapshot()
        return {**kept, "_saved": (state, is_chosen), "_is_loaded": is_loaded, "_has_begun": has_begun}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        attributes = vars(self)
        attributes.update(pickled)
        state, is_chosen = attributes.pop("_saved")
        self._open()
        self._driver.restore(state, is_chosen, attributes.pop("_is_loaded"), attributes.pop("_has_begun"))

    def __repr__(self) -> str:
        rank = f"rank {self._split.rank} of {self._split.world_size}"
        place = f"epoch {self.epoch}, step {self.step}"
        return f"<Loader over {self._dataset!r}: batch {self.batch_size}, {rank}, {place}>"

    def _begin(self, iteration: Iteration) -> tuple[_native.Iteration, Stage] | None:
        """Starts an iteration, unless a loaded state has left nothing of it."""
        refuse_dataloader_worker()
        epoch_lengths.refuse_unknown_length(self)
        epoch_lengths.refuse_growth(self)
        self._follow_split()
        if not self._is_split_checked:
            if self._infers_split:
                _ranks.refuse_doubtful(self._split)
            check_same_version(self._dataset, self._agreement)
            self._is_split_checked = True
        if self._lists:
            self._begin_order(self._lists)
        self._is_state_unused = False
        core = self._driver.begin()
        if core is None:
            return None
        self._iterations.add(iteration)
        try:
            return core, self._chain_stages(core.start, core.prefetcher, self._workers)
        except BaseException:
            self._driver.hold_position()
            raise

    @property
    def _varies_in_length(self) -> bool:
        return bool(self._buckets and self._buckets["budget"]) and self._settings["steps"] is None

    def _chain_stages(
        self, at: _native.Cursor, start_prefetcher: Callable[[], _native.Prefetcher], workers: int
    ) -> Stage:
        pinner = devices.pinner(self._device, self._driver.pipeline) if self._as_tensors else None
        stage = self._first_stage(at, start_prefetcher, workers, pinner)
        if self._device is None or self._device.type == "cpu":
            return stage
        return devices.OnDevice(stage, devices.copier(self._device), at.iteration)

    def _first_stage(
        self,
        at: _native.Cursor,
        start_prefetcher: Callable[[], _native.Prefetcher],
        workers: int,
        pinner: devices.Pinner | None,
    ) -> Stage:
        pipeline = self._driver.pipeline
        return local_stage(pipeline, start_prefetcher, self._columns, self._functions, workers, pinner)

    def _note_padding(self, delivery: Delivery) -> None:
        self._pad = delivery.pad
        if (
            self._has_warned_of_padding
            or isinstance(delivery.batch, (dict, Mapping))
            or not delivery.pad.any()
        ):
            return
        self._has_warned_of_padding = True
        log.warning(
            "this batch is filled up with a repeated sample, and as a %s it has no __pad__ to say so; to "
            "count each sample once, leave out the rows where loader.pad is true",
            type(delivery.batch).__name__,
        )


class SampleReader(Loader):
    """Serves iteration over a `Dataset`, which gives samples as stored, whatever their labels mean."""

    _checks_classes = False
