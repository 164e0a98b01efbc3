"""The rank that a loader takes under launchers and trainers, and its place after errors and among threads."""

import collections
import json
import threading

import lightning
import pytest
import torch

import shardline as sl
from helpers import ROOT, indices, load, real_rows, write_samples
from launching import run
from shardline import _agreement
from shardline._ranks import Split

LAUNCHES = {
    "srun": {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"},
    "a later task": {"SLURM_NTASKS": "4", "SLURM_PROCID": "2"},
    "open mpi": {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"},
    "mpich": {"PMI_SIZE": "2", "PMI_RANK": "1"},
    "no rank": {"WORLD_SIZE": "2", "LOCAL_RANK": "1"},
}
SINGLE = {
    "a batch script": {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
    "one task of an allocation": {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"},
    "torchrun alone on each node": {**LAUNCHES["srun"], "WORLD_SIZE": "1", "RANK": "0"},
}


@pytest.mark.parametrize("launch", [*LAUNCHES, *SINGLE])
def test_tasks_with_no_process_group_must_be_given_a_rank(launch, numbered, monkeypatch):
    for name, value in {**LAUNCHES, **SINGLE}[launch].items():
        monkeypatch.setenv(name, value)
    loader = load(numbered, 1000)
    if launch in SINGLE:
        assert len(real_rows(loader)) == 3000
        return
    with pytest.raises(ValueError, match="rank= and world_size="):
        next(iter(loader))
    assert len(real_rows(load(numbered, 1000, rank=1, world_size=2))) == 1500
    assert len(list(sl.Dataset(numbered).subset(range(5)))) == 5


def test_ranks_under_the_launcher_of_lightning_share_the_cores(numbered, tmp_path):
    run(ROOT / "tests/jobs/counts_threads.py", numbered, tmp_path, cwd=tmp_path)
    alone = load(numbered, 1).stats().threads
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)] == [
        max(1, alone // 2)
    ] * 2


class Counter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.evaluated = torch.nn.Parameter(torch.ones(())), 0, 0

    def training_step(self, batch):
        self.trained += 1
        return self.weight.square()

    def validation_step(self, batch):
        self.evaluated += len(batch["__key__"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("kind", ["stream", "budget"])
def test_lightning_trains_on_epochs_of_unknown_length_only_with_steps(kind, numbered, tmp_path):
    def loader(**options):
        if kind == "stream":
            return sl.Loader(sl.Dataset(numbered, stream=True), 500, fields={}, **options)
        return sl.Loader(numbered, 500, fields={}, buckets=sl.Buckets("bin.bytes", budget=400_000), **options)

    def fit(training):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            default_root_dir=tmp_path, max_epochs=1, accelerator="cpu", num_sanity_val_steps=0, **quiet
        )
        trainer.fit(module := Counter(), training, loader())
        return module

    with pytest.raises(ValueError, match="give the Loader steps="):
        fit(loader())
    module = fit(loader(steps=3))
    assert (module.trained, module.evaluated) == (3, 3000)


@pytest.mark.parametrize("options", [{}, {"steps": 7}, {"num_workers": 1}])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_after_an_error_a_new_loop_goes_on_where_the_loader_stood(options, error, numbered, tmp_path):
    expected = indices(load(numbered, 300, shuffle=True, **options))

    def fail_once(batch):
        if batch["__index__"].tolist() == expected[4] and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise error
        return batch

    loader, seen = load(numbered, 300, shuffle=True, batch_transform=fail_once, **options), []
    with pytest.raises((error, sl.ShardlineError, RuntimeError)):
        for batch in loader:
            seen.append(batch)
    loader.set_epoch(0)
    assert indices(seen) + indices(loader) == expected and len(seen) == 4
    assert indices(loader) != expected


@pytest.mark.parametrize("options", [{}, {"batch_transform": dict}])
def test_threads_that_share_an_iterator_get_exactly_one_epoch(options, numbered):
    loader = load(numbered, 100, shuffle=True, **options)
    for epoch in range(15):
        batches, iterator, start = [], iter(loader), threading.Barrier(4)

        def take(batches=batches, iterator=iterator, start=start):
            start.wait()
            batches.extend(list(iterator))

        threads = [threading.Thread(target=take) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert sorted(real_rows(batches)) == list(range(3000)) and (loader.epoch, loader.step) == (
            epoch + 1,
            0,
        )


def test_sources_that_number_their_classes_differently_give_no_labels(tmp_path):
    for name, classes in {"a": ["cat", "dog"], "b": ["dog", "fox"], "longer": ["cat", "dog", "fox"]}.items():
        with sl.Writer(tmp_path / name, classes=classes) as writer:
            writer.write({"__key__": name, "cls": 0, "txt": name})
    both, labels = [tmp_path / "a", tmp_path / "b"], {"label": sl.Int("cls")}
    named = dict(zip("ab", both, strict=True))
    for data in (
        sl.Dataset(both),
        sl.Dataset(both).subset([0]),
        sl.Dataset(both, stream=True),
        sl.Dataset([*map(sl.Dataset, both)]),
        sl.Blend(named),
    ):
        for fields in (labels, None):
            with pytest.raises(ValueError, match='label 0 is "cat" in one source and "dog" in another'):
                load(data, 1, fields=fields)
        assert load(data, 1, fields={"text": sl.Text("txt")}).peek()["text"]
    assert len(list(sl.Dataset(both))) == 2
    assert load(sl.Blend(named, own_classes=True), 2, fields=labels).peek()["label"].tolist() == [0, 0]
    assert load([tmp_path / "a", tmp_path / "longer"], 1, fields=labels).dataset.classes == [
        "cat",
        "dog",
        "fox",
    ]


def test_a_shard_that_is_named_twice_is_refused(tmp_path):
    folder = write_samples(tmp_path / "s", [{"txt": "a"}])
    with pytest.raises(ValueError, match="more than once"):
        sl.Dataset([folder, folder / "shard-000000.tar"])


def test_ranks_that_torchrun_starts_again_do_not_compare_with_their_former_selves(monkeypatch):
    def first_value_of_a_new_process(restarts, own):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setattr(_agreement, "_asked", collections.Counter())
        return _agreement.Agreement(Split(0, 2, "torchrun"), None, "loader").first_value("version", own)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        found = [first_value_of_a_new_process(*it) for it in [(0, "old"), (0, "other"), (1, "appended")]]
    finally:
        torch.distributed.destroy_process_group()
    assert found == ["old", "old", "appended"]
