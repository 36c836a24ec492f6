"""Decides which answers of a conversation can be trained in one sample.

Two answers share a sample where the later one's prompt begins with the earlier one's prompt and answer. Finding that
out renders each prompt. A plain chat is spared it: where an example with the same order of roles shows that the
template leaves earlier turns alone, the conversation is rendered whole, which takes two renderings however long it is.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import tokenizers

from sennit.data.fields.chat.chat_template import Rendered, changes_prompt
from sennit.data.fields.chat.conversations import IMAGE, Conversation, Turn
from sennit.data.fields.chat.dialect import ANSWER, CALL, INLINE, QUESTION, RESULT, SYSTEM, THOUGHTFUL, TOOL
from sennit.data.fields.chat.serving import ChatTemplate, Served
from sennit.data.fields.text.excerpts import excerpt
from sennit.errors import BadSample

Group = dict[int, Served]
"""The answers of one sample, by their positions in the conversation."""

_TURNS = {"s": SYSTEM, "u": QUESTION, "a": ANSWER}
"""The roles of a plain chat are written as their first letters."""
_USUAL_ROLES = re.compile("(s?)(?:ua)+u?")
_UNUSUAL_EXAMPLES = ("uasua", "suasua", "uaaua", "uuaua")
_MOST_ORDERS_REMEMBERED = 1000


class _Fillers(NamedTuple):
    """What stands between the prompt and the first word of a plain answer, in a conversation rendered whole."""

    earlier: str
    last: str


class Splitter:
    def __init__(self, template: ChatTemplate, backend: tokenizers.Tokenizer, max_length: int) -> None:
        self._template, self._backend, self._max_length = template, backend, max_length
        self._by_roles: dict[str, _Fillers | None] = {}

    @cached_property
    def rewrites_turns(self) -> bool:
        """Whether a plain chat, one with reasoning or one with tools needs several samples under this template."""
        switches = [{"enable_thinking": on} for on in (True, False) if "enable_thinking" in self._template.words]
        for example in _examples():
            for arguments in ({}, *switches):
                conversation = replace(example, arguments=arguments)
                with suppress(BadSample):
                    if not self.is_one_sample(conversation) and len(self.groups(conversation)) > 1:
                        return True
        return False

    def is_one_sample(self, conversation: Conversation) -> bool:
        """Tells without rendering whether a conversation is a plain one that the template leaves alone."""
        return self._fillers(conversation) is not None

    def plain(self, conversation: Conversation) -> Rendered | None:
        """Renders a plain chat whole. It returns None where that could differ from what is served, or loses text."""
        turns, fillers = conversation.turns, self._fillers(conversation)
        if fillers is None:
            return None
        try:
            text, found, *_ = self._template.whole(conversation)
        except BadSample:
            return None
        ranges = []
        positions = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        for index, (start, end) in zip(positions, found, strict=True):
            filler = fillers.last if index == len(turns) - 1 else fillers.earlier
            if not text.endswith(filler, 0, start):
                return None
            if turns[index].trained:
                ranges.append((start - len(filler), end))
        return Rendered(text, ranges) if shows_all(text, turns) else None

    def _fillers(self, conversation: Conversation) -> _Fillers | None:
        """Returns None for a conversation that no example vouches for."""
        turns, cues = conversation.turns, self._template.cues
        if not conversation.is_plain or any(cue in turn.content for cue in cues for turn in turns):
            return None
        roles = "".join(turn.role[0] for turn in turns)
        usual = _USUAL_ROLES.fullmatch(roles)
        roles = usual[1] + "ua" * 3 if usual else re.sub("(?:ua){3,}", "uaua", roles)
        if roles not in self._by_roles:
            if len(self._by_roles) >= _MOST_ORDERS_REMEMBERED:
                self._by_roles.clear()
            self._by_roles[roles] = self._tried(_plain_example(roles))
        return self._by_roles[roles]

    def _tried(self, chat: Conversation) -> _Fillers | None:
        """Compares a chat that is rendered whole with each of its answers as served."""
        template, positions = self._template, [index for index in chat.answers if index]
        if not positions:
            return None
        try:
            text, ranges, *_ = template.whole(chat)
            answers = [template.served(chat, index) for index in positions]
            asked = chat.before(positions[-1])
            opens_answers = template.render(asked, opening=True) != template.render(asked)
        except BadSample:
            return None
        has_opening = opens_answers or text[: ranges[-1][0]] == answers[-1].prompt  # Some write it unasked.
        fillers = {}
        for index, served, (start, end) in zip(positions, answers, ranges[-len(positions) :], strict=True):
            words = chat.turns[index].content
            filler = text[len(served.prompt) : start] if text[:start].startswith(served.prompt) else None
            if not has_opening:
                # Such a template has no prompt of its own to be true to, but for the words that it must hold.
                filler = "" if self._words(text[:start]).startswith(self._words(served.prompt)) else None
            if filler is None or text[start:end].rpartition(words)[2].strip() not in template.stop_tokens:
                return None
            if has_opening and changes_prompt(self._backend, served.prompt, text[len(served.prompt) : end]):
                return None
            fillers[index] = filler
        last = fillers.pop(len(chat.turns) - 1, "")
        earlier, *others = set(fillers.values()) or {""}
        return _Fillers(earlier, last) if not others and shows_all(text, chat.turns) else None

    def _words(self, text: str) -> str:
        return "".join(self._template.special.sub("", text).split())

    def groups(self, conversation: Conversation, exact_tokens: bool = True) -> list[Group]:
        """Gives each trained answer to one sample. `exact_tokens` also parts where only a token at a seam differs."""
        groups: list[Group] = []
        previous: Served | None = None
        for index, served in self._within_reach(conversation):
            if previous is None or not self._continues(previous, served, exact_tokens):
                groups.append({})
            groups[-1][index] = previous = served
        return groups

    def _continues(self, earlier: Served, later: Served, exact_tokens: bool) -> bool:
        if not later.prompt.startswith(earlier.prompt + earlier.answer):
            return False
        return not (exact_tokens and changes_prompt(self._backend, earlier.prompt, earlier.answer))

    def _within_reach(self, conversation: Conversation) -> Iterator[tuple[int, Served]]:
        """Yields the answers as served. It passes over those that `max_length` cuts from the last one's sample."""
        *earlier, final = [index for index in conversation.answers if index] or [0]
        last = self._template.served(conversation, final)
        for index in earlier:
            served = self._template.served(conversation, index)
            yield index, served
            if last.prompt.startswith(served.prompt + served.answer) and self._is_too_long(served.prompt):
                break
        yield final, last

    def _is_too_long(self, prompt: str) -> bool:
        return len(excerpt(self._backend, prompt, self._max_length, contiguous=True)) < len(prompt)

    def rendered(self, answers: Sequence[Served]) -> Rendered:
        """Returns the text of one sample, whose last answer's prompt holds the others."""
        ranges = [(len(served.prompt), len(served.prompt) + len(served.answer)) for served in answers]
        merges = any(changes_prompt(self._backend, served.prompt, served.answer) for served in answers)
        return Rendered("".join(answers[-1]), ranges, merges=merges)


def shows_all(text: str, turns: Sequence[Turn]) -> bool:
    """Tells whether a rendering holds the words of every turn, in their order."""
    position = 0
    for turn in turns:
        for piece in turn.content.split(IMAGE):
            found = text.find(piece.strip(), position)
            if found < 0:
                return False
            if turn.role != "system":  # A template may move that to a later turn.
                position = found
    return True


def _plain_example(roles: str) -> Conversation:
    turns = [_TURNS[letter] for letter in roles]
    return Conversation(tuple(replace(turn, content=f"{turn.content}{at}z") for at, turn in enumerate(turns)))


def _examples() -> Iterator[Conversation]:
    yield from map(_plain_example, _UNUSUAL_EXAMPLES)
    for answer in (ANSWER, THOUGHTFUL, INLINE):
        yield Conversation((QUESTION, answer) * 2)
        yield Conversation((SYSTEM, *(QUESTION, answer) * 2))
    for call in (CALL, replace(CALL, content="Lookingz"), replace(CALL, reasoning=THOUGHTFUL.reasoning)):
        yield Conversation((QUESTION, call, RESULT, call, RESULT, ANSWER) * 2, (TOOL,))
