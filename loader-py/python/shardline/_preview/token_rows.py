"""Finds the documents in rows of tokens, with their text, their learnt tokens and their images."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._fields.tokens import IGNORED
from .._fields.vision import GRIDS
from .._vision import VisionConfig
from .cards import Tile, as_array


@dataclass
class Document:
    title: str
    runs: list[tuple[str, bool]]
    """Each stretch of its text, and whether that is learnt."""
    tiles: list[Tile]


def _pictures(batch: Mapping[str, Any], vision: VisionConfig) -> Iterator[tuple[Tile, int]]:
    """Puts each image together from its patches, and gives its number of tokens too."""
    patch, merge, start = vision.patch_size, vision.merge_size, 0
    for number in range(len(batch["pixel_values" if vision.size else GRIDS])):
        if vision.size:
            pixels, tokens = (
                np.moveaxis(as_array(batch["pixel_values"][number]), 0, -1),
                vision.tokens_per_image or 0,
            )
        else:
            _, rows, columns = batch[GRIDS][number].tolist()
            patches = as_array(batch["pixel_values"][start : (start := start + rows * columns)])
            blocks = patches.reshape(rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)[
                ..., 0, :, :
            ]
            pixels = blocks.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)
            tokens = rows * columns // merge**2
        yield Tile(np.rint((pixels * vision.std + vision.mean).clip(0, 1) * 255).astype(np.uint8)), tokens


def _text(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None:
        return "".join(f"{it} " for it in ids)
    return str(tokenizer.decode(ids, skip_special_tokens=False))


def documents(batch: Any, rows: int, vision: VisionConfig | None, tokenizer: Any) -> Iterator[Document]:
    """Yields the documents of the batch's first rows. Without positions, each row is one document."""
    if not isinstance(batch, Mapping) or not (
        name := next((it for it in ("input_ids", "tokens") if it in batch), None)
    ):
        raise ValueError("the batch has no input_ids to show; give the Loader fields=sl.causal_lm()")
    ids = as_array(batch[name])
    is_learnt = as_array(batch["labels"]) != IGNORED if "labels" in batch else np.zeros(ids.shape, bool)
    positions = as_array(batch.get("position_ids", np.indices(ids.shape)[1])).reshape(-1, *ids.shape)[0]
    is_first = positions == 0
    if "cu_seq_lens_q" in batch:
        is_first = np.isin(np.arange(ids.size), as_array(batch["cu_seq_lens_q"])).reshape(ids.shape)
    has_images = vision is not None and "pixel_values" in batch
    pictures = _pictures(batch, vision) if vision and has_images else iter(())
    image_token = vision.image_token_id if vision and has_images else None
    for row in range(min(rows, len(ids))):
        for start, end in itertools.pairwise([*np.flatnonzero(is_first[row]), ids.shape[1]]):
            own, flags = ids[row, start:end].tolist(), is_learnt[row, start:end].tolist()
            document = Document(f"row {row}, tokens {start} to {end}: {sum(flags)} learnt", [], [])
            if len(set(own)) == 1 and not any(flags) and own[0] != image_token:
                document.runs.append((f"[padding of {len(own)} tokens]", False))
                own = flags = []
            kinds = itertools.groupby(zip(own, flags, strict=True), lambda it: (it[0] == image_token, it[1]))
            for (is_image, flag), run in kinds:
                run_ids = [token for token, _ in run]
                if not is_image:
                    document.runs.append((_text(run_ids, tokenizer), flag))
                left = len(run_ids) * is_image
                while left > 0:
                    tile, tokens = next(pictures)
                    document.tiles.append(tile)
                    document.runs.append((f"[image of {tokens} tokens]", False))
                    left -= tokens
            yield document
