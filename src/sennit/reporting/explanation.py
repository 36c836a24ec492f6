"""An explanation as a picture: a bar for each field, and its words and areas coloured by how much they mattered."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from sennit.errors import Place, SennitError, printable, shortened
from sennit.files import atomically, display

Entry = Mapping[str, Any]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_WIDTH, _MARGIN, _LINE, _SIDE, _NAME_WIDTH = 760, 20, 28, 350, 170
_FOR, _AGAINST, _INK, _FAINT = (230, 85, 13), (33, 113, 181), (20, 20, 20), (105, 105, 105)
_MOST_OPACITY = 0.75
_LEAST_SCALE = 0.1
"""Of the row's largest effect. A field that hardly matters stays pale, though its colours have their own scale."""
_MARK = ("Software", "sennit explanation")
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")


def write_explanation(path: Path, explanation: Entry, pictures: Mapping[str, Sequence[np.ndarray]]) -> None:
    """`pictures` are each field's, by its name. An earlier file is replaced only if it is such a picture."""
    if path.exists() and not _is_explanation(path):
        message = "is not a picture that sennit drew, and an explanation would replace it."
        raise SennitError("output-occupied", message, "choose another folder for the pictures.", Place(display(path)))
    notes = PngImagePlugin.PngInfo()
    notes.add_text(*_MARK)
    with atomically(path, durable=False) as scratch:
        _drawn(explanation, pictures).save(scratch, "PNG", pnginfo=notes)


def _is_explanation(path: Path) -> bool:
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as picture:
        return picture.info.get(_MARK[0]) == _MARK[1]
    return False


@cache
def _font(size: int) -> Font:
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _largest(entries: Sequence[Entry]) -> float:
    return max((abs(entry["importance"] or 0) for entry in entries), default=0)


def _drawn(explanation: Entry, pictures: Mapping[str, Sequence[np.ndarray]]) -> Image.Image:
    fields = explanation["fields"]
    parts = [
        part for field in fields.values() for kind in ("words", "areas", "columns") for part in field.get(kind, ())
    ]
    largest = _largest([*fields.values(), *parts]) or 1
    strips = [_heading(explanation)]
    for name, field in fields.items():
        strips.append(_bar(name, field["importance"], largest))
        strips += [_bar(f"   {part['column']}", part["importance"], largest) for part in field.get("columns", ())]
    for name, field in fields.items():
        for kind in ("areas", "words"):
            if kind not in field:
                continue
            scale = max(_largest(field[kind]), _LEAST_SCALE * largest)
            strips.append(_caption(f"{name}: {kind}, with full colour at {scale:.3g}"))
            if kind == "words":
                strips += _lines(field[kind], scale)
            for number, picture in enumerate(pictures[name] if kind == "areas" else ()):
                strips.append(_heat_map(picture, [area for area in field[kind] if area["picture"] == number], scale))
    sheet, top = Image.new("RGB", (_WIDTH, sum(strip.height for strip in strips) + _MARGIN), "white"), 0
    for strip in strips:
        sheet.paste(strip, (0, top))
        top += strip.height
    return sheet


def _strip(height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    strip = Image.new("RGB", (_WIDTH, height), "white")
    return strip, ImageDraw.Draw(strip, "RGBA")


def _on_one_line(text: str, limit: int) -> str:
    return shortened(printable(text).replace("\n", " ").replace("\t", " "), limit)


def _colour(importance: float | None, scale: float) -> tuple[int, int, int, int]:
    share = (importance or 0) / scale
    return *(_FOR if share > 0 else _AGAINST), round(255 * _MOST_OPACITY * min(abs(share), 1))


def _heading(explanation: Entry) -> Image.Image:
    strip, draw = _strip(86)
    draw.text((_MARGIN, 14), f"Why \u201c{_on_one_line(explanation['target'], 52)}\u201d?", _INK, _font(22))
    left = float(_MARGIN)
    score = f"{_on_one_line(explanation['unit'], 24)} {explanation['score']:.4g}, and how much each part adds:"
    for colour, text in ((None, score), (_FOR, "for"), (_AGAINST, "against")):
        if colour:
            draw.rectangle((left, 52, left + 12, 64), colour)
            left += 18
        draw.text((left, 50), text, _FAINT, _font(14))
        left += draw.textlength(text, _font(14)) + 14
    return strip


def _caption(text: str) -> Image.Image:
    strip, draw = _strip(42)
    draw.text((_MARGIN, 18), _on_one_line(text, 90), _FAINT, _font(14))
    return strip


def _bar(name: str, importance: float | None, scale: float) -> Image.Image:
    strip, draw = _strip(_LINE)
    draw.text((_MARGIN, 4), _on_one_line(name, 18), _INK, _font(16))
    value = "unknown" if importance is None else f"{importance:+.3g}"
    draw.text((_MARGIN + _NAME_WIDTH, 5), value, _INK, _font(14))
    left = _MARGIN + _NAME_WIDTH + 90
    if importance:
        length = abs(importance) / scale * (_WIDTH - _MARGIN - left)
        draw.rectangle((left, 5, left + length, _LINE - 7), _FOR if importance > 0 else _AGAINST)
    return strip


def _heat_map(pixels: np.ndarray, areas: Sequence[Entry], scale: float) -> Image.Image:
    """Shows the picture as it is, and beside it in pale grey, where its own colours cannot be taken for the map's."""
    picture = Image.fromarray(pixels)
    width, height = (max(1, round(side * _SIDE / max(picture.size))) for side in picture.size)
    picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    strip, draw = _strip(height + 8)
    left = _WIDTH - _MARGIN - _SIDE
    strip.paste(picture, (_MARGIN, 0))
    strip.paste(picture.convert("L").point(lambda value: 100 + value * 155 // 255), (left, 0))
    for area in areas:
        x0, y0, x1, y1 = (round(share * side) for share, side in zip(area["box"], (width, height) * 2, strict=True))
        if x1 > x0 and y1 > y0:
            draw.rectangle((left + x0, y0, left + x1 - 1, y1 - 1), _colour(area["importance"], scale))
    for edge in (_MARGIN, left):
        draw.rectangle((edge, 0, edge + width - 1, height - 1), outline=(200, 200, 200))
    return strip


def _lines(words: Sequence[Entry], scale: float) -> Iterator[Image.Image]:
    """Each column or turn begins a line."""
    font, left, last = _font(17), float(_MARGIN), words[0]
    strip, draw = _strip(_LINE)
    for entry in words:
        is_new_text = any(entry.get(key) != last.get(key) for key in ("column", "turn"))
        for word in entry["word"].split():
            shown = _on_one_line(word, 40)
            width = draw.textlength(shown, font) + 4
            if left > _MARGIN and (is_new_text or left + width > _WIDTH - _MARGIN):
                yield strip
                (strip, draw), left = _strip(_LINE), _MARGIN
            draw.rectangle((left, 1, left + width, _LINE - 3), _colour(entry["importance"], scale))
            draw.text((left + 2, 3), shown, _INK, font)
            left, is_new_text = left + width + 3, False
        last = entry
    yield strip
