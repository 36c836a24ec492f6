"""Finds the conversation in a record: a column of messages, or columns of prompts and answers."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from sennit.config.settings import as_list
from sennit.data.columns import Record, find, match
from sennit.data.fields.chat import tools
from sennit.data.fields.chat.conversations import IMAGE, Conversation, Json, Role, Turn, Unused
from sennit.data.fields.chat.tools import is_missing
from sennit.data.fields.chat.turns import REASONING, TurnReader, unplayable, with_inline_reasoning
from sennit.data.fields.text.tokens import text_of
from sennit.errors import BadSample, quote

_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question"),
    "context": ("input", "context"),
    "response": ("output", "response", "completion", "answer"),
    "reasoning": REASONING,
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "instances": ("instances",),
    "tools": ("tools", "functions"),
    "arguments": ("chat_template_kwargs",),
    "documents": ("documents",),
    "images": ("images", "image"),
    "clips": ("videos", "video", "audios", "audio"),
    "verdict": ("chosen", "rejected", "kto_tag"),
    "label": ("label",),
}
"""The usual names of the columns, by what they hold."""
_FEWEST_WORDS_OF_PROSE = 6
_LIST_OF_MESSAGES = re.compile(r"\s*\[\s*\{")


@lru_cache(maxsize=256)
def _by_purpose(columns: tuple[str, ...], ignore: tuple[str, ...] = ()) -> dict[str, list[str]]:
    kept = [column for column in columns if column not in ignore]
    return {
        purpose: [found for name in names if (found := match(name, kept)) is not None]
        for purpose, names in _NAMES.items()
    }


def has_messages(record: Record) -> bool:
    return bool(_by_purpose(tuple(record))["messages"])


def question_columns(record: Record, ignore: Collection[str]) -> list[str]:
    """Returns the columns that are called as a question or as messages, and hold something."""
    columns = _by_purpose(tuple(record), tuple(ignore))
    return [name for name in columns["messages"] + columns["prompt"] if not is_missing(record[name])]


def is_text(cell: object) -> bool:
    """Tells a plain text from a list of messages, which a CSV cell holds as JSON."""
    return isinstance(cell, str) and not _LIST_OF_MESSAGES.match(cell)


@dataclass(frozen=True)
class Layout:
    """Says where the rows keep their conversation. What it leaves open is recognised by the usual names."""

    column: str | None = None
    """The column of the messages."""
    prompt: Sequence[str] = ()
    response: str | None = None
    reads_response: bool = True
    """False leaves the column of the answer alone, as when the model is to give it."""
    ignore: Collection[str] = ()
    """Columns, keys of messages and types of parts that are left out without a word."""
    trains_prompt: bool = False
    """Whether the answers within a prompt that is a list of messages are trained too."""

    def read(self, record: Record, padded: bool = False) -> Conversation | None:
        """Returns None for a record in no known layout. `padded` says that null keys are the filling of a table."""
        return _Row(self, record, padded).conversation()


class _Row:
    """Reads one record, and keeps account of the columns that it has read."""

    def __init__(self, layout: Layout, record: Record, padded: bool) -> None:
        self._layout, self._record = layout, record
        self._columns = _by_purpose(tuple(record), tuple(layout.ignore))
        self._reader = TurnReader(layout.ignore, padded)
        self._read: set[str] = {*layout.prompt, layout.column or "", layout.response or ""}

    def _present(self, purpose: str) -> list[str]:
        """Returns the columns of a purpose. Null ones come last, since a table of mixed layouts has them all."""
        columns = self._columns[purpose]
        return sorted(columns, key=lambda name: _is_null(self._record[name])) if len(columns) > 1 else columns

    def _filled(self, purpose: str) -> list[str]:
        """Returns the columns of a purpose that hold something and were not read yet, and counts them as read."""
        columns = [name for name in self._columns[purpose] if name not in self._read]
        self._read.update(columns)
        return [name for name in columns if not is_missing(self._record[name])]

    def conversation(self) -> Conversation | None:
        turns = self._turns()
        if turns is None:
            return None
        for column in self._filled("clips"):
            raise unplayable(f"the column {quote(column)}", column)
        turns = self._system(turns) + turns
        schemas: tuple[Json, ...] = ()
        for column in self._filled("tools"):
            schemas += tools.schemas(self._record[column], column, self._reader.padded)
        arguments = self._arguments()
        for column in self._filled("verdict") if self._layout.reads_response else ():
            self._reader.leave(f"column {quote(column)}", column)
        self._name_bad_verdict()
        return Conversation(tuple(turns), schemas, arguments, unused=tuple(self._reader.unused))

    def _name_bad_verdict(self) -> None:
        """Data for KTO marks each answer as good or bad."""
        if self._layout.reads_response and any(
            str(self._record[column]).lower() == "false" for column in self._filled("label")
        ):
            fix = "to train the good ones, give the source `where: {label: true}`. Otherwise add label to `ignore`."
            self._reader.unused.append(Unused('an answer whose "label" is false is trained like any other.', fix))

    def _turns(self) -> list[Turn] | None:
        layout = self._layout
        if layout.prompt:
            response = (layout.response or "response") if layout.reads_response else None
            self._read.update(name for name in self._columns["history"] if not _holds_pairs(self._record[name]))
            return self._history() + self._exchange(layout.prompt, response)
        if layout.column:
            return self._reader.read(find(self._record, layout.column), layout.column)
        for column in self._present("messages")[:1]:
            is_asked = any(not is_missing(self._record[name]) for name in self._columns["prompt"])
            if not (_is_null(self._record[column]) and is_asked):
                self._read.add(column)
                turns = self._reader.read(self._record[column], column)
                self._name_unread_parts(turns)
                return turns
        self._take_instance()
        prompts = self._prompts()
        if not prompts:
            return None
        stated = layout.response if layout.reads_response else None
        turns = self._history() + self._exchange(prompts, stated or next(iter(self._present("response")), None))
        self._name_unread_parts(turns)
        self._name_unread_prose(turns)
        return turns

    def _take_instance(self) -> None:
        """Self-Instruct keeps the input and the output in a list beside the instruction."""
        for column in self._filled("instances"):
            first, *others = as_list(self._record[column])
            if not isinstance(first, Mapping):
                fix = 'write [{"input": ..., "output": ...}].'
                raise BadSample("cell-type", f"{quote(column)} holds {quote(first)}.", fix)
            if others:
                fix = f"to make a row of each, set the source's `explode: {column}`."
                self._reader.unused.append(Unused(f"only the first of {quote(column)} is read.", fix))
            self._record = {**self._record, **first}
            self._columns = _by_purpose(tuple(self._record), tuple(self._layout.ignore))

    def _prompts(self) -> list[str]:
        """Returns every column that is part of the question. One that repeats the first is a formatted copy."""
        prompts, contexts = self._present("prompt"), self._present("context")
        columns = prompts[:1] + contexts[:1]
        for column in contexts[1:] + prompts[1:]:
            texts = [self._record[name] for name in (column, *columns)]
            if all(isinstance(text, str) for text in texts[:2]) and not _repeats(texts[0], texts[1:]):
                columns.append(column)
        self._read.update(columns)
        return columns

    def _history(self) -> list[Turn]:
        turns = []
        for column in self._filled("history"):
            cell = self._record[column]
            fix = "write each turn as [question, answer]."
            for pair in as_list(tools.structure(cell, quote(column), fix)):
                if not isinstance(pair, list) or len(pair) != 2:
                    raise BadSample("cell-type", f"{quote(column)} holds {quote(pair)}.", fix)
                turns += [_said("user", text_of(pair[0], column)), *self._answer(pair[1], column)]
        return turns

    def _exchange(self, prompts: Sequence[str], response: str | None) -> list[Turn]:
        cells = [find(self._record, column) for column in prompts]
        if holds_messages(cells[0]):
            turns = self._reader.read(cells[0], prompts[0])
            if response and not self._layout.trains_prompt:
                turns = [replace(turn, trained=False) for turn in turns]
            for column, cell in zip(prompts[1:], cells[1:], strict=True):
                if not is_missing(cell):
                    self._reader.leave(f"beside a prompt of messages, column {quote(column)}", column)
        else:
            texts = [text_of(cell, column, allow_empty=True) for column, cell in zip(prompts, cells, strict=True)]
            turns = [_said("user", text_of("\n\n".join(filter(str.strip, texts)), prompts[0]))]
        if response is None:
            return turns
        self._read.add(response)
        *earlier, answer = self._answer(find(self._record, response), response)
        if answer.role == "assistant" and not answer.reasoning:
            thoughts = [text_of(self._record[column], column) for column in self._filled("reasoning")]
            answer = replace(answer, reasoning="\n\n".join(thoughts))
        return [*turns, *earlier, answer]

    def _answer(self, cell: object, column: str) -> list[Turn]:
        if holds_messages(cell):
            return self._reader.read(cell, column)
        return [with_inline_reasoning(_said("assistant", text_of(cell, column, allow_empty=True)))]

    def _system(self, turns: list[Turn]) -> list[Turn]:
        system: list[Turn] = []
        for column in self._filled("system"):
            cell, first = self._record[column], (system + turns)[0]
            if isinstance(cell, list | np.ndarray):  # Anthropic's content parts.
                cell = self._reader.read([{"role": "system", "content": cell}], column)[0].content
            text = text_of(cell, column)
            if first.role != "system":
                system = [_said("system", text)]
            elif text.strip() not in first.content:
                self._reader.leave(f"beside another system message, column {quote(column)}", column)
        return system

    def _arguments(self) -> Json:
        arguments: Json = {}
        for column in self._filled("arguments"):
            fix = 'write a mapping, such as {"enable_thinking": false}.'
            stated = tools.structure(self._record[column], f"column {quote(column)}", fix, padded=True)
            if not isinstance(stated, dict):
                raise BadSample("cell-type", f"column {quote(column)} is {quote(stated)}.", fix)
            arguments |= stated
        for column in self._filled("documents"):
            cell = self._record[column]
            arguments["documents"] = cell if is_text(cell) else tools.structure(cell, quote(column), "", padded=True)
        return arguments

    def _name_unread_parts(self, turns: list[Turn]) -> None:
        """Names a column that is called as a part of a conversation, and says something that the turns do not."""
        answering = ("response", "reasoning") if self._layout.reads_response and not self._layout.response else ()
        for purpose in ("messages", "prompt", "context", "history", *answering):
            for column in self._filled(purpose):
                said = [text for turn in turns for text in (turn.content, turn.reasoning)]
                if not _is_copy(self._record[column], said):
                    self._reader.leave(f"beside the conversation, column {quote(column)}", column)

    def _name_unread_prose(self, turns: list[Turn]) -> None:
        """Names a passage or a list of choices beside a question. An id, a category or a formatted copy is none."""
        texts = [turn.text for turn in turns]
        beside = ("system", "tools", "arguments", "documents", "images", "clips", "verdict")
        known = self._read.union(self._layout.ignore, *(self._columns[purpose] for purpose in beside))
        for column, cell in self._record.items():
            if column not in known and _is_prose(cell) and not (isinstance(cell, str) and _repeats(cell, texts)):
                fix = (
                    "if it is part of the question, list it in the field's `prompt`. If it is the answer's reasoning, "
                    f"call it reasoning. Otherwise add {column} to the field's `ignore`."
                )
                self._reader.unused.append(Unused(f"column {quote(column)} is no part of the conversation.", fix))


def _said(role: Role, text: str) -> Turn:
    return Turn(role, text, images=(None,) * text.count(IMAGE))


def holds_messages(cell: object) -> bool:
    if isinstance(cell, str):  # An answer may be JSON in its own right, so only a list of roles counts.
        return bool(re.match(r'\s*\[\s*\{\s*"role"\s*:\s*"(system|user|assistant)"', cell))
    return isinstance(cell, list | np.ndarray) or (isinstance(cell, Mapping) and bool({"role", "from"} & cell.keys()))


def _holds_pairs(cell: object) -> bool:
    """Beside stated columns, a `history` may as well be a patient's."""
    return isinstance(cell, list | np.ndarray) or (isinstance(cell, str) and cell.startswith('[["'))


def _repeats(text: str, others: Iterable[object]) -> bool:
    """Tells whether a text holds the first line of another."""
    lines = (other.strip().partition("\n")[0] for other in others if isinstance(other, str))
    return any(line in text and (len(line.split()) > 1 or line == text.strip()) for line in lines if line)


def _is_copy(cell: object, said: list[str]) -> bool:
    """Tells whether a cell says nothing but what some texts do, perhaps with formatting around them."""
    if isinstance(cell, list | np.ndarray):
        return all(_is_copy(item, said) for item in cell)
    if isinstance(cell, Mapping):
        return _is_copy(cell.get("content") or cell.get("value") or "", said)
    text = str(cell).strip()
    return any(text in other for other in said) or _repeats(text, said)


def _is_null(cell: object) -> bool:
    return cell is None or (isinstance(cell, float) and cell != cell)


def _is_prose(cell: object) -> bool:
    if isinstance(cell, Mapping):
        cell = next((item for item in cell.values() if isinstance(item, list)), None)
    if isinstance(cell, list):
        return len(cell) > 1 and all(isinstance(item, str) for item in cell)
    return isinstance(cell, str) and len(cell.split(maxsplit=_FEWEST_WORDS_OF_PROSE)) >= _FEWEST_WORDS_OF_PROSE
