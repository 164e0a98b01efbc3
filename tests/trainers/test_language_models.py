"""Packed rows, as transformers' collator, models and Trainer take them."""

import importlib
import io
import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import shardline as sl
from helpers import ROOT, tool
from token_models import IGNORED, mask_of, random_lengths, write_unevenly

VOCABULARY = 50


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    rng = np.random.default_rng(0)
    docs = [rng.integers(1, VOCABULARY, min(length, 48)) for length in random_lengths(0, 90, 10)]
    return sl.Packed(write_unevenly(tmp_path_factory.mktemp("packed") / "s", docs, 0, 9), 48), docs


def documents_in(view, batch):
    found = []
    for row in map(view.__getitem__, batch["__index__"].tolist()):
        tokens, lengths = (np.load(io.BytesIO(row[name])) for name in ("tokens.npy", "lengths.npy"))
        found += np.split(tokens, np.cumsum(lengths)[:-1])
    return found


def labelled(doc):
    return {"input_ids": doc.tolist(), "labels": np.where(mask_of(doc), doc, IGNORED).tolist()}


def model_inputs(batch):
    return {name: value for name, value in batch.items() if not name.startswith("__")}


def test_the_flat_layout_is_that_of_transformers_collator(packed):
    view, docs = packed
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    seen = []
    for batch in sl.Loader(view, 4, fields=sl.causal_lm("mask.npy", flat=True), shuffle=True):
        own = documents_in(view, batch)
        ours, theirs = model_inputs(batch), collate(list(map(labelled, own)))
        assert ours.pop("use_cache") is False
        assert {name: type(it) for name, it in ours.items()} == {
            name: type(it) for name, it in theirs.items()
        }
        torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0)
        seen += own
    assert sorted(it.tolist() for it in seen) == sorted(it.tolist() for it in docs)


@pytest.mark.parametrize("flat", [False, True])
def test_the_loss_on_packed_rows_is_that_on_the_documents_apart(packed, flat, tmp_path):
    from shardline.transformers import Trainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.5, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    view = packed[0].subset(range(5))
    loader = sl.Loader(view, 5, fields=sl.causal_lm("mask.npy", flat=flat))
    batch = loader.peek()

    def summed_loss(**inputs):
        return model(**inputs, num_items_in_batch=1).loss.item()

    apart = [
        {name: torch.tensor([it]) for name, it in labelled(doc).items()} for doc in documents_in(view, batch)
    ]
    expected = sum(summed_loss(**doc) for doc in apart)
    assert summed_loss(**model_inputs(batch)) == pytest.approx(expected, rel=1e-5)
    assert summed_loss(input_ids=batch["input_ids"], labels=batch["labels"]) != pytest.approx(
        expected, rel=1e-3
    )

    trainer = Trainer(
        model, transformers.TrainingArguments(tmp_path, use_cpu=True, prediction_loss_only=True)
    )
    mean = expected / (batch["labels"] != IGNORED).sum().item()
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(mean, rel=1e-5)
    # As for generation, and after a state was loaded.
    model.config.use_cache = True
    halves = sl.Loader(view, 3, fields=sl.causal_lm("mask.npy", flat=flat))
    whole = trainer.evaluate(halves)["eval_loss"]
    halves.set_epoch(0)
    halves.seek(1)
    assert trainer.evaluate(halves)["eval_loss"] == whole
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(mean, rel=1e-5)
    with pytest.raises(TypeError, match="each of its sources"):
        trainer.evaluate(sl.Loader(sl.Blend({"a": view}), 1, fields=sl.causal_lm()))


def tokenizer_of(path, texts, size):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, size, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save(str(path))
    return path


def test_sources_from_different_tokenizers_are_refused(tmp_path):
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"text": "a rose is a rose is a rose"}))
    for name, size in {"a": 258, "b": 258, "c": 260}.items():
        file = tokenizer_of(tmp_path / f"{name}.json", ["a rose is a rose"], size)
        tool("pack", text, tmp_path / name, "--tokenizer", file)
    blend = lambda names: sl.Blend({name: sl.Packed(tmp_path / name, 8) for name in names})
    assert len(blend("ab")) > 0
    with pytest.raises(ValueError, match=r'"a" and "c" come from different tokenizers, a\.json .* c\.json'):
        blend("abc")
    with pytest.raises(ValueError, match="different tokenizers"):
        sl.Windows([tmp_path / "a", tmp_path / "c"], 8)


def test_the_fine_tuning_example_learns_the_answers_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("fine_tune")
    rng = np.random.default_rng(0)
    questions = [" ".join(rng.choice(list("abcdefghijklmnop"), 6)) for _ in range(500)]
    turns = lambda question: [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "so it is"},
    ]
    (chats := tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": turns(it)}) + "\n" for it in questions)
    )
    file = tokenizer_of(tmp_path / "tokenizer.json", ["user: assistant: so it is"] * 2, 300)
    # The questions are random, so any loss on them would be far higher.
    assert example.fine_tune(tmp_path, chats, file, epochs=3)["eval_loss"] < 0.3
    batch = sl.Loader(sl.Packed(tmp_path / "chats", 40), 1, fields=sl.causal_lm("mask.npy")).peek()
    answers = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file)).decode(
        batch["labels"][batch["labels"] >= 0]
    )
    assert set(answers.splitlines()) == {" so it is"}
