"""Finds the answers in a rendered conversation, for any chat template.

The template is rendered a second time with a marker for each answer. That needs no `{% generation %}` tags, and does
not assume that rendering the first turns gives the start of the whole.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import tokenizers

from sennit.data.fields.conversations import Message
from sennit.errors import BadSample, first_line

Render = Callable[[list[Message], bool], str]
"""Messages, and whether to end on the opening of an answer -> text."""

_MARKER = "\ue000answer\ue001"


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """Character ranges, each from an answer's first character to the end of its stop token."""


def plain_template(bos: str, eos: str) -> str:
    """For a base model that has none."""
    return (
        bos + "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
        "{{ " + repr(eos) + " if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
        "{{ 'Assistant:' if add_generation_prompt }}"
    )


def checked(render: Render, messages: list[Message], opening: bool = False) -> str:
    try:
        return render(messages, opening)
    except Exception as error:  # A template raises what it likes, as on roles that do not take turns.
        message = f"the chat template refuses this conversation: {first_line(error)}."
        raise BadSample("chat-template", message, "correct the row, or set the field's `template`.") from error


def locate(render: Render, messages: list[Message], special: re.Pattern[str], eos: str) -> Rendered:
    whole = checked(render, messages)
    answers = [message for message in messages if message["role"] == "assistant"]
    marked = [{"role": "assistant", "content": _MARKER} if each["role"] == "assistant" else each for each in messages]
    around = checked(render, marked).split(_MARKER)
    # A template may trim an answer or add tool calls to it. Whatever stands between two known parts is the answer.
    found = re.fullmatch("(.*?)".join(map(re.escape, around)), whole, re.DOTALL)
    if not found or len(around) != len(answers) + 1:
        message = "the chat template drops or rewrites answers here, so the tokens to train cannot be told."
        raise BadSample("chat-template", message, "make a row of each answer, or set the field's `template`.")
    text, ranges = around[0], []
    for answer, after in zip(found.groups(), around[1:], strict=True):
        start = len(text.rstrip(" "))  # A word's token takes the space before it.
        stop = special.match(after)
        if not stop or (
            not after[stop.end() :].startswith(("\n", "<", "[")) and _opens_a_turn(stop[1], around[0], eos)
        ):
            after, stop = eos + after, special.match(eos)
        text += answer
        ranges.append((start, len(text) + (stop.end() if stop else 0)))
        text += after
    return Rendered(text, ranges)


def _opens_a_turn(token: str, start: str, eos: str) -> bool:
    """A template with no end marker goes straight on to the token that it also starts the first turn with."""
    return token != eos and start.lstrip().startswith(token)


def tokenise(backend: tokenizers.Tokenizer, rendered: Rendered) -> tuple[np.ndarray, np.ndarray]:
    """Ids, and whether each is trained. The template alone adds special tokens."""
    text, answers = rendered
    encoding = backend.encode(text, add_special_tokens=False)
    offsets = np.array(encoding.offsets).reshape(-1, 2)
    starts = np.array([start for start, _ in answers])
    if not ((offsets[:, :1] < starts) & (starts < offsets[:, 1:])).any():
        trained = np.zeros(len(offsets), bool)
        for start, end in answers:
            trained |= (offsets[:, 0] >= start) & (offsets[:, 0] < end)
        return np.array(encoding.ids, np.int64), trained
    # A token spans the end of a prompt, which could not happen when the model answers it. Cut there first.
    edges = [0, *(edge for answer in answers for edge in answer), len(text)]
    pieces = backend.encode_batch([text[a:b] for a, b in pairwise(edges)], add_special_tokens=False)
    ids = np.array([number for piece in pieces for number in piece.ids], np.int64)
    return ids, np.repeat(np.arange(len(pieces)) % 2 == 1, [len(piece) for piece in pieces])
