"""The settings of the chat field, and the conversation that a sample holds under them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, StringConstraints

from sennit.config.settings import NameOrFolder, OneOrMore, Options, as_list
from sennit.data.columns import Template, has_column, match
from sennit.data.fields.chat import layouts, prompting
from sennit.data.fields.chat.conversations import END_THINK, THINK, Conversation, Turn, Unused
from sennit.data.fields.chat.layouts import Layout
from sennit.data.fields.chat.named_templates import template_text
from sennit.data.fields.text.tokens import TokenSettings, text_of
from sennit.data.sample import Sample
from sennit.errors import BadSample, ConfigError, listing, quote

_TABLES = (".parquet", ".pq", ".arrow", ".feather")
"""These formats give a mapping every key that any row's has."""


class ChatSettings(TokenSettings):
    prompt: OneOrMore | None = None
    """The column of the question. Several are joined by a blank line."""
    prompt_template: Annotated[str, StringConstraints(min_length=1)] | None = None
    """The question in place of `prompt`, as a text in which {column} stands for a row's value."""
    response: str | None = None
    """The column of the answer. Of a list of answers, each epoch draws one, and metrics compare with all."""
    system: str | None = None
    """A system message for the rows that have none."""
    template: Annotated[str, BeforeValidator(template_text)] | None = None
    """A Jinja chat template or its file, in place of the tokenizer's. `chatml-tools` names one that has tools."""
    template_arguments: Options = {}
    """Passed to the template in training and in `predict`, such as {enable_thinking: false}."""
    reasoning: Literal["template", "inline", "drop"] = "template"
    """Where an answer's reasoning goes: where the template puts it, into the text in <think> tags, or nowhere."""
    split_answers: bool = False
    """Lets a row give several samples under any template. Under one that is seen to rewrite turns, it does anyway."""
    literal: bool = False
    """Trains each row as the template writes the finished conversation, even where it would be served otherwise."""
    ignore: list[str] = []
    """Columns, keys of messages and types of content parts that are left out without a word."""
    images: str | None = None
    """The column of a row's images, or a path such as "images/{image}". `images` or `image` unless stated."""
    processor: NameOrFolder | None = None
    """What prepares images. A vision-language model's own unless stated."""
    processor_options: Options = {}
    """Passed to it, such as {do_image_splitting: false}."""


def read(sample: Sample, settings: ChatSettings, name: str, with_answer: bool) -> Conversation | str:
    """Returns a row's conversation without the images of its columns, or its plain text. `name` is the field's."""
    record, prompt = sample.record, as_list(settings.prompt)
    if settings.prompt_template:
        record = {**record, prompting.PROMPT: prompting.filled(settings.prompt_template, record)}
        prompt = [prompting.PROMPT]
    if with_answer and settings.response and (answers := prompting.listed_answers(sample, settings.response)):
        record = {**record, settings.response: prompting.one_answer(answers, sample)}
    column = None if prompt else messages_column(sample, settings, name)
    if column and layouts.is_text(cell := sample[column]):
        return text_of(cell, column)
    layout = Layout(column, prompt, settings.response, with_answer, settings.ignore, settings.literal)
    conversation = layout.read(record, is_padded(sample))
    if conversation is None:
        if has_column("text", record):
            return text_of(sample["text"], "text")
        message = f"the row's columns {listing(record)} are no known layout of a conversation."
        raise BadSample("column-missing", message, "set the field's `column`, or its `prompt` and `response`.")
    return replace(conversation, unused=(*conversation.unused, *_unasked(sample, settings)))


def _unasked(sample: Sample, settings: ChatSettings) -> Iterator[Unused]:
    """Names a row's own question, where `prompt_template` takes its place."""
    if settings.prompt_template:
        read = [*prompting.columns_of(settings.prompt_template), *as_list(settings.response)]
        for column in layouts.question_columns(sample.record, settings.ignore):
            if not match(column, read):
                message = f"column {quote(column)} is not asked, since the field's `prompt_template` is the question."
                yield Unused(message, f"put {{{column}}} into `prompt_template`, or add {column} to `ignore`.")


def under_settings(conversation: Conversation, settings: ChatSettings) -> Conversation:
    """Adds the system message, and puts reasoning where the settings say. Doing it twice changes nothing."""
    if settings.reasoning != "template":
        place = _inline if settings.reasoning == "inline" else _without_reasoning
        conversation = replace(conversation, turns=tuple(map(place, conversation.turns)))
    return conversation.with_system(settings.system)


def _inline(turn: Turn) -> Turn:
    return replace(turn, inline=turn.inline or (f"{THINK}\n", f"\n{END_THINK}\n\n")) if turn.reasoning else turn


def _without_reasoning(turn: Turn) -> Turn:
    return replace(turn, reasoning="", inline=None)


def is_padded(sample: Sample) -> bool:
    """Tells whether the null keys in a row's tools are the filling of a table."""
    return "tools" in sample.record and (sample.place.file or "").lower().endswith(_TABLES)


def messages_column(sample: Sample, settings: ChatSettings, name: str) -> str | None:
    columns = as_list(settings.column)
    if len(columns) > 1:
        message = f'the field "{name}" reads conversations from one column, and is given {listing(columns)}.'
        raise ConfigError("config-value", message, "name one, or set the field's `prompt` and `response` instead.")
    return columns[0] if columns else name if name in sample.record else None


def image_column(sample: Sample, settings: ChatSettings) -> str:
    usual = (name for name in ("images", "image") if name in sample.record and name not in settings.ignore)
    where = settings.images or next(usual, "")
    return next(iter(Template(where).columns), where)


def image_values(sample: Sample, settings: ChatSettings) -> list[object]:
    """Returns the paths or pictures in a row's column of images."""
    column = image_column(sample, settings)
    cell = sample[column] if column and has_column(column, sample.record) else None
    if isinstance(cell, np.ndarray | torch.Tensor):  # Pixels, or a list as pandas holds it.
        values = [cell] if cell.ndim > 1 else as_list(cell.tolist())
    else:
        values = as_list(cell) if cell and cell == cell else []  # An empty cell is NaN in pandas.
    path = Template(settings.images or "")
    return [path.fill({**sample.record, column: value}) for value in values] if path.columns else values
