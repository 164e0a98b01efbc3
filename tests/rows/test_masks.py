"""Which tokens are learnt: masks, labels and padding, from `pack` to the batch."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import corpus
import shardline as sl
from helpers import load, tool, write_files, write_samples
from token_models import IGNORED

IDS = [5, 6, 7, 8, 2]


def chats(folder, mask, count=20):
    return write_samples(
        folder, [{"tokens.npy": np.array(IDS), "mask.npy": np.array(mask, np.uint8)}] * count
    )


def all_labels(data, **options):
    return load(data, len(data), fields=sl.causal_lm(**options)).peek()["labels"].tolist()


def first_labels(data, **options):
    return load(data, 1, fields=sl.causal_lm(**options)).peek()["labels"][0].tolist()


def test_a_stored_mask_is_used_unless_it_is_turned_off(tmp_path):
    rows = sl.Packed(chats(tmp_path / "s", [0, 0, 1, 1, 1]), 5)
    assert first_labels(rows) == [IGNORED, IGNORED, 7, 8, 2]
    assert first_labels(rows, mask=False) == [IGNORED, 6, 7, 8, 2]
    with pytest.raises(ValueError, match=r"no sample has an array other\.npy"):
        first_labels(rows, mask="other.npy")


def test_a_blend_masks_its_chats_and_learns_all_of_its_plain_text(tmp_path):
    plain = write_samples(tmp_path / "plain", [{"tokens.npy": np.array(IDS)}] * 20)
    blend = sl.Blend(
        {"chats": sl.Packed(chats(tmp_path / "s", [0, 0, 0, 1, 1]), 5), "plain": sl.Packed(plain, 5)}
    )
    batch = load(blend, 8, fields=sl.causal_lm(), shuffle=True).peek()
    assert set(zip(batch["__source__"].tolist(), (batch["labels"] >= 0).sum(1).tolist(), strict=True)) == {
        (0, 2),
        (1, 4),
    }


def test_a_mask_of_all_zeros_is_an_error_even_in_one_source_of_a_blend(tmp_path):
    empty, good = (
        sl.Packed(chats(tmp_path / "empty", [0] * 5), 10),
        sl.Packed(chats(tmp_path / "s", [1] * 5), 10),
    )
    for data in (empty, sl.Blend({"good": good, "empty": empty})):
        with pytest.raises(sl.DataError, match=r"mask\.npy is all zeros .*empty.* generation"):
            first_labels(data, mask="mask.npy")


@pytest.mark.parametrize("options", [{}, {"transform": dict, "num_workers": 1}])
def test_stats_count_labelled_tokens(tmp_path, options):
    rows = sl.Packed(chats(tmp_path / "s", [1, 0, 1, 1, 0], 21), 12)
    loader = load(rows, 3, fields=sl.causal_lm(), rank=1, world_size=2, **options)
    labelled = sum((batch["labels"] != IGNORED).sum() for batch in loader)
    assert loader.stats().labelled_tokens == labelled == 2 * loader.stats().tokens / 5


def test_chats_are_cut_apart_only_on_request(tmp_path):
    folder = chats(tmp_path / "s", [0, 0, 1, 1, 1])
    with pytest.raises(ValueError, match='too_long="truncate"'):
        first_labels(sl.Packed(folder, 4), mask="mask.npy")
    with pytest.raises(ValueError, match=r"use sl\.Packed"):
        first_labels(sl.Windows(folder, 4))
    assert [IGNORED, IGNORED, 7, 8] in all_labels(sl.Packed(folder, 4, too_long="split"))
    assert first_labels(sl.Windows(folder, 4), mask="mask.npy") == [IGNORED, IGNORED, 7, 8]
    assert [IGNORED, 6, 7, 8] in all_labels(sl.Packed(folder, 4), mask=False)
    state = load(sl.Packed(folder, 4), 1).state_dict()
    assert load(sl.Packed(folder, 4, too_long="split"), 1).state_dict() == state


def test_bundles_are_not_read_as_one_document(tmp_path):
    folder = write_samples(tmp_path / "s", [{"tokens.npy": np.array(IDS), "lengths.npy": np.array([2, 3])}])
    with pytest.raises(ValueError, match="several documents each"):
        load(folder, 1, fields={"ids": sl.Array("tokens.npy")})
    load(folder, 1, fields={"ids": sl.Array("tokens.npy"), "lengths": sl.Array("lengths.npy")}).peek()


def pack(tmp_path, rows, *flags, kind="jsonl", status=0):
    file = tmp_path / f"rows.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    else:
        write_files(tmp_path, {file.name: corpus.lines(rows)})
    flags = "--tokens-column", "input_ids", "--no-shuffle", "--overwrite", *flags
    return tool("pack", file, tmp_path / "s", *flags, status=status).stderr


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "columns",
    [
        {"labels": [IGNORED, IGNORED, IGNORED, 7, 8, 2, IGNORED]},
        {"label": [2, IGNORED, IGNORED, 7, 8, 2, 2]},
        {"mask": [0, 0, 0, 1, 1, 1, 0]},
        {"completion_mask": [0, 0, 1, 1, 1, 1, 0], "assistant_masks": [0, 0, 0, 1, 1, 1, 0]},
    ],
)
def test_pack_takes_labels_as_the_mask_and_removes_padding(tmp_path, kind, columns):
    row = {"input_ids": [2, *IDS, 2], "attention_mask": [0, 1, 1, 1, 1, 1, 0], "id": 7, **columns}
    pack(tmp_path, [row] * 2, kind=kind)
    assert corpus.documents(tmp_path / "s") == [IDS] * 2
    assert corpus.documents(tmp_path / "s", "mask.npy") == [[0, 0, 1, 1, 1]] * 2
    pack(tmp_path, [row], "--mask-column", "none", kind=kind)
    assert corpus.documents(tmp_path / "s") == [IDS] and "mask.npy" not in sl.Dataset(tmp_path / "s")[0]


def test_text_is_not_tokenised_again_at_the_cost_of_its_mask(tmp_path):
    row = {"text": "ask and answer", "input_ids": IDS, "labels": [IGNORED, *IDS[1:]]}
    source = write_files(tmp_path / "src", {"rows.jsonl": corpus.lines([row])})
    tokenizer = corpus.saved(corpus.train_tokenizer(), tmp_path / "tokenizer.json")
    command = "pack", source, tmp_path / "s", "--tokenizer", tokenizer
    assert "--tokens-column input_ids" in tool(*command, status=2).stderr
    tool(*command, "--text-column", "text")


def test_pack_refuses_labels_that_are_no_mask_and_ignores_a_class(tmp_path):
    for row, message in [
        ({"labels": [6, 7, 8, 2, IGNORED]}, "must not be shifted"),
        ({"labels": [9, 9]}, "--mask-column none"),
        ({"labels": [IGNORED] * 5}, "all zeros"),
        ({"assistant_masks": [0] * 5}, "generation"),
    ]:
        assert message in pack(tmp_path, [{"input_ids": IDS, **row}], status=1)
    late = [{"input_ids": IDS}] * 60 + [{"input_ids": IDS, "labels": [IGNORED, *IDS[1:]]}]
    assert "which the first rows lack" in pack(tmp_path, late, status=2)
    pack(tmp_path, [{"input_ids": IDS, "labels": 1}])
    assert "mask.npy" not in sl.Dataset(tmp_path / "s")[0]


def test_joining_rows_with_a_mask_and_rows_without_is_refused_with_its_cause(tmp_path):
    tokens = np.arange(1, 9, dtype="u2")
    text = sl.Packed(write_samples(tmp_path / "text", [{"tokens.npy": tokens}]), 4)
    chats = sl.Packed(
        write_samples(tmp_path / "chats", [{"tokens.npy": tokens[:4], "mask.npy": tokens[:4] > 2}]), 4
    )
    with pytest.raises(ValueError, match=r"item 0 of the Dataset has no mask\.npy.*use Blend"):
        load([text, chats], 3, fields=sl.causal_lm())
    assert load([text, chats], 3, fields=sl.causal_lm(mask=False)).peek()["labels"][2].tolist() == [
        -100,
        2,
        3,
        4,
    ]
