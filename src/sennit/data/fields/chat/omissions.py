"""Finds what a template leaves out of a sample: all that the conversation offers, less what shows in the rendering.

A short text could show by chance, and a template may escape a long one. So a tag is added to each thing offered, the
conversation is rendered once more, and the tags are looked for.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from sennit.data.fields.chat.conversations import IMAGE, Conversation, Json, ToolCall, Turn, Unused
from sennit.data.fields.chat.serving import ChatTemplate
from sennit.errors import BadSample, listing, quote

_TAG = re.compile(r"Zq(\d+)qZ")
_LINKS = {("tool", "name"), ("tool", "tool_call_id")}
"""These tie a result to its call, which most templates do by position."""
_OTHER_TEMPLATE = "set the field's `template` to one that has a place for it, as chatml-tools has for tools"


class _Offered(NamedTuple):
    what: str
    is_needed: bool
    """Whether the row teaches something false without it."""
    fix: str = f"{_OTHER_TEMPLATE}, or take it out of the rows."


class _Tagger:
    """Tags a conversation of which `answers` are trained, and lists what each tag stands for."""

    def __init__(self, template: ChatTemplate, answers: Collection[int]) -> None:
        self._answers = answers
        self.offered: list[_Offered] = []
        switches = sorted(word for word in template.words if re.fullmatch("enable_thinking|thinking_mode", word))
        switch = f"set {listing(switches)} in the field's `template_arguments`, or " if switches else ""
        fix = f"{switch}set the field's `reasoning` to inline to train it in <think> tags, or to drop to do without."
        self._reasoning = _Offered("an answer's reasoning", False, fix)

    def _tag(self, text: str, offered: _Offered) -> str:
        self.offered.append(offered)
        return f"{text}Zq{len(self.offered) - 1}qZ"

    def conversation(self, conversation: Conversation) -> Conversation:
        turns = tuple(self._turn(turn, index in self._answers) for index, turn in enumerate(conversation.turns))
        return replace(conversation, turns=turns, tools=tuple(map(self._tool, conversation.tools)))

    def _tool(self, tool: Json) -> Json:
        name = self._tag(tool["function"]["name"], _Offered("the list of tools", False))
        return tool | {"function": tool["function"] | {"name": name}}

    def _call(self, call: ToolCall, offered: _Offered) -> ToolCall:
        arguments = call.arguments | {"tag": self._tag("", offered)} if call.arguments else {}
        return replace(call, name=self._tag(call.name, offered), arguments=arguments)

    def _turn(self, turn: Turn, is_trained: bool) -> Turn:
        """What a template drops from an earlier answer is not tagged, since serving drops it too."""
        content, reasoning = turn.content, turn.reasoning
        if content.replace(IMAGE, "").strip() and (is_trained or not turn.tool_calls):
            content = self._tag(content, _text_of(turn))
        if reasoning and is_trained:
            is_all = not (turn.content.strip() or turn.tool_calls)
            reasoning = self._tag(reasoning, self._reasoning._replace(is_needed=is_all))
        which = "one of several tool calls in an answer" if len(turn.tool_calls) > 1 else "a tool call"
        calls = tuple(self._call(call, _Offered(which, True)) for call in turn.tool_calls)
        return replace(turn, content=content, reasoning=reasoning, tool_calls=calls)


def _text_of(turn: Turn) -> _Offered:
    if turn.tool_calls:
        return _Offered("the text beside a tool call", False)
    names = {"system": "a system message", "user": "a user's message", "tool": "a tool's result"}
    return _Offered(names.get(turn.role, "an answer"), turn.role != "system")


def left_out(
    template: ChatTemplate, conversation: Conversation, answers: Collection[int], render: Callable[[Conversation], str]
) -> list[Unused]:
    """Names what `render` leaves out of a sample that trains `answers`, and raises if the sample is wrong without."""
    tagger = _Tagger(template, answers)
    shown = set(map(int, _TAG.findall(render(tagger.conversation(conversation)))))
    missing = [offered for number, offered in enumerate(tagger.offered) if number not in shown]
    for offered in missing:
        if offered.is_needed:
            raise BadSample("chat-template", f"the chat template leaves out {offered.what}.", offered.fix)
    return [Unused(f"the chat template leaves out {offered.what}.", offered.fix) for offered in missing]


def changed_words(turn: Turn, written: str) -> Iterator[Unused]:
    """Names an answer of which the template keeps only a part, which a tag at its end cannot show."""
    forms = (turn.content, json.dumps(turn.content, ensure_ascii=False), json.dumps(turn.content))
    if not turn.tool_calls and not any(_letters(form) in _letters(written) for form in forms):
        yield Unused("the chat template changes the words of an answer.", "see what is trained with `sennit show`.")


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text.replace(IMAGE, ""))


class KeyCheck:
    """Tells once for each key of a message, and each argument of a row, whether the template acts on it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._settled = set(_LINKS)

    def idle(self, conversation: Conversation) -> Iterator[Unused]:
        for name in conversation.arguments:
            if name not in self._template.words:
                column = name if name == "documents" else "chat_template_kwargs"
                fix = f"{_OTHER_TEMPLATE}, or add {column} to its `ignore`."
                yield Unused(f"the chat template does not read the row's {quote(name)}.", fix)
        for role, key in {(turn.role, key) for turn in conversation.turns for key in turn.keys} - self._settled:
            self._settled.add((role, key))
            if key not in self._template.words or not self._matters(conversation, role, key):
                message = f"the chat template does not read the key {quote(key)} of {role} messages."
                yield Unused(message, f"if that is right, add {key} to the field's `ignore`.")

    def _matters(self, conversation: Conversation, role: str, key: str) -> bool:
        turns = []
        for turn in conversation.turns:
            others = {name: value for name, value in turn.keys.items() if (turn.role, name) != (role, key)}
            turns.append(replace(turn, keys=others))
        try:
            return self._template.render(replace(conversation, turns=tuple(turns))) != self._template.render(
                conversation
            )
        except BadSample:
            return True
