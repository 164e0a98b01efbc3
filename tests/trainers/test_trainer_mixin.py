"""Other subclasses of transformers' Trainer give the same losses with a Loader as with their own datasets."""

import datasets
import numpy as np
import pytest
import transformers
import trl
from trl.trainer.dpo_trainer import DataCollatorForPreference

import shardline as sl
import shardline.transformers
import shardline.trl
from helpers import write_samples
from tiny_models import SIZES
from vision_models import tokenizer

PLAIN = {
    "use_cpu": True,
    "bf16": False,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 3,
    "per_device_eval_batch_size": 3,
    "train_sampling_strategy": "sequential",
    "learning_rate": 0.01,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": [],
}


def ids(seed, count):
    return np.random.default_rng(seed).integers(40, 300, count).tolist()


def loader(folder, rows, collate):
    data = write_samples(folder, [{"json": it} for it in rows])
    return sl.Loader(
        data, 3, fields={name: sl.Json("json", path=name) for name in rows[0]}, collate_fn=collate
    )


def losses(trainer):
    return trainer.train().training_loss, trainer.evaluate()["eval_loss"]


@pytest.fixture
def llama(tmp_path):
    transformers.set_seed(0)
    config = transformers.LlamaConfig(**{**SIZES, "vocab_size": len(tokenizer())})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_preferences(tmp_path, llama):
    rows = [
        {"prompt_ids": ids(n, 3), "chosen_ids": ids(n + 10, 2 + n), "rejected_ids": ids(n + 20, 4)}
        for n in range(6)
    ]
    ours = loader(tmp_path / "s", rows, DataCollatorForPreference(0))

    class Prepared(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *arguments):
            return dataset

    found, expected = (
        losses(kind(llama, args=trl.DPOConfig(tmp_path, **PLAIN), train_dataset=data, eval_dataset=data))
        for kind, data in [(shardline.trl.DPOTrainer, ours), (Prepared, datasets.Dataset.from_list(rows))]
    )
    assert found == pytest.approx(expected, rel=1e-4) and found[1] < 0.69
    with pytest.raises(ValueError, match="DataCollatorForPreference"):
        shardline.trl.DPOTrainer(
            llama, args=trl.DPOConfig(tmp_path, **PLAIN), train_dataset=ours.replace(collate_fn=None)
        )


@pytest.mark.parametrize("setting", ["packing", "assistant_only_loss"])
def test_settings_of_trl_that_would_do_nothing_are_refused(tmp_path, llama, setting):
    rows = sl.Packed(write_samples(tmp_path / "s", [{"tokens.npy": np.array(ids(0, 9))}]), 16)

    class Theirs(trl.SFTTrainer):
        def __init__(self, model, **options):
            super().__init__(model, **options)

    class Mine(shardline.transformers.TrainerMixin, Theirs):
        pass

    with pytest.raises(ValueError, match=f"{setting}=True would do nothing"):
        config = trl.SFTConfig(tmp_path, **PLAIN, **{setting: True})
        Mine(llama, args=config, train_dataset=sl.Loader(rows, 1, fields=sl.causal_lm()))


def test_sequence_to_sequence(tmp_path):
    rows = [{"input_ids": ids(n, 3 + n), "labels": ids(n + 10, 4)} for n in range(7)]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    ours = loader(
        tmp_path / "s", rows, lambda samples: collator([{it: row[it] for it in rows[0]} for row in samples])
    )
    sizes = {"vocab_size": 300, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    results = []
    for kind, data, options in [
        (shardline.transformers.Seq2SeqTrainer, ours, {}),
        (transformers.Seq2SeqTrainer, rows, {"data_collator": collator}),
    ]:
        transformers.set_seed(0)
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        )
        arguments = transformers.Seq2SeqTrainingArguments(
            tmp_path, predict_with_generate=True, generation_max_length=5, **PLAIN
        )
        trainer = kind(model, arguments, train_dataset=data, **options)
        results.append((trainer.train().training_loss, trainer.predict(data).predictions.tolist()))
    assert results[0] == (pytest.approx(results[1][0], rel=1e-4), results[1][1]) and len(results[0][1]) == 7
