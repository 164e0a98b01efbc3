"""Fine-tunes a tiny transformers model on packed chats, with the loss on the assistant's turns alone.

    python examples/fine_tune.py WORK chats.jsonl tokenizer.json

Each line of chats.jsonl is {"messages": [{"role": "user", "content": "..."}, ...]}. The model has random
weights, so that nothing is downloaded. A second run goes on from the first one's latest checkpoint.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import transformers
from transformers.trainer_utils import get_last_checkpoint

import shardline as sl
from shardline.transformers import Trainer

CONTEXT, BATCH, HELD_OUT_EVERY = 128, 8, 10
# What is inside `generation` is trained on. Many models' own templates lack that block. They give a mask of
# all zeros, which the loader refuses, so add the block to a copy of such a template.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:"
    "{% if message.role == 'assistant' %}{% generation %} {{ message.content + '\n' }}{% endgeneration %}"
    "{% else %} {{ message.content + '\n' }}{% endif %}{% endfor %}"
)


def prepare(chats: Path, tokenizer_file: Path, shards: Path) -> None:
    """The chats keep their order, and the loader shuffles the rows."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer_file), chat_template=TEMPLATE
    )
    with sl.Writer(shards, tokenizer=tokenizer_file) as writer, chats.open("rb") as lines:
        for number, line in enumerate(lines):
            chat = tokenizer.apply_chat_template(
                json.loads(line)["messages"], return_dict=True, return_assistant_tokens_mask=True
            )
            tokens, mask = np.array(chat["input_ids"], np.uint32), np.array(chat["assistant_masks"], np.uint8)
            writer.write({"__key__": number, "tokens.npy": tokens, "mask.npy": mask})


def make_model(tokenizer_file: Path) -> transformers.PreTrainedModel:
    vocabulary = len(transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file)))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))


def fine_tune(work: Path, chats: Path, tokenizer_file: Path, epochs: int) -> dict[str, float]:
    if not (work / "chats/shardline.json").exists():
        prepare(chats, tokenizer_file, work / "chats")
    data = sl.Dataset(work / "chats")
    is_held_out = np.arange(len(data)) % HELD_OUT_EVERY == 0

    def loader(which: np.ndarray, shuffle: bool) -> sl.Loader:
        # The rest of a split chat would be an answer without its question.
        rows = sl.Packed(data.subset(which), CONTEXT, too_long="truncate")
        return sl.Loader(rows, BATCH, fields=sl.causal_lm(), shuffle=shuffle)

    arguments = transformers.TrainingArguments(
        work / "run", num_train_epochs=epochs, learning_rate=0.01, save_strategy="epoch", disable_tqdm=True
    )
    training, held_out = loader(~is_held_out, shuffle=True), loader(is_held_out, shuffle=False)
    trainer = Trainer(make_model(tokenizer_file), arguments, train_dataset=training, eval_dataset=held_out)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
    print(training.stats())
    return trainer.evaluate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("chats", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    fine_tune(options.work, options.chats, options.tokenizer, options.epochs)


if __name__ == "__main__":
    main()
