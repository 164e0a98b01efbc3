"""The ids that `pack --tokenizer` stores, against transformers' `AutoTokenizer`."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

import corpus
from corpus import END
from helpers import contents, tool, write_files

TEXTS = ["the shard  12 reads", " a <think> Token</think>naïve 数据", "A\n\n  b 2024  ", "x <tool> y"]
ADDED = {
    "content": "<think>",
    "special": False,
    "normalized": False,
    "lstrip": True,
    "rstrip": False,
    "single_word": False,
}


def model_folder(tmp_path, tokenizer, files):
    corpus.saved(tokenizer, tmp_path / "model/tokenizer.json")
    return write_files(tmp_path / "model", {name: json.dumps(it) for name, it in files.items()})


def packed(tmp_path, texts, *flags, status=0):
    write_files(tmp_path, {"texts.jsonl": "".join(json.dumps({"text": it}) + "\n" for it in texts)})
    flags = "--tokenizer", tmp_path / "model", "--no-shuffle", "--overwrite", *flags
    done = tool("pack", tmp_path / "texts.jsonl", tmp_path / "s", *flags, status=status)
    return done.stderr if status else corpus.documents(tmp_path / "s")


def with_digits():
    tokenizer = corpus.train_tokenizer()
    tokenizer.add_tokens(["</think>"])
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def like_llama():
    """As Llama 2's file, which puts a space before every stretch of text by a normalizer."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=90, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([*corpus.texts(50), *TEXTS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def like_bert():
    tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=False)
    tokenizer.train_from_iterator([*corpus.texts(50), *TEXTS], 200, 1, show_progress=False)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def config(kind, **more):
    return {"tokenizer_config.json": {"tokenizer_class": kind, "eos_token": END, **more}}


LLAMA = {"eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>", "added_tokens_decoder": {"90": ADDED}}
SETTINGS = {
    "added tokens": (with_digits, config("PreTrainedTokenizerFast", added_tokens_decoder={"301": ADDED})),
    "named tokens": (with_digits, config("PreTrainedTokenizerFast", pad_token="<pad>", eos_token="<end>")),
    "old files": (
        with_digits,
        {
            **config("GPT2Tokenizer"),
            "added_tokens.json": {"<tool>": 301},
            "special_tokens_map.json": {"eos_token": "<end>"},
        },
    ),
    "prefix space": (with_digits, config("GPT2TokenizerFast", add_prefix_space=True)),
    "prefix space with no class to use it": (
        with_digits,
        config("PreTrainedTokenizerFast", add_prefix_space=True),
    ),
    "a class that builds its steps": (
        with_digits,
        {**config("GPT2Tokenizer"), "config.json": {"model_type": "llama"}},
    ),
    "a class that is overruled": (
        with_digits,
        {**config("GPT2Tokenizer"), "config.json": {"model_type": "olmo2"}},
    ),
    "llama": (like_llama, config("LlamaTokenizer", **LLAMA)),
    "llama, legacy": (like_llama, config("LlamaTokenizer", **LLAMA, legacy=True)),
    "llama, no prefix space": (like_llama, config("LlamaTokenizerFast", **LLAMA, add_prefix_space=False)),
    "bert": (like_bert, config("BertTokenizer", eos_token="[SEP]", do_lower_case=True)),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_ids_equal_those_of_auto_tokenizer(case, tmp_path):
    make, files = SETTINGS[case]
    reference = transformers.AutoTokenizer.from_pretrained(model_folder(tmp_path, make(), files))
    end = reference.eos_token_id
    expected = [ids + [end] * (ids[-1] != end) for ids in reference(TEXTS)["input_ids"]]
    assert packed(tmp_path, TEXTS) == expected


@pytest.fixture
def chat_model(tmp_path):
    tokenizer = corpus.train_tokenizer(special=(END, "<s>", "<|user|>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    folder = model_folder(tmp_path, tokenizer, config("PreTrainedTokenizerFast", bos_token="<s>"))
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_a_text_gets_one_start_token_and_one_end_token(chat_model, tmp_path):
    texts = ["a shard", "<s>a shard", f"a shard{END}", f"\n<s>a shard{END}\n", f"<s>{END}"]
    assert packed(tmp_path, texts) == [[*chat_model("a shard")["input_ids"], 0]] * 4


def test_a_special_token_inside_web_text_stays_text(chat_model, tmp_path):
    pages = [f"GPT ends a text with {END}, they say", "the role <|user|> begins a turn"]
    expected = [[*ids, 0] for ids in chat_model(pages, split_special_tokens=True)["input_ids"]]
    assert packed(tmp_path, [*pages, f"<s>{pages[0]}{END}", *["plain"] * 20])[:3] == [*expected, expected[0]]
    assert not {0, 1, 2} & {it for ids in expected for it in ids[1:-1]}


def test_a_templated_corpus_needs_a_choice(chat_model, tmp_path):
    chats = [f"<s><|user|>name a shard{END}a shard{END}"] * 3
    assert "--special-tokens parse" in packed(tmp_path, chats, status=2)
    assert (
        packed(tmp_path, chats, "--special-tokens", "parse")
        == chat_model(chats, add_special_tokens=False)["input_ids"]
    )
    assert [it.count(2) for it in packed(tmp_path, chats, "--special-tokens", "text")] == [0] * 3


def test_half_an_emoji_is_replaced_wherever_json_is_read(chat_model, tmp_path):
    texts = ["cut \ud83d", "\ude42 cut", "whole 🙂 and \\ud83d"]
    mended = ["cut \ufffd", "\ufffd cut", texts[2]]
    assert packed(tmp_path, texts) == [[*ids, 0] for ids in chat_model(mended)["input_ids"]]
    tool("pack", tmp_path / "texts.jsonl", tmp_path / "rows", "--no-shuffle")
    assert [it["txt"].decode() for it in contents(tmp_path / "rows").values()] == mended
    write_files(tmp_path, {"files/a.jpg": "", "table.jsonl": json.dumps({"file": "a.jpg", "text": texts[0]})})
    tool("pack", tmp_path / "files", tmp_path / "joined", "--labels", tmp_path / "table.jsonl")
    assert contents(tmp_path / "joined")["a"]["txt"].decode() == mended[0]


def test_flat_tokens_are_cut_at_the_end_token_of_the_tokenizer(chat_model, tmp_path):
    np.array([5, 6, 0, 7, 0, 8, 9, 0], np.uint16).tofile(tmp_path / "flat.bin")
    flags = "--tokenizer", tmp_path / "model", "--dtype", "uint16", "--no-shuffle", "--overwrite"
    tool("pack", tmp_path / "flat.bin", tmp_path / "s", *flags)
    assert corpus.documents(tmp_path / "s") == [[5, 6, 0], [7, 0], [8, 9, 0]]
    assert (
        "--end-token none"
        in tool("pack", tmp_path / "flat.bin", tmp_path / "s", *flags, "--end-token", "99", status=2).stderr
    )
    np.arange(5, 200, dtype=np.uint32).tofile(tmp_path / "flat.bin")
    assert (
        "--dtype a wider type" in tool("pack", tmp_path / "flat.bin", tmp_path / "s", *flags, status=2).stderr
    )


def test_a_special_token_stays_text_although_a_unigram_model_has_it_as_a_piece(tmp_path):
    special = ["<pad>", "</s>", "<unk>"]
    letters = "abdps</>"
    model = tokenizers.models.Unigram([(it, 0.0) for it in special] + [(it, -5.0) for it in letters], 2)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(special)
    model_folder(tmp_path, tokenizer, {})
    text = "a</s>b<pad>a"
    assert packed(tmp_path, [text]) == [[3 + letters.index(it) for it in text] + [1]]
