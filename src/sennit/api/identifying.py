"""What ties a prediction to its row: the row's id, else the name of its media file, else its line.

A file or its id may stand for several segments, so those also carry their times.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from sennit.config.settings import as_list
from sennit.data.columns import Record, find, match
from sennit.data.fields.base import Field
from sennit.data.fields.protocols import NamesFiles, ReadsSegments
from sennit.data.sample import Sample
from sennit.data.sources.objects import HeldRows
from sennit.data.sources.streams import Placed, Stream
from sennit.errors import BadSample, Place, redacted_tree

_EXACT = ("id", "question_id", "qid", "identifier")
"""If a row has one of these it gets no other, since challenges take files with just these columns."""
_ID_WORDS = ("id", "uid", "uuid", "guid", "qid", "sku", "identifier", "nr")
_ROW_WORDS = "sample|example|row|record|item|question|pair|unique|product|doc|document|image|img|photo|video|clip|audio"
_OWN_ID = re.compile(rf"({_ROW_WORDS})?({'|'.join(_ID_WORDS)})|key|idx|asin|isbn")


class Identities:
    def __init__(self, source: Any, fields: Mapping[str, Field], targets: list[str]) -> None:
        """`targets` are the columns of the labels, which may look like ids."""
        self._source, self._targets = source, targets
        self._media = [field for field in fields.values() if isinstance(field, NamesFiles)]
        self._segmented = [field for field in fields.values() if isinstance(field, ReadsSegments)]
        self._has_lines = bool(source.settings.path)
        self._replay: Iterator[Placed] | None = None
        self._replayed = 0

    def of(self, sample: Sample) -> dict[str, Any]:
        try:
            record = sample.record
        except BadSample:
            return self._line(sample.place)
        ids = self._ids(record)
        if any(_is_own_id(column) and value is not None and str(value).strip() for column, value in ids.items()):
            return ids | self._times(record)
        # An id such as user_id belongs to something else, which several rows may share.
        names = self._file_names(sample)
        shown = redacted_tree(names)
        line = {} if names and shown == names else self._line(sample.place)
        return ids | shown | self._times(record) | line

    def _times(self, record: Record) -> dict[str, Any]:
        times = {}
        for field in self._segmented:
            for column in field.segment_columns():
                with suppress(BadSample):
                    times[column] = find(record, column)
        return times

    def streamed(self, number: int) -> Sample | None:
        """Finds a row that failed, which a stream no longer holds. Files are read again, once for all of them."""
        if not (isinstance(self._source, Stream) and self._has_lines):
            return None
        self._replay = self._replay or self._source.placed()
        placed = next(islice(self._replay, number - self._replayed, None), None)
        self._replayed = number + 1
        return Sample(number, HeldRows([placed]), 0) if placed else None

    def _ids(self, record: Record) -> dict[str, Any]:
        columns = [column for column in _EXACT if column in record]
        if not columns:
            columns = [column for column in record if _is_id(str(column)) and not match(str(column), self._targets)]
        return {column: record[column] for column in columns}

    def _file_names(self, sample: Sample) -> dict[str, Any]:
        names = {}
        for field in self._media:
            with suppress(BadSample):
                found = field.file_names(sample)
                columns = field.columns()
                key = field.name if getattr(field.settings, "path", None) or len(columns) != 1 else columns[0]
                if found:
                    names[key] = found[0] if len(found) == 1 else found
        return names

    def _line(self, place: Place) -> dict[str, Any]:
        """Rows that are in memory have none, and are told apart by their order."""
        if not self._has_lines:
            return {}
        is_one_file = place.file == self._source.name and len(as_list(self._source.settings.path)) == 1
        file = {} if is_one_file else {"file": place.file}
        return file | ({"line": place.line} if place.line else {})


def _words(column: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", column).lower())


@lru_cache(maxsize=4096)
def _is_own_id(column: str) -> bool:
    return _OWN_ID.fullmatch("".join(_words(str(column)))) is not None


@lru_cache(maxsize=4096)
def _is_id(column: str) -> bool:
    words = _words(column)
    return _is_own_id(column) or bool(words and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS))
