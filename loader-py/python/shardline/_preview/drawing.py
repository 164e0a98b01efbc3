"""Lays cards out on one sheet."""

import colorsys
import re
from collections.abc import Iterable

import numpy as np
import PIL.Image
import PIL.ImageDraw

from .cards import Card, Tile
from .token_rows import Document

_SHEET_WIDTH = 1400
_LEAST_SIDE, _MOST_SIDE = 96, 320
_TILE_GAP, _CARD_GAP = 3, 14
_LINE_HEIGHT = 14
_MOST_LETTERS = 200
_MOST_PAGE_HEIGHT = 16_000
_LEARNT_COLOUR = 170, 240, 170
_POINT_RADIUS = 3
_MASK_OPACITY = 0.55
# A step round the colour wheel that keeps neighbouring labels far apart.
_GOLDEN_TURN = 0.618034

Picture = PIL.Image.Image


def _colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * it) for it in colorsys.hsv_to_rgb(label * _GOLDEN_TURN % 1, 0.85, 1))


def _tinted(tile: Tile) -> Picture:
    """Label 0 is left clear, as it is the background of most masks."""
    pixels = tile.pixels
    if tile.mask is not None:
        labels, places = np.unique(tile.mask, return_inverse=True)
        colours = np.array([_colour(int(it)) for it in labels])[places.reshape(tile.mask.shape)]
        opacity = _MASK_OPACITY * (tile.mask != 0)[..., None]
        pixels = np.rint(pixels * (1 - opacity) + colours * opacity)
    return PIL.Image.fromarray(np.ascontiguousarray(pixels, np.uint8))


def _tile(tile: Tile) -> Picture:
    picture = _tinted(tile)
    longest = max(picture.size)
    zoom = min(max(longest, _LEAST_SIDE), _MOST_SIDE) / longest
    size = max(1, round(picture.width * zoom)), max(1, round(picture.height * zoom))
    picture = picture.resize(size, PIL.Image.Resampling.NEAREST if zoom >= 1 else PIL.Image.Resampling.BOX)
    pen = PIL.ImageDraw.Draw(picture)
    for corners, label, caption in tile.boxes:
        left, top, right, bottom = (zoom * it for it in corners)
        colour = _colour(label or 0)
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=2)
        if caption:
            pen.rectangle((left, top, left + pen.textlength(caption) + 3, top + _LINE_HEIGHT - 2), "white")
            pen.text((left + 2, top), caption, "black")
    for x, y in tile.points:
        middle = np.array([x, y]) * zoom
        pen.ellipse([*(middle - _POINT_RADIUS), *(middle + _POINT_RADIUS)], "white", "black")
    return picture


def _flow(pictures: list[Picture], gap: int) -> Picture:
    """Returns the pictures side by side, and starts a new line where the sheet ends."""
    places, x, y, bottom, right = [], 0, 0, 0, 0
    for picture in pictures:
        if x and x + picture.width > _SHEET_WIDTH:
            x, y = 0, bottom + gap
        places.append((x, y))
        right, bottom = max(right, x + picture.width), max(bottom, y + picture.height)
        x += picture.width + gap
    whole = PIL.Image.new("RGB", (right, bottom), "white")
    for picture, place in zip(pictures, places, strict=True):
        whole.paste(picture, place)
    return whole


def _card(card: Card) -> Picture:
    tiles = _flow(list(map(_tile, card.tiles)), _TILE_GAP)
    size = max(tiles.width, _LEAST_SIDE), tiles.height + _LINE_HEIGHT * len(card.captions) + _TILE_GAP
    picture = PIL.Image.new("RGB", size, "white")
    picture.paste(tiles)
    pen = PIL.ImageDraw.Draw(picture)
    for line, caption in enumerate(card.captions):
        pen.text(
            (0, tiles.height + _LINE_HEIGHT * line + 1), " ".join(caption[:_MOST_LETTERS].split()), "black"
        )
    return picture


def _text(document: Document) -> Picture:
    """Draws a document's title and text, with the learnt tokens on green."""
    measure = PIL.ImageDraw.Draw(PIL.Image.new("1", (1, 1))).textlength
    words, x, y = [(0.0, 0, document.title, False)], 0.0, _LINE_HEIGHT
    for text, is_learnt in document.runs:
        for word in re.findall(r"\S{1,80} ?|\s", text):
            shown = "\\n" if word == "\n" else " " if word.isspace() else word
            if x + measure(shown) > _SHEET_WIDTH:
                x, y = 0, y + _LINE_HEIGHT
            words.append((x, y, shown, is_learnt))
            x = _SHEET_WIDTH if word == "\n" else x + measure(shown)
    picture = PIL.Image.new("RGB", (_SHEET_WIDTH, min(y + _LINE_HEIGHT, _MOST_PAGE_HEIGHT)), "white")
    pen = PIL.ImageDraw.Draw(picture)
    for x, y, word, is_learnt in words:
        if is_learnt:
            pen.rectangle((x, y, x + measure(word), y + _LINE_HEIGHT - 1), _LEARNT_COLOUR)
        pen.text((x, y), word, "black" if y else "blue")
    return picture


def page(documents: Iterable[Document]) -> Picture:
    """Draws documents below each other, until the page is full."""
    parts: list[Picture] = []
    for document in documents:
        parts += [_text(document), *map(_tile, document.tiles)]
        if sum(part.height for part in parts) >= _MOST_PAGE_HEIGHT:
            break
    return _flow(parts, _CARD_GAP)


def sheet(cards: list[Card]) -> Picture:
    return _flow(list(map(_card, cards)), _CARD_GAP)
