"""The loss and the gradients on packed rows are those of the same documents taken one at a time."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash

import shardline as sl
import tiny_models
from helpers import ROOT
from launching import run
from shardline.transformers import Trainer, check_packing
from tiny_models import FAMILIES, VOCABULARY, documents_in, gradients, loss_apart, tiny_model
from token_models import IGNORED, random_lengths, write_unevenly

LENGTH = 32
MUST_WORK = {
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
    "phi3",
    "olmo2",
    "granite",
    "gpt2",
    "gpt_neox",
    "llava",
    "qwen2_5_vl",
    "qwen3_vl",
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    rng = np.random.default_rng(0)
    docs = [rng.integers(3, VOCABULARY, min(1 + length, LENGTH)) for length in random_lengths(0, 60, 7)]
    return write_unevenly(tmp_path_factory.mktemp("packed") / "s", docs, 0, 9)


@pytest.fixture(scope="module")
def rows(shards):
    """Eleven rows, most of which hold several documents."""
    packed = sl.Packed(shards, LENGTH)
    return packed.subset(range(len(packed) - 11, len(packed)))


def one_step(model, loader, folder, **options):
    """Trains for one step of plain gradient descent at rate 1, and returns the loss and the gradients."""
    before = {name: it.detach().clone() for name, it in model.named_parameters()}
    plain = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, max_steps=1, save_strategy="no", disable_tqdm=True, **plain
    )
    loss = Trainer(model, arguments, train_dataset=loader, **options).train().training_loss
    return loss, {name: before[name] - it.detach() for name, it in model.named_parameters()}


def assert_same_gradients(found, expected):
    assert any(it.abs().max() > 1e-3 for it in expected.values())
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=3e-5, rtol=1e-3)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_trainer_gives_the_loss_of_the_documents_apart_or_refuses_the_model(family, flat, rows, tmp_path):
    model = tiny_model(family)
    loader = sl.Loader(rows, 3, fields=sl.causal_lm(flat=flat))
    expected = loss_apart(model, documents_in(rows, loader.samples_at(0)))
    expected_gradients = gradients(model, expected)
    model.zero_grad()
    weights = {name: it.clone() for name, it in model.state_dict().items()}
    try:
        loss, found = one_step(model, loader, tmp_path)
    except ValueError as error:
        assert family not in MUST_WORK
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
        # Given `seq_idx`, transformers itself refuses a convolution whose kernel is not installed.
        if "can't keep packed sequences apart" in str(error):
            assert "while checking that" in error.__notes__[0]
            return
        assert "lets the documents of a packed row affect each other" in str(error)
        packed = model(**sl.Loader(rows, 3, fields=sl.causal_lm(flat=flat)).peek()).loss
        assert packed.item() != pytest.approx(expected.item(), rel=1e-6), "it was refused without cause"
        return
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(found, expected_gradients)


@pytest.fixture
def flash_attention(monkeypatch):
    """transformers' own code for flash attention, over stand-ins for the kernels."""
    kernels = tiny_models.flash_attn_func, tiny_models.flash_attn_varlen_func, None
    monkeypatch.setattr(
        flash, "_lazy_imports", lambda *_, **__: (*kernels, flash._pad_input, flash._unpad_input)
    )
    monkeypatch.setattr(flash, "_loaded_implementation", None)


@pytest.mark.parametrize("layout", ["one row", "three rows", "flat", "transform", "workers"])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash_attention_2"])
@pytest.mark.parametrize("family", ["llama", "llava"])
def test_a_plain_loop_keeps_documents_apart(family, attention, layout, rows, flash_attention):
    options = {"transform": {"transform": dict}, "workers": {"batch_transform": dict, "num_workers": 1}}.get(
        layout, {}
    )
    fields = sl.causal_lm(flat=layout == "flat")
    # This row has several documents.
    rows = (
        rows.subset([max(range(11), key=lambda n: len(documents_in(rows, [n])))])
        if layout == "one row"
        else rows
    )
    batch = sl.Loader(rows, 1 if layout == "one row" else 3, fields=fields, **options).peek()
    model = tiny_model(family, attn_implementation="eager")
    expected = loss_apart(model, documents_in(rows, range(1 if layout == "one row" else 3)))
    expected_gradients = gradients(model, expected)
    model.config._attn_implementation = attention
    loss = model(**batch).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients(model, loss), expected_gradients)
    assert model(batch["input_ids"], labels=batch["labels"]).loss.item() != pytest.approx(
        expected.item(), rel=1e-4
    )


@pytest.mark.cuda
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("attention", ["flash_attention_2", "flex_attention"])
def test_real_kernels_keep_documents_apart(attention, flat, rows):
    if attention == "flash_attention_2":
        pytest.importorskip("flash_attn")
    model = tiny_model("llama", dtype=torch.float16, attn_implementation=attention).cuda()
    batch = sl.Loader(rows, 3, fields=sl.causal_lm(flat=flat), device="cuda").peek()
    expected = loss_apart(tiny_model("llama"), documents_in(rows, range(3)))
    assert model(**batch).loss.item() == pytest.approx(expected.item(), rel=2e-3)
    check_packing(model, rows=1 if flat else 2)


def test_a_transform_and_the_core_give_the_same_batch(rows):
    direct, transformed = (
        sl.Loader(rows, 4, fields=sl.causal_lm(), **it).peek() for it in ({}, {"transform": dict})
    )
    assert direct.pop("__key__") == transformed.pop("__key__")
    torch.testing.assert_close(direct, transformed, rtol=0, atol=0)
    assert set(sl.causal_lm(boundaries=False)) == {"input_ids", "labels", "position_ids"}


def test_the_probe_names_what_makes_a_sound_model_leak(rows, tmp_path, flash_attention):
    masked = lambda batch: {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}
    with pytest.raises(ValueError, match="leave out attention_mask"):
        one_step(
            tiny_model("llama"), sl.Loader(rows, 2, fields=sl.causal_lm(), batch_transform=masked), tmp_path
        )
    model = tiny_model("llama")
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match=r"all the fields of sl\.causal_lm"):
        one_step(model, sl.Loader(rows, 2, fields=sl.causal_lm(boundaries=False)), tmp_path)
    one_step(model, sl.Loader(rows, 2, fields=sl.causal_lm()), tmp_path)
    # Without positions, the user has chosen that documents see each other.
    one_step(
        tiny_model("bloom"),
        sl.Loader(rows, 2, fields={"input_ids": sl.Tokens(), "labels": sl.Labels()}),
        tmp_path,
    )

    for dtype in (torch.float32, torch.bfloat16):
        model, state = tiny_model("mixtral", dtype=dtype).train(), torch.get_rng_state()
        check_packing(model)
        assert model.training and torch.equal(torch.get_rng_state(), state)
        for family in ("bloom", "mamba", "qwen2_5_vl"):
            with pytest.raises(ValueError, match="one document in each row"):
                check_packing(tiny_model(family, dtype=dtype))


def test_the_trainer_refuses_a_double_shift_and_a_collator_that_it_would_drop(rows, tmp_path):
    shifted = sl.Loader(rows, 2, fields={**sl.causal_lm(), "labels": sl.Labels("mask.npy", shift=True)})
    for family in ("llama", "gpt2"):
        with pytest.raises(ValueError, match="leave out shift=True"):
            one_step(tiny_model(family), shifted, tmp_path)
    own_loss = lambda output, labels, **_: torch.nn.functional.cross_entropy(output.logits.mT, labels)
    loss, _ = one_step(tiny_model("llama"), shifted, tmp_path, compute_loss_func=own_loss)
    assert loss == pytest.approx(loss_apart(tiny_model("llama"), documents_in(rows, [0, 1])).item(), rel=1e-5)
    with pytest.raises(ValueError, match="as its collate_fn"):
        one_step(tiny_model("llama"), sl.Loader(rows, 2, fields=sl.causal_lm()), tmp_path, data_collator=list)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4, 11])
def test_the_evaluation_loss_is_the_mean_over_labelled_tokens(batch_size, flat, rows, tmp_path):
    model = tiny_model("llama")
    trainer = Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True))
    found = trainer.evaluate(sl.Loader(rows, batch_size, fields=sl.causal_lm("mask.npy", flat=flat)))[
        "eval_loss"
    ]
    assert found == pytest.approx(loss_apart(model, documents_in(rows, range(11))).item(), rel=1e-5)


def test_repeated_rows_have_no_labels(rows):
    def skip_one(sample):
        if sample["__index__"] == 3:
            raise sl.Skip
        return sample

    for options in (
        {},
        {"transform": skip_one, "max_skipped": 1},
        {"batch_transform": dict, "num_workers": 1},
    ):
        loaders = [
            sl.Loader(rows, 6, fields=sl.causal_lm("mask.npy"), rank=rank, world_size=2, **options)
            for rank in range(2)
        ]
        pad, labels = (
            torch.cat([loader.peek()[name] for loader in loaders]) for name in ("__pad__", "labels")
        )
        assert pad.sum() == 1 + ("transform" in options)
        assert torch.equal((labels == IGNORED).all(1), pad)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("job", "ranks"), [("uneven", 2), ("mesh", 4), ("lightning", 4)])
def test_several_ranks_give_the_loss_and_gradients_of_one(job, ranks, shards, rows, tmp_path):
    run(ROOT / "tests/jobs/on_a_mesh.py", job, shards, tmp_path, ranks=ranks)
    model = tiny_model("llama")
    expected = loss_apart(model, documents_in(rows, range(11)))
    expected_gradients = gradients(model, expected)
    results = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    assert len(results[0]) >= 1
    for result in results:
        assert result == dict.fromkeys(results[0], pytest.approx(expected.item(), rel=1e-5))
    for file in tmp_path.glob("*.pt"):
        assert_same_gradients(torch.load(file), expected_gradients)
    assert job == "lightning" or list(tmp_path.glob("*.pt"))
