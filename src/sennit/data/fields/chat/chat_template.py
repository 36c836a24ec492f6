"""Finds the answers in a rendered conversation, for any chat template.

The template is rendered a second time with a marker for each answer. That needs no `{% generation %}` tags, and does
not assume that rendering the first turns gives the start of the whole.
"""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import tokenizers

from sennit.data.fields.text.excerpts import excerpt
from sennit.errors import BadSample

MARKER = "\ue000answer\ue001"
_AROUND_A_START = 128
"""Characters that decide whether a token spans the start of an answer."""


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """Character ranges, each from an answer's first character to the end of its stop token."""
    unread: str = ""
    """What follows `text`, where that alone gives more tokens than are kept."""
    merges: bool = False
    """Whether an answer is known to change the tokens before it, as one in what is unread may."""


def plain_template(bos: str, eos: str) -> str:
    """For a base model that has none."""
    return (
        bos + "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
        "{{ " + repr(eos) + " if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
        "{{ 'Assistant:' if add_generation_prompt }}"
    )


def locate(whole: str, marked: str, answers: int, special: re.Pattern[str], eos: str) -> Rendered:
    """Finds the answers in `whole`. `marked` is the same conversation with MARKER in place of each."""
    around = marked.split(MARKER)
    # A template may trim an answer or add tool calls to it. Whatever stands between two known parts is the answer.
    found = _between(around, whole) if len(around) == answers + 1 else None
    if found is None:
        message = "the chat template drops or rewrites answers here, so the tokens to train cannot be told."
        raise BadSample("chat-template", message, "set the field's `literal: false`, or its `template`.")
    parts, length, ranges = [around[0]], len(around[0]), []
    for answer, after in zip(found, around[1:], strict=True):
        start = length - len(parts[-1]) + len(parts[-1].rstrip(" "))  # A word's token takes the space before it.
        stop = special.match(after)
        if not stop or (
            not after[stop.end() :].startswith(("\n", "<", "[")) and _opens_a_turn(stop[1], around[0], eos)
        ):
            after, stop = eos + after, special.match(eos)
        ranges.append((start, length + len(answer) + (stop.end() if stop else 0)))
        parts += [answer, after]
        length += len(answer) + len(after)
    return Rendered("".join(parts), ranges)


def _between(known: list[str], text: str) -> list[str] | None:
    """What stands between the known parts of a text, or None if it is not made of them in this order."""
    start, end = len(known[0]), len(text) - len(known[-1])
    if start > end or not text.startswith(known[0]) or not text.endswith(known[-1]):
        return None
    found = []
    for part in known[1:-1]:
        at = text.find(part, start, end)
        if at < 0:
            return None
        found.append(text[start:at])
        start = at + len(part)
    return [*found, text[start:end]]


def _opens_a_turn(token: str, start: str, eos: str) -> bool:
    """A template with no end marker goes straight on to the token that it also starts the first turn with."""
    return token != eos and start.lstrip().startswith(token)


def beginning(backend: tokenizers.Tokenizer, rendered: Rendered, tokens: int) -> Rendered:
    """As much of a conversation as `tokenise` needs, to give the first `tokens` tokens that the whole would give."""
    text = rendered.text
    size = len(excerpt(backend, text, tokens, contiguous=True))
    if size == len(text):
        return rendered
    answers = [(start, min(end, size)) for start, end in rendered.answers if start + _AROUND_A_START < size]
    later = (start for start, _ in rendered.answers[len(answers) :])
    merges = rendered.merges or any(_merges_at(backend, text, start) for start in later)
    return Rendered(text[:size], answers, text[size:], merges)


def _merges_at(backend: tokenizers.Tokenizer, text: str, start: int) -> bool:
    first = max(0, start - _AROUND_A_START)
    encoding = backend.encode(text[first : start + _AROUND_A_START], add_special_tokens=False)
    return any(begin < start - first < end for begin, end in encoding.offsets)


def changes_prompt(backend: tokenizers.Tokenizer, prompt: str, answer: str) -> bool:
    """Tells whether the last tokens of a prompt are others once its answer follows."""
    end = prompt[-_AROUND_A_START:]
    alone = backend.encode(end, add_special_tokens=False).ids
    return backend.encode(end + answer[:_AROUND_A_START], add_special_tokens=False).ids[: len(alone)] != alone


def tokenise(backend: tokenizers.Tokenizer, rendered: Rendered) -> tuple[np.ndarray, np.ndarray]:
    """Ids, and whether each is trained. The template alone adds special tokens."""
    text, answers = rendered.text, rendered.answers
    encoding = backend.encode(text, add_special_tokens=False)
    offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
    starts = np.array([start for start, _ in answers])
    spans_a_start = np.searchsorted(starts, offsets[:, 0], "right") < np.searchsorted(starts, offsets[:, 1], "left")
    if not (rendered.merges or spans_a_start.any()):
        in_an_answer = np.zeros(len(text) + 1, bool)
        for start, end in answers:
            in_an_answer[start:end] = True
        return np.array(encoding.ids, np.int64), in_an_answer[offsets[:, 0]]
    # A token spans the end of a prompt, which could not happen when the model answers it. Cut there first.
    edges = [0, *(edge for answer in answers for edge in answer), len(text)]
    pieces = backend.encode_batch([text[a:b] for a, b in pairwise(edges)], add_special_tokens=False)
    ids = np.array([number for piece in pieces for number in piece.ids], np.int64)
    return ids, np.repeat(np.arange(len(pieces)) % 2 == 1, [len(piece) for piece in pieces])
