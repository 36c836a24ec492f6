"""A row's fields, each with the ways to hide a part of it: a word, an area of a picture, a column, or all of it.

Words are taken out of the text and areas are painted on the picture before the field reads them. So the parts are those
that a person sees, whatever the tokenizer and the crop make of them.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from sennit.data.columns import Record
from sennit.data.fields.base import Field, Item
from sennit.data.fields.chat.conversations import IMAGE, Conversation, Turn
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.chat.seq2seq import Seq2SeqField
from sennit.data.fields.image.decode import decode
from sennit.data.fields.image.field import ImageField
from sennit.data.fields.tabular.base import TabularField
from sennit.data.fields.text.field import TextField
from sennit.data.fields.text.tokens import text_of
from sennit.data.loading.workers import in_this_process
from sennit.data.sample import Sample
from sennit.errors import BadSample

GREY = 128
_MOST_SPANS = 200
"""In a longer text, neighbouring words are hidden together."""
_SIDE_NEEDED = 512
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]+(?:['\u2019][^\W{_IDEOGRAPHS}]+)*|\S"
_MARKS = re.compile(r"[\u0300-\u036f\u0900-\u0dff\u0e00-\u0e7f]")
"""Letters and vowel signs of scripts in which `\\w` would cut a word at each of its marks."""

Entry = dict[str, Any]
Load = Callable[[], Item]


@dataclass
class Occlusions:
    """Holds one field of one row. Each part has an entry somewhere in `report`, which is to get its `importance`."""

    whole: Item
    """The field with nothing hidden, loaded in the same way as the parts."""
    report: Entry = dataclass_field(default_factory=dict)
    parts: list[tuple[Entry, Load]] = dataclass_field(default_factory=list)
    pictures: list[np.ndarray] = dataclass_field(default_factory=list)

    def add(self, kind: str, entry: Entry, load: Load) -> None:
        self.report.setdefault(kind, []).append(entry)
        self.parts.append((entry, load))

    def add_whole(self, load: Load) -> None:
        self.report["importance"] = None
        self.parts.append((self.report, load))

    def add_words(self, text: str, where: Entry, load: Callable[[str], Item], fixed: Sequence[str] = ()) -> None:
        for start, end in word_spans(text, fixed):
            entry = {"word": text[start:end], **where, "start": start, "end": end}
            self.add("words", entry, partial(_without_span, load, text, start, end))

    def add_areas(self, pictures: list[np.ndarray], grid: int, load: Callable[[list[np.ndarray]], Item]) -> None:
        """A `box` is left, top, right and bottom, as shares of the upright picture's width and height."""
        self.pictures = pictures
        for number, picture in enumerate(pictures):
            height, width = picture.shape[:2]
            rows, columns = (np.unique(np.linspace(0, side, grid + 1).round()).astype(int) for side in (height, width))
            for (top, bottom), (left, right) in product(pairwise(rows.tolist()), pairwise(columns.tolist())):
                box = [round(share, 4) for share in (left / width, top / height, right / width, bottom / height)]
                area = slice(top, bottom), slice(left, right)
                self.add("areas", {"picture": number, "box": box}, partial(_painted, load, pictures, number, area))


def word_spans(text: str, fixed: Sequence[str] = ()) -> list[tuple[int, int]]:
    """Returns where the words and punctuation marks are. No span touches the `fixed` tokens, such as a mask."""
    tokens = "".join(f"{re.escape(token)}|" for token in fixed)
    found = list(re.finditer(tokens + _WORD, _MARKS.sub("a", text)))
    size, groups = math.ceil(len(found) / _MOST_SPANS), list[list[re.Match[str]]]([[]])
    for word in found:
        if word[0] in fixed or len(groups[-1]) == size:
            groups.append([])
        if word[0] not in fixed:
            groups[-1].append(word)
    return [(group[0].start(), group[-1].end()) for group in groups if group]


def _without_span(load: Callable[[str], Item], text: str, start: int, end: int) -> Item:
    before, after = text[:start], text[end:]
    is_space_spare = before.endswith(" ") and not after[:1].isalnum()
    return load((before[:-1] if is_space_spare else before) + (after if before else after.lstrip(" ")))


def _painted(
    load: Callable[[list[np.ndarray]], Item], pictures: list[np.ndarray], number: int, area: tuple[slice, slice]
) -> Item:
    changed = pictures[number].copy()
    changed[area] = GREY
    return load([*pictures[:number], changed, *pictures[number + 1 :]])


def _all_grey(pictures: Iterable[np.ndarray]) -> list[np.ndarray]:
    return [np.full_like(picture, GREY) for picture in pictures]


def _loaded(field: Field, sample: Sample, changes: Record) -> Item:
    (item,) = in_this_process(field, [replace(sample, loaded={**sample.record, **changes})])
    if isinstance(item, BadSample):
        raise item
    return item


class Occluder:
    """Makes the `Occlusions` of any field. One that it knows nothing about is hidden whole, as zeros."""

    def __init__(self, grid: int) -> None:
        self._grid = grid
        self._variants: dict[Field, Field] = {}

    def _variant(self, field: Field, **changes: object) -> Field:
        if field not in self._variants:
            self._variants[field] = field.variant(**changes)
        return self._variants[field]

    def of(self, field: Field, sample: Sample) -> Occlusions:
        if isinstance(field, ChatField):
            return self._of_chat(field, sample)
        if isinstance(field, TextField):
            return self._of_text(field, sample)
        if isinstance(field, ImageField):
            return self._of_image(field, sample)
        found = Occlusions(_loaded(field, sample, {}))
        columns = field.columns() if isinstance(field, TabularField) and field.modality != "array" else []
        if not columns:
            found.add_whole(partial(_zeros, found.whole))
            return found
        found.add_whole(partial(_loaded, field, sample, dict.fromkeys(columns)))
        for column in columns if len(columns) > 1 else ():
            found.add("columns", {"column": column}, partial(_loaded, field, sample, {column: None}))
        return found

    def _of_text(self, field: TextField, sample: Sample) -> Occlusions:
        reader, found = self._variant(field, allow_empty=True), Occlusions(_loaded(field, sample, {}))
        found.add_whole(partial(_loaded, reader, sample, dict.fromkeys(field.columns(), "")))
        mask = field.tokenizer.ids["mask"]
        fixed = [] if mask is None else [str(field.tokenizer.whole.id_to_token(mask))]

        def load(column: str, text: str) -> Item:
            return _loaded(reader, sample, {column: text})

        for column in field.columns():
            cell = sample[column]
            text = text_of(next(iter(cell), None) if isinstance(cell, list | tuple) else cell, column, True)
            found.add_words(text, {"column": column}, partial(load, column), fixed)
        return found

    def _of_image(self, field: ImageField, sample: Sample) -> Occlusions:
        reader, settings = self._variant(field, column=field.name, cache=False, allow_empty=False), field.settings
        is_size_known = settings.shape and not (settings.processor or settings.transform)
        needed = max(_SIDE_NEEDED, *settings.shape or ()) if is_size_known else None
        pictures = [field.decode(value, sample.folder, needed) for value in field.values(sample)]

        def load(shown: list[np.ndarray]) -> Item:
            return _loaded(reader, sample, {field.name: shown})

        found = Occlusions(load(pictures))
        found.add_whole(lambda: load(_all_grey(pictures)))
        found.add_areas(pictures, self._grid, load)
        return found

    def _of_chat(self, field: ChatField, sample: Sample) -> Occlusions:
        conversation = field.conversation(sample)
        is_plain = isinstance(conversation, str) and not isinstance(field, Seq2SeqField)
        if isinstance(conversation, str):
            conversation = Conversation((Turn("user", conversation),))
        asked = conversation.prompt_and_answer()[0]
        texts = [turn.content for turn in asked.turns]
        pictures = [decode(value, asked.folder) for value in asked.images]

        def load(texts: list[str], pictures: list[np.ndarray]) -> Item:
            if is_plain:
                return field.as_item(field.tokenizer.whole.encode(texts[0]).ids or field.stop_ids[:1])
            shown, turns = iter(pictures), []
            for turn, text in zip(asked.turns, texts, strict=True):
                turns.append(replace(turn, content=text, images=tuple(next(shown) for _ in turn.images)))
            return field.prompt_item(replace(asked, turns=tuple(turns)))

        def load_turn(number: int, text: str) -> Item:
            return load([*texts[:number], text, *texts[number + 1 :]], pictures)

        found = Occlusions(load(texts, pictures))
        found.add_whole(lambda: load([IMAGE * len(turn.images) for turn in asked.turns], _all_grey(pictures)))
        for number, text in enumerate(texts):
            found.add_words(text, {"turn": number}, partial(load_turn, number), [IMAGE])
        found.add_areas(pictures, self._grid, partial(load, texts))
        return found


def _zeros(item: Item) -> Item:
    """Blanks the first array, which is the main one. Masks and boxes stay, and bytes are taken for pixels."""
    key, array = next(iter(item.items()))
    return item | {key: np.full_like(array, GREY if array.dtype == np.uint8 else 0)}
