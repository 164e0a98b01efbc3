"""Lightning, transformers' Trainer and Accelerate, with no glue."""

import json
import shutil

import lightning
import numpy as np
import pytest
import torch
from accelerate import skip_first_batches
from jobs import under_lightning

import shardline as sl
from helpers import ROOT, picture, write_samples
from launching import assert_same_weights, run, start

JOBS = ROOT / "tests/jobs"
LABELS = [n * n % 7 % 3 for n in range(101)]


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    """On two ranks at batch 8, training takes 9 batches an epoch, which two do not divide."""

    def sample(number):
        image = picture(12 + number % 3, 12, number)
        others = {"txt": "x", "json": {"score": 0.5}, "npy": np.arange(1 + number % 4)}
        return {"png": image, "mask.png": image.convert("L"), "cls": LABELS[number % 101], **others}

    folder = tmp_path_factory.mktemp("splits")
    return [write_samples(folder / str(count), map(sample, range(count))) for count in (139, 101)]


def killed(*command, **options):
    process = start(*command, **options)
    process.communicate(timeout=220)
    assert process.returncode != 0


@pytest.mark.timeout(600)
def test_lightning_on_two_ranks_killed_and_resumed_is_an_unbroken_run(splits, tmp_path):
    script = [JOBS / "under_lightning.py", *splits]
    run(*script, tmp_path / "unbroken", "--devices", 2, cwd=tmp_path)
    killed(*script, tmp_path / "run", "--devices", 2, "--kill-at", 9, cwd=tmp_path)
    assert not (tmp_path / "run/step=10.ckpt").exists()
    run(*script, tmp_path / "run", "--devices", 2, "--resume", tmp_path / "run/step=8.ckpt", cwd=tmp_path)
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run", rtol=0, atol=0)

    one, other = (json.loads((tmp_path / f"run/rank-{rank}.json").read_text()) for rank in range(2))
    evaluations = [sorted(a + b) for a, b in zip(one["evaluations"], other["evaluations"], strict=True)]
    # Two epochs were left, and then came `validate` and `test`.
    assert evaluations == [list(range(101))] * 4
    assert one["predicted"] + other["predicted"] == LABELS


def lightning_trainer(folder, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    return lightning.Trainer(default_root_dir=folder, **quiet, **options)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_lightning_on_one_rank_takes_every_kind_of_field(splits, tmp_path, precision):
    model = under_lightning.Classifier()
    trainer = lightning_trainer(tmp_path, max_epochs=1, precision=precision)
    evaluation = sl.Loader(splits[1], 8, fields=under_lightning.FIELDS)
    trainer.fit(model, sl.Loader(splits[0], 8, fields=under_lightning.FIELDS, shuffle=True), evaluation)
    trainer.validate(model, evaluation, verbose=False)
    trainer.test(model, evaluation, verbose=False)
    assert model.evaluations == [list(range(101))] * 3
    assert sum(trainer.predict(model, sl.Loader(splits[1], 8)), []) == LABELS


def test_lightning_resumes_from_every_checkpoint(splits, tmp_path):
    def fit(name, resume=None):
        torch.manual_seed(0)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / name, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        trainer = lightning_trainer(tmp_path, max_epochs=3, accumulate_grad_batches=2, callbacks=[saver])
        loaders = [sl.Loader(it, 32, fields=under_lightning.FIELDS, shuffle=it is splits[0]) for it in splits]
        trainer.fit(model := under_lightning.Classifier(), *loaders, ckpt_path=resume)
        return model.state_dict()

    unbroken = fit("unbroken")
    for step in range(1, 9):
        torch.testing.assert_close(
            fit(f"from {step}", tmp_path / f"unbroken/step={step}.ckpt"), unbroken, rtol=0, atol=0
        )


@pytest.fixture(scope="module")
def job():
    from jobs import under_transformers

    return under_transformers


@pytest.mark.timeout(600)
def test_trainer_on_two_ranks_killed_and_resumed_is_an_unbroken_run(splits, tmp_path, job):
    script = [JOBS / "under_transformers.py", *splits]
    run(*script, tmp_path / "unbroken", ranks=2)
    killed(*script, tmp_path / "run", "--kill-at", 7, ranks=2)
    assert max(int(it.name.split("-")[1]) for it in (tmp_path / "run").glob("checkpoint-*")) == 6
    run(*script, tmp_path / "run", "--resume", ranks=2)
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run", rtol=0, atol=0)

    results = json.loads((tmp_path / "run/results.json").read_text())
    model = job.Classifier().eval()
    model.load_state_dict(torch.load(tmp_path / "run/final.pt"))
    (batch,) = sl.Loader(splits[1], 101, fields=job.FIELDS)
    expected = model(batch["pixel_values"], labels=batch["label"])
    assert results["eval_labels"] == LABELS
    assert results["eval_loss"] == pytest.approx(expected["loss"].item(), abs=1e-5)
    torch.testing.assert_close(torch.tensor(results["logits"]), expected["logits"])
    assert results["test_loss"] == pytest.approx(expected["loss"].item(), abs=1e-5)
    torch.testing.assert_close(torch.tensor(results["bucketed_logits"]), expected["logits"])


def test_trainer_resumes_from_every_checkpoint_and_reads_only_what_is_left(splits, tmp_path, job):
    unbroken = job.make_trainer(*splits, tmp_path / "unbroken", batch_size=32, save_steps=1)
    unbroken.train()
    for step in range(1, 9):
        trainer = job.make_trainer(*splits, tmp_path / "resumed", batch_size=32, save_strategy="no")
        trainer.train(str(tmp_path / f"unbroken/checkpoint-{step}"))
        torch.testing.assert_close(trainer.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
        assert trainer.train_dataset.stats().samples == (3 - step // 3) * 139 - step % 3 * 64

    checkpoint = shutil.copytree(tmp_path / "unbroken/checkpoint-4", tmp_path / "copy")
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        job.make_trainer(*splits, tmp_path / "other", batch_size=16).train(str(checkpoint))
    with pytest.raises(ValueError, match="another dataset"):
        job.make_trainer(*splits[::-1], tmp_path / "other", batch_size=32).train(str(checkpoint))
    (checkpoint / "shardline_state.json").unlink()
    trainer = job.make_trainer(*splits, tmp_path / "other", batch_size=32)
    trainer.train(str(checkpoint))
    torch.testing.assert_close(trainer.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_trainer_refuses_to_cut_short_the_epochs_of_data_that_has_grown(splits, tmp_path, job):
    data = shutil.copytree(splits[0], tmp_path / "data")
    job.make_trainer(data, splits[1], tmp_path / "run", batch_size=32, save_steps=1, max_steps=1).train()
    with sl.Writer(data, append=True) as writer:
        writer.write({**sl.Dataset(data)[0], "__key__": "new"})
    with pytest.raises(ValueError, match="the data has grown"):
        job.make_trainer(data, splits[1], tmp_path / "run", batch_size=32).train(True)


def test_trainer_resumes_buckets_under_a_budget_and_insists_on_steps(splits, tmp_path, job):
    def trainer(name, steps):
        made = job.make_trainer(*splits, tmp_path / name, num_train_epochs=2, save_steps=3)
        buckets = sl.Buckets(
            "png.bytes", budget=9 * sl.Dataset(splits[0]).column("png.bytes").max(), window=50
        )
        made.train_dataset = sl.Loader(
            splits[0], 64, fields=job.FIELDS, buckets=buckets, shuffle=True, steps=steps
        )
        return made

    (unbroken := trainer("unbroken", 10)).train()
    (resumed := trainer("resumed", 10)).train(str(tmp_path / "unbroken/checkpoint-6"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="give the Loader steps="):
        trainer("other", None).train()


def test_trainer_keeps_reserved_keys_from_the_model_and_bad_samples_from_the_metrics(splits, tmp_path, job):
    def skip_some(sample):
        if sample["__index__"] % 10 == 3:
            raise sl.Skip
        return sample

    trainer, names = job.make_trainer(*splits, tmp_path, max_steps=1), set()
    trainer.model.register_forward_pre_hook(lambda _, __, inputs: names.update(inputs), with_kwargs=True)
    trainer.train()
    metrics = trainer.evaluate(sl.Loader(splits[1], 6, fields=job.FIELDS, transform=skip_some, max_skipped=1))
    assert metrics["eval_labels"] == [label for n, label in enumerate(LABELS) if n % 10 != 3]
    assert names == {"pixel_values", "labels"}
    position = trainer.train_dataset.state_dict()
    assert len(trainer.predict(trainer.train_dataset).predictions) == 139
    assert trainer.train_dataset.state_dict() == position
    with pytest.raises(TypeError, match="as a dict"):
        trainer.evaluate(sl.Loader(splits[1], 6, batch_transform=tuple))


def test_trainer_gives_a_language_model_its_loss_over_the_real_rows(splits, tmp_path, job):
    import transformers

    def as_tokens(batch):
        ids = (batch["label"][:, None] * torch.arange(5)) % 7
        return {"input_ids": ids, "labels": ids}

    def skip_one(sample):
        if sample["__index__"] == 50:
            raise sl.Skip
        return sample

    make = lambda size, **options: sl.Loader(
        splits[1], size, fields={"label": sl.Int("cls")}, batch_transform=as_tokens, **options
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=7, **sizes))
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=2, remove_unused_columns=False
    )
    trainer = job.Trainer(model, arguments, train_dataset=make(8))
    trainer.train()
    ids = make(101).peek()["input_ids"][torch.arange(101) != 50]
    expected = model.eval()(ids, labels=ids).loss.item()
    assert trainer.evaluate(make(16, transform=skip_one))["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_trainer_tells_metrics_of_the_last_batch(splits, tmp_path, job):
    trainer, calls = job.make_trainer(*splits, tmp_path), []
    trainer.args.batch_eval_metrics = True
    trainer.compute_metrics = lambda it, compute_result: (
        calls.append((len(it.label_ids), compute_result)) or {}
    )
    trainer.evaluate()
    assert calls == [(6, False)] * 16 + [(5, True)]


def test_trainer_asks_for_a_loader_in_place_of_a_dataset(splits, tmp_path):
    import transformers

    from shardline.transformers import Trainer

    trainer = Trainer(torch.nn.Linear(1, 1), transformers.TrainingArguments(tmp_path))
    with pytest.raises(TypeError, match="give the Trainer a Loader"):
        trainer.predict(sl.Dataset(splits[0]))


def test_skip_first_batches_says_what_to_do(splits):
    with pytest.raises(TypeError, match=r"loader\.seek\(batches\)"):
        next(iter(skip_first_batches(sl.Loader(splits[0], 8), 3)))


def test_a_row_that_stands_in_for_another_adds_nothing_to_the_loss(splits, tmp_path, job):
    def skip_some(sample):
        if sample["__index__"] in (2, 5):
            raise sl.Skip
        return sample

    trainer = job.make_trainer(*splits, tmp_path, max_steps=1, gradient_accumulation_steps=1)
    trainer.model.net[1].p = 0
    trainer.train_dataset = sl.Loader(splits[0], 8, fields=job.FIELDS, transform=skip_some, max_skipped=1)
    batch = trainer.train_dataset.peek()
    real = ~batch["__pad__"]
    expected = trainer.model(batch["pixel_values"][real], batch["label"][real])["loss"].item()
    assert real.sum() == 6 and trainer.train().training_loss == pytest.approx(expected, rel=1e-6)
