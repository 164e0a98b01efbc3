"""Packed chats give the loss and the gradients that transformers' own processor gives for one chat at a time."""

import copy
import re

import pytest
import torch
import transformers
import trl
from transformers import modeling_flash_attention_utils as flash

import shardline as sl
import shardline.trl
import vision_models
from helpers import ROOT
from launching import assert_same_weights, run, start
from shardline.transformers import Trainer
from tiny_models import flash_attn_func, flash_attn_varlen_func, gradients
from vision_models import FAMILIES, chats, pack, processed

LENGTH = 240


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return *vision_models.saved(request.param, folder), folder, sl.VisionConfig.from_pretrained(folder)


@pytest.fixture(scope="module")
def family(saved):
    """These images need no resizing, which rounds some levels differently, so results must agree closely."""
    model, processor, folder, vision = saved
    rows = chats(9, unresized_by=vision)
    return (
        model,
        [processed(processor, it) for it in rows],
        sl.Dataset(pack(rows, folder, folder / "s")),
        vision,
    )


def apart(model, chats):
    counts = [(it["labels"] != -100).sum() for it in chats]
    return sum(
        model(**it, use_cache=False).loss * count for it, count in zip(chats, counts, strict=True)
    ) / sum(counts)


def assert_alike(model, found, expected):
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    found, expected = gradients(model, found), gradients(model, expected)
    largest = max(it.abs().max() for it in expected.values())
    torch.testing.assert_close(
        {name: found[name] for name in expected}, expected, atol=1e-4 * largest, rtol=0
    )
    return found


def test_each_chat_has_the_inputs_of_transformers_processor(saved):
    model, processor, folder, vision = saved
    data = sl.Dataset(pack(chats(9), folder, folder / "resized"))
    for number, inputs in enumerate(processed(processor, it) for it in chats(9)):
        rows = sl.Packed(data.subset([number]), LENGTH, vision=vision)
        batch = sl.Loader(rows, 1, fields=sl.vision_lm(flat=True, blank_image=False)).peek()
        for name in inputs.keys() - {"attention_mask", "pixel_values"}:
            assert batch[name].tolist() == inputs[name].tolist(), name
        if "pixel_values" in inputs:
            assert batch["pixel_values"].shape == inputs["pixel_values"].shape
            levels = 255 * max(vision.std) * (batch["pixel_values"] - inputs["pixel_values"]).abs()
            assert levels.mean() < 0.5 and levels.max() < 12
        if "image_grid_thw" in inputs:
            positions, _ = model.model.get_rope_index(
                *(inputs[it] for it in ("input_ids", "mm_token_type_ids", "image_grid_thw"))
            )
            assert batch["position_ids"][1:].equal(positions)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_loss_and_gradients_are_those_of_single_chats(family, flat, attention):
    model, expected, data, vision = family
    model.set_attn_implementation(attention)
    rows = sl.Packed(data, LENGTH, vision=vision)
    assert 1 < len(rows) < 6
    found = assert_alike(
        model, model(**sl.Loader(rows, 9, fields=sl.vision_lm(flat=flat)).peek()).loss, apart(model, expected)
    )
    assert any(it.any() for name, it in found.items() if "vis" in name)


@pytest.mark.parametrize("saved", FAMILIES[:-1], indirect=True)
def test_the_loss_is_the_same_under_flash_attention(family, monkeypatch):
    """This runs transformers' own code over stand-ins for the kernels. Gemma 3 refuses flash attention."""
    model, expected, data, vision = family
    kernels = flash_attn_func, flash_attn_varlen_func, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    wanted, under_flash = apart(model, expected).item(), copy.deepcopy(model)
    under_flash.config._attn_implementation = "flash_attention_2"
    batch = sl.Loader(sl.Packed(data, LENGTH, vision=vision), 9, fields=sl.vision_lm()).peek()
    assert under_flash(**batch).loss.item() == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("flat", [False, True])
def test_a_batch_without_images_reaches_every_weight_and_keeps_its_loss(family, flat):
    model, expected, data, vision = family
    numbers = [number for number, it in enumerate(expected) if "pixel_values" not in it]
    batch = sl.Loader(
        sl.Packed(data.subset(numbers), LENGTH, vision=vision), 9, fields=sl.vision_lm(flat=flat)
    ).peek()
    found = assert_alike(model, model(**batch).loss, apart(model, [expected[it] for it in numbers]))
    assert found.keys() == gradients(model, apart(model, expected)).keys()


@pytest.mark.parametrize("saved", ["qwen2_5_vl", "llava"], indirect=True)
def test_trls_trainer_takes_packed_chats(saved, family, tmp_path):
    model, expected, data, vision = family
    loader = sl.Loader(sl.Packed(data, LENGTH, vision=vision), 9, fields=sl.vision_lm())
    options = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 1,
        "learning_rate": 0.0,
        "assistant_only_loss": True,
    }
    trainer = shardline.trl.SFTTrainer(
        str(saved[2]),
        trl.SFTConfig(tmp_path, report_to=[], **options),
        train_dataset=loader,
        eval_dataset=loader,
    )
    loss = pytest.approx(apart(model, expected).item(), rel=1e-5)
    assert trainer.train().training_loss == loss and trainer.evaluate()["eval_loss"] == loss


@pytest.mark.parametrize("saved", ["qwen2_5_vl", "gemma3"], indirect=True)
def test_a_trainer_resumes_with_the_weights_that_it_saved(saved, family, tmp_path):
    _, _, data, vision = family

    def trained(name, checkpoint=None):
        model = transformers.AutoModelForImageTextToText.from_pretrained(saved[2])
        loader = sl.Loader(sl.Packed(data, LENGTH, vision=vision), 1, fields=sl.vision_lm(), shuffle=True)
        options = {"use_cpu": True, "max_steps": 4, "save_steps": 2, "learning_rate": 0.01}
        Trainer(
            model, transformers.TrainingArguments(tmp_path / name, **options), train_dataset=loader
        ).train(checkpoint)
        return model.state_dict()

    torch.testing.assert_close(trained("whole"), trained("resumed", str(tmp_path / "whole/checkpoint-2")))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_ranks_that_are_killed_resume_on_one(tmp_path, wrapper):
    vision_models.saved("qwen2_5_vl", tmp_path / "model")
    pack(chats(40, [0, 0, 0, 1]), tmp_path / "model", tmp_path / "shards")
    job = ROOT / "tests/jobs/vision_language.py", tmp_path, wrapper
    assert "a batch without an image" in run(*job, "whole", ranks=2)
    killed = start(*job, "broken", "--kill-at", 3, ranks=2)
    killed.communicate(timeout=200)
    assert killed.returncode and not (tmp_path / "broken/final.pt").exists()
    assert "resumed at step 3" in run(*job, "broken", ranks=1)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken", atol=1e-5, rtol=1e-4)


def test_the_example_runs(tmp_path):
    vision_models.saved("qwen3_vl", tmp_path / "model")
    pack(chats(12), tmp_path / "model", tmp_path / "chats")
    paths = tmp_path / "work", tmp_path / "chats.parquet", tmp_path / "model"
    printed = run(ROOT / "examples/vision_language.py", *paths, "--length", LENGTH)
    assert re.search(r"images +\d+ tokens", printed) and (tmp_path / "work/first-row.png").exists()
