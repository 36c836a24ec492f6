"""Tells from a sample of a table's rows which columns hold text, labels and chats."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from sennit.data.columns import Record, advice, as_text, comparable, match
from sennit.data.fields.chat.conversations import Conversation
from sennit.data.fields.chat.layouts import Layout
from sennit.data.fields.preferences import pairs
from sennit.data.io.media import Media
from sennit.data.sources.base import Source
from sennit.data.sources.streams import Stream
from sennit.doctor.rows import spread
from sennit.errors import BadSample, ConfigError, listing, quote

_ROWS, _CHATS_PROBED, _ROWS_SEARCHED_FOR_BLANKS, _FEWEST_WORDS = 400, 50, 200_000, 15
_ENGLISH = ("en", "pcm")
"""Product titles are at times taken for Nigerian Pidgin."""
_QUANTITY_NAMES = ("price", "sale price", "y", "score", "rating")
_TEXT_NAMES = ("text", "question", "caption", "sentence", "title", "description")
_LABEL_NAMES = ("label", "labels", "class", "target", "category", "sentiment")
_PAIRS = (("premise", "hypothesis"), ("sentence1", "sentence2"), ("question1", "question2"), ("text1", "text2"))
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s]+?(?=\s|$|[\u3040-\u9fff])")
"""Chinese and Japanese have no spaces, so each of their characters counts as a word."""


class Columns:
    """Holds rows from all over a source, or from the start of a stream."""

    def __init__(self, source: Source | Stream) -> None:
        self.source: Source = source.head(_ROWS) if isinstance(source, Stream) else source
        self.rows: list[Record] = []
        self.row_numbers: list[int] = []
        for row in spread(len(self.source), _ROWS).tolist():
            with suppress(BadSample):
                self.rows.append(self.source[row])
                self.row_numbers.append(row)
        self.names = list(dict.fromkeys(str(name) for row in self.rows for name in row))

    def named(self, *wanted: str) -> str | None:
        """Returns the column that has the first of these names, however it is spelled."""
        for name in wanted:
            if column := match(name, self.names):
                return column
        return None

    def require(self, name: str) -> str:
        if column := self.named(name):
            return column
        raise ConfigError("column-missing", f"--label is {quote(name)}, which is no column.", advice(name, self.names))

    def values(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows if row.get(column) not in (None, "")]

    def first_value(self, column: str) -> Any:
        return next(iter(self.values(column)), None)

    def has_few_values(self, column: str) -> bool:
        """Says whether the column's values repeat as a label's do."""
        plain = [value for value in self.values(column) if not isinstance(value, dict | list | bytes | Media)]
        return 2 <= len(set(map(as_text, plain))) <= max(2, len(plain) / 3)

    def is_chat(self) -> bool:
        answered = 0
        for row in self.rows:
            conversation = _conversation(row)
            answered += bool(conversation and conversation.answers)
        return 2 * answered > len(self.rows)

    def has_tool_calls(self) -> bool:
        conversations = filter(None, map(_conversation, self.rows))
        return any(turn.tool_calls for conversation in conversations for turn in conversation.turns)

    def has_pairs(self) -> bool:
        """Says whether most rows have a chosen and a rejected answer. Columns of those names may also hold counts."""
        chosen, rejected = self.named("chosen"), self.named("rejected")
        if not (chosen and rejected):
            return False
        cells = self.values(chosen) + self.values(rejected)
        answers = [cell for cell in cells if isinstance(cell, list | dict) or re.search(r"[^\W\d]", as_text(cell))]
        return len(answers) > len(self.rows) and not self.has_few_values(chosen)

    def verdict(self) -> str | None:
        """Returns the column that marks each chat as good or bad, as in data for KTO."""
        found = {pairs.verdict_column(row) for row in self.rows}
        return found.pop() if len(found) == 1 and self.is_chat() else None

    def chat_columns(self) -> list[str]:
        """Returns the columns without which a row is another conversation, and those that hold its images."""
        rows, columns = self.rows[:_CHATS_PROBED], []
        for column in self.names:
            is_read = any(_conversation(row) != _conversation(_without(row, column)) for row in rows)
            if is_read or column in ("image", "images"):
                columns.append(column)
        return columns

    def text(self, taken: list[str]) -> str | list[str] | None:
        """Returns a known pair of columns, or a column with a usual name, or the one with the most words."""
        for pair in _PAIRS:
            first, second = map(self.named, pair)
            if first and second:
                return [first, second]
        mean_words = {}
        for column in self.names:
            texts = [value[0] if isinstance(value, list) and value else value for value in self.values(column)]
            if column not in taken and texts and all(isinstance(text, str) for text in texts):
                mean_words[column] = sum(map(words_in, texts)) / len(texts)
        for name in _TEXT_NAMES:
            if usual := match(name, mean_words):
                return usual
        wordy = [column for column in mean_words if mean_words[column] >= 2.5]
        return max(wordy, key=mean_words.__getitem__, default=None)

    def label(self, taken: list[str]) -> str | None:
        if usual := self.named(*_LABEL_NAMES, *self.source.notation.class_names):
            return usual
        candidates = []
        for column in self.names:
            is_id = re.search(r"(^|_)(q?id|key|split)_*$|[a-z]Id$", column)
            if column not in taken and not is_id and self.has_few_values(column):
                candidates.append(column)
        if len(candidates) != 1 and self.names[-1] not in taken and self.named(*_QUANTITY_NAMES) == self.names[-1]:
            return self.names[-1]
        if len(candidates) > 1:
            message = f"the label could be any of {listing(candidates, 20)}."
            fix = "say which with --label COLUMN, or learn without one with --task."
            raise ConfigError("init-unclear", message, fix)
        return candidates[0] if candidates else None

    def gives_away(self, text: str, label: str) -> bool:
        """Says whether the label is a word of the text in nearly every row."""
        hits = sum(comparable(row.get(label)) in comparable(row.get(text)).split() for row in self.rows)
        return hits > 0.98 * len(self.rows)

    def is_english(self, columns: list[str]) -> bool:
        """Goes by the script, and then by py3langid, on twenty texts at a time since a title alone says too little."""
        from py3langid import classify

        texts = [str(value)[:300] for column in columns for value in self.values(column)]
        letters = [letter for text in texts for letter in text if letter.isalpha()]
        if sum(not letter.isascii() for letter in letters) > 0.03 * len(letters):
            return False
        if len({word for text in texts for word in text.lower().split() if word.isalpha()}) < _FEWEST_WORDS:
            return True
        languages = [classify(". ".join(texts[start : start + 20]))[0] for start in range(0, len(texts), 20)]
        return sum(language in _ENGLISH for language in languages) >= 0.7 * len(languages)

    def has_blanks(self, columns: list[str]) -> bool:
        rows = islice(self.source.readable(), _ROWS_SEARCHED_FOR_BLANKS)
        return any(_is_empty(row.get(column)) for _, row in rows for column in columns)


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | float) and not as_text(cell))


def words_in(text: str) -> int:
    return len(_WORD.findall(text[:2000]))


def _conversation(row: Record) -> Conversation | None:
    with suppress(BadSample):
        return Layout(ignore=("video", "videos", "audio", "audios")).read(row)
    return None


def _without(row: Record, column: str) -> Mapping[str, Any]:
    return {name: cell for name, cell in row.items() if name != column}
