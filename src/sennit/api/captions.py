"""Predictions of a vision-language model whose prompt is a setting, in the terms of COCO's and VQA's result files."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from sennit.api.identifying import Identities
from sennit.data.fields.base import Field
from sennit.data.fields.chat import prompting
from sennit.data.fields.chat.field import ChatField
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.datasets.coco import CocoSource
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.data.sources.views import Chosen
from sennit.errors import BadSample, redacted

_ID_COLUMNS = ("image_id", "cocoid", "imgid")
"""Karpathy's COCO has both of the last two, and only `cocoid` is the benchmark's."""
_COCO_NAME = re.compile(r"(?:COCO_\w+_)?(\d{12})")


def _prompted(fields: Mapping[str, Field]) -> ChatField | None:
    chats = (field for field in fields.values() if isinstance(field, ChatField))
    return next((chat for chat in chats if chat.settings.prompt_template and chat.settings.processor), None)


def captioner(fields: Mapping[str, Field]) -> ChatField | None:
    """Returns the chat field, if it asks the same of every image."""
    chat = _prompted(fields)
    return chat if chat and not prompting.columns_of(chat.settings.prompt_template) else None


def named_for_benchmarks(prediction: dict[str, Any], fields: Mapping[str, Field]) -> dict[str, Any]:
    """Calls the response `caption` under a constant prompt, and `answer` under one that is filled from the row."""
    if not _prompted(fields):
        return prediction
    name = "caption" if captioner(fields) else "answer"
    return {name if key == "response" else key: value for key, value in prediction.items()}


def with_uncaptioned_images(source: Source | Stream, fields: Mapping[str, Field]) -> Source | Stream:
    """Reads a COCO file by its images, of which some or all may have no caption yet."""
    if isinstance(source, CocoSource) and captioner(fields):
        return read(source.settings.changed(type="coco_images"))
    return source


def each_image_once(source: Source | Stream, chat: ChatField) -> Source | Stream:
    """Returns a file's first row for each image. Rows that are in memory, and streams, stay as they are."""
    if isinstance(source, Stream) or not source.settings.path:
        return source
    firsts: dict[object, int] = {}
    for row in range(len(source)):
        firsts.setdefault(tuple(chat.files(Sample(row, source, row))) or row, row)
    return Chosen(source, None, lambda: np.array(list(firsts.values()), np.int64))


class ImageIdentities(Identities):
    """Ties a caption to its image: by the data set's id, else by the number in a COCO file's name, else by the name."""

    def __init__(self, source: Source | Stream, chat: ChatField) -> None:
        super().__init__(source, {}, [])
        self._chat = chat

    def of(self, sample: Sample) -> dict[str, Any]:
        with suppress(BadSample):
            for column in _ID_COLUMNS:
                if sample.record.get(column) is not None:
                    return {"image_id": sample.record[column]}
            images = self._chat.images(sample)
            if len(images) == 1 and isinstance(images[0], str) and not images[0].startswith("data:"):
                number = _COCO_NAME.fullmatch(PurePath(images[0]).stem)
                name = Media.of(images[0], sample.folder).location.removeprefix(sample.folder).lstrip("/")
                return {"image_id": int(number[1]) if number else redacted(name)}
        return super().of(sample)
