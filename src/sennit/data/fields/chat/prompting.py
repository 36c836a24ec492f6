"""Rows that hold no conversation, such as captions: a setting gives the prompt, and a column one answer or several."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from sennit.data.columns import Record, Template
from sennit.data.fields.chat.conversations import Unused
from sennit.data.fields.text.tokens import text_of
from sennit.data.sample import Sample
from sennit.data.sources.files import MEDIA
from sennit.errors import BadSample, quote

PROMPT = "prompt_template"
"""The column that the filled template is put into."""
CAPTION_FIX = 'to learn it as a caption, set the field\'s `prompt_template: "Describe the picture."` and `response`.'

_DOUBLE_BRACE = re.compile(r"(\{\{|\}\})")
_IMAGE_COLUMN = re.compile("image|img|picture|photo", re.IGNORECASE)
_CLIP_COLUMN = re.compile("video|audio|clip|wav|speech", re.IGNORECASE)


def columns_of(template: str | None) -> list[str]:
    return [column for piece in _DOUBLE_BRACE.split(template or "")[::2] for column in Template(piece).columns]


def filled(template: str, record: Record) -> str:
    """Puts a record's values in place of each {column}. A doubled brace stands for itself."""
    pieces = _DOUBLE_BRACE.split(template)
    pieces[::2] = [Template(piece).fill(record) for piece in pieces[::2]]
    pieces[1::2] = [braces[0] for braces in pieces[1::2]]
    return "".join(pieces)


def require_row_specific(template: str | None) -> None:
    """Refuses a row without an image under a constant prompt, which would leave the model nothing to answer from."""
    if template and not columns_of(template):
        message = "the row has no image, and the prompt is the same for every row."
        fix = "name the column of images as the field's `images`, or put a {column} into its `prompt_template`."
        raise BadSample("chat-images", message, fix)


def listed_answers(sample: Sample, column: str) -> list[str]:
    """Returns the answers of a cell that lists several. It is empty for one answer or a list of messages."""
    cell = sample[column]
    if not isinstance(cell, list | tuple | np.ndarray):
        return []
    items = [item.get("answer", item) if isinstance(item, Mapping) else item for item in cell]  # As VQA v2 has them.
    if any(isinstance(item, Mapping) for item in items):
        return []
    answers = [text for item in items if (text := text_of(item, column, allow_empty=True)).strip()]
    if not answers:
        raise BadSample("chat-no-answer", f"column {quote(column)} lists no answer.", "add one, or remove the row.")
    return answers


def one_answer(answers: list[str], sample: Sample) -> str:
    """Training draws one anew in each epoch, so it learns them all. Otherwise the most frequent is taken."""
    if sample.training:
        return answers[sample.rng("answer").integers(len(answers))]
    return Counter(answers).most_common(1)[0][0]


def unread_media(record: Record, ignore: Collection[str], takes_images: bool) -> Iterator[Unused]:
    """Names the columns that hold the name of a media file, in a row that is read without images.

    A file name may only say where a text came from. So unless the model takes it, the column's name must fit too.
    """
    for column, cell in record.items():
        name = cell[0] if isinstance(cell, list) and cell else cell
        kind = MEDIA.get(name[-8:].lower().rpartition(".")[2]) if isinstance(name, str) and "." in name[-8:] else None
        if not kind or column in ignore:
            continue
        if kind == "image" and (takes_images or _IMAGE_COLUMN.search(column)):
            message = f"column {quote(column)} names an image, and the row is read without it."
            fix = f"give a vision-language model the field's `images: {column}`, or add {column} to its `ignore`."
            yield Unused(message, fix)
        elif kind in ("video", "audio") and _CLIP_COLUMN.search(column):
            message = f"column {quote(column)} names a file of {kind}, and the row is read without it."
            yield Unused(message, f"if that is right, add {column} to the field's `ignore`.")
