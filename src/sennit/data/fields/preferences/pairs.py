"""Reads a row as a prompt with a chosen and a rejected answer. It knows no template and no tokenizer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from os.path import commonprefix
from typing import NamedTuple

from sennit.config.settings import as_list
from sennit.data.columns import Record, has_column, match
from sennit.data.fields.chat import layouts, rows
from sennit.data.fields.chat.conversations import IMAGE, Conversation, Turn, Unused
from sennit.data.fields.chat.layouts import Layout
from sennit.data.fields.chat.tools import is_missing
from sennit.data.fields.chat.turns import with_inline_reasoning
from sennit.data.fields.text.tokens import text_of
from sennit.data.sample import Sample
from sennit.errors import BadSample, listing, quote

_VERDICTS = ("kto_tag", "label")
_FEWEST_WORDS_OF_A_PROMPT = 3


class PairSettings(rows.ChatSettings):
    chosen: str = "chosen"
    """The column of the better answer."""
    rejected: str = "rejected"
    """The column of the worse answer."""
    plain_text: bool | None = None
    """Whether a prompt and answers that are strings are joined as they stand, and not written by the chat template.
    Unless stated, they are if most answers in the first rows go on from their prompt after a space or a line break."""


class Pair(NamedTuple):
    prompt: Conversation
    chosen: tuple[Turn, ...]
    rejected: tuple[Turn, ...]


class TextPair(NamedTuple):
    """A text with two ways to go on."""

    prompt: str
    chosen: str
    rejected: str
    unused: tuple[Unused, ...] = ()

    @property
    def has_seam(self) -> bool:
        """Whether white space parts the prompt from each answer, so that they were written to be joined."""
        return self.prompt[-1:].isspace() or (self.chosen[:1].isspace() and self.rejected[:1].isspace())


def is_pair(record: Record, chosen: str = "chosen", rejected: str = "rejected") -> bool:
    return has_column(chosen, record) and has_column(rejected, record)


def verdict_column(record: Record) -> str | None:
    """Returns the column that marks one answer as good or bad, as in data for KTO."""
    columns = filter(None, (match(name, record) for name in _VERDICTS))
    return next((column for column in columns if str(record[column]).lower() in ("true", "false")), None)


def read(sample: Sample, settings: PairSettings, name: str) -> Pair | TextPair:
    """Returns a row's pair, without the images of its columns. `name` is the field's."""
    record, columns = sample.record, (settings.chosen, settings.rejected)
    if not is_pair(record, *columns):
        raise _no_pair(record, columns)
    cells = [sample[column] for column in columns]
    answer_columns = {match(column, record) or match(column.partition(".")[0], record) for column in columns}
    rest = replace(sample, loaded={key: cell for key, cell in record.items() if key not in answer_columns})
    chosen, rejected = (_answer(cell, column, sample, settings) for cell, column in zip(cells, columns, strict=True))
    if chosen.turns[0].role != "assistant" or rejected.turns[0].role != "assistant":
        return _split_conversations(sample, settings)
    prompt = _prompt(rest, settings, name)
    are_strings = not any(map(layouts.holds_messages, cells))
    texts = [
        text_of(cell, column, allow_empty=True) for cell, column in zip(cells, columns, strict=True) if are_strings
    ]
    if prompt is None:
        if not texts:
            message = f"the row has two answers, and no prompt among its columns {listing(record)}."
            raise BadSample("column-missing", message, "set the field's `prompt`, or its `column` of messages.")
        return _split_texts(texts[0], texts[1], rest.record, settings)
    if texts and settings.plain_text and is_one_string(prompt, rest, settings):
        return TextPair(prompt.turns[0].content, texts[0], texts[1], prompt.unused)
    if prompt.turns[-1].role == "assistant" and prompt.turns[-1].content == chosen.turns[0].content:
        prompt = prompt.before(-1)  # Some sets repeat the chosen answer in `messages`, to serve for fine-tuning too.
    return Pair(replace(prompt, unused=prompt.unused + chosen.unused + rejected.unused), chosen.turns, rejected.turns)


def no_answer(column: str) -> BadSample:
    message = f"the answer in column {quote(column)} is missing or empty."
    return BadSample("chat-no-answer", message, "add it, or remove the row.")


def _no_pair(record: Record, columns: tuple[str, str]) -> BadSample:
    if verdict := verdict_column(record):
        message = f"the row is one answer that {quote(verdict)} marks as good or bad, as for KTO, and so it is no pair."
        fix = f"give each prompt two answers, or train the good ones: `task: sft` and `where: {{{verdict}: true}}`."
        return BadSample("pair-missing", message, fix)
    message = f"the row's columns {listing(record)} do not include both of {listing(columns)}."
    return BadSample("pair-missing", message, "name the columns of the answers as the field's `chosen` and `rejected`.")


def _answer(cell: object, column: str, sample: Sample, settings: PairSettings) -> Conversation:
    if is_missing(cell) and not isinstance(cell, str):
        raise no_answer(column)
    if not layouts.holds_messages(cell):
        text = text_of(cell, column, allow_empty=True)
        return Conversation((with_inline_reasoning(Turn("assistant", text, images=(None,) * text.count(IMAGE))),))
    found = Layout(column, reads_response=False, ignore=settings.ignore).read({column: cell}, rows.is_padded(sample))
    assert found
    return found


def _prompt(sample: Sample, settings: PairSettings, name: str) -> Conversation | None:
    column = None if settings.prompt else rows.messages_column(sample, settings, name)
    is_string = column and layouts.is_text(sample[column])
    prompts = [column] if column and is_string else as_list(settings.prompt)
    layout = Layout(column, prompts, reads_response=False, ignore=settings.ignore)
    return layout.read(sample.record, rows.is_padded(sample))


def is_one_string(prompt: Conversation, sample: Sample, settings: PairSettings) -> bool:
    """Tells whether a cell, as it stands, is all that there is to the prompt."""
    if len(prompt.turns) > 1 or not prompt.is_plain or rows.image_values(sample, settings):
        return False
    return any(isinstance(cell, str) and cell == prompt.turns[0].content for cell in sample.record.values())


def _split_conversations(sample: Sample, settings: PairSettings) -> Pair:
    """Takes the turns that two whole conversations begin with as their prompt."""
    sides = []
    for column in (settings.chosen, settings.rejected):
        layout = Layout(column, reads_response=False, ignore=settings.ignore)
        sides.append(layout.read(sample.record, rows.is_padded(sample)))
    chosen, rejected = sides
    assert chosen and rejected
    # Each keeps its last turn, so that equal conversations still give a prompt and two answers.
    both = zip(chosen.turns[:-1], rejected.turns[:-1], strict=False)
    shared = len(list(takewhile(lambda turns: turns[0] == turns[1], both)))
    if not shared or not chosen.turns[shared].role == rejected.turns[shared].role == "assistant":
        message = f"the two conversations part at turn {shared + 1}, where they are not both answers to one prompt."
        raise BadSample("pair-prompt", message, "give both the same turns up to their answers, or remove the row.")
    prompt = chosen.before(shared)
    unused = (*chosen.unused, *rejected.unused, *_unread_prompts(sample.record, prompt, settings))
    return Pair(replace(prompt, unused=unused), chosen.turns[shared:], rejected.turns[shared:])


def _unread_prompts(record: Record, prompt: Conversation, settings: PairSettings) -> Iterator[Unused]:
    """A column beside whole conversations is expected to repeat their prompt."""
    said = "\n".join(turn.content for turn in prompt.turns)
    for column in filter(None, (match(name, record) for name in as_list(settings.prompt or "prompt"))):
        cell = record[column]
        if column in settings.ignore or is_missing(cell):
            continue
        asked = Layout(prompt=[column], reads_response=False).read({column: cell})
        if asked and not all(turn.content.strip() in said for turn in asked.turns):
            message = f"column {quote(column)} is not read, since each answer comes with a prompt of its own."
            yield Unused(message, f"if that is right, add {column} to the field's `ignore`.")


def _split_texts(chosen: str, rejected: str, others: Record, settings: PairSettings) -> TextPair:
    """Takes the characters that two whole texts begin with as their prompt. A last space goes with the next word."""
    prompt = commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071 - These are no paths.
    if not prompt.strip():
        message = "the row has no known column of a prompt, and its two texts do not begin alike."
        raise BadSample("pair-prompt", message, "name the column of the prompt as the field's `prompt`.")
    unused = []
    for column, cell in others.items():
        is_prose = isinstance(cell, str) and len(cell.split()) >= _FEWEST_WORDS_OF_A_PROMPT
        if is_prose and column not in settings.ignore and cell.strip() not in prompt:
            fix = f"name it as the field's `prompt`, or if that is right, add {column} to its `ignore`."
            unused.append(Unused(f"column {quote(column)} is no part of the pair.", fix))
    return TextPair(prompt, chosen[len(prompt) :], rejected[len(prompt) :], tuple(unused))
