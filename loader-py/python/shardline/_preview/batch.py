"""Chooses how to draw a batch: as a page of documents, or as a sheet with one card for each row."""

from collections.abc import Mapping
from typing import Any

from .._fields import Field
from .._rows import Readable
from .._stages.stage import Delivery
from .._vision import vision_of
from .cards import Cards
from .drawing import Picture, page, sheet
from .token_rows import documents


def picture_of(
    delivery: Delivery, data: Readable, fields: Mapping[str, Field], rows: int, tokenizer: Any
) -> Picture:
    """Draws at most `rows` rows of a batch."""
    if data._data.token_row:
        return page(documents(delivery.batch, rows, vision_of(data._data), tokenizer))
    found, count = Cards(delivery.batch, fields, data.classes), len(delivery.pad)
    cards = [found.card(row, count) for row in range(min(rows, count))]
    if not any(card.tiles for card in cards):
        raise ValueError("the batch has no picture to draw; give the Loader a field such as sl.Image()")
    return sheet(cards)
