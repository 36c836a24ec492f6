"""Renders one answer as it is served: the template's prompt, and what the model must then write to give that answer."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from sennit.data.fields.chat import chat_template
from sennit.data.fields.chat.chat_template import Rendered
from sennit.data.fields.chat.conversations import END_THINK, IMAGE, THINK, Conversation, Message, Turn
from sennit.data.fields.chat.dialect import ANSWER, CALL, QUESTION, RESULT, THOUGHTFUL, TOOL, Dialect
from sennit.data.fields.text.tokens import well_formed
from sennit.errors import BadSample, first_line

_TWO_CALLS = replace(CALL, tool_calls=CALL.tool_calls * 2)
_SOUGHT = re.compile(r"""(?:with\(\s*(["'])([</][^"'\\]+)\1)|(?:(["'])([</][^"'\\]+)\3\s+(?:not\s+)?in\b)""")
"""A tag or a command in `'/no_think' in text` or `text.startswith('<tool_response>')`."""
_LONGEST_OPENING = 200
"""Characters. No template puts more between the last turn and the first word of an answer."""


class Served(NamedTuple):
    prompt: str
    answer: str
    """It ends with its stop token."""
    tail: str = ""
    """What the template writes after the stop token."""


class _Ending(NamedTuple):
    stop: str
    tail: str = ""
    is_written: bool = False
    """Whether the template writes `stop` after a last answer. Some leave it to the opening of the next turn."""


class ChatTemplate:
    """Wraps transformers' `apply_chat_template`, which `apply` is, with a tokenizer's special tokens."""

    def __init__(
        self,
        apply: Callable[..., object],
        source: str,
        arguments: Mapping[str, object],
        special: re.Pattern[str],
        eos: str,
        parts: bool = False,
    ) -> None:
        self._apply, self._arguments, self.special, self.eos = apply, arguments, special, eos
        self.words = set(re.findall(r"\w+", source))
        """Every name that the template could read."""
        self.cues = {found[2] or found[4] for found in _SOUGHT.finditer(source)} - {IMAGE}
        """What the template looks for in the text of a message, to write that conversation otherwise."""
        self.dialect = Dialect.of(self._applied, parts)

    def _applied(self, messages: list[Message], opening: bool, arguments: Mapping[str, object]) -> str:
        given = {name: value for name, value in {**self._arguments, **arguments}.items() if name in self.words}
        try:
            return well_formed(str(self._apply(messages, add_generation_prompt=opening, tokenize=False, **given)))
        except Exception as error:  # A template raises what it likes, as on roles that do not take turns.
            message = f"the chat template refuses this conversation: {first_line(error)}."
            raise BadSample("chat-template", message, "correct the row, or set the field's `template`.") from error

    def render(self, conversation: Conversation, opening: bool = False) -> str:
        arguments = conversation.arguments
        if conversation.tools:
            arguments = {**arguments, "tools": list(conversation.tools)}
        return self._applied(self.dialect.messages(conversation), opening, arguments)

    def prompt(self, conversation: Conversation) -> str:
        """Returns the text that the model goes on from. A last space is left to the token of the first word."""
        return self.render(conversation, opening=True).rstrip(" ")

    def whole(self, conversation: Conversation) -> Rendered:
        """Returns the finished conversation as the template writes it, with the range of every answer."""
        marker = Turn("assistant", chat_template.MARKER)
        turns = tuple(marker if turn.role == "assistant" else turn for turn in conversation.turns)
        text, marked = self.render(conversation), self.render(replace(conversation, turns=turns))
        return chat_template.locate(text, marked, turns.count(marker), self.special, self.eos)

    def served(self, conversation: Conversation, index: int) -> Served:
        """Renders the answer at a position of the conversation, after the turns before it."""
        turn = conversation.turns[index]
        if index and conversation.turns[index - 1].role == "assistant" and self._joins_answers:
            message = "two answers follow each other, and the chat template writes them as one."
            raise BadSample("chat-template", message, "join them into one message.")
        prompt, rest = self._cut(conversation.before(index), turn)
        ending = self._call_ending if turn.tool_calls else self._ending
        stops = "|".join(re.escape(found.stop) for found in (ending, self._ending) if found.is_written)
        body = rest.removesuffix(self._ending.tail)
        if stops and (stop := re.search(rf"({stops})(?:{self.special.pattern})*\s*\Z", body[-_LONGEST_OPENING:])):
            end = len(body) - len(stop[0]) + len(stop[1])
            return Served(prompt, rest[:end], rest[end:])
        return Served(prompt, body + ending.stop, rest[len(body) :])

    @cached_property
    def _joins_answers(self) -> bool:
        with suppress(BadSample):
            parts = self.render(Conversation((QUESTION, ANSWER, ANSWER))).split(ANSWER.content)
            return self._ending.is_written and len(parts) == 3 and not parts[1].strip()
        return False

    def _cut(self, asked: Conversation, turn: Turn) -> tuple[str, str]:
        """Returns the prompt, and all that the template writes of the answer to it."""
        prompt, text = self.prompt(asked), self.render(asked.followed_by(turn))
        if text.startswith(prompt):
            rest = text[len(prompt) :]
        else:
            start, unmatched = self._start(asked, prompt, text)
            # An opening that goes past the place of the reasoning, such as an empty <think></think>, rules it out.
            if turn.reasoning and unmatched.strip() and not prompt.rstrip().endswith(THINK):
                return self._cut(asked, replace(turn, reasoning="", inline=None))
            rest = text[start:]
        return prompt, self._with_thinking(asked, prompt, turn, rest)

    def _with_thinking(self, asked: Conversation, prompt: str, turn: Turn, written: str) -> str:
        """Adds to an answer what its model writes of <think>, where the template keeps that out of finished turns."""
        if prompt.rstrip().endswith(THINK):
            if END_THINK not in written:
                return f"{turn.reasoning}\n{END_THINK}\n\n{written.lstrip()}"
            return written.lstrip().removeprefix(THINK) if written.lstrip().startswith(THINK) else written
        is_cut = self.dialect.cuts_inline and turn.reasoning and END_THINK not in written
        # After a tool's result there may be no opening, so a question shows whether thinking is switched off.
        if is_cut and not self.prompt(replace(asked, turns=(QUESTION,))).rstrip().endswith(END_THINK):
            return f"{THINK}\n{turn.reasoning}\n{END_THINK}\n\n{written.lstrip()}"
        return written

    def _start(self, asked: Conversation, prompt: str, text: str) -> tuple[int, str]:
        """Returns where the answer starts in a text that departs from the prompt, and what of the opening it lacks."""
        marked = self.render(asked.followed_by(Turn("assistant", chat_template.MARKER)))
        history = _shared(prompt, self.render(asked))
        shared = _before_tag(prompt, _shared(prompt, text, marked))
        if shared >= _before_tag(prompt, history):
            return shared, prompt[shared:]
        # The earlier turns are written otherwise once there is an answer.
        start, opening = _before_tag(text, _shared(text, marked)), prompt[history:]
        found = text.rfind(opening, max(0, start - _LONGEST_OPENING), start + len(opening)) if opening else -1
        return (found + len(opening) if found >= 0 else len(text[:start].rstrip(" "))), ""

    @cached_property
    def _ending(self) -> _Ending:
        """The stop token is the first after the answer's words that does not also close its reasoning."""
        with suppress(BadSample):
            text = self.render(Conversation((QUESTION, ANSWER)))
            thoughtful = self.render(Conversation((QUESTION, THOUGHTFUL)))
            _, found, after = text.rpartition(ANSWER.content)
            if not found:
                return _Ending(self.eos)
            for stop in self.special.finditer(after):
                if re.search(r"\w", self.special.sub("", after[: stop.start()])):
                    break
                if thoughtful.count(stop[1]) <= text.count(stop[1]):
                    return _Ending(stop[1], after[stop.end() :], is_written=True)
            return _Ending(self.earlier_stop or self.eos, after)
        return _Ending(self.eos)

    @cached_property
    def earlier_stop(self) -> str:
        """What ends an answer that another turn follows, in a conversation that is rendered whole."""
        with suppress(BadSample):
            text, ranges, *_ = self.whole(Conversation((QUESTION, ANSWER) * 2))
            return text[slice(*ranges[0])].rpartition(ANSWER.content)[2].strip()
        return ""

    @cached_property
    def _call_ending(self) -> _Ending:
        """Some templates end a call with a token of its own, and some with the one that opens the result."""
        ending, asked = self._ending, Conversation((QUESTION,), (TOOL,))
        with suppress(BadSample):
            written = self._cut(asked, CALL)[1].removesuffix(ending.tail).rstrip()
            if not ending.is_written and ending.stop != self.eos and written:
                following = self.prompt(asked.followed_by(CALL, RESULT)).rpartition(written)[2]
                return _Ending(stop[1]) if (stop := self.special.match(following)) else ending
            last = next((token for token in self.special.findall(written)[-1:] if written.endswith(token)), None)
            if last and ending.is_written and ending.stop not in written and not self._closes_each_call(last):
                return _Ending(last, is_written=True)
        return ending

    def _closes_each_call(self, token: str) -> bool:
        with suppress(BadSample):
            return self._cut(Conversation((QUESTION,), (TOOL,)), _TWO_CALLS)[1].count(token) > 1
        return False

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end a trained answer. Some templates end earlier answers with another than the last."""
        earlier = [] if self.filler.strip() or not self.earlier_stop else [self.earlier_stop]
        return list(dict.fromkeys([self._ending.stop, self._call_ending.stop, *earlier, self.eos]))

    @cached_property
    def markup(self) -> set[str]:
        """The special tokens that the template writes within answers, around reasoning and calls."""
        tokens: set[str] = set()
        for turn in (THOUGHTFUL, CALL, _TWO_CALLS):
            with suppress(BadSample):
                asked = Conversation((QUESTION,), (TOOL,) if turn.tool_calls else ())
                for arguments in ({}, {"enable_thinking": True}):
                    served = self.served(replace(asked, arguments=arguments).followed_by(turn), 1)
                    tokens.update(self.special.findall(served.answer))
        return {*tokens, THINK, END_THINK} - set(self.stop_tokens)

    @cached_property
    def filler(self) -> str:
        """What the model writes before the first word of a plain answer, such as empty reasoning."""
        with suppress(BadSample):
            return self.served(Conversation((QUESTION, ANSWER)), 1).answer.rpartition(ANSWER.content)[0]
        return ""


def _shared(*texts: str) -> int:
    """Returns how many characters some texts begin alike with."""
    return len(commonprefix(texts))  # noqa: RUF071 - These are no paths.


def _before_tag(text: str, position: int) -> int:
    """Moves a position that lies within a tag, such as <think>, to its start."""
    tag = re.search(r"[<\[][^\s<>\[\]]*\Z", text[max(0, position - 40) : position])
    return position - len(tag[0]) if tag else position
