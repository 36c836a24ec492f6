"""Writes a conversation as the messages that one chat template takes.

Templates differ in where they look for reasoning, and in whether content is a text or parts, and arguments a mapping or
JSON. Each form is tried on a short example, and the first is taken whose words show in the rendering.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from sennit.data.fields.chat.conversations import END_THINK, IMAGE, THINK, Conversation, Json, Message, ToolCall, Turn
from sennit.errors import BadSample

Apply = Callable[[list[Message], bool, Mapping[str, object]], str]
"""Messages, whether to end on the opening of an answer, and the template's arguments -> text."""

_REASONING_PLACES = ("reasoning_content", "thinking", "reasoning", "thinking part", "reasoning part")
_PRINTED_PART = re.compile(r"""["']type["']""")
"""Shows that a template took a list of parts for a text."""
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}

TOOL = {"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": _PARAMETERS}}
SYSTEM, QUESTION, ANSWER = Turn("system", "Rulez"), Turn("user", "Askz"), Turn("assistant", "Replyz")
THOUGHTFUL = replace(ANSWER, reasoning="Musez")
INLINE = replace(THOUGHTFUL, inline=(f"{THINK}\n", f"\n{END_THINK}\n\n"))
CALL = Turn("assistant", tool_calls=(ToolCall("forecast", {"city": "Townz"}),))
RESULT = Turn("tool", "Resultz")
"""The turns that templates are tried on. No template has these words of its own."""


@dataclass(frozen=True)
class Dialect:
    parts: bool = False
    """Whether content is a list of parts."""
    reasoning: str = "reasoning_content"
    """The key or the type of part that holds reasoning."""
    keeps_inline: bool = True
    """Whether reasoning that a row wrote into its text stays there."""
    cuts_inline: bool = False
    """Whether the template takes inline reasoning off even the last answer, though its model writes some."""
    json_arguments: bool = False
    empty_contents: tuple[str | None, ...] = ("",)
    """What the content of a call without words can be."""
    needs_call_ids: bool = False

    @classmethod
    def of(cls, apply: Apply, parts: bool) -> "Dialect":
        """Finds the forms that a template takes. `parts` is for a processor's, which takes no other content."""
        dialect = cls(parts=True)
        if not parts and (ANSWER.content in cls()._tried(apply, ANSWER) or not dialect._tried(apply, ANSWER)):
            dialect = cls()
        return dialect._with_reasoning(apply)._with_calls(apply)

    def _tried(self, apply: Apply, *turns: Turn) -> str:
        """Returns the rendering of some turns after a question, or "" if the template refuses them."""
        with suppress(BadSample):
            tools = {"tools": [TOOL]} if CALL in turns else {}
            return apply(self.messages(Conversation((QUESTION, *turns))), False, tools)
        return ""

    def _with_reasoning(self, apply: Apply) -> "Dialect":
        for place in _REASONING_PLACES:
            dialect = replace(self, reasoning=place)
            text = dialect._tried(apply, THOUGHTFUL)
            if THOUGHTFUL.reasoning in text and not _PRINTED_PART.search(text):
                inline = dialect._tried(apply, INLINE)
                is_understood = THOUGHTFUL.reasoning in inline and inline.count(END_THINK) == text.count(END_THINK)
                return replace(dialect, keeps_inline=is_understood)
        inline = self._tried(apply, INLINE)
        return replace(self, cuts_inline=ANSWER.content in inline and THOUGHTFUL.reasoning not in inline)

    def _with_calls(self, apply: Apply) -> "Dialect":
        for needs_ids, as_json in product((False, True), repeat=2):
            dialect, contents = replace(self, needs_call_ids=needs_ids, json_arguments=as_json), []
            for content in ("", None):
                text = replace(dialect, empty_contents=(content,))._tried(apply, CALL, RESULT)
                if "Townz" in text and "{'city'" not in text:
                    contents.append(content)
            if contents:
                return replace(dialect, empty_contents=tuple(contents))
        return self

    def messages(self, conversation: Conversation) -> list[Message]:
        turns = _with_call_ids(conversation.turns) if self.needs_call_ids else conversation.turns
        return [self.message(turn) for turn in turns]

    def message(self, turn: Turn) -> Message:
        is_inline = bool(turn.inline) and self.keeps_inline
        text = turn.text if is_inline else turn.content
        message: Message = {**turn.keys, "role": turn.role, "content": in_parts(text) if self.parts else text}
        if turn.reasoning and not is_inline:
            kind, _, is_part = self.reasoning.partition(" ")
            if is_part:
                message["content"] = [{"type": kind, kind: turn.reasoning}, *in_parts(text)]
            else:
                message[self.reasoning] = turn.reasoning
        if turn.tool_calls:
            message["tool_calls"] = [self._call(call) for call in turn.tool_calls]
            may_be_null = None in self.empty_contents and not message["content"]
            if may_be_null and (turn.has_null_content or "" not in self.empty_contents):
                message["content"] = None
        return message

    def _call(self, call: ToolCall) -> Json:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.json_arguments else call.arguments
        written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return {"id": call.id, **written} if call.id else written


def in_parts(text: str) -> list[Json]:
    """Returns content as a list of texts and images. A line break beside an image's mark belongs to the mark."""
    pieces = filter(None, re.split(rf"\n?({IMAGE})\n?", text))
    parts: list[Json] = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return parts or [{"type": "text", "text": ""}]


def _with_call_ids(turns: tuple[Turn, ...]) -> list[Turn]:
    """Numbers the calls that have no id, and links each result that has none to the call in the same position."""
    linked, count = [], 0
    waiting: list[ToolCall] = []
    for turn in turns:
        if turn.tool_calls:
            numbered = enumerate(turn.tool_calls, count)
            waiting = [replace(call, id=call.id or f"call{number:05}") for number, call in numbered]
            turn, count = replace(turn, tool_calls=tuple(waiting)), count + len(waiting)
        elif turn.role == "tool" and waiting:
            call = waiting.pop(0)
            turn = replace(turn, keys={"tool_call_id": call.id, "name": call.name, **turn.keys})
        linked.append(turn)
    return linked
