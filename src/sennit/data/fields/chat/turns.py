"""Reads a list of messages into turns. Each key and part is taken out as it is read, and what is left is named."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from sennit.config.settings import as_list
from sennit.data.fields.chat import tools
from sennit.data.fields.chat.conversations import END_THINK, IMAGE, IN_COLUMN, THINK, Json, Role, ToolCall, Turn, Unused
from sennit.data.fields.chat.tools import is_missing
from sennit.data.fields.text.tokens import text_of
from sennit.errors import BadSample, listing, quote

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "chatgpt", *_CALLING_ROLES], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "observation", "function", "ipython", "function_response", "tool_response"], "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "function_call")
_TRAINED = {"weight": True, "train": True, "training": True, "loss": True, "loss_mask": True, "masked": False}
"""The keys that say whether an answer is trained, each with the value that means yes."""
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_IMAGE_KEYS = ("image", "image_url", "url", "path", "value")
_TEXT_KEYS = ("text", "value", "content")
_HINTS = {"index", "detail", "cache_control"}
"""Keys of a part that speak to an API, and say nothing to a model."""
_INLINE_OPENING = re.compile(rf"\s*{THINK}\s*")


def unplayable(what: str, name: str) -> BadSample:
    message = f"the row has {what}, and a model is given only the text and the images of a conversation."
    return BadSample("chat-media", message, f"give frames as images, or to do without it, add {name} to `ignore`.")


@dataclass
class _Content:
    """Collects the parts of one message."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    images: list[object] = field(default_factory=list)
    results: list[Turn] = field(default_factory=list)

    def add_text(self, text: str) -> None:
        self.texts.append(text)
        self.images += [None] * text.count(IMAGE)


@dataclass
class TurnReader:
    """Reads the messages of one row. `padded` says that null keys are the filling of a table, as in Parquet."""

    ignore: Collection[str] = ()
    padded: bool = False
    unused: list[Unused] = field(default_factory=list)

    def leave(self, what: str, name: str) -> None:
        if name not in self.ignore:
            self.unused.append(Unused(f"{what} is not read.", f"if that is right, add {name} to the field's `ignore`."))

    def read(self, value: object, column: str) -> list[Turn]:
        messages = _listed(value, column)
        # A table gives every message the keys that any has, and `datasets` keeps them when it writes JSON.
        if messages[0].get("tool_calls", ()) is None:
            self.padded = True
        turns: list[Turn] = []
        for message in messages:
            keys = {key: item for key, item in message.items() if item is not None and key not in self.ignore}
            role = keys.pop("role", None) or keys.pop("from", None)
            *results, turn = self._turns(role, keys, column)
            if str(role).lower() in _CALLING_ROLES and turns and turns[-1].role == "assistant":
                earlier = turns.pop()  # The words before a call, and calls made together, are one answer.
                turn = _joined(earlier, turn)
            turns += [*results, turn]
        return turns

    def _turns(self, stated_role: object, keys: Json, column: str) -> list[Turn]:
        """Gives one turn, or several for a message that holds tool results as parts."""
        name = str(stated_role).strip().lower()
        if (role := _ROLES.get(name)) is None:
            fix = f"use one of {listing(dict.fromkeys(_ROLES.values()))}."
            raise BadSample("chat-role", f"a message has the role {quote(stated_role)}.", fix)
        value, content = _take(keys, "content", "value", "text", "parts"), _Content()
        if name in _CALLING_ROLES:
            self._add_calling(value, content)
        elif role == "tool" and _is_data(value):
            content.add_text(json.dumps(tools.plain(value, self.padded), ensure_ascii=False, default=str))
        elif isinstance(value, list | tuple | np.ndarray):
            for part in value:
                self._add_part(part, content, column)
        elif isinstance(value, Mapping) and "type" in value:
            self._add_part(value, content, column)
        else:
            content.add_text(text_of(value, column, allow_empty=True))
        trained = self._take_keys(role, keys, content, column) if keys else True
        if role != "assistant" and (content.calls or content.reasoning):
            message = f"a {role} message holds {'a tool call' if content.calls else 'reasoning'}."
            raise BadSample("chat-role", message, "give it to the assistant.")
        if content.results and not content.texts:
            return content.results
        text, reasoning = "".join(content.texts), "\n\n".join(dict.fromkeys(content.reasoning))
        turn = Turn(
            role, text, reasoning, tuple(content.calls), tuple(content.images), trained, None, keys, value is None
        )
        return [*content.results, with_inline_reasoning(turn)]

    def _take_keys(self, role: Role, keys: Json, content: _Content, column: str) -> bool:
        """Moves reasoning and calls from a message's keys to its content, and says whether it is trained."""
        trained = True
        for key in list(keys):
            if is_missing(keys[key]):
                del keys[key]
            elif key in REASONING:
                content.reasoning.append(text_of(keys.pop(key), key))
            elif key in _CALLS:
                content.calls += tools.calls(keys.pop(key), self.padded, self.leave)
            elif key in ("image", "images"):
                for image in reversed(as_list(keys.pop(key))):
                    content.texts.insert(0, IMAGE)
                    content.images.insert(0, image)
            elif key in ("video", "videos", "audio", "audios"):
                raise unplayable(f"a message with the key {quote(key)}", key)
            elif key in _TRAINED:
                flag = _FLAGS.get(str(value := keys.pop(key)).lower())
                if flag is None:
                    message = f"a message in column {quote(column)} has the {key} {quote(value)}."
                    raise BadSample("cell-type", message, "write 1 to train an answer, and 0 to keep it as context.")
                trained = trained and flag == _TRAINED[key]
                if role != "assistant" and trained:
                    self.leave(f"only answers are trained, so the {quote(key)} of a {role} message", key)
        return trained

    def _add_calling(self, value: object, content: _Content) -> None:
        """Reads a message whose role says that it is a call. LLaMA-Factory lets reasoning and tags surround it."""
        if isinstance(value, str):
            turn = with_inline_reasoning(Turn("assistant", value))
            content.reasoning += [turn.reasoning] if turn.reasoning else []
            words, *tagged = re.split(r"<tool_call>(.*?)</tool_call>", turn.content, flags=re.DOTALL)
            if tagged:
                content.add_text("".join([words, *tagged[1::2]]).strip())
            value = tagged[::2] or turn.content
        for entry in value if isinstance(value, list) else [value]:
            content.calls += tools.calls(entry, self.padded, self.leave)

    def _add_part(self, part: object, content: _Content, column: str) -> None:
        if not isinstance(part, Mapping):
            content.add_text(text_of(part, column, allow_empty=True))
            return
        keys = {key: item for key, item in part.items() if item is not None and key not in _HINTS}
        kind = str(keys.pop("type", None) or next(iter(keys), "text")).removeprefix("input_").removeprefix("output_")
        if kind in self.ignore or kind.removesuffix("_url") in self.ignore:
            return
        if kind == "text":
            content.add_text(text_of(_take(keys, *_TEXT_KEYS), column, allow_empty=True))
        elif kind.startswith("image"):
            content.texts.append(IMAGE)
            content.images.append(_image(keys))
        elif kind in (*REASONING, "think"):
            keys.pop("signature", None)
            content.reasoning.append(text_of(_take(keys, kind, *_TEXT_KEYS), column, allow_empty=True))
        elif kind in (*_CALLING_ROLES, "tool_use"):
            wrapped = _take(keys, kind, *_TEXT_KEYS)
            content.calls += tools.calls(keys if wrapped is None else wrapped, self.padded, self.leave)
            keys = {} if wrapped is None else keys
        elif kind == "tool_result":
            result = {"content": _take(keys, *_TEXT_KEYS) or "", "tool_call_id": _take(keys, "tool_use_id")}
            content.results += self._turns("tool", result, column)
        elif kind.startswith(("video", "audio")):
            raise unplayable(f"a part of type {quote(kind)}", kind[:5])
        else:
            fix = f"write it as text, or to do without it, add {kind} to the field's `ignore`."
            raise BadSample("chat-part", f"a message has a part of the unknown type {quote(kind)}.", fix)
        for key, item in keys.items():
            if not is_missing(item):
                self.leave(f"the key {quote(key)} of a {kind} part", key)


def with_inline_reasoning(turn: Turn) -> Turn:
    """Takes reasoning out of an answer's text. The opening tag may be missing, where a prompt supplied it."""
    if turn.role != "assistant" or turn.reasoning or END_THINK not in turn.content:
        return turn
    thought, _, rest = turn.content.partition(END_THINK)
    opening = _INLINE_OPENING.match(thought)
    if not opening and THINK in thought:
        return turn
    before = opening[0] if opening else ""
    reasoning, answer = thought[len(before) :].rstrip(), rest.lstrip()
    between = turn.content[len(before) + len(reasoning) : len(turn.content) - len(answer)]
    return replace(turn, content=answer, reasoning=reasoning, inline=(before, between))


def _listed(value: object, column: str) -> list[Mapping[str, object]]:
    fix = 'write [{"role": "user", "content": ...}, ...], or set the field\'s `prompt` and `response`.'
    if isinstance(value, str):  # As a CSV cell holds it.
        value = tools.structure(value, f"column {quote(column)}", fix)
    if isinstance(value, Mapping) and all(isinstance(item, list) for item in value.values()):
        # `datasets` turns a sequence of messages into a list for each key.
        value = [dict(zip(value, items, strict=False)) for items in zip(*value.values(), strict=False)]
    messages = [value] if isinstance(value, Mapping) else list(value) if isinstance(value, list | np.ndarray) else []
    if messages and all(isinstance(message, str) for message in messages):
        fix = f"for a list of possible answers, set the field's `response: {column}`. Otherwise {fix}"
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        raise BadSample("cell-type", f"column {quote(column)} is not a list of messages.", fix)
    return messages


def _is_data(value: object) -> bool:
    """Tells a tool's result that is a JSON value from one that is text or content parts."""
    if not isinstance(value, list | np.ndarray):
        return isinstance(value, Mapping | bool)
    kinds = [str(part.get("type")) if isinstance(part, Mapping) else "" for part in value]
    return not kinds or not all(re.match("(input_|output_)?(text|image|video|audio)", kind) for kind in kinds)


def _take(keys: Json, *names: str) -> object:
    return next((keys.pop(name) for name in names if name in keys), None)


def _image(keys: Json) -> object:
    image = _take(keys, *_IMAGE_KEYS, "source")
    if isinstance(image, Mapping) and image.get("data"):
        return f"data:{image.get('media_type')};base64,{image['data']}"
    if isinstance(image, Mapping) and image.get("url"):
        return image["url"]
    return IN_COLUMN if is_missing(image) else image


def _joined(earlier: Turn, calling: Turn) -> Turn:
    return replace(
        earlier,
        content="\n".join(filter(None, [earlier.content, calling.content])),
        reasoning="\n\n".join(filter(None, [earlier.reasoning, calling.reasoning])),
        tool_calls=earlier.tool_calls + calling.tool_calls,
        trained=earlier.trained and calling.trained,
        keys={**earlier.keys, **calling.keys},
    )
