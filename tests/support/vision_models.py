"""Tiny vision-language models with transformers' own processors, and chats with images for them."""

import functools
import importlib.util
import io
import random
from pathlib import Path

import PIL.Image
import pyarrow
import pyarrow.parquet
import tokenizers
import torch
import transformers

import corpus
from helpers import encoded, picture, tool
from tiny_models import CLIP, ROPE, SIZES, VISION

# TRL ships the templates of real models, and a copy of each in which it has marked what is learnt.
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "gemma3"]
_SPECIAL = """<pad> <s> </s> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|>
    <|video_pad|> <image> <start_of_turn> <end_of_turn> <start_of_image> <end_of_image> <image_soft_token>
    <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|> <|user|> <|assistant|>
    <|system|> <|end|> <|im_sep|> [INST] [/INST] <|start|> <|message|> <|channel|> <|return|> <|call|>
    <|endoftext|> <\uff5cUser\uff5c> <\uff5cAssistant\uff5c> <\uff5cend▁of▁sentence\uff5c>"""
SPECIAL = _SPECIAL.split()


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@functools.cache
def _trained():
    """It joins newlines, as Gemma's does, and begins each text with a start token, as Llama's does."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=SPECIAL,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = [f" {word}" for text in corpus.texts(50) for word in text.split()]
    inner.train_from_iterator([*words, *["\n\n\n"] * 9999], trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return inner.to_str()


def tokenizer(**more):
    inner = tokenizers.Tokenizer.from_str(_trained())
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names, **more)


def _qwen(family, text):
    patch = 16 if family == "qwen3_vl" else 14
    tower = (
        {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2} if family == "qwen2_vl" else VISION
    )
    if family == "qwen3_vl":
        text, tower = {**text, "head_dim": 16}, {**tower, "deepstack_visual_indexes": [0]}
    names = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    ids = {f"{name}_token_id": SPECIAL.index(f"<|{token}|>") for name, token in names.items()}
    size = {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": 16 * (2 * patch) ** 2}
    kind = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[family]
    processor = getattr(transformers, f"{kind}Processor")(
        transformers.Qwen2VLImageProcessor(size=size, patch_size=patch),
        tokenizer(),
        getattr(transformers, f"{'Qwen3VL' if family == 'qwen3_vl' else 'Qwen2VL'}VideoProcessor")(),
        chat_template=template(family.replace("qwen2_vl", "qwen2_5_vl")),
    )
    return {
        "text_config": {**text, **ROPE},
        "vision_config": {**tower, "patch_size": patch},
        **ids,
    }, processor


def _llava(text):
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer(),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("llava_next_training"),
    )
    tower = {**CLIP, "patch_size": 8}
    more = {"image_token_index": SPECIAL.index("<image>"), "vision_feature_layer": -1}
    return {"text_config": {**text, "model_type": "llama"}, "vision_config": tower, **more}, processor


def _gemma(text):
    names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        tokenizer(extra_special_tokens={f"{name}_token": token for name, token in names.items()}),
        chat_template=template("gemma3"),
        image_seq_length=4,
    )
    ids = {f"{name}_token_index": SPECIAL.index(token) for name, token in names.items()}
    text = {
        **text,
        "head_dim": 16,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    tower = {**CLIP, "patch_size": 8, "vision_use_head": False}
    return {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 4, **ids}, processor


def saved(family, folder):
    """Saves a model and its processor, and returns both."""
    text = {**SIZES, "vocab_size": len(tokenizer())}
    options, processor = {"llava": _llava, "gemma3": _gemma}.get(family, functools.partial(_qwen, family))(
        text
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )
    for weight in model.parameters():
        # Gemma's projector begins at zero, which would hide the images.
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def _size(rng, vision):
    if vision is None:
        return rng.randint(20, 200), rng.randint(20, 200)
    if vision.size:
        return 32 + (rng.randint(0, 20) if vision.shorter_side else 0), 32
    return tuple(vision.patch_size * vision.merge_size * rng.randint(2, 4) for _ in "xy")


def chats(count, image_counts=(0, 1, 1, 2), unresized_by=None):
    """Returns chats in OpenAI's form with PNGs, which a model need not resize if its configuration is given."""
    rng, words, rows = random.Random(0), " ".join(corpus.texts(20)).split(), []

    def text():
        return [{"type": "text", "text": " ".join(rng.choices(words, k=rng.randint(1, 3)))}]

    for number in range(count):
        sizes = [_size(rng, unresized_by) for _ in range(rng.choice(image_counts))]
        messages = [
            {"role": "user", "content": [{"type": "image"}] * len(sizes) + text()},
            {"role": "assistant", "content": [{"type": "text", "text": f"number {number}"}]},
        ]
        if number % 3 == 0:
            messages += [{"role": "user", "content": text()}, {"role": "assistant", "content": text()}]
        rows.append({"messages": messages, "images": [encoded(picture(*it, number)) for it in sizes]})
    return rows


def write_parquet(rows, path):
    """Writes chats in the form in which `datasets` stores them."""
    stored = [{**it, "images": [{"bytes": image, "path": None} for image in it["images"]]} for it in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), path)


def pack(rows, model, destination, *flags):
    write_parquet(rows, source := f"{destination}.parquet")
    tool(
        "pack", source, destination, "--tokenizer", model, "--chat-column", "messages", "--no-shuffle", *flags
    )
    return destination


def processed(processor, row):
    """Returns the inputs that transformers makes of one chat, with labels where TRL's template marks them."""
    images = iter(row["images"])

    def with_image(part):
        return (
            {**part, "image": PIL.Image.open(io.BytesIO(next(images)))} if part["type"] == "image" else part
        )

    messages = [{**it, "content": [*map(with_image, it["content"])]} for it in row["messages"]]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template(messages, **options))
    name = next(
        it
        for it in ("qwen2_5_vl", "qwen3_vl", "llava_next", "gemma3")
        if processor.chat_template in (template(it), template(f"{it}_training"))
    )
    marked = processor.apply_chat_template(
        messages, chat_template=template(f"{name}_training"), return_assistant_tokens_mask=True, **options
    )
    assert marked["input_ids"].equal(inputs["input_ids"])
    return {**inputs, "labels": inputs["input_ids"].masked_fill(marked["assistant_masks"] == 0, -100)}
