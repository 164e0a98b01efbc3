"""`pack --chat-column` gives the ids of `apply_chat_template`, and learns the assistant's tokens."""

import base64
import io
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import shardline as sl
import vision_models
from helpers import encoded, picture, tool
from vision_models import template, tokenizer

PLAIN = [
    [("user", "Hi"), ("assistant", "Hello there")],
    [
        ("system", "Be brief."),
        ("user", "2 + 2?"),
        ("assistant", "4"),
        ("user", "Größer? 大"),
        ("assistant", "5 é"),
    ],
    [
        ("user", "a\n\nb"),
        ("assistant", "c\n<b>&"),
        ("user", "d"),
        ("assistant", "e"),
        ("user", "f"),
        ("assistant", "g"),
    ],
]
PLAIN = [[{"role": role, "content": text} for role, text in chat] for chat in PLAIN]
FUNCTION = {
    "name": "weather",
    "description": "Wetter für <heute>",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Köln", "days": [1, 2.5, 1e-7], "all": True}}
WITH_TOOLS = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "dry"},
    {"role": "assistant", "content": "No."},
]
ONE, TWO = encoded(picture(60, 40), "JPEG"), encoded(picture(30, 50))


def saved(folder, name):
    (own := tokenizer(chat_template=template(name))).save_pretrained(folder)
    return own


def pack(folder, rows, *flags, column="messages", model=None, file="chats.jsonl", **options):
    if file.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / file)
    else:
        lines = [json.dumps(rows, indent=1)] if file.lower().endswith(".json") else map(json.dumps, rows)
        (folder / file).write_text("\n".join(lines))
    flags = ["--tokenizer", model or folder, "--chat-column", column, "--no-shuffle", "--overwrite", *flags]
    return tool("pack", folder / file, folder / "out", "--separate", *flags, **options)


def stored(folder):
    """Returns the ids, the mask and the images of each chat."""
    return [
        (
            *(np.load(io.BytesIO(it[name])).tolist() for name in ("tokens.npy", "mask.npy")),
            {name: data for name, data in it.items() if name[0].isdigit()},
        )
        for it in sl.Dataset(folder / "out")
    ]


def learnt(folder):
    return [tokenizer().decode(np.compress(mask, ids).tolist()) for ids, mask, _ in stored(folder)]


def expected(own, messages, **options):
    found = own.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True, **options)
    return found["input_ids"], found["assistant_masks"], {}


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3_instruct_2507",
        "qwen3_coder",
        "llama3",
        "llama3_1",
        "llama3_2",
        "gemma3",
        "phi4",
        "smollm2",
        "deepseekv3",
        "mistral",
    ],
)
@pytest.mark.parametrize("is_marked", [False, True])
def test_ids_and_masks_are_those_of_transformers(tmp_path, name, is_marked):
    own = saved(tmp_path, f"{name}_training" if is_marked else name)
    rows = [{"messages": it} for it in PLAIN]
    if name.startswith(("qwen", "llama3_")):
        rows.append({"messages": WITH_TOOLS, "tools": TOOLS})
    pack(tmp_path, rows)
    for row, found in zip(rows, stored(tmp_path), strict=True):
        assert found[0] == own.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=False)
        marked = expected(
            own, row["messages"], tools=row.get("tools"), chat_template=template(f"{name}_training")
        )
        assert found == marked


def test_answers_are_found_when_a_template_writes_the_last_one_differently(tmp_path):
    own = saved(tmp_path, "qwen3")
    chat = [{**it, "reasoning_content": "Hm."} if it["role"] == "assistant" else it for it in PLAIN[1]]
    shown = pack(tmp_path, [{"messages": chat}]).stdout
    assert stored(tmp_path)[0][0] == own.apply_chat_template(chat, return_dict=False)
    assert learnt(tmp_path) == ["4<|im_end|>\n<think>\nHm.\n</think>\n\n5 é<|im_end|>\n"]
    assert "⟦4<|im_end|>" in shown and "Be brief." in shown


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_an_answer_of_weight_zero_is_not_learnt(tmp_path, name):
    saved(tmp_path, name)
    pack(tmp_path, [{"messages": [{**it, "weight": int(it["content"] != "4")} for it in PLAIN[1]]}])
    assert learnt(tmp_path) == ["5 é<|im_end|>\n"]


@pytest.mark.parametrize("file", ["a.jsonl", "a.json", "A.JSON", "a.parquet"])
def test_every_form_of_a_chat_gives_the_same_tokens(tmp_path, file):
    wanted = [expected(saved(tmp_path, "qwen2_5_training"), WITH_TOOLS, tools=TOOLS)]
    as_text = {**CALL, "arguments": json.dumps(CALL["arguments"])}
    called = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": as_text}]}
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "dry"), ("gpt", "No.")]
    for chat, tools in [
        ([WITH_TOOLS[0], called, *WITH_TOOLS[2:]], TOOLS),
        ([WITH_TOOLS[0], {"role": "assistant", "function_call": as_text}, *WITH_TOOLS[2:]], TOOLS),
        (json.dumps(WITH_TOOLS), json.dumps(TOOLS)),
        ([{"from": who, "value": text} for who, text in turns], json.dumps([FUNCTION])),
    ]:
        pack(tmp_path, [{"chat": chat, "tools": tools}] * 2, column="chat", file=file)
        assert stored(tmp_path) == wanted * 2


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    vision_models.saved("qwen2_5_vl", folder := tmp_path_factory.mktemp("qwen"))
    return folder


def about(*parts):
    return [
        {"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Hello there"}]},
    ]


def test_images_come_from_columns_paths_and_urls(tmp_path, qwen):
    (tmp_path / "pics").mkdir()
    (tmp_path / "pics/1.jpg").write_bytes(ONE)
    (tmp_path / "pics/misnamed.jpg").write_bytes(TWO)
    image, paths = {"type": "image"}, ["pics/1.jpg", "pics/misnamed.jpg"]
    pack(tmp_path, [{"messages": about(image, image), "images": [ONE, TWO]}], model=qwen, file="a.parquet")
    [first] = stored(tmp_path)
    assert first[2] == {"0.jpg": ONE, "1.png": TWO}
    assert first[0].count(vision_models.SPECIAL.index("<|image_pad|>")) == 2
    url = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(TWO).decode()}"},
    }
    tagged = [{"from": "human", "value": "<image>\n<image>\nWhat?"}, {"from": "gpt", "value": "Hello there"}]
    for row, flags in [
        ({"messages": about(image, image), "images": paths}, []),
        ({"messages": about({**image, "image": str(tmp_path / paths[0])}, url)}, []),
        (
            {"messages": tagged, "of": ["1.jpg", "misnamed.jpg"]},
            ["--image-column", "of", "--image-root", tmp_path / "pics"],
        ),
    ]:
        pack(tmp_path, [row], *flags, model=qwen)
        assert stored(tmp_path) == [first]
    by_path = [{"bytes": None, "path": paths[0]}, {"bytes": TWO, "path": "elsewhere.png"}]
    pack(tmp_path, [{"messages": about(image, image), "images": by_path}], model=qwen, file="a.parquet")
    assert stored(tmp_path) == [first]


def test_a_message_that_the_template_leaves_out_is_a_bad_record(tmp_path):
    saved(tmp_path, "qwen2_5")
    refused = pack(
        tmp_path, [{"messages": [{"role": "developer", "content": "Be brief."}, *PLAIN[0]]}], status=None
    )
    assert "leaves out the text of message 1, whose role is developer" in refused.stderr


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": about(), "image": "1.jpg"}, "1 image, but its messages have 0 placeholders"),
        ({"messages": about({"type": "image"})}, "0 images, but its messages have 1 placeholder"),
        (
            {"messages": about({"type": "text", "text": "<|image_pad|>"})},
            "the template has given it 1 placeholder",
        ),
        ({"messages": about({"type": "image"}), "image": "2.jpg"}, "2.jpg does not exist; .*--image-root"),
        ({"messages": about({"type": "image"}), "image": "chats.jsonl"}, "image 1 is damaged"),
        ({"messages": about({"type": "image", "url": "https://example.invalid/a.jpg"})}, "download it"),
        ({"messages": about({"type": "video", "video": "a.mp4"})}, "neither text nor an image"),
        ({"messages": WITH_TOOLS, "system": "Use weather."}, "leaves out the tool calls of message 3"),
        ({"messages": [PLAIN[0][0], {"role": "assistant", "text": "Hi"}]}, "has no content"),
        ({"messages": about({"type": "text", "text": "<image>"})}, "0 images, but its messages have 1"),
        ({"messages": PLAIN[0][:1]}, "nothing to learn"),
        ({"messages": [{"role": "narrator", "content": "a"}, *PLAIN[0]]}, 'the role "narrator"'),
        ({"messages": [3]}, "is not a message"),
        ({"messages": "Hi"}, "not a list of messages"),
    ],
)
def test_a_bad_chat_is_a_bad_record(tmp_path, qwen, row, message):
    (tmp_path / "1.jpg").write_bytes(ONE)
    rows = [{"messages": PLAIN[0]}, row]
    assert (refused := pack(tmp_path, rows, model=qwen, status=None)).returncode
    assert re.search(f"line 2.*{message}", refused.stderr), refused.stderr
    pack(tmp_path, rows, "--skip-bad", model=qwen)
    assert len(stored(tmp_path)) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
            "no special token after an answer",
        ),
        ("{{ messages | length }}{% for m in messages %}{{ m.content }}</s>{% endfor %}", "cannot be found"),
        ("{% for m in messages %}", "cannot be read"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "fails on a plain chat",
        ),
    ],
)
def test_a_template_whose_answers_cannot_be_found_is_refused(tmp_path, source, message):
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.jinja").write_text(source)
    refused = pack(tmp_path, [{"messages": PLAIN[1]}], "--chat-template", tmp_path / "own.jinja", status=None)
    assert refused.returncode and message in refused.stderr, refused.stderr


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (', {"messages": [', "item 2 is not valid JSON"),
        ("", "not one JSON list after item 1"),
        ("] [", "not one JSON list"),
    ],
)
def test_a_damaged_list_is_refused(tmp_path, end, message):
    saved(tmp_path, "qwen2_5")
    (source := tmp_path / "a.json").write_text("[" + json.dumps({"messages": PLAIN[0]}) + end)
    flags = "--tokenizer", tmp_path, "--chat-column", "messages", "--skip-bad"
    assert message in tool("pack", source, tmp_path / "out", *flags, status=1).stderr


def test_what_a_model_lacks_is_named(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    assert "has no chat template" in pack(tmp_path, [{"messages": PLAIN[0]}], status=None).stderr
    saved(tmp_path, "qwen2_5")
    rows = [{"messages": PLAIN[0], "image": "1.jpg"}]
    assert "name no image token" in pack(tmp_path, rows, status=None).stderr
    pack(tmp_path, rows, "--image-column", "none")
    assert learnt(tmp_path) == ["Hello there<|im_end|>\n"]
