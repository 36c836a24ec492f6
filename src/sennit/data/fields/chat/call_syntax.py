"""Reads tool calls out of an answer, in the syntax that one chat template writes them in.

The syntax is learned from how the template writes an example. A call is one JSON object, or a Python call, or a name
followed by its arguments: as JSON, as JSON with bare keys, or in a tag each.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from sennit.data.fields.chat.conversations import Json, ToolCall

Reader = Callable[[str], tuple[ToolCall, ...]]
"""An answer -> its calls. It raises ValueError where one is malformed."""

_KEY, _TEXT, _OTHER_KEY, _NUMBER = "keyaz", "Valuez", "keybz", 4217
EXAMPLE = ToolCall("Namez", {_KEY: _TEXT, _OTHER_KEY: _NUMBER})

_NAME = r"[\w.\-/]+"
_MARK = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError)


@dataclass(frozen=True)
class CallSyntax:
    _read: Reader

    @classmethod
    def of(cls, written: str) -> "CallSyntax | None":
        """Learns from the answer that makes the call EXAMPLE. Returns None if that cannot be read back."""
        with suppress(*_UNREADABLE):
            syntax = cls(_object_reader(written) or _name_reader(written))
            if syntax.calls(written) == (EXAMPLE,):
                return syntax
        return None

    def calls(self, answer: str) -> tuple[ToolCall, ...]:
        """Returns the calls of an answer, or none if any of them is malformed."""
        try:
            return self._read(answer)
        except _UNREADABLE:
            return ()


def _loosely(text: str) -> str:
    """Returns a pattern for the text with any spacing."""
    return r"\s*".join(map(re.escape, text.split()))


def _between(text: str, first: str, second: str) -> str:
    return text.rpartition(first)[2].partition(second)[0]


def _objects(text: str) -> Iterator[tuple[int, Json]]:
    """Yields each outermost JSON object, with where it starts."""
    decoder, start = json.JSONDecoder(), text.find("{")
    while start >= 0:
        try:
            found, end = decoder.raw_decode(text, start)
        except ValueError:
            end = start + 1
        else:
            yield start, found
        start = text.find("{", end)


def _mapping(value: object) -> Json:
    arguments = json.loads(value) if isinstance(value, str) else value
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no mapping")
    return arguments


def _object_reader(written: str) -> Reader | None:
    for start, example in _objects(written):
        name_keys = [key for key, value in example.items() if value == EXAMPLE.name]
        argument_keys = [key for key, value in example.items() if _KEY in str(value)]
        if name_keys and argument_keys:
            *_, mark = "", *_MARK.findall(written[:start])
            return partial(_read_objects, mark, name_keys[0], argument_keys[0])
    return None


def _read_objects(mark: str, name_key: str, arguments_key: str, answer: str) -> tuple[ToolCall, ...]:
    calls: list[ToolCall] = []
    for part in answer.split(mark)[1:] if mark else [answer]:
        objects = [found for _, found in _objects(part) if name_key in found]
        if not objects:
            raise ValueError("a call is no JSON object")
        calls += [ToolCall(str(found[name_key]), _mapping(found.get(arguments_key, {}))) for found in objects]
    return tuple(calls)


def _name_reader(written: str) -> Reader:
    head = written.rpartition(EXAMPLE.name)[0]
    opening = _loosely(head[max(0, head.rfind("<")) :])
    lead = _between(written, EXAMPLE.name, _KEY).rstrip()
    if lead.endswith("("):
        return partial(_read_python, opening)
    if re.search(r'\{\s*"$', lead):
        return partial(_read_named, opening, _json_arguments)
    if lead.endswith("{"):
        quote = _between(written, f"{_KEY}:", _TEXT).strip()
        return partial(_read_named, opening, partial(_bare_arguments, quote))
    assignments = [_between(written, _KEY, _TEXT), _between(written, _OTHER_KEY, str(_NUMBER))]
    closing = _MARK.search(written.rpartition(_TEXT)[2])
    if not closing:
        raise ValueError("a value has no closing tag")
    key_opening, assignment = _loosely(lead[max(0, lead.rfind("<")) :]), "|".join(map(_loosely, assignments))
    argument = re.compile(rf'{key_opening}([^<>"\n]+?)(?:{assignment})(.*?)({re.escape(closing[0])}|\Z)', re.DOTALL)
    return partial(_read_named, opening, partial(_tagged_arguments, argument))


def _read_named(opening: str, arguments: Callable[[str], Json], answer: str) -> tuple[ToolCall, ...]:
    _, *parts = re.split(rf"{opening or '^'}\s*({_NAME})", answer)
    return tuple(ToolCall(name, arguments(rest)) for name, rest in zip(parts[::2], parts[1::2], strict=True))


def _json_arguments(text: str) -> Json:
    return _mapping(json.JSONDecoder().raw_decode(text, text.index("{"))[0])


def _bare_arguments(quote: str, text: str) -> Json:
    """Reads a mapping whose keys have no quotes, and whose texts stand between `quote`."""
    pieces = text.split(quote)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    for index in range(0, len(pieces), 2):
        keyed = re.sub(r"(?<=[{,])\s*([^{}\[\],:]+?)\s*:", lambda key: f"{json.dumps(key[1])}:", pieces[index])
        pieces[index] = re.sub(r"(?<=[:,\[])None\b", "null", keyed)
    return _json_arguments("".join(pieces))


def _tagged_arguments(argument: re.Pattern[str], text: str) -> Json:
    """A tag does not say its value's type, so a value is JSON or a Python literal where it can be, and else text."""
    arguments: Json = {}
    for key, value, closing in argument.findall(text):
        if not closing:
            raise ValueError("a value does not end")
        arguments[key] = value = value.strip()
        try:
            arguments[key] = json.loads(value)
        except ValueError:
            with suppress(*_UNREADABLE):
                arguments[key] = _literal(ast.parse(value, mode="eval").body)
    return arguments


def _read_python(opening: str, answer: str) -> tuple[ToolCall, ...]:
    calls = []
    for rest in re.split(opening or "^", answer)[1:]:
        while name := re.match(rf"[\s,]*({_NAME})(?=\()", rest):
            arguments, rest = _python_arguments(rest[name.end() :])
            calls.append(ToolCall(name[1], arguments))
    return tuple(calls)


def _python_arguments(text: str) -> tuple[Json, str]:
    """Reads keyword arguments in brackets, and returns them with the text that follows."""
    for bracket in re.finditer(r"\)", text):
        with suppress(SyntaxError):
            call = ast.parse(f"tool{text[: bracket.end()]}", mode="eval").body
            if isinstance(call, ast.Call) and not call.args:
                return {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}, text[bracket.end() :]
    raise ValueError("the arguments are no keywords")


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> object:
    """Templates mix Python's literals with JSON's."""
    return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(node))))
